"""A sandbox that sees each operation, and so can undo a write to any tensor."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals.dispatch import Intercepting, Operation
from ppx_hooks._support.models import buffers, modules
from ppx_hooks._support.models.buffers import is_plain
from ppx_hooks._support.models.sandbox import Sandbox, contents_kept
from ppx_hooks.batches.structure import leaves

_PRODUCTS = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "convolution")}
# The relative error of a matrix product in fp32. An accelerator may compute it in TF32.
_ERROR_ON_HOST, _ERROR_ON_DEVICE = 1e-5, 1e-3
_NOISE_LENGTH = 4099  # A prime, so that the noise repeats along no dimension.


class CannotCheckError(Exception):
    """The passes cannot be repeated and undone. The text says why."""


class WatchingSandbox(Sandbox):
    """Also undoes writes to weights, to the optimizers' state, and to tensors of the script.

    A watched block comes first, and shows which tensors the code writes to. Only those are copied,
    to the host, so a frozen base model takes no memory. Watching is slow, so this is for checks.

    Attributes:
        has_sent: Whether a watched block has sent a message to other ranks.
        has_moved: Whether a block has assigned to a parameter's ``data``.
        epsilon: That of the coarsest floating-point type that a watched block has computed in.
    """

    def __init__(self, owners: Sequence[Any], optimizers: Sequence[Optimizer] = ()) -> None:
        super().__init__(owners)
        self._optimizers = optimizers
        self._stepped = [p for optimizer in optimizers for p in modules.parameters_of(optimizer)]
        if self._stepped and not self.modules:
            self.device = self._stepped[0].device
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._drawn_from: list[tuple[torch.Generator, Tensor]] = []
        self._new_memory: set[int] = set()
        self._noise: Tensor | None = None
        self.epsilon, self.has_sent, self.has_moved = 0.0, False, False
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
            stack.enter_context(self.update_undone())
            for wrapper in modules.replicas(self.modules):
                stack.enter_context(wrapper.register_forward_pre_hook(_refuse_ddp, prepend=True))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(Intercepting(self._run))
            yield

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Like `models_kept`, and see each operation. The block may talk to other ranks."""
        keeps_writes = self._has_fixed_parameters(modules.submodules(self.modules))
        self._new_memory.clear()
        with self.models_kept(), Intercepting(lambda call: self._watch(call, keeps_writes)):
            yield

    @contextlib.contextmanager
    def update_undone(self) -> Iterator[None]:
        """Undo a block that may step, and that writes to no other tensors than the eager one."""
        gradients = [parameter.grad for parameter in self._stepped]
        states = [optimizer.state for optimizer in self._optimizers]
        with self.generators.preserved(), contents_kept(states), self.models_kept():
            try:
                yield
            finally:
                for parameter, gradient in zip(self._stepped, gradients, strict=True):
                    parameter.grad = gradient

    def _weights(self, parts: Sequence[nn.Module]) -> list[Any]:
        return [*super()._weights(parts), *self._stepped]

    def _keep(self, tensor: Tensor) -> None:
        """Have the value that a tensor has now put back after each block."""
        if (key := _view(tensor)) not in self._copies:
            self._copies[key] = tensor.detach(), tensor.detach().to("cpu", copy=True)

    def _put_in_place(self, places: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
        # Tensors may overlap, and then the earliest copy must be the last to be written.
        for tensor, value in reversed(self._copies.values()):
            buffers.overwrite(tensor, value)
        for generator, state in reversed(self._drawn_from):
            generator.set_state(state)
        moved = super()._put_in_place(places)
        self.has_moved |= bool(moved)
        for place in moved:  # Compiled code may write in place where eager code assigns to `data`.
            self._keep(place)
        return moved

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
