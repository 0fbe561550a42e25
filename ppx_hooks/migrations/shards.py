"""Read the shards of format 1, which are a torch distributed checkpoint."""

import contextlib
import pickle
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ppx_hooks._support.internals.sharded_tensors import METADATA_GLOBALS
from ppx_hooks.storage import Location


class OldShards:
    """Stands in for the shards of today, in `checkpoints.sharded`.

    Args:
        top: The content of ``state.pt``, whose ``files`` has each file's size and CRC-32.
        require: Raises for a file that is not sound.
    """

    def __init__(
        self, path: Location, top: dict[str, Any], require: Callable[[bool, Location], None]
    ) -> None:
        self._folder, self._files, self._require = path / "shards", top["files"], require

    def verify(self, rank: int | None = None) -> None:
        """Check every file, since a part of one cannot be checked."""
        for name, saved in self._files.items():
            size = checksum = 0
            with (self._folder / name).open() as file:
                while block := file.read(1 << 19):
                    size, checksum = size + len(block), zlib.crc32(block, checksum)
            self._require([size, checksum] == saved, self._folder / name)

    def load(self, wanted: list[tuple[Any, torch.Tensor]]) -> None:
        """Take the steps of ``dcp.load``, which in torch 2.6 cannot run on one rank by itself."""
        self.verify()
        with (self._folder / ".metadata").open() as file:
            metadata = _Unpickler(file).load()  # torch's reader would run any code in this file.
        reader, planner = dcp.FileSystemReader(self._folder.name), dcp.DefaultLoadPlanner()
        reader.fs = _Files(self._folder)  # type: ignore[assignment]
        tensors = {marker["__shard__"]: tensor for marker, tensor in wanted}
        planner.set_up_planner(tensors, metadata, is_coordinator=True)
        reader.set_up_storage_reader(metadata, is_coordinator=True)
        reader.read_data(planner.create_local_plan(), planner).wait()


class _Files:
    """The file system that torch's reader sees: one folder of the storage."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def create_stream(self, name: str, mode: str) -> Iterator[Any]:
        with (self._folder / name).open() as file:
            yield file

    def concat_path(self, folder: Any, name: str) -> str:
        return PurePosixPath(name).name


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
