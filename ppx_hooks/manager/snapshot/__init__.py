"""The state of a run: its schema, and its capture and restore at any cut."""

from ppx_hooks.manager.snapshot.schema import FORMAT, State, check_format
from ppx_hooks.manager.snapshot.snapshot import Snapshot

__all__ = ["FORMAT", "Snapshot", "State", "check_format"]
