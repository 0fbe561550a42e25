"""FSDP with its shards on the host, and its passes on the device."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import ppx_hooks as ppx
from tests.device import DEVICE
from tests.support import make_loader, make_model, seed


def run(device):
    seed()
    model = make_model(dropout=0)
    if device != "cpu":
        mesh = init_device_mesh(device, (1,))
        fully_shard(model.to(device), mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    handler = ppx.Handler(F.cross_entropy, clip_norm=0.1)
    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=torch.optim.SGD(model.parameters(), 0.5),
        evaluator=ppx.Evaluator(handler, model, loader=make_loader(10)),
        max_epochs=2,
        device=device,
    )
    trainer.run(make_loader())
    assert all(parameter.is_cpu for parameter in model.parameters())
    return trainer.manager.observation["val/loss"]


def test_an_offloaded_model_is_trained_and_evaluated_where_it_is():
    backend = dist.Backend.default_device_backend_map[DEVICE]
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch.testing.assert_close(run(DEVICE), run("cpu"), atol=1e-5, rtol=0)
    finally:
        dist.destroy_process_group()
