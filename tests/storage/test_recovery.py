"""Recover in an object store."""

from tests.recovery.runs import Run, without
from tests.support import assert_same

STEADY = {"dropout": 0}


def test_a_run_in_a_bucket_rolls_back_and_keeps_its_events(s3):
    run = Run(s3.run, {25: "poison"}, batches=45, model=STEADY).run()
    assert_same(run.learned(), without(range(16, 42), batches=45, model=STEADY).learned())
    assert b'"rollback"' in s3.read("run/events.jsonl")
    assert {"checkpoints/iter_30.pt.old1", "log.jsonl.old1"} < s3.names()
