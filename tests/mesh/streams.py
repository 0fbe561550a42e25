"""Streams that can be divided at their source, and runs over them."""

import contextlib
import io
import random
import tarfile
from functools import partial
from pathlib import Path

import datasets
import torch
import webdataset
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import Killed, kill_at, seed

FILES = [range(start, stop) for start, stop in [(0, 9), (9, 20), (20, 24), (24, 37)]]
SAMPLES = list(range(37))
decoded = set()  # What this process has read since the run's start.


def decode(number):
    decoded.add(int(number))
    return int(number)


class Own(IterableDataset):
    """It shuffles and augments from the global generator."""

    def __init__(self, files=FILES):
        self.files = files

    def split_by_rank(self, rank, size):
        return Own(self.files[rank::size])

    def __iter__(self):
        for file in self.files:
            for number in random.sample(file, len(file)):
                yield decode(number) + random.random() / 2


def rows_of(files):
    return ({"number": number} for file in files for number in file)


def hugging_face():
    stream = datasets.IterableDataset.from_generator(rows_of, gen_kwargs={"files": FILES})
    return stream.map(lambda row: {"number": decode(row["number"])}).shuffle(0, buffer_size=4)


def write_tars(folder):
    for index, file in enumerate(FILES):
        with tarfile.open(Path(folder, f"part{index}.tar"), "w") as archive:
            for number in file:
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = len(text := str(number).encode())
                archive.addfile(member, io.BytesIO(text))


def tars(folder=".", **options):
    files = f"{folder}/part{{0..3}}.tar"
    stream = webdataset.WebDataset(files, shardshuffle=4, detshuffle=True, seed=0, **options)
    return stream.map(lambda sample: decode(sample["txt"]))


KINDS = {"own": Own, "hugging face": hugging_face, "webdataset": tars}


def seen_in(out, stream, *, tensor=1, kill=None, epochs=1, **options):
    """Return the samples that a run trains on. With `kill`, that iteration is lost."""
    seen = []

    def step(manager, batch):
        batch = batch["number"] if isinstance(batch, dict) else batch
        if manager.count and manager.iteration + 1 != kill:
            seen.extend(batch.tolist())

    seed()
    model = nn.Sequential(nn.Linear(4, 4))
    trainer = ppx.Trainer(step, models=model, optimizers=[], max_epochs=epochs, out_dir=out)
    if tensor > 1:
        options |= {"mesh": {"tensor": tensor}, "plan": {"0": "colwise"}}
    trainer.extend(ext.Distribute(**options))
    trainer.extend(ext.Checkpoint(), trigger=(kill - 1 if kill else 1000, "iteration"))
    trainer.extend(kill_at(kill))
    trainer.extend(lambda _: decoded.clear(), trigger=ppx.triggers.On("before_train"))
    with contextlib.suppress(Killed):
        trainer.run(DataLoader(stream, 2))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    return seen


def divided(out, kind):
    return seen_in(out, KINDS[kind]()), sorted(decoded)


def resized(out, kind):
    """Four parts, then two pairs of ranks, then four ranks. One process ends the epoch."""
    stages = [{"kill": 2}, {"kill": 4, "tensor": 2}, {"kill": 5}]
    return [seen_in(out, KINDS[kind](), **stage) for stage in stages]


def resumed_leftovers(out):
    """After two parts, four ranks go on into the next epoch, with and without a kill."""
    for name in (out, f"{out}-straight"):
        seen_in(name, Own(), kill=3, tensor=2, epochs=2)
    pieces = [seen_in(out, Own(), kill=kill, epochs=2) for kill in (5, 11, None)]
    return [x for piece in pieces for x in piece], seen_in(f"{out}-straight", Own(), epochs=2)


def undivided(out):
    """Streams that must not be divided at the source, or not once more."""
    rank = torch.distributed.get_rank()
    runs = {
        "by the script": (Own().split_by_rank(rank, 4), {}),
        "by webdataset": (tars(nodesplitter=webdataset.split_by_node), {}),
        "skipping": (hugging_face().skip(5), {}),
        "batches": (Own(), {"shard": "batches"}),
    }
    return {name: seen_in(f"{out}/{name}", data, **how) for name, (data, how) in runs.items()}


SCENARIOS = {
    **{f"divided {kind}": partial(divided, kind=kind) for kind in KINDS},
    **{f"resized {kind}": partial(resized, kind=kind) for kind in KINDS},
    "begun alone": lambda out: seen_in(out, hugging_face()),
    "leftovers": resumed_leftovers,
    "undivided": undivided,
}
