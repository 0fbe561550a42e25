"""Pack: documents of any length, joined and cut into rows of one length."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ppx_hooks._support import arguments
from ppx_hooks.streams.source import END, SourcePass
from ppx_hooks.streams.stream import Stream

#: A run of tokens, with the ids in the first row and the labels in the second.
Tokens = npt.NDArray[np.int64]


class Pack(Stream):
    """Joins the rows of `source`, and cuts them into rows of `length` tokens.

    Each row that it gives is a dict of ``input_ids`` and ``labels``. The labels are not shifted,
    since the models of transformers do that. The state holds the tokens that wait for the next row.
    Those that fill no row at the end of a pass are dropped.

    Args:
        source: Its rows have ``input_ids``, which should end with the end-of-text token. Their
            ``labels`` are kept if they have any, and what an ``attention_mask`` hides is left out.
    """

    def __init__(self, source: Any, length: int) -> None:
        super().__init__(source)
        self.length = arguments.whole("length", length)

    def _rows(self, source: SourcePass, held: list[Tokens]) -> Iterator[dict[str, Tensor]]:
        waiting, length = sum(tokens.shape[1] for tokens in held), self.length
        while True:
            while waiting < length:
                if (row := source.next()) is END:
                    return
                held.append(_tokens_of(row))
                waiting += held[-1].shape[1]
            joined = held[0] if len(held) == 1 else np.concatenate(held, axis=1)
            held[:], waiting = [joined[:, length:]], waiting - length
            ids, labels = (torch.from_numpy(part.copy()) for part in joined[:, :length])
            yield {"input_ids": ids, "labels": labels}

    def _save_held(self, held: list[Tokens]) -> Tensor:
        return torch.from_numpy(np.concatenate([np.empty((2, 0), np.int64), *held], axis=1))

    def _load_held(self, saved: Tensor) -> list[Tokens]:
        return [saved.numpy(force=True)]


def _tokens_of(row: Any) -> Tokens:
    if not isinstance(row, Mapping) or "input_ids" not in row:
        found = f"has {list(row)}" if isinstance(row, Mapping) else f"is a {type(row).__name__}"
        raise TypeError(f"Pack needs rows with 'input_ids', and this one {found}. Tokenise first.")
    ids = _column(row, "input_ids")
    tokens = np.stack([ids, _column(row, "labels", len(ids)) if "labels" in row else ids])
    if "attention_mask" in row:
        tokens = tokens[:, _column(row, "attention_mask", len(ids)) != 0]
    return tokens


def _column(row: Mapping[str, Any], name: str, length: int | None = None) -> npt.NDArray[np.int64]:
    values = np.asarray(row[name])
    if values.ndim == 2 and len(values) == 1:  # A tokenizer with return_tensors= gives a batch.
        values = values[0]
    is_whole = values.dtype.kind in "iub" or not values.size
    if values.ndim != 1 or not is_whole or length not in (None, len(values)):
        raise ValueError(
            f"Pack needs one whole number for each token in a row's {name!r}, and this one has "
            f"{values.dtype} of shape {values.shape}. Give it one document in each row, and remove "
            "the columns that are not about tokens."
        )
    return values.astype(np.int64, copy=False)
