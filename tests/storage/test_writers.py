"""One writer to a folder: real processes that are refused, killed and paused."""

import concurrent.futures
import contextlib
import errno
import fcntl
import io
import json
import multiprocessing
import os
import shutil
import signal
import stat
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.storage import location
from tests.ranks import on_ranks
from tests.runs.parts import until
from tests.storage import job
from tests.support import assert_same, idle_trainer, weights


@contextlib.contextmanager
def held_in_its_second_upload(s3, lease_seconds):
    """Start a run, and keep the request that would complete its second checkpoint in the proxy."""
    arrived, go_on = threading.Event(), threading.Event()

    def hold(request):
        if request.completes_upload and "iter_8" in request.key and not arrived.is_set():
            arrived.set()
            go_on.wait()

    s3.proxy.fault = hold
    options = {"check": False, "PPX_LEASE_SECONDS": str(lease_seconds)}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        ended = pool.submit(on_ranks, 1, job.__file__, s3.run, **options)
        until(lambda: arrived.is_set() or ended.done())
        assert arrived.is_set(), ended.result().stderr
        child = psutil.Process(json.loads(s3.read("run/.lock"))["pid"])
        try:
            yield child, go_on, ended
        finally:
            go_on.set()
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def test_only_the_runs_own_uploads_are_aborted_also_where_a_prefix_finds_none(s3):
    others = ["run/dataset.tar", "run/log.jsonl.gz", "run/sub/checkpoints/iter_1.pt", "run2/file"]
    for key in ("run/killed", *others):
        s3.client.create_multipart_upload(Bucket=s3.name, Key=key)
    s3.write("run/.lock.uploads/of-a-killed-run", b"run/killed")

    def as_minio(request):
        if "uploads" in request.query and request.query.get("prefix"):
            request.path = request.path.replace("prefix=", "prefix=none")

    s3.proxy.fault = as_minio
    lock = location(s3.run).lock()
    assert sorted(s3.uploads()) == others
    location(f"{s3.run}/log.jsonl").write_bytes(b"rows")
    s3.client.create_multipart_upload(Bucket=s3.name, Key="run/log.jsonl")  # Its answer was lost.
    lock.release()
    assert (sorted(s3.uploads()), s3.names()) == (others, {".lock", ".lock.probe", "log.jsonl"})


def test_a_live_run_is_refused_and_a_killed_one_is_cleaned_up_after(s3):
    with held_in_its_second_upload(s3, 6) as (child, _, ended):
        with pytest.raises(RuntimeError, match=rf"Another live run .*process {child.pid}"):
            job.train(s3.run, 12)
        child.kill()
        ended.result()
        assert s3.uploads() == ["run/checkpoints/iter_8.pt"]
        assert s3.names("run/checkpoints/") == {"iter_4.pt"}
        resumed = job.train(s3.run, 12)
    assert_same(weights(resumed), weights(job.train("straight", 12)))
    assert (s3.uploads(), s3.names("run/checkpoints/")) == ([], {"iter_12.pt"})
    rows = [json.loads(line) for line in s3.read("run/log.jsonl").splitlines()]
    assert [row["iteration"] for row in rows] == list(range(1, 13))


def test_a_run_that_was_paused_past_its_lease_changes_nothing(s3, capsys):
    def hold_a_renewal(request):
        if request.method == "PUT" and request.key == "run/.lock" and not held.is_set():
            held.set()
            go_on.wait()

    held = threading.Event()
    with held_in_its_second_upload(s3, 1.5) as (child, go_on, ended):
        # A renewal that was on its way at the pause would tell the next run that this one lives.
        s3.proxy.fault = hold_a_renewal
        until(held.is_set)
        child.send_signal(signal.SIGSTOP)  # It has checked its lease, and is about to commit.
        job.train(s3.run, 6)
        before = {key: s3.read(f"run/{key}") for key in s3.names()}
        go_on.set()
        child.send_signal(signal.SIGCONT)
        assert "Another run has taken over" in ended.result(100).stderr
    assert "at iteration 4" in capsys.readouterr().err
    assert {key: s3.read(f"run/{key}") for key in s3.names()} == before


def foreign_holder(seconds):
    holder = {"id": "x", "host": "elsewhere", "machine": "other", "pid": 1, "seconds": seconds}
    return json.dumps(holder).encode()


def test_a_lost_lease_bars_every_change(s3):
    folder = location(s3.run)
    (folder / "file").write_bytes(b"old")
    changes = [
        lambda: (folder / "file").write_bytes(b"new"),
        lambda: (folder / "file").write_bytes(b""),
        lambda: (folder / "file").remove(),
        lambda: (folder / "file").set_aside(),
        lambda: (folder / "file").journal().append(b"more"),
    ]
    for change in changes:
        lock = folder.lock()
        s3.write("run/.lock", foreign_holder(0.01))
        with pytest.raises(RuntimeError, match="taken over"), contextlib.ExitStack() as stack:
            stack.callback(lock.release)
            change()
        assert (s3.read("run/file"), s3.read("run/.lock")) == (b"old", foreign_holder(0.01))
        assert s3.names() == {"file", ".lock", ".lock.probe"}


def test_sharded_checkpoints_need_no_shared_disk_and_outlast_one_ranks_outage(s3):
    def fault(request):
        if request.key.startswith("straight/") and "/1.bin" in request.key and outage.exists():
            return 503

    (outage := Path("outage").resolve()).touch()
    s3.proxy.fault = fault
    assert "No checkpoint at iteration 4" in on_ranks(2, job.__file__, s3.url).stderr
    assert {key.partition("/")[0] for key in s3.names("straight/checkpoints/")} == {
        "iter_2.pt",
        "iter_6.pt",
    }
    resumed, straight = torch.load("result0.pt")
    assert_same(resumed, straight)
    assert_same(ppx.load_checkpoint(s3.run)["models"], straight)
    files = ["state.pt", "0.bin", "1.bin"]
    assert sorted(key.rpartition("/")[2] for key in s3.names("run/checkpoints/")) == sorted(
        files * 2
    )
    assert "iter_4.pt/shards.1/0.bin" in s3.names("run/checkpoints/")  # It was saved twice.
    assert ppx.load_checkpoint(f"{s3.run}/best")["iteration"] in (3, 6)
    assert torch.load(io.BytesIO(s3.read("run/checkpoints/iter_6.pt/state.pt")))["seals"]


# Local folders.


def second_run_gets():
    """Try the lock from another process."""

    def attempt():
        try:
            location("result").lock().release()
        except RuntimeError as error:
            sys.exit(3 if "Another live run" in str(error) else 1)

    process = multiprocessing.get_context("fork").Process(target=attempt)
    process.start()
    process.join()
    return {0: "in", 3: "refused"}[process.exitcode]


def without_locks(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.mark.parametrize("code", [None, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_second_run_is_kept_out_after_a_copy_and_without_locks(monkeypatch, code):
    def copy(manager):
        shutil.copytree(manager.out_dir, "backup")
        seen.append(second_run_gets())

    if code:
        without_locks(monkeypatch, code)
    seen, trainer = [], idle_trainer(max_epochs=1, extensions=[ext.Checkpoint(), copy])
    trainer.run([0])
    assert [*seen, second_run_gets()] == ["refused", "in"]
    assert sorted(os.listdir("result")) == ["checkpoints", "run.json", "status.json"]


def test_without_locks_another_machine_is_watched(monkeypatch, capsys):
    without_locks(monkeypatch, errno.ENOLCK)
    lease, done = location("result/.lock"), threading.Event()
    lease.write_bytes(foreign_holder(0.3))
    lock = location("result").lock()
    assert "Waiting up to 1 s" in capsys.readouterr().err
    Path("result/.lock").write_bytes(foreign_holder(99))
    with pytest.raises(RuntimeError, match="taken over"):
        location("result/file").write_bytes(b"")
    lock.release()

    def renew():
        while not done.wait(0.05):
            Path("renewed").write_bytes(foreign_holder(99 + os.urandom(1)[0]))
            Path("renewed").replace("result/.lock")

    threading.Thread(target=renew).start()
    with contextlib.ExitStack() as stack, pytest.raises(RuntimeError, match=r"live run.*elsewhere"):
        stack.callback(done.set)
        location("result").lock()


def test_a_forked_worker_does_not_keep_a_dead_runs_lock():
    def run():
        lock = location("result").lock()  # noqa: F841
        if not os.fork():
            os.write(ready[1], b"x")
            os.read(end[0], 1)
        os._exit(0)

    ready, end = os.pipe(), os.pipe()
    if not (child := os.fork()):
        run()
    os.waitpid(child, 0)
    os.read(ready[0], 1)
    try:
        location("result").lock().release()
    finally:
        os.write(end[1], b"x")


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EINVAL, errno.EBADF, errno.EACCES])
def test_a_folder_that_cannot_be_synced(monkeypatch, code):
    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    job.train("result", 4)
    assert ppx.load_checkpoint("result")["iteration"] == 4


@pytest.mark.parametrize("call", ["replace", "truncate"])
def test_a_mount_that_cannot_rename_or_rewind_names_the_url(monkeypatch, call):
    def refuse(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, call, refuse)
    monkeypatch.setattr(Path, call, refuse, raising=False)
    with pytest.raises(OSError, match="s3://bucket/run"):
        job.train("result", 4, lambda manager: pytest.fail("An update was made."))
    assert os.listdir("result") == []
