"""What scripts do with ppe's ExtensionsManager gives the same with ours."""

import copy
import os
import warnings
from pathlib import Path

import pytest
import pytorch_pfn_extras as ppe
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import nn
from torch.optim import lr_scheduler

import ppx_hooks as ppx
from tests.engine.scripts import extensions, triggers
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
)
from tests.values.test_schedulers import holding

MANAGERS = {"ppe": ppe.training.ExtensionsManager, "ppx": ppx.ExtensionsManager}


class Script:
    """A script for ppe: a model without dropout, three epochs, and a loop of its own."""

    def __init__(self, library, *more, rate=0.1, batch_size=4, wrap=lambda m: m, **options):
        seed()
        self.model, self.batches = wrap(make_model(0)), list(make_loader(24, batch_size))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=rate, momentum=0.9)
        options = {"optimizers": self.optimizer, "max_epochs": 3, "out_dir": library, **options}
        self.manager = MANAGERS[library](self.model, iters_per_epoch=len(self.batches), **options)
        for extension in more:
            self.manager.extend(extension)

    def run(self):
        manager = self.manager
        while not manager.stop_trigger:
            for inputs, target in self.batches:
                with manager.run_iteration():
                    self.optimizer.zero_grad()
                    (loss := F.cross_entropy(self.model(inputs), target)).backward()
                    self.optimizer.step()
                    ppe.reporting.report({"train/loss": loss.item()})
        return self

    @property
    def weights(self):
        return copy.deepcopy(dict(self.model.state_dict()))


def same(script):
    """Return what ``script(library)`` gives, which must be the same under both."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `updater` attribute")
        theirs, ours = script("ppe"), script("ppx")
    assert repr(ours) == repr(theirs)
    return ours


def autoload():
    return extensions.snapshot(autoload=True)


def crash(library, *more, **options):
    with pytest.raises(Killed):
        Script(library, autoload(), kill_at(8), *more, **options).run()


@pytest.mark.parametrize(
    "filename", ["{.updater.epoch}.pth", "{.updater.iteration}", "{.epoch_detail}"]
)
def test_file_names(filename):
    def script(library):
        Script(library, extensions.snapshot(filename=f"at_{filename}")).run()
        return sorted(name for name in os.listdir(library) if name.startswith("at_"))

    assert len(same(script)) == 3


def test_max_epochs_may_be_minus_1_beside_a_stop_trigger():
    def script(library):
        run = Script(library, max_epochs=-1, stop_trigger=(1, "epoch"))
        run.run()
        return run.manager.iteration

    assert same(script) == 6


class Wrapper:
    """An optimizer without ``param_groups``."""

    def __init__(self):
        self.state = {"steps": torch.zeros(())}

    def zero_grad(self):
        pass

    def step(self):
        self.state["steps"] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("optimizers", [[], {}, None])
def test_no_optimizer(optimizers):
    assert same(lambda library: Script(library, optimizers=optimizers).run().manager.epoch) == 3


def test_an_optimizer_without_groups_is_stepped_and_saved():
    def script(library):
        for epochs in (1, 2):
            manager = Script(library, autoload(), optimizers=Wrapper(), max_epochs=epochs).manager
            while not manager.stop_trigger:
                with manager.run_iteration(step_optimizers=["main"]):
                    pass
        return manager.optimizers["main"].state

    assert same(script) == {"steps": 12}


@pytest.mark.parametrize(
    "read",
    [
        lambda manager: manager.epoch,
        lambda manager: manager.iteration,
        lambda manager: manager.epoch_detail,
        lambda manager: manager.is_before_training,
        lambda manager: manager.models["main"][0].bias.tolist(),
        lambda manager: manager.raw_models["main"][0].bias.tolist(),
        lambda manager: manager.state_dict()["models"]["main"]["0.bias"].tolist(),
    ],
)
def test_what_is_read_before_the_loop_is_restored(read):
    def script(library):
        crash(library)
        again = Script(library, autoload())
        return read(again.manager), again.run().weights

    seen, weights = same(script)
    assert seen != read(Script("ppx").manager)
    assert_same(weights, Script("ppx").run().weights)


def test_a_loop_over_the_remaining_epochs():
    def script(library):
        crash(library)
        again, epochs = Script(library, autoload()), []
        for epoch in range(again.manager.epoch, 3):
            epochs.append(epoch)
            for _ in again.batches:
                with again.manager.run_iteration():
                    pass
        return epochs, again.manager.iteration

    assert same(script) == ([1, 2], 18)


def test_a_snapshot_of_one_object_is_loaded_too():
    def script(library):
        for epochs in (1, 2):
            run, other = Script(library, autoload(), max_epochs=epochs), nn.Linear(1, 1)
            run.manager.extend(lambda _, other=other: other.bias.data.add_(1))
            run.manager.extend(extensions.snapshot_object(other, "other", autoload=True))
            run.run()
        return other.bias.round().item()

    assert same(script) >= 11


def test_autoload_after_a_change_of_rate_keeps_the_snapshots_and_says_so(capsys):
    def script(library):
        crash(library)
        return Script(library, autoload(), rate=0.5).run().weights

    assert_same(same(script), Script("ppx").run().weights)
    assert "0.1 in the checkpoint, 0.5 in the script" in capsys.readouterr().err


def test_autoload_after_a_change_of_batch_size_goes_on_and_says_so(capsys):
    def run(batch_size, *more):
        seed()
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        handler = ppx.Handler(F.cross_entropy)
        trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=3)
        for extension in (autoload(), *more):
            trainer.extend(extension)
        trainer.run(make_loader(24, batch_size))
        return trainer.iteration

    with pytest.raises(Killed):
        run(4, kill_at(8))
    assert run(8) == 6 + 2 * 3
    assert "4 in the checkpoint, 8 in the script" in capsys.readouterr().err
    crash("ppx")
    assert Script("ppx", autoload(), batch_size=8).run().manager.epoch == 3


@pytest.mark.parametrize(("first", "second"), [(-100, -100), (50, 10)])
def test_an_extension_after_the_snapshot_finds_the_file(first, second):
    def script(library):
        found, manager = [], (run := Script(library)).manager
        manager.extend(extensions.snapshot(), priority=first)

        def upload(manager):
            found.append(Path(manager.out, f"snapshot_iter_{manager.iteration}").exists())

        manager.extend(upload, trigger=(3, "iteration"), priority=second)
        run.run()
        return found

    assert same(script) == [False, True] * 3


def test_load_state_dict_after_the_run():
    def script(library):
        run = Script(library, extensions.snapshot()).run()
        run.manager.load_state_dict(torch.load(f"{library}/snapshot_iter_6"))
        return run.manager.iteration, run.manager.epoch, run.weights

    assert_same(same(script)[2], Script("ppx", max_epochs=1).run().weights)


def test_what_the_script_loads_wins_over_autoload():
    def script(library):
        Script(library, autoload()).run()
        again = Script(library, autoload())
        again.manager.load_state_dict(torch.load(f"{library}/snapshot_iter_6"))
        assert again.manager.iteration == {"ppe": 18, "ppx": 6}[library]  # ppe mixes the two.
        return again.weights

    assert_same(same(script), Script("ppx", max_epochs=1).run().weights)


def test_what_the_script_loads_into_a_trainer_wins_too():
    seen = []
    for state in (None, "result/snapshot_iter_6"):
        trainer = make_trainer(max_epochs=3)
        if state:
            trainer.load_state_dict(torch.load(state))
        trainer.extend(autoload())
        trainer.extend(lambda manager: seen.append(manager.iteration), trigger=(1, "epoch"))
        trainer.run(make_loader())
    assert seen == [6, 12, 18, 12, 18]


@pytest.mark.parametrize("as_state_object", [False, True])
def test_a_scheduler_that_holds_another_resumes_exactly(as_state_object):
    def run(out_dir, *more):
        script = Script("ppx", autoload(), *more, out_dir=out_dir)
        scheduler = holding(script.optimizer)
        if as_state_object:
            script.manager.state_objects["scheduler"] = scheduler
            script.manager.extend(lambda _: scheduler.step())
        else:
            script.manager.extend(extensions.LRScheduler(scheduler, trigger=(1, "iteration")))
        return script.run().weights

    with pytest.raises(Killed):
        run("killed", kill_at(8))
    assert_same(run("killed"), run("straight"))


class Strict(nn.Sequential):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("wrap", [Strict, nn.DataParallel])
def test_models_that_wrap_or_load_in_their_own_way(wrap):
    def script(library):
        crash(library, wrap=wrap)
        again = Script(library, autoload(), wrap=wrap).run()
        return again.manager.models["main"] is again.model, again.weights

    assert same(script)[0]


def test_setting_the_iteration():
    def script(library):
        run = Script(library)
        run.manager.extend(lambda m: fired.append(m.iteration), trigger=(1, "epoch"))
        fired, run.manager.iteration = [], 8
        before = run.manager.epoch
        while not run.manager.stop_trigger:
            with run.manager.run_iteration():
                pass
        return before, fired

    assert same(script) == (1, [12, 18])


@pytest.mark.parametrize("override", [None, False])
def test_call_before_training_over_an_entry(override):
    def script(library):
        calls, run = [], Script(library)
        options = {"trigger": (9, "epoch"), "call_before_training": True}
        entry = ppe.training.ExtensionEntry(lambda manager: calls.append(1), **options)
        run.manager.extend(entry, call_before_training=override)
        run.run()
        return calls

    assert same(script) == ([1] if override is None else [])


@pytest.mark.parametrize("limit", [{}, {"stop_trigger": (12, "iteration")}])
def test_notebook_extensions(limit):
    def script(library):
        bar = extensions.ProgressBarNotebook(update_interval=1)
        table = extensions.PrintReportNotebook(["epoch", "iteration"])
        run = Script(library, extensions.LogReport(), bar, **limit)
        run.manager.extend(table, trigger=(1, "epoch"))
        run.run()
        (total, _), _, status = (getattr(row, "children", row) for row in bar.widget.children)
        return total.value, total.bar_style, status.value.partition("<br")[0], table.widget.value

    assert same(script)[:2] == (1, "success")


def test_extensions_are_found_under_their_names():
    def script(library):
        snapshot, bar = extensions.snapshot(), extensions.ProgressBar()
        run = Script(library)
        run.manager.extend(snapshot, name="saver")
        run.manager.extend(bar)
        run.run()
        get = run.manager.get_extension
        return get("saver") is snapshot, get("ProgressBar") is bar, snapshot.name

    assert same(script) == (True, True, "saver")


def test_the_best_snapshot_and_early_stopping():
    def script(library):
        stop = triggers.EarlyStoppingTrigger(monitor="score", patience=2, max_trigger=(9, "epoch"))
        run = Script(library, stop_trigger=stop)
        score = extensions.observe_value("score", lambda m: abs(m.epoch - 2))
        run.manager.extend(score)
        best = extensions.snapshot_object(run.model, "best_{.epoch}")
        run.manager.extend(best, trigger=triggers.MinValueTrigger("score"))
        run.run()
        return sorted(name for name in os.listdir(library) if name.startswith("best"))

    assert same(script) == ["best_1", "best_2"]


def test_scores_of_ppes_evaluator_are_not_averaged_in_our_logs():
    run, scores = Script("ppx", ppx.extensions.LogReport(), max_epochs=1), iter([1.0, 2.0, 3.0])

    def report(*_):
        ppe.reporting.report({"score": next(scores)})

    evaluator = extensions.Evaluator(make_loader(4), run.model, eval_func=report)
    run.manager.extend(evaluator, trigger=(2, "iteration"))
    run.run()
    assert read_log("ppx/log.jsonl")[0]["score"] == 3


def test_the_manager_inside_an_engine_of_ignite():
    run = Script("ppx", ppx.extensions.LogReport())

    def step(engine, batch):
        with run.manager.run_iteration(step_optimizers=["main"]):
            F.cross_entropy(run.model(batch[0]), batch[1]).backward()

    Engine(step).run(run.batches, max_epochs=3)
    assert_same(run.weights, Script("ppe").run().weights)


def test_a_plateau_scheduler_that_the_loop_steps_is_in_the_snapshot():
    def run(out_dir, *more):
        script = Script("ppx", autoload(), *more, out_dir=out_dir)
        scheduler = lr_scheduler.ReduceLROnPlateau(script.optimizer, patience=4)
        script.manager.extend(lambda _: scheduler.step(1.0))
        return script.run().weights

    with pytest.raises(Killed):
        run("killed", kill_at(8))
    assert_same(run("killed"), run("straight"))
