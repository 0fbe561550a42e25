"""What calling a module runs, in place of its hooks and its ``forward``.

``Module.compile()`` sets this attribute. It is the one way to redirect the calls of one module
that copies and pickles of it leave out, and that a script's own reference to it also follows.
"""

from collections.abc import Callable
from typing import Any

from torch import nn


def redirection(module: nn.Module) -> Callable[..., Any] | None:
    """Return the function that the module's calls go to, or None if they are not redirected."""
    return module._compiled_call_impl


def redirect(module: nn.Module, function: Callable[..., Any] | None) -> None:
    """Send the module's calls to `function`, or with None to the module itself."""
    module._compiled_call_impl = function


def current_call(module: nn.Module) -> Callable[..., Any]:
    """Return what a call of the module runs now, which stays so after a later `redirect`."""
    return module._compiled_call_impl or module._call_impl
