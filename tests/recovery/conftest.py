import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each out-of-memory error is followed by a collection, which is slow among so many modules."""
    gc.freeze()
    yield
    gc.unfreeze()
