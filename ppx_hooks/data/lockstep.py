"""Keep several ranks on the same batch: a pass ends, and a fetch fails, on all of them at once."""

import functools
from typing import Any

from ppx_hooks._support.rng import State
from ppx_hooks.batches.splitting import CannotSplitError, take_rows
from ppx_hooks.batches.structure import known_size, map_batch
from ppx_hooks.data.cursor import Cursor, Loaded
from ppx_hooks.data.dealing import rows_for
from ppx_hooks.data.failures import FailedRound, Failure
from ppx_hooks.distributed.topology import Ranks


class Lockstep(Cursor):
    """Runs another cursor on several ranks, with a vote before each batch is handed out.

    A rank that has run out borrows another's batch as a filler, with a size of 0.

    Args:
        cuts_rows: Whether every rank reads each batch, and keeps its own rows of it.

    Attributes:
        votes: Whether there are votes. Data of a known length needs them only to share failures.
    """

    def __init__(self, inner: Cursor, ranks: Ranks, votes: bool, cuts_rows: bool = False) -> None:
        self.inner, self._ranks, self.votes, self._cuts_rows = inner, ranks, votes, cuts_rows
        self.kind, self.is_stream, self.reader = inner.kind, inner.is_stream, inner.reader

    def length(self) -> int | None:
        return self.inner.length()

    def guaranteed(self) -> int:
        return self.inner.guaranteed()

    def sees_all(self) -> bool:
        return self.inner.sees_all()

    def open(self, epoch: int) -> None:
        self.inner.open(epoch)

    def _fetch_own(self) -> Loaded | None:
        return self.inner.fetch()

    def _fetch_rows(self) -> Loaded | None:
        loaded = self._fetch_own()
        if not self._cuts_rows or loaded is None or type(loaded.batch) is Failure:
            return loaded
        return _own_rows(loaded, self._ranks)

    def fetch(self) -> Loaded | None:
        if self._ranks.size == 1:
            return self._fetch_own()
        if not self.votes:
            return self._fetch_rows()
        loaded, error = None, None
        try:
            loaded = self._fetch_rows()
        except BaseException as raised:
            error = raised
        is_real = loaded is not None and loaded.size != 0
        has_failed = loaded is not None and type(loaded.batch) is Failure
        vote = [error is not None, is_real, loaded is None, has_failed]
        errors, real, lacking, failed = self._ranks.tally("a batch", vote).result()
        if errors:
            self._raise(error)
        if not real:
            return None
        if failed:
            return self._share_failures(loaded, has_failed, is_real)
        return self._borrow(loaded) if lacking else loaded

    def _raise(self, error: BaseException | None) -> None:
        causes = self._ranks.exchange("a failed fetch", error and repr(error))
        if error is not None:
            raise error
        rank, cause = next((rank, cause) for rank, cause in enumerate(causes) if cause)
        raise RuntimeError(f"Stopping because rank {rank} failed to load a batch: {cause}")

    def _share_failures(self, loaded: Loaded | None, has_failed: bool, is_real: bool) -> Loaded:
        """Tell all ranks of the batches that have failed to load, and lend fillers for those."""
        own = loaded.batch if loaded and has_failed and is_real else None
        every = self._ranks.exchange("a batch that failed", (own, is_real and not has_failed))
        causes = {rank: cause for rank, (cause, _) in enumerate(every)}
        if not any(has_batch for _, has_batch in every):
            return Loaded(FailedRound(None, causes), 0)
        loaded = self._borrow(None if has_failed else loaded)
        failures = {rank: cause for rank, cause in causes.items() if cause}
        return loaded._replace(batch=FailedRound(loaded.batch, failures))

    def _borrow(self, loaded: Loaded | None) -> Loaded:
        """Give a filler to the ranks that have no batch of their own."""
        lend = loaded and functools.partial(map_batch, loaded.batch, lambda part: part.to("cpu"))
        lent = self._ranks.from_first("a filler", lend or None)
        return loaded or Loaded(lent, 0)

    def place(self, will_save: bool = False) -> Any:
        return self.inner.place(will_save)

    def state(self, place: Any) -> State:
        return self.inner.state(place)

    def seek(self, state: State | None, midway: bool) -> None:
        self.inner.seek(state, midway)

    def resume(self) -> None:
        self.inner.resume()

    def resized(self, state: State, ranks_before: int) -> tuple[State, int] | None:
        return self.inner.resized(state, ranks_before)

    def close(self) -> None:
        self.inner.close()


def _own_rows(loaded: Loaded, ranks: Ranks) -> Loaded:
    """Return this rank's rows of a batch. If it has none, the first row is its filler."""
    try:
        if (size := loaded.size or known_size(loaded.batch)) is None:
            raise CannotSplitError("its parts do not agree on a number of samples")
        rows = rows_for(size, ranks.rank, ranks.size)
        return Loaded(take_rows(loaded.batch, rows or range(1), size), len(rows), loaded.samples)
    except CannotSplitError as error:
        raise ValueError(
            f"With batch='global' each rank takes some rows of a batch, but one cannot be split: "
            f"{error}. Use a map-style dataset in a DataLoader with a batch size, or batch='rank'."
        ) from None
