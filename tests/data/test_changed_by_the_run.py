"""Samplers and datasets with a state, which the run changes within a pass."""

import functools
import itertools
import shutil
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.data import anchors, declared
from ppx_hooks.records import layout
from tests.data.kinds import Run
from tests.data.parts import Wrapper, collate_rows, hugging_face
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


@pytest.mark.parametrize(("counts", "share", "saved"), [(False, 0, 5), (True, 0, 3), (True, 9, 5)])
def test_a_failed_fetch_is_saved_unless_it_changes_a_state_that_is_slow_beside_a_step(
    counts, share, saved, monkeypatch
):
    monkeypatch.setattr(declared, "_CHEAP", 0)
    monkeypatch.setattr(declared, "_SHARE", share)

    def run(fails_at=None, **options):
        seen = []
        trainer = idle_trainer(lambda _, batch: seen.append(batch.tolist()), **options)
        trainer.extend(ext.Checkpoint(), trigger=(3, "iteration"))
        trainer.run(DataLoader(Scaled(counts, fails_at), 2))
        return seen

    with pytest.raises(OSError, match="has gone"):
        run(fails_at=11)
    assert run() == run(out_dir="straight")[saved:]


class Level:
    def __init__(self):
        self.level = 0

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]

    def mark(self, row):
        return {"index": row["index"] + 100 * self.level}


class LevelledRows(Level, IterableDataset):
    """Leaves its place to the stream of Hugging Face that it holds."""

    def __init__(self, buffer=0):
        self.level, self.rows = 0, hugging_face(12, buffer).dataset

    def __iter__(self):
        return (torch.tensor([row["index"], self.level]) for row in self.rows)

    def state_dict(self):
        return super().state_dict() | {"rows": self.rows.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.rows.load_state_dict(state["rows"])


class LevelledSet(Level):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, self.level])


class LevelledOrder(Curriculum):
    def __iter__(self):
        return (sum(pair.tolist()) for pair in super().__iter__())


class LateCurriculum(Curriculum):
    """Has no state until it is read."""

    def __init__(self):
        self.start, self.level, self.wraps = 0, 0, False


class LevelledLoader(Level):
    def __init__(self):
        self.level, self.inner = 0, StatefulDataLoader(range(12), 3)

    def __iter__(self):
        return (batch + 100 * self.level for batch in self.inner)

    def state_dict(self):
        return super().state_dict() | {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.load_state_dict(state["inner"])


class Stateless(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


def plain(data, workers):
    return DataLoader(data, 3, num_workers=workers)


def stateful(data, workers):
    return StatefulDataLoader(data, 3, num_workers=workers)


def shuffled(data, workers, buffer=2):
    return plain(ppx.streams.Shuffle(data, buffer), workers)


def mapping(level, workers, buffer=0):
    rows = hugging_face(12, buffer).dataset.map(level.mark)
    return DataLoader(rows, 3, collate_fn=lambda rows: collate_rows(rows)[0], num_workers=workers)


def as_sampler(order, workers):
    return StatefulDataLoader(range(99), 3, sampler=order, num_workers=workers)


own_stream = functools.partial(Curriculum, False)
#: What has the level, and its loader. Each has a state that leads to its place.
RESUMABLE = {
    "over Hugging Face": (LevelledRows, plain),
    "over Hugging Face, below a Shuffle": (LevelledRows, shuffled),
    "over Hugging Face, in torchdata": (LevelledRows, stateful),
    "in a map of Hugging Face": (Level, mapping),
    "a stream": (own_stream, plain),
    "a stream in torchdata": (own_stream, stateful),
    "a stream below a Shuffle": (own_stream, lambda data, n: shuffled(data, n, 8)),
    "a dataset in torchdata": (LevelledSet, stateful),
    "a sampler in torchdata": (functools.partial(LevelledOrder, False), as_sampler),
    "a loader around torchdata": (LevelledLoader, lambda loader, _: loader),
}
READ_AGAIN = {
    "over a shuffle of Hugging Face": (functools.partial(LevelledRows, 4), plain),
    "over a shuffle of Hugging Face, in torchdata": (functools.partial(LevelledRows, 4), stateful),
    "in a map after a shuffle": (Level, functools.partial(mapping, buffer=4)),
    "below a stream without a state": (own_stream, lambda data, n: plain(Stateless(data), n)),
}
CURRICULA = RESUMABLE | READ_AGAIN


def levelled(name, trigger, workers=0, resume=None, source="after None"):
    """Return the batches of a run whose extension raises a level, and the last level."""
    torch.manual_seed(0)
    make, load = CURRICULA[name]
    data, seen, out_dir = make(), [], f"after {resume}"
    path = resume and f"{source}/checkpoints/{layout.name_of(resume)}"
    trainer = idle_trainer(lambda _, b: seen.append(b.tolist()), max_epochs=3, out_dir=out_dir)
    trainer.extend(lambda _: setattr(data, "level", data.level + 1), trigger=trigger)
    trainer.extend(ext.Checkpoint(keep=None, resume=path or True), trigger=(1, "iteration"))
    trainer.run(load(data, workers))
    return seen, data.level


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", CURRICULA)
def test_a_level_that_is_raised_after_each_epoch_survives_a_resume(name, workers):
    seen, level = levelled(name, (1, "epoch"), workers)
    each = len(seen) // 3
    for at in {each, each + 1, 2 * each - 1}:
        assert levelled(name, (1, "epoch"), workers, at) == (seen[at:], level), at


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_level_that_is_raised_within_a_pass_survives_a_resume(name):
    seen, level = levelled(name, (1, "iteration"))
    for at in (1, 2, 3, 4, 6):
        assert levelled(name, (1, "iteration"), 0, at) == (seen[at:], level), at


@pytest.mark.parametrize("name", ["over Hugging Face", "a stream", "a stream in torchdata"])
def test_a_level_survives_one_resume_after_another(name):
    seen, level = levelled(name, (1, "iteration"))
    for at in range(2, 7):
        source = f"after {at - 1 if at > 2 else None}"
        assert levelled(name, (1, "iteration"), 0, at, source) == (seen[at:], level), at


def test_a_level_survives_in_a_stream_that_has_no_state_until_it_is_read(monkeypatch):
    monkeypatch.setitem(CURRICULA, "late", (LateCurriculum, plain))
    seen, level = levelled("late", (2, "iteration"))
    for at in (2, 4):
        assert levelled("late", (2, "iteration"), 0, at) == (seen[at:], level), at


def test_a_pass_that_is_read_again_gets_a_level_that_has_just_been_raised():
    name, trigger = "over a shuffle of Hugging Face", (3, "iteration")
    seen, level = levelled(name, trigger)
    assert levelled(name, trigger, 0, 3) == (seen[3:], level)


@pytest.mark.parametrize(
    ("name", "workers"), [("below a stream without a state", 0), ("a sampler in torchdata", 1)]
)
def test_a_level_that_cannot_be_brought_back_is_an_error(name, workers):
    levelled(name, (2, "iteration"), workers)
    with pytest.raises(ValueError, match="Change it between epochs"):
        levelled(name, (2, "iteration"), workers, 2)


CLOCK = itertools.count()


class Noted(Curriculum):
    """Its state has a note that no run changes, and that differs after a resume."""

    def __init__(self, note):
        super().__init__(False)
        self.note, self.host, self.resumes = note, next(CLOCK), 0

    def state_dict(self):
        note = next(CLOCK) if self.note == "time" else getattr(self, self.note)
        return super().state_dict() | {"note": note}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.resumes = state["note"] + 1


class NotedOrder(Noted, LevelledOrder):
    pass


@pytest.mark.parametrize("note", ["time", "host", "resumes"])
@pytest.mark.parametrize(
    ("kind", "load", "workers"),
    [
        (Noted, plain, 0),
        (Noted, stateful, 0),
        (Noted, shuffled, 0),
        (Noted, lambda data, n: plain(Stateless(data), n), 0),
        (NotedOrder, as_sampler, 1),
        (NotedOrder, lambda order, _: DataLoader(range(99), 3, sampler=order), 0),
    ],
)
def test_what_a_resume_alone_makes_differ_is_no_change(kind, load, workers, note, monkeypatch):
    monkeypatch.setitem(CURRICULA, "noted", (functools.partial(kind, note), load))
    if note == "time":
        warnings.filterwarnings("ignore", ".*has another state")
    seen, level = levelled("noted", (2, "epoch"), workers)
    for at in (3, 4, 6, 8):
        assert levelled("noted", (2, "epoch"), workers, at) == (seen[at:], level), at


def test_a_value_that_reading_moves_and_does_not_bring_back_is_a_warning(monkeypatch):
    _, load = CURRICULA["below a stream without a state"]
    monkeypatch.setitem(CURRICULA, "noted", (functools.partial(Noted, "time"), load))
    levelled("noted", (1, "epoch"))
    with pytest.warns(ppx.InexactResumeWarning, match="Noted has another state"):
        levelled("noted", (1, "epoch"), 0, 2)


def test_a_level_survives_the_checkpoint_of_a_failed_fetch(monkeypatch):
    monkeypatch.setattr(declared, "_CHEAP", 1)

    def run(fails_at=None, **options):
        def collate(rows):
            if rows[0][0] == fails_at:
                raise OSError("The disk has gone.")
            return torch.stack(rows).tolist()

        stream, seen = Curriculum(False), []
        trainer = idle_trainer(lambda _, batch: seen.append(batch), **options)
        trainer.extend(lambda _: setattr(stream, "level", 1), trigger=(3, "iteration"))
        trainer.extend(ext.Checkpoint())
        trainer.run(DataLoader(stream, 2, collate_fn=collate))
        return seen

    with pytest.raises(OSError, match="has gone"):
        run(fails_at=8)
    assert run() == run(out_dir="straight")[4:]


def test_a_resume_skips_ahead_after_the_source_of_a_shuffle_has_ended(monkeypatch):
    monkeypatch.setattr(declared, "_CHEAP", 1)
    monkeypatch.setattr(anchors, "PAUSE", 0)

    def run(fails_at=None, **options):
        def collate(rows):
            if len(seen) == fails_at:
                raise OSError("The disk has gone.")
            read.append(torch.stack(rows).tolist())
            return read[-1]

        seen, read = [], []
        trainer = idle_trainer(lambda _, batch: seen.append(batch), **options)
        trainer.extend(ext.Checkpoint())
        trainer.run(DataLoader(ppx.streams.Shuffle(Curriculum(False), 20), 2, collate_fn=collate))
        return seen, read

    with pytest.raises(OSError, match="has gone"):
        run(fails_at=3)
    straight, _ = run(out_dir="straight")
    assert run() == (straight[3:], straight[2:])


def test_a_level_that_persistent_workers_share_survives_a_resume(monkeypatch):
    class Shared(Curriculum):
        def __init__(self):
            self.shared = torch.tensor(0).share_memory_()
            super().__init__(False)

        level = property(lambda self: int(self.shared), lambda self, n: self.shared.fill_(n))

    def persistent(data, workers):
        return DataLoader(data, 1, num_workers=workers, persistent_workers=True)

    monkeypatch.setitem(CURRICULA, "shared", (Shared, persistent))
    seen, level = levelled("shared", (1, "epoch"), 1)
    for at in (5, 7, 10):
        assert levelled("shared", (1, "epoch"), 1, at) == (seen[at:], level), at
