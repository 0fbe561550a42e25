import gc
import logging
import os
import re

import pytest
from hypothesis import HealthCheck, settings

from tests import savings

# The suite runs in parallel on few cores. torch reads this when it is imported, here or in a child.
os.environ["OMP_NUM_THREADS"] = "1"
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

# These files take long, and come first so that all workers end together.
SLOW = "simulated|ranks|data/|distributed/|storage|compiled|inductor|examples|test_docs"


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    if session.config.pluginmanager.has_plugin("dsession"):  # xdist's controller imports no test.
        return (yield)
    with savings.importing():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give a file's tests to one worker, which makes their straight runs and fixtures once."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            group = "S3 server" if item.path.parent.name == "storage" else item.location[0]
            item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: not re.search(SLOW, item.location[0]))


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
