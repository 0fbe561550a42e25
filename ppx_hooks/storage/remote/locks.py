"""The lease on a folder of an object store."""

import contextlib
import uuid

from ppx_hooks.storage.base import Location
from ppx_hooks.storage.lease import Lease, Versioned
from ppx_hooks.storage.remote.buckets import Bucket


class BucketLock:
    """Holds the lease whose file is `key`, or with `follow` relies on rank 0's.

    Every upload asks for the lease after it has begun and before it completes, and a new holder
    aborts the uploads that have begun. So however long a run is paused, and wherever, it cannot
    commit after another has taken over.
    """

    def __init__(self, bucket: Bucket, file: Location, key: str, follow: bool = False) -> None:
        self._bucket, self._is_held, self._follows = bucket, True, follow
        self._prefix = key.removesuffix(file.name)
        lease_file = _LeaseObject(bucket, key)
        self._lease = Lease(file, lease_file)
        if follow:
            bucket.persist(self._lease.follow)
        else:
            bucket.persist(lease_file.check_conditional_writes)
            bucket.persist(self._lease.acquire)
            try:
                bucket.persist(lambda: bucket.client.abort_uploads(self._prefix))
            except BaseException:
                self._lease.release()
                raise
        bucket.outbox.runs += 1

    def release(self) -> None:
        """Finish the uploads, and let other runs in."""
        if self._is_held:
            self._is_held = False
            try:
                with contextlib.suppress(InterruptedError):  # The user has asked for that.
                    self._bucket.outbox.wait()
                    if not self._follows:
                        self._abort_orphans()
            finally:
                self._bucket.outbox.leave()
                self._lease.release()

    def _abort_orphans(self) -> None:
        """A request that begins an upload leaves one behind if its answer is lost."""

        def abort() -> None:
            self._lease.confirm()
            self._bucket.client.abort_uploads(self._prefix)

        with contextlib.suppress(OSError):  # What is left goes at the next run's start.
            self._bucket.persist(abort)


class _LeaseObject:
    """A lease's file, which is changed only by conditional writes."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._client, self._key, self._probe = bucket.client, key, f"{key}.probe"

    def check_conditional_writes(self) -> None:
        """Refuse a server that ignores the conditions. This also proves the credentials."""
        client, probe = self._client, self._probe
        client.children(self._key)  # Only a listing tells a missing bucket from a missing file.
        client.put(probe, uuid.uuid4().bytes)
        stale = Versioned(b"", {"e_tag": '"0"', "version": "1"})
        if client.put_if(probe, None, b"") or client.put_if(probe, stale, b""):
            raise OSError(
                f"The server of {client.url} ignores conditional writes, so two runs could "
                "overwrite each other there. Upgrade it, or use a local out_dir."
            )

    def read(self) -> Versioned | None:
        return self._client.get_versioned(self._key)

    def swap(self, expected: Versioned | None, content: bytes) -> Versioned | None:
        return self._client.put_if(self._key, expected, content)

    def age(self) -> float:
        # The probe was written a moment ago, so it tells the server's time to a second.
        now, then = (self._client.head(key)["last_modified"] for key in (self._probe, self._key))
        return max(float((now - then).total_seconds()) - 1, 0)

    def clear(self, expected: Versioned) -> None:
        self.swap(expected, b"{}")  # A deletion cannot be made conditional.
