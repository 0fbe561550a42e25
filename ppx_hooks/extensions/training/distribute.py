"""Distribute: from one process to many."""

import atexit
import contextlib
import datetime
import os
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ppx_hooks._support import arguments, devices, modes, modules
from ppx_hooks._support.generators import reseed
from ppx_hooks._support.optimizers import load_optimizer
from ppx_hooks.data.batches import batch_size
from ppx_hooks.distributed import launch, wrapping
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step.handler import Handler
from ppx_hooks.step.own_backward import WeightedBackward
from ppx_hooks.triggers import On


class Distribute(StockExtension):
    """Under ``torchrun``, trains on all ranks as one run. Under ``python``, it trains alone.

    It joins the process group, picks this rank's device, wraps the models, and has the manager
    divide the data, join the reports and make every decision once.

    Args:
        strategy: "ddp", or "fsdp" to shard parameters, gradients and optimizer state.
        shard: Whether loaders need dividing among the ranks. By default each one is examined.
        units: For FSDP, the module classes to shard one by one. By default, the members of each
            ``ModuleList``. The rest of a model is one more unit.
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
        shard: bool | None = None,
        units: type[nn.Module] | tuple[type[nn.Module], ...] | None = None,
        timeout: float = 1800,
        **options: Any,
    ) -> None:
        self._strategy = arguments.one_of("strategy", str(strategy).lower(), ("ddp", "fsdp"))
        if units is not None and self._strategy != "fsdp":
            raise ValueError("units says how FSDP shards a model. Give strategy='fsdp' too.")
        wrapping.check_options(self._strategy, options)
        self._shard, self._units, self._options = shard, units, options
        self._timeout = datetime.timedelta(seconds=float(arguments.exact("timeout", timeout)))
        self._detours = contextlib.ExitStack()
        self._own_buffers = contextlib.ExitStack()

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        # Last, so that other hooks may still change the models.
        manager.extend(self._wrap_all, f"{self.name}/wrap", On("after_init"), phase="last")
        handler = getattr(manager.trainer, "handler", None)
        if _world_size() > 1 and (not isinstance(handler, Handler) or handler.runs_own_code):
            weights = _OwnStepWeights()
            # Innermost, so that the backward passes of other extensions stay as they are.
            manager.extend(
                weights.begin, f"{self.name}/weigh", On("before_train_iter"), phase="last"
            )
            manager.extend(weights, f"{self.name}/weighed", phase="first")

    def before_init(self, manager: ExtensionsManager) -> None:
        if manager.ranks.size > 1:
            return  # Another Distribute has done this.
        if not manager.device_given and manager.device.type == "cpu":
            manager.device = launch.default_device()
        if _world_size() > 1:
            manager.device = launch.own_device(manager.device)
            devices.make_current(manager.device)
            if not dist.is_initialized():
                launch.join(manager.device, self._timeout)
                # The group outlives the run: the script may go on with its models, or another run.
                atexit.register(_leave)
            manager.ranks = Ranks(launch.host_group(self._timeout), self._shard)

    def _wrap_all(self, manager: ExtensionsManager) -> None:
        ranks = manager.ranks
        if ranks.size == 1:
            return
        self.wrap_models(manager)
        for hook in wrapping.average_unwrapped(
            manager.raw_models.values(), manager.optimizers.values()
        ):
            self._detours.callback(hook.remove)
        seed = ranks.from_main("the seed", torch.initial_seed())
        # Rank 0 keeps the streams of a single process. Ranks that get one batch draw alike.
        if ranks.data.rank:
            reseed(seed, ranks.data.rank)

    def wrap_models(self, manager: ExtensionsManager) -> None:
        """Wrap each of the run's models. Override it to choose the modules yourself."""
        for name, model in manager.raw_models.items():
            manager.raw_models[name] = self.wrap(manager, model)

    def wrap(self, manager: ExtensionsManager, model: nn.Module) -> nn.Module:
        """Return `model` made parallel over the ranks. One that is parallel already is left."""
        if manager.ranks.size == 1 or wrapping.is_parallel(model):
            return model
        optimizers = [o for o in manager.optimizers.values() if modules.trains(o, model)]
        if self._strategy == "fsdp":
            states = [optimizer.state_dict() for optimizer in optimizers]
            wrapping.shard(model, optimizers, manager.device, self._units, self._options)
            for optimizer, state in zip(optimizers, states, strict=True):
                if state["state"]:
                    load_optimizer(optimizer, state)
            return model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            wrapping.copy_from_main(model)
            return model
        wrapper = nn.parallel.DistributedDataParallel(model, **self._options)
        if manager.ranks.size > 2:
            wrapping.settle_buckets(wrapper)
        self._detours.enter_context(wrapping.Detour(wrapper, optimizers))
        return wrapper

    def before_test(self, manager: ExtensionsManager) -> None:
        """Evaluate with rank 0's buffers, which are those that a checkpoint's weights have."""
        if manager.ranks.size > 1:
            models = manager.evaluator.modules
            for buffer in self._own_buffers.enter_context(modes.buffers_kept(models)):
                wrapping.broadcast(buffer)

    def after_test(self, manager: ExtensionsManager) -> None:
        self._own_buffers.close()

    def finalize(self, manager: ExtensionsManager) -> None:
        self._own_buffers.close()
        self._detours.close()
        if manager.error is not None and not isinstance(
            manager.error, SystemExit | KeyboardInterrupt
        ):
            atexit.unregister(_leave)  # Leaving in good order would wait for the other ranks.


class _OwnStepWeights:
    """Weights the backward passes that the script makes itself, by each rank's count."""

    same_on_all_ranks, reports, reads_update = True, False, False

    def __init__(self) -> None:
        self._iteration = contextlib.ExitStack()
        self._loops: set[Hashable] = set()

    def begin(self, manager: ExtensionsManager) -> None:
        self._iteration.close()  # A hand-written loop may have given its last iteration up.
        models, samples = manager.raw_models.values(), manager.batch_size
        if samples is None:
            samples = 1 if manager.batch is None else batch_size(manager.batch)
        if samples == 0:  # A filler must not change running statistics.
            self._iteration.enter_context(modes.buffers_kept(models))
        self._iteration.enter_context(
            WeightedBackward(samples, manager.ranks.data, models, self._loops)
        )

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        self._iteration.close()

    on_exception = finalize = after_train_iter


def _world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
