"""Whether Inductor replays CUDA graphs, as under ``torch.compile(mode="reduce-overhead")``.

A replay gives its results in memory that the next one overwrites, and nothing on a tensor tells
that. Inductor imports its module for them when it first needs it.
"""

import functools
import sys
from typing import Any

from torch import Tensor

MODULE = "torch._inductor.cudagraph_trees"
#: Returns whether this process may have replayed a graph.
are_possible = functools.partial(sys.modules.__contains__, MODULE)


def lasting(value: Any) -> Any:
    """Return a value, or a ``(value, count)``, with a copy in place of each scalar on a device."""
    if type(value) is tuple:
        return tuple(map(lasting, value))
    is_at_risk = isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1
    return value.clone() if is_at_risk else value


def make_lasting(values: dict[str, Any]) -> None:
    """Apply `lasting` to each of the values, in place."""
    values.update({key: lasting(value) for key, value in values.items()})
