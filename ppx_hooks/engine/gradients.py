"""The gradients that a logic of ppe carries from one iteration into the next."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ppx_hooks._support import modules
from ppx_hooks.manager import ExtensionsManager

Gradients = dict[str, list[Tensor | None]]


class CarriedGradients:
    """Saves the gradients of each optimizer that the last iteration did not end by stepping.

    In ppe, accumulating means stepping only every few iterations, so a cut may fall in between.
    """

    def __init__(self, manager: ExtensionsManager) -> None:
        self._manager = manager
        self._stepped: dict[int, list[tuple[Tensor, int]]] = {}
        self._loaded: Gradients | None = None
        self._hook: Any = None

    def before_train(self, manager: ExtensionsManager) -> None:
        # The hook is global because optimizers that wrap another often take none of their own.
        self._hook = register_optimizer_step_post_hook(self._note_step)
        loaded, self._loaded = self._loaded or {}, None
        for name, gradients in loaded.items():
            parameters = modules.parameters_of(manager.optimizers[name])
            for parameter, saved in zip(parameters, gradients, strict=True):
                parameter.grad = None if saved is None else saved.to(parameter.device, copy=True)

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepped[id(optimizer)] = _versions(optimizer)

    def before_train_iter(self, manager: ExtensionsManager) -> None:
        self._stepped.clear()

    def finalize(self, manager: ExtensionsManager) -> None:
        if self._hook is not None:
            self._hook.remove()

    def state_dict(self) -> Gradients:
        if self._loaded is not None:
            return self._loaded
        return {
            name: [parameter.grad for parameter in modules.parameters_of(optimizer)]
            for name, optimizer in self._manager.optimizers.items()
            if not self._are_spent(optimizer)
        }

    def _are_spent(self, optimizer: Optimizer) -> bool:
        """Return whether the optimizer has stepped on the gradients as they are now."""
        if id(optimizer) not in self._stepped:
            return False
        used = {(id(gradient), version) for gradient, version in self._stepped[id(optimizer)]}
        return all((id(gradient), version) in used for gradient, version in _versions(optimizer))

    def load_state_dict(self, state: Gradients) -> None:
        self._loaded = state


def _versions(optimizer: Optimizer) -> list[tuple[Tensor, int]]:
    gradients = (parameter.grad for parameter in modules.parameters_of(optimizer))
    return [(gradient, gradient._version) for gradient in gradients if gradient is not None]
