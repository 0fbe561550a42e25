"""Record the passes over a sampler or a stream, so that they can be read again.

Two things decide what a pass gives, besides the epoch: the random numbers that it draws, and what
earlier passes have left in the object. The first are logged. For the second, those earlier passes
are kept, and a resume reads them again.
"""

import contextlib
import dataclasses
import pickle
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.rng import Generators, GlobalGenerators, State, owned_generators, same_state
from ppx_hooks.data import loaders
from ppx_hooks.data.declared import Declared
from ppx_hooks.data.outline import MemoryWatch, Reread

T = TypeVar("T")
#: An entry of the log takes a few kilobytes. Once a pass has this many, the generator that it
#: shares with the model is replaced by a private one, which needs no more entries.
LONGEST_LOG = 512
_SET_EPOCH = -1  # The number of that call in the log. Those of ``iter`` and ``next`` follow it.


@dataclasses.dataclass
class Pass:
    """One pass, as far as it has been read. Fields are replaced and never changed in place.

    Attributes:
        epoch: What ``set_epoch`` was given, or None if the script calls that itself.
        epochs: In that case, the epoch that each part showed.
        opens: How often ``iter`` was called. A DataLoader with workers calls a sampler's twice.
        read: The items so far. It has `ended` if there was no other.
        evidence: What identifies those items.
        log: By call, the state of each generator that the call drew from after other code had.
        left_at: The state in which the pass last left each generator.
        private: The state of the generators that the pass does not share with other code.
        declared: The state of each part that has a ``state_dict``, before the pass.
        reread: How much of the pass has changed the object's attributes, if any has.
        workers: How the workers of a stream were set up.
        made: By worker, its batches so far.
        anchors: By worker, the latest state that a stream has given of itself.
    """

    epoch: int | None
    epochs: dict[str, int] = dataclasses.field(default_factory=dict)
    opens: int = 0
    read: int = 0
    ended: bool = False
    evidence: Any = None
    log: dict[int, State] = dataclasses.field(default_factory=dict)
    left_at: State = dataclasses.field(default_factory=dict)
    private: State = dataclasses.field(default_factory=dict)
    declared: State = dataclasses.field(default_factory=dict)
    reread: Reread | None = None
    workers: State = dataclasses.field(default_factory=dict)
    made: dict[int, int] = dataclasses.field(default_factory=dict)
    anchors: dict[int, State] = dataclasses.field(default_factory=dict)

    def copy(self) -> "Pass":
        """Return the pass as it stands now."""
        return Pass(**vars(self))


class Place(NamedTuple):
    """A point in a pass, with the loader's own generators and parts as they were there."""

    earlier: tuple[Pass, ...]
    current: Pass | None
    owned: State
    declared: State | None


class PassLog:
    """The passes over `root`, which is the loader or its sampler.

    Args:
        declared: The parts of `root` that save their own state.
        skip: The parts that `root` holds but does not read.
        watches: Whether a pass may change the attributes of `root`.

    Attributes:
        current: The latest pass.
        earlier: The passes before it that have changed the attributes.
        owned: The generators that the loader holds.
        is_used: Whether this process has read the object. It then has what those passes left.
    """

    def __init__(
        self, loader: Any, root: Any, declared: Declared, skip: Collection[Any], watches: bool
    ) -> None:
        self.loader, self.root, self.declared = loader, root, declared
        self._skip, self._watches = [*skip, *declared.parts.values()], watches
        self.current: Pass | None = None
        self.earlier: tuple[Pass, ...] = ()
        self.is_used = False
        self.watch: MemoryWatch | None = None
        self.find_generators()

    def find_generators(self) -> None:
        """Look for the loader's generators again, since its parts may have made some."""
        found = owned_generators(self.loader, "loader")
        self.owned, self.generators = Generators(found), GlobalGenerators(found)

    @property
    def record(self) -> Pass:
        """The pass that has begun."""
        assert self.current is not None
        return self.current

    @property
    def remembered(self) -> tuple[Pass, ...]:
        """All passes so far that have changed the attributes."""
        last = self.current
        return self.earlier if last is None or last.reread is None else (*self.earlier, last)

    # Recording.

    def begin(self, epoch: int | None, private: State | None = None) -> Pass:
        """Begin a pass, and tell the loader's parts its epoch."""
        self.earlier = tuple(map(for_later_passes, self.remembered))
        self.current = record = Pass(epoch, private=private or {})
        self._start_watch()
        if epoch is None:
            record.epochs = loaders.epochs_of(self.loader)
        else:
            self._logged(_SET_EPOCH, lambda: loaders.set_epoch(self.loader, epoch))
        self.find_generators()
        # A generator may be copied, by a worker for instance, so that no draw shows.
        record.log = {**record.log, 0: self.owned.capture()}
        record.declared = self.declared.capture()
        self._look("set_epoch")
        return record

    def open(self, start: Callable[[], T]) -> T:
        """Call `start`, which makes the iterator of the pass."""
        iterator = self._logged(self.record.opens, start)
        self.record.opens += 1
        return iterator

    def fetch(self, read: Callable[[], T | None], may_draw: bool = True) -> T | None:
        """Call `read`, which gives the next item or None. The first may always draw."""
        record = self.record
        if may_draw or not record.read:
            item = self._logged(record.opens + record.read, read)
        else:
            item = read()
        if item is None:
            record.ended = True
            self._look("whole")
            return None
        record.read += 1
        if record.read == 1:
            self.find_generators()
            self._look("first")
        return item

    def leave(self) -> None:
        """Note that the pass is left before its end."""
        self._look("whole")

    @contextlib.contextmanager
    def privately(self) -> Iterator[None]:
        """Have the block draw from the private generators of the pass."""
        record = self.record
        private = self.generators.only(record.private.keys() & self.generators.names)
        with private.preserved():
            private.restore(record.private)
            yield
            record.private = private.capture()

    def _logged(self, number: int, call: Callable[[], T]) -> T:
        record = self.record
        with self.privately() if record.private else contextlib.nullcontext():
            before = self.generators.capture()
            result = call()
            after = self.generators.capture()
        drawn = [name for name in before if not same_state(before[name], after[name])]
        shared = [name for name in drawn if not same_state(before[name], record.left_at.get(name))]
        if drawn:
            record.left_at = record.left_at | {name: after[name] for name in drawn}
        if shared:
            entry = {name: before[name] for name in shared}
            record.log = {**record.log, number: record.log.get(number, {}) | entry}
            if len(record.log) > LONGEST_LOG:
                public = self.generators.only(set(shared) - record.private.keys())
                seed = zlib.crc32(pickle.dumps(before[min(shared)]))
                record.private = record.private | public.seeded_state(seed)
        return result

    def _start_watch(self) -> None:
        self.is_used = True
        self.watch = MemoryWatch(self.root, self._skip) if self._watches else None

    def _look(self, after: Reread) -> None:
        if self.watch is not None:
            self.record.reread = self.watch.look(after)

    # Places.

    def place(self, will_save: bool) -> Place:
        """Note the present place."""
        current = self.current and self.current.copy()
        return Place(self.earlier, current, self.owned.capture(), self.declared.note(will_save))

    def state(self, place: Place) -> State:
        """Describe a place for a checkpoint."""
        return {
            "earlier": [vars(record) for record in place.earlier],
            "current": place.current and vars(place.current),
            "owned": place.owned,
            "declared": self.declared.capture() if place.declared is None else place.declared,
        }

    def adopt(self, state: State | None) -> None:
        """Go on recording from a saved place, at which the object stands."""
        self.earlier, self.current = ((), None) if state is None else recorded(state)
        self.find_generators()
        if state is not None:
            self.owned.restore(state["owned"])

    # Reading again. The caller puts the global generators back.

    def tell_again(self, record: Pass) -> None:
        """Tell the loader's parts the epoch of a recorded pass."""
        self._start_watch()
        self.draw_as_in(record, _SET_EPOCH)
        if record.epoch is None:
            loaders.set_epochs(self.loader, record.epochs)
        else:
            loaders.set_epoch(self.loader, record.epoch)
        self.find_generators()
        if self.watch is not None:
            self.watch.look("set_epoch")

    def open_again(self, record: Pass, start: Callable[[], T]) -> T:
        """Call `start` as a recorded pass did."""
        # After ``load_state_dict``, an object may draw in ``iter`` what it drew for its first item.
        self.draw_as_in(record, record.opens)
        for number in range(max(record.opens, 1)):
            self.draw_as_in(record, number)
            iterator = start()
        return iterator

    def fetch_again(self, record: Pass, index: int, read: Callable[[], T]) -> T:
        """Call `read` as a recorded pass did for its item `index`."""
        self.draw_as_in(record, record.opens + index)
        item = read()
        if not index:
            self.find_generators()
            if self.watch is not None:
                self.watch.look("first")
        return item

    def draw_as_in(self, record: Pass, number: int) -> None:
        """Put the generators where other code had left them before that call."""
        if number in record.log:
            self.generators.restore(record.log[number])

    def warn_if_past(self, state: State) -> None:
        """Say so if the object keeps something of passes that came after a saved place."""
        earlier, current = recorded(state)
        known = len(earlier) + (current is not None and current.reread is not None)
        if any(record.reread != "set_epoch" for record in self.remembered[known:]):
            warn_inexact(
                "the data changes its own attributes as it is read, and cannot go back",
                "Have it take its order from set_epoch, or give it state_dict and load_state_dict.",
            )


def recorded(state: State) -> tuple[tuple[Pass, ...], Pass | None]:
    """Return the earlier passes and the current one of a saved place."""
    current = state["current"] and Pass(**state["current"])
    return tuple(Pass(**record) for record in state["earlier"]), current


def for_later_passes(record: Pass) -> Pass:
    """Drop what reading a pass again does not need, since a checkpoint may hold many."""
    log = record.log
    if record.reread != "whole":
        log = {number: entry for number, entry in log.items() if number <= record.opens}
    return dataclasses.replace(record, log=log, left_at={}, private={}, declared={}, anchors={})
