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


def prepare_for_modes() -> None:
    """Mend the two places where Dynamo goes wrong under a mode, if it has been imported."""
    if torch.compiler.is_dynamo_compiling() or "torch._dynamo.variables" not in sys.modules:
        return
    variables = sys.modules["torch._dynamo.variables"]
    classes, numbers = variables.UserDefinedClassVariable, variables.tensor.SymNodeVariable
    if getattr(classes, "_call_cross_entropy_loss", None) is not _built_cross_entropy:
        classes._call_cross_entropy_loss = _built_cross_entropy
        numbers.as_tensor = _past_the_modes(numbers.as_tensor)


def _past_the_modes(as_tensor: Callable[..., Any]) -> Callable[..., Any]:
    """Let a float that varies, such as ``1 / len(batch)``, leave a graph.

    Dynamo wraps it in a tensor when it has stopped tracing. A mode's code would then give None.
    """

    def wrap(number: Any, tracer: Any, dtype: Any) -> Any:
        state = tracer.symbolic_torch_function_state
        before, state.torch_function_mode_enabled = state.torch_function_mode_enabled, False
        try:
            return as_tensor(number, tracer, dtype)
        finally:
            state.torch_function_mode_enabled = before

    return wrap


def _built_cross_entropy(_: Any, tracer: Any, options: Any, named: Any) -> Any:
    """Have a ``CrossEntropyLoss()`` that compiled code builds call its function as it does eagerly.

    Dynamo would put that function straight into the graph, past every mode. Most of Hugging Face's
    models build their loss in the forward pass.
    """
    variables: Any = sys.modules["torch._dynamo.variables"]
    function = variables.VariableTracker.build(tracer, torch.nn.functional.cross_entropy)

    def loss(input: Any, target: Any) -> Any:
        # The class takes its options in the same order as the function.
        return function.call_function(tracer, [input, target, *options], named)

    return variables.LambdaVariable(loss)
