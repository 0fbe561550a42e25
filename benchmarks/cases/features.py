"""The further features, each beside the lines that would do its job by hand."""

import functools
import math
import os
import subprocess
import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import ppx_hooks as ppx
from cases import (
    Stopwatch,
    batches,
    case,
    many_tensors,
    mlp,
    step_time,
    step_time_by_hand,
    timed,
    trainer_of,
    update,
)
from ppx_hooks import extensions as ext

STEPS = 300


def beside(scale, extensions, then):
    """Return the sides for some extensions, and for ``then(model, batch, loss)`` by hand."""
    data = batches(STEPS + 2, 32 * scale)

    def by_hand(folder):
        parts = mlp()
        return step_time_by_hand(
            data, STEPS, lambda batch: then(parts[0], batch, update(*parts, batch))
        )

    return lambda folder: step_time(folder, data, STEPS, extensions=extensions()), by_hand


@case("guard", "`NonFiniteGuard`", 1.1)
def guard(scale):
    return beside(
        scale,
        lambda: [(ext.NonFiniteGuard(), None)],
        lambda model, batch, loss: math.isfinite(loss.item()),
    )


@case("recover", "`Recover` and `Watchdog`, over a loop that checks its loss and gradients", 1.1)
def recover(scale):
    def check(model, batch, loss):
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        return math.isfinite(loss.item()) and math.isfinite(norm.item())

    return beside(scale, lambda: [(ext.Recover(), None), (ext.Watchdog(), None)], check)


@case("monitors", "`Timing`, `Throughput` and `Memory`, with a log", 1.1)
def monitors(scale):
    def extensions():
        watchers = [(kind(), None) for kind in (ext.Timing, ext.Throughput, ext.Memory)]
        return [*watchers, (ext.LogReport(), (100, "iteration"))]

    return beside(scale, extensions, lambda model, batch, loss: (loss.item(), os.times()))


@case("tokens", "A log that counts in tokens", 1.1)
def tokens(scale):
    return beside(
        scale,
        lambda: [(ext.LogReport(), (3200 * scale, "token"))],
        lambda model, batch, loss: (loss.item(), (batch[1] != -100).sum().item()),
    )


@case("batch-metrics", "`BatchMetrics`, with accuracy in every step", 1.1)
def batch_metrics(scale):
    data = batches(STEPS + 2, 32 * scale)

    def ours(folder):
        metrics = ext.BatchMetrics({"accuracy": ppx.metrics.accuracy})
        return step_time(folder, data, STEPS, extensions=[(metrics, None)])

    def by_hand(folder):
        model, optimizer = mlp()

        def step(batch):
            optimizer.zero_grad()
            output = model(batch[0])
            F.cross_entropy(output, batch[1]).backward()
            optimizer.step()
            return (output.argmax(1) == batch[1]).float().mean().item()

        return step_time_by_hand(data, STEPS, step)

    return ours, by_hand


@case("clipping", "`clip_norm`, on 100 tensors", 1.1)
def clipping(scale):
    data = [(torch.randn(4, 32), torch.randint(32, (4,)))] * 42

    def ours(folder):
        handler = ppx.Handler(F.cross_entropy, clip_norm=1)
        return step_time(folder, data, 40, handler, many_tensors(100 * scale))

    def by_hand(folder):
        model, optimizer = many_tensors(100 * scale)
        parameters = list(model.parameters())

        def step(batch):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()

        return step_time_by_hand(data, 40, step)

    return ours, by_hand


@case("language-model", "A GPT-2 of two small layers on padded rows, with `accumulate=2`", 1.1)
def language_model(scale):
    from transformers import GPT2Config, GPT2LMHeadModel

    labels = torch.randint(500, (4, 32 * scale))
    labels[1:, 20:] = -100
    data = [{"input_ids": labels.clamp(min=0), "labels": labels}] * 44

    def parts():
        sizes = {"vocab_size": 500, "n_embd": 64, "n_layer": 2, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    def by_hand(folder):
        model, optimizer = parts()

        def step(pair):
            optimizer.zero_grad()
            count = sum((batch["labels"][:, 1:] != -100).sum() for batch in pair)
            for batch in pair:
                model(**batch, num_items_in_batch=count).loss.backward()
            optimizer.step()

        return step_time_by_hand(zip(data[::2], data[1::2], strict=True), 20, step)

    return lambda folder: step_time(folder, data, 20, ppx.Handler(accumulate=2), parts()), by_hand


@case("engine", "A script for ppe: `engine.create_trainer`, over ppe's own", 1.1)
def engine(scale):
    import pytorch_pfn_extras as ppe

    data = batches(STEPS + 2, 32 * scale)

    class Classifier(torch.nn.Sequential):
        def forward(self, inputs, target):
            return {"loss": F.cross_entropy(super().forward(inputs), target)}

    def run(engine, folder):
        (model, optimizer), watch = mlp(), Stopwatch(STEPS)
        options = {"out_dir": folder, "options": {"train_report_keys": ["loss"]}}
        trainer = engine.create_trainer(ppe.to(Classifier(*model), "cpu"), optimizer, 1, **options)
        trainer.extend(ppe.training.extensions.LogReport(trigger=(100, "iteration")))
        marks = ppe.training.triggers.ManualScheduleTrigger([watch.SKIPPED, STEPS], "iteration")
        trainer.extend(watch.note, "stopwatch", marks)
        trainer.run(data)
        return watch.per_step

    return functools.partial(run, ppx.engine), functools.partial(run, ppe.engine)


def samples(scale):
    return DataLoader(TensorDataset(*batches(1, 6400 * scale)[0]), 32)


@torch.no_grad()
def outputs_by_hand(model, loader):
    outputs, targets = zip(*((model(inputs), target) for inputs, target in loader), strict=True)
    return torch.cat(outputs), torch.cat(targets)


@case("predict", "`predict`, on a `DataLoader`", 1.1)
def predict(scale):
    model, loader = mlp()[0], samples(scale)
    evaluator = ppx.Evaluator(ppx.Handler(F.cross_entropy), model)
    return (
        lambda folder: timed(evaluator.predict, loader),
        lambda folder: timed(outputs_by_hand, model, loader),
    )


@case("whole-set", "An evaluation with a `WholeSet` metric", 1.1)
def whole_set(scale):
    model, loader = mlp()[0], samples(scale)

    def accuracy(outputs, targets):
        return (outputs.argmax(1) == targets).float().mean()

    metrics = {"accuracy": ppx.metrics.WholeSet(accuracy)}
    evaluator = ppx.Evaluator(ppx.Handler(F.cross_entropy), model, metrics=metrics)

    def by_hand():
        joined = outputs_by_hand(model, loader)
        return accuracy(*joined), F.cross_entropy(*joined)

    return lambda folder: timed(evaluator.run, loader), lambda folder: timed(by_hand)


def process_time(*arguments):
    """Return the CPU seconds of a new Python process."""
    before = os.times()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


@case("status", "`ppx status` on a log of 20,000 rows, over a script that reads the log")
def status(scale):
    def with_run(arguments, folder):
        trainer = trainer_of(folder, lambda manager, batch: {"loss": 1.0}, max_epochs=1)
        trainer.extend(ext.LogReport())
        trainer.run([0])
        log = trainer.manager.out_dir / "log.jsonl"
        log.write_text(log.read_text() * 20_000 * scale)
        return process_time(*arguments, folder)

    script = "import json, sys; print([*map(json.loads, open(sys.argv[1] + '/log.jsonl'))][-1])"
    commands = ["-m", "ppx_hooks", "status"], ["-c", script]
    return [functools.partial(with_run, arguments) for arguments in commands]
