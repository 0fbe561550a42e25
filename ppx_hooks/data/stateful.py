"""A loader or a stream with a ``state_dict``. It resumes by that, and is verified."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ppx_hooks._support.internals import data_loader, hugging_face
from ppx_hooks._support.objects.walk import reachable
from ppx_hooks._support.rng import State
from ppx_hooks._support.serialization.as_bytes import from_bytes, to_bytes
from ppx_hooks.data import anchors, digests, loaders
from ppx_hooks.data.cursor import Loaded, Place, PlaceNotFound
from ppx_hooks.data.declared import Declared, parts_with_state
from ppx_hooks.data.outline import Reread, hugging_face_streams
from ppx_hooks.data.passes import Pass, Rereading, recorded
from ppx_hooks.data.replayed import ReplayCursor
from ppx_hooks.data.workers import WorkerStart

_SOURCES = "sources"  # The key of their states among those that a pass began with.


class _MisleadingStateError(Exception):
    """A state does not lead to the batches that followed it."""


def stream_cursor(loader: Any) -> ReplayCursor:
    """Return the cursor that suits an iterable."""
    stream = loaders.data_of(loader)
    if isinstance(stream, IterableDataset) and loaders.offers_state(stream):
        is_stateful = loaders.has_whole_state(stream)
    else:
        is_stateful = loaders.has_whole_state(loader)
    return StatefulCursor(loader) if is_stateful else ReplayCursor(loader)


class StatefulCursor(ReplayCursor):
    """Takes anchors. A resume loads the latest, and reads on to the saved place.

    If that gives other batches, the state has left something out. It is then no longer trusted, and
    the pass is read again from its start. Each worker of a plain DataLoader has anchors of its own.
    Otherwise there is one for all, under the number 0.
    """

    def __init__(self, loader: Any) -> None:
        self._holder = loader if loaders.has_state(loader) else loader.dataset
        self._loaders = [part for _, part in reachable(loader) if isinstance(part, DataLoader)]
        self._datasets = [each.dataset for each in self._loaders if loaders.is_map_style(each)]
        super().__init__(loader)
        # Unless its iterator has a state, torchdata reads a stream without one from its top.
        self._may_read_from_top = any(
            isinstance(source, IterableDataset) and not loaders.has_state(source)
            for source in self.root
        )
        # The states of libraries' loaders and streams differ after a resume though nothing changed.
        is_own = isinstance(self._holder, IterableDataset)
        is_own = is_own and not hugging_face_streams(self._holder, ())
        self._adjustable = Declared({"own": self._holder} if is_own else {})
        self._is_trusted = True
        self._loads_anchor = False  # Whether the `seek` under way does.
        self._was_read_here = False  # Whether this process, and no worker, has read the holder.
        self._first_states: State = {}  # Those of the sources, before the first pass.
        self._previous: Pass | None = None  # The pass before the current one, with its anchors.
        self._taker: anchors.AnchorTaker | None = None

    def _watched(self, loader: Any) -> tuple[Any, Declared, Collection[Any]]:
        # The state of a loader leaves out its collator, and a sampler or a stream without one.
        sources = list(map(_source_of, self._loaders))
        saved = [part for _, part in reachable(sources) if loaders.has_state(part)]
        collators = parts_with_state([each.collate_fn for each in self._loaders])
        return sources, Declared(collators), [*self._datasets, *saved]

    @functools.cached_property
    def _sources(self) -> Declared:
        """The samplers and streams that this process reads, which a bad anchor leaves astray."""
        own = [each for each in self._loaders if loaders.is_map_style(each) or not each.num_workers]
        roots = list(map(_source_of, own)) if self._loaders else [self.loader]
        return Declared(parts_with_state(roots, self._datasets))

    def replay_seconds(self) -> float:
        record = self.current
        is_quick = record is None or record.read < 2 or record.anchors
        return 0 if is_quick and not self._may_read_from_top else super().replay_seconds()

    def _is_per_worker(self, record: Pass) -> bool:
        return bool(record.workers["count"]) and self._holder is not self.loader

    # Taking anchors.

    @property
    def _workers_send_anchors(self) -> bool:
        return self._is_trusted and self._holder is not self.loader

    def open(self, epoch: int | None, private: State | None = None) -> None:
        self._previous, self._taker = self.current, None
        super().open(epoch, private)

    def _start(self) -> None:
        if (record := self.current) is not None and not record.opens:  # This is no replay.
            record.declared = record.declared | {_SOURCES: self._sources.capture()}
            if not record.epoch:
                self._first_states = record.declared[_SOURCES]
        self._was_read_here |= not self.reader.num_workers
        super()._start()

    def _next_new(self) -> Loaded | None:
        record, reader = self.record, self.reader
        if self._is_per_worker(record):
            loaded = self._next()
            record.anchors = record.anchors | reader.anchors
            return loaded
        if not self._is_trusted:
            return self._next()
        if self._taker is None:
            self._taker = anchors.AnchorTaker(self._holder, self._describe, reader.all_workers)
        loaded, anchor = self._taker.around(record.read, self._next)
        record.anchors = record.anchors if anchor is None else {0: anchor}
        return loaded

    def _describe(self) -> State:
        own = {"random": self.generators.all.capture(), "declared": self.declared.capture()}
        return own | {"worker_random": self.reader.worker_random, "made": self.reader.made}

    def _unseen_reread(self) -> Reread | None:
        # A pass that is too short for an anchor may still change what the state holds.
        record = self.record
        is_short = not record.anchors and record.read <= 2 * max(record.workers["count"], 1)
        return "whole" if is_short and self._is_trusted else super()._unseen_reread()

    def place(self, will_save: bool) -> Place:
        place, previous = super().place(will_save), self._previous
        # Until a pass has anchors, the way to it leads through the end of the one before it.
        current = self.current
        is_needed = previous and previous.anchors and current and not self._is_anchored(current)
        own = {"previous": vars(previous) if is_needed else None, "is_trusted": self._is_trusted}
        return lambda: place() | own | {"unread": self._state_for_new_workers()}

    # What the run changes in a stream, such as the weights of a mixture, comes after any anchor.

    @functools.cached_property
    def _origin(self) -> Declared:
        """The script's stream below the steps of `ppx.streams`, which hold nothing until read."""
        stream = self._holder
        while hasattr(stream, "reads_source_again"):
            stream = stream.source
        return Declared({"own": stream} if self._adjustable and loaders.has_state(stream) else {})

    def _state_for_new_workers(self) -> bytes | None:
        """Return the state of a stream of which only copies are read, a new one in each pass."""
        is_copied = self.reader.num_workers and not self.reader.is_persistent
        return _as_bytes(self._origin) if is_copied and not self._was_read_here else None

    def present(self, will_save: bool, is_ahead: bool) -> Place:
        present = super().present(will_save, is_ahead)()
        if will_save and self.current and self.current.anchors and not self.reader.all_workers:
            present["own"] = _as_bytes(self._adjustable)
        return present.copy

    def catch_up(self, present: State) -> None:
        if present.get("own") and self._is_trusted and self.current is not None:
            if self._adjustable.differing(states := from_bytes(present["own"])):
                self._restart_from(self._adjustable, states)
        super().catch_up(present)

    def _is_anchored(self, record: Pass) -> bool:
        """Return whether there is an anchor for every worker that has not run out."""
        if not (record.anchors and self._is_per_worker(record)) or record.ended:
            return bool(record.anchors)
        rounds, workers = max(record.made.values()), range(record.workers["count"])
        return all(n in record.anchors or record.made.get(n, 0) < rounds - 1 for n in workers)

    # Finding a place.

    def seek(self, state: State | None, midway: bool) -> None:
        self._previous = self._taker = None
        earlier, record = ((), None) if state is None else recorded(state)
        if state is None or record is None:
            self._go_to_first_state()
            return super().seek(state, midway)
        if self._loaders and not self.is_used:  # Any other loader might begin a pass if asked.
            self._first_states = self._sources.capture()
        if state.get("unread"):
            self._origin.restore(from_bytes(state["unread"]))
        self._is_trusted &= state.get("is_trusted", True)
        has_memory = any(past.reread in ("first", "whole") for past in (*earlier, record))
        if self._is_trusted and not has_memory:
            self._previous = Pass(**previous) if (previous := state.get("previous")) else None
            try:
                return self._seek_by(state, midway, self._is_anchored(record))
            except _MisleadingStateError:
                self._is_trusted, self._previous = False, None
                data_loader.forget_loaded_state(self.loader)
        return self._seek_by(state, midway, uses_anchors=False)

    def _seek_by(self, state: State, midway: bool, uses_anchors: bool) -> None:
        if not uses_anchors:
            state = state | {"current": state["current"] | {"anchors": {}}}
            if not state["current"]["epoch"]:
                self._go_to_first_state()
        self._loads_anchor = uses_anchors or self._previous is not None
        super().seek(state, midway)

    def _go_to_first_state(self) -> None:
        if self.is_used and self._first_states:
            self._sources.load(self._first_states)

    def _miss_end(self, error: PlaceNotFound) -> None:
        self._go_to_first_state()
        super()._miss_end(error)

    def accepts(self, saved: digests.Digest, now: digests.Digest) -> bool:
        # Try a replay before accepting an approximate match: the state may have lost a buffer.
        if self.record.anchors:
            return not digests.differing_fields([saved], [now])
        return super().accepts(saved, now)

    def distrust(self) -> bool:
        was_anchored = self._is_trusted and bool(self.current and self.current.anchors)
        self._is_trusted &= not was_anchored
        return was_anchored

    def _passes_before(self, earlier: Sequence[Pass]) -> list[Rereading]:
        before, previous = super()._passes_before(earlier), self._previous
        if self._holder is self.loader and self._loads_anchor:
            # Such a loader starts new workers for a state, and gives them their old seeds.
            before = [(past, count) for past, count in before if not past.starts_workers]
        if previous is None or not self._is_read_whole(previous):
            return before
        return [*(each for each in before if each[0].epoch != previous.epoch), (previous, None)]

    def _is_read_whole(self, record: Pass) -> bool:
        is_forgotten = self._is_per_worker(record) and not self.loader.persistent_workers
        is_astray = not self._is_trusted and record.declared.get(_SOURCES)
        is_needed = (record.anchors and not is_forgotten) or is_astray
        return bool(is_needed) or super()._is_read_whole(record)

    def _load_opening_states(self, record: Pass) -> bool:
        may_differ = self._adjustable or not self._is_trusted
        opening = record.declared.get(_SOURCES, {}) if may_differ else {}
        is_astray = bool(opening) and self._sources.restore(opening)
        hugging_face.forget_loaded_states(part for _, part in reachable(self.loader))
        return super()._load_opening_states(record) or is_astray

    def _worker_starts(self, record: Pass) -> dict[int, WorkerStart]:
        starts = super()._worker_starts(record)
        if record.anchors and not self._is_per_worker(record):
            if self._may_read_from_top:
                return starts
            random, made = record.anchors[0]["worker_random"], record.anchors[0]["made"]
            return {n: WorkerStart(state, made.get(n, 0)) for n, state in random.items()}
        for worker in range(record.workers["count"]) if record.anchors else ():
            made, top = record.made.get(worker, 0), starts.get(worker, WorkerStart())
            anchor = record.anchors.get(worker, {"random": top.random, "index": 0, "witnesses": []})
            # Each answers once to show that it is in its place. One that is ahead waits a turn.
            idle = 1 + (made == max(record.made.values()))
            starts[worker] = WorkerStart(anchor["random"], made, idle, anchor)
        return starts

    def _read_again(self, record: Pass, count: int | None, loads: bool) -> None:
        if not record.anchors or count is not None:
            return super()._read_again(record, count, loads)
        self._tell_again(record)
        try:
            if self._is_per_worker(record):
                self._start_again(record)
                self.reader.await_workers()
            else:
                self._read_on(record, record.anchors[0])
            if record.ended:
                self._fetch_again(record, record.read)
        except Exception as error:  # If the data itself is at fault, the replay raises it again.
            raise _MisleadingStateError from error
        return None

    def _read_on(self, record: Pass, anchor: anchors.Anchor) -> None:
        self._holder.load_state_dict(from_bytes(anchor["own"]))
        self.declared.restore(anchor["declared"])
        self.generators.find()
        # Persistent workers keep the dataset as it was in the epoch that started them.
        if is_older := self.reader.is_persistent and self._is_map_style:
            loaders.set_epoch(self.loader.dataset, record.workers["epoch"] or 0)
        self._start_again(record)
        if is_older:
            loaders.set_epoch(self.loader.dataset, record.epoch or 0)
        self.generators.restore(anchor["random"])
        anchors.read_on(anchor, record.read, functools.partial(self._fetch_again, record))


def _as_bytes(parts: Declared) -> bytes | None:
    with contextlib.suppress(Exception):  # As for an anchor, there may be no such state.
        return to_bytes({name: part.state_dict() for name, part in parts.parts.items()})
    return None


def _source_of(loader: DataLoader[Any]) -> Any:
    is_stream = isinstance(loader.dataset, IterableDataset)
    return loader.dataset if is_stream else loaders.index_sampler(loader)
