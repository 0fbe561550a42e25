"""Runs that heal themselves: skipping, splitting and rolling back."""
