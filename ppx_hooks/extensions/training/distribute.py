"""Distribute: from one process to many."""

import atexit
import contextlib
import datetime
import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.internals.optimizers import takes_load_hooks
from ppx_hooks._support.models import devices, modules
from ppx_hooks._support.models.buffers import buffers_kept
from ppx_hooks._support.rng import GlobalGenerators, reseed
from ppx_hooks.checkpoints import pretrained
from ppx_hooks.checkpoints.weights import load_weights
from ppx_hooks.distributed import (
    adapters,
    branches,
    launch,
    meta,
    recomputation,
    replicas,
    tensor_parallel,
    wrapping,
)
from ppx_hooks.distributed import mesh as meshes
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step.handler import Handler
from ppx_hooks.storage import PathOrUrl
from ppx_hooks.triggers import On

Classes = type[nn.Module] | Collection[type[nn.Module]]


class Distribute(StockExtension):
    """Under ``torchrun``, trains on all ranks as one run. Under ``python``, it trains alone.

    It joins the process group, picks this rank's device, wraps the models, and has the manager
    divide the data, join the reports and make every decision once. A model that was built on the
    meta device is sharded first, and then gets its values::

        with torch.device("meta"):
            model = LlamaForCausalLM(config)
        ...
        trainer.extend(Distribute(mesh={"shard": 4, "tensor": 2}, mixed_precision="bf16"))

    Args:
        strategy: "ddp", or "fsdp" to shard parameters, gradients and optimizer state.
        mesh: The ranks along the axes "replicate", "shard" and "tensor", or a ``DeviceMesh`` with
            those names. An axis of size -1 takes the ranks that are left, and so does the
            strategy's own axis if it is not named.
        plan: How to split the layers over the tensor axis: torch's plan, in which a style may also
            be named as in transformers, or a function of the model and that axis's mesh. The
            default is the model's ``tp_plan``.
        init: For a model on the meta device: a function that is called with it after its modules'
            own ``reset_parameters`` or ``init_weights``, or weights as for `load_weights`.
        activation_checkpointing: Whether each unit computes its activations again in the backward
            pass, instead of keeping them.
        mixed_precision: "bf16" has FSDP gather and compute in bfloat16. Shards, the sum of the
            gradients and the model's outputs stay in float32.
        batch: With "global", a loader's batch is that of all ranks together, so that the run is
            the same on any number of ranks.
        shard: Whether loaders need dividing among the ranks. By default each one is examined.
            With "batches", every rank reads all of a stream, even one that it could read a part of.
        units: The module classes to shard, or to checkpoint, one by one. By default, the members of
            each ``ModuleList``. The rest of a model is one more unit for FSDP.
        compare_replicas: Whether ranks whose weights have come to differ are an error. They are
            compared after updates 1, 2, 4 and so on, at each checkpoint and at the end.
        timeout: The seconds that a rank waits for the others.
        options: Passed on to ``DistributedDataParallel`` or ``fully_shard``.
    """

    priority = 1000
    needs_all_ranks = True
    same_on_all_ranks = True

    def __init__(
        self,
        strategy: str = "ddp",
        *,
        mesh: Any = None,
        plan: tensor_parallel.TensorPlan | None = None,
        init: Callable[[nn.Module], Any] | PathOrUrl | None = None,
        activation_checkpointing: bool = False,
        mixed_precision: str | torch.dtype | None = None,
        batch: Literal["rank", "global"] = "rank",
        shard: bool | Literal["batches"] | None = None,
        units: Classes | None = None,
        compare_replicas: bool = True,
        timeout: float = 1800,
        **options: Any,
    ) -> None:
        strategy = arguments.one_of("strategy", str(strategy).lower(), ("ddp", "fsdp"))
        self._given_mesh, self._sizes = mesh, meshes.checked(mesh, strategy)
        self._is_sharded = strategy == "fsdp" or meshes.may_shard(mesh, self._sizes)
        self._recomputes = arguments.flag("activation_checkpointing", activation_checkpointing)
        if plan is not None and "tensor" not in self._sizes:
            raise ValueError("A plan needs a tensor axis. Give mesh={'tensor': 2}, for instance.")
        if units is not None and not (self._is_sharded or self._recomputes):
            raise ValueError("units says how FSDP shards a model. Give strategy='fsdp' too.")
        units = tuple(units) if isinstance(units, list | set | frozenset) else units
        if mixed_precision is not None:
            options |= meshes.mixed_precision(mixed_precision, self._is_sharded, options)
        wrapping.check_options("fsdp" if self._is_sharded else "ddp", options)
        if isinstance(shard, str):
            arguments.one_of("shard, if it is no bool,", shard, ("batches",))
        self._global_batch = arguments.one_of("batch", batch, ("rank", "global")) == "global"
        self._compares = arguments.flag("compare_replicas", compare_replicas)
        self._split, self._init = tensor_parallel.Split(plan), init
        self._shard, self._units, self._options = shard, units, options
        self._blanks: dict[str, meta.Blank] = {}
        self._timeout = datetime.timedelta(seconds=float(arguments.exact("timeout", timeout)))
        self._filled: set[str] = set()  # find_lr fills the models first, with a copy of this.
        self._hooks = contextlib.ExitStack()
        self._own_buffers = contextlib.ExitStack()

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        # Last, so that other hooks may still change the models.
        manager.extend(self._wrap_all, f"{self.name}/wrap", On("after_init"), phase="last")
        # First, so that a checkpoint has been loaded, and nothing has used the weights yet.
        manager.extend(self._check_values, f"{self.name}/values", On("before_train"), phase="first")
        if _world_size() > 1:
            manager.extend(_Replicas(self._compares), f"{self.name}/replicas", phase="first")
        handler = getattr(manager.trainer, "handler", None)
        if _world_size() > 1 and (not isinstance(handler, Handler) or handler.runs_own_code):
            fillers = _Fillers()
            manager.extend(
                fillers.begin, f"{self.name}/fill", On("before_train_iter"), phase="last"
            )
            manager.extend(fillers, f"{self.name}/filled", phase="first")

    def before_init(self, manager: ExtensionsManager) -> None:
        if manager.ranks.size > 1:
            return  # Another Distribute has done this.
        if not manager.device_given and manager.device.type in ("cpu", "meta"):
            manager.device = launch.default_device()
        if _world_size() > 1:
            sizes = meshes.fitted(self._sizes, _world_size())
            manager.device = launch.own_device(manager.device)
            devices.make_current(manager.device)
            if not dist.is_initialized():
                launch.join(manager.device, self._timeout)
                # The group outlives the run: the script may go on with its models, or another run.
                atexit.register(_destroy_groups)
            manager.ranks = meshes.ranks_of(sizes, self._timeout, self._shard)
        manager.ranks.data.global_batch = self._global_batch

    def _wrap_all(self, manager: ExtensionsManager) -> None:
        ranks, models = manager.ranks, manager.raw_models
        self._split.check(models.values(), is_needed=self._sizes.get("tensor", 1) != 1)
        if self._recomputes:
            recomputation.enable(models.values(), self._units)
        if manager.device.type != "meta":
            self._blanks = {n: meta.Blank(m) for n, m in models.items() if modules.is_blank(m)}
        self._filled.update(self._blanks)
        for optimizer in manager.optimizers.values() if self._blanks else ():
            meta.drop_blank_state(optimizer)
        if self._init is not None and not self._filled:
            raise ValueError(
                "init is for a model on the meta device, and this run has none. Build the model "
                "under `with torch.device('meta'):`, or initialise it yourself."
            )
        if ranks.size == 1:
            self._fill(manager)
        else:
            self._spread(manager)

    def _spread(self, manager: ExtensionsManager) -> None:
        ranks, models = manager.ranks, dict(manager.raw_models)
        if self._blanks or ranks.peers.size > 1:
            generators = GlobalGenerators(device=manager.device)
            generators.restore(ranks.from_main("the random state", generators.capture()))
        if self._is_sharded:
            self.wrap_models(manager)
            self._fill(manager)
        else:
            self._fill(manager)
            self.wrap_models(manager)
        optimizers = manager.optimizers.values()
        hooks = wrapping.average_unwrapped(manager.raw_models.values(), optimizers)
        if ranks.peers.size > 1:
            watched = (o for o in optimizers if takes_load_hooks(o))
            hooks += (tensor_parallel.compare_peers(models, o, ranks) for o in watched)
        for hook in hooks:
            self._hooks.callback(hook.remove)
        for model in manager.raw_models.values():
            self._allow_branches(manager, modules.unwrap(model))
        seed = ranks.from_main("the seed", torch.initial_seed())
        # Rank 0 keeps the streams of a single process. Ranks that get one batch draw alike.
        if ranks.data.rank:
            reseed(seed, ranks.data.rank)

    def _allow_branches(self, manager: ExtensionsManager, model: nn.Module) -> None:
        if modules.sharded_units([model]):
            optimizers = filter(takes_load_hooks, manager.optimizers.values())
            own = [optimizer for optimizer in optimizers if modules.trains(optimizer, model)]
            self._hooks.push(branches.UnitOrder(model, manager.ranks))
            self._hooks.push(branches.UnusedParameters(model, own, manager.ranks))

    def _fill(self, manager: ExtensionsManager) -> None:
        """Give the models on the meta device memory and values."""
        home = torch.device("cpu") if meshes.offloads(self._options) else manager.device
        for name, blank in self._blanks.items():
            blank.fill(manager.device, home, self._init if callable(self._init) else None)
            if self._init is not None and not callable(self._init):
                model = modules.unwrap(manager.raw_models[name])
                is_base = pretrained.files_of(storage.location(self._init))
                with adapters.taken_out(model) if is_base else contextlib.nullcontext(model) as own:
                    load_weights(own, self._init, name=name if len(self._blanks) > 1 else None)

    def _check_values(self, manager: ExtensionsManager) -> None:
        blanks, self._blanks = self._blanks, {}
        for name, blank in blanks.items():
            manager.ranks.on_each("initialising a model", functools.partial(blank.check, name))

    def wrap_models(self, manager: ExtensionsManager) -> None:
        """Wrap each of the run's models. Override it to choose the modules yourself."""
        for name, model in manager.raw_models.items():
            manager.raw_models[name] = self.wrap(manager, model)

    def wrap(self, manager: ExtensionsManager, model: nn.Module) -> nn.Module:
        """Return `model` made parallel over the ranks. One that is parallel already is left."""
        if manager.ranks.size == 1 or wrapping.has_parallel_part(model):
            return model
        optimizers = [o for o in manager.optimizers.values() if modules.trains(o, model)]
        if self._is_sharded:
            self._shard_model(manager, modules.unwrap(model), optimizers)
            return model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            wrapping.copy_from_main(model)
            return model
        wrapper = nn.parallel.DistributedDataParallel(model, **self._options)
        if manager.ranks.size > 2:
            wrapping.settle_buckets(wrapper)
        handler = getattr(manager.trainer, "handler", None)
        if not _is_called_by_handler(handler, manager.raw_models, model):
            self._hooks.enter_context(wrapping.Detour(wrapper, optimizers))
            if getattr(handler, "compiled", None) is not None:
                # Dynamo goes straight to the forward of a module without hooks, past the detour.
                self._hooks.enter_context(model.register_forward_pre_hook(_no_change))
        return wrapper

    def _shard_model(self, manager: ExtensionsManager, model: nn.Module, optimizers: Any) -> None:
        sizes, kind = meshes.fitted(self._sizes, manager.ranks.size), manager.device.type
        data, tensor = meshes.device_meshes(sizes, kind, self._timeout, self._given_mesh)
        wrapping.copy_from_main(model)
        with meshes.optimizers_following(model, optimizers):
            if tensor is not None:
                self._split.apply(model, tensor)
            meshes.shard(model, data, self._units, self._options)
        meshes.note_data_group(model, manager.ranks.data)

    def before_test(self, manager: ExtensionsManager) -> None:
        """Evaluate with rank 0's buffers, which are those that a checkpoint's weights have."""
        if manager.ranks.size > 1:
            models = manager.evaluator.modules
            for buffer in self._own_buffers.enter_context(buffers_kept(models)):
                wrapping.broadcast(buffer)

    def after_test(self, manager: ExtensionsManager) -> None:
        self._own_buffers.close()

    def finalize(self, manager: ExtensionsManager) -> None:
        self._own_buffers.close()
        self._hooks.close()
        if manager.error is not None:
            manager.ranks.leave()
            if not isinstance(manager.error, SystemExit | KeyboardInterrupt):
                atexit.unregister(_destroy_groups)  # That would wait for the other ranks.


class _Replicas:
    """Ends a run whose ranks no longer train the same weights."""

    same_on_all_ranks, reports, reads_update = True, False, False

    def __init__(self, compares: bool) -> None:
        self._compares, self._updates = compares, 0
        self._check_ddp: Callable[[], None] = lambda: None

    def before_train(self, manager: ExtensionsManager) -> None:
        wrappers = modules.replicas(manager.raw_models.values())
        self._check_ddp = functools.partial(replicas.check_gradients_exchanged, wrappers)
        # DDP raises only at its next pass, which a rank that waits for a tally never comes to.
        manager.ranks.checks.append(self._check_ddp)

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        self._check_ddp()
        self._updates += 1
        if self._updates.bit_count() == 1:
            self.check_before_save(manager)

    def check_before_save(self, manager: ExtensionsManager) -> None:
        if self._compares and manager.ranks.size > 1:
            when = f"at iteration {manager.iteration}"
            replicas.compare(manager.raw_models, manager.optimizers, manager.ranks, when)

    after_train = check_before_save

    def finalize(self, manager: ExtensionsManager) -> None:
        with contextlib.suppress(ValueError):  # The run has failed before it began to train.
            manager.ranks.checks.remove(self._check_ddp)


class _Fillers:
    """Keeps a filler out of the running statistics, where the script makes the passes itself."""

    same_on_all_ranks, reports, reads_update = True, False, False

    def __init__(self) -> None:
        self._iteration = contextlib.ExitStack()

    def begin(self, manager: ExtensionsManager) -> None:
        self._iteration.close()  # A hand-written loop may have given its last iteration up.
        if manager.batch_size == 0:
            self._iteration.enter_context(buffers_kept(manager.raw_models.values()))

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        self._iteration.close()

    on_exception = finalize = after_train_iter


def _is_called_by_handler(handler: Any, models: Mapping[str, nn.Module], model: nn.Module) -> bool:
    """Return whether a stock Handler trains this model by calling its wrapper."""
    if not isinstance(handler, Handler) or handler.runs_own_code or handler.compute_loss:
        return False
    return model is models.get("main", next(iter(models.values())))


def _no_change(*_: Any) -> None:
    pass


def _world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


def _destroy_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
