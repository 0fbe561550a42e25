"""What the toolkit asks of an accelerator, in the same way for every kind that torch supports."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def is_accelerator(device: torch.device) -> bool:
    """Return whether a device works behind the host, with memory of its own."""
    return device.type not in ("cpu", "meta")


@functools.cache
def copies_in_background(device: torch.device) -> bool:
    """Return whether a device has streams, and with them pinned memory. Apple's MPS has neither."""
    return is_accelerator(device) and hasattr(torch.get_device_module(device), "Stream")


def index_of(device: torch.device) -> int:
    """Return an accelerator's index. One that is named without any is the current one."""
    return torch.accelerator.current_device_index() if device.index is None else device.index


def make_current(device: torch.device) -> None:
    """Make a device the default. A loader that pins would otherwise take memory on the first."""
    if is_accelerator(device) and index_of(device) != torch.accelerator.current_device_index():
        torch.accelerator.set_device_index(device.index)


def move(model: nn.Module, device: torch.device) -> None:
    """Move a model, and keep its Parameter objects, which optimizers and tied layers hold.

    For some devices ``to`` makes new ones, unless torch is told to swap their contents.
    """
    probe = nn.ParameterList([torch.zeros(1, device="cpu")])
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    parameter = probe[0]
    are_replaced = probe.to(device)[0] is not parameter
    torch.__future__.set_swap_module_params_on_conversion(swaps or are_replaced)
    try:
        model.to(device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)


def wait_for(device: torch.device) -> None:
    """Wait until the device has done what it was given."""
    if is_accelerator(device):
        torch.accelerator.synchronize(device)


def host_scalar(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a zero on the host, into which the device of `like` can copy without a wait."""
    return torch.zeros((), dtype=dtype, device="cpu", pin_memory=copies_in_background(like.device))


def sent_to_host(scalar: Tensor) -> Callable[[], float | None]:
    """Return what gives a scalar's value with no wait, or None until the device has made it."""
    if not copies_in_background(scalar.device):
        return scalar.item  # A device without streams has to be waited for.
    copy, arrived = scalar.to("cpu", non_blocking=True), torch.Event(scalar.device)
    arrived.record(torch.accelerator.current_stream(scalar.device))
    return lambda: copy.item() if arrived.query() else None


def memory(device: torch.device) -> tuple[int | None, int | None]:
    """Return the bytes of the tensors on a device, now and at most, as far as it counts them."""
    if not is_accelerator(device):
        return None, None
    module = torch.get_device_module(device)
    if hasattr(module, "max_memory_allocated"):
        return module.memory_allocated(device), module.max_memory_allocated(device)
    return getattr(module, "current_allocated_memory", lambda: None)(), None


def lasting(value: Any) -> Any:
    """Return a value, or a ``(value, count)``, with a copy in place of each scalar on a device.

    Under ``torch.compile(mode="reduce-overhead")`` a model gives its results in memory that its
    next call overwrites, and nothing on a tensor tells that.
    """
    if type(value) is tuple:
        return tuple(map(lasting, value))
    is_at_risk = isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1
    return value.clone() if is_at_risk else value


def make_lasting(values: dict[str, Any]) -> None:
    """Apply `lasting` to each of the values, in place."""
    values.update({key: lasting(value) for key, value in values.items()})
