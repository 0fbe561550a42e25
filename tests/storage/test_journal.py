"""A growing file in a bucket, whose requests may fail before or after they take effect."""

import contextlib
import io
import itertools
import types
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from ppx_hooks._support.background import OutageError
from ppx_hooks.storage import location
from ppx_hooks.storage.remote import journal


class FlakyBucket:
    """Objects in a dict. Each change meets the next of the `faults`, and is followed by `check`."""

    def __init__(self, objects, faults=(), check=lambda: None):
        self.objects, self.faults, self.check, self.client = objects, list(faults), check, self
        self.outbox = types.SimpleNamespace(add=self.attempt, raise_failure=lambda: None)
        self.has_failed = False

    def attempt(self, change):
        if not change.due:
            self.has_failed = True
            with contextlib.suppress(OutageError):
                change.run()
                self.has_failed = False

    def change(self, apply):
        fault = self.faults.pop() if self.faults else None
        if fault != "request lost":
            apply()
            self.check()
        if fault:
            raise OutageError

    def upload(self, key, parts, size):
        self.change(lambda: self.objects.update({key: b"".join(parts)}))

    def delete(self, key):
        self.change(lambda: self.objects.pop(key, None))

    def read(self, key, request):
        return request(key)

    def open(self, key, size):
        return io.BytesIO(self.objects[key])

    def head(self, key):
        if key not in self.objects:
            raise FileNotFoundError
        return {"size": len(self.objects[key])}

    def descendants(self, key):
        return {name: len(data) for name, data in self.objects.items() if name.startswith(key)}


@given(
    st.lists(st.integers(-30, 20) | st.integers(1, 4), min_size=10, max_size=30),
    st.lists(st.sampled_from([None, None, "request lost", "answer lost"]), min_size=20),
)
def test_a_crash_after_any_request_leaves_all_that_was_stored_and_no_mix_of_versions(steps, faults):
    def check():
        found = journal.ObjectJournal(FlakyBucket(objects), "log").open().read()
        assert found.startswith(versions[-1][:stored])
        assert any(version.startswith(found) for version in versions)

    objects, versions, stored, counter = {}, [b""], 0, itertools.cycle(range(251))
    bucket = FlakyBucket(objects, faults, check)
    log = journal.ObjectJournal(bucket, "log")
    with mock.patch.multiple(journal, _SMALL=8, _FAN_IN=3):
        for step in [100, *steps]:
            if step > 0:
                versions.append(versions[-1] + bytes(itertools.islice(counter, step)))
                log.append(versions[-1][-step:])
                log.sync()
            else:
                versions.append(versions[-1][: max(log.size + step, 0)])
                stored = min(stored, len(versions[-1]))
                log.rewind(len(versions[-1]))
            stored = stored if bucket.has_failed else log.size
            check()
        bucket.faults.clear()
        log.close()
    assert objects == {"log": versions[-1]}


def test_a_reader_starts_again_if_the_live_run_merges_what_it_has_listed(s3):
    def merge(request):
        if request.method == "GET" and ".tail/" in request.key:
            s3.write("run/log", b"first second")
            s3.client.delete_object(Bucket=s3.name, Key=request.key)

    s3.write("run/log", b"first ")
    s3.write(f"run/.log.tail/{6:016}", b"second")
    s3.proxy.fault = merge
    assert location(f"{s3.run}/log").journal().open().read() == b"first second"
