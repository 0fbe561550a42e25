"""Handler: what a model does with a batch, in training and in evaluation."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.assignments import check_assignment
from ppx_hooks._support.console.messages import say
from ppx_hooks._support.garbage import collecting_rarely
from ppx_hooks._support.internals.ppe_core import report
from ppx_hooks._support.models import modules
from ppx_hooks._support.plugins import Adaptable
from ppx_hooks.batches.structure import batch_size, shallow_copy
from ppx_hooks.distributed import wrapping
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.manager.update import UnderWay
from ppx_hooks.step import forward
from ppx_hooks.step.counting import torch_losses
from ppx_hooks.step.counting.knowledge import Knowledge
from ppx_hooks.step.counting.terms import Count, Piece, on_host
from ppx_hooks.step.forward import Computation, Outputs
from ppx_hooks.step.function import Step
from ppx_hooks.step.joining import weighted
from ppx_hooks.step.stepper import Precision
from ppx_hooks.step.trimming.state import PaddingHint, Trimming
from ppx_hooks.step.trimming.updates import Cutter
from ppx_hooks.step.updater import MicroBatch, StepGate, Updater

if TYPE_CHECKING:
    from ppx_hooks.step.compiled.forms import Compiled

Optimizers = Optimizer | str | Sequence[Optimizer | str]
_FUNCTIONS = ("loss_fn", "compute_loss")


class Handler:
    """Turns batches into updates, and into losses for an Evaluator.

    Args:
        loss_fn: ``loss_fn(output, target)``, for batches of ``(inputs, target)``. Without it, the
            model takes the batch and returns the loss: a tensor, a "loss" key or a ``.loss``.
            Either may declare what it is a mean over, as ``(mean, count)`` or a "count" key.
        compute_loss: ``compute_loss(model, batch)``, which returns what such a model would.
        accumulate: The batches in one update. Its gradient is that of the joined batch.
        clip_norm: The largest gradient norm. The norm is reported as ``train/grad_norm``.
        precision: "fp32", "bf16", or "fp16", which adds a gradient scaler.
        count: ``count(batch)``, the items that the loss is a mean over. By default an
            experiment on the first batch finds that out.
        step: ``step(manager, batch)``, which makes the whole update with `update`, or with
            `autocast`, `backward` and `step`. It may return scalars to report.
        compile: Whether to compile the whole update, and evaluations, into one graph each.
        trim: Whether to make the same updates without computing padding, or logits that no label
            scores. By default it is off, and the run says so if it would pay.
        max_tokens: The most positions in one pass. It implies `trim`.

    Attributes:
        listeners: Functions that get each training batch, as a `MicroBatch`.
        gate: Decides whether each update is stepped. `extensions.Recover` sets it.
        knowledge: What has been learned of each loss, by name.
        trimming: The settings and verdicts of `trim`, if that is on.

    `accumulate`, `clip_norm`, `loss_fn` and `compute_loss` may be assigned between updates.

    To change one part, override `forward`, `backward`, `step`, `train_step` or `eval_step`.
    """

    device = torch.device("cpu")
    compiled: "Compiled | None" = None

    def __init__(
        self,
        loss_fn: Callable[..., Any] | None = None,
        *,
        compute_loss: Callable[[Any, Any], Any] | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        precision: str = "fp32",
        count: Callable[[Any], Any] | None = None,
        step: Step | None = None,
        compile: bool = False,
        trim: bool | None = None,
        max_tokens: int | None = None,
    ) -> None:
        self._updater: Updater | None = None
        self._callers: dict[nn.Module, Callable[[Any], Any]] = {}
        self._said: set[str] = set()
        self._count = _function("count", count)
        self._step_function: Step | None = _function("step", step)
        self._precision = Precision(precision)
        self.knowledge: dict[str, Knowledge] = {}
        self.trimming = _trimming(trim, max_tokens, self._precision)
        self._hint = PaddingHint() if trim is None and max_tokens is None else None
        self.loss_fn, self.compute_loss = loss_fn, compute_loss
        self.accumulate, self.clip_norm = accumulate, clip_norm
        self.listeners: list[Callable[[MicroBatch], None]] = []
        self.gate: StepGate | None = None
        self.counts_given = count is not None or self.overrides("count")
        if arguments.flag("compile", compile):
            with collecting_rarely():  # The compiler takes seconds to import.
                from ppx_hooks.step.compiled import forms

            self.compiled = forms.Compiled(say)
        self._default_loss: Computation | None = None
        self._received: dict[int, tuple[Any, bool]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        """Check a setting whenever it is given. The next update uses it."""
        if name == "accumulate":
            value = arguments.whole(name, value)
        elif name == "clip_norm":
            value = None if value is None else float(arguments.exact(name, value))
        elif name in _FUNCTIONS:
            self._change_loss(name, _function(name, value))
        elif name in ("count", "step") and type(self) is Handler:
            raise AttributeError(f"A Handler's {name} cannot be assigned. Pass it to Handler().")
        elif type(self) is Handler:  # A subclass has its own attributes.
            check_assignment(self, name)
        super().__setattr__(name, value)

    def _change_loss(self, name: str, function: Any) -> None:
        known = {key: vars(self).get(key) for key in _FUNCTIONS}
        if all(each is not None for each in (known | {name: function}).values()):
            raise ValueError("Give the Handler a loss_fn or compute_loss, and not both.")
        vars(self)[name] = function
        self._takes_target = (own := vars(self).get("loss_fn")) is None or forward.takes_target(own)
        self._is_torch_loss = own is not None and torch_losses.options_of(own) is not None
        if function is not known[name]:
            self._callers.clear()
            self._forget()
            if self._updater is not None:
                self.attach(self._updater.manager)

    def _forget(self) -> None:
        self.knowledge.clear()
        if self.trimming is not None:
            self.trimming.load_state_dict({})

    @property
    def precision(self) -> str:
        """The number format of the forward passes. It cannot change."""
        return self._precision.name

    def overrides(self, method: str) -> bool:
        """Return whether a method of this handler is not that of `Handler` itself."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(Handler, method)

    # The parts to override.

    def forward(self, model: nn.Module, batch: Any) -> Outputs:
        """Run the model on one batch. Other scalars that come with the loss are reported."""
        if self.loss_fn is not None:
            return self._score(*self._predict(model, batch))
        own = self.compute_loss
        result = self._caller(model)(batch) if own is None else own(model, batch)
        loss = _reported_loss(result, "The model" if own is None else "compute_loss")
        return Outputs(result, forward.target_of(batch), loss)

    def _predict(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        inputs, target = forward.split(batch) if self._takes_target else (batch, None)
        return model(inputs) if type(inputs) is Tensor else self._caller(model)(inputs), target

    def _score(self, output: Any, target: Any) -> Outputs:
        loss_fn = self.loss_fn
        assert loss_fn is not None
        as_is = type(output) is Tensor or not self._is_torch_loss
        scores = output if as_is else forward.logits_of(output)
        result = loss_fn(scores, target) if self._takes_target else loss_fn(scores)
        return Outputs(output, target, _reported_loss(result, "loss_fn"))

    def _target_of(self, batch: Any) -> Any:
        return forward.split(batch)[1] if self._takes_target else None

    def _caller(self, model: nn.Module) -> Callable[[Any], Any]:
        if model not in self._callers:
            has_target = self.loss_fn is not None and self._takes_target
            self._callers[model] = forward.caller(model, has_target)
        return self._callers[model]

    def count(self, batch: Any) -> Count:
        """Return what the `count` option gives, or else the samples that the batch seems to hold.

        An override, like the option, says what the loss is a mean over.
        """
        if self._count is not None:
            return on_host(self._count(batch))
        # Inputs may put time first, or be ragged, but a target does not.
        if type(batch) in (list, tuple) and len(batch) == 2:
            target = batch[1]
        else:
            target = None if self.loss_fn is None else forward.target_of(batch)
        if type(target) is Tensor and (shape := target.shape):
            return shape[0]
        return batch_size(batch)

    def train_step(self, manager: ExtensionsManager, batch: Any) -> Mapping[str, Any] | None:
        """Make one update, and return the scalars to report as ``train/<key>``."""
        if self._step_function is not None:
            return self._step_function(manager, batch)
        computation = self._computation(_main(manager.raw_models))
        return {"loss": self._attached.update(self._attached.optimizers, computation, None)}

    def backward(self, loss: Tensor, count: Any = None) -> None:
        """Run the backward pass, with the loss scaled if the precision needs it.

        Args:
            count: What the loss is a mean over on this rank. If all ranks give theirs, the
                gradient is that of their joined batch. See `ppx_hooks.weighted`.
        """
        if count is not None:
            loss = weighted(self.manager, loss, count)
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
        return self._attached.update(chosen, Computation(compute, owners=self._owners), key)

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

        def in_precision(function: Callable[..., Any]) -> Callable[..., Any]:
            is_needed = self._precision.dtype is not None or self.overrides("autocast")
            return functools.partial(self._in_precision, function) if is_needed else function

        inner = modules.without_parallel("", model)
        if self.compute_loss is not None and wrapping.detour_of(inner) is model:
            model = inner  # The function may use attributes that the wrapper lacks.
        compute = in_precision(functools.partial(self.forward, model))
        computation = Computation(compute, owners=self._owners)
        if self.overrides("forward"):
            return computation
        if isinstance(model, nn.parallel.DistributedDataParallel) and self.compute_loss is None:
            replica = model, self._computation(model.module).compute
            computation = computation._replace(replica=replica)
        if self.loss_fn is None:
            return computation
        return computation._replace(
            target_of=self._target_of,
            predict=in_precision(functools.partial(self._predict, model)),
            score=in_precision(self._score),
            score_precisely=self._score,
            torch_loss=self.loss_fn if self._is_torch_loss else None,
        )

    @property
    def _owners(self) -> list[Any]:
        own = [self.loss_fn, self.compute_loss, None if type(self) is Handler else self]
        own += [getattr(function, "__self__", None) for function in own[:2]]
        return [owner for owner in own if owner is not None]

    def say_once(self, text: str) -> None:
        """Tell the user something of the loss, which its training and evaluations may all find."""
        if text not in self._said:
            self._said.add(text)
            if self._updater is not None:
                self._updater.manager.say(text)
            elif not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
                say(text)

    def state_dict(self) -> dict[str, Any]:
        """Return what has been learned of the losses, and what has been compiled."""
        losses = {name: own.state_dict() for name, own in self.knowledge.items()}
        plans = self.compiled.state_dict() if self.compiled else {}
        trimming = self.trimming.state_dict() if self.trimming else {}
        return {"losses": losses, "plans": plans, "trimming": trimming}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave."""
        losses = state.get("losses", {})
        for name in {*self.knowledge, *losses}:
            self.knowledge.setdefault(name, Knowledge()).load_state_dict(losses.get(name, {}))
        if self.compiled:
            self.compiled.load_state_dict(state.get("plans", {}))
        if self.trimming:
            self.trimming.load_state_dict(state.get("trimming", {}))

    def release(self) -> None:
        """Take this handler's hooks off the models, at the end of a run or of an evaluation."""
        if self.trimming is not None:
            self.trimming.hook.remove()

    def evaluating(self, models: Mapping[str, nn.Module]) -> Computation:
        """Return `eval_step` for these models."""
        if self.overrides("eval_step"):
            return Computation(functools.partial(self.eval_step, models), owners=self._owners)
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
            elif not self._is_torch_loss and next(loss.buffers(), None) is not None:
                manager.state_objects.setdefault("loss", loss)  # A running centre, say.

    def _check_optimizers(self, manager: ExtensionsManager) -> None:
        if not manager.optimizers:
            raise ValueError("There is no optimizer to step. Give the Trainer one.")
        trained = [_main(manager.raw_models)]
        if self.overrides("forward") or self.compute_loss is not None:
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
            self._forget()
            self._said.clear()
            if self.compiled is not None:
                self.compiled = type(self.compiled)(say)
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
        return self._step_function is not None or self.overrides("train_step")

    @property
    def may_look(self) -> bool:
        """Whether the script's code runs within an update, after its forward pass."""
        return self.has_own_step or self.overrides("backward") or self.overrides("step")

    @property
    def cutter(self) -> Cutter:
        """What has cut the latest update into pieces."""
        return self._attached.cutter

    def under_way(self) -> UnderWay:
        """Return what the iteration has made so far."""
        return self._attached

    def count_on_host(self, batches: Sequence[Any], sizes: Sequence[int | None]) -> Sequence[Any]:
        """Return each batch's size, or what `count` gives for it. That of a filler stays 0."""
        return [
            self.count(batch) if size is None or (size and self.counts_given) else size
            for batch, size in zip(batches, sizes, strict=True)
        ]

    def receive(
        self, batches: Sequence[Any], on_host: Sequence[Any], sizes: Sequence[int | None]
    ) -> Sequence[Any]:
        """Note what the next update's batches were before their move, and count them there.

        Reading a batch on the device would be a wait. Extensions come between this and `run`, and
        may leave a batch out or replace it, so each is known by its identity.
        """
        self._received.clear()
        for batch, own, size in zip(batches, on_host, sizes, strict=True):
            own = shallow_copy(own) if self.loss_fn is None else own  # A model may pop its labels.
            self._received[id(batch)] = own, size is not None
        return self.count_on_host(on_host, sizes)

    def run(self, batches: Sequence[Any], sizes: Sequence[Any]) -> StepResult:
        """Make one iteration's update from its micro-batches, which are on the device."""
        updater, received = self._attached, self._received
        pieces = [
            Piece(batch, size, *received.get(id(batch), ()))
            for batch, size in zip(batches, sizes, strict=True)
        ]
        received.clear()
        if self._hint is not None and updater.manager.iteration < PaddingHint.UPDATES:
            if line := self._hint.after([piece.on_host for piece in pieces]):
                self.say_once(line)
        updater.begin(pieces)
        if self._default_loss is not None:
            return updater.run(self._default_loss)
        return updater.end(self.train_step(updater.manager, batches[-1]))


def _function(name: str, function: Any) -> Any:
    if isinstance(function, type) or not (function is None or callable(function)):
        raise TypeError(f"{name} must be a function or a callable object, not {function!r}.")
    return function


def _trimming(trim: bool | None, max_tokens: int | None, precision: Precision) -> Trimming | None:
    is_on = max_tokens is not None if trim is None else arguments.flag("trim", trim)
    if max_tokens is None:
        return Trimming(None, precision) if is_on else None
    if not is_on:
        raise ValueError("max_tokens needs trim. Leave out either max_tokens or trim=False.")
    return Trimming(arguments.whole("max_tokens", max_tokens), precision)


def _reported_loss(result: Any, source: str) -> Tensor:
    """Return the loss in a result, and report the scalars beside it."""
    loss, others = forward.take_loss(result, source)
    if others:
        prefix = "train/" if torch.is_grad_enabled() else ""  # An evaluator adds its own.
        report({prefix + key: value for key, value in others.items()})
    return loss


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
