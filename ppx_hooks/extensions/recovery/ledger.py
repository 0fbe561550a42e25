"""What `Recover` remembers: the record, which goes back with the run, and the plan, which does not.

A decision names iterations, and never a checkpoint. A replay is exact, so whichever earlier
checkpoint it starts from, it ends in the same state.
"""

import dataclasses
from typing import Any

from ppx_hooks.extensions.recovery.history import LossHistory, Rise
from ppx_hooks.extensions.recovery.thresholds import REACH, WINDOW


@dataclasses.dataclass
class Finding:
    """What is wrong with an iteration's update. It is the same on all ranks.

    Attributes:
        kind: "non_finite", "spike" or "out_of_memory".
        rank: The rank whose batch stands out, if one does.
        is_in_data: Whether the batch itself holds NaN or an infinity, which clears the weights.
        values: The update's loss and gradient norm, for the event.
    """

    kind: str
    text: str
    rank: int | None = None
    is_in_data: bool = False
    values: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Record:
    """What has happened up to the current iteration.

    Attributes:
        histories: By the name of an update.
        sizes: The largest piece that fits into memory, for "train" and by an evaluator's name.
        kept_at: The last iteration whose updates were all made.
        refused_at, regretted_at: The last in which one was skipped, and in which a script's own
            step should have been.
        troubles: The iterations of the last `WINDOW` that count against the budget of skips.
        in_a_row: How many of them there are since the last without trouble.
        totals: The counts that the logs show.
        story: The latest events, for the error that ends a run.
    """

    histories: dict[str, LossHistory] = dataclasses.field(default_factory=dict)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    kept_at: int = 0
    refused_at: int = -WINDOW
    regretted_at: int = -WINDOW
    troubles: list[int] = dataclasses.field(default_factory=list)
    in_a_row: int = 0
    totals: dict[str, int] = dataclasses.field(default_factory=dict)
    story: list[str] = dataclasses.field(default_factory=list)

    @property
    def rises(self) -> list[Rise]:
        """Those that are under way."""
        return [history.rise for history in self.histories.values() if history.rise]

    def end_rises(self, up_to: int) -> None:
        """Forget the rises that have begun up to an iteration."""
        for history in self.histories.values():
            if history.rise is not None and history.rise.since <= up_to:
                history.rise = None

    def count(self, name: str, number: int = 1) -> None:
        """Add to one of the `totals`."""
        self.totals[name] = self.totals.get(name, 0) + number

    def load(self, state: dict[str, Any]) -> None:
        """Undo ``dataclasses.asdict``, in this object, which several others hold."""
        histories = {
            name: LossHistory.from_state(each) for name, each in state["histories"].items()
        }
        vars(self).update(state, histories=histories)


@dataclasses.dataclass
class Rollback:
    """The iterations from `first` to `last` are left out, for a trouble seen from `since` on.

    `is_finite` says that the run could have gone on without it.
    """

    first: int
    since: int
    last: int
    cause: str
    is_finite: bool


@dataclasses.dataclass
class ReplayPlan:
    """The decisions that a replay must follow.

    Attributes:
        floor: The iteration at which `Recover` joined the run.
        furthest: The highest iteration that the run has gone back from.
        undone: By iteration, why its update is not made again. It was judged only afterwards.
        checked: The iterations whose compiled update is to be judged before its step.
        accepted: The first and last iterations of stretches in which a rise is trained through.
        returns: How often the run has gone back, for any reason.
        going_back: The roll-back that is still to be made: where to, and what to say.
        halt: The iteration after which to save and stop, and the text of the error.
    """

    floor: int = 0
    furthest: int = 0
    rollbacks: list[Rollback] = dataclasses.field(default_factory=list)
    undone: dict[int, Finding] = dataclasses.field(default_factory=dict)
    checked: list[int] = dataclasses.field(default_factory=list)
    accepted: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    returns: int = 0
    going_back: dict[str, Any] | None = None
    halt: tuple[int, str] | None = None

    def horizon(self, iteration: int) -> int:
        """Return the latest iteration that no roll-back from now on will undo."""
        return max(self.floor, max(self.furthest, iteration) - REACH)

    def leaves_out(self, iteration: int) -> bool:
        """Return whether a roll-back has given up an iteration's batches."""
        return any(each.first <= iteration <= each.last for each in self.rollbacks)

    def load(self, state: dict[str, Any]) -> None:
        """Undo ``dataclasses.asdict``, in this object, which several others hold."""
        rollbacks = [Rollback(**fields) for fields in state["rollbacks"]]
        undone = {at: Finding(**fields) for at, fields in state["undone"].items()}
        vars(self).update(state, rollbacks=rollbacks, undone=undone)
