"""The private steps that a stream of Hugging Face's `datasets` is made of."""

import sys
from typing import Any


def has_shuffle_buffer(stream: Any) -> bool:
    """Return whether `stream` is one of `datasets` after ``shuffle()``, whose state loses rows."""
    library = sys.modules.get("datasets.iterable_dataset")
    if library is None or not isinstance(stream, library.IterableDataset):
        return False
    steps = [stream._ex_iterable]
    for step in steps:
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
        steps += getattr(step, "ex_iterables", ())
    return any(isinstance(step, library.BufferShuffledExamplesIterable) for step in steps)
