"""Capture and restore random number generators."""

import contextlib
import functools
import random
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.internals import generator_memory as memory
from ppx_hooks._support.models import devices
from ppx_hooks._support.reachable import reachable

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
State = dict[str, Any]

_WORDS = struct.Struct("<625I")
GLOBAL: dict[str, Generator] = {
    "torch": torch.default_generator,
    "python": memory.global_python(),
    "numpy": memory.global_numpy(),
}


def _get(generator: Generator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, _WORDS.pack(*words), gauss


def _set(generator: Generator, state: Any) -> None:
    """Put back a state from `_get`, or the bytes that a `_reader` gave."""
    is_raw = isinstance(state, bytes)
    if isinstance(generator, torch.Generator):
        generator.set_state(memory.torch_state(state) if is_raw else torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(memory.numpy_state(state) if is_raw else state)
    elif is_raw:
        generator.setstate(memory.python_state(state))
    else:
        generator.setstate((state[0], _WORDS.unpack(state[1]), state[2]))


def _reader(generator: Generator) -> Callable[[], Any]:
    """Return the quickest function that gives a generator's state, as bytes where it can."""
    if isinstance(generator, torch.Generator):
        if generator.device.type == "cpu":
            return memory.torch_reader(generator)
        return lambda: generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        read = memory.numpy_reader(generator)
        return lambda: read() or _get(generator)
    if type(generator) is random.Random:
        return memory.python_reader(generator)
    return lambda: _get(generator)


_read_torch, _read_python = _reader(GLOBAL["torch"]), _reader(GLOBAL["python"])
_numpy_reader = functools.lru_cache(maxsize=1)(lambda bits: _reader(GLOBAL["numpy"]))


def _read_globals() -> State:
    read_numpy = _numpy_reader(memory.global_numpy_bits())
    return {"torch": _read_torch(), "python": _read_python(), "numpy": read_numpy()}


_WATCHER = memory.GlobalWatcher(_read_globals)
#: Gives a snapshot of the global generators. Until one of them changes, it is the same object.
global_snapshot = _WATCHER.snapshot


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _seed_from(entropy: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def same_state(left: Any, right: Any) -> bool:
    """Return whether two snapshots of one generator are equal."""
    return left == right if isinstance(left, bytes) else ascii(left) == ascii(right)


class Generators:
    """Some random number generators, by name."""

    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self._generators = dict(generators)
        self.names = self._generators.keys()
        self._readers = [(name, _reader(generator)) for name, generator in generators.items()]

    def capture(self) -> State:
        """Return the state of every generator."""
        return {name: _get(generator) for name, generator in self._generators.items()}

    def snapshot(self) -> State:
        """As `capture`, in a few microseconds. Most states are bytes, which compare quickly."""
        return {name: read() for name, read in self._readers}

    def restore(self, state: State) -> None:
        """Put back the generators that a `capture` or a `snapshot` knows."""
        for name, generator in self._generators.items():
            if name in state:
                _set(generator, state[name])

    def seed(self, *entropy: int, leave: Collection[str] = ()) -> None:
        """Seed the generators from a few whole numbers, except those that `leave` names."""
        for name, generator in self._generators.items():
            if name not in leave:
                own = () if name in GLOBAL else (zlib.crc32(name.encode()),)
                _seed(generator, _seed_from(entropy + own))

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo every draw that the block makes."""
        state = self.snapshot()
        try:
            yield
        finally:
            now = self.snapshot()  # Writing a state takes far longer than reading it.
            self.restore({k: v for k, v in state.items() if type(v) is not bytes or v != now[k]})


class GlobalGenerators(Generators):
    """The global generators of torch, numpy and `random`, with any that objects own.

    With a `device`, its generators are included.
    """

    def __init__(
        self, owned: Mapping[str, Generator] | None = None, device: torch.device | None = None
    ) -> None:
        super().__init__(owned or {})
        self._generators = GLOBAL | self._generators
        self.names = self._generators.keys()
        self._devices = {} if device is None else _devices_around(device)

    def capture(self) -> State:
        return super().capture() | self._of_devices()

    def snapshot(self) -> State:
        state = global_snapshot() | super().snapshot() if self._readers else global_snapshot()
        return state | self._of_devices() if self._devices else state

    def _of_devices(self) -> State:
        return {
            name: torch.get_device_module(device).get_rng_state(device).numpy()
            for name, device in self._devices.items()
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        for name, device in self._devices.items():
            # Checkpoints of format 1 name a device by its index.
            if (saved := state.get(name, state.get(str(device)))) is not None:
                torch.get_device_module(device).set_rng_state(torch.from_numpy(saved), device)


class Apart:
    """A state of the global generators that only the blocks of this context manager draw from.

    Attributes:
        state: A snapshot, which each block begins with and replaces.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self._outer: State = {}
        self._left: State | None = None

    def __enter__(self) -> None:
        self._outer = global_snapshot()
        if not (self.state is self._left and _WATCHER.go_back(self.state)):
            GlobalGenerators().restore(self.state)

    def __exit__(self, error: type[BaseException] | None, *details: Any) -> None:
        if error is None:
            self.state = self._left = global_snapshot()
        if not _WATCHER.go_back(self._outer):
            GlobalGenerators().restore(self._outer)


def _devices_around(device: torch.device) -> dict[str, torch.device]:
    """Name all devices of a type, since a model may span several.

    The names count from `device`, because a resumed run may be given another index.
    """
    if not devices.is_accelerator(device):
        return {}
    own = devices.index_of(device)
    indices = range(torch.get_device_module(device).device_count())
    return {f"{device.type}{n - own:+}": torch.device(device.type, n) for n in indices}


class Saved:
    """Gives a generator the two methods of a state object."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    def state_dict(self) -> State:
        """Return the generator's state."""
        return {"state": _get(self._generator)}

    def load_state_dict(self, state: State) -> None:
        """Put it back."""
        _set(self._generator, state["state"])


def reseed(*entropy: int) -> None:
    """Seed the global generators, and those of all devices, from a few whole numbers."""
    seed = _seed_from(entropy)
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def warn_of_hidden_generators(models: Iterable[torch.nn.Module]) -> None:
    """Name a recurrent layer whose dropout cuDNN draws, from a state that torch does not show."""
    for name, part in (named for model in models for named in model.named_modules()):
        if isinstance(part, torch.nn.RNNBase) and part.dropout and part.num_layers > 1:
            if torch.backends.cudnn.is_acceptable(next(part.parameters())):
                return warn_inexact(
                    f"cuDNN keeps the random state of the dropout in {name or type(part).__name__} "
                    "to itself",
                    "Use layers of num_layers=1 with nn.Dropout between them, or set "
                    "torch.backends.cudnn.enabled = False.",
                )
    return None


def owned_generators(root: object, name: str = "") -> dict[str, Generator]:
    """Find the generators that an object holds, such as a sampler's or a transform's."""
    return {
        path: part
        for path, part in reachable(root, name)
        if isinstance(part, Generator)
        and not isinstance(part, random.SystemRandom)
        and all(part is not other for other in GLOBAL.values())
    }
