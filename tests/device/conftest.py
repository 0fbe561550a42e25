"""These tests run on the accelerator that TEST_DEVICE names: "sim", or a real one such as "cuda".

The usual suite has no such variable. It runs them on "sim", from tests/test_simulated_device.py.
``make gpu`` leaves out tests/conftest.py, which needs more packages, and gives TEST_SECONDS.
"""

import os
import time

import pytest
import torch

from tests.device import DEVICE

collect_ignore_glob = [] if DEVICE else ["*.py"]
SLOW = {"test_compiled.py": 1, "test_signals.py": 2}
DEADLINE = time.monotonic() + float(os.environ.get("TEST_SECONDS", "inf"))


def pytest_collection_modifyitems(items):
    """Compiles and new processes take the longest, so they come last."""
    if DEVICE:
        items.sort(key=lambda item: SLOW.get(item.path.name, 0))


@pytest.fixture(autouse=True)
def on_the_first_device_in_a_folder_of_its_own(tmp_path, monkeypatch):
    if time.monotonic() > DEADLINE:
        pytest.exit("TEST_SECONDS have passed, and the remaining tests have not been run.")
    monkeypatch.chdir(tmp_path)
    if torch.accelerator.current_device_index():
        torch.accelerator.set_device_index(0)
