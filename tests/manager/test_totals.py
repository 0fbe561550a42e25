"""Samples and tokens as units of time."""

import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.triggers import IntervalTrigger, ManualScheduleTrigger
from tests.support import Killed, assert_same, kill_at, read_log, seed, weights

LENGTHS = [3, 7, 1, 5, 6, 2, 7, 4, 1, 6, 3]


def rows():
    """Each has as many scored targets as its length says, and -100 for the rest."""
    ids = torch.arange(7 * len(LENGTHS)).view(-1, 7) % 5
    return [
        (x, x.masked_fill(torch.arange(7) >= n, -100)) for x, n in zip(ids, LENGTHS, strict=True)
    ]


def loss_fn(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


def build(handler=None, **options):
    seed()
    model = nn.Embedding(5, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    handler = handler or ppx.Handler(loss_fn)
    return ppx.Trainer(handler, models=model, optimizers=optimizer, **options)


def totals_by_hand(size, epochs=3):
    """Return the samples and the tokens after each update of `size` samples."""
    updates = [LENGTHS[n : n + size] for n in range(0, len(LENGTHS), size)] * epochs
    samples, tokens = (itertools.accumulate(map(count, updates)) for count in (len, sum))
    return list(zip(samples, tokens, strict=True))


def own_step(manager, batch):
    loss = loss_fn(manager.models["main"](batch[0]), batch[1])
    loss.backward()
    return {"loss": loss}


def counting_step(manager, batch):
    return own_step(manager, batch) | {"count": (batch[1] >= 0).sum()}


def updating_step(manager, batch):
    model, handler = manager.models["main"], manager.trainer.handler
    return {"loss": handler.update("main", lambda part: loss_fn(model(part[0]), part[1]))}


#: By name, a way to make updates of 4 samples, and the size of its batches.
HANDLERS = {
    "default": lambda: (ppx.Handler(loss_fn), 4),
    "accumulated": lambda: (ppx.Handler(loss_fn, accumulate=2), 2),
    "given": lambda: (ppx.Handler(loss_fn, accumulate=2, count=lambda b: (b[1] >= 0).sum()), 2),
    "declared": lambda: (ppx.Handler(lambda o, t: (loss_fn(o, t), (t >= 0).sum())), 4),
    "two terms": lambda: (ppx.Handler(lambda o, t: loss_fn(o, t) + o.square().mean()), 4),
    "function": lambda: (own_step, 4),
    "function with a count": lambda: (counting_step, 4),
    "update": lambda: (ppx.Handler(step=updating_step, accumulate=2), 2),
}


@pytest.mark.parametrize("name", HANDLERS)
@pytest.mark.parametrize("form", [iter, list])
def test_every_kind_of_step_counts_alike(name, form):
    handler, size = HANDLERS[name]()
    trainer, seen = build(handler, max_epochs=3), []
    trainer.extend(lambda manager: seen.append((manager.samples, manager.tokens)))
    loader = DataLoader(rows(), size)
    trainer.run(list(loader) if form is list else loader)
    assert seen == totals_by_hand(4)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_loop_of_ones_own(is_wrapped):
    model, loader = nn.Embedding(5, 5), DataLoader(rows(), 4)
    manager = ppx.ExtensionsManager(model, None, iters_per_epoch=3, stop_trigger=(85, "tokens"))
    loader, seen = manager.resumable(loader) if is_wrapped else loader, []
    while not manager.stop_trigger:
        for x, y in loader:
            with manager.run_iteration(count=(y >= 0).sum()):
                model(x)
            seen.append((manager.samples, manager.tokens))
    assert seen == totals_by_hand(4)[:6]


@settings(max_examples=20)
@given(st.integers(1, 5), st.sampled_from([0, 1]), st.integers(1, 40), st.integers(1, 33))
def test_triggers_and_limits_act_at_the_first_update_past_their_point(size, column, period, limit):
    unit, limit = ("sample", "token")[column], limit * (1, 4)[column]
    trainer, fired = (
        build(stop_trigger=(limit, unit)),
        {"every": [], "once": [], "or": [], "and": []},
    )
    every = IntervalTrigger(period, unit)
    triggers = (period, unit), ManualScheduleTrigger(period, unit), every | (3, "step")
    for own, trigger in zip(fired.values(), [*triggers, every & (2, "step")], strict=True):
        trainer.extend(lambda manager, own=own: own.append(manager.iteration), trigger=trigger)
    trainer.run(DataLoader(rows(), size))
    totals = [0, *(pair[column] for pair in totals_by_hand(size))]
    updates = range(1, 1 + next(n for n, total in enumerate(totals) if total >= limit))
    passed = [n for n in updates if totals[n] // period > totals[n - 1] // period]
    assert trainer.iteration == updates[-1]
    assert fired == {
        "every": passed,
        "once": passed[:1],
        "or": sorted({*passed, *updates[2::3]}),
        "and": [n for n in passed if n % 2 == 0],
    }


def budgeted(out_dir, *extensions, tokens=130):
    trainer = build(stop_trigger=(tokens, "token"), out_dir=out_dir, extensions=extensions)
    trainer.extend(ext.LogReport(), trigger=(20, "token"))
    trainer.extend(ext.Checkpoint(), trigger=(5, "sample"))
    trainer.run(DataLoader(rows(), 2, shuffle=True))
    return trainer


def test_a_resume_and_a_raised_budget_go_on_counting(capsys):
    straight = budgeted("straight")
    with pytest.raises(Killed):
        budgeted("killed", kill_at(7))
    resumed = budgeted("killed")
    assert_same(weights(resumed), weights(straight))
    log = read_log("killed/log.jsonl")
    assert log == read_log("straight/log.jsonl")
    assert [row["tokens"] // 20 for row in log[:6]] == [1, 2, 3, 4, 5, 6]
    assert log[-1]["samples"] == resumed.manager.samples
    assert budgeted("killed").iteration == straight.iteration
    assert "limit of 130 tokens" in capsys.readouterr().err
    assert 200 <= budgeted("killed", tokens=200).manager.tokens < 214


def test_a_budget_counts_what_was_trained_before_it_was_set():
    first = build(max_epochs=1, extensions=[ext.Checkpoint()])
    first.run(DataLoader(rows(), 4))
    assert "tokens" not in first.manager.totals.row()
    second = build(stop_trigger=(2 * sum(LENGTHS), "token"), extensions=[ext.Checkpoint()])
    second.run(DataLoader(rows(), 4))
    assert (second.iteration, second.manager.samples) == (6, 22)


def test_an_update_that_is_given_up_spends_none_of_the_budget():
    def spoiled(output, target):
        return loss_fn(output, target) * (torch.nan if trainer.iteration == 3 else 1)

    trainer = build(ppx.Handler(spoiled), stop_trigger=(sum(LENGTHS), "token"))
    trainer.extend(ext.Recover())
    trainer.run(DataLoader(rows()))
    # The fourth row is made up for by the first two of the next epoch.
    assert trainer.manager.tokens == sum(LENGTHS) - LENGTHS[3] + sum(LENGTHS[:2])
    assert (trainer.iteration, trainer.manager.samples) == (13, 12)


def test_the_bar_and_the_throughput_count_the_unit_of_the_limit(monkeypatch):
    from ppx_hooks.extensions.monitors import throughput

    out, trainer = io.StringIO(), build(stop_trigger=(90, "token"))
    monkeypatch.setattr(throughput, "perf_counter", lambda: float(trainer.iteration))
    trainer.extend(ext.ProgressBar(out=out))
    trainer.extend(ext.Throughput(warmup=0))
    trainer.extend(ext.LogReport())
    trainer.run(DataLoader(rows(), 4))
    assert read_log()[-1]["throughput"] == pytest.approx(sum(LENGTHS) / 3)
    assert "iteration 6, 90/90 tokens, " in out.getvalue().splitlines()[-1]
    assert " tokens/s, " in out.getvalue().splitlines()[-1]


def test_tokens_that_cannot_be_counted_are_refused():
    def summed(output, target):
        return F.cross_entropy(output.flatten(0, 1), target.flatten(), reduction="sum")

    for handler in ppx.Handler(summed), lambda manager, batch: None:
        trainer = build(handler, stop_trigger=(100, "token"))
        with pytest.raises(ValueError, match="counts in tokens"):
            trainer.run(DataLoader(rows(), 4))
    manager = ppx.ExtensionsManager({}, None, iters_per_epoch=3, stop_trigger=(9, "sample"))
    with pytest.raises(ValueError, match="resumable"), manager.run_iteration():
        pass
