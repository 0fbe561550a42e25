"""The states of stock extensions and triggers in older formats.

A script chooses the names of its entries, so a state is known by its exact keys.
"""

from typing import Any

ByName = dict[str, Any]

# By the keys of a state in format 1, what format 2 adds: to Throughput and EarlyStopping.
_ADDED: dict[frozenset[str], ByName] = {
    frozenset({"items", "seconds"}): {"work": 0.0},
    frozenset({"watched", "best", "waited", "reason"}): {"latest": None, "basis": None},
}


def from_format_1(state: ByName) -> ByName:
    """Add the keys that format 2 introduced, to the run's entries and to each rank's own."""
    ranks = {rank: _with_new_keys(own) for rank, own in state["ranks"].items()}
    return {**_with_new_keys(state), "ranks": ranks}


def _with_new_keys(part: ByName) -> ByName:
    entries = {
        name: {
            "extension": _extension(entry["extension"]),
            "triggers": [_trigger(*trigger) for trigger in entry["triggers"]],
        }
        for name, entry in part.get("extensions", {}).items()
    }
    return {**part, "extensions": entries}


def _extension(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    if state and all(_is_average(own) for own in state.values()):
        # An EMA averaged every buffer, and kept no samples by which to judge them.
        return {
            model: {**own, "observed": dict.fromkeys(own["values"], True)}
            for model, own in state.items()
        }
    added = _ADDED.get(frozenset(state))
    return state if added is None else state | added


def _is_average(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() == {"updates", "values"}


def _trigger(kind: str, state: Any) -> list[Any]:
    is_ours = kind in ("MinValueTrigger", "MaxValueTrigger") and state.keys() == {"key", "best"}
    return [kind, {**state, "basis": None} if is_ours else state]
