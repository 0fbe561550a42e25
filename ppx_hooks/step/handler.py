"""Handler: what a model does with a batch, in training and in evaluation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pytorch_pfn_extras.reporting import report
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support import modules
from ppx_hooks.data.batches import batch_size
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.manager.manager import lifecycle_of
from ppx_hooks.metrics import logits_of
from ppx_hooks.step import forward, gradients
from ppx_hooks.step.class_loss import ClassLoss, Weigher, class_loss_of
from ppx_hooks.step.forward import Outputs
from ppx_hooks.step.function import Step, train_values
from ppx_hooks.step.updater import Updater

Weights = Sequence[tuple[float, float]]
_SEQUENCES = (list, tuple)


class Handler(Updater):
    """Turns batches into updates, and into losses for an Evaluator.

    Args:
        loss_fn: ``loss_fn(output, target)``, for batches of ``(inputs, target)``. Without it, the
            model takes the batch and returns the loss: a tensor, a "loss" key or a ``.loss``.
        accumulate: The batches in one update. Its gradient is that of the joined batch.
        clip_norm: The largest gradient norm. The norm is reported as ``train/grad_norm``.
        precision: "fp32", "bf16", or "fp16", which adds a gradient scaler.
        count: ``count(batch)``, the items that the loss is a mean over. Default: the batch size,
            but a cross-entropy of torch or Hugging Face is weighted by the targets that it scores.
        step: ``step(manager, batch)``, which makes the whole update with `update`, or with
            `autocast`, `backward` and `step`. It may return scalars to report.

    Attributes:
        observers: Functions that get the outputs and the count of each training micro-batch.

    To change one part, override `forward`, `backward`, `step`, `train_step` or `eval_step`.
    """

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        precision: str = "fp32",
        count: Callable[[Any], Any] | None = None,
        step: Step | None = None,
    ) -> None:
        for name, function in (("loss_fn", loss_fn), ("count", count), ("step", step)):
            if isinstance(function, type) or not (function is None or callable(function)):
                raise TypeError(
                    f"{name} must be a function or a callable object, not {function!r}."
                )
        super().__init__(accumulate, clip_norm, precision)
        self.loss_fn, self._count, self.step_function = loss_fn, count, step
        inner = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
        self._from_torch = getattr(inner, "__module__", "").startswith("torch.")
        self._callers: dict[nn.Module, Callable[[Any], Any]] = {}
        self._class_loss: ClassLoss | None = None

    # The parts to override.

    def forward(self, model: nn.Module, batch: Any) -> Outputs:
        """Run the model on one batch. Other scalars that come with the loss are reported."""
        if self.loss_fn is None:
            output = result = self._caller(model)(batch)
            target = forward.target_of(batch)
        else:
            is_pair = type(batch) in _SEQUENCES and len(batch) == 2
            inputs, target = batch if is_pair else forward.split(batch)
            output = model(inputs) if type(inputs) is Tensor else self._caller(model)(inputs)
            as_is = type(output) is Tensor or not self._from_torch
            result = self.loss_fn(output if as_is else logits_of(output), target)
        if type(result) is Tensor and not result.ndim:
            return tuple.__new__(Outputs, (output, target, result))  # Spares a Python call.
        loss, others = forward.take_loss(result, "The model" if self.loss_fn is None else "loss_fn")
        prefix = "train/" if torch.is_grad_enabled() else ""  # An evaluator adds its own.
        report({prefix + key: value for key, value in others.items()})
        return Outputs(output, target, loss)

    def _caller(self, model: nn.Module) -> Callable[[Any], Any]:
        if model not in self._callers:
            self._callers[model] = forward.caller(model, has_target=self.loss_fn is not None)
        return self._callers[model]

    def count(self, batch: Any) -> float:
        """Return the number of items that the batch's loss is a mean over."""
        if self._count is not None:
            return float(self._count(batch))
        # Inputs may put time first, or be ragged, but a target does not.
        if type(batch) in _SEQUENCES and len(batch) == 2:
            target = batch[1]
        else:
            target = None if self.loss_fn is None else forward.target_of(batch)
        if type(target) is Tensor and (shape := target.shape):
            return shape[0]
        return batch_size(batch)

    def train_step(self, manager: ExtensionsManager, batch: Any) -> Mapping[str, Any] | None:
        """Make one update, and return the scalars to report as ``train/<key>``."""
        if self.step_function is not None:
            return self.step_function(manager, batch)

        def loss_of(batch: Any) -> Any:
            outputs = manager.outputs = self.forward(self._model, batch)
            return outputs.loss

        return {"loss": self.update(self._optimizers, loss_of)}

    def eval_step(self, models: Mapping[str, nn.Module], batch: Any) -> Outputs:
        """Run one batch of an evaluation."""
        model = models["main"] if "main" in models else _main(models)
        if self._dtype is None:
            return self.forward(model, batch)
        with self.autocast():
            return self.forward(model, batch)

    # What the Trainer and the Evaluator call.

    @property
    def _counts_by_size(self) -> bool:
        return self._count is None and type(self).count is Handler.count

    def class_loss(self, models: Mapping[str, nn.Module], step: str) -> ClassLoss | None:
        """Return what is known of the loss that the method named `step` computes."""
        if any(getattr(type(self), own) is not getattr(Handler, own) for own in ("forward", step)):
            return None
        return class_loss_of(self.loss_fn, _main(models))

    def weigher(self, loss: ClassLoss | None) -> Weigher:
        """Return a function that gives a batch's items, and what its loss is a mean over."""
        if loss is not None and self._counts_by_size:
            return loss.weigher(self.count)
        return lambda batch: (items := self.count(batch), items)

    def check(self, manager: ExtensionsManager) -> None:
        """Refuse what the default `train_step` would get wrong, and have the loss saved."""
        if self.step_function is None and type(self).train_step is Handler.train_step:
            self._check_optimizers(manager)
        loss = self.loss_fn
        if isinstance(loss, nn.Module) and loss not in manager.raw_models.values():
            if any(modules.trains(optimizer, loss) for optimizer in manager.optimizers.values()):
                models = manager.raw_models
                main = {"main": _main(models)} if len(models) == 1 else {}
                models.update({**main, "loss": loss})
            elif not self._from_torch and next(loss.buffers(), None) is not None:
                manager.state_objects.setdefault("loss", loss)  # A running centre, say.

    def _check_optimizers(self, manager: ExtensionsManager) -> None:
        if not manager.optimizers:
            raise ValueError("There is no optimizer to step. Give the Trainer one.")
        trained = [_main(manager.raw_models)]
        if type(self).forward is not Handler.forward:
            trained = list(manager.raw_models.values())
        trained += [self.loss_fn] if isinstance(self.loss_fn, nn.Module) else []
        seen: set[Tensor] = set()
        for name, optimizer in manager.optimizers.items():
            own = modules.parameters_of(optimizer)
            if not any(modules.trains(optimizer, m) for m in trained) or not seen.isdisjoint(own):
                raise ValueError(
                    f"The Handler would never step optimizer {name!r} on parameters of its own: it "
                    "trains the main model, once a batch. Build the optimizer from that model's "
                    "parameters, or write a step function."
                )
            seen.update(own)

    def attach(self, manager: ExtensionsManager) -> None:
        super().attach(manager)
        self.place(manager.device)
        zeroing = {getattr(o.zero_grad, "__func__", None) for o in self._optimizers}
        options = self.step_function, self._dtype, self._closures, zeroing - {Optimizer.zero_grad}
        self._is_plain = type(self) is Handler and not any(options)
        self._has_bystanders = manager.ranks.size > 1 and len(manager.raw_models) > 1
        if "main" in manager.raw_models or len(manager.raw_models) == 1:
            self._model = _main(manager.raw_models)
            if self.step_function is None:
                self._class_loss = self.class_loss(manager.raw_models, "train_step")
        self.weigh = self.weigher(self._class_loss)

    def place(self, device: torch.device) -> None:
        """Note the device of the models, and move the loss function there."""
        self.device = device
        if isinstance(self.loss_fn, nn.Module):
            self.loss_fn.to(device)

    @property
    def runs_own_code(self) -> bool:
        """Whether the script's code makes the updates."""
        return type(self) is not Handler or self.step_function is not None

    def count_on_host(self, batches: Sequence[Any], sizes: Sequence[int | None]) -> Weights:
        """Return each batch's items, and what its loss is a mean over."""
        return list(map(self.weigh, batches))

    def run(self, batches: Sequence[Any], weights: Any) -> StepResult:
        """Make one iteration's update from its micro-batches, which are on the device."""
        manager, single = self.manager, len(batches) == 1
        items, terms = weights[0] if single else map(sum, zip(*weights, strict=True))
        self._batches, self._skipped = batches, set()
        even = manager.ranks.size == 1 or self._is_even(manager, batches)
        whole = even and single and items and not self._has_bystanders
        self._counts, loss_counts = map(list, zip(*weights, strict=True))
        self._shares = None if whole else gradients.Shares(loss_counts, manager.ranks, even)
        self._updated = False
        values = self.train_step(manager, batches[-1])
        if not single and not self._updated:
            raise RuntimeError(
                "With accumulate, a step function must call handler.update(optimizer, loss_of): "
                "its own batch is only the last of the micro-batches."
            )
        if self._unscaled:
            self._scaler.update()
            self._unscaled = False
        counts = {} if terms == items else {"train/loss": terms}
        reported = {} if values is None else train_values(values)
        return StepResult(reported, counts, items, None, self._skipped)

    def _is_even(self, manager: ExtensionsManager, batches: Sequence[Any]) -> bool:
        """Return whether all ranks are taken to have this update's counts, without a message."""
        plain = self._counts_by_size and (
            self._class_loss is None or self._class_loss.is_plain(batches[0])
        )
        feed = lifecycle_of(manager).parts.data.feed
        return plain and feed is not None and feed.were_full(len(batches))


def _main(models: Mapping[str, nn.Module]) -> nn.Module:
    if "main" in models:
        return models["main"]
    if len(models) == 1:
        return next(iter(models.values()))
    raise ValueError(
        f"The Handler runs one model, but there are {list(models)}. Name one of them 'main', "
        "or write a step function."
    )


@functools.singledispatch
def as_handler(handler: Any) -> Any:
    """Return what a Trainer or an Evaluator runs for `handler`. Adapters register their types."""
    if isinstance(handler, type) or not (isinstance(handler, Handler) or callable(handler)):
        raise TypeError(
            f"The handler must be a Handler or a function step(manager, batch), not {handler!r}."
        )
    if isinstance(handler, nn.Module) or getattr(handler, "__module__", "").startswith("torch."):
        raise TypeError(f"{handler!r} is no handler. For a loss function, give Handler(loss_fn).")
    return handler
