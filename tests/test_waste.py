"""Work and memory that a run must not spend, counted rather than timed."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.reports import Reports
from ppx_hooks.reporting.summaries import Summary, means
from tests.step.compiling import only_tracing
from tests.support import assert_freed, make_loader, make_trainer


def test_the_graph_of_an_update_is_gone_before_the_next_forward_pass():
    class Note:
        pass

    def loss_fn(output, target):
        alive.extend(note() is not None for note in notes)
        loss = F.cross_entropy(output, target)
        loss.grad_fn.metadata["note"] = note = Note()
        notes[:] = [weakref.ref(note)]
        return loss

    notes, alive = [], []
    make_trainer(ppx.Handler(loss_fn), extensions=[ext.LogReport()]).run(make_loader())
    assert len(alive) >= 11 and not any(alive)


def test_an_output_that_nothing_reads_is_gone_before_the_backward_pass():
    outputs, alive = [], []

    def loss_fn(output, target):
        outputs.append(weakref.ref(output))
        return F.cross_entropy(output, target)

    trainer = make_trainer(ppx.Handler(loss_fn), max_iterations=3)
    trainer.extend(ext.LogReport())
    trainer.extend(ext.PrintReport(), trigger=ppx.triggers.MinValueTrigger("train/loss"))
    trainer.extend(ext.LineReport(), trigger=ppx.triggers.Reported("train/loss"))
    trainer.extend(ext.Checkpoint())
    weight = trainer.models["main"][0].weight
    weight.register_hook(lambda _: alive.append(sum(ref() is not None for ref in outputs)))
    trainer.run(make_loader())
    assert alive == [0, 0, 0]


class InParts(ppx.Handler):
    def backward(self, *args, **options):
        return super().backward(*args, **options)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("kind", "accumulate"), [(ppx.Handler, 1), (ppx.Handler, 2), (InParts, 1)])
def test_a_model_is_freed_with_its_trainer(kind, accumulate, compiles, monkeypatch):
    def train():
        graphs = only_tracing(monkeypatch)
        handler = kind(F.cross_entropy, accumulate=accumulate, compile=compiles)
        usual = [ext.LogReport(), ext.Checkpoint(), ext.EMA(), ext.Recover()]
        trainer = make_trainer(handler, evaluate=True, extensions=usual, max_epochs=1)
        trainer.run(make_loader())
        assert bool(graphs) == compiles
        graphs.clear()
        return trainer.models["main"]

    assert_freed(train)


@pytest.mark.parametrize("reader", ["extension", "predicate", "trigger", "log"])
def test_an_output_is_kept_for_what_may_read_it_until_the_next_update(reader):
    trainer, shapes, stale = make_trainer(max_iterations=3), [], []

    def read(manager):
        shapes.append(manager.outputs.output.shape)

    class OwnTrigger(ppx.triggers.Trigger):
        def fires(self, manager):
            return read(manager)

    class OwnLog(ext.RowWriter):
        def write(self, manager, row):
            read(manager)

    if reader == "extension":
        trainer.extend(read)
    elif reader == "predicate":
        trainer.extend(ext.LogReport(), trigger=read)
    elif reader == "trigger":
        trainer.extend(ext.LogReport(), trigger=OwnTrigger())
    else:
        trainer.extend(OwnLog(), trigger=(1, "iteration"))
    model = trainer.models["main"]
    model.register_forward_pre_hook(lambda *_: stale.append(trainer.manager.outputs))
    trainer.run(make_loader())
    assert (shapes, stale) == ([torch.Size([4, 3])] * 3, [None] * 3)


@given(st.data())
@settings(max_examples=25, deadline=None, derandomize=True)
def test_windows_give_the_sums_of_one_summary_whenever_they_are_read_or_saved(data):
    numbers = st.floats(width=32) | st.integers(-9, 9) | st.floats(-9, 9).map(torch.tensor)
    counts = st.integers(0, 5) | st.floats(0, 5)
    steps = data.draw(st.lists(st.tuples(numbers, counts, st.sampled_from("....ats")), max_size=20))
    reports, one_by_one = Reports(Ranks), Summary()
    whole, part = reports.windows.open("whole", None), reports.windows.open("part", ["3"])
    for value, count, then in steps:
        reports.open()
        reports.add({str(n): value * (n + 0.1) for n in range(4)})
        reports.weigh(count, {"3": 7}, {})
        reports.add({"late": value} | ({"another key": 1.0} if then == "a" else {}))
        one_by_one.observe(reports.observation, 1, reports.counts)
        if then == "t":
            expected, one_by_one = means([one_by_one.sums()]), Summary()
            assert repr((whole.take(), part.take()["3"])) == repr((expected, expected["3"]))
        reports.close()
        if then == "s":
            reports.windows.load_state_dict(reports.windows.state_dict(with_current=False))
    assert repr(reports.windows.state_dict(False)["whole"]) == repr(one_by_one.sums())
