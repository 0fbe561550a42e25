"""Run a model's output head only at the positions that a label scores."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ppx_hooks._support.models import modules
from ppx_hooks.step.forward import Computation


def find_head(model: nn.Module) -> nn.Module | None:
    """Return the layer that makes a score for each token of the vocabulary, if there is one.

    Hugging Face's models name it. In any other, it is the last linear layer if that widens.
    """
    inner = modules.unwrap(model)
    for part in inner.modules():
        if hasattr(type(part), "get_output_embeddings"):
            named: Any = part.get_output_embeddings()  # type: ignore[operator]
            if isinstance(named, nn.Module):
                return named
    linear = [part for part in inner.modules() if isinstance(part, nn.Linear)]
    return linear[-1] if linear and linear[-1].out_features > linear[-1].in_features else None


def has_decoder(models: Iterable[nn.Module]) -> bool:
    """Return whether a model's configuration says that its labels are a sequence of their own."""
    configs = (vars(part).get("config") for model in models for part in model.modules())
    return any(getattr(config, "is_encoder_decoder", False) is True for config in configs)


class ScoredBatch(NamedTuple):
    """A batch for which the head runs at some positions only.

    Attributes:
        batch: Its labels are one row, with a label for each of the `positions`.
        plain: The same batch with its labels in their usual places.
    """

    batch: Any
    positions: Tensor
    plain: Any


def plain_batch(batch: Any) -> Any:
    """Return a piece's batch in the form that the loader gives."""
    return batch.plain if isinstance(batch, ScoredBatch) else batch


class HeadHook:
    """A hook before the head, which hands it only the `scored` positions, as one row.

    The model's own code after the head, such as a scale, a cap and the loss, runs as it is. The
    hook stays until `remove`, since a compiled model would compile again for each new one.
    """

    def __init__(self) -> None:
        self.scored: Tensor | None = None
        self._handles: dict[nn.Module, RemovableHandle] = {}

    def install(self, head: nn.Module) -> None:
        """Hook a head, unless that has been done."""
        if head not in self._handles:
            self._handles[head] = head.register_forward_pre_hook(self)

    def remove(self) -> None:
        """Leave the heads as they were found."""
        while self._handles:
            self._handles.popitem()[1].remove()

    def around(self, computation: Computation) -> Computation:
        """Return a computation that also takes a `ScoredBatch`."""

        def wrapped(function: Any) -> Any:
            return function and functools.partial(self._run, function)

        replica = computation.replica and (computation.replica[0], wrapped(computation.replica[1]))
        compute, predict = wrapped(computation.compute), wrapped(computation.predict)
        return computation._replace(compute=compute, predict=predict, replica=replica)

    def _run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        if not isinstance(batch, ScoredBatch):
            return function(batch)
        self.scored = batch.positions
        try:
            return function(batch.batch)
        finally:
            self.scored = None

    def __call__(self, head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self.scored is None:
            return None
        hidden = args[0]
        kept = hidden.flatten(0, -2).index_select(0, self.scored.to(hidden.device))
        return kept if hidden.ndim == 2 else kept[None], *args[1:]

    def __reduce__(self) -> tuple[Any, ...]:
        return HeadHook, ()  # A copy of the model, such as an average, gets a hook that is idle.
