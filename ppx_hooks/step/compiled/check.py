"""Checks compiled code by an experiment: it and the eager code start from one state.

Both are undone afterwards, so a check that passes does not change a run by a single bit.
"""

import contextlib
import functools
import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals import compiler, steps
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modules
from ppx_hooks._support.objects.walk import reachable
from ppx_hooks._support.rng import Generators
from ppx_hooks._support.serialization.digests import digest
from ppx_hooks.batches.structure import leaves
from ppx_hooks.step import gradients
from ppx_hooks.step.compiled import outcome
from ppx_hooks.step.compiled.outcome import Comparison, Key, Outcome
from ppx_hooks.step.forward import loss_in
from ppx_hooks.step.sandbox import CannotCheckError, WatchingSandbox

# A value may be off by this share of its size, or by this many epsilons in a coarse type.
_TOLERANCE, _EPSILONS = 1e-3, 4
# A deep model can amplify rounding far beyond that. Eager passes with errors of the size of
# rounding then show by how much. These are their seeds.
_NOISES = 1, -1, 2, -2, 3, -3
_LOSS_SCALE = 1024.0  # Without it, gradients in fp16 would vanish.


class _EagerError(Exception):
    """The eager code has failed in the sandbox."""


class Mismatch(NamedTuple):
    """How compiled code has differed, and whether only the optimizer's step can be at fault."""

    why: str
    is_of_the_step: bool


class Made(NamedTuple):
    """What a run gives back: its function's result, its loss, and its gradients with their norm."""

    result: Any = None
    loss: Any = None
    norm: Tensor | None = None
    gradients: Mapping[Tensor, Tensor] = {}

    @classmethod
    def of(cls, result: Any) -> "Made":
        """Return that for the result of a forward pass."""
        return cls(result, loss_in(result))


class Check:
    """One comparison of compiled code with eager code.

    Args:
        owners: The models, the functions that compute the loss, and the generators that they use.
        optimizers: Those whose step is part of the compiled code.
    """

    def __init__(
        self,
        owners: Sequence[Any],
        optimizers: Sequence[Optimizer] = (),
        clip_norm: float | None = None,
    ) -> None:
        self._sandbox, self._optimizers = WatchingSandbox(owners, optimizers), optimizers
        self._clip_norm = clip_norm
        self._stepped = [p for optimizer in optimizers for p in modules.parameters_of(optimizer)]
        self._names = dict(self._named(lambda model: model.named_parameters()))
        for number, parameter in enumerate(self._stepped):
            self._names.setdefault(parameter, f"parameter {number}")

    @property
    def assigns_to_weights(self) -> bool:
        """Whether the code that has been compared has assigned to a parameter's ``data``."""
        return self._sandbox.has_moved

    def of_passes(
        self, eager: Callable[[], Any], compiled: Callable[[], Made], has_backward: bool
    ) -> Mismatch | None:
        """Compare a forward pass, and the gradients that its loss gives."""

        def with_gradients(made: Made) -> Made:
            if not has_backward:
                return made
            return made._replace(gradients=_gradients(made.loss * _LOSS_SCALE, list(self._names)))

        return self._compare(
            lambda: with_gradients(Made.of(eager())), lambda: with_gradients(compiled())
        )

    def of_update(self, eager: Callable[[], Any], compiled: Callable[[], Made]) -> Mismatch | None:
        """Compare a whole update, of which `eager` makes only the forward pass.

        Adam makes a full step out of a gradient that is a mere rounding error. So the gradients
        are compared on their own, and the eager step is then given those of the compiled code.
        """
        theirs: dict[Tensor, Tensor] = {}

        def compiled_update() -> Made:
            made = compiled()._replace(gradients=self._held_gradients())
            theirs.update({p: gradient.cpu() for p, gradient in made.gradients.items()})
            return made

        def eager_update() -> Made:
            for parameter in self._stepped:
                parameter.grad = None
            made = Made.of(eager())
            _hand_out(_gradients(made.loss, self._stepped))
            made = made._replace(norm=self._clip(), gradients=self._held_gradients())
            _hand_out(theirs)
            self._step()
            return made

        return self._compare(eager_update, compiled_update, eager_goes_last=True)

    def of_step(self, compiled: Callable[[], Tensor | None]) -> Mismatch | None:
        """Compare clipping and the step, for the gradients that the parameters have."""

        def eager() -> Made:
            norm = self._clip()
            self._step()
            return Made(norm=norm)

        return self._compare(eager, lambda: Made(norm=compiled()))

    def _held_gradients(self) -> dict[Tensor, Tensor]:
        return {p: p.grad for p in self._stepped if p.grad is not None}

    def _clip(self) -> Tensor | None:
        limit = self._clip_norm
        return None if limit is None else gradients.clip(self._optimizers, limit)

    @torch.no_grad()
    def _step(self) -> None:
        """Step without the hooks, which must hear only of real steps."""
        for optimizer in self._optimizers:
            step = steps.bare_step(optimizer)
            assert step is not None
            step(optimizer)

    def _compare(
        self, eager: Callable[[], Made], compiled: Callable[[], Made], eager_goes_last: bool = False
    ) -> Mismatch | None:
        sandbox, before = self._sandbox, _sampled(self._state())
        again = functools.partial(self._run_eagerly, eager)
        try:
            expected, draws = again()
            found, compiled_draws = self._run(compiled, sandbox.update_undone())
            if draws != compiled_draws or self._repeats_draws(compiled, draws):
                return Mismatch(_differed("the state of a random number generator"), False)
            expected = again()[0] if eager_goes_last else expected
            comparison = Comparison(before, expected, max(_TOLERANCE, _EPSILONS * sandbox.epsilon))
            if errors := comparison.errors(found):
                errors = self._beyond_rounding(errors, comparison, again)
        except _EagerError as error:  # If the script is at fault, the eager update now raises it.
            return Mismatch(f"its check against eager code failed with: {error}", False)
        if not errors:
            return None
        kind, name, _ = min(errors, key=lambda key: key.kind in outcome.OF_THE_STEP)
        return Mismatch(_differed(f"{kind} {name}"), kind in outcome.OF_THE_STEP)

    def _repeats_draws(self, compiled: Callable[[], Made], after_one_call: str) -> bool:
        """Return whether a second call leaves the script's generators where the first did.

        The next check would show that too, but not in a resumed run, which has traced anew.
        """
        if after_one_call == self._draws():
            return False
        _, after_two = self._run(lambda: (compiled(), compiled())[1], self._sandbox.update_undone())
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
            left = {
                k: error for k, error in left.items() if not error <= comparison.reach(k, noisy)
            }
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
            made = run()
            values: dict[Key, Any] = {Key(outcome.LOSS, "loss"): made.loss}
            beside = {**reported, "grad_norm": made.norm, "beside the loss": made.result}
            for name, value in beside.items():
                scalars = (leaf for leaf in leaves(value) if getattr(leaf, "ndim", None) == 0)
                values |= {Key(outcome.REPORT, name, str(n)): s for n, s in enumerate(scalars)}
            for parameter, gradient in made.gradients.items():
                key = Key(outcome.GRADIENT, self._names[parameter])
                values |= {key: gradient, key._replace(part="sums"): outcome.sums(gradient)}
            return _sampled(values | self._state()), self._draws()

    def _draws(self) -> str:
        return digest(Generators(self._sandbox.own_generators).capture())

    def _state(self) -> dict[Key, Any]:
        """Return the buffers, the weights, and what the optimizers keep for them."""
        buffers = self._named(lambda model: model.named_buffers(remove_duplicate=False))
        state: dict[Key, Any] = {Key(outcome.BUFFER, name): buffer for buffer, name in buffers}
        for parameter, name in self._names.items():
            state[Key(outcome.WEIGHT, name)] = parameter
            for optimizer in self._optimizers:
                kept = optimizer.state.get(parameter, {})
                state |= {Key(outcome.STATE, name, part): value for part, value in kept.items()}
        return state

    def _named(self, tensors_of: Callable[[Any], Any]) -> Iterator[tuple[Tensor, str]]:
        models = self._sandbox.modules
        for number, model in enumerate(models):
            for name, tensor in tensors_of(model):
                yield tensor, f"{name} of model {number + 1}" if number else name


def generators_in_globals(owners: Sequence[Any]) -> list[random.Random]:
    """Return Python's generators among the globals of the files that define the owners' code.

    Compiled code repeats their first draw. With a rare branch, only their state shows that.
    """
    parts = (part for owner in owners for _, part in reachable(owner))
    code = (type(part).forward if isinstance(part, nn.Module) else part for part in parts)
    files = {id(each.__globals__): each.__globals__ for each in code if inspect.isfunction(each)}
    return [x for names in files.values() for x in names.values() if type(x) is random.Random]


def _gradients(loss: Tensor, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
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
    return {p: gradient for p, gradient in zip(trained, found, strict=True) if gradient is not None}


def _hand_out(found: Mapping[Tensor, Tensor]) -> None:
    """Give parameters copies of gradients. Autograd may return one tensor for two of them."""
    for parameter, gradient in found.items():
        parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _sampled(values: Mapping[Key, Any]) -> Outcome:
    samples = {key: outcome.sample(value) for key, value in values.items()}
    return {key: sample for key, sample in samples.items() if sample is not None}


def _differed(what: str) -> str:
    return f"in a check, {what} was not the same in compiled and in eager code"
