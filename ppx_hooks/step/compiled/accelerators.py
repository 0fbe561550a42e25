"""Compiles a graph that steps an optimizer on an accelerator.

An optimizer keeps its rate and its step counters on the host, where a device's kernels cannot read
them. So the graph is cut in two. The host computes the optimizer's scalars, and the device gets
them as one vector. The device's half holds no work of the host, so CUDA can also replay it.
"""

import collections
import os
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppx_hooks._support.internals import compiler
from ppx_hooks._support.models import devices
from ppx_hooks.batches.structure import leaves

REPLAYING_DEVICES = ("cuda",)
# An update that writes more bytes than this keeps a GPU busy while the host launches its kernels.
# A replay would gain little, and the memory that it keeps would be missed by an eager update.
_MOST_WRITTEN = 4 * 2**30
aten = torch.ops.aten


class HostAndDevice:
    """The two compiled halves of a graph, which are called as the whole would be.

    Args:
        scalars: The positions of the optimizers' inputs that are on the host.
        kept: Those of the inputs that keep their addresses, such as the parameters. Without them
            the graph is not replayed.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        fakes: list[Any],
        scalars: Sequence[int],
        kept: Collection[int] | None,
    ) -> None:
        halves = _Halves(graph, scalars)
        self._on_host, self._on_device = scalars, sorted({*range(len(fakes))} - {*scalars})
        given = [fakes[position] for position in self._on_device]
        like = next(fake for fake in reversed(given) if _is_on_device(fake))
        given.append(like.new_empty(len(halves.sent), dtype=torch.float64))
        static = None
        if kept is not None and _is_worth_replaying(halves.device, given):
            static = [own for own, position in enumerate(self._on_device) if position in kept]
        self._device, self._is_replayed = like.device, static is not None
        self._host_half = compiler.compile_graph(halves.host, [fakes[n] for n in scalars])
        self._device_half = compiler.compile_graph(halves.device, given, static)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        (vector,) = self._host_half(*(inputs[position] for position in self._on_host))
        if devices.copies_in_background(self._device):
            # The memory is new each time, since the last step's copy may still be under way.
            vector = vector.pin_memory()
        vector = vector.to(self._device, non_blocking=True)
        results: Sequence[Any] = self._device_half(*(inputs[n] for n in self._on_device), vector)
        return _copied(results) if self._is_replayed else results


class _Halves:
    """A graph as one for the host and one for the device.

    The host's result is the vector of scalars, and that is the device's last input.

    Attributes:
        sent: The host's nodes that make up the vector.
    """

    def __init__(self, whole: fx.GraphModule, scalars: Collection[int]) -> None:
        self._host, self._device = fx.Graph(), fx.Graph()
        self._host_copies: dict[fx.Node, fx.Node] = {}
        self._device_copies: dict[fx.Node, fx.Node] = {}
        self._received: dict[fx.Node, fx.Node] = {}
        self._changing = compiler.written_in_place(whole)
        self.sent: list[fx.Node] = []
        for position, node in enumerate(whole.graph.find_nodes(op="placeholder")):
            if position in scalars:
                self._host_copies[node] = self._host.node_copy(node)
            else:
                self._device_copies[node] = self._device.node_copy(node)
        self._vector = self._device.placeholder("scalars")
        for node in whole.graph.nodes:
            if node.op == "output":
                self._device.output(fx.map_arg(node.args[0], self._for_device))
            elif self._computes_a_scalar(node):
                self._for_host(node)
            elif node.op != "placeholder":
                self._device_copies[node] = self._device.node_copy(node, self._for_device)
        if not self.sent:  # The vector cannot be empty.
            options: Any = {"dtype": torch.float64, "device": torch.device("cpu")}
            self.sent.append(self._host.call_function(aten.zeros.default, ([],), options))
        self._host.output([self._host.call_function(aten.stack.default, (self.sent,))])
        self._device.eliminate_dead_code()  # The constants that only the host uses go.
        self.host, self.device = (fx.GraphModule(whole, h) for h in (self._host, self._device))

    def _computes_a_scalar(self, node: fx.Node) -> bool:
        reads_one = any(source not in self._device_copies for source in node.all_input_nodes)
        return reads_one and all(tensor.is_cpu for tensor in _tensors(node))

    def _for_host(self, node: fx.Node) -> fx.Node:
        """Return the host's copy of a node, and copy the constants that it needs."""
        if node not in self._host_copies:
            if node.op == "placeholder":
                raise NotImplementedError("the optimizer reads a result of the device on the host")
            self._host_copies[node] = self._host.node_copy(node, self._for_host)
        return self._host_copies[node]

    def _for_device(self, node: fx.Node) -> fx.Node:
        """Return a node of the device for any node, with the value that it has at this moment."""
        if node in self._device_copies:
            return self._device_copies[node]
        value = node.meta["val"]
        if value.ndim:
            raise NotImplementedError("the optimizer keeps more than scalars on the host")
        if node not in self._received or node in self._changing:
            host, device = self._host.call_function, self._device.call_function
            element = device(aten.select.int, (self._vector, 0, len(self.sent)))
            convert = compiler.CONVERTED_COPY
            self.sent.append(host(convert, (self._host_copies[node],), {"dtype": torch.float64}))
            self._received[node] = device(convert, (element,), {"dtype": value.dtype})
        return self._received[node]


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _tensors(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


def _is_worth_replaying(graph: fx.GraphModule, fakes: list[Any]) -> bool:
    if os.environ.get("TORCHINDUCTOR_CUDAGRAPHS") == "0":
        return False
    # A size that varies is an input too, and each of its values would be recorded apart.
    if not all(map(_is_on_device, fakes)) or len({fake.device for fake in fakes}) > 1:
        return False
    nodes = (node for node in graph.graph.nodes if not getattr(node.target, "is_view", False))
    written = [tensor for node in nodes for tensor in _tensors(node)]
    # A scalar of the host, such as the seed that attention gives back, is no obstacle.
    if fakes[0].device.type not in REPLAYING_DEVICES or any(t.is_cpu and t.ndim for t in written):
        return False
    sizes = [tensor.numel() * tensor.itemsize for tensor in written]
    return all(type(size) is int for size in sizes) and sum(sizes) <= _MOST_WRITTEN


def _copied(results: Sequence[Tensor]) -> list[Tensor]:
    """Copy a replay's results, which the next replay of any graph may overwrite."""
    copies = list(map(torch.empty_like, results))
    alike = collections.defaultdict(list)
    for position, result in enumerate(results):
        alike[result.device, result.dtype].append(position)
    for positions in alike.values():  # Tensors of one kind are copied in a single launch.
        compiler.copy_all([copies[n] for n in positions], [results[n] for n in positions])
    return copies
