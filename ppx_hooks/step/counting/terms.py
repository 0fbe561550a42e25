"""A loss as a sum of terms, each with the count that it is a mean over.

The loss of several batches joined is the sum of each term's own weighted mean. A cross-entropy
over 7 tokens plus an auxiliary loss over 2 samples needs both counts.
"""

import collections
import copy
import enum
import functools
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppx_hooks._support.internals.autograd import denominator_of
from ppx_hooks.batches.splitting import lists_samples
from ppx_hooks.step.counting.trace import (
    CLASS_LOSSES,
    DIVISIONS,
    INVERSIONS,
    LOSSES,
    POOLED,
    SUMMING,
    UNDIVIDED,
    Call,
    Trace,
)

#: A count stays a tensor while it is on an accelerator, since reading it would be a wait.
Count = float | Tensor
#: The key of the term that holds all sums.
SUMS = "sums"
IGNORED = -100
#: Up to this many labels are counted faster in a list than by torch.
FEW_LABELS = 256

_SAME_VALUE = frozenset(
    {"bfloat16", "clone", "contiguous", "cpu", "detach", "double", "flatten", "float", "half"}
    | {"item", "__float__", "reshape", "squeeze", "to", "type", "type_as", "unsqueeze", "view"}
)
_FACTORIES = frozenset({"empty", "full", "new_tensor", "new_zeros", "ones", "tensor", "zeros"})
_LOWER_BOUNDS = frozenset({"clamp", "clamp_", "clamp_min", "clamp_min_", "clip", "max", "maximum"})


class Kind(enum.Enum):
    """How a term depends on the items of its batch."""

    MEAN = enum.auto()
    SUM = enum.auto()
    #: It does not depend on them, as with a penalty on the weights.
    CONSTANT = enum.auto()
    #: A function of means, such as a root. No weighting gives its value on the joined batch.
    NONLINEAR = enum.auto()
    #: It was computed where no call can be seen, as in TorchScript.
    UNSEEN = enum.auto()


class Term(NamedTuple):
    """One addend of a loss. A sum and a constant have no count.

    Attributes:
        site: The call that made it.
        shape: That of the tensor which it is a sum of, before any division.
    """

    value: Any
    count: Any
    kind: Kind = Kind.MEAN
    site: Hashable = None
    shape: tuple[int, ...] = ()


class Samples(float):
    """Stands for the size of the batch, where that is not known yet or differs between calls."""


class Scored(NamedTuple):
    """The scores and the class numbers that a cross-entropy compared."""

    scores: Tensor
    target: Tensor
    ignore_index: int


def declare_count(mean: Tensor, count: Any) -> None:
    """Note what a loss says it is a mean over. The note travels with the tensor."""
    mean.declared_count = count  # type: ignore[attr-defined]


def declared_count(value: Any) -> Any:
    """Return what `declare_count` noted of a value, or None."""
    return getattr(value, "declared_count", None)


def is_zero(count: Any) -> bool:
    """Return whether a count is known to be 0, without a wait for a device."""
    return (type(count) is int or type(count) is float) and not count


def on_host(count: Any) -> Count:
    """Return a count as a number, unless that would wait for a device."""
    if type(count) is Tensor and count.is_cpu:
        return float(count.item())
    if type(count) is int:
        return float(count)
    if isinstance(count, float | torch.SymInt | torch.SymFloat):  # A size may vary in a graph.
        return count  # type: ignore[return-value]
    return count.detach() if isinstance(count, Tensor) else float(count)


class Expression:
    """The terms of each scalar that a trace saw being made.

    Args:
        samples: The size of the batch, which is the count of a term that shows no other.
        loops: The calls that are known to be made once for each sample, which a batch of one
            sample does not show. Those that this trace shows are added.
        models: Those whose weights a sum may be a penalty on.
        batch: The batch, if it is at hand. It may show that it holds its samples one by one.

    Attributes:
        scored: What each cross-entropy compared, if the trace kept that.
        class_options: The class weights and the ignored class of the latest mean cross-entropy.
        recounts: Whether a division changed what a mean is over. Its autograd node would take
            that for a scale, and may agree by chance, as on a batch without padding.
    """

    def __init__(
        self,
        trace: Trace,
        samples: float,
        loops: set[Hashable],
        models: Collection[nn.Module],
        batch: Any = None,
    ) -> None:
        self._models, self._batch = models, batch
        self.scored: list[Scored] = []
        self.class_options: tuple[Tensor | None, int] | None = None
        self.recounts = False
        self._trace, self._samples, self._loops = trace, samples, loops
        self._rows: dict[Hashable, list[int]] = {}
        self._class_sites: set[Hashable] = set()
        # All by id. The trace keeps the objects alive.
        self._terms: dict[int, list[Term]] = {}
        self._stacks: dict[int, list[Any]] = {}
        self._unbounded: dict[int, Any] = {}
        self._inverted: dict[int, Any] = {}
        for call in trace.calls:
            terms = self._read(call)
            if (count := declared_count(call.result)) is not None:
                terms = [Term(call.result, count, Kind.MEAN, "declared")]
            if terms is not None:
                self._terms[id(call.result)] = terms

    def knows(self, value: Any) -> bool:
        """Return whether the trace saw `value` being made."""
        return id(value) in self._terms

    def made_as(self, value: Any) -> Any:
        """Return the scalar of the trace that `value` is, or was detached from, or else None."""
        if self.knows(value):
            return value
        if type(value) is not Tensor or value.ndim:
            return None
        made = (call.result for call in reversed(self._trace.calls) if type(call.result) is Tensor)
        return next((x for x in made if self.knows(x) and x.data_ptr() == value.data_ptr()), None)

    def terms_of(self, value: Any) -> dict[str, Term]:
        """Return the terms of a scalar, under keys that are the same for every batch and rank.

        The first is the main one, whose count is the tokens: a cross-entropy over class numbers,
        or else a mean whose divisor was counted in the batch.
        """
        terms = self._of(value)
        if isinstance(value, Tensor) and not self.knows(value) and terms[0].kind is Kind.CONSTANT:
            terms = [Term(value, self._samples, Kind.UNSEEN)]
        if not self._trace.knows_origins:
            terms = [self._by_shape(t) if t.kind is Kind.SUM and t.site else t for t in terms]
        constants = [term.value for term in terms if term.kind is Kind.CONSTANT]
        sums = [term.value for term in terms if term.kind is Kind.SUM]
        means = [term for term in terms if term.kind not in (Kind.CONSTANT, Kind.SUM)]
        if sums and not means and not constants:
            return {SUMS: Term(value, None, Kind.SUM)}
        if not (sums or means) and self.knows(value) and self._of_other_data is not None:
            # A sum may still be a penalty on the weights. Any shares that add up to 1 suit a mean.
            other = self._of_other_data.terms_of(value)
            if all(term.kind is Kind.MEAN for term in other.values()):
                return other
        if not (sums or means) or self._is_loop_over_samples(means):
            return {"samples": Term(value, self._samples)}
        means = _with_one_for_each_divisor(means)
        if not sums and len(means) == 1:  # Any weights that add up to 1 suit a constant.
            return {_key(means[0].site, 1): Term(value, on_host(means[0].count), means[0].kind)}
        keyed: dict[str, Term] = {}
        repeats: collections.Counter[Hashable] = collections.Counter()
        means.sort(key=lambda t: (t.site not in self._class_sites, not torch.is_tensor(t.count)))
        for term in means:
            repeats[term.site] += 1
            keyed[_key(term.site, repeats[term.site])] = term._replace(count=on_host(term.count))
        if sums:
            keyed[SUMS] = Term(sum(sums), None, Kind.SUM)
        if constants:
            keyed["constants"] = Term(sum(constants), self._samples)
        return keyed

    def counts_of(self, values: Mapping[Any, Any]) -> dict[Any, Count]:
        """Return the count of each of the values that was seen to be one mean."""
        return counts_of_means(self.terms_of_each(values))

    def terms_of_each(self, values: Mapping[Any, Any]) -> dict[Any, dict[str, Term]]:
        """Return the terms of each of the values that the trace saw being made."""
        made = ((key, self.made_as(value)) for key, value in values.items())
        return {key: self.terms_of(value) for key, value in made if value is not None}

    @functools.cached_property
    def _of_other_data(self) -> "Expression | None":
        """If the trace never read its batch, the reading in which any tensor may hold items.

        A step function may mask or filter its batch first, and close over the result.
        """
        if not self._trace.knows_origins or any(any(c.from_batch) for c in self._trace.calls):
            return None
        trace = copy.copy(self._trace)
        trace.knows_origins = False
        expression = Expression(trace, self._samples, self._loops, self._models, self._batch)
        self.recounts |= expression.recounts
        return expression

    def _by_shape(self, term: Term) -> Term:
        """Tell a sum over items from a penalty on the weights, when only its shape is known."""
        if any(p.shape == term.shape for model in self._models for p in model.parameters()):
            return term._replace(kind=Kind.CONSTANT)
        has_rows = self._samples > 1 and term.shape and term.shape[0] % self._samples == 0
        doubtful = {math.prod(shape) for shape, _ in self._trace.possible_means}
        doubtful.update(map(len, self._stacks.values()))
        if (has_rows or term.shape[:1] == (1,)) and math.prod(term.shape) not in doubtful:
            return term
        return term._replace(count=self._samples, kind=Kind.UNSEEN)

    def _is_loop_over_samples(self, terms: list[Term]) -> bool:
        """Return whether one call made a term for each sample, as against one for each head."""
        sites = [term.site for term in terms]
        if self._samples > 1 and len(sites) >= self._samples:
            for site, repeats in collections.Counter(sites).items():
                if repeats == self._samples and (
                    self._trace.took_rows
                    or any(rows % repeats for rows in self._rows.get(site, ()))
                    or lists_samples(self._batch, repeats)
                ):
                    self._loops.add(site)
        return not self._loops.isdisjoint(sites)

    def _of(self, value: Any) -> list[Term]:
        if (terms := self._terms.get(id(value))) is not None:
            return terms
        if (count := declared_count(value)) is not None:
            return [Term(value, count, Kind.MEAN, "declared")]
        if isinstance(value, Tensor) and self._trace.origin(value):
            return [Term(value, self._samples, Kind.UNSEEN)]
        return [] if type(value) is int and value == 0 else [Term(value, None, Kind.CONSTANT)]

    def _is_constant(self, value: Any) -> bool:
        return all(term.kind is Kind.CONSTANT for term in self._of(value))

    def _read(self, call: Call) -> list[Term] | None:
        """Return the terms of a call's result."""
        name, args, result = call.name, call.args, call.result
        if name in LOSSES:
            return self._loss(call)
        if name == "overwrite":
            for terms in self._terms.values():
                terms[:] = [t._replace(value=result) if t.value is args[0] else t for t in terms]
            return None
        if name == "stack":
            self._stacks[id(result)] = list(args[0])
            return None
        first = args[0] if args else None
        if name in _SAME_VALUE or (name in ("mean", "sum") and self.knows(first)):
            if id(first) in self._unbounded:
                self._unbounded[id(result)] = self._unbounded[id(first)]
            return self._terms.get(id(first))
        if result.ndim and name not in _FACTORIES and not any(map(self.knows, args)):
            return None
        if (name in ("mean", "nanmean") or name.strip("_") in SUMMING) and args:
            return self._reduction(call)
        if name in INVERSIONS and (len(args) == 1 or self._is_constant(args[1])):
            self._inverted[id(result)] = first
        elif name in DIVISIONS and len(args) == 2 and self._is_constant(first):
            self._inverted[id(result)] = args[1]
        if name in _LOWER_BOUNDS:  # As in mask.sum().clamp(min=1), which only avoids 0 / 0.
            self._unbounded[id(result)] = next(filter(self.knows, args), result)
        scalars = not call.kwargs and not any(isinstance(value, torch.Size) for value in args)
        return (self._arithmetic(call) if scalars else None) or self._function(call)

    def _loss(self, call: Call) -> list[Term] | None:
        parameters = LOSSES[call.name]
        given = parameters | dict(zip(parameters, call.args, strict=False)) | call.kwargs
        inputs = given[next(iter(parameters))]
        target: Any = given.get("target")
        has_classes = call.name in CLASS_LOSSES and not target.is_floating_point()
        if has_classes:
            ignored = IGNORED if given["ignore_index"] is None else given["ignore_index"]
            if isinstance(inputs, Tensor) and "linear_weight" not in given:
                self.scored.append(Scored(inputs, target, ignored))
        if call.result.ndim:
            return None
        if not self._reads_batch(call):
            return [Term(call.result, None, Kind.CONSTANT)]
        shape = self._shape(call, inputs)
        if given["reduction"] == "sum" or given.get("size_average") is False:
            return [Term(call.result, None, Kind.SUM, shape=shape)]
        count: Any = math.prod(shape)
        if has_classes:
            count = scored_weight(call.result, target, given["weight"], ignored)
            self.class_options = given["weight"], ignored
            self._class_sites.add((call.name, call.site))
        elif call.name in CLASS_LOSSES:
            count = count // shape[min(1, len(shape) - 1)]
        elif given["reduction"] == "batchmean":
            count = shape[0] if shape else 1
        elif call.name == "ctc_loss":
            count = shape[1] if len(shape) == 3 else 1
        elif call.name in ("mse_loss", "l1_loss") and given.get("weight") is not None:
            weight = given["weight"]
            count = weight.sum() if isinstance(weight, Tensor) else count
        return [Term(call.result, count, Kind.MEAN, (call.name, call.site))]

    def _shape(self, call: Call, reduced: Any) -> tuple[int, ...]:
        shape = tuple(reduced.shape if isinstance(reduced, Tensor) else reduced)
        self._rows.setdefault((call.name, call.site), []).append(shape[0] if shape else 1)
        return shape

    def _reads_batch(self, call: Call) -> bool:
        values = (*call.args, *call.kwargs.values())
        if self._trace.knows_origins:
            return any(call.from_batch) or bool(self._trace.origin(values[len(call.args) :]))
        # Any tensor that is no scalar may have come from the batch.
        return call.name not in _FACTORIES and any(
            isinstance(value, torch.Size) or getattr(value, "ndim", 0) for value in values
        )

    def _reduction(self, call: Call) -> list[Term]:
        reduced = (value for value in call.args if isinstance(value, Tensor | torch.Size))
        shape, site = self._shape(call, next(reduced, ())), (call.name, call.site)
        if (parts := self._stacks.get(id(call.args[0]))) is not None:
            terms = [term for part in parts for term in self._of(part)]
            share = len(parts) if call.name == "mean" else 1
            may_be_items = call.name == "mean" or len(parts) == self._samples
            if not (may_be_items and _are_items(terms)):
                return [term._replace(value=term.value / share) for term in terms]
        if not self._reads_batch(call):
            return [Term(call.result, None, Kind.CONSTANT)]
        if call.divided_by is None and self._trace.knows_origins and max(call.from_batch) == POOLED:
            # A function of sums over the batch, such as a Dice score for each class.
            return [Term(call.result, self._samples, Kind.NONLINEAR, site)]
        if call.divided_by is not None and call.divided_by is not UNDIVIDED:
            if call.name != "mean" or max(call.from_batch) == POOLED:
                self.recounts |= call.name == "mean"
                return [Term(call.result, self._count(call.divided_by), Kind.MEAN, site)]
            if isinstance(call.divided_by, Tensor) and _is_mean(self._of(call.divided_by)):
                self.recounts = True  # (errors * mask / mask.mean()).mean()
                return [Term(call.result, call.divided_by * math.prod(shape), Kind.MEAN, site)]
        if call.name == "mean" and self._may_be_normalised(shape):
            return [Term(call.result, self._samples, Kind.UNSEEN, site)]
        if call.name == "nanmean":
            return [Term(call.result, (~call.args[0].isnan()).sum(), Kind.MEAN, site)]
        if call.name == "mean" and call.divided_by is not UNDIVIDED:
            return [Term(call.result, math.prod(shape), Kind.MEAN, site)]
        return [Term(call.result, None, Kind.SUM, site, shape)]

    def _may_be_normalised(self, shape: tuple[int, ...]) -> bool:
        """Return whether compiled code may have weighted such a tensor by mask / mask.mean()."""
        return any(
            _is_mean(self._terms.get(id(divisor), []))
            and (shape[:1] == divided[:1] or math.prod(shape) == math.prod(divided))
            for divided, divisor in self._trace.possible_means
            if divisor is not None
        )

    def _count(self, divisor: Any) -> Any:
        return self._unbounded.get(id(divisor), divisor)

    def _arithmetic(self, call: Call) -> list[Term] | None:
        """Return the terms of a result that is linear in those of its arguments, or else None."""
        name, result = call.name.strip("_"), call.result
        if name == "neg":
            return self._scaled(call.args[0], -1, result)
        if len(call.args) != 2:
            return None
        left, right = call.args
        if name in ("add", "radd"):
            return self._of(left) + self._of(right)
        if name in ("sub", "rsub"):
            left, right = (left, right) if name == "sub" else (right, left)
            return self._of(left) + [t._replace(value=-t.value) for t in self._of(right)]
        if name in ("mul", "rmul", "multiply"):
            return self._product(left, right, result) or self._product(right, left, result)
        return self._quotient(left, right, result) if name in DIVISIONS else None

    def _scaled(self, value: Any, factor: Any, result: Tensor) -> list[Term]:
        terms = self._of(value)
        if len(terms) == 1:
            return [terms[0]._replace(value=result)]
        return [term._replace(value=term.value * factor) for term in terms]

    def _product(self, value: Any, factor: Any, result: Tensor) -> list[Term] | None:
        terms = self._of(value)
        if not isinstance(value, Tensor):
            return None
        if type(factor) is float and factor and _are_sums(terms):
            for size in _sizes(terms):
                if math.isclose(factor * size, 1, rel_tol=1e-12):
                    return [Term(result, size, Kind.MEAN, terms[0].site)]
        if self._is_constant(factor):
            return self._scaled(value, factor, result)
        if id(factor) in self._inverted:
            return self._quotient(value, self._inverted[id(factor)], result)
        if _are_sums(self._of(factor)) and not factor.is_floating_point() and _is_mean(terms):
            return [Term(result, None, Kind.SUM)]  # A mean times a count.
        return None

    def _quotient(self, value: Any, divisor: Any, result: Tensor) -> list[Term] | None:
        terms = self._of(value)
        is_learned = isinstance(divisor, Tensor) and divisor.requires_grad
        below = [t for t in self._of(self._count(divisor)) if t.kind is not Kind.CONSTANT]
        site = "divided", terms[0].site if terms else None
        if _is_mean(terms) and _is_mean(below) and not is_learned:  # x.mean() / mask.mean()
            self.recounts = True
            return [Term(result, below[0].count * below[0].value, Kind.MEAN, site)]
        # Whatever an unknown reduction adds up, the script says how many items that was.
        is_counted = len(terms) == 1 and terms[0].kind is Kind.NONLINEAR and _are_sums(below)
        if (_are_sums(terms) or is_counted) and not is_learned:
            count = self._count(divisor)
            if type(divisor) is int and divisor == 1 and 1 not in _sizes(terms):
                count = result.detach() != 0  # max(n, 1) hides a count of 0.
            return [Term(result, count, Kind.MEAN, site, terms[0].shape)]
        if _is_scaled_sum(terms) and _are_sums(below) and not is_learned:  # sum / log(2) / count
            self.recounts = True
            return [terms[0]._replace(value=result, count=self._count(divisor))]
        if not self._is_constant(divisor):
            return None
        if _is_mean(terms) and type(divisor) is int and divisor in _sizes(terms):
            self.recounts = True
            return [terms[0]._replace(value=result, count=terms[0].count * divisor)]  # sum / B / T
        return self._scaled(value, 1 / divisor if len(terms) > 1 else None, result)

    def _function(self, call: Call) -> list[Term]:
        """Return the one term of any other function."""
        values = [*call.args, *call.kwargs.values()]
        values = [v for v in values if isinstance(v, Tensor) and (not v.ndim or self.knows(v))]
        inner = [term for value in values for term in self._of(value)]
        inner = [term for term in inner if term.kind is not Kind.CONSTANT]
        site = call.name, call.site
        if not inner and (call.name in _FACTORIES or not self._reads_batch(call)):
            return [Term(call.result, None, Kind.CONSTANT)]
        is_unseen = any(
            term.kind is Kind.UNSEEN and term.value.is_floating_point() for term in inner
        )
        if is_unseen or not (inner or _is_builtin(call.name)):
            return [Term(call.result, self._samples, Kind.UNSEEN, site)]
        counts = [t.count for t in inner if t.count is not None and t.value.is_floating_point()]
        count = counts[0] if len(counts) == 1 else self._samples
        # These two only replace the NaN of a mean over nothing.
        is_guard = call.name in ("nan_to_num", "where") and len(counts) == 1
        return [Term(call.result, count, Kind.MEAN if is_guard else Kind.NONLINEAR, site)]


def counts_of_means(seen: Mapping[Any, Mapping[str, Term]]) -> dict[Any, Count]:
    """Return the count of each value whose terms are one mean."""
    only = {key: next(iter(terms.values())) for key, terms in seen.items() if len(terms) == 1}
    return {key: on_host(term.count) for key, term in only.items() if term.kind is Kind.MEAN}


def _is_builtin(name: str) -> bool:
    return hasattr(torch, name) or hasattr(Tensor, name)


def _sizes(terms: list[Term]) -> list[int]:
    """List the sizes of the tensors that the terms are sums of."""
    return [size for term in terms if term.shape for size in (*term.shape, math.prod(term.shape))]


def _is_mean(terms: list[Term]) -> bool:
    return len(terms) == 1 and terms[0].kind is Kind.MEAN


def _are_items(terms: list[Term]) -> bool:
    """Return whether a loop has made the terms, and not as means, such as a sum for each sample."""
    sites = [term.site for term in terms if term.kind is not Kind.CONSTANT]
    is_loop = len(sites) == 1 or len(set(sites)) < len(sites)
    return is_loop and all(term.kind is not Kind.MEAN for term in terms)


def _is_scaled_sum(terms: list[Term]) -> bool:
    """Return whether the terms are one sum that a plain number has divided."""
    return _is_mean(terms) and bool(terms[0].shape) and not isinstance(terms[0].count, Tensor)


def _with_one_for_each_divisor(means: list[Term]) -> list[Term]:
    """Add up the terms that one and the same tensor has divided."""
    joined: dict[int, Term] = {}
    for term in means:
        key = id(term.count if term.kind is Kind.MEAN and torch.is_tensor(term.count) else term)
        first = joined.get(key)
        joined[key] = first._replace(value=first.value + term.value) if first else term
    return list(joined.values())


def _are_sums(terms: list[Term]) -> bool:
    kinds = {term.kind for term in terms}
    return Kind.SUM in kinds and kinds <= {Kind.SUM, Kind.CONSTANT}


@functools.lru_cache(maxsize=1024)
def _key(site: Hashable, repeat: int) -> str:
    return f"{site} {repeat}"


def scored_weight(loss: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Any:
    """Return the denominator of a cross-entropy over class numbers."""
    if weight is not None:
        if (saved := denominator_of(loss)) is not None:
            return saved
        kept = target != ignored
        return (weight[target.long() * kept] * kept).sum()
    if type(target) is Tensor and target.is_cpu:
        shape = target.shape
        if len(shape) == 1 and shape[0] <= FEW_LABELS:
            return shape[0] - target.tolist().count(ignored)
        if target.dtype is torch.int64:
            return int(np.count_nonzero(target.numpy() != ignored))
    return (target.long() != ignored).sum()
