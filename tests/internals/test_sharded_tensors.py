import pickletools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from ppx_hooks._support.internals.sharded_tensors import METADATA_GLOBALS
from ppx_hooks._support.internals.tensor_lists import multiply_all


@pytest.fixture
def sharded(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield distribute_tensor(torch.zeros(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    dist.destroy_process_group()


def test_the_private_names_in_the_metadata_are_known(sharded):
    dcp.save({"x": sharded}, checkpoint_id="saved")
    texts = {arg for _, arg, _ in pickletools.genops(Path("saved/.metadata").read_bytes())}
    private = {t for t in texts if isinstance(t, str) and t.startswith("_") and "." not in t}
    private.discard("_MEM_FORMAT_ENCODING")  # One of the metadata module's own records.
    assert private == {name for _, name in METADATA_GLOBALS}, "torch's metadata holds other names"


def test_tensors_are_multiplied_in_place():
    multiply_all(tensors := [torch.ones(1), torch.ones(2).bfloat16()], torch.tensor(0.5))
    assert [tensor.tolist() for tensor in tensors] == [[0.5], [0.5, 0.5]]
