"""What a feed needs from a kind of data, and the simplest kind: a list."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ppx_hooks._support.rng import State
from ppx_hooks.data.declared import Declared
from ppx_hooks.data.failures import Failure, Failures

#: A place in the data. Calling it, however much later, describes that place for a checkpoint.
Place = Callable[[], State]


class Loaded(NamedTuple):
    """A batch, with what its loader knows of it.

    Attributes:
        size: The samples that were collated, if that is known. It is 0 for a filler.
        samples: Their indices, in a run that goes on after a batch has failed to load.
        failures: The ranks that have failed to load theirs, once all have heard of that.
    """

    batch: Any
    size: int | None = None
    samples: Any = None
    failures: Failures = {}  # noqa: RUF012

    @property
    def has_failed(self) -> bool:
        """Whether this rank, or another, could not load its batch."""
        return type(self.batch) is Failure or bool(self.failures)


class PlaceNotFound(Exception):
    """A saved place cannot be reached. The arguments are the cause and the cure."""


class Cursor(abc.ABC):
    """Reads a loader pass after pass, and can go back to a place in one.

    Attributes:
        is_saved: Whether the run makes checkpoints, and so wants to hear what hinders a resume.
        sees_all: Whether the loader holds all of the data, and not only this rank's shard.
        ends_alike: Whether a pass is sure to be equally long on all ranks.
        parts: The number of parts into which the run has split its stream.
        reader: What runs the loader, unless that is a list.
        parts_with_state: Those whose state a place holds, and a resume loads.
    """

    is_saved = ends_alike = False
    sees_all, parts = True, 1
    reader: Any = None
    parts_with_state: Sequence[Declared] = ()

    def length(self) -> int | None:
        """Return the number of batches in a pass, as far as it is known."""
        return None

    def guaranteed(self) -> int:
        """Return how many batches the open pass is sure to have. A length may be a guess."""
        return 0

    @abc.abstractmethod
    def open(self, epoch: int) -> None:
        """Begin a pass. All ranks call this together."""

    @abc.abstractmethod
    def fetch(self) -> Loaded | None:
        """Return the next batch, or None at the end of the pass."""

    @abc.abstractmethod
    def place(self, will_save: bool) -> Place:
        """Note the present place, in a few microseconds unless it is likely to be saved."""

    @abc.abstractmethod
    def seek(self, state: State | None, midway: bool) -> None:
        """Go to a saved place in a pass or between two, or for None to before the first pass.

        It talks to no other rank, and may leave the global generators in any state.
        """

    def resume(self) -> None:  # noqa: B027
        """Get ready for the rest of the pass that `seek` found. All ranks call this together."""

    def present(self, will_save: bool, is_ahead: bool) -> Place:
        """Note the states that other code may have changed, which reading again cannot bring back.

        `is_ahead` says that a batch has been fetched since the place that is saved with them.
        """
        return dict

    def catch_up(self, present: State) -> None:  # noqa: B027
        """Load what `present` gave, once the cursor has been brought as far as it stood then."""

    def resized(self, state: State, ranks_before: int) -> tuple[State, int] | None:
        """Translate rank 0's place on another number of ranks, and give its new position.

        None means that the place has no equal on this number of ranks.
        """
        return (state, state["read"]) if state.get("is_whole", ranks_before == 1) else None

    def close(self) -> None:  # noqa: B027
        """Let go of the loader's workers."""


class ListCursor(Cursor):
    """A list, a tuple or a range of batches, whose place is a number."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches
        self._epoch = self._read = 0

    def length(self) -> int:
        return len(self._batches)

    def guaranteed(self) -> int:
        return len(self._batches)

    def open(self, epoch: int) -> None:
        if callable(getattr(self._batches, "set_epoch", None)):
            self._batches.set_epoch(epoch)
        self._epoch, self._read = epoch, 0

    def fetch(self) -> Loaded | None:
        if self._read >= len(self._batches):
            return None
        self._read += 1
        return Loaded(self._batches[self._read - 1])

    def place(self, will_save: bool) -> Place:
        return {"epoch": self._epoch, "read": self._read}.copy

    def seek(self, state: State | None, midway: bool) -> None:
        if state is not None and midway:
            self.open(state["epoch"])
            self._read = state["read"]
