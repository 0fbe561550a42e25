"""The training data as one run of batches, with a place that can be saved.

A batch is made in `fetcher.py`. `reader.py` hands it to the cursor of its kind of loader, which
records the place. This feed takes it from there, and the manager's loop gives it to the step.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ppx_hooks._support.console.messages import say, warn_inexact
from ppx_hooks._support.internals import hugging_face
from ppx_hooks._support.rng import GlobalGenerators, State
from ppx_hooks.data import digests, division, leftovers, loaders, outline, peers
from ppx_hooks.data.choice import choose
from ppx_hooks.data.cursor import Cursor, Loaded, PlaceNotFound
from ppx_hooks.data.failures import FailedRound, Failure, Failures, Origin, Tolerance
from ppx_hooks.data.fingerprints import Fingerprint, difference, fingerprint_data
from ppx_hooks.data.lockstep import Lockstep
from ppx_hooks.data.replayed import CURE, ReplayCursor
from ppx_hooks.distributed.topology import Ranks

SLOW_RESUME_SECONDS = 60
_NO_FAILURES: Failures = {}
_OTHER_WAYS = (
    "Or pass changed='adopt' to Checkpoint to start the current epoch again on this data, or "
    "resume='fresh' to set the old run aside and start anew."
)


class _Lookahead(NamedTuple):
    """A batch that was fetched early, with the place and the global random state before it."""

    loaded: Loaded
    place: Any
    random: State


class _Point(NamedTuple):
    """Where a feed stands. `place` is that of `cursor`, before any batch that is `ahead`."""

    passes: int
    position: int
    last_length: int | None
    midway: bool
    end_unclaimed: bool
    cursor: Cursor
    place: Any
    ahead: _Lookahead | None


class Feed:
    """Gives batches pass after pass, and knows when a pass has ended.

    On several ranks, all make the same calls in the same order, except of `state_dict`.

    Attributes:
        length: The batches in a pass on this rank, if the loader tells.
        position: The batches taken from the open pass.
        size: The samples that the loader collated for the batch last taken. It is None if that
            cannot be known, and 0 for a filler on a rank that has run out.
        is_before_failure: Whether a fetch has failed, and `state_dict` gives the place before it.
        inherited: What a migration has left for every later checkpoint to carry.
    """

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        self.loader, self._world, self._ranks = loader, ranks, ranks.data
        self._fingerprint: Fingerprint | None = None
        self._own, self._inner, self._parts = choose(loader, ranks.data, self._look)
        self._cursor = self._own  # They differ for the rest of a pass that was divided otherwise.
        self.is_stream = self._own.is_stream
        # Until a state is asked for, a stream whose first batch draws nothing is taken not to draw.
        self._inner.logs_draws = not self.is_stream
        own = not loaders.is_ready_made(loader), self.is_stream and outline.holds_queue(loader)
        self._can_fail, self._waits = map(any, zip(*ranks.exchange("the data", own), strict=True))
        self._globals = GlobalGenerators()
        self._passes = self.position = self.guaranteed = 0
        self.size: int | None = None
        self.ahead: _Lookahead | None = None
        self._batches: Iterator[Loaded] | None = None  # The rest of the open pass.
        self._end_unclaimed = self._has_read = self._is_broken = self.is_before_failure = False
        self._ends_epochs, self._saves_failures = True, False
        self._warns_of_slow_resume = False
        self._frozen: _Point | None = None
        self._origins: list[Origin] | None = None
        self._filler: Any = None
        self._last_length: int | None = None
        self.inherited: State | None = None
        self.length = self._own.length()
        if self.length == 0:
            raise ValueError("The training data has too few batches to give one to every rank.")

    @property
    def fetching(self) -> bool:
        """Whether the loader is running, so that a signal handler may raise into it."""
        return self._inner.reader is not None and bool(self._inner.reader.fetching)

    def settings(self) -> dict[str, Any]:
        """Describe the loader, so that a resumed run can tell whether it has changed."""
        return {
            "batch size": loaders.batch_size_of(self.loader),
            "data length": loaders.length_of(getattr(self.loader, "dataset", self.loader)),
            "kind of loader": self._own.kind,
            "batch": "global" if self._ranks.global_batch else "rank",
        }

    # Batches.

    def plan(self, ends_epochs: bool, saves_failures: bool) -> None:
        """Say whether an epoch is a pass, and whether the run is saved if a fetch fails."""
        self._ends_epochs, self._saves_failures = ends_epochs, saves_failures and self._can_fail
        if self._saves_failures and isinstance(self._own, Lockstep):
            self._own.votes = True

    def take_update(self, count: int) -> tuple[list[Any], list[int | None]]:
        """Return `count` batches and the samples in each, or fewer if the epoch ends first."""
        may_fail = self._saves_failures and (count > 1 or self.ahead is None)
        before = (self._point(will_save=False), self._globals.capture()) if may_fail else None
        if self._origins is not None:
            self._origins.clear()
        try:
            batches, sizes = [self.take()], [self.size]
            while len(batches) < count and not (self._ends_epochs and self.has_ended(False)):
                batches.append(self.take())
                sizes.append(self.size)
        except BaseException:
            if before is not None:
                self._go_back(*before)
            raise
        return batches, sizes

    def take(self) -> Any:
        """Return the next batch. A pass that has ended is followed by a new one."""
        ahead, self.ahead = self.ahead, None
        loaded = ahead.loaded if ahead is not None else self._fetch() or self._begin_pass()
        self.position, self.size = self.position + 1, loaded.size
        if self._warns_of_slow_resume:
            self._warn_of_slow_resume()
        return loaded.batch if self._origins is None else self._note_origin(loaded, self._origins)

    def look_ahead(self, will_save: bool, is_last: bool) -> None:
        """After an update, find out whether the pass is over, unless that could do harm.

        A stream is not read for a batch that will not be trained on, nor while it may wait for an
        extension to fill its queue. `claim_late_end` then finds its end.
        """
        if self.is_stream:
            is_likely_at_end = self.position in (self.length, self._last_length)
            if self._waits or not self._ends_epochs or (is_last and not is_likely_at_end):
                return
        self.has_ended(will_save)

    def has_ended(self, will_save: bool = True) -> bool:
        """Return whether the pass is over, fetching the next batch if that is the only way.

        `will_save` says that a checkpoint is likely before the next batch is taken.
        """
        if self.position < self.guaranteed or self.ahead is not None:
            return False
        if self._batches is None:
            return True
        point, is_needed = self._point(will_save), self._inner.logs_draws or self._saves_failures
        random = self._globals.capture() if is_needed else {}
        try:
            loaded = self._fetch()
        except BaseException:
            if self._saves_failures:
                self._go_back(point, random)
            raise
        if loaded is None:
            self._end_pass()
            self._end_unclaimed = True
        else:
            self.ahead = _Lookahead(loaded, point.place, random)
        return loaded is None

    def claim_end(self) -> bool:
        """Return, once for each pass that was found to be over, whether that ends an epoch."""
        has_ended, self._end_unclaimed = self._end_unclaimed, False
        return has_ended and self._ends_epochs

    def claim_late_end(self) -> bool:
        """Before an update, return whether the epoch has ended where `look_ahead` did not look."""
        may_end = self.is_stream and self._ends_epochs and self.position > 0
        return may_end and self.has_ended() and self.claim_end()

    def _go_back(self, point: _Point, random: State) -> None:
        """Let `state_dict` give the place before a failed fetch, until a state is loaded."""
        self._frozen, self.is_before_failure = point, True
        self._globals.restore(random)

    def _fetch(self) -> Loaded | None:
        if self._batches is None:
            return None
        self._has_read = self._is_broken = True
        loaded = next(self._batches, None)
        self._is_broken = False
        return loaded

    def _begin_pass(self) -> Loaded:
        if self._batches is not None:
            self._end_pass()
        self._cursor.open(self._passes)
        self._follow_cursor()
        if (loaded := self._fetch()) is None:
            raise ValueError(
                "The training data is used up. A generator gives one pass only: give an object "
                "whose __iter__ starts anew, or lower the limit of the run."
                if self._passes
                else "The training data is empty: its loader gave no batch."
            )
        return loaded

    def _follow_cursor(self) -> None:
        cursor = self._cursor
        self._batches = iter(cursor.fetch, None)
        if self._world.peers.size > 1:
            self._batches = peers.alike(self._batches, self._world.peers, self._world)
        self.length, self.guaranteed = cursor.length(), cursor.guaranteed()

    def _end_pass(self) -> None:
        self._batches = None
        self._leave_leftovers()
        self._passes, self._last_length = self._passes + 1, self.position
        self.position = self.guaranteed = 0

    def _leave_leftovers(self) -> None:
        if self._cursor is not self._own:
            self._cursor.close()
            self._cursor = self._own

    def begin_at(self, passes: int, position: int) -> None:
        """Go to a place that only counters tell, by reading the batches before it."""
        self._rewind()
        self._cursor.seek(None, midway=False)
        self._passes = passes
        for _ in range(position):
            self.take()

    def close(self) -> None:
        """Let go of the loader's workers. The place can still be saved, and another loaded."""
        self._frozen = self._frozen or self._point(will_save=True)
        self._cursor.close()

    def reopen(self) -> None:
        """Go on after `close`. All but an iterator, which keeps its place, need a state too."""
        self._frozen, self.is_before_failure = None, False
        if self._fingerprint is not None and not self.is_stream:  # The script may have changed it.
            shuffled = {"outline": self._fingerprint.get("outline")}
            self._fingerprint = fingerprint_data(self.loader) | shuffled
            self.length = loaders.length_of(self.loader) if self._ranks.size == 1 else self.length

    # Batches that fail to load.

    def tolerate(self, tolerance: Tolerance) -> Sequence[Origin]:
        """From now on, give a filler of size 0 for a batch that fails to load.

        Where no rank has a batch to lend, the filler is the last one, or None. The list that is
        returned always holds the origins of the latest update's batches.
        """
        if self._inner.reader is not None:
            self._inner.reader.tolerance = tolerance
        self._origins = []
        return self._origins

    def _note_origin(self, loaded: Loaded, origins: list[Origin]) -> Any:
        batch, failures = loaded.batch, _NO_FAILURES
        if type(batch) is FailedRound:
            batch, failures = batch
        elif type(batch) is Failure:
            batch, failures, self.size = None, {0: batch}, 0
        self._filler = batch = self._filler if failures and batch is None else batch
        samples = [] if self.size == 0 and self._inner.reader is not None else loaded.samples
        origins.append(Origin(self._passes, self.position - 1, samples, failures))
        return batch

    # Saving.

    def expect_resume(self) -> None:
        """Take the data's fingerprint, before anything has changed the data."""
        self._look()
        self._inner.is_saved = self._inner.logs_draws = True
        self._warns_of_slow_resume = self._world.is_main and isinstance(self._inner, ReplayCursor)

    def _look(self) -> Fingerprint:
        self._fingerprint = self._fingerprint or fingerprint_data(self.loader)
        return self._fingerprint

    def _warn_of_slow_resume(self) -> None:
        assert isinstance(self._inner, ReplayCursor)
        if self._inner.replay_seconds > SLOW_RESUME_SECONDS:
            self._warns_of_slow_resume = False
            cure = "Give the stream, or the source of a Shuffle, state_dict and load_state_dict."
            if any(hugging_face.has_shuffle_buffer(p) for _, p in outline.parts_of(self.loader)):
                cure = "Use ppx.streams.Shuffle in place of its shuffle(), and Pack to pack it."
            elif any(inner.persistent_workers for inner in self._inner.reader.inner_loaders):
                cure += " Until then, persistent_workers=False spares the earlier epochs."
            say(f"A resume would take over a minute by now, since it reads the data again. {cure}")

    def _point(self, will_save: bool) -> _Point:
        ahead, cursor, midway = self.ahead, self._cursor, self._batches is not None
        place = cursor.place(will_save) if ahead is None else ahead.place
        counters = self._passes, self.position, self._last_length
        return _Point(*counters, midway, self._end_unclaimed, cursor, place, ahead)

    def state_dict(self) -> State:
        """Return the place in the data."""
        self._inner.logs_draws = True
        point = self._frozen or self._point(will_save=True)
        return {
            "passes": point.passes,
            "position": point.position,
            "last_length": point.last_length,
            "midway": point.midway,
            "end_unclaimed": point.end_unclaimed,
            "cursor": point.cursor.state(point.place),
            "before_next": point.ahead and point.ahead.random,
            "next": self._digest_of(point.ahead),
            "fingerprint": self._fingerprint,
            "sees_all": self._own.sees_all(),
            "parts": self._parts,
            "inherited": self.inherited,
        }

    def _digest_of(self, ahead: _Lookahead | None) -> digests.Digest | None:
        if (
            ahead is None
            or not self.is_stream
            or type(ahead.loaded.batch) in (Failure, FailedRound)
        ):
            return None
        return digests.digest(ahead.loaded.batch)

    # Resuming.

    def verify(self, state: State, ranks_before: int, changed: str, will_seek: bool = True) -> bool:
        """Return whether the data is a saved state's. Other data is an error, unless adopted."""
        saved, found = state["fingerprint"], None
        if saved is not None and (ranks_before == self._ranks.size or state["sees_all"]):
            if state["midway"] and will_seek:  # Reading the pass again is the better check.
                saved = saved | {"outline": None}
            may_compare = ranks_before == self._ranks.size or self._own.sees_all()
            found = difference(saved, self._look()) if may_compare else None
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
        self._inner.logs_draws = True
        is_resized, has_read = ranks_before != self._ranks.size, self._has_read
        stands_there = same_data and not is_resized and self._stands_at(state)
        if all(self._world.exchange("the place in the data", stands_there)):
            self._frozen, self.is_before_failure = None, False
            return
        seek = functools.partial(self._seek, state, ranks_before, same_data, every)
        with self._globals.preserved():
            found = self._find(seek, None if is_resized else state)
            if found is not None and self._world.any("another way", self._inner.distrust()):
                found = self._find(seek, None if is_resized else state)
            if found is None:
                return
            cause, cure = found
            if loaders.is_single_pass(self.loader) and has_read:
                raise ValueError(f"The run cannot go back in its data: {cause}. {cure}")
            if changed != "adopt" and not has_read:
                raise ValueError(
                    f"The checkpoint's place in the training data cannot be found: {cause}. {cure} "
                    f"{_OTHER_WAYS}"
                )
            self._rewind()
            self._cursor.seek(None, midway=False)
        if changed != "adopt":  # What has been read in this process cannot be taken back.
            warn_inexact(f"the epoch starts again, because {cause}", cure)
        elif self._world.is_main:
            say(f"The epoch starts again, because {cause}.")

    def _stands_at(self, state: State) -> bool:
        """Return whether a stream is open at a saved place, so that it need not be read again."""
        reader = self._inner.reader
        if (
            not (self.is_stream and reader.is_open)
            or self._is_broken
            or self._cursor is not self._own
        ):
            return False
        own = self._passes, self.position, self._batches is not None, self._end_unclaimed
        if own != tuple(state[key] for key in ("passes", "position", "midway", "end_unclaimed")):
            return False
        assert isinstance(self._inner, ReplayCursor)
        noted = (state["cursor"].get("current") or {}).get("evidence") or {}
        is_same = noted.items() <= (self._inner.passes.record.evidence or {}).items()
        return is_same and state["next"] in (None, self._digest_of(self.ahead))

    def _rewind(self) -> None:
        self._leave_leftovers()
        self._batches = self.ahead = self._frozen = None
        self.position = self.guaranteed = 0
        self._end_unclaimed = self.is_before_failure = self._is_broken = False

    def _find(self, seek: Callable[[], bool], state: State | None) -> tuple[str, str] | None:
        """Seek on all ranks, and fetch again a batch that `state` had fetched early.

        Returns why a rank did not find its place, and the cure, or None if all did.
        """
        midway: list[bool] = []
        found = self._agree(lambda: midway.append(seek()))
        if found is not None or not midway[0]:
            return found
        self._cursor.resume()
        self._follow_cursor()
        if state is None or state["before_next"] is None:
            return None
        self._globals.restore(state["before_next"])
        self.has_ended()
        return self._agree(lambda: self._check_next(state["next"]))

    def _check_next(self, saved: digests.Digest | None) -> None:
        now = self._digest_of(self.ahead)
        if saved is None or (now is None and self.ahead is not None):
            return
        if now is None or not self._inner.accepts(saved, now):
            raise PlaceNotFound("the data gave another batch at the saved place", CURE)

    def _seek(
        self, state: State, ranks_before: int, same_data: bool, every: Sequence[State]
    ) -> bool:
        """Bring the cursor to a saved place, and return whether that is within a pass."""
        self._rewind()
        self._passes, position, midway = state["passes"], state["position"], state["midway"]
        saved, size = state["cursor"] if same_data else None, self._ranks.size
        if saved is not None and (state["parts"] != self._parts or leftovers.is_state(saved)):
            saved = self._take_leftovers(saved, every, ranks_before) if midway else None
            position = math.ceil(position * ranks_before / size)
        elif saved is not None and (ranks_before != size or self._is_divided_anew(saved)):
            saved, position = self._cursor.resized(saved, ranks_before) or (None, 0)
        if saved is None and midway and same_data:
            warn_inexact(
                f"the script sharded its data for {ranks_before} ranks, so the epoch restarts",
                "Let Distribute shard it, or resume on as many ranks.",
            )
        midway = midway and saved is not None
        self._cursor.seek(saved, midway)
        self.position = position if midway else 0
        self._end_unclaimed, self._last_length = state["end_unclaimed"], state["last_length"]
        return bool(midway)

    def _is_divided_anew(self, saved: State) -> bool:
        return bool(saved.get("global_batch", self._ranks.global_batch) != self._ranks.global_batch)

    def _take_leftovers(
        self, own: State, every: Sequence[State], ranks_before: int
    ) -> State | None:
        """Have the open pass go on as it was divided, if it can. Return the place to seek."""
        ranks, ways = self._ranks, division.of(self.loader)
        saved: State | None = own
        if not (leftovers.is_state(own) and ranks_before == ranks.size):
            saved = leftovers.state_from(every) if len(every) == ranks_before else None
        if saved is None or ways is None:
            return None
        self._own.seek(None, midway=False)
        rest = leftovers.Leftovers(ways, self._own, ranks)
        self._cursor = Lockstep(rest, ranks, votes=True)
        return saved

    def _agree(self, attempt: Callable[[], None]) -> tuple[str, str] | None:
        def outcome() -> tuple[str, str] | None:
            try:
                attempt()
            except PlaceNotFound as error:
                return error.args
            return None

        return next(filter(None, self._world.on_each("the place in the data", outcome)), None)
