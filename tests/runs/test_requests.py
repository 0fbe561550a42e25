"""ppx save and ppx stop, against live runs."""

import json
from pathlib import Path

import pytest

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.ranks import on_ranks
from tests.runs.parts import answer, asking, at, command, record, train, until
from tests.support import assert_same, make_loader, make_trainer, read_log, weights


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setenv("PPX_STATUS_SECONDS", "0.2")


def test_save_saves_and_the_run_goes_on_unchanged():
    save = asking("save")
    trainer = train(at(3, save))
    assert save.result()["checkpoint"] == "result/checkpoints/iter_3.pt"
    assert ppx.load_checkpoint("result/checkpoints/iter_3.pt")["iteration"] == 3
    assert_same(weights(trainer), weights(train(out_dir="straight")))
    assert list(Path("result/.requests").iterdir()) == []


def test_stop_exits_with_status_0_and_the_next_start_goes_on_exactly():
    stop = asking("stop")
    with pytest.raises(SystemExit) as stopped:
        train(at(8, stop))
    assert (stopped.value.code, stop.result()["state"]) == (0, "stopped")
    assert stop.result()["message"] == "Saved result/checkpoints/iter_8.pt. The run has exited."
    assert answer("stop", "result")["state"] == "stopped"
    assert_same(weights(train()), weights(train(out_dir="straight")))
    assert read_log() == read_log("straight/log.jsonl")


def test_a_stop_that_came_too_late_does_not_stop_the_next_life():
    train(epochs=1)
    late = Path(f"result/.requests/stop.{record()['lives'][0]['id']}.1")
    late.parent.mkdir()
    late.touch()
    assert train(at(8, lambda _: until(lambda: not late.exists()))).iteration == 12


def test_a_run_that_cannot_save_is_not_stopped(capsys):
    statuses = []
    stop = at(2, lambda _: statuses.append(command("stop", "result")[0]))
    make_trainer(extensions=[ext.LogReport(), stop]).run(make_loader())
    assert statuses == [2]
    assert "has no Checkpoint" in capsys.readouterr().err


def test_a_run_that_is_busy_keeps_the_request():
    def ask(manager):
        assert (
            "The request stands"
            in answer("save", "result", "--timeout", "0.01", status=1)["message"]
        )
        until(lambda: manager.get_extension("RunRecord")._asked.requested(manager))

    train(at(2, ask))
    assert Path("result/checkpoints/iter_2.pt").exists()


def test_all_ranks_save_and_stop_together_with_a_status_that_restarts_nothing():
    assert on_ranks(2, "-m", "tests.runs.test_requests").returncode == [0, 0]
    ends = [json.loads(Path(f"end_{rank}").read_text()) for rank in (0, 1)]
    (life,) = record()["lives"]
    assert (life["outcome"], record()["ranks"]) == ("stopped", 2)
    assert ends == [life["iterations"][1]] * 2
    saved = [item["iteration"] for item in ppx.run_status("result")["checkpoints"]]
    assert saved[0] == ends[0] > 20 > saved[1] >= 2


if __name__ == "__main__":
    trainer = make_trainer(max_iterations=50, extensions=[ext.Distribute()])
    trainer.extend(ext.Checkpoint(), trigger=(1000, "iteration"))
    trainer.extend(at(2, asking("save")))
    trainer.extend(at(20, asking("stop")))
    try:
        trainer.run(make_loader())
    finally:
        Path(f"end_{trainer.manager.ranks.rank}").write_text(str(trainer.iteration))
