"""Tell quickly whether a model still has the parts that it had, so that a walk can be cached."""

import itertools
import operator

from torch import nn

from ppx_hooks._support.internals.modules import tables_of


class Inventory:
    """The modules, parameters and buffers that a model has now."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        tables = [table for part in model.modules() for table in tables_of(part)]
        # TorchScript's tables are no dicts, and give no live view.
        self._is_live = all(isinstance(table, dict) for table in tables)
        tables = tables if self._is_live else []
        self._filled = [table.values() for table in tables if table]
        self._empty = [table for table in tables if not table]
        self._parts = list(itertools.chain.from_iterable(self._filled))

    def is_current(self) -> bool:
        """Return False if a part may have been added, replaced or removed since."""
        parts = list(itertools.chain.from_iterable(self._filled))
        is_alike = self._is_live and len(parts) == len(self._parts) and not any(self._empty)
        return is_alike and all(map(operator.is_, parts, self._parts))
