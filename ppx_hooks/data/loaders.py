"""What can be told about a loader from outside."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ppx_hooks._support.internals.data_loader import is_torchdata
from ppx_hooks._support.internals.hugging_face import has_shuffle_buffer
from ppx_hooks._support.objects.walk import attributes_of, reachable

_TORCH_ORDERS = {
    sampler.__iter__
    for sampler in (
        DistributedSampler,
        RandomSampler,
        SequentialSampler,
        SubsetRandomSampler,
        WeightedRandomSampler,
    )
}


def check_loader(name: str, loader: Any, may_be_empty: bool = False) -> None:
    """Refuse what cannot give batches."""
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"{name} must be an iterable of batches, not a {type(loader).__name__}.")
    if not may_be_empty and length_of(loader) == 0:
        raise ValueError(
            f"{name} is empty. Check the dataset, and that drop_last leaves a whole batch."
        )


def length_of(loader: Any) -> int | None:
    """Return the number of batches that a loader claims to have, if it claims any."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def batch_size_of(loader: Any) -> int | None:
    """Return the batch size that a loader or its sampler states."""
    holders = loader, getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    sizes = (getattr(holder, "batch_size", None) for holder in holders)
    return next((size for size in sizes if isinstance(size, int)), None)


def iterates_as(thing: Any, kind: Any) -> bool:
    """Return whether `thing` runs the ``__iter__`` of `kind`, whatever else it overrides."""
    return getattr(type(thing), "__iter__", None) is kind.__iter__


def is_ready_made(data: Any) -> bool:
    """Return whether `data` is a list or the like, which gives its items without running code."""
    return any(iterates_as(data, kind) for kind in (list, tuple, range))


def is_single_pass(data: Any) -> bool:
    """Return whether `data` is a generator or another iterator of Python's or of a DataLoader.

    An iterator of the script's own may start anew in its ``__iter__``.
    """
    if not isinstance(data, Iterator):
        return False
    start = type(data).__iter__
    return not inspect.isfunction(start) or start.__module__ == DataLoader.__module__


def is_data_loader(loader: Any) -> bool:
    """Return whether each batch of `loader` is one call of a DataLoader's ``collate_fn``."""
    return iterates_as(loader, DataLoader) or is_torchdata(loader)


def is_map_style(loader: Any) -> bool:
    """Return whether `loader` is a DataLoader that fetches samples by index."""
    return is_data_loader(loader) and not isinstance(loader.dataset, IterableDataset)


def is_indexed(loader: Any) -> bool:
    """Return whether a copy of `loader` can be run on other indices, with nothing lost."""
    return is_map_style(loader) and iterates_as(loader, DataLoader) and not has_state(loader)


def offers_state(thing: Any) -> bool:
    """Return whether `thing` has ``state_dict`` and ``load_state_dict``."""
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def has_state(thing: Any) -> bool:
    """As `offers_state`, except for a step of `ppx.streams` that only counts its source's rows.

    A run reads such a pass again itself, since only it can restore what the source has drawn.
    """
    return offers_state(thing) and getattr(thing, "reads_source_again", False) is not True


def has_whole_state(stream: Any) -> bool:
    """Return whether a stream's own state leads back to its next row."""
    return has_state(stream) and not has_shuffle_buffer(stream)


def data_of(loader: Any) -> Any:
    """Return the dataset of a DataLoader, and any other iterable as it is."""
    return loader.dataset if is_data_loader(loader) else loader


def can_be_sampled(loader: Any) -> bool:
    """Return whether some of the data can be read at any time, which changes nothing."""
    return is_map_style(loader) or isinstance(loader, list | tuple | range)


def can_seek(loader: Any) -> bool:
    """Return whether the data can be brought back to any place in it, also within one process."""
    return is_ready_made(loader) or is_map_style(loader) or has_state(data_of(loader))


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler whose items become batches."""
    return getattr(loader, sampler_attribute(loader))


def sampler_attribute(loader: DataLoader[Any]) -> str:
    """Return the name under which a loader holds its `index_sampler`."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def unbatched(sampler: Any) -> Any:
    """Return the sampler inside torch's BatchSampler, or any other sampler as it is."""
    return sampler.sampler if iterates_as(sampler, BatchSampler) else sampler


def is_torch_sampler(sampler: Any) -> bool:
    """Return whether only torch's code makes the order.

    Such a sampler gives as many items as it claims, changes none of its attributes, and draws
    from the global generators only before its first index.
    """
    return getattr(type(unbatched(sampler)), "__iter__", None) in _TORCH_ORDERS


def is_predictable(sampler: Any) -> bool:
    """Return whether a sampler is torch's, or a list of indices."""
    return is_torch_sampler(sampler) or is_ready_made(unbatched(sampler))


def samplers_of(loader: Any) -> list[Any]:
    """List a loader's batch sampler and sampler, and all that they hold except the dataset."""
    dataset = getattr(loader, "dataset", None)
    roots = [getattr(loader, name, None) for name in ("batch_sampler", "sampler")]
    return [part for _, part in reachable(roots, enter=lambda part: part is not dataset)][1:]


def distributed_sampler(loader: Any) -> DistributedSampler[Any] | None:
    """Return the DistributedSampler that gives a loader its indices, however it is held."""
    return next((s for s in samplers_of(loader) if isinstance(s, DistributedSampler)), None)


def inner_loaders(loader: Any) -> list[DataLoader[Any]]:
    """List the DataLoaders with workers that an iterable holds, as a WebLoader holds one."""
    if is_ready_made(loader) or is_map_style(loader):
        return []
    return [p for _, p in reachable(data_of(loader)) if isinstance(p, DataLoader) and p.num_workers]


def epoch_takers(root: Any) -> dict[str, Any]:
    """Return, by path, `root` and its parts that have ``set_epoch``.

    Holders come last, so one that tells its parts another epoch has the last word.
    """
    parts = reachable(root, enter=lambda part: not isinstance(part, nn.Module))
    return {
        path: part
        for path, part in reversed(list(parts))
        if hasattr(type(part), "set_epoch") or "set_epoch" in attributes_of(part)
        if callable(part.set_epoch)
    }


def set_epoch(root: Any, epoch: int) -> None:
    """Call ``set_epoch`` on `root` and on all that it holds."""
    for part in epoch_takers(root).values():
        part.set_epoch(epoch)


def epochs_of(root: Any) -> dict[str, int]:
    """Return, by path, the ``epoch`` that each part with ``set_epoch`` shows."""
    epochs = ((path, getattr(part, "epoch", None)) for path, part in epoch_takers(root).items())
    return {path: epoch for path, epoch in epochs if type(epoch) is int}


def set_epochs(root: Any, epochs: dict[str, int]) -> None:
    """Call ``set_epoch`` on the parts that `epochs` names by path, unless they show that epoch."""
    for path, part in epoch_takers(root).items() if epochs else ():
        if path in epochs and getattr(part, "epoch", None) != epochs[path]:
            part.set_epoch(epochs[path])
