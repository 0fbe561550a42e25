"""Requests to one bucket. This is the only module that uses obstore."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from ppx_hooks._support.background import OutageError
from ppx_hooks.storage.lease import Versioned
from ppx_hooks.storage.remote import errors

T = TypeVar("T")
_PART_SIZE = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000, and a size may be an estimate.
_PARTS_AT_ONCE = 6
#: By kind of request: the seconds of one try, obstore's own retries, and the seconds within which
#: it makes them. A lease cannot wait long. An upload starts all over if one part is given up.
_LIMITS = {
    "lease": (10, 2, 10),
    "usual": (60, 5, 10),
    "small upload": (60, 5, 240),
    "large upload": (60, 30, 240),
}
_BACKOFF = {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=1)}
_USED_IN: set[int] = set()  # Processes. A forked one inherits its parent's entry.


def part_size(total: int) -> int:
    """Return the size of the parts in which to upload about `total` bytes."""
    return max(_PART_SIZE, total // _MOST_PARTS)


class Client:
    """Each method makes one attempt, with a few quick retries, and raises an `OSError`."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.scheme, self.url, self._bucket = scheme, f"{scheme}://{bucket}", bucket
        try:
            self._obstore = importlib.import_module("obstore")
            if scheme == "s3":
                importlib.import_module("botocore")
        except ImportError as error:
            raise ImportError(
                f"{self.url} needs the package {error.name}, which comes with the extra 'remote': "
                'run pip install ".[remote]" in the clone, or pip install obstore botocore.'
            ) from None
        self._stores: dict[str, Any] = {}
        self._aws: Any = None
        self._connecting = threading.Lock()

    def _store(self, kind: str = "usual") -> Any:
        """Return obstore's handle for one kind of request."""
        _USED_IN.add(os.getpid())
        if len(_USED_IN) > 1:  # obstore's threads are gone, and a request would hang for ever.
            raise RuntimeError(
                f"{self.url} cannot be reached from a process that was forked after its parent had "
                "used an object store. Start it with multiprocessing's 'spawn' method."
            )
        with self._connecting:
            if kind not in self._stores:
                self._stores[kind] = self._connect(*_LIMITS[kind])
            return self._stores[kind]

    def _connect(self, timeout: int, retries: int, retry_seconds: int) -> Any:
        if self.scheme == "s3" and self._aws is None:
            from ppx_hooks.storage.remote.aws import Aws

            self._aws = Aws(self._bucket)
        # The server's address is the user's choice, so one that starts with http:// is meant.
        client = {"allow_http": True, "timeout": timedelta(seconds=timeout)}
        retry = {"max_retries": retries, "retry_timeout": timedelta(seconds=retry_seconds)}
        options = {"client_options": client, "retry_config": retry | {"backoff": _BACKOFF}}
        # The error's text may quote the key that obstore could not read.
        with contextlib.suppress(self._obstore.exceptions.BaseError):
            own = self._aws.options if self._aws else {}
            return self._obstore.store.from_url(self.url, **options, **own)
        raise errors.no_credentials(self.scheme, self.url)

    def _request(self, key: str, send: Callable[[Any], T], kind: str = "usual") -> T:
        store = self._store(kind)
        try:
            return send(store)
        except (self._obstore.exceptions.BaseError, FileNotFoundError) as error:
            failure = errors.explain(error, self.scheme, f"{self.url}/{key}")
        raise failure  # Outside the handler, so that no traceback shows the original.

    def head(self, key: str) -> dict[str, Any]:
        """Return an object's ``size`` and ``last_modified``."""
        return self._request(key, lambda store: store.head(key))  # type: ignore[no-any-return]

    def children(self, key: str) -> tuple[list[str], list[str]]:
        """Return the keys of the folders and of the objects directly in a folder."""
        found = self._listing(key, lambda store: store.list_with_delimiter(key or None))
        # Consoles and mounts make an empty object that stands for the folder itself.
        objects = [item["path"] for item in found["objects"] if item["path"] != key]
        return [folder for folder in found["common_prefixes"] if folder != key], objects

    def descendants(self, key: str) -> dict[str, int]:
        """Return the size of every object in a folder, at any depth."""
        found = self._listing(key, lambda store: store.list(key or None).collect())
        return {item["path"]: item["size"] for item in found}

    def _listing(self, key: str, send: Callable[[Any], Any]) -> Any:
        try:
            return self._request(key, send)
        except FileNotFoundError:  # A store answers with an empty list for an empty folder.
            raise OSError(f"{self.url}/{key} cannot be listed. Check the bucket's name.") from None

    def read(self, key: str, start: int, end: int) -> bytes:
        """Return a range of an object. The parts of a long one are fetched side by side."""
        starts = range(start, end, _PART_SIZE // 2)
        ranges = {"starts": list(starts), "ends": [*starts[1:], end], "coalesce": 0}
        return b"".join(self._request(key, lambda store: store.get_ranges(key, **ranges)))

    def upload(
        self, key: str, parts: Iterator[bytes], size: int, confirm: Callable[[], None]
    ) -> None:
        """Write an object of about `size`, unless `confirm` raises after the last part."""
        raised: list[BaseException] = []  # obstore would wrap these in an error of its own.

        def confirm_or_note() -> None:
            try:
                confirm()
            except Exception as error:
                raised.append(error)

        def watched() -> Iterator[bytes]:
            try:
                yield from parts
                # obstore cannot make a request from within one on the same thread. A pool's
                # thread would not do, since no pool takes work while Python exits.
                (thread := threading.Thread(target=confirm_or_note)).start()
                thread.join()
            except Exception as error:
                raised.append(error)
            if raised:
                raise raised[0]

        options = {"chunk_size": part_size(size), "max_concurrency": _PARTS_AT_ONCE}
        # A small file is quickly sent again, and tells of an outage sooner if it is given up early.
        kind = "large upload" if size > _PART_SIZE else "small upload"
        try:
            self._request(key, lambda s: s.put(key, watched(), use_multipart=True, **options), kind)
        except Exception as error:
            if raised:
                raise raised[0] from None
            if isinstance(error, FileNotFoundError):
                raise OutageError(f"The upload of {self.url}/{key} was aborted.") from None
            raise

    def put(self, key: str, content: bytes) -> None:
        """Write a small object in one request."""
        self._request(key, lambda store: store.put(key, content, use_multipart=False))

    def copy(self, key: str, target: str) -> None:
        """Copy an object within the store."""
        self._request(key, lambda store: store.copy(key, target))

    def delete(self, key: str) -> None:
        """Delete an object, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            self._request(key, lambda store: store.delete(key))

    def get_versioned(self, key: str) -> Versioned | None:
        """Return a small object with its version, or None if there is none."""

        def send(store: Any) -> Versioned:
            result = store.get(key)
            version = _version(result.meta)
            return Versioned(bytes(result.bytes()), version)

        with contextlib.suppress(FileNotFoundError):
            return self._request(key, send, "lease")
        return None

    def put_if(self, key: str, expected: Versioned | None, content: bytes) -> Versioned | None:
        """Write a small object only if it is as `expected`. None expects no object."""
        refusals = self._obstore.exceptions

        def send(store: Any) -> Versioned | None:
            mode = "create" if expected is None else expected.version
            with contextlib.suppress(refusals.AlreadyExistsError, refusals.PreconditionError):
                return Versioned(content, _version(store.put(key, content, mode=mode)))
            return None

        return self._request(key, send, "lease")

    def abort_uploads(self, prefix: str, keys: Collection[str]) -> None:
        """On S3, abort the unfinished uploads to these keys, which all start with `prefix`."""
        self._store()
        if self._aws is not None:
            self._aws.abort_uploads(prefix, keys)


def _version(result: Any) -> dict[str, Any]:
    return {name: result[name] for name in ("e_tag", "version") if result.get(name) is not None}
