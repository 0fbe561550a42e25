"""Handler: what a model does with a batch, in training and in evaluation."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.console.messages import say
from ppx_hooks._support.garbage import collecting_rarely
from ppx_hooks._support.internals import replays
from ppx_hooks._support.internals.ppe_core import report
from ppx_hooks._support.models import modules
from ppx_hooks._support.plugins import Adaptable
from ppx_hooks.batches.structure import batch_size
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.manager.update import UnderWay
from ppx_hooks.step import forward
from ppx_hooks.step.counting.observer import Computation
from ppx_hooks.step.counting.terms import Count, declare_count, on_host
from ppx_hooks.step.forward import Outputs
from ppx_hooks.step.function import Step
from ppx_hooks.step.joining import note_addends, noted_addends
from ppx_hooks.step.stepper import Precision
from ppx_hooks.step.updater import Gate, MicroBatch, Updater

if TYPE_CHECKING:
    from ppx_hooks.step.compiled.forms import Compiled

Optimizers = Optimizer | str | Sequence[Optimizer | str]
_SEQUENCES = (list, tuple)


class Handler:
    """Turns batches into updates, and into losses for an Evaluator.

    Args:
        loss_fn: ``loss_fn(output, target)``, for batches of ``(inputs, target)``. Without it, the
            model takes the batch and returns the loss: a tensor, a "loss" key or a ``.loss``.
            Either may declare what it is a mean over, as ``(mean, count)`` or a "count" key.
        accumulate: The batches in one update. Its gradient is that of the joined batch.
        clip_norm: The largest gradient norm. The norm is reported as ``train/grad_norm``.
        precision: "fp32", "bf16", or "fp16", which adds a gradient scaler.
        count: ``count(batch)``, the items that the loss is a mean over. By default that is
            observed from the operations that compute the loss.
        step: ``step(manager, batch)``, which makes the whole update with `update`, or with
            `autocast`, `backward` and `step`. It may return scalars to report.
        compile: Whether to compile the whole update, and evaluations, into one graph each.

    Attributes:
        listeners: Functions that get each training batch, as a `MicroBatch`.
        gate: Decides whether each update is stepped. `extensions.Recover` sets it.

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
        compile: bool = False,
    ) -> None:
        for name, function in (("loss_fn", loss_fn), ("count", count), ("step", step)):
            if isinstance(function, type) or not (function is None or callable(function)):
                raise TypeError(
                    f"{name} must be a function or a callable object, not {function!r}."
                )
        self.accumulate = arguments.whole("accumulate", accumulate)
        self.clip_norm = (
            None if clip_norm is None else float(arguments.exact("clip_norm", clip_norm))
        )
        self._precision = Precision(precision)
        self.precision, self.device = self._precision.name, torch.device("cpu")
        self.listeners: list[Callable[[MicroBatch], None]] = []
        self.gate: Gate | None = None
        self.counts_given = count is not None or self.overrides("count")
        self.loss_fn, self._count, self.step_function = loss_fn, count, step
        self._callers: dict[nn.Module, Callable[[Any], Any]] = {}
        self._updater: Updater | None = None
        self.compiled: Compiled | None = None
        if arguments.flag("compile", compile):
            with collecting_rarely():  # The compiler takes seconds to import.
                from ppx_hooks.step.compiled import forms

            self.compiled = forms.Compiled(say, loss_fn)
        self._default_loss: Computation | None = None

    def overrides(self, method: str) -> bool:
        """Return whether a method of this handler is not that of `Handler` itself."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(Handler, method)

    # The parts to override.

    def forward(self, model: nn.Module, batch: Any) -> Outputs:
        """Run the model on one batch. Other scalars that come with the loss are reported."""
        return self._forward(model, batch)

    def _forward(self, model: nn.Module, batch: Any, watch: Any = None) -> Outputs:
        """`watch`, if given, calls the loss function in order to observe it."""
        loss_fn = self.loss_fn
        if loss_fn is None:
            output = result = self._caller(model)(batch)
            target = forward.target_of(batch)
        else:
            is_pair = type(batch) in _SEQUENCES and len(batch) == 2
            inputs, target = batch if is_pair else forward.split(batch)
            output = model(inputs) if type(inputs) is Tensor else self._caller(model)(inputs)
            as_is = type(output) is Tensor or not _is_from_torch(self.loss_fn)
            scores = output if as_is else forward.logits_of(output)
            result = loss_fn(scores, target) if watch is None else watch(loss_fn, scores, target)
        if type(result) is Tensor and not result.ndim:
            return tuple.__new__(Outputs, (output, target, result))  # Spares a Python call.
        loss, others = forward.take_loss(result, "The model" if loss_fn is None else "loss_fn")
        prefix = "train/" if torch.is_grad_enabled() else ""  # An evaluator adds its own.
        report({prefix + key: value for key, value in others.items()})
        return Outputs(output, target, loss)

    def _caller(self, model: nn.Module) -> Callable[[Any], Any]:
        if model not in self._callers:
            self._callers[model] = forward.caller(model, has_target=self.loss_fn is not None)
        return self._callers[model]

    def count(self, batch: Any) -> Count:
        """Return what the `count` option gives, or else the samples that the batch seems to hold.

        An override, like the option, says what the loss is a mean over.
        """
        if self._count is not None:
            return on_host(self._count(batch))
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
        computation = self._computation(_main(manager.raw_models))
        return {"loss": self._update(self._attached.optimizers, computation, None)}

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, with the loss scaled if the precision needs it."""
        scaler = self._precision.scaler
        (loss if scaler is None else scaler.scale(loss)).backward()

    def step(self, optimizers: Optimizers) -> None:
        """Unscale, clip and step. In fp16, an overflow skips the step: see `manager.skipped`."""
        updater = self._attached
        updater.step(updater.resolve(optimizers))

    def eval_step(self, models: Mapping[str, nn.Module], batch: Any) -> Outputs:
        """Run one batch of an evaluation."""
        with self.autocast():
            return self.forward(_main(models), batch)

    # What a step function calls.

    def update(self, optimizers: Optimizers, loss_of: Callable[[Any], Any]) -> Tensor:
        """Make a whole update of one or more optimizers, and return its mean loss.

        It zeroes their gradients, calls ``loss_of(batch)`` under autocast for each micro-batch
        of this iteration, runs the backward passes, clips and steps.
        """
        chosen = self._attached.resolve(optimizers)
        key = *chosen, getattr(loss_of, "__code__", None)
        compute = functools.partial(self._in_precision, _checked_loss, loss_of)
        return self._update(chosen, Computation(compute), key)

    def _update(self, optimizers: list[Optimizer], computation: Computation, key: Any) -> Tensor:
        loss, count = self._attached.update(optimizers, computation, key)
        if replays.are_possible():  # The step may run the model again before it returns these.
            loss, count, addends = replays.lasting((loss, count, noted_addends(loss)))
            note_addends(loss, addends)
            replays.make_lasting(self.manager.observation)
        declare_count(loss, count)  # It weights the loss in the logs, if the step returns that.
        return loss

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward pass in this handler's precision."""
        return self._precision.autocast(self.device)

    def _in_precision(self, function: Callable[..., Any], *args: Any) -> Any:
        with self.autocast():
            return function(*args)

    @property
    def manager(self) -> ExtensionsManager:
        """The manager that this handler trains for."""
        return self._attached.manager

    @property
    def _attached(self) -> Updater:
        if self._updater is None:
            raise RuntimeError(
                "This Handler belongs to no run. Give it to the Trainer; with a step function, "
                "as Handler(step=function)."
            )
        return self._updater

    # What the Trainer and the Evaluator call.

    def _computation(self, model: nn.Module) -> Computation:
        """Return a function from a batch to its `Outputs`, in this handler's precision."""
        is_default = not self.overrides("forward")
        compute = functools.partial(self._forward if is_default else self.forward, model)
        if self._precision.dtype is not None or self.overrides("autocast"):
            compute = functools.partial(self._in_precision, compute)
        has_loss_fn = is_default and self.loss_fn is not None
        is_torch_loss, replica = has_loss_fn and _is_from_torch(self.loss_fn), None
        if is_default and isinstance(model, nn.parallel.DistributedDataParallel):
            replica = model, self._computation(model.module).compute
        return Computation(compute, has_loss_fn, is_torch_loss, replica)

    def evaluating(self, models: Mapping[str, nn.Module]) -> Computation:
        """Return `eval_step` for these models."""
        if self.overrides("eval_step"):
            return Computation(functools.partial(self.eval_step, models))
        return self._computation(_main(models))

    def check(self, manager: ExtensionsManager) -> None:
        """Refuse what the default `train_step` would get wrong, and have the loss saved."""
        if not self.has_own_step:
            self._check_optimizers(manager)
        loss = self.loss_fn
        if isinstance(loss, nn.Module) and loss not in manager.raw_models.values():
            if any(modules.trains(optimizer, loss) for optimizer in manager.optimizers.values()):
                models = manager.raw_models
                main = {"main": _main(models)} if len(models) == 1 else {}
                models.update({**main, "loss": loss})
            elif not _is_from_torch(self.loss_fn) and next(loss.buffers(), None) is not None:
                manager.state_objects.setdefault("loss", loss)  # A running centre, say.

    def _check_optimizers(self, manager: ExtensionsManager) -> None:
        if not manager.optimizers:
            raise ValueError("There is no optimizer to step. Give the Trainer one.")
        trained = [_main(manager.raw_models)]
        if self.overrides("forward"):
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
        """Join a run whose models are on their device, before its checkpoint is restored."""
        self.place(manager.device)
        if self._updater is not None and self._updater.manager is not manager:
            self.listeners.clear()  # They belong to the run that this handler served before.
            if self.compiled is not None:
                self.compiled = type(self.compiled)(say, self.loss_fn)
        if self.compiled is not None:
            self.compiled.say = manager.say
        self._updater = Updater(self, manager, self._precision)
        self._default_loss = (
            None if self.has_own_step else self._computation(_main(manager.raw_models))
        )

    def place(self, device: torch.device) -> None:
        """Note the device of the models, and move the loss function there."""
        self.device = device
        if isinstance(self.loss_fn, nn.Module):
            self.loss_fn.to(device)

    @property
    def runs_own_code(self) -> bool:
        """Whether the script's code makes the updates."""
        return type(self) is not Handler or self.has_own_step

    @property
    def has_own_step(self) -> bool:
        """Whether a step function or an override takes the place of the default `train_step`."""
        return self.step_function is not None or self.overrides("train_step")

    @property
    def may_look(self) -> bool:
        """Whether the script's code runs within an update, after its forward pass."""
        return self.has_own_step or self.overrides("backward") or self.overrides("step")

    def under_way(self) -> UnderWay:
        """Return what the iteration has made so far."""
        return self._attached

    def count_on_host(self, batches: Sequence[Any], sizes: Sequence[int | None]) -> Sequence[Any]:
        """Return each batch's size, or what `count` gives for it. That of a filler stays 0."""
        if not self.counts_given and None not in sizes:
            return sizes
        if len(sizes) == 1 and sizes[0] is None:
            return [self.count(batches[0])]
        return [
            self.count(batch) if size is None or (size and self.counts_given) else size
            for batch, size in zip(batches, sizes, strict=True)
        ]

    def run(self, batches: Sequence[Any], sizes: Sequence[Any]) -> StepResult:
        """Make one iteration's update from its micro-batches, which are on the device."""
        updater = self._updater or self._attached
        updater.begin(batches, sizes)
        if self._default_loss is not None:
            return updater.run(self._default_loss)
        return updater.end(self.train_step(updater.manager, batches[-1]))


def _is_from_torch(loss_fn: Any) -> bool:
    inner = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
    inner = modules.unwrap(inner) if isinstance(inner, nn.Module) else inner
    return getattr(inner, "__module__", "").startswith("torch.")


def _checked_loss(loss_of: Callable[[Any], Any], batch: Any) -> Tensor:
    return forward.take_loss(loss_of(batch), "The loss function")[0]


def _main(models: Mapping[str, nn.Module]) -> nn.Module:
    if "main" in models:
        return models["main"]
    if len(models) == 1:
        return next(iter(models.values()))
    raise ValueError(
        f"The Handler runs one model, but there are {list(models)}. Name one of them 'main', "
        "or write a step function."
    )


@Adaptable
def as_handler(handler: Any) -> Any:
    """Return what a Trainer or an Evaluator runs for `handler`. Adapters register their types."""
    if isinstance(handler, type) or not (isinstance(handler, Handler) or callable(handler)):
        raise TypeError(
            f"The handler must be a Handler or a function step(manager, batch), not {handler!r}."
        )
    if isinstance(handler, nn.Module) or getattr(handler, "__module__", "").startswith("torch."):
        raise TypeError(f"{handler!r} is no handler. For a loss function, give Handler(loss_fn).")
    return handler
