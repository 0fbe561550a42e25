"""Real signals, to a process that holds a real device."""

import signal
from pathlib import Path

import pytest
import torch

import ppx_hooks as ppx
from tests.device import DEVICE
from tests.support import assert_same, run_python, torchrun

pytestmark = pytest.mark.skipif(DEVICE == "sim", reason="The tests on CPUs cover as much.")
SCRIPT = Path(__file__).with_name("signalled.py")


def assert_ends_as_the_straight_run():
    found, expected = map(ppx.load_checkpoint, ("killed", "straight"))
    assert_same(found["models"], expected["models"])
    assert_same(found["optimizers"]["main"]["state"], expected["optimizers"]["main"]["state"])


@pytest.mark.parametrize(("form", "name"), [("eager", "SIGTERM"), ("compiled", "SIGKILL")])
def test_a_process_that_gets_a_signal_resumes_exactly(form, name):
    run_python(SCRIPT, "straight", form)
    ended = run_python(SCRIPT, "killed", form, name, check=False)
    assert abs(ended.returncode) % 128 == signal.Signals[name], ended.stderr
    assert "Resuming" in run_python(SCRIPT, "killed", form).stderr
    assert_ends_as_the_straight_run()


@pytest.mark.skipif(torch.accelerator.device_count() < 2, reason="It needs two devices.")
@pytest.mark.parametrize("form", ["ddp", "fsdp"])
def test_two_ranks_of_which_one_is_killed_resume_exactly(form):
    torchrun(2, SCRIPT, "straight", form)
    assert "SIGKILL" in torchrun(2, SCRIPT, "killed", form, "SIGKILL", check=False).stderr
    assert "Resuming" in torchrun(2, SCRIPT, "killed", form).stderr
    assert_ends_as_the_straight_run()
