"""State that lies in unusual places still resumes exactly, or is refused with its cause."""

import copy
import functools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, WeightedRandomSampler

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.checkpoints.parts import round_trip
from tests.data.parts import Noisy
from tests.extensions.clock import Clock
from tests.support import (
    Killed,
    assert_same,
    idle_trainer,
    kill_at,
    make_dataset,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)


def trainer_for(loss, model, optimizer, **options):
    return ppx.Trainer(
        ppx.Handler(loss), models=model, optimizers=optimizer, max_epochs=2, **options
    )


def channels_last_with_a_fused_optimizer(**options):
    layers = nn.Unflatten(1, (4, 1, 1)), nn.Conv2d(4, 3, 3, padding=1), nn.Flatten()
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
    return trainer_for(F.cross_entropy, model, optimizer, **options), make_loader()


def a_parameter_outside_the_model(**options):
    model, scale = make_model(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
    trainer = trainer_for(lambda o, t: F.cross_entropy(o * scale, t), model, optimizer, **options)
    return trainer, make_loader()


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, output, target):
        self.centre.lerp_(output.detach().mean(0), 0.5)
        return F.cross_entropy(output - self.centre, target)


def a_loss_with_a_buffer(**options):
    return make_trainer(ppx.Handler(Centred()), **options), make_loader()


def such_a_loss_under_a_step_function(**options):
    def step(manager, batch):
        handler.update("main", lambda batch: handler.forward(manager.models["main"], batch).loss)

    handler = ppx.Handler(Centred(), step=step)
    return make_trainer(handler, **options), make_loader()


def a_generator_for_each_epoch(**options):
    class Reseeded(Noisy):
        def set_epoch(self, epoch):
            self.generator = np.random.default_rng(epoch)

        def __getitem__(self, index):
            return torch.full((4,), self.generator.random()), index % 3

    return make_trainer(**options), DataLoader(Reseeded(), 4)


def a_generator_as_a_state_object(**options):
    generator = np.random.default_rng(0)
    handler = ppx.Handler(
        lambda output, target: F.cross_entropy(output, target) * generator.random()
    )
    return make_trainer(handler, state_objects={"noise": generator}, **options), make_loader()


def a_stream_that_shuffles_its_own_list(**options):
    class Shuffled:
        def __init__(self):
            self.batches, self.passes = list(make_loader(16)), 0

        def __iter__(self):
            random.shuffle(self.batches)
            self.passes += 1
            return ((inputs * self.passes, target) for inputs, target in self.batches)

    return make_trainer(max_epochs=3, **options), Shuffled()


def sampler_weights_that_the_run_adjusts(**options):
    sampler = WeightedRandomSampler(torch.ones(24), 24)
    trainer, held = make_trainer(**options), sampler.weights
    trainer.extend(lambda manager: held[manager.iteration].mul_(9))
    return trainer, DataLoader(make_dataset(), 4, sampler=sampler)


@pytest.mark.parametrize(
    "build",
    [
        channels_last_with_a_fused_optimizer,
        a_parameter_outside_the_model,
        a_loss_with_a_buffer,
        such_a_loss_under_a_step_function,
        a_generator_for_each_epoch,
        a_generator_as_a_state_object,
        a_stream_that_shuffles_its_own_list,
        sampler_weights_that_the_run_adjusts,
    ],
)
def test_it_resumes_exactly(build):
    def run(out_dir, *extensions):
        seed()
        trainer, loader = build(out_dir=out_dir, extensions=extensions)
        trainer.extend(ext.Checkpoint(), trigger=(2, "iteration"))
        trainer.run(loader)
        return weights(trainer)

    straight = run("straight")
    for kill in (4, 7, 9):
        with pytest.raises(Killed):
            run(f"killed {kill}", kill_at(kill))
        assert_same(run(f"killed {kill}"), straight)


@pytest.mark.parametrize("kill", [4, 7])
def test_a_checkpoint_includes_the_loops_own_code_after_an_iteration_and_a_pass(kill):
    def run(out_dir, *extensions):
        seed()
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = schedulers.StepLR(optimizer, 1, 0.5)
        options = {"out_dir": out_dir, "extensions": extensions, "state_objects": {"s": scheduler}}
        manager = ppx.ExtensionsManager(model, optimizer, 3, **options)
        manager.extend(ext.Checkpoint(), trigger=(3, "iteration"))
        loader = manager.resumable(make_loader(shuffle=True))
        while not manager.stop_trigger:
            for inputs, target in loader:
                with manager.run_iteration(step_optimizers=["main"]):
                    F.cross_entropy(model(inputs), target).backward()
                model[0].bias.data += torch.rand(())
            scheduler.step()
        return model.state_dict()

    with pytest.raises(Killed):
        run("killed", kill_at(kill))
    assert_same(run("killed"), run("straight"))


def test_a_loaded_state_is_left_as_it_was():
    first = make_trainer(max_epochs=1)
    first.run(make_loader())
    state, second = first.state_dict(), make_trainer()
    before = copy.deepcopy(state["optimizers"]["main"]["state"])
    second.load_state_dict(state)
    second.run(make_loader())
    assert_same(state["optimizers"]["main"]["state"], before)


def scheduled(build, epochs, name=None, **checkpoint):
    trainer = make_trainer(max_epochs=epochs, extensions=[ext.LogReport()])
    trainer.extend(ext.LRScheduler(build(trainer.optimizers["main"])), name)
    trainer.extend(ext.Checkpoint(**checkpoint))
    trainer.run(make_loader(4))
    return [row["lr"] for row in read_log()]


def cosine(length):
    return functools.partial(schedulers.CosineAnnealingLR, T_max=length)


def test_a_changed_schedule_is_named_and_can_be_adopted():
    scheduled(cosine(2), 2)
    with pytest.raises(ValueError, match="T_max of CosineAnnealingLR: 2 in the checkpoint, 4 in"):
        scheduled(cosine(4), 4)
    rates = scheduled(cosine(4), 4, changed="adopt")
    assert rates == pytest.approx([0.1, 0.05, 0.05, 0.05 * (1 - 0.5**0.5)])


def test_a_schedule_under_a_new_name_starts_anew():
    scheduled(cosine(2), 2)
    assert scheduled(cosine(2), 4, "again") == pytest.approx([0.1, 0.05] * 2)


def test_a_swapped_optimizer_is_refused():
    def run():
        trainer = make_trainer(extensions=[ext.Checkpoint()])
        adam = torch.optim.Adam(trainer.models["main"].parameters())
        trainer.extend(lambda _: trainer.set_optimizer("main", adam), trigger=(1, "epoch"))
        trainer.run(make_loader())

    run()
    with pytest.raises(ValueError, match="Adam, now SGD"):
        run()


def test_another_stop_trigger_continues_the_run(monkeypatch):
    step = Clock(monkeypatch).spend(1)

    def run(seconds):
        trainer = idle_trainer(step, stop_trigger=(seconds, "second"))
        trainer.extend(ext.Checkpoint(), trigger=(1, "hour"))
        trainer.run(range(9))
        return trainer

    assert [run(seconds).iteration for seconds in (2, 2, 30)] == [2, 2, 30]


def test_going_back_to_the_best_loses_no_row_and_no_better_model():
    def run(values, **checkpoint):
        score = ext.observe_value("score", lambda manager: values[manager.epoch - 1])
        best = ext.KeepBest("score", "min", keep=2)
        stock = [score, best, ext.LogReport(), ext.Checkpoint(**checkpoint)]
        make_trainer(max_epochs=2, extensions=stock).run(make_loader())
        return [item["value"] for item in best.kept]

    assert run([3, 4]) == [3, 4]
    assert run([3, 1], resume="result/best") == [1, 3]
    assert [row["score"] for row in read_log()] == [3, 1]
    assert [row["score"] for row in read_log("result/log.jsonl.old1")] == [3, 4]


def test_the_best_of_an_earlier_run_is_not_in_the_way():
    for _ in range(2):
        make_trainer(evaluate=True, extensions=[ext.KeepBest("val/loss", "min")]).run(make_loader())
    assert Path("result/best/val_loss.old1").exists()
    assert ppx.load_weights(make_model(), "result/best") == {}


def keeping_best(*more, **options):
    best = ext.KeepBest("val/loss", "min")
    make_trainer(evaluate=True, extensions=[best, *more], **options).run(make_loader())
    return best.kept[0]["iteration"]


def test_a_run_from_another_folders_checkpoint_leaves_the_best_that_it_finds():
    keeping_best(ext.Checkpoint(), out_dir="pretrained", max_epochs=3)
    first = keeping_best(max_epochs=1)
    assert keeping_best(ext.Checkpoint(resume="pretrained"), max_epochs=4) == 24
    assert Path(f"result/best/val_loss.old1/iter_{first}.pt").exists()


def test_a_damaged_record_of_the_best_is_named_and_does_not_stop_the_run(capsys):
    first = keeping_best(ext.Checkpoint())
    Path("result/best/val_loss/best.json").write_bytes(b"{\xff")
    with pytest.raises(ppx.DamagedCheckpointError, match=r"best\.json is damaged"):
        ppx.load_weights(make_model(), "result/best")
    assert keeping_best(ext.Checkpoint(), max_epochs=3) == 18
    assert "best.json is damaged" in capsys.readouterr().err
    assert Path(f"result/best/val_loss.damaged1/iter_{first}.pt").exists()
    assert ppx.load_weights(make_model(), "result/best") == {}


def test_a_project_that_has_moved_goes_on_from_its_own_checkpoints(monkeypatch, capsys):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    keeping_best(ext.Checkpoint(), out_dir="pretrained", max_epochs=1)
    keeping_best(ext.Checkpoint(resume="pretrained"))
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("there")))
    keeping_best(ext.Checkpoint(resume="pretrained"), max_epochs=3)
    assert "Resuming from result/checkpoints/iter_12.pt" in capsys.readouterr().err
    assert not list(Path().rglob("*.old*"))


def test_extensions_can_serve_one_fold_after_another():
    saver, stopping = ext.Checkpoint(), ext.EarlyStopping("train/x", "min", 1)
    for fold, values in enumerate([[2, 1, 3], [9, 8, 9]]):
        trainer = idle_trainer(lambda _, x: {"x": x}, out_dir=f"{fold}", extensions=[stopping])
        trainer.extend(saver, trigger=(1, "hour"))
        trainer.run(values)
        assert Path(f"{fold}/checkpoints/iter_3.pt").exists()


def test_a_nan_in_a_buffer_is_not_saved():
    trainer = make_trainer(extensions=[ext.Checkpoint()])
    trainer.models["main"].register_buffer("mean", torch.zeros(1))
    trainer.extend(lambda manager: manager.models["main"].mean.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="'mean'"):
        trainer.run(make_loader())


def test_a_tensor_subclass_and_torchs_old_format_load():
    class Image(torch.Tensor):
        pass

    assert round_trip(torch.ones(2).as_subclass(Image)).tolist() == [1, 1]
    torch.save(make_model().state_dict(), "old.pth", _use_new_zipfile_serialization=False)
    assert ppx.load_weights(make_model(), "old.pth") == {}
