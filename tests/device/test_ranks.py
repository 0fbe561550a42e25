from pathlib import Path

import pytest
import torch

from tests.device import DEVICE
from tests.ranks import on_ranks
from tests.support import torchrun


@pytest.mark.skipif(torch.accelerator.device_count() < 2, reason="It needs two devices.")
def test_two_ranks_equal_one_process_and_resume_exactly():
    launch = on_ranks if DEVICE == "sim" else torchrun
    output = launch(2, Path(__file__).with_name("on_ranks.py")).stdout
    assert "rank 0 agrees" in output
    assert "rank 1 agrees" in output
