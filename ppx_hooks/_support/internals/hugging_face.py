"""The private parts of the streams of Hugging Face's `datasets`.

The library is slow to import. If a stream of its own exists, it has been imported already.
"""

import sys
from collections.abc import Iterable
from typing import Any

#: The key under which the state of a stream has its place.
PLACE = "examples_iterable"
#: The steps that give the same rows whether a stream is divided before them or after them.
ROW_BY_ROW = frozenset(
    {
        "ArrowExamplesIterable",
        "BufferShuffledExamplesIterable",
        "CyclingMultiSourcesExamplesIterable",
        "ExamplesIterable",
        "FilteredExamplesIterable",
        "FormattedExamplesIterable",
        "InterleavedShardsExamplesIterable",
        "MappedExamplesIterable",
        "RandomlyCyclingMultiSourcesExamplesIterable",
        "RebatchedArrowExamplesIterable",
        "RepeatExamplesIterable",
        "SelectColumnsIterable",
        "ShuffledDataSourcesArrowExamplesIterable",
        "ShuffledDataSourcesExamplesIterable",
        "VerticallyConcatenatedMultiSourcesExamplesIterable",
    }
)


def is_stream(thing: Any) -> bool:
    """Return whether `thing` is an ``IterableDataset`` of that library."""
    return isinstance(thing, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def steps_of(stream: Any) -> list[Any]:
    """List the steps of a stream, from its last to its sources."""
    steps = [stream._ex_iterable]
    for step in steps:
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
        steps += getattr(step, "ex_iterables", ())
    return steps


def sources_of(stream: Any) -> list[Any]:
    """List what the sources of a stream have been given, such as their lists of files."""
    return [value for step in steps_of(stream) for value in getattr(step, "kwargs", {}).values()]


def functions_of(stream: Any) -> list[Any]:
    """List the functions that ``map`` and ``filter`` have been given."""
    return [step.function for step in steps_of(stream) if hasattr(step, "function")]


def has_shuffle_buffer(stream: Any) -> bool:
    """Return whether `stream` is one of `datasets` after ``shuffle()``, whose state loses rows."""
    steps = steps_of(stream) if is_stream(stream) else ()
    return any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in steps)


def goes_row_by_row(stream: Any) -> bool:
    """Return whether no step of a stream depends on a row's place in it, as ``skip`` does."""
    return stream._distributed is None and all(
        type(step).__name__ in ROW_BY_ROW and not getattr(step, "with_indices", False)
        for step in steps_of(stream)
    )


def forget_loaded_states(parts: Iterable[Any]) -> None:
    """Have the streams among `parts` begin their next pass from the top.

    After ``load_state_dict``, such a stream begins every pass of that epoch at the loaded place.
    """
    for part in filter(is_stream, parts):
        vars(part)["_starting_state_dict"] = None
