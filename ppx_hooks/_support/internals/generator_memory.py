"""Read the state of the Mersenne Twisters of Python, numpy and torch straight from their memory.

The global random state is noted around every fetch from a stream. The public functions take some
forty times as long for that (``python benchmarks/loading.py``). States are only ever written
through the public functions.

A raw state is the twister's 624 words, followed by a few bytes: the index of the next word, and
any spare normal number.
"""

import ctypes
import functools
import random
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
WORDS = 624
WORD_BYTES = 4 * WORDS
_INDEX = struct.Struct("=i")
_SPARE = struct.Struct("=id")  # Whether there is a spare normal number, and its value.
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


def _telltales(
    of_torch: torch.Generator, of_python: random.Random, of_numpy: np.random.RandomState
) -> tuple[Any, tuple[memoryview, ...]]:
    """Return numpy's bit generator, and live views of the few bytes that every change shows in.

    A draw moves the index or takes a spare number, and a refill or a seed changes all the words.
    Python's spare number is an attribute, and is not among them. The bit generator is None if it
    is no Mersenne Twister.
    """
    engine = _memory(_address(of_torch) + _torch_engine_offset(), _TORCH_ENGINE_BYTES)
    bits: Any = of_numpy._bit_generator
    if type(bits) is not np.random.MT19937:
        return None, ()
    return bits, (
        engine[:_TELLING],
        engine[-2 * _TELLING :],
        _memory(id(of_python) + object.__basicsize__, _TELLING),
        _memory(bits.ctypes.state_address, WORD_BYTES + _INDEX.size)[-_TELLING:],
        _memory(id(of_numpy) + _numpy_spare_offset() - 8, 16),
    )


def global_watcher(read: Callable[[], T]) -> Callable[[], T]:
    """Return a function that gives what `read` gave, until a global generator changes."""
    generators = torch.default_generator, global_python(), global_numpy()
    of_python: Any = generators[1]
    of_numpy, join = generators[2], b"".join
    bits, views = _telltales(*generators)
    latest: tuple[bytes, Any, Any] = b"", None, None

    def watched() -> T:
        nonlocal bits, views, latest
        if of_numpy._bit_generator is not bits:
            bits, views = _telltales(*generators)
            latest = b"", None, None
            if bits is None:
                return read()
        seen, spare, result = latest
        if (now := join(views)) != seen or of_python.gauss_next is not spare:
            _, _, result = latest = now, of_python.gauss_next, read()
        return result  # type: ignore[no-any-return]

    return watched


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
