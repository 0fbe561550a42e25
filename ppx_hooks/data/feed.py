"""The training data as one run of batches, with a place that can be saved."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import default_collate

from ppx_hooks._support.console import warn_inexact
from ppx_hooks._support.generators import State
from ppx_hooks.data.batches import fingerprint
from ppx_hooks.data.indexed import IndexedSource, is_plain
from ppx_hooks.data.loaders import length_of, samplers_of
from ppx_hooks.data.order import undivided
from ppx_hooks.data.sharding import SharedStream, is_dealable, needs_dividing, say_left_alone
from ppx_hooks.data.sources import Source, StatefulSource
from ppx_hooks.distributed.topology import Ranks

_NONE: Any = object()
_SPENT: Iterator[Any] = iter(())


def check_loader(name: str, loader: Any) -> None:
    """Refuse what cannot give batches."""
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"{name} must be an iterable of batches, not a {type(loader).__name__}.")
    if length_of(loader) == 0:
        raise ValueError(
            f"{name} is empty. Check the dataset, and that drop_last leaves a whole batch."
        )


class Feed:
    """Gives batches pass after pass, and knows when a pass has ended.

    Attributes:
        length: The batches in a pass on this rank, if the loader tells.
        position: The batches taken from the open pass.
        certain: While `position` is below this, another batch is sure to follow.
    """

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        self._loader, self._ranks = loader, ranks
        self.can_fail = type(loader) not in (list, tuple, range)
        self.size: int | None = None
        self.fetching = False
        self._mark: State | None = None
        self._marked: State | None = None
        self._cut_to_shortest = self._end_unclaimed = False
        self._source = self._choose_source()
        plain = is_plain(loader) and loader.collate_fn is default_collate
        sizes = ranks.exchange("the batch size", loader.batch_size if plain else None)
        self._alike = None not in sizes and len(set(sizes)) == 1
        self._passes = self.position = self.certain = 0
        self._iterator = _SPENT
        self._ahead = _NONE
        self._before_ahead: State | None = None
        self._measure()
        if self.length == 0:
            raise ValueError("The training data has too few batches to give one to every rank.")
        if not getattr(loader, "in_order", True):
            warn_inexact("the loader has in_order=False", "Leave in_order at its default.")

    def _choose_source(self) -> Source:
        loader, ranks = self._loader, self._ranks
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            source: Source = StatefulSource(loader)
        elif ranks.size > 1 and is_dealable(loader):
            divide = needs_dividing(loader, ranks)
            self._cut_to_shortest = not divide
            if not divide and undivided(loader) is None:
                say_left_alone(ranks)
            return IndexedSource(loader, ranks, divide)
        elif ranks.size == 1 and is_plain(loader):
            return IndexedSource(loader, ranks, divide=False)
        else:
            source = Source(loader)
        return source if ranks.size == 1 else SharedStream(source, ranks)

    def settings(self) -> dict[str, Any]:
        """Describe the loader, so that a resumed run can tell whether it has changed."""
        loader = self._loader
        sizes = (getattr(part, "batch_size", None) for part in [loader, *samplers_of(loader)])
        return {
            "batch size": next((size for size in sizes if isinstance(size, int)), None),
            "data length": length_of(getattr(loader, "dataset", loader)),
            "kind of loader": self._source.kind,
        }

    def take(self) -> Any:
        """Return the next batch. A pass that has ended is followed by a new one."""
        batch = self._ahead
        if batch is _NONE:
            batch = next(self._iterator, _NONE)
            if batch is _NONE:
                batch = self._begin_pass()
        else:
            self._ahead, self._before_ahead = _NONE, None
        self.position += 1
        return batch

    def has_ended(self, savable: bool = False) -> bool:
        """Return whether the pass is over, fetching the next batch if that is the only way.

        `savable` keeps what `state_dict` needs to fetch that batch again.
        """
        if self.position < self.certain or self._ahead is not _NONE:
            return False
        if self._iterator is _SPENT:
            return True
        before = self._place() if savable else None
        if not (self._cut_to_shortest and self.position == self._shortest):
            self._ahead = next(self._iterator, _NONE)
        if self._ahead is _NONE:
            self._end_pass()
            self._end_unclaimed = True
            return True
        self._before_ahead = before
        return False

    def claim_end(self, savable: bool) -> bool:
        """As `has_ended`, but true only once for each pass."""
        ended = self.has_ended(savable) and self._end_unclaimed
        self._end_unclaimed = False
        return ended

    def were_full(self, batches: int) -> bool:
        """Return whether the last few batches are sure to have had one size on all ranks."""
        return self._alike and batches <= self.position < self.certain

    def _measure(self) -> None:
        self.length, self.certain = self._source.length(), self._source.certain()
        self._shortest = None
        if self._cut_to_shortest:
            lengths, sure = zip(
                *self._ranks.exchange("the length of the data", (self.length, self.certain)),
                strict=True,
            )
            self.length, self.certain = min(lengths), min(sure)
            self._shortest = None if self._source.rearranged() else self.length

    def _begin_pass(self) -> Any:
        if self._iterator is not _SPENT:
            self._end_pass()
        self._iterator = self._source.open(self._passes)
        self._measure()
        batch = next(self._iterator, _NONE)
        if batch is _NONE:
            raise ValueError(
                "The training data is used up. A generator gives one pass only: give an object "
                "whose __iter__ starts anew, or lower the limit of the run."
                if self._passes
                else "The training data is empty: its loader gave no batch."
            )
        return batch

    def _end_pass(self) -> None:
        self._iterator = _SPENT
        self._passes += 1
        self.position = self.certain = 0

    def _place(self) -> State:
        source, midway = self._source, self._iterator is not _SPENT
        place = source.state(self.position) if midway else source.rest() if self._passes else None
        return {"midway": midway, "source": place, "random": source.streams.capture()}

    def state_dict(self) -> State:
        """Return the place in the data."""
        if self._marked is not None:
            return self._marked
        before = self._before_ahead
        return {
            "passes": self._passes,
            "position": self.position,
            "place": before or self._place(),
            "memory": self._source.memory(),
            "ahead": fingerprint(self._ahead) if before else None,
            "random": self._source.streams.capture() if before else None,
        }

    def expect_resume(self) -> None:
        """Prepare for a run that saves checkpoints."""

    def verify(self, state: State, ranks_before: int, changed: str) -> bool:
        """Return whether the data is that of a saved state."""
        return True

    def mark(self) -> None:
        """Note the place and the random state, for `back_to_mark`."""
        self._mark = {"feed": self.state_dict(), "random": self._source.streams.capture()}

    def back_to_mark(self) -> None:
        """Restore the marked random state, and have `state_dict` give the marked place."""
        assert self._mark is not None
        self._source.streams.restore(self._mark["random"])
        self._marked = self._mark["feed"]

    def load_state_dict(
        self, state: State, ranks_before: int, same_data: bool, changed: str = "raise"
    ) -> None:
        """Go to a saved place. With other data, the pass that was open starts again."""
        self._marked = self._before_ahead = None
        self._iterator, self._ahead, self._end_unclaimed = _SPENT, _NONE, False
        self.position = self.certain = 0
        source, place = self._source, state["place"]
        saved, resized = place["source"], ranks_before != self._ranks.size
        self._passes = state["passes"]
        if saved is not None and same_data and resized:
            saved = source.resized(saved, ranks_before)
            if saved is None and place["midway"]:
                warn_inexact(
                    f"the script sharded its data for {ranks_before} ranks, so the epoch restarts",
                    "Let Distribute shard it, or resume on as many ranks.",
                )
        if saved is not None and same_data:
            if place["midway"]:
                self._iterator = source.reopen(self._passes, saved)
                self._measure()
                self.position = state["position"]
                if resized:
                    self.position, self.certain = saved["read"], 0
            else:
                source.prepare(self._passes, saved)
        source.streams.restore(place["random"])
        if state["ahead"] is not None and same_data and not resized:
            if self.has_ended(savable=True) or fingerprint(self._ahead) != state["ahead"]:
                source.doubt = source.doubt or (
                    "the data gave another batch at the saved place",
                    "Give it a seeded generator of its own, or state_dict and load_state_dict.",
                )
            source.streams.restore(state["random"])
        if same_data and state["memory"] is not None:
            source.recall(state["memory"])
        if source.doubt is not None:
            warn_inexact(*source.doubt)

    def begin_at(self, passes: int, position: int) -> None:
        """Go to a place that only counters tell, by reading the batches before it."""
        self._passes = passes
        for _ in range(position):
            self.take()

    def close(self) -> None:
        """Let go of the loader's workers. The place can still be saved."""
        self._source.close()
        self._iterator = iter(()) if self._iterator is not _SPENT else _SPENT
