"""Divide a stream at its source, so that a rank reads only its own part of it."""

import copy
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ppx_hooks._support.console.messages import say
from ppx_hooks._support.internals import hugging_face
from ppx_hooks._support.internals.data_loader import copy_with
from ppx_hooks.data import loaders, sharding
from ppx_hooks.data.digests import digest
from ppx_hooks.distributed.topology import Ranks

#: With this many files for each rank, one more on some of them lengthens an epoch only a little.
_PLENTY = 8


class Division(NamedTuple):
    """A way to divide a stream.

    Attributes:
        part: ``part(index, count)`` gives one of `count` streams that have each sample once.
        fits: Whether a number of parts would be about even. None stands for any.
        files: What identifies the data, if the stream is certain not to be divided yet.
    """

    part: Callable[[int, int], Any]
    fits: Callable[[int], bool] | None = None
    files: Any = None


def of(stream: Any, workers: int = 1) -> Division | None:
    """Return how a stream, or the loader around one, can be divided, if that is known."""
    if callable(getattr(type(stream), "split_by_rank", None)):
        return Division(functools.partial(_declared_part, stream))
    if loaders.is_data_loader(stream):
        inner = (
            None if loaders.is_map_style(stream) else of(stream.dataset, stream.num_workers or 1)
        )
        return _around(inner, lambda part: copy_with(stream, dataset=part))
    if hugging_face.is_stream(stream):
        return _of_datasets(stream)
    # The library is slow to import, and a stream of its own has done that.
    if (library := sys.modules.get("webdataset")) and isinstance(stream, library.DataPipeline):
        return _of_webdataset(stream, library, workers)
    return None


def _around(inner: Division | None, wrap: Callable[[Any], Any]) -> Division | None:
    if inner is None:
        return None
    return inner._replace(part=lambda index, count: wrap(inner.part(index, count)))


def _declared_part(stream: Any, index: int, count: int) -> Any:
    part = stream if count == 1 else stream.split_by_rank(index, count)
    if part is None or (part is stream and count > 1):
        raise TypeError(
            f"{type(stream).__name__}.split_by_rank(rank, size) must return a new stream with that "
            "rank's samples, and leave its own as it is."
        )
    return part


def _of_datasets(stream: Any) -> Division | None:
    # Steps that go by a sample's place would count within each part. Samples that a script has
    # held out would then be trained on, and an added column would go to other rows.
    if not hugging_face.goes_row_by_row(stream):
        return None
    files = stream.num_shards
    return Division(
        lambda index, count: stream.shard(count, index, contiguous=False) if count > 1 else stream,
        lambda count: not files % count or files >= _PLENTY * count,
    )


def _of_webdataset(stream: Any, library: Any, workers: int) -> Division | None:
    first, *stages = stream.pipeline
    is_sliced = any(getattr(stage, "f", None) is itertools.islice for stage in stages)
    if is_sliced or library.split_by_node in stages:
        return None
    refuses_ranks = library.single_node_only in stages

    def with_source(source: Any) -> Any:
        part = copy.copy(stream)
        # A stage may count the epochs, so parts that one process reads must not share it.
        kept = (stage for stage in stages if stage is not library.single_node_only)
        part.pipeline = [source, *map(copy.copy, kept)]
        return part

    if type(first) is not library.SimpleShardList:
        return _around(of(first, workers), with_source)

    def own_files(index: int, count: int) -> Any:
        own = copy.copy(first)
        own.urls = first.urls[index::count]
        part = with_source(own)
        if len(own.urls) < workers <= len(first.urls):  # Only the division leaves workers idle.
            part.pipeline = [s for s in part.pipeline if s is not library.compat.check_empty]
        return part

    def fits(count: int) -> bool:
        files = len(first.urls)
        if refuses_ranks:  # It cannot be read whole by every rank.
            return files >= count
        return files >= count * workers and (not files % count or files >= _PLENTY * count)

    return Division(own_files, fits, digest("\n".join(first.urls)) if refuses_ranks else None)


def own_part(loader: Any, ranks: Ranks) -> Any | None:
    """Return this rank's part, if the stream is to be divided. All ranks call this together."""
    if ranks.size == 1 or ranks.global_batch or ranks.shard is False or ranks.shard == "batches":
        return None
    division, topic = of(loader), "a look at the data"
    if ranks.any(topic, division is None) or division is None:
        return None
    # If the ranks' streams may differ, their first batches show whether they are shards already.
    files = ranks.exchange(topic, division.files)
    is_whole = files[0] is not None and files.count(files[0]) == len(files)
    stream = loader.dataset if loaders.is_data_loader(loader) else loader
    if not (ranks.shard or is_whole or sharding.are_built_alike(stream, ranks)):
        return None
    if ranks.any(topic, not (division.fits is None or division.fits(ranks.size))):
        if ranks.is_main and ranks.peers.is_main:
            say(
                f"The stream's files do not divide evenly among {ranks.size} ranks, so each reads "
                f"all of them. Store the data in a multiple of {ranks.size} files, or in many more."
            )
        return None
    return division.part(ranks.rank, ranks.size)


def say_if_divisible(loader: Any, ranks: Ranks) -> None:
    """Name the cure for a stream that has begun alike on all ranks, and yet is read whole."""
    division = None if ranks.global_batch else of(loader)
    would_fit = division is not None and (division.fits is None or division.fits(ranks.size))
    if would_fit and ranks.is_main and ranks.peers.is_main:
        say(
            "Each rank reads all of the stream, since it may depend on the rank. If it does not, "
            "Distribute(shard=True) has each read only its own part."
        )
