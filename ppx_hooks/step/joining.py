"""The weights that make the losses of pieces and ranks add up to the joined batch's loss."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import Addends
from ppx_hooks.step.counting.terms import MAIN, Count, Term, counts_of, is_zero, on_host
from ppx_hooks.step.counting.trace import is_short


class Counts:
    """What each term of a loss is a mean over, in some pieces.

    Attributes:
        has_new_terms: Whether one of the pieces has had a term that the verdict lacks.
    """

    def __init__(self, by_key: Mapping[str, Any] | None = None, samples: float = 0.0) -> None:
        self.by_key: dict[str, Any] = {MAIN: 0.0, **(by_key or {})}
        self.samples, self.has_new_terms = samples, False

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
        message = [numbers[MAIN], self.samples, self.has_new_terms, len(numbers) > 1, on_device]
        total, joined.samples, *flags = ranks.tally("an update", message).result()
        joined.by_key, (joined.has_new_terms, several, on_device) = {MAIN: total}, map(bool, flags)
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
    if (ranks := manager.ranks.data).size == 1:
        return loss
    terms = {MAIN: Term(loss, 0.0 if manager.batch_size == 0 else on_host(count))}
    _keep_out_empty_means(loss, terms)
    return Counts(counts_of(terms), 1).over(ranks, loss.device).share(loss, terms, ranks.size)


def joined_loss(
    terms: Sequence[tuple[str, Term]], own: Counts, joined: Counts
) -> tuple[Any, Count, Addends]:
    """Return a value, its weight and its addends, from the terms of this rank's pieces.

    The weighted mean of the ranks' values is the joined loss.
    """
    if not terms:
        return torch.zeros(()), 0, ()
    is_one_mean = len(joined.by_key) == 1 and not any(term.times for _, term in terms)
    if is_one_mean and len(terms) == 1:
        return terms[0][1].value, own.by_key[MAIN], ()
    totals: dict[str, Any] = {}
    for key, (value, count, times) in terms:
        total = total_of(value, count * joined.samples / times if times else count)
        totals[key] = totals[key] + total if key in totals else total
    if is_one_mean:
        return totals[MAIN] / own.nonzero(MAIN), own.by_key[MAIN], ()
    part = own.samples / joined.samples
    means = {key: total / joined.nonzero(key) / part for key, total in totals.items()}
    addends = tuple((means.get(key, 0.0), count * part) for key, count in joined.by_key.items())
    return sum(means.values()), joined.nonzero(MAIN) * part, addends if addends[1:] else ()


def total_of(mean: Tensor, count: Any) -> Tensor:
    """Return a mean times its count, in at least 32 bits. A mean over nothing gives 0."""
    total: Tensor = mean.to(torch.promote_types(mean.dtype, torch.float32)) * count
    if isinstance(count, Tensor):
        return total.where(count != 0, 0)
    return total if count else torch.zeros_like(total)


def addends_of(terms: Mapping[str, Term]) -> Addends:
    """Return several terms as a log takes them. One alone needs no such list."""
    return tuple((t.value.detach(), t.count) for t in terms.values()) if len(terms) > 1 else ()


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
    """Add hooks that stop the gradients of means over nothing. Return those to remove afterwards.

    Their weight of 0 is not enough, since their own division by 0 turns it into NaN. Leaving the
    pass out is no way either: a rank must send its gradients, and a count may be on the device.
    """
    counts = [t.count for t in terms.values() if isinstance(t.count, Tensor) or t.count == 0]
    if sum(map(is_zero, counts)) == len(terms):
        return [node.register_prehook(_zeros) for node in _inner_nodes(loss)]
    if counts and loss.grad_fn is not None:
        is_empty = functools.reduce(operator.or_, (count == 0 for count in counts))
        _drop_nans(loss.grad_fn, is_empty, set())
    return []


def _inner_nodes(loss: Tensor) -> Iterator[Any]:
    """Yield the autograd nodes of a loss, except those of parameters, which outlive the pass."""
    seen: set[Any] = {None}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield from [node] if node.next_functions else ()


def _zeros(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)


def _drop_nans(node: Any, is_empty: Any, hooked: set[int]) -> None:
    """If `is_empty`, have a node pass on 0 for NaN, and so the nodes below it that give scalars."""
    earlier = [each for each, _ in node.next_functions]

    def cleaned(below: Any, gradient: Any) -> Any:
        if below is None or not is_short(gradient):
            return gradient
        if id(below) not in hooked and below.next_functions:
            hooked.add(id(below))
            _drop_nans(below, is_empty, hooked)
        finite = gradient.nan_to_num(0, 0, 0)
        return finite if is_empty is True else finite.where(is_empty, gradient)

    node.register_hook(lambda gradients, _: tuple(map(cleaned, earlier, gradients)))
