"""Updates and evaluations, through each interface."""

import functools
import json
import threading

import models
import psutil
import pytorch_pfn_extras as ppe
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from cases import (
    STEPS,
    Stopwatch,
    beside,
    case,
    parts_of,
    step_time,
    step_time_by_hand,
    texts,
    timed,
    trainer_of,
    update,
)
from ppx_hooks import extensions as ext

LOG_EVERY = 4


def usual_extensions(optimizer):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    return [
        (ext.LRScheduler(scheduler), (1, "iteration")),
        (ext.LogReport(), (LOG_EVERY, "iteration")),
        (ext.ProgressBar(), None),
        (ext.Checkpoint(), None),
    ]


def usual_by_hand(model, data, folder):
    model, optimizer = parts_of(model)
    scheduler, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999), []

    def step(batch):
        losses.append(update(model, optimizer, batch).loss.item())
        scheduler.step()
        if len(losses) == LOG_EVERY:
            print(json.dumps({"loss": sum(losses) / LOG_EVERY}), file=log, flush=True)
            losses.clear()

    with open(f"{folder}/log.jsonl", "a") as log:
        return step_time_by_hand(data, step)


def usual(model, data, make_step=lambda parts: None):
    def ours(folder):
        parts = parts_of(model)
        return step_time(folder, data, make_step(parts), parts, usual_extensions(parts[1]))

    return ours, functools.partial(usual_by_hand, model, data)


@case("handler", "A `Handler`, with a scheduler, a log, a bar and a `Checkpoint`")
def handler():
    return usual(models.llama(), texts())


@case("resnet", "The same, on the ResNet")
def resnet():
    return usual(models.resnet(), [models.images() for _ in range(STEPS)])


@case("function", "The same, with a step function")
def function():
    def make_step(parts):
        return lambda manager, batch: {"loss": update(*parts, batch).loss}

    return usual(models.llama(), texts(), make_step)


@case("own-loop", "The same, in a loop of one's own")
def own_loop():
    data = texts()

    def ours(folder):
        parts, watch = parts_of(models.llama()), Stopwatch()
        manager = ppx.ExtensionsManager(*parts, max_iterations=STEPS, out_dir=folder)
        for extension, trigger in usual_extensions(parts[1]):
            manager.extend(extension, trigger=trigger)
        watch.attach(manager)
        for batch in manager.resumable(data):
            with manager.run_iteration():
                ppx.report({"train/loss": update(*parts, batch).loss})
        return watch.per_step

    return ours, functools.partial(usual_by_hand, models.llama(), data)


@case("engine", "`engine.create_trainer`, over ppe's own")
def engine():
    data = texts()

    class WithLoss(torch.nn.Sequential):
        def forward(self, **batch):
            return {"loss": self[0](**batch).loss}

    def run(engine, folder):
        (model, optimizer), watch = parts_of(WithLoss(models.llama())), Stopwatch()
        options = {"out_dir": folder, "options": {"train_report_keys": ["loss"]}}
        trainer = engine.create_trainer(ppe.to(model, "cpu"), optimizer, 1, **options)
        trainer.extend(ppe.training.extensions.LogReport(trigger=(LOG_EVERY, "iteration")))
        marks = ppe.training.triggers.ManualScheduleTrigger(watch.marks, "iteration")
        trainer.extend(watch.note, "stopwatch", marks)
        trainer.run(data)
        return watch.per_step

    return functools.partial(run, ppx.engine), functools.partial(run, ppe.engine)


@case("accumulate", "`accumulate=2` and `clip_norm`")
def accumulate():
    data = texts(2 * STEPS)

    def by_hand(folder):
        model, optimizer = parts_of(models.llama())
        parameters = list(model.parameters())

        def step(pair):
            optimizer.zero_grad()
            count = sum((batch["labels"][:, 1:] != -100).sum() for batch in pair)
            for batch in pair:
                model(**batch, num_items_in_batch=count).loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()

        return step_time_by_hand(zip(data[::2], data[1::2], strict=True), step)

    return lambda folder: step_time(folder, data, ppx.Handler(accumulate=2, clip_norm=1)), by_hand


class Counting(ppx.hooks.BaseHook):
    calls = 0

    def before_train_iter(self, trainer):
        self.calls += 1

    def after_train_iter(self, trainer, output, label, loss):
        self.calls += 1


@case("hooks", "Five `BaseHook`s, before and after each update")
def base_hooks():
    return beside(lambda: [(Counting(), None) for _ in range(5)])


@torch.no_grad()
def outputs_by_hand(model, data):
    model.eval()
    outputs = [model(**batch) for batch in data]
    model.train()
    return outputs


def evaluation(model, data):
    def by_hand():
        loss = right = count = 0
        for batch, output in zip(data, outputs_by_hand(model, data), strict=True):
            loss += output.loss.item() * len(batch["labels"])
            right += (output.logits.argmax(1) == batch["labels"]).sum().item()
            count += len(batch["labels"])
        return {"val/loss": loss / count, "val/accuracy": right / count}

    evaluator = ppx.Evaluator(ppx.Handler(), model, metrics={"accuracy": ppx.metrics.accuracy})
    torch.testing.assert_close(evaluator.run(data), by_hand(), rtol=1e-5, atol=0)
    return lambda folder: timed(evaluator.run, data), lambda folder: timed(by_hand)


@case("evaluate", "An evaluation of the BERT on 30 batches, with loss and accuracy")
def evaluate():
    return evaluation(models.bert(), [models.sentences() for _ in range(30)])


@case("evaluate-resnet", "The same, of the ResNet")
def evaluate_resnet():
    return evaluation(models.resnet(), [models.images() for _ in range(30)])


@case("predict", "`predict` with the BERT, on a `DataLoader` of 30 batches")
def predict():
    model, rows = models.bert(), models.sentences(30 * models.ROWS)["input_ids"]
    loader = DataLoader([{"input_ids": row} for row in rows], models.ROWS)
    evaluator = ppx.Evaluator(ppx.Handler(), model)

    def by_hand():
        return torch.cat([output.logits for output in outputs_by_hand(model, loader)])

    return lambda folder: timed(evaluator.predict, loader), lambda folder: timed(by_hand)


def peak_memory(function, *args):
    """Return the most that the resident size grows during a call."""
    process, is_done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not is_done.wait(0.001):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    function(*args)
    is_done.set()
    watcher.join()
    return max(sizes) - sizes[0]


@case("logits", "Peak memory, with 50 MB of logits from one layer", 1.05, in_bytes=True)
def logits():
    data = [(torch.randn(256, 4), torch.randint(50_000, (256,)))] * 2

    def parts():
        model = torch.nn.Linear(4, 50_000)
        return model, torch.optim.SGD(model.parameters(), lr=0.01)

    def ours(folder):
        trainer = trainer_of(folder, ppx.Handler(F.cross_entropy), parts(), max_epochs=1)
        trainer.extend(ext.LogReport())
        return peak_memory(trainer.run, data)

    def train(model, optimizer):
        for inputs, target in data:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), target).backward()
            optimizer.step()

    return ours, lambda folder: peak_memory(train, *parts())
