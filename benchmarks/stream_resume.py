"""The time to resume the pretraining guide's stream deep in an epoch, over that near its start.

    python benchmarks/stream_resume.py
    torchrun --nproc-per-node 2 benchmarks/stream_resume.py

The stream is parquet files, tokenised, shuffled and packed in two workers of each rank. The time
runs from `Trainer.run` to the first update, on rank 0.
"""

import argparse
import os
import random
import shutil
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
import torch.distributed as dist
from datasets import Dataset, IterableDataset
from measure import Row, millis, quiet, ratios, table
from tokenizers import ByteLevelBPETokenizer
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

BATCH, LENGTH, BUFFER, FILES, SHALLOW = 4, 128, 1000, 16, 50
PARAGRAPHS = "\n\n".join(topics.values()).split("\n\n")
RANKS, IS_MAIN = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK", "0") == "0"


def write_corpus(folder, batches):
    """Write enough text that the deep place lies within the first epoch."""
    documents = batches * RANKS * BATCH * LENGTH // 100 + 4 * BUFFER * RANKS
    for number in range(FILES):
        chance = random.Random(number)
        texts = ["\n".join(chance.choices(PARAGRAPHS, k=4)) for _ in range(documents // FILES)]
        Dataset.from_dict({"text": texts}).to_parquet(folder / f"{number}.parquet")


def cpu_seconds():
    """Return the CPU time of this process and its live workers."""
    own = psutil.Process()
    return sum(sum(p.cpu_times()[:2]) for p in (own, *own.children()))


def train(corpus, tokenizer, out_dir, iterations):
    """Return the wall time and the CPU time to the first update."""
    files = [str(corpus / f"{number}.parquet") for number in range(FILES)]
    rows = IterableDataset.from_parquet(files, cache_dir=str(corpus / "cache"))
    rows = rows.map(lambda r: {"input_ids": tokenizer.encode(r["text"]).ids}, remove_columns="text")
    stream = ppx.streams.Pack(ppx.streams.Shuffle(rows, BUFFER), LENGTH)
    first = []

    def step(manager, batch):
        if not first:
            first.extend((time.perf_counter(), cpu_seconds()))

    model = torch.nn.Linear(1, 1)
    trainer = ppx.Trainer(
        step,
        models=model,
        optimizers=torch.optim.SGD(model.parameters()),
        max_iterations=iterations,
        out_dir=out_dir,
        extensions=[ext.Checkpoint(), ext.Distribute()],
    )
    began = time.perf_counter(), cpu_seconds()
    trainer.run(DataLoader(stream, BATCH, num_workers=2))
    assert (trainer.iteration, trainer.epoch) == (iterations, 0)
    return first[0] - began[0], first[1] - began[1]


def on_main(function):
    result = [function() if IS_MAIN else None]
    if RANKS > 1:
        dist.broadcast_object_list(result)
    return result[0]


def measure(folder, deep, rounds):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(PARAGRAPHS, vocab_size=2000, show_progress=False)
    on_main(lambda: write_corpus(folder, deep))
    times = {SHALLOW: [], deep: []}
    for depth in times:
        train(folder, tokenizer, folder / f"at_{depth}", depth)
    for number in range(rounds):
        for depth in reversed(times) if number % 2 else times:
            saved, copy = folder / f"at_{depth}", folder / f"at_{depth}_{number}"
            on_main(lambda saved=saved, copy=copy: shutil.copytree(saved, copy))
            times[depth].append(train(folder, tokenizer, copy, depth + 1))
    for column, clock in enumerate(("wall", "CPU")):
        far, near = ([pair[column] for pair in times[depth]] for depth in (deep, SHALLOW))
        work = f"A resume at batch {deep:,} over one at {SHALLOW}, {RANKS} rank(s), {clock} time"
        yield Row(work, ratios(far, near), f"{millis(far)} and {millis(near)}", at_most=1.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deep", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if RANKS > 1:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as own, quiet():
        rows = list(measure(Path(on_main(lambda: own)), options.deep, options.rounds))
    if IS_MAIN:
        print(table(rows))


if __name__ == "__main__":
    main()
