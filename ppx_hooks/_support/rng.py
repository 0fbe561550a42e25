"""Capture and restore random number generators, through their public methods."""

import contextlib
import pickle
import random
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.models import devices
from ppx_hooks._support.objects.walk import reachable

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
State = dict[str, Any]

#: The functions of `random` and of `numpy.random` are methods of these two generators.
GLOBAL: dict[str, Generator] = {
    "torch": torch.default_generator,
    "python": random.random.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.get_state.__self__,  # type: ignore[attr-defined]
}
# A Mersenne Twister has 624 words and the index of the next one. As bytes they compare quickly.
_WORDS, _INDEX = struct.Struct("<625I"), struct.Struct("<I")


def state_of(generator: Generator) -> Any:
    """Return a generator's state, in a form that a checkpoint can hold."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        version, words, spare_normal = generator.getstate()
        return version, _WORDS.pack(*words), spare_normal
    state: Any = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return state
    packed = state["state"]["key"].tobytes() + _INDEX.pack(state["state"]["pos"])
    return random.Random.VERSION, packed, state["gauss"] if state["has_gauss"] else None


def set_state(generator: Generator, state: Any) -> None:
    """Put back what `state_of` gave."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], _WORDS.unpack(state[1]), state[2]))
    elif isinstance(state, dict):
        generator.set_state(state)
    else:
        words, spare = _WORDS.unpack(state[1]), state[2]
        legacy: Any = "MT19937", words[:-1], words[-1], spare is not None, spare or 0.0
        generator.set_state(legacy)


def same_state(left: Any, right: Any) -> bool:
    """Return whether two states of one generator are equal."""
    try:
        return bool(left == right)
    except ValueError:  # Some of numpy's states hold arrays.
        return pickle.dumps(left) == pickle.dumps(right)


def drawn_between(before: State, after: State) -> State:
    """Return the states of `after` that `before` does not have."""
    return {name: own for name, own in after.items() if not same_state(own, before.get(name))}


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _seed_from(entropy: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class Generators:
    """Some random number generators, by name."""

    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self._generators = dict(generators)
        self.names = self._generators.keys()

    def capture(self) -> State:
        """Return the state of every generator."""
        return {name: state_of(generator) for name, generator in self._generators.items()}

    def restore(self, state: State) -> None:
        """Put back the generators that `state` names."""
        for name, generator in self._generators.items():
            if name in state:
                set_state(generator, state[name])

    def seed(self, *entropy: int) -> None:
        """Seed the generators from a few whole numbers."""
        for name, generator in self._generators.items():
            own = () if name in GLOBAL else (zlib.crc32(name.encode()),)
            _seed(generator, _seed_from(entropy + own))

    def only(self, names: Iterable[str]) -> "Generators":
        """Return those of the generators that have these names."""
        return Generators({n: self._generators[n] for n in names if n in self._generators})

    def seeded_state(self, *entropy: int) -> State:
        """Return the state that `seed` would lead to, and leave the generators as they are."""
        with self.preserved():
            self.seed(*entropy)
            return self.capture()

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo every draw that the block makes."""
        state = self.capture()
        try:
            yield
        finally:
            self.restore(state)


class GlobalGenerators(Generators):
    """The global generators of torch, numpy and `random`, with any that objects own.

    With a `device`, its generators are included.
    """

    def __init__(
        self, owned: Mapping[str, Generator] | None = None, device: torch.device | None = None
    ) -> None:
        super().__init__({**GLOBAL, **(owned or {})})
        self._devices = {} if device is None else _devices_around(device)

    def capture(self) -> State:
        state = super().capture()
        for name, device in self._devices.items():
            state[name] = torch.get_device_module(device).get_rng_state(device).numpy()
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        for name, device in self._devices.items():
            if name in state:
                saved = torch.from_numpy(state[name])
                torch.get_device_module(device).set_rng_state(saved, device)


class HeldGenerators:
    """The generators that a loader holds. It may make some of them only for its first batch.

    Attributes:
        all: Those that have been found, and the global ones.
        late: The restored states of those that the loader has yet to make.
    """

    def __init__(self, loader: object) -> None:
        self._loader = loader
        self.late: State = {}
        self.find()

    def find(self) -> None:
        """Look for them again."""
        found = owned_generators(self._loader, "loader")
        self._own, self.all = Generators(found), GlobalGenerators(found)
        self.late = {name: state for name, state in self.late.items() if name not in found}

    def capture(self) -> State:
        """Return the state of the loader's own generators."""
        return self.late | self._own.capture()

    def restore(self, state: State) -> None:
        """Put back the generators that `state` names, be they the loader's or global."""
        self.all.restore(state)
        self.late = self.late | {n: own for n, own in state.items() if n not in self.all.names}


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
        return {"state": state_of(self._generator)}

    def load_state_dict(self, state: State) -> None:
        """Put it back."""
        set_state(self._generator, state["state"])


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


def owned_generators(root: object, name: str = "", **walk: Any) -> dict[str, Generator]:
    """Find the generators that an object holds, such as a sampler's or a transform's.

    `walk` has options of `reachable`.
    """
    return {
        path: part
        for path, part in reachable(root, name, **walk)
        if isinstance(part, Generator)
        and not isinstance(part, random.SystemRandom)
        and all(part is not other for other in GLOBAL.values())
    }
