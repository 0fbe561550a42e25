"""The lease on a folder of an object store."""

import contextlib
import uuid

from ppx_hooks.storage.base import Location
from ppx_hooks.storage.lease import Lease, LeaseLostError, Versioned
from ppx_hooks.storage.remote.buckets import Bucket, persist


class BucketLease(Lease):
    """Holds the lease whose file is `key` by conditional writes, or `follows` that of rank 0.

    However long a run is paused, and wherever, it cannot commit after another has taken over:
    every upload asks for the lease just before it completes, and a new holder aborts the uploads
    that have begun. Other programs may upload to the folder too, so each process of a run names its
    current upload in a file in ``<key>.uploads/``, and only those are aborted.
    """

    def __init__(self, bucket: Bucket, file: Location, key: str, follows: bool) -> None:
        super().__init__(file)
        self._bucket, self._client, self._follows = bucket, bucket.client, follows
        self._key, self._prefix = key, key.removesuffix(file.name)
        self._own_note = f"{key}.uploads/{uuid.uuid4().hex}"
        self._noted: str | None = None
        self._uploaded: set[str] = set()
        if follows:
            persist(self.follow)
        else:
            persist(self._check_abilities)
            persist(self.acquire)
            try:
                persist(self._abort_earlier_uploads)
            except BaseException:
                super().release()
                raise
        bucket.outbox.runs += 1
        bucket.before_upload.append(self._note_upload)

    def _check_abilities(self) -> None:
        """Try each kind of request that a run needs, before any work depends on it."""
        client, probe = self._client, f"{self._key}.probe"
        client.children(self._key)  # Only a listing tells a missing bucket from a missing file.
        client.put(probe, uuid.uuid4().bytes)
        stale = Versioned(b"", {"e_tag": '"0"', "version": "1"})
        if client.put_if(probe, None, b"") or client.put_if(probe, stale, b""):
            raise OSError(
                f"The server of {client.url} ignores conditional writes, so two runs could "
                "overwrite each other there. Upgrade it, or use a local out_dir."
            )
        try:
            client.delete(f"{self._key}.absent")
        except PermissionError as error:
            raise PermissionError(
                f"The run may write to {client.url}, but not delete there. It must, to replace old "
                f"checkpoints and parts of logs. On S3, allow s3:DeleteObject. {error}"
            ) from None

    def _read(self) -> Versioned | None:
        return self._client.get_versioned(self._key)

    def _swap(self, expected: Versioned | None, content: bytes) -> Versioned | None:
        return self._client.put_if(self._key, expected, content)

    def _age(self) -> float:
        # The probe was written a moment ago, so it tells the server's time to a second.
        now, then = (self._client.head(self._key + end)["last_modified"] for end in (".probe", ""))
        return max(float((now - then).total_seconds()) - 1, 0)

    def _clear(self, expected: Versioned) -> None:
        self._swap(expected, b"{}")  # A deletion cannot be made conditional.

    def _note_upload(self, key: str) -> None:
        if self._client.scheme != "s3" or not key.startswith(self._prefix):
            return
        if self._noted and self._bucket.outbox.outage:  # That may have broken off the last upload.
            self.confirm()
            self._client.abort_uploads(self._noted, [self._noted])
        if key != self._noted:
            self._uploaded.add(key)
            self._noted = None  # If the answer is lost, the note may name either key.
            self._client.put(self._own_note, key.encode())
            self._noted = key

    def _abort_earlier_uploads(self) -> None:
        notes = list(self._client.descendants(f"{self._key}.uploads"))
        found = filter(None, map(self._client.get_versioned, notes))
        keys = {note.content.decode(errors="replace") for note in found}
        self._client.abort_uploads(self._prefix, {k for k in keys if k.startswith(self._prefix)})
        for note in notes:
            self._client.delete(note)

    def _abort_own_uploads(self) -> None:
        """Abort the multipart uploads that were begun by requests whose answers were lost."""
        if self._uploaded:
            # Without the lease, which rank 0 may have given up by now, the keys are the next run's.
            if not self._follows and self.is_valid():
                self._client.abort_uploads(self._prefix, self._uploaded)
            self._client.delete(self._own_note)

    def release(self) -> None:
        """Finish the uploads, and let other runs in."""
        if self._released.is_set():
            return
        try:
            with contextlib.suppress(InterruptedError):  # The user has cancelled the uploads.
                self._bucket.outbox.wait()
                with contextlib.suppress(OSError):  # The next run's start does what it can.
                    persist(self._abort_own_uploads)
        except LeaseLostError:
            with contextlib.suppress(OSError):
                self._client.delete(self._own_note)
            raise
        finally:
            self._bucket.before_upload.remove(self._note_upload)
            self._bucket.outbox.leave()
            super().release()
