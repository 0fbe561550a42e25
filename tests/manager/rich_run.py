"""A run with state in every place, into which a test can put a fault."""

import errno
import os
import signal
import time
import weakref

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.models.modules import is_sharded, local_part
from ppx_hooks._support.serialization.codec import map_tensors
from ppx_hooks.triggers import MinValueTrigger, On, OnceTrigger
from tests.data.parts import Noisy, Stream
from tests.support import make_trainer, read_log


class Fault:
    """Goes off at the n-th time that the run passes a place while it trains."""

    def __init__(self, place=None, nth=1, how="error"):
        self.place, self.left, self.how = place, nth, how
        self.manager = self.at = self.when = None

    def __call__(self, place):
        if place != self.place or self.manager is None or self.manager.stage != "training":
            return
        self.left -= 1
        if self.left:
            return
        self.at, self.when = self.manager.iteration, time.monotonic()
        if self.how == "error":
            raise OSError(errno.EIO, f"a fault in the {place}")
        os.kill(os.getpid(), signal.SIGINT if self.how == "Ctrl-C" else signal.SIGTERM)
        if self.how == "stall":
            time.sleep(30)


class Samples(Noisy):
    def __init__(self, fault, place, size):
        super().__init__(size)
        self.check = lambda: fault(place)

    def __getitem__(self, index):
        sample = super().__getitem__(index)  # The fault comes after it has drawn random numbers.
        self.check()
        return sample


class Flow(Stream):
    def __init__(self, fault):
        super().__init__(14)
        # The fault counts its calls, which must not pass for a state of the stream.
        out_of_sight = weakref.ref(fault)
        self.check = lambda: out_of_sight()("loader")

    def __iter__(self):
        for sample in super().__iter__():
            self.check()
            yield sample


class Firings:
    """Notes each call with what it could see of the run, and draws a random number."""

    def __init__(self, at_tick=True):
        self.seen, self._at_tick = [], at_tick

    def __call__(self, manager):
        seen = [manager.iteration, manager.epoch, torch.rand(()).item()]
        if self._at_tick:
            gradient = local_part(manager.models["main"][0].weight.grad)
            seen += [gradient.sum().item(), manager.batch[0].sum().item(), manager.count]
            seen += [manager.outputs.output.sum().item(), float(manager.observation["train/loss"])]
        self.seen.append(seen)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Rows(ext.RowWriter):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.rows = fault, []

    def write(self, manager, row):
        self.fault("log")
        self.rows.append({key: value for key, value in row.items() if key != "elapsed_time"})

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


class RichRun:
    def __init__(self, out_dir, fault=None, *, stream=False, accumulate=1, every=2, saves=True):
        fault = fault or Fault()

        def metric(output, target):
            fault("metric")
            return output.mean()

        handler = ppx.Handler(F.cross_entropy, accumulate=accumulate)
        self.trainer = trainer = make_trainer(handler, max_iterations=8, out_dir=out_dir)
        self.manager = fault.manager = trainer.manager
        self.out_dir, self.rows = out_dir, Rows(fault)
        self.data = DataLoader(Flow(fault) if stream else Samples(fault, "loader", 14), 4)
        validation = DataLoader(Samples(fault, "validation", 6), 2)
        evaluator = ppx.Evaluator(handler, trainer.models["main"], metrics={"mean": metric})
        evaluator.loader = validation
        shared, record = OnceTrigger() | (3, "iteration"), MinValueTrigger("train/loss")
        self.firings = []
        for trigger, priority in [
            (None, 400),
            (shared, 400),
            (record, 400),
            (None, 100),
            (shared, 100),
            (record, 100),
            (ppx.triggers.Reported("val/loss"), 100),
            (On("before_train_epoch") | On("after_train_epoch"), 100),
            (On("before_test") | On("after_test_iter", every=2), 100),
        ]:
            self.firings.append(Firings(at_tick=len(self.firings) < 7))
            trainer.extend(self.firings[-1], trigger=trigger, priority=priority)
        trainer.extend(evaluator, trigger=(every, "iteration"))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.optimizers["main"], patience=0)
        trainer.extend(ext.LRScheduler(plateau))
        trainer.extend(ext.EMA(0.5))
        trainer.extend(lambda _: ppx.report({"opened": 1}), trigger=On("before_train_epoch"))
        trainer.extend(self.rows, trigger=(3, "iteration"))
        trainer.extend(ext.LogReport(), trigger=(2, "iteration"))
        if saves:
            trainer.extend(ext.Checkpoint(), trigger=(1000, "iteration"))

    def run(self):
        """Train, and return all that must not depend on interruptions."""
        self.trainer.run(self.data)
        self.manager.ranks.exchange("the end of the test's run", None)
        state = self.trainer.state_dict()
        weights = state["models"], state["optimizers"]["main"]["state"]
        weights = map_tensors(weights, lambda t: (t.full_tensor() if is_sharded(t) else t).clone())
        seen = [firings.seen for firings in self.firings]
        return weights, seen, self.rows.rows, read_log(f"{self.out_dir}/log.jsonl")
