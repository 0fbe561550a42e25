"""Batches, and a run's place in its data."""
