"""Every Python sample in the manual runs.

A sample starts with the names of `setting`. If it leaves `trainer` unstarted, that is run too.
"""

import re

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from tests.support import ROOT, make_loader, make_trainer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


def setting():
    trainer = make_trainer(evaluate=True)
    optimizer = trainer.optimizers["main"]
    return {
        "__name__": "__main__",
        "torch": torch,
        "nn": torch.nn,
        "F": F,
        "ppx": ppx,
        "ext": ppx.extensions,
        "hooks": ppx.hooks,
        "triggers": ppx.triggers,
        "trainer": trainer,
        "handler": ppx.Handler(F.cross_entropy),
        "model": trainer.models["main"],
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "train_loader": make_loader(shuffle=True),
        "val_loader": make_loader(10),
    }


@pytest.mark.parametrize("code", SAMPLES)
def test_sample_runs(code):
    names = setting()
    exec(code, names)
    manager = names.get("manager", names["trainer"].manager)
    if manager.stage == "new":
        names["trainer"].run(names["train_loader"])
    assert manager.stopped
    assert manager.error is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
