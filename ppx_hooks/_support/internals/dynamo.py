"""Makes a TorchFunctionMode see all calls, and see them rightly, in code that Dynamo compiles.

Nothing here imports ``torch._dynamo``, which takes seconds.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch


def compile_only_inlined(function: Callable[..., Any]) -> None:
    """Have a call from outside a graph run eagerly, with all that it calls in turn.

    ``compiler.disable`` would break the graph.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:  # torch 2.6 skips only the function itself.
        frames.skip_code(function.__code__)


def show_cross_entropies() -> None:
    """Have a ``CrossEntropyLoss()`` that compiled code builds call its function as it does eagerly.

    Dynamo would put that function straight into the graph, past every mode. Most of Hugging Face's
    models build their loss in the forward pass.
    """
    module = sys.modules.get("torch._dynamo.variables.user_defined")
    if module is not None:
        module.UserDefinedClassVariable._call_cross_entropy_loss = _built_cross_entropy


def _built_cross_entropy(_: Any, tracer: Any, options: Any, named: Any) -> Any:
    variables: Any = sys.modules["torch._dynamo.variables"]
    function = variables.VariableTracker.build(tracer, torch.nn.functional.cross_entropy)

    def loss(input: Any, target: Any) -> Any:
        # The class takes its options in the same order as the function.
        return function.call_function(tracer, [input, target, *options], named)

    return variables.LambdaVariable(loss)
