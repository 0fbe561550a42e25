"""The cost of an empty step while extensions wait, beside ppe, Ignite and Lightning."""

import itertools
import time
from functools import partial

import ignite.engine
import lightning
import pytorch_pfn_extras as ppe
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


def parts():
    model = torch.nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0)


def ours(waiting, folder):
    (model, optimizer), data = parts(), Stopwatch(200_000)
    options = {"models": model, "optimizers": optimizer, "max_epochs": 1, "out_dir": folder}
    trainer = ppx.Trainer(lambda manager, batch: None, **options)
    for n in range(waiting):
        trainer.extend(lambda manager: None, f"waiting{n}", (NEVER + n, "iteration"))
    trainer.run(data)
    return data.per_step()


def with_ppe(waiting, folder):
    class Idle(ppe.handler.BaseLogic):
        pass

    (model, optimizer), data = parts(), Stopwatch(2000)
    ppe.to(model, "cpu")
    trainer = ppe.engine.create_trainer(model, optimizer, 1, out_dir=folder, logic=Idle())
    for n in range(waiting):
        trainer.extend(lambda manager: None, f"waiting{n}", (NEVER + n, "iteration"))
    trainer.run(data)
    return data.per_step()


def with_ignite(waiting, folder):
    engine, data = (
        ignite.engine.Engine(lambda engine, batch: None),
        Stopwatch(2000 if waiting else 20_000),
    )
    for n in range(waiting):
        event = ignite.engine.Events.ITERATION_COMPLETED(every=NEVER + n)
        engine.add_event_handler(event, lambda engine: None)
    engine.run(data)
    return data.per_step()


def with_lightning(waiting, folder):
    class Idle(lightning.LightningModule):
        automatic_optimization = False

        def training_step(self, batch):
            pass

        def configure_optimizers(self):
            pass

    class Waiting(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if (index + 1) % NEVER == 0:
                raise AssertionError

    data, callbacks = Stopwatch(400), [Waiting() for _ in range(waiting)]
    trainer = lightning.Trainer(
        max_epochs=1, barebones=True, callbacks=callbacks, accelerator="cpu"
    )
    trainer.fit(Idle(), data)
    return data.per_step()


def rows(rounds):
    runs = {"ppx_hooks": ours, "Ignite": with_ignite, "ppe": with_ppe, "Lightning": with_lightning}
    targets = {0: 6, 20: 40, 200: 120}
    contenders = {(name, n): partial(run, n) for n in targets for name, run in runs.items()}
    with quiet():
        times = interleave(contenders, rounds)
    for n, target in targets.items():
        best = list(map(min, times["Ignite", n], times["ppe", n]))
        detail = ", ".join(f"{name} {micros(times[name, n])}" for name in runs)
        work = f"Empty step, {n} waiting: the faster of Ignite and ppe / ours"
        yield Row(work, ratios(best, times["ppx_hooks", n]), detail, at_least=target)
    # A ratio near 1 needs its two sides next to each other in time, and more rounds.
    many, none = interleave({n: partial(ours, n) for n in (2000, 0)}, rounds * 6).values()
    yield Row("Empty step: 2,000 waiting / none", ratios(many, none), micros(many), at_most=1.1)


if __name__ == "__main__":
    print(table(rows(5)))
