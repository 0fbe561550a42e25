"""StateHook: a hook on a module's forward pass that acts on its state, as in Inferno."""

import abc
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.modules import buffer_slots
from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.triggers import IntervalTrigger, ManualScheduleTrigger, ManualTrigger


class StateHook(nn.Module, abc.ABC):
    """Calls `hook` with a module each time that module runs.

    Alone, call `register` and `deregister`, or use it in a ``with``. Given to `extend`, it is
    registered for the length of the run; with a trigger, each firing lets it act until the end of
    the next update. It is no part of the module's ``state_dict``. A copy or a pickle of the module
    has a copy of the hook, unless a run has registered it.

    Args:
        module: The module to hook.
        train_update, eval_update: Whether to act while the module is in that mode.
        as_prehook: Whether to act before the forward pass, not after it.
        prepend: Whether to act before the hooks that the module already has.
        always_call: Whether to act after a forward pass that raised. It has no effect on a prehook.
    """

    _module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        train_update: bool = True,
        eval_update: bool = True,
        *,
        as_prehook: bool = False,
        prepend: bool = False,
        always_call: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not a {type(module).__name__}.")
        vars(self)["_module"] = module  # No submodule: its weights and its mode are not the hook's.
        self.train_update = arguments.flag("train_update", train_update)
        self.eval_update = arguments.flag("eval_update", eval_update)
        self._as_prehook = arguments.flag("as_prehook", as_prehook)
        self._prepend = arguments.flag("prepend", prepend)
        self._always_call = arguments.flag("always_call", always_call)
        self._registered = False  # torch.compile cannot look at the handle.
        self._handle: RemovableHandle | None = None
        self._run: _InRun | None = None

    @abc.abstractmethod
    def hook(self, module: nn.Module) -> None:
        """Act on the module. What this returns is ignored."""
        raise NotImplementedError(f"{type(self).__name__} must implement hook(module).")

    @property
    def module(self) -> nn.Module:
        """The hooked module."""
        return self._module

    @property
    def registered(self) -> bool:
        """Whether the module calls the hook."""
        return self._registered

    def register(self) -> None:
        """Have the module call the hook. A second call changes nothing."""
        module, first = self.module, self._prepend
        if self._handle is None and self._as_prehook:
            self._handle = module.register_forward_pre_hook(_Relay(self), prepend=first)
        elif self._handle is None:
            self._handle = module.register_forward_hook(
                _Relay(self), prepend=first, always_call=self._always_call
            )
        self._registered = True

    def deregister(self) -> None:
        """Take the hook off the module, if it is on."""
        if self._handle is not None:
            self._handle.remove()
            self._handle, self._registered = None, False

    def forward(self, force: bool = False, ignore_mode: bool = False) -> None:
        """Act now.

        Args:
            force: Act even if the hook is not registered.
            ignore_mode: Act whatever the module's mode.
        """
        in_mode = self.train_update if self.module.training else self.eval_update
        if (force or self.registered) and (ignore_mode or in_mode):
            self.hook(self.module)

    def __enter__(self) -> "StateHook":
        self.register()
        return self

    def __exit__(self, *_: object) -> None:
        self.deregister()

    def as_extension(self) -> Any:
        """Return the extension that registers and removes the hook. `extend` calls this."""
        if self._run is None:
            self._run = _InRun(self)
        return self._run

    @property
    def _is_allowed(self) -> bool:
        return self._run is None or self._run.is_open

    def _at_forward(self) -> None:
        if self._is_allowed:
            self.forward()

    def _at_firing(self) -> bool:
        """Answer a firing of the run's trigger. Return whether to act in the next update."""
        return True

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        detached = {"_run": None, "_handle": None, "_registered": False}
        return state if self._run is None else state | detached


class _Relay:
    """What the module holds. In a copy of the module, a hook that a run has registered is gone."""

    def __init__(self, hook: StateHook) -> None:
        self.hook: StateHook | None = hook

    def __call__(self, *_: object) -> None:
        if self.hook is not None:
            self.hook._at_forward()

    def __getstate__(self) -> dict[str, Any]:
        return {"hook": self.hook if self.hook is not None and self.hook._run is None else None}


class _InRun(StockExtension):
    """Registers a StateHook for a run, and lets it act when the trigger says so."""

    priority = PRIORITY_WRITER + 150  # Before the weights are averaged or evaluated.
    reports = False

    def __init__(self, hook: StateHook) -> None:
        self._hook, self.name = hook, type(hook).__name__
        self.trigger = ManualScheduleTrigger([], "iteration")  # Without another, it always acts.
        self.is_open, self._gated, self._opened_at = True, False, -1
        self._closing = ManualTrigger()
        self._closing.agreed = True  # It follows this rank's own firings, and needs no vote.

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        entry = manager.entry_of(self)
        always = isinstance(entry.trigger, IntervalTrigger) and entry.trigger.each_iteration
        self._gated = entry.trigger is not self.trigger and not always
        self.is_open = not self._gated
        if self._gated:
            # Its turn comes before the firing's, so it closes what the last tick has opened.
            manager.extend(self._close, f"{self.name}/close", self._closing, entry.priority + 1)

    def initialize(self, manager: ExtensionsManager) -> None:
        self._hook._run = self  # `finalize` has cleared it, if the run goes on after Ctrl-C.
        self._hook.to(manager.device)
        self._hook.register()

    def __call__(self, manager: ExtensionsManager) -> None:
        if self._gated and self._hook._at_firing():
            self.is_open, self._opened_at = True, manager.iteration
            self._closing.fire()

    def _close(self, manager: ExtensionsManager) -> None:
        # An event between the update and this tick may have opened it for the next update.
        self.is_open = manager.iteration == self._opened_at
        if self.is_open:
            self._closing.fire()

    def finalize(self, manager: ExtensionsManager) -> None:
        self._hook.deregister()
        self._hook._run = None

    def state_dict(self) -> dict[str, Any]:
        return {"open": self._gated and self.is_open, "hook": self._hook.state_dict()}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self.is_open = to_load["open"] or not self._gated
        for name, own in buffer_slots(self._hook).items():  # It may shape them as it runs.
            if (saved := to_load["hook"].get(name)) is not None:
                if own is None or own.shape != saved.shape:
                    setattr(self._hook, name, saved.clone())
        self._hook.load_state_dict(to_load["hook"])
