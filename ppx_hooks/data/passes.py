"""Record the passes over a sampler or a stream, and read them again.

Two things decide what a pass gives, besides the epoch: the random numbers that it draws, and what
earlier passes have left in the object. The first are logged. For the second, those earlier passes
are kept, and a resume reads them again.
"""

import abc
import contextlib
import dataclasses
import pickle
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.rng import GLOBAL, GlobalGenerators, HeldGenerators, State, drawn_between
from ppx_hooks.data import loaders
from ppx_hooks.data.cursor import Cursor, Loaded, Place, PlaceNotFound
from ppx_hooks.data.declared import Declared, differences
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
        workers: How the workers of a stream were set up, and whether the pass `starts_workers`
            that persist.
        made, worker_random, anchors: By worker, its batches so far, the generators that it has
            drawn from, and the latest state that its stream has given of itself.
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
    starts_workers: bool = False
    made: dict[int, int] = dataclasses.field(default_factory=dict)
    worker_random: dict[int, State] = dataclasses.field(default_factory=dict)
    anchors: dict[int, State] = dataclasses.field(default_factory=dict)


#: A pass to read again, and how many of its items. None stands for all that were read.
Rereading = tuple[Pass, int | None]


class RecordingCursor(Cursor):
    """Reads `root`, which is the loader or its sampler, and records its passes.

    Args:
        declared: The parts of `root` that save their own state.
        skip: The parts whose attributes do not matter. None says that a pass changes none at all.

    Attributes:
        current: The latest pass.
        earlier: The passes before it that have left something behind.
        is_used: Whether this process has read the object. It then has what those passes left.
    """

    def __init__(
        self, loader: Any, root: Any, declared: Declared, skip: Collection[Any] | None
    ) -> None:
        self.loader, self.root, self.declared, self._skip = loader, root, declared, skip
        self.generators = HeldGenerators(loader)
        self.current: Pass | None = None
        self.earlier: tuple[Pass, ...] = ()
        self.is_used = False
        self._watch: MemoryWatch | None = None

    @abc.abstractmethod
    def _start(self) -> None:
        """Make the iterator of a pass."""

    @abc.abstractmethod
    def _next(self) -> Loaded | None:
        """Return its next item."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Let go of it, so that its ``finally`` blocks run."""

    @abc.abstractmethod
    def _compare(self, record: Pass, count: int | None) -> None:
        """Fetch items of a recorded pass again, and raise `PlaceNotFound` if they are others."""

    # Recording.

    @property
    def record(self) -> Pass:
        """The pass that has begun."""
        assert self.current is not None
        return self.current

    def open(self, epoch: int | None, private: State | None = None) -> None:
        """Begin a pass. With None for the epoch, the script calls ``set_epoch`` itself."""
        self.earlier = tuple(map(_for_later_passes, _remembered(self.earlier, self.current)))
        self.current = record = Pass(epoch, private=private or {})
        self._start_watch()
        if epoch is None:
            record.epochs = loaders.epochs_of(self.loader)
        else:
            self._logged(_SET_EPOCH, lambda: loaders.set_epoch(self.loader, epoch))
        self.generators.find()
        # A generator may be copied, by a worker for instance, so that no draw shows.
        record.log = record.log | {0: self.generators.capture()}
        record.declared = self.declared.capture()
        record.reread = self._look("set_epoch")

    def start(self) -> None:
        """Call ``iter``. The first `fetch` does that if nobody has."""
        self._logged(self.record.opens, self._start)
        self.record.opens += 1

    def _fetch(self, read: Callable[[], Loaded | None], may_draw: bool) -> Loaded | None:
        """Call `read` for the next item. The first may always draw from the generators."""
        record = self.record
        if record.ended:
            return None
        if not record.opens:
            self.start()
        is_logged = may_draw or not record.read
        loaded = self._logged(record.opens + record.read, read) if is_logged else read()
        if loaded is None:
            record.ended, record.reread = True, self._look("whole")
            return None
        record.read += 1
        if record.read == 1:
            record.reread = self._look("first")
            self.generators.find()
        return loaded

    def leave(self) -> None:
        """End the pass here, even if it has more items."""
        self.stop()
        self.record.reread = self._look("whole")

    def next_private(self) -> State:
        """Return the state from which private generators go on into the next pass."""
        private = self.current.private if self.current else {}
        return private if GLOBAL.keys() <= private.keys() else GlobalGenerators().capture()

    @contextlib.contextmanager
    def privately(self) -> Iterator[None]:
        """Have the block draw from the private generators of the pass."""
        record = self.record
        private = self.generators.all.only(record.private)
        with private.preserved():
            private.restore(record.private)
            yield
            record.private = private.capture()

    def _logged(self, number: int, call: Callable[[], T]) -> T:
        record, generators = self.record, self.generators.all
        with self.privately() if record.private else contextlib.nullcontext():
            before = generators.capture()
            result = call()
            after = drawn_between(before, generators.capture())
        if shared := drawn_between(record.left_at, {name: before[name] for name in after}):
            record.log = record.log | {number: record.log.get(number, {}) | shared}
            if len(record.log) > LONGEST_LOG:
                public = generators.only(shared.keys() - record.private.keys())
                seed = zlib.crc32(pickle.dumps(shared[min(shared)]))
                record.private = record.private | public.seeded_state(seed)
        record.left_at = record.left_at | after
        return result

    def _start_watch(self) -> None:
        self.is_used = True
        if self._skip is not None:
            self._watch = MemoryWatch(self.root, [*self._skip, *self.declared.parts.values()])

    def _look(self, after: Reread) -> Reread | None:
        return None if self._watch is None else self._watch.look(after)

    def place(self, will_save: bool) -> Place:
        earlier, current = self.earlier, self.current and vars(self.current).copy()
        owned, declared = self.generators.capture(), self.declared.note(will_save)
        return lambda: {
            "earlier": list(map(vars, earlier)),
            "current": current,
            "read": current["read"] if current else 0,
            "owned": owned,
            "declared": declared(),
        }

    # Reading again.

    def seek(self, state: State | None, midway: bool) -> None:
        self.generators.late = {}
        if state is None:
            self.earlier, self.current = (), None
            return
        earlier, record = recorded(state)
        has_memory = self._has_memory
        if has_memory and not midway:
            self._warn_if_past(len(_remembered(earlier, record)))
        if record is not None:
            before = self._passes_before(() if has_memory else earlier)
            if midway:
                self._read_passes([*before, (record, None)])
            else:  # An object that has what the pass left must not get it twice.
                reread = None if has_memory else record.reread
                self._read_to_end(before, dataclasses.replace(record, reread=reread))
        self.earlier, self.current = earlier, record
        self.generators.find()
        self.generators.restore(state["owned"])

    @property
    def _has_memory(self) -> bool:
        """Whether the object has what this process's passes have left in it."""
        return self.is_used

    def _warn_if_past(self, known: int) -> None:
        later = _remembered(self.earlier, self.current)[known:]
        if any(record.reread in ("first", "whole") for record in later):
            warn_inexact(
                "the data changes its own attributes as it is read, and cannot go back",
                "Have it take its order from set_epoch, or give it state_dict and load_state_dict.",
            )

    def _passes_before(self, earlier: Sequence[Pass]) -> list[Rereading]:
        return [(past, _items_that_matter(past)) for past in earlier]

    def _read_to_end(self, before: list[Rereading], record: Pass) -> None:
        """Go to the end of a pass. The next one has every sample once, even if this fails."""
        count = None if self._is_read_whole(record) else _items_that_matter(record)
        try:
            self._read_passes([*before, (record, count)])
        except PlaceNotFound as error:
            self._miss_end(error)

    def _is_read_whole(self, record: Pass) -> bool:
        """Return whether only the end of a pass leaves the object as the next one needs it."""
        # A state that is loaded at the end of a pass could make the next one begin there.
        reads_here = any(isinstance(part, Iterable) for part in self.declared.parts.values())
        return record.reread == "whole" or (reads_here and not record.workers.get("count"))

    def _miss_end(self, error: PlaceNotFound) -> None:
        warn_inexact(*error.args)

    def _read_passes(self, passes: list[Rereading]) -> None:
        for number, (record, count) in enumerate(passes):
            self._prepare(passes[number:])
            self._read_again(record, count, loads=number == len(passes) - 1)

    def _prepare(self, passes: list[Rereading]) -> None:
        """Get ready to read the first of these passes."""

    def _read_again(self, record: Pass, count: int | None, loads: bool) -> None:
        """Read a pass again. With `loads`, the parts first get the states that it began with."""
        self._tell_again(record)
        if count == 0:
            return
        has_loaded = loads and self._load_opening_states(record)
        try:
            self._start_again(record)
            self._compare(record, count)
        except PlaceNotFound:
            if not has_loaded:
                raise
            # Those states may stand for the end of the pass before, which has now been read.
            self._read_again(record, count, loads=False)

    def _load_opening_states(self, record: Pass) -> bool:
        return self.declared.restore(record.declared)

    def _tell_again(self, record: Pass) -> None:
        self._start_watch()
        self._draw_as_in(record, _SET_EPOCH)
        if record.epoch is None:
            loaders.set_epochs(self.loader, record.epochs)
        else:
            loaders.set_epoch(self.loader, record.epoch)
        self.generators.find()
        self._look("set_epoch")

    def _start_again(self, record: Pass) -> None:
        # After ``load_state_dict``, an object may draw in ``iter`` what it drew for its first item.
        self._draw_as_in(record, record.opens)
        for number in range(max(record.opens, 1)):
            self._draw_as_in(record, number)
            self._start()

    def _fetch_again(self, record: Pass, index: int) -> Loaded | None:
        self._draw_as_in(record, record.opens + index)
        loaded = self._next()
        if not index:
            self._look("first")
            self.generators.find()
        return loaded

    def _restart_from(
        self, parts: Declared, states: State, load: Callable[[], None] | None = None
    ) -> None:
        """Load states that count for the next ``iter``, and call that, so no later pass does.

        If the pass has more items, `load` takes the place of that load.
        """
        with self.generators.all.preserved():
            had_ended = self.record.ended
            self.record.ended = is_over = had_ended or self._next() is None
            if is_over and not parts:
                return
            apart = differences(states, parts.capture())
            parts.load(states) if is_over or load is None else load()
            self._start()
            if not is_over:
                return
            # A value that differed before, such as a time, is no sign that this pass has moved it.
            if self._next() or (had_ended and differences(states, parts.capture()) - apart):
                self.stop()  # These states stand for the start of the next pass.
                parts.load(states)

    def _draw_as_in(self, record: Pass, number: int) -> None:
        """Put the generators where other code had left them before that call."""
        if number in record.log:
            self.generators.restore(record.log[number])


def recorded(state: State) -> tuple[tuple[Pass, ...], Pass | None]:
    """Return the earlier passes and the current one of a saved place."""
    current = state["current"] and Pass(**state["current"])
    return tuple(Pass(**record) for record in state["earlier"]), current


def _remembered(earlier: tuple[Pass, ...], last: Pass | None) -> tuple[Pass, ...]:
    """Return those of these passes that have changed attributes, or started workers."""
    if last is not None and last.starts_workers:  # The workers of earlier passes are gone.
        return *(past for past in earlier if past.reread), last
    return (*earlier, last) if last is not None and last.reread else earlier


def _items_that_matter(record: Pass) -> int | None:
    """Return how many items of a finished pass must be read again. None stands for all."""
    if record.reread == "first" or (record.starts_workers and record.reread != "whole"):
        return min(record.workers.get("count") or 1, max(record.read, 1))
    return None if record.reread == "whole" else 0


def _for_later_passes(record: Pass) -> Pass:
    """Drop what reading a pass again does not need, since a checkpoint may hold many."""
    log = record.log
    if record.reread != "whole":
        log = {number: entry for number, entry in log.items() if number <= record.opens}
    unused: Any = {name: {} for name in ("left_at", "private", "declared", "worker_random")}
    return dataclasses.replace(record, log=log, anchors={}, **unused)
