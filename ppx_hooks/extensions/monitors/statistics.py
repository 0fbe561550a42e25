"""ParameterStatistics: the size and spread of weights and gradients."""

import collections
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER
from ppx_hooks._support.internals.tensors import norms
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.tensors import KINDS, choices, chosen_models, whole_tensors
from ppx_hooks.manager import ExtensionsManager

STATISTICS = ("mean", "std", "min", "max", "norm")
# On the CPU, torch adds up a norm in float32, which is off by 0.4% at 50 million values.
_PIECE = 2**18
#: The stems of some keys, and by statistic a value for each.
_Table = tuple[tuple[str, ...], dict[str, Tensor]]


class ParameterStatistics(StockExtension):
    """Reports ``weights/<parameter>/<statistic>`` and ``gradients/<parameter>/<statistic>``.

    Gradients are those of the latest update, after any clipping. With several models, the model's
    name follows "weights" or "gradients". It does not wait for the device.

    Args:
        model: The model to look at, or its name. By default, all.
        of: "weights", "gradients", or both.
        statistics: Any of "mean", "std", "min", "max" and "norm".
        depth: Joins parameters whose names agree in this many parts: 1 gives values for each child
            module, and 0 for the whole model.
    """

    trigger = (1, "epoch")
    priority = PRIORITY_WRITER
    needs_all_ranks = reads_update = True
    reads_outputs = False
    same_on_all_ranks = True

    def __init__(
        self,
        model: str | nn.Module | None = None,
        *,
        of: str | Iterable[str] = KINDS,
        statistics: str | Iterable[str] = STATISTICS,
        depth: int | None = None,
    ) -> None:
        self._model, self._kinds = model, choices("of", of, KINDS)
        self._statistics = choices("A statistic", statistics, STATISTICS)
        self._depth = None if depth is None else arguments.whole("depth", depth, least=0)

    def initialize(self, manager: ExtensionsManager) -> None:
        chosen_models(manager, self._model)  # A wrong name is an error now, not an epoch later.

    @torch.no_grad()
    def __call__(self, manager: ExtensionsManager) -> None:
        # Norms alone take one call for all tensors, which allows them in every iteration.
        tabulate = _norms if self._statistics == ["norm"] else _all_statistics
        for kind in self._kinds:
            for name in chosen_models(manager, self._model):
                tensors = whole_tensors(manager, kind, name)
                stems, columns = tabulate((self._group(stem, key), t) for stem, key, t in tensors)
                for statistic in self._statistics if stems else ():
                    column = columns[statistic]
                    values = column.tolist() if column.is_cpu else column.unbind()
                    keys = (f"{stem}/{statistic}" for stem in stems)
                    manager.observation.update(zip(keys, values, strict=True))

    def _group(self, stem: str, parameter: str) -> str:
        """Return the start of the keys that a parameter counts towards."""
        group = ".".join(parameter.split(".")[: self._depth])
        return f"{stem}/{group}" if group else stem


def _norms(named: Iterable[tuple[str, Tensor]]) -> _Table:
    """Return each stem's norm. The norms of a tensor's pieces stand for it, having its norm."""
    groups = collections.defaultdict(list)
    for stem, tensor in named:
        if tensor.numel() > _PIECE:
            tensor = norms(list(tensor.flatten().split(_PIECE)) if tensor.is_cpu else [tensor])
        groups[stem].append(tensor)
    joined = [parts[0] if len(parts) == 1 else norms(parts) for parts in groups.values()]
    return tuple(groups), {"norm": norms(joined)} if joined else {}


def _all_statistics(named: Iterable[tuple[str, Tensor]]) -> _Table:
    groups = collections.defaultdict(list)
    for stem, tensor in named:
        groups[stem].append(_moments(tensor))
    if not groups:
        return (), {}
    rows = [parts[0] if len(parts) == 1 else _joined(parts) for parts in groups.values()]
    sizes, means, variances, lows, highs = _stacked(rows).T
    norm = (sizes * (variances + means.square())).sqrt()
    return tuple(groups), dict(
        zip(STATISTICS, (means, variances.sqrt(), lows, highs, norm), strict=True)
    )


def _moments(tensor: Tensor) -> Tensor:
    """Return a tensor's size, mean, variance, lowest and highest value."""
    variance, mean = torch.var_mean(tensor, correction=0)
    return torch.stack([tensor.new_full((), tensor.numel()), mean, variance, *tensor.aminmax()])


def _joined(parts: list[Tensor]) -> Tensor:
    """Return the moments of several tensors taken as one, from those of each."""
    sizes, means, variances, lows, highs = _stacked(parts).T
    shares = sizes / sizes.sum()
    mean = (shares * means).sum()
    variance = (shares * (variances + (means - mean).square())).sum()
    return torch.stack([sizes.sum(), mean, variance, lows.min(), highs.max()])


def _stacked(rows: list[Tensor]) -> Tensor:
    return torch.stack([row.to(rows[0].device) for row in rows])
