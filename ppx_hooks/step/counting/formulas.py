"""Counts that can be read off a batch, such as its labels that are not ignored.

A formula is a text, so that a checkpoint can hold it: the place of a tensor in the batch, what is
counted in it, and how many of its first columns are left out, as a causal model does with labels.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks.batches.structure import leaves
from ppx_hooks.step.counting.terms import IGNORED, Count, Seen, Term

SAMPLES, TARGET_ROWS, TARGET_LABELS = "samples", "0 rows 0", f"0 {IGNORED}"
_MOST_TENSORS = 12
#: The formulas that have given some count so far, each with the factor that it needs.
Table = dict[str, float]


class Countable:
    """The tensors of one batch, with its target first."""

    def __init__(self, batch: Any, target: Any, samples: float) -> None:
        self._batch, self._target, self.samples = batch, target, float(samples)
        self._has_target = _is_dense(target)

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        found = filter(_is_dense, itertools.chain(leaves(self._target), leaves(self._batch)))
        return list(itertools.islice(found, _MOST_TENSORS))

    def by(self, formula: str) -> float | None:
        """Return what a formula counts, or None if this batch has no such tensor."""
        if formula == SAMPLES:
            return self.samples
        place, kind, shift = formula.split()
        if int(place) >= len(self._tensors):
            return None
        tensor = self._tensors[int(place)]
        if shift != "0":
            tensor = tensor[:, 1:] if tensor.ndim > 1 else tensor[:0]
        if kind in ("rows", "positions", "elements"):
            return float(math.prod(tensor.shape[: {"rows": 1, "positions": 2}.get(kind)]))
        if kind == "sum":
            return float(tensor.detach().float().sum())
        return float((~tensor.isnan() if kind == "known" else tensor.long() != int(kind)).sum())

    def labels(self) -> float:
        """Return the class numbers of the target that are not ignored, or else the samples."""
        has_classes = self._has_target and _holds_classes(self._tensors[0])
        return self.by(f"{TARGET_LABELS} 0" if has_classes else SAMPLES) or 0.0

    def of_values(self, ignored: Iterable[int]) -> list[str]:
        """List the formulas that look at values. The target's labels and the samples come first."""
        paddings = [str(number) for number in dict.fromkeys([IGNORED, *ignored, 0])]
        found = [
            f"{place} {kind} {shift}"
            for place, tensor in enumerate(self._tensors)
            if not any(tensor is earlier for earlier in self._tensors[:place])
            for kind in (paddings if _holds_classes(tensor) else ("known", "sum"))
            for shift in range(min(tensor.ndim, 2))
        ]
        labels = [f for f in found if self._has_target and f.startswith(TARGET_LABELS)]
        return list(dict.fromkeys([*labels, SAMPLES, *found]))

    def _of_shapes(self) -> list[str]:
        """List the formulas that look at shapes."""
        kinds = ["rows 0", "positions 0", "positions 1", "elements 0"]
        by_shape = {tensor.shape: place for place, tensor in enumerate(self._tensors)}
        return [
            f"{place} {kind}"
            for shape, place in by_shape.items()
            for kind in kinds[: (1, 3, 4)[min(len(shape), 3) - 1]]
        ]

    def _scaled(self, table: Table) -> list[float]:
        counts = ((self.by(formula), scale) for formula, scale in table.items())
        return [math.nan if count is None else count * scale for count, scale in counts]

    def agreed(self, table: Table) -> float | None:
        """Return the count that all formulas of a table give, or else None."""
        found = self._scaled(table)
        return found[0] if found and all(_is_close(found[0], each) for each in found) else None

    def fitting(self, count: float, table: Table) -> Table:
        """Return the formulas of a table that give `count`."""
        found = zip(table, self._scaled(table), strict=True)
        return {formula: table[formula] for formula, own in found if _is_close(own, count)}

    def proposed(self, count: float, ignored: Sequence[int], by_value: bool) -> Table:
        """Return the formulas that give `count`, or failing that a whole fraction of it.

        `by_value` says that it was counted in a tensor, so that shapes alone cannot explain it.
        """
        of_values = self.of_values(ignored)
        counts = {formula: self.by(formula) for formula in of_values + self._of_shapes()}
        scales = {formula: count / own for formula, own in counts.items() if own}
        found = {formula: 1.0 for formula, scale in scales.items() if _is_close(scale, 1)}
        found = found or {f: scale for f, scale in scales.items() if scale > 1 and not scale % 1}
        return {} if by_value and not (found.keys() - {SAMPLES}) & set(of_values) else found


@dataclasses.dataclass
class Learned:
    """The formulas that have given a count in every traced pass.

    Some fit by chance, so none is preferred. A count is known where all of a table agree. Where
    they differ, a trace shows which are left. An empty table means that none is.

    Attributes:
        of_terms, of_values: By the key of a term, and of a value that is reported beside the loss.
        passes: How many there have been, traced or not.
        absent: The terms that the latest traced pass did not have.
    """

    of_terms: dict[str, Table] = dataclasses.field(default_factory=dict)
    of_values: dict[str, Table] = dataclasses.field(default_factory=dict)
    passes: int = 0
    absent: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_declared(self) -> bool:
        """Whether the loss returns its count, and so needs no formulas."""
        return not self.of_terms

    @property
    def is_due(self) -> bool:
        """Whether the next pass is the 2nd, 4th, 8th and so on, which a trace must check."""
        return (self.passes + 1).bit_count() == 1

    @property
    def tables(self) -> list[Table]:
        """Those of the terms and of the values."""
        return [*self.of_terms.values(), *self.of_values.values()]

    @property
    def current(self) -> dict[str, Table]:
        """Those of the terms, without the empty one of a term that may be gone for good."""
        return {key: own for key, own in self.of_terms.items() if own or key not in self.absent}

    def foreseen(self, batch: Countable) -> Mapping[str, Count] | None:
        """Return the counts that a batch's terms will have, or None if one is in doubt."""
        counts = agreed_counts(self.current, batch)
        return counts if counts and len(counts) == len(self.current) else None

    def learn(
        self,
        terms: Mapping[str, Term],
        values: Mapping[str, Count],
        seen: Seen,
        batch: Countable,
        may_wait: bool,
        is_checked: bool,
    ) -> dict[str, Term]:
        """Keep the formulas that give a traced pass's counts. Return its terms, counted by them.

        A count on a device is read only if the formulas differ, or if it `may_wait`. Otherwise
        they are believed, unless each term's count `is_checked`. Then they are given up.
        """

        def narrow(tables: dict[str, Table], key: str, count: Count, by_value: bool) -> Count:
            if (table := tables.get(key)) == {}:
                return count
            agreed = batch.agreed(table or {}) if torch.is_tensor(count) and not may_wait else None
            if agreed is not None and is_checked and tables is self.of_terms:
                if agreed > 1:  # Only its value tells whether a divisor of 1 stands for nothing.
                    tables[key] = {}
                    return count
                agreed = None
            count = float(count) if agreed is None else agreed
            if table:
                tables[key] = batch.fitting(count, table)
            elif count:
                tables[key] = batch.proposed(count, seen.ignored, by_value)
            return count

        self.passes, self.absent = self.passes + 1, [k for k in self.of_terms if k not in terms]
        for key, count in values.items():
            narrow(self.of_values, key, count, False)
        by_value = all(torch.is_tensor(each.divisor()) for each in (seen.addends or {}).values())
        return {
            key: term._replace(count=narrow(self.of_terms, key, term.count, by_value))
            for key, term in terms.items()
        }


def agreed_counts(tables: Mapping[str, Table], batch: Countable) -> dict[str, float]:
    """Return by key the counts on which all formulas of a table agree."""
    counts = {key: batch.agreed(table) for key, table in tables.items()}
    return {key: count for key, count in counts.items() if count is not None}


def like_first(formulas: Sequence[str], batches: Sequence[Countable]) -> list[str]:
    """Return the formulas whose counts are in proportion with the first's in all these batches."""
    counts = {f: [batch.by(f) or 0.0 for batch in batches] for f in formulas}
    shares = {f: [n / (sum(own) or 1) for n in own] for f, own in counts.items()}
    return [f for f in formulas if all(map(_is_close, shares[f], shares[formulas[0]]))]


def _is_close(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=1e-6, abs_tol=1e-6)


def _is_dense(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor) or leaf.is_nested or leaf.is_complex():
        return False
    return leaf.ndim > 0 and leaf.layout == torch.strided


def _holds_classes(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool
