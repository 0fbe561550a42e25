"""What the state of a run holds."""

from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor

FORMAT = 3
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
    switched: ByName
    param_groups: ByName
    restructured: bool
    accumulation: list[int] | None
    final_observation: ByName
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
    if state["format"] < FORMAT:
        from ppx_hooks import migrations

        state = migrations.upgraded(state)
    return state  # type: ignore[no-any-return]
