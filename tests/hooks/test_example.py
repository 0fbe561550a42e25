import re
from pathlib import Path

import torch

from tests.examples import run_here
from tests.extensions.boards import read_board, steps


def test_the_example_learns_and_goes_on(capsys, caplog):
    caplog.set_level("INFO", "digits")
    for epochs in ("1", "2"):
        run_here("hooks", "--out", "run", "--epochs", epochs)
    assert capsys.readouterr().out.count("The hardest digit is") == 2
    accuracies = re.findall(r"val/accuracy = ([\d.]+)", caplog.text)
    assert len(accuracies) == 2
    assert float(accuracies[-1]) > 0.85
    state = torch.load("run/checkpoints/iter_86.pt")
    assert state["extensions"]["RampDropout"]["extension"]["hook"]["made"] == 86
    assert state["models"]["main"]["6.weight"].abs().max() <= 0.5
    assert steps(read_board("run/tensorboard"), "train/loss") == [*range(10, 81, 10), 86]
    assert Path("run/plot.png").stat().st_size > 10_000
