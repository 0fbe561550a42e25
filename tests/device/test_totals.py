"""Counting tokens on a device, and a range test there."""

from torch.utils.data import DataLoader

import ppx_hooks as ppx
from tests.device import DEVICE, Waits
from tests.manager.test_totals import LENGTHS, build, loss_fn, rows
from tests.support import assert_same, make_loader, make_trainer, weights


def test_tokens_cost_no_wait_unless_they_are_a_unit():
    for limit in {"max_epochs": 50}, {"stop_trigger": (50 * len(LENGTHS), "sample")}:
        trainer = build(device=DEVICE, **limit)
        waits = Waits().between(trainer, 3, 290)
        trainer.run(DataLoader(rows(), 2))
        assert not waits
        assert trainer.manager.tokens == 50 * sum(LENGTHS)


def test_a_budget_of_tokens_costs_one_wait_unless_they_are_counted_on_the_host():
    for count, expected in (None, 6), (lambda batch: (batch[1] >= 0).sum(), 0):
        handler = ppx.Handler(loss_fn, count=count)
        trainer = build(handler, device=DEVICE, stop_trigger=(2 * sum(LENGTHS), "token"))
        waits = Waits().between(trainer, 3, 9)
        trainer.run(DataLoader(rows(), 2))
        assert (trainer.iteration, len(waits)) == (12, expected)


def test_a_range_test_leaves_no_trace():
    ends = []
    for tries in False, True:
        trainer = make_trainer(device=DEVICE)
        if tries:
            ppx.find_lr(trainer, make_loader(), iterations=10)
        trainer.run(make_loader())
        ends.append(weights(trainer))
    assert_same(*ends)
