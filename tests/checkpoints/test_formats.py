"""What a release wrote opens in every later one. `fixtures/format_<n>` never changes.

For a new format, write its fixture from the repository's root, and add it to `RELEASED`::

    python -m tests.checkpoints.test_formats tests/checkpoints/fixtures/format_<n>
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.cli.main import main
from tests.checkpoints.parts import Holder
from tests.data.parts import Noisy
from tests.distributed import scenarios
from tests.ranks import on_ranks, rank, size
from tests.support import make_trainer, read_log, weights

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = [1, 2, 3]


def train(out_dir, iterations, note=None):
    holder = Holder(note)
    options = {"max_iterations": iterations, "out_dir": out_dir, "state_objects": {"note": holder}}
    trainer = make_trainer(evaluate=(3, "iteration"), **options)
    trainer.models["main"][2].p = 0  # Builds of torch draw dropout masks in different ways.
    scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizers["main"], 1, 0.5)
    trainer.extend(ext.LRScheduler(scheduler))
    trainer.extend(ext.EMA(0.5))
    trainer.extend(ext.EarlyStopping("val/loss", "min", 99))
    trainer.extend(ext.LogReport(), trigger=(5, "iteration"))
    trainer.extend(ext.Checkpoint(keep=1))
    trainer.run(DataLoader(Noisy(), 4, shuffle=True))
    return trainer, holder.value


@pytest.mark.parametrize("version", RELEASED)
def test_an_old_run_resumes_whole(version):
    shutil.copytree(FIXTURES / f"format_{version}/run", "old")
    assert torch.load("old/checkpoints/iter_8.pt", weights_only=True)["format"] == version
    (resumed, note), (straight, _) = train("old", 14), train("straight", 14)
    assert note.tolist() == [0, 1, 2]
    # Another processor may round otherwise than the one that wrote the fixture.
    torch.testing.assert_close(weights(resumed), weights(straight))
    rows = read_log("old/log.jsonl"), read_log("straight/log.jsonl")
    torch.testing.assert_close(*rows, atol=1e-5, rtol=0)


@pytest.mark.parametrize("version", RELEASED)
def test_an_old_sharded_checkpoint_opens(version):
    model, folder = scenarios.Net(), FIXTURES / f"format_{version}"
    ppx.load_weights(model, folder / "sharded")
    torch.testing.assert_close(model.state_dict(), torch.load(folder / "sharded_weights.pt"))


def frozen_run(out_dir, epochs):
    trainer = make_trainer(max_epochs=epochs, out_dir=out_dir, evaluate=True)
    trainer.models["main"][2].p = 0
    trainer.models["main"].register_buffer("table", torch.arange(300.0))
    trainer.extend(ext.KeepBest("val/loss", "min"))
    trainer.extend(ext.Checkpoint(keep=1))
    trainer.run(DataLoader(Noisy(), 4))
    return trainer


@pytest.mark.parametrize("version", RELEASED[1:])
def test_an_old_shared_file_of_frozen_tensors_is_read(version):
    shutil.copytree(FIXTURES / f"format_{version}/frozen", "old")
    assert "__frozen__" in torch.load("old/checkpoints/iter_6.pt")["models"]["main"]["table"]
    assert ppx.load_checkpoint("old/best")["models"]["main"]["table"].tolist() == list(range(300))
    torch.testing.assert_close(weights(frozen_run("old", 2)), weights(frozen_run("straight", 2)))


@pytest.mark.parametrize("version", RELEASED[1:])
def test_an_old_record_is_shown_and_goes_on(version, capsys):
    shutil.copytree(FIXTURES / f"format_{version}/run", "old")
    before = json.loads(Path("old/run.json").read_text())
    assert main(["status", "--json", "old"]) == 0
    assert json.loads(capsys.readouterr().out)["iteration"] == 8
    train("old", 14)
    after = json.loads(Path("old/run.json").read_text())
    assert after["id"] == before["id"]
    assert [life["iterations"] for life in after["lives"]] == [[0, 8], [8, 14]]


def write_fixture(folder):
    """Write `run` and `frozen`, and on two ranks `sharded` with the weights that it holds."""
    if size() == 1:
        folder.mkdir()  # A released fixture is never written again.
        os.chdir(folder)  # So that the records hold no path of this machine.
        with anonymous():
            train("run", 8, np.arange(3))
            with mock.patch("ppx_hooks.checkpoints.frozen._LEAST_PACK", 1000):  # Small files.
                frozen_run("frozen", 1)
        on_ranks(2, "-m", "tests.checkpoints.test_formats", ".")
        return
    trainer = scenarios.build("sharded", "fsdp", max_epochs=1)
    trainer.extend(ext.Checkpoint())
    with anonymous():
        trainer.run(DataLoader(Noisy(), 4))
    whole = scenarios.outcome(trainer)["models"]["main"]
    if rank() == 0:
        torch.save(whole, "sharded_weights.pt")


@contextlib.contextmanager
def anonymous():
    with mock.patch("socket.gethostname", lambda: "host"), mock.patch("sys.orig_argv", ["python"]):
        yield


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
