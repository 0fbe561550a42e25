"""Every kind of loader, and a loop around a bare Feed that is quick enough to stop anywhere."""

import copy
import functools
import random

import numpy as np
import torch
from torch.utils.data import ChainDataset, DataLoader, RandomSampler, SubsetRandomSampler
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from ppx_hooks._support.rng import GlobalGenerators
from ppx_hooks._support.serialization import codec
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager.training_data import TrainingData
from ppx_hooks.streams import Shuffle
from tests.data import parts
from tests.data.parts import Buffered, CountsPasses, Noisy
from tests.support import seed

TWO = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def chained():
    return ChainDataset([CountsPasses(), CountsPasses(12)])


def shared_generator():
    data = Noisy()
    data.generator = generator = torch.Generator().manual_seed(0)
    collate = lambda rows: (torch.rand(2, generator=generator), rows)  # noqa: E731
    return DataLoader(data, batch_sampler=parts.LazyBatches(generator), collate_fn=collate)


def closure():
    passes = 0

    class Counted:
        def __iter__(self):
            return advance()

    def advance():
        nonlocal passes
        passes += 1
        return (torch.tensor([passes, n]) for n in range(6))

    stream = Counted()
    stream.advance = advance
    return stream


IN_PROCESS = {
    "list": lambda: [parts.sample(n) for n in range(6)],
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "subset sampler": lambda: DataLoader(Noisy(), 2, sampler=SubsetRandomSampler(range(5, 16))),
    "lazy sampler": lambda: DataLoader(Noisy(), batch_sampler=parts.LazyBatches()),
    "sampler that is told": lambda: DataLoader(Noisy(), 3, sampler=parts.ShufflesWhenTold()),
    "dataset that is told": lambda: DataLoader(parts.DrawsWhenTold(), 4),
    "shared generator": shared_generator,
    "in place": lambda: DataLoader(Noisy(), batch_sampler=parts.InPlaceBatches()),
    "stateful sampler": lambda: DataLoader(
        Noisy(), 4, sampler=StatefulDistributedSampler(Noisy(), 1, 0)
    ),
    **{
        f"{library} buffer": lambda library=library: DataLoader(Buffered(library=library), 4)
        for library in ("torch", "python", "numpy")
    },
    "chain": lambda: DataLoader(chained(), 4),
    "late counter": lambda: DataLoader(CountsPasses(late=True), 2),
    "Shuffle of a source that draws": lambda: DataLoader(Shuffle(parts.RarelyMasks(), 20), 4),
    "Shuffle of a counter": lambda: DataLoader(Shuffle(CountsPasses(), 10), 2),
    "Shuffle in torchdata": lambda: StatefulDataLoader(Shuffle(parts.RarelyMasks(), 20), 4),
    "cursor": lambda: DataLoader(parts.GoesOn(), 2),
    "closure": closure,
    "lazy loading": lambda: DataLoader(parts.LoadsLazily(), 4),
    "webdataset": lambda: DataLoader(parts.web_dataset(), 4),
    "WebLoader": lambda: parts.web_loader(parts.web_dataset()),
    "Hugging Face": parts.hugging_face,
    "Hugging Face buffer": lambda: parts.hugging_face(buffer=8),
    "Hugging Face wrapped": lambda: parts.Wrapper(parts.hugging_face(buffer=8)),
    "Hugging Face in torchdata": lambda: parts.hugging_face(buffer=8, kind=StatefulDataLoader),
    "state that wraps": lambda: DataLoader(parts.KeepsItsPlace(True), 4),
    "state that stays": lambda: DataLoader(parts.KeepsItsPlace(False), 4),
    "state that lags": lambda: DataLoader(parts.CountsLate(), 4),
    "state that lags, sampler": lambda: StatefulDataLoader(
        range(24), 4, sampler=parts.CountsLate()
    ),
    "state inside a chain": lambda: DataLoader(ChainDataset([parts.KeepsItsPlace(False)]), 4),
    "torchdata": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True),
    "torchdata chain": lambda: StatefulDataLoader(chained(), 4),
    "torchdata stream": lambda: StatefulDataLoader(Buffered(), 4),
    "torchdata's nodes": lambda: nodes.Loader(
        nodes.Batcher(nodes.SamplerWrapper(RandomSampler(range(24))), 4)
    ),
    "wrapper without a state": lambda: parts.OffersAState(DataLoader(CountsPasses(), 2)),
    "late generator": lambda: DataLoader(Noisy(), 4, collate_fn=parts.Masking()),
    "late generator, stream": lambda: DataLoader(
        parts.KeepsItsPlace(False), 4, collate_fn=parts.Masking()
    ),
    "collator with a state": lambda: DataLoader(Noisy(), 4, collate_fn=parts.CountsBatches()),
    "data frame": lambda: DataLoader(parts.ShufflesATable(is_frame=True), 4),
    "array of objects": lambda: DataLoader(parts.ShufflesATable(is_frame=False), 4),
}
WITH_WORKERS = {
    "lazy sampler, workers": lambda: DataLoader(Noisy(), batch_sampler=parts.LazyBatches(), **TWO),
    "shuffled, persistent": lambda: DataLoader(Noisy(), 4, shuffle=True, **PERSISTENT),
    "buffer, workers": lambda: DataLoader(Buffered(), 4, **TWO),
    "buffer, persistent": lambda: DataLoader(Buffered(26), 4, drop_last=True, **PERSISTENT),
    "chain, persistent": lambda: DataLoader(chained(), 4, **PERSISTENT),
    "webdataset, persistent": lambda: DataLoader(parts.web_dataset(), 4, **PERSISTENT),
    "WebLoader, workers": lambda: parts.web_loader(Buffered(), **TWO),
    "WebLoader, persistent": lambda: parts.web_loader(Buffered(), **PERSISTENT),
    "Hugging Face, persistent": lambda: parts.hugging_face(buffer=4, **PERSISTENT),
    "Shuffle, persistent": lambda: DataLoader(Shuffle(Buffered(), 8), 4, **PERSISTENT),
    "state, workers": lambda: DataLoader(parts.KeepsItsPlace(False), 4, **TWO),
    "state, persistent": lambda: DataLoader(parts.CountsInItsState(), 2, **PERSISTENT),
    "Hugging Face, workers": lambda: parts.hugging_face(**TWO),
    "torchdata, workers": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True, **TWO),
    "torchdata, persistent": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True, **PERSISTENT),
    "torchdata chain, persistent": lambda: StatefulDataLoader(chained(), 4, **PERSISTENT),
    "torchdata stream, persistent": lambda: StatefulDataLoader(Buffered(), 4, **PERSISTENT),
}
KINDS = IN_PROCESS | WITH_WORKERS
#: Reading these changes attributes that no state holds, so one process cannot go back in them.
REMEMBERING = {
    *("sampler that is told", "in place", "chain", "late counter", "cursor", "closure"),
    *("webdataset", "WebLoader", "torchdata chain", "wrapper without a state"),
    *("lazy loading", "data frame", "array of objects", "late generator", "late generator, stream"),
    "Shuffle of a counter",
}


def step():
    """Draw from all global generators, as a training step may, and say what came."""
    return torch.randn(700)[0].item(), random.gauss(0, 1), np.random.randn(3)[0].item()


def listed(batch):
    if isinstance(batch, torch.Tensor):
        return batch.tolist()
    return list(map(listed, batch)) if isinstance(batch, list | tuple) else batch


@functools.cache
def by_hand(make, epochs=3):
    seed()
    loader, seen = make(), []
    seed()
    for epoch in range(epochs):
        holders = [getattr(loader, "inner", loader)]
        holders += [getattr(holders[0], name, None) for name in ("sampler", "dataset")]
        for holder in holders + list(getattr(holders[2], "datasets", ())):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
        seen += [(listed(batch), step()) for batch in loader]
    return seen


class Run:
    """The calls that the manager makes on a feed."""

    def __init__(self, make, ranks=None):
        seed()
        self.ranks = ranks or Ranks()
        loader = make()
        seed(self.ranks.rank)
        self.data = TrainingData(None)
        self.data.use(loader, None, 1)
        self.data.open(self.ranks, is_saved=True)
        self.feed = self.data.feed
        self.feed.plan(ends_epochs=True, saves_failures=True)

    def steps(self, count, states=None, look_ahead=True):
        seen = []
        for _ in range(count):
            (batch,), _ = self.feed.take_update(1)
            seen.append((listed(batch), step()))
            if look_ahead:
                self.feed.has_ended(will_save=states is not None)
                self.feed.claim_end()
            if states is not None:
                states.append(self.state())
        return seen

    def state(self):
        state = {"feed": self.feed.state_dict(), "random": GlobalGenerators().capture()}
        return copy.deepcopy(codec.encode(state))

    def load(self, state, ranks_before=None, changed="raise"):
        state, before = codec.decode(state), ranks_before or self.ranks.size
        same = self.feed.verify(state["feed"], before, changed)
        self.data.go_to(state["feed"], before, same, changed)
        GlobalGenerators().restore(state["random"])
        return self

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.feed.close()


def assert_resumes(make, count, places, start=Run):
    """A new run goes on from each place as the first has. Return their feeds' last states."""
    states, ends = [], []
    with start(make) as run:
        seen = run.steps(count, states)
    for place in places:
        with start(make).load(states[place - 1]) as run:
            assert run.steps(count - place) == seen[place:], place
            ends.append(run.feed.state_dict())
    return ends
