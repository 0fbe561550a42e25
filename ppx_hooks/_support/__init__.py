"""Helpers that every layer may use. Nothing here knows of a run."""
