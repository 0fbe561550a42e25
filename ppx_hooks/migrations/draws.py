"""Random states in older formats, which held a generator's memory and logged its refills."""

import heapq
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

ByName = dict[str, Any]

# The generators of Python, numpy and torch are Mersenne Twisters, which refill 624 words at a time.
_WORDS = 624
_WORD_BYTES = 4 * _WORDS
_SPARE = struct.Struct("=id")  # Whether there is a spare normal number, and its value.
_RAW_BYTES = _WORD_BYTES + 4 + _SPARE.size  # The words and their index come before it.
_ENTRY = struct.Struct("<QiB")  # The call, the refills or -1, and the length of what follows.
_TORCH_WORDS_AT = 24


def states(old: ByName) -> ByName:
    """Return the states of some generators as format 3 has them."""
    return {name: _state(state) for name, state in old.items()}


def _state(old: Any) -> Any:
    if not isinstance(old, bytes) or len(old) != _RAW_BYTES:
        return torch_state(old) if isinstance(old, np.ndarray) else old
    has_spare, spare = _SPARE.unpack(old[-_SPARE.size :])
    return 3, old[: -_SPARE.size], spare if has_spare else None


def torch_state(old: Any) -> bytes | None:
    """Return the state of one of torch's generators as bytes."""
    return None if old is None else bytes(old)


def with_relative_devices(own: ByName, rank: int) -> ByName:
    """Name the generators of a rank's devices from its own, where format 1 had their indices."""
    random = dict(own.get("random", {}))
    found = [match for name in random if (match := re.fullmatch(r"(\w+):(\d+)", name))]
    for match in found:
        offset = int(match[2]) - int(found[rank % len(found)][2])
        random[f"{match[1]}{offset:+}"] = random.pop(match[0])
    return own | {"random": random} if found else own


def entries(log: dict[str, list[bytes]]) -> Iterator[tuple[int, ByName]]:
    """Yield in order the number of a call, and a random state to put back before it."""
    each = (_entries(name, chunks) for name, chunks in log.items())
    return heapq.merge(*each, key=lambda entry: entry[0])


def _entries(name: str, chunks: list[bytes]) -> Iterator[tuple[int, ByName]]:
    words, latest, twister = b"", -1, np.random.MT19937(0)
    for data in map(zlib.decompress, chunks):
        at = 0
        while at < len(data):
            call, refills, length = _ENTRY.unpack_from(data, at)
            at += _ENTRY.size + length
            rest = data[at - length : at]
            if refills < 0:  # The generator has had a new seed, so its words follow.
                words, at = data[at : at + _WORD_BYTES], at + _WORD_BYTES
            elif refills:
                key = np.frombuffer(words, np.uint32)
                twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": _WORDS}}
                twister.random_raw(refills * _WORDS, output=False)
                words = twister.state["state"]["key"].tobytes()
            if call > latest:  # A resumed run logged again the calls after its checkpoint's place.
                latest = call
                yield call, {name: _joined(name, words, rest)}


def _joined(name: str, words: bytes, rest: bytes) -> Any:
    if name != "torch":
        return _state(words + rest)
    wide = np.frombuffer(words, np.uint32).astype(np.uint64).tobytes()
    return rest[:_TORCH_WORDS_AT] + wide + rest[_TORCH_WORDS_AT:]
