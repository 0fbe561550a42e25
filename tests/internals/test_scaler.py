"""The records in which a GradScaler notes overflows."""

import torch

from ppx_hooks._support.internals.scaler import unscale


def test_an_optimizer_may_unscale_twice_and_any_overflow_lowers_the_scale():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", 4)
    optimizer, found = torch.optim.SGD([weight]), []
    for factor in (torch.inf, 3):
        optimizer.zero_grad()
        scaler.scale(weight * factor).backward()
        found.append(unscale(scaler, [optimizer]))
    scaler.update()
    outcome = found, weight.grad.item(), scaler.get_scale()
    assert outcome == ([False, True], 3, 2), "GradScaler keeps its records in another way."
