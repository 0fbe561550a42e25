"""Loaders and streams that save their own place, which is verified and not just trusted."""

import collections
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.internals.data_loader import as_unfinished
from ppx_hooks._support.rng import GlobalGenerators, State, owned_generators, same_state
from ppx_hooks.data import digests, loaders
from ppx_hooks.data.digests import Digest, digest
from ppx_hooks.data.draws import DrawLog, read_log
from ppx_hooks.data.replay import Tape
from ppx_hooks.data.sources import END, PlaceNotFound
from ppx_hooks.data.streams import Passes, StreamSource

_MOST_FALSE_ALARMS = 8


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


class _StatefulPasses(Passes):
    """Passes over a loader with a state of its own.

    Attributes:
        anchor: The latest anchor, whose log is kept up.
        opens_without_draws: Whether ``iter`` draws no random number at the start of a pass.
        skips_opening_draws: Whether the next one draws only to reach a loaded end of a pass.
        gives_state: False once ``state_dict`` has raised. Passes are then replayed.
    """

    anchor: _Anchor | None = None
    opens_without_draws = skips_opening_draws = False
    gives_state = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        # torchdata's state leaves out what a stream without one remembers from pass to pass.
        is_stream = loaders.is_data_loader(loader) and not loaders.is_map_style(loader)
        self.has_memory = is_stream and not loaders.has_state(loader.dataset)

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
        generators = GlobalGenerators(owned_generators(self.loader))
        before, iterator = generators.snapshot(), self._start()
        if self.skips_opening_draws:
            generators.restore(before)
        self.skips_opening_draws, after = False, generators.snapshot()
        self.opens_without_draws = all(same_state(before[name], after[name]) for name in after)
        return iterator

    def _start(self) -> Iterator[Any]:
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
        if before is None:
            return super()._prepare(tapes, number, target)
        self.load_end(before, setup | {"count": before["workers"]})
        if before["workers"] != setup.get("count"):
            self.restart(setup, {})
        self.reader.worker_random = setup.get("random", {})

    @property
    def holder(self) -> Any:
        """The loader or its dataset, whichever has the state."""
        return self.loader if loaders.has_state(self.loader) else self.loader.dataset

    @property
    def has_its_state(self) -> bool:
        """Whether `holder` follows the open pass. A dataset does not while workers read copies."""
        return self.gives_state and (self.holder is self.loader or not self.reader.num_workers)

    def load(self, tape: State, own: Any, setup: State, random: dict[int, State]) -> Iterator[Any]:
        """Load a state from the middle or the end of a pass, and return the rest of that pass."""
        self.restart(setup, {0: random, 1: random} if setup.get("at_end") else {0: random})
        self._start_tape(tape["epoch"], tape)
        self.holder.load_state_dict(copy.deepcopy(own))
        self.reader.worker_random = random
        return self._start()

    def load_end(self, end: State, setup: State) -> None:
        """Load the state that a pass has left.

        Some objects take it for the end of that pass, whose empty rest must then be read. Others
        take it for the start of the next pass, which shows when they give a batch.
        """
        random = setup.get("random", {})
        rest = self.load(end, as_unfinished(end["own"]), setup | {"at_end": True}, random)
        self._setup = setup
        try:
            has_begun = next(rest, END) is not END
        except Exception as error:
            if not self.reader.num_workers:
                raise
            # Workers that end with their pass hand nothing on, so their state is not needed.
            if self.reader.is_persistent:
                warn_inexact(
                    f"the loader's workers cannot load their own state ({type(error).__name__})",
                    "Use persistent_workers=False.",
                )
            return self.restart(setup, {0: random} if self.reader.is_persistent else {})
        del rest
        if has_begun:
            self.skips_opening_draws = self.opens_without_draws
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
        self._unsaved = 0, 0  # The first and the last of a row of places that no save has used.
        self._globals = GlobalGenerators()

    @property
    def is_complete(self) -> bool:
        """Whether the state reaches down to the data."""
        return not self.passes.has_memory

    def open(self, epoch: int) -> Iterator[Any]:
        self._before, self._end = self._end, None
        self._anchor = self.passes.anchor = None
        return super().open(epoch)

    def _new_anchor(self) -> _Anchor | None:
        passes = self.passes
        if not passes.has_its_state:
            return None
        try:
            own = copy.deepcopy(passes.holder.state_dict())
        except (AttributeError, NotImplementedError):
            # A wrapper, such as accelerate's, has the method even if its loader has no state.
            passes.gives_state, passes.has_memory = False, True
            return None
        return _Anchor(
            passes.read, own, passes.owned.snapshot(), passes.reader.worker_random, DrawLog()
        )

    def _fetcher(self) -> Callable[[Iterator[Any]], Any]:
        return self._fetch

    def _fetch(self, iterator: Iterator[Any]) -> Any:
        passes, began = self.passes, time.perf_counter()
        anchor = None
        if began >= self._next_anchor and passes.read > 0:
            passes.anchor = anchor = self._new_anchor()
            cost = time.perf_counter() - began
        batch = passes.fetch(iterator)
        if batch is END and (last := self._new_anchor()) is not None:
            tape = passes.tape
            assert tape is not None
            self._end = {"epoch": tape.epoch, "told": tape.told, "own": last.own}
            self._end["workers"] = tape.workers.get("count")
        elif anchor is not None and batch is not END:
            began = time.perf_counter()
            self._anchor = anchor._replace(witness=digest(batch))
            self._next_anchor = began + 100 * (cost + time.perf_counter() - began)
        return batch

    def place(self, position: int, will_save: bool = False) -> Any:
        exact = None
        if will_save and self._iterator is not None and self._end is None and self._held is END:
            if not self._is_false_alarm() and (anchor := self._new_anchor()) is not None:
                exact = anchor, self._globals.snapshot()
        return *super().place(position), self._anchor, exact, self._before, self._end

    def _is_false_alarm(self) -> bool:
        """Return whether a save has been expected at each of the last few places, and none came.

        That is so whenever an entry runs in every iteration. The latest anchor must then do.
        """
        first, last = self._unsaved
        read = self.passes.read
        self._unsaved = first if 0 <= read - last <= 1 else read, read
        return read - self._unsaved[0] >= _MOST_FALSE_ALARMS

    def state(self, place: Any, next_batch: Any = END) -> State:
        self._unsaved = self.passes.read, self.passes.read
        state = super().state(place, next_batch)
        anchor, exact, before, end = place[2:]
        saved = anchor and anchor._asdict() | {"draws": anchor.draws.state(), "random": {}}
        if exact is not None and next_batch is not END:
            saved = exact[0]._asdict() | {"draws": {}, "random": exact[1], "witness": state["next"]}
        state["gives_state"] = self.passes.gives_state
        state["opens_without_draws"] = self.passes.opens_without_draws
        return state | {"anchor": saved, "before": before, "end": end}

    def seek(self, state: State | None, midway: bool) -> None:
        self._anchor = self.passes.anchor = None
        self.passes.skips_opening_draws = False
        if state is not None:
            self.passes.has_memory |= not state.get("gives_state", True)
            self.passes.opens_without_draws = state.get("opens_without_draws", False)
            # A dataset that was read by workers has left no state of its own.
            without = {"anchor": None, "before": None, "end": None}
            state = state | without if _needs_replay(state) else without | state
        self._before, self._end = (None, None) if state is None else (state["before"], state["end"])
        super().seek(state, midway)

    def _seek_end(self, state: State) -> None:
        if _needs_replay(state):
            return super()._seek_end(state)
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
        # Without a fingerprint, a batch that differs a little may be noise or its neighbour in a
        # shuffle buffer. A replay can tell, so it comes before the benefit of the doubt.
        is_in_doubt = self.fingerprint is None and bool(tape["opens"])
        is_noisy = self.passes.is_noisy and not is_in_doubt
        try:
            if is_telling and self._seek_anchor(state, anchor, is_noisy):
                return
        except Exception:  # A shuffled stream of Hugging Face raises on the state of its workers.
            if not tape["opens"]:
                raise
        self._anchor = self.passes.anchor = None
        if not tape["opens"]:
            raise PlaceNotFound(
                "the loader's own state does not lead to the saved batch", "Put the data back."
            )
        try:
            super()._seek_midway(state)
        except PlaceNotFound:
            if not (is_telling and is_in_doubt and self._seek_anchor(state, anchor, True)):
                raise

    def _seek_anchor(self, state: State, anchor: State, is_noisy: bool) -> bool:
        """Go on from an anchor. Return whether it led to the batch that it should."""
        passes, tape = self.passes, state["tape"]
        passes.restore_generators(anchor["owned"])  # This may read the stream, so it comes first.
        iterator = passes.load(tape, anchor["own"], tape["workers"], anchor["worker_random"])
        passes.adopt(state | {"read": anchor["read"]})
        passes.owned.restore(anchor["owned"])
        self._globals.restore(anchor["random"])
        self._iterator, witness = iterator, anchor["witness"]
        if witness is None:  # Format 1 has none. `check` compares the next batch.
            return True
        fields = {name: anchor[name] for name in _Anchor._fields}
        passes.anchor = _Anchor(**fields)._replace(draws=DrawLog())
        states: dict[int, State] = collections.defaultdict(dict)
        for fetch, random in read_log(anchor["draws"]):
            states[fetch] |= random
        for read in range(anchor["read"], max(state["read"], anchor["read"] + 1)):
            self._globals.restore(states[read])
            self.last = passes.fetch(iterator)
            if self.last is END:
                return False
            if read == anchor["read"] and not self._is_witness(witness, state, is_noisy):
                return False
        self._anchor = passes.anchor
        if anchor["read"] == state["read"]:
            self._hold(state)
        return True

    def _is_witness(self, witness: Digest, state: State, is_noisy: bool) -> bool:
        differing = digests.differing_fields([witness], [digest(self.last)])
        if not (differing and is_noisy):
            return not differing
        # With unseeded augmentation, the first batch shows which fields tell batches apart.
        first = (state["evidence"] or ())[:1]
        return self.passes.are_same([*first, witness], [*first, digest(self.last)])


def _needs_replay(state: State) -> bool:
    """Return whether passes have left something behind that the loader's own state lacks."""
    return bool(state["earlier"] or (state["tape"] and state["tape"]["carries"]))


def stream_source(loader: Any) -> StreamSource:
    """Return the source that suits an iterable."""
    has_stateful_stream = (
        loaders.is_data_loader(loader)
        and not (loader.num_workers or loaders.is_map_style(loader))
        and loaders.has_state(loader.dataset)
    )
    is_stateful = has_stateful_stream or loaders.has_state(loader)
    return StatefulSource(loader) if is_stateful else StreamSource(loader)
