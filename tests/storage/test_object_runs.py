"""Runs that live in a bucket."""

import contextlib
import io
import json
import os
import random
import sys
import traceback
from pathlib import Path

import pytest
import pytorch_pfn_extras as ppe
import safetensors.torch
import torch

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.checkpoints import store
from ppx_hooks.storage import location
from tests.checkpoints.parts import BASE, make_frozen_model, train_frozen
from tests.extensions.boards import curve, read_board
from tests.ranks import forked
from tests.runs.parts import until
from tests.storage import servers
from tests.support import (
    Killed,
    assert_same,
    idle_trainer,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    weights,
)


def train(out_dir, *more, epochs=3, every=6, **checkpoint):
    trainer = make_trainer(max_epochs=epochs, out_dir=out_dir, evaluate=True, extensions=more)
    trainer.extend(ext.LogReport(), trigger=(2, "iteration"))
    trainer.extend(ext.TensorBoard(), trigger=(2, "iteration"))
    trainer.extend(ext.KeepBest("val/loss", "min"))
    trainer.extend(ext.Checkpoint(**{"keep": 2} | checkpoint), trigger=(every, "iteration"))
    trainer.run(make_loader(shuffle=True))
    return trainer


def assert_as_straight(s3, trainer, **options):
    assert_same(weights(trainer), weights(train("straight", **options)))
    s3.download("copy")
    assert read_log("copy/log.jsonl") == read_log("straight/log.jsonl")
    boards = [read_board(f"{folder}/tensorboard") for folder in ("copy", "straight")]
    assert curve(boards[0], "train/loss") == curve(boards[1], "train/loss")
    for folder in ("checkpoints", "best/val_loss"):
        assert set(os.listdir(f"copy/{folder}")) == set(os.listdir(f"straight/{folder}"))
    record = "best/val_loss/best.json"
    assert Path("copy", record).read_text() == Path("straight", record).read_text()
    assert s3.uploads() == []
    assert not any(".tail" in key or ".old" in key for key in s3.names())


def test_a_run_resumes_from_the_bucket_alone(s3):
    with pytest.raises(Killed):
        train(s3.run, kill_at(11), ext.PlotReport())
    trainer = train(Path(s3.run), ext.PlotReport())
    assert os.listdir() == []
    assert_as_straight(s3, trainer)
    assert s3.read("run/plot.png").startswith(b"\x89PNG")
    saved = torch.load(io.BytesIO(s3.read("run/checkpoints/iter_18.pt")))
    assert_same(saved["models"]["main"], weights(trainer))
    for key in s3.names():
        assert servers.SECRET.encode() not in s3.read(f"run/{key}")
        assert servers.TOKEN.encode() not in s3.read(f"run/{key}")


def test_functions_and_resume_take_urls(s3):
    trained, model = weights(train(s3.run, epochs=1)), make_model()
    ppx.export_safetensors(s3.run, f"{s3.url}/model.safetensors")
    assert_same(safetensors.torch.load(s3.read("model.safetensors")), trained)
    assert_same(ppx.load_checkpoint(s3.run)["models"]["main"], trained)
    for source in ("run", "run/best", "run/checkpoints/iter_6.pt", "model.safetensors"):
        ppx.load_weights(model := make_model(), f"{s3.url}/{source}")
        assert_same(model.state_dict(), trained)
    assert_same(weights(train("local", resume=s3.run)), weights(train("straight")))
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        ppx.load_weights(model, f"{s3.url}/other")


def test_a_profile_gives_the_credentials_and_a_run_may_fill_the_whole_bucket(s3, monkeypatch):
    Path("credentials").write_text(
        f"[mine]\naws_access_key_id={servers.KEY}\naws_secret_access_key={servers.SECRET}\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "credentials")
    monkeypatch.setenv("AWS_PROFILE", "mine")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    train(s3.url, epochs=1)
    assert train(s3.url, epochs=2).manager.resumed
    assert "checkpoints/iter_12.pt" in s3.names("")


def test_a_forked_process_gets_an_error_where_obstore_would_hang(s3):
    def read(samples):
        return location(f"{s3.url}/sample").exists()

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    with pytest.raises(RuntimeError, match="'spawn' method"):
        idle_trainer(out_dir=s3.run).run(
            torch.utils.data.DataLoader([0], collate_fn=read, **options)
        )


def test_single_parts_of_a_local_run_can_go_to_a_bucket(s3):
    def run(epochs):
        parts = [
            ext.LogReport(filename=f"{s3.run}/rows.jsonl"),
            ext.TensorBoard(f"{s3.run}/board"),
            ext.Checkpoint(1, folder=f"{s3.run}/saved"),
        ]
        make_trainer(max_epochs=epochs, extensions=parts).run(make_loader())

    run(1), run(2)
    s3.download("copy")
    assert [row["epoch"] for row in read_log("copy/rows.jsonl")] == [1, 2]
    assert [step for step, _ in curve(read_board("copy/board"), "train/loss")] == [6, 12]
    assert sorted(os.listdir("result")) == ["run.json", "status.json"]
    assert "saved/iter_12.pt" in s3.names()


def test_a_damaged_object_is_passed_over_and_fresh_sets_a_run_aside(s3, capsys):
    trained = weights(train(s3.run, epochs=2))
    s3.write("run/checkpoints/iter_12.pt", s3.read("run/checkpoints/iter_12.pt")[:-99])
    assert_same(weights(train(s3.run, epochs=2)), trained)
    assert "renamed iter_12.pt.damaged1" in capsys.readouterr().err
    train(s3.run, epochs=1, resume="fresh")
    assert ppx.load_checkpoint(s3.run)["iteration"] == 6
    assert ppx.load_checkpoint(f"{s3.run}/checkpoints/old1")["iteration"] == 12
    assert {"log.jsonl.old1", "best/val_loss.old1/best.json"} <= s3.names()


def test_ppes_extensions_write_to_the_bucket(s3, monkeypatch):
    # A store's times are whole seconds, so the snapshots of a quick run may all have the same.
    monkeypatch.setattr("ppx_hooks.storage.remote.objects.ObjectLocation.modified", lambda _: 0.0)

    def run(epochs):
        extensions = ppe.training.extensions
        trainer = make_trainer(max_epochs=epochs, out_dir=s3.run)
        trainer.extend(extensions.LogReport(filename="ppe.json"))
        trainer.extend(extensions.LogReport(filename="ppe.jsonl", append=True, format="json-lines"))
        trainer.extend(extensions.snapshot(n_retains=1, autoload=True), trigger=(1, "epoch"))
        trainer.extend(lambda manager: made.append(manager.iteration))
        trainer.run(make_loader())
        return trainer.manager

    made = []
    run(1)
    manager = run(3)
    assert made == list(range(1, 19))
    assert [row["epoch"] for row in json.loads(s3.read("run/ppe.json"))] == [1, 2, 3]
    assert [json.loads(line)["epoch"] for line in s3.read("run/ppe.jsonl").splitlines()] == [
        1,
        2,
        3,
    ]
    assert [key for key in s3.names() if "snapshot" in key] == ["snapshot_iter_18"]
    assert (manager.out, os.listdir()) == (s3.run, [])
    with pytest.raises(TypeError, match="commit"):
        open(manager.out_dir / "mine.txt", "w")  # noqa: SIM115
    with pytest.raises(ValueError, match="Leave writer= out"):
        make_trainer(writer=ppe.writing.SimpleWriter(out_dir=s3.run))


def test_dropped_connections_lost_answers_and_throttling_change_nothing(s3):
    chance = random.Random(0)
    s3.proxy.fault = lambda request: chance.choice([None] * 12 + [503, "drop", "lose"])
    with pytest.raises(Killed):
        train(s3.run, kill_at(11))
    assert_as_straight(s3, train(s3.run))


def test_an_upload_whose_start_was_never_answered_is_aborted_through_an_outage(s3):
    lost, refusals = ["lose"], [503] * 4

    def fault(request):
        if "uploads" in request.query and request.method == "POST" and lost:
            return lost.pop()
        if "uploads" in request.query and request.method == "GET" and not lost and refusals:
            return refusals.pop()

    s3.proxy.fault = fault
    train(s3.run, epochs=1)
    assert (lost, refusals, s3.uploads()) == ([], [], [])


def test_training_goes_on_through_an_outage_and_little_piles_up(s3, capsys):
    def outage(manager):
        if manager.iteration == 3:
            until(lambda: s3.names("run/checkpoints/") == {"iter_2.pt"})
            s3.proxy.fault = lambda request: 503
        if manager.iteration == 10:
            until(lambda: location(s3.run).is_stalled)
        if manager.iteration == 29:
            assert s3.names("run/checkpoints/") == {"iter_2.pt"}
            s3.proxy.requests.clear()
            s3.proxy.fault = watch

    def watch(request):
        left.append(len(s3.names("run/checkpoints/")))

    left, options = [], {"epochs": 5, "every": 1, "keep": 1}
    trainer = train(s3.run, outage, **options)
    uploaded = {r.key for r in s3.proxy.requests if r.completes_upload and "checkp" in r.key}
    assert len(uploaded) <= 5  # Of 28 that were saved.
    assert min(left) >= 1
    said = capsys.readouterr().err
    assert "Uploads have been failing" in said
    assert "503 SlowDown" in said
    assert "work again" in said
    assert servers.TOKEN not in said
    assert_as_straight(s3, trainer, **options)


@pytest.mark.parametrize("status", [403, 503])
def test_a_failed_upload_is_an_error_and_costs_no_older_checkpoint(s3, monkeypatch, status):
    monkeypatch.setenv("PPX_OUTAGE_SECONDS", "0.2")
    s3.proxy.fault = lambda request: status if "iter_12" in request.key else None
    # The first checkpoint must be stored by then, or the second would take its turn.
    parts = [ext.Checkpoint(keep=1, background=False)]
    with pytest.raises(OSError, match=r"iter_12\.pt") as caught:
        make_trainer(out_dir=s3.run, extensions=parts).run(make_loader())
    assert s3.names("run/checkpoints/") == {"iter_6.pt"}
    assert servers.TOKEN not in "".join(traceback.format_exception(caught.value))
    s3.proxy.fault = lambda request: None
    make_trainer(out_dir=s3.run, extensions=[ext.Checkpoint(keep=1)]).run(make_loader())
    assert s3.names("run/checkpoints/") == {"iter_12.pt"}


def test_a_deletion_that_a_crash_has_lost_is_made_by_the_next_run(s3, monkeypatch):
    def train_with(*more, epochs):
        parts = [ext.Checkpoint(keep=1), *more]
        idle_trainer(max_epochs=epochs, out_dir=s3.run, extensions=parts).run([0])

    def hold_up(manager):
        if manager.iteration == 3:
            until(lambda: location(s3.run).is_stalled)
        if manager.iteration == 5:  # The deletion has moved behind the newer checkpoint.
            until(lambda: "iter_4.pt" in s3.names("run/checkpoints/"))

    monkeypatch.setenv("PPX_OUTAGE_SECONDS", "0.01")
    train_with(epochs=1)
    s3.proxy.fault = lambda r: 503 if r.is_listing and "iter_1" in r.query["prefix"] else None
    with contextlib.suppress(ConnectionError):
        train_with(hold_up, epochs=5)
    s3.proxy.fault = lambda request: None
    assert "iter_1.pt" in s3.names("run/checkpoints/")
    train_with(epochs=6)
    assert s3.names("run/checkpoints/") == {"iter_6.pt"}


def never(manager, batch):
    pytest.fail("An update was made.")


@pytest.mark.parametrize("fault", [403, 404, 503, "drop"])
def test_a_failed_listing_or_read_is_never_an_empty_folder_or_damage(s3, monkeypatch, fault):
    idle_trainer(out_dir=s3.run, extensions=[ext.Checkpoint()]).run([0])
    monkeypatch.setenv("PPX_OUTAGE_SECONDS", "0.01")
    before = s3.names()
    for fails in (
        lambda request: request.is_listing and "checkpoints" in request.query["prefix"],
        lambda request: request.method == "GET" and request.key.endswith("iter_2.pt"),
    ):
        s3.proxy.fault = lambda request, fails=fails: fault if fails(request) else None
        with pytest.raises(OSError, match=s3.name):
            idle_trainer(never, max_epochs=9, out_dir=s3.run, extensions=[ext.Checkpoint()]).run(
                [0]
            )
    assert s3.names() == before


def test_a_wrong_set_up_is_named_before_the_first_update(s3, monkeypatch):
    with pytest.raises(OSError, match=r"bucket of s3://no-such-bucket.* does not exist"):
        idle_trainer(never, out_dir="s3://no-such-bucket/run").run([0])

    def ignore_conditions(request):
        request.headers.pop("if-match", None)

    s3.proxy.fault = ignore_conditions
    with pytest.raises(OSError, match="ignores conditional writes"):
        idle_trainer(never, out_dir=s3.run).run([0])
    s3.proxy.fault = lambda request: 403 if request.method == "PUT" else None
    with pytest.raises(PermissionError, match="their permissions"):
        idle_trainer(never, out_dir=s3.run).run([0])
    s3.proxy.fault = lambda request: None
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another-dummy-key")
    with pytest.raises(PermissionError, match="AWS_ACCESS_KEY_ID") as caught:
        idle_trainer(never, out_dir=s3.run).run([0])
    shown = "".join(traceback.format_exception(caught.value))
    assert not any(text in shown for text in (servers.TOKEN, servers.SECRET, "another-dummy"))
    monkeypatch.setenv("AWS_PROFILE", "missing")
    with pytest.raises(PermissionError, match=r"No usable credentials.*ProfileNotFound"):
        idle_trainer(never, out_dir=s3.run).run([0])
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ImportError, match=r"obstore.*\[remote\]"):
        idle_trainer(never, out_dir="s3://another-bucket/run")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_stores_are_asked_and_name_their_credentials(s3, monkeypatch, scheme):
    address = f"http://127.0.0.1:{s3.proxy.port}"
    account = {"gcs_base_url": address, "disable_oauth": True, "client_email": "dummy"}
    account |= {"private_key": "", "private_key_id": ""}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_BASE_URL", address)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "dummy")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "ZHVtbXk=")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", address)
    s3.proxy.fault = lambda request: 403
    with pytest.raises(PermissionError, match={"gs": "GOOGLE_", "az": "AZURE_"}[scheme]):
        idle_trainer(never, out_dir=f"{scheme}://bucket/run").run([0])
    assert s3.proxy.requests
    assert os.listdir() == []


def test_a_loop_that_an_error_ends_uploads_its_last_rows_while_python_exits(s3):
    script = f"""
import ppx_hooks as ppx
manager = ppx.ExtensionsManager({{}}, [], 9, iters_per_epoch=1, out_dir={s3.run!r})
manager.extend(ppx.extensions.LogReport())
for divisor in (2, 1, 0):
    with manager.run_iteration():
        ppx.report({{"x": 1 / divisor}})
"""
    assert "ZeroDivisionError" in forked("-c", script, check=False).stderr
    assert [json.loads(row)["x"] for row in s3.read("run/log.jsonl").splitlines()] == [0.5, 1]


def test_a_long_log_is_uploaded_a_few_times_in_all(s3):
    trainer = idle_trainer(lambda _, batch: {"x": batch}, max_iterations=8000, out_dir=s3.run)
    trainer.extend(log := ext.LogReport(), trigger=(1, "iteration"))

    def store(manager):
        log.sync_files()
        manager.out_dir.wait()
        objects.append(len(s3.names()))

    objects = []
    trainer.extend(store, trigger=(100, "iteration"))
    trainer.run(range(10**6))
    content = s3.read("run/log.jsonl")
    assert [json.loads(line)["train/x"] for line in content.splitlines()] == list(range(8000))
    assert sum(r.size for r in s3.proxy.requests if "log.jsonl" in r.key) < 5 * len(content)
    assert max(objects) < 25


def test_frozen_tensors_are_uploaded_once(s3):
    train_frozen(epochs=1, out_dir=s3.run)
    history = train_frozen(model=make_frozen_model(1), out_dir=s3.run)
    assert sum(r.size for r in s3.proxy.requests if r.method == "PUT") < 1.1 * BASE
    assert_same(ppx.load_checkpoint(s3.run)["models"]["main"], history[6])
    assert_same(history[6], train_frozen()[6])


def test_a_rank_that_need_not_verify_loads_from_the_bucket_without_a_disk(s3, monkeypatch):
    history = train_frozen(epochs=1, out_dir=s3.run, single_file=True)
    monkeypatch.setattr("tempfile.tempdir", "nowhere")
    state = store.read(location(f"{s3.run}/checkpoints/iter_2.pt"), verified=False)
    assert_same(state["models"]["main"], history[2])
