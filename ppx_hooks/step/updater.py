"""Updates: from losses to an optimizer step, in any precision and on any number of ranks."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support import arguments, modules
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import Summary
from ppx_hooks.step import forward, gradients

_NOTHING = contextlib.nullcontext()
_ALIASES = {"32": "fp32", "float32": "fp32", "bfloat16": "bf16", "16": "fp16", "float16": "fp16"}


class Updater:
    """The part of a `Handler` that step functions call."""

    def __init__(self, accumulate: int, clip_norm: float | None, precision: str) -> None:
        self.accumulate = arguments.whole("accumulate", accumulate)
        self.clip_norm = (
            None if clip_norm is None else float(arguments.exact("clip_norm", clip_norm))
        )
        precision = str(precision).lower().removeprefix("torch.").removesuffix("-mixed")
        precision = _ALIASES.get(precision, precision)
        self.precision = arguments.one_of("precision", precision, gradients.PRECISIONS)
        self.device = torch.device("cpu")
        self.observers: list[Callable[[forward.Outputs, float], None]] = []
        self._dtype = gradients.PRECISIONS[precision]
        self._manager: ExtensionsManager | None = None
        self._optimizers: list[Optimizer] = []
        self._closures: set[Optimizer] = set()
        # The iteration under way.
        self._batches: Sequence[Any] = ()
        self._counts: list[float] = []
        self._shares: gradients.Shares | None = None
        self._updated = self._unscaled = False
        self._skipped: set[Optimizer] = set()

    @property
    def manager(self) -> ExtensionsManager:
        """The manager that this handler trains for."""
        if self._manager is None:
            raise RuntimeError(
                "This Handler belongs to no run. Give it to the Trainer; with a step function, "
                "as Handler(step=function)."
            )
        return self._manager

    def attach(self, manager: ExtensionsManager) -> None:
        """Join a run whose models are on their device, before its checkpoint is restored."""
        self._manager, self.device = manager, manager.device
        self._optimizers = list(manager.optimizers.values())
        self._closures = {o for o in self._optimizers if _needs_closure(o)}
        if self.precision == "fp16":
            if self._closures:
                raise ValueError("An optimizer that needs a closure cannot use fp16. Use bf16.")
            self._scaler = manager.scalers.setdefault(
                "main", torch.amp.GradScaler(self.device.type)
            )

    def update(
        self, optimizers: Optimizer | str | Sequence[Optimizer | str], loss_of: Callable[[Any], Any]
    ) -> Tensor:
        """Make a whole update of one or more optimizers, and return its mean loss.

        It zeroes their gradients, calls ``loss_of(batch)`` under autocast for each micro-batch
        of this iteration, runs the backward passes, clips and steps.
        """
        chosen = self._optimizers if optimizers is self._optimizers else self._resolve(optimizers)
        if self._closures and not self._closures.isdisjoint(chosen):
            return self._step_with_closure(chosen, loss_of)
        loss = self._gradients(chosen, loss_of)
        self.step(chosen)
        return loss

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward pass in this handler's precision."""
        return _NOTHING if self._dtype is None else torch.autocast(self.device.type, self._dtype)

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, with the loss scaled if the precision needs it."""
        if self.precision == "fp16":
            loss = self._scaler.scale(loss)
        loss.backward()

    def step(self, optimizers: Optimizer | str | Sequence[Optimizer | str]) -> None:
        """Unscale, clip and step. In fp16, an overflow skips the step: see `manager.skipped`."""
        chosen = self._optimizers if optimizers is self._optimizers else self._resolve(optimizers)
        if self.precision != "fp16":
            if self.clip_norm is not None:
                self._clip(chosen)
            for optimizer in chosen:
                optimizer.step()
            return
        chosen = [o for o in chosen if any(p.grad is not None for p in modules.parameters_of(o))]
        if not chosen:  # An update with no items. The scaler would object.
            return
        self._unscaled = True
        if not gradients.unscale(self._scaler, chosen):
            self._skipped.update(chosen)
            return
        if self.clip_norm is not None:
            self._clip(chosen)
        for optimizer in chosen:
            self._scaler.step(optimizer)

    def _resolve(self, optimizers: Any) -> list[Optimizer]:
        known = self.manager.optimizers
        return [
            known[arguments.one_of("An optimizer's name", o, known)] if isinstance(o, str) else o
            for o in (optimizers if isinstance(optimizers, list | tuple) else [optimizers])
        ]

    def _clip(self, optimizers: list[Optimizer]) -> None:
        assert self.clip_norm is not None
        manager, key = self.manager, "train/grad_norm"
        if len(optimizers) < len(manager.optimizers):
            key += "/" + "+".join(n for n, o in manager.optimizers.items() if o in optimizers)
        manager.observation[key] = gradients.clip(optimizers, self.clip_norm)

    def _gradients(self, optimizers: list[Optimizer], loss_of: Callable[[Any], Any]) -> Tensor:
        for optimizer in optimizers:
            optimizer.zero_grad()
        self._updated = True
        if self._shares is not None:
            return self._accumulate(optimizers, loss_of, self._shares)
        loss = self._checked_loss(loss_of, 0)
        self.backward(loss)
        return loss.detach()

    def _checked_loss(self, loss_of: Callable[[Any], Any], index: int) -> Tensor:
        manager = self.manager
        earlier = manager.outputs if self.observers else None
        with self.autocast():
            loss = loss_of(self._batches[index])
            if manager.outputs is not earlier and isinstance(manager.outputs, forward.Outputs):
                for observer in self.observers:
                    observer(manager.outputs, self._counts[index])
        if type(loss) is Tensor and not loss.ndim:
            return loss
        return forward.take_loss(loss, "The loss function")[0]

    def _accumulate(
        self, optimizers: list[Optimizer], loss_of: Callable[[Any], Any], shares: gradients.Shares
    ) -> Tensor:
        manager, last = self.manager, len(self._batches) - 1
        alone = manager.ranks.size == 1
        always_local, local_until_last = self._local_models(optimizers)
        outer: dict[str, Any] = manager.reporter.observation
        reports = Summary()
        mean: Any = None
        for index, count in enumerate(shares.counts):
            if alone and not count:
                continue  # Its loss is a mean over nothing.
            # Ranks exchange gradients once, in the last backward pass.
            local = local_until_last if index < last else always_local
            with gradients.unsynchronised(local) if local else _NOTHING:
                inner = manager.reporter.observation = {} if last else outer
                loss = self._checked_loss(loss_of, index)
                manager.reporter.observation = outer
                if last:
                    reports.observe(inner, self._counts[index])
                if count:
                    divisor = shares.divisor(index)
                    self.backward(loss if divisor == 1 else loss / divisor)
                    part = (
                        loss.detach().float() * (count / sum(shares.counts))
                        if last
                        else loss.detach()
                    )
                    mean = part if mean is None else mean + part
                else:
                    with gradients.zeroed(loss):
                        self.backward(loss)
        for wrapper in modules.replicas(always_local):  # As a resumed run will find it.
            wrapper.require_forward_param_sync = True
        for key, (value, items) in reports.pairs().items():
            # A value keeps its count unless that is the update's own.
            is_usual = type(items) is float and items == sum(self._counts)
            outer[key] = value if is_usual else (value, items)
        return torch.zeros((), device=self.device) if mean is None else mean

    def _local_models(self, optimizers: list[Optimizer]) -> tuple[list[Any], list[Any]]:
        """Return the models that keep their gradients in the last micro-batch, and before it."""
        models = list(self.manager.raw_models.values())
        if len(models) == 1:
            return [], models
        trained = [m for m in models if any(modules.trains(o, m) for o in optimizers)]
        # FSDP would keep a bystander's unsent gradients where zero_grad cannot reach them.
        bystanders = [m for m in models if m not in trained and isinstance(m, modules.PARALLEL)]
        return bystanders, trained + bystanders

    def _step_with_closure(
        self, optimizers: list[Optimizer], loss_of: Callable[[Any], Any]
    ) -> Tensor:
        if len(optimizers) > 1:
            raise ValueError("An optimizer that needs a closure must be stepped on its own.")
        ranks, losses = self.manager.ranks, []

        def closure() -> Any:
            losses.append(self._gradients(optimizers, loss_of))
            if self.clip_norm is not None:
                self._clip(optimizers)
            if ranks.size == 1:
                return losses[-1]
            # A line search must see one loss on all ranks.
            count = 1 if self._shares is None else sum(self._shares.counts)
            sums = ranks.exchange("a closure's loss", (float(losses[-1]) * count, count))
            return torch.tensor(sum(s for s, _ in sums) / (sum(n for _, n in sums) or 1))

        optimizers[0].step(closure)
        return losses[0]


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
