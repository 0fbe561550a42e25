"""A loader or a stream with a ``state_dict``. It resumes by that, and is verified."""

import copy
import pickle
import time
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ppx_hooks._support.internals import data_loader, hugging_face
from ppx_hooks._support.objects.walk import reachable
from ppx_hooks._support.rng import State
from ppx_hooks._support.serialization import codec
from ppx_hooks.data import digests, loaders
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.declared import Declared, parts_with_state
from ppx_hooks.data.failures import Failure
from ppx_hooks.data.fetcher import StatePace
from ppx_hooks.data.passes import Pass, PassLog, recorded
from ppx_hooks.data.replayed import ReplayCursor, with_bar
from ppx_hooks.data.workers import WorkerStart

_SOURCES = "sources"  # The key of their states among those that a pass began with.


class _MisleadingStateError(Exception):
    """A state does not lead to the batches that followed it."""


def stream_cursor(loader: Any) -> ReplayCursor:
    """Return the cursor that suits an iterable."""
    stream = loader.dataset if loaders.is_data_loader(loader) else loader
    has_state = loaders.has_state(loader) or (
        isinstance(stream, IterableDataset) and loaders.has_state(stream)
    )
    is_partial = hugging_face.has_shuffle_buffer(stream) or loaders.reads_source_again(stream)
    return StatefulCursor(loader) if has_state and not is_partial else ReplayCursor(loader)


class StatefulCursor(ReplayCursor):
    """Takes anchors: the object's own state, with the digests of the batches that follow it.

    A resume loads the latest anchor, and reads on to the saved place. If that gives other batches,
    the state has left something out, and the pass is read again from its start. Each worker of a
    plain DataLoader has anchors of its own. Otherwise there is one for all, with a digest for each.

    An anchor has these keys: ``own``, the state after ``index`` batches; ``random``,
    ``worker_random``, ``made`` and ``declared``, what else it takes to go on; and ``witnesses``,
    the digests.
    """

    def __init__(self, loader: Any) -> None:
        self._holder = loader if loaders.has_state(loader) else loader.dataset
        self._loaders = [part for _, part in reachable(loader) if isinstance(part, DataLoader)]
        super().__init__(loader)
        self._is_trusted, self._is_checked = True, False
        self._pace = StatePace()
        self._pending: State | None = None  # An anchor that waits for its digests.
        self._previous: Pass | None = None
        self._has_failed = False
        self._first_states: list[tuple[Any, Any]] | None = None

    def _new_passes(self) -> PassLog:
        # The state of a loader leaves out what a sampler or a stream without one remembers.
        sources = [_source_of(loader) for loader in self._loaders]
        skip = [loader.dataset for loader in self._loaders if loaders.is_map_style(loader)]
        skip += [part for _, part in reachable(sources) if loaders.has_state(part)]
        self._is_complete = not any(
            isinstance(s, IterableDataset) and not loaders.has_state(s) for s in sources
        )
        collators = [loader.collate_fn for loader in self._loaders]
        return PassLog(self.loader, sources, Declared(parts_with_state(collators)), skip, True)

    @property
    def replay_seconds(self) -> float:
        record = self.passes.current
        is_quick = self._is_complete and (record is None or record.read < 2 or record.anchors)
        return 0 if is_quick else super().replay_seconds

    @property
    def _workers_send_anchors(self) -> bool:
        return self._is_trusted and self._holder is not self.loader

    # Taking anchors.

    def open(self, epoch: int | None) -> None:
        self._previous, self._pending, self._pace = self.passes.current, None, StatePace()
        super().open(epoch)

    def _start(self) -> None:
        self._note_first_state()
        if (record := self.passes.current) is not None and not record.opens:
            record.declared = record.declared | {_SOURCES: self._sources().capture()}
        super()._start()

    def _sources(self) -> Declared:
        """Return the samplers and streams with a state, which a misleading anchor leaves astray."""
        roots = [_source_of(loader) for loader in self._loaders]
        datasets = [loader.dataset for loader in self._loaders if loaders.is_map_style(loader)]
        return Declared(parts_with_state(roots or [self.loader], datasets))

    def _note_first_state(self) -> None:
        """Keep the state before the first pass, to which this process may have to go back."""
        if self._first_states is None:
            # Asked for its state now, a DataLoader would start its workers.
            is_loader = self._holder is self.loader and self._loaders
            parts = self._sources().parts.values() if is_loader else [self._holder]
            self._first_states = [(part, StatePace().take(part, copy.deepcopy)) for part in parts]

    def _read(self) -> Loaded | None:
        reader, record = self.reader, self.passes.record
        is_in_workers = reader.num_workers and self._holder is not self.loader
        # Before its first sample a stream may show its last pass. After a failure it has read on.
        may_take = record.read and not (is_in_workers or self._pending or self._has_failed)
        if may_take and self._is_trusted and self._pace.is_due():
            self._pending = self._new_anchor()
        if (loaded := reader.fetch()) is None:
            return None
        self._has_failed = type(loaded.batch) is Failure
        if self._has_failed:
            self._pending = None
        if is_in_workers:
            self._note_worker(loaded)
        elif self._pending is not None:
            self._add_witness(self._pending, loaded)
        return loaded

    def _new_anchor(self) -> State | None:
        passes, own = self.passes, self._pace.take(self._holder, copy.deepcopy)
        began = time.perf_counter()
        if own is None or not self._can_be_saved(own):
            return None
        anchor = {"own": own, "index": passes.record.read, "witnesses": []}
        anchor |= {"random": passes.generators.capture(), "declared": passes.declared.capture()}
        self._pace.add_cost(time.perf_counter() - began)
        return anchor | {"worker_random": self.reader.worker_random, "made": dict(self.reader.made)}

    def _add_witness(self, anchor: State, loaded: Loaded) -> None:
        began = time.perf_counter()
        anchor["witnesses"].append(digests.digest(loaded.batch))
        self._pace.add_cost(time.perf_counter() - began)
        workers = self.reader.num_workers or sum(loader.num_workers for loader in self._loaders)
        if len(anchor["witnesses"]) >= workers:
            self.passes.record.anchors, self._pending = {0: anchor}, None

    def _note_worker(self, loaded: Loaded) -> None:
        record, result = self.passes.record, self.reader.last
        record.made = record.made | self.reader.made
        if result.anchor is not None and not self._has_failed:
            own, random = pickle.loads(result.anchor[0]), result.anchor[1]
            if self._can_be_saved(own):
                anchor = {"own": own, "index": result.made - 1, "random": random}
                anchor["witnesses"] = [digests.digest(loaded.batch)]
                record.anchors = record.anchors | {result.worker: anchor}

    def _can_be_saved(self, own: Any) -> bool:
        if not self._is_checked:
            self._is_checked = True
            try:
                codec.encode(own)
            except TypeError:
                self._is_trusted = False
        return self._is_trusted

    def end_pass(self) -> None:
        super().end_pass()
        record = self.passes.record
        # A pass that is too short for an anchor may still change what the state holds.
        if (
            self._is_trusted
            and not record.anchors
            and record.read <= 2 * max(record.workers["count"], 1)
        ):
            record.reread = "whole"

    # Places.

    def place(self, will_save: bool = False) -> Any:
        return *super().place(will_save), self._previous

    def state(self, place: Any) -> State:
        current, previous = place[0].current, place[3]
        # Until a pass has anchors, the way to it leads through the end of the one before it.
        is_needed = current and previous and previous.anchors and not self._has_anchors(current)
        own = {"previous": vars(previous) if is_needed else None, "is_trusted": self._is_trusted}
        return super().state(place) | own

    def _has_anchors(self, record: Pass) -> bool:
        if not record.anchors or not self._is_per_worker(record):
            return bool(record.anchors)
        workers = range(record.workers["count"])
        return all(worker in record.anchors or _is_done(record, worker) for worker in workers)

    def _is_per_worker(self, record: Pass) -> bool:
        return bool(record.workers["count"]) and self._holder is not self.loader

    def seek(self, state: State | None, midway: bool) -> None:
        self._pending, self._previous, self._pace = None, None, StatePace()
        if state is None or state["current"] is None:
            self._go_to_first_state()
            return super().seek(state, midway)
        if self._loaders:
            self._note_first_state()
        earlier, record = recorded(state)
        assert record is not None
        self._is_trusted &= state.get("is_trusted", True)
        has_memory = any(past.reread not in (None, "set_epoch") for past in (*earlier, record))
        if self._is_trusted and not has_memory:
            try:
                return self._seek_by(
                    state if self._has_anchors(record) else _unanchored(state), midway
                )
            except _MisleadingStateError:
                self._is_trusted = False
                data_loader.forget_loaded_state(self.loader)
        return self._seek_by(_unanchored(state) | {"previous": None}, midway)

    def _seek_by(self, state: State, midway: bool) -> None:
        if not (state["current"]["epoch"] or state["current"]["anchors"]):
            self._go_to_first_state()
        super().seek(state, midway)
        self._previous = Pass(**previous) if (previous := state.get("previous")) else None
        record = self.passes.record
        if self._is_per_worker(record) and self.reader.is_open:
            record.made = record.made | self.reader.made

    def _go_to_first_state(self) -> None:
        for part, state in self._first_states or ():
            is_in_workers = self.reader.num_workers and isinstance(part, IterableDataset)
            if self.passes.is_used and state is not None and not is_in_workers:
                part.load_state_dict(copy.deepcopy(state))

    def accepts(self, saved: digests.Digest, now: digests.Digest) -> bool:
        # A similar batch may be a neighbour in a buffer that the state has lost. A replay can tell.
        if self.passes.record.anchors:
            return not digests.differing_fields([saved], [now])
        return super().accepts(saved, now)

    def distrust(self) -> bool:
        was_anchored = self._is_trusted and bool(self.passes.current and self.passes.record.anchors)
        self._is_trusted &= not was_anchored
        return was_anchored

    def _load_opening_states(self, record: Pass) -> bool:
        is_astray = not self._is_trusted and self._sources().restore(
            record.declared.get(_SOURCES, {})
        )
        hugging_face.forget_loaded_states(part for _, part in reachable(self.loader))
        return super()._load_opening_states(record) or is_astray

    def _is_read_whole(self, record: Pass) -> bool:
        is_astray = not self._is_trusted and bool(record.declared.get(_SOURCES))
        return (is_astray and not self._is_per_worker(record)) or super()._is_read_whole(record)

    def _passes_before(self, state: State) -> list[Pass]:
        before, previous = super()._passes_before(state), state.get("previous")
        if previous is not None and self._matters_later(last := Pass(**previous)):
            before = [*(past for past in before if past.epoch != last.epoch), last]
        if self._holder is self.loader and (previous or state["current"]["anchors"]):
            # Such a loader starts new workers for a state, and gives them their old seeds.
            before = [past for past in before if past.anchors or not past.workers["starts"]]
        return before

    def _matters_later(self, record: Pass) -> bool:
        """Return whether the next pass may depend on the state that this one ends in."""
        is_forgotten = self._is_per_worker(record) and not self.loader.persistent_workers
        return bool(record.anchors) and not is_forgotten

    def _batches_that_matter(self, record: Pass, is_whole: bool) -> int | None:
        return (
            None if self._matters_later(record) else super()._batches_that_matter(record, is_whole)
        )

    def _worker_starts(self, record: Pass) -> dict[int, WorkerStart]:
        starts = super()._worker_starts(record)
        if record.anchors and not self._is_per_worker(record):
            if not self._is_complete:  # torchdata reads a stream without a state from its top.
                return starts
            random, made = record.anchors[0]["worker_random"], record.anchors[0]["made"]
            return {n: WorkerStart(state, made=made.get(n, 0)) for n, state in random.items()}
        live = [a["index"] for n, a in record.anchors.items() if not _is_done(record, n)]
        for worker in range(record.workers["count"]) if record.anchors else ():
            start = starts.get(worker, WorkerStart())._replace(is_done=_is_done(record, worker))
            if (anchor := record.anchors.get(worker)) is not None:
                idle = 0 if start.is_done else anchor["index"] - min(live)
                own = pickle.dumps(anchor["own"])
                start = WorkerStart(anchor["random"], own, anchor["index"], idle, start.is_done)
            starts[worker] = start
        return starts

    def _read_again(self, record: Pass, count: int | None, loads: bool = False) -> bool:
        if not record.anchors or count is not None:
            return super()._read_again(record, count, loads)
        self.passes.tell_again(record)
        try:
            if self._is_per_worker(record):
                self._read_on_in_workers(record)
            else:
                self._read_on(record, record.anchors[0])
            if record.ended:
                self.passes.fetch_again(record, record.read, self.reader.fetch)
        except Exception as error:  # If the data itself is at fault, the replay raises it again.
            raise _MisleadingStateError from error
        return True

    def _read_on(self, record: Pass, anchor: State) -> None:
        passes, reader, loader = self.passes, self.reader, self.loader
        self._holder.load_state_dict(copy.deepcopy(anchor["own"]))
        passes.declared.restore(anchor["declared"])
        passes.find_generators()
        self._await_generators(anchor["random"])
        # Persistent workers keep the dataset as it was in the epoch that started them.
        if is_older := reader.is_persistent and loaders.is_map_style(loader):
            loaders.set_epoch(loader.dataset, record.workers["epoch"] or 0)
        passes.open_again(record, reader.start)
        if is_older:
            loaders.set_epoch(loader.dataset, record.epoch or 0)
        passes.generators.restore(anchor["random"])
        witnesses = dict(enumerate(anchor["witnesses"], anchor["index"]))
        for index in with_bar(range(anchor["index"], record.read)):
            _verify(passes.fetch_again(record, index, reader.fetch), witnesses.get(index))
            if index == anchor["index"]:
                passes.find_generators()

    def _read_on_in_workers(self, record: Pass) -> None:
        reader, anchors = self.reader, record.anchors
        self.passes.open_again(record, reader.start)
        left = (record.made[n] - a["index"] for n, a in anchors.items() if not _is_done(record, n))
        for _ in with_bar(range(sum(left))):
            loaded, result = reader.fetch(), reader.last
            anchor = anchors[result.worker]
            _verify(loaded, anchor["witnesses"][0] if result.made == anchor["index"] + 1 else None)
            if result.made > record.made[result.worker]:
                raise ValueError("Another worker has run out early.")


def _source_of(loader: DataLoader[Any]) -> Any:
    is_stream = isinstance(loader.dataset, IterableDataset)
    return loader.dataset if is_stream else loaders.index_sampler(loader)


def _is_done(record: Pass, worker: int) -> bool:
    """Return whether a worker has run out. Then another has had the turn after its last batch."""
    its_turn = record.made.get(worker, 0), worker
    return record.ended or any((made - 1, other) > its_turn for other, made in record.made.items())


def _unanchored(state: State) -> State:
    return state | {"current": state["current"] | {"anchors": {}}}


def _verify(loaded: Loaded | None, witness: digests.Digest | None) -> None:
    if loaded is None:
        raise ValueError("The data ends early.")
    if witness is not None and digests.differing_fields([witness], [digests.digest(loaded.batch)]):
        raise ValueError("It is another batch.")
