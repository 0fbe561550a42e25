"""ParameterStatistics: the size and spread of weights and gradients."""

import collections
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.tensors import KINDS, choices, chosen_models, whole_tensors
from ppx_hooks.manager import ExtensionsManager

STATISTICS = ("mean", "std", "min", "max", "norm")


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

    def __call__(self, manager: ExtensionsManager) -> None:
        groups = collections.defaultdict(list)
        for kind in self._kinds:
            for stem, name, tensor in whole_tensors(manager, kind, self._model):
                group = ".".join(name.split(".")[: self._depth])
                groups[f"{stem}/{group}" if group else stem].append(_moments(tensor))
        for stem, parts in groups.items():
            values = _joined(parts)
            manager.observation.update({f"{stem}/{key}": values[key] for key in self._statistics})


def _moments(tensor: Tensor) -> Tensor:
    variance, mean = torch.var_mean(tensor, correction=0)
    return torch.stack([tensor.new_full((), tensor.numel()), mean, variance, *tensor.aminmax()])


def _joined(parts: list[Tensor]) -> dict[str, Tensor]:
    """Return the statistics of several tensors taken as one, from the moments of each."""
    sizes, means, variances, lows, highs = torch.stack([p.to(parts[0].device) for p in parts]).T
    shares = sizes / sizes.sum()
    mean = (shares * means).sum()
    return {
        "mean": mean,
        "std": (shares * (variances + (means - mean).square())).sum().sqrt(),
        "min": lows.min(),
        "max": highs.max(),
        "norm": (sizes * (variances + means.square())).sum().sqrt(),
    }
