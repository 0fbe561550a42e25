"""Ending a run that hangs, and naming a rank that is slow."""
