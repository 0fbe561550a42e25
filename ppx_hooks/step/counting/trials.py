"""Single runs of a loss for an experiment, which leave models and reports as they were.

All ranks make the same runs and take the first rank's numbers, so they go on alike.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals import dynamo
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modules
from ppx_hooks.batches.structure import cloned, leaves, map_batch
from ppx_hooks.distributed import wrapping
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step import gradients
from ppx_hooks.step.counting import watcher
from ppx_hooks.step.counting.evidence import DECLARED, Run, TermReading
from ppx_hooks.step.counting.formulas import Countable
from ppx_hooks.step.counting.rows import numbers_in
from ppx_hooks.step.counting.terms import Addend, Seen, as_one, detached
from ppx_hooks.step.counting.trace import Trace
from ppx_hooks.step.counting.verdict import COUNTED, ELEMENTS, LABELS, WHOLE
from ppx_hooks.step.forward import Computation
from ppx_hooks.step.sandbox import WatchingSandbox

T = TypeVar("T")
_TOPIC = "a run of the loss"


class TrialError(Exception):
    """The loss cannot be run in that way. If the script is at fault, training will show it."""


@contextlib.contextmanager
def unheard(models: Sequence[nn.Module]) -> Iterator[None]:
    """Keep a block's forward passes from the logs, and from DDP's messages."""
    with modules.kept_local(models), gradients.unsynchronised(models), reports_apart():
        yield


class Trials:
    """Call `explore` first. Random draws go on from run to run, so that noise shows.

    Attributes:
        failure: The latest error of the script's code, in one line.
    """

    def __init__(self, computation: Computation, models: Sequence[nn.Module], ranks: Ranks) -> None:
        self._computation, self._models, self._ranks = computation, models, ranks
        self.sandbox = WatchingSandbox([*map(modules.unwrap, models), *computation.owners])
        # In an evaluation the models are bare, but a call with gradients would still reach DDP.
        self._wrapped = [*models, *filter(None, map(wrapping.detour_of, self.sandbox.modules))]
        self._may_have_gradients = not modules.sharded_units(models)  # FSDP expects a backward.
        self._needs_gradients, self.failure = False, ""

    def explore(self, batch: Any, keep_scores: bool) -> tuple[Seen, watcher.Layout]:
        """Trace a whole pass. Its result is the output and the target, if there is a `loss_fn`."""
        seen, self._layout = self._attempt(
            lambda: watcher.explore(self._computation, cloned(batch), self._models, keep_scores),
            has_gradients=torch.is_grad_enabled() and self._may_have_gradients,
            is_watched=True,
        )
        if not seen.addends:
            raise TrialError
        # A divisor with a gradient is no count, which the runs without gradients could not tell.
        self._ignored, self._trained_divisors = seen.ignored, _trained_divisors(seen)
        pair = seen.result[:2] if self._computation.predict else None
        # The graph is as large as a step's, so none of it is kept.
        return Seen(*detached(tuple(seen._replace(result=pair, scored=())))), self._layout

    def predict(self, batch: Any) -> Any:
        """Return the model's output and the target."""
        return self._attempt(lambda: self._computation.predict(cloned(batch)))

    def compute(self, batch: Any, rows: Sequence[int]) -> Run:
        """Run the model and the loss on a batch that holds those rows."""

        def run() -> Run:
            given = cloned(batch)
            seen = watcher.watch(self._computation, given, self._models, self._layout, Trace())
            countable = Countable(batch, self._computation.target_of(batch), len(rows))
            return self._read(seen, countable, rows)

        try:
            return self._ranks.from_main(_TOPIC, self._attempt(run, self._needs_gradients))
        except TrialError:
            if self._needs_gradients or not self._may_have_gradients:
                raise
        self._needs_gradients = True  # It may take gradients itself, as a penalty on them does.
        return self.compute(batch, rows)

    def score(self, pair: Any, rows: Sequence[int]) -> Run:
        """Run the `loss_fn` alone, in 32 bits, on an output and a target that hold those rows."""
        self.sandbox.has_sent = False  # Only the last run counts: DDP sends once for itself.

        def run() -> Run:
            output, target = map_batch(pair[0], _differentiable), map_batch(pair[1], _in_32_bits)
            with _SizingTrace() as trace:
                result = self._computation.score_precisely(output, target)
            floats = [x for x in leaves(output) if getattr(x, "requires_grad", False)]
            by_row = [x for x in floats if x.shape[:1] == (len(rows),)]
            seen, countable = watcher.seen_by(trace, result, {}), Countable(None, target, len(rows))
            sizes = [numbers_in(pair), *trace.sizes]
            return self._read(seen, countable, rows, by_row)._replace(sizes=sizes)

        return self._ranks.from_main(_TOPIC, self._attempt(run, True, is_watched=True))

    def _read(
        self, seen: Seen, batch: Countable, rows: Sequence[int], outputs: Sequence[Tensor] = ()
    ) -> Run:
        terms, trained = {}, self._trained_divisors | _trained_divisors(seen)
        for key, addend in _with_whole(seen).items():
            own = addend.divisors().items()
            divisors = {name: _number(n) for name, n in own if (key, name) not in trained}
            over = COUNTED if torch.is_tensor(addend.divisor()) else ELEMENTS
            over = over if addend.labels is None else LABELS
            slopes = _slopes(addend.value, outputs, rows)
            terms[key] = TermReading(_number(addend.value), divisors, over, slopes)
        parts = [reading.value for key, reading in terms.items() if key != WHOLE]
        if abs(sum(parts) - terms[WHOLE].value) > 0.05 * sum(map(abs, parts)):
            terms = {WHOLE: terms[WHOLE]}  # The trace has missed a write to one of them.
        counts = {formula: batch.by(formula) or 0.0 for formula in batch.of_values(self._ignored)}
        declared = {} if seen.declared is None else {DECLARED: _number(seen.declared)}
        return Run(len(rows), terms, counts | declared)

    def _attempt(
        self, run: Callable[[], T], has_gradients: bool = False, is_watched: bool = False
    ) -> T:
        result: list[T] = []
        with (
            self.sandbox.watched() if is_watched else self.sandbox.models_kept(),
            unheard(self._wrapped),
            torch.set_grad_enabled(has_gradients),
            dynamo.eagerly(),
        ):
            try:
                result.append(run())
            except Exception as error:  # The script's code may raise anything on rows of a batch.
                failure = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        if self._ranks.any(_TOPIC, not result):
            self.failure = self._ranks.from_first("its error", None if result else lambda: failure)
            raise TrialError
        return result[0]


class _SizingTrace(Trace):
    """A trace that notes the size of every tensor that is made."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        self.sizes += [result.numel()] if isinstance(result, Tensor) else []
        return result


def _with_whole(seen: Seen) -> dict[str, Addend]:
    addends = {key: each for key, each in (seen.addends or {}).items() if not each.is_dummy}
    return addends | {WHOLE: as_one(seen.loss, list((addends or seen.addends or {}).values()))}


def _trained_divisors(seen: Seen) -> set[tuple[str, str]]:
    return {
        (key, name)
        for key, addend in _with_whole(seen).items()
        for name, divisor in addend.divisors().items()
        if getattr(divisor, "requires_grad", False)
    }


def _slopes(value: Any, outputs: Sequence[Tensor], rows: Sequence[int]) -> dict[int, float]:
    """Return by row the sum of the absolute gradients of `value`, or nothing if it has none."""
    if not outputs or not getattr(value, "requires_grad", False):
        return {}
    found = torch.autograd.grad(value, outputs, retain_graph=True, allow_unused=True)
    sums = [each.abs().reshape(len(rows), -1).sum(1) for each in found if each is not None]
    return dict(zip(rows, torch.stack(sums).sum(0).tolist(), strict=True)) if sums else {}


def _number(value: Any) -> float:
    return float(modules.joined(value.detach()) if isinstance(value, Tensor) else value)


def _in_32_bits(part: Any) -> Any:
    is_short = isinstance(part, Tensor) and part.is_floating_point() and part.itemsize < 4
    return part.float() if is_short else part


def _differentiable(part: Any) -> Any:
    if not isinstance(part, Tensor) or not part.is_floating_point():
        return part
    return _in_32_bits(part).detach().requires_grad_().clone()  # The loss may write to it.
