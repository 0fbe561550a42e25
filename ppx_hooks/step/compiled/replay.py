"""Has CUDA replay a whole update as one graph, by Inductor's own CUDA graphs.

They cannot hold work of the host, where an optimizer keeps its step counters and its rate. So the
update is cut in two: the host computes its scalars, and the device gets them as one vector.
"""

import collections
import operator
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppx_hooks._support.internals import compiler
from ppx_hooks.batches.structure import leaves

DEVICE_TYPES = ("cuda",)
# An update that writes more bytes than this keeps a GPU busy while the host launches its kernels.
# A replay would gain little, and the memory that it keeps would be missed by an eager update.
_MOST_WRITTEN = 4 * 2**30
aten = torch.ops.aten


class _InseparableError(Exception):
    """The host needs a result of the device, or the device more than scalars from the host."""


def compile_update(graph: fx.GraphModule, fakes: list[Any], kept: Collection[int]) -> Any:
    """Compile a traced update, for replay if its device and its shapes allow that.

    Args:
        kept: The positions of the inputs that stay at one address, such as the parameters.
    """
    if _is_worth_replaying(graph, fakes):
        try:
            return _Replayed(_Halves(graph), fakes, kept)
        except _InseparableError:
            pass
    return compiler.compile_graph(graph, fakes)


def _is_worth_replaying(graph: fx.GraphModule, fakes: list[Any]) -> bool:
    if os.environ.get("TORCHINDUCTOR_CUDAGRAPHS") == "0":
        return False
    if not all(isinstance(fake, Tensor) for fake in fakes):  # Each size would be recorded apart.
        return False
    places = {fake.device for fake in fakes if not fake.is_cpu}
    if len(places) != 1 or places.pop().type not in DEVICE_TYPES:
        return False
    nodes = (n for n in graph.graph.nodes if not getattr(n.target, "is_view", False))
    sizes = [tensor.numel() * tensor.itemsize for node in nodes for tensor in _tensors(node)]
    return all(type(size) is int for size in sizes) and sum(sizes) <= _MOST_WRITTEN


def _tensors(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


class _Halves:
    """A graph as one for the host and one for the device.

    The host's last result is the vector of scalars, and that is the device's last input.

    Attributes:
        inputs, outputs: For each of the whole graph's, whether it is the host's.
    """

    def __init__(self, whole: fx.GraphModule) -> None:
        self._graphs = {True: fx.Graph(), False: fx.Graph()}
        self._copies: dict[fx.Node, fx.Node] = {}
        self._on_host: set[fx.Node] = set()
        self._sent: list[fx.Node] = []
        self._received: dict[fx.Node, fx.Node] = {}
        self._changing = compiler.written_in_place(whole)
        placeholders = whole.graph.find_nodes(op="placeholder")
        self.inputs = list(map(self._copy, placeholders))
        self._vector = self._graphs[False].placeholder("scalars")
        for node in whole.graph.nodes:
            if node.op == "output":
                results: Any = node.args[0]
            elif node.op != "placeholder":
                self._copy(node)
        if not self._sent:  # The vector cannot be empty.
            options: Any = {"dtype": torch.float64, "device": torch.device("cpu")}
            self._sent.append(self._graphs[True].call_function(aten.zeros.default, ([],), options))
        self.outputs = [node in self._on_host for node in results]
        own: dict[bool, list[Any]] = {True: [], False: []}
        for node, on_host in zip(results, self.outputs, strict=True):
            own[on_host].append(self._copies.get(node, node))
        own[True].append(self._graphs[True].call_function(aten.stack.default, (self._sent,)))
        for on_host, graph in self._graphs.items():
            graph.output(own[on_host])
        self.scalars = len(self._sent)
        self.host, self.device = (fx.GraphModule(whole, self._graphs[h]) for h in (True, False))

    def _copy(self, node: fx.Node) -> bool:
        """Put a node into its half, and return whether that is the host's."""
        sources = [source in self._on_host for source in node.all_input_nodes]
        on_host = all(t.is_cpu for t in _tensors(node)) and (bool(_tensors(node)) or any(sources))
        if node.target is operator.getitem:  # Attention may give its seed as a scalar of the host.
            on_host = sources[0]
        if on_host and not all(sources):
            raise _InseparableError
        if on_host:
            self._on_host.add(node)
        argument = self._copies.__getitem__ if on_host else self._on_device
        self._copies[node] = self._graphs[on_host].node_copy(node, argument)
        return on_host

    def _on_device(self, node: fx.Node) -> fx.Node:
        """Return a node of the device for any node, with the value that it has at this moment."""
        if node not in self._on_host:
            return self._copies[node]
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or value.ndim or value.is_complex():
            raise _InseparableError
        if node not in self._received or node in self._changing:
            host, device = self._graphs[True].call_function, self._graphs[False].call_function
            element = device(aten.select.int, (self._vector, 0, len(self._sent)))
            self._sent.append(
                host(compiler.CONVERTED_COPY, (self._copies[node],), {"dtype": torch.float64})
            )
            self._received[node] = device(
                compiler.CONVERTED_COPY, (element,), {"dtype": value.dtype}
            )
        return self._received[node]


class _Replayed:
    """Calls both halves, as the whole graph would be called."""

    def __init__(self, halves: _Halves, fakes: list[Any], kept: Collection[int]) -> None:
        self._on_host = [n for n, on_host in enumerate(halves.inputs) if on_host]
        self._on_device = [n for n, on_host in enumerate(halves.inputs) if not on_host]
        self._outputs = halves.outputs
        given = [fakes[n] for n in self._on_device]
        self._device = given[0].device
        given.append(given[0].new_empty(halves.scalars, dtype=torch.float64))
        static = [own for own, position in enumerate(self._on_device) if position in kept]
        self._host = compiler.compile_graph(halves.host, [fakes[n] for n in self._on_host])
        self._replay: Callable[..., Any] = compiler.compile_graph(halves.device, given, static)

    def __call__(self, *inputs: Any) -> list[Any]:
        *on_host, scalars = self._host(*map(inputs.__getitem__, self._on_host))
        # New pinned memory each time, since the last step's copy may still be under way.
        scalars = scalars.pin_memory().to(self._device, non_blocking=True)
        on_device = _copied(self._replay(*map(inputs.__getitem__, self._on_device), scalars))
        results = {True: iter(on_host), False: iter(on_device)}
        return [next(results[is_on_host]) for is_on_host in self._outputs]


def _copied(results: Sequence[Tensor]) -> list[Tensor]:
    """Copy a replay's results, which the next replay of any graph may overwrite."""
    copies = list(map(torch.empty_like, results))
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]]
    by_dtype = collections.defaultdict(lambda: ([], []))
    for copy, result in zip(copies, results, strict=True):
        by_dtype[copy.dtype][0].append(copy)
        by_dtype[copy.dtype][1].append(result)
    for targets, sources in by_dtype.values():
        compiler.copy_all(targets, sources)
    return copies
