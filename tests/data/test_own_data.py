"""A run reads only what it trains on, and says what a resume would cost."""

import itertools
import queue
import random
import time
from pathlib import Path

import datasets
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.data.ranks import dealing
from tests.data import parts
from tests.data.kinds import Run, assert_resumes, by_hand
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")


def train(loader, *extensions, train_len=None, **options):
    seen = []
    limit = options or {"max_epochs": 1}
    trainer = idle_trainer(lambda _, batch: seen.extend(batch.tolist()), **limit)
    for extension in (ext.Checkpoint(background=False), *extensions):
        trainer.extend(extension)
    trainer.run(loader, train_len=train_len)
    return seen


class Spool(IterableDataset):
    """Its files are deleted once they have been read."""

    def __init__(self, numbers=()):
        for number in numbers:
            Path(f"{number:03}.sample").touch()

    def __iter__(self):
        for file in sorted(Path().glob("*.sample")):
            file.unlink()
            yield int(file.stem)


NUMBERS = iter(())


class OverAGlobal(IterableDataset):
    def __iter__(self):
        return (number for number in NUMBERS)


class IgnoresItsIndex(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return next(NUMBERS)


@pytest.mark.parametrize("make", [lambda: Spool(range(200)), OverAGlobal, IgnoresItsIndex])
def test_data_that_reading_uses_up_is_all_trained_on(make, monkeypatch):
    monkeypatch.setitem(globals(), "NUMBERS", iter(range(200)))
    assert train(DataLoader(make(), 8)) == list(range(200))


def test_validation_data_that_reading_uses_up_is_all_measured():
    seen = []
    measure = ppx.Evaluator(
        lambda _, batch: seen.extend(batch.tolist()),
        torch.nn.Linear(1, 1),
        loader=DataLoader(Spool(range(100)), 8),
    )
    train(DataLoader(range(4)), measure)
    assert seen == list(range(100))


def test_a_resume_on_a_stream_that_has_moved_on_stops_reading_it_at_once():
    with pytest.raises(Killed):
        trainer = idle_trainer(max_epochs=1, extensions=[kill_at(21)])
        trainer.extend(ext.Checkpoint(background=False), trigger=(20, "iteration"))
        trainer.run(DataLoader(Spool(range(200)), 2))
    left = len(list(Path().glob("*.sample")))
    with pytest.raises(ValueError, match="changed='adopt'"):
        train(DataLoader(Spool(), 2))
    assert len(list(Path().glob("*.sample"))) == left - 4


@pytest.mark.parametrize("limit", [{"max_iterations": 5}, {"max_epochs": 1}])
def test_a_stream_may_wait_for_what_an_extension_puts_into_a_queue(limit):
    waiting = queue.Queue()

    class Waits(IterableDataset):
        def __iter__(self):
            return (waiting.get(timeout=5) for _ in range(5))

    @ppx.make_extension(trigger=ppx.triggers.On("before_train") | (1, "iteration"))
    def fill(manager):
        waiting.put(manager.iteration)

    assert train(DataLoader(Waits()), fill, **limit) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "options", [{"max_iterations": 3}, {"max_epochs": 3, "train_len": 1}], ids=str
)
def test_a_stream_makes_only_the_samples_that_are_trained_on(options):
    calls = itertools.count()

    class Costly(IterableDataset):
        def __iter__(self):
            return iter(calls.__next__, None)

    assert len(train(DataLoader(Costly(), 4), **options)) == next(calls) == 12


def test_an_epoch_that_ended_with_the_last_iteration_is_counted_when_the_run_goes_on():
    epochs = []

    @ppx.make_extension(trigger=(1, "epoch"))
    def note(manager):
        epochs.append(manager.iteration)

    def make():
        return DataLoader(parts.GoesOn(), 4)

    seen = train(make(), note, max_iterations=3) + train(make(), note, max_iterations=7)
    assert (seen, epochs) == (list(range(1, 29)), [3, 6])


class MakesItsGenerator(parts.Samples):
    generator, count = None, 0

    def __getitem__(self, index):
        self.generator, self.count = self.generator or random.Random(3), self.count + 1
        return self.generator.random() + self.count


def test_a_fingerprint_leaves_a_map_style_dataset_as_it_was():
    def make():
        return DataLoader(torch.utils.data.Subset(MakesItsGenerator(), range(8)), 4)

    with Run(make) as run:
        assert run.steps(6) == by_hand(make)


def test_a_sampler_is_drawn_once_for_each_pass():
    class Counted(parts.Sized):
        def __iter__(self):
            passes.append(None)
            return iter([[0, 1]] * 6)

    passes = []
    train(DataLoader(range(2), batch_sampler=Counted()), max_epochs=2)
    assert len(passes) == 2


def parquet_streams(buffer):
    for number in range(4):
        rows = datasets.Dataset.from_dict({"index": range(50 * number, 50 * number + 50)})
        rows.to_parquet(f"{number}.parquet")
    streams = [
        datasets.load_dataset("parquet", data_files=files, streaming=True, split="train")
        for files in (["0.parquet", "1.parquet"], ["2.parquet", "3.parquet"])
    ]
    return datasets.interleave_datasets([s.shuffle(1, buffer_size=buffer) for s in streams])


def test_a_parquet_stream_starts_without_closing_an_iterator(monkeypatch):
    """The library sleeps for 5 seconds whenever one is closed."""
    stream, sleeps = parquet_streams(buffer=8), []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    with Run(lambda: DataLoader(stream, 4, collate_fn=parts.collate_rows)) as run:
        run.steps(2)
        assert sleeps == []
        run.feed._stream.reader.close()


class LosesItsBuffer(parts.KeepsItsPlace):
    """Only the second worker shuffles, and its state leaves that out."""

    def __iter__(self):
        rows = super().__iter__()
        if not torch.utils.data.get_worker_info().id:
            yield from rows
        while chunk := list(itertools.islice(rows, 6)):
            yield from reversed(chunk)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_state_is_verified_for_every_worker(kind, monkeypatch):
    monkeypatch.setattr("ppx_hooks.data.anchors.PAUSE", 0)

    def make():
        return kind(LosesItsBuffer(False), 2, num_workers=2)

    assert_resumes(make, 12, (2, 4, 5))


def test_shuffled_and_interleaved_streams_of_hugging_face_resume_early_in_an_epoch(monkeypatch):
    monkeypatch.setattr("ppx_hooks.data.anchors.PAUSE", 0)

    def make():
        tables = [datasets.Dataset.from_dict({"index": range(n, n + 48)}) for n in (0, 100)]
        streams = [t.to_iterable_dataset(4).shuffle(seed=0, buffer_size=8) for t in tables]
        mixed = datasets.interleave_datasets(streams)
        return StatefulDataLoader(mixed, 2, num_workers=2, collate_fn=indices)

    def indices(rows):
        return torch.tensor([row["index"] for row in rows])

    assert_resumes(make, 48, (1, 2, 3))


class NotesItsReads(parts.KeepsItsPlace):
    def __iter__(self):
        for row in super().__iter__():
            with open("reads", "a") as file:
                file.write(".")
            yield row


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_with_a_state_is_not_read_again_from_its_start(kind, workers, monkeypatch):
    monkeypatch.setattr("ppx_hooks.data.anchors.PAUSE", 0)

    def make():
        return kind(NotesItsReads(False), num_workers=workers)

    with Run(make) as run:
        run.steps(20)
        state, expected = run.state(), run.steps(3)
    Path("reads").unlink()
    with Run(make).load(state) as run:
        assert run.steps(3) == expected
    assert len(Path("reads").read_text()) <= 4 + 3


def test_torchdata_resumes_by_the_state_of_a_streams_iterator(monkeypatch):
    monkeypatch.setattr("ppx_hooks.data.anchors.PAUSE", 0)
    read = []

    class Numbers:
        last = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.last += 1
            read.append(self.last)
            return self.last

        def state_dict(self):
            return {"last": self.last}

        def load_state_dict(self, state):
            self.last = state["last"]

    class Stream(IterableDataset):
        def __iter__(self):
            return Numbers()

    with Run(lambda: StatefulDataLoader(Stream())) as run:
        run.steps(20)
        state, expected = run.state(), run.steps(3)
    read.clear()
    with Run(lambda: StatefulDataLoader(Stream())).load(state) as run:
        assert run.steps(3) == expected
    assert min(read) == 20


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: DataLoader(parts.Stream(), 2), "state_dict"),
        (lambda: DataLoader(parts.Stream(), 2, num_workers=1), "state_dict"),
        (lambda: parts.hugging_face(buffer=4), "ppx.streams.Shuffle"),
        (parts.hugging_face, None),
        (make_loader, None),
    ],
)
def test_a_slow_resume_is_announced_once_with_its_cure(make, cure, monkeypatch, capsys):
    monkeypatch.setattr("ppx_hooks.data.feed.SLOW_RESUME_SECONDS", 0)
    idle_trainer(extensions=[ext.Checkpoint()]).run(make())
    told = [line for line in capsys.readouterr().err.splitlines() if "over a minute" in line]
    assert [cure in line for line in told] == [True] * bool(cure)


class DrawsLater(IterableDataset):
    def __iter__(self):
        return (index + (index > 5 and random.random()) for index in range(24))


@pytest.mark.parametrize("stream", [parts.RarelyMasks, DrawsLater])
def test_a_stream_that_draws_can_be_saved_by_hand_at_any_time(stream):
    def run(iterations, state=None):
        random.seed(0)
        seen = []
        trainer = idle_trainer(
            lambda _, batch: seen.append((batch.tolist(), random.random())),
            max_iterations=iterations,
        )
        if state is not None:
            trainer.load_state_dict(state)
        trainer.run(DataLoader(stream(), 2))
        return seen, trainer.state_dict()

    assert run(10, run(6)[1])[0] == run(10)[0][6:]


def test_data_that_is_cut_before_the_first_epoch_keeps_its_epochs():
    rows, seen = list(range(12)), []
    trainer = idle_trainer(lambda _, batch: seen.extend(batch.tolist()), max_epochs=2)

    def cut(manager):
        del rows[6:]

    trainer.extend(cut, trigger=ppx.triggers.On("before_train_epoch"))
    trainer.run(DataLoader(rows, 2))
    assert seen == list(range(6)) * 2


def test_an_epoch_that_is_shorter_than_an_update_is_named_once(capsys):
    make_trainer(ppx.Handler(F.cross_entropy, accumulate=8)).run(make_loader(8))
    assert capsys.readouterr().err.count("accumulate is 8, but an epoch has only 2") == 1
    make_trainer(ppx.Handler(F.cross_entropy, accumulate=4)).run(make_loader(24))
    assert "accumulate" not in capsys.readouterr().err


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.integers(1, 9), max_size=4), st.integers(1, 5))
def test_the_ranks_rows_make_up_each_global_batch(sizes, ranks):
    batches, loader = [list(range(size)) for size in sizes], make_loader()
    shares = zip(
        *(dealing.slices(loader, batches, rank, ranks) for rank in range(ranks)), strict=True
    )
    for batch, own in zip(batches, shares, strict=True):
        own = [[] if share is dealing.NOTHING else share for share in own]
        assert sum(own, []) == batch  # noqa: RUF017
        assert max(map(len, own)) - min(map(len, own)) <= 1


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1).filter(any))
def test_predict_gives_each_index_of_a_batch_sampler_once(batches):
    loader = DataLoader(torch.arange(10.0), batch_sampler=batches)
    evaluator = ppx.Evaluator(ppx.Handler(), torch.nn.Identity())
    found = evaluator.predict(loader, lambda _, batch: batch, bar=False)
    assert found.tolist() == sorted(set(itertools.chain(*batches)))
