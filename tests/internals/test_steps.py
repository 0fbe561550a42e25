"""The wrappers and hooks that torch puts around an optimizer's step."""

import pytest
import torch

from ppx_hooks._support.internals import steps


@pytest.mark.filterwarnings("error")
def test_the_bare_step_has_no_hooks_and_after_step_makes_up_for_them():
    weight, calls = torch.ones(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], lr=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *given: calls.append(given))
    weight.grad = torch.ones(1)
    with torch.no_grad():
        steps.bare_step(optimizer)(optimizer)
    assert (weight.item(), calls) == (0, []), "torch wraps an optimizer's step in another way."
    steps.after_step(optimizer)
    scheduler.step()  # It would warn if it had seen no step.
    assert calls == [(optimizer, (optimizer,), {})]


def test_hooks_and_foreign_wrappers_are_found():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.SGD([first, second])
    assert not steps.has_hooks_before_step(optimizer) and not steps.have_gradient_hooks([first])
    optimizer.register_step_pre_hook(lambda *_: None)
    first.register_hook(torch.neg)
    second.register_post_accumulate_grad_hook(lambda _: None)
    assert steps.has_hooks_before_step(optimizer), "torch keeps step hooks elsewhere."
    assert steps.have_gradient_hooks([first]) and steps.have_gradient_hooks([second])
    optimizer.step = lambda: None
    assert steps.bare_step(optimizer) is None
