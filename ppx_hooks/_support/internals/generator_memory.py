"""Read the state of the Mersenne Twisters of Python, numpy and torch straight from their memory.

The global random state is noted around every fetch from a stream. The public functions take some
forty times as long for that (``python benchmarks/loading.py``). A state from a checkpoint is
written through the public functions, which check it. Only bytes that this process has read from
that memory are put back there.

A raw state is the twister's 624 words, followed by a few bytes: the index of the next word, and
any spare normal number.
"""

import ctypes
import functools
import random
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

WORDS = 624
WORD_BYTES = 4 * WORDS
_INDEX = struct.Struct("=i")
_SPARE = struct.Struct("=id")  # Whether there is a spare normal number, and its value.
_SPARE_AT = WORD_BYTES + _INDEX.size
_NO_SPARE = _SPARE.pack(0, 0.0)
#: torch keeps a seed and two counters, then its words as 64-bit numbers, then its spare normals.
_TORCH_WORDS = slice(24, 24 + 8 * WORDS)
#: In memory it has the seed, three counters, its words, padding, and two optional spare normals.
_TORCH_ENGINE_BYTES = 8 + 3 * 4 + WORD_BYTES + 4 + 8 + 16
_TELLING = 24  # These many bytes hold an index and several words.


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def global_python() -> random.Random:
    """Return the generator behind the functions of `random`."""
    return random.random.__self__  # type: ignore[attr-defined, no-any-return]


def global_numpy() -> np.random.RandomState:
    """Return the generator behind the functions of `numpy.random`."""
    return np.random.get_state.__self__  # type: ignore[attr-defined, no-any-return]


def global_numpy_bits() -> Any:
    """Return the bit generator of `global_numpy`, which a script may replace."""
    return global_numpy()._bit_generator


def python_reader(generator: random.Random) -> Callable[[], bytes]:
    """Return a function that gives the raw state of `generator`."""
    start = id(generator) + object.__basicsize__  # The index comes first, then the words.
    index, words = _memory(start, 4), _memory(start + 4, WORD_BYTES)

    def read() -> bytes:
        spare = generator.gauss_next  # type: ignore[attr-defined]
        return b"".join((words, index, _NO_SPARE if spare is None else _SPARE.pack(1, spare)))

    return read


def python_state(raw: bytes) -> tuple[int, tuple[int, ...], float | None]:
    """Turn a raw state into what ``setstate`` takes."""
    has_spare, spare = _SPARE.unpack(raw[-_SPARE.size :])
    words = struct.unpack_from(f"={WORDS + 1}I", raw)
    return random.Random.VERSION, words, spare if has_spare else None


@functools.cache
def _numpy_spare_offset() -> int:
    """Find where a RandomState keeps its spare normal number, by planting one."""
    generator, planted = np.random.RandomState(0), 0.123456789
    generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 1, "gauss": planted})
    fields = bytes(_memory(id(generator), type(generator).__basicsize__))
    return fields.index(struct.pack("=d", planted))


def words_of(twister: np.random.MT19937) -> memoryview:
    """Return a live view of a twister's words."""
    return _memory(twister.ctypes.state_address, WORD_BYTES)


def numpy_reader(generator: np.random.RandomState) -> Callable[[], bytes | None]:
    """Return a function that gives the raw state, or None if another algorithm is in use."""
    bits: Any = generator._bit_generator
    if type(bits) is not np.random.MT19937:
        return lambda: None
    words = _memory(bits.ctypes.state_address, WORD_BYTES + _INDEX.size)
    spare_at = id(generator) + _numpy_spare_offset()
    has_spare, spare = _memory(spare_at - 8, 4), _memory(spare_at, 8)
    return lambda: b"".join((words, has_spare, spare)) if generator._bit_generator is bits else None


def numpy_state(raw: bytes) -> dict[str, Any]:
    """Turn a raw state into what ``set_state`` takes."""
    has_spare, spare = _SPARE.unpack(raw[-_SPARE.size :])
    (index,) = _INDEX.unpack_from(raw, WORD_BYTES)
    # numpy reads the words one by one, which is several times as slow from an array.
    state = {"key": struct.unpack_from(f"={WORDS}I", raw), "pos": index}
    return {"bit_generator": "MT19937", "state": state, "has_gauss": has_spare, "gauss": spare}


def _address(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined, no-any-return]


@functools.cache
def _torch_engine_offset() -> int:
    """Find where a CPU generator keeps its engine, which begins with the seed, by planting one."""
    generator = torch.Generator().manual_seed(0x0123456789ABCDEF)
    return bytes(_memory(_address(generator), WORD_BYTES)).index(
        struct.pack("=Q", 0x0123456789ABCDEF)
    )


def torch_reader(generator: torch.Generator) -> Callable[[], bytes]:
    """Return a function that gives ``get_state`` as bytes, and calls it only after a change."""
    live = _memory(_address(generator) + _torch_engine_offset(), _TORCH_ENGINE_BYTES)
    latest = b"", b""

    def read() -> bytes:
        nonlocal latest
        seen, state = latest
        if not seen.startswith(live):  # Unlike ==, this compares with memcmp.
            seen, state = latest = live.tobytes(), generator.get_state().numpy().tobytes()
        return state

    return read


class GlobalWatcher:
    """Keeps the latest raw states of the three global generators, until one of them changes.

    A change shows in a few bytes: a draw moves the index or takes a spare number, and a refill or
    a seed changes all the words.

    Args:
        read: Gives the states by name.
    """

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read = read
        self._python: Any = global_python()
        self._numpy = global_numpy()
        self._python_memory = _memory(id(self._python) + object.__basicsize__, 4 + WORD_BYTES)
        self._numpy_spare = _memory(id(self._numpy) + _numpy_spare_offset() - 8, 16)
        self._tensors = functools.lru_cache(maxsize=2)(torch_state)
        self._find_views()

    def _find_views(self) -> None:
        """Look up numpy's bit generator, which a script may replace. It stays None for others."""
        bits = global_numpy_bits()
        self._bits = bits if type(bits) is np.random.MT19937 else None
        self._latest: tuple[bytes, Any, dict[str, Any]] = b"", None, {}
        if self._bits is not None:
            start = _address(torch.default_generator) + _torch_engine_offset()
            engine = _memory(start, _TORCH_ENGINE_BYTES)
            self._numpy_memory = _memory(bits.ctypes.state_address, WORD_BYTES + _INDEX.size)
            self._views = (
                *(engine[:_TELLING], engine[-2 * _TELLING :], self._python_memory[:_TELLING]),
                *(self._numpy_memory[-_TELLING:], self._numpy_spare),
            )

    def snapshot(self) -> dict[str, Any]:
        """Return what `read` gives. It is the same object for as long as nothing changes."""
        if self._numpy._bit_generator is not self._bits:
            self._find_views()
            if self._bits is None:
                return self._read()
        seen, spare, states = self._latest
        if (now := b"".join(self._views)) != seen or self._python.gauss_next is not spare:
            _, _, states = self._latest = now, self._python.gauss_next, self._read()
        return states

    def go_back(self, states: dict[str, Any]) -> bool:
        """Put back a `snapshot` that this process has taken. Return whether that was possible."""
        of_python, of_numpy = states["python"], states["numpy"]
        if self._numpy._bit_generator is not self._bits or type(of_numpy) is not bytes:
            return False
        torch.default_generator.set_state(self._tensors(states["torch"]))
        self._python_memory[:] = of_python[WORD_BYTES:_SPARE_AT] + of_python[:WORD_BYTES]
        has_spare, spare = _SPARE.unpack_from(of_python, _SPARE_AT)
        self._python.gauss_next = spare = spare if has_spare else None
        self._numpy_memory[:] = of_numpy[:_SPARE_AT]
        self._numpy_spare[:4], self._numpy_spare[8:] = of_numpy[_SPARE_AT:-8], of_numpy[-8:]
        self._latest = b"".join(self._views), spare, states
        return True


def torch_state(raw: bytes) -> torch.Tensor:
    """Turn what a `torch_reader` gave into what ``set_state`` takes."""
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


def split(name: str, raw: bytes) -> tuple[bytes, bytes]:
    """Split the raw state of the global generator `name` into its words and the rest."""
    if name != "torch":
        return raw[:WORD_BYTES], raw[WORD_BYTES:]
    words = np.frombuffer(raw[_TORCH_WORDS], np.uint64).astype(np.uint32)
    return words.tobytes(), raw[: _TORCH_WORDS.start] + raw[_TORCH_WORDS.stop :]


def join(name: str, words: bytes, rest: bytes) -> bytes:
    """Undo `split`."""
    if name != "torch":
        return words + rest
    wide = np.frombuffer(words, np.uint32).astype(np.uint64).tobytes()
    return rest[: _TORCH_WORDS.start] + wide + rest[_TORCH_WORDS.start :]


def next_index(name: str, rest: bytes) -> int:
    """Return how many of the current 624 words have been used."""
    if name == "torch":  # It counts the words that are left, plus one.
        return WORDS + 1 - int(_INDEX.unpack_from(rest, 8)[0])
    return int(_INDEX.unpack_from(rest)[0])
