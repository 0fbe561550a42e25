"""Hooks in the style of xpmir, with `before` and `after`. Their argument is the manager."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import nn

from ppx_hooks._support.models import modules
from ppx_hooks.extensions import Distribute
from ppx_hooks.hooks.methods import MethodHook
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call


class Hook(MethodHook):
    """The base of all xpmir hooks. Its subclasses say when `before` and `after` run."""

    _events: ClassVar[dict[str, str]] = {}

    def _listeners(self) -> dict[str, Call]:
        events = [
            item for base in type(self).__mro__ for item in vars(base).get("_events", {}).items()
        ]
        if not events and (hasattr(self, "before") or hasattr(self, "after")):
            raise TypeError(
                f"Nothing would call the methods of {type(self).__name__}. Derive it from "
                "InitializationHook or StepTrainingHook."
            )
        return {event: method for event, name in events if (method := self._own(name, "context"))}


class InitializationHook(Hook):
    """Runs around the models' move to their device, once in each process, before any restore."""

    _events: ClassVar = {"before_init": "before", "after_init": "after"}

    def before(self, context: ExtensionsManager) -> None:
        """Run before the models go to their device."""

    def after(self, context: ExtensionsManager) -> None:
        """Run once they are there, before they are wrapped for several ranks."""


class TrainingHook(Hook):
    """The base of the hooks that take part in training."""


class InitializationTrainingHook(TrainingHook, InitializationHook):
    """An `InitializationHook` that is also a `TrainingHook`."""


class StepTrainingHook(TrainingHook):
    """Runs around each update."""

    _events: ClassVar = {"before_train_iter": "before", "after_train_iter": "after"}

    def before(self, state: ExtensionsManager) -> None:
        """Run before an update. ``state.batch`` is its batch."""

    def after(self, state: ExtensionsManager) -> None:
        """Run after an update. ``state.observation`` has what it reported."""


class DistributableModel(abc.ABC):
    """A model that says itself which of its modules are made parallel."""

    @abc.abstractmethod
    def distribute_models(self, update: Callable[[nn.Module], nn.Module]) -> None:
        """Replace each trained module: ``self.encoder = update(self.encoder)``."""


class DistributedHook(InitializationHook):
    """`extensions.Distribute`, with the modules chosen by each of `models`.

    Their `update` gives ``DistributedDataParallel`` with several processes, ``DataParallel`` with
    several GPUs in one, and otherwise the module itself.

    Args:
        options: Passed on to `Distribute`.
    """

    def __init__(self, *, models: Iterable[DistributableModel], **options: Any) -> None:
        self.models: list[Any] = [models] if isinstance(models, DistributableModel) else [*models]
        for model in self.models:
            if not callable(getattr(model, "distribute_models", None)):
                raise TypeError(
                    f"A {type(model).__name__} has no distribute_models. Derive it from "
                    "DistributableModel, or use extensions.Distribute, which takes any model."
                )
        self._distribute = _DistributeParts(self.models, options)

    def _extension(self) -> Any:
        return self._distribute


class _DistributeParts(Distribute):
    def __init__(self, models: list[DistributableModel], options: dict[str, Any]) -> None:
        super().__init__(**options)
        self._models = models
        self._wrappers: list[Any] = []

    def _wrap_all(self, manager: ExtensionsManager) -> None:
        super()._wrap_all(manager)
        if manager.ranks.size > 1:
            return
        several = manager.device.type == "cuda" and torch.cuda.device_count() > 1
        for model in self._models:
            model.distribute_models(lambda m: _over_gpus(m, manager.device) if several else m)

    def wrap_models(self, manager: ExtensionsManager) -> None:
        given: list[nn.Module] = []

        def update(module: nn.Module) -> nn.Module:
            wrapped = self.wrap(manager, module)
            given.append(module)
            if isinstance(wrapped, nn.parallel.DistributedDataParallel):
                self._wrappers.append(wrapped)
            return wrapped

        for model in self._models:
            model.distribute_models(update)
        parts = {part for module in given for part in module.modules()}
        covered = {parameter for module in given for parameter in module.parameters()}
        trained = {p for o in manager.optimizers.values() for p in modules.parameters_of(o)}
        for name, whole in manager.raw_models.items():
            if parts.isdisjoint(whole.modules()):
                continue
            for key, parameter in whole.named_parameters():
                if parameter.requires_grad and parameter in trained and parameter not in covered:
                    raise ValueError(
                        f"{key!r} of model {name!r} is trained, but distribute_models gave no "
                        "module that holds it to update, so it would differ from rank to rank."
                    )
        super().wrap_models(manager)  # The run's other models.

    def before_test(self, manager: ExtensionsManager) -> None:
        super().before_test(manager)
        # A wrapper within a model would send its buffers to a rank that may have no batch.
        self._own_buffers.enter_context(modules.kept_local(self._wrappers))


def _over_gpus(module: nn.Module, first: torch.device) -> nn.Module:
    # DataParallel gathers on the first of its devices, which must be where the module is.
    devices = sorted(range(torch.cuda.device_count()), key=lambda n: n != (first.index or 0))
    return module if modules.is_parallel(module) else nn.DataParallel(module, devices)
