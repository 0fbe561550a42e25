"""Errors and signals after which the run can still be saved."""

from dataclasses import dataclass, field
from typing import Literal

from ppx_hooks.manager.entries import Call

Moment = Literal["fetch", "look-ahead", "tick"]


@dataclass
class Unfinished:
    """What was left to do of an iteration when it was interrupted.

    Attributes:
        at: "fetch": the iteration is done, and the next has no batch yet. "look-ahead": the update
            is made, and it is not known whether it ends the epoch. "tick": an entry failed.
        entry: The entry that failed, which is called again.
        done: The entries that have had their turn.
        answers: By entry, what its trigger and the parts of that have answered in this tick.
        epoch_over, poll, stop_agreed: What the tick had found out before it asked any entry.
    """

    at: Moment
    entry: str | None = None
    done: list[str] = field(default_factory=list)
    answers: dict[str, list[bool | None]] = field(default_factory=dict)
    epoch_over: bool = False
    poll: bool = True
    stop_agreed: bool = False


class Interruption:
    """The request to interrupt a run, and where it was interrupted.

    Attributes:
        savers: The actions that save an interrupted run.
        requested: The error to raise at the next moment when the run can be saved.
        savable: The error that has left the run in a state that can be saved, on every rank.
        unfinished: The rest of the interrupted iteration. None if it has had its cut.
    """

    def __init__(self) -> None:
        self.savers: list[Call] = []
        self.requested: BaseException | None = None
        self.savable: BaseException | None = None
        self.unfinished: Unfinished | None = None

    def raise_requested(self) -> None:
        """Raise the error that was requested, if there is one."""
        error, self.requested = self.requested, None
        if error is not None:
            raise error
