"""One connection to each bucket, shared by everything in the process."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from ppx_hooks._support.background import Outage, OutageError, retry
from ppx_hooks._support.console.messages import say
from ppx_hooks.storage import streams
from ppx_hooks.storage.lease import confirm_leases
from ppx_hooks.storage.remote.client import Client
from ppx_hooks.storage.remote.outbox import Outbox, outage_seconds

T = TypeVar("T")


class Bucket:
    """A bucket. Reads go through `read`, and changes are tasks of the `outbox`.

    Attributes:
        before_upload: Each of these is given the key of every upload, before that begins.
    """

    def __init__(self, scheme: str, name: str) -> None:
        self._address = scheme, name
        self.client = Client(scheme, name)
        self.outbox = Outbox(self.client.url)
        self.before_upload: list[Callable[[str], None]] = []

    def __reduce__(self) -> Any:
        return bucket_of, self._address

    def read(self, key: str, request: Callable[[str], T]) -> T:
        """Return ``request(key)``, once the changes at or under that key have been made."""
        if not self.outbox.is_own_thread():
            self.outbox.settle(key, _patience())
        return persist(lambda: request(key))

    def open(self, key: str, size: int) -> BinaryIO:
        """Open an object of that size for reading."""
        return streams.source(size, lambda *span: persist(lambda: self.client.read(key, *span)))

    # The outbox's tasks call the rest. Each makes one attempt.

    def _confirm(self, key: str) -> None:
        confirm_leases(f"{self.client.url}/{key}")
        self.outbox.confirm_wanted()  # Its run may have ended, and has no lease then.

    def upload(self, key: str, parts: Iterator[bytes], size: int) -> None:
        """Write an object of about `size`, if the lease still holds after its last part."""
        if not size:  # An upload needs at least one part.
            self._confirm(key)
            self.client.put(key, b"")
            return
        for note in list(self.before_upload):
            note(key)
        self.client.upload(key, parts, size, lambda: self._confirm(key))

    def delete(self, key: str) -> None:
        """Delete an object."""
        self._confirm(key)
        self.client.delete(key)

    def delete_tree(self, key: str) -> None:
        """Delete an object or a folder, the deepest first: Azure refuses a folder with content."""
        folders, objects = self.client.children(key)
        for folder in folders:
            self.delete_tree(folder)
        for name in [*objects, key]:
            self.delete(name)


def persist(request: Callable[[], T]) -> T:
    """Return what `request` gives, and try it again through a short outage."""

    def on_failure(outage: Outage) -> None:
        if outage.seconds > _patience():
            raise OutageError(
                f"{outage.error} Gave up after {_patience():g} s. Check the network, and the "
                "server's address if one is set."
            ) from None
        if outage.failures == 1:
            say(f"{outage.error} Trying again for up to {_patience():g} s.")

    return retry(request, on_failure)


def _patience() -> float:
    """Return the seconds of an outage that a caller who needs an answer sits through."""
    return min(outage_seconds(), 60)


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
    """Wait at exit for what the script has written after its run."""
    for (process, *_), bucket in list(_BUCKETS.items()):
        if process == os.getpid():
            try:
                bucket.outbox.wait()
            except Exception as error:
                say(f"Not everything was uploaded: {error}")
