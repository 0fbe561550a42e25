"""Requests to one bucket. This is the only module that uses obstore and botocore."""

import concurrent.futures
import contextlib
import datetime
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ppx_hooks._support.console.messages import say
from ppx_hooks.storage.lease import Versioned
from ppx_hooks.storage.remote import errors

T = TypeVar("T")
PART_SIZE = 8 << 20
_PARTS_AT_ONCE = 6
_USED_IN: set[int] = set()  # Processes. A forked one inherits its parent's entry.
_INSIDE = threading.local()  # obstore cannot make a request from within one on the same thread.


def _seconds(number: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=number)


class Client:
    """Each method makes one attempt, with a few quick retries, and raises an `OSError`."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.scheme, self.url = scheme, f"{scheme}://{bucket}"
        self._bucket = bucket
        try:
            import obstore

            if scheme == "s3":
                import botocore.session  # noqa: F401
        except ImportError as error:
            raise ImportError(
                f"{self.url} needs the package {error.name}, which comes with the extra 'remote': "
                'run pip install ".[remote]" in the clone, or pip install obstore botocore.'
            ) from None
        self._obstore: Any = obstore
        self._stores: dict[bool, Any] = {}
        self._s3: Any = None
        self._s3_options: dict[str, Any] = {}
        self._connecting = threading.Lock()
        self._may_abort = scheme == "s3"

    def _store(self, urgent: bool = False) -> Any:
        """Return obstore's handle. A lease cannot wait for slow requests, so it has its own."""
        _USED_IN.add(os.getpid())
        if len(_USED_IN) > 1:  # obstore's threads are gone, and a request would hang for ever.
            raise RuntimeError(
                f"{self.url} cannot be reached from a process that was forked after its parent had "
                "used an object store. Start it with multiprocessing's 'spawn' method."
            )
        with self._connecting:
            if urgent not in self._stores:
                self._stores[urgent] = self._connect(urgent)
            return self._stores[urgent]

    def _connect(self, urgent: bool) -> Any:
        if self.scheme == "s3" and self._s3 is None:
            self._find_s3_settings()
        # The server's address is the user's choice, so one that starts with http:// is meant.
        client = {"allow_http": True, "timeout": _seconds(10 if urgent else 60)}
        backoff = {"init_backoff": _seconds(0.05), "max_backoff": _seconds(1)}
        retry = {"max_retries": 2 if urgent else 5, "retry_timeout": _seconds(10)}
        try:
            return self._obstore.store.from_url(
                self.url,
                client_options=client,
                retry_config=retry | {"backoff": backoff},
                **self._s3_options,
            )
        except self._obstore.exceptions.BaseError:
            pass  # Its text may quote the key that it could not read.
        raise errors.no_credentials(self.scheme, self.url)

    def _find_s3_settings(self) -> None:
        """Ask botocore, since obstore does not read profiles, ``~/.aws`` or single sign-on."""
        import botocore.config
        import botocore.exceptions
        import botocore.session

        config = botocore.config.Config(
            connect_timeout=5, read_timeout=15, retries={"total_max_attempts": 1}
        )
        try:
            session = botocore.session.Session()
            credentials = session.get_credentials()
            if credentials is None:
                raise errors.no_credentials("s3", self.url)
            credentials.get_frozen_credentials()
            region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
            s3 = session.create_client(
                "s3", region, endpoint_url=os.environ.get("AWS_ENDPOINT"), config=config
            )
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
            refusal = errors.no_credentials("s3", self.url)
            raise PermissionError(f"{refusal} botocore raised {type(error).__name__}.") from None

        def current_credentials() -> dict[str, Any]:
            frozen = credentials.get_frozen_credentials()
            return {
                "access_key_id": frozen.access_key,
                "secret_access_key": frozen.secret_key,
                "token": frozen.token,
                "expires_at": datetime.datetime.now(datetime.timezone.utc) + _seconds(600),
            }

        self._s3 = s3
        self._s3_options = {"credential_provider": current_credentials}
        self._s3_options |= {"region": region or "us-east-1", "endpoint": s3.meta.endpoint_url}

    def _request(self, key: str, send: Callable[[Any], T], urgent: bool = False) -> T:
        if getattr(_INSIDE, "request", False):  # An upload is asking for the lease.
            with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
                return other_thread.submit(self._request, key, send, urgent).result()
        store = self._store(urgent)
        try:
            _INSIDE.request = True
            return send(store)
        except (self._obstore.exceptions.BaseError, FileNotFoundError) as error:
            failure = errors.explain(error, self.scheme, f"{self.url}/{key}")
        finally:
            _INSIDE.request = False
        raise failure  # Outside the handler, so that no traceback shows the original.

    def head(self, key: str) -> dict[str, Any]:
        """Return an object's ``size`` and ``last_modified``."""
        return self._request(key, lambda store: store.head(key))  # type: ignore[no-any-return]

    def children(self, key: str) -> list[str]:
        """Return the keys of the objects and folders directly in a folder."""
        found = self._listing(key, lambda store: store.list_with_delimiter(key or None))
        return [*found["common_prefixes"], *(item["path"] for item in found["objects"])]

    def descendants(self, key: str) -> dict[str, int]:
        """Return the size of every object in a folder, at any depth."""
        found = self._listing(key, lambda store: store.list(key or None).collect())
        return {item["path"]: item["size"] for item in found}

    def _listing(self, key: str, send: Callable[[Any], Any]) -> Any:
        try:
            return self._request(key, send)
        except FileNotFoundError:  # A store answers with an empty list for an empty folder.
            raise OSError(f"{self.url}/{key} cannot be listed. Check the bucket's name.") from None

    def read(self, key: str, start: int, end: int) -> list[Any]:
        """Return a range of an object, as buffers that are fetched side by side."""
        starts = range(start, end, PART_SIZE // 2)
        ranges = {"starts": list(starts), "ends": [*starts[1:], end], "coalesce": 0}
        if len(starts) == 1:
            return [self._request(key, lambda store: store.get_range(key, start=start, end=end))]
        return list(self._request(key, lambda store: store.get_ranges(key, **ranges)))

    def upload(self, key: str, parts: Iterator[bytes], part_size: int) -> None:
        """Write an object. The upload begins before `parts` is read, and ends after it."""
        raised: list[BaseException] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from parts
            except Exception as error:  # obstore would wrap it in an error of its own.
                raised.append(error)
                raise

        options = {"chunk_size": part_size, "max_concurrency": _PARTS_AT_ONCE}
        try:
            self._request(key, lambda s: s.put(key, watched(), use_multipart=True, **options))
        except Exception as error:
            if raised:
                raise raised[0] from None
            if isinstance(error, FileNotFoundError):
                raise errors.OutageError(f"The upload of {self.url}/{key} was aborted.") from None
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
            return self._request(key, send, urgent=True)
        return None

    def put_if(self, key: str, expected: Versioned | None, content: bytes) -> Versioned | None:
        """Write a small object only if it is as `expected`. None expects no object."""
        refusals = self._obstore.exceptions

        def send(store: Any) -> Versioned | None:
            mode = "create" if expected is None else expected.version
            with contextlib.suppress(refusals.AlreadyExistsError, refusals.PreconditionError):
                return Versioned(content, _version(store.put(key, content, mode=mode)))
            return None

        return self._request(key, send, urgent=True)

    def abort_uploads(self, prefix: str) -> None:
        """Abort the uploads whose keys start with `prefix`. obstore has no call for that."""
        if not self._may_abort:
            return
        import botocore.exceptions

        self._store()
        try:
            # MinIO takes a prefix for a whole key, and so finds nothing under a folder.
            for upload in self._uploads(prefix) or self._uploads(""):
                if upload["Key"].startswith(prefix):
                    with contextlib.suppress(self._s3.exceptions.NoSuchUpload):
                        self._s3.abort_multipart_upload(
                            Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                        )
            return
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
            failure = errors.explain(error, self.scheme, f"{self.url}/{prefix}")
        if isinstance(failure, errors.OutageError):
            raise failure
        self._may_abort = False
        say(
            f"Abandoned uploads cannot be cleaned up. {failure} Allow s3:AbortMultipartUpload and "
            "s3:ListBucketMultipartUploads, or give the bucket a lifecycle rule."
        )

    def _uploads(self, prefix: str) -> list[dict[str, Any]]:
        pages = self._s3.get_paginator("list_multipart_uploads")
        found = pages.paginate(Bucket=self._bucket, Prefix=prefix).search("Uploads")
        return [upload for upload in found if upload is not None]


def _version(result: Any) -> dict[str, Any]:
    return {name: result[name] for name in ("e_tag", "version") if result.get(name) is not None}
