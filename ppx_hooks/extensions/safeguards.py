"""The entries that come with a log or a checkpoint, without being asked for."""

from typing import TypeVar

from ppx_hooks.extensions.base import extensions_of
from ppx_hooks.extensions.records.run_record import RunRecord
from ppx_hooks.extensions.training.guard import DivergenceCheck
from ppx_hooks.extensions.training.script_schedulers import ScriptSchedulers
from ppx_hooks.manager import ExtensionsManager

T = TypeVar("T")


def add_safeguards(manager: ExtensionsManager, *, saved: bool) -> None:
    """Register them, from `after_hook_is_attached`. `saved` says that the run may be resumed."""
    add_once(manager, DivergenceCheck)
    if saved:
        add_once(manager, ScriptSchedulers).refuses = True


def add_record(manager: ExtensionsManager) -> RunRecord:
    """Have the run keep ``run.json``. An extension that writes to `out_dir` calls this."""
    return add_once(manager, RunRecord)


def add_once(manager: ExtensionsManager, kind: type[T]) -> T:
    """Return the run's extension of a class, which is registered now if there is none."""
    if not extensions_of(manager, kind):
        manager.extend(kind())
    return extensions_of(manager, kind)[0]
