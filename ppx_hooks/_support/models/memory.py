"""Recognise a lack of memory, and let a model go on after a pass that has failed."""

import re
from collections.abc import Iterable

import torch
from torch import nn

from ppx_hooks._support.models import modules

# The host's allocator, MPS and CUDA's libraries raise a plain RuntimeError. Another rank's error
# may be quoted in one.
_SIGNS = re.compile(
    r"^(?!Stopping because).*(out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED)"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation has failed."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and _SIGNS.search(str(error)) is not None


def forget_failed_pass(models: Iterable[nn.Module]) -> None:
    """Have FSDP expect a new pass."""
    for model in models:
        for root in modules.sharded_units([model])[:1]:
            # FSDP leaves what it had not yet sent on its gathered parameters, and would add to it.
            for parameter in root.parameters():
                if not modules.is_sharded(parameter):
                    parameter.grad = None
            getattr(root, "reset_iter_state", root.reshard)()  # Older torch has no reset.
