"""Extensions that wait cost nothing: an empty step with 2,000 of them, and with one."""

import itertools
import time
from functools import partial

import torch
from measure import Row, interleave, micros, quiet, ratios, table

import ppx_hooks as ppx

NEVER = 10**9


class Stopwatch(list):
    """Batches that note when the second and the last are fetched, which leaves set-up out."""

    def __init__(self, steps):
        super().__init__([0] * steps)

    def __iter__(self):
        self.times = []
        middle = itertools.repeat(0, len(self) - 2)
        return itertools.chain([0], self.note(), middle, self.note(), [0])

    def note(self):
        self.times.append(time.process_time())
        yield from ()

    def per_step(self):
        return (self.times[1] - self.times[0]) / (len(self) - 2)


def ours(waiting, folder):
    model, data = torch.nn.Linear(1, 1), Stopwatch(10_000)
    options = {"models": model, "optimizers": {}, "max_epochs": 1, "out_dir": folder}
    trainer = ppx.Trainer(lambda manager, batch: None, **options)
    for n in range(waiting):
        trainer.extend(lambda manager: None, f"waiting{n}", (NEVER + n, "iteration"))
    trainer.run(data)
    return data.per_step()


def rows(rounds):
    with quiet():
        many, one = interleave({n: partial(ours, n) for n in (2000, 1)}, 2 * rounds).values()
    detail = f"{micros(many)} and {micros(one)} a step"
    yield Row("Empty step: 2,000 waiting extensions / one", ratios(many, one), detail, at_most=1.1)


if __name__ == "__main__":
    print(table(list(rows(5))))
