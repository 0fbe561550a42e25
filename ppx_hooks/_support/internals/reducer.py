"""The private part of DDP that tells whether it has exchanged all gradients."""

from typing import Any

import torch


def check_reduced(wrapper: Any) -> None:
    """Raise DDP's own error if a backward pass has ended without some of its gradients."""
    if torch._C._current_graph_task_id() == -1:  # Within a pass, they may still come.
        wrapper._check_reducer_finalized()
