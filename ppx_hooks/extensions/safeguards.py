"""The checks that come with a log or a checkpoint, without being asked for."""

from ppx_hooks.extensions.training.divergence import DivergenceCheck
from ppx_hooks.extensions.training.script_schedulers import ScriptSchedulers
from ppx_hooks.manager import ExtensionsManager


def add_safeguards(manager: ExtensionsManager, *, saved: bool) -> None:
    """Register each check once, from `after_hook_is_attached`. `saved`: the run may resume."""
    present = {type(entry.extension) for entry in manager.entries}
    for kind in (DivergenceCheck, ScriptSchedulers) if saved else (DivergenceCheck,):
        if kind not in present:
            manager.extend(kind())
