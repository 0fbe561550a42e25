"""Decides what each term of a loss is a mean over, from its values on parts of a batch.

A count is right if it adds up over the parts, and if it makes the parts' losses average to the
loss of both together. A term that doubles with its batch is a sum. Where the parts cannot be
compared, as under noise, only the doubled batch speaks.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ppx_hooks.step.counting.formulas import SAMPLES, TARGET_LABELS
from ppx_hooks.step.counting.verdict import COUNTED, ELEMENTS, LABELS, WHOLE, Rule, Verdict

#: The name of the count that the loss has returned.
DECLARED = "declared"
# A miss is a share of the term's value. Up to _EXACT it is rounding in fp32. A wrong count may miss
# by as little as 1e-4 in a new model, so the looser bounds serve only if no count is exact.
_ROUNDING, _EXACT, _LOOSE, _LOOSE_IN_16_BITS = 3e-7, 1e-5, 1e-3, 3e-2
# Under noise a sum must grow by this factor, and by this many standard errors.
_GROWTH, _STANDARD_ERRORS = 1.5, 4


class TermReading(NamedTuple):
    """One term in one run.

    Attributes:
        over: What its likeliest divisor counts, in words.
        slopes: By row, the size of the term's gradient at the model's outputs, if it is known.
    """

    value: float = 0.0
    divisors: Mapping[str, float] = {}
    over: str = ELEMENTS
    slopes: Mapping[int, float] = {}


class Run(NamedTuple):
    """The loss of some rows.

    Attributes:
        terms: Each of them, and `WHOLE`.
        counts: What each formula gives for these rows, and the `DECLARED` count if there is one.
        sizes: The elements of each tensor that a `loss_fn` has made.
    """

    rows: int
    terms: Mapping[str, TermReading]
    counts: Mapping[str, float]
    sizes: Sequence[int] = ()


class Evidence(NamedTuple):
    """What an experiment has found.

    Attributes:
        single, doubled: Runs on some rows, and on those rows twice. Several show the noise.
        rest, both: Runs on other rows, and on the first and those together, if there is no noise.
    """

    single: Sequence[Run]
    doubled: Sequence[Run]
    rest: Run | None = None
    both: Run | None = None
    has_16_bits: bool = False

    @property
    def has_fixed_divisor(self) -> bool:
        """Whether a term is divided by a size that stays the same when the rows are doubled."""
        single, doubled = self.single[0].terms, self.doubled[0].terms
        return single.keys() == doubled.keys() and any(
            "counted" in term.divisors and term.divisors == doubled[key].divisors
            for key, term in single.items()
        )


def decide(evidence: Evidence) -> Verdict:
    """Return the verdict on the terms of a loss, and on the count that it has returned."""
    single, doubled = evidence.single[0], evidence.doubled[0]
    judges = {
        key: _Judge(evidence, key) for key in {**(evidence.both or single).terms, **single.terms}
    }
    rules = {key: judge.rule() for key, judge in judges.items()}
    whole, confirmed = rules.pop(WHOLE), [rule for rule in rules.values() if rule.is_confirmed]
    # Noise may hide that a term beside a sum is a sum too, and then the two would drift apart.
    may_hide_sum = any(rule.is_sum for rule in confirmed) and any(
        judges[key].is_noisy for key, rule in rules.items() if not rule.is_confirmed
    )
    if doubled.terms.keys() != single.terms.keys():  # They come from a loop over the samples.
        rules = {WHOLE: whole if whole.is_confirmed else Rule(whole.status, formulas=[SAMPLES])}
    elif may_hide_sum or not confirmed:
        rules = {WHOLE: whole}
    if [rule.status for rule in rules.values()] == ["constant"]:
        rules = {WHOLE: Rule("unknown")}  # At the start, the rows may all have the same loss.
    verdict = Verdict(dict(sorted(rules.items(), key=lambda item: _rank(item[1]))))
    if DECLARED not in single.counts:
        return verdict
    if judges[WHOLE].allows_declared(list(judges.values()) if verdict.is_confirmed else []):
        return Verdict({WHOLE: Rule("confirmed", formulas=[SAMPLES], over="its count")})
    return dataclasses.replace(verdict, trusts_count=False)


def _rank(rule: Rule) -> tuple[bool, ...]:
    return not rule.is_confirmed, rule.is_sum, rule.over != LABELS, rule.over != COUNTED


class _Judge:
    """Tests the possible counts of one term. Each has the name of a divisor or of a formula."""

    def __init__(self, evidence: Evidence, key: str) -> None:
        self._key = key
        self._single, self._doubled, self._rest, self._both, self._has_16_bits = evidence
        self._loose = _LOOSE_IN_16_BITS if self._has_16_bits else _LOOSE
        self._parts = [run for run in (self._single[0], self._rest, self._both) if run is not None]
        self._largest = self._parts[-1]
        self._reading = self._in(self._largest)
        self._formulas = [name for name in self._largest.counts if name != DECLARED]
        self.is_noisy = len({self._in(run).value for run in self._single}) > 1

    def _in(self, run: Run) -> TermReading:
        return run.terms.get(self._key, TermReading())

    def _count(self, name: str, run: Run) -> float:
        if name not in self._reading.divisors:
            return run.counts.get(name, 0.0 if name == DECLARED else math.nan)
        value, divisors, *_ = self._in(run)
        count = divisors.get(name, next(iter(divisors.values()), 0.0))
        # A mean over nothing is NaN, or 0 if the script divides by max(count, 1).
        is_samples = self._reading.divisors[name] == self._largest.rows
        return 0.0 if not value and count <= 1 and not is_samples else count

    def rule(self) -> Rule:
        """Return the rule that the runs confirm."""
        value = self._reading.value
        if not math.isfinite(value):
            return Rule("unknown")
        divisors = list(filter(self._adds_up, self._reading.divisors))
        if not value or self._is_constant():  # Any count fits, so the trace's own must do.
            return self._by_first(divisors, "constant" if value else "unknown")
        if self._both is None:
            return self._by_doubling(divisors)
        if not self._in(self._single[0]).value:  # Then a sum cannot be told from a mean.
            return self._by_first([name for name in divisors if self._miss(name) <= _EXACT])
        rule = self._by_parts(divisors, _EXACT)
        if rule is None and not self._reading.slopes:  # With slopes it ran in 32 bits, unaided.
            rule = self._by_parts(divisors, self._loose)
        return rule or Rule("refuted")

    def _by_parts(self, divisors: list[str], bound: float) -> Rule | None:
        if self._miss(SAMPLES, is_sum=True) <= bound:
            return Rule("confirmed", formulas=[SAMPLES], is_sum=True)
        # Among so many formulas one fits loosely by chance, as it may for an auxiliary loss.
        is_sole = self._key == WHOLE or len(self._largest.terms) == 2
        has_formulas = bound == _EXACT or (is_sole and self._has_16_bits)
        formulas = list(filter(self._adds_up, self._formulas)) if has_formulas else []
        for is_sum in (False, True):
            if fitting := [name for name in divisors if self._miss(name, is_sum) <= bound]:
                return self._mean_over(fitting, is_sum)
            misses = {name: self._miss(name, is_sum) for name in formulas}
            if (best := min(misses.values(), default=math.inf)) <= bound:
                near = max(4 * best, _ROUNDING) if bound == _EXACT else bound
                return self._mean_over([name for name in misses if misses[name] <= near], is_sum)
        return None

    def _by_doubling(self, divisors: list[str]) -> Rule:
        values = [[self._in(run).value for run in runs] for runs in (self._single, self._doubled)]
        before, after = map(statistics.fmean, values)
        error = math.sqrt(sum(statistics.pvariance(own) / len(own) for own in values))
        noise = _STANDARD_ERRORS * error + self._loose * abs(before)
        growth = after / before if before else math.nan
        if growth > _GROWTH and abs(after - before) > noise > abs(after - 2 * before) / 2:
            return Rule("confirmed", formulas=[SAMPLES], is_sum=True)
        return Rule("refuted") if abs(after - before) > noise else self._by_first(divisors)

    def _by_first(self, divisors: list[str], otherwise: str = "unknown") -> Rule:
        return self._mean_over(divisors) if divisors else Rule(otherwise)

    def _mean_over(self, names: list[str], is_sum: bool = False) -> Rule:
        """Return the rule for the first of some divisors, or for some formulas."""
        name, divisors, over = names[0], self._reading.divisors, self._reading.over
        per_sample = {**self._largest.counts, **divisors}[name] / self._largest.rows
        if name not in divisors:
            over = LABELS if name.startswith(TARGET_LABELS) else COUNTED
        over = "the samples" if per_sample == 1 and over != LABELS else over
        divisor, formulas = (name, []) if name in divisors else (None, names)
        return Rule("confirmed", divisor, formulas, is_sum, per_sample, over)

    def allows_declared(self, others: Sequence["_Judge"]) -> bool:
        """Return whether the loss's own count can be right. `others` have confirmed their terms."""
        counts = [self._count(DECLARED, run) for run in self._parts]
        values = [self._in(run).value for run in self._parts]
        if any(not count and abs(value) > 0 for count, value in zip(counts, values, strict=True)):
            return False  # A mean over nothing has no value.
        if not counts[-1] or not self._adds_up(DECLARED):
            return not counts[-1]
        if self._both is None or not others or self._miss(DECLARED) <= _EXACT:
            return True
        # It may be the count of one term, or of the samples. A number of hits is neither.
        return any(
            all(map(_are_close, (judge._count(name, run) for run in self._parts), counts))
            for judge in others
            for name in (*judge._reading.divisors, *self._formulas)
        )

    def _adds_up(self, name: str) -> bool:
        """Return whether a count is positive, doubles with its rows, and adds up over parts."""
        counts = [[self._count(name, r) for r in runs] for runs in (self._single, self._doubled)]
        single, doubled = map(statistics.fmean, counts)
        if len(set(counts[0])) > 1:  # It is drawn, as a random mask's is.
            return doubled > _GROWTH * single > 0
        tolerance = self._loose if self._has_16_bits else _EXACT
        *parts, whole = (self._count(name, run) for run in self._parts)
        pairs = [(doubled, 2 * single), (whole, sum(parts) if parts else whole)]
        is_near = (math.isclose(a, b, rel_tol=tolerance, abs_tol=_EXACT) for a, b in pairs)
        return whole > 0 and all(is_near)

    def _is_constant(self) -> bool:
        values = (self._in(run).value for run in (*self._parts, *self._doubled))
        is_same = all(math.isclose(value, self._reading.value, rel_tol=1e-6) for value in values)
        return self._both is not None and is_same and not any(self._reading.slopes.values())

    def _miss(self, name: str, is_sum: bool = False) -> float:
        """Return how far the weighted parts are from their joined batch, as a share of it."""
        (single, rest, both), misses = self._parts, [0.0]
        for joined, parts in ((both, (single, rest)), (self._doubled[0], (single, single))):
            if not (total := self._count(name, joined)):
                continue
            weighted = [
                (count / total * (joined.rows / part.rows if is_sum else 1), self._in(part))
                for part in parts
                if (count := self._count(name, part))
            ]
            values = [weight * reading.value for weight, reading in weighted]
            misses.append(_distance([sum(values)], [self._in(joined).value], values))
            if joined is both and self._reading.slopes:
                slopes = {row: w * s for w, part in weighted for row, s in part.slopes.items()}
                found = [slopes.get(row, 0.0) for row in self._reading.slopes]
                # Gradients round more than a mean does, and a wrong count misses by far more.
                misses.append(_distance(found, list(self._reading.slopes.values())) / 10)
        return max(misses) if all(map(math.isfinite, misses)) else math.inf


def _are_close(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=_EXACT)


def _distance(found: list[float], wanted: list[float], addends: Sequence[float] = ()) -> float:
    scale = max(sum(map(abs, values)) for values in (found, wanted, addends))
    return sum(abs(a - b) for a, b in zip(found, wanted, strict=True)) / scale if scale else 0.0
