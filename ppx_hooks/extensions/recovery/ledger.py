"""What `Recover` remembers: the record, which goes back with the run, and the plan, which does not.

A decision names iterations, and never a checkpoint. A replay is exact, so whichever earlier
checkpoint it starts from, it ends in the same state.
"""

import dataclasses
from typing import Any

from ppx_hooks.extensions.recovery.history import History

#: The most iterations that a roll-back undoes. An older state is known to be healthy.
REACH = 512
#: The iterations that a budget is for.
WINDOW = 1000


@dataclasses.dataclass
class Finding:
    """What is wrong with an iteration's update. It is the same on all ranks.

    Attributes:
        kind: "non_finite", "spike" or "out_of_memory".
        rank: The rank whose batch stands out, if one does.
        is_in_data: Whether the batch itself holds NaN or an infinity, which clears the weights.
        is_tolerable: Whether the loss is still near that of the model at the start.
        values: The update's loss and gradient norm, for the event.
    """

    kind: str
    text: str
    rank: int | None = None
    is_in_data: bool = False
    is_tolerable: bool = False
    values: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Record:
    """What has happened up to the current iteration.

    Attributes:
        histories: By the name of an update.
        sizes: The most samples that fit into memory, for "train" and by an evaluator's name.
        kept_at, refused_at: The last iteration whose updates were all made, and in which one was
            refused.
        troubles: The iterations of the last `WINDOW` in which something was skipped.
        in_a_row: How many of them there are since the last without trouble.
        suspects: Those since `kept_at` for which the weights may be to blame.
        are_spikes, are_tolerable: Whether all `suspects` were spikes, and tolerable ones.
        bursts: The iteration, the loss and the norm of each spike in the last `REACH` iterations
            that has followed an ordinary update.
        first_losses: Those that have followed the latest iteration that was left out.
        totals: The counts that the logs show.
        story: The latest events, for the error that ends a run.
    """

    histories: dict[str, History] = dataclasses.field(default_factory=dict)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    kept_at: int = 0
    refused_at: int = -WINDOW
    troubles: list[int] = dataclasses.field(default_factory=list)
    in_a_row: int = 0
    suspects: list[int] = dataclasses.field(default_factory=list)
    are_spikes: bool = True
    are_tolerable: bool = True
    bursts: list[tuple[int, float, float]] = dataclasses.field(default_factory=list)
    first_losses: list[float] = dataclasses.field(default_factory=list)
    totals: dict[str, int] = dataclasses.field(default_factory=dict)
    story: list[str] = dataclasses.field(default_factory=list)

    def count(self, name: str, number: int = 1) -> None:
        """Add to one of the `totals`."""
        self.totals[name] = self.totals.get(name, 0) + number

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Record":
        """Undo ``dataclasses.asdict``."""
        histories = {name: History(**fields) for name, fields in state["histories"].items()}
        return dataclasses.replace(cls(**state), histories=histories)


@dataclasses.dataclass
class Rollback:
    """The iterations from `first` to `last` are left out, for a trouble seen from `since` on.

    After a drift, healthy weights should give a loss below `healthy_loss`.
    """

    first: int
    since: int
    last: int
    cause: str
    healthy_loss: float | None = None


@dataclasses.dataclass
class Excuse:
    """From iteration `first` to `last`, a spike up to that loss and norm is trained on."""

    first: int
    last: int
    loss: float
    norm: float


@dataclasses.dataclass
class Trial:
    """A replay from `first` to `last` that trains on what had been skipped, to see what it does.

    Attributes:
        bounds: By the name of an update, the loss up to which the trial has done no harm.
        levels: For a new level, the old one. A loss that has gone halfway back to it passes too.
        story: For a new level, the error that ends the run if the trial fails.
    """

    first: int
    last: int
    bounds: dict[str, float]
    levels: dict[str, float] = dataclasses.field(default_factory=dict)
    story: str | None = None


@dataclasses.dataclass
class Plan:
    """The decisions that a replay must follow.

    Attributes:
        floor: The iteration at which `Recover` joined the run.
        furthest: The highest iteration that the run has gone back from.
        undone: By iteration, why its update is not made again. It was judged only afterwards.
        checked: The iterations whose compiled update is to be judged before its step.
        new_levels: The iterations from which a higher loss is the usual one.
        trial: The one that is under way.
        next_trial: The iteration from which spikes may be tried again, after they have done harm.
        returns: How often the run has gone back, for any reason.
        going_back: The roll-back that waits for the cut: where to, and what to say.
        halt: The iteration after which to save and stop, and the text of the error.
    """

    floor: int = 0
    furthest: int = 0
    rollbacks: list[Rollback] = dataclasses.field(default_factory=list)
    undone: dict[int, Finding] = dataclasses.field(default_factory=dict)
    checked: list[int] = dataclasses.field(default_factory=list)
    new_levels: list[int] = dataclasses.field(default_factory=list)
    excuses: list[Excuse] = dataclasses.field(default_factory=list)
    trial: Trial | None = None
    next_trial: int = 0
    returns: int = 0
    going_back: dict[str, Any] | None = None
    halt: tuple[int, str] | None = None

    def horizon(self, iteration: int) -> int:
        """Return the latest iteration that no roll-back from now on will undo."""
        return max(self.floor, max(self.furthest, iteration) - REACH)

    def leaves_out(self, iteration: int) -> bool:
        """Return whether a roll-back has given up an iteration's batches."""
        return any(each.first <= iteration <= each.last for each in self.rollbacks)

    def excuse(self, iteration: int) -> Excuse | None:
        """Return what lets an iteration's spike pass, if anything does."""
        return next((e for e in reversed(self.excuses) if e.first <= iteration <= e.last), None)

    def forget_from(self, iteration: int) -> None:
        """Drop the decisions about single iterations, which another course makes anew."""
        self.undone = {at: finding for at, finding in self.undone.items() if at < iteration}
        self.checked = [at for at in self.checked if at < iteration]

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Plan":
        """Undo ``dataclasses.asdict``."""
        rollbacks = [Rollback(**fields) for fields in state["rollbacks"]]
        undone = {at: Finding(**fields) for at, fields in state["undone"].items()}
        excuses = [Excuse(**fields) for fields in state["excuses"]]
        plan = dataclasses.replace(cls(**state), rollbacks=rollbacks, undone=undone)
        plan.excuses, plan.trial = excuses, state["trial"] and Trial(**state["trial"])
        return plan
