"""FSDP over the device's own backend, such as NCCL, in a group of one rank."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.device import DEVICE
from tests.support import Killed, assert_same, kill_at, make_loader, make_model, seed


@pytest.fixture(autouse=True)
def group():
    backend = dist.Backend.default_device_backend_map[DEVICE]
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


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
    torch.testing.assert_close(run(DEVICE), run("cpu"), atol=1e-5, rtol=0)


def test_shards_on_the_device_are_saved_and_resume_exactly():
    def train(out_dir, *more):
        seed()
        model = fully_shard(make_model().to(DEVICE), mesh=init_device_mesh(DEVICE, (1,)))
        trainer = ppx.Trainer(
            ppx.Handler(F.cross_entropy, clip_norm=0.1),
            models=model,
            optimizers=torch.optim.AdamW(model.parameters(), 0.01),
            extensions=[ext.Checkpoint(), ext.EMA(), ext.Recover(), *more],
            max_epochs=2,
            out_dir=out_dir,
        )
        trainer.run(make_loader())
        return {key: value.full_tensor() for key, value in model.state_dict().items()}

    with pytest.raises(Killed):
        train("killed", kill_at(9))
    assert_same(train("killed"), train("straight"))
