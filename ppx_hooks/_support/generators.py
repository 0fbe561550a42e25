"""Capture and restore random number generators."""

import contextlib
import ctypes
import random
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
State = dict[str, Any]

_WORDS = struct.Struct("<625I")
_GLOBAL: dict[str, Any] = {"torch": torch.default_generator, "python": random, "numpy": np.random}


def _get(generator: Any) -> Any:
    # Arrays, not tensors: a loader worker would send each tensor through shared memory.
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, _WORDS.pack(*words), gauss


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate((state[0], _WORDS.unpack(state[1]), state[2]))


class Streams:
    """The global generators of torch, numpy and `random`, with any that objects own.

    With a `device`, its generators are included.
    """

    def __init__(
        self, owned: Mapping[str, Generator] | None = None, device: torch.device | None = None
    ) -> None:
        self._generators = {**_GLOBAL, **(owned or {})}
        self._devices = [] if device is None or device.type in ("cpu", "meta") else [device]
        if device is not None and device.type == "cuda":  # A model may span several.
            self._devices = [torch.device("cuda", n) for n in range(torch.cuda.device_count())]

    def own(self, owned: Mapping[str, Generator]) -> None:
        """Replace the generators that objects own."""
        self._generators = {**_GLOBAL, **owned}

    def capture(self) -> State:
        """Return the state of every generator."""
        state = {name: _get(generator) for name, generator in self._generators.items()}
        for device in self._devices:
            state[str(device)] = torch.get_device_module(device).get_rng_state(device).numpy()
        return state

    def restore(self, state: State) -> None:
        """Put back the generators that `state` knows."""
        for name, generator in self._generators.items():
            if name in state:
                _set(generator, state[name])
        for device in self._devices:
            if str(device) in state:
                saved = torch.from_numpy(state[str(device)])
                torch.get_device_module(device).set_rng_state(saved, device)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo every draw that the block makes."""
        state = self.capture()
        try:
            yield
        finally:
            self.restore(state)


class Touched:
    """Captures only the generators that have been drawn from, which is much quicker if none is.

    Args:
        known: The names of generators to capture in any case.
    """

    def __init__(self, streams: Streams, known: Collection[str]) -> None:
        self._generators = streams._generators
        self._marks = {name: (look, look()) for name, look in _looks().items() if name not in known}

    def capture(self) -> State:
        """Return the state of each generator that is no longer as it was at first."""
        state = {}
        for name, generator in self._generators.items():
            mark = self._marks.get(name)
            if mark is None or mark[0]() != mark[1]:
                self._marks.pop(name, None)
                state[name] = _get(generator)
        return state


def _looks() -> dict[str, Callable[[], Any]]:
    """Return for each global generator a quick function whose value changes with its state.

    `random` and numpy take tens of microseconds to export a state, so their memory is read
    instead. That misses the use of a spare normal number, so one that holds such gets no function.
    """
    looks: dict[str, Callable[[], Any]] = {"torch": lambda: _get(_GLOBAL["torch"]).tobytes()}
    if random.getstate()[2] is None:
        words = id(_GLOBAL["python"].random.__self__) + object.__basicsize__
        looks["python"] = memoryview((ctypes.c_char * _WORDS.size).from_address(words)).tobytes
    current = _GLOBAL["numpy"].get_bit_generator
    bits = current()
    if type(bits) is np.random.MT19937 and not np.random.get_state(legacy=False)["has_gauss"]:
        view = memoryview((ctypes.c_char * _WORDS.size).from_address(bits.ctypes.state_address))
        looks["numpy"] = lambda: current() is bits and view.tobytes()
    return looks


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
    """Seed the global generators from a few whole numbers."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def owned_generators(root: object, name: str = "", depth: int = 5) -> dict[str, Generator]:
    """Find the generators among an object's attributes, such as a sampler's or a transform's."""
    found: dict[str, Generator] = {}
    level, seen = [(name, root)], {id(root)}
    for _ in range(depth + 1):
        below = []
        for path, holder in level:
            if isinstance(holder, Generator):
                if not isinstance(holder, random.SystemRandom):
                    found[path] = holder
                continue
            for key, child in _children(holder):
                if id(child) not in seen:
                    seen.add(id(child))
                    below.append((f"{path}.{key}", child))
        level = below[:2000]
    return found


def _children(holder: Any) -> list[tuple[Any, Any]]:
    # Long containers hold samples, not transforms.
    if isinstance(holder, list | tuple):
        return list(enumerate(holder)) if len(holder) <= 64 else []
    if isinstance(holder, dict):
        return list(holder.items()) if len(holder) <= 64 else []
    if isinstance(holder, type | type(random)):
        return []
    attributes = getattr(holder, "__dict__", {})
    return [(key, child) for key, child in attributes.items() if key != "_iterator"]
