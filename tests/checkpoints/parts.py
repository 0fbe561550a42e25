"""Runs that save, and ways to look at their files and to damage them."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import make_loader, make_trainer, seed

FOLDER = Path("result/checkpoints")


def run(*extensions, checkpoint=None, loader=None, epochs=3, **options):
    trainer = make_trainer(max_epochs=epochs, extensions=extensions, **options)
    trainer.extend(checkpoint or ext.Checkpoint())
    trainer.run(loader or make_loader(shuffle=True))
    return trainer


def names(folder=FOLDER):
    return {path.name for path in Path(folder).iterdir()}


def flip(path, position=2000):
    data = bytearray(path.read_bytes())
    data[position % len(data)] ^= 0x10
    path.write_bytes(data)


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def round_trip(value):
    torch.save(make_trainer(state_objects={"held": Holder(value)}).state_dict(), "state.pt")
    holder = Holder()
    make_trainer(state_objects={"held": holder}).load_state_dict(
        torch.load("state.pt", weights_only=True)
    )
    return holder.value


BASE = 4 * 1100 * 1100  # The bytes of the frozen layer.


def make_frozen_model(number=0, width=1100):
    seed(number)
    base = nn.Linear(width, width).requires_grad_(False)
    return nn.Sequential(nn.Linear(4, width), base, nn.Linear(width, 3))


def train_frozen(*more, model=None, epochs=3, out_dir="result", **checkpoint):
    """Return the weights at the end of each epoch, by iteration."""

    def note(manager):
        history[manager.iteration] = {k: v.clone() for k, v in model.state_dict().items()}

    model, history = model or make_frozen_model(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    options = {"max_epochs": epochs, "out_dir": out_dir, "extensions": more}
    trainer = ppx.Trainer(
        ppx.Handler(F.cross_entropy), models=model, optimizers=optimizer, **options
    )
    trainer.extend(note, trigger=(1, "epoch"), priority=-99)
    trainer.extend(ext.Checkpoint(**checkpoint))
    trainer.run(make_loader(8))
    return history
