"""EMA: evaluate with a moving average of the weights."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from pytorch_pfn_extras.training.extension import PRIORITY_WRITER
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ppx_hooks._support import arguments, modules
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.tensors import chosen_models
from ppx_hooks.manager import ExtensionsManager


class EMA(StockExtension):
    """Keeps an exponential moving average of the weights, which evaluations and `KeepBest` see.

    To use it yourself, during the run or after it::

        with trainer.manager.evaluating():
            samples = generator(noise)

    The training weights then come back exactly. The average starts at the weights after the first
    update, is kept in at least float32, and waits when the gradient scaler skips an update.

    Args:
        decay: The share of the average that an update keeps.
        model: The model to average, or its name. By default, each that an optimizer trains.
        use_buffers: Whether to average floating-point buffers too, such as BatchNorm's.
        warmup: Whether update n keeps at most ``(1 + n) / (10 + n)``, so that the average forgets
            the first weights soon.
    """

    trigger = (1, "iteration")
    priority = PRIORITY_WRITER + 100  # Before any evaluation.
    needs_all_ranks = replicated = True
    reports = False
    same_on_all_ranks = True

    def __init__(
        self,
        decay: float = 0.999,
        *,
        model: str | nn.Module | None = None,
        use_buffers: bool = True,
        warmup: bool = False,
    ) -> None:
        if isinstance(decay, nn.Module):
            raise TypeError("The first argument of EMA is the decay. Write EMA(model=...).")
        self.decay = float(arguments.exact("decay", decay, zero=True))
        if self.decay >= 1:
            raise ValueError(f"decay must be below 1, such as 0.999, not {decay!r}.")
        self._model, self._use_buffers, self._warmup = model, use_buffers, warmup
        self._averages: dict[str, _Average] = {}
        self._loaded: dict[str, Any] = {}

    def initialize(self, manager: ExtensionsManager) -> None:
        optimizers = manager.optimizers.values()
        for name, model in chosen_models(manager, self._model).items():
            if self._model is not None or any(modules.trains(o, model) for o in optimizers):
                self._averages[name] = _Average(model, self._use_buffers)
        if not self._averages:
            raise ValueError("No optimizer of this run trains a model. Give EMA a model=.")
        for other in (entry.extension for entry in manager.entries):
            if isinstance(other, EMA) and other is not self:
                for name in other._averages.keys() & self._averages.keys():
                    raise ValueError(
                        f"Two EMAs average model {name!r}, and an evaluation can see only one. "
                        "Remove one, or give each its own model=."
                    )
        manager.evaluation_contexts.append(self.applied)

    def before_train(self, manager: ExtensionsManager) -> None:
        for name, average in self._averages.items():
            average.start(self._loaded.get(name))
        self._loaded = {}

    def __call__(self, manager: ExtensionsManager) -> None:
        for average in self._averages.values():
            if not any(modules.trains(optimizer, average.model) for optimizer in manager.skipped):
                most = (1 + average.updates) / (10 + average.updates) if self._warmup else 1
                average.update(min(self.decay, most))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the models their averaged weights for the length of a block."""
        with contextlib.ExitStack() as stack:
            for average in self._averages.values():
                stack.enter_context(average.applied())
            yield

    def state_dict(self) -> dict[str, Any]:
        own = {n: {"updates": a.updates, "values": a.values} for n, a in self._averages.items()}
        return own | self._loaded

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._loaded = to_load


class _Average:
    """One model's averages. Frozen parameters take no memory until they are first trained."""

    def __init__(self, model: nn.Module, use_buffers: bool) -> None:
        self.model, self._use_buffers = model, use_buffers
        self._sharded = [model] if modules.sharded_units([model]) else []
        self.updates = 0
        self.values: dict[str, Tensor] = {}
        # A module may replace its tensors, so these say where each one is: (module, attribute).
        self._places: dict[str, tuple[nn.Module, str]] = {}

    def start(self, saved: dict[str, Any] | None) -> None:
        named: list[tuple[str, Tensor]] = list(self.model.named_parameters())
        if self._use_buffers:
            persistent = self.model.state_dict().keys()
            named += [(key, b) for key, b in self.model.named_buffers() if key in persistent]
        parts = dict(self.model.named_modules())
        for key, tensor in named:
            # Between -inf and -inf, as in an attention mask, torch interpolates a NaN.
            if (tensor.is_floating_point() or tensor.is_complex()) and not _has_inf(tensor):
                path, _, attribute = key.rpartition(".")
                self._places[modules.plain_name(self.model, key)] = parts[path], attribute
        if saved is not None:
            self.updates = saved["updates"]
            for key in filter(self._places.__contains__, saved["values"]):
                live = getattr(*self._places[key])
                value = modules.laid_out_like(live, saved["values"][key])
                self.values[key] = value.to(live.device, _precise(live), copy=True)

    @torch.no_grad()
    def update(self, decay: float) -> None:
        modules.reshard(self._sharded)
        groups: Any = collections.defaultdict(lambda: ([], []))
        for key, place in self._places.items():
            live, average = getattr(*place), self.values.get(key)
            if average is not None and average.shape == live.shape:
                averages, lives = groups[average.device, average.dtype]
                averages.append(modules.local_part(average))
                lives.append(modules.local_part(live).to(average.dtype))
            elif live.requires_grad or not isinstance(live, nn.Parameter):
                if not nn.parameter.is_lazy(live):
                    self.values[key] = live.detach().to(_precise(live), copy=True)
        for averages, lives in groups.values():
            get_ema_multi_avg_fn(decay)(averages, lives, self.updates)
        self.updates += 1

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        modules.reshard(self._sharded)
        training = {key: getattr(*self._places[key]).detach().clone() for key in self.values}
        try:
            self._set(self.values)
            yield
        finally:
            modules.reshard(self._sharded)
            self._set(training)

    @torch.no_grad()
    def _set(self, values: dict[str, Tensor]) -> None:
        for key, value in values.items():
            # Through `data`, so that a backward pass that is still to come stays valid.
            modules.local_part(getattr(*self._places[key])).data.copy_(modules.local_part(value))


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _has_inf(tensor: Any) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    found = tensor.detach().isinf().any()
    return bool(found.full_tensor() if modules.is_sharded(found) else found)
