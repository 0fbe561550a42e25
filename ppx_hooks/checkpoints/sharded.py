"""A checkpoint in a folder, for tensors that are spread over ranks.

``shards/`` is a torch distributed checkpoint of those tensors. ``state.pt`` holds the rest, a
marker in place of each of them, and the checksum of each file in ``shards/``. It is written last,
and the checkpoint exists from then on.
"""

import contextlib
import pickle
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor as dtensor

from ppx_hooks._support import codec, modules
from ppx_hooks._support.internals.sharded_tensors import METADATA_GLOBALS
from ppx_hooks.checkpoints import archive, folders
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.storage import Location
from ppx_hooks.storage.streams import Writer

_MARKER = "__shard__"


def write(path: Location, state: Any, ranks: Ranks) -> None:
    """Save `state` on all ranks together. One that is at `path` stays until this is whole."""
    shards: dict[str, torch.Tensor] = {}

    def mark(tensor: Any) -> Any:
        if not modules.is_sharded(tensor):
            return tensor
        shards[key := str(len(shards))] = tensor
        on_dim_0 = tuple(tensor.placements) == (dtensor.Shard(0),)
        return {_MARKER: key, "shape": tensor.shape, "dtype": tensor.dtype, "on_dim_0": on_dim_0}

    rest = codec.map_tensors(state, mark)
    name = ranks.on_main("beginning a checkpoint", lambda: folders.begin(path))
    files = _Files(path / name, sum(modules.local_part(t).nbytes for t in shards.values()))

    def commit(sums: list[dict[str, list[int]]]) -> None:
        every = {file: pair for part in sums for file, pair in part.items()}
        archive.write(path / folders.STATE, {"state": rest, "files": every, "shards": name})
        folders.complete(path, name)

    def stored_sums() -> dict[str, list[int]]:
        path.wait()
        return files.sums

    # The tensors are on the host already. Copying ahead would make a context on the first GPU.
    writer = dcp.FileSystemWriter(name, sync_files=False, per_thread_copy_ahead=0)
    writer.fs, writer.path = files, name  # type: ignore[assignment]
    try:
        try:
            dcp.save(shards, storage_writer=writer, process_group=ranks.group)
        except dcp.CheckpointException as error:  # It derives from BaseException.
            raise OSError(f"Could not write {path}: {_causes(error)}") from error
        sums = ranks.on_each("storing the shards of a checkpoint", stored_sums)
    except Exception:
        if ranks.is_main:
            with contextlib.suppress(Exception):  # The next run's start clears what is left.
                folders.give_up(path, name)
        raise
    ranks.on_main("completing a checkpoint", lambda: commit(sums))


def _causes(error: Any) -> str:
    failures = error.failures.items()
    return "; ".join(f"rank {rank}: {why.__context__ or why}" for rank, (why, _) in failures)


class _Files:
    """The file system that torch's reader and writer see: one folder of the storage.

    Attributes:
        sums: The size and the CRC-32 of each file that has been written.
    """

    def __init__(self, folder: Location, expected_size: int = 0) -> None:
        self._folder, self._expected_size = folder, expected_size
        self.sums: dict[str, list[int]] = {}

    @contextlib.contextmanager
    def create_stream(self, name: str, mode: str) -> Iterator[Any]:
        if mode == "rb":
            with (self._folder / name).open() as file:
                yield file
            return
        name = name.removesuffix(".tmp")  # A commit is atomic without torch's renaming.
        sums = self.sums[name] = [0, 0]
        with (self._folder / name).commit(self._expected_size) as file:

            def take(data: memoryview) -> None:
                sums[:] = sums[0] + len(data), zlib.crc32(data, sums[1])
                file.write(data)

            yield Writer(take)

    def concat_path(self, folder: Any, name: str) -> str:
        return PurePosixPath(name).name

    def exists(self, name: str) -> bool:
        return False  # The folder is new.

    def mkdir(self, name: str) -> None:
        pass

    def rename(self, name: str, target: str) -> None:
        pass


def _verify(path: Location, top: dict[str, Any]) -> None:
    for name, saved in top["files"].items():
        size = checksum = 0
        with _shards_of(path, top).create_stream(name, "rb") as file:
            while block := file.read(archive.BLOCK):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
        if [size, checksum] != saved:
            raise DamagedCheckpointError(f"{path} is damaged: {name} fails its checksum.")


def _shards_of(path: Location, top: dict[str, Any]) -> _Files:
    return _Files(path / top.get("shards", folders.SHARDS))


def read(path: Location, mesh: Any, select: Callable[[Any], Any], verified: bool) -> Any:
    """Load the part that `select` picks: this rank's shards on a 1-D `mesh`, else whole tensors."""
    try:
        top = archive.read(path / folders.STATE)
        if verified:
            _verify(path, top)
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"{path} is damaged: {error}") from None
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

    state = fill(select(top["state"]))
    if shards:
        _load(shards, _shards_of(path, top))
    return state


def _load(shards: dict[str, torch.Tensor], files: _Files) -> None:
    """Take the steps of ``dcp.load``, which in torch 2.6 cannot run on one rank by itself."""
    with files.create_stream(".metadata", "rb") as file:
        metadata = _Unpickler(file).load()  # torch's reader would run any code in this file.
    reader, planner = dcp.FileSystemReader(folders.SHARDS), dcp.DefaultLoadPlanner()
    reader.fs = files  # type: ignore[assignment]
    planner.set_up_planner(shards, metadata, is_coordinator=True)
    reader.set_up_storage_reader(metadata, is_coordinator=True)
    reader.read_data(planner.create_local_plan(), planner).wait()


class _Unpickler(pickle.Unpickler):
    """Allows only the records that torch's metadata is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return PurePosixPath
        if module in ("torch", "torch.distributed.checkpoint.metadata") and "." not in name:
            found = super().find_class(module, name)
            is_record = module != "torch" and getattr(found, "__module__", None) == module
            if isinstance(found, torch.dtype) or (is_record and isinstance(found, type)):
                return found
        if (module, name) in METADATA_GLOBALS | {("torch", "Size")}:
            return super().find_class(module, name)
        raise ValueError(f"The checkpoint's metadata asks for {module}.{name}, which is not safe.")
