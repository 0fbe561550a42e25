"""The state of the Handler in format 2."""

from typing import Any

ByName = dict[str, Any]


def from_format_2(state: ByName) -> ByName:
    """Move the plans of what was compiled under a key of their own."""
    entry = state["extensions"].get("Handler")
    if not isinstance(entry, dict) or not entry.get("extension"):
        return state
    plans = {
        subject: {key: value for key, value in plan.items() if key != "has_seen_terms"}
        for subject, plan in entry["extension"].items()
    }
    upgraded = entry | {"extension": {"plans": plans}}
    return state | {"extensions": state["extensions"] | {"Handler": upgraded}}
