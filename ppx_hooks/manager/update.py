"""What a step gives back to the loop, and what extensions see of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch.optim import Optimizer

from ppx_hooks.reporting.summaries import NO_ADDENDS, NO_COUNTS, Addends


class StepResult(NamedTuple):
    """The result of one update. A step returns it, and writes nothing into the manager.

    Attributes:
        values: What to report, under whole keys such as ``train/loss``.
        counts: By key, what a value is a mean over, where that is not `items`.
        items: The samples of the update, or what the Handler's `count` counts.
        outputs: The `Outputs` of the last micro-batch.
        skipped: The optimizers whose step was left out.
        samples: Those of all its micro-batches, if the step knows them.
        totals: The samples and the tokens of all ranks, if the step has learned them.
        addends: By key, the means that a value is the sum of, if there are several.
    """

    values: Mapping[str, Any]
    counts: Mapping[str, Any] = NO_COUNTS
    items: float | None = None
    outputs: Any = None
    skipped: Collection[Optimizer] = ()
    samples: float | None = None
    totals: tuple[float, Any] | None = None
    addends: Mapping[str, Addends] = NO_ADDENDS


#: Makes an iteration's update from its batches and their sizes.
RunStep = Callable[[Sequence[Any], Sequence[Any]], StepResult | None]


class UnderWay(Protocol):
    """What a step has made so far."""

    outputs: Any
    skipped: Any


@dataclass(slots=True)
class Update:
    """The update of the current iteration. Only the loop fills it in.

    Attributes:
        under_way: Set during a script's step, which may look at its update before it returns.
        is_running: Whether the step, or the block of a hand-written loop, is making it now.
    """

    batch: Any = None
    size: int | None = None
    outputs: Any = None
    count: float | None = None
    skipped: Collection[Optimizer] = ()
    under_way: UnderWay | None = None
    is_running: bool = False
