"""Updates and evaluations of a small MLP, through each interface."""

import functools
import json
import threading

import psutil
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from cases import (
    Stopwatch,
    batches,
    case,
    mlp,
    step_time,
    step_time_by_hand,
    timed,
    trainer_of,
    update,
)
from ppx_hooks import extensions as ext

STEPS = 300
METRICS = {"accuracy": ppx.metrics.accuracy}


def usual_extensions(optimizer):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    return [
        (ext.LRScheduler(scheduler), (1, "iteration")),
        (ext.LogReport(), (100, "iteration")),
        (ext.ProgressBar(), None),
        (ext.Checkpoint(), None),
    ]


def usual_by_hand(data, folder):
    model, optimizer = mlp()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    watch, total = Stopwatch(STEPS), 0.0
    with open(f"{folder}/log.jsonl", "a") as log:
        for step, batch in enumerate(watch.over(data), 1):
            total += update(model, optimizer, batch).item()
            scheduler.step()
            if step % 100 == 0:
                print(json.dumps({"loss": total / 100}), file=log, flush=True)
                total = 0.0
    return watch.per_step


@case("handler", "MLP with a scheduler, a log, a bar and a `Checkpoint`: a `Handler`", 1.1)
def handler(scale):
    data = batches(STEPS + 2, 32 * scale)

    def ours(folder):
        parts = mlp()
        return step_time(folder, data, STEPS, None, parts, usual_extensions(parts[1]))

    return ours, functools.partial(usual_by_hand, data)


@case("function", "The same: a step function", 1.1)
def function(scale):
    data = batches(STEPS + 2, 32 * scale)

    def ours(folder):
        parts = mlp()

        def step(manager, batch):
            return {"loss": update(*parts, batch)}

        return step_time(folder, data, STEPS, step, parts, usual_extensions(parts[1]))

    return ours, functools.partial(usual_by_hand, data)


@case("manager", "The same: a loop of one's own", 1.1)
def manager(scale):
    data = batches(STEPS + 2, 32 * scale)

    def ours(folder):
        parts, watch = mlp(), Stopwatch(STEPS)
        manager = ppx.ExtensionsManager(*parts, max_iterations=STEPS + 1, out_dir=folder)
        for extension, trigger in usual_extensions(parts[1]):
            manager.extend(extension, trigger=trigger)
        watch.attach(manager)
        for batch in manager.resumable(data):
            with manager.run_iteration():
                ppx.report({"train/loss": update(*parts, batch)})
        return watch.per_step

    return ours, functools.partial(usual_by_hand, data)


@case("accumulate", "`accumulate=4`", 1.08)
def accumulate(scale):
    steps = STEPS // 3
    data = batches(4 * (steps + 2), 32 * scale)

    def ours(folder):
        return step_time(folder, data, steps, ppx.Handler(F.cross_entropy, accumulate=4))

    def by_hand(folder):
        model, optimizer = mlp()

        def step(group):
            optimizer.zero_grad()
            total, count = 0.0, sum(len(target) for _, target in group)
            for inputs, target in group:
                loss = F.cross_entropy(model(inputs), target) * (len(target) / count)
                loss.backward()
                total += loss.item()
            optimizer.step()

        return step_time_by_hand(zip(*[iter(data)] * 4, strict=True), steps, step)

    return ours, by_hand


class Counting(ppx.hooks.BaseHook):
    calls = 0

    def before_train_iter(self, trainer):
        self.calls += 1

    def after_train_iter(self, trainer, output, label, loss):
        self.calls += 1


@case("hooks", "Five `BaseHook`s, before and after each update", 1.08)
def base_hooks(scale):
    data, count = batches(STEPS + 2), 5 * scale

    def ours(folder):
        return step_time(folder, data, STEPS, extensions=[(Counting(), None) for _ in range(count)])

    def by_hand(folder):
        (model, optimizer), hooks = mlp(), [Counting() for _ in range(count)]

        def step(batch):
            for hook in hooks:
                hook.before_train_iter(None)
            optimizer.zero_grad()
            output = model(batch[0])
            loss = F.cross_entropy(output, batch[1])
            loss.backward()
            optimizer.step()
            results = output.detach(), batch[1], loss.detach()
            for hook in hooks:
                hook.after_train_iter(None, *results)

        return step_time_by_hand(data, STEPS, step)

    return ours, by_hand


def evaluate_by_hand(model, data):
    model.eval()
    loss = right = count = 0
    with torch.no_grad():
        for inputs, target in data:
            output = model(inputs)
            loss += F.cross_entropy(output, target).item() * len(target)
            right += (output.argmax(1) == target).sum().item()
            count += len(target)
    model.train()
    return {"val/loss": loss / count, "val/accuracy": right / count}


@case("evaluate", "A long evaluation, with loss and accuracy", 1.08)
def evaluate(scale):
    model, data = mlp()[0], batches(1000, 32 * scale)
    evaluator = ppx.Evaluator(ppx.Handler(F.cross_entropy), model, metrics=METRICS)
    torch.testing.assert_close(evaluator.run(data), evaluate_by_hand(model, data))
    return (
        lambda folder: timed(evaluator.run, data) / len(data),
        lambda folder: timed(evaluate_by_hand, model, data) / len(data),
    )


@case("evaluate-functions", "The same, with three metric functions of one's own", 1.08)
def evaluate_functions(scale):
    model, data = mlp()[0], batches(500, 32 * scale)
    metrics = {
        "accuracy": lambda output, target: (output.argmax(1) == target).float().mean(),
        "confidence": lambda output, target: output.softmax(1).amax(1).mean(),
        "margin": lambda output, target: output.topk(2).values.diff().mean(),
    }
    evaluator = ppx.Evaluator(ppx.Handler(F.cross_entropy), model, metrics=metrics)

    @torch.no_grad()
    def by_hand():
        sums = dict.fromkeys(["loss", *metrics], 0.0)
        for inputs, target in data:
            output, count = model(inputs), len(target)
            sums["loss"] += F.cross_entropy(output, target).item() * count
            for name, metric in metrics.items():
                sums[name] += metric(output, target).item() * count

    return (
        lambda folder: timed(evaluator.run, data) / len(data),
        lambda folder: timed(by_hand) / len(data),
    )


@case("short-epochs", "Epochs of one batch, with an evaluation and a log", 1.4)
def short_epochs(scale):
    train, val, epochs = batches(1, 32 * scale), batches(1, 32 * scale), 100

    def ours(folder):
        parts, watch = mlp(), Stopwatch(epochs)
        handler = ppx.Handler(F.cross_entropy)
        evaluator = ppx.Evaluator(handler, parts[0], metrics=METRICS)
        trainer = trainer_of(folder, handler, parts, evaluator=evaluator, max_epochs=epochs + 1)
        trainer.extend(ext.LogReport())
        watch.attach(trainer)
        trainer.run(train, val)
        return watch.per_step

    def by_hand(folder):
        model, optimizer = mlp()

        def epoch(number):
            row = {"epoch": number, "train/loss": update(model, optimizer, train[0]).item()}
            print(json.dumps(row | evaluate_by_hand(model, val)), file=log, flush=True)

        with open(f"{folder}/log.jsonl", "a") as log:
            return step_time_by_hand(range(epochs), epochs, epoch)

    return ours, by_hand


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


@case("logits", "Peak memory, with 50 MB of logits", 1.05, in_bytes=True)
def logits(scale):
    data = [(torch.randn(256, 4), torch.randint(50_000, (256,)))] * 2

    def parts():
        model = torch.nn.Linear(4, 50_000 * scale)
        return model, torch.optim.SGD(model.parameters(), lr=0.01)

    def ours(folder):
        trainer = trainer_of(folder, parts=parts(), max_epochs=1)
        trainer.extend(ext.LogReport())
        return peak_memory(trainer.run, data)

    def by_hand(folder):
        built = parts()
        return peak_memory(lambda: [update(*built, batch).item() for batch in data])

    return ours, by_hand
