"""The training data as one run of batches, with a place that can be saved."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ppx_hooks._support.console.messages import say, warn_inexact
from ppx_hooks._support.rng import GlobalGenerators, State, global_snapshot
from ppx_hooks.data import division, format_1, leftovers, loaders, peers
from ppx_hooks.data.failures import FailedRound, Failure, Failures, Origin, Tolerance
from ppx_hooks.data.fingerprints import Fingerprint, difference, fingerprint_data
from ppx_hooks.data.indexed import IndexedSource
from ppx_hooks.data.lockstep import Lockstep, SharedStream, indexed_on_ranks
from ppx_hooks.data.sources import END, ListSource, PlaceNotFound, Source
from ppx_hooks.data.stateful import StatefulSource, stream_source
from ppx_hooks.data.streams import UNSEEDED_ORDER, StreamSource
from ppx_hooks.distributed.topology import Ranks

_new = tuple.__new__  # It makes a named tuple without a Python call, in every step.
_SPENT: Iterator[Any] = iter(())
_OTHER_WAYS = (
    "Or pass changed='adopt' to Checkpoint to start the current epoch again on this data, or "
    "resume='fresh' to set the old run aside and start anew."
)


class _Lookahead(NamedTuple):
    """A batch that was fetched early, with the place and the global random state before it."""

    batch: Any
    size: int | None
    place: Any
    random: State


#: The passes and the position, whether a pass is open, whether the end of one is unclaimed, the
#: source's place, the batch that follows it, and the source.
_Cursor = tuple[int, int, bool, bool, Any, _Lookahead | None, Source]


def _source_for(loader: Any, ranks: Ranks) -> Source:
    if loaders.is_indexed(loader) and ranks.size == 1:
        return IndexedSource(loader, ranks, divide=False)
    if loaders.is_indexed(loader) and loaders.length_of(loader) is not None:
        return indexed_on_ranks(loader, ranks)
    is_list = isinstance(loader, list | tuple | range) and not loaders.has_state(loader)
    source = ListSource(loader) if is_list else stream_source(loader)
    return source if ranks.size == 1 else SharedStream(source, ranks)


class Feed:
    """Gives batches pass after pass, and knows when a pass has ended.

    On several ranks, all make the same calls in the same order, except of `state_dict`.

    Attributes:
        length: The batches in a pass on this rank, if the loader tells.
        position: The batches taken from the open pass.
        guaranteed: While `position` is below this, another batch is sure to follow.
        size: The samples that the loader collated for the batch last taken. It is None if that
            cannot be known, and 0 for a filler on a rank that has run out.
        ahead: The next batch, if it has been fetched already. Taking it then cannot fail.
        can_fail: Whether a fetch runs code that may raise or stall.
    """

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        self._world, ranks = ranks, ranks.data
        self._loader, self._ranks = loader, ranks
        self._division = division.of(loader)
        part, self._whole = division.own_part(self._division, ranks)
        self._parts = 1 if part is None else ranks.size
        source = (
            _source_for(loader, ranks)
            if part is None
            else SharedStream(stream_source(part), ranks, is_own_part=True)
        )
        # They differ for the rest of a pass that has begun with another division.
        self._own = self._source = source
        self._innermost = source.inner if isinstance(source, Lockstep) else source
        self._globals = GlobalGenerators()
        self.can_fail = any(ranks.exchange("the kind of data", not loaders.is_ready_made(loader)))
        self._passes = self.position = self.guaranteed = 0
        self.size: int | None = None
        self._iterator = _SPENT
        self.ahead: _Lookahead | None = None
        self._end_unclaimed = self._expects_resume = False
        self._mark: tuple[_Cursor, State] | None = None
        self._marks_next = False
        self._frozen: _Cursor | None = None
        self.length = source.length()
        if self.length == 0:
            raise ValueError("The training data has too few batches to give one to every rank.")

    @property
    def fetching(self) -> bool:
        """Whether the loader is running, so that a signal handler may raise into it."""
        return self._innermost.fetching

    def settings(self) -> dict[str, Any]:
        """Describe the loader, so that a resumed run can tell whether it has changed."""
        loader = self._loader
        return {
            "batch size": loaders.batch_size_of(loader),
            "data length": loaders.length_of(getattr(loader, "dataset", loader)),
            "kind of loader": self._own.kind,
        }

    # Batches.

    def take(self) -> Any:
        """Return the next batch. A pass that has ended is followed by a new one."""
        if self._marks_next:
            self._mark, self._marks_next = (self._cursor(), global_snapshot()), False
        if self.ahead is None:
            batch = next(self._iterator, END)
            if batch is END:
                batch = self._begin_pass()
        else:
            (batch, self.size, _, _), self.ahead = self.ahead, None
        self.position += 1
        return batch

    def tolerate(self, tolerance: Tolerance, kept: int) -> Sequence[Origin]:
        """From now on, give a filler of size 0 for a batch that fails to load.

        Where no rank has a batch to lend, the filler is the last one, or None. The list that is
        returned always holds the origins of the last `kept` batches.
        """
        origins: collections.deque[Origin] = collections.deque(maxlen=kept)
        take, reader = self.take, self._innermost.reader
        none: Failures = {}
        last = None
        if reader is not None:
            reader.tolerance = tolerance

        def take_or_fill_in() -> Any:
            nonlocal last
            batch, failures = take(), none
            if type(batch) is FailedRound:
                batch, failures = batch
            elif type(batch) is Failure:
                batch, failures, self.size = None, {0: batch}, 0
            last = batch = last if failures and batch is None else batch
            samples = None if reader is None else [] if self.size == 0 else reader.samples_of(batch)
            origins.append(_new(Origin, (self._passes, self.position - 1, samples, failures)))
            return batch

        self.take = take_or_fill_in  # type: ignore[method-assign]
        return origins

    def has_ended(self, will_save: bool = False) -> bool:
        """Return whether the pass is over, fetching the next batch if that is the only way.

        `will_save` says that a checkpoint is likely before the next batch is taken.
        """
        if self.position < self.guaranteed or self.ahead is not None:
            return False
        if self._iterator is _SPENT:
            return True
        source, position, size = self._source, self.position, self.size
        place, random = source.place(position, will_save), global_snapshot()
        if self._marks_next:
            cursor = self._passes, position, True, self._end_unclaimed, place, None, source
            self._mark, self._marks_next = (cursor, random), False
        batch = next(self._iterator, END)
        if batch is END:
            self._end_pass()
            self._end_unclaimed = True
        else:
            self.ahead = _new(_Lookahead, (batch, self.size, place, random))
        self.size = size
        return batch is END

    def claim_end(self, will_save: bool) -> bool:
        """As `has_ended`, but true only once for each pass."""
        ended = self.has_ended(will_save) and self._end_unclaimed
        self._end_unclaimed = False
        return ended

    def _begin_pass(self) -> Any:
        if self._iterator is not _SPENT:
            self._end_pass()
        self._follow(self._source.open(self._passes))
        batch = next(self._iterator, END)
        if batch is END:
            raise ValueError(
                "The training data is used up. A generator gives one pass only: give an object "
                "whose __iter__ starts anew, or lower the limit of the run."
                if self._passes
                else "The training data is empty: its loader gave no batch."
            )
        return batch

    def _follow(self, batches: Iterator[Any]) -> None:
        source = self._source
        if self._world.peers.size > 1:
            batches = peers.alike(batches, self._world.peers, self._world)
        self._iterator = batches if isinstance(source, ListSource) else self._with_sizes(batches)
        self.length, self.guaranteed = source.length(), source.guaranteed()
        if self._expects_resume and (caution := self._innermost.caution) is not None:
            self._expects_resume = False  # It is said once.
            warn_inexact(*caution)

    def _with_sizes(self, batches: Iterator[Any]) -> Iterator[Any]:
        source = self._source
        for batch in batches:
            self.size = source.size
            yield batch

    def _end_pass(self) -> None:
        self._iterator = _SPENT
        self._leave_leftovers()
        self._passes += 1
        self.position = self.guaranteed = 0

    def _leave_leftovers(self) -> None:
        if self._source is not self._own:
            self._source.close()
            self._source = self._own

    def begin_at(self, passes: int, position: int) -> None:
        """Go to a place that only counters tell, by reading the batches before it."""
        self._rewind()
        self._source.seek(None, midway=False)
        self._passes = passes
        for _ in range(position):
            self.take()

    def close(self) -> None:
        """Let go of the loader's workers. The place can still be saved, and another loaded."""
        self._frozen = self._frozen or self._cursor()
        self._source.close()
        self._iterator = iter(()) if self._iterator is not _SPENT else _SPENT

    # Saving.

    def expect_resume(self) -> None:
        """Take the data's fingerprint, and name what would stand in the way of a resume.

        Call it before anything has changed the data.
        """
        self._expects_resume = True
        source = self._own
        source.fingerprint = source.fingerprint or self._look()
        is_replayed = isinstance(self._innermost, StreamSource) or self.length is None
        has_state = isinstance(self._innermost, StatefulSource) and self._innermost.is_complete
        if is_replayed and not has_state and not source.fingerprint["repeatable"]:
            cause, cure = UNSEEDED_ORDER
            warn_inexact(f"{cause}, so it can only resume at the end of an epoch", cure)

    def _look(self) -> Fingerprint:
        return fingerprint_data(self._loader, self._innermost.copies)

    def _cursor(self) -> _Cursor:
        ahead, source, midway = self.ahead, self._source, self._iterator is not _SPENT
        place = source.place(self.position) if ahead is None else ahead.place
        return self._passes, self.position, midway, self._end_unclaimed, place, ahead, source

    def mark(self) -> None:
        """Have the next fetch note the place and the global random state that it begins with.

        From now on, a fetch that fails on one rank raises on all of them.
        """
        self._marks_next = True
        if self._mark is None and isinstance(self._source, Lockstep):
            self._source.votes = True

    def back_to_mark(self) -> None:
        """After a failed fetch, restore the marked random state and let `state_dict` give the mark.

        No batch may be taken until a state has been loaded.
        """
        if self._marks_next:  # A signal has come before the fetch.
            self._mark, self._marks_next = (self._cursor(), global_snapshot()), False
        assert self._mark is not None
        self._frozen, random = self._mark
        self._globals.restore(random)

    def state_dict(self) -> State:
        """Return the place in the data."""
        passes, position, midway, unclaimed, place, ahead, source = self._frozen or self._cursor()
        return {
            "passes": passes,
            "position": position,
            "midway": midway,
            "end_unclaimed": unclaimed,
            "source": source.state(place, END if ahead is None else ahead.batch),
            "before_next": ahead and ahead.random,
            "fingerprint": self._own.fingerprint,
            "sees_all": self._own.sees_all(),
            "parts": self._parts,
        }

    # Resuming.

    def verify(self, state: State, ranks_before: int, changed: str) -> bool:
        """Return whether the data is a saved state's. Other data is an error, unless adopted."""
        source, state = self._own, format_1.upgrade(state, self._loader)
        saved, is_resized = state["fingerprint"], ranks_before != self._ranks.size
        found = None
        if state.get("parts", 1) != self._parts:  # A part is verified when it is read again.
            if saved is not None and state["sees_all"] and self._whole is not None:
                found = difference(saved, self._whole)
        elif saved is not None and (not is_resized or (state["sees_all"] and source.sees_all())):
            source.fingerprint = source.fingerprint or self._look()
            found = difference(saved, source.fingerprint)
        found = next(filter(None, self._world.exchange("the data of the checkpoint", found)), None)
        if found is not None and changed != "adopt":
            raise ValueError(
                f"The training data is not the checkpoint's: {found}. If the script splits or "
                "generates its data at random, seed that, as in torch.manual_seed(0). Give each "
                f"fold or trial its own out_dir. {_OTHER_WAYS}"
            )
        return found is None

    def load_state_dict(
        self,
        state: State,
        ranks_before: int,
        same_data: bool,
        changed: str = "raise",
        every: Sequence[State] = (),
    ) -> None:
        """Go to a saved place, at any time. With other data, the open pass starts again.

        `every` has the places of all ranks that divided the data, as far as they are known.
        """
        state = format_1.upgrade(state, self._loader)
        with self._globals.preserved():
            found = self._agree(lambda: self._seek(state, ranks_before, same_data, every))
            if found is None and self._is_midway:
                self._follow(self._source.rest_of_pass())
                if state["before_next"] is not None and ranks_before == self._ranks.size:
                    self._globals.restore(state["before_next"])
                    self.has_ended(will_save=True)
                    batch = END if self.ahead is None else self.ahead.batch
                    found = self._agree(lambda: self._source.check(state["source"], batch))
            if found is None:
                return
            self._rewind()
            self._source.seek(None, midway=False)
        cause, cure = found
        if changed != "adopt":
            raise ValueError(
                f"The checkpoint's place in the training data cannot be found: {cause}. {cure} "
                f"{_OTHER_WAYS}"
            )
        if self._world.is_main:
            say(f"The epoch starts again, because {cause}.")

    def _rewind(self) -> None:
        self._leave_leftovers()
        self._iterator, self.ahead, self._frozen = _SPENT, None, None
        self.position = self.guaranteed = 0
        self._end_unclaimed = self._is_midway = self._marks_next = False

    def _seek(
        self, state: State, ranks_before: int, same_data: bool, every: Sequence[State]
    ) -> None:
        self._rewind()
        self._passes, position, midway = state["passes"], state["position"], state["midway"]
        saved, size = state["source"] if same_data else None, self._ranks.size
        is_foreign = state.get("parts", 1) != self._parts or leftovers.is_state(state["source"])
        if saved is not None and is_foreign:
            places = [format_1.upgrade(own, self._loader) for own in every]
            saved = self._take_leftovers(state, places, ranks_before) if midway else None
            position = math.ceil(position * ranks_before / size)
        elif saved is not None and ranks_before != size:
            saved, position = self._source.resized(saved, ranks_before) or (None, 0)
        if saved is None and midway and same_data:
            warn_inexact(
                f"the script sharded its data for {ranks_before} ranks, so the epoch restarts",
                "Let Distribute shard it, or resume on as many ranks.",
            )
        self._is_midway = midway and saved is not None
        self._source.seek(saved, self._is_midway)
        self.position = position if self._is_midway else 0
        self._end_unclaimed = state["end_unclaimed"]

    def _take_leftovers(self, state: State, every: list[State], ranks_before: int) -> State | None:
        """Have the open pass go on as it was divided, if it can. Return the place to seek."""
        saved = state["source"]
        if not (leftovers.is_state(saved) and ranks_before == self._ranks.size):
            saved = leftovers.state_from(every) if len(every) == ranks_before else None
        if saved is None or self._division is None:
            return None
        self._own.seek(None, midway=False)
        rest = leftovers.Leftovers(self._division, self._own, self._ranks, self._innermost)
        self._source = rest if self._ranks.size == 1 else Lockstep(rest, self._ranks, True, True)
        return saved  # type: ignore[no-any-return]

    def _agree(self, attempt: Callable[[], None]) -> tuple[str, str] | None:
        """Return why a rank did not find its place, and the cure, or None if all did."""

        def outcome() -> tuple[str, str] | None:
            try:
                attempt()
            except PlaceNotFound as error:
                return error.args
            return None

        return next(filter(None, self._world.on_each("the place in the data", outcome)), None)
