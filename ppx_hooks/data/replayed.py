"""Any iterable. It resumes by reading its pass again, and compares that with noted digests."""

import pickle
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.console.notebook import new_bar
from ppx_hooks._support.internals import hugging_face
from ppx_hooks._support.rng import GLOBAL, GlobalGenerators, State, drawn_between
from ppx_hooks.data import digests, loaders, outline
from ppx_hooks.data.cursor import Loaded, Place, PlaceNotFound
from ppx_hooks.data.declared import Declared, differences, parts_with_state
from ppx_hooks.data.passes import Pass, RecordingCursor, Rereading
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.workers import Reseeds, WorkerConfig, WorkerStart

CURE = (
    "Put the data back, seed what it draws from (for webdataset, with seed= and detshuffle), or "
    "give it state_dict and load_state_dict."
)


class ReplayCursor(RecordingCursor):
    """Reads a stream, and notes the digests of each worker's batches 1, 2, 4, 8 and so on.

    Attributes:
        rank, reseeds: How the next pass comes to draw other numbers than those of other ranks.
    """

    reader: Reader

    def __init__(self, loader: Any) -> None:
        self._is_map_style = loaders.is_map_style(loader)
        super().__init__(loader, *self._watched(loader))
        self.reader = Reader(loader)
        self.rank = 0
        self.reseeds: Reseeds = {}
        self._was_read_here = False  # Whether this process, and no worker, has read the loader.
        self._loads_anchor = False  # Whether the latest `seek` has skipped batches by a state.
        self._read_from: State = {}  # The saved states of the parts from which it has read on.
        self._noisy: set[str] = set()  # The fields that unseeded augmentation changes.
        self._spared_seconds = self._seconds_at_open = 0.0

    def _watched(self, loader: Any) -> tuple[Any, Declared, Collection[Any]]:
        """Return the `root`, `declared` and `skip` of a `RecordingCursor`."""
        skip = [loader.dataset] if self._is_map_style else []
        return loader, Declared(parts_with_state(loader)), skip

    def length(self) -> int | None:
        return loaders.length_of(self.loader)

    def guaranteed(self) -> int:
        return len(self.loader) if isinstance(self.loader, Sequence) else 0

    def replay_seconds(self) -> float:
        """Return about how long a resume from here would read."""
        return self.reader.seconds - self._spared_seconds

    # A pass.

    def open(self, epoch: int | None, private: State | None = None) -> None:
        reader, last = self.reader, self.current
        if last is not None and not self._is_read_whole(last):
            self._spared_seconds += reader.seconds - self._seconds_at_open
        self._seconds_at_open = reader.seconds
        goes_on = reader.has_workers and reader.num_workers == reader.wanted_workers
        if last is not None and goes_on:
            workers = last.workers | {"random": last.worker_random}
        else:
            workers = {"count": reader.wanted_workers, "epoch": epoch, "random": {}}
            workers |= {"rank": self.rank, "reseeds": self.reseeds}
            self._configure_workers(workers, [])
        super().open(epoch, private)
        self.record.workers, self.record.worker_random = workers, workers["random"]
        self.record.starts_workers = reader.is_persistent and not reader.has_workers
        self._reseed(before={})

    def _configure_workers(self, workers: State, starts: list[dict[int, WorkerStart]]) -> None:
        is_stream = workers["count"] and not self._is_map_style
        config = WorkerConfig(
            dict(enumerate(starts)),
            {0: list(GLOBAL)} if workers["count"] and self._is_map_style else workers["reseeds"],
            watches=is_stream and self.loader.persistent_workers,
            sends_anchors=self._workers_send_anchors,
        )
        self.reader.configure(config, workers["count"], workers["rank"])

    @property
    def _workers_send_anchors(self) -> bool:
        return False

    def _start(self) -> None:
        self._was_read_here |= not self.reader.num_workers
        self.reader.start(self.generators)

    def _next(self) -> Loaded | None:
        return self.reader.fetch()

    def _next_new(self) -> Loaded | None:
        """As `_next`, for a batch that is read for the first time."""
        return self._next()

    def stop(self) -> None:
        self.reader.close()

    def close(self) -> None:
        # A pass without workers stays open, so that a run can go on in this process.
        if self.reader.all_workers:
            self.stop()

    def fetch(self) -> Loaded | None:
        reader, record = self.reader, self.record
        if record.ended:
            return None
        # Workers draw from generators of their own, but the run draws a map-style loader's order.
        before, may_draw = record.private, self._is_map_style or not reader.num_workers
        loaded = self._fetch(self._next_new, may_draw)
        record.made, record.worker_random = reader.made, reader.worker_random
        if loaded is None:
            record.reread = outline.longest(record.reread, self._unseen_reread())
            return None
        round_ = (record.read - 1) // (reader.all_workers or 1) + 1
        if not round_ & (round_ - 1) and not loaded.has_failed:
            record.evidence = (record.evidence or {}) | {record.read: digests.digest(loaded.batch)}
        self._reseed(before)
        return loaded

    def _unseen_reread(self) -> outline.Reread | None:
        """Return how much of the pass has left something where this process cannot see it."""
        # Nothing tells what the persistent workers inside a wrapper remember.
        is_hidden = any(inner.persistent_workers for inner in self.reader.inner_loaders)
        return "whole" if is_hidden else self.reader.reread

    # Random numbers on several ranks.

    def _reseed(self, before: State) -> None:
        """Give private generators this rank's own seed, if that is due. Workers do the same."""
        record = self.record
        rank, reseeds, now = record.workers["rank"], record.workers["reseeds"], record.private
        if rank and record.read in reseeds and not record.workers["count"]:
            names = reseeds[record.read]
            due = GlobalGenerators().only(drawn_between(before, now) if names is None else names)
            record.private = now | due.seeded_state(zlib.crc32(pickle.dumps(now["torch"])), rank)

    def set_rank(self, rank: int) -> None:
        """Have the open pass come to draw this rank's own numbers, as its `reseeds` say."""
        record, reader = self.record, self.reader
        # Workers read ahead, so only after the first batch is it sure that they hear of it in time.
        if reader.num_workers and record.read == 1 and not self._is_map_style:
            reader.tell_rank(rank)
        elif reader.all_workers:
            return
        record.workers = record.workers | {"rank": rank}

    def make_private(self, seed: int) -> None:
        """Have the rest of a pass that shared the global generators draw from its own."""
        self.record.private = GlobalGenerators().seeded_state(seed) | self.record.private

    # Finding a place.

    def stands_at(self, state: State) -> bool:
        """Return whether the open pass has given the batches that a saved one had."""
        noted = (state.get("current") or {}).get("evidence") or {}
        return self.reader.is_open and noted.items() <= (self.record.evidence or {}).items()

    def seek(self, state: State | None, midway: bool) -> None:
        if self.is_used and loaders.is_single_pass(self.loader):
            raise PlaceNotFound(
                "the data is an iterator, which cannot go back",
                "Give an object whose __iter__ starts anew.",
            )
        self.stop()
        saved, was_used = state and state["current"], self.is_used
        midway = bool(midway and saved and not saved["ended"])
        try:
            super().seek(state, midway)
        finally:
            self._forget_loaded_states()
        if state is not None and saved:
            self.reader.worker_random = saved["worker_random"]
            if not midway:
                self.declared.placeless().restore(state["declared"])
        elif state is not None and was_used:
            self.declared.restore(state["declared"])

    # What the run changes in the data, such as a curriculum's level, no reading brings back.

    @property
    def _changeable(self) -> Declared:
        """The parts whose state the run may change."""
        return self.declared

    @property
    def parts_with_state(self) -> Sequence[Declared]:  # type: ignore[override]
        return [self._changeable]

    def _copied(self) -> set[str]:
        """Name those of which the latest pass has read only its workers' copies."""
        has_workers = self.current and self.current.workers["count"]
        readers = [self.loader] if has_workers else loaders.inner_loaders(self.loader)
        held = {id(part) for each in readers for _, part in outline.parts_of(each.dataset)}
        return {name for name, part in self._changeable.parts.items() if id(part) in held}

    def present(self, will_save: bool, is_ahead: bool) -> Place:
        states = self._changeable.note(will_save)
        # A place from a pass without workers would be where each new worker begins.
        stale = self._copied() if self._was_read_here and self.reader.num_workers else ()
        return lambda: {"declared": {n: own for n, own in states().items() if n not in stale}}

    def catch_up(self, present: State) -> None:
        parts, copied = self._changeable, self._copied()
        changed = parts.changed(present.get("declared", {}))
        unread = {*copied, *parts.placeless().parts} if self.current else changed
        read = {name: parts.parts[name] for name in changed if name not in unread}
        if read:
            self._change(Declared(read), {name: changed[name] for name in read})
        parts.load({name: own for name, own in changed.items() if name not in read})
        self._forget_loaded_states()

    def _change(self, parts: Declared, states: State) -> None:
        """Give other states to parts that this process reads, and keep their place."""
        if self.record.ended:
            skips = parts.skip_after_a_load()
            return self._restart_from(parts, states) if skips else parts.load(states)
        kind = type(next(iter(parts.parts.values()))).__name__
        by_the_run, unexplained = self._causes(parts, states)
        if not by_the_run:
            if unexplained:
                warn_inexact(
                    f"its {kind} has another state when it is read again, and is left in that",
                    "If the run changes it, do so between epochs. Keep times out of its state.",
                )
            return None
        # Workers, and a reading from an anchor, have passed the moment of the change unchecked.
        if self._loads_anchor or self.reader.all_workers or parts.skip_after_a_load():
            raise PlaceNotFound(
                f"the run has changed its {kind} within a pass that cannot go on from that state",
                "Change it between epochs.",
            )
        return parts.load(states)

    def _causes(self, parts: Declared, states: State) -> tuple[set[Any], set[Any]]:
        """Return the values that the saved run has changed, and those that reading moves too."""
        now = parts.capture()
        start = now | self._read_from
        # A value that was saved as it began differs only by the resume, as a host's name does.
        lost = differences(states, now) & differences(states, start)
        moving = differences(now, start)
        return lost - moving, lost & moving

    def _load_opening_states(self, record: Pass) -> bool:
        self._read_from = record.declared
        return super()._load_opening_states(record)

    def _forget_loaded_states(self) -> None:
        hugging_face.forget_loaded_states(part for _, part in outline.parts_of(self.loader))

    @property
    def _has_memory(self) -> bool:
        # What persistent workers remember has gone with them.
        is_gone = any(inner.persistent_workers for inner in loaders.inner_loaders(self.loader))
        return self.is_used and not (is_gone or self.reader.is_persistent)

    def _prepare(self, passes: list[Rereading]) -> None:
        """Start new workers. Persistent ones must know now how each of their passes begins."""
        (record, count), (last, last_count) = passes[0], passes[-1]
        if count != 0 and (record.starts_workers or not self.reader.has_workers):
            starts = [self._worker_starts(later) for later, n in passes if n != 0]
            if last.ended or last_count is not None:
                starts.append(with_random(last.worker_random))
            self._configure_workers(record.workers, starts)

    def _worker_starts(self, record: Pass) -> dict[int, WorkerStart]:
        return with_random(record.workers["random"])

    def _miss_end(self, error: PlaceNotFound) -> None:
        self.stop()
        super()._miss_end(error)

    def _compare(self, record: Pass, count: int | None) -> None:
        old, new, evidence = [], [], record.evidence or {}
        for index in with_bar(range(record.read if count is None else count)):
            if (loaded := self._fetch_again(record, index)) is None:
                cause = f"it lies after batch {record.read}, and the data now ends at batch {index}"
                raise PlaceNotFound(cause, CURE)
            if index + 1 in evidence:
                old.append(evidence[index + 1])
                new.append(digests.digest(loaded.batch))
                # Reading may use the data up, so it stops as soon as that is clearly other data.
                is_other = len(old) > 1 and not digests.may_be_noise(old[-1], new[-1])
                if is_other and not digests.same_items(old, new):
                    break
        name = type(getattr(self.loader, "dataset", self.loader)).__name__
        if not digests.same_items(old, new):
            raise PlaceNotFound(f"{name} gave other batches when its pass was read again", CURE)
        self._noisy = digests.differing_fields(old, new)
        if self._noisy:
            # The labels of a batch or two can match by chance, so another order is not ruled out.
            warn_inexact(
                f"{name} gave other values for what seem the same samples when read again",
                "Seed its augmentation and any shuffling.",
            )
        if count is None and record.ended:
            self._fetch_again(record, record.read)

    def accepts(self, saved: digests.Digest, now: digests.Digest) -> bool:
        """Return whether the batch after the place that `seek` found is the saved one."""
        is_noise = digests.differing_fields([saved], [now]) <= self._noisy
        return is_noise or digests.may_be_noise(saved, now)

    def distrust(self) -> bool:
        """Have the next `seek` take a slower and surer way. Return whether there is one."""
        return False


def with_random(random: dict[int, State]) -> dict[int, WorkerStart]:
    """Return the starts of workers whose generators have these states."""
    return {worker: WorkerStart(state) for worker, state in random.items()}


def with_bar(indices: range) -> Iterator[int]:
    """Yield the indices, and show the progress if that takes long."""
    options: Any = {"unit": "batch", "delay": 1, "mininterval": 1}
    with new_bar(desc="Reading the data again", total=len(indices), **options) as bar:
        for index in indices:
            yield index
            bar.update()
