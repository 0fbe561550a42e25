"""What EMA averages, and what it leaves as it is."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import assert_same, make_loader, make_model, seed, weights
from tests.values.parts import straight_and_resumed, trainer_of


def averaged(trainer):
    with trainer.manager.evaluating():
        return copy.deepcopy(dict(trainer.models["main"].state_dict()))


def by_hand(trainer, decay):
    """Average every entry of the model's state, by name."""
    means = {}

    def update(manager):
        for key, value in manager.models["main"].state_dict().items():
            is_known = key in means and means[key].shape == value.shape
            start = means[key] if is_known else value.float()
            means[key] = start.lerp(value.float(), 1 - decay)

    trainer.extend(update, priority=399)
    return means


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_vectors_are_not_averaged(norm):
    seed()
    model = nn.Sequential(norm(nn.Linear(4, 16)), nn.ReLU(), norm(nn.Linear(16, 3)))
    evaluator = ppx.Evaluator(ppx.Handler(F.cross_entropy), model, loader=make_loader())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    trainer = trainer_of(model, optimizer, evaluator=evaluator, max_epochs=20)
    trainer.extend(ext.EMA())
    trainer.run(make_loader())
    seen = averaged(trainer)
    for key, buffer in model.named_buffers():
        assert_same(seen[key], buffer)
    assert 0.5 < trainer.manager.observation["val/loss"] < 2


class Keeper(nn.Module):
    """Has a running mean, under a name that tells nothing, among buffers that are none."""

    def __init__(self):
        super().__init__()
        self.register_buffer("running_calls", torch.zeros(()))
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("queue", torch.zeros(20, 4))
        self.register_buffer("direction", torch.ones(4) / 2)
        self.register_buffer("a", torch.zeros(4))
        self.register_buffer("b", torch.ones(4))

    def forward(self, inputs):
        if self.training:
            self.queue[int(self.running_calls) % 20] = inputs[0]
            self.running_calls += 1
            self.temperature *= 0.9
            self.direction = F.normalize(self.direction + inputs[0], dim=0)
            self.a.data.lerp_(inputs.mean(0) + 3, 0.1)
            self.b = 0.9 * self.b + 0.1 * inputs.var(0)
        return inputs


def keeping(**options):
    trainer = trainer_of(nn.Sequential(Keeper(), nn.Linear(4, 3)), **options)
    trainer.extend(ext.EMA(0.8))
    return trainer


def test_running_statistics_are_told_by_how_they_change():
    seed()
    trainer = keeping()
    means = by_hand(trainer, 0.8)
    trainer.run(make_loader())
    expected = weights(trainer) | {key: means[key] for key in ("0.a", "0.b", "1.weight", "1.bias")}
    torch.testing.assert_close(averaged(trainer), expected)


def test_what_has_been_observed_survives_a_resume():
    assert_same(*map(averaged, straight_and_resumed(keeping, kills=(3, 9, 15))))


def test_tensors_that_the_run_adds_or_replaces_are_followed():
    seed()
    model = make_model()
    trainer = trainer_of(model, extensions=[ext.EMA(0.8)])

    def change(manager):
        if manager.iteration == 4:
            model[3] = nn.Linear(8, 3)
            model.append(nn.BatchNorm1d(3))
            manager.optimizers["main"].add_param_group({"params": model[3:].parameters()})
        if manager.iteration == 9:
            model[3], model[4] = nn.Linear(8, 5), nn.Identity()
            manager.optimizers["main"].add_param_group({"params": model[3].parameters()})
        if manager.iteration in (7, 18):
            seen = averaged(trainer)
            floats = [key for key, value in seen.items() if value.is_floating_point()]
            torch.testing.assert_close({k: seen[k] for k in floats}, {k: means[k] for k in floats})
            checked.append(len(floats))

    means, checked = by_hand(trainer, 0.8), []
    trainer.extend(change)
    trainer.run(make_loader())
    assert checked == [8, 4]


@pytest.mark.parametrize("by_torch", [False, True])
def test_weights_that_are_loaded_after_the_run_are_the_ones_evaluated(by_torch):
    other, trainer = make_model().state_dict(), trainer_of(make_model(), extensions=[ext.EMA()])
    trainer.run(make_loader())
    torch.save(other, "other.pt")
    model = trainer.models["main"]
    model.load_state_dict(other) if by_torch else ppx.load_weights(model, "other.pt")
    assert_same(averaged(trainer), dict(other))
    with trainer.manager.evaluating():
        assert (model.training, torch.is_grad_enabled()) == (False, False)


def test_load_weights_during_the_run_starts_the_average_again():
    other, trainer = make_model().state_dict(), trainer_of(make_model(), extensions=[ext.EMA()])
    torch.save(other, "other.pt")
    seen = []

    def load(manager):
        ppx.load_weights(manager.models["main"], "other.pt")
        seen.append(averaged(trainer))

    trainer.extend(load, trigger=(2, "epoch"))
    trainer.run(make_loader())
    assert_same(seen, [dict(other)])


def test_the_average_outlasts_a_change_of_dtype_after_the_run():
    trainer = trainer_of(make_model(), extensions=[ext.EMA(0.9)])
    trainer.run(make_loader())
    before = averaged(trainer)
    trainer.models["main"].double()
    assert_same(averaged(trainer), {key: value.double() for key, value in before.items()})


def test_the_average_goes_back_with_a_roll_back():
    def run(rolls_back):
        seed()
        trainer, kept = keeping(), []

        def at_cut(manager):
            if manager.iteration == 3 and not kept:
                kept.extend([copy.deepcopy(manager.state_dict()), None])
            elif manager.iteration == 14 and len(kept) == 2 and rolls_back:
                manager.load_state_dict(kept.pop(0))

        trainer.extend(lambda manager: manager.at_cut(at_cut))
        trainer.run(make_loader(shuffle=True))
        return averaged(trainer)

    assert_same(run(True), run(False))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_model_with_buffers_is_averaged_evaluated_and_resumed():
    def build(**options):
        model = torch.jit.script(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
        handler = ppx.Handler(F.cross_entropy)
        evaluator = ppx.Evaluator(handler, model, loader=make_loader(8), mode="train")
        trainer = trainer_of(model, evaluator=evaluator, **options)
        trainer.extend(ext.EMA(0.8))
        return trainer

    straight, resumed = straight_and_resumed(build)
    assert_same(averaged(resumed), averaged(straight))
    assert weights(straight)["1.num_batches_tracked"] == 18
    assert not averaged(straight)["1.running_mean"].equal(weights(straight)["1.running_mean"])
