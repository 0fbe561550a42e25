"""The command on a run in an object store."""

import pytest

from ppx_hooks import storage
from tests.runs.parts import answer, asking, at, train


def test_each_subcommand_takes_a_url(s3, monkeypatch):
    monkeypatch.setenv("PPX_STATUS_SECONDS", "2")
    stop = asking("stop", s3.run)
    with pytest.raises(SystemExit):
        train(at(8, stop), out_dir=s3.run, config={"lr": 1})
    assert stop.result()["checkpoint"] == f"{s3.run}/checkpoints/iter_8.pt"
    status = answer("status", s3.run)
    assert (status["state"], len(status["checkpoints"])) == ("stopped", 2)
    train(epochs=1, config={"lr": 2})
    runs = answer("compare", s3.url, "result", "--max", "train/loss")["runs"]
    assert sorted(run["config"]["lr"] for run in runs) == [1, 2]
    assert len(answer("verify", s3.run)["checkpoints"]) == 3
    answer("export", s3.run, f"{s3.run}/w.safetensors")
    assert s3.sizes()["w.safetensors"] > 0


def test_a_rehearsal_leaves_the_store_alone(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("PPX_REHEARSAL", str(tmp_path))
    place = storage.output("checkpoints/iter_1.pt", storage.output(s3.run))
    place.write_bytes(b"weights")
    assert str(place) == f"{tmp_path}/files/s3/{s3.name}/run/checkpoints/iter_1.pt"
    assert list(s3.proxy.requests) == []
