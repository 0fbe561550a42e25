"""The writer through which ppe's extensions save to an object store."""

import dataclasses
import io
import re
from collections.abc import Callable
from typing import IO, Any

import torch

from ppx_hooks._support.internals import ppe_writer
from ppx_hooks._support.internals.ppe_core import writing
from ppx_hooks.storage.base import Journal, Location
from ppx_hooks.storage.remote.objects import ObjectLocation
from ppx_hooks.storage.streams import Sink
from ppx_hooks.storage.urls import location


class ObjectWriter(writing.Writer):
    """ppe's own writers rename files into place, which an object store cannot do in one step."""

    def __init__(self, folder: ObjectLocation) -> None:
        self._folder = folder
        self._journals: dict[Location, Journal] = {}
        super().__init__(fs=_FileSystem(folder), out_dir=str(folder))

    def __call__(
        self,
        filename: str,
        out_dir: str,
        target: Any,
        *,
        savefun: Callable[..., None] | None = None,
        append: bool = False,
    ) -> None:
        path = location(filename, self._folder)
        save: Callable[..., None] = savefun or torch.save
        if append:
            if path not in self._journals:
                self._journals[path] = path.journal()
            save(target, Sink(lambda data: self._journals[path].append(bytes(data))))
        else:
            with path.commit() as file:
                save(target, file)
        self._folder.tidy_later(lambda: ppe_writer.run_cleanup_hooks(self))

    def finalize(self) -> None:
        journals, self._journals = self._journals, {}
        for journal in journals.values():
            journal.close()


@dataclasses.dataclass
class _Stat:
    filename: str
    size: int
    last_modified: tuple[float, list[int]]


class _FileSystem:
    """The calls with which ppe's ``snapshot`` finds, loads and removes its files."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def makedirs(self, path: str, mode: int = 0o777, exist_ok: bool = False) -> None:
        """Do nothing: a folder comes with its first file."""

    def exists(self, path: str) -> bool:
        return location(path, self._folder).exists()

    def isdir(self, path: str) -> bool:
        return location(path, self._folder).is_dir()

    def list(self, path: str = "", recursive: bool = False) -> list[str]:
        folder = location(path, self._folder)
        found = folder.walk() if recursive else folder.iterdir()
        return [str(entry).removeprefix(f"{folder}/") for entry in found]

    def stat(self, path: str) -> _Stat:
        file = location(path, self._folder)
        # ppe only sorts by this, and deletes the oldest. A store's times are whole seconds, and
        # ppe would break a tie by the name, in which 18 comes before 6.
        counters = [int(number) for number in re.findall(r"[0-9]+", file.name)]
        return _Stat(path, file.size(), (file.modified(), counters))

    def open(self, path: str, mode: str = "r") -> IO[Any]:
        if mode not in ("r", "rb"):
            raise ValueError(f"{path} can be opened only for reading. Save by calling the writer.")
        file = location(path, self._folder).open()
        return file if mode == "rb" else io.TextIOWrapper(file, "utf-8")

    def remove(self, path: str, recursive: bool = False) -> None:
        location(path, self._folder).remove()
