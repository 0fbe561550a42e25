"""The parts of a loader that save their own state, such as a sampler with ``state_dict``."""

import contextlib
import copy
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler

from ppx_hooks._support.internals import data_loader, hugging_face
from ppx_hooks._support.objects.walk import SHORT
from ppx_hooks._support.rng import State
from ppx_hooks._support.serialization import codec
from ppx_hooks._support.serialization.digests import digest
from ppx_hooks.data import outline
from ppx_hooks.data.loaders import has_state, samplers_of

# States are noted with every place if a copy takes under these seconds, or this share of the time.
_CHEAP, _SHARE = 2e-4, 0.02


class Declared:
    """Some parts with a state, by name."""

    def __init__(self, parts: Mapping[str, Any] | None = None) -> None:
        self.parts = dict(parts or {})
        self._seconds, self._notes, self._first_note = 0.0, 0, 0.0
        self._copied: State = {}
        self._is_put_off = False  # Whether the latest `note` has left the copying until later.

    def __len__(self) -> int:
        return len(self.parts)

    def placeless(self) -> "Declared":
        """Return those that have no place in the data, such as a collator."""
        return Declared({n: own for n, own in self.parts.items() if not isinstance(own, Iterable)})

    def capture(self) -> State:
        """Return a copy of each part's state."""
        if not self.parts:
            return {}
        began = time.thread_time()
        self._copied = {name: copy.deepcopy(part.state_dict()) for name, part in self.parts.items()}
        self._seconds = time.thread_time() - began
        return self._copied

    def note(self, will_save: bool) -> Callable[[], State]:
        """Return what gives their present states. Slow ones wait until then, unless `will_save`."""
        self._notes, now = self._notes + 1, time.perf_counter()
        self._first_note = self._first_note or now
        between_notes = (now - self._first_note) / self._notes
        self._is_put_off = not will_save and self._seconds >= max(_CHEAP, _SHARE * between_notes)
        return self.capture if self._is_put_off else self.capture().copy

    def may_have_moved(self) -> bool:
        """Return whether a fetch may have changed a state that `note` has not copied."""
        changed = self.differing(self._copied) if self._is_put_off else ()
        return any(not isinstance(self.parts[name], _Argument) for name in changed)

    def differing(self, states: State, key: Callable[[Any], Any] = digest) -> State:
        """Return those of the states that their parts are not in."""
        now = {name: part.state_dict() for name, part in self.parts.items() if name in states}
        return {name: states[name] for name in now if key(now[name]) != key(states[name])}

    def changed(self, states: State) -> State:
        """As `differing`, but blind to the places that the parts leave to a library."""
        return self.differing(states, _values_of)

    def skip_after_a_load(self) -> bool:
        """Return whether a load leaves a note for the next ``iter``, such as where to begin."""
        parts = list(self.parts.values())
        streams = outline.hugging_face_streams(parts, ())
        before = outline.checksum(parts, streams)
        self.load(self.capture())
        return outline.checksum(parts, streams) != before

    def load(self, states: State) -> None:
        """Give the parts these states."""
        for name, state in states.items():
            self.parts[name].load_state_dict(copy.deepcopy(state))

    def restore(self, states: State) -> bool:
        """Load the parts that are not in these states already, and return whether there were any.

        Loading is more than a formality: many samplers skip ahead in their next pass after it.
        """
        self.load(differing := self.differing(states))
        return bool(differing)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what the block does to their states."""
        states = self.capture()
        yield
        self.restore(states)


def _values_of(state: Any, path: tuple[Any, ...] = ()) -> dict[Any, str]:
    """Return a digest of each value in a state, by its path.

    The places of Hugging Face and torchdata are left out, since a resume alone makes them differ.
    """
    if isinstance(state, list | tuple) and len(state) <= SHORT:
        state = dict(enumerate(state))
    if not isinstance(state, dict) or len(state) > SHORT:
        return {path: digest(state)}
    keys = state.keys() - {hugging_face.PLACE, *data_loader.PLACES}
    return {at: own for key in keys for at, own in _values_of(state[key], (*path, key)).items()}


def differences(states: State, others: State) -> set[Any]:
    """Return the paths of the values in `states` that differ in `others`, or that only one has."""
    own, theirs = _values_of(states), _values_of({name: others.get(name) for name in states})
    return {path for path, _ in own.items() ^ theirs.items()}


def parts_with_state(root: Any, skip: Collection[Any] = ()) -> dict[str, Any]:
    """Return, by path, the outermost parts of `root` whose state a checkpoint can hold."""
    found: dict[str, Any] = {}
    streams = outline.hugging_face_streams(root, skip)
    # The state of such a stream leaves out the objects that it calls.
    called = outline.parts_of([*map(hugging_face.functions_of, streams)], [*skip, *streams])
    parts = outline.parts_of(root, [*skip, *streams]) + [(f"called{n}", p) for n, p in called]
    for path, part in parts:
        if not any(path.startswith(f"{outer}.") for outer in found) and _can_be_saved(part):
            found[path] = part
    return found


def sample_makers(loader: DataLoader[Any]) -> Declared:
    """Return the parts of a map-style loader's dataset that have a state, and its collator."""
    collator = {"collate_fn": loader.collate_fn} if _can_be_saved(loader.collate_fn) else {}
    return Declared(parts_with_state(loader.dataset) | collator)


def _can_be_saved(part: Any) -> bool:
    # Asked for its state before its first pass, torchdata's loader would start that pass.
    if not hasattr(type(part), "state_dict") or not has_state(part) or isinstance(part, DataLoader):
        return False
    try:
        codec.encode(part.state_dict())
    except Exception:  # The part is then replayed and verified, like one without a state.
        return False
    return True


def adjustable_arguments(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the weights and indices of torch's samplers, which runs adjust, as parts."""
    return {
        f"{name} {number}": _Argument(part, name)
        for number, part in enumerate(samplers_of(loader))
        for kind, name in ((WeightedRandomSampler, "weights"), (SubsetRandomSampler, "indices"))
        if isinstance(part, kind) and hasattr(part, name)
    }


class _Argument:
    """An argument of a sampler. Its state is empty for as long as it is what the script gave."""

    def __init__(self, sampler: Any, name: str) -> None:
        self.sampler, self.name = sampler, name
        self._at_first = _copy(getattr(sampler, name))

    def state_dict(self) -> State:
        now, first = getattr(self.sampler, self.name), self._at_first
        is_same = type(now) is type(first) and len(now) == len(first)
        if is_same:
            is_same = bool((now == first).all()) if hasattr(now, "shape") else now == first
        return {} if is_same else {"value": now}

    def load_state_dict(self, state: State) -> None:
        own, value = getattr(self.sampler, self.name), state.get("value", self._at_first)
        fits = isinstance(own, np.ndarray | torch.Tensor) and len(own) == len(value)
        if type(own) is type(value) and (fits or isinstance(own, list)):
            own[:] = value  # In place, since the script may hold it too.
        else:
            setattr(self.sampler, self.name, _copy(value))


def _copy(values: Any) -> Any:
    return values.clone() if isinstance(values, torch.Tensor) else copy.copy(values)
