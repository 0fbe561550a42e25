"""On each rank: a run that thaws a layer, adds its group and grows its batch, killed and not."""

import contextlib

import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.models.modules import joined
from tests.ranks import run_scenarios
from tests.support import Killed, kill_at, make_loader, make_model, seed


def train(out_dir, strategy, *extensions):
    seed()
    model, handler = make_model(), ppx.Handler(F.cross_entropy)
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[3].parameters(), lr=0.05)

    def next_stage(manager):
        if manager.epoch == 1:
            optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
            handler.accumulate = 2

    trainer = ppx.Trainer(
        handler, models=model, optimizers=optimizer, max_epochs=3, out_dir=out_dir
    )
    trainer.extend(next_stage, trigger=(1, "epoch"))
    for extension in (ext.Distribute(strategy), ext.Checkpoint(), *extensions):
        trainer.extend(extension)
    with contextlib.suppress(Killed):
        trainer.run(make_loader(shuffle=True))
    return [joined(parameter.detach()) for parameter in model.parameters()]


def straight_and_resumed(strategy):
    train(f"{strategy}_killed", strategy, kill_at(6))
    return train(f"{strategy}_straight", strategy), train(f"{strategy}_killed", strategy)


if __name__ == "__main__":
    run_scenarios(dict.fromkeys(["ddp", "fsdp"], straight_and_resumed))
