"""Checks compiled code by an experiment: it and the eager code start from one state.

Both are undone afterwards, so a check that passes does not change a run by a single bit.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support.internals import compiler, steps
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modules
from ppx_hooks._support.serialization.digests import digest
from ppx_hooks.batches.structure import leaves
from ppx_hooks.step import gradients
from ppx_hooks.step.compiled import outcome
from ppx_hooks.step.compiled.outcome import Comparison, Key, Outcome
from ppx_hooks.step.compiled.sandbox import CannotCheckError, Sandbox
from ppx_hooks.step.forward import loss_in

# A value may be off by this share of its size, or by this many epsilons in a coarse type.
_TOLERANCE, _EPSILONS = 1e-3, 4
# A deep model can amplify rounding far beyond that. Eager passes with errors of the size of
# rounding then show by how much, and compiled code may be this many times further off.
_NOISES, _NOISE_FACTOR = (1, -1, 2, -2, 3, -3), 3
_LOSS_SCALE = 1024.0  # Without it, gradients in fp16 would vanish.


class _EagerError(Exception):
    """The eager code has failed in the sandbox."""


class Mismatch(NamedTuple):
    """How compiled code has differed, and whether only the optimizer's step can be at fault."""

    why: str
    is_of_the_step: bool


class Made(NamedTuple):
    """What a run gives back: its function's result, its loss, and the norm of its gradients."""

    result: Any = None
    loss: Any = None
    norm: Tensor | None = None

    @classmethod
    def of(cls, result: Any) -> "Made":
        """Return that for the result of a forward pass."""
        return cls(result, loss_in(result))


class Check:
    """One comparison of compiled code with eager code.

    Args:
        owners: The models, and the functions that compute the loss.
        optimizers: Those whose step is part of the compiled code.
    """

    def __init__(
        self,
        owners: Sequence[Any],
        optimizers: Sequence[Optimizer] = (),
        clip_norm: float | None = None,
    ) -> None:
        self._sandbox, self._optimizers = Sandbox(owners, optimizers), optimizers
        self._clip_norm = clip_norm
        self._stepped = [p for optimizer in optimizers for p in modules.parameters_of(optimizer)]
        self._gradients: Mapping[Tensor, Tensor | None] = {}
        self._names = dict(self._named(lambda model: model.named_parameters()))
        for number, parameter in enumerate(self._stepped):
            self._names.setdefault(parameter, f"parameter {number}")

    def of_passes(
        self, eager: Callable[[], Any], compiled: Callable[[], Made], has_backward: bool
    ) -> Mismatch | None:
        """Compare a forward pass, and the gradients that its loss gives."""

        def with_gradients(made: Made) -> Made:
            if has_backward:
                self._gradients = _gradients(made.loss * _LOSS_SCALE, list(self._names))
            return made

        return self._compare(
            lambda: with_gradients(Made.of(eager())), lambda: with_gradients(compiled())
        )

    def of_update(self, eager: Callable[[], Any], compiled: Callable[[], Made]) -> Mismatch | None:
        """Compare a whole update, of which `eager` makes only the forward pass."""

        def update() -> Made:
            for parameter in self._stepped:
                parameter.grad = None
            made = Made.of(eager())
            for parameter, gradient in _gradients(made.loss, self._stepped).items():
                # The step may write to it, and autograd may give one tensor for two parameters.
                if gradient is not None:
                    parameter.grad = torch.empty_like(parameter).copy_(gradient)
            return made._replace(norm=self._eager_step())

        return self._compare(update, compiled)

    def of_step(self, compiled: Callable[[], Tensor | None]) -> Mismatch | None:
        """Compare clipping and the step, for the gradients that the parameters have."""
        return self._compare(lambda: Made(norm=self._eager_step()), lambda: Made(norm=compiled()))

    @torch.no_grad()
    def _eager_step(self) -> Tensor | None:
        """Step without the hooks, which must hear only of real steps."""
        norm = None
        if self._clip_norm is not None:
            norm = gradients.clip(self._optimizers, self._clip_norm)
        for optimizer in self._optimizers:
            step = steps.bare_step(optimizer)
            assert step is not None
            step(optimizer)
        return norm

    def _compare(self, eager: Callable[[], Made], compiled: Callable[[], Made]) -> Mismatch | None:
        try:
            return self._mismatch(eager, compiled)
        except _EagerError as error:  # If the script is at fault, the eager update now raises it.
            return Mismatch(f"its check against eager code failed with: {error}", False)

    def _mismatch(self, eager: Callable[[], Made], compiled: Callable[[], Made]) -> Mismatch | None:
        sandbox, before = self._sandbox, _sampled(self._weights_and_buffers())
        again = functools.partial(self._run_eagerly, eager)
        expected, draws = again()
        # A faulty graph may step a parameter that the eager update leaves alone.
        states = [value for each in self._optimizers for value in leaves(list(each.state.values()))]
        for tensor in [p for p in self._stepped if p.requires_grad] + states:
            if isinstance(tensor, Tensor):
                sandbox.keep(tensor)
        found, compiled_draws = self._run(compiled, sandbox.undone())
        comparison = Comparison(before, expected, max(_TOLERANCE, _EPSILONS * sandbox.epsilon))
        if errors := comparison.errors(found):
            errors = self._beyond_rounding(errors, comparison, again)
        if draws != compiled_draws or self._repeats_draws(compiled, draws):
            return Mismatch(_differed("the state of a random number generator"), False)
        if not errors:
            return None
        kind, name, _ = min(errors, key=lambda key: key.kind in outcome.OF_THE_STEP)
        return Mismatch(_differed(f"{kind} {name}"), kind in outcome.OF_THE_STEP)

    def _repeats_draws(self, compiled: Callable[[], Made], after_one_call: str) -> bool:
        """Return whether a second call leaves the script's generators where the first did.

        The next check would show that too, but not in a resumed run, which has traced anew.
        """
        if after_one_call == digest(self._sandbox.generators.capture()):
            return False
        _, after_two = self._run(lambda: (compiled(), compiled())[1], self._sandbox.undone())
        return after_two == after_one_call

    def _beyond_rounding(
        self, errors: dict[Key, float], comparison: Comparison, again: Callable[..., Any]
    ) -> dict[Key, float]:
        """Return the errors that are larger than another way of rounding can make them."""
        left = errors
        for noise in _NOISES:
            if not left or not all(map(math.isfinite, left.values())):
                break
            noisy = again(noise)[0]
            reach = {key: _NOISE_FACTOR * comparison.distance(key, noisy) for key in left}
            left = {key: error for key, error in left.items() if not error <= reach[key]}
        if left:
            return left
        # The noise explains nothing if eager passes differ without it, as they do when they draw
        # from a generator that could not be put back. An accelerator adds gradients in any order.
        is_exact = self._sandbox.device.type == "cpu"
        unsteady = comparison.errors(again()[0])
        return errors if any(is_exact or key.kind == outcome.LOSS for key in unsteady) else {}

    def _run_eagerly(self, eager: Callable[[], Made], noise: int = 0) -> tuple[Outcome, str]:
        try:
            return self._run(eager, self._sandbox.eager(noise))
        except CannotCheckError:
            raise
        except torch.OutOfMemoryError:
            raise CannotCheckError("the eager code does not fit in memory") from None
        except Exception as error:
            raise _EagerError(compiler.cause_of(error)) from None

    def _run(
        self, run: Callable[[], Made], undone: contextlib.AbstractContextManager[None]
    ) -> tuple[Outcome, str]:
        """Return what a run has made, and a digest of the generators that the script holds."""
        with undone, reports_apart() as reported:
            result, loss, norm = run()
            values: dict[Key, Any] = {Key(outcome.LOSS, "loss"): loss}
            beside = {**reported, "grad_norm": norm, "beside the loss": result}
            for name, value in beside.items():
                scalars = (leaf for leaf in leaves(value) if getattr(leaf, "ndim", None) == 0)
                values |= {Key(outcome.REPORT, name, str(n)): s for n, s in enumerate(scalars)}
            values |= self._found_gradients() | self._weights_and_buffers() | self._state()
            self._gradients = {}
            return _sampled(values), digest(self._sandbox.generators.capture())

    def _found_gradients(self) -> dict[Key, Any]:
        found, values = self._gradients or {p: p.grad for p in self._stepped}, {}
        for parameter, gradient in found.items():
            if gradient is not None:
                # A sample may miss the few rows of an embedding that have a gradient.
                values[Key(outcome.GRADIENT, self._names[parameter], "norm")] = gradient.norm()
                values[Key(outcome.GRADIENT, self._names[parameter])] = gradient
        return values

    def _weights_and_buffers(self) -> dict[Key, Any]:
        weights = {Key(outcome.WEIGHT, name): parameter for parameter, name in self._names.items()}
        named = self._named(lambda model: model.named_buffers(remove_duplicate=False))
        return {Key(outcome.BUFFER, name): buffer for buffer, name in named} | weights

    def _state(self) -> dict[Key, Any]:
        return {
            Key(outcome.STATE, self._names[parameter], part): value
            for optimizer in self._optimizers
            for parameter in modules.parameters_of(optimizer)
            for part, value in optimizer.state.get(parameter, {}).items()
        }

    def _named(self, tensors_of: Callable[[Any], Any]) -> Iterator[tuple[Tensor, str]]:
        models = self._sandbox.modules
        for number, model in enumerate(models):
            for name, tensor in tensors_of(model):
                yield tensor, f"{name} of model {number + 1}" if number else name


def _gradients(loss: Tensor, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor | None]:
    """Return gradients without adding them to the parameters', which DDP would send."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained or not loss.requires_grad:
        return {}
    try:
        # Part of the graph may have been made before, and the real backward pass still needs that.
        with compiler.retaining_graphs():
            found = torch.autograd.grad(loss, trained, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        raise CannotCheckError("it uses checkpointing with use_reentrant=True") from None
    return dict(zip(trained, found, strict=True))


def _sampled(values: Mapping[Key, Any]) -> Outcome:
    samples = {key: outcome.sample(value) for key, value in values.items()}
    return {key: sample for key, sample in samples.items() if sample is not None}


def _differed(what: str) -> str:
    return f"in a check, {what} was not the same in compiled and in eager code"
