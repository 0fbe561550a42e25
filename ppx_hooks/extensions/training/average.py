"""The moving average of one model's parameters and running statistics."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ppx_hooks._support.models import buffers, modules, states
from ppx_hooks._support.models.inventory import Inventory
from ppx_hooks._support.serialization.digests import checksums
from ppx_hooks.extensions.training import running_statistics

_mover = functools.lru_cache(maxsize=4)(get_ema_multi_avg_fn)


class Average:
    """Averages a model's tensors by name, so that it follows those that are added or replaced.

    A frozen parameter takes no memory until it is first trained.
    """

    def __init__(self, model: nn.Module, use_buffers: bool) -> None:
        self.model, self._use_buffers = model, use_buffers
        self.updates = 0
        self._values: dict[str, Tensor] = {}
        # For a buffer that its module does not declare to be a running statistic: the samples so
        # far, and once there are enough, the verdict.
        self._observed: dict[str, list[Tensor] | bool] = {}
        self._names: dict[str, str | None] = {}
        self._sharded: list[nn.Module] = []
        self._final: dict[str, tuple[Any, ...]] = {}
        self._is_applied = False
        self._pairs: _Pairs | None = None
        states.WEIGHT_FOLLOWERS.add(self)

    def start(self, saved: dict[str, Any] | None) -> None:
        """Begin anew, or from what `state_dict` gave."""
        self._pairs = None
        self._sharded = [self.model] if modules.sharded_units([self.model]) else []
        saved = saved or {"updates": 0, "values": {}, "observed": {}}
        self._values, self._final, self.updates = {}, {}, saved["updates"]
        live = self._live()
        self._observed = {
            k: v for k, v in saved["observed"].items() if k in live and not live[k][1]
        }
        for name, value in saved["values"].items():
            if name in live:
                tensor = live[name][0]
                value = modules.laid_out_like(tensor, value).to(tensor.device, _precise(tensor))
            self._values[name] = value

    def _live(self) -> dict[str, tuple[Tensor, bool]]:
        """Return by name each tensor that may be averaged, and whether that is certain."""
        modules.reshard(self._sharded)
        found: list[tuple[str, Tensor, bool]]
        found = [(key, parameter, True) for key, parameter in self.model.named_parameters()]
        named = list(self.model.named_buffers()) if self._use_buffers else []
        owners = dict(self.model.named_modules()) if named else {}
        for key, buffer in named:
            declared = getattr(owners[key.rpartition(".")[0]], "track_running_stats", False)
            found.append((key, buffer, declared))
        if new := {key for key, _, _ in found if key not in self._names}:
            saved = self.model.state_dict().keys()  # A buffer that is left out is a cache.
            for key, tensor, _ in found:
                if key in new:
                    is_kept = key in saved or isinstance(tensor, nn.Parameter)
                    self._names[key] = modules.plain_name(self.model, key) if is_kept else None
        return {
            name: (tensor, certain)
            for key, tensor, certain in found
            if (name := self._names[key]) and _can_average(tensor)
        }

    def update(self, decay: float) -> None:
        """Move the average towards the model, without waiting for the device."""
        pairs = self._pairs
        if pairs is None or not pairs.holds():
            with torch.no_grad():
                pairs = self._pair_up()
        for (_, dtype, live_dtype), (averages, lives) in pairs.groups.items():
            values = lives if live_dtype == dtype else [live.to(dtype) for live in lives]
            _mover(decay)(averages, values, self.updates)
        self.updates += 1

    def _pair_up(self) -> "_Pairs":
        """Start an average for each new tensor, and pair the others with theirs."""
        found, is_settled = self._live(), not self._sharded
        pairs, before, self._values = _Pairs(self.model), self._values, {}
        for name, (live, certain) in found.items():
            if not certain:
                if not self._observe(name, live):
                    continue
                seen = self._observed[name]
                is_settled &= seen is True or len(seen) == running_statistics.SAMPLES  # type: ignore[arg-type]
            average = before.get(name)
            if average is not None and average.shape == live.shape:
                self._values[name] = average = average.to(live.device)
                pairs.add(average, live)
            elif live.requires_grad or not isinstance(live, nn.Parameter):
                self._values[name] = live.detach().to(_precise(live), copy=True)
                is_settled = False
            else:
                pairs.frozen.append(live)
        self._pairs = pairs if is_settled else None
        return pairs

    def _observe(self, name: str, buffer: Tensor) -> bool:
        """Sample a buffer while it is new. Return False once it is known to be no statistic."""
        seen = self._observed.setdefault(name, [])
        if isinstance(seen, bool):
            return seen
        if len(seen) < running_statistics.SAMPLES:
            sample = running_statistics.sample(modules.local_part(buffer))
            seen[:] = [*(s for s in seen if s.shape == sample.shape), sample]
        return True

    def _is_averaged(self, name: str) -> bool:
        """Judge a buffer by its samples. This waits for the device."""
        seen = self._observed.get(name, True)
        if isinstance(seen, bool):
            return seen
        verdict = running_statistics.behaves_like_one(seen)
        if len(seen) == running_statistics.SAMPLES:
            self._observed[name], self._pairs = verdict, None
        return verdict

    def forget(self, tensors: set[Tensor]) -> None:
        """Start again for tensors that have been given new weights."""
        self._pairs = None
        for name, (live, _) in self._live().items():
            if live in tensors:
                self._values.pop(name, None)

    def note_final_weights(self) -> None:
        """Note the weights that the run has ended with, which the average belongs to."""
        live = self._live()
        self._final = {
            name: _fingerprint(live[name][0]) for name in self._values.keys() & live.keys()
        }

    def _is_current(self, name: str, live: Tensor) -> bool:
        """Return False for a tensor that the script has set to something else since the run."""
        final = self._final.get(name)
        if final is None:
            return True
        return final[:2] != (live.device, live.dtype) or final == _fingerprint(live)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged values for the length of a block."""
        if self._is_applied:
            yield
            return
        swapped = self._usable()
        training = {name: live.detach().clone() for name, live in swapped.items()}
        self._is_applied = True
        try:
            for name, live in swapped.items():
                buffers.overwrite(live, self._values[name])
            yield
        finally:
            self._is_applied = False
            modules.reshard(self._sharded)
            for name, live in swapped.items():
                buffers.overwrite(live, training[name])

    def replacements(self) -> list[tuple[Tensor, Tensor]]:
        """List (tensor of the model, its average) for what `applied` would swap now."""
        return [(live, self._values[name]) for name, live in self._usable().items()]

    def _usable(self) -> dict[str, Tensor]:
        """Return by name the model's tensors whose averages an evaluation should see."""
        return {
            name: live
            for name, (live, certain) in self._live().items()
            if name in self._values
            and self._values[name].shape == live.shape
            and self._is_current(name, live)
            and (certain or self._is_statistic(name, live))
        }

    def _is_statistic(self, name: str, live: Tensor) -> bool:
        return self._is_averaged(name) and not running_statistics.has_unit_length(live)

    def state_dict(self) -> dict[str, Any]:
        """Return the averages, and what is known of the buffers."""
        for name, seen in list(self._observed.items()):
            # Between -inf and -inf, as in an attention mask, torch interpolates a NaN.
            if isinstance(seen, list) and name in self._values:
                self._is_averaged(name)
                if not modules.local_part(self._values[name]).isfinite().all():
                    self._observed[name], self._pairs = False, None
        values = {k: v for k, v in self._values.items() if self._observed.get(k) is not False}
        return {"updates": self.updates, "values": values, "observed": self._observed}


class _Pairs:
    """The tensors of an update, which serve again for as long as the model stays as it is.

    Pairing them anew in each update would add a tenth to the step of a deep, narrow model.

    Attributes:
        groups: By device and the two dtypes, some averages and the model's tensors for them.
        frozen: The parameters that have no average, because they have never been trained.
    """

    def __init__(self, model: nn.Module) -> None:
        self.groups: dict[Any, tuple[list[Tensor], list[Tensor]]]
        self.groups = collections.defaultdict(lambda: ([], []))
        self.frozen: list[Tensor] = []
        self._inventory = Inventory(model)
        self._tensors: list[Tensor] = []
        self._addresses: list[int] | None = None
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        # A subclass, such as a lazy or a sharded tensor, may change and keep its address.
        if all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in tensors):
            self._tensors = [t for t in tensors if t.is_floating_point() or t.is_complex()]
            self._addresses = self._read_addresses()

    def _read_addresses(self) -> list[int]:
        """Return what changes when a tensor is given other memory, by ``to`` or through ``data``.

        No address can come a second time, because `groups` holds on to the old memory.
        """
        return [*map(Tensor.data_ptr, self._tensors), *map(Tensor.numel, self._tensors)]

    def add(self, average: Tensor, live: Tensor) -> None:
        """Have the update move `average` towards `live`."""
        averages, lives = self.groups[average.device, average.dtype, live.dtype]
        averages.append(modules.local_part(average))
        lives.append(modules.local_part(live).detach())

    def holds(self) -> bool:
        """Return whether the model has the same tensors as before, and trains no further one."""
        if not self._inventory.is_current() or any(p.requires_grad for p in self.frozen):
            return False
        return self._addresses == self._read_addresses()


def _can_average(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return False
    return tensor.is_floating_point() or tensor.is_complex()


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    sums = checksums(modules.local_part(tensor.detach())).tolist()
    return tensor.device, tensor.dtype, tensor.shape, sums
