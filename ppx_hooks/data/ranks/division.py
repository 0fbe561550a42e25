"""Divide a stream at its source, so that a rank reads only its own part of it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ppx_hooks._support.internals import hugging_face, web_dataset
from ppx_hooks._support.internals.data_loader import copy_with
from ppx_hooks.data import loaders
from ppx_hooks.data.digests import digest
from ppx_hooks.data.ranks import sharding
from ppx_hooks.distributed.topology import Ranks

#: With this many files for each rank, one more on some of them lengthens an epoch only a little.
_PLENTY = 8


class Division(NamedTuple):
    """A way to divide a stream.

    Attributes:
        part: ``part(index, count)`` gives one of `count` streams that have each sample once.
        fits: Whether a number of parts would be about even.
        files: What identifies the data, if the stream is certain not to be divided yet.
    """

    part: Callable[[int, int], Any]
    fits: Callable[[int], bool] = lambda count: True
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
    return _of_webdataset(stream, workers) if web_dataset.is_pipeline(stream) else None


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
    return Division(
        lambda index, count: stream.shard(count, index, contiguous=False) if count > 1 else stream,
        functools.partial(_is_even, stream.num_shards),
    )


def _of_webdataset(stream: Any, workers: int) -> Division | None:
    if not web_dataset.goes_row_by_row(stream):
        return None
    if (urls := web_dataset.shards_of(stream)) is None:
        inner = of(web_dataset.source_of(stream), workers)
        return _around(inner, functools.partial(web_dataset.with_source, stream))

    def part(index: int, count: int) -> Any:
        own = urls[index::count]
        # Where only the division leaves workers without a shard, that is no error.
        return web_dataset.with_shards(stream, own, len(own) < workers <= len(urls))

    files = len(urls)
    if web_dataset.refuses_ranks(stream):  # It is undivided, and no rank can read it whole.
        return Division(part, lambda count: files >= count, digest("\n".join(urls)))
    return Division(part, lambda count: files >= count * workers and _is_even(files, count))


def _is_even(files: int, count: int) -> bool:
    return not files % count or files >= _PLENTY * count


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
    if not (ranks.shard or is_whole or sharding.are_built_alike(loaders.data_of(loader), ranks)):
        return None
    if not ranks.any(topic, not division.fits(ranks.size)):
        return division.part(ranks.rank, ranks.size)
    sharding.say_once(
        f"The stream's files do not divide evenly among {ranks.size} ranks, so each reads all of "
        f"them. Store the data in a multiple of {ranks.size} files, or in many more.",
        ranks,
    )
    return None


def say_if_divisible(loader: Any, ranks: Ranks) -> None:
    """Name the cure for a stream that has begun alike on all ranks, and yet is read whole."""
    division = None if ranks.global_batch else of(loader)
    if division is not None and division.fits(ranks.size):
        sharding.say_once(
            "Each rank reads all of the stream, since it may depend on the rank. If it does not, "
            "Distribute(shard=True) has each read only its own part.",
            ranks,
        )
