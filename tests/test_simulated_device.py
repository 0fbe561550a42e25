"""The tests of tests/device, on the simulated device. That needs a process of its own."""

import re

import pytest
from torch.utils import backend_registration

from tests.support import ROOT, run_python


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This torch takes no device that is written in Python.",
)
@pytest.mark.timeout(900)
def test_on_the_simulated_device(tmp_path):
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'device'}"]
    done = run_python(
        "-m", "pytest", *options, ROOT / "tests/device", TEST_DEVICE="sim", timeout=880
    )
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 10
