"""The private stack of ppe's reporters."""

from typing import Any

from ppx_hooks._support.internals.ppe_core import reporting


def reporter_stack() -> list[Any]:
    """Return this thread's reporters. ``report`` gives its values to the last, if there is one.

    The public way in is a ``with`` block, and a hand-written loop has no block around the whole
    run in which a reporter could catch the reports between two iterations.
    """
    return reporting._get_reporters()
