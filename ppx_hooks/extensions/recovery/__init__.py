"""Runs that heal themselves: skipping, splitting, rolling back, and ending a hang."""
