"""What a run trains: its models, its optimizers, and the other objects that it saves."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.models import devices, modules
from ppx_hooks._support.models.optimizers import load_optimizer
from ppx_hooks._support.rng import Generator, Saved

Transform = Callable[[str, nn.Module], nn.Module]


class Components:
    """The script's objects by name, and the device that they are on.

    Args:
        transform: Gives a model as extensions see it. The default takes off only the wrappers
            that the run has put on.

    Attributes:
        handler: The Trainer's `Handler`, if it has one. Its settings are saved with the run.
    """

    def __init__(
        self,
        models: nn.Module | Mapping[str, nn.Module],
        optimizers: Any,
        state_objects: Mapping[str, Any] | None,
        transform: Transform | None,
        device: torch.device | str | int | None,
    ) -> None:
        self.raw_models = arguments.named("models", models, "named_modules", "a torch.nn.Module")
        if optimizers is None or (isinstance(optimizers, list | tuple) and not optimizers):
            optimizers = {}
        # Like ppe, a run that does not step an optimizer needs only its state.
        each = optimizers.values() if isinstance(optimizers, Mapping) else [optimizers]
        are_saved = all(hasattr(o, "state_dict") and not isinstance(o, nn.Module) for o in each)
        self.optimizers: dict[str, Optimizer] = arguments.named(
            "optimizers", optimizers, "state_dict" if are_saved else "step", "an optimizer"
        )
        self.handler: Any = None
        if isinstance(state_objects, Mapping):
            state_objects = {
                n: Saved(o) if isinstance(o, Generator) else o for n, o in state_objects.items()
            }
        self.state_objects: dict[str, Any] = arguments.named(
            "state_objects", state_objects or {}, "load_state_dict", "an object with a state_dict"
        )
        self.scalers: dict[str, torch.amp.GradScaler] = {}
        self.evaluation_contexts: list[Callable[[], AbstractContextManager[Any]]] = []
        self.device_given = device is not None
        self.device = self.home() if device is None else torch.device(device)
        self._given = dict(self.raw_models)
        self._transform = transform or self._as_given

    def _as_given(self, name: str, model: nn.Module) -> nn.Module:
        return model if model is self._given.get(name) else modules.without_parallel(name, model)

    @property
    def models(self) -> dict[str, nn.Module]:
        """The models as extensions see them."""
        return {name: self._transform(name, model) for name, model in self.raw_models.items()}

    @property
    def grouped_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers that show their parameters. A wrapper may have no ``param_groups``."""
        return {name: o for name, o in self.optimizers.items() if hasattr(o, "param_groups")}

    def home(self) -> torch.device:
        """Return the device that the models are on."""
        return modules.device_of(self.raw_models.values())

    def move_to_device(self) -> None:
        """Move the models, and the state that the optimizers have already."""
        for model in self.raw_models.values():
            # Distribute gives the first kind memory, and FSDP keeps its shards where it was told.
            if not (modules.is_blank(model) or modules.sharded_units([model])):
                devices.move(model, self.device)
        for optimizer in self.grouped_optimizers.values():
            # Loading puts each value where its parameter is.
            if optimizer.state and not any(p.is_meta for p in modules.parameters_of(optimizer)):
                load_optimizer(optimizer, optimizer.state_dict())

    def trained_parameters(self) -> dict[str, torch.Tensor]:
        """Return the optimizers' parameters, as ``<optimizer>/<number>``."""
        return {
            f"{name}/{number}": parameter
            for name, optimizer in self.grouped_optimizers.items()
            for number, parameter in enumerate(modules.parameters_of(optimizer))
        }

    def loose_parameters(self) -> dict[str, torch.Tensor]:
        """Return what the optimizers train outside the models, such as a learned temperature."""
        held = {p for model in self.raw_models.values() for p in model.parameters()}
        return {name: p for name, p in self.trained_parameters().items() if p not in held}
