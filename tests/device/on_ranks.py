"""Two ranks with a device each. torchrun runs it."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.device import DEVICE, Waits
from tests.support import Killed, assert_same, kill_at, make_loader, make_model, seed, weights

RANK = int(os.environ["RANK"])
# The agents of two machines may have restarted their ranks a different number of times.
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(RANK)


def build(out_dir, extensions, dropout=0.3, device=None):
    """The temperature and the evaluator's class weights stay on the host."""
    seed()
    model, temperature = make_model(dropout), nn.Parameter(torch.tensor(1.0))
    handler = ppx.Handler(lambda scores, target: F.cross_entropy(scores * temperature, target))
    weighted = ppx.Handler(nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])))
    return ppx.Trainer(
        handler,
        models=model,
        optimizers=torch.optim.SGD([*model.parameters(), temperature], 0.1, momentum=0.9),
        evaluator=ppx.Evaluator(weighted, model, loader=make_loader(10)),
        extensions=[*extensions, ext.LogReport(), ext.EMA()],
        max_epochs=3,
        out_dir=out_dir,
        device=device,
    )


trainer = build("ranks", [ext.Distribute()], dropout=0)
waits = Waits().between(trainer, 6, 9)
trainer.run(make_loader(38))
assert trainer.manager.device == torch.device(DEVICE, RANK)
assert len(waits) <= 3, waits  # Only the temperature's gradient comes to the host.
alone = build(f"alone-{RANK}", [], dropout=0, device="cpu")
alone.run(make_loader(38, 8))
torch.testing.assert_close(weights(trainer), weights(alone), check_device=False)
found, expected = (
    t.evaluators["val"].predict(make_loader(9), share=t is trainer) for t in (trainer, alone)
)
torch.testing.assert_close(found, expected)


def run(out_dir, *more):
    trainer = build(out_dir, [ext.Distribute(), ext.Checkpoint(), *more])
    trainer.run(make_loader(shuffle=True))
    return weights(trainer)


with pytest.raises(Killed):
    run("killed", kill_at(5))
assert_same(run("killed"), run("straight"))
print(f"rank {dist.get_rank()} agrees")
