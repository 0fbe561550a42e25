"""Runs a loss on parts of a batch, to gather the evidence for a verdict.

A `loss_fn` is run on rows of the model's output, which is cheap and free of the model's noise. Any
other loss is run with the model, in eval mode. All ranks run the same rows and take the first
rank's numbers, so they make the same calls and come to the same verdict.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals import dynamo
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modes, modules
from ppx_hooks.batches.splitting import CannotSplitError, are_equal, shared_values, take_rows
from ppx_hooks.batches.structure import cloned, known_size, leaves, map_batch
from ppx_hooks.distributed import wrapping
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step import gradients
from ppx_hooks.step.counting import watcher
from ppx_hooks.step.counting.formulas import SAMPLES, Countable
from ppx_hooks.step.counting.rows import FEW_NUMBERS, FEW_ROWS, Rows, numbers_in
from ppx_hooks.step.counting.terms import Piece, Seen, as_one
from ppx_hooks.step.counting.trace import UNSEEN, Trace
from ppx_hooks.step.counting.verdict import (
    COUNTED,
    ELEMENTS,
    LABELS,
    WHOLE,
    Evidence,
    Rule,
    Run,
    TermReading,
    Verdict,
    decide,
)
from ppx_hooks.step.forward import Computation
from ppx_hooks.step.sandbox import WatchingSandbox

T = TypeVar("T")
#: The most numbers in any tensor that a loss gets or makes on joined outputs: 512 MiB in fp32.
MOST_JOINED = 2**27
_REPEATS_UNDER_NOISE = 6


class _FailedError(Exception):
    """The script's code has raised on some rank. If it does so in training too, that will show."""


class Experiment:
    """One look at a loss, which leaves models and reports as they were.

    Args:
        pieces: What `shared_pieces` gave.

    Attributes:
        generators: The runs draw from these, so that noise shows. The caller puts them back.
    """

    def __init__(
        self,
        computation: Computation,
        pieces: Sequence[Piece],
        models: Sequence[nn.Module],
        ranks: Ranks,
    ) -> None:
        self._computation, self._pieces = computation, pieces
        self._models, self._ranks = models, ranks
        self._sandbox = WatchingSandbox([*map(modules.unwrap, models), *computation.owners])
        # In an evaluation the models are bare, but a call with gradients would still reach DDP.
        detours = map(wrapping.detour_of, self._sandbox.modules)
        self._wrapped = [*models, *(each for each in detours if each is not None)]
        self.generators = self._sandbox.generators
        self._learned: set[tuple[str, str]] = set()
        self._needs_gradients, self._failure = False, ""
        self._seen: Seen | None = None
        self._layout = watcher.Layout((), False)
        self._sizes: list[list[int]] = []

    def explore(self, keep_scores: bool) -> tuple[Seen, watcher.Layout] | None:
        """Make a traced pass over the first piece. Returns None if that fails."""
        # Gradients show which divisors are learned. FSDP would expect a backward pass to follow.
        has_gradients = torch.is_grad_enabled() and not modules.sharded_units(self._models)
        look = self._computation, cloned(self._pieces[0].batch), self._models, keep_scores
        try:
            seen, self._layout = self._trial(lambda: watcher.explore(*look), has_gradients, True)
        except _FailedError:
            return None
        if not seen.addends:  # It has no loss.
            return None
        self._learned = {
            (key, name)
            for key, addend in _with_whole(seen).items()
            for name, divisor in addend.divisors().items()
            if getattr(divisor, "requires_grad", False)
        }
        pair = seen.result[:2] if self._computation.predict else None
        parts = pair, seen.loss, seen.declared, seen.addends, seen.counts, (), seen.ignored
        self._seen = Seen(*map_batch(parts, _detached))  # The graph is as large as a step's.
        return self._seen._replace(result=None), self._layout

    def verdict(self) -> Verdict:
        """Make the runs, after `explore`, and return what they show."""
        piece = self._pieces[0]
        shapes = [leaf.shape for leaf in leaves(piece.batch) if getattr(leaf, "ndim", 0) > 1]
        lengths = {shape[1] for shape in shapes}
        may_be_time_first = len(lengths) == 1 and (
            not piece.is_collated or piece.samples in lengths
        )
        is_time_first = may_be_time_first and all(shape[0] != piece.samples for shape in shapes)
        verdict, evidence = self._first_of(
            [] if is_time_first else [self._at_outputs, self._at_inputs]
        )
        # A mean whose divisor does not grow with the rows may be one over the second axis.
        is_mean = verdict.is_confirmed and not any(r.is_sum for r in verdict.rules.values())
        if may_be_time_first and not is_mean and (not evidence or _has_fixed_divisor(evidence)):
            turned, _ = self._first_of([functools.partial(self._at_inputs, 1)])
            has_divisors = any(rule.divisor for rule in turned.rules.values())
            if turned.is_confirmed and (has_divisors or is_time_first):
                return turned
        return verdict if evidence is not None else self._first_of([self._doubled_whole])[0]

    def _first_of(self, tries: Sequence[Callable[[], Any]]) -> tuple[Verdict, Evidence | None]:
        for attempt in tries if self._seen is not None else ():
            with contextlib.suppress(_FailedError, CannotSplitError):
                return attempt()  # type: ignore[no-any-return]
        why = "it could not be run on a part of a batch" + (self._failure and f" ({self._failure})")
        return Verdict({WHOLE: Rule("unknown")}, why_apart=why), None

    # The three ways to get evidence.

    def _at_outputs(self) -> tuple[Verdict, Evidence]:
        assert self._seen is not None and self._seen.addends is not None
        if self._seen.result is None:
            raise _FailedError
        pairs, predict = [self._seen.result], self._computation.predict
        for piece in self._pieces[1:] if self._pieces[0].samples < FEW_ROWS else ():
            if sum(map(numbers_in, pairs)) < FEW_NUMBERS or len(pairs) == piece.samples == 1:
                pairs.append(self._trial(functools.partial(predict, cloned(piece.batch))))
        sizes = [known_size(list(pair)) or 0 for pair in pairs]
        if not all(sizes) or self._numbers_its_rows() or self._has_totals(sizes[0]):
            raise _FailedError
        rows = Rows(pairs, sizes)
        evidence = self._evidence(self._score, rows)
        terms = evidence.single[0].terms
        if len(terms) > 2 and any(key.startswith(UNSEEN) for key in terms):
            raise _FailedError  # The model has made a term, which does not follow the rows.
        verdict = decide(evidence)
        if sizes[0] != self._pieces[0].samples:  # The rows are tokens, say, or a graph's nodes.
            for rule in verdict.rules.values():
                if not rule.is_sum:
                    rule.formulas = ["0 rows 0" if f == SAMPLES else f for f in rule.formulas]
        if not verdict.is_confirmed:
            verdict.why_apart = self._why_not_joined(rows, evidence)
            verdict.most_joined = 0 if verdict.why_apart else self._most_joined(evidence)
        return verdict, evidence

    def _at_inputs(self, axis: int = 0) -> tuple[Verdict, Evidence]:
        batches = [piece.batch for piece in self._pieces]
        sizes = [piece.samples for piece in self._pieces]
        if axis:
            sizes = [
                next(x.shape[1] for x in leaves(b) if getattr(x, "ndim", 0) > 1) for b in batches
            ]
        if self._numbers_its_rows():
            raise _FailedError
        rows = Rows(batches, sizes, axis)
        with self._quietest_mode(rows.take(sorted(rows.first)), len(rows.first)) as is_quiet:
            evidence = self._evidence(self._compute, rows, is_quiet)
        return self._with_model(evidence)

    def _doubled_whole(self) -> tuple[Verdict, Evidence]:
        """Double a batch whose rows cannot be taken apart, such as one of chosen and rejected."""
        batch, size = self._pieces[0][:2]
        doubled = map_batch(batch, lambda part: torch.cat([part] * 2) if _has_rows(part) else part)
        with self._quietest_mode(batch, size):
            once = functools.partial(self._compute, batch, range(size))
            twice = functools.partial(self._compute, doubled, range(2 * size))
            evidence = _repeated(
                once, twice, _REPEATS_UNDER_NOISE if _differ(once(), once()) else 1
            )
        verdict, evidence = self._with_model(evidence)
        # Doubling breaks a batch that has halves or indices, so only what it confirms counts.
        verdict.why_apart = "its batch cannot be cut into samples"
        for rule in verdict.rules.values():
            rule.status = rule.status if rule.is_confirmed else "unchecked"
        return verdict, evidence

    def _with_model(self, evidence: Evidence) -> tuple[Verdict, Evidence]:
        evidence = evidence._replace(has_16_bits=self._sandbox.epsilon > 1e-4)
        verdict = decide(evidence)
        has_loss_fn = self._computation.predict is not None
        verdict.why_apart = _NO_ROWS if has_loss_fn else "only a loss_fn can get joined outputs"
        return verdict, evidence

    def _evidence(
        self, run: Callable[[Any, Sequence[int]], Run], rows: Rows, is_quiet: bool = True
    ) -> Evidence:
        def on(chosen: Sequence[int]) -> Run:
            return run(rows.take(sorted(chosen)), sorted(chosen))  # Their order may matter.

        single = on(rows.first)
        if not is_quiet or _differ(single, on(rows.first)):
            half = rows.by_fullness[: max(rows.size // 2, 1)]
            return _repeated(lambda: on(half), lambda: on(half * 2), _REPEATS_UNDER_NOISE)
        doubled = on(rows.first * 2)
        if not rows.rest:
            return Evidence([single], [doubled])
        return Evidence([single], [doubled], on(rows.rest), on(rows.first + rows.rest))

    @contextlib.contextmanager
    def _quietest_mode(self, batch: Any, size: int) -> Iterator[bool]:
        """Put the models in eval mode if they make the same terms there, and yield whether so."""
        assert self._seen is not None and self._seen.addends is not None
        calls = {addend.call for addend in self._seen.addends.values()}
        with modes.in_mode(self._models, training=False):
            try:
                found = self._compute(batch, range(size)).terms
            except _FailedError:
                found = {}
            if calls <= {key.rpartition(" ")[0] for key in found}:
                yield True
                return
        yield False

    # Whether a function of the whole batch can get the joined outputs.

    def _why_not_joined(self, rows: Rows, evidence: Evidence) -> str:
        if self._sandbox.has_sent:
            return "it talks to other ranks itself"
        if evidence.both is None:
            return "it draws random numbers" if len(evidence.single) > 1 else _NO_ROWS
        assert self._seen is not None
        piece, chosen = self._pieces[0], sorted(rows.first + rows.rest)
        if known_size(list(self._seen.result)) != piece.samples:
            return _NO_ROWS
        if self._other_rows is not None:  # A table of all pairs has no rows of its own.
            rows_taken, pair = self._other_rows
            if _shapes(pair) != _shapes(take_rows(self._seen.result, rows_taken, piece.samples)):
                return _NO_ROWS
        chosen[:2] = chosen[1::-1]
        with contextlib.suppress(_FailedError):
            if not _differ(evidence.both, self._score(rows.take(chosen), chosen), 1e-4):
                return ""
        return "it depends on the order of the rows"

    def _most_joined(self, evidence: Evidence) -> int:
        """Return the samples at which a tensor of the loss, by its growth, gets too large."""
        single, doubled = self._sizes[0], self._sizes[2]
        if len(single) != len(doubled):
            single, doubled = [max(single)], [max(doubled)]
        factors = [
            (MOST_JOINED / before) ** (1 / math.log2(after / before))
            for before, after in zip(single, doubled, strict=True)
            if after >= 2 * before > 0
        ]
        return max(int(evidence.single[0].rows * min(factors, default=MOST_JOINED)), 1)

    @functools.cached_property
    def _other_rows(self) -> tuple[list[int], Any] | None:
        """Some rows of the first piece that are not as many as it has, with the model's output."""
        batch, size, *_ = self._pieces[0]
        rows = [0, 0] if size != 2 else [0, 0, 0]
        try:
            some = take_rows(batch, rows, size)
            return rows, self._trial(functools.partial(self._computation.predict, some))
        except (CannotSplitError, _FailedError):
            return None

    def _has_totals(self, size: int) -> bool:
        """Return whether the output has a value that is not per row and depends on the rows."""
        assert self._seen is not None
        if not (own := shared_values(self._seen.result[0], size)):
            return False
        rows, pair = self._other_rows or ([], None)
        return pair is None or self._ranks.any(
            "a total", not are_equal(own, shared_values(pair[0], len(rows)))
        )

    def _numbers_its_rows(self) -> bool:
        """Return whether each batch holds 0, 1, 2 and so on, which rows of it would point past."""
        return all(
            any(
                isinstance(leaf, Tensor)
                and leaf.shape == (size,)
                and leaf.tolist() == [*range(size)]
                for leaf in leaves(batch)
            )
            and size > 2
            for batch, size, *_ in self._pieces
        )

    # Single runs.

    def _compute(self, batch: Any, rows: Sequence[int]) -> Run:
        def run() -> Run:
            given = cloned(batch)
            seen = watcher.watch(self._computation, given, self._models, self._layout, Trace())
            countable = Countable(batch, self._computation.target_of(batch), len(rows))
            return self._read(seen, countable, rows)

        try:
            return self._ranks.from_main(
                "a run of the loss", self._trial(run, self._needs_gradients)
            )
        except _FailedError:
            if self._needs_gradients or modules.sharded_units(self._models):
                raise
        self._needs_gradients = True  # It may take gradients itself, as a penalty on them does.
        return self._compute(batch, rows)

    def _score(self, pair: Any, rows: Sequence[int]) -> Run:
        self._sandbox.has_sent = False  # Only the last run counts: DDP sends once for itself.

        def run() -> Run:
            output, target = map_batch(pair[0], _differentiable), map_batch(pair[1], _in_32_bits)
            with _Measuring() as trace:
                result = self._computation.score_precisely(output, target)
            self._sizes.append([numbers_in(pair), *trace.sizes])
            outputs = [x for x in leaves(output) if _has_rows(x, len(rows)) and x.requires_grad]
            seen = watcher.seen_by(trace, result, {})
            return self._read(seen, Countable(None, target, len(rows)), rows, outputs)

        return self._ranks.from_main("a run of the loss", self._trial(run, True, is_watched=True))

    def _read(
        self, seen: Seen, countable: Countable, rows: Sequence[int], outputs: Sequence[Tensor] = ()
    ) -> Run:
        assert self._seen is not None
        terms = {}
        for key, addend in _with_whole(seen).items():
            divisors = {
                name: _number(divisor)
                for name, divisor in addend.divisors().items()
                if (key, name) not in self._learned and not getattr(divisor, "requires_grad", False)
            }
            slopes = _slopes(addend.value, outputs, rows)
            over = COUNTED if torch.is_tensor(addend.divisor()) else ELEMENTS
            over = over if addend.labels is None else LABELS
            terms[key] = TermReading(_number(addend.value), divisors, over, slopes)
        parts = [reading.value for key, reading in terms.items() if key != WHOLE]
        if abs(sum(parts) - terms[WHOLE].value) > 0.05 * sum(map(abs, parts)):
            terms = {WHOLE: terms[WHOLE]}  # The trace has missed a write to one of them.
        formulas = {f: countable.count(f) or 0.0 for f in countable.of_values(self._seen.ignored)}
        declared = None if seen.declared is None else _number(seen.declared)
        return Run(len(rows), terms, declared, formulas)

    def _trial(
        self, run: Callable[[], T], has_gradients: bool = False, is_watched: bool = False
    ) -> T:
        """Return what `run` gives, with all else undone but that the generators go on."""
        result: list[T] = []
        with contextlib.ExitStack() as stack:
            sandbox = self._sandbox
            stack.enter_context(sandbox.watched() if is_watched else sandbox.models_kept())
            stack.enter_context(modules.kept_local(self._wrapped))
            stack.enter_context(gradients.unsynchronised(self._wrapped))
            stack.enter_context(reports_apart())
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            stack.enter_context(dynamo.eagerly())
            try:
                result.append(run())
            except Exception as error:  # The script's code may raise anything on rows of a batch.
                failure = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        if self._ranks.any("a run of the loss", not result):
            self._failure = self._ranks.from_first("its error", None if result else lambda: failure)
            raise _FailedError
        return result[0]


_NO_ROWS = "the model's outputs do not have one row for each sample"


class _Measuring(Trace):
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


def _repeated(once: Callable[[], Run], twice: Callable[[], Run], repeats: int) -> Evidence:
    return Evidence([once() for _ in range(repeats)], [twice() for _ in range(repeats)])


def _with_whole(seen: Seen) -> dict[str, Any]:
    addends = {key: each for key, each in (seen.addends or {}).items() if not each.is_dummy}
    return addends | {WHOLE: as_one(seen.loss, list((addends or seen.addends or {}).values()))}


def _has_fixed_divisor(evidence: Evidence) -> bool:
    single, doubled = evidence.single[0].terms, evidence.doubled[0].terms
    if single.keys() != doubled.keys():
        return False
    pairs = ((reading, doubled[key]) for key, reading in single.items())
    return any("counted" in a.divisors and a.divisors == b.divisors for a, b in pairs)


def _differ(left: Run, right: Run, tolerance: float = 1e-6) -> bool:
    one, other = left.terms[WHOLE].value, right.terms[WHOLE].value
    return abs(one - other) > tolerance * abs(one)


def _slopes(value: Any, outputs: Sequence[Tensor], rows: Sequence[int]) -> dict[int, float]:
    """Return by row the sum of the absolute gradients of `value`, or nothing if it has none."""
    if not outputs or not getattr(value, "requires_grad", False):
        return {}
    found = torch.autograd.grad(value, outputs, retain_graph=True, allow_unused=True)
    sums = [each.abs().reshape(len(rows), -1).sum(1) for each in found if each is not None]
    return dict(zip(rows, torch.stack(sums).sum(0).tolist(), strict=True)) if sums else {}


def _number(value: Any) -> float:
    return float(modules.joined(value.detach()) if isinstance(value, Tensor) else value)


def _shapes(data: Any) -> list[torch.Size]:
    return [leaf.shape for leaf in leaves(data) if isinstance(leaf, Tensor)]


def _has_rows(part: Any, size: int | None = None) -> bool:
    return isinstance(part, Tensor) and part.ndim > 0 and size in (None, len(part))


def _detached(part: Any) -> Any:
    return part.detach() if isinstance(part, Tensor) else part


def _in_32_bits(part: Any) -> Any:
    is_short = isinstance(part, Tensor) and part.is_floating_point() and part.itemsize < 4
    return part.float() if is_short else part


def _differentiable(part: Any) -> Any:
    if not isinstance(part, Tensor) or not part.is_floating_point():
        return part
    return _in_32_bits(part).detach().requires_grad_().clone()  # The loss may write to it.
