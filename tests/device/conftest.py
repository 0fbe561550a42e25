"""These tests run on the accelerator that TEST_DEVICE names: "sim", or a real one such as "cuda".

The usual suite has no such variable. It runs them on "sim", from tests/test_simulated_device.py.
"""

import pytest
import torch

from tests.device import DEVICE

collect_ignore_glob = [] if DEVICE else ["*.py"]


@pytest.fixture(autouse=True)
def on_the_first_device():
    if torch.accelerator.current_device_index():
        torch.accelerator.set_device_index(0)
