"""Stock extensions: logs, plots, statistics and averages."""

import functools
import json
import random
import time

import torch

import ppx_hooks as ppx
from cases import case, idle, many_tensors, step_time, step_time_by_hand, timed, trainer_of
from ppx_hooks import extensions as ext

EACH_STEP = 1, "iteration"


@case("statistics", "`ParameterStatistics`, norms alone, 1,000 tensors", 1.5)
def statistics(scale):
    parts, steps = many_tensors(1000 * scale), 20

    def ours(folder):
        extension = ext.ParameterStatistics(of="weights", statistics="norm")
        return step_time(folder, range(steps + 2), steps, idle, parts, [(extension, EACH_STEP)])

    def by_hand(folder):
        keys = [f"weights/{name}/norm" for name, _ in parts[0].named_parameters()]
        weights = [weight.detach() for weight in parts[0].parameters()]

        def step(batch):
            return dict(zip(keys, torch.stack(torch._foreach_norm(weights)).tolist(), strict=True))

        return step_time_by_hand(range(steps), steps, step)

    return ours, by_hand


@case("ema", "`EMA`, 1,000 tensors, over one cached `foreach` call", 1.3)
def ema(scale):
    parts, steps = many_tensors(1000 * scale), 30

    def ours(folder):
        return step_time(folder, range(steps + 2), steps, idle, parts, [(ext.EMA(), None)])

    def by_hand(folder):
        weights = [weight.detach() for weight in parts[0].parameters()]
        averages = [weight.clone() for weight in weights]
        return step_time_by_hand(
            range(steps), steps, lambda batch: torch._foreach_lerp_(averages, weights, 0.001)
        )

    return ours, by_hand


def reporting(keys, steps, periods):
    """Return the sides for a step that returns `keys` floats, and a log for each period."""
    values = {f"value{n}": random.random() for n in range(keys)}

    def step(manager, batch):
        return dict(values)

    def ours(folder):
        logs = [(ext.LogReport(), (period, "iteration")) for period in periods]
        return step_time(folder, range(steps + 2), steps, step, extensions=logs)

    def by_hand(folder):
        sums = {period: dict.fromkeys(values, 0.0) for period in periods}

        def log(number):
            reported = step(None, None)
            for period, totals in sums.items():
                for key, value in reported.items():
                    totals[key] += value
                if number % period == 0:
                    with open(f"{folder}/{period}.jsonl", "a") as file:
                        print(json.dumps({k: v / period for k, v in totals.items()}), file=file)
                    totals.update(dict.fromkeys(totals, 0.0))

        return step_time_by_hand(range(1, steps + 1), steps, log)

    return ours, by_hand


@case("report-20", "Reporting 20 floats a step", 2.5)
def report_few(scale):
    return reporting(20 * scale, 3000, [100])


@case("report-500", "Reporting 500 floats a step into four logs", 2.5)
def report_many(scale):
    return reporting(500 * scale, 200, [50, 100, 150, 200])


def plot(keys, folder):
    values = {f"value{n}": random.random() for n in range(keys)}
    trainer, marks = trainer_of(folder, lambda manager, batch: values, max_epochs=20), []
    trainer.extend(ext.PlotReport())
    trainer.extend(
        lambda manager: marks.append(time.process_time()), "end", ppx.triggers.On("after_train")
    )
    trainer.run([0])
    return time.process_time() - marks[0]


def plot_by_hand(keys, folder):
    from matplotlib.figure import Figure

    def draw():
        figure = Figure(figsize=(12, keys))
        for number, axes in enumerate(figure.subplots(keys // 3, 3).flat):
            axes.plot(range(20), [random.random()] * 20)
            axes.set_title(f"value{number}")
        figure.savefig(f"{folder}/plot.png", dpi=100)

    return timed(draw)


@case("plot-60", "`PlotReport` with 60 keys, over 60 bare panels of matplotlib", 1)
def plot_some(scale):
    return functools.partial(plot, 60 * scale), functools.partial(plot_by_hand, 60)


@case("plot-1000", "`PlotReport` with 1,000 keys, over 60 keys", 1.5)
def plot_many(scale):
    return functools.partial(plot, 1000 * scale), functools.partial(plot, 60)
