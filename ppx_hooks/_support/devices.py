"""What the toolkit asks of an accelerator, in the same way for every kind that torch supports."""

import functools

import torch
from torch import Tensor


def is_accelerator(device: torch.device) -> bool:
    """Return whether a device works behind the host, with memory of its own."""
    return device.type not in ("cpu", "meta")


@functools.cache
def copies_in_background(device: torch.device) -> bool:
    """Return whether a device has streams, and with them pinned memory. Apple's MPS has neither."""
    return is_accelerator(device) and hasattr(torch.get_device_module(device), "Stream")


def make_current(device: torch.device) -> None:
    """Make a device this thread's default. Otherwise pinning takes memory on the first one too."""
    if is_accelerator(device) and device.index not in (None, _current_index()):
        torch.accelerator.set_device_index(device.index)


def _current_index() -> int:
    return torch.accelerator.current_device_index()


def wait_for(device: torch.device) -> None:
    """Wait until the device has done what it was given."""
    if is_accelerator(device):
        torch.accelerator.synchronize(device)


def host_scalar(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a zero on the host, into which the device of `like` can copy without a wait."""
    return torch.zeros((), dtype=dtype, device="cpu", pin_memory=copies_in_background(like.device))


def memory(device: torch.device) -> tuple[int | None, int | None]:
    """Return the bytes of the tensors on a device, now and at most, as far as it counts them."""
    if not is_accelerator(device):
        return None, None
    module = torch.get_device_module(device)
    if hasattr(module, "max_memory_allocated"):
        return module.memory_allocated(device), module.max_memory_allocated(device)
    return getattr(module, "current_allocated_memory", lambda: None)(), None
