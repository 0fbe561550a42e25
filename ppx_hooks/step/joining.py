"""The weights that make the losses of micro-batches and ranks add up to the joined batch's loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ppx_hooks._support.internals.backward import backward_quickly
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import Addends
from ppx_hooks.step.counting.terms import SUMS, Count, Term

_ONLY = "only"
_ARITHMETIC = ("Add", "Div", "Mul", "Neg", "Sub", "ToCopy")


class Counts:
    """What each term of a loss is a mean over, in some micro-batches.

    Attributes:
        several: Whether any micro-batch had more than one term. If none had, their terms are taken
            for one and the same, wherever they were computed.
        padded: Whether any count is not, or may not be, a whole number for each sample.
    """

    def __init__(self) -> None:
        self.by_key: dict[str, Any] = {}
        self.samples = 0.0
        self.several = self.has_sums = self.padded = False

    def add(self, terms: Mapping[str, Term], samples: float, scaled_to: float = 0) -> None:
        """Add a micro-batch, or an estimate from it for as many samples as `scaled_to` says."""
        self.samples += scaled_to or samples
        if len(terms) > 1:
            self.several = True
        for key, (_, count, _, _, _) in terms.items():
            if key == SUMS:
                self.has_sums = True
                continue
            if (type(count) is not float and isinstance(count, Tensor)) or count % samples:
                self.padded = True
            count = count * scaled_to / samples if scaled_to else count
            self.by_key[key] = self.by_key.get(key, 0) + count

    def of(self, key: str) -> Any:
        """Return the count of a term."""
        return self.by_key.get(key, 0) if self.several else sum(self.by_key.values())

    def over(self, ranks: Ranks, device: torch.device) -> "Counts":
        """Return the counts of all ranks together. Those on a device are summed there."""
        if ranks.size == 1:
            return self
        joined, own = Counts(), self.of(_ONLY)
        on_device = any(isinstance(count, Tensor) for count in self.by_key.values())
        message = [0 if on_device else own, self.samples, self.several, self.has_sums, self.padded]
        total, joined.samples, *flags = ranks.tally("an update", [*message, on_device]).result()
        joined.several, joined.has_sums, joined.padded, on_device = map(bool, flags)
        counts, joined.by_key = {_ONLY: own}, {_ONLY: total}
        if joined.several:
            counts = self.by_key
            numbers = dict.fromkeys(counts, 0) if on_device else counts
            parts = ranks.exchange("the terms of a loss", numbers)
            keys = dict.fromkeys(key for part in parts for key in part)
            joined.by_key = {key: sum(part.get(key, 0) for part in parts) for key in keys}
        if on_device:
            zero = torch.zeros((), device=device)
            sums = torch.stack([(zero + counts.get(key, 0)).float() for key in joined.by_key])
            dist.all_reduce(sums)
            if (peers := dist.get_world_size() // ranks.size) > 1:
                sums /= peers  # Tensor peers have each added the same counts.
            joined.by_key = dict(zip(joined.by_key, sums, strict=True))
        return joined

    def correction(self, true: "Counts") -> Count | None:
        """Return the factor for gradients that were weighted by these counts and not by `true`.

        Returns None if no single factor suits all terms, or if finding out would take a wait.
        """
        if true.several != self.several:
            return None
        keys = true.by_key if true.several else [_ONLY]
        factors = [self._nonzero(key) / true._nonzero(key) for key in keys]
        if true.has_sums:
            factors = [1.0, *factors] if true.several else [1.0]
        if len(factors) > 1 and not all(
            not isinstance(factor, Tensor) and math.isclose(factor, factors[0], rel_tol=1e-12)
            for factor in factors
        ):
            return None
        factor: Count = factors[0]
        return factor

    def _nonzero(self, key: str) -> Any:
        """Return a term's count. The samples stand in for 0, since an estimate may be 0."""
        count, spare = self.of(key), self.samples or 1
        return count.where(count != 0, spare) if isinstance(count, Tensor) else count or spare

    def backward(
        self, backward: Callable[[Tensor], None], terms: Mapping[str, Term], ranks: int
    ) -> None:
        """Call `backward` with one micro-batch's share of the joined loss.

        DDP and FSDP divide the gradient by the number of `ranks`, so the share is that much larger.
        """
        if backward is backward_quickly and len(terms) == len(self.by_key) == 1:  # The usual loss.
            ((value, count, _, _, _),), (total,) = terms.values(), self.by_key.values()
            if type(total) is type(count) is float and total and count and not self.several:
                return backward_quickly(value, total / ranks / count)
        return backward_of_terms(backward, self._share(terms, ranks), terms)

    def _share(self, terms: Mapping[str, Term], ranks: int) -> Any:
        shares = []
        for key, (value, count, *_) in terms.items():
            if key == SUMS:
                divisor = 1 / ranks
            elif isinstance(count, Tensor) or count:
                divisor = self._nonzero(key) / ranks / count
            else:
                divisor = math.inf
            is_whole = not isinstance(divisor, Tensor) and divisor == 1
            shares.append(value if is_whole else value / divisor)
        return sum(shares[1:], shares[0])


class MeanLoss:
    """The value of the joined loss, from those of this rank's micro-batches."""

    def __init__(self) -> None:
        self._terms: list[tuple[str, Tensor, Any]] = []

    def add(self, terms: Mapping[str, Term]) -> None:
        """Add one micro-batch."""
        for key, (value, count, _, _, _) in terms.items():
            value = value.detach() if isinstance(value, Tensor) else torch.tensor(value)
            self._terms.append((key, value, 1 if key == SUMS else count))

    def _totals(self) -> dict[str, Any]:
        """Return each term's sum over its items. A mean over nothing is NaN, and adds nothing."""
        totals: dict[str, Any] = {}
        for key, value, count in self._terms:
            total = value.to(torch.promote_types(value.dtype, torch.float32)) * count
            if isinstance(count, Tensor):
                total = total.where(count != 0, 0)
            elif not count:
                total = torch.zeros_like(total)
            totals[key] = totals[key] + total if key in totals else total
        return totals

    def result(self, own: Counts, joined: Counts) -> tuple[Any, Count]:
        """Return a value and its weight. The weighted mean over the ranks is the joined loss."""
        if not self._terms:
            return torch.zeros(()), 0
        if not joined.several and not joined.has_sums:
            count = own.of(_ONLY)
            if len(self._terms) == 1:
                return self._terms[0][1], count
            if type(count) is not Tensor and all(value.is_cpu for _, value, _ in self._terms):
                # Python adds up a few numbers in a fraction of the time that torch takes.
                total = sum(value.item() * n for _, value, n in self._terms if n)
                dtype = torch.promote_types(self._terms[0][1].dtype, torch.float32)
                mean = total / own._nonzero(_ONLY)
                return torch.scalar_tensor(mean, dtype=dtype, device="cpu"), count
            return sum(self._totals().values()) / own._nonzero(_ONLY), count
        part = own.samples / joined.samples
        values = {
            key: (total if key == SUMS else total / joined._nonzero(key)) / part
            for key, total in self._totals().items()
        }
        loss, count = sum(values.values()), joined._nonzero(next(iter(joined.by_key), _ONLY)) * part
        if joined.several:
            counts = {key: n * part for key, n in joined.by_key.items()}
            counts |= {SUMS: count} if joined.has_sums else {}
            note_addends(loss, tuple((values.get(key, 0.0), n) for key, n in counts.items()))
        return loss, count


def lone_batch(loss: Tensor, terms: Mapping[str, Term], items: Count) -> tuple[Tensor, Count]:
    """Return what `MeanLoss.result` would for an update of one batch, whose `loss` is detached."""
    count = main_count(terms, items)
    if len(terms) > 1:
        note_addends(loss, addends_of(terms, count))
    return loss, count


def main_count(terms: Mapping[str, Term], items: Count) -> Count:
    """Return the count of a loss's main term, which is its first."""
    count: Count | None = next(iter(terms.values())).count
    return items if count is None else count


def addends_of(terms: Mapping[str, Term], main: Count) -> Addends:
    """Return the terms as a log takes them. Sums come last, with the count of the `main` term."""
    pairs = [(term.value, term.count) for key, term in terms.items() if key != SUMS]
    pairs += [(terms[SUMS].value, main)] if SUMS in terms else []
    return tuple((v.detach() if isinstance(v, Tensor) else v, count) for v, count in pairs)


def note_addends(loss: Any, addends: Addends | None) -> None:
    """Note what a loss is the sum of. The note travels with the tensor, through a script's step."""
    loss.addends = addends


def noted_addends(value: Any) -> Addends | None:
    """Return what `note_addends` noted of a value, or None."""
    return getattr(value, "addends", None)


def backward_of_terms(
    backward: Callable[[Tensor], None], loss: Tensor, terms: Mapping[str, Term]
) -> None:
    """Call ``backward(loss)``, and keep the means over nothing out of that pass.

    Their weight of 0 is not enough, since their own division by 0 turns it into NaN. Leaving the
    pass out is no way either: a rank must send its gradients, and a count may be on the device.
    """
    if len(terms) == 1:
        (term,) = terms.values()
        if (type(term.count) is float or type(term.count) is int) and term.count:
            return backward(loss)
    hooks = []
    counts = [term.count for term in terms.values()]
    if not any(count is None or isinstance(count, Tensor) or count for count in counts):
        hooks += [node.register_prehook(_gate(None)) for node in _nodes(loss, ("",))]
    else:
        for value, count, *_ in terms.values():
            if isinstance(value, Tensor) and (isinstance(count, Tensor) or count == 0):
                gate = _gate(count if isinstance(count, Tensor) else None)
                hooks += [node.register_prehook(gate) for node in _nodes(value, _ARITHMETIC)]
    try:
        backward(loss)
    finally:
        for hook in hooks:
            hook.remove()


def _nodes(value: Tensor, through: tuple[str, ...]) -> list[Any]:
    """List the autograd nodes that lead to `value`, going on past those whose names start so."""
    found: dict[Any, None] = {}
    waiting: list[Any] = [value.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found[node] = None
            if node.name().startswith(through):
                waiting += [earlier for earlier, _ in node.next_functions]
    return list(found)


def _gate(count: Tensor | None) -> Any:
    """Return a hook that replaces gradients by zeros, unless there is a `count` other than 0."""

    def passed(gradient: Tensor) -> Tensor:
        return torch.zeros_like(gradient) if count is None else gradient.where(count != 0, 0)

    return lambda gradients: tuple(None if each is None else passed(each) for each in gradients)
