"""Put the outputs of pieces back in the rows and the width of the batch that they came from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks.batches.splitting import CannotSplitError
from ppx_hooks.batches.structure import ARRAYS, SCALARS, Path, by_path, indexing, walk
from ppx_hooks.reporting.summaries import Summary
from ppx_hooks.step.trimming.rows import Cut

#: For each tensor of an output, by its path: the axis along each dimension after the first, or -1.
Layout = Mapping[str, Sequence[int]]


class Restorer:
    """Builds the output for `batch` from those of the `cuts` that have its rows.

    Padding that no piece has computed is zero. A scalar, such as the loss, becomes the weighted
    mean of the pieces'. An object that has no rows, such as a cache, becomes None.

    Args:
        layout: If None, it is learned by comparing the first piece's output with `like`, which is
            the output for the whole of `batch`.

    Attributes:
        is_whole: Whether the batch has not been cut. Its output then stays as it is.
    """

    def __init__(
        self, cuts: Sequence[Cut], batch: Cut, layout: Layout | None, like: Any = None
    ) -> None:
        self._cuts, self._batch, self._like = cuts, batch, like
        self.layout, self.is_whole = layout or {}, cuts[-1] is batch
        self._learns, self._scalars = layout is None, Summary()
        self._output: Any = None

    def add(self, index: int, output: Any, weight: Any = 0) -> None:
        """Take the output of the piece with that number. `weight` is that of its scalars."""
        batch, cut = self._batch, self._cuts[index] if index < len(self._cuts) else None
        if cut is None or cut.table is not batch.table or set(cut.rows).isdisjoint(batch.rows):
            return
        if self.is_whole:
            self._output = output
            return
        if self._output is None:
            if self._learns:
                self.layout = self._layout_of(output, cut)
            self._output = walk(output, self._blank)
        whole = _by_name(self._output)
        for name, leaf in _by_name(output).items():
            if name in self.layout:
                self._copy(leaf.detach(), cut, whole[name], self.layout[name])
            elif isinstance(leaf, Tensor | float):
                self._scalars.add_one(name, leaf, weight)

    def result(self) -> Any:
        """Return the output."""
        if self.is_whole:
            return self._output
        means = {name: torch.as_tensor(mean) for name, (mean, _) in self._scalars.pairs().items()}
        return walk(self._output, lambda leaf, path: means.get(indexing(path), leaf))

    def beside_like(self) -> Iterator[list[Tensor]]:
        """Yield each tensor of `like` with that of the result, both without their padding.

        The last dimension keeps its padding, since an argmax may run over it, as for a span.
        """
        like, batch = _by_name(self._like), self._batch
        for name, leaf in _by_name(self.result()).items():
            if name in self.layout:
                axes, lengths = self.layout[name][:-1], enumerate(batch.table.lengths.tolist())
                rows = [(row, *_windows(batch, axes, own)) for row, own in lengths]
                pair = ([own[row].flatten() for row in rows] for own in (like[name], leaf))
                yield list(map(torch.cat, pair))
            elif isinstance(leaf, Tensor):
                yield [like[name], leaf]

    def _layout_of(self, output: Any, cut: Cut) -> Layout:
        """Learn which dimensions run along an axis, from how they differ between two outputs.

        One shape could not tell: a model may have as many classes as a piece has positions.
        """
        found, whole = _by_name(output), _by_name(self._like)
        if found.keys() != whole.keys():
            raise CannotSplitError("the form of its output depends on the batch")
        samples = len(self._batch.rows), len(cut.rows)
        widths, layout = list(zip(self._batch.widths, cut.widths, strict=True)), {}
        for name, leaf in whole.items():
            if isinstance(leaf, ARRAYS) and leaf.ndim:
                rows, *others = zip(leaf.shape, found[name].shape, strict=True)
                is_known = all(a == b or (a, b) in widths for a, b in others)
                if not (isinstance(leaf, Tensor) and rows == samples and is_known):
                    raise CannotSplitError(
                        f"its output{name} is no tensor with a row for each sample"
                    )
                layout[name] = [-1 if a == b else widths.index((a, b)) for a, b in others]
        return layout

    def _blank(self, leaf: Any, path: Path) -> Any:
        if (axes := self.layout.get(indexing(path))) is None:
            return leaf if isinstance(leaf, SCALARS) and not isinstance(leaf, float) else None
        batch, sizes = self._batch, zip(leaf.shape[1:], axes, strict=True)
        return leaf.new_zeros(len(batch.rows), *(n if a < 0 else batch.widths[a] for n, a in sizes))

    def _copy(self, part: Tensor, cut: Cut, whole: Tensor, axes: Sequence[int]) -> None:
        batch = self._batch
        common = list(map(min, cut.widths, batch.widths))
        source, target = _windows(cut, axes, common), _windows(batch, axes, common)
        # Row by row, since a tensor of indices would have to be moved to the device.
        for row, values in zip(cut.rows, part, strict=True):
            if row in batch.rows:
                whole[batch.rows.index(row)][target] = values[source]


def _windows(cut: Cut, axes: Sequence[int], widths: Sequence[int]) -> tuple[slice, ...]:
    """Return where positions of these widths lie in a row of a cut's output."""
    own = cut.table.axes
    return tuple(slice(None) if a < 0 else own[a].window(widths[a], cut.widths[a]) for a in axes)


def _by_name(output: Any) -> dict[str, Any]:
    return {indexing(path): leaf for path, leaf in by_path(output).items()}
