"""Sharded models whose path depends on the batch, as that of a mixture of experts does.

FSDP matches the ranks' messages by their order alone. If the ranks run different units, or have
gradients for different parameters of one, it joins tensors that do not belong together.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.models import modules
from ppx_hooks._support.serialization import codec
from ppx_hooks.distributed.topology import OutOfStepError, Ranks

_ORDER_IS_CHECKED = contextvars.ContextVar("order_is_checked", default=True)


@contextlib.contextmanager
def in_any_order() -> Iterator[None]:
    """Leave the order of the units unchecked in a block, whose caller keeps the ranks in step."""
    token = _ORDER_IS_CHECKED.set(False)
    try:
        yield
    finally:
        _ORDER_IS_CHECKED.reset(token)


def _eager(hook: Callable[..., None], *arguments: Any) -> Any:
    return torch.compiler.disable(functools.partial(hook, *arguments))


def _before_backward(output: Any, function: Callable[[], None]) -> None:
    """Have a backward pass call `function` when it reaches any tensor of `output`."""
    if tensors := [tensor for tensor in codec.tensors_in(output) if tensor.grad_fn is not None]:
        torch.autograd.graph.register_multi_grad_hook(tensors, lambda _: function(), mode="any")


class UnitOrder(contextlib.ExitStack):
    """Until it is closed, refuses a pass in which the ranks would run different units.

    Each rank remembers which unit followed the last two. It asks the others only when its next one
    is new, so a model that always takes the same path sends no message after its first update.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self._recent: tuple[str, ...] = ()
        self._successors: dict[tuple[str, ...], str] = {}
        units = set(modules.sharded_units([model])) - {model}
        # These hooks come before FSDP's own, which send the messages.
        self.enter_context(model.register_forward_pre_hook(_eager(self._begin), prepend=True))
        self.enter_context(model.register_forward_hook(_eager(self._end)))
        for name, unit in model.named_modules():
            if unit in units:
                before, after = _eager(self._enter, name), _eager(self._leave, name)
                self.enter_context(unit.register_forward_pre_hook(before, prepend=True))
                self.enter_context(unit.register_forward_hook(after, prepend=True))

    def _begin(self, *_: Any) -> None:
        if _ORDER_IS_CHECKED.get():
            self._recent = ()

    def _end(self, *_: Any) -> None:
        self._go_to("the end of the forward pass")

    def _enter(self, name: str, *_: Any) -> None:
        self._go_to(f"the forward pass of {name}")

    def _leave(self, name: str, unit: nn.Module, inputs: Any, output: Any) -> None:
        _before_backward(output, lambda: self._go_to(f"the backward pass of {name}"))

    def _go_to(self, place: str) -> None:
        if not _ORDER_IS_CHECKED.get():
            return
        if self._successors.get(self._recent) != place:
            try:
                self._ranks.tally(place).result()
            except OutOfStepError:
                raise OutOfStepError(
                    f"This rank has come to {place}, and another has not. FSDP needs all ranks to "
                    "run the same units. Give Distribute, as units=, the class of the blocks that "
                    "every batch goes through, or units=() to shard the model as one. Within a "
                    "unit, a batch may leave out any part."
                ) from None
            self._successors[self._recent] = place
        self._recent = *self._recent[-1:], place


class UnusedParameters(contextlib.ExitStack):
    """Until it is closed, lets a rank's batch leave out some of a unit's parameters.

    That rank sends zeros for them. A parameter that no rank has used loses that gradient again
    before the step, so that momentum and weight decay leave it alone, as in one process.
    """

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer], ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        # The parameters whose gradient this rank has added to since it was last cleared.
        self._used: set[Tensor] = set()
        self._hooked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        modules.reshard([model])
        self._shards = set(filter(modules.is_sharded, model.parameters()))
        units = modules.sharded_units([model])
        self.enter_context(model.register_forward_hook(_eager(self._leave_model), prepend=True))
        for unit in units:
            slots = list(_own_parameters(unit, set(units)))
            self.enter_context(unit.register_forward_pre_hook(_eager(self._note_uses, slots)))
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            else:  # Older versions of torch lack that setting.
                fill = _eager(_start_from_zeros, slots)
                self.enter_context(unit.register_forward_hook(fill, prepend=True))
        for optimizer in optimizers:
            self.enter_context(optimizer.register_step_pre_hook(self._drop_unused))

    def _note_uses(self, slots: list["_Slot"], *_: Any) -> None:
        for module, name, shard in slots:
            gathered = getattr(module, name)
            if gathered.requires_grad and id(gathered) not in self._hooked:
                self._hooked[id(gathered)] = gathered
                note = functools.partial(self._note_use, shard)
                self.enter_context(gathered.register_post_accumulate_grad_hook(note))

    def _note_use(self, shard: Tensor, _: Tensor) -> None:
        self._used.add(shard)

    def _leave_model(self, model: nn.Module, inputs: Any, output: Any) -> None:
        _before_backward(output, self._forget_cleared)

    def _forget_cleared(self) -> None:
        self._used = {shard for shard in self._used if shard.grad is not None}

    def _drop_unused(self, optimizer: Optimizer, *_: Any) -> None:
        shards = [p for p in modules.parameters_of(optimizer) if p in self._shards]
        unused = {number for number, shard in enumerate(shards) if self._seems_unused(shard)}
        if not self._ranks.any("the unused parameters", not unused):
            for number in set.intersection(*self._ranks.exchange("the unused parameters", unused)):
                shards[number].grad = None

    def _seems_unused(self, shard: Tensor) -> bool:
        if shard.grad is None or shard in self._used:
            return False
        return not modules.local_part(shard.grad).any()  # The script may have added to it.


#: A module, the name of one of its parameters, and that parameter as it is between passes.
_Slot = tuple[nn.Module, str, Tensor]


def _own_parameters(module: nn.Module, units: set[nn.Module]) -> Iterator[_Slot]:
    """Yield the parameters of a module that belong to no unit within it."""
    for name, parameter in module.named_parameters(recurse=False):
        yield module, name, parameter
    for child in module.children():
        if child not in units:
            yield from _own_parameters(child, units)


def _start_from_zeros(slots: list[_Slot], unit: nn.Module, inputs: Any, output: Any) -> None:
    gathered = [getattr(module, name) for module, name, _ in slots]

    def fill() -> None:
        for parameter in gathered:
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    _before_backward(output, fill)
