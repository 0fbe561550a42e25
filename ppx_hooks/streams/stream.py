"""What Shuffle and Pack share: their epoch, their rank's part of the source, and their state."""

import abc
import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from ppx_hooks._support import arguments
from ppx_hooks.data.loaders import has_whole_state
from ppx_hooks.data.ranks import division
from ppx_hooks.streams.source import (
    SourcePass,
    State,
    check_source,
    is_indexed,
    worker_share,
)

S = TypeVar("S", bound="Stream")
_NO_EPOCH = -1


class Stream(IterableDataset[Any]):
    """Reads rows from a source, and holds some of them back in a list."""

    def __init__(self, source: Any) -> None:
        check_source(source)
        self.source = source
        self._rank = 0
        self._first, self._step = 0, 1  # These divide a source that cannot divide itself.
        self._reset(_NO_EPOCH)

    def _reset(self, epoch: int) -> None:
        # The memory is shared, so that `set_epoch` reaches a loader's persistent workers.
        self._epoch = torch.tensor(epoch).share_memory_()
        self._pass = SourcePass(self.source, self._first, self._step)
        self._loaded: State | None = None

    @abc.abstractmethod
    def _rows(self, source: SourcePass, held: list[Any]) -> Iterator[Any]:
        """Yield the rest of a pass. At each yield, `held` has all that was read and not given."""

    @abc.abstractmethod
    def _save_held(self, held: list[Any]) -> Any:
        """Return a copy of what is held back, for the state."""

    @abc.abstractmethod
    def _load_held(self, saved: Any) -> list[Any]:
        """Undo `_save_held`."""

    def __iter__(self) -> Iterator[Any]:
        loaded, self._loaded = self._loaded, None
        if loaded is None or loaded["epoch"] != self.epoch:
            self._pass = self._pass.following()
        elif self._pass.read and tuple(loaded["worker"]) != worker_share():
            raise ValueError(
                "The state is that of worker {} of {}, and this is worker {} of {}. Resume with "
                "the same num_workers.".format(*loaded["worker"], *worker_share())
            )
        return self._rows(self._pass, self._pass.held)

    @property
    def reads_source_again(self) -> bool:
        """Whether a loaded state finds its place only by reading the source from the top."""
        return not (is_indexed(self.source) or has_whole_state(self.source))

    @property
    def epoch(self) -> int:
        """What `set_epoch` was last given, or 0."""
        return max(int(self._epoch), 0)

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next pass is, and tell the source. A run calls this itself."""
        self._epoch.fill_(epoch := arguments.whole("epoch", epoch, least=0))
        if callable(getattr(self.source, "set_epoch", None)):
            self.source.set_epoch(epoch)

    def split_by_rank(self: S, rank: int, size: int) -> S:
        """Return the stream of one of `size` ranks. `Distribute` calls this itself.

        A source that cannot be divided is read by every rank, and each keeps its share of the rows.
        """
        if arguments.whole("rank", rank, least=0) >= arguments.whole("size", size):
            raise ValueError(f"rank must be below size, but they are {rank} and {size}.")
        part = copy.copy(self)
        part._rank = self._rank * size + rank
        ways = division.of(self.source)
        if self._step == 1 and ways is not None and ways.fits(size):
            part.source = ways.part(rank, size)
        else:
            part._first, part._step = self._first + rank * self._step, self._step * size
        part._reset(_NO_EPOCH)
        if int(self._epoch) != _NO_EPOCH:
            part.set_epoch(self.epoch)
        return part

    def state_dict(self) -> State:
        """Return the place in the current pass, with the rows that are held back."""
        return self._loaded or {
            "epoch": self.epoch,
            "worker": worker_share(),
            "source": self._pass.state_dict(),
            "held": self._save_held(self._pass.held),
        }

    def load_state_dict(self, state: State) -> None:
        """Have the next pass give the rest of the saved one, unless it is of another epoch."""
        if state["epoch"] and int(self._epoch) == _NO_EPOCH:
            self.set_epoch(state["epoch"])
        self._pass = SourcePass(self.source, self._first, self._step)
        self._pass.load_state_dict(state["source"])
        self._pass.held, self._loaded = self._load_held(state["held"]), state

    def __getstate__(self) -> State:
        """Leave out an open pass, whose iterator cannot be copied or sent to a worker."""
        if self._loaded is not None:
            return vars(self)
        return vars(self) | {"_pass": self._pass.following()}
