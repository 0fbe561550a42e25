"""Saved values: the codec, and the walk over a state."""
