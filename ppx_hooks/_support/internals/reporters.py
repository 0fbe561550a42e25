"""The private stack of ppe's reporters, and the names that they give to models."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ppx_hooks._support.internals.ppe_core import reporting


def reporter_stack() -> list[Any]:
    """Return this thread's reporters. ``report`` gives its values to the last, if there is one.

    The public way in is a ``with`` block, and a hand-written loop has no block around the whole
    run in which a reporter could catch the reports between two iterations.
    """
    return reporting._get_reporters()


@contextlib.contextmanager
def reports_apart() -> Iterator[dict[str, Any]]:
    """Yield what the block reports, which reaches nothing else.

    The block gets one of ppe's own reporters, whose code any version of Dynamo can trace.
    """
    plain = reporting.Reporter()
    plain._observer_names = reporting.get_current_reporter()._observer_names
    with plain:
        yield plain.observation
