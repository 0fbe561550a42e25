"""Run a model's output head only at the positions that a label scores."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ppx_hooks.batches.structure import Path, walk
from ppx_hooks.step.counting.terms import IGNORED, Piece
from ppx_hooks.step.forward import Computation


def find_head(models: Sequence[nn.Module]) -> nn.Module | None:
    """Return the layer that makes a score for each token of the vocabulary, if there is one.

    Hugging Face's models name it. In any other, it is the last linear layer if that widens.
    """
    for model in models:
        for part in model.modules():
            named: Any = getattr(type(part), "get_output_embeddings", None)
            if named is not None and isinstance(head := named(part), nn.Module):
                return head
        linear = [part for part in model.modules() if isinstance(part, nn.Linear)]
        if linear and linear[-1].out_features > linear[-1].in_features:
            return linear[-1]
    return None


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


def scored_batch(
    batch: Any, path: Path, labels: Tensor, shift: int, move: Callable[[Any], Any]
) -> ScoredBatch:
    """Pick the positions that predict a label, from a copy on the host of the labels at `path`.

    One more is added, which is not scored. The loss can then shift the row of labels as it would
    any other, and a piece without labels is not empty.
    """
    predicted = F.pad(labels[:, shift:], (0, shift), value=IGNORED).flatten()
    scored = (predicted != IGNORED).nonzero().flatten()
    row = move(F.pad(predicted[scored], (shift, 1 - shift), value=IGNORED)[None])
    positions = move(torch.cat([scored, scored.new_zeros(1)]))
    return ScoredBatch(walk(batch, lambda leaf, at: row if at == path else leaf), positions, batch)


def with_all_labels(piece: Piece) -> Piece:
    """Return a piece whose batch has the form that the loader gives."""
    return piece._replace(batch=piece.batch.plain) if type(piece.batch) is ScoredBatch else piece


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
