"""Ways to go back to a place in the data: by replay, or by the loader's own state."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ppx_hooks._support.generators import State, Streams, owned_generators
from ppx_hooks.data import workers
from ppx_hooks.data.loaders import is_map_style, is_stock, length_of, samplers_of, set_epoch
from ppx_hooks.data.memory import StreamMemory


class Source:
    """Opens passes over a loader, and reopens one in the middle by reading it again.

    `reopen` may leave the random streams in any state: the feed restores them.

    Attributes:
        doubt: Why the last resume may not be exact, and the cure.
    """

    kind = "replayed"
    doubt: tuple[str, str] | None = None

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.streams = Streams(owned_generators(loader, "loader"))
        self._start: State = {}
        self._remembered: list[Any] = []
        self._stream_memory = StreamMemory(None if is_map_style(loader) else loader)

    def set_epoch(self, epoch: int) -> None:
        """Tell the loader's parts the epoch, for which they may make new generators."""
        set_epoch(self.loader, epoch)
        self.streams.own(owned_generators(self.loader, "loader"))

    def length(self) -> int | None:
        """Return the number of batches in a pass, as far as it is known."""
        return length_of(self.loader)

    def certain(self) -> int:
        """Return how many batches the open pass is sure to have. A length may be a guess."""
        loader = self.loader
        honest = isinstance(loader, Sequence) or (
            is_map_style(loader) and is_stock(loader) and all(map(is_stock, samplers_of(loader)))
        )
        return (self.length() or 0) if honest else 0

    def open(self, epoch: int) -> Iterator[Any]:
        """Begin a pass."""
        self.set_epoch(epoch)
        self._start, self._remembered = self.streams.capture(), self._stream_memory.capture()
        return workers.start(self.loader)

    def state(self, position: int) -> State:
        """Return what `reopen` needs to go on after `position` batches."""
        return {"start": self._start, "remembered": self._remembered, "read": position}

    def rest(self) -> State:
        """Return what `prepare` needs to go on between two passes."""
        return {**self.state(0), "remembered": self._stream_memory.capture()}

    def reopen(self, epoch: int, state: State) -> Iterator[Any]:
        """Return the rest of a pass."""
        self.prepare(epoch, state)
        self.set_epoch(epoch)
        self._start, self._remembered = state["start"], state["remembered"]
        self.streams.restore(self._start)
        iterator = workers.start(self.loader)
        read = state["read"]
        bar = tqdm(desc="Replaying the data", total=read, unit="batch", delay=1, mininterval=1)
        with bar:
            for _ in itertools.islice(iterator, read):
                bar.update()
        if bar.n < read:
            raise ValueError(
                f"The checkpoint was taken after batch {read} of the data, which now ends at "
                f"batch {bar.n}. Put the data back, or start anew in another out_dir."
            )
        return iterator

    def prepare(self, epoch: int, state: State) -> None:
        """Bring the loader to where it stood before pass `epoch` began."""
        self._stream_memory.restore(state["remembered"])
        parts = [self.loader, *getattr(self.loader, "__dict__", {}).values()]
        for loader in (
            p for p in parts if epoch and isinstance(p, DataLoader) and p.persistent_workers
        ):
            workers.start(loader)  # Only a loader's first pass draws a seed for its workers.
            self.doubt = (
                "persistent workers of replayed data carry random state from epoch to epoch",
                "If they draw random numbers, use persistent_workers=False.",
            )

    def resized(self, state: State, before: int) -> State | None:
        """Translate rank 0's place in a run of `before` ranks. None: it has no equal here."""
        return state if state.get("split", before == 1) else None

    def memory(self) -> Any:
        """Return what the loader's parts hold at this moment. It may be slow to compute."""

    def recall(self, memory: Any) -> None:
        """Put back what `memory` gave."""

    def rearranged(self) -> bool:
        """Return whether the open pass is the rest of one that other ranks began."""
        return False

    def close(self) -> None:
        """Let go of the loader's workers."""


class StatefulSource(Source):
    """A loader with its own ``state_dict``, such as torchdata's StatefulDataLoader."""

    kind = "stateful"

    def open(self, epoch: int) -> Iterator[Any]:
        self.set_epoch(epoch)
        return workers.start(self.loader)

    def state(self, position: int) -> State:
        return {"own": copy.deepcopy(self.loader.state_dict()), "read": position}

    def rest(self) -> State:
        return self.state(0)

    def reopen(self, epoch: int, state: State) -> Iterator[Any]:
        self.set_epoch(epoch)
        self._load(state["own"])
        if getattr(self.loader, "num_workers", 0):
            self.doubt = (
                "a loader's own state_dict leaves out the random state of its workers",
                "If they draw random numbers, use a plain DataLoader or num_workers=0.",
            )
        return workers.start(self.loader)

    def prepare(self, epoch: int, state: State) -> None:
        own = state["own"]
        if "_iterator_finished" not in own:
            self._load(own)
            return
        # torchdata would rebuild the spent iterator when the next pass begins, and draw seeds
        # for it then. Rebuilding it now keeps those draws out of the run.
        self.set_epoch(epoch - 1)
        self._load({**own, "_iterator_finished": False})
        for _ in workers.start(self.loader):
            pass

    def _load(self, own: State) -> None:
        self.loader.load_state_dict(copy.deepcopy(own))
