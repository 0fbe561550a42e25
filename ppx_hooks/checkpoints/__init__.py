"""Checkpoint files: their formats, their folder, and the writer that saves them."""
