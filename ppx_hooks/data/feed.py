"""The training data as one run of batches, with a place that can be saved.

The feed takes each batch from the cursor of its kind of loader, in `indexed.py`, `stateful.py` or
`replayed.py`. That records its place with `passes.py`, and has `reader.py` run the loader, which
makes the batch in `fetcher.py`.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ppx_hooks._support.console.messages import say, warn_inexact
from ppx_hooks._support.internals import hugging_face
from ppx_hooks._support.rng import GlobalGenerators, State
from ppx_hooks.data import digests, loaders, outline
from ppx_hooks.data.cursor import Cursor, ListCursor, Loaded, Place, PlaceNotFound
from ppx_hooks.data.failures import Failure, Origin, Tolerance
from ppx_hooks.data.fingerprints import Fingerprint, difference, fingerprint_data
from ppx_hooks.data.indexed import IndexedCursor
from ppx_hooks.data.ranks import division, leftovers, lockstep, sharding
from ppx_hooks.data.ranks.shared_stream import SharedStream
from ppx_hooks.data.replayed import CURE, ReplayCursor
from ppx_hooks.data.stateful import stream_cursor
from ppx_hooks.distributed.topology import Ranks

SLOW_RESUME_SECONDS = 60
_OTHER_WAYS = (
    "Or pass changed='adopt' to Checkpoint to start the current epoch again on this data, or "
    "resume='fresh' to set the old run aside and start anew."
)


def choose_cursor(loader: Any, ranks: Ranks, fingerprint: Callable[[], Fingerprint]) -> Cursor:
    """Return the cursor for a loader. All ranks that divide the data call this together."""
    is_alone = ranks.size == 1 and not ranks.global_batch
    if (part := division.own_part(loader, ranks)) is not None:
        return SharedStream(stream_cursor(part), part, ranks, False, parts=ranks.size)
    is_whole = not is_alone and sharding.needs_dividing(loader, ranks, fingerprint)
    if loaders.is_indexed(loader) and (is_alone or loaders.length_of(loader) is not None):
        return IndexedCursor(loader, ranks, bool(is_whole))
    is_list = loaders.is_ready_made(loader) and not loaders.has_state(loader)
    cursor = ListCursor(loader) if is_list else stream_cursor(loader)
    return cursor if is_alone else SharedStream(cursor, loader, ranks, is_whole)


class _Lookahead(NamedTuple):
    """A batch that was fetched early, with the place and the global random state before it."""

    loaded: Loaded
    place: Place
    random: State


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
        # The two differ for the rest of a pass that was divided for another number of ranks.
        self._cursor = self._own = own = choose_cursor(loader, ranks.data, self._look)
        inner = own.inner if isinstance(own, SharedStream) else own
        self._stream = inner if isinstance(inner, ReplayCursor) else None
        waits = self._stream is not None and outline.holds_queue(loader)
        has_states = self._stream is not None or any(own.parts_with_state)
        traits = own.reader is not None, waits, has_states
        self._can_fail, self._waits, self._has_states = map(
            any, zip(*ranks.exchange("the data", traits), strict=True)
        )
        self._ends_epochs, self._saves_failures, self._warns_of_slow_resume = True, False, False
        self._globals = GlobalGenerators()
        self._passes, self._has_read = 0, False
        self._last_length: int | None = None
        self._rewind()
        self.size: int | None = None
        self._origins: list[Origin] | None = None
        self._filler: Any = None
        self.inherited: State | None = None
        self.length = own.length()
        if self.length == 0:
            raise ValueError("The training data has too few batches to give one to every rank.")

    def _rewind(self) -> None:
        """Stand before a pass."""
        if self._cursor is not self._own:
            self._cursor.close()
            self._cursor = self._own
        self.position = 0
        self._guaranteed = 0  # While `position` is below this, another batch is sure to follow.
        self._batches: Iterator[Loaded] | None = None  # The rest of the open pass.
        self._ahead: _Lookahead | None = None
        self._frozen: Place | None = None  # It stands in for a cursor that cannot tell its own.
        self._end_unclaimed = self._is_broken = self.is_before_failure = False

    @property
    def fetching(self) -> bool:
        """Whether the loader is running, so that a signal handler may raise into it."""
        return self._own.reader is not None and bool(self._own.reader.fetching)

    def settings(self) -> dict[str, Any]:
        """Describe the loader, so that a resumed run can tell whether it has changed."""
        kind = "stateful" if self._stream and loaders.has_state(self.loader) else "replayed"
        return {
            "batch size": loaders.batch_size_of(self.loader),
            "data length": loaders.length_of(getattr(self.loader, "dataset", self.loader)),
            "kind of loader": "indexed" if isinstance(self._own, IndexedCursor) else kind,
            "batch": "global" if self._ranks.global_batch else "rank",
        }

    def plan(self, ends_epochs: bool, saves_failures: bool) -> None:
        """Say whether an epoch is a pass, and whether the run is saved if a fetch fails."""
        self._ends_epochs, self._saves_failures = ends_epochs, saves_failures and self._can_fail

    def tolerate(self, tolerance: Tolerance) -> Sequence[Origin]:
        """From now on, give a filler of size 0 for a batch that fails to load.

        Where no rank has a batch to lend, the filler is the last one, or None. The list that is
        returned always holds the origins of the latest update's batches.
        """
        if self._own.reader is not None:
            self._own.reader.tolerance = tolerance
        self._origins = []
        return self._origins

    # Batches.

    def take_update(self, count: int) -> tuple[list[Any], list[int | None]]:
        """Return `count` batches and the samples in each, or fewer if the epoch ends first."""
        may_fail = self._saves_failures and (count > 1 or self._ahead is None)
        before = (self._place(will_save=False), self._globals.capture()) if may_fail else None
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
        ahead, self._ahead = self._ahead, None
        loaded = ahead.loaded if ahead is not None else self._fetch() or self._begin_pass()
        if self._origins is not None:
            loaded = self._note_origin(loaded, self._origins)
        self.position, self.size = self.position + 1, loaded.size
        if self._warns_of_slow_resume:
            self._warn_of_slow_resume()
        return loaded.batch

    def _note_origin(self, loaded: Loaded, origins: list[Origin]) -> Loaded:
        if type(loaded.batch) is Failure:
            loaded = Loaded(None, 0, failures={0: loaded.batch})
        if loaded.failures and loaded.batch is None:
            loaded = loaded._replace(batch=self._filler)
        self._filler = loaded.batch
        samples = [] if loaded.size == 0 and self._can_fail else loaded.samples
        origins.append(Origin(self._passes, self.position, samples, loaded.failures))
        return loaded

    def _fetch(self) -> Loaded | None:
        if self._batches is None:
            return None
        self._has_read = self._is_broken = True
        loaded = next(self._batches, None)
        self._is_broken = False
        return loaded

    def _fetch_on_ranks(self) -> Loaded | None:
        # Passes of a known length need a vote only so that all ranks hear of a failure.
        if self._cursor.ends_alike and not self._saves_failures and self._origins is None:
            return self._cursor.fetch()
        return lockstep.fetch_together(self._cursor, self._ranks)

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
        cursor, world = self._cursor, self._world
        self._batches = iter(cursor.fetch if self._ranks.size == 1 else self._fetch_on_ranks, None)
        if world.peers.size > 1:
            self._batches = lockstep.same_on_peers(self._batches, world.peers, world)
        self.length, self._guaranteed = self._own.length(), cursor.guaranteed()

    def _end_pass(self) -> None:
        self._passes, self._last_length = self._passes + 1, self.position
        self._rewind()

    # The end of a pass.

    def look_ahead(self, will_save: bool, is_last: bool) -> None:
        """After an update, find out whether the pass is over, unless that could do harm.

        A stream is not read for a batch that will not be trained on, nor while it may wait for an
        extension to fill its queue. `claim_late_end` then finds its end.
        """
        if self._stream is not None:
            is_likely_at_end = self.position in (self.length, self._last_length)
            if self._waits or not self._ends_epochs or (is_last and not is_likely_at_end):
                return
        self.has_ended(will_save)

    def has_ended(self, will_save: bool = True) -> bool:
        """Return whether the pass is over, fetching the next batch if that is the only way.

        `will_save` says that a checkpoint is likely before the next batch is taken.
        """
        if self.position < self._guaranteed or self._ahead is not None:
            return False
        if self._batches is None:
            return True
        place, random = self._cursor.place(will_save), self._globals.capture()
        present = self._innermost.present(False, False) if self._saves_failures else dict
        try:
            loaded = self._fetch()
        except BaseException:
            if self._saves_failures:
                self._go_back(self._with_counters(place, present), random)
            raise
        if loaded is None:
            self._end_pass()
            self._end_unclaimed = True
        else:
            self._ahead = _Lookahead(loaded, place, random)
        return loaded is None

    def claim_end(self) -> bool:
        """Return, once for each pass that was found to be over, whether that ends an epoch."""
        has_ended, self._end_unclaimed = self._end_unclaimed, False
        return has_ended and self._ends_epochs

    def claim_late_end(self) -> bool:
        """Before an update, return whether the epoch has ended where `look_ahead` did not look."""
        may_end = self._stream is not None and self._ends_epochs and self.position > 0
        return may_end and self.has_ended() and self.claim_end()

    # Saving.

    def expect_resume(self) -> None:
        """Take the data's fingerprint, before anything has changed the data."""
        self._look()
        self._own.is_saved = True
        self._warns_of_slow_resume = self._world.is_main and self._stream is not None

    def _look(self) -> Fingerprint:
        self._fingerprint = self._fingerprint or fingerprint_data(self.loader)
        return self._fingerprint

    def _warn_of_slow_resume(self) -> None:
        if self._stream is not None and self._stream.replay_seconds() > SLOW_RESUME_SECONDS:
            self._warns_of_slow_resume = False
            cure = "Give the stream, or the source of a Shuffle, state_dict and load_state_dict."
            if any(hugging_face.has_shuffle_buffer(p) for _, p in outline.parts_of(self.loader)):
                cure = "Use ppx.streams.Shuffle in place of its shuffle(), and Pack to pack it."
            elif any(inner.persistent_workers for inner in self._stream.reader.inner_loaders):
                cure += " Until then, persistent_workers=False spares the earlier epochs."
            say(f"A resume would take over a minute by now, since it reads the data again. {cure}")

    def _counters(self) -> State:
        return {
            "passes": self._passes,
            "position": self.position,
            "last_length": self._last_length,
            "midway": self._batches is not None,
            "end_unclaimed": self._end_unclaimed,
        }

    def _place(self, will_save: bool) -> Place:
        ahead = self._ahead
        place = ahead.place if ahead else self._cursor.place(will_save)
        if self._is_broken:
            return self._with_counters(place)
        return self._with_counters(place, self._innermost.present(will_save, ahead is not None))

    @property
    def _innermost(self) -> Cursor:
        """The cursor in use, or that of the stream which it shares with other ranks."""
        return (self._stream if self._cursor is self._own else None) or self._cursor

    def _with_counters(self, place: Place, present: Place = dict) -> Place:
        counters, ahead = self._counters(), self._ahead
        return lambda: (
            counters
            | {
                "cursor": place(),
                "before_next": ahead and ahead.random,
                "next": self._digest_of(ahead),
                "present": present(),
                "fingerprint": self._fingerprint,
                "sees_all": self._own.sees_all,
                "parts": self._own.parts,
                "inherited": self.inherited,
            }
        )

    def _go_back(self, place: Place, random: State) -> None:
        """Let `state_dict` give the place before a failed fetch, until a state is loaded."""
        self._frozen = place
        self._globals.restore(random)
        has_moved = any(parts.may_have_moved() for parts in self._innermost.parts_with_state)
        self.is_before_failure = not (self._has_states and self._world.any("the data", has_moved))
        if not self.is_before_failure and self._world.is_main:
            say(
                "No checkpoint is made here: the fetch may have changed a state of the data that "
                "is too large to copy for each batch. A resume goes on from the latest checkpoint."
            )

    def state_dict(self) -> State:
        """Return the place in the data."""
        return (self._frozen or self._place(will_save=True))()

    def _digest_of(self, ahead: _Lookahead | None) -> digests.Digest | None:
        if ahead is None or self._stream is None or ahead.loaded.has_failed:
            return None
        return digests.digest(ahead.loaded.batch)

    def close(self) -> None:
        """Let go of the loader's workers. The place can still be saved, and another loaded."""
        self._frozen = self._frozen or self._place(will_save=True)
        self._cursor.close()

    def reopen(self) -> None:
        """Go on after `close`. All but an iterator, which keeps its place, need a state too."""
        self._frozen, self.is_before_failure = None, False
        if (
            self._fingerprint is not None and self._stream is None
        ):  # The script may have changed it.
            shuffled = {"outline": self._fingerprint.get("outline")}
            self._fingerprint = fingerprint_data(self.loader) | shuffled
            self.length = loaders.length_of(self.loader) if self._ranks.size == 1 else self.length

    # Resuming.

    def verify(self, state: State, ranks_before: int, changed: str, will_seek: bool = True) -> bool:
        """Return whether the data is a saved state's. Other data is an error, unless adopted."""
        saved, found = state["fingerprint"], None
        if saved and (
            ranks_before == self._ranks.size or (state["sees_all"] and self._own.sees_all)
        ):
            if state["midway"] and will_seek:  # Reading the pass again is the better check.
                saved = saved | {"outline": None}
            found = difference(saved, self._look())
        found = next(filter(None, self._world.exchange("the data of the checkpoint", found)), None)
        if found is not None and changed != "adopt":
            raise ValueError(
                f"The training data is not the checkpoint's: {found}. If the script splits or "
                "generates its data at random, seed that, as in torch.manual_seed(0). Give each "
                f"fold or trial its own out_dir. {_OTHER_WAYS}"
            )
        return found is None

    def begin_at(self, passes: int, position: int = 0) -> None:
        """Go to a place that only counters tell, by reading the batches before it."""
        self._rewind()
        self._cursor.seek(None, midway=False)
        self._passes = passes
        for _ in range(position):
            self.take()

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
        is_resized, has_read = ranks_before != self._ranks.size, self._has_read
        stands_there = same_data and not is_resized and self._stands_at(state)
        if not self._world.any("the place in the data", not stands_there):
            self._frozen, self.is_before_failure = None, False
            return
        seek = functools.partial(self._seek, state, ranks_before, same_data, every)
        exact = state if same_data and not is_resized else None
        with self._globals.preserved():
            missed = self._find(seek, exact)
            if missed and self._world.any(
                "another way", bool(self._stream and self._stream.distrust())
            ):
                missed = self._find(seek, exact)
            if missed is None:
                return
            cause, cure = missed
            if loaders.is_single_pass(self.loader) and has_read:
                raise ValueError(f"The run cannot go back in its data: {cause}. {cure}")
            if changed != "adopt" and not has_read:
                raise ValueError(
                    f"The checkpoint's place in the training data cannot be found: {cause}. {cure} "
                    f"{_OTHER_WAYS}"
                )
            self.begin_at(state["passes"])
        if changed != "adopt":  # What has been read in this process cannot be taken back.
            warn_inexact(f"the epoch starts again, because {cause}", cure)
        elif self._world.is_main:
            say(f"The epoch starts again, because {cause}.")

    def _stands_at(self, state: State) -> bool:
        """Return whether a stream is open at a saved place, so that it need not be read again."""
        if self._stream is None or self._is_broken or self._cursor is not self._own:
            return False
        counters = self._counters() | {"last_length": state["last_length"]}
        is_there = counters.items() <= state.items() and self._stream.stands_at(state["cursor"])
        return is_there and state["next"] in (None, self._digest_of(self._ahead))

    def _find(self, seek: Callable[[], bool], state: State | None) -> tuple[str, str] | None:
        """Seek on all ranks, and fetch again a batch that `state` had fetched early.

        Returns why a rank did not find its place, and the cure, or None if all did.
        """
        midway: list[bool] = []
        if missed := self._on_all_ranks(lambda: midway.append(seek())):
            return missed
        state = state or {}
        if midway[0]:
            self._cursor.resume()
            self._follow_cursor()
            if state.get("before_next") is not None:
                self._globals.restore(state["before_next"])
                self.has_ended()

        def finish() -> None:
            self._check_next(state.get("next") if midway[0] else None)
            if state.get("parts", self._own.parts) == self._own.parts:
                self._innermost.catch_up(state.get("present", {}))

        return self._on_all_ranks(finish)

    def _check_next(self, saved: digests.Digest | None) -> None:
        now = self._digest_of(self._ahead)
        if saved is None or self._stream is None or (now is None and self._ahead is not None):
            return
        if now is None or not self._stream.accepts(saved, now):
            raise PlaceNotFound("the data gave another batch at the saved place", CURE)

    def _seek(
        self, state: State, ranks_before: int, same_data: bool, every: Sequence[State]
    ) -> bool:
        """Bring the cursor to a saved place, and return whether that is within a pass."""
        self._rewind()
        saved, position, midway = None, state["position"], state["midway"]
        if same_data and state["cursor"] is not None:
            saved, position = self._translated(state, ranks_before, every)
        if saved is None and midway and same_data:
            warn_inexact(
                f"the script sharded its data for {ranks_before} ranks, so the epoch restarts",
                "Let Distribute shard it, or resume on as many ranks.",
            )
        midway = bool(midway and saved is not None)
        self._cursor.seek(saved, midway)
        self._passes, self.position = state["passes"], position if midway else 0
        self._end_unclaimed, self._last_length = state["end_unclaimed"], state["last_length"]
        return midway

    def _translated(
        self, state: State, ranks_before: int, every: Sequence[State]
    ) -> tuple[State | None, int]:
        """Return the place to seek and its position, now that the data may be divided otherwise."""
        saved, position, ranks = state["cursor"], state["position"], self._ranks
        if state["parts"] != self._own.parts or leftovers.is_state(saved):
            saved = leftovers.joined(saved, every, ranks_before, ranks) if state["midway"] else None
            if saved is None or (ways := division.of(self.loader)) is None:
                return None, 0
            self._own.seek(None, midway=False)
            self._cursor = leftovers.Leftovers(ways, self._own.reader, ranks)
            return saved, math.ceil(position * ranks_before / ranks.size)
        is_divided_alike = saved.get("global_batch", ranks.global_batch) == ranks.global_batch
        if ranks_before == ranks.size and is_divided_alike:
            return saved, position
        return self._cursor.resized(saved, ranks_before) or (None, 0)

    def _on_all_ranks(self, attempt: Callable[[], None]) -> tuple[str, str] | None:
        def outcome() -> tuple[str, str] | None:
            try:
                attempt()
            except PlaceNotFound as error:
                return error.args
            return None

        return next(filter(None, self._world.on_each("the place in the data", outcome)), None)
