"""What the stock extensions share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ppx_hooks._support.internals.ppe_core import Extension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call

T = TypeVar("T")

if TYPE_CHECKING:

    class StockExtension:
        """ppe's Extension, whose annotations would promise only ppe's manager."""

        name: str
        trigger: Any
        priority: int
        reads_update: bool

else:

    class StockExtension(Extension):
        """Most of them look only at reports and weights, and the others say so."""

        reads_update = False


def extensions_of(manager: ExtensionsManager, kind: type[T]) -> list[T]:
    """List the run's extensions of a class, in the order in which they run."""
    entries = (entry for entry in manager.entries if entry.owns_extension)
    return [entry.extension for entry in entries if isinstance(entry.extension, kind)]


def charged_to(part: str, call: Call, switch: Callable[[str], str]) -> Call:
    """Return `call` with its time charged to `part`. `switch` begins a part, and gives the last."""

    def timed(manager: Any) -> None:
        outer = switch(part)
        try:
            call(manager)
        finally:
            switch(outer)

    return timed
