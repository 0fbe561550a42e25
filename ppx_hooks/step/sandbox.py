"""Runs passes or an update several times from one state, and leaves that state as it was."""

import collections
import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support import rng
from ppx_hooks._support.internals.dispatch import Intercepting, Operation
from ppx_hooks._support.models import buffers, modules
from ppx_hooks.batches.structure import leaves

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_CONTAINERS = (*_MAPPINGS, list, collections.deque)
_PRODUCTS = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "convolution")}
# The relative error of a matrix product in fp32. An accelerator may compute it in TF32.
_ERROR_ON_HOST, _ERROR_ON_DEVICE = 1e-5, 1e-3
_NOISE_LENGTH = 4099  # A prime, so that the noise repeats along no dimension.


class CannotCheckError(Exception):
    """The passes cannot be repeated and undone. The text says why."""


class Sandbox:
    """Undoes what a block does to tensors, to generators and to the attributes of modules.

    An eager block comes first, and shows which tensors the update writes to. Only those are copied,
    to the host, so a frozen base model takes no memory.

    Args:
        owners: The models, and the functions that may hold generators or modules of their own.

    Attributes:
        modules: The modules among the owners.
        generators: Those that the owners hold.
        all_generators: Those, and the global ones.
        has_sent: Whether a block has sent a message to other ranks.
        epsilon: That of the coarsest floating-point type that an eager block has computed in.
    """

    def __init__(self, owners: Sequence[Any], optimizers: Sequence[Optimizer]) -> None:
        self.modules = [owner for owner in owners if isinstance(owner, nn.Module)]
        self._parts = parts = modules.parts_of(self.modules)
        holders = [*parts, *(owner for owner in owners if owner not in self.modules)]
        self._tables: list[Any] = [
            vars(holder) for holder in holders if hasattr(holder, "__dict__")
        ]
        self._tables += [optimizer.state for optimizer in optimizers]
        self._stepped = [p for optimizer in optimizers for p in modules.parameters_of(optimizer)]
        held = [tensor for part in parts for tensor in part.parameters(recurse=False)]
        self._parameters = list(dict.fromkeys([*held, *self._stepped]))
        self.device = self._parameters[0].device if self._parameters else torch.device("cpu")
        owned: dict[str, rng.Generator] = {}
        for number, owner in enumerate(owners):
            owned |= rng.owned_generators(owner, str(number))
        self.generators = rng.Generators(owned)
        self.all_generators = rng.GlobalGenerators(owned, self.device)
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._drawn_from: list[tuple[torch.Generator, Tensor]] = []
        self._new_memory: set[int] = set()
        self._noise: Tensor | None = None
        self.epsilon, self.has_sent = 0.0, False
        # A faulty graph may step a parameter that the eager update leaves alone.
        states = (state for optimizer in optimizers for state in optimizer.state.values())
        trained = [parameter for parameter in self._stepped if parameter.requires_grad]
        for tensor in filter(is_plain, trained + [v for state in states for v in state.values()]):
            self._keep(tensor)

    @contextlib.contextmanager
    def eager(self, noise: int = 0) -> Iterator[None]:
        """Run a block without the compiler, and undo it.

        Args:
            noise: If not 0, the seed of errors that matrix products get, as if they rounded in
                another way. Its sign is that of the errors.
        """
        self._new_memory.clear()
        self._noise = None
        if noise:
            generator = torch.Generator().manual_seed(abs(noise))
            draws = torch.rand(_NOISE_LENGTH, generator=generator, device="cpu") * 2 - 1
            self._noise = draws if noise > 0 else -draws
        if modules.sharded_units(self.modules):
            raise CannotCheckError("the model is sharded")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.undone())
            for wrapper in modules.replicas(self.modules):
                stack.enter_context(wrapper.register_forward_pre_hook(_refuse_ddp, prepend=True))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(Intercepting(self._run))
            yield

    @contextlib.contextmanager
    def forward_passes(self, is_watched: bool = False) -> Iterator[None]:
        """Undo a block of forward passes, except for its draws. They may talk to other ranks.

        Args:
            is_watched: Whether to see each operation, as in an eager block. That is slow.
        """
        # FSDP and lazy layers replace parameters in a forward pass, which must stand.
        is_fixed = not (
            modules.sharded_units(self.modules) or any(map(modules.is_lazy, self._parts))
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                self._writes_undone() if is_fixed else buffers.buffers_kept(self.modules)
            )
            stack.callback(modules.reshard, self.modules)
            if is_watched:
                self._new_memory.clear()
                stack.enter_context(Intercepting(lambda call: self._watch(call, is_fixed)))
            yield

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Undo a block that writes to no other tensors than the eager one did."""
        with self.all_generators.preserved(), self._writes_undone():
            yield

    @contextlib.contextmanager
    def _writes_undone(self) -> Iterator[None]:
        places = [(p, p.data) for p in self._parameters if is_plain(p)]
        gradients = [parameter.grad for parameter in self._stepped]
        with _contents_kept(self._tables), buffers.buffers_kept(self.modules):
            try:
                yield
            finally:
                self._put_back(places)
                for parameter, gradient in zip(self._stepped, gradients, strict=True):
                    parameter.grad = gradient

    def _keep(self, tensor: Tensor) -> None:
        """Have the value that a tensor has now put back after each block."""
        if (key := _view(tensor)) not in self._copies:
            self._copies[key] = tensor.detach(), tensor.detach().to("cpu", copy=True)

    def _put_back(self, places: list[tuple[Any, Tensor]]) -> None:
        # Tensors may overlap, and then the earliest copy must be the last to be written.
        for tensor, value in reversed(self._copies.values()):
            buffers.overwrite(tensor, value)
        for generator, state in reversed(self._drawn_from):
            generator.set_state(state)
        for parameter, place in places:
            if _view(parameter) != _view(place):
                # The block has assigned to `data`. Compiled code may write in place instead.
                parameter.data = place
                self._keep(place)

    def _run(self, operation: Operation) -> Any:
        if "c10d" in operation.name:
            raise CannotCheckError("its passes send messages to other ranks")
        for argument in operation.arguments:
            if isinstance(argument, torch.Generator):
                self._drawn_from.append((argument, argument.get_state()))
        return self._watch(operation, keeps_writes=True)

    def _watch(self, operation: Operation, keeps_writes: bool) -> Any:
        self.has_sent |= "c10d" in operation.name
        written = operation.written
        if "batch_norm" in operation.name:  # It does not declare that it updates its statistics.
            written = [x for x in operation.arguments if getattr(x, "ndim", 0) == 1]
        for tensor in filter(is_plain, written if keeps_writes else ()):
            if _address(tensor) not in self._new_memory:
                self._keep(tensor)
        result = operation.run()
        if self._noise is not None and operation.name in _PRODUCTS and result.is_floating_point():
            _disturb(result, self._noise)
        made = list(filter(is_plain, leaves(result)))
        given = set(map(_address, filter(is_plain, operation.arguments)))
        self._new_memory |= set(map(_address, made)) - given
        floats = (tensor for tensor in made if tensor.is_floating_point() and tensor.itemsize > 1)
        self.epsilon = max([self.epsilon, *(torch.finfo(tensor.dtype).eps for tensor in floats)])
        return result


def is_plain(value: Any) -> bool:
    """Return whether a value is a dense tensor with memory of its own."""
    if type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_meta)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _view(tensor: Tensor) -> Any:
    return _address(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _refuse_ddp(*_: Any) -> None:
    raise CannotCheckError("the script calls a model that DDP wraps")


def _disturb(result: Tensor, noise: Tensor) -> None:
    least = _ERROR_ON_HOST if result.is_cpu else _ERROR_ON_DEVICE
    error = max(torch.finfo(result.dtype).eps, least)
    factors = (1 + error * noise.to(result.device)).repeat(result.numel() // len(noise) + 1)
    result.mul_(factors[: result.numel()].view(result.shape))


@contextlib.contextmanager
def _contents_kept(tables: list[Any]) -> Iterator[None]:
    """Put back what some dicts hold, and what the dicts and lists in them hold."""
    inner = [value for table in tables for value in table.values() if type(value) in _CONTAINERS]
    before = [(container, _contents(container)) for container in (*tables, *inner)]
    try:
        yield
    finally:
        for container, items in before:
            now = _contents(container)
            if len(now) == len(items) and all(map(operator.is_, now, items)):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(items[::2], items[1::2], strict=True):
                    container[key] = value
            else:
                container.extend(items)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)
