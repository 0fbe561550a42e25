"""How data is divided, on two real ranks. The ranks run this file."""

import argparse
import collections
import functools
import os
import random
import warnings

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import ppx_hooks as ppx
from ppx_hooks._support.serialization import codec
from ppx_hooks.data.evaluation import evaluation_share
from ppx_hooks.distributed.topology import Ranks
from tests.data import parts
from tests.data.kinds import Run, listed
from tests.data.parts import Samples, sample
from tests.data.test_older_formats import fixture, migrated, upgraded
from tests.ranks import error_of, on_ranks

pytestmark = pytest.mark.timeout(300)
RANK = int(os.environ.get("RANK", 0))


class Buckets:
    """Samples have 1 to 5 tokens. A batch has samples of one length, and at most 8 tokens."""

    def __init__(self, sampler):
        self.base_sampler = sampler

    def __iter__(self):
        buckets = collections.defaultdict(list)
        for index in self.base_sampler:
            buckets[index % 5 + 1].append(index)
        for length, bucket in buckets.items():
            yield from (bucket[n : n + 8 // length] for n in range(0, len(bucket), 8 // length))

    def __len__(self):
        return sum(1 for _ in self)


class Shards(IterableDataset):
    """Three shards of eight samples, of which each rank takes every other."""

    def __init__(self, shuffled=False, noisy=False, ranks=2):
        self.shuffled, self.noisy, self.ranks = shuffled, noisy, ranks

    def __iter__(self):
        shards = random.sample(range(3), 3) if self.shuffled else range(3)
        own = [n for shard in shards[RANK :: self.ranks] for n in range(8 * shard, 8 * shard + 8)]
        for index in parts.own_share(own):
            inputs, target = sample(index)
            if self.noisy:
                inputs[1:] = torch.tensor([torch.rand(()), random.random(), np.random.rand()])
            yield inputs, target


class OnlyRankZero(IterableDataset):
    def __iter__(self):
        return map(sample, range(24 * (RANK == 0)))


class InOrderWithState(IterableDataset):
    next = start = 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        while self.next < 24:
            self.next += 1
            yield sample(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


class WholeBatches(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.utils.data.default_collate([sample(n) for n in range(index, 24, 3)])


def sharded(size, **options):
    return DistributedSampler(Samples(size), 2, RANK, **options)


def once():
    yield from DataLoader(Samples(24), 5)


LOADERS = {
    "even batches": lambda: DataLoader(Samples(24), 7, shuffle=True),
    "workers": lambda: DataLoader(parts.Samples(24), 5, shuffle=True, num_workers=1),
    "buckets": lambda: DataLoader(Samples(24), batch_sampler=Buckets(range(24))),
    "held sampler": lambda: DataLoader(Samples(23), batch_sampler=Buckets(sharded(23))),
    "padded": lambda: DataLoader(Samples(23), 4, sampler=sharded(23)),
    "padded pair": lambda: DataLoader(Samples(27), 4, sampler=sharded(27)),
    "unseeded noise": lambda: DataLoader(parts.UnseededNoise(24), 5),
    "unseeded sampler": lambda: DataLoader(Samples(24), batch_sampler=parts.UnseededBatches()),
    "batch_size=None": lambda: DataLoader(WholeBatches(), None),
    "subsets": lambda: DataLoader(Subset(Samples(24), [range(7), range(7, 24)][RANK]), 4),
    "list": lambda: list(DataLoader(Samples(24), 5)),
    "own lists": lambda: list(DataLoader(Shards(), 4)),
    "stream": lambda: DataLoader(parts.Buffered(), 5),
    "stream with a state": lambda: DataLoader(InOrderWithState(), 5),
    "shards": lambda: DataLoader(Shards(noisy=True), 4),
    "shards in pairs": lambda: DataLoader(Shards(noisy=True), 2),
    "shards in workers": lambda: DataLoader(Shards(noisy=True), 2, num_workers=1),
    "shards shuffled alike": lambda: DataLoader(Shards(shuffled=True, noisy=True), 4),
    "an empty shard": lambda: DataLoader(OnlyRankZero(), 8),
    "Hugging Face": lambda: parts.hugging_face(buffer=4),
    "torchdata": lambda: StatefulDataLoader(Samples(24), 5, shuffle=True),
}
LENGTHS = {"held sampler": 23, "padded": 23, "padded pair": 27}


def epoch_of(feed):
    batches = []
    while not (batches and feed.has_ended()):
        batches.append((listed(feed.take())[0], feed.size))
    return batches


def epochs(make, ranks, count=3):
    with Run(make, ranks) as run:
        return [epoch_of(run.feed) for _ in range(count)]


def inexact_places(make, ranks, length):
    """Return the places, up to an epoch's second batch, from which a feed gives other batches."""
    states, wrong = [], []
    with Run(make, ranks) as live:
        seen = live.steps(min(length, 6) + 3, states)
        for place in range(1, len(seen) - 1):
            with Run(make, ranks).load(states[place - 1]) as run:
                again = run.steps(1)
                state = run.state()
            again += live.load(state).steps(1)
            wrong += [place] * (again != seen[place : place + 2])
    return wrong


class Corrupt(Samples):
    broken = False

    def __getitem__(self, index):
        if Corrupt.broken and RANK == 1:
            raise OSError("a corrupt sample")
        return parts.augmented(index)


class CorruptStream(IterableDataset):
    def __iter__(self):
        return map(Corrupt().__getitem__, range(40))


def failure(make, ranks):
    with Run(make, ranks) as run:
        expected = run.steps(7)
    with Run(make, ranks) as run:
        seen, Corrupt.broken = run.steps(2), True
        with pytest.raises((OSError, RuntimeError), match="a corrupt sample"):
            while True:
                run.feed.has_ended()
                seen += run.steps(1, look_ahead=False)
        Corrupt.broken = False
        state = run.state()
    with Run(make, ranks).load(state) as run:
        return len(seen), seen + run.steps(7 - len(seen)) == expected


def unequal_batches(ranks):
    """Return the samples of evaluations whose batch size differs by rank, and a stream's errors."""
    data, size, errors = parts.Samples(13), 2 + ranks.rank, []
    loaders = DataLoader(data, size), DataLoader(data, size, sampler=DistributedSampler(data))
    shares = [evaluation_share(loader, ranks, None) for loader in loaders]
    stream = DataLoader(parts.InOrder(), size)
    for use in (
        lambda: evaluation_share(stream, ranks, None),
        Run(lambda: stream, ranks).feed.take,
    ):
        with pytest.raises(ValueError) as error:
            use()
        errors.append(str(error.value))
    return [[(listed(batch)[0], n) for batch, n in share] for share in shares], errors


class Divisible(parts.CountsPasses):
    def split_by_rank(self, rank, size):
        part = Divisible(late=True)
        part.numbers = range(12 * rank, 12 * rank + 12)
        return part


def rest_of_format_1(ranks):
    """Finish a pass that the first release began, which did not divide streams at their source."""
    place, batches = codec.decode(migrated(1, "counter 9"))["feed"], []
    with Run(lambda: DataLoader(Divisible(late=True), 2), ranks) as run:
        run.data.go_to(place, 1, True, "raise", [place])
        while not run.feed.has_ended():
            batches.append((listed(run.feed.take())[0], run.feed.size))
    return batches


def inexact_places_of_format_2(ranks):
    """The fixture has, by rank, places of that release with its batches up to an epoch's end."""
    makers = LOADERS | {
        "shards in workers": lambda: DataLoader(Shards(noisy=True), 4, num_workers=1)
    }
    wrong = []
    for (name, place), (state, expected) in fixture(2, "on_ranks")[ranks.rank].items():
        # A new epoch of these has another order, or augments its first batches with other numbers.
        if name.startswith(("unseeded", "shards")) and not codec.decode(state)["feed"]["midway"]:
            continue
        with Run(makers[name], ranks).load(upgraded(2, state)) as run:
            seen = [(run.steps(1)[0][0], run.feed.size) for _ in expected]
        if [None if size == 0 else batch for batch, size in seen] != expected:
            wrong.append((name, place))
    return wrong


def unseeded_shuffle():
    rows = datasets.Dataset.from_dict({"index": range(240)}).to_iterable_dataset(4)
    return DataLoader(rows.shuffle(), 8, collate_fn=parts.collate_rows)


OPTIONS, SETTINGS = argparse.Namespace(rank=RANK), {"rank": RANK}


@functools.cache
def own_number():
    return dist.get_rank()


def is_own(index):
    return index % 2 == own_number()


class KeepsItsOwn:
    def __call__(self, row):
        return row["index"] % 2 == self.number

    @property
    def number(self):
        return int(os.environ["RANK"])


FILTERS = {
    "helpers": lambda row: is_own(row["index"]),
    "options": lambda row: row["index"] % 2 == OPTIONS.rank,
    "a dict": lambda row: row["index"] % 2 == SETTINGS["rank"],
    "a default": lambda row, rank=RANK: row["index"] % 2 == rank,
    "an object": KeepsItsOwn(),
    "no rank": lambda row: round(row["index"]) >= 0,
}


def filtered(keeps, ranks):
    """Return an epoch of a stream that may shard itself, and the parts it was divided into."""
    rows = datasets.Dataset.from_dict({"index": range(24)}).to_iterable_dataset(4).filter(keeps)
    with Run(lambda: DataLoader(rows, 3, collate_fn=parts.collate_rows), ranks) as run:
        return epoch_of(run.feed), run.feed.state_dict()["parts"]


class HoldsAnUnseeded(IterableDataset):
    def __init__(self):
        self.generator = random.Random()

    def __iter__(self):
        yield from self.generator.sample(range(240), 240)


class MakesAnUnseeded(IterableDataset):
    def __iter__(self):
        yield from random.Random().sample(range(240), 240)


def refusals(ranks):
    """Return what training and an evaluation say of streams that may or may not be shards."""
    makers = [
        unseeded_shuffle,
        lambda: DataLoader(HoldsAnUnseeded(), 8),
        lambda: DataLoader(MakesAnUnseeded(), 8),
        lambda: DataLoader(parts.UnseededNoiseStream(), 5),
    ]
    return [
        (error_of(Run(make, ranks).feed.take), error_of(lambda: evaluation_share(make(), ranks, 1)))  # noqa: B023
        for make in makers
    ]


def live_batches(ranks):
    """Return the updates that had been made when each batch was drawn, and the calls for them."""
    updates, calls, seen = 0, [], []

    def samples():
        while True:
            calls.append(updates)
            yield updates

    with Run(samples, ranks) as run:
        for updates in range(4):  # noqa: B007
            seen.append(run.feed.take())
    return seen, len(calls)


def first_epoch_in_workers(ranks):
    """Return the first batches of a sharded stream, and those after a resume."""
    make, states = lambda: DataLoader(Shards(noisy=True), 1, num_workers=1), []
    with Run(make, ranks) as run:
        seen = run.steps(8, states)
    with Run(make, ranks).load(states[1]) as run:
        return seen, run.steps(6)


def main():
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    ranks, results = Ranks(dist.new_group(backend="gloo")), {}
    for name, make in LOADERS.items():
        results[name] = epochs(make, ranks)
        if "unseeded" not in name and "empty" not in name:
            results[name, "inexact"] = inexact_places(make, ranks, len(results[name][0]))
        shares = evaluation_share(make(), ranks, None)
        results[name, "evaluation"] = [(listed(batch)[0], size) for batch, size in shares]
    results["generator"] = epochs(once, ranks, count=1)
    results["failures"] = [
        failure(lambda: DataLoader(Corrupt(40), 4, shuffle=True), ranks),
        failure(lambda: DataLoader(CorruptStream(), 2), ranks),
    ]
    results["unequal batches"] = unequal_batches(ranks)
    evaluator = ppx.Evaluator(
        lambda _, batch: {"mean": batch.float().mean()}, torch.nn.Linear(1, 1)
    )
    results["empty shard"] = evaluator.run(DataLoader(range(5 * ranks.rank), 2), share=True)
    results["refusals"], results["live"] = refusals(ranks), live_batches(ranks)
    results |= {("filtered", name): filtered(keeps, ranks) for name, keeps in FILTERS.items()}
    results["late"] = first_epoch_in_workers(ranks)
    results["format 2"] = inexact_places_of_format_2(ranks)
    results["format 1"] = rest_of_format_1(ranks)
    torch.save(results, f"{RANK}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("ranks"))
        on_ranks(2, __file__, timeout=150)
        both = [torch.load(f"{rank}.pt") for rank in range(2)]
    return {name: [results[name] for results in both] for name in both[0]}


def indices_in(batches):
    return [round(row[0]) for rows, size in batches if size != 0 for row in rows]


@pytest.mark.parametrize("name", [*LOADERS, "generator"])
def test_an_epoch_has_every_sample_once(ranks, name):
    for own, other in zip(*ranks[name], strict=True):
        assert len(own) == len(other)
        assert sorted(indices_in(own + other)) == list(range(LENGTHS.get(name, 24)))
        assert all(size in (None, 0, len(rows)) for rows, size in own + other)


@pytest.mark.parametrize("name", LOADERS)
def test_an_evaluation_has_every_sample_once(ranks, name):
    own, other = ranks[name, "evaluation"]
    assert sorted(indices_in(own + other)) == list(range(LENGTHS.get(name, 24)))


def test_batch_sizes_that_differ_by_rank_give_every_sample_once_or_are_refused(ranks):
    (own, errors), (other, other_errors) = ranks["unequal batches"]
    for first, second in zip(own, other, strict=True):
        assert sorted(indices_in(first + second)) == list(range(13))
    assert all("different batch sizes" in error for error in errors + other_errors)


def test_streams_that_may_be_the_same_data_are_refused_with_the_cure(ranks):
    for *unseeded, noisy in ranks["refusals"]:
        assert all("no seed" in e and "shard=False" in e for errors in unseeded for e in errors)
        assert all("shard=True" in error for error in noisy)


@pytest.mark.parametrize("name", FILTERS)
def test_a_stream_that_finds_its_own_rank_is_not_divided_again(ranks, name):
    (own, count), (other, _) = ranks["filtered", name]
    assert sorted(indices_in(own + other)) == list(range(24))
    assert count == (2 if name == "no rank" else 1)


def test_a_stream_is_not_read_ahead_of_an_update(ranks):
    assert ranks["live"] == [([0, 1, 2, 3], 8)] * 2


def test_an_evaluation_goes_on_with_an_empty_shard(ranks):
    assert ranks["empty shard"] == [{"val/mean": 2.0}] * 2


def test_a_pass_of_format_1_ends_as_it_began_although_the_stream_is_now_divided(ranks):
    own, other = ranks["format 1"]
    assert sorted(indices_in(own + other)) == sorted(random.Random(1).sample(range(12), 12)[6:])


def test_places_of_format_2_lead_to_the_batches_of_that_release(ranks):
    assert ranks["format 2"] == [[], []]


def test_every_place_resumes_exactly(ranks):
    found = {name[0]: places for name, places in ranks.items() if name[1] == "inexact"}
    assert len(found) == 18
    assert {name: places for name, places in found.items() if places != [[], []]} == {}


def test_a_batch_samplers_batches_stay_whole(ranks):
    own, other = (epochs[0] for epochs in ranks["buckets"])
    batches = [indices_in([batch]) for batch in own + other if batch[1]]
    assert sorted(batches) == sorted(Buckets(range(24)))


def test_a_rank_that_has_run_out_joins_in_with_size_0(ranks):
    sizes = [[size for _, size in epochs[0]] for epochs in ranks["shards"]]
    assert sizes == [[4, 4, 4, 4], [4, 4, 0, 0]]


def test_taking_the_padding_off_leaves_no_single_sample(ranks):
    sizes = [[size for _, size in epochs[0]] for epochs in ranks["padded pair"]]
    assert sizes == [[4, 4, 4, 2], [4, 4, 5, 0]]


def test_a_held_sampler_gives_a_new_order_each_epoch(ranks):
    assert len({tuple(indices_in(epoch)) for epoch in ranks["held sampler"][0]}) == 3


@pytest.mark.parametrize("name", ["shards in pairs", "shards in workers"])
def test_shards_are_augmented_with_their_ranks_own_numbers(ranks, name):
    """The first epoch shows that they are shards, and two batches show what they draw from."""
    own, other = (
        {n for epoch in epochs[1:] for rows, size in epoch[2:] if size for r in rows for n in r[1:]}
        for epochs in ranks[name]
    )
    assert own
    assert not own & other


def test_workers_draw_their_ranks_own_numbers_within_the_first_epoch(ranks):
    own, other = (
        {n for (rows, _), _ in seen[4:] for n in rows[0][1:]} for seen, _ in ranks["late"]
    )
    assert len(own) == 12
    assert not own & other
    assert all(again == seen[2:] for seen, again in ranks["late"])


def test_a_failed_fetch_raises_on_both_ranks_at_one_step(ranks):
    own, other = ranks["failures"]
    assert own == other
    assert [is_exact for _, is_exact in own] == [True, True]


if __name__ == "__main__":
    main()
