"""What the tests of modes, averages, schedules and saved values share."""

import importlib
import importlib.util
import sys

import pytest
import schedulefree
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import Killed, kill_at, make_loader, seed

OPTIMIZERS = {
    "AdamW": lambda p: schedulefree.AdamWScheduleFree(p, lr=0.05),
    "reference": lambda p: schedulefree.SGDScheduleFreeReference(p, lr=0.05),
    "wrapper": lambda p: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(p, 0.1, 0.5)),
}


def timm_schedulers():
    """Import them without running ``timm/__init__``, which needs torchvision."""
    if "timm" not in sys.modules:
        sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    return importlib.import_module("timm.scheduler")


def trainer_of(model, optimizer=None, step=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    step = step or ppx.Handler(F.cross_entropy)
    if "max_iterations" not in options:
        options.setdefault("max_epochs", 3)
    return ppx.Trainer(step, models=model, optimizers=optimizer, **options)


def straight_and_resumed(build, kills=(5, 11), loader=None):
    """Run ``build(out_dir=..., extensions=...)`` once through, and once with crashes."""

    def run(out_dir, *extensions):
        seed()
        trainer = build(out_dir=out_dir, extensions=list(extensions))
        trainer.extend(ext.Checkpoint(), trigger=(2, "iteration"))
        trainer.run(make_loader(shuffle=True) if loader is None else loader)
        return trainer

    for kill in kills:
        with pytest.raises(Killed):
            run("killed", kill_at(kill))
    return run("straight"), run("killed")
