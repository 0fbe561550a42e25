"""A loss as a sum of terms, each with the count that it is a mean over.

The loss of several batches joined is the sum of each term's own weighted mean. A cross-entropy
over 7 tokens plus an auxiliary loss over 2 samples needs both counts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppx_hooks.batches.structure import map_batch
from ppx_hooks.reporting.summaries import NO_COUNTS

#: A count stays a tensor while it is on an accelerator, since reading it would be a wait.
Count = float | Tensor
#: The key of a loss's first term. Its count is what a run calls tokens.
MAIN = "loss"
IGNORED = -100


class Piece(NamedTuple):
    """A batch that one forward pass takes.

    Attributes:
        samples: Its size, or what the Handler's `count` gave for it. That of a filler is 0.
        on_host: The same batch from before its move to the device, which can be read at no wait.
        is_collated: Whether the loader knows the size. Otherwise it was read off the shapes.
    """

    batch: Any
    samples: Any
    on_host: Any = None
    is_collated: bool = True


class Addend(NamedTuple):
    """What a trace proposes as one term of a loss.

    Attributes:
        call: The name of the torch function that made it.
        counted: The divisors that were counted in the data: sizes of means, and tensors.
        numbers: The divisors that were plain numbers, which may be counts or scales.
        labels: If it is a loss over class numbers, the weight of those that it scored.
        is_quotient: Whether the script divided it, which may have been by ``max(count, 1)``.
        is_dummy: Whether it was multiplied by 0.
    """

    value: Any
    call: str
    counted: tuple[Any, ...] = ()
    numbers: tuple[Any, ...] = ()
    labels: Any = None
    is_quotient: bool = False
    is_dummy: bool = False

    def divisors(self) -> dict[str, Any]:
        """Return by name what it may be a mean over, the likeliest first."""
        every = self.counted + self.numbers
        found = {"counted": _product(self.counted)} if self.counted else {}
        if self.numbers:
            found["numbers"] = _product(self.numbers)
        if len(every) > 1:
            found |= {str(-place): every[-place] for place in range(1, len(every) + 1)}
        return found

    def with_each(self, change: Callable[[Any], Any]) -> "Addend":
        """Return it with `change` applied to its value and to each divisor."""
        counted, numbers = (tuple(map(change, each)) for each in (self.counted, self.numbers))
        value, labels = change(self.value), change(self.labels)
        return self._replace(value=value, counted=counted, numbers=numbers, labels=labels)

    def divisor(self, name: str = "") -> Any:
        """Return one of the `divisors`, or failing that the likeliest, or None."""
        found = self.divisors()
        return found[name] if name in found else next(iter(found.values()), None)


def as_one(value: Any, addends: Sequence[Addend]) -> Addend:
    """Return several addends as one, with the first's divisors. Its labels are not those of all."""
    is_dummy, labels = all(each.is_dummy for each in addends), addends[0].labels
    return addends[0]._replace(
        value=value, is_dummy=is_dummy, labels=None if addends[1:] else labels
    )


def _product(factors: Sequence[Any]) -> Any:
    return math.prod(factors[1:], start=factors[0])


class Scored(NamedTuple):
    """The scores and the class numbers that a cross-entropy compared."""

    scores: Tensor
    target: Tensor
    ignore_index: int


class Seen(NamedTuple):
    """One forward pass, before anything has been decided about it.

    Attributes:
        result: What the function that computed the loss returned.
        declared: The count that came with the loss, if any.
        addends: By a key that is the same for every batch. None if the pass was not watched.
        counts: By key, what the values that were reported or returned beside it are means over.
        scored: What each cross-entropy compared, if that was asked for.
        ignored: The whole numbers that tensors were compared with, which may stand for padding.
    """

    result: Any
    loss: Any
    declared: Any = None
    addends: Mapping[str, Addend] | None = None
    counts: Mapping[str, Any] = NO_COUNTS
    scored: Sequence[Scored] = ()
    ignored: Sequence[int] = ()


class Term(NamedTuple):
    """A part of a loss, with its count.

    Attributes:
        times: For a sum, the samples of its batch: it is their number times a mean. Otherwise 0.
    """

    value: Any
    count: Any
    times: float = 0


class Measured(NamedTuple):
    """One batch's loss, and how it joins with others.

    Attributes:
        terms: They add up to the loss. `MAIN` comes first.
        items: The weight of the batch's other values: its declared count, or else its samples.
        counts: By key, the counts of those that have their own.
        shows_count: Whether the count of the main term is the loss's own, and no stand-in.
        has_new_terms: Whether it has a term that the verdict lacks.
    """

    result: Any
    loss: Any
    terms: dict[str, Term]
    items: Count
    scored: Sequence[Scored] = ()
    counts: Mapping[str, Count] = NO_COUNTS
    shows_count: bool = True
    has_new_terms: bool = False


def counts_of(terms: Mapping[str, Term]) -> dict[str, Count]:
    """Return the count of each term."""
    return {key: term.count for key, term in terms.items()}


def detached(data: Any, device: torch.device | None = None) -> Any:
    """Return nested tensors without their graph, on `device` or where they are."""
    return map_batch(data, lambda x: x.detach().to(device) if isinstance(x, Tensor) else x)


def declare_count(mean: Tensor, count: Any) -> None:
    """Note what a loss says it is a mean over, on the tensor: `Outputs` has no such field."""
    mean.declared_count = count  # type: ignore[attr-defined]


def declared_count(value: Any) -> Any:
    """Return what `declare_count` noted of a value, or None."""
    return getattr(value, "declared_count", None)


def is_zero(count: Any) -> bool:
    """Return whether a count is known to be 0, without a wait for a device."""
    return not isinstance(count, Tensor) and count == 0


def on_host(count: Any) -> Count:
    """Return a count as a number, unless that would wait for a device."""
    if not isinstance(count, Tensor):
        return count if isinstance(count, torch.SymInt | torch.SymFloat) else float(count)  # type: ignore[return-value]
    if type(count) is Tensor and count.is_cpu:
        return float(count.item())
    # Counts are added up, and bfloat16 cannot go on from 256 to 257.
    return count.detach().reshape(()).to(torch.promote_types(count.dtype, torch.float32))
