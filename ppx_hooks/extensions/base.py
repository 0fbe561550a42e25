"""What the stock extensions share."""

from typing import TYPE_CHECKING, Any

from ppx_hooks._support.internals.ppe_core import Extension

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
