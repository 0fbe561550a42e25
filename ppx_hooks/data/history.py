"""What evaluations leave behind in their data, so that a resume finds it again.

Most validation data starts every pass alike, and then only its generators are saved. A pass that
changes its stream or its sampler is recorded as a training pass is, and read again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, Sampler

from ppx_hooks._support.rng import GlobalGenerators, HeldGenerators, State
from ppx_hooks.data import loaders, outline
from ppx_hooks.data.declared import Declared, sample_makers
from ppx_hooks.data.indexed import Order
from ppx_hooks.data.replayed import ReplayCursor


class EvaluationHistory:
    """The state of a run's validation loader. Nothing in it needs the other ranks.

    Args:
        trained: The training loader. What that reads too is left to it.

    Attributes:
        owner: The run.
        cursor: What records the passes over the sampler or the stream, if either needs it.
    """

    def __init__(self, loader: Any, owner: object, trained: Any) -> None:
        self._loader, self.owner = loader, owner
        self._dataset = sample_makers(loader) if loaders.is_map_style(loader) else Declared()
        self.cursor = _recorder(loader, trained)
        self.generators = self.cursor.generators if self.cursor else HeldGenerators(loader)
        self._before: State | None = None  # The state before an evaluation that has not ended.
        self._is_within = False

    @contextlib.contextmanager
    def evaluation(self) -> Iterator[None]:
        """Run an evaluation in the block. If that raises, it counts as not made."""
        if self._is_within:
            yield
            return
        if self._before is not None:  # This waits until now, so that a signal is answered at once.
            self.load_state_dict(self.state_dict())
        self._before, self._is_within, late = self.state_dict(), True, self.generators.late
        try:
            yield
            self._before = None
        finally:
            self._is_within = False
            self.generators.find()
            self.generators.restore(late)  # The evaluation has put back only those that existed.

    def state_dict(self) -> State:
        """Return the state between two evaluations."""
        self.generators.find()
        state = self._before or {
            "passes": self.cursor and self.cursor.place(will_save=True)(),
            "dataset": self._dataset.capture(),
            "generators": self.generators.capture(),
        }
        return state | {"epochs": loaders.epochs_of(self._loader)}

    def load_state_dict(self, state: State) -> None:
        """Go to what `state_dict` gave."""
        self._before, self.generators.late = None, {}
        if self.cursor is not None:
            with GlobalGenerators().preserved():
                self.cursor.seek(state["passes"], midway=False)
                self.cursor.stop()
        self._dataset.restore(state["dataset"])
        loaders.set_epochs(self._loader, state["epochs"])
        self.generators.find()
        self.generators.restore(state["generators"])


def _recorder(loader: Any, trained: Any) -> Order | ReplayCursor | None:
    if loaders.is_indexed(loader):
        sampler = loaders.index_sampler(loader)
        is_needed = not (loaders.is_predictable(sampler) or _is_read_by(trained, sampler))
        return Order(loader) if is_needed else None
    # A stream's workers are new in each evaluation, so they leave nothing behind.
    is_read_here = loaders.is_map_style(loader) or not getattr(loader, "num_workers", 0)
    return ReplayCursor(loader) if is_read_here and not _is_read_by(trained, loader) else None


def _is_read_by(loader: Any, root: Any) -> bool:
    """Return whether `loader` iterates over `root`, or over a part of it."""
    theirs = {id(part) for _, part in outline.parts_of(loader)}
    own = (p for _, p in outline.parts_of(root) if isinstance(p, IterableDataset | Sampler))
    return not theirs.isdisjoint(map(id, [root, loaders.unbatched(root), *own]))
