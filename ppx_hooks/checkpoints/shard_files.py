"""The files in which the ranks store their pieces of the sharded tensors.

A file holds each piece's bytes in row-major order, and then an index in JSON: by key, the piece's
offset and a CRC-32 for each block of it. So a reader verifies all that it reads, and no more.
"""

import collections
import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ppx_hooks._support.models import layouts, modules
from ppx_hooks._support.models.layouts import Box, ShardLayout
from ppx_hooks._support.serialization.digests import bytes_of
from ppx_hooks.checkpoints.archive import BLOCK, require
from ppx_hooks.storage import Location

MARKER = "__shard__"
#: What a reader must be told of a file: its size, and the offset and the CRC-32 of its index.
Seal = list[int]


def write(path: Location, pieces: Mapping[str, Tensor]) -> Seal:
    """Save the pieces under `path`, whole or not at all."""
    index: dict[str, Any] = {}
    offset = 0
    with path.commit(sum(piece.nbytes for piece in pieces.values())) as file:
        for key, piece in pieces.items():
            data, sums = bytes_of(piece), []
            for start in range(0, len(data), BLOCK):
                sums.append(zlib.crc32(block := data[start : start + BLOCK]))
                file.write(block)
            index[key] = offset, len(data), sums
            offset += len(data)
        file.write(ending := json.dumps({"block": BLOCK, "pieces": index}).encode())
    return [offset + len(ending), offset, zlib.crc32(ending)]


def layout_in(marker: dict[str, Any]) -> ShardLayout:
    """Return how the tensor that a marker stands for was cut into pieces."""
    return ShardLayout(tuple(marker["shape"]), marker.get("cuts", ()))


class Shards:
    """Reads the files of all ranks."""

    def __init__(self, folder: Location, seals: dict[str, Seal]) -> None:
        self._folder, self._seals = folder, seals

    def verify(self, rank: int | None) -> None:
        """Read every file, or that of one rank."""
        for name, seal in self._seals.items():
            if rank is None or name == f"{rank}.bin":
                with (self._folder / name).open() as file:
                    ShardFile(self._folder / name, file, seal).verify()

    def load(self, wanted: list[tuple[Any, Tensor]]) -> None:
        """Fill each marker's tensor from the pieces that overlap it, and open each file once."""
        copies = collections.defaultdict(list)
        for marker, tensor in wanted:
            layout, local = layout_in(marker), modules.local_part(tensor)
            box = layouts.own_box(tensor) if modules.is_sharded(tensor) else layout.whole
            for number, piece in layout.pieces_in(box):
                copies[f"{marker['ranks'][number]}.bin"].append((marker[MARKER], piece, local, box))
        for name, own in copies.items():
            with (self._folder / name).open() as file:
                reader = ShardFile(self._folder / name, file, self._seals[name])
                for copy in own:
                    reader.copy(*copy)


class ShardFile:
    """Reads an open file, and raises DamagedCheckpointError for bytes that are not as written."""

    def __init__(self, path: Location, file: BinaryIO, seal: Seal) -> None:
        self._path, self._file = path, file
        size, offset, checksum = seal
        file.seek(offset)
        ending = file.read(size - offset + 1)
        require(len(ending) == size - offset and zlib.crc32(ending) == checksum, path)
        index = json.loads(ending)
        self._block, self._pieces = index["block"], index["pieces"]

    def _read(self, key: str, start: int, stop: int) -> Tensor:
        """Return a range of a piece's bytes, for which the blocks around it are read."""
        (offset, size, sums), block = self._pieces[key], self._block
        first = start // block * block
        buffer = torch.empty(
            min(-(-stop // block) * block, size) - first, dtype=torch.uint8, device="cpu"
        )
        data = bytes_of(buffer)
        self._file.seek(offset + first)
        for at in range(0, len(data), block):
            view = data[at : at + block]
            count = self._file.readinto(view)  # type: ignore[attr-defined]
            is_sound = count == len(view) and zlib.crc32(view) == sums[(first + at) // block]
            require(is_sound, self._path)
        return buffer[start - first : stop - first]

    def copy(self, key: str, piece: Box, target: Tensor, wanted: Box) -> None:
        """Fill `target`, which holds the box `wanted`, as far as the stored `piece` covers it."""
        shared = layouts.overlap(piece, wanted)
        rows = *shared[:1], *piece[1:]  # The least that is one range of the file.
        row = math.prod(map(len, piece[1:])) * target.element_size()
        taken = layouts.slices(rows, piece)[0] if piece else slice(0, 1)
        values = self._read(key, taken.start * row, taken.stop * row).view(target.dtype)
        values = values.view(tuple(map(len, rows)))
        target[layouts.slices(shared, wanted)] = values[layouts.slices(shared, rows)]

    def verify(self) -> None:
        """Read the whole file."""
        for key, (_, size, _) in self._pieces.items():
            for start in range(0, size, self._block):
                self._read(key, start, start + 1)
