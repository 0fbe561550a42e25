"""Keeps Dynamo from compiling a function on its own. ``compiler.disable`` would break the graph.

It uses the C module, since ``torch._dynamo`` takes seconds to import.
"""

from collections.abc import Callable
from typing import Any

import torch


def compile_only_inlined(function: Callable[..., Any]) -> None:
    """Have a call from outside a graph run eagerly, with all that it calls in turn."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:  # torch 2.6 skips only the function itself.
        frames.skip_code(function.__code__)
