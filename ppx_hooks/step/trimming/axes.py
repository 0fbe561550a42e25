"""Find the token axes of a batch: which of its tensors run along each, and where rows end.

What is found here is only a proposal. `checks` decides whether the model agrees.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ppx_hooks.batches.structure import Path
from ppx_hooks.step.counting.terms import IGNORED
from ppx_hooks.step.forward import TARGET_NAMES
from ppx_hooks.step.trimming.grouping import Integers

#: For each place in a batch, the tensor that each of an update's batches has there.
Sequences = Mapping[Path, Sequence[Tensor]]

_MASK_WORDS = frozenset({"attention", "attn", "mask", "masks"})
_DECODER = "decoder"


@dataclasses.dataclass(frozen=True)
class Axis:
    """The second dimension of some of a batch's tensors, which are padded together.

    Attributes:
        fills: By path, what each of those tensors holds in the padding. None if there is none.
        widths: Its width in each batch.
        lengths: What each row needs, counted from the side that is not padded.
        labels: The path of the labels that a head scores at the input's own positions.
    """

    fills: Mapping[Path, Any]
    widths: Sequence[int]
    lengths: Integers
    side: Literal["left", "right", "none"]
    labels: Path | None

    @property
    def ignores_padding(self) -> bool:
        """Whether the labels mark the padding as ignored."""
        fill = None if self.labels is None else self.fills[self.labels]
        return fill is not None and bool(fill == IGNORED)

    def window(self, width: int, whole: int) -> slice:
        """Return where the `width` positions that are kept lie among `whole` of them."""
        return slice(whole - width, whole) if self.side == "left" else slice(0, width)

    def resized(self, path: Path, tensor: Tensor, width: int) -> Tensor:
        """Return one of the tensors, cut or padded to `width` on the padded side."""
        if (own := tensor.shape[1]) >= width:
            return tensor[:, self.window(width, own)].contiguous()
        wider = tensor.new_empty(len(tensor), width, *tensor.shape[2:]).copy_(self.fills[path])
        wider[:, self.window(own, width)] = tensor
        return wider


@dataclasses.dataclass
class _Found:
    """The tensors of one axis. `words` tell it from other axes, as "decoder" and "chosen" do."""

    words: frozenset[Any]
    widths: list[int]
    masks: list[Path] = dataclasses.field(default_factory=list)
    labels: list[Path] = dataclasses.field(default_factory=list)
    paths: list[Path] = dataclasses.field(default_factory=list)


def find_axes(
    sequences: Sequences, target: Path | None, has_decoder: bool, for_loss: bool
) -> list[Axis]:
    """Return the axes of some batches. A mask marks one, and so do labels that lie on no other.

    Args:
        target: The place of the target in a batch whose parts have no names.
        has_decoder: Whether the labels are a sequence of their own, as in translation.
        for_loss: Whether only the loss is wanted. Without a mask, a row may then end at its last
            label, though real tokens follow.
    """
    words = {path: _words(path) for path in sequences}
    has_decoder = has_decoder or any(_DECODER in own for own in words.values())
    labels = [path for path, parts in sequences.items() if _are_labels(path, parts, target)]
    words |= {path: words[path] | {_DECODER} for path in labels if has_decoder}
    found: list[_Found] = []

    def axis_of(path: Path) -> _Found | None:
        widths, is_decoder = _widths(sequences[path]), _DECODER in words[path]
        fitting = [a for a in found if a.widths == widths and (_DECODER in a.words) == is_decoder]
        return max(fitting, key=lambda a: (a.words <= words[path], len(a.words)), default=None)

    def add(path: Path, own: frozenset[Any]) -> _Found:
        found.append(_Found(own, _widths(sequences[path])))
        return found[-1]

    for path in (path for path in sequences if path not in labels and _is_mask(path, sequences)):
        axis, own = axis_of(path), words[path] - _MASK_WORDS
        (axis if axis is not None and axis.words == own else add(path, own)).masks.append(path)
    for path in labels:
        if (axis := axis_of(path)) is not None:
            axis.labels.append(path)
        elif has_decoder or not found:
            add(path, words[path].difference(TARGET_NAMES)).labels.append(path)
    if not found and (ids := next((p for p in sequences if _is_whole(sequences[p][0])), None)):
        add(ids, frozenset())
    for path in sequences:
        if (axis := axis_of(path)) is not None:
            axis.paths.append(path)
    return [_measured(axis, sequences, for_loss) for axis in found if axis.paths]


def _words(path: Path) -> frozenset[Any]:
    """Return what a path says of its axis: the containers on the way, and the words of its name."""
    name = path[-1].split("_") if path and isinstance(path[-1], str) else ()
    return frozenset([*enumerate(path[:-1]), *name])


def _widths(parts: Sequence[Tensor]) -> list[int]:
    return [part.shape[1] for part in parts]


def _is_whole(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not (tensor.is_floating_point() or tensor.is_complex())


def _are_labels(path: Path, parts: Sequence[Tensor], target: Path | None) -> bool:
    is_named = path == target or not _words(path).isdisjoint(TARGET_NAMES)
    is_long = parts[0].ndim == 2 and parts[0].dtype is torch.int64
    return is_named and is_long and _words(path).isdisjoint({"ids", *_MASK_WORDS})


def _is_mask(path: Path, sequences: Sequences) -> bool:
    parts = sequences[path]
    if not path or parts[0].ndim != 2:
        return False
    if isinstance(path[-1], str):
        return path[-1] == "mask" or any(n in path[-1] for n in ("attention_mask", "attn_mask"))
    # In a tuple, a mask has no name to show, so zeros and ones are taken for one.
    return _is_whole(parts[0]) and all(((part == 0) | (part == 1)).all() for part in parts)


def _measured(found: _Found, sequences: Sequences, for_loss: bool) -> Axis:
    """Read from the masks and labels of an axis how long its rows are, and what pads them."""
    marks = [_marked(found, sequences, number) for number in range(len(found.widths))]
    side: Any = "none"
    fills: dict[Path, Any] = dict.fromkeys(found.paths)
    edges = {"right": -1, "left": 0} if found.masks else {"right": -1}
    for name, edge in edges.items() if found.masks or for_loss or _DECODER in found.words else ():
        padded = [number for number, mark in enumerate(marks) if not mark[:, edge].all()]
        if padded:
            # Without a mask, the row with the fewest labels is the likeliest to end in padding.
            mark = marks[padded[0]]
            row = int(mark.sum(1).masked_fill(mark[:, edge], mark.numel()).argmin())
            side, fills = name, {path: sequences[path][padded[0]][row, edge] for path in fills}
            break
    for path in found.labels if side != "none" else ():
        for mark, labels in zip(marks, sequences[path], strict=True):
            scored = (labels != fills[path]).cpu()
            mark |= scored
            if side == "left":  # A causal model predicts a label at the position before it.
                mark[:, :-1] |= scored[:, 1:]
    marks = [torch.ones_like(mark) for mark in marks] if side == "none" else marks
    lengths = torch.cat([_lengths(mark.flip(1) if side == "left" else mark) for mark in marks])
    # A decoder makes its input from its labels, so those must stay as they are.
    is_scored_in_place = len(found.labels) == 1 and _DECODER not in found.words
    scored_labels = found.labels[0] if is_scored_in_place else None
    return Axis(fills, found.widths, lengths.numpy(), side, scored_labels)


def _marked(found: _Found, sequences: Sequences, number: int) -> Tensor:
    """Return which positions of one batch are no padding."""
    masks = [sequences[path][number] != 0 for path in found.masks]
    marks = masks or [sequences[path][number] != IGNORED for path in found.labels]
    if not marks:
        return torch.ones(sequences[found.paths[0]][number].shape[:2], dtype=torch.bool)
    return torch.stack(marks).any(0).cpu()


def _lengths(marked: Tensor) -> Tensor:
    """Return the position after each row's last mark. An empty row keeps one position."""
    return (marked * torch.arange(1, marked.shape[1] + 1)).amax(1).clamp(min=1)
