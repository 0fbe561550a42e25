"""Name the samples of an iteration, so that bad data can be found."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ppx_hooks.batches.structure import fields_of
from ppx_hooks.data.failures import Failure, Origin
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.extensions.recovery.events import as_json

_PRINTED_SAMPLES, _PREVIEWED_VALUES = 8, 16
Batches = list[dict[str, Any]]


def describe(
    origins: Sequence[Origin], batches: Sequence[Any], ranks: Ranks, only: int | None
) -> Batches:
    """Say where an iteration's batches came from, on all ranks or on one. All ranks call it."""
    own = [
        _place(origin, ranks.rank, origin.samples)
        | ({"preview": as_json(_preview(batch))} if origin.samples is None else {})
        for origin, batch in zip(origins, batches, strict=True)
        if only in (None, ranks.rank)
    ]
    return [batch for part in ranks.exchange("the samples of an update", own) for batch in part]


def describe_failure(origin: Origin, rank: int, failure: Failure) -> dict[str, Any]:
    """Say where a batch that could not be loaded came from."""
    return _place(origin, rank, failure.samples) | {"at_fault": as_json(failure.at_fault)}


def _place(origin: Origin, rank: int, samples: Any) -> dict[str, Any]:
    place = {"rank": rank, "pass": origin.passes, "batch": origin.position}
    return place | {"samples": as_json(samples)}


def _preview(part: Any) -> Any:
    """Return the first values of each sample, by which it can be found in data without indices."""
    if isinstance(part, Tensor | np.ndarray):
        if isinstance(part, Tensor) and (part.is_sparse or part.is_nested):
            return None
        rows = part.reshape(len(part), -1) if part.ndim > 1 and len(part) else part.reshape(-1, 1)
        return rows[:64, :_PREVIEWED_VALUES]
    if (fields := fields_of(part)) is not None:
        return {key: _preview(value) for key, value in fields.items()}
    if isinstance(part, list | tuple):
        return list(map(_preview, part[:64]))
    return part[:200] if isinstance(part, str) else part if isinstance(part, int | float) else None


def in_words(batches: Batches, world_size: int) -> str:
    """Name the first few samples, or for data without indices the place of the batch."""
    first = batches[0]
    own = [batch for batch in batches if batch["rank"] == first["rank"]]
    is_one_rank = len(own) == len(batches)
    if not is_one_rank:
        return f"batch {first['batch']} of pass {first['pass']} on all ranks"
    on_rank = f" on rank {first['rank']}" if world_size > 1 else ""
    if first["samples"] is None:
        numbers = ", ".join(str(batch["batch"]) for batch in own)
        return (
            f"{'batches' if len(own) > 1 else 'batch'} {numbers} of pass {first['pass']}{on_rank}"
        )
    chosen = [batch.get("at_fault") or batch["samples"] for batch in own]
    samples = [s for part in chosen for s in (part if isinstance(part, list) else [part])]
    rest = len(samples) - _PRINTED_SAMPLES
    listed = ", ".join(map(str, samples[:_PRINTED_SAMPLES]))
    noun = "sample" if len(samples) == 1 else "samples"
    return f"{noun} {listed}{f' and {rest} more' if rest > 0 else ''}{on_rank}"
