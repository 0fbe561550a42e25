"""Decide which rows share a pass, from their lengths alone."""

import heapq
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Budget(NamedTuple):
    """What one pass may hold, and what it costs. All but `rows` count positions.

    Attributes:
        pass_cost: The positions that take as long as the fixed part of a pass.
    """

    positions: int
    rows: int
    pass_cost: int

    def passes(self, rows: Any, width: Any) -> Any:
        """Return the passes that rows of one width need. A row that is too long goes alone."""
        return -(-rows // np.clip(self.positions // width, 1, self.rows))

    def cost(self, rows: Any, width: Any) -> Any:
        """Return the cost of computing rows of one width."""
        return rows * width + self.pass_cost * self.passes(rows, width)


def width_of(lengths: Integers) -> int:
    """Return the positions of each row when these rows are padded together."""
    return int(lengths.max(0).sum())


def group(lengths: Integers, budget: Budget, at_least: int = 1) -> list[list[int]]:
    """Return the rows of each pass, with the largest pass first.

    All rows start in one group. The split that saves most is made again and again, until every
    group fits the budget and no split pays for the pass that it adds.

    Args:
        lengths: Each row's length on each axis, such as its source and its target.
        at_least: The groups to make even at a loss, if there are that many rows.
    """
    done: list[Integers] = []
    splits: list[_Split] = []

    def consider(rows: Integers) -> None:
        if len(rows) == 1:
            done.append(rows)
        else:
            heapq.heappush(splits, _best_split(lengths, rows, budget))

    consider(np.arange(len(lengths)))
    while splits and (splits[0].is_due or len(done) + len(splits) < at_least):
        split = heapq.heappop(splits)
        consider(split.rows[: split.place])
        consider(split.rows[split.place :])
    groups = done + [split.rows for split in splits]
    # The later passes then fit into the memory that the first has freed.
    groups.sort(key=lambda rows: (-len(rows) * width_of(lengths[rows]), rows.min()))
    return [sorted(rows.tolist()) for rows in groups]


class _Split(NamedTuple):
    """The best way to split a group in two. Splits sort by how urgent they are."""

    fits: bool
    extra_cost: int
    first_row: int  # No two groups have the same, so a comparison ends here.
    rows: Integers
    place: int

    @property
    def is_due(self) -> bool:
        return not self.fits or self.extra_cost < 0


def _best_split(lengths: Integers, rows: Integers, budget: Budget) -> _Split:
    own, count = lengths[rows], len(rows)
    before = np.arange(1, count)
    ways = []
    for key in [own.sum(1), *(own.T if own.shape[1] > 1 else ())]:
        order = np.argsort(key, kind="stable")
        left = np.maximum.accumulate(own[order]).sum(1)[:-1]
        right = np.maximum.accumulate(own[order[::-1]]).sum(1)[-2::-1]
        costs = budget.cost(before, left) + budget.cost(count - before, right)
        best = np.lexsort((abs(2 * before - count), costs))[0]  # Of equal splits, the most even.
        ways.append((int(costs[best]), rows[order], int(before[best])))
    cost, in_order, place = min(ways, key=lambda way: way[0])
    width = width_of(own)
    fits = bool(budget.passes(count, width) == 1)
    return _Split(fits, cost - int(budget.cost(count, width)), int(rows.min()), in_order, place)
