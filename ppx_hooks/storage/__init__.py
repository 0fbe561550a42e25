"""A run's folder, on a disk or in an object store. All access to files goes through here."""

from ppx_hooks.storage.base import Journal, Location, Lock
from ppx_hooks.storage.diversion import output
from ppx_hooks.storage.names import file_name
from ppx_hooks.storage.urls import PathOrUrl, location

__all__ = ["Journal", "Location", "Lock", "PathOrUrl", "file_name", "location", "output"]
