"""Moving one object's bytes to and from a bucket."""

from collections.abc import Callable, Iterator

from ppx_hooks.storage.remote.buckets import Bucket
from ppx_hooks.storage.remote.client import PART_SIZE

_MOST_PARTS = 9000  # S3 allows 10,000, and a size may be an estimate.
_LEAST_READ, _MOST_READ = 1 << 16, 1 << 25


def part_size(total: int) -> int:
    """Return the size of the parts in which to upload about `total` bytes."""
    return max(PART_SIZE, total // _MOST_PARTS)


class Uploader:
    """Uploads objects for as long as `confirm`, which asks for the lease, does not raise."""

    def __init__(self, bucket: Bucket, confirm: Callable[[], None]) -> None:
        self._client, self._confirm = bucket.client, confirm
        self._unfinished: str | None = None

    def upload(self, key: str, parts: Iterator[bytes], size: int) -> None:
        """Make one attempt to write an object from `parts` of that `size`."""
        if self._unfinished is not None:  # The outage that broke it off also kept it from ending.
            self._confirm()
            self._client.abort_uploads(self._unfinished)
        first = next(parts, None)
        if first is None:
            self._confirm()
            self._client.put(key, b"")
            return

        def confirmed(part: bytes | None) -> Iterator[bytes]:
            while part is not None:
                yield part
                part = next(parts, None)
            self._confirm()

        self._unfinished, stream = key, confirmed(first)
        del first
        self._client.upload(key, stream, size)
        self._unfinished = None

    def delete(self, key: str) -> None:
        """Make one attempt to delete an object."""
        self._confirm()
        self._client.delete(key)


class Downloader:
    """Reads ranges of an object. It fetches further ahead the longer the reading is in order."""

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._size = bucket, key, size
        self._pieces: list[tuple[int, memoryview]] = []
        self._end, self._ahead = 0, _LEAST_READ

    def fill(self, position: int, view: memoryview) -> int:
        """Fill the start of `view` from `position`, and return with how many bytes."""
        if not self._pieces or not self._pieces[0][0] <= position < self._end:
            self._fetch(position, len(view))
        start, piece = next(item for item in reversed(self._pieces) if item[0] <= position)
        piece = piece[position - start :][: len(view)]
        view[: len(piece)] = piece
        return len(piece)

    def _fetch(self, position: int, wanted: int) -> None:
        is_in_order = 0 <= position - self._end < _LEAST_READ
        self._ahead = min(max(self._ahead * 2 if is_in_order else 0, wanted), _MOST_READ)
        end = min(position + max(self._ahead, _LEAST_READ), self._size)
        self._pieces, self._end = [], position
        client = self._bucket.client
        for piece in self._bucket.persist(lambda: client.read(self._key, position, end)):
            self._pieces.append((self._end, memoryview(piece)))
            self._end += len(piece)
