"""Read the large tensors that a run does not change, which `packing` has stored once.

A pack is a file ``frozen/<hash>.pt`` that maps digests to tensors. In a checkpoint, a marker takes
the place of each such tensor, and names its pack and its digest.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ppx_hooks._support.models import states
from ppx_hooks._support.serialization import walk
from ppx_hooks._support.serialization.digests import tensor_digest
from ppx_hooks.checkpoints import archive
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.staging import is_dense
from ppx_hooks.storage import Location

FOLDER = "frozen"
MARKER = "__frozen__"
PACK = re.compile(r"[0-9a-f]{16}\.pt")
is_marker = walk.marked(MARKER)


class PackReader:
    """Puts the tensors back in place of the markers of the checkpoint at `path`.

    Args:
        mapped: As for `archive.read`.
        packs: Readers that are given the same dict read each pack once between them.
    """

    def __init__(self, path: Location, mapped: bool, packs: dict[str, Any] | None = None) -> None:
        self._path, self._mapped = path, mapped
        self._packs: dict[str, dict[str, Tensor]] = {} if packs is None else packs
        self._given: dict[str, dict[str, Tensor]] = {}

    def filled(self, weights: Any, model: nn.Module | None = None) -> Any:
        """Return one model's weights whole. What `model` holds already is not read from a pack."""
        markers = {k: v for k, v in weights.items() if is_marker(v)}
        if not markers:
            return weights
        own = {} if model is None else states.plain_state(model)
        found = {key: self._tensor(key, marker, own.get(key)) for key, marker in markers.items()}
        return walk.rebuild(weights, (weights | found).items())

    def _tensor(self, key: str, marker: dict[str, str], own: Any) -> Tensor:
        digest = marker[MARKER]
        if isinstance(own, Tensor) and is_dense(own) and not own.is_meta:
            if tensor_digest(own).text == digest:
                return own
        if marker["pack"] not in self._packs:
            self._packs[marker["pack"]] = self._open(key, marker["folder"], marker["pack"])
        given = self._given.setdefault(digest, {})
        if marker["tie"] not in given:  # Tensors that are merely equal must not come back tied.
            tensor = self._packs[marker["pack"]][digest]
            given[marker["tie"]] = tensor.clone() if given else tensor
        return given[marker["tie"]]

    def _open(self, key: str, folder: str, pack: str) -> Any:
        why = f"{folder}/{pack} is in none of the folders above it."
        for place in places_of(self._path, folder, pack):
            try:
                return archive.read(place, self._mapped)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                pass
            except DamagedCheckpointError as error:
                why = str(error)
        raise DamagedCheckpointError(
            f"{self._path} keeps {key!r} in a shared file, and {why} Copy the run's {folder} "
            "folder along with it, or load it into a model that holds the same frozen weights."
        )


def places_of(path: Location, folder: str, pack: str) -> Iterator[Location]:
    """Yield a pack's place in each folder above a checkpoint, which may move within its run."""
    if PACK.fullmatch(pack) and folder.startswith(FOLDER) and "/" not in folder:
        for above in dict.fromkeys([*_parents(path), *_parents(path.resolve())]):
            yield above / folder / pack


def _parents(path: Location) -> list[Location]:
    return [] if path.parent == path else [path.parent, *_parents(path.parent)]
