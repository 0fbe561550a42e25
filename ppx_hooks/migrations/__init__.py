"""All that knows an older checkpoint format. It is imported when an old file is met.

Each module serves one subject. Its ``from_format_N`` takes the decoded state of a whole run, and
returns it with that subject's part as format N + 1 has it.
"""

from collections.abc import Callable
from typing import Any

from ppx_hooks.migrations import extensions, handler, places, recovery, run

State = dict[str, Any]

#: By format, the steps that lead to the next one.
_STEPS: dict[int, list[Callable[[State], State]]] = {
    1: [
        run.from_format_1,
        extensions.from_format_1,
        places.from_format_1,
    ],
    2: [
        handler.from_format_2,
        places.from_format_2,
        recovery.from_format_2,
        run.from_format_2,
    ],
}


def upgraded(state: State) -> State:
    """Return the decoded state of a run in the current format."""
    while (version := state["format"]) in _STEPS:
        for step in _STEPS[version]:
            state = step(state)
        state = {**state, "format": version + 1}
    return state
