"""Dividing the data among ranks, and keeping those in step."""
