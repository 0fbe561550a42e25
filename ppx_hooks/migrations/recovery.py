"""The state of `Recover` in format 2."""

from typing import Any

from ppx_hooks._support.console.secrets import masked

ByName = dict[str, Any]

_RECORD = ("sizes", "kept_at", "refused_at", "troubles", "in_a_row", "totals")
_PLAN = ("floor", "furthest", "checked", "returns", "going_back", "halt")
_FINDING = ("kind", "text", "rank", "is_in_data", "values")


def from_format_2(state: ByName) -> ByName:
    """Keep what `Recover` has decided, and drop the statistics and trials that it judged by.

    It learns the usual loss anew, and copies the weights before the next update.
    """
    extensions = dict(state["extensions"])
    for name, entry in state["extensions"].items():
        own = entry.get("extension") if isinstance(entry, dict) else None
        if isinstance(own, dict) and own.keys() == {"record", "plan"} and "excuses" in own["plan"]:
            record: ByName = {key: own["record"][key] for key in _RECORD} | {"histories": {}}
            plan = _plan(own["plan"])
            # This may quote a loader's error, which format 2 stored as it was.
            plan["halt"] = plan["halt"] and (plan["halt"][0], masked(plan["halt"][1]))
            upgraded = {"record": record, "plan": plan, "older": None}
            extensions[name] = entry | {"extension": upgraded}
    return state | {"extensions": extensions}


def _plan(old: ByName) -> ByName:
    # Format 2 does not tell whether the run could have gone on, so these are never withdrawn.
    rollbacks = [
        {key: each[key] for key in ("first", "since", "last", "cause")} | {"is_finite": False}
        for each in old["rollbacks"]
    ]
    undone = {at: {key: each[key] for key in _FINDING} for at, each in old["undone"].items()}
    return {key: old[key] for key in _PLAN} | {"rollbacks": rollbacks, "undone": undone}
