"""Means of what a run reports."""
