"""Plugs the adapter for ppe, and the rehearsal of ``ppx check``, into the core."""

from ppx_hooks._support import plugins
from ppx_hooks.engine import registration
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage.diversion import diversion


def assemble() -> None:
    """Fill the places in `plugins`."""
    registration.register()
    plugins.manager_setups.append(_join_rehearsal)


def _join_rehearsal(manager: ExtensionsManager) -> None:
    if (folder := diversion()) is not None:
        from ppx_hooks.cli.rehearsal.director import Director

        manager.extend(Director(folder))
