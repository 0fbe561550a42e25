"""The worker behind checkpoints, uploads and trackers, and the order of changes to a bucket."""

import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppx_hooks._support.background import OutageError, Task, Worker
from ppx_hooks.storage.remote.outbox import Change, Outbox, is_under


def test_an_outage_is_retried_and_any_other_error_drops_what_waits():
    def flaky():
        done.append("tried")
        if len(done) < 3:
            raise OutageError

    worker, done, go = Worker("test", longest_pause=0.01), [], threading.Event()
    for run in (go.wait, flaky, lambda: 1 / 0, lambda: done.append("too late")):
        worker.add(Task(run))
    go.set()
    assert worker.join() and done == ["tried"] * 3
    with pytest.raises(ZeroDivisionError):
        worker.raise_failure()
    worker.raise_failure()


def test_a_task_that_is_not_due_runs_once_and_before_the_next_of_its_key():
    def later():
        done.append("later")

    worker, done = Worker("test"), []
    for _ in range(3):
        worker.add(Task(later, "a", due=time.monotonic() + 999))
    worker.add(Task(lambda: done.append("other"), "b"))
    worker.wait_for(lambda task: task.key == "b")
    worker.add(Task(lambda: done.append("now"), "a"))
    assert worker.join() and done == ["other", "later", "now"]


KEYS = st.sampled_from(["a", "b", "f/x", "f/y"])
CHANGES = st.tuples(st.just("write"), KEYS) | st.tuples(st.just("remove"), KEYS | st.just("f"))


@settings(max_examples=150)
@given(st.lists(CHANGES, max_size=10))
def test_changes_that_have_piled_up_leave_what_they_would_have_in_order(changes):
    def apply(store, number):
        kind, key = changes[number]
        for old in [old for old in store if is_under(old, key)]:
            del store[old]
        store |= {key: number} if kind == "write" else {}

    outbox, go = Outbox("s3://bucket"), threading.Event()
    store, expected = {"a": -1, "f/x": -1}, {"a": -1, "f/x": -1}
    outbox.add(Change(go.wait, "held"))
    for number, (kind, key) in enumerate(changes):
        outbox.add(Change(lambda number=number: apply(store, number), key, kind=kind))
        apply(expected, number)
    go.set()
    outbox.wait()
    assert store == expected
