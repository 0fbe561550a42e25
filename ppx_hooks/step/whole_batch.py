"""The joined batch's gradient for a `loss_fn` that is a function of the whole batch.

Such a loss, a contrastive one say, is no mean over pieces, so the pieces are joined at the model's
outputs. A first sweep makes them without gradients, and is undone. The loss of all outputs then
gives the gradient at each. The real passes draw the same random numbers, so they make the same
outputs again, and take that gradient on into the model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modules
from ppx_hooks._support.models.buffers import buffers_kept
from ppx_hooks._support.rng import GlobalGenerators, owned_generators
from ppx_hooks.batches.splitting import CannotSplitError, concatenate
from ppx_hooks.batches.structure import leaves, map_batch
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step import gradients
from ppx_hooks.step.counting.counter import LossCounter
from ppx_hooks.step.counting.terms import MAIN, Measured, Piece, Term
from ppx_hooks.step.forward import Computation, Outputs

#: The model's output and the target for a piece, with its samples.
Part = tuple[Any, int]
OTHER_SHAPES = "the outputs differ in shape, as they do here"


def joined(parts: Sequence[Part], device: torch.device) -> Any:
    """Return the output and the target of several pieces as those of one batch."""
    pairs = [map_batch(pair, lambda part: part.to(device)) for pair, _ in parts]
    return concatenate(pairs, [samples for _, samples in parts])


def detached(pair: Any, device: torch.device | None = None) -> Any:
    """Return an output and its target without their graph, on `device` or where they are."""
    return map_batch(pair, lambda x: x.detach().to(device) if isinstance(x, Tensor) else x)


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
        self._others: list[Part] = []
        self._slopes: dict[int, Sequence[Tensor | None]] = {}
        assert counter.verdict is not None
        self.is_possible = self._total <= counter.verdict.most_joined
        if not self.is_possible:
            counter.say_once(apart_line(f"it has over {counter.verdict.most_joined:,} samples"))
        elif len(pieces) > 1:
            self._first_sweep()

    def _first_sweep(self) -> None:
        models, score = self._counter.setting.models, self._computation.score
        holders = [
            *models,
            *(x for x in self._computation.owners if isinstance(x, torch.nn.Module)),
        ]
        generators = GlobalGenerators(owned_generators(holders), self._device)
        with (
            generators.preserved(),
            buffers_kept(holders),
            modules.kept_local(models),
            gradients.unsynchronised(models),
            reports_apart(),
        ):
            with torch.no_grad():
                pairs = [detached(self._computation.predict(piece.batch)) for piece in self._pieces]
            modules.reshard(models)
            own = [(map_batch(pairs[n], _as_leaf), self._pieces[n].samples) for n in self._real]
            if not self._gather(own) or len(own) < 2:
                return
            self._others = own[:-1] + self._others
            # Per sample, the gradient is large enough not to vanish in fp16.
            self._loss = score(*joined([own[-1], *self._others], self._device)).loss
            wanted = [_floats(pair[0]) for pair, _ in own[:-1]]
            flat = [leaf for leaves_ in wanted for leaf in leaves_]
            found = iter(torch.autograd.grad(self._loss * self._total, flat, allow_unused=True))
        self._slopes = {
            n: [next(found) for _ in w] for n, w in zip(self._real, wanted, strict=False)
        }
        self._loss, self._others = self._loss.detach(), [(detached(p), n) for p, n in self._others]

    def _gather(self, own: list[Part]) -> bool:
        """Get the other ranks' outputs, and return whether all can be joined."""
        everyone = [own]
        if self._ranks.size > 1:
            on_host = [(detached(pair, torch.device("cpu")), samples) for pair, samples in own]
            everyone = self._ranks.exchange("the joined outputs", on_host)
        self._others = [
            p for n, parts in enumerate(everyone) if n != self._ranks.rank for p in parts
        ]
        try:
            joined([part for parts in everyone for part in parts], torch.device("meta"))
        except CannotSplitError:
            assert self._counter.verdict is not None
            self._counter.verdict.most_joined, self.is_possible, self._others = 0, False, []
            self._counter.say_once(apart_line(OTHER_SHAPES))
        return self.is_possible

    def measure(self, index: int) -> Measured:
        """Make a piece's real forward pass. Its loss is the joined one, as a mean over samples."""
        samples, score = self._pieces[index].samples, self._computation.score
        output, target = self._computation.predict(self._pieces[index].batch)
        if len(self._pieces) == 1:  # The real pass can be the first too.
            self._gather([((output, target), samples)] if samples else [])
        if not samples or not self.is_possible:
            loss = score(output, target).loss
        elif index in self._slopes:
            pairs = zip(_floats(output), self._slopes[index], strict=True)
            pull: Any = sum((x.float() * slope).sum() for x, slope in pairs if slope is not None)
            loss = self._loss + (pull - pull.detach()) / samples
        else:
            # The last piece computes the loss again, for parameters that the loss has itself. They
            # get this rank's whole share from it, and its outputs the gradient of the joined loss.
            live = map_batch(output, _scaling(self._total / self._own, samples))
            whole = score(*joined([((live, target), samples), *self._others], self._device)).loss
            loss = whole.detach() + (whole - whole.detach()) * (self._own / samples)
        result = Outputs(output, target, loss)
        return Measured(result, loss, {MAIN: Term(loss, float(samples))}, samples)


def _floats(output: Any) -> list[Tensor]:
    return [x for x in leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]


def _as_leaf(part: Any) -> Any:
    return part.requires_grad_() if isinstance(part, Tensor) and part.is_floating_point() else part


def _scaling(factor: float, samples: int) -> Callable[[Any], Any]:
    """Return a function that multiplies the gradient, and not the value, of a piece's rows."""

    def scaled(part: Any) -> Any:
        if factor != 1 and getattr(part, "requires_grad", False) and part.shape[:1] == (samples,):
            part = part.clone()
            part.register_hook(lambda gradient: gradient * factor)
        return part

    return scaled
