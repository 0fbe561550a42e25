"""One pass over the source of a stream, which can be saved and continued at any row."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ppx_hooks._support.internals.hugging_face import forget_loaded_states
from ppx_hooks.data.loaders import has_whole_state

State = dict[str, Any]
END: Any = object()


def check_source(source: Any) -> None:
    """Refuse what gives no rows."""
    if isinstance(source, Mapping | str) or not (
        isinstance(source, Iterable) or is_indexed(source)
    ):
        raise TypeError(
            f"The source must be an iterable of rows or a dataset, not a {type(source).__name__}. "
            "Of several splits, choose one, as in load_dataset(..., split='train')."
        )


def is_indexed(source: Any) -> bool:
    kind = type(source)
    is_stream = isinstance(source, IterableDataset)
    return not is_stream and hasattr(kind, "__len__") and hasattr(kind, "__getitem__")


def worker_share() -> tuple[int, int]:
    """Return the number of this process among the loader's workers, and how many there are."""
    worker = get_worker_info()
    return (0, 1) if worker is None else (worker.id, worker.num_workers)


class SourcePass:
    """Reads every `step`-th row of a source, from row `first` on.

    Attributes:
        read: The rows that it has given.
        ended: Whether it has found the end of the source.
        held: What the stream has made of those rows, and has not given yet.
    """

    def __init__(self, source: Any, first: int, step: int) -> None:
        self._source, self._first, self._step = source, first, step
        self._has_state = has_whole_state(source)
        self.read, self.ended = 0, False
        self.held: list[Any] = []
        self._iterator: Iterator[Any] | None = None
        self._loaded: State | None = None

    def next(self) -> Any:
        """Return the next row, or `END`."""
        if self.ended:
            return END
        if self._iterator is None:
            self._iterator = self._open()
        row = next(self._iterator, END)
        if self._loaded is not None:
            self._loaded = None
            forget_loaded_states([self._source])
        if row is END:
            self.ended = True
        else:
            self.read += 1
        return row

    def _open(self) -> Iterator[Any]:
        source, first, step = self._source, self._first, self._step
        worker, workers = worker_share()
        if is_indexed(source):
            indices = range(len(source))[first::step][worker::workers]
            return map(source.__getitem__, indices[self.read :])
        if workers > 1 and not isinstance(source, IterableDataset):
            raise TypeError(
                f"Each of the {workers} workers would read all of a {type(source).__name__}. Make "
                "it an IterableDataset that divides its rows by get_worker_info()."
            )
        if not self._has_state:
            return itertools.islice(source, first + self.read * step, None, step)
        if self.read:  # The source stands just after the last row that was given.
            return itertools.islice(source, step - 1, None, step)
        return itertools.islice(self._from_the_top(), first, None, step)

    def _from_the_top(self) -> Iterator[Any]:
        # A source that has loaded the end of a pass may first give the empty rest of that pass.
        forget_loaded_states([self._source])
        for _ in range(2):
            rows = iter(self._source)
            if (row := next(rows, END)) is not END:
                return itertools.chain([row], rows)
        return iter(())

    def following(self) -> "SourcePass":
        """Return the next pass over the same source."""
        following = SourcePass(self._source, self._first, self._step)
        following._loaded = self._loaded
        return following

    def state_dict(self) -> State:
        """Return the place in the source."""
        state: State = {"read": self.read, "ended": self.ended}
        if self._loaded is not None:  # A source may show a loaded state only once it is read.
            state["own"] = self._loaded["own"]
        elif self._has_state:
            state["own"] = copy.deepcopy(self._source.state_dict())
        return state

    def load_state_dict(self, state: State) -> None:
        """Go to a saved place. A source without a state is read again up to it."""
        self.read, self.ended = state["read"], state["ended"]
        if self._has_state != ("own" in state):
            raise ValueError("The state is that of a stream with another kind of source.")
        if self._has_state:
            self._loaded = state
            self._source.load_state_dict(copy.deepcopy(state["own"]))
