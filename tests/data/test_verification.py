"""A resume finds the checkpoint's data and its place in it, or it is an error with the cure."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.serialization import codec
from ppx_hooks.data.fingerprints import difference, fingerprint_data
from ppx_hooks.data.trial import unseeded_order
from tests.data import parts
from tests.data.kinds import KINDS, PERSISTENT, Run, by_hand
from tests.data.parts import Samples
from tests.support import Killed, idle_trainer, kill_at, make_dataset, make_trainer, read_log

pytestmark = [
    pytest.mark.filterwarnings("ignore:'set_vital'"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),  # webdataset leaves its shards open.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def train(loader, kill=None, epochs=2, **checkpoint):
    """Return the samples that this process trained on. A killed step does not count."""
    seen = []
    trainer = idle_trainer(max_epochs=epochs, extensions=[kill_at(kill)])
    trainer.extend(lambda m: seen.extend(m.batch[0][:, 0].round().int().tolist()), priority=0)
    trainer.extend(ext.Checkpoint(background=False, **checkpoint), trigger=(1, "iteration"))
    if kill is None:
        trainer.run(loader)
    else:
        with pytest.raises(Killed):
            trainer.run(loader)
    return seen


def test_an_unseeded_split_is_refused():
    def loader(seed):
        generator = torch.Generator().manual_seed(seed)
        return DataLoader(random_split(make_dataset(40), [32, 8], generator)[0], 4, shuffle=True)

    train(loader(1), kill=3)
    with pytest.raises(ValueError, match=r"not the checkpoint's.*manual_seed.*adopt.*fresh"):
        train(loader(2))
    assert len(train(loader(1))) == 2 * 32 - 2 * 4


class OfIndices(IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return map(parts.sample, self.indices)


class PureNoise(Samples):
    def __getitem__(self, index):
        return torch.from_numpy(parts.unseeded().random((4,))), torch.zeros(())


FOLDS = {
    "Subset": lambda own: DataLoader(Subset(Samples(30), own), 4, shuffle=True),
    "Subset of noise": lambda own: DataLoader(Subset(PureNoise(30), own), 4),
    "tensors": lambda own: DataLoader(TensorDataset(torch.tensor(own).float()[:, None]), 4),
    "sampler": lambda own: DataLoader(Samples(30), 4, sampler=SubsetRandomSampler(own)),
    "own sampler": lambda own: DataLoader(Samples(30), batch_sampler=parts.HoldsASampler(own)),
    "workers": lambda own: DataLoader([parts.sample(n) for n in own], 4, num_workers=1),
    "stream": lambda own: DataLoader(OfIndices(own), 4),
    "wrapper": lambda own: parts.Wrapper(DataLoader(OfIndices(own), 4)),
    "list": lambda own: list(DataLoader(OfIndices(own), 4)),
    "torchdata": lambda own: StatefulDataLoader(Subset(Samples(30), own), 4),
}


@pytest.mark.parametrize("kind", FOLDS)
def test_the_next_fold_does_not_take_a_finished_run_for_its_own(kind):
    second, third = ([n for n in range(30) if n // 10 != fold] for fold in (1, 2))
    train(FOLDS[kind](second), epochs=1)
    with pytest.raises(ValueError, match="not the checkpoint's"):
        train(FOLDS[kind](third), epochs=1)
    assert train(FOLDS[kind](second), epochs=1) == []
    assert len(train(FOLDS[kind](third), epochs=1, resume="fresh")) == 20


def test_what_differs_from_process_to_process_does_not_make_other_data():
    def make(process):
        stream = OfIndices(list(range(8)))
        stream.started, stream.cache = process, {process: [1, 2, process]}
        stream.urls = [f"https://host/{n}.tar?signature={process}" for n in range(3)]
        stream.files = [f"/scratch/{process}/{n}.tar" for n in range(3)]
        return DataLoader(stream, 4)

    train(make(1), epochs=1)
    assert len(train(make(2))) == 8


def test_other_data_is_adopted_from_the_start_of_the_epoch():
    train(FOLDS["stream"](range(20)), kill=3)
    assert train(FOLDS["stream"](range(10, 30)), epochs=1, changed="adopt") == list(range(10, 30))


class OwnsUnseeded(Samples):
    def __init__(self):
        super().__init__(24)
        self.generator = parts.unseeded()

    def __getitem__(self, index):
        return parts.sample(index)[0] + self.generator.random() / 10, index % 3


class Flipped(Samples):
    def __getitem__(self, index):
        inputs, target = parts.sample(index)
        inputs[1:] *= -1 if parts.unseeded().random() < 0.5 else 1
        return inputs, target


class WithoutLabels(IterableDataset):
    def __iter__(self):
        return (sample[:1] for sample in parts.UnseededNoiseStream())


def noisy_collate(samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    return inputs + parts.unseeded().random() / 10, targets


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(parts.UnseededNoise(24), 4, shuffle=True),
        lambda: DataLoader(OwnsUnseeded(), 4, shuffle=True),
        lambda: DataLoader(Flipped(24), 4),
        lambda: DataLoader(parts.UnseededNoiseStream(), 4),
        lambda: DataLoader(parts.UnseededNoiseStream(), 4, num_workers=2),
        lambda: DataLoader(WithoutLabels(), 4),
        lambda: DataLoader(OfIndices(range(24)), 4, collate_fn=noisy_collate),
        lambda: StatefulDataLoader(parts.UnseededNoise(24), 4, shuffle=True),
        lambda: DataLoader(Samples(24), 4, num_workers=2, in_order=False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Seed its augmentation")
def test_unseeded_augmentation_still_gives_every_sample_once(make):
    seen = train(make(), kill=3) + train(make(), kill=11) + train(make())
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24))


def labelled_by_index(sample):
    """With three classes, the labels of two shuffled batches would often match by chance."""
    return sample[0], int(sample[0][0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(parts.UnseededOrder(), 4),
        lambda: DataLoader(parts.web_dataset().map(labelled_by_index).shuffle(24), 4),
        lambda: StatefulDataLoader(parts.UnseededOrder(), 4),
        lambda: DataLoader(Samples(24), batch_sampler=parts.UnseededBatches()),
    ],
)
@pytest.mark.filterwarnings("ignore:.*WebDataset gave other batches")
def test_an_unseeded_order_resumes_only_between_epochs_and_a_trial_names_it(make):
    assert "only resume at the end of an epoch" in unseeded_order(make())
    train(make(), kill=7, epochs=3)
    assert len(train(make(), kill=11, epochs=3)) == 16
    with pytest.raises(ValueError, match=r"gave other.*seed what"):
        train(make())
    assert sorted(train(make(), changed="adopt")) == list(range(24))


@pytest.mark.parametrize("kill", [2, 3])
@pytest.mark.filterwarnings("ignore:.*Seed its augmentation")
def test_another_order_whose_first_labels_match_is_refused_by_its_second_batch(kill):
    train(DataLoader(OfIndices(list(range(24))), 4), kill=kill)
    with pytest.raises(ValueError, match="cannot be found"):
        train(DataLoader(OfIndices([3, 4, 5, 6, 2, 1, 0, *range(7, 24)]), 4))


def test_where_only_the_labels_match_the_warning_names_shuffling_too():
    train(DataLoader(OfIndices(list(range(24))), 4), kill=2)
    with pytest.warns(ppx.InexactResumeWarning, match="augmentation and any shuffling"):
        train(DataLoader(OfIndices([*range(3, 24), 0, 1, 2]), 4))


@pytest.mark.parametrize("kind", ["shuffled", "in place", "chain", "torch buffer", "webdataset"])
def test_a_trial_finds_nothing_in_seeded_data_and_leaves_it_as_it_was(kind):
    loader = KINDS[kind]()
    assert unseeded_order(loader) is None
    assert by_hand(lambda: loader, epochs=1) == by_hand(KINDS[kind], epochs=1)


def test_a_run_without_a_checkpoint_is_told_nothing_and_reads_nothing_twice(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        idle_trainer(max_epochs=1).run(DataLoader(parts.UnseededOrder(), 4))
    idle_trainer(max_epochs=1).run(DataLoader(parts.Noisy(8, "reads"), 4))
    assert (tmp_path / "reads").read_text().split() == list("01234567")


def test_a_stream_that_has_changed_further_in_is_refused():
    indices = list(range(200))
    train(DataLoader(OfIndices(indices), 4), kill=30)
    with pytest.raises(ValueError, match="cannot be found"):
        train(DataLoader(OfIndices(indices[:70] + indices[71:]), 4))
    with pytest.raises(ValueError, match="now ends at batch 20"):
        train(DataLoader(OfIndices(indices[:80]), 4))


def test_a_sampler_that_the_run_changes_is_named_in_the_first_run():
    sampler = parts.HoldsASampler(list(range(24)))
    trainer = idle_trainer(extensions=[ext.Checkpoint()])
    trainer.extend(lambda _: sampler.base_sampler.reverse(), trigger=(1, "epoch"))
    with pytest.warns(ppx.InexactResumeWarning, match="HoldsASampler, which has no state_dict"):
        trainer.run(DataLoader(Samples(24), batch_sampler=sampler))


def test_a_script_may_tell_its_sampler_the_epoch_itself():
    sampler = parts.HoldsASampler(DistributedSampler(Samples(24), 1, 0))
    trainer = idle_trainer(extensions=[ext.Checkpoint()])
    trainer.extend(lambda m: sampler.base_sampler.set_epoch(m.epoch), trigger=(1, "epoch"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ppx.InexactResumeWarning)
        trainer.run(DataLoader(Samples(24), batch_sampler=sampler))
    assert sampler.base_sampler.epoch == 2


@pytest.mark.parametrize(("before", "after"), [(2, 4), (2, 0), (0, 2)])
@pytest.mark.parametrize(
    "make",
    [
        lambda workers: parts.hugging_face(40, buffer=4, num_workers=workers),
        lambda workers: DataLoader(Samples(40), 4, shuffle=True, num_workers=workers),
        lambda workers: StatefulDataLoader(Samples(40), 4, shuffle=True, num_workers=workers),
    ],
)
def test_another_number_of_workers_gives_every_sample_once(make, before, after):
    seen = train(make(before), kill=4) + train(make(after), kill=14) + train(make(after))
    assert sorted(seen[:40]) == sorted(seen[40:]) == list(range(40))


BATCHES_COLLATED = []


def counting_collate(rows):
    BATCHES_COLLATED.append(len(rows))
    return parts.collate_rows(rows)


def test_a_hugging_face_stream_reads_no_more_the_deeper_it_resumes(monkeypatch):
    monkeypatch.setattr("ppx_hooks.data.anchors.PAUSE", 0)  # A state is taken for every batch.
    rows = BATCHES_COLLATED

    def make():
        loader = parts.hugging_face(2000)
        loader.collate_fn = counting_collate
        return loader

    counts = []
    for depth in (10, 400):
        states = []
        with Run(make) as run:
            expected = run.steps(depth - 1) + run.steps(2, states)
        with Run(make) as run:
            rows.clear()
            assert run.load(states[0]).steps(1) == expected[-1:]
        counts.append(len(rows))
    assert counts == [3, 3]


def test_a_stream_that_resets_itself_is_not_read_again_for_each_earlier_pass(tmp_path):
    class Resets:
        def __iter__(self):
            self.next = 0
            return self

        def __next__(self):
            if self.next == 6:
                raise StopIteration
            self.next += 1
            return parts.Noisy(6, "reads")[self.next]

    with Run(Resets) as run:
        run.steps(62)
        state, expected = run.state(), run.steps(3)
    with Run(Resets) as run:
        (tmp_path / "reads").unlink()
        run.load(state)
        assert len((tmp_path / "reads").read_text().split()) == 6 + 3
        assert run.steps(3) == expected


@pytest.mark.parametrize("kind", ["numpy buffer", "lazy sampler", "shared generator"])
def test_the_log_of_shared_generators_stops_growing_and_the_run_stays_exact(kind, monkeypatch):
    monkeypatch.setattr("ppx_hooks.data.passes.LONGEST_LOG", 3)
    states = []
    with Run(KINDS[kind]) as run:
        seen = run.steps(12, states)
    cursor = codec.decode(states[4])["feed"]["cursor"]
    assert len(cursor.get("order", cursor)["current"]["log"]) <= 5
    for place in range(1, 12):
        with Run(KINDS[kind]).load(states[place - 1]) as run:
            assert run.steps(12 - place) == seen[place:], place


def test_a_run_that_cannot_go_back_in_its_stream_says_so_and_starts_the_epoch_again():
    with Run(KINDS["late counter"]) as run:
        run.steps(2)
        state = run.state()
        run.steps(6)
        with pytest.warns(ppx.InexactResumeWarning, match="the epoch starts again"):
            run.load(state)
        assert run.feed.position == 0


def test_a_step_that_seeds_the_generator_is_no_obstacle():
    def seen(run, numbers):
        batches = []
        for number in numbers:
            batches.append(run.feed.take()[0].tolist())
            torch.manual_seed(number)
        return batches

    with Run(lambda: DataLoader(parts.Buffered(), 2)) as run:
        seen(run, range(5))
        state, expected = run.state(), seen(run, range(5, 9))
    with Run(lambda: DataLoader(parts.Buffered(), 2)).load(state) as run:
        assert seen(run, range(5, 9)) == expected


@pytest.mark.parametrize("wrap", [lambda loader: loader, parts.Wrapper])
def test_random_persistent_validation_workers_resume_exactly(wrap):
    def run(out_dir, kill=None):
        trainer = make_trainer(max_epochs=3, out_dir=out_dir, extensions=[kill_at(kill)])
        loader = wrap(DataLoader(parts.Noisy(12), 4, shuffle=True, **PERSISTENT))
        trainer.extend(ppx.Evaluator(trainer.handler, trainer.models["main"], loader=loader))
        trainer.extend(ext.LogReport())
        trainer.extend(ext.Checkpoint())
        trainer.run(DataLoader(make_dataset(), 4))
        return read_log(f"{out_dir}/log.jsonl")

    with pytest.raises(Killed):
        run("killed", kill=8)
    assert run("killed") == run("straight")


def test_a_stream_that_shuffles_its_own_lists_gives_the_batches_of_a_hand_written_loop():
    class Remembers:
        def __init__(self):
            self.rows, self.order, self.passes = list(range(500)), np.arange(500), 0
            self.generator = random.Random(1)

        def __iter__(self):
            self.passes += 1
            self.generator.shuffle(self.rows)
            np.random.shuffle(self.order)
            return iter(torch.tensor([self.rows[:3], self.order[:3].tolist()]) * self.passes)

    with Run(Remembers) as run:
        assert run.steps(6) == by_hand(Remembers)


def test_a_generator_goes_on_in_a_live_feed():
    with Run(lambda: (n for n in range(9))) as run:
        assert [batch for batch, _ in run.steps(3)] == [0, 1, 2]
        state = run.state()
        run.feed.close()
        assert [batch for batch, _ in run.load(state).steps(3)] == [3, 4, 5]
        with pytest.raises(ValueError, match="cannot go back"):
            run.load(state)


class NeedsAWorker(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + torch.utils.data.get_worker_info().dataset.offset


def set_offset(worker):
    torch.utils.data.get_worker_info().dataset.offset = 5


def test_a_dataset_for_workers_is_looked_at_in_a_worker():
    found = fingerprint_data(
        DataLoader(NeedsAWorker(), 4, num_workers=2, worker_init_fn=set_offset)
    )
    assert difference(found, fingerprint_data(DataLoader(range(5, 13), 2))) is None
    assert difference(found, fingerprint_data(DataLoader(range(8), 2))) is not None


def test_rounding_and_folders_do_not_make_other_data():
    def loader(folder, scale):
        inputs = make_dataset().tensors[0] * scale
        return DataLoader([(row, f"/{folder}/{n}.png") for n, row in enumerate(inputs)])

    first = fingerprint_data(loader("job1", 1))
    assert difference(first, fingerprint_data(loader("job2", 1 + 2e-7))) is None
    assert difference(first, fingerprint_data(loader("job1", 1.01))) is not None


def test_a_dataset_with_a_state_is_saved():
    class Counts(nn.Module, Dataset):
        def __init__(self):
            super().__init__()
            self.register_buffer("reads", torch.zeros(()))

        def __len__(self):
            return 24

        def __getitem__(self, index):
            self.reads += 1
            return self.reads.clone()

    with Run(lambda: DataLoader(Counts(), 4)) as run:
        run.steps(8)
        state, expected = run.state(), run.steps(2)
    with Run(lambda: DataLoader(Counts(), 4)).load(state) as run:
        assert run.steps(2) == expected
