"""What `Recover` remembers.

A decision names iterations, and never a checkpoint. A replay is exact, so whichever earlier
checkpoint it starts from, it ends in the same state.
"""

import dataclasses
import math
from typing import Any

from ppx_hooks.extensions.recovery import thresholds
from ppx_hooks.extensions.recovery.copies import RecentCopy
from ppx_hooks.extensions.recovery.history import LossHistory, Rise


@dataclasses.dataclass
class Finding:
    """What is wrong with an iteration's update. It is the same on all ranks.

    Attributes:
        kind: "non_finite", "spike" or "out_of_memory".
        rank: The rank whose batch stands out, if one does.
        is_in_data: Whether the batch holds NaN or an infinity, so the weights are not to blame.
        values: The update's loss and gradient norm, for the event.
    """

    kind: str
    text: str
    rank: int | None = None
    is_in_data: bool = False
    values: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Record:
    """What has happened up to the current iteration. It goes back with the run.

    Attributes:
        histories: By the name of an update.
        sizes: The largest piece that fits into memory, for "train" and by an evaluator's name.
        kept_at: The last iteration whose updates were all made.
        refused_at, regretted_at: The last in which one was skipped, and in which a script's own
            step should have been.
        troubles: The iterations of the last window that count against the budget of skips.
        in_a_row: How many of them there are since the last without trouble.
        totals: The counts that the logs show.
    """

    histories: dict[str, LossHistory] = dataclasses.field(default_factory=dict)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    kept_at: int = 0
    refused_at: int = -thresholds.WINDOW
    regretted_at: int = -thresholds.WINDOW
    troubles: list[int] = dataclasses.field(default_factory=list)
    in_a_row: int = 0
    totals: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def rises(self) -> list[Rise]:
        """The rises of the loss that are under way."""
        return [history.rise for history in self.histories.values() if history.rise]

    def history(self, name: str) -> LossHistory:
        """Return the history of an update, which is empty for a new name."""
        return self.histories.setdefault(name, LossHistory())

    def end_rises(self, up_to: float) -> None:
        """Forget the rises that have begun up to an iteration."""
        for history in self.histories.values():
            if history.rise is not None and history.rise.since <= up_to:
                history.rise = None

    def count(self, name: str, number: int = 1) -> None:
        """Add to one of the `totals`."""
        self.totals[name] = self.totals.get(name, 0) + number

    def give_up_since(self, iteration: int) -> None:
        """Note that the weights are those of an earlier iteration again, while the data goes on."""
        self.count("skipped", max(self.kept_at - iteration, 0))
        self.kept_at, self.in_a_row = min(self.kept_at, iteration), 0
        self.end_rises(math.inf)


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
    """The decisions that a replay must follow. A roll-back leaves them alone.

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
        return max(self.floor, max(self.furthest, iteration) - thresholds.REACH)

    def leaves_out(self, iteration: int) -> bool:
        """Return whether a roll-back has given up an iteration's batches."""
        return any(each.first <= iteration <= each.last for each in self.rollbacks)


class Ledger:
    """The state of `Recover`, which all its parts share.

    Attributes:
        is_loaded: Whether it comes from a checkpoint.
        keeps_plan: Whether the checkpoint that is being loaded is that of a roll-back.
    """

    def __init__(self) -> None:
        self.record, self.plan, self.older = Record(), ReplayPlan(), RecentCopy()
        self.is_loaded = self.keeps_plan = False

    def state_dict(self) -> dict[str, Any]:
        """Return it as plain data."""
        record, plan = dataclasses.asdict(self.record), dataclasses.asdict(self.plan)
        return {"record": record, "plan": plan, "older": self.older.kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`. The objects stay, since an iteration under way may hold them."""
        record, plan = state["record"], state["plan"]
        histories = {name: LossHistory.from_state(h) for name, h in record["histories"].items()}
        vars(self.record).update(record, histories=histories)
        self.older.kept, self.is_loaded = state["older"], True
        if not self.keeps_plan:
            rollbacks = [Rollback(**fields) for fields in plan["rollbacks"]]
            undone = {at: Finding(**fields) for at, fields in plan["undone"].items()}
            vars(self.plan).update(plan, rollbacks=rollbacks, undone=undone)
