"""Dynamo, make_fx and Inductor, below the level of ``torch.compile``.

``torch.compile`` ends a graph at the forward pass. To add the backward pass and the optimizer, a
back end must trace on fake tensors and hand the result to Inductor itself, which has no public
form. This module is imported only when a Handler compiles, since these parts load slowly.
"""

import contextlib
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch._inductor.test_operators
from torch import Tensor, fx
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._guards import TracingContext
from torch._inductor import cpp_builder, exc
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.decomposition import decompositions
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, ShapeEnv

from ppx_hooks._support.garbage import collecting_rarely
from ppx_hooks._support.internals.kernels import ON_THREADS, REPLACEMENTS

#: What is raised for code that cannot be traced or compiled. Dynamo asserts that a new graph fits
#: its first inputs, which it does not if a branch on a varying size went by the typical value.
ERRORS = (torch._dynamo.exc.TorchDynamoException, ConstraintViolationError, AssertionError)
#: Whether this torch can compile for sizes that vary, in a way that no first example decides.
CAN_VARY = "hint_override" in inspect.signature(torch._dynamo.mark_dynamic).parameters
#: The operator of ``tensor.to(dtype, copy=True)``, and one launch that copies many tensors.
CONVERTED_COPY, copy_all = torch.ops.aten._to_copy.default, torch._foreach_copy_
# Dropout then draws what it draws without the compiler.
_OPTIONS = {"fallback_random": True}
# On a GPU Inductor would choose how to sum by timing, and a resumed run might choose otherwise.
if hasattr(torch._inductor.config, "deterministic"):
    _OPTIONS["deterministic"] = True
# Kernels are called from C++. Inductor takes the graph for inference, where channels-last pays, but
# with a backward pass the copies cost more. Its patterns would undo those of `REPLACEMENTS`.
_ON_HOST = {"cpp_wrapper": True, "layout_optimization": False, "pattern_matcher": False}
# The toolkit bounds the number of compiles itself, by counts that a checkpoint holds. Dynamo's own
# limit would depend on how long the process has lived.
_DYNAMO: dict[str, Any] = {"recompile_limit": 10**6, "accumulated_recompile_limit": 10**6}
# By default Dynamo does not notice a hook that a module gets later.
_DYNAMO["skip_nnmodule_hook_guards"] = False
# By default torch 2.11 does not notice that a parameter has been frozen or thawed.
_DYNAMO["skip_tensor_guards_with_matching_dict_tags"] = False
# By default each call passes through two more wrappers, which only label it for the profiler.
_DYNAMO["record_runtime_overhead"] = False
_DYNAMO = {name: value for name, value in _DYNAMO.items() if hasattr(torch._dynamo.config, name)}
# Without this setting, as in torch 2.6, a backward pass is compiled when it first runs.
_NOT_LAZY = "force_non_lazy_backward_lowering"
_BOTH_PASSES = {_NOT_LAZY: True} if hasattr(torch._functorch.config, _NOT_LAZY) else {}
_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def global_hooks() -> tuple[int, ...]:
    """Return the handles of the hooks that all modules have, which Dynamo does not guard."""
    return tuple(itertools.chain(*_GLOBAL_HOOKS)) if any(_GLOBAL_HOOKS) else ()


def lacks_cpp_compiler() -> bool:
    """Return whether Inductor finds no C++ compiler."""
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return True
    return False


def cause_of(error: BaseException) -> str:
    """Return the first line of what stopped a compile."""
    while (inner := getattr(error, "inner_exception", None)) is not None:
        error = inner
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    explanations = [line for line in lines if line.startswith("Explanation: ")]
    return [*explanations, *lines, type(error).__name__][0].removeprefix("Explanation: ")[:200]


class NotCompiledError(Exception):
    """Raised by a function of `Guarded` when it finds itself running outside the compiler."""


class Guarded:
    """A function that Dynamo traces and guards, with graphs of its own.

    The function must start by raising `NotCompiledError` unless Dynamo is compiling.
    """

    def __init__(self, function: Any, backend: Callable[..., Any], whole: bool) -> None:
        # Within DDP, Dynamo would cut a whole graph at each bucket of gradients.
        self._settings = _DYNAMO | {"optimize_ddp": False} if whole else _DYNAMO
        # Dynamo keeps its graphs on the code object.
        code = function.__code__.replace()
        self._function = types.FunctionType(code, function.__globals__, function.__name__)
        # Dynamo holds a back end and its results until the process ends. Those hold the models, so
        # this object owns them, and Dynamo gets weak references.
        self._owned: list[Callable[..., Any]] = []
        lent = self._lend(lambda graph, examples: self._lend(backend(graph, examples)))
        self._compiled = torch.compile(self._function, backend=lent, fullgraph=whole, dynamic=False)

    def _lend(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._owned.append(function)
        weak = weakref.proxy(function)
        return lambda *args: weak(*args)

    def __call__(self, *args: Any) -> Any:
        """Run a graph whose guards pass, at a third of the cost of `compiling`.

        If there is none, it raises `NotCompiledError` and has done nothing.
        """
        before = set_eval_frame(False)  # False: look for a graph, and compile nothing.
        try:
            return self._function(*args)
        finally:
            set_eval_frame(before)

    def compiling(self, *args: Any) -> Any:
        """Call the function, and compile whatever has no graph yet."""
        with torch._dynamo.config.patch(self._settings), collecting_rarely():
            return self._compiled(*args)


def mark_varying(tensor: Tensor, dimension: int, typical: int) -> None:
    """Have one graph serve all sizes of a dimension, with code that is tuned for `typical`."""
    torch._dynamo.mark_dynamic(tensor, dimension, hint_override=typical)


def inputs_of(graph: fx.GraphModule) -> list[Any]:
    """Return the fake tensors and the symbolic sizes that Dynamo traced a graph with."""
    return [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]


def has_untuned_sizes(graph: fx.GraphModule) -> bool:
    """Return whether a size varies for which `mark_varying` gave no typical value."""
    sizes = [value.node for value in inputs_of(graph) if isinstance(value, torch.SymInt)]
    return any(not s.expr.free_symbols <= s.shape_env.var_to_hint_override.keys() for s in sizes)


def has_checkpointing(graph: fx.GraphModule) -> bool:
    """Return whether part of a graph is to be computed again in the backward pass."""
    return any("activation_checkpoint" in str(node.target) for node in graph.graph.nodes)


def computed_once(scalar: Tensor) -> Tensor:
    """Keep Inductor from computing a scalar anew for each element that it is used with."""
    stored: Tensor = torch.ops._inductor_test.realize(scalar)
    return stored


def _inductor(graph: fx.GraphModule, inputs: Any, options: dict[str, Any], **more: Any) -> Any:
    """Have Inductor make code that gives the same bits in every run, also on several threads."""
    added = {}
    if (threads := torch.get_num_threads()) > 1:
        # These also set the code apart in the cache, whose key does not hold the decompositions.
        options = options | {"cpp.threads": threads, "cpp.fallback_scatter_reduce_sum": True}
        added = ON_THREADS
    # A table that is passed to compile_fx would turn the cache off, so Inductor's own is extended.
    decompositions.update(added)
    try:
        return compile_fx(graph, inputs, config_patches=options, **more)
    finally:
        for operator in added:
            del decompositions[operator]


def retaining_graphs() -> contextlib.AbstractContextManager[Any]:
    """Allow ``retain_graph=True`` in a compiled backward pass. Its compile needs this too."""
    patch: contextlib.AbstractContextManager[Any]
    patch = torch._functorch.config.patch(donated_buffer=False)
    return patch


def compile_passes(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Compile a forward graph and its backward pass, as ``torch.compile`` would, both at once."""
    with torch._functorch.config.patch(_BOTH_PASSES), retaining_graphs():
        return _inductor(graph, examples, _OPTIONS)  # type: ignore[no-any-return]


@contextlib.contextmanager
def faking() -> Iterator[Callable[[Any], Any]]:
    """Yield a function that gives a fake tensor like its argument, and leaves a size as it is."""
    context = TracingContext.try_get()
    mode = context and context.fake_mode
    mode = mode or FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def fake(like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        with mode:
            layout = like.shape, like.stride()
            return torch.empty_strided(*layout, dtype=like.dtype, device=like.device)

    before, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        yield fake
    finally:
        mode.allow_non_fake_inputs = before


def trace(function: Callable[[list[Any]], list[Any]], fakes: list[Any]) -> fx.GraphModule:
    """Return the graph of all operations that `function` makes, backward passes included."""
    graph: fx.GraphModule = make_fx(function, REPLACEMENTS, tracing_mode="symbolic")(fakes)
    graph.graph.set_codegen(fx.graph.CodeGen())  # It then takes and gives flat sequences.
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def constants_of(graph: fx.GraphModule) -> list[str]:
    """Return the values of the tensors that a graph holds, as text."""
    held = (getattr(graph, str(n.target), None) for n in graph.graph.find_nodes(op="get_attr"))
    return [repr(tensor.tolist()) for tensor in held if type(tensor) is Tensor]


def written_in_place(graph: fx.GraphModule) -> set[fx.Node]:
    """Return the nodes of a traced graph whose memory some operation writes to."""
    values = {node: node.meta.get("val") for node in graph.graph.nodes}
    memory = {n: v.untyped_storage()._cdata for n, v in values.items() if isinstance(v, Tensor)}
    writers = (n for n in values if getattr(getattr(n.target, "_schema", 0), "is_mutable", False))
    written = {memory[node] for node in writers if node in memory}
    return {node for node, address in memory.items() if address in written}


def compile_graph(
    graph: fx.GraphModule, fakes: list[Any], static: Sequence[int] | None = None
) -> Callable[..., Any]:
    """Compile what `trace` gave. The caller must check that its inputs are like the `fakes`.

    With `static`, the positions of the inputs that keep their addresses, CUDA replays the graph.
    Only those may be written to, and the results last only until the next replay.
    """
    on_host = static is None and all(fake.is_cpu for fake in fakes if isinstance(fake, Tensor))
    options = _OPTIONS | {"size_asserts": False} | (_ON_HOST if on_host else {})
    for node in graph.graph.find_nodes(op="placeholder"):
        node.meta.pop("val", None)  # With cpp_wrapper these would replace the fakes, without sizes.

    # The key of the cache is made of the graph's attributes. make_fx leaves one that differs in
    # each process, and a constant counts there only by its shape.
    vars(graph).pop("shape_env", None)
    vars(graph)["constants"] = constants_of(graph)

    def lower(functional: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        # Inductor learns of static inputs only from Dynamo, which has not seen this graph.
        if static is not None and len(inputs) == len(fakes):
            settings["static_input_idxs"] = list(static)
        return compile_fx_inner(functional, inputs, **settings)

    options["triton.cudagraphs"] = static is not None
    # torch 2.6 fails on a cached graph unless Dynamo's record of a compile is open.
    with torch.no_grad(), torch._dynamo.utils.get_metrics_context():
        compiled: Callable[..., Any] = _inductor(graph, fakes, options, inner_compile=lower)

    def without_gradients(*inputs: Any) -> Any:
        with torch.set_grad_enabled(False):
            return compiled(*inputs)

    return without_gradients
