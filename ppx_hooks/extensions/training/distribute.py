"""Distribute: from one process to many."""

import atexit
import contextlib
import datetime
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ppx_hooks._support import arguments, modes, modules
from ppx_hooks._support.generators import reseed
from ppx_hooks._support.optimizers import load_optimizer
from ppx_hooks.distributed import wrapping
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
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

    def before_init(self, manager: ExtensionsManager) -> None:
        if manager.ranks.size > 1:
            return  # Another Distribute has done this.
        device = manager.device
        if not manager.device_given and device.type == "cpu" and torch.cuda.is_available():
            device = torch.device("cuda")
        joined = dist.is_available() and dist.is_initialized()
        size = dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))
        if device.type == "cuda" and size > 1:
            device = torch.device(
                "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            )
            torch.cuda.set_device(device)
        manager.device = device
        if size > 1:
            if not joined:
                self._join(manager, "nccl" if device.type == "cuda" else "gloo")
            # Decisions and reports go over the host, and never queue behind the device's work.
            manager.ranks = Ranks(
                dist.new_group(backend="gloo", timeout=self._timeout), self._shard
            )

    def _join(self, manager: ExtensionsManager, backend: str) -> None:
        store, rank, size = next(dist.rendezvous("env://", timeout=self._timeout))
        # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
        store = dist.PrefixStore(
            f"ppx_hooks/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store
        )
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=self._timeout
        )
        # The group outlives the run: the script may go on with sharded models, or another run.
        atexit.register(_leave)

    def _wrap_all(self, manager: ExtensionsManager) -> None:
        ranks = manager.ranks
        if ranks.size == 1:
            return
        self.wrap_models(manager)
        for hook in wrapping.average_strays(
            manager.raw_models.values(), manager.optimizers.values()
        ):
            self._detours.callback(hook.remove)
        seed = ranks.from_main("the seed", torch.initial_seed())
        if not ranks.is_main:  # Rank 0 keeps the streams of a single process.
            reseed(seed, ranks.rank)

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


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
