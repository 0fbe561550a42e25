"""The stages of a pipeline of `webdataset`.

The library is slow to import. If a pipeline of its own exists, it has been imported already.
"""

import copy
import itertools
import sys
from typing import Any


def _library() -> Any:
    return sys.modules.get("webdataset")


def is_pipeline(thing: Any) -> bool:
    """Return whether `thing` is a ``WebDataset``, a ``WebLoader`` or another pipeline."""
    return isinstance(thing, getattr(_library(), "DataPipeline", ()))


def goes_row_by_row(stream: Any) -> bool:
    """Return whether a pipeline neither takes a slice, nor divides itself among the ranks."""
    is_sliced = any(getattr(stage, "f", None) is itertools.islice for stage in stream.pipeline)
    return not is_sliced and _library().split_by_node not in stream.pipeline[1:]


def refuses_ranks(stream: Any) -> bool:
    """Return whether a pipeline raises if it is read on several ranks, as it does by default."""
    return _library().single_node_only in stream.pipeline[1:]


def source_of(stream: Any) -> Any:
    """Return the first stage of a pipeline."""
    return stream.pipeline[0]


def shards_of(stream: Any) -> list[str] | None:
    """Return the shards of a pipeline, if it begins with a plain list of them."""
    source = source_of(stream)
    return source.urls if type(source) is _library().SimpleShardList else None


def with_source(stream: Any, source: Any, may_be_empty: bool = False) -> Any:
    """Return a copy of a pipeline with another first stage, which runs on several ranks."""
    dropped = [_library().single_node_only, *[_library().compat.check_empty] * may_be_empty]
    part = copy.copy(stream)
    # A stage may count the epochs, so parts that one process reads must not share it.
    part.pipeline = [source, *(copy.copy(s) for s in stream.pipeline[1:] if s not in dropped)]
    return part


def with_shards(stream: Any, urls: list[str], may_be_empty: bool) -> Any:
    """As `with_source`, for other shards. `may_be_empty` lets a worker go without any."""
    source = copy.copy(source_of(stream))
    source.urls = urls
    return with_source(stream, source, may_be_empty)
