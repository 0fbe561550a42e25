"""The joined batch's gradient for a `loss_fn` that is a function of the whole batch.

Such a loss, a contrastive one say, is no mean over pieces, so the pieces are joined at the model's
outputs. A first forward pass makes them without gradients, and is undone. The loss of all outputs
then gives the gradient at each. The real passes draw the same random numbers, so they make the same
outputs again, and take that gradient on into the model.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks._support.models.buffers import buffers_kept
from ppx_hooks.batches.splitting import CannotSplitError, are_equal, concatenate, shared_values
from ppx_hooks.batches.structure import cloned, leaves, map_batch
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting.counter import LossCounter
from ppx_hooks.step.counting.terms import MAIN, Measured, Piece, Term, detached
from ppx_hooks.step.forward import Computation, Outputs

#: The model's output and the target for a piece, with its samples.
Part = tuple[Any, int]
UNLIKE = "the batches differ in shape or in a value that is not per sample, as they do here"


def joined(parts: Sequence[Part], device: torch.device) -> Any:
    """Return the output and the target of several pieces as those of one batch."""
    pairs = [map_batch(pair, lambda part: part.to(device)) for pair, _ in parts]
    return concatenate(pairs, [samples for _, samples in parts])


def check_alike(parts: Sequence[Part]) -> None:
    """Raise `CannotSplitError` unless the pieces can be `joined` without a loss of meaning."""
    joined(parts, torch.device("meta"))
    first, *others = (shared_values(*part) for part in parts)
    if not all(are_equal(first, other) for other in others):
        raise CannotSplitError("its pieces have values of their own, such as the name of a task")


def apart_line(why: str) -> str:
    """Return what to say of a function of the whole batch that cannot get the whole batch."""
    return f"The loss is computed for each batch and rank on its own where {why}."


class WholeBatch:
    """The forward passes of one update. All ranks make them together.

    Attributes:
        is_possible: Whether the outputs could be joined. If not, nothing has been changed.
    """

    def __init__(
        self, computation: Computation, pieces: Sequence[Piece], counter: LossCounter, ranks: Ranks
    ) -> None:
        self._computation, self._pieces, self._counter = computation, pieces, counter
        self._ranks, self._device = ranks, counter.setting.device
        self._real = [index for index, piece in enumerate(pieces) if piece.samples]
        self._own = sum(piece.samples for piece in pieces)
        self._total = self._own
        if ranks.size > 1:
            (self._total,) = ranks.tally("a joined batch", [self._own]).result()
        self._parts: dict[int, Part] = {}
        self._others: list[Part] = []
        self._slopes: dict[int, Sequence[Tensor | None]] = {}
        assert counter.verdict is not None
        self.is_possible = self._total <= counter.verdict.most_joined
        if not self.is_possible:
            counter.say_once(apart_line(f"it has over {counter.verdict.most_joined:,} samples"))
        elif len(pieces) > 1:
            self._rehearse()
        counter.joins_outputs = self.is_possible

    def _rehearse(self) -> None:
        models = self._counter.setting.models
        with self._counter.rehearsal():
            with torch.no_grad():  # The model may write to its inputs.
                batches = (cloned(piece.batch) for piece in self._pieces)
                pairs = [detached(self._computation.predict(batch)) for batch in batches]
            modules.reshard(models)
            self._gather({n: (pairs[n], self._pieces[n].samples) for n in self._real})
            # A loss that is a model may send messages, so every piece of every rank must call it.
            is_model = any(own in map(modules.unwrap, models) for own in self._computation.owners)
            if self.is_possible and len(self._real) > 1 and not is_model:
                self._differentiate()

    def _differentiate(self) -> None:
        """Compute the loss once, and keep its gradient at the outputs of all but the last piece."""
        *earlier, last = self._real
        marked = {n: map_batch(self._parts[n][0], _as_leaf) for n in earlier}
        parts = [(pair, self._parts[n][1]) for n, pair in marked.items()]
        pair = joined([self._parts[last], *parts, *self._others], self._device)
        loss = self._computation.score(*pair).loss
        wanted = {n: _floats(output) for n, (output, _) in marked.items()}
        flat = list(itertools.chain(*wanted.values()))
        # Times the samples, the gradient is large enough not to vanish in fp16.
        found = iter(torch.autograd.grad(loss * self._total, flat, allow_unused=True))
        self._slopes = {n: [next(found) for _ in own] for n, own in wanted.items()}
        self._loss = loss.detach()

    def _gather(self, own: dict[int, Part]) -> None:
        """Get the other ranks' outputs, and find out whether all can be joined."""
        everyone, self._parts = [list(own.values())], own
        if self._ranks.size > 1:
            on_host = [(detached(pair, torch.device("cpu")), n) for pair, n in own.values()]
            everyone = self._ranks.exchange("the joined outputs", on_host)
        others = (parts for rank, parts in enumerate(everyone) if rank != self._ranks.rank)
        self._others = list(itertools.chain(*others))
        try:
            check_alike(list(itertools.chain(*everyone)))
        except CannotSplitError:
            assert self._counter.verdict is not None
            self._counter.verdict.most_joined, self.is_possible = 0, False
            self._counter.say_once(apart_line(UNLIKE))

    def measure(self, index: int) -> Measured:
        """Make a piece's real forward pass. Its loss is the joined one, as a mean over samples."""
        samples = self._pieces[index].samples
        output, target = self._computation.predict(self._pieces[index].batch)
        if len(self._pieces) == 1:  # The real pass can be the first too.
            self._gather({index: (detached((output, target)), samples)} if samples else {})
        if not samples or not self.is_possible:
            loss = self._computation.score(output, target).loss
        elif index in self._slopes:
            pairs = zip(_floats(output), self._slopes[index], strict=True)
            pull: Any = sum((x.float() * slope).sum() for x, slope in pairs if slope is not None)
            loss = self._loss + (pull - pull.detach()) / samples
        else:
            loss = self._joined_loss(index, output, target)
        result = Outputs(output, target, loss)
        return Measured(result, loss, {MAIN: Term(loss, float(samples))}, samples)

    def _joined_loss(self, index: int, output: Any, target: Any) -> Tensor:
        """Compute the loss with one piece's graph, which also reaches the loss's own parameters."""
        samples = self._pieces[index].samples
        stands_for = self._own if self._slopes else samples
        live = map_batch(output, _scaling(self._total / stands_for, samples))
        rest = [part for n, part in self._parts.items() if n != index] + self._others
        # A running centre, say, moves once in an update.
        own = [owner for owner in self._computation.owners if isinstance(owner, torch.nn.Module)]
        with buffers_kept([] if index == self._real[-1] else own):
            pair = joined([((live, target), samples), *rest], self._device)
            loss: Tensor = self._computation.score(*pair).loss
        return loss.detach() + (loss - loss.detach()) * float(stands_for / samples)


def _floats(output: Any) -> list[Tensor]:
    return [x for x in leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]


def _as_leaf(part: Any) -> Any:
    is_float = isinstance(part, Tensor) and part.is_floating_point()
    return part.detach().requires_grad_() if is_float else part


def _scaling(factor: float, samples: int) -> Callable[[Any], Any]:
    """Return a function that multiplies the gradient, and not the value, of a piece's rows."""

    def scaled(part: Any) -> Any:
        if factor != 1 and getattr(part, "requires_grad", False) and part.shape[:1] == (samples,):
            part = part.clone()
            part.register_hook(lambda gradient: gradient * factor)
        return part

    return scaled
