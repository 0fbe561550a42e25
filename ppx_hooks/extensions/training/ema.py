"""EMA: evaluate with a moving average of the weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER
from ppx_hooks._support.models import modes, modules
from ppx_hooks.extensions.base import StockExtension, extensions_of
from ppx_hooks.extensions.tensors import chosen_models
from ppx_hooks.extensions.training.average import Average
from ppx_hooks.manager import ExtensionsManager


class EMA(StockExtension):
    """Keeps an exponential moving average of the weights, which evaluations and `KeepBest` see.

    To use it yourself, during the run or after it::

        with trainer.manager.evaluating():
            samples = generator(noise)

    The training weights then come back exactly. The average starts at the weights after the first
    update, is kept in at least float32, and waits when the gradient scaler skips an update.

    Args:
        decay: The share of the average that an update keeps.
        model: The model to average, or its name. By default, each that an optimizer trains.
        use_buffers: Whether to average running statistics too, such as BatchNorm's. Any other
            buffer keeps its latest value.
        warmup: Whether update n keeps at most ``(1 + n) / (10 + n)``, so that the average forgets
            the first weights soon.
    """

    trigger = (1, "iteration")
    priority = PRIORITY_WRITER + 100  # Before any evaluation.
    needs_all_ranks = replicated = True
    reports = False
    same_on_all_ranks = True

    def __init__(
        self,
        decay: float = 0.999,
        *,
        model: str | nn.Module | None = None,
        use_buffers: bool = True,
        warmup: bool = False,
    ) -> None:
        if isinstance(decay, nn.Module):
            raise TypeError("The first argument of EMA is the decay. Write EMA(model=...).")
        self.decay = float(arguments.exact("decay", decay, zero=True))
        if self.decay >= 1:
            raise ValueError(f"decay must be below 1, such as 0.999, not {decay!r}.")
        self._model, self._use_buffers, self._warmup = model, use_buffers, warmup
        self._averages: dict[str, Average] = {}
        self._loaded: dict[str, Any] | None = None

    def initialize(self, manager: ExtensionsManager) -> None:
        optimizers = manager.optimizers.values()
        for name, model in chosen_models(manager, self._model).items():
            if self._model is not None or any(modules.trains(o, model) for o in optimizers):
                known = self._averages.get(name)  # A run may go on after an interruption.
                if known is None or known.model is not model:
                    self._averages[name] = Average(model, self._use_buffers)
        if not self._averages:
            raise ValueError("No optimizer of this run trains a model. Give EMA a model=.")
        for name in self._averages:
            if sum(name in ema._averages for ema in extensions_of(manager, EMA)) > 1:
                raise ValueError(
                    f"Two EMAs average model {name!r}, and an evaluation can see only one. "
                    "Remove one, or give each its own model=."
                )
        manager.evaluation_contexts.append(self.applied)

    def before_train(self, manager: ExtensionsManager) -> None:
        for name, average in self._averages.items():
            state = average.state_dict() if self._loaded is None else self._loaded.get(name)
            average.start(state)
        self._loaded = None

    after_rollback = before_train

    def __call__(self, manager: ExtensionsManager) -> None:
        for average in self._averages.values():
            if not any(modules.trains(optimizer, average.model) for optimizer in manager.skipped):
                most = (1 + average.updates) / (10 + average.updates) if self._warmup else 1
                average.update(min(self.decay, most))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the models their averaged weights for the length of a block."""
        with contextlib.ExitStack() as stack:
            for average in self._averages.values():
                stack.enter_context(average.applied())
            yield

    def replacements(self) -> list[tuple[Tensor, Tensor]]:
        """List (tensor of a model, its average) for what `applied` would swap now, with no copy."""
        return [pair for average in self._averages.values() for pair in average.replacements()]

    def finalize(self, manager: ExtensionsManager) -> None:
        switching = list(filter(modes.has_modes, manager.optimizers.values()))
        for average in self._averages.values():
            # Such an optimizer changes the weights after the run, as a script might.
            if not any(modules.trains(optimizer, average.model) for optimizer in switching):
                average.note_final_weights()

    def state_dict(self) -> dict[str, Any]:
        own = {name: average.state_dict() for name, average in self._averages.items()}
        return own | (self._loaded or {})

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._loaded = to_load
