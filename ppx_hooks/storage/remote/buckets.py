"""One connection to each bucket, shared by everything in the process."""

import atexit
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ppx_hooks._support.console.messages import say
from ppx_hooks.storage.lease import seconds_from
from ppx_hooks.storage.remote.client import Client
from ppx_hooks.storage.remote.errors import OutageError
from ppx_hooks.storage.remote.outbox import Outbox, pause_after

T = TypeVar("T")


class Bucket:
    """A bucket's `client`, and the `outbox` through which all changes to it go."""

    def __init__(self, scheme: str, name: str) -> None:
        self.scheme, self.name = scheme, name
        self.client = Client(scheme, name)
        self.outbox = Outbox(self.client.url)

    def __reduce__(self) -> Any:
        return bucket_of, (self.scheme, self.name)

    @property
    def patience(self) -> float:
        """The seconds of an outage that a caller who needs an answer sits through."""
        return min(seconds_from("PPX_OUTAGE_SECONDS", 1800), 60)

    def persist(self, request: Callable[[], T]) -> T:
        """Return what `request` gives, and try it again through a short outage."""
        deadline = time.monotonic() + self.patience
        for failures in itertools.count():
            try:
                return request()
            except OutageError as error:
                if time.monotonic() > deadline:
                    raise OutageError(
                        f"{error} Gave up after {self.patience:g} s. Check the network, and the "
                        "server's address if one is set."
                    ) from None
                if not failures:
                    say(f"{error} Trying again for up to {self.patience:g} s.")
            time.sleep(pause_after(failures))
        raise AssertionError("unreachable")


_BUCKETS: dict[tuple[Any, ...], Bucket] = {}
_CREATING = threading.Lock()


def bucket_of(scheme: str, name: str) -> Bucket:
    """Return the connection for the credentials and the server that the environment names now."""
    prefixes = ("AWS_", "GOOGLE_", "AZURE_")
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(prefixes))
    key = os.getpid(), scheme, name, settings
    with _CREATING:
        if key not in _BUCKETS:
            _BUCKETS[key] = Bucket(scheme, name)
        return _BUCKETS[key]


@atexit.register
def _finish_uploads() -> None:
    """A script may write after its run has ended, and must not lose that by exiting."""
    for (process, *_), bucket in list(_BUCKETS.items()):
        if process == os.getpid():
            try:
                bucket.outbox.wait()
            except Exception as error:
                say(f"Not everything was uploaded: {error}")
