"""Samplers and datasets with a state, which the run changes within a pass."""

import shutil

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ppx_hooks import extensions as ext
from ppx_hooks.data import anchors, declared
from ppx_hooks.records import layout
from tests.data.kinds import Run
from tests.data.parts import Wrapper
from tests.support import idle_trainer

pytestmark = pytest.mark.filterwarnings("error::ppx_hooks.InexactResumeWarning")


class Eager:
    """Draws a whole pass by its priorities at once."""

    def __init__(self):
        self.priorities = torch.ones(20)

    def __iter__(self):
        return iter(torch.multinomial(self.priorities, 16).tolist())

    def state_dict(self):
        return {"priorities": self.priorities}

    def load_state_dict(self, state):
        self.priorities = state["priorities"]


class Lazy(Eager):
    def __iter__(self):
        return (torch.multinomial(self.priorities, 1).item() for _ in range(16))


class SkipsAfterALoad(Eager):
    start = given = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        for place in range(self.given, 16):
            self.given += 1
            yield self.priorities.argsort(stable=True)[place].item()

    def state_dict(self):
        return super().state_dict() | {"given": self.given}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.start = state["given"]


class HidesItsPlace(Eager):
    def __iter__(self):
        left = list(range(20))
        while left:
            yield left.pop(self.priorities[left].argmax())


class Scaled:
    """Its state is a scale that the run sets, and the number of reads if it `counts` them."""

    def __init__(self, counts=False, fails_at=None):
        self.scale, self.reads, self.counts, self.fails_at = 1, 0, counts, fails_at

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.reads += self.counts
        if index == self.fails_at:
            raise OSError("The disk has gone.")
        return torch.tensor([index, self.scale, self.reads])

    def state_dict(self):
        return {"scale": self.scale, "reads": self.reads}

    def load_state_dict(self, state):
        vars(self).update(state)


def train(kind, workers=0, resume=True):
    sampler, data, seen = kind(), Scaled(), []

    def adjust(manager):
        sampler.priorities[seen[-1][0][0]] *= 0.01
        sampler.priorities[manager.iteration * 7 % 20] += 5
        data.scale += not workers

    trainer = idle_trainer(lambda _, batch: seen.append(batch.tolist()), max_epochs=3)
    trainer.extend(adjust)
    trainer.extend(ext.Checkpoint(keep=None, resume=resume), trigger=(1, "iteration"))
    trainer.run(DataLoader(data, 2, sampler=sampler, num_workers=workers))
    return seen


def resumed(kind, iteration, workers=0):
    shutil.rmtree("result", ignore_errors=True)
    return train(kind, workers, f"straight/checkpoints/{layout.name_of(iteration)}")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Eager, Lazy, SkipsAfterALoad])
def test_what_an_extension_changes_within_a_pass_survives_a_resume(kind, workers):
    seen = train(kind, workers)
    shutil.move("result", "straight")
    for iteration in (1, 3, 4, 5, 7, 8, 12, 13) if not workers else (2, 12):
        assert resumed(kind, iteration, workers) == seen[iteration:], iteration


class Curriculum(IterableDataset):
    def __init__(self, wraps):
        self.start, self.given, self.level, self.wraps = 0, 0, 0, wraps

    def __iter__(self):
        self.given, self.start = self.start, 0
        for place in range(self.given, 5 if get_worker_info() else 11):
            self.given += 1
            yield torch.tensor([place, self.level])
        self.given *= not self.wraps

    def state_dict(self):
        return {"given": self.given, "level": self.level}

    def load_state_dict(self, state):
        self.start, self.level = state["given"], state["level"]


@pytest.mark.parametrize(("wraps", "workers"), [(False, 0), (True, 0), (False, 2)])
def test_what_an_extension_changes_in_a_stream_survives_a_resume(wraps, workers, monkeypatch):
    monkeypatch.setattr(anchors, "PAUSE", 0)

    def run(out_dir, resume=True):
        stream, seen = Curriculum(wraps), []
        trainer = idle_trainer(lambda _, b: seen.append(b.tolist()), max_epochs=3, out_dir=out_dir)
        trainer.extend(lambda _: setattr(stream, "level", stream.level + 1), trigger=trigger)
        trainer.extend(ext.Checkpoint(keep=None, resume=resume), trigger=(1, "iteration"))
        trainer.run(DataLoader(stream, 3, num_workers=workers))
        return seen

    for trigger in [(1, "epoch"), *([] if workers else [(3, "iteration")])]:
        seen = run(straight := trigger[1])
        for iteration in (3, 4, 6, 8) if trigger[0] == 3 else (4, 5, 6):
            path = f"{straight}/checkpoints/{layout.name_of(iteration)}"
            assert run(f"{straight} {iteration}", path) == seen[iteration:], (trigger, iteration)


def test_a_sampler_inside_a_wrapper_gets_back_what_the_run_has_changed():
    def make():
        return Wrapper(DataLoader(range(20), 2, sampler=Eager()))

    with Run(make) as run:
        run.steps(3)
        run.feed.loader.inner.sampler.priorities[:4] = 1000
        state, expected = run.state(), run.steps(8)
    with Run(make).load(state) as run:
        assert run.steps(8) == expected


def test_a_changed_sampler_whose_state_leaves_out_its_place_is_refused():
    train(HidesItsPlace)
    shutil.move("result", "straight")
    with pytest.raises(ValueError, match="HidesItsPlace gave other indices"):
        resumed(HidesItsPlace, 6)


@pytest.mark.parametrize("counts", [False, True])
def test_a_failed_fetch_saves_no_large_state_that_it_has_changed(counts, monkeypatch):
    monkeypatch.setattr(declared, "_CHEAP", 0)

    def run(fails_at=None, **options):
        seen = []
        trainer = idle_trainer(lambda _, batch: seen.append(batch.tolist()), **options)
        trainer.extend(ext.Checkpoint(), trigger=(3, "iteration"))
        trainer.run(DataLoader(Scaled(counts, fails_at), 2))
        return seen

    with pytest.raises(OSError, match="has gone"):
        run(fails_at=11)
    assert run() == run(out_dir="straight")[3 if counts else 5 :]
