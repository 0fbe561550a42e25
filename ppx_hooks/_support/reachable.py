"""Moved to `objects.walk`."""

from ppx_hooks._support.objects.walk import attributes_of, reachable

__all__ = ["attributes_of", "reachable"]
