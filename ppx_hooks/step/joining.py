"""The weights that make the losses of pieces and ranks add up to the joined batch's loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import Addends
from ppx_hooks.step.counting.terms import MAIN, Count, Term, is_zero, on_host

_ARITHMETIC = ("Add", "Div", "Mul", "Neg", "Sub", "ToCopy")


class Counts:
    """What each term of a loss is a mean over, in some pieces.

    Attributes:
        alert: A flag that is set on all ranks if it is on any.
    """

    def __init__(self) -> None:
        self.by_key: dict[str, Any] = {MAIN: 0.0}
        self.samples = 0.0
        self.alert = False

    def add(self, counts: Mapping[str, Any], samples: float) -> None:
        """Add the counts of one piece."""
        self.samples += samples
        for key, count in counts.items():
            self.by_key[key] = self.by_key.get(key, 0.0) + count

    def over(self, ranks: Ranks, device: torch.device) -> "Counts":
        """Return the counts of all ranks together. Those on a device are summed there."""
        if ranks.size == 1:
            return self
        joined = Counts()
        numbers = {key: 0.0 if isinstance(n, Tensor) else n for key, n in self.by_key.items()}
        on_device = any(isinstance(count, Tensor) for count in self.by_key.values())
        message = [numbers[MAIN], self.samples, self.alert, len(numbers) > 1, on_device]
        total, joined.samples, *flags = ranks.tally("an update", message).result()
        joined.by_key, (joined.alert, several, on_device) = {MAIN: total}, map(bool, flags)
        if several:
            parts = ranks.exchange("the terms of a loss", numbers)
            keys = dict.fromkeys(key for part in parts for key in part)
            joined.by_key = {key: sum(part.get(key, 0) for part in parts) for key in keys}
        if on_device:
            zero = torch.zeros((), device=device)
            sums = torch.stack([(zero + self.by_key.get(key, 0)).float() for key in joined.by_key])
            dist.all_reduce(sums)
            if (peers := dist.get_world_size() // ranks.size) > 1:
                sums /= peers  # Tensor peers have each added the same counts.
            joined.by_key = dict(zip(joined.by_key, sums, strict=True))
        return joined

    def correction(self, true: "Counts") -> Count | None:
        """Return the factor for gradients that were weighted by these counts and not by `true`.

        Returns None if no single factor suits all terms, or if finding out would take a wait.
        """
        keys = [key for key, count in true.by_key.items() if not is_zero(count)] or [MAIN]
        factors = [self.nonzero(key) / true.nonzero(key) for key in keys]
        if len(factors) > 1 and not all(
            not isinstance(factor, Tensor) and math.isclose(factor, factors[0], rel_tol=1e-9)
            for factor in factors
        ):
            return None
        factor: Count = factors[0]
        return factor

    def nonzero(self, key: str) -> Any:
        """Return a term's count. The samples stand in for 0, since an estimate may be 0."""
        count, spare = self.by_key.get(key, 0), self.samples or 1
        return count.where(count != 0, spare) if isinstance(count, Tensor) else count or spare

    def share(self, loss: Tensor, terms: Mapping[str, Term], ranks: int) -> Tensor:
        """Return one piece's share of the joined loss, for its backward pass.

        DDP and FSDP divide the gradient by the number of `ranks`, so the share is that much larger.
        """
        divisors = {key: self._divisor(key, term, ranks) for key, term in terms.items()}
        main = divisors.pop(MAIN)
        # Starting from the loss itself lets the hooks on it run, such as those of FSDP.
        share = loss if not isinstance(main, Tensor) and main == 1 else loss / main
        for key, divisor in divisors.items():
            share = share + terms[key].value * (1 / divisor - 1 / main)
        return share

    def _divisor(self, key: str, term: Term, ranks: int) -> Any:
        if is_zero(term.count):
            return math.inf
        divisor = self.nonzero(key) / ranks / term.count
        return divisor * term.times / self.samples if term.times else divisor


def weighted(manager: ExtensionsManager, loss: Tensor, count: Any) -> Tensor:
    """Return a rank's loss scaled so that DDP or FSDP gives the gradient of the joined batch.

    By themselves they weight all ranks alike, which is right only if all have the same count::

        ppx.weighted(manager, loss, (labels != -100).sum()).backward()

    Args:
        count: What the loss is a mean over on this rank. A filler counts as 0. All ranks call this.
    """
    ranks, own = manager.ranks.data, Counts()
    if ranks.size == 1:
        return loss
    terms = {MAIN: Term(loss, 0.0 if manager.batch_size == 0 else on_host(count))}
    own.add(counts_of(terms), 1)
    _keep_out_empty_means(loss, terms)
    return own.over(ranks, loss.device).share(loss, terms, ranks.size)


def counts_of(terms: Mapping[str, Term]) -> dict[str, Any]:
    """Return the count of each term."""
    return {key: term.count for key, term in terms.items()}


class JoinedLoss:
    """The value of the joined loss, from the terms of this rank's pieces."""

    def __init__(self) -> None:
        self._terms: list[tuple[str, Term]] = []

    def add(self, terms: Mapping[str, Term]) -> None:
        """Add one piece."""
        self._terms += [(key, t._replace(value=t.value.detach())) for key, t in terms.items()]

    def result(self, own: Counts, joined: Counts) -> tuple[Any, Count]:
        """Return a value and its weight. The weighted mean over the ranks is the joined loss."""
        if not self._terms:
            return torch.zeros(()), 0
        if len(joined.by_key) == 1 and not any(term.times for _, term in self._terms):
            if len(self._terms) == 1:
                return self._terms[0][1].value, own.by_key[MAIN]
            return self._totals(joined)[MAIN] / own.nonzero(MAIN), own.by_key[MAIN]
        part = own.samples / joined.samples
        means = {key: v / joined.nonzero(key) / part for key, v in self._totals(joined).items()}
        loss = sum(means.values())
        if len(joined.by_key) > 1:
            counts = joined.by_key.items()
            note_addends(loss, tuple((means.get(key, 0.0), n * part) for key, n in counts))
        return loss, joined.nonzero(MAIN) * part

    def _totals(self, joined: Counts) -> dict[str, Any]:
        """Return each term's sum over its items. A mean over nothing is NaN, and adds nothing."""
        totals: dict[str, Any] = {}
        for key, (value, count, times) in self._terms:
            weight = count * joined.samples / times if times else count
            total = value.to(torch.promote_types(value.dtype, torch.float32)) * weight
            if isinstance(count, Tensor):
                total = total.where(count != 0, 0)
            elif not count:
                total = torch.zeros_like(total)
            totals[key] = totals[key] + total if key in totals else total
        return totals


def lone_batch(loss: Tensor, terms: Mapping[str, Term]) -> tuple[Tensor, Count]:
    """Return what `JoinedLoss.result` would for an update of one piece on one rank."""
    loss = loss.detach()
    if len(terms) > 1:
        note_addends(loss, addends_of(terms))
    return loss, terms[MAIN].count


def addends_of(terms: Mapping[str, Term]) -> Addends:
    """Return the terms as a log takes them."""
    return tuple((term.value.detach(), term.count) for term in terms.values())


def note_addends(loss: Any, addends: Addends | None) -> None:
    """Note what a loss is the sum of. The note travels with the tensor, through a script's step."""
    loss.addends = addends


def noted_addends(value: Any) -> Addends | None:
    """Return what `note_addends` noted of a value, or None."""
    return getattr(value, "addends", None)


def backward_of_terms(
    backward: Callable[[Tensor], None], loss: Tensor, terms: Mapping[str, Term]
) -> None:
    """Call ``backward(loss)``, and keep the means over nothing out of that pass."""
    hooks = _keep_out_empty_means(loss, terms)
    try:
        backward(loss)
    finally:
        for hook in hooks:
            hook.remove()


def _keep_out_empty_means(loss: Tensor, terms: Mapping[str, Term]) -> list[Any]:
    """Add hooks that stop the gradients of means over nothing, and return their handles.

    Their weight of 0 is not enough, since their own division by 0 turns it into NaN. Leaving the
    pass out is no way either: a rank must send its gradients, and a count may be on the device.
    """
    hooks = []
    if all(is_zero(term.count) for term in terms.values()):
        # A parameter's own node outlives the pass. Zeros reach it through the others.
        nodes = (node for node in _nodes(loss, ("",)) if node.next_functions)
        hooks += [node.register_prehook(_gate(None)) for node in nodes]
    else:
        for value, count, _ in terms.values():
            if isinstance(value, Tensor) and (isinstance(count, Tensor) or count == 0):
                gate = _gate(count if isinstance(count, Tensor) else None)
                hooks += [node.register_prehook(gate) for node in _nodes(value, _ARITHMETIC)]
    return hooks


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
