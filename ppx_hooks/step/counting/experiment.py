"""Runs a loss on parts of a batch, to gather the evidence for a verdict.

A `loss_fn` is run on rows of the model's output, which is cheap and free of the model's noise. Any
other loss is run with the model, on rows of the batch. Failing that, the batch is only doubled.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support.models import modes
from ppx_hooks.batches.splitting import CannotSplitError, are_equal, shared_values, take_rows
from ppx_hooks.batches.structure import known_size, leaves, map_batch
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting.evidence import Evidence, Run, decide
from ppx_hooks.step.counting.formulas import SAMPLES, TARGET_ROWS
from ppx_hooks.step.counting.rows import FEW_NUMBERS, FEW_ROWS, Rows, numbers_in
from ppx_hooks.step.counting.terms import Piece, Seen
from ppx_hooks.step.counting.trace import UNSEEN
from ppx_hooks.step.counting.trials import TrialError, Trials
from ppx_hooks.step.counting.verdict import WHOLE, Rule, Verdict
from ppx_hooks.step.counting.watcher import Layout
from ppx_hooks.step.forward import Computation

#: The most numbers in any tensor that a loss gets or makes on joined outputs: 512 MiB in fp32.
MOST_JOINED = 2**27
_REPEATS_UNDER_NOISE = 6
_NO_ROWS = "the model's outputs do not have one row for each sample"


class Experiment:
    """One look at a loss. The caller puts the random state back.

    Args:
        pieces: What `shared_pieces` gave.
    """

    def __init__(
        self,
        computation: Computation,
        pieces: Sequence[Piece],
        models: Sequence[nn.Module],
        ranks: Ranks,
    ) -> None:
        self._trials, self._has_loss_fn = Trials(computation, models, ranks), computation.predict
        self._pieces, self._models, self._ranks = pieces, models, ranks
        self._batch, self._size = pieces[0].batch, pieces[0].samples
        self._seen = Seen(None, None)

    def explore(self, keep_scores: bool) -> tuple[Seen, Layout] | None:
        """Make a traced pass over the first piece. Returns None if that fails."""
        with contextlib.suppress(TrialError):
            self._seen, layout = self._trials.explore(self._batch, keep_scores)
            return self._seen._replace(result=None), layout
        return None

    def verdict(self) -> Verdict:
        """Make the runs, after `explore`, and return what they show."""
        shapes = _shapes(self._batch, ndim=2)
        lengths = {shape[1] for shape in shapes}
        is_size_unsure = not self._pieces[0].is_collated
        may_be_time_first = len(lengths) == 1 and (is_size_unsure or self._size in lengths)
        is_time_first = may_be_time_first and all(shape[0] != self._size for shape in shapes)
        ways = [] if is_time_first else [self._at_outputs, self._at_inputs]
        verdict, evidence = self._first_of(*ways)
        # A mean whose divisor does not grow with the rows may be one over the second axis.
        is_mean = verdict.is_confirmed and not any(r.is_sum for r in verdict.rules.values())
        if may_be_time_first and not is_mean and (not evidence or evidence.has_fixed_divisor):
            turned, _ = self._first_of(functools.partial(self._at_inputs, axis=1))
            has_divisors = any(rule.divisor for rule in turned.rules.values())
            turned.is_turned = not is_time_first
            if turned.is_confirmed and (has_divisors or is_time_first):
                return verdict if verdict.most_joined and self._pools_samples() else turned
        return verdict if evidence else self._first_of(self._by_doubling)[0]

    def _pools_samples(self) -> bool:
        """Return whether a loss that is a mean over columns is a statistic of samples in each.

        The rows are time steps if the model mixes them, or if a column's loss is a mean or a sum.
        """
        pair, size, backwards = self._seen.result, self._size, range(self._size)[::-1]
        with contextlib.suppress(TrialError, CannotSplitError), modes.in_mode(self._models, False):
            straight = take_rows(self._trials.predict(self._batch), backwards, size)
            flipped = self._trials.predict(take_rows(self._batch, backwards, size))
            if self._ranks.any("the rows", not _are_near(straight, flipped)):
                return False
            columns = Rows([pair], [_shapes(self._batch, ndim=2)[0][1]], axis=1)
            column = Rows([columns.take(columns.by_fullness[:1])], [size])
            return not decide(_compared(self._trials.score, column)).is_confirmed
        return True

    def _first_of(self, *ways: Callable[[], Any]) -> tuple[Verdict, Evidence | None]:
        for way in ways if self._seen.addends else ():
            with contextlib.suppress(TrialError, CannotSplitError):
                return way()  # type: ignore[no-any-return]
        failure = self._trials.failure
        why = "it could not be run on a part of a batch" + (failure and f" ({failure})")
        return Verdict({WHOLE: Rule("unknown")}, why_apart=why), None

    # The three ways to get evidence.

    def _at_outputs(self) -> tuple[Verdict, Evidence]:
        if not self._has_loss_fn or self._numbers_its_rows():
            raise TrialError
        pairs = [self._seen.result]
        for piece in self._pieces[1:] if self._size < FEW_ROWS else ():
            if sum(map(numbers_in, pairs)) < FEW_NUMBERS or len(pairs) == piece.samples == 1:
                pairs.append(self._trials.predict(piece.batch))
        sizes = [known_size(list(pair)) or 0 for pair in pairs]
        if not all(sizes) or self._has_totals(sizes[0]):
            raise TrialError
        rows = Rows(pairs, sizes)
        evidence = _compared(self._trials.score, rows)
        terms = evidence.single[0].terms
        if len(terms) > 2 and any(key.startswith(UNSEEN) for key in terms):
            raise TrialError  # The model has made a term, which does not follow the rows.
        verdict, has_samples = decide(evidence), sizes[0] == self._size
        if not has_samples:  # The rows are tokens, say, or a graph's nodes.
            for rule in (rule for rule in verdict.rules.values() if not rule.is_sum):
                rule.formulas = [TARGET_ROWS if f == SAMPLES else f for f in rule.formulas]
        if not verdict.is_confirmed:
            verdict.why_apart = self._why_not_joined(rows, evidence, has_samples)
            verdict.most_joined = 0 if verdict.why_apart else _most_joined(evidence)
        return verdict, evidence

    def _at_inputs(self, axis: int = 0) -> tuple[Verdict, Evidence]:
        if self._numbers_its_rows():
            raise TrialError
        batches = [piece.batch for piece in self._pieces]
        sizes = [_shapes(p.batch, ndim=2)[0][1] if axis else p.samples for p in self._pieces]
        rows = Rows(batches, sizes, axis)
        is_quiet = self._is_alike_in_eval_mode(rows.take(sorted(rows.first)), len(rows.first))
        with modes.in_mode(self._models, False if is_quiet else None):
            return self._with_model(_compared(self._trials.compute, rows, is_quiet))

    def _by_doubling(self) -> tuple[Verdict, Evidence]:
        """Double a batch whose rows cannot be taken apart, such as one of chosen and rejected."""
        batch, size = self._batch, self._size
        doubled = map_batch(batch, lambda x: torch.cat([x, x]) if _shapes(x, ndim=1) else x)
        once = functools.partial(self._trials.compute, batch, range(size))
        twice = functools.partial(self._trials.compute, doubled, range(2 * size))
        is_quiet = self._is_alike_in_eval_mode(batch, size)
        with modes.in_mode(self._models, False if is_quiet else None):
            repeats = _REPEATS_UNDER_NOISE if _differ(once(), once()) else 1
            verdict, evidence = self._with_model(_repeated(once, twice, repeats))
        # Doubling breaks a batch that has halves or indices, so only what it confirms counts.
        verdict.why_apart = "its batch cannot be cut into samples"
        for rule in verdict.rules.values():
            rule.status = rule.status if rule.is_confirmed else "unchecked"
        return verdict, evidence

    def _with_model(self, evidence: Evidence) -> tuple[Verdict, Evidence]:
        verdict = decide(evidence._replace(has_16_bits=self._trials.sandbox.epsilon > 1e-4))
        why = _NO_ROWS if self._has_loss_fn else "only a loss_fn can get joined outputs"
        verdict.why_apart = why
        return verdict, evidence

    def _is_alike_in_eval_mode(self, batch: Any, size: int) -> bool:
        """Return whether the models make the same terms in eval mode, which has no dropout."""
        with contextlib.suppress(TrialError), modes.in_mode(self._models, False):
            calls = {
                key.rpartition(" ")[0] for key in self._trials.compute(batch, range(size)).terms
            }
            return all(addend.call in calls for addend in (self._seen.addends or {}).values())
        return False

    # Whether rows can stand for batches, and outputs can be joined.

    def _numbers_its_rows(self) -> bool:
        """Return whether each batch holds 0, 1, 2 and so on, which rows of it would point past."""

        def has_numbers(batch: Any, size: int) -> bool:
            vectors = (x for x in leaves(batch) if isinstance(x, Tensor) and x.shape == (size,))
            return size > 2 and any(vector.tolist() == [*range(size)] for vector in vectors)

        return all(has_numbers(piece.batch, piece.samples) for piece in self._pieces)

    @functools.cached_property
    def _other_rows(self) -> tuple[list[int], Any]:
        """Rows of the first piece, not as many as it has, and the output for them or else None."""
        rows = [0] * (3 if self._size == 2 else 2)
        with contextlib.suppress(CannotSplitError, TrialError):
            return rows, self._trials.predict(take_rows(self._batch, rows, self._size))
        return rows, None

    def _has_totals(self, size: int) -> bool:
        """Return whether the output has a value that is not per row and depends on the rows."""
        if not (own := shared_values(self._seen.result[0], size)):
            return False
        rows, pair = self._other_rows
        is_same = pair is not None and are_equal(own, shared_values(pair[0], len(rows)))
        return self._ranks.any("a total", not is_same)

    def _why_not_joined(self, rows: Rows, evidence: Evidence, has_samples: bool) -> str:
        if self._trials.sandbox.has_sent:
            return "it talks to other ranks itself"
        if len(evidence.single) > 1:
            return "it draws random numbers"
        if evidence.both is None or not has_samples:
            return _NO_ROWS
        taken, pair = self._other_rows  # A table of all pairs has no rows of its own.
        if pair and _shapes(pair) != _shapes(take_rows(self._seen.result, taken, self._size)):
            return _NO_ROWS
        first, second, *others = sorted(rows.first + rows.rest)
        swapped = [second, first, *others]
        with contextlib.suppress(TrialError):
            if not _differ(evidence.both, self._trials.score(rows.take(swapped), swapped), 1e-4):
                return ""
        return "it depends on the order of the rows"


def _compared(
    run: Callable[[Any, Sequence[int]], Run], rows: Rows, is_quiet: bool = True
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


def _repeated(once: Callable[[], Run], twice: Callable[[], Run], repeats: int) -> Evidence:
    return Evidence([once() for _ in range(repeats)], [twice() for _ in range(repeats)])


def _differ(left: Run, right: Run, tolerance: float = 1e-6) -> bool:
    one, other = left.terms[WHOLE].value, right.terms[WHOLE].value
    return abs(one - other) > tolerance * abs(one)


def _are_near(left: Any, right: Any) -> bool:
    pairs = zip(leaves(left), leaves(right), strict=True)
    floats = [(a, b) for a, b in pairs if isinstance(a, Tensor) and a.is_floating_point()]
    return not any((a - b).norm() > 0.02 * a.norm() for a, b in floats)


def _most_joined(evidence: Evidence) -> int:
    """Return the samples at which a tensor of the loss, by its growth, gets too large."""
    single, doubled = evidence.single[0].sizes, evidence.doubled[0].sizes
    if len(single) != len(doubled):
        single, doubled = [max(single)], [max(doubled)]
    factors = [
        (MOST_JOINED / before) ** (1 / math.log2(after / before))
        for before, after in zip(single, doubled, strict=True)
        if after >= 2 * before > 0
    ]
    return max(int(evidence.single[0].rows * min(factors, default=MOST_JOINED)), 1)


def _shapes(data: Any, ndim: int = 0) -> list[Any]:
    """List the shapes of the arrays that have at least `ndim` dimensions."""
    return [leaf.shape for leaf in leaves(data) if getattr(leaf, "ndim", -1) >= ndim]
