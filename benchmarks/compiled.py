"""Handler(compile=True) over an eager hand-written loop with the same AdamW.

Every contender steps a scheduler each iteration, logs every 100, and saves each epoch. All but the
hand-written loop also draw a progress bar. Ignite and Lightning get a fused AdamW, once with
``torch.compile(model)`` and once without. Each run's first epoch, which holds the compile, is not
timed. ``python benchmarks/compiled.py mlp cnn`` times only those models.

Compile times are those of a new process, first with a cache that has not seen the model, and then
with that cache, as in a resume. All times are CPU seconds, which other work disturbs least.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import compiled_models as models
import ignite.engine
import ignite.handlers
import ignite.metrics
import lightning
import torch
from measure import Row, Terminal, interleave, micros, quiet, ratios, table

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

# By name: the steps in an epoch, and the target.
SMALL = {
    "mlp": (600, 0.30),
    "tabular": (200, 0.42),
    "small_transformer": (100, 0.40),
    "cnn": (150, 0.58),
}
OTHERS = {
    "wide_transformer": (10, 0.88),
    "residual_network": (40, None),
    "recurrent": (200, None),
    "llama_with_lora": (60, None),
}
EPOCHS = 3


class Job:
    """One model with its data, and the times at which a run's epochs begin."""

    def __init__(self, name, steps):
        self.model, self.loss_fn, batch = models.build(name)
        self.data, self.starts = [batch] * steps, []
        self.initial = {key: value.clone() for key, value in self.model.state_dict().items()}
        self.compiled_model = torch.compile(self.model)

    def begin(self, **options):
        self.model.load_state_dict(self.initial)
        self.starts.clear()
        optimizer = models.make_adamw(self.model, **options)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)

    def mark(self, *_):
        self.starts.append(time.process_time())

    def seconds_a_step(self):
        return (time.process_time() - self.starts[1]) / (len(self.data) * (EPOCHS - 1))

    def loss(self, model, batch):
        return self.loss_fn(model(batch[0]), batch[1]) if self.loss_fn else model(**batch).loss


def by_hand(job, folder):
    (optimizer, scheduler), total = job.begin(), 0.0
    for epoch in range(EPOCHS):
        job.mark()
        for step, batch in enumerate(job.data, 1):
            optimizer.zero_grad()
            loss = job.loss(job.model, batch)
            loss.backward()
            optimizer.step()
            scheduler.step()
            total += loss.item()
            if step % 100 == 0:
                with open(f"{folder}/log.jsonl", "a") as log:
                    print(json.dumps({"epoch": epoch, "loss": total / 100}), file=log)
                total = 0.0
        parts = job.model, optimizer, scheduler
        torch.save([part.state_dict() for part in parts], f"{folder}/last.pt")
    return job.seconds_a_step()


def ours(job, folder):
    optimizer, scheduler = job.begin()
    options = {"models": job.model, "optimizers": optimizer, "max_epochs": EPOCHS}
    trainer = ppx.Trainer(ppx.Handler(job.loss_fn, compile=True), out_dir=folder, **options)
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    trainer.extend(ext.LogReport(), trigger=(100, "iteration"))
    trainer.extend(ext.ProgressBar())
    trainer.extend(ext.Checkpoint(), trigger=(1, "epoch"))
    trainer.extend(job.mark, trigger=ppx.triggers.On("before_train_epoch"))
    trainer.run(job.data)
    return job.seconds_a_step()


def with_ignite(job, model, folder):
    (optimizer, scheduler), events = job.begin(fused=True), ignite.engine.Events
    engine = ignite.engine.create_supervised_trainer(model, optimizer, job.loss_fn)
    engine.add_event_handler(events.EPOCH_STARTED, lambda: job.mark())
    engine.add_event_handler(events.ITERATION_COMPLETED, lambda: scheduler.step())
    ignite.metrics.RunningAverage(output_transform=lambda loss: loss).attach(engine, "loss")
    ignite.handlers.ProgressBar(file=Terminal()).attach(engine, ["loss"])

    @engine.on(events.ITERATION_COMPLETED(every=100))
    def log():
        with open(f"{folder}/log.jsonl", "a") as file:
            print(json.dumps(engine.state.metrics), file=file)

    saved = {"model": job.model, "optimizer": optimizer, "scheduler": scheduler, "trainer": engine}
    engine.add_event_handler(events.EPOCH_COMPLETED, ignite.handlers.Checkpoint(saved, folder))
    engine.run(job.data, max_epochs=EPOCHS)
    return job.seconds_a_step()


def with_lightning(job, model, folder):
    optimizer, scheduler = job.begin(fused=True)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def on_train_epoch_start(self):
            job.mark()

        def training_step(self, batch):
            loss = job.loss(self.model, batch)
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    options = {"log_every_n_steps": 100, "enable_model_summary": False, "default_root_dir": folder}
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(max_epochs=EPOCHS, logger=logger, accelerator="cpu", **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(job.data, None, collate_fn=lambda b: b))
    return job.seconds_a_step()


def evaluate(job, evaluator, folder):
    start = time.process_time()
    evaluator.run(job.data)
    return (time.process_time() - start) / len(job.data)


def evaluation_row(name, job, rounds):
    metrics, runs = {"accuracy": ppx.metrics.accuracy}, {}
    for compiles in (True, False):
        handler = ppx.Handler(job.loss_fn, compile=compiles)
        runs[compiles] = partial(evaluate, job, ppx.Evaluator(handler, job.model, metrics=metrics))
    with quiet():
        own, eager = interleave(runs, rounds).values()
    detail = f"{micros(own)} and {micros(eager)} a batch"
    return Row(f"{name}: compiled evaluation / eager", ratios(own, eager), detail, at_most=1)


def compile_seconds(name):
    command = [sys.executable, models.__file__, name]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def rows(rounds, names=(*SMALL, *OTHERS)):
    own_ratios, leads = [], []
    for name in names:
        steps, target = (SMALL | OTHERS)[name]
        cold, cached = compile_seconds(name), compile_seconds(name)
        torch.compiler.reset()
        job = Job(name, steps)
        runs = {"by hand": partial(by_hand, job), "ppx_hooks": partial(ours, job)}
        for peer, run in (("Ignite", with_ignite), ("Lightning", with_lightning)):
            if name in SMALL:
                runs[peer] = partial(run, job, job.model)
                runs[f"{peer}, compiled model"] = partial(run, job, job.compiled_model)
        with quiet():
            times = interleave(runs, rounds)
        hand, own = times.pop("by hand"), times.pop("ppx_hooks")
        detail = f"{micros(own)} and {micros(hand)} a step"
        pays = cold / (statistics.median(hand) - statistics.median(own))
        detail += f"; compiles in {cold:.0f} s, which pays after {pays:,.0f} steps"
        detail += f"; {cached:.1f} s from the cache"
        yield Row(f"{name}: compiled update / by hand", ratios(own, hand), detail, at_most=target)
        if name in SMALL:
            best = min(times, key=lambda peer: statistics.median(times[peer]))
            yield Row(f"{name}: the best peer / by hand", ratios(times[best], hand), best)
            own_ratios.append(ratios(own, hand))
            leads.append(ratios(times[best], own))
        yield evaluation_row(name, job, rounds)
    if len(leads) == len(SMALL):
        yield Row("Small models, geometric mean: compiled update / by hand", means(own_ratios))
        yield Row("Small models, geometric mean: best peer / ppx_hooks", means(leads), at_least=2)


def means(by_model):
    return [statistics.geometric_mean(of_round) for of_round in zip(*by_model, strict=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        print(table([]))
        for row in rows(3, sys.argv[1:] or (*SMALL, *OTHERS)):  # It takes a quarter of an hour.
            print(table([row]).splitlines()[-1], flush=True)
