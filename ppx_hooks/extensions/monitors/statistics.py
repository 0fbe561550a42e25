"""ParameterStatistics: the size and spread of weights and gradients."""

import collections
import itertools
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
        only_norms = self._statistics == ["norm"]
        for kind, name in itertools.product(self._kinds, chosen_models(manager, self._model)):
            groups = collections.defaultdict(list)
            for stem, key, tensor in whole_tensors(manager, kind, name):
                group = ".".join(key.split(".")[: self._depth])
                summary = _with_same_norm(tensor) if only_norms else _moments(tensor)
                groups[f"{stem}/{group}" if group else stem].append(summary)
            if groups:
                join = norms if only_norms else _joined
                rows = [parts[0] if len(parts) == 1 else join(parts) for parts in groups.values()]
                columns = {"norm": norms(rows)} if only_norms else _statistics(rows)
                for statistic in self._statistics:
                    column, keys = columns[statistic], (f"{stem}/{statistic}" for stem in groups)
                    values = column.tolist() if column.is_cpu else column.unbind()
                    manager.observation.update(zip(keys, values, strict=True))


def _with_same_norm(tensor: Tensor) -> Tensor:
    """Return a small tensor as it is, and for a large one the norms of its pieces."""
    if tensor.numel() <= _PIECE:
        return tensor
    return norms(list(tensor.flatten().split(_PIECE)) if tensor.is_cpu else [tensor])


def _statistics(moments: list[Tensor]) -> dict[str, Tensor]:
    sizes, means, variances, lows, highs = _stacked(moments).T
    norm = (sizes * (variances + means.square())).sqrt()
    return {"mean": means, "std": variances.sqrt(), "min": lows, "max": highs, "norm": norm}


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
