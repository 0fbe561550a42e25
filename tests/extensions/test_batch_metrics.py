import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import (
    assert_same,
    idle_trainer,
    make_loader,
    make_trainer,
    read_log,
    seed,
    weights,
)


def test_a_rows_mean_is_weighted_by_items():
    trainer = make_trainer(extensions=[ext.BatchMetrics({"nll": F.cross_entropy}), ext.LogReport()])
    trainer.run(make_loader(10))
    assert [row["train/nll"] for row in read_log()] == [row["train/loss"] for row in read_log()]


def test_every_n_steps_with_a_metric_object():
    class Last:
        def reset(self):
            self.sizes = []

        def update(self, output, target):
            self.sizes.append(len(target))

        def compute(self):
            return {"items": sum(self.sizes)}

    trainer = make_trainer(ppx.Handler(F.cross_entropy, accumulate=2))
    trainer.extend(ext.BatchMetrics({"seen": Last()}), trigger=(2, "iteration"))
    trainer.extend(ext.LogReport(), trigger=(1, "iteration"))
    trainer.run(make_loader(15))
    assert [row.get("train/seen/items") for row in read_log()] == [None, 7, None, 7]


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_second_pass_in_either_mode_leaves_training_alone(mode):
    def run(*extensions):
        seed()
        model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5), nn.BatchNorm1d(3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        handler = ppx.Handler(F.cross_entropy)
        trainer = ppx.Trainer(
            handler, models=model, optimizers=optimizer, max_epochs=1, extensions=extensions
        )
        trainer.run(make_loader(shuffle=True))
        return trainer

    trainer = run(ext.BatchMetrics({"nll": F.cross_entropy}, mode=mode))
    state = torch.get_rng_state()
    assert_same(weights(trainer), weights(run()))
    torch.set_rng_state(state)
    inputs, target = trainer.manager.batch
    expected = F.cross_entropy(trainer.models["main"].train(mode == "train")(inputs), target)
    assert trainer.manager.observation["train/nll"] == (expected, 4)


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.generator, self.calls = torch.Generator().manual_seed(0), 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs + torch.randn(4, generator=self.generator) / self.calls)


def test_a_second_pass_leaves_the_models_own_generator_and_counter_alone():
    def run(*extensions):
        seed()
        model = Noisy()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        options = {"optimizers": optimizer, "max_epochs": 1, "extensions": extensions}
        ppx.Trainer(ppx.Handler(F.cross_entropy), models=model, **options).run(make_loader())
        return model.state_dict()

    assert_same(run(ext.BatchMetrics({"nll": F.cross_entropy}, mode="eval")), run())


def test_a_lucky_training_batch_selects_no_model():
    trainer = make_trainer(evaluate=True, max_epochs=3)
    trainer.extend(ext.BatchMetrics({"accuracy": lambda output, target: 1.0}))
    trainer.extend(ext.KeepBest("val/accuracy", "max"))
    trainer.extend(ext.KeepBest("val/loss", "min"))
    trainer.extend(ext.LogReport())
    trainer.run(make_loader())
    for key, best in (("val/accuracy", max), ("val/loss", min)):
        record = json.loads(Path("result/best", key.replace("/", "_"), "best.json").read_text())
        row = best(read_log(), key=lambda row: row[key])
        assert (record["value"], record["iteration"]) == (row[key], row["iteration"])
        assert record["value"] != row["train/accuracy"] == 1


@pytest.mark.parametrize(
    ("build", "metrics", "mode", "message"),
    [
        (make_trainer, [len], None, "map names"),
        (make_trainer, {}, None, "at least one"),
        (make_trainer, {"loss": F.cross_entropy}, None, "name none 'loss'"),
        (make_trainer, {"x": F.cross_entropy}, "test", "mode must be"),
        (make_trainer, {"x": lambda output, _: output}, None, "one number"),
        (idle_trainer, {"x": F.cross_entropy}, None, "manager.outputs"),
        (idle_trainer, {"x": F.cross_entropy}, "eval", "needs a Trainer with a Handler"),
    ],
)
def test_wrong_arguments(build, metrics, mode, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(extensions=[ext.BatchMetrics(metrics, mode=mode)]).run(make_loader())
