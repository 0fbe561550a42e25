"""What can be told about a loader from outside."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def length_of(loader: Any) -> int | None:
    """Return the number of batches that a loader claims to have, if it claims any."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def samplers_of(loader: Any) -> list[Any]:
    """List a loader's batch sampler and sampler, and the samplers inside those."""
    found: list[Any] = []
    holders = [loader]
    while holders:
        holder = holders.pop(0)
        for name in ("batch_sampler", "sampler"):
            part = getattr(holder, name, None)
            if part is not None and all(part is not other for other in found):
                found.append(part)
                holders.append(part)
    return found


def is_stock(sampler: Any) -> bool:
    """Return whether a sampler is torch's own or a plain sequence, and so holds no surprises."""
    package = type(sampler).__module__.partition(".")[0]
    return package in ("torch", "torchdata") or isinstance(sampler, list | tuple | range)


def is_map_style(loader: Any) -> bool:
    """Return whether `loader` is a DataLoader that fetches samples by index."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def set_epoch(loader: Any, epoch: int) -> None:
    """Call ``set_epoch`` on the loader, its samplers and its dataset, wherever it exists."""
    parts = [loader, *samplers_of(loader)]
    datasets = [getattr(loader, "dataset", None)]
    for dataset in datasets:  # Grows as it goes: Subset, ConcatDataset and ChainDataset nest.
        inner = getattr(dataset, "__dict__", {})
        datasets += [inner["dataset"]] if "dataset" in inner else []
        datasets += inner["datasets"] if isinstance(inner.get("datasets"), list | tuple) else []
    for part in parts + datasets:
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)
