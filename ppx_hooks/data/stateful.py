"""A loader or a stream with a ``state_dict``. It resumes by that, and is verified."""

import contextlib
import copy
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ppx_hooks._support.internals import data_loader
from ppx_hooks._support.objects.walk import reachable
from ppx_hooks._support.rng import State
from ppx_hooks._support.serialization.as_bytes import from_bytes, to_bytes
from ppx_hooks.data import anchors, digests, loaders
from ppx_hooks.data.cursor import Loaded, Place, PlaceNotFound
from ppx_hooks.data.declared import Declared, parts_with_state
from ppx_hooks.data.outline import Reread
from ppx_hooks.data.passes import Pass, Rereading, recorded
from ppx_hooks.data.replayed import ReplayCursor
from ppx_hooks.data.workers import WorkerStart

# The keys of their states among those that a pass began with.
_SOURCES, _OTHERS = "sources", "others"
_HOLDER = "holder"  # The name of the object whose state leads to a place.
_SMALL = 2**16  # A state of fewer bytes than this is noted with every place that may be saved.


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
        self._is_wrapper = not isinstance(self._holder, IterableDataset | DataLoader)
        super().__init__(loader)
        # Unless its iterator has a state, torchdata reads a stream without one from its top.
        self._may_read_from_top = any(
            isinstance(source, IterableDataset) and not loaders.has_state(source)
            for source in self.root
        )
        self._is_trusted, self._has_given = True, False
        self._loaded: State | None = None  # The `present` that the pass is about to go on from.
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
            parts, sources = self._changeable.parts, [*map(id, self._sources.parts.values())]
            now = super().present(True, False)()["declared"]
            others = {name: own for name, own in now.items() if id(parts[name]) not in sources}
            record.declared = record.declared | {_SOURCES: self._sources.capture(), _OTHERS: others}
            if not record.epoch:
                self._first_states = record.declared[_SOURCES]
        super()._start()

    def _next(self) -> Loaded | None:
        loaded = super()._next()
        if not self._has_given:  # Only now may a stream have a state, or one that cannot be saved.
            self._has_given = True
            vars(self).pop("_own_parts", None)
        return loaded

    def _next_new(self) -> Loaded | None:
        record, reader = self.record, self.reader
        if self._is_per_worker(record):
            loaded = self._next()
            record.anchors = record.anchors | reader.anchors
            return loaded
        if not self._is_trusted:
            return self._next()
        loaded, anchor = self._anchor_taker().around(record.read, self._next)
        record.anchors = record.anchors if anchor is None else {0: anchor}
        if self._loaded is not None:
            self._loaded = None
            self._forget_loaded_states()
        return loaded

    def _anchor_taker(self) -> anchors.AnchorTaker:
        witnesses = self.reader.all_workers
        self._taker = self._taker or anchors.AnchorTaker(self._holder, self._describe, witnesses)
        return self._taker

    def _describe(self) -> State:
        parts = Declared({n: own for n, own in self._changeable.parts.items() if n != _HOLDER})
        own = {"random": self.generators.all.capture(), "declared": parts.capture()}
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
        # The batch after this place may be read early, and must then see the same changes again.
        anchor = current and current.anchors.get(0)
        if will_save and anchor and len(anchor["own"]) < _SMALL and self._can_restart:
            own["changes"] = self.present(will_save, False)()
        return lambda: place() | own

    # What the run changes in the data.

    @property
    def _changeable(self) -> Declared:
        # A loader that is asked for its state before its first pass might begin that pass.
        return self.declared if self._is_wrapper and not self._has_given else self._own_parts

    @functools.cached_property
    def _own_parts(self) -> Declared:
        """The script's loader, streams, datasets, samplers and collators that have a state."""
        roots = [] if isinstance(self._holder, DataLoader) else [self._holder]
        for each in self._loaders:
            roots += [each.dataset, _source_of(each)]
        found = {
            _HOLDER if part is self._holder else f"part {number}{path}": part
            for number, root in enumerate({id(r): r for r in map(_origin, roots)}.values())
            for path, part in parts_with_state(root).items()
            if not type(part).__module__.startswith("torchdata.")
        }
        return Declared(self.declared.parts | found)

    @property
    def _has_own_parts(self) -> bool:
        return len(self._changeable) > len(self.declared)

    @property
    def _can_restart(self) -> bool:
        """Whether the run may change a pass that can go on from any state of the holder."""
        record, is_here = self.current, self._is_trusted and not self.reader.all_workers
        return bool(is_here and record and record.read and not record.ended and self._has_own_parts)

    def present(self, will_save: bool, is_ahead: bool) -> Place:
        if self._loaded is not None:
            return self._loaded.copy
        present, own = super().present(will_save, is_ahead), {}
        if will_save and self._can_restart and _HOLDER not in self._changeable.parts:
            with contextlib.suppress(Exception):  # As for an anchor, there may be no such state.
                own = {_HOLDER: from_bytes(to_bytes(self._holder.state_dict()))}

        def described() -> State:
            with contextlib.suppress(Exception):
                to_bytes(states := present()["declared"])
                return {"declared": states | own}
            return {"declared": self.declared.capture()}

        return described

    def catch_up(self, present: State) -> None:
        parts, states = self._changeable, present.get("declared", {})
        changed = parts.changed(states) if _HOLDER in states and self._can_restart else {}
        own = Declared({n: parts.parts[n] for n in changed if n not in self.declared.parts})
        # Until an anchor has shown that the state leads to its place, a plain load is safer.
        is_due = self._loads_anchor or (
            self._causes(own, {name: changed[name] for name in own.parts})[0]
            and own.skip_after_a_load()
        )
        if not (own and is_due):
            return super().catch_up(present)
        read = {name: part for name, part in own.parts.items() if isinstance(part, Iterable)}
        parts.load({name: changed[name] for name in changed.keys() - read.keys()})
        load = functools.partial(self._holder.load_state_dict, copy.deepcopy(states[_HOLDER]))
        self._restart_from(Declared(read), {name: changed[name] for name in read}, load)
        if self.record.ended:
            return self._forget_loaded_states()
        self._loaded = present
        return self._anchor_taker().start_from(to_bytes(states[_HOLDER]), self.record.read)

    def _is_anchored(self, record: Pass) -> bool:
        """Return whether there is an anchor for every worker that has not run out."""
        if not (record.anchors and self._is_per_worker(record)) or record.ended:
            return bool(record.anchors)
        rounds, workers = max(record.made.values()), range(record.workers["count"])
        return all(n in record.anchors or record.made.get(n, 0) < rounds - 1 for n in workers)

    # Finding a place.

    def seek(self, state: State | None, midway: bool) -> None:
        self._previous = self._taker = self._loaded = None
        earlier, record = ((), None) if state is None else recorded(state)
        if state is None or record is None:
            self._go_to_first_state()
            return super().seek(state, midway)
        if self._loaders and not self.is_used:  # Any other loader might begin a pass if asked.
            self._first_states = self._sources.capture()
        self._is_trusted &= state.get("is_trusted", True)
        has_memory = any(past.reread in ("first", "whole") for past in (*earlier, record))
        if self._is_trusted and not has_memory:
            self._previous = Pass(**previous) if (previous := state.get("previous")) else None
            try:
                self._seek_by(state, midway, self._is_anchored(record))
                return self.catch_up(state["changes"]) if midway and "changes" in state else None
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
        is_astray = not self._is_trusted and (record.declared.get(_SOURCES) or self._is_wrapper)
        is_needed = (record.anchors and not is_forgotten) or is_astray
        return bool(is_needed) or super()._is_read_whole(record)

    def _load_opening_states(self, record: Pass) -> bool:
        may_differ = self._has_own_parts or not self._is_trusted
        opening = record.declared.get(_SOURCES, {}) if may_differ else {}
        is_astray = bool(opening) and self._sources.restore(opening)
        self._changeable.load(self._changeable.changed(record.declared.get(_OTHERS, {})))
        self._forget_loaded_states()
        is_astray |= super()._load_opening_states(record)
        sources = {id(self._sources.parts[name]): own for name, own in opening.items()}
        named = {n: sources[id(p)] for n, p in self._changeable.parts.items() if id(p) in sources}
        self._read_from = named | record.declared.get(_OTHERS, {})
        return is_astray

    def _start_again(self, record: Pass) -> None:
        opening = record.declared.get(_OTHERS, {})
        if self._changeable.restore({name: opening[name] for name in self._copied() & {*opening}}):
            self._forget_loaded_states()
        super()._start_again(record)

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
        self._changeable.placeless().restore(anchor["declared"])
        self._read_from = anchor["declared"] | {_HOLDER: from_bytes(anchor["own"])}
        self.generators.find()
        # Persistent workers keep the dataset as it was in the epoch that started them.
        if is_older := self.reader.is_persistent and self._is_map_style:
            loaders.set_epoch(self.loader.dataset, record.workers["epoch"] or 0)
        self._start_again(record)
        if is_older:
            loaders.set_epoch(self.loader.dataset, record.epoch or 0)
        self.generators.restore(anchor["random"])
        anchors.read_on(anchor, record.read, functools.partial(self._fetch_again, record))


def _origin(stream: Any) -> Any:
    """Return the script's stream below the steps of `ppx.streams`, which a run leaves alone."""
    return _origin(stream.source) if hasattr(stream, "reads_source_again") else stream


def _source_of(loader: DataLoader[Any]) -> Any:
    is_stream = isinstance(loader.dataset, IterableDataset)
    return loader.dataset if is_stream else loaders.index_sampler(loader)
