"""The top-level keys of a run's state in older formats."""

from typing import Any

from torch import Tensor

ByName = dict[str, Any]


def from_format_1(state: ByName) -> ByName:
    """Add the keys that format 2 introduced."""
    ranks = {
        rank: {**own, "stop_request": own["stop_wish"], "gradients": _ppe_gradients(own)}
        for rank, own in state["ranks"].items()
    }
    return {
        "config": {},
        "totals": {"sums": {"sample": 0, "token": 0}, "before": {}, "own": [0, 0]},
        "optimizer_kinds": {},
        "loose_parameters": {},
        **state,
        "epoch_begun": state["iteration"] > state["epoch_starts"][1],
        "stop": {"by": None, **state["stop"]},
        "gradients": _ppe_gradients(state),
        "reused_gradients": {},
        "data_size": state["world_size"],
        "ranks": ranks,
        "extensions": {name: _lr_scheduler(own) for name, own in state["extensions"].items()},
    }


def from_format_2(state: ByName) -> ByName:
    """Add the keys that format 3 introduced."""
    added: ByName = {"param_groups": {}, "restructured": False, "accumulation": None}
    return added | {"final_observation": {}} | state


def _lr_scheduler(entry: Any) -> Any:
    """Complete the state of an entry if it is an `LRScheduler`, whatever its name."""
    saved = entry.get("extension")
    if not isinstance(saved, dict) or not saved.keys() >= {"kind", "scheduler", "initial_lrs"}:
        return entry
    return entry | {"extension": {"rest": {}, "time": 0, "basis": None, "latest": None} | saved}


def _ppe_gradients(part: ByName) -> dict[str, Tensor]:
    """Format 1 saved gradients only under a handler of ppe, as the state of an extension."""
    saved = part.get("extensions", {}).get("ppe_gradients", {}).get("extension") or {}
    return {
        f"{name}/{number}": gradient
        for name, gradients in saved.items()
        for number, gradient in enumerate(gradients)
        if gradient is not None
    }
