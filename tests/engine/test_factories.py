"""create_trainer and create_evaluator: ppe's arguments, its callbacks, and the differences."""

import inspect
import sys

import pytest
import pytorch_pfn_extras as ppe
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from tests.engine.scripts import (
    Net,
    assert_same_run,
    assert_same_training,
    both,
    build,
    extensions,
    firings,
    log_of,
    make_evaluator,
    make_parts,
    run,
    triggers,
    val_batches,
)
from tests.support import assert_same, make_loader, make_model, seed


@pytest.mark.parametrize("name", ["create_trainer", "create_evaluator"])
def test_signatures_hold_those_of_ppe(name):
    theirs, ours = both(lambda engine: inspect.signature(getattr(engine, name)).parameters)
    named = [p for p in theirs.values() if p.kind is not p.VAR_KEYWORD]
    assert [(p.name, p.kind) for p in named] == [(p.name, p.kind) for p in ours.values()][
        : len(named)
    ]
    for parameter in named:
        if parameter.default is not parameter.empty and not callable(parameter.default):
            assert ours[parameter.name].default == parameter.default


class EveryOther(ppe.handler.Logic):
    def train_step_optimizers(self, models, optimizers, batch_idx):
        if batch_idx % 2:
            super().train_step_optimizers(models, optimizers, batch_idx)


ARGUMENTS = {
    "defaults": dict,
    "logic": lambda: {"logic": EveryOther()},
    "backward": lambda: {
        "options": {"backward_outputs": ["loss"], "backward_function": lambda v: (2 * v).backward()}
    },
    "autocast": lambda: {"options": {"autocast": {"device_type": "cpu", "dtype": torch.bfloat16}}},
    "device": lambda: {"device": torch.device("cpu")},
    "stop in an epoch": lambda: {"epochs": 1, "stop_trigger": (8, "iteration")},
    "stop by interval": lambda: {
        "epochs": -1,
        "stop_trigger": triggers.IntervalTrigger(2, "epoch"),
    },
    "stop by predicate": lambda: {"stop_trigger": lambda manager: manager.iteration >= 9},
    "early stop": lambda: {
        "epochs": 1,
        "stop_trigger": triggers.EarlyStoppingTrigger(monitor="val/loss", patience=2),
    },
    "early stop at its limit": lambda: {
        "stop_trigger": triggers.EarlyStoppingTrigger(
            monitor="val/loss", max_trigger=(8, "iteration")
        )
    },
    "entries": lambda: {
        "extensions": [
            ppe.training.ExtensionEntry(
                extensions.observe_value("n", lambda m: m.iteration), trigger=(2, "iteration")
            )
        ]
    },
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_act_as_in_ppe(name):
    theirs, ours = both(lambda engine: run(build(engine, **ARGUMENTS[name]())))
    assert_same_run(theirs, ours)
    assert ours.models["main"].training == theirs.models["main"].training


def test_transform_model():
    def script(engine):
        def transform(name, model):
            return model.body

        seed()
        model = ppe.to(Net(), "cpu").requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters())
        trainer = engine.create_trainer(
            model, optimizer, 1, transform_model=transform, logic=ppe.handler.BaseLogic()
        )
        trainer.run(make_loader())
        assert trainer.models["main"] is model
        return trainer.state_dict()["models"]["main"]

    theirs, ours = both(script)
    assert_same(theirs, ours)
    assert "0.weight" in ours


class Regression(nn.Linear):
    def forward(self, x, t):
        return {"loss": F.mse_loss(super().forward(x)[:, 0], t.float())}


@pytest.mark.parametrize(
    ("logic", "kind"),
    [
        (ppe.handler.ClousureLogic, torch.optim.LBFGS),
        (ppe.handler.CodeBlockLogic, torch.optim.Adam),
    ],
)
def test_other_stock_logics(logic, kind):
    def script(engine):
        seed()
        model = ppe.to(Regression(4, 1), "cpu")
        trainer = engine.create_trainer(
            model,
            kind(model.parameters(), lr=0.1),
            2,
            logic=logic(),
            options={"train_report_keys": ["loss"]},
            out_dir=engine.__name__,
        )
        trainer.extend(extensions.LogReport())
        trainer.run(val_batches())
        return trainer

    theirs, ours = both(script)
    assert_same(theirs.models["main"].state_dict(), ours.models["main"].state_dict())
    assert log_of(theirs) == log_of(ours)
    assert log_of(ours)[1]["train/loss"] != log_of(ours)[0]["train/loss"]


def test_several_models_and_evaluators():
    class Distil(ppe.handler.Logic):
        def train_step(self, models, optimizers, batch_idx, batch):
            optimizers["main"].zero_grad()
            loss = F.mse_loss(models["main"].body(batch[0]), models["teacher"](batch[0]))
            loss.backward()
            return {"loss": loss}

    def script(engine):
        model, optimizer = make_parts()
        models = {"main": model, "teacher": ppe.to(make_model(), "cpu")}
        loss, accuracy = (
            make_evaluator(engine, models, options={"eval_report_keys": [key]})
            for key in ("loss", "accuracy")
        )
        trainer = engine.create_trainer(
            models,
            optimizer,
            2,
            logic=Distil(),
            evaluator={"often": (loss, (4, "iteration")), "rarely": accuracy},
            extensions=[extensions.LogReport()],
            out_dir=engine.__name__,
        )
        return run(trainer, eval_len=2)

    theirs, ours = both(script)
    assert_same_run(theirs, ours)
    assert {"val/loss", "val/accuracy"} < log_of(ours)[0].keys()


def spying(base, calls):
    """Return a subclass that notes each call of a callback, with its numbers."""

    def spy(name):
        def method(self, *arguments, **named):
            calls.append((base.__name__, name, [a for a in arguments if type(a) is int]))
            return getattr(base, name)(self, *arguments, **named)

        return method

    names = [name for name in dir(base) if name.startswith(("train_", "eval_", "initialize_"))]
    return type("Spy", (base,), {name: spy(name) for name in names})


@pytest.mark.parametrize("stop", [None, (8, "iteration")])
def test_handler_logic_and_runtime_get_the_same_calls(stop):
    def script(engine):
        calls = []
        model, optimizer = make_parts()
        ppe.to(model, "cpu", runtime_class=spying(ppe.runtime.PyTorchRuntime, calls))
        parts = {
            "handler_class": spying(ppe.handler.Handler, calls),
            "logic": spying(ppe.handler.Logic, calls)(),
        }
        evaluator = engine.create_evaluator(model, **parts)
        trainer = engine.create_trainer(
            model, optimizer, 2, evaluator=evaluator, stop_trigger=stop, **parts
        )
        trainer.extend(lambda m: calls.append((m.iteration, model.training)), trigger=(1, "epoch"))
        run(trainer)
        return calls

    theirs, ours = both(script)
    assert ours == theirs
    assert ("Logic", "train_epoch_end", [1]) in ours


def test_runtime_options_reach_the_runtime_of_the_device(monkeypatch):
    class Scaling(ppe.runtime.PyTorchRuntime):
        def move_tensor(self, tensor):
            return tensor * self.options["by"] if tensor.is_floating_point() else tensor

    plain = run(build(ppx.engine))
    monkeypatch.setitem(ppe.runtime.runtime_registry._runtimes, "scaling", Scaling)
    theirs, ours = both(lambda e: run(build(e, device="scaling", runtime_options={"by": 2})))
    assert_same_run(theirs, ours)
    assert not torch.equal(ours.models["main"].body[0].weight, plain.models["main"].body[0].weight)


def test_a_model_that_is_split_over_devices_stays_so():
    model, optimizer = make_parts()
    model.far = ppe.to(nn.Linear(1, 1), "meta")
    run(ppx.engine.create_trainer(model, optimizer, 1, evaluator=make_evaluator(ppx.engine, model)))
    assert model.far.weight.is_meta


def test_profiles_are_stepped():
    class Profile:
        steps = 0

        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass

        def step(self):
            self.steps += 1

    model, optimizer = make_parts()
    training, evaluation = Profile(), Profile()
    evaluator = make_evaluator(ppx.engine, model, profile=evaluation)
    run(ppx.engine.create_trainer(model, optimizer, 2, evaluator=evaluator, profile=training))
    assert (training.steps, evaluation.steps) == (12, 6)


def ppe_handler(**options):
    return ppe.handler.Handler(ppe.handler.Logic(), ppe.runtime.PyTorchRuntime("cpu", {}), options)


def test_trainer_takes_a_handler_and_an_evaluator_of_ppe():
    def script(kind):
        model, optimizer = make_parts()
        trainer = kind(
            ppe_handler(train_report_keys=["loss"]),
            models=model,
            optimizers=optimizer,
            evaluator=(make_evaluator(ppe.engine, model), (4, "iteration")),
            max_epochs=2,
            out_dir=kind.__module__,
        )
        trainer.extend(extensions.LogReport())
        return run(trainer)

    assert_same_run(script(ppe.training.Trainer), script(ppx.Trainer))


def test_an_evaluator_of_ppe_leaves_our_handler_in_train_mode():
    model, optimizer = make_parts()
    evaluator = make_evaluator(ppe.engine, model)
    trainer = ppx.Trainer(
        ppx.Handler(), models=model, optimizers=optimizer, evaluator=evaluator, max_epochs=3
    )
    trainer.extend(extensions.LogReport())
    assert_same_run(run(trainer), run(build(ppe.engine)))


def test_our_evaluator_takes_a_handler_of_ppe():
    model, _ = make_parts()
    metrics = {"accuracy": lambda output, target: (output["class"] == target).float().mean()}
    evaluator = ppx.Evaluator(ppe_handler(eval_report_keys=["loss"]), model, metrics=metrics)
    expected = make_evaluator(ppx.engine, model).run(val_batches())
    assert evaluator.run(make_loader(12)) == pytest.approx(expected)


def test_evaluation_weighs_batches_by_size_where_ppe_does_not():
    model, _ = make_parts()
    model.eval()
    (whole,) = make_loader(5, 5)
    batches = val_batches(5)
    with ppe.reporting.Reporter().scope(theirs := {}):
        make_evaluator(ppe.engine, model).run(batches)
    ours = make_evaluator(ppx.engine, model).run(batches)
    assert ours["val/loss"] == pytest.approx(model(*whole)["loss"].item())
    assert float(theirs["val/loss"]) != pytest.approx(ours["val/loss"])


@pytest.mark.parametrize(("asked", "terminal"), [(True, True), (True, False), (False, True)])
def test_the_evaluation_bar_shows_on_a_terminal(asked, terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    make_evaluator(ppx.engine, make_parts()[0], progress_bar=asked).run(val_batches())
    assert ("validation" in capsys.readouterr().err) == (asked and terminal)


def test_a_validation_loader_changes_the_weights_only_under_ppe():
    def script(engine, validation):
        trainer = build(engine)
        trainer.run(make_loader(shuffle=True), validation)
        return trainer

    expected = script(ppe.engine, val_batches())
    loader = torch.utils.data.DataLoader(val_batches(), batch_size=None)
    assert_same_training(script(ppx.engine, loader), expected)
    with pytest.raises(AssertionError):
        assert_same_training(script(ppe.engine, loader), expected)


def test_evaluation_leaves_frozen_parts_frozen_where_ppe_thaws_them():
    def script(engine):
        model, optimizer = make_parts()
        evaluator = make_evaluator(engine, model), (3, "iteration")
        trainer = engine.create_trainer(model, optimizer, 1, evaluator=evaluator)
        trainer.extend(lambda _: model.body[1].eval(), trigger=triggers.OnceTrigger())
        return int(run(trainer).models["main"].body[1].num_batches_tracked)

    assert both(script) == (4, 1)


class Noting(ppe.handler.BaseLogic):
    def train_step(self, models, optimizers, batch_idx, batch):
        self.seen = [*getattr(self, "seen", []), (batch_idx, batch)]


def test_train_len_goes_on_in_the_data_where_ppe_starts_again():
    def script(engine):
        logic = Noting()
        engine.create_trainer(*make_parts(), 2, logic=logic).run(range(9), train_len=2)
        return logic.seen

    assert both(script) == ([(0, 0), (1, 1), (0, 0), (1, 1)], [(0, 0), (1, 1), (0, 2), (1, 3)])


def test_a_loader_with_its_own_generator_gives_the_order_of_a_for_loop():
    def loader():
        generator = torch.Generator().manual_seed(0)
        return torch.utils.data.DataLoader(range(8), 4, shuffle=True, generator=generator)

    def script(engine):
        logic = Noting()
        engine.create_trainer(*make_parts(), 2, logic=logic).run(loader())
        return [batch.tolist() for _, batch in logic.seen]

    theirs, ours = both(script)
    by_hand = loader()
    assert ours == [batch.tolist() for _ in range(2) for batch in by_hand]
    assert theirs[:2] == ours[:2]
    assert theirs[2:] != ours[2:]


def test_max_epochs_holds_beside_a_stop_trigger_without_a_length():
    def script(engine):
        return run(build(engine, epochs=1, stop_trigger=lambda m: m.iteration >= 9)).iteration

    assert both(script) == (9, 6)


def test_fractions_of_an_epoch_are_exact_in_tuples():
    def script(engine):
        trainer = engine.create_trainer(*make_parts(), 1, logic=ppe.handler.BaseLogic())
        fired = firings(trainer, (0.1, "epoch"))
        trainer.run(range(12))
        return fired

    theirs, ours = both(script)
    assert ours == [2, 3, 4, 5, 6, 8, 9, 10, 11, 12] != theirs


def test_a_skipped_update_holds_our_scheduler(monkeypatch):
    monkeypatch.setattr(ppe.runtime._autocast, "_cuda_amp_available", True)  # Or ppe refuses.

    def extend(trainer, model, optimizer):
        def overflow(gradient):
            return gradient * float("inf") if trainer.iteration in (0, 4) else gradient

        model.body[0].bias.register_hook(overflow)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        trainer.extend(ppx.extensions.LRScheduler(scheduler), trigger=(1, "iteration"))
        return scheduler

    options = {"grad_scaler": torch.amp.GradScaler("cpu")}
    assert run(build(ppx.engine, extend, 1, options=options)).result.last_epoch == 4


def test_bad_arguments_name_their_cause():
    model, optimizer = make_parts()
    with pytest.raises(ValueError, match="train_report_key"):
        ppx.engine.create_trainer(model, optimizer, 1, options={"train_report_key": ["loss"]})
    with pytest.raises(TypeError, match="outdir"):
        ppx.engine.create_trainer(model, optimizer, 1, outdir="result")
    with pytest.raises(ValueError, match="no limit"):
        ppx.engine.create_trainer(model, optimizer)
    with pytest.raises(TypeError, match="list of functions"):
        ppx.engine.create_evaluator(model, metrics={"accuracy": ppx.metrics.accuracy})
    with pytest.raises(RuntimeError, match=r"ppe\.to"):
        ppx.engine.create_trainer(Net(), optimizer, 1).run(make_loader())


def test_what_cannot_be_honoured_is_refused():
    class OwnLoop(ppe.training.Evaluator):
        def run(self, loader, eval_len=None):
            pass

    class Deferring(ppe.handler.Handler):
        def eval_step(self, evaluator, batch_idx, batch, complete_fn):
            pass

    model, optimizer = make_parts()
    with pytest.raises(TypeError, match="OwnLoop has its own run"):
        ppx.engine.create_trainer(model, optimizer, 1, evaluator=OwnLoop(ppe_handler(), model))
    with pytest.raises(RuntimeError, match="without calling complete_fn"):
        ppx.engine.create_evaluator(model, handler_class=Deferring).run(val_batches())
