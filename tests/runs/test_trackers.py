"""MLflow and WandB, with their real clients: a store in a folder, and W&B offline."""

import enum
import http.server
import json
import math
import os
import pickle
import random
import socket
import struct
import sys
import threading
from pathlib import Path

import psutil
import pytest

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.extensions.trackers import process, sender, services, tracker
from tests.ranks import error_of
from tests.runs.parts import GoBack, at, train, until
from tests.support import Killed, assert_same, kill_at, read_log, weights


@pytest.fixture(scope="module", autouse=True)
def clients():
    """Imported at the top, they would make every fork of every worker slower."""
    global mlflow, wandb, wandb_internal_pb2
    import mlflow
    import wandb
    from wandb.proto import wandb_internal_pb2


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(sender, "_SECONDS_BETWEEN_BATCHES", 0.001)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")


@pytest.fixture
def in_thread(monkeypatch):
    """Spares a test the start of the client's process."""

    monkeypatch.setattr(tracker, "ServiceProcess", lambda service: service.connect() or service)


def tracked(log, *more, **options):
    """Train with a row every 2 iterations, in the tracker and in rows.jsonl."""
    for each in (log, rows := ext.LogReport(filename="rows.jsonl")):
        each.trigger = (2, "iteration")
    return train(log, rows, *more, **options)


def logged(key="train/loss", folder="result"):
    return [(row["iteration"], row[key]) for row in read_log(f"{folder}/rows.jsonl") if key in row]


def mlflow_runs():
    client = mlflow.MlflowClient()
    return client.search_runs([e.experiment_id for e in client.search_experiments()])


def history(run_id, key="train/loss"):
    return [(m.step, m.value) for m in mlflow.MlflowClient().get_metric_history(run_id, key)]


def has_sent(name, step):
    link = Path(f"result/trackers/{name}.json")

    def last_step():
        return json.loads(link.read_text())["steps"].get("train/loss", 0)

    return lambda *_: until(lambda: last_step() >= step)


def test_mlflow_continues_one_run_with_each_step_once(in_thread):
    patient = {"patience": 200}
    with pytest.raises(Killed):
        tracked(ext.MLflow("digits", **patient), kill_at(11), config={"lr": 1, "password": "x"})
    assert [run.info.status for run in mlflow_runs()] == ["FAILED"]
    back = GoBack(16, to=13, before=has_sent("MLflow", 16))
    tracked(log := ext.MLflow("digits", **patient), back, epochs=3, config={"lr": 2, "new": [1]})
    (run,) = mlflow_runs()
    assert (run.info.run_id, run.info.status, run.info.run_name) == (
        log.run_id,
        "FINISHED",
        "result",
    )
    assert history(log.run_id) == logged()
    assert history(log.run_id, "val/loss") == logged("val/loss")
    assert run.data.params == {"lr": "1", "password": "***", "new": "[1]"}
    assert run.data.tags["changed.lr"] == "2"
    assert "14 to 16" in run.data.tags["ppx_hooks.rollback.13"]


def test_a_fresh_start_a_branch_and_an_older_checkpoint_each_get_a_run(in_thread):
    logs = [ext.MLflow(patience=200) for _ in range(4)]
    tracked(logs[0])
    older = {"resume": "result/checkpoints/iter_6.pt"}
    tracked(logs[1], out_dir="branch", saves=ext.Checkpoint(**older))
    tracked(logs[2], saves=ext.Checkpoint(**older))
    tracked(logs[3], saves=ext.Checkpoint(resume="fresh"))
    assert len({log.run_id for log in logs}) == len(mlflow_runs()) == 4
    assert [history(log.run_id)[0][0] for log in logs] == [2, 8, 2, 2]


def test_a_name_of_the_scripts_own_class_reaches_the_clients_process_as_plain_text():
    name = enum.Enum("Names", {"FIRST": "digits"}, type=str).FIRST  # It cannot be pickled.
    for log in ext.MLflow(name), ext.WandB(name, notes=name, tags=name):
        assert "digits" in pickle.loads(pickle.dumps(log._options)).values()


def test_mlflow_takes_any_key_and_value(in_thread):
    odd = {"top@5": 1, "top#5": 2, "../up": 3, "x" * 300: 4, "nan": math.nan}
    report = ppx.make_extension(priority=300)(lambda _: ppx.report(odd))
    config = {f"setting ({n})": "long" * 2000 for n in range(120)}
    tracked(ext.MLflow(keys=odd, patience=200), report, epochs=1, config=config)
    (run,) = mlflow_runs()
    assert sorted(map(str, run.data.metrics.values())) == ["1.0", "2.0", "3.0", "4.0", "nan"]
    assert len(run.data.params) == 120


def test_the_scripts_own_mlflow_run_is_used_and_left_open(in_thread):
    with mlflow.start_run() as own:
        tracked(ext.MLflow(patience=200))
        assert [run.info.status for run in mlflow_runs()] == ["RUNNING"]
    assert history(own.info.run_id) == logged()


def test_rows_wait_through_an_outage_and_the_client_leaves_no_trace(capsys):
    """With the client's own process, which also dies once."""

    def mend(manager):
        until(lambda: manager.get_extension("MLflow")._sender.outage)
        manager.get_extension("MLflow")._sender._service._process.kill()
        Path("mlruns").unlink()

    Path("mlruns").touch()  # The store cannot make its folder.
    trainer = tracked(log := ext.MLflow(patience=200), at(5, mend), at(9, has_sent("MLflow", 8)))
    after, said = random.getstate(), capsys.readouterr().err
    assert_same(weights(trainer), weights(train(out_dir="untracked")))
    assert random.getstate() == after
    assert (said.count("MLflow fails"), said.count("MLflow works again")) == (1, 1)
    assert history(log.run_id) == logged()
    # This passes over the children of other tests that are just ending.
    seen = [each.info for each in psutil.process_iter(["ppid", "cmdline"])]
    assert not any(
        process.__name__ in (p["cmdline"] or ()) for p in seen if p["ppid"] == os.getpid()
    )


def test_a_server_that_never_answers_holds_nothing_up_and_loses_nothing(request, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
        held = []
        hang = at(3, lambda _: held.append(server.accept()[0]))
        assert tracked(ext.MLflow(tracking_uri=uri, patience=0.1), hang).iteration == 12
        held[0].close()
    assert "The next start of this run sends them" in capsys.readouterr().err
    request.getfixturevalue("in_thread")
    tracked(log := ext.MLflow(patience=200))
    assert history(log.run_id) == logged()


def wandb_records(path):
    """Read an offline run's file, which is in LevelDB's log format after a header of 7 bytes."""
    data, position, pieces = Path(path).read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(pieces)
            pieces = b""


def all_wandb_records():
    paths = sorted(Path("wandb").glob("offline-*/*.wandb"))
    return [record for path in paths for record in wandb_records(path)]


def wandb_history(key="train/loss", step="iteration"):
    """Return the ids of the offline runs, their configs and their values of a key."""

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    records = all_wandb_records()
    rows = [values(record.history.item) for record in records if record.HasField("history")]
    config = values(item for record in records for item in record.config.update)
    ids = {record.run.run_id for record in records if record.HasField("run")}
    return ids, config, [(row[step], row[key]) for row in rows if key in row]


SLOW_CLIENT = """
import pathlib, time

class MlflowClient:
    def __init__(self, uri):
        pathlib.Path("begun").touch()
        while not pathlib.Path("asked to end").exists():
            time.sleep(0.01)
        pathlib.Path("migrated").touch()
"""


def test_a_client_is_not_ended_while_it_sets_up_its_database(monkeypatch):
    Path("client").mkdir()
    Path("client/mlflow.py").write_text(SLOW_CLIENT)
    monkeypatch.syspath_prepend("client")
    service = process.ServiceProcess(services.MLflowService({"tracking_uri": None}))
    (thread := threading.Thread(target=error_of, args=[lambda: service.call("open")])).start()
    until(Path("begun").exists)
    service.stop()
    Path("asked to end").touch()
    thread.join()
    assert Path("migrated").exists()


def test_wandb_continues_one_run_with_each_step_once():
    with pytest.raises(SystemExit):
        preempt = at(11, lambda _: sys.exit(143))
        tracked(ext.WandB("digits", patience=200), preempt, config={"model": {"width": 8}})
    back = GoBack(16, to=13, before=has_sent("WandB", 16))
    tracked(log := ext.WandB("digits", patience=200), back, epochs=3)
    assert wandb_history() == ({log.run_id}, {"model": {"width": 8}}, logged())
    ends = [r for r in all_wandb_records() if r.HasField("preempting") or r.HasField("exit")]
    assert [r.exit.exit_code if r.HasField("exit") else "preempted" for r in ends] == [
        *("preempted", 1, 0)
    ]


def test_the_scripts_own_wandb_run_is_used_left_open_and_keeps_its_own_steps():
    @ppx.make_extension(trigger=(1, "epoch"))
    def log_by_epoch(manager):
        has_sent("WandB", manager.iteration - 2)()
        wandb.log({"mine": 10 * manager.epoch}, step=manager.epoch)

    try:
        with wandb.init(settings=wandb.Settings(console="off", silent=True)) as own:
            tracked(ext.WandB(patience=200), log_by_epoch, config={"lr": 1})
            own.log({"iteration": 99, "train/loss": 0})
            own.log({"mine": 30}, step=3)
    finally:
        wandb.teardown()
    assert wandb_history() == ({own.id}, {"lr": 1}, [*logged(), (99, 0)])
    assert wandb_history("mine", "script_step")[2] == [(1, 10), (2, 20), (3, 30)]


class WandBServer(http.server.BaseHTTPRequestHandler):
    """Knows no run, and refuses the ids of deleted ones in the words of W&B's server."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        asked = json.loads(body) if self.path == "/graphql" else {"query": ""}
        status, data = 200, {"viewer": {"id": "1", "entity": "me", "username": "me"}, "model": None}
        answer = {"data": data}
        if "createRunFiles" in asked["query"]:
            data["createRunFiles"] = {"runID": "1", "uploadHeaders": [], "files": []}
        if "upsertBucket" in asked["query"]:
            name = asked["variables"].get("name")
            project = {"id": "1", "name": "digits", "entity": {"id": "1", "name": "me"}}
            data["upsertBucket"] = {"bucket": {"id": "1", "name": name, "project": project}}
            if name in self.server.deleted:
                text = f"run {name} was previously created and deleted; try a new run id"
                status, answer = 410, {"errors": [{"message": text}]}
        self.send_response(status)
        self.send_header("Content-Length", len(content := json.dumps(answer).encode()))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def test_a_deleted_wandb_run_gets_a_successor(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), WandBServer) as server:
        server.deleted = {"gone", "gone-new"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_address[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        service = services.WandBService({"project": "digits", "mode": "online"})
        try:
            assert service.open({"key": "gone", "id": "gone"}, {})[0] == "gone-new-new"
            service.close("finished")
        finally:
            wandb.teardown()
            server.shutdown()


def test_an_mlflow_run_that_is_deleted_during_training_gets_a_successor_with_all_rows(in_thread):
    def delete(manager):
        has_sent("MLflow", 4)()
        mlflow.MlflowClient().delete_run(log.run_id)

    tracked(log := ext.MLflow(patience=200, tags={"hf_token": "hunter2"}), at(5, delete))
    (run,) = mlflow_runs()
    assert (history(run.info.run_id), run.data.tags["hf_token"]) == (logged(), "***")


def test_wrong_arguments_and_a_missing_client_are_named_at_once(monkeypatch):
    with pytest.raises(TypeError, match="Keys go in keys="):
        ext.MLflow(["train/loss"])
    with pytest.raises(ValueError, match="Did you mean 'offline'"):
        ext.WandB(mode="ofline")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r'pip install "\.\[wandb\]"'):
        ext.WandB()
