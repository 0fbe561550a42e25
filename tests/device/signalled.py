"""A run with loader workers, whose process gets a signal: signalled.py OUT FORM [SIGNAL]."""

import os
import signal
import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.device import DEVICE, models
from tests.support import seed

out, form, *signals = sys.argv[1:]


def send(manager):
    if signals and manager.iteration == 13 and manager.ranks.is_main:
        os.kill(os.getpid(), signal.Signals[signals[0]])


seed()
model, rows = models.Attention(), TensorDataset(*torch.randint(20, (2, 40, 16)))
handler = ppx.Handler(F.cross_entropy, precision="bf16", clip_norm=1, compile=form == "compiled")
trainer = ppx.Trainer(
    handler,
    models=model,
    optimizers=torch.optim.AdamW(model.parameters(), 0.01),
    evaluator=ppx.Evaluator(handler, model, loader=DataLoader(rows, 8)),
    extensions=[ext.LogReport(), ext.EMA(), ext.Recover(), ext.Watchdog(), send],
    max_epochs=3,
    out_dir=out,
    device=DEVICE,
)
trainer.extend(ext.Distribute("fsdp" if form == "fsdp" else "ddp"))
trainer.extend(ext.Checkpoint(), trigger=(4, "iteration"))
trainer.run(DataLoader(rows, 4, shuffle=True, num_workers=2, pin_memory=True))
