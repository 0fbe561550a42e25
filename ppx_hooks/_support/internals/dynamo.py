"""What a TorchFunctionMode needs to know in order to stay out of compiled code."""

import contextlib
import inspect
import sys
from typing import Any

import torch
from torch import nn

from ppx_hooks._support.internals.modules import is_compile_wrapper


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which ``torch.compile`` runs the original code."""
    if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and the import is slow.
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


def would_be_compiled() -> bool:
    """Return whether the caller was called through ``torch.compile``, within `eagerly`."""
    frame = inspect.currentframe()
    while frame is not None:
        # The wrapper of `compiler.disable` stands in the same module, and has no callback.
        if "callback" in frame.f_code.co_freevars:
            if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
                return True
        frame = frame.f_back
    return False


def is_compiled(module: nn.Module) -> bool:
    """Return whether a module is the result of ``torch.compile``, or its `compile` was called."""
    call = getattr(module, "_compiled_call_impl", None)
    return is_compile_wrapper(module) or hasattr(call, "_torchdynamo_orig_callable")


def is_innermost(mode: torch.overrides.TorchFunctionMode) -> bool:
    """Return whether a mode is the one that this thread has entered last."""
    return torch.overrides._get_current_function_mode() is mode
