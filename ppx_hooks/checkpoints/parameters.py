"""Which of a model's tensors are parameters, and which of those a run trains."""

import collections

from torch import Tensor, nn

from ppx_hooks._support.models import modules
from ppx_hooks.manager import ExtensionsManager

Keys = dict[str, set[str]]  # By the model's name.


class ParameterKeys:
    """The keys that parameters have in a checkpoint, as of the last `update`.

    Attributes:
        all: Every parameter.
        training: Those that need a gradient and that an optimizer holds.
        trained: Those that are training, or have been.
    """

    def __init__(self) -> None:
        self.all: Keys = {}
        self.training: Keys = {}
        self.trained: Keys = collections.defaultdict(set)
        self._unwrapped: dict[tuple[str, str], str] = {}

    def update(self, manager: ExtensionsManager) -> None:
        """Look at the models again, since a run may freeze, thaw or add parameters."""
        optimizers = manager.optimizers.values()
        held = {id(p) for optimizer in optimizers for p in modules.parameters_of(optimizer)}
        stepped = {id(p) for o in optimizers for p, own in getattr(o, "state", {}).items() if own}
        for name, model in manager.models.items():
            self.all[name], self.training[name] = set(), set()
            for wrapped, parameter in model.named_parameters(remove_duplicate=False):
                if (name, wrapped) not in self._unwrapped:
                    self._unwrapped[name, wrapped] = modules.plain_name(model, wrapped)
                self.all[name].add(key := self._unwrapped[name, wrapped])
                # An optimizer without param_groups does not tell what it holds.
                if parameter.requires_grad and (id(parameter) in held or not held):
                    self.training[name].add(key)
                elif id(parameter) in stepped:
                    self.trained[name].add(key)
            self.trained[name] |= self.training[name]


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters and buffers by key. A lazy model has no state_dict yet."""
    return {
        modules.plain_name(model, key): tensor
        for named in (model.named_parameters, model.named_buffers)
        for key, tensor in named(remove_duplicate=False)
    }


def live_tensors(manager: ExtensionsManager) -> dict[str, dict[str, Tensor]]:
    """Return the `named_tensors` of each of the run's models."""
    return {name: named_tensors(model) for name, model in manager.models.items()}
