"""The tests of tests/device, on the simulated device. That needs processes of its own."""

import re

import pytest
from torch.utils import backend_registration

from tests.ranks import forked, on_ranks
from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This torch takes no device that is written in Python.",
)


@pytest.mark.timeout(900)
def test_on_the_simulated_device(tmp_path):
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'device'}"]
    options += ["--ignore", ROOT / "tests/device/test_ranks.py"]  # It would start a fork server.
    done = forked("-m", "pytest", *options, ROOT / "tests/device", TEST_DEVICE="sim", timeout=880)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 10


def test_on_two_ranks_with_a_simulated_device_each():
    output = on_ranks(2, ROOT / "tests/device/on_ranks.py", TEST_DEVICE="sim").stdout
    assert "rank 0 agrees" in output
    assert "rank 1 agrees" in output
