"""The moving average of one model's parameters and running statistics."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ppx_hooks._support.internals.modules import own_tensors
from ppx_hooks._support.internals.tensors import norms
from ppx_hooks._support.models import buffers, modules, states
from ppx_hooks._support.serialization.digests import checksums
from ppx_hooks.extensions.training.running_statistics import BufferSamples, has_unit_length


class Average:
    """Averages a model's tensors by name, so that it follows those that are added or replaced.

    A frozen parameter takes no memory until it is first trained.
    """

    def __init__(self, model: nn.Module, use_buffers: bool) -> None:
        self.model, self._use_buffers = model, use_buffers
        self._names: dict[str, str | None] = {}  # By key, its name in a checkpoint, if it has one.
        self._is_applied = False
        self._values: dict[str, Tensor] = {}
        self._samples = BufferSamples({})
        self.updates = 0
        self._final: dict[str, tuple[Any, ...]] = {}  # The weights that the run has ended with.
        self._paired_for: list[Any] | None = None
        states.WEIGHT_FOLLOWERS.add(self)

    def start(self, saved: dict[str, Any] | None) -> None:
        """Begin anew, or from what `state_dict` gave."""
        saved = saved or {"updates": 0, "values": {}, "observed": {}}
        live, doubtful = self._tensors()
        self._values, self._final, self._paired_for = dict(saved["values"]), {}, None
        self._samples = BufferSamples({k: v for k, v in saved["observed"].items() if k in doubtful})
        self.updates = saved["updates"]
        for name in (name for name in live if name in self._values):
            value = modules.laid_out_like(live[name], self._values[name])
            self._values[name] = value.to(live[name].device, _precise(live[name]))

    def _tensors(self) -> tuple[dict[str, Tensor], set[str]]:
        """Return by name what may be averaged, and the buffers that may be no statistics."""
        model = self.model
        modules.reshard([model])
        parameters = dict(model.named_parameters())
        own_buffers = dict(model.named_buffers()) if self._use_buffers else {}
        if new := (parameters.keys() | own_buffers.keys()) - self._names.keys():
            saved = {*parameters, *model.state_dict()}  # A buffer that is left out is a cache.
            self._names |= {k: modules.plain_name(model, k) if k in saved else None for k in new}
        live, doubtful, owners = {}, set(), dict(model.named_modules())
        for key, tensor in (parameters | own_buffers).items():
            if (name := self._names[key]) and _can_average(tensor):
                live[name], owner = tensor, owners[key.rpartition(".")[0]]
                if key in own_buffers and not getattr(owner, "track_running_stats", False):
                    doubtful.add(name)
        return live, doubtful

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Move the average towards the model, without waiting for the device."""
        # Pairing the tensors by name in each update would add a tenth to a deep, narrow model's.
        if self._paired_for != _structure_of(self.model):
            self._pair_up()
        for name, buffer in self._doubtful.items():
            self._samples.add(name, modules.local_part(buffer))
        move = get_ema_multi_avg_fn(decay)
        for (_, dtype, live_dtype, is_sharded), (averages, lives) in self._pairs.items():
            lives = list(map(modules.local_part, lives)) if is_sharded else lives
            lives = lives if live_dtype == dtype else [live.to(dtype) for live in lives]
            move(averages, lives, self.updates)
        self.updates += 1

    def _pair_up(self) -> None:
        """Start an average for each new tensor, and group the pairs that one call can update."""
        (tensors, doubtful), before = self._tensors(), self._values
        self._values, self._paired_for = {}, _structure_of(self.model)
        self._pairs: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
        for name, live in tensors.items():
            average = before.get(name)
            if self._samples.has_ruled_out(name):
                continue
            if average is None or average.shape != live.shape:
                if isinstance(live, nn.Parameter) and not live.requires_grad:
                    continue
                average = live.detach().to(_precise(live), copy=True)
            self._values[name] = average = average.to(live.device)
            kind = live.device, average.dtype, live.dtype, modules.is_sharded(live)
            averages, lives = self._pairs.setdefault(kind, ([], []))
            averages.append(modules.local_part(average))
            lives.append(live)
        self._doubtful = {name: tensors[name] for name in self._values if name in doubtful}

    def _judge_buffers(self) -> None:
        """Stop averaging the buffers that have turned out to be no statistics."""
        for name in self._samples.judge(self._values):
            del self._values[name]
            self._paired_for = None

    def forget(self, tensors: set[Tensor]) -> None:
        """Start again for tensors that have been given new weights."""
        self._paired_for = None
        for name, live in self._tensors()[0].items():
            if live in tensors:
                self._values.pop(name, None)

    def note_final_weights(self) -> None:
        """Note the weights that the run has ended with, which the average belongs to."""
        live = self._tensors()[0]
        self._final = {name: _fingerprint(live[name]) for name in live if name in self._values}

    def _is_set_anew(self, name: str, live: Tensor) -> bool:
        """Return whether the script has changed a tensor since the run, other than by ``to``."""
        final = self._final.get(name, ())
        return final[:2] == (live.device, live.dtype) and final != _fingerprint(live)

    def replacements(self) -> list[tuple[Tensor, Tensor]]:
        """List (tensor of the model, its average) for what an evaluation should see."""
        self._judge_buffers()
        tensors, doubtful = self._tensors()
        pairs = [
            (live, self._values[name])
            for name, live in tensors.items()
            if name in self._values
            and self._values[name].shape == live.shape
            and not self._is_set_anew(name, live)
            and (name not in doubtful or (self._samples.fits(name) and not has_unit_length(live)))
        ]
        _keep_infinities(pairs)
        return pairs

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged values for the length of a block."""
        was_applied, pairs = self._is_applied, [] if self._is_applied else self.replacements()
        with buffers.values_kept([live for live, _ in pairs]):
            try:
                self._is_applied = True
                for live, average in pairs:
                    buffers.overwrite(live, average)
                yield
            finally:
                self._is_applied = was_applied
                modules.reshard([self.model])

    def state_dict(self) -> dict[str, Any]:
        """Return the averages, and what is known of the buffers."""
        self._judge_buffers()
        values = dict(self._values)
        return {"updates": self.updates, "values": values, "observed": self._samples.seen}


def _structure_of(model: nn.Module) -> list[Any]:
    """Return what changes when a tensor is added, replaced, converted, resized or thawed."""
    return [
        (id(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad)
        for part in modules.submodules([model])
        for tensor in own_tensors(part)
        if tensor is not None and not nn.parameter.is_lazy(tensor)
    ]


def _keep_infinities(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Mend the NaN that torch interpolates between -inf and -inf, as in a weight that masks."""
    averages = [modules.local_part(average) for _, average in pairs]
    for number in norms(averages).isnan().nonzero().flatten().tolist() if pairs else ():
        live = modules.local_part(pairs[number][0].detach()).to(averages[number])
        averages[number].copy_(torch.where(live.isinf(), live, averages[number]))


def _can_average(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return False
    return tensor.is_floating_point() or tensor.is_complex()


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    sums = checksums(modules.local_part(tensor.detach())).tolist()
    return tensor.device, tensor.dtype, tensor.shape, sums
