"""The training loader, and how its batches make up iterations and epochs."""

import math
from typing import Any

from ppx_hooks._support.rng import State
from ppx_hooks.data.feed import Feed
from ppx_hooks.data.loaders import check_loader
from ppx_hooks.distributed.topology import Ranks


class TrainingData:
    """What the script has said of its data.

    Attributes:
        loader: None in a hand-written loop that keeps its loader to itself.
        epoch_length: The iterations in an epoch, if the script has fixed them.
        accumulate: The batches in an iteration. It may change during the run.
        extra_iterations: What the current epoch has more than usual, because `accumulate` has
            changed within it. It may be negative.
        feed: The place in the data, from the start of the run on.
    """

    def __init__(self, epoch_length: int | None) -> None:
        self.loader: Any = None
        self.epoch_length, self.accumulate = epoch_length, 1
        self._first_accumulate, self.extra_iterations = 1, 0
        self.feed: Feed | None = None

    def use(self, loader: Any, epoch_length: int | None, accumulate: int) -> None:
        """Take the training loader."""
        check_loader("The training loader", loader)
        self.loader, self.epoch_length, self.accumulate = loader, epoch_length, accumulate
        self._first_accumulate = accumulate

    def set_accumulate(self, accumulate: int, done: int) -> None:
        """Change the batches in an iteration, after `done` iterations of the current epoch."""
        self.accumulate, self.extra_iterations = accumulate, 0
        if done and self.feed is not None and (length := self.feed.length) is not None:
            left = math.ceil((length - self.feed.position) / accumulate)
            self.extra_iterations = done + left - math.ceil(length / accumulate)

    def changed_accumulation(self) -> list[int] | None:
        """Return what `set_accumulate` has made of the script's setting, if that is any other."""
        now = [self.accumulate, self.extra_iterations]
        return None if now == [self._first_accumulate, 0] else now

    def restore_accumulation(self, changed: list[int] | None) -> None:
        """Go back to what `changed_accumulation` gave."""
        self.accumulate, self.extra_iterations = changed or (self._first_accumulate, 0)

    def open(self, ranks: Ranks, is_saved: bool) -> None:
        """Make the feed, which divides the data within the data-parallel group."""
        if self.feed is not None and self.feed.loader is self.loader:
            self.feed.reopen()  # A stream that this process has read goes on where it stands.
        elif self.loader is not None:
            self.feed = Feed(self.loader, ranks)
            if is_saved:
                self.feed.expect_resume()

    def go_to(self, place: State, *how: Any) -> None:
        """Go to a saved place in the data. `how` has the arguments of `Feed.load_state_dict`."""
        assert self.feed is not None
        if place["inherited"] is not None:
            from ppx_hooks.migrations.inheritance import take_up

            place = take_up(place, self.loader, is_first=self.feed.inherited is None)
        self.feed.inherited = place["inherited"]
        self.feed.load_state_dict(place, *how)

    def comparable(
        self, before: State, ranks_before: int, ranks: Ranks
    ) -> tuple[State, str | None]:
        """Return the saved settings that must still hold, and a note if the global batch differs.

        On another number of ranks, a script may make up for that with `accumulate`.
        """
        now = self.settings()
        if not (before and now):
            return before, None
        old, new = _global_batch(before, ranks_before), _global_batch(now, ranks.size)
        is_divided_alike = before.get("batch", "rank") == now["batch"]
        if ranks_before == ranks.size and is_divided_alike:
            return before, None
        free = ("data length", "accumulate", "batch")  # A shard's length changes with the ranks.
        kept = {key: value for key, value in before.items() if key not in free}
        if old == new:
            return kept, None
        unit = "samples" if now["batch size"] else "batches"
        return kept, (
            f"The global batch changes from {old} to {new} {unit}, since the checkpoint was made "
            f"on {ranks_before} rank(s) and this run has {ranks.size}. To keep it, adjust "
            "accumulate, or use Distribute(batch='global') from the start."
        )

    def close(self) -> None:
        """Let go of the loader's workers."""
        if self.feed is not None:
            self.feed.close()

    @property
    def iters_per_epoch(self) -> int | None:
        """The length of an epoch in iterations. None if the data does not tell."""
        if self.epoch_length is not None or self.feed is None or self.feed.length is None:
            return self.epoch_length
        return math.ceil(self.feed.length / self.accumulate) + self.extra_iterations

    def settings(self) -> dict[str, Any]:
        """Describe the data, so that a resumed run can tell whether it has changed."""
        if self.feed is None:
            return {}
        return {**self.feed.settings(), "accumulate": self._first_accumulate}


def _global_batch(settings: State, ranks: int) -> int:
    """Return the samples of one update, or its batches if the loader does not tell their size."""
    batches = settings.get("accumulate", 1) * (1 if settings.get("batch") == "global" else ranks)
    return int(batches * (settings.get("batch size") or 1))
