"""`Handler(trim=True)` on real models and real text, beside other trainers.

Each row is one run on one thread, in a process of its own. It is timed in CPU seconds from the end
of its first update, which holds one-off work such as the check of trimming. TRL skips unscored
logits on GPUs alone, so its figure on a CPU flatters ppx_hooks.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import psutil
import torch
from fine_tuning_tasks import TASKS, TEXTS
from fine_tuning_trainers import SET_UPS, adam, first_rows, loader_of, ours
from measure import quiet
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import set_seed


class Result(NamedTuple):
    """`memory` is the most that the run adds to the imports, with the model, in GB."""

    speed: float
    memory: float
    positions: float
    first_update: float


class Meter:
    """Watches any trainer from outside, at the token embedding and at the optimizer."""

    def __init__(self, task):
        self._pad, self._tokens, self._positions = task.tokenizer.pad_token_id, 0, 0
        self._start, self._steps = None, []
        for part in task.model.modules():
            if isinstance(part, torch.nn.Embedding) and part.num_embeddings >= len(task.tokenizer):
                part.register_forward_pre_hook(self._count)
        register_optimizer_step_post_hook(lambda *_: self._steps.append(time.process_time()))

    def _count(self, embedding, inputs):
        self._start = self._start or time.process_time()
        if self._steps and torch.is_grad_enabled():
            self._tokens += int((inputs[0] != self._pad).sum())
            self._positions += inputs[0].numel()

    def result(self, memory):
        speed = self._tokens / (self._steps[-1] - self._steps[0])
        return Result(speed, memory, self._positions / self._tokens, self._steps[0] - self._start)


def measure(task_name, text, train, updates):
    before = psutil.Process().memory_info().rss
    with quiet(), tempfile.TemporaryDirectory() as folder:
        set_seed(0)
        task = TASKS[task_name](TEXTS[text]())
        meter = Meter(task)
        train(task, updates, folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return meter.result((peak * (1 if sys.platform == "darwin" else 1024) - before) / 1e9)


def in_a_process(function, *args):
    """A fork spares each run the imports, and has a peak of memory of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def by_hand(task, updates, folder):
    optimizer = adam(task.model.train())
    for number, batch in enumerate(loader_of(task, first_rows(task, updates)), 1):
        (task.model(**batch).loss / task.accumulate).backward()
        if number % task.accumulate == 0:
            torch.nn.utils.clip_grad_norm_(task.model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def one_length(text, rounds=5):
    """Return the time of trimming over that of a hand-written loop, where nothing is padded."""
    with quiet():
        task = TASKS["classifier"](TEXTS[text]())
    long = (row for row in task.rows if len(row["input_ids"]) >= 32)
    task.rows = [row | {"input_ids": row["input_ids"][:32]} for row in long]
    steps = []
    register_optimizer_step_post_hook(lambda *_: steps.append(time.process_time()))

    def seconds(train, **options):
        with tempfile.TemporaryDirectory() as folder:
            train(task, 4, folder, **options)
        return steps[-1] - steps[-4]

    return statistics.median(seconds(ours, trim=True) / seconds(by_hand) for _ in range(rounds))


def summarise(results):
    """Compare with the fastest peer of each kind on each task, and take geometric means."""
    rivals = {
        "The defaults": ({"defaults"}, "3"),
        "The best set-up with the same updates": ({"defaults", "tuned"}, "2"),
        "The best set-up of any kind": ({"defaults", "tuned", "sorted"}, "2"),
    }
    print("\n| Beside | Speed | Target | Peak memory |\n|---|---|---|---|")
    for name, (kinds, target) in rivals.items():
        speeds, memories = [], []
        for runs in results.values():
            own = [result for kind, result in runs if kind == "ours"]
            if own and (peers := [result for kind, result in runs if kind in kinds]):
                speeds.append(own[0].speed / max(peers).speed)
                memories.append(own[0].memory / max(peers).memory)
        if speeds:
            speed, memory = map(statistics.geometric_mean, (speeds, memories))
            print(f"| {name} | {speed:.2f}x | {target}x | {memory:.2f}x |")
    if own := [r.positions for runs in results.values() for kind, r in runs if kind == "ours"]:
        print(f"\nPositions a token: {statistics.geometric_mean(own):.2f} (target: at most 1.15)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [*(name for name in TASKS if name != "llama"), "one-length"]
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, "one-length"], default=usual)
    parser.add_argument("--trainers", nargs="+", default=[""], help="parts of their names")
    parser.add_argument("--text", choices=TEXTS, default="functions")
    parser.add_argument("--updates", type=int, default=2, help="those that are timed")
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    TEXTS[args.text]()
    print("| Task | Trainer | Tokens a second | Peak GB | Positions a token | First update, s |")
    print("|---|---|---|---|---|---|", flush=True)
    results = {}
    for task in args.tasks:
        for name, kind, train, tasks in SET_UPS:
            if task in tasks and any(part.lower() in name.lower() for part in args.trainers):
                result = in_a_process(measure, task, args.text, train, args.updates + 1)
                results.setdefault(task, []).append((kind, result))
                figures = "{:.0f} | {:.2f} | {:.2f} | {:.1f}".format(*result)
                print(f"| {task} | {name} | {figures} |", flush=True)
    summarise(results)
    if "one-length" in args.tasks:
        ratio = in_a_process(one_length, args.text)
        print(f"Rows of one length: {ratio:.3f} of a hand-written loop (target: at most 1.03)")


if __name__ == "__main__":
    main()
