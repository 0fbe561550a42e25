"""Large tensors that do not change are stored once, in packs that checkpoints refer to.

A pack is a file ``frozen/<hash>.pt`` that maps digests to tensors. In a checkpoint, a marker takes
the place of each such tensor, and names its pack and its digest.
"""

import collections
import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ppx_hooks._support.models import modules, states
from ppx_hooks._support.serialization import codec
from ppx_hooks._support.serialization.digests import TensorDigest, tensor_digest, tensor_digests
from ppx_hooks.checkpoints import archive
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.staging import identity, is_dense
from ppx_hooks.storage import Location, names
from ppx_hooks.storage.base import UNFINISHED

FOLDER = "frozen"
MARKER = "__frozen__"
_PACK = re.compile(r"[0-9a-f]{16}\.pt")
_LEAST_TENSOR = 1024  # A marker is about a fifth of this.
_LEAST_PACK = 4_000_000
_LEAST_SHARE = 0.1

Weights = Mapping[str, Mapping[str, Any]]  # By model and key.
Digests = dict[tuple[str, str], str]


class Watcher:
    """Finds the tensors that have the same bytes as when it last looked."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], TensorDigest] = {}

    def look(self, weights: Weights, trained: Mapping[str, Collection[str]]) -> Digests:
        """Return the digests of the unchanged tensors. Those that are `trained` are not read."""
        tensors = {
            (name, key): value
            for name, model in weights.items()
            for key, value in model.items()
            if isinstance(value, Tensor) and not value.is_meta
            if is_dense(modules.local_part(value))
        }
        untrained = {
            (name, key): tensor
            for (name, key), tensor in tensors.items()
            if key not in trained[name] and tensor.nbytes >= _LEAST_TENSOR
        }
        size = _size(untrained.values())
        if size < _LEAST_PACK or size < _LEAST_SHARE * _size(tensors.values()):
            untrained = {}
        before, self._last = self._last, self._digests(untrained)
        return {
            place: digest.text
            for place, digest in self._last.items()
            if place in before and before[place].text == digest.text
        }

    def confirm(self, weights: Weights, unchanged: Digests) -> Digests:
        """Return those of the `unchanged` tensors that are the same in other `weights`."""
        now = self._digests({(name, key): weights[name][key] for name, key in unchanged})
        return {place: text for place, text in unchanged.items() if now[place].text == text}

    def _digests(
        self, tensors: dict[tuple[str, str], Tensor]
    ) -> dict[tuple[str, str], TensorDigest]:
        identities = {place: identity(tensor) for place, tensor in tensors.items()}
        distinct = {key: place for place, key in identities.items()}
        pairs = [(modules.local_part(tensors[at]), self._last.get(at)) for at in distinct.values()]
        digests = dict(zip(distinct, tensor_digests(pairs), strict=True))
        return {place: digests[key] for place, key in identities.items()}

    @property
    def seen(self) -> Digests:
        """The digests of the last look."""
        return {place: digest.text for place, digest in self._last.items()}


def _size(tensors: Collection[Tensor]) -> int:
    return sum({identity(tensor): tensor.nbytes for tensor in tensors}.values())


class Packs:
    """The packs in one folder, which serve the checkpoints anywhere in the folder above it."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._stored: dict[str, str] = {}  # The pack's name by digest.
        self._sizes: dict[str, int] = {}
        self._in_use: set[str] = set()
        self._needed_by: dict[str, Location] = {}  # A checkpoint that was seen to name the pack.
        self._present: set[str] = set()

    def find(self, wanted: Collection[str]) -> None:
        """Find the sound packs that hold any of the `wanted` digests."""
        folder = self.folder
        found = folder.iterdir()
        for path in found:
            if path.name.endswith(UNFINISHED):
                path.remove()
        self._present = {path.name for path in found if _PACK.fullmatch(path.name)}
        for name in sorted(self._present) if wanted else ():
            if not (folder / name).is_file():  # The run was sharded when it wrote this.
                continue
            listed = set(re.findall(rb"[0-9a-f]{32}", archive.pickled_part(folder / name)))
            if held := [digest for digest in wanted if digest.encode() in listed]:
                with contextlib.suppress(DamagedCheckpointError):  # It is then written anew.
                    archive.verify(folder / name)
                    self._stored |= dict.fromkeys(held, name)
                    self._sizes[name] = (folder / name).size()

    def plan(self, weights: Weights, unchanged: Digests) -> dict[Location, dict[str, Tensor]]:
        """Return the pack, if any, to write before a checkpoint of these weights."""
        tensors = {digest: weights[name][key] for (name, key), digest in unchanged.items()}
        used: dict[str, int] = collections.Counter()
        for digest in tensors.keys() & self._stored.keys():
            used[self._stored[digest]] += tensors[digest].nbytes
        # A pack that is mostly out of date is let go, so that it can be deleted. Whether one is
        # still there is not asked of an object store, since that would hold the loop.
        good = {
            name
            for name, size in used.items()
            if 2 * size >= self._sizes[name]
            and (self.folder.is_remote or (self.folder / name).exists())
        }
        self._stored = {d: self._stored[d] for d in tensors if self._stored.get(d) in good}
        new = {digest: tensor for digest, tensor in tensors.items() if digest not in self._stored}
        planned = {}
        if (size := _size(new.values())) >= _LEAST_PACK:
            name = names.short_hash("".join(sorted(new))) + ".pt"
            self._stored |= dict.fromkeys(new, name)
            self._sizes[name], planned[self.folder / name] = size, new
        self._in_use = set(self._stored.values())
        self._present |= self._in_use
        return planned

    def forget(self) -> None:
        """Count on no pack, since a write has failed."""
        self._stored = {}

    def with_markers(self, weights: Weights, unchanged: Digests) -> dict[str, Any]:
        """Return the weights with a marker in place of each tensor that a pack holds."""
        marked = {name: codec.rebuild(model, model.items()) for name, model in weights.items()}  # type: ignore[arg-type]
        markers: dict[Any, Any] = {}  # Tied weights share one, and so come back tied.
        for (name, key), digest in unchanged.items():
            if digest in self._stored:
                marker = {MARKER: digest, "folder": self.folder.name, "pack": self._stored[digest]}
                marker["tie"] = str(len(markers))
                marked[name][key] = markers.setdefault(identity(weights[name][key]), marker)
        return marked

    def remove_unneeded(self) -> None:
        """Delete the spare packs that no checkpoint names, set aside or renamed ones included."""
        spare = self._present - self._in_use
        spare -= {n for n in spare & self._needed_by.keys() if self._needed_by[n].is_file()}
        for path in self.folder.parent.walk() if spare else ():
            if spare and ".pt" in path.name and path.parent != self.folder:
                with contextlib.suppress(FileNotFoundError):
                    pickled = archive.pickled_part(path)
                    named = {name for name in spare if name.encode() in pickled}
                    self._needed_by |= dict.fromkeys(named, path)
                    spare -= named
        for name in spare:
            self._stored = {d: pack for d, pack in self._stored.items() if pack != name}
            (self.folder / name).remove()
        self._present -= spare


class Thawer:
    """Puts the tensors back in place of the markers of the checkpoint at `path`."""

    def __init__(self, path: Location, mapped: bool, packs: dict[str, Any] | None = None) -> None:
        """Thawers that are given the same dict of `packs` read each pack once between them."""
        self._path = path
        self._read = archive.read_mapped if mapped else archive.read
        self._packs: dict[str, dict[str, Tensor]] = {} if packs is None else packs
        self._given: dict[str, dict[str, Tensor]] = {}

    def thaw(self, weights: Any, model: nn.Module | None = None) -> Any:
        """Return one model's weights whole. What `model` holds already is not read from a pack."""
        markers = {k: v for k, v in weights.items() if isinstance(v, dict) and MARKER in v}
        if not markers:
            return weights
        own = {} if model is None else states.plain_state(model)
        found = {key: self._tensor(key, marker, own.get(key)) for key, marker in markers.items()}
        return codec.rebuild(weights, (weights | found).items())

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
                return self._read(place)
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
    if _PACK.fullmatch(pack) and folder.startswith(FOLDER) and "/" not in folder:
        for above in dict.fromkeys([*_parents(path), *_parents(path.resolve())]):
            yield above / folder / pack


def _parents(path: Location) -> list[Location]:
    return [] if path.parent == path else [path.parent, *_parents(path.parent)]
