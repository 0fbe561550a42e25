"""Leaving torch's wrappers out of a step must change nothing that a script can see."""

import contextlib
import functools
import inspect
import warnings

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ppx_hooks._support.internals.optimizers import step_quickly


class Noting(torch.optim.Optimizer):
    def __init__(self):
        super().__init__([torch.ones(1, requires_grad=True)], {"lr": 1.0})
        self.callers = []

    def step(self):
        self.callers.append(inspect.currentframe().f_back.f_code.co_name)


@pytest.mark.parametrize("scheduled", [False, True])
def test_the_wrappers_are_left_out_and_a_scheduler_still_sees_the_step(scheduled, monkeypatch):
    monkeypatch.setattr("ppx_hooks._support.internals.optimizers._global_optimizer_post_hooks", {})
    optimizer = Noting()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if scheduled else None
    step_quickly(optimizer)
    assert optimizer.callers == ["step_quickly"], "torch wraps an optimizer's step otherwise now"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert scheduler is None or scheduler.step() is None


@pytest.mark.parametrize("how", ["pre", "post", "global pre", "global post", "patched"])
def test_hooks_and_patches_are_called(how):
    optimizer, calls = Noting(), []
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    registers = {
        "pre": optimizer.register_step_pre_hook,
        "post": optimizer.register_step_post_hook,
        "global pre": register_optimizer_step_pre_hook,
        "global post": register_optimizer_step_post_hook,
    }
    with contextlib.ExitStack() as stack:
        if how == "patched":
            inner = optimizer.step
            optimizer.step = functools.wraps(inner)(lambda: calls.append(inner()))
        else:
            stack.callback(registers[how](lambda *_: calls.append(None)).remove)
        step_quickly(optimizer)
    assert len(calls) == len(optimizer.callers) == 1


def test_a_profiler_sees_the_step():
    with torch.profiler.profile() as profile:
        step_quickly(Noting())
    assert "Optimizer.step#Noting.step" in [event.name for event in profile.events()]
