"""What evaluations leave behind in their data, so that a resume finds it again.

Most validation data starts every pass alike, and then only its generators are saved. A pass that
changes its stream or its sampler is recorded as a training pass is, and read again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, Sampler

from ppx_hooks._support.rng import Generators, GlobalGenerators, State, owned_generators
from ppx_hooks.data import loaders, outline
from ppx_hooks.data.declared import Declared, sample_makers
from ppx_hooks.data.order import Order
from ppx_hooks.data.replayed import ReplayCursor


class EvaluationHistory:
    """The state of a run's validation loader. Nothing in it needs the other ranks.

    Args:
        trained: The training loader. What that reads too is left to it.

    Attributes:
        owner: The run.
        order, stream: What records the passes over the sampler or the stream, if either needs it.
        late: The saved state of generators that the loader has yet to make.
    """

    def __init__(self, loader: Any, owner: object, trained: Any) -> None:
        self._loader, self.owner = loader, owner
        self._dataset = sample_makers(loader) if loaders.is_map_style(loader) else Declared()
        self.order: Order | None = None
        self.stream: ReplayCursor | None = None
        self.late: State = {}
        self._mark: State | None = None  # The state before an evaluation that has not ended.
        self._is_within = False
        if loaders.is_indexed(loader):
            sampler = loaders.index_sampler(loader)
            if not (loaders.is_predictable(sampler) or _is_read_by(trained, sampler)):
                self.order = Order(loader)
        elif loaders.is_map_style(loader) or not getattr(loader, "num_workers", 0):
            self.stream = None if _is_read_by(trained, loader) else ReplayCursor(loader)

    def _generators(self) -> Generators:
        return Generators(owned_generators(self._loader, "loader"))

    @contextlib.contextmanager
    def evaluation(self) -> Iterator[None]:
        """Run an evaluation in the block. If that raises, it counts as not made."""
        if self._is_within:
            yield
            return
        if self._mark is not None:  # This waits until now, so that a signal is answered at once.
            self.load_state_dict(self.state_dict())
        self._mark, self._is_within = self.state_dict(), True
        try:
            yield
            self._mark = None
        finally:
            self._is_within = False
            self._restore_generators(self.late)

    def _restore_generators(self, state: State) -> None:
        generators = self._generators()
        generators.restore(state)
        self.late = {name: own for name, own in state.items() if name not in generators.names}

    def state_dict(self) -> State:
        """Return the state between two evaluations."""
        epochs = {"epochs": loaders.epochs_of(self._loader)}
        if self._mark is not None:
            return self._mark | epochs
        passes = None
        if self.order is not None:
            passes = self.order.state(self.order.place(will_save=True))
        elif self.stream is not None:
            passes = self.stream.state(self.stream.place(will_save=True))
        generators = self.late | self._generators().capture()
        return {
            "passes": passes,
            "dataset": self._dataset.capture(),
            "generators": generators,
        } | epochs

    def load_state_dict(self, state: State) -> None:
        """Go to what `state_dict` gave."""
        self._mark = None
        with GlobalGenerators().preserved():
            if self.order is not None:
                self.order.seek_end(state["passes"])
            elif self.stream is not None:
                self.stream.seek(state["passes"], midway=False)
                self.stream.reader.close()
        self._dataset.restore(state["dataset"])
        loaders.set_epochs(self._loader, state["epochs"])
        self._restore_generators(state["generators"])


def _is_read_by(loader: Any, root: Any) -> bool:
    """Return whether `loader` iterates over `root`, or over a part of it."""
    theirs = {id(part) for _, part in outline.parts_of(loader)}
    own = (
        part for _, part in outline.parts_of(root) if isinstance(part, IterableDataset | Sampler)
    )
    return not theirs.isdisjoint(map(id, [root, loaders.unbatched(root), *own]))
