"""Fewer garbage collections while many lasting objects are made."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN = 200_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Collect less often in a block, such as a compile. Each full pass visits all of torch."""
    before = gc.get_threshold()
    if before[0]:  # With 0, the script has turned collection off.
        gc.set_threshold(max(before[0], _OBJECTS_BETWEEN))
    try:
        yield
    finally:
        gc.set_threshold(*before)
