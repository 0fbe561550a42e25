"""What a feed needs from a kind of data, and the simplest kind: a list."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ppx_hooks._support.rng import GlobalGenerators, State
from ppx_hooks.data.attributes import Copies
from ppx_hooks.data.fingerprints import Fingerprint
from ppx_hooks.data.loaders import is_ready_made, length_of
from ppx_hooks.data.reader import Reader

END: Any = object()


class PlaceNotFound(Exception):
    """A saved place cannot be reached. The arguments are the cause and the cure."""


class Source:
    """Opens passes over a loader, and can go back to a place in one.

    `seek` and `rest_of_pass` may leave the global generators in any state.

    Attributes:
        kind: The name by which a checkpoint knows this way of finding a place.
        size: The samples in the batch that came last, if that is known.
        last: After `seek` in a list or a stream, the batch before the place.
        fetching: Whether the loader is running, so that an exception may be raised into it.
        fingerprint: That of the data, if one has been taken.
        copies: What the fingerprint has copied of the data, which the first pass needs too.
        reader: What runs the loader, unless that is a list.
        caution: Something that the script should change for the sake of resuming.
    """

    kind = "replayed"
    size: int | None = None
    last: Any = END
    fetching = False
    fingerprint: Fingerprint | None = None
    copies: Copies | None = None
    reader: Reader | None = None
    caution: tuple[str, str] | None = None

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def length(self) -> int | None:
        """Return the number of batches in a pass, as far as it is known."""
        return length_of(self.loader)

    def guaranteed(self) -> int:
        """Return how many batches the open pass is sure to have. A length may be a guess."""
        return 0

    def sees_all(self) -> bool:
        """Return whether the loader holds all of the data, and not only this rank's shard."""
        return True

    def open(self, epoch: int) -> Iterator[Any]:
        """Begin a pass. All ranks call this together."""
        raise NotImplementedError

    def place(self, position: int, will_save: bool = False) -> Any:
        """Note the present place, in a few microseconds unless it is likely to be saved."""
        raise NotImplementedError

    def state(self, place: Any, next_batch: Any = END) -> State:
        """Describe a `place` for a checkpoint. `next_batch` follows it, if that is at hand."""
        raise NotImplementedError

    def seek(self, state: State | None, midway: bool) -> None:
        """Go to a saved place in a pass or between two, or for None to before the first pass."""
        raise NotImplementedError

    def rest_of_pass(self) -> Iterator[Any]:
        """Return the batches after the place that `seek` found. All ranks call this together."""
        raise NotImplementedError

    def check(self, state: State, next_batch: Any) -> None:
        """Raise `PlaceNotFound` unless `next_batch` is the one that was at hand for `state`."""

    def resized(self, state: State, before: int) -> tuple[State, int] | None:
        """Translate rank 0's place in a run of `before` ranks, and give its new position.

        None means that the place has no equal on this number of ranks.
        """
        return (state, state["read"]) if state.get("split", before == 1) else None

    def close(self) -> None:
        """Let go of the loader's workers."""


class ListSource(Source):
    """A list, a tuple or a range, whose place is a number."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._epoch = 0
        self._start: State = {}

    def guaranteed(self) -> int:
        return len(self.loader)

    def open(self, epoch: int) -> Iterator[Any]:
        if not is_ready_made(self.loader):  # A subclass may draw an order of its own.
            self._start = GlobalGenerators().snapshot()
        if callable(getattr(self.loader, "set_epoch", None)):
            self.loader.set_epoch(epoch)
        self._epoch = epoch
        batches: Iterable[Any] = self.loader
        return iter(batches)

    def place(self, position: int, will_save: bool = False) -> Any:
        return position, self._epoch, self._start

    def state(self, place: Any, next_batch: Any = END) -> State:
        return dict(zip(("read", "epoch", "start"), place, strict=True))

    def seek(self, state: State | None, midway: bool) -> None:
        if state is not None and midway:
            GlobalGenerators().restore(state["start"])
            self._rest = self.open(state["epoch"])
            if read := state["read"]:
                self.last = next(itertools.islice(self._rest, read - 1, None), END)

    def rest_of_pass(self) -> Iterator[Any]:
        return self._rest
