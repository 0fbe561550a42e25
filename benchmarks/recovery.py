"""What Recover and Watchdog cost a healthy run.

Each run steps a scheduler every iteration, logs every 100 and has a Checkpoint. The CPU time of its
steps is measured, after enough of them for Recover to be judging.
"""

import argparse
import time
from functools import partial

import compiled_models
import torch
import torch.nn.functional as F
from measure import Row, interleave, micros, quiet, ratios, table
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext


def small_mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return model, optimizer, (torch.randn(32, 64), torch.randint(10, (32,)))


def with_adamw(name):
    model, _, batch = compiled_models.build(name)
    return model, compiled_models.make_adamw(model), batch


# What builds it, whether to compile, the steps to leave out and to time, and Recover's target.
CASES = {
    "Small MLP": (small_mlp, False, 100, 480, 1.1),
    "Tabular, with BatchNorm": (partial(with_adamw, "tabular"), False, 20, 64, None),
    "Wide transformer": (partial(with_adamw, "wide_transformer"), False, 2, 4, 1.03),
    "Small MLP, compiled": (small_mlp, True, 100, 480, None),
}


def train(case, extension, folder):
    build, compiles, warm_up, steps, _ = CASES[case]
    model, optimizer, batch = build()
    options = {"models": model, "optimizers": optimizer, "max_epochs": 1, "out_dir": folder}
    trainer = ppx.Trainer(ppx.Handler(F.cross_entropy, compile=compiles), **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    trainer.extend(ext.LogReport(), trigger=(100, "iteration"))
    trainer.extend(ext.Checkpoint(background=False))  # A write must not reach into the timed steps.
    if extension is not None:
        trainer.extend(extension())
    clocks, ends = [], ppx.triggers.ManualScheduleTrigger([warm_up, warm_up + steps], "iteration")
    trainer.extend(lambda _: clocks.append(time.process_time()), trigger=ends)
    trainer.run([batch] * (warm_up + steps + 1))
    assert not trainer.manager.out_dir.joinpath("events.jsonl").exists()
    return (clocks[1] - clocks[0]) / steps


def rows(rounds, cases=CASES):
    for case in cases:
        extensions = [None, ext.Recover, *([ext.Watchdog] if case == "Small MLP" else [])]
        with quiet():
            times = interleave({e: partial(train, case, e) for e in extensions}, 4 * rounds)
        plain = times.pop(None)
        for extension, own in times.items():
            target = CASES[case][-1] if extension is ext.Recover else None
            work = f"{case}: with {extension.__name__} / without"
            detail = f"{micros(own)} and {micros(plain)} a step"
            yield Row(work, ratios(own, plain), detail, at_most=target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(table(rows(args.rounds, args.cases)))
