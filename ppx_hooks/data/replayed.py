"""Any iterable. It resumes by reading its pass again, and compares that with noted digests."""

import multiprocessing
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.console.notebook import new_bar
from ppx_hooks._support.internals import hugging_face
from ppx_hooks._support.rng import GLOBAL, GlobalGenerators, State, same_state
from ppx_hooks.data import digests, loaders, outline
from ppx_hooks.data.cursor import Cursor, Loaded, PlaceNotFound
from ppx_hooks.data.declared import Declared, parts_with_state
from ppx_hooks.data.failures import Failure
from ppx_hooks.data.passes import Pass, PassLog, for_later_passes, recorded
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.workers import Reseeds, WorkerConfig, WorkerStart

CURE = (
    "Put the data back, seed what it draws from (for webdataset, with seed= and detshuffle), or "
    "give it state_dict and load_state_dict."
)


class ReplayCursor(Cursor):
    """Reads a stream, and notes the digests of each worker's batches 1, 2, 4, 8 and so on.

    Attributes:
        private: The state of the global generators that the next pass draws from. Without one, it
            shares them with the model.
        rank, reseeds: How that pass comes to draw other numbers than those of other ranks.
    """

    is_stream = True
    reader: Reader

    def __init__(self, loader: Any) -> None:
        self.loader, self.reader = loader, Reader(loader)
        self.kind = "stateful" if loaders.has_state(loader) else "replayed"
        self.passes = self._new_passes()
        self.private: State | None = None
        self.rank = 0
        self.reseeds: Reseeds = {}
        self._starter: Pass | None = None  # The pass that has started the persistent workers.
        self._late_rank: Any = None
        self._noisy: set[str] = set()  # The fields that unseeded augmentation changes.
        self._spared_seconds = self._seconds_at_open = 0.0

    def _new_passes(self) -> PassLog:
        loader = self.loader
        skip = [loader.dataset] if loaders.is_map_style(loader) else []
        return PassLog(loader, loader, Declared(parts_with_state(loader)), skip, watches=True)

    def length(self) -> int | None:
        return loaders.length_of(self.loader)

    def guaranteed(self) -> int:
        return len(self.loader) if isinstance(self.loader, Sequence) else 0

    @property
    def replay_seconds(self) -> float:
        """About how long a resume from here would read."""
        return self.reader.seconds - self._spared_seconds

    # A pass.

    def open(self, epoch: int | None) -> None:
        """Begin a pass. With None for the epoch, the script calls ``set_epoch`` itself."""
        reader, last = self.reader, self.passes.current
        if last is not None and last.workers["starts"]:
            self._starter = for_later_passes(last)
        if last is not None and not self._is_read_whole(last):
            self._spared_seconds += reader.seconds - self._seconds_at_open
        self._seconds_at_open = reader.seconds
        if last is not None and reader.has_workers and reader.num_workers == reader.wanted_workers:
            setup = last.workers | {"starts": False, "random": reader.worker_random}
        else:
            setup = {"count": reader.wanted_workers, "rank": self.rank, "reseeds": self.reseeds}
            self._configure_workers(setup, {})
            setup |= {"starts": reader.is_persistent, "random": {}, "epoch": epoch}
            self._starter = None
        record = self.passes.begin(epoch, self.private)
        record.workers, record.log = setup, record.log | {0: record.log[0] | reader.late}
        self._reseed(before={})

    def _configure_workers(self, setup: State, starts: dict[int, dict[int, WorkerStart]]) -> None:
        loader = self.loader
        is_stream = loaders.is_data_loader(loader) and not loaders.is_map_style(loader)
        self._late_rank = multiprocessing.RawValue("i") if is_stream and setup["count"] else None
        config = WorkerConfig(
            starts,
            setup["rank"],
            setup["reseeds"] if is_stream or not setup["count"] else {0: list(GLOBAL)},
            reports_random=loaders.has_state(loader) or loaders.is_map_style(loader),
            reports_end=is_stream and loader.persistent_workers,
            sends_anchors=self._workers_send_anchors,
            late_rank=self._late_rank,
        )
        self.reader.configure(config, setup["count"])

    @property
    def _workers_send_anchors(self) -> bool:
        return False

    def fetch(self) -> Loaded | None:
        passes, reader, record = self.passes, self.reader, self.passes.record
        if record.ended:
            return None
        if not record.opens:
            passes.open(self._start)
        before = record.private
        # Workers draw from generators of their own, but the run draws a map-style loader's order.
        may_draw = not reader.num_workers or loaders.is_map_style(self.loader)
        left_at, is_logged = record.left_at, self.logs_draws or bool(record.private)
        loaded = passes.fetch(self._read, may_draw and is_logged)
        self.logs_draws |= record.left_at is not left_at  # It has drawn, and may do so again.
        if loaded is None:
            self.end_pass()
            return None
        workers = reader.num_workers or sum(inner.num_workers for inner in reader.inner_loaders)
        round_ = (record.read - 1) // (workers or 1) + 1
        if not round_ & (round_ - 1) and type(loaded.batch) is not Failure:
            record.evidence = {**(record.evidence or {}), record.read: digests.digest(loaded.batch)}
        self._reseed(before)
        return loaded

    def _start(self) -> None:
        self.reader.start()

    def _read(self) -> Loaded | None:
        return self.reader.fetch()

    def end_pass(self) -> None:
        """Add what the workers remember of the pass to what the run itself has seen."""
        record, found = self.passes.record, self.reader.rereads
        # Nothing tells what the persistent workers inside a wrapper remember.
        if "whole" in found or any(inner.persistent_workers for inner in self.reader.inner_loaders):
            record.reread = "whole"
        elif "first" in found and record.reread != "whole":
            record.reread = "first"

    def _reseed(self, before: State) -> None:
        """Give private generators this rank's own seed, if that is due. Workers do the same."""
        record = self.passes.record
        rank, reseeds, now = record.workers["rank"], record.workers["reseeds"], record.private
        if rank and record.read in reseeds and not record.workers["count"]:
            if (names := reseeds[record.read]) is None:
                names = [name for name in GLOBAL if not same_state(before[name], now[name])]
            seed = zlib.crc32(pickle.dumps(now["torch"]))
            record.private = now | GlobalGenerators().only(names).seeded_state(seed, rank)

    def set_rank(self, rank: int) -> None:
        """Have the open pass come to draw this rank's own numbers, as its `reseeds` say."""
        record = self.passes.record
        # Workers read ahead, so only after the first batch is it sure that they hear of it in time.
        if self._late_rank is not None and record.read == 1:
            self._late_rank.value = rank
        elif self.reader.num_workers or self.reader.inner_loaders:
            return
        record.workers = record.workers | {"rank": rank}

    def make_private(self, seed: int) -> None:
        """Have the rest of a pass that shared the global generators draw from its own."""
        record = self.passes.record
        record.private = GlobalGenerators().seeded_state(seed) | record.private

    # Places.

    def place(self, will_save: bool = False) -> Any:
        place, reader = self.passes.place(will_save), self.reader
        return place._replace(owned=place.owned | reader.late), self._starter, reader.worker_random

    def state(self, place: Any) -> State:
        passes, starter, worker_random = place[:3]
        return self.passes.state(passes) | {
            "read": passes.current.read if passes.current else 0,
            "starter": starter and vars(starter),
            "worker_random": worker_random,
        }

    def seek(self, state: State | None, midway: bool) -> None:
        passes, reader = self.passes, self.reader
        record = None if state is None else recorded(state)[1]
        if passes.is_used and loaders.is_single_pass(self.loader):
            raise PlaceNotFound(
                "the data is an iterator, which cannot go back",
                "Give an object whose __iter__ starts anew.",
            )
        reader.close()
        reader.late, self._starter = {}, None
        if state and passes.is_used and not (midway or self._is_read_in_new_workers):
            passes.warn_if_past(state)
        try:
            if state is not None and record is not None and (record.ended or not midway):
                self._seek_end(state, record)
            elif state is not None and record is not None:
                self._read_again_after(self._passes_before(state), record, state)
            elif state is not None and passes.is_used:
                passes.declared.restore(state["declared"])
        finally:
            hugging_face.forget_loaded_states(part for _, part in outline.parts_of(self.loader))
        passes.adopt(state)
        if state is not None:
            self._starter = state["starter"] and Pass(**state["starter"])
            reader.worker_random = state["worker_random"]
            self._await_generators(state["owned"])

    def _await_generators(self, saved: State) -> None:
        """Have those of these generators that do not exist yet restored at the next batch."""
        known = self.passes.generators.names
        self.reader.late = {name: state for name, state in saved.items() if name not in known}

    @property
    def _is_read_in_new_workers(self) -> bool:
        """Whether the passes are made by workers, which `seek` replaces with new ones."""
        inner = loaders.inner_loaders(self.loader)
        return self.reader.is_persistent or any(loader.persistent_workers for loader in inner)

    def _passes_before(self, state: State) -> list[Pass]:
        """List the passes that must be made again before the saved one."""
        if self.passes.is_used and not self._is_read_in_new_workers:
            return []
        earlier, starter = list(recorded(state)[0]), state["starter"]
        # The pass that has started persistent workers has given them their seeds and their data.
        if starter is not None and starter["reread"] is None:
            earlier.append(Pass(**starter))
        return sorted(earlier, key=lambda record: record.epoch or 0)

    def _is_read_whole(self, record: Pass) -> bool:
        """Return whether only the end of a pass leaves the object as the next one needs it."""
        parts = self.passes.declared.parts.values()
        has_reading_parts = any(isinstance(part, Iterable) for part in parts)
        return record.reread == "whole" or (has_reading_parts and not record.workers["count"])

    def _seek_end(self, state: State, record: Pass) -> None:
        """Go to the end of a pass. The next one has every sample once, even if this fails."""
        passes, before = self.passes, self._passes_before(state)
        is_moved_on = passes.is_used and not self._is_read_in_new_workers
        if is_moved_on and record.reread is not None:
            record = record.copy()
            record.reread = None  # The object has what the pass left, and must not get it twice.
        try:
            self._read_again_after(before, record, state, is_over=True)
        except PlaceNotFound as error:
            self.reader.close()
            self._go_to_first_state()
            warn_inexact(*error.args)
        # A part that is no stream, such as a collator, has no place that a state could mean.
        parts = passes.declared.parts
        others = {
            n: s for n, s in state["declared"].items() if not isinstance(parts.get(n), Iterable)
        }
        passes.declared.restore(others)

    def _read_again_after(
        self, before: list[Pass], record: Pass, state: State, is_over: bool = False
    ) -> None:
        """Make the passes `before` again as far as they matter, and then `record`."""
        steps = [(past, self._batches_that_matter(past, past.reread == "whole")) for past in before]
        is_whole = not is_over or self._is_read_whole(record)
        steps.append((record, self._batches_that_matter(record, is_whole)))
        for number, (past, count) in enumerate(steps):
            if count != 0 and (past.workers["starts"] or not self.reader.has_workers):
                # Persistent workers must know now how each of their passes begins.
                starts = [self._worker_starts(later) for later, n in steps[number:] if n != 0]
                starts.append(_with_random(state["worker_random"] if is_over else {}))
                self._configure_workers(past.workers, dict(enumerate(starts)))
            if not self._read_again(past, count, loads=past is record):
                self._read_again(past, count)

    def _worker_starts(self, record: Pass) -> dict[int, WorkerStart]:
        return _with_random(record.workers["random"])

    def _batches_that_matter(self, record: Pass, is_whole: bool) -> int | None:
        """Return how many batches of a finished pass must be read again. None stands for all."""
        if is_whole:
            return None
        has_any = record.reread == "first" or record.workers["starts"]
        return min(record.workers["count"] or 1, max(record.read, 1)) if has_any else 0

    def _read_again(self, record: Pass, count: int | None, loads: bool = False) -> bool:
        """Read the first `count` batches of a pass again, or all that were read, and verify them.

        With `loads`, the parts first get the states that they began the pass with. Such a state may
        stand for the end of the pass before, and then lead astray. That returns False.
        """
        passes = self.passes
        passes.tell_again(record)
        if count == 0:
            return True
        has_loaded = loads and self._load_opening_states(record)
        self._await_generators(record.log.get(0, {}))
        try:
            passes.open_again(record, self._start)
            self._compare(record, record.read if count is None else count)
            if count is None and record.ended:
                passes.fetch_again(record, record.read, self.reader.fetch)
        except PlaceNotFound:
            if not has_loaded:
                raise
            return False
        return True

    def _load_opening_states(self, record: Pass) -> bool:
        return self.passes.declared.restore(record.declared)

    def _go_to_first_state(self) -> None:
        """Take a stream with a state back to before its first pass."""

    def _compare(self, record: Pass, count: int) -> None:
        old, new, evidence = [], [], record.evidence or {}
        for index in with_bar(range(count)):
            if (loaded := self.passes.fetch_again(record, index, self.reader.fetch)) is None:
                raise PlaceNotFound(
                    f"it lies after batch {record.read}, and the data now ends at batch {index}",
                    CURE,
                )
            if index + 1 in evidence:
                old.append(evidence[index + 1])
                new.append(digests.digest(loaded.batch))
                # Reading may use the data up, so it stops as soon as that is clearly other data.
                if len(old) > 1 and not digests.may_be_noise(old[-1], new[-1]):
                    if not digests.same_items(old, new):
                        break
        name = type(getattr(self.loader, "dataset", self.loader)).__name__
        if not digests.same_items(old, new):
            raise PlaceNotFound(f"{name} gave other batches when its pass was read again", CURE)
        self._noisy = digests.differing_fields(old, new)
        if self._noisy:
            warn_inexact(
                f"{name} gave the same samples with other values when its pass was read again",
                "Seed its augmentation.",
            )

    def accepts(self, saved: digests.Digest, now: digests.Digest) -> bool:
        return digests.differing_fields([saved], [now]) <= self._noisy or super().accepts(
            saved, now
        )

    def close(self) -> None:
        # A pass without workers stays open, so that a run can go on in this process.
        if self.reader.num_workers or self.reader.inner_loaders:
            self.reader.close()


def _with_random(random: dict[int, State]) -> dict[int, WorkerStart]:
    return {worker: WorkerStart(state) for worker, state in random.items()}


def with_bar(indices: range) -> Iterator[int]:
    """Yield the indices, and show the progress if that takes long."""
    options = {"unit": "batch", "delay": 1, "mininterval": 1}
    with new_bar(desc="Reading the data again", total=len(indices), **options) as bar:  # type: ignore[arg-type]
        for index in indices:
            yield index
            bar.update()
