"""Where another thread is. Python documents this function, though its name marks it as private."""

import sys
from types import FrameType


def frame_of(thread: int) -> FrameType | None:
    """Return the innermost frame of the thread with that identity, if it is alive."""
    return sys._current_frames().get(thread)
