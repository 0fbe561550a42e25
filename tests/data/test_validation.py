"""Validation data that moves from one evaluation to the next gives the straight run's batches."""

import copy
import dataclasses
import itertools
import multiprocessing
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.data import kinds, parts
from tests.data.kinds import PERSISTENT, listed
from tests.data.parts import CountsPasses, Samples
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer, read_log, seed

pytestmark = [
    pytest.mark.filterwarnings("error::ppx_hooks.InexactResumeWarning"),
    pytest.mark.filterwarnings("ignore:'set_vital'"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),  # webdataset leaves its shards open.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
EVALUATIONS = 4


class MakesAGenerator(Samples):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(3)
        return index + self.generator.random()


class StreamMakesAGenerator(IterableDataset):
    generator = None

    def __iter__(self):
        self.generator = self.generator or random.Random(3)
        return (self.generator.random() for _ in range(12))


class OwnsUnseeded(Samples):
    def __init__(self):
        super().__init__(12)
        self.generator = parts.unseeded()

    def __getitem__(self, index):
        return self.generator.random()


class CountsReads(Samples):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"reads": self.count}

    def load_state_dict(self, state):
        self.count = state["reads"]


class SavesItsCounter(CountsPasses):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class CountsWhenClosed(CountsPasses):
    def __iter__(self):
        try:
            yield from map(parts.sample, random.Random(self.passes).sample(self.numbers, 12))
        finally:
            self.passes += 1


@dataclasses.dataclass
class Row:
    text: str


class ShufflesRows(IterableDataset):
    def __init__(self):
        self.rows = [Row(str(n)) for n in range(100)]

    def __iter__(self):
        random.shuffle(self.rows)
        return (int(row.text) for row in self.rows[:12])


class TellsItsEpoch(parts.Wrapper):
    passes = 0

    def __iter__(self):
        self.passes += 1
        self.inner.dataset.set_epoch(self.passes)
        yield from self.inner


class HoldsAnIterator:
    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        return (torch.tensor([n]) for n in itertools.islice(self.numbers, 3))


#: What a hand-written loop reads of these does not depend on any generator that is put back.
COUNTING = {
    "counter": lambda: DataLoader(CountsPasses(), 4),
    "late counter": lambda: DataLoader(CountsPasses(late=True), 4),
    "counter in finally": lambda: DataLoader(CountsWhenClosed(), 4),
    "counter with a state": lambda: DataLoader(SavesItsCounter(), 4),
    "cursor": lambda: DataLoader(parts.GoesOn(), 4),
    "closure": kinds.closure,
    "webdataset": lambda: DataLoader(parts.web_dataset(), 8),
    "Hugging Face": lambda: parts.hugging_face(12, buffer=8),
    "Hugging Face, told": lambda: TellsItsEpoch(parts.hugging_face(12, buffer=8)),
    "torchdata": lambda: StatefulDataLoader(CountsPasses(), 4),
    "dataset with a state": lambda: DataLoader(CountsReads(12), 4),
}
KINDS = COUNTING | {
    "rows in place": lambda: DataLoader(ShufflesRows(), 4),
    "sampler in place": lambda: DataLoader(Samples(), batch_sampler=parts.InPlaceBatches()),
    "lazy loading": lambda: DataLoader(parts.LoadsLazily(), 8),
    "stream makes a generator": lambda: DataLoader(StreamMakesAGenerator(), 4),
    "dataset makes a generator": lambda: DataLoader(MakesAGenerator(12), 4),
    "collator makes a generator": lambda: DataLoader(Samples(12), 4, collate_fn=parts.Masking()),
    "torchdata makes a generator": lambda: StatefulDataLoader(MakesAGenerator(12), 4),
    "unseeded generator": lambda: DataLoader(OwnsUnseeded(), 4),
}
PERSISTING = {
    "counter": lambda: DataLoader(CountsWhenClosed(), 4, **PERSISTENT),
    "wrapped": lambda: parts.Wrapper(DataLoader(CountsPasses(), 4, **PERSISTENT)),
    "dataset makes a generator": lambda: DataLoader(MakesAGenerator(12), 4, **PERSISTENT),
}


class Run:
    """Evaluates after each of four steps, and keeps the batches and the state of each."""

    def __init__(self, make, eval_len=None, evaluators=1):
        self.seen, self.states, self.breaks_at = {}, {}, None
        self.trainer = idle_trainer(lambda m, b: kinds.step() and None, max_iterations=EVALUATIONS)
        self.train_loader, self.loader, self.eval_len = range(9), make(), eval_len
        for number in range(evaluators):
            evaluator = ppx.Evaluator(self.note, self.trainer.models["main"], prefix=str(number))
            self.trainer.extend(evaluator, trigger=(1, "iteration"))
        self.trainer.extend(lambda manager: manager.at_cut(self.save))

    def note(self, manager, batch):
        batches = self.seen.setdefault(manager.iteration, [])
        batches.append(listed(batch))
        if (manager.iteration, len(batches)) == self.breaks_at:
            self.breaks_at = None
            del self.seen[manager.iteration]
            raise Killed

    def save(self, manager):
        self.states[manager.iteration] = copy.deepcopy(manager.state_dict())

    def go(self, state=None):
        if state is not None:
            self.trainer.load_state_dict(state)
        self.trainer.run(self.train_loader, self.loader, eval_len=self.eval_len)
        return self

    def roll_back(self, at, to):
        """Return what was seen before the roll-back."""
        first = {}

        def load(manager):
            first.update(self.seen)
            self.seen.clear()
            manager.load_state_dict(self.states[to])

        self.trainer.extend(lambda m: m.iteration == at and not first and m.at_cut(load), "back")
        self.trainer.extend(self.save, "start", ppx.triggers.On("before_train"))
        self.go()
        return first


def after(seen, iteration):
    return {key: batches for key, batches in seen.items() if key > iteration}


@pytest.mark.parametrize("eval_len", [None, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_evaluates_on_the_batches_of_the_straight_run(kind, eval_len):
    straight = Run(KINDS[kind], eval_len).go()
    if kind in COUNTING:
        loader = KINDS[kind]()
        by_hand = [listed(list(itertools.islice(loader, eval_len))) for _ in range(EVALUATIONS)]
        assert list(straight.seen.values()) == by_hand
    resumed = Run(KINDS[kind], eval_len).go(straight.states[1])
    assert resumed.seen == after(straight.seen, 1)
    assert Run(KINDS[kind], eval_len).go(resumed.states[3]).seen == after(straight.seen, 3)


@pytest.mark.parametrize(("eval_len", "to"), [(None, 2), (2, 0)])
@pytest.mark.parametrize(
    "kind", ["counter with a state", "dataset with a state", "Hugging Face", "unseeded generator"]
)
def test_a_roll_back_takes_back_the_evaluations(kind, eval_len, to):
    run = Run(KINDS[kind], eval_len)
    first = run.roll_back(EVALUATIONS, to)
    assert run.seen == after(first, to)


@pytest.mark.parametrize("kind", PERSISTING)
def test_persistent_workers_begin_each_evaluation_as_new_ones_do(kind):
    straight = Run(PERSISTING[kind], 2).go()
    resumed = Run(PERSISTING[kind], 2).go(straight.states[2])
    assert resumed.seen == after(straight.seen, 2)


def test_workers_inside_a_wrapper_end_with_the_run():
    before, run = set(multiprocessing.active_children()), Run(PERSISTING["wrapped"], 1)
    run.train_loader = PERSISTING["wrapped"]()
    run.go()
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("kind", ["counter", "cursor", "sampler in place", "dataset with a state"])
def test_an_evaluation_that_was_broken_off_counts_as_not_made(kind):
    straight, broken = Run(KINDS[kind]).go(), Run(KINDS[kind])
    broken.breaks_at = 3, 2
    broken.trainer.extend(ext.Checkpoint(background=False))
    with pytest.raises(Killed):
        broken.go()
    resumed = Run(KINDS[kind])
    resumed.trainer.extend(ext.Checkpoint(background=False), trigger=(99, "iteration"))
    assert resumed.go().seen == after(straight.seen, 2)
    if "with a state" in kind:
        assert broken.go().seen == straight.seen


@pytest.mark.parametrize("kind", ["lazy loading", "Hugging Face, in order"])
def test_a_run_may_evaluate_on_its_training_data(kind):
    def make():
        run = Run(KINDS.get(kind, lambda: parts.hugging_face(12)))
        run.train_loader = run.loader
        return run

    straight = make().go()
    assert make().go(straight.states[1]).seen == after(straight.seen, 1)


def test_an_iterator_that_starts_anew_is_validation_data():
    class Batches:
        def __iter__(self):
            self.left = [0, 1, 2]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    assert list(Run(Batches).go().seen.values()) == [[2, 1, 0]] * EVALUATIONS


def test_evaluators_may_share_a_loader():
    straight = Run(KINDS["counter"], evaluators=2).go()
    resumed = Run(KINDS["counter"], evaluators=2).go(straight.states[2])
    assert resumed.seen == after(straight.seen, 2)


def test_the_epoch_that_a_script_tells_its_validation_stream_is_restored():
    def make():
        run = Run(KINDS["Hugging Face"], 2)
        run.trainer.extend(lambda m: run.loader.dataset.set_epoch(m.iteration), "tell", priority=0)
        return run

    straight = make().go()
    assert straight.seen[3] != straight.seen[1]
    assert make().go(straight.states[2]).seen == after(straight.seen, 2)
    rolled = make()
    rolled.roll_back(EVALUATIONS, 2)
    assert rolled.seen == after(straight.seen, 2)


def test_an_iterator_in_the_data_resumes_but_says_that_it_cannot_go_back():
    straight = Run(HoldsAnIterator).go()
    assert Run(HoldsAnIterator).go(straight.states[3]).seen == after(straight.seen, 3)
    with pytest.warns(ppx.InexactResumeWarning, match="cannot go back"):
        Run(HoldsAnIterator).roll_back(3, 1)


def test_a_sampler_that_gives_other_indices_when_it_is_drawn_again_is_named():
    class Unseeded(parts.InPlaceBatches):
        def __iter__(self):
            parts.unseeded().shuffle(self.indices)
            return super().__iter__()

    def make():
        return DataLoader(Samples(), batch_sampler=Unseeded())

    state = Run(make).go().states[2]
    with pytest.warns(ppx.InexactResumeWarning, match="Unseeded gave other indices"):
        assert list(Run(make).go(state).seen) == [3, 4]


def test_data_that_begins_each_pass_alike_is_not_replayed(tmp_path):
    class Stream:
        def __iter__(self):
            return map(parts.Noisy(40, "reads").__getitem__, range(40))

    state = Run(Stream).go().states[3]
    (tmp_path / "reads").unlink()
    Run(Stream).go(state)
    assert (tmp_path / "reads").read_text().split().count("39") == 1


def test_scores_and_what_follows_from_them_are_those_of_the_straight_run():
    def run(out_dir, kill=None):
        trainer = make_trainer(max_epochs=6, out_dir=out_dir, extensions=[kill_at(kill)])
        seed()
        trainer.extend(ppx.Evaluator(trainer.handler, trainer.models["main"]))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.optimizers["main"], patience=0)
        trainer.extend(ext.LRScheduler(plateau), trigger=(1, "epoch"))
        for extension in (ext.LogReport(), ext.Checkpoint(background=False)):
            trainer.extend(extension)
        trainer.run(make_loader(8), KINDS["counter"](), eval_len=1)
        return read_log(f"{out_dir}/log.jsonl")

    with pytest.raises(Killed):
        run("killed", kill=7)
    assert run("killed") == run("straight")
