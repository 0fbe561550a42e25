"""Spans: ppe's profiler around each step and each extension."""

import contextlib
from typing import Any

import torch
from pytorch_pfn_extras.profiler import record

from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call, Entry


class Spans:
    """Records under ppe's names, which ProfileReport and TimelineTrace show."""

    def __init__(self, profile: bool, trace: bool, device: torch.device | str) -> None:
        self._options: dict[str, Any] = {"enable": profile, "trace": trace, "device": device}
        self._step = contextlib.ExitStack()

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        manager.wrap_calls(self._wrap)

    def _wrap(self, entry: Entry | None, call: Call) -> Call:
        if entry is None or call is not entry.call:
            return call
        tag = f"ppe.training.ExtensionsManager.run_extensions:{entry.name}"

        def recorded(manager: ExtensionsManager) -> None:
            with record(tag, **self._options):
                call(manager)

        return recorded

    def before_train_iter(self, manager: ExtensionsManager) -> None:
        tag = "pytorch_pfn_extras.training.Trainer:train_step"
        self._step.enter_context(record(tag, use_cuda=torch.cuda.is_available(), **self._options))

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        self._step.close()

    on_exception = after_train_iter
