"""Decides what each term of a loss is a mean over, from its values on parts of a batch.

A count is right if it adds up over the parts, and if it makes the parts' losses average to the
loss of both together. A term that doubles with its batch is a sum. Where the parts cannot be
compared, as under noise, only the doubled batch speaks.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ppx_hooks.step.counting.formulas import SAMPLES
from ppx_hooks.step.counting.terms import IGNORED

#: The key of the whole loss, when it is taken as one term.
WHOLE = "whole"
#: What a term may be a mean over. Of several terms, the main one comes earliest here.
LABELS, COUNTED, ELEMENTS = "its labels", "a count in the batch", "its elements"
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
    """The loss of some rows: its terms and `WHOLE`, its declared count, and each formula's."""

    rows: int
    terms: Mapping[str, TermReading]
    declared: float | None
    formulas: Mapping[str, float]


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


@dataclasses.dataclass
class Rule:
    """How one term is counted. With neither a divisor nor formulas, it follows the main term.

    Attributes:
        divisor: Which of the divisors that the trace sees is its count.
        formulas: Otherwise, those that have given its count. The first is used.
        is_sum: Whether it is the number of samples times such a mean.
        per_sample: Its count for each sample of the experiment.
        status: "confirmed", "constant", "refuted", "unknown" if these rows did not tell, or
            "unchecked" if no rows can.
        over: What the count is, in words.
    """

    status: str
    divisor: str | None = None
    formulas: list[str] = dataclasses.field(default_factory=list)
    is_sum: bool = False
    per_sample: float = 1.0
    over: str = ""

    @property
    def is_confirmed(self) -> bool:
        """Whether the term has a count of its own."""
        return self.status == "confirmed"

    def __str__(self) -> str:
        if self.is_sum:
            by_samples = self.formulas == [SAMPLES]
            return "a sum" if by_samples else f"the batch's size times a mean over {self.over}"
        return {
            "confirmed": f"a mean over {self.over}",
            "constant": "the same for every batch",
            "refuted": "a function of the whole batch, as far as its rows show",
            "unchecked": "not known to be a mean or a sum",
            "unknown": "not known to be a mean or a sum",
        }[self.status]


@dataclasses.dataclass
class Verdict:
    """How the losses of several batches are joined.

    Attributes:
        rules: By the key of a term, the main one first. Or one rule for `WHOLE`.
        trusts_count: Whether a count that the loss returns is used.
        most_joined: If the loss is computed on joined outputs, the most samples for that.
        why_apart: If a function of the whole batch is not, the reason.
    """

    rules: dict[str, Rule]
    trusts_count: bool = True
    most_joined: int = 0
    why_apart: str = ""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Verdict":
        """Return the verdict that `dataclasses.asdict` has saved."""
        return cls(**{**state, "rules": {k: Rule(**v) for k, v in state["rules"].items()}})

    @property
    def is_open(self) -> bool:
        """Whether another batch may tell more."""
        return any(rule.status == "unknown" for rule in self.rules.values())

    @property
    def has_several_counts(self) -> bool:
        """Whether the terms are weighted one by one."""
        return not self.most_joined and sum(rule.is_confirmed for rule in self.rules.values()) > 1

    @property
    def is_confirmed(self) -> bool:
        """Whether weights give the joined batch's loss."""
        return all(rule.status in ("confirmed", "constant") for rule in self.rules.values())

    def line(self) -> str | None:
        """Return what to tell the user, which is nothing for one plain mean."""
        (first, *others), parts = self.rules.values(), []
        if not self.trusts_count:
            parts.append(
                "The loss's second value is not what it is a mean over, so it is not used as a "
                "count. To log it, return a mapping with a 'loss' key."
            )
        if self.most_joined:
            parts.append(
                "The loss is a function of the whole batch, so it is computed on the joined "
                f"outputs of up to {self.most_joined:,} samples. With accumulate, that takes a "
                "second forward pass. Handler(count=...) has it computed for each batch instead."
            )
            return " ".join(parts)
        if len(others) > 5:
            confirmed = sum(rule.is_confirmed for rule in self.rules.values())
            parts.append(f"The loss has {len(self.rules)} terms, {confirmed} with their own count.")
        elif others:
            terms = (f"{key.rpartition(' ')[0]} is {rule}" for key, rule in self.rules.items())
            parts.append(f"The loss has {len(self.rules)} terms: {'; '.join(terms)}.")
        elif first.is_sum or not first.is_confirmed:
            parts.append(f"The loss is {first}.")
        if any(rule.is_sum for rule in self.rules.values()):
            parts.append("A sum adds up over micro-batches, ranks and a whole evaluation.")
        if not self.is_confirmed:
            parts.append(
                "What is neither a mean nor a sum is computed for each micro-batch and rank on its "
                f"own{self.why_apart and ', since '}{self.why_apart}, and weighted by its labels "
                "or samples. Handler(count=...) gives another weight."
            )
        return " ".join(parts) or None


def decide(evidence: Evidence) -> Verdict:
    """Return the verdict on the terms of a loss, and on the count that it has returned."""
    single, doubled = evidence.single[0], evidence.doubled[0]
    keys = dict.fromkeys([*(evidence.both or single).terms, *single.terms])
    rules = {key: _Judge(evidence, key).rule() for key in keys}
    whole = rules.pop(WHOLE)
    if doubled.terms.keys() != single.terms.keys():  # They come from a loop over the samples.
        rules = {WHOLE: whole if whole.is_confirmed else Rule(whole.status, formulas=[SAMPLES])}
    elif not any(rule.is_confirmed for rule in rules.values()):
        rules = {WHOLE: whole}
    elif any(rule.is_sum for rule in rules.values()):
        # Noise may hide that another term is a sum too, and then the two would drift apart.
        hidden = [key for key, rule in rules.items() if not rule.is_confirmed]
        if any(
            len({run.terms.get(k, TermReading()).value for run in evidence.single}) > 1
            for k in hidden
        ):
            rules = {WHOLE: whole}
    if len(rules) == 1 and next(iter(rules.values())).status == "constant":
        rules = {WHOLE: Rule("unknown")}  # At the start, the rows may all have the same loss.
    verdict = Verdict(dict(sorted(rules.items(), key=lambda item: _rank(item[1]))))
    if single.declared is None:
        return verdict
    if _Judge(evidence, WHOLE).allows_declared(verdict.is_confirmed):
        return Verdict({WHOLE: Rule("confirmed", formulas=[SAMPLES], over="its count")})
    return dataclasses.replace(verdict, trusts_count=False)


def _rank(rule: Rule) -> tuple[bool, ...]:
    return not rule.is_confirmed, rule.is_sum, rule.over != LABELS, rule.over != COUNTED


#: Gives one possible count of a term in a run.
_Counter = Callable[[Run], float]


class _Judge:
    """Tests the possible counts of one term."""

    def __init__(self, evidence: Evidence, key: str) -> None:
        self._evidence, self._key = evidence, key
        self._single, self._doubled, self._rest, self._both, has_16_bits = evidence
        self._loose = _LOOSE_IN_16_BITS if has_16_bits else _LOOSE
        self._largest = self._both or self._single[0]
        self._reading = self._in(self._largest)
        self._is_sole = key == WHOLE or len(self._largest.terms) == 2

    def _in(self, run: Run) -> TermReading:
        return run.terms.get(self._key, TermReading())

    def _divisor(self, name: str) -> _Counter:
        def count(run: Run) -> float:
            value, divisors, *_ = self._in(run)
            found = divisors.get(name, next(iter(divisors.values()), 0.0))
            # A mean over nothing is NaN, or 0 if the script divides by max(count, 1).
            is_empty = (
                not value and found <= 1 and self._reading.divisors[name] != self._largest.rows
            )
            return 0.0 if is_empty else found

        return count

    def rule(self) -> Rule:
        """Return the rule that the runs confirm."""
        value = self._reading.value
        if not math.isfinite(value):
            return Rule("unknown")
        divisors = {name: self._divisor(name) for name in self._reading.divisors}
        formulas = {name: _formula(name) for name in self._largest.formulas}
        divisors, formulas = (
            {name: count for name, count in counts.items() if self._adds_up(count)}
            for counts in (divisors, formulas)
        )
        if not value or self._is_constant():  # Any count fits, so the trace's own must do.
            status = "constant" if value else "unknown"
            return self._by_divisor(next(iter(divisors))) if divisors else Rule(status)
        if self._both is None:
            return self._by_doubling(list(divisors))
        if not self._in(self._single[0]).value:  # Then a sum cannot be told from a mean.
            fitting = [name for name in divisors if self._miss(divisors[name], False) <= _EXACT]
            return self._by_divisor(fitting[0]) if fitting else Rule("unknown")
        bounds = (_EXACT,) if self._reading.slopes else (_EXACT, self._loose)
        for bound in bounds:
            if rule := self._by_parts(divisors, formulas, bound):
                return rule
        return Rule("refuted")

    def _by_parts(
        self, divisors: dict[str, _Counter], formulas: dict[str, _Counter], bound: float
    ) -> Rule | None:
        if self._miss(_formula(SAMPLES), is_sum=True) <= bound:
            return Rule("confirmed", formulas=[SAMPLES], is_sum=True)
        for is_sum in (False, True):
            for name, count in divisors.items():
                if self._miss(count, is_sum) <= bound:
                    return self._by_divisor(name, is_sum)
            # Among so many formulas one fits loosely by chance, as it may for an auxiliary loss.
            if bound == _EXACT or (self._is_sole and self._evidence.has_16_bits):
                misses = {name: self._miss(count, is_sum) for name, count in formulas.items()}
                best = min(misses.values(), default=math.inf)
                if best <= bound:
                    near = max(4 * best, _ROUNDING) if bound == _EXACT else bound
                    return self._by_formulas([n for n in misses if misses[n] <= near], is_sum)
        return None

    def _by_doubling(self, divisors: list[str]) -> Rule:
        single, doubled = ([self._in(run).value for run in runs] for runs in self._evidence[:2])
        before, after = statistics.fmean(single), statistics.fmean(doubled)
        error = math.sqrt(sum(statistics.pvariance(v) / len(v) for v in (single, doubled)))
        noise = _STANDARD_ERRORS * error + self._loose * abs(before)
        growth = after / before if before else math.nan
        if growth > _GROWTH and abs(after - before) > noise > abs(after - 2 * before) / 2:
            return Rule("confirmed", formulas=[SAMPLES], is_sum=True)
        if abs(after - before) > noise:
            return Rule("refuted")
        return self._by_divisor(divisors[0]) if divisors else Rule("unknown")

    def _by_divisor(self, name: str, is_sum: bool = False) -> Rule:
        per_sample = self._reading.divisors[name] / self._largest.rows
        over = _or_samples(self._reading.over, per_sample)
        return Rule("confirmed", name, [], is_sum, per_sample, over)

    def _by_formulas(self, names: list[str], is_sum: bool) -> Rule:
        per_sample = self._largest.formulas[names[0]] / self._largest.rows
        over = _or_samples(LABELS if names[0].startswith(f"0 {IGNORED}") else COUNTED, per_sample)
        return Rule("confirmed", None, names, is_sum, per_sample, over)

    def allows_declared(self, has_other_counts: bool) -> bool:
        """Return whether the count that the loss has returned can be what it is a mean over."""

        def declared(run: Run) -> float:
            return run.declared or 0.0

        runs = [run for run in (self._single[0], self._rest, self._both) if run is not None]
        values = [self._in(run).value for run in runs]
        if any(not declared(run) and abs(v) > 0 for run, v in zip(runs, values, strict=True)):
            return False  # A mean over nothing has no value.
        if not declared(self._largest):
            return True
        if not self._adds_up(declared):
            return False
        if self._both is None or not has_other_counts or self._miss(declared, False) <= _EXACT:
            return True
        # It may be the count of one term, or of the samples. A number of hits is neither.
        judges = [_Judge(self._evidence, key) for key in self._largest.terms]
        others = [judge._divisor(name) for judge in judges for name in judge._reading.divisors]
        others += map(_formula, self._largest.formulas)
        return any(
            all(math.isclose(count(run), declared(run), rel_tol=_EXACT) for run in runs)
            for count in others
        )

    def _adds_up(self, count: _Counter) -> bool:
        """Return whether a count is positive, doubles with its rows, and adds up over parts."""
        single, doubled = (statistics.fmean(map(count, runs)) for runs in self._evidence[:2])
        if len({count(run) for run in self._single}) > 1:  # It is drawn, as a random mask's is.
            return doubled > _GROWTH * single > 0
        tolerance = self._loose if self._evidence.has_16_bits else _EXACT
        pairs = [(doubled, 2 * single)]
        if self._both is not None and self._rest is not None:
            pairs.append((count(self._both), single + count(self._rest)))
        is_near = (math.isclose(a, b, rel_tol=tolerance, abs_tol=_EXACT) for a, b in pairs)
        return count(self._largest) > 0 and all(is_near)

    def _is_constant(self) -> bool:
        runs = [*self._single, *self._doubled, *filter(None, (self._rest, self._both))]
        is_same = (math.isclose(self._in(r).value, self._reading.value, rel_tol=1e-6) for r in runs)
        return self._both is not None and all(is_same) and not any(self._reading.slopes.values())

    def _miss(self, count: _Counter, is_sum: bool) -> float:
        """Return how far the weighted parts are from their joined batch, as a share of it."""
        single, doubled = self._single[0], self._doubled[0]
        assert self._rest is not None and self._both is not None
        misses = [0.0]
        for joined, parts in ((self._both, (single, self._rest)), (doubled, (single, single))):
            if not (total := count(joined)):
                continue
            weighted = [
                (count(part) / total * (joined.rows / part.rows if is_sum else 1), self._in(part))
                for part in parts
                if count(part)
            ]
            values = [weight * reading.value for weight, reading in weighted]
            misses.append(_distance([sum(values)], [self._in(joined).value], values))
            if joined is self._both and self._reading.slopes:
                slopes = {row: w * s for w, part in weighted for row, s in part.slopes.items()}
                found = [slopes.get(row, 0.0) for row in self._reading.slopes]
                # Gradients round more than a mean does, and a wrong count misses by far more.
                misses.append(_distance(found, list(self._reading.slopes.values())) / 10)
        return max(misses) if all(map(math.isfinite, misses)) else math.inf


def _formula(name: str) -> _Counter:
    return lambda run: run.formulas.get(name, math.nan)


def _distance(found: list[float], wanted: list[float], addends: Sequence[float] = ()) -> float:
    scale = max(sum(map(abs, values)) for values in (found, wanted, addends))
    return sum(abs(a - b) for a, b in zip(found, wanted, strict=True)) / scale if scale else 0.0


def _or_samples(over: str, per_sample: float) -> str:
    return "the samples" if per_sample == 1 and over != LABELS else over
