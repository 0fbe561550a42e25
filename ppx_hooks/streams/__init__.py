"""Steps of a data stream that hold rows back, and save those rows with their state."""

from ppx_hooks.streams.pack import Pack
from ppx_hooks.streams.shuffle import Shuffle

__all__ = ["Pack", "Shuffle"]
