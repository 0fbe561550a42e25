"""What the state of a run holds, and how that of an earlier format becomes the current one."""

from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor

FORMAT = 2
ByName = dict[str, Any]


class Stop(TypedDict):
    """Why the run has stopped, which extension stopped it, and the limits that it had."""

    reason: str | None
    by: str | None
    limits: list[Any] | None


class RankState(TypedDict, total=False):
    """What each rank has of its own. The last four keys are only where they differ from rank 0."""

    random: ByName
    data: ByName | None
    windows: ByName
    stop_request: str | None
    unfinished: ByName | None
    buffers: ByName
    extensions: ByName
    state_objects: ByName
    gradients: dict[str, Tensor]


class State(TypedDict):
    """The state of a run. The manual describes each key."""

    format: int
    iteration: int
    epoch: int
    epoch_starts: list[int]
    epoch_begun: bool
    totals: ByName
    elapsed_time: float
    started: bool
    stop: Stop
    models: ByName
    optimizers: ByName
    optimizer_kinds: dict[str, str]
    loose_parameters: dict[str, Tensor]
    gradients: dict[str, Tensor]
    reused_gradients: dict[str, bool]
    scaler: ByName
    state_objects: ByName
    extensions: ByName
    reported: list[str]
    config: ByName
    settings: ByName
    switched: dict[str, bool]
    process: int
    world_size: int
    data_size: int
    ranks: dict[int, RankState]


def check_format(state: Any) -> None:
    """Refuse what is no state of a run, or one from a later release."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ValueError(
            "This is no checkpoint of a run: it has no format version. "
            "To load weights alone, use ppx_hooks.load_weights."
        )
    if state["format"] > FORMAT:
        raise ValueError(
            f"The checkpoint has format {state['format']}, and this release of ppx_hooks reads "
            f"up to format {FORMAT}. Upgrade ppx_hooks."
        )


def migrated(state: Any) -> State:
    """Return a decoded state in the current format."""
    return _from_format_1(state) if state["format"] == 1 else state  # type: ignore[no-any-return]


def _from_format_1(state: ByName) -> Any:
    ranks = {
        rank: {**own, "stop_request": own["stop_wish"], "gradients": _ppe_gradients(own)}
        for rank, own in state["ranks"].items()
    }
    return {
        "config": {},
        "optimizer_kinds": {},
        "loose_parameters": {},
        **state,
        "format": 2,
        "epoch_begun": state["iteration"] > state["epoch_starts"][1],
        "stop": {"by": None, **state["stop"]},
        "gradients": _ppe_gradients(state),
        "reused_gradients": {},
        "data_size": state["world_size"],
        "ranks": ranks,
    }


def _ppe_gradients(part: ByName) -> dict[str, Tensor]:
    """Format 1 saved gradients only under a handler of ppe, as the state of an extension."""
    saved = part.get("extensions", {}).get("ppe_gradients", {}).get("extension") or {}
    return {
        f"{name}/{number}": gradient
        for name, gradients in saved.items()
        for number, gradient in enumerate(gradients)
        if gradient is not None
    }
