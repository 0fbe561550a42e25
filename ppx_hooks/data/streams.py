"""Streams and other iterables: found again by their own state, or else by a verified replay."""

import collections
import copy
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ppx_hooks._support.generators import State, Streams
from ppx_hooks._support.internals.data_loader import as_unfinished
from ppx_hooks.data import attributes, digests, format_1, loaders
from ppx_hooks.data.digests import Digest, digest
from ppx_hooks.data.draws import DrawLog, read_log
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.replay import Replayer, Tape
from ppx_hooks.data.sources import END, PlaceNotFound, Source
from ppx_hooks.data.workers import Briefing

UNSEEDED_ORDER = (
    "the training data comes in another order each time it is read",
    "Seed its shuffling (for webdataset, use seed= and detshuffle), or give it state_dict and "
    "load_state_dict.",
)
_HIDDEN_WORKERS = (
    "persistent workers inside another iterable keep a state that cannot be read, so a resume "
    "replays all earlier epochs",
    "Use persistent_workers=False there.",
)


class _Passes(Replayer):
    """The passes over a stream. Its evidence is a digest of batches 1, 2, 4, 8 and so on.

    Attributes:
        is_noisy: Whether a batch may differ in a replay, because of unseeded augmentation.
        apart: The `Briefing.rank` and `Briefing.shared` of the next workers.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader, loader)
        self.reader = Reader(loader)
        self.is_noisy = True
        self.apart: tuple[int, tuple[Collection[str], Collection[str]]] = 0, ((), ())
        self._setup: State = {}

    def begin(self, epoch: int) -> None:
        super().begin(epoch)
        assert self.tape is not None
        reader = self.reader
        starts = not reader.is_started or reader.num_workers != reader.wanted_workers
        if starts:
            self._setup = {"count": reader.wanted_workers, "apart": self.apart, "epoch": epoch}
            self.restart(self._setup, {})
        starts &= reader.is_persistent
        self.tape.workers = self._setup | {"starts": starts, "random": reader.worker_random}
        self.tape.carries |= starts and self.has_memory

    def restart(self, setup: State, random: dict[int, dict[int, State]]) -> None:
        """Have the next pass start workers as `setup` says, with `random` states by pass."""
        self._setup = setup
        rank, shared = setup.get("apart", (0, ((), ())))
        briefing = Briefing(random=random, rank=rank, shared=shared)
        briefing.report_random = loaders.has_state(self.loader)
        briefing.report_passes = loaders.is_data_loader(self.loader) and (
            self.loader.persistent_workers and not loaders.is_map_style(self.loader)
        )
        self.reader.restart(briefing, setup.get("count"))

    def _prepare(self, tapes: list[State], number: int, target: State) -> None:
        setup = tapes[number]["workers"]
        if not number or setup.get("starts") or not self.reader.is_started:
            random = {}
            if not any(tape["workers"].get("starts") for tape in tapes[number + 1 :]):
                last = len(tapes) - 1 - number
                random[last] = tapes[-1]["workers"].get("random", {})
                if target["ended"]:
                    random[last + 1] = target["worker_random"]
            self.restart(setup, random)
        self.reader.worker_random = setup.get("random", {})

    def _iterate(self) -> Iterator[Any]:
        self.reader.worker_checksum = None
        return self.reader.start()

    def _checksum(self) -> Any:
        # Before a pass there is no word from the workers, so one that has them always "carries".
        own = super()._checksum()
        in_worker = self.reader.worker_checksum if self.has_memory else None
        return own if in_worker is None else own + in_worker

    def _find_declared(self) -> dict[str, Any]:
        return {} if self.reader.wanted_workers else super()._find_declared()

    def _is_in_pass(self, saved: State) -> bool:
        return not self.reader.hides_persistent_workers and super()._is_in_pass(saved)

    def _has_moved(self) -> bool:
        return self.reader.hides_persistent_workers or super()._has_moved()

    def _finish(self, tape: Tape) -> None:
        tape.hidden |= self.reader.hides_persistent_workers
        super()._finish(tape)

    def _observe(self, item: Any) -> None:
        if not self.read & (self.read - 1):
            before = (self.evidence or ())[: self.read.bit_length() - 1]
            self.evidence = (*before, digest(item))

    def _agrees(self, saved: Any) -> bool:
        return saved is None or self.are_same(saved, self.evidence or ())

    def are_same(self, old: Sequence[Digest], new: Sequence[Digest]) -> bool:
        """Return whether two reads gave the same batches."""
        return (
            digests.same_items(old, new)
            if self.is_noisy
            else not digests.differing_fields(old, new)
        )


class StreamSource(Source):
    """Any iterable. A place in it is found by reading its pass again."""

    _passes_type = _Passes

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.passes = self._passes_type(loader)
        self._iterator: Iterator[Any] | None = None
        self._held: Any = END

    def guaranteed(self) -> int:
        return len(self.loader) if isinstance(self.loader, Sequence) else 0

    def open(self, epoch: int) -> Iterator[Any]:
        self.passes.begin(epoch)
        self._iterator, self._held = None, END
        return self.rest_of_pass()

    def rest_of_pass(self) -> Iterator[Any]:
        while True:
            batch, self._held = self._held, END
            if batch is END:
                self.fetching = True
                try:
                    batch = self._fetch()
                finally:
                    self.fetching = False
            if batch is END:
                if self.passes.reader.hides_persistent_workers:
                    self.caution = _HIDDEN_WORKERS
                return
            self.size, self.last = self.passes.reader.size, batch
            yield batch

    def _fetch(self) -> Any:
        if self._iterator is None:
            self._iterator = self.passes.open()
        return self.passes.fetch(self._iterator)

    def place(self, position: int, will_save: bool = False) -> Any:
        if self._held is not END:
            return self._place_before_held
        return self.passes.place(will_save), self.passes.reader.worker_random

    def _hold(self, state: State) -> None:
        """Give `last` again, which a seek has read although it comes after the saved place."""
        saved = {name: state[name] for name in ("read", "evidence", "owned", "declared")}
        place = self.passes.place(will_save=False)._replace(**saved)
        self._held, self._place_before_held = self.last, (place, state["worker_random"])

    def state(self, place: Any, next_batch: Any = END) -> State:
        state = self.passes.state(place[0]) | {"worker_random": place[1]}
        return state | {"next": None if next_batch is END else digest(next_batch)}

    def seek(self, state: State | None, midway: bool) -> None:
        passes, fingerprint = self.passes, self.fingerprint
        passes.is_noisy = not (fingerprint and fingerprint["items"]) or bool(fingerprint["noisy"])
        self._held = END
        if state is not None and midway and self._stays(state):
            return
        self._iterator = None
        if state is None:
            passes.reader.close()
            passes.reset()
            return
        if midway:
            self._seek_midway(state)
        else:
            self._seek_end(state)
        if self._held is END:
            passes.owned.restore(state["owned"])

    def _stays(self, state: State) -> bool:
        """Go on with an iterator that this process has used, and that cannot be read again."""
        passes = self.passes
        if self._iterator is None or not attributes.is_one_shot(self.loader):
            return False
        if passes.read - state["read"] not in (0, 1) or passes.ended:
            raise PlaceNotFound(
                "the data is an iterator, which cannot go back",
                "Give an object whose __iter__ starts anew.",
            )
        if passes.read > state["read"]:
            self._hold(state)
        return True

    def _seek_midway(self, state: State) -> None:
        if self.fingerprint is not None and not self.fingerprint["repeatable"]:
            raise PlaceNotFound(*UNSEEDED_ORDER)
        kept: collections.deque[Any] = collections.deque([END], maxlen=1)
        self._iterator = self.passes.seek(state, kept)
        self.last = kept[0] if kept else END

    def _seek_end(self, state: State) -> None:
        self.passes.reader.close()
        self.passes.seek_end(state)
        self.passes.reader.worker_random = state["worker_random"]

    def check(self, state: State, next_batch: Any) -> None:
        if next_batch is END:
            is_same = False
        elif isinstance(state["next"], int):
            is_same = self.fingerprint is not None and bool(self.fingerprint["noisy"])
            is_same |= format_1.checksum(next_batch) == state["next"]
        else:
            before = state["evidence"] or ()
            again = (self.passes.evidence or ())[: len(before)]
            is_same = self.passes.are_same([*before, state["next"]], [*again, digest(next_batch)])
        if not is_same:
            raise PlaceNotFound(
                "the data gave another batch at the saved place",
                "Put the data back, seed what it draws from, or give it state_dict and "
                "load_state_dict.",
            )

    def close(self) -> None:
        self.passes.reader.close()
        if not attributes.is_one_shot(self.loader):
            self._iterator = None
        self.last = self.last if self._iterator is not None else END


class _Anchor(NamedTuple):
    """An object's own state after `read` batches, and all else that it takes to go on from there.

    `witness` is the digest of the next batch, and `draws` logs the fetches from there on.
    """

    read: int
    own: Any
    owned: State
    worker_random: dict[int, State]
    draws: DrawLog
    witness: Digest | None = None


class _StatefulPasses(_Passes):
    """Passes over a loader whose own state stands for all that earlier passes have left.

    Attributes:
        anchor: The latest anchor, whose log is kept up.
    """

    has_memory = False
    anchor: _Anchor | None = None

    @property
    def can_undo(self) -> bool:
        return True

    def _has_moved(self) -> bool:
        return True

    def _log(self, tape: Tape, before: State, after: State) -> None:
        super()._log(tape, before, after)
        if self.anchor is not None:
            self.anchor.draws.note(self.read, before, after)

    def _iterate(self) -> Iterator[Any]:
        if self.reader.is_started or not loaders.is_map_style(self.loader) or self.tape is None:
            return super()._iterate()
        # Persistent workers keep the dataset as it was in the epoch that started them.
        first, epoch = self._setup.get("epoch"), self.tape.epoch
        if not self.reader.is_persistent or first in (None, epoch):
            return super()._iterate()
        loaders.set_epoch(self.loader.dataset, first)
        iterator = super()._iterate()
        loaders.set_epoch(self.loader.dataset, epoch)
        return iterator

    def _prepare(self, tapes: list[State], number: int, target: State) -> None:
        setup = tapes[number]["workers"]
        before = target["before"]
        if before is not None:
            self.load_end(before, setup | {"count": before["workers"]})
        if before is None or before["workers"] != setup.get("count"):
            self.restart(setup, {})
        self.reader.worker_random = setup.get("random", {})

    @property
    def holder(self) -> Any:
        """The loader or its dataset, whichever has the state."""
        return self.loader if loaders.has_state(self.loader) else self.loader.dataset

    def load(self, epoch: int, own: Any, setup: State, random: dict[int, State]) -> Iterator[Any]:
        """Load a state from the middle or the end of a pass, and return the rest of that pass."""
        self.restart(setup, {0: random, 1: random} if setup.get("at_end") else {0: random})
        self._start_tape(epoch)
        self.holder.load_state_dict(copy.deepcopy(own))
        self.reader.worker_random = random
        return self._iterate()

    def load_end(self, end: State, setup: State) -> None:
        """Load the state that a pass has left.

        Some objects take it for the end of that pass, whose empty rest must then be read. Others
        take it for the start of the next pass, which shows when they give a batch.
        """
        random = setup.get("random", {})
        rest = self.load(end["epoch"], as_unfinished(end["own"]), setup | {"at_end": True}, random)
        self._setup = setup
        has_begun = next(rest, END) is not END
        del rest
        if has_begun:
            self.restart(setup, {0: random})
            self.holder.load_state_dict(copy.deepcopy(end["own"]))
        elif not self.reader.is_persistent:
            self.restart(setup, {})


class StatefulSource(StreamSource):
    """A loader with its own ``state_dict``, or a DataLoader without workers whose stream has one.

    Such a state is not trusted, since it may leave out a shuffle buffer: the batch that follows it
    is compared, and the pass is replayed if that differs. The state is taken for each checkpoint,
    and otherwise so rarely that it costs a hundredth of the time.
    """

    _passes_type = _StatefulPasses
    passes: _StatefulPasses

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.kind = "stateful" if loaders.has_state(loader) else "replayed"
        self._before: State | None = None
        self._end: State | None = None
        self._anchor: _Anchor | None = None
        self._next_anchor = 0.0

    def open(self, epoch: int) -> Iterator[Any]:
        self._before, self._end = self._end, None
        self._anchor = self.passes.anchor = None
        return super().open(epoch)

    def _new_anchor(self) -> _Anchor:
        passes = self.passes
        own = copy.deepcopy(passes.holder.state_dict())
        return _Anchor(
            passes.read, own, passes.owned.snapshot(), passes.reader.worker_random, DrawLog()
        )

    def _fetch(self) -> Any:
        passes, began = self.passes, time.perf_counter()
        is_due = passes.read > 0 and began >= self._next_anchor
        if is_due:
            passes.anchor = anchor = self._new_anchor()
        cost = time.perf_counter() - began
        batch = super()._fetch()
        if batch is END:
            assert passes.tape is not None
            own, tape = self._new_anchor().own, passes.tape
            self._end = {"epoch": tape.epoch, "own": own, "workers": tape.workers.get("count")}
        elif is_due:
            began = time.perf_counter()
            self._anchor = anchor._replace(witness=digest(batch))
            self._next_anchor = began + 100 * (cost + time.perf_counter() - began)
        return batch

    def place(self, position: int, will_save: bool = False) -> Any:
        is_open = self._iterator is not None and self._end is None and self._held is END
        exact = (self._new_anchor(), Streams().snapshot()) if will_save and is_open else None
        return *super().place(position), self._anchor, exact, self._before, self._end

    def state(self, place: Any, next_batch: Any = END) -> State:
        state = super().state(place, next_batch)
        anchor, exact, before, end = place[2:]
        saved = anchor and anchor._asdict() | {"draws": anchor.draws.state(), "random": {}}
        if exact is not None and next_batch is not END:
            saved = exact[0]._asdict() | {"draws": {}, "random": exact[1], "witness": state["next"]}
        return state | {"anchor": saved, "before": before, "end": end}

    def seek(self, state: State | None, midway: bool) -> None:
        self._anchor = self.passes.anchor = None
        self._before, self._end = (None, None) if state is None else (state["before"], state["end"])
        super().seek(state, midway)

    def _seek_end(self, state: State) -> None:
        passes = self.passes
        passes.reader.close()
        passes.reset()
        passes.note_beginning()
        if state["end"] is not None:
            setup = state["tape"]["workers"] | {"random": state["worker_random"]}
            passes.load_end(state["end"], setup)
        passes.adopt(state)

    def _seek_midway(self, state: State) -> None:
        self.passes.note_beginning()
        anchor, tape = state["anchor"], state["tape"]
        # A worker's first batch is right even if the state has lost the other workers' places.
        is_telling = anchor is not None and anchor["read"] >= tape["workers"].get("count", 0)
        if is_telling and self._seek_anchor(state, anchor):
            return
        self._anchor = self.passes.anchor = None
        if not tape["opens"]:
            raise PlaceNotFound(
                "the loader's own state does not lead to the saved batch", "Put the data back."
            )
        super()._seek_midway(state)

    def _seek_anchor(self, state: State, anchor: State) -> bool:
        """Go on from an anchor. Return whether it led to the batch that it should."""
        passes, tape = self.passes, state["tape"]
        iterator = passes.load(
            tape["epoch"], anchor["own"], tape["workers"], anchor["worker_random"]
        )
        passes.adopt(state | {"read": anchor["read"]})
        passes.owned.restore(anchor["owned"])
        Streams().restore(anchor["random"])
        self._iterator, witness = iterator, anchor["witness"]
        if witness is None:  # Format 1 has none. `check` compares the next batch.
            return True
        passes.anchor = _Anchor(
            anchor["read"],
            anchor["own"],
            anchor["owned"],
            anchor["worker_random"],
            DrawLog(),
            witness,
        )
        states: dict[int, State] = collections.defaultdict(dict)
        for fetch, random in read_log(anchor["draws"]):
            states[fetch] |= random
        for read in range(anchor["read"], max(state["read"], anchor["read"] + 1)):
            Streams().restore(states[read])
            self.last = passes.fetch(iterator)
            if self.last is END:
                return False
            if read == anchor["read"] and not self._is_witness(witness, state):
                return False
        self._anchor = passes.anchor
        if anchor["read"] == state["read"]:
            self._hold(state)
        return True

    def _is_witness(self, witness: Digest, state: State) -> bool:
        differing = digests.differing_fields([witness], [digest(self.last)])
        if not (differing and self.passes.is_noisy):
            return not differing
        # With unseeded augmentation, one field must be the same that tells batches apart.
        telling = digests.differing_fields([witness], (state["evidence"] or ())[:1])
        return bool(telling - differing) or not (self.fingerprint or {}).get("repeatable", True)


def stream_source(loader: Any) -> StreamSource:
    """Return the source that suits an iterable."""
    has_stateful_stream = (
        loaders.is_data_loader(loader)
        and not (loader.num_workers or loaders.is_map_style(loader))
        and loaders.has_state(loader.dataset)
    )
    is_stateful = has_stateful_stream or loaders.has_state(loader)
    return StatefulSource(loader) if is_stateful else StreamSource(loader)
