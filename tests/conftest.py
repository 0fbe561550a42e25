import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# The suite runs in parallel on few cores. Child processes inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    """Every test works in a folder of its own, so the default out_dir is fresh."""
    monkeypatch.chdir(tmp_path)
