"""A checkpoint in a folder, for tensors that are spread over ranks.

``shards/`` is a torch distributed checkpoint of those tensors. ``state.pt`` holds the rest, a
marker in place of each of them, and the checksum of each file in ``shards/``.
"""

import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor as dtensor
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

from ppx_hooks._support import codec, modules
from ppx_hooks.checkpoints import archive
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.storage import files

_MARKER = "__shard__"


def write(path: Path, state: Any, ranks: Ranks) -> None:
    """Save `state` on all ranks together. The folder appears whole or not at all."""
    shards: dict[str, torch.Tensor] = {}

    def mark(tensor: Any) -> Any:
        if not modules.is_sharded(tensor):
            return tensor
        shards[key := str(len(shards))] = tensor
        on_dim_0 = tuple(tensor.placements) == (dtensor.Shard(0),)
        return {_MARKER: key, "shape": tensor.shape, "dtype": tensor.dtype, "on_dim_0": on_dim_0}

    rest = codec.map_tensors(state, mark)
    temporary = files.temporary_name(path)

    def commit(sums: list[dict[str, list[int]]]) -> None:
        every = {name: pair for part in sums for name, pair in part.items()}
        archive.write(temporary / "state.pt", {"state": rest, "files": every})
        files.sync(temporary / "shards")
        old = files.set_aside(path) if path.exists() else None
        temporary.rename(path)
        files.sync(path.parent)
        if old is not None:
            remove(old)

    def own_sums() -> dict[str, list[int]]:
        own = sorted((temporary / "shards").iterdir())[ranks.rank :: ranks.size]
        return {file.name: _size_and_checksum(file) for file in own}

    try:
        try:
            dcp.save(shards, checkpoint_id=temporary / "shards", process_group=ranks.group)
        except dcp.CheckpointException as error:  # It derives from BaseException.
            raise OSError(f"Could not write {path}: {_causes(error)}") from error
        sums = ranks.on_each("the checksums of a checkpoint", own_sums)
        ranks.on_main("completing a checkpoint", lambda: commit(sums))
    finally:
        if ranks.is_main:
            shutil.rmtree(temporary, ignore_errors=True)


def _causes(error: Any) -> str:
    failures = error.failures.items()
    return "; ".join(f"rank {rank}: {why.__context__ or why}" for rank, (why, _) in failures)


def _size_and_checksum(file: Path) -> list[int]:
    size = file.stat().st_size
    return [size, archive.checksum(file, size)]


def remove(path: Path) -> None:
    """Delete a checkpoint without ever leaving half of one under its name."""
    if path.is_dir():
        shutil.rmtree(path.rename(files.temporary_name(path)))
    else:
        path.unlink()


def verify(path: Path) -> None:
    """Raise DamagedCheckpointError unless every file is as it was written."""
    try:
        archive.verify(path / "state.pt")
        for name, saved in archive.read(path / "state.pt", mapped=True)["files"].items():
            if _size_and_checksum(path / "shards" / name) != saved:
                raise archive.DamagedCheckpointError(
                    f"{path} is damaged: {name} fails its checksum."
                )
    except FileNotFoundError as error:
        raise archive.DamagedCheckpointError(f"{path} is damaged: {error}") from None


def read(path: Path, mesh: Any, select: Callable[[Any], Any]) -> Any:
    """Load the part that `select` picks: this rank's shards on a 1-D `mesh`, else whole tensors."""
    shards: dict[str, torch.Tensor] = {}

    def fill(value: Any) -> Any:
        if isinstance(value, dict) and _MARKER in value:
            tensor: torch.Tensor
            shape, dtype = value["shape"], value["dtype"]
            if mesh is not None and mesh.ndim == 1 and value["on_dim_0"]:
                placements = [dtensor.Shard(0)]
                tensor = dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
            else:
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
            return shards.setdefault(value[_MARKER], tensor)
        if isinstance(value, dict):
            return codec.rebuild(value, [(key, fill(item)) for key, item in value.items()])
        return type(value)(map(fill, value)) if type(value) in (list, tuple) else value

    state = fill(select(archive.read(path / "state.pt")["state"]))
    reader = _Reader(path / "shards")
    reader.read_metadata()  # So that a refusal is raised as itself.
    # Each process reads for itself, which dcp.load cannot be asked to do in torch 2.6.
    _load_state_dict(shards, reader, no_dist=True)
    return state


class _Reader(dcp.FileSystemReader):
    """torch's reader, except that the metadata cannot run code."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    _ALLOWED = frozenset(
        {
            ("torch", "Size"),
            ("torch.serialization", "_get_layout"),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return Path
        if module in ("torch", "torch.distributed.checkpoint.metadata") and "." not in name:
            found = super().find_class(module, name)
            is_record = module != "torch" and getattr(found, "__module__", None) == module
            if isinstance(found, torch.dtype) or (is_record and isinstance(found, type)):
                return found
        if (module, name) in self._ALLOWED:
            return super().find_class(module, name)
        raise ValueError(f"The checkpoint's metadata asks for {module}.{name}, which is not safe.")
