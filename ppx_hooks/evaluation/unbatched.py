"""Predicting from a DataLoader with ``batch_size=None``, whose items may be samples or batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from ppx_hooks._support.models import memory
from ppx_hooks._support.rng import GlobalGenerators, same_state
from ppx_hooks.batches import outputs
from ppx_hooks.batches.splitting import take_rows
from ppx_hooks.batches.structure import ARRAYS, SCALARS, Path, children, known_size, leaves, walk


def is_unbatched(loader: Any) -> bool:
    """Return whether a loader passes on its dataset's items as they are."""
    return isinstance(loader, DataLoader) and loader.batch_sampler is None


class Items:
    """Finds out whether such a loader gives samples, from the first item that can tell.

    Args:
        run: Gives the output for an item.
        may_try: Whether this rank may call `run` once more than the others do.
    """

    def __init__(self, loader: Any, run: Callable[[Any], Any], may_try: bool) -> None:
        self._run, self._may_try = run, may_try
        holds_rows = isinstance(loader.dataset, (TensorDataset, *ARRAYS))
        self._are_samples: bool | None = True if holds_rows else None
        self._has_batch_axis: bool | None = None

    @property
    def are_batches(self) -> bool:
        """Whether the items have been found to be batches."""
        return self._are_samples is False

    def as_batch(self, item: Any, output: Any) -> tuple[Any, int | None]:
        """Return an item's output as that of a batch, with its samples if it is one sample."""
        size = known_size(item)
        if self._are_samples is None and not (size == 1 and outputs.has_rows(output, 1)):
            self._are_samples = size is None or not self._is_batch(item, output, size)
        if not self._are_samples:
            return output, None
        if self._has_batch_axis is None:  # A function may have made a batch of the sample.
            arrays = [leaf for leaf in leaves(output) if isinstance(leaf, ARRAYS)]
            self._has_batch_axis = bool(arrays) and all(a.ndim > 1 and len(a) == 1 for a in arrays)
        if self._has_batch_axis:
            return output, 1
        return walk(output, _as_one_row, inside=_unless_list), 1

    def _is_batch(self, item: Any, output: Any, size: int) -> bool:
        """A batch gives a row of output for each of its rows, whichever others come with it."""
        if not outputs.has_rows(output, size):
            return False
        if not self._may_try:
            return True
        generators = GlobalGenerators()
        with generators.preserved():
            before = generators.capture()
            try:
                alone = self._run(take_rows(item, [size - 1], size))
            except Exception as error:
                if memory.is_out_of_memory(error):
                    raise
                return False
            samples = not same_state(before, generators.capture())
        pairs = zip(leaves(output), leaves(alone), strict=False)
        return samples or all(_ends_with(whole, last) for whole, last in pairs)


def _ends_with(whole: Any, last: Any) -> bool:
    """Compare scores loosely. Anything else may differ, as generated tokens do in their padding."""
    if not (isinstance(whole, Tensor) and isinstance(last, Tensor) and whole.is_floating_point()):
        return True
    if not whole.ndim or whole[-1:].shape != last.shape:
        return True
    tolerance = torch.finfo(whole.dtype).eps ** 0.5
    return not (whole[-1:] - last).norm() > tolerance * whole.norm() / len(whole) ** 0.5


def _unless_list(part: Any) -> Any:
    return None if isinstance(part, list) else children(part)


def _as_one_row(leaf: Any, path: Path) -> Any:
    if isinstance(leaf, ARRAYS):
        return leaf[None]
    return [leaf] if isinstance(leaf, (list, *SCALARS)) else leaf
