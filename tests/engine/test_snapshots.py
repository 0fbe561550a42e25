"""Snapshots that ppe itself wrote."""

import shutil

import pytest
import pytorch_pfn_extras as ppe
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ppx_hooks as ppx
from tests.engine.scripts import (
    Net,
    assert_same_run,
    assert_same_training,
    build,
    extensions,
    firings,
    make_parts,
    run,
    triggers,
)
from tests.support import assert_same, make_dataset, make_loader

schedulers = torch.optim.lr_scheduler


def loader():
    """Its order follows from the epoch alone, so a snapshot's counters tell the place."""
    dataset = make_dataset()
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 1, 0))


def extend(trainer, model, optimizer, kind=extensions.LRScheduler):
    model.body[3].p = 0  # A snapshot has no random state.
    once = firings(trainer, triggers.OnceTrigger())
    trainer.extend(kind(schedulers.StepLR(optimizer, 2, 0.5)))
    trainer.extend(kind(schedulers.MultiStepLR(optimizer, [3], 0.3)))  # ppe names it None_<n>.
    return once


@pytest.fixture
def straight():
    trainer = build(ppe.engine, extend, 4, out_dir="old")
    trainer.extend(extensions.snapshot(), trigger=(2, "iteration"))
    return run(trainer, loader())


def test_load_state_dict_loads_at_once_and_the_run_goes_on(straight):
    snapshot = torch.load("old/snapshot_iter_6")
    assert snapshot["ppe_version"].startswith("0.9")
    trainer = build(ppx.engine, extend, 4)
    trainer.load_state_dict(snapshot)
    assert trainer.iteration == 6
    assert_same(trainer.state_dict()["models"], snapshot["models"])
    assert_same_run(straight, run(trainer, loader()))
    assert trainer.result == []


def test_extensions_may_follow_the_load(straight):
    trainer = build(ppx.engine, epochs=4)
    trainer.load_state_dict(torch.load("old/snapshot_iter_6"))
    extend(trainer, trainer.models["main"], trainer.optimizers["main"])
    assert_same_run(straight, run(trainer, loader()))


def test_a_state_taken_before_the_start_holds_the_whole_snapshot(straight):
    converter, trainer = build(ppx.engine, extend, 4), build(ppx.engine, extend, 4)
    converter.load_state_dict(torch.load("old/snapshot_iter_6"))
    torch.save(converter.state_dict(), "converted.pt")
    trainer.load_state_dict(torch.load("converted.pt"))
    assert_same_run(straight, run(trainer, loader()))


def test_the_last_state_loaded_holds(straight):
    state = run(build(ppx.engine, extend, 2), loader()).state_dict()
    trainer = build(ppx.engine, extend, 4)
    fired = firings(trainer, (1, "iteration"))
    trainer.load_state_dict(torch.load("old/snapshot_iter_6"))
    trainer.load_state_dict(state)
    run(trainer, loader())
    assert fired[0] == 13


def test_checkpoint_starts_from_it_and_then_from_its_own(straight):
    for epochs, first in [(2, 7), (4, 13)]:
        trainer = build(ppx.engine, extend, epochs)
        trainer.extend(ppx.extensions.Checkpoint(resume="old/snapshot_iter_6"))
        fired = firings(trainer, (1, "iteration"))
        run(trainer, loader())
        assert fired[0] == first
    assert_same_run(straight, trainer)


def test_autoload_within_an_epoch_keeps_the_epochs_in_place(straight):
    trainer = build(ppx.engine, extend, 4, out_dir=".")
    shutil.copy("old/snapshot_iter_8", ".")
    trainer.extend(extensions.snapshot(autoload=True))
    with pytest.warns(ppx.InexactResumeWarning, match="no place in the data"):
        run(trainer, loader())
    assert_same_run(straight, trainer)


def test_our_handler_and_schedulers_take_it_over(straight, capsys):
    model, optimizer = make_parts()
    trainer = ppx.Trainer(ppx.Handler(), models=model, optimizers=optimizer, max_epochs=4)
    extend(trainer, model, optimizer, ppx.extensions.LRScheduler)
    trainer.extend(ppx.extensions.LogReport())
    trainer.load_state_dict(torch.load("old/snapshot_iter_6"))
    trainer.run(loader())
    assert_same_training(straight, trainer)
    assert "No extension takes the snapshot's state of LogReport." in capsys.readouterr().err


def test_a_hand_written_loop_gets_the_counters(straight):
    manager = ppx.ExtensionsManager(*make_parts(), 4, iters_per_epoch=6)
    manager.load_state_dict(torch.load("old/snapshot_iter_12"))
    assert (manager.iteration, manager.epoch, manager.epoch_detail) == (12, 2, 2)
    assert not manager.stop_trigger


def test_a_finished_run_makes_no_update(straight):
    trainer = build(ppx.engine, extend, 4)
    trainer.load_state_dict(torch.load("old/snapshot_iter_24"))
    assert_same_training(straight, run(trainer, loader()))


def test_load_weights(straight):
    model = Net()
    ppx.load_weights(model, "old/snapshot_iter_24")
    assert_same(model.state_dict(), straight.models["main"].state_dict())


def test_load_weights_of_a_wrapped_model():
    old, optimizer = make_parts()
    manager = ppe.training.ExtensionsManager(nn.DataParallel(old), optimizer, 1, iters_per_epoch=6)
    extensions.snapshot()(manager)
    model = Net()
    ppx.load_weights(model, "result/snapshot_iter_0")
    assert_same(model.state_dict(), old.state_dict())


def test_a_stream_needs_train_len(straight):
    def start(**arguments):
        trainer = build(ppx.engine, extend, 4)
        trainer.load_state_dict(torch.load("old/snapshot_iter_12"))
        return run(trainer, (batch for batch in [*make_loader()] * 3), **arguments)

    with pytest.raises(ValueError, match="train_len"):
        start()
    assert start(train_len=6).iteration == 24


def test_another_model_is_refused_at_the_call(straight):
    model = ppe.to(nn.Linear(1, 1), "cpu")
    trainer = ppx.engine.create_trainer(model, torch.optim.SGD(model.parameters()), 1)
    with pytest.raises(ValueError, match=r"body\.0\.weight: not in the model"):
        trainer.load_state_dict(torch.load("old/snapshot_iter_6"))


def test_keys_of_a_wrapped_model_and_the_scaler():
    model, optimizer = make_parts()
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    old = ppe.training.ExtensionsManager(
        nn.DataParallel(model), optimizer, 1, iters_per_epoch=6, state_objects={"s": scaler}
    )
    model = Net()
    trainer = ppx.Trainer(
        ppx.Handler(precision="fp16"),
        models=model,
        optimizers=torch.optim.SGD(model.parameters()),
        max_epochs=0,
    )
    trainer.load_state_dict(old.state_dict())
    trainer.run(make_loader())
    assert_same(model.state_dict(), old.models["main"].module.state_dict())
    assert trainer.manager.scalers["main"].get_scale() == 8
