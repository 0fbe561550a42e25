"""ppe's reporter, writers and base classes, without the rest of ppe. Import them from here.

Importing any module of ppe runs its ``__init__``, which brings in torch's compiler, FSDP, pandas
and IPython, and takes longer than torch itself. The modules that every run needs use none of that,
so they are imported alone. A script that imports ppe later gets a complete package, which holds
these very modules: there is one ``Extension`` and one stack of reporters.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = [
    "PRIORITY_EDITOR",
    "PRIORITY_READER",
    "PRIORITY_SNAPSHOT",
    "PRIORITY_WRITER",
    "Extension",
    "ExtensionEntry",
    "Trigger",
    "imported",
    "make_extension",
    "observe_lr",
    "observe_value",
    "report",
    "reporting",
    "writing",
]

_PPE = "pytorch_pfn_extras"
_SKIPPED = (_PPE, f"{_PPE}.training", f"{_PPE}.training.extensions")


def imported(module: str = "") -> Any:
    """Return ppe, or one of its modules, if the script has imported it. Otherwise None.

    Until it has, no object can be of a class that is missing from this module.
    """
    return sys.modules.get(f"{_PPE}.{module}" if module else _PPE)


class _Loaded:
    """A finder and loader that hands the modules that are loaded already to a later import."""

    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._modules = modules
        self._specs = {name: module.__spec__ for name, module in modules.items()}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in self._modules else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._modules.pop(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._specs[module.__name__]


@contextlib.contextmanager
def _without_package_code() -> Iterator[None]:
    """Let the block import modules of ppe, while the packages around them stay empty."""
    if imported():
        yield
        return
    try:
        for name in _SKIPPED:
            spec = importlib.util.find_spec(name)
            if spec is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            sys.modules[name] = importlib.util.module_from_spec(spec)
        yield
    finally:
        # Nothing of ppe stays in sys.modules, so that the script's own import runs as it always
        # does, and in the same order.
        names = [name for name in list(sys.modules) if name.partition(".")[0] == _PPE]
        modules = {name: sys.modules.pop(name) for name in names}
        sys.meta_path.insert(0, _Loaded({n: m for n, m in modules.items() if n not in _SKIPPED}))


with _without_package_code():
    from pytorch_pfn_extras import reporting, writing
    from pytorch_pfn_extras.reporting import report
    from pytorch_pfn_extras.training._trigger_util import Trigger
    from pytorch_pfn_extras.training.extension import (
        PRIORITY_EDITOR,
        PRIORITY_READER,
        PRIORITY_SNAPSHOT,
        PRIORITY_WRITER,
        Extension,
        ExtensionEntry,
        make_extension,
    )
    from pytorch_pfn_extras.training.extensions.value_observation import observe_lr, observe_value
