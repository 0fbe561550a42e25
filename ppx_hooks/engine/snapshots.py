"""A snapshot that ppe wrote, as the state of a run."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ppx_hooks._support.internals.ppe_core import Extension, Trigger
from ppx_hooks._support.models import states
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions import LRScheduler
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Entry
from ppx_hooks.manager.snapshot import schema

State = dict[str, Any]
_WAITING = "ppe_snapshot"
_LOADED = ("models", "optimizers")


def from_ppe_snapshot(manager: ExtensionsManager, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a snapshot of ppe in our format, and any other state as it is."""
    waiting = next((e.given for e in manager.entries if isinstance(e.given, _SecondLoad)), None)
    if waiting is not None:
        waiting.snapshot = None  # The last state loaded is the one that holds.
    if not isinstance(state, Mapping):
        return state
    if "_start_iteration" not in state:
        rest = state.get("extensions", {}).get(_WAITING, {}).get("extension")
        if not rest:
            return state
        state = {part: state[part] for part in _LOADED} | rest
    if manager.stage == "new":
        if waiting is None:
            manager.extend(waiting := _SecondLoad(), _WAITING)
        waiting.snapshot = state
    elif manager.iters_per_epoch is None:
        raise ValueError(
            "A snapshot of ppe counts only iterations, and the data has no length to tell the "
            "epoch by. Give run() the train_len that the ppe script gave."
        )
    return _converted(manager, state)


def _converted(manager: ExtensionsManager, state: Mapping[str, Any]) -> schema.State:
    """Whatever ppe does not save is as in a new run."""
    iteration, length = state["_start_iteration"], manager.iters_per_epoch or 0
    epoch = iteration // length if length else 0
    objects = dict(state.get("state_objects", {}))
    scalers = [saved for saved in objects.values() if "_growth_tracker" in saved]
    return {
        "format": schema.FORMAT,
        "iteration": iteration,
        "epoch": epoch,
        "epoch_starts": [max(epoch - 1, 0) * length, epoch * length],
        "epoch_begun": iteration > epoch * length,
        "totals": {"sums": {"sample": 0, "token": 0}, "before": {}, "own": [0, 0]},
        "elapsed_time": 0.0,
        "started": iteration > 0,
        "stop": {"reason": None, "by": None, "limits": None},
        "models": {
            name: states.plain_keys(weights, manager.models.get(name))
            for name, weights in state["models"].items()
        },
        "optimizers": state["optimizers"],
        "optimizer_kinds": {},
        "loose_parameters": {},
        "gradients": {},
        "reused_gradients": {},
        "scaler": {"main": scalers[0]} if len(scalers) == 1 else {},
        "state_objects": objects,
        "extensions": _extensions(manager, state["extensions"]) if manager.stage != "new" else {},
        "reported": [],
        "config": {},
        "settings": {},
        "switched": {},
        "param_groups": {},
        "restructured": False,
        "accumulation": None,
        "final_observation": {},
        "world_size": manager.ranks.size,
        "data_size": manager.ranks.size,
        "process": 0,
        "ranks": {},
    }


class _SecondLoad(Extension):
    """Loads a snapshot again at the start, when the data and all extensions are known."""

    phase = "first"
    snapshot: Mapping[str, Any] | None = None

    def initialize(self, manager: Any) -> None:
        if self.snapshot is not None:
            manager.load_state_dict(
                self.snapshot, changed=manager.changed, in_place=manager.resumed_in_place
            )

    def state_dict(self) -> State:
        # A state taken before the start must not lose what has yet to be loaded.
        return {key: part for key, part in (self.snapshot or {}).items() if key not in _LOADED}


def _extensions(manager: ExtensionsManager, saved: Mapping[str, State]) -> State:
    """Return by entry the saved states that it can use, and name those that none can."""
    states, unused = {}, {name for name, state in saved.items() if state.get("extension")}
    for entry, name in _matches(manager, saved):
        extension = _extension_state(entry, saved[name].get("extension"))
        if extension is not None:
            unused.discard(name)
        trigger, triggers = getattr(entry.trigger, "function", None), []
        if isinstance(trigger, Trigger):
            if trigger.state_dict().keys() == saved[name].get("trigger", {}).keys():
                triggers = [[type(trigger).__name__, saved[name].get("trigger", {})]]
        states[entry.name] = {"extension": extension, "triggers": triggers}
    if unused:
        manager.say(f"No extension takes the snapshot's state of {', '.join(sorted(unused))}.")
    return states


def _matches(manager: ExtensionsManager, saved: Mapping[str, State]) -> Iterator[tuple[Entry, str]]:
    """Pair entries with the names that ppe gave them."""
    # ppe gives all functions one name, and calls every repeat of any name None_<n>.
    repeats = (name for name in saved if re.fullmatch(r"None_\d+", name))
    taken = set()
    for entry in sorted(manager.entries, key=lambda entry: entry.number):
        name: str | None = entry.name
        if name not in saved and (not _is_ours(entry) or isinstance(entry.given, LRScheduler)):
            name = getattr(entry.given, "default_name", None) or "_WrappedExtension"
            if name in taken:
                name = next(repeats, None)
                # Order is all there is to go by, so the state must look like the entry's own.
                theirs = saved[name].get("extension") if name else None
                if theirs and not _is_ours(entry):
                    name = name if set(entry.optional("state_dict") or ()) == set(theirs) else None
        if name is not None and name in saved:
            taken.add(name)
            yield entry, name


def _is_ours(entry: Entry) -> bool:
    """Return whether ppe could not have run an entry, and so has saved nothing of it."""
    owner = getattr(entry.extension, "__self__", entry.extension)
    needs_our_manager = entry.call is None or entry.phase != "main"
    return needs_our_manager or isinstance(owner, StockExtension | Evaluator)


def _extension_state(entry: Entry, saved: State | None) -> State | None:
    if not saved:
        return None
    if not isinstance(entry.given, LRScheduler):
        return None if _is_ours(entry) else saved
    own = entry.given.state_dict()
    if set(saved.get("scheduler", ())) != set(own["scheduler"]):
        return None
    # The saved scheduler and optimizer agree on their rates, so there is nothing to rescale.
    return own | {"scheduler": saved["scheduler"], "initial_lrs": []}
