"""A small real model, where a trainer's own cost shows most.

An MLP 64-64-10 on batches of 32 that are ready in memory. Each contender steps a scheduler every
iteration, logs the mean loss every 100, and saves a checkpoint every epoch. All but the
hand-written loop also draw a progress bar.
"""

import json
import statistics
import time
from functools import partial
from pathlib import Path

import ignite.engine
import ignite.handlers
import ignite.metrics
import lightning
import pytorch_pfn_extras as ppe
import torch
import torch.nn.functional as F
from measure import Row, Terminal, interleave, micros, millis, quiet, ratios, table
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

STEPS, FEW, EPOCHS = 1000, 10, 2
BUDGET = 60e-6  # The seconds that the loop may add to a step.


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)


def by_hand(data, folder, model, optimizer, scheduler):
    total = 0.0
    for epoch in range(EPOCHS):
        for step, (inputs, target) in enumerate(data, 1):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), target)
            loss.backward()
            optimizer.step()
            scheduler.step()
            total += loss.item()
            if step % 100 == 0:
                with open(f"{folder}/log.jsonl", "a") as log:
                    print(json.dumps({"epoch": epoch, "loss": total / 100}), file=log)
                total = 0.0
        torch.save(
            [part.state_dict() for part in (model, optimizer, scheduler)], f"{folder}/last.pt"
        )


def ours(data, folder, model, optimizer, scheduler, compile=False):
    options = {"models": model, "optimizers": optimizer, "max_epochs": EPOCHS, "out_dir": folder}
    trainer = ppx.Trainer(ppx.Handler(F.cross_entropy, compile=compile), **options)
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    trainer.extend(ext.LogReport(), trigger=(100, "iteration"))
    trainer.extend(ext.ProgressBar())
    trainer.extend(ext.Checkpoint())
    trainer.run(data)


def with_ignite(data, folder, model, optimizer, scheduler):
    events = ignite.engine.Events
    engine = ignite.engine.create_supervised_trainer(model, optimizer, F.cross_entropy)
    engine.add_event_handler(events.ITERATION_COMPLETED, lambda: scheduler.step())
    ignite.metrics.RunningAverage(output_transform=lambda loss: loss).attach(engine, "loss")
    ignite.handlers.ProgressBar(file=Terminal()).attach(engine, ["loss"])

    @engine.on(events.ITERATION_COMPLETED(every=100))
    def log():
        with open(f"{folder}/log.jsonl", "a") as file:
            print(json.dumps(engine.state.metrics), file=file)

    saved = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "trainer": engine}
    engine.add_event_handler(events.EPOCH_COMPLETED, ignite.handlers.Checkpoint(saved, folder))
    engine.run(data, max_epochs=EPOCHS)


def with_ppe(data, folder, model, optimizer, scheduler):
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, inputs, target):
            return {"loss": F.cross_entropy(self.model(inputs), target)}

    stock = ppe.training.extensions
    extensions = [
        stock.LRScheduler(scheduler, trigger=(1, "iteration")),
        stock.LogReport(trigger=(100, "iteration"), filename="log.jsonl", append=True),
        stock.ProgressBar(out=Terminal()),
        stock.snapshot(),
    ]
    options = {
        "extensions": extensions,
        "out_dir": folder,
        "options": {"train_report_keys": ["loss"]},
    }
    ppe.engine.create_trainer(ppe.to(WithLoss(), "cpu"), optimizer, EPOCHS, **options).run(data)


def with_lightning(data, folder, model, optimizer, scheduler, device="cpu"):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    options = {"log_every_n_steps": 100, "enable_model_summary": False, "default_root_dir": folder}
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS, logger=logger, accelerator=device, devices=1, **options
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(data, None, collate_fn=lambda batch: batch))


def train(contender, data, folder):
    """Return the seconds of a further step, and of a run of a few steps with its start and end."""
    times = []
    for batches in (data[:FEW], data):
        built, place = parts(), Path(folder, str(len(batches)))
        place.mkdir()
        start = time.process_time()
        contender(batches, str(place), *built)
        times.append(time.process_time() - start)
    return (times[1] - times[0]) / ((len(data) - FEW) * EPOCHS), times[0]


def rows(rounds):
    data = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(STEPS)]
    close = {"by hand": by_hand, "ppx_hooks": ours}
    peers = {"Ignite": with_ignite, "ppe": with_ppe, "Lightning": with_lightning}
    steps, short_runs = {}, {}
    for contenders, repeats in ((close, 2 * rounds), (peers, 2)):
        with quiet():
            runs = {name: partial(train, run, data) for name, run in contenders.items()}
            for name, results in interleave(runs, repeats).items():
                steps[name], short_runs[name] = zip(*results, strict=True)
    detail = ", ".join(f"{name} {micros(own)}" for name, own in steps.items())
    detail += f"; our start, end and two saves take {millis(short_runs['ppx_hooks'])}"
    own, hand = steps["ppx_hooks"], steps["by hand"]
    target = 1 + BUDGET / statistics.median(hand)
    yield Row("A step of the small MLP: ppx_hooks / by hand", ratios(own, hand), detail, target)


if __name__ == "__main__":
    print(table(rows(5)))
