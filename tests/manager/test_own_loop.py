"""Hand-written loops, as people write them."""

import contextlib
import copy
import os
import pickle
import signal

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)


def every_fourth(optimizer, done):
    if done % 4 == 0:
        optimizer.step()
        optimizer.zero_grad()


def every_fourth_in_place(optimizer, done):
    if done % 4 == 0:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def zeroing_rarely(optimizer, done):
    optimizer.step()
    if done % 4 == 0:
        optimizer.zero_grad()


@pytest.mark.parametrize("update", [every_fourth, every_fourth_in_place, zeroing_rarely])
def test_gradients_that_are_carried_over_a_cut_are_saved(update):
    def run(out_dir, signal_at=None):
        seed()
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        manager = ppx.ExtensionsManager(model, optimizer, 2, out_dir=out_dir)
        manager.extend(ext.Checkpoint())
        loader = manager.resumable(make_loader(shuffle=True))
        while not manager.stop_trigger:
            for inputs, target in loader:
                with manager.run_iteration():
                    F.cross_entropy(model(inputs), target).backward()
                    update(optimizer, manager.iteration + 1)
                if manager.iteration == signal_at:
                    os.kill(os.getpid(), signal.SIGTERM)
        return model.state_dict()

    for iteration in (1, 2, 5, 7, 8, 9):
        with pytest.raises(SystemExit):
            run("signalled", iteration)
        assert f"iter_{iteration}.pt" in os.listdir("signalled/checkpoints")
    assert_same(run("signalled"), run("straight"))


def test_a_step_function_may_carry_gradients_too():
    def run(out_dir, *extensions):
        def step(manager, batch):
            F.cross_entropy(manager.models["main"](batch[0]), batch[1]).backward()
            every_fourth(manager.optimizers["main"], manager.iteration + 1)

        trainer = make_trainer(step, out_dir=out_dir, extensions=[ext.Checkpoint(), *extensions])
        trainer.run(make_loader())
        return weights(trainer)

    with pytest.raises(Killed):
        run("killed", kill_at(7))
    assert_same(run("killed"), run("straight"))


def test_gradients_that_a_step_has_used_are_not_saved():
    def step(manager, batch):
        manager.optimizers["main"].zero_grad()
        F.cross_entropy(manager.models["main"](batch[0]), batch[1]).backward()
        manager.optimizers["main"].step()

    make_trainer(step, extensions=[ext.Checkpoint()]).run(make_loader())
    assert torch.load("result/checkpoints/iter_12.pt")["gradients"] == {}


@pytest.mark.parametrize("resumable", [False, True])
def test_a_block_that_raises_may_be_skipped(resumable):
    manager = ppx.ExtensionsManager(make_model(), {}, max_iterations=12, iters_per_epoch=6)
    manager.extend(ext.LogReport(), trigger=(12, "iteration"))
    manager.extend(ext.Checkpoint())
    loader = manager.resumable(range(6)) if resumable else range(6)
    while not manager.stop_trigger:
        for batch in loader:
            try:
                with manager.run_iteration():
                    ppx.report({"bad": float(batch == 1)})
                    if batch == 1:
                        raise ValueError("a bad batch")
            except ValueError:
                continue
            if manager.stop_trigger:
                break
    assert (manager.iteration, manager.error) == (12, None)
    assert [row["bad"] for row in read_log()] == [0]


def test_a_block_that_raises_for_good_leaves_its_folder_to_the_next_run():
    def run(fail):
        manager = ppx.ExtensionsManager(make_model(), {}, 2, iters_per_epoch=1)
        manager.extend(ext.Checkpoint())
        while not manager.stop_trigger:
            with manager.run_iteration():
                if fail and manager.iteration:
                    raise Killed
        return manager

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Killed):
        run(fail=True)
    assert run(fail=False).resumed
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_failed_extension_does_not_end_the_loop_quietly():
    manager = ppx.ExtensionsManager(make_model(), {}, 9, iters_per_epoch=1, extensions=[kill_at(1)])
    with pytest.raises(Killed), manager.run_iteration():
        pass
    with pytest.raises(RuntimeError, match="has failed"):
        assert manager.stop_trigger


def test_a_corrupt_sample_costs_no_update():
    def collate(samples):
        if samples == [3] and manager.stage == "training":
            raise OSError("corrupt")
        return samples

    manager = ppx.ExtensionsManager(make_model(), {}, 1, extensions=[ext.Checkpoint()])
    with pytest.raises(OSError, match="corrupt"):
        for _ in manager.resumable(DataLoader(range(6), collate_fn=collate)):
            with manager.run_iteration():
                pass
    assert os.listdir("result/checkpoints") == ["iter_3.pt"]


@pytest.mark.parametrize("told_by", ["a count", "the model", "keywords", "the loader", "nobody"])
def test_batches_of_uneven_size_give_the_true_mean(told_by, capsys):
    model = torch.nn.Identity()
    manager = ppx.ExtensionsManager(model, {}, 1, iters_per_epoch=2, extensions=[ext.LogReport()])
    loader = DataLoader(torch.tensor([1.0] * 64 + [10.0]), 64)
    for values in manager.resumable(loader) if told_by == "the loader" else loader:
        with manager.run_iteration(count=len(values) if told_by == "a count" else None):
            if told_by in ("the model", "keywords"):
                values = model(values) if told_by == "the model" else model(input=values)
                assert pickle.loads(pickle.dumps(copy.deepcopy(model)))(1) == 1
            ppx.report({"x": values.mean().item()})
    assert read_log()[0]["x"] == pytest.approx(5.5 if told_by == "nobody" else 74 / 65)
    assert capsys.readouterr().err.count("run_iteration(count=") == (told_by == "nobody")
    assert b"ppx_hooks" not in pickle.dumps(model)


def test_a_report_between_two_iterations_is_not_dropped_silently():
    manager = ppx.ExtensionsManager(make_model(), {}, 1, iters_per_epoch=2)
    with manager:
        with manager.run_iteration():
            pass
        with pytest.warns(UserWarning, match="val/accuracy: reported outside run_iteration"):
            ppx.report({"val/accuracy": 0.5})


def test_a_loop_that_cannot_resume_within_an_epoch_is_told_in_its_first_run(capsys):
    with ppx.ExtensionsManager(make_model(), {}, 1, iters_per_epoch=2) as manager:
        manager.extend(ext.Checkpoint())
        manager.start()
    assert "manager.resumable(loader)" in capsys.readouterr().err


def test_setting_the_iteration_sets_the_epoch():
    manager = ppx.ExtensionsManager(make_model(), None, 3, iters_per_epoch=4)
    manager.iteration, made = 9, 0
    assert (manager.epoch, manager.epoch_detail) == (2, 2.25)
    while not manager.stop_trigger:
        with manager.run_iteration():
            made += 1
    assert made == 3


def test_a_signal_between_a_fetch_and_its_iteration_costs_no_batch():
    def run(signal_at=None):
        model, seen = make_model(), []
        manager = ppx.ExtensionsManager(model, {}, 1)
        manager.extend(ext.Checkpoint())
        with contextlib.suppress(SystemExit):
            for batch in manager.resumable(list(range(6))):
                if batch == signal_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                with manager.run_iteration():
                    seen.append(batch)
        return seen

    first = run(signal_at=3)
    assert first + run() == list(range(6))
    assert len(first) < 6
