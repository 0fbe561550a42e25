"""Where a run writes during a rehearsal: into a temporary folder, whatever its script says.

The folder is named in the environment, so that every process of the script sees it.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from ppx_hooks.storage.base import Location
from ppx_hooks.storage.urls import PathOrUrl, location

VARIABLE = "PPX_REHEARSAL"


def diversion() -> Location | None:
    """Return the folder of the rehearsal that this process is part of, if it is."""
    folder = os.environ.get(VARIABLE)
    return location(folder) if folder else None


def output(where: PathOrUrl, within: PathOrUrl | None = None) -> Location:
    """Return the `location` of something that the run writes."""
    place, folder = location(where, within), diversion()
    if folder is None or place.is_within(folder):
        return place
    # The whole path is mirrored, so that what lies within `out_dir` still does.
    return folder / "files" / str(place.resolve()).replace("://", "/").lstrip("/")


@contextlib.contextmanager
def temporary_folder() -> Iterator[Location]:
    """Give a new local folder that only this user can enter, and delete it afterwards."""
    with tempfile.TemporaryDirectory(prefix="ppx-", ignore_cleanup_errors=True) as name:
        yield location(name).resolve()
