"""Streams and other iterables, whose place is found by a verified replay."""

import collections
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ppx_hooks._support.internals.hugging_face import forget_loaded_states
from ppx_hooks._support.rng import State
from ppx_hooks.data import attributes, digests, format_1, loaders
from ppx_hooks.data.digests import Digest, digest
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


class Passes(Replayer):
    """The passes over a stream. Its evidence is a digest of batches 1, 2, 4, 8 and so on.

    Attributes:
        is_noisy: Whether a batch may differ in a replay, because of unseeded augmentation.
        is_all_noise: Whether every field of a map-style dataset may. Its sampler is then trusted.
        apart: The `Briefing.rank` and `Briefing.shared` of the next workers.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader, loader)
        self.reader = Reader(loader)
        self.is_noisy, self.is_all_noise = True, False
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
        own = super()._checksum()
        in_worker = self.reader.worker_checksum if self.has_memory else None
        return own if in_worker is None else own + in_worker

    def _find_declared(self) -> dict[str, Any]:
        return {} if self.reader.wanted_workers else super()._find_declared()

    def _is_in_pass(self, saved: State) -> bool:
        return not self.reader.hidden.saw_persistent and super()._is_in_pass(saved)

    def _has_moved(self) -> bool:
        return self.reader.hidden.saw_persistent or super()._has_moved()

    def _finish(self, tape: Tape) -> None:
        tape.hidden |= self.reader.hidden.saw_persistent
        super()._finish(tape)

    def _agrees(self, saved: Any) -> bool:
        return saved is None or self.are_same(saved, self.evidence or ())

    def are_same(self, old: Sequence[Digest], new: Sequence[Digest]) -> bool:
        """Return whether two reads gave the same batches."""
        if self.is_all_noise:
            return True
        return (
            digests.same_items(old, new)
            if self.is_noisy
            else not digests.differing_fields(old, new)
        )


class StreamSource(Source):
    """Any iterable. A place in it is found by reading its pass again."""

    _passes_type = Passes

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.passes = self._passes_type(loader)
        self.reader, self.copies = self.passes.reader, self.passes.copies
        self._iterator: Iterator[Any] | None = None
        self._held: Any = END

    def guaranteed(self) -> int:
        return len(self.loader) if isinstance(self.loader, Sequence) else 0

    def open(self, epoch: int) -> Iterator[Any]:
        self.passes.begin(epoch)
        self._iterator, self._held = None, END
        return self.rest_of_pass()

    def rest_of_pass(self) -> Iterator[Any]:
        reader, fetch = self.passes.reader, self._fetcher()
        hidden = reader.hidden
        while True:
            batch, self._held = self._held, END
            if batch is END:
                self.fetching = hidden.is_reading = True
                try:
                    if self._iterator is None:
                        self._iterator = self.passes.open()
                    batch = fetch(self._iterator)
                finally:
                    self.fetching = hidden.is_reading = False
            if batch is END:
                if hidden.saw_persistent:
                    self.caution = _HIDDEN_WORKERS
                return
            self.size, self.last = reader.size, batch
            yield batch

    def _fetcher(self) -> Callable[[Iterator[Any]], Any]:
        return self.passes.fetch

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
        if fingerprint is not None and loaders.is_map_style(self.loader):
            passes.is_all_noise = set(fingerprint["noisy"]) >= set().union(*fingerprint["items"])
            passes.is_all_noise &= fingerprint["repeatable"]
        self._held = END
        if state is not None and midway and self._stays(state):
            return
        self._iterator, self.last = None, END
        if state is None:
            passes.reader.close()
            passes.reset()
            return
        passes.reader.hidden.is_reading = True
        try:
            self._seek_midway(state) if midway else self._seek_end(state)
        finally:
            passes.reader.hidden.is_reading = False
        if self._held is END:
            passes.restore_generators(state["owned"])
        if not midway or self.last is not END:  # Otherwise a loaded state is yet to be used.
            forget_loaded_states(part for _, part in attributes.parts_of(self.loader))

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
        if self.passes.reader.hidden.saw_persistent and not attributes.one_shots(self.loader):
            loaders.end_hidden_workers(self.loader)
        if not attributes.is_one_shot(self.loader):
            self._iterator = None
        self.last = self.last if self._iterator is not None else END
