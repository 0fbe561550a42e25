import gc
import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# The suite runs in parallel on few cores. Child processes inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# pytest gives a handler to each logger that does not propagate. On this one, that makes torch
# write out every graph that it compiles.
logging.getLogger("torch.__trace").propagate = True

# The trackers' clients must send nothing anywhere, whatever the developer's own settings are.
for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
    del os.environ[name]
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def small_heap():
    """Hide the libraries of all other tests from the collector, which every run's start asks."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    """Every test works in a folder of its own, so the default out_dir is fresh."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
