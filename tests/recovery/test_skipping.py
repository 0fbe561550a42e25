"""Bad updates and bad batches are skipped, and leave no trace."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.extensions.recovery.gate import unless_overflowed
from tests.recovery.runs import SIZE, Run, Samples, brief, events, without
from tests.support import assert_same, make_loader, make_trainer, seed

STEADY = {"dropout": 0}
KINDS = {"nan": "non_finite", "nan gradient": "non_finite", "spike": "spike"}
KINDS["corrupt"] = "loader_error"


def with_update(manager, batch):
    model = manager.raw_models["main"]
    loss = manager.trainer.handler.update("main", lambda b: F.cross_entropy(model(*b[0]), b[1]))
    return {"loss": loss.item()}


def by_hand(manager, batch):
    optimizer = manager.optimizers["main"]
    optimizer.zero_grad()
    loss = F.cross_entropy(manager.models["main"](*batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return {"loss": loss}


HANDLERS = {
    "default": lambda: ppx.Handler(F.cross_entropy),
    "clipped": lambda: ppx.Handler(F.cross_entropy, clip_norm=1),
    "fp16": lambda: ppx.Handler(F.cross_entropy, precision="fp16"),
    "handler.update": lambda: ppx.Handler(step=with_update),
    "plain function": lambda: by_hand,
}


@pytest.mark.parametrize("name", HANDLERS)
def test_a_run_with_bad_batches_equals_one_without_them(name, capsys):
    faults = {1: "nan", 25: "nan gradient", 26: "corrupt", 40: "spike", 50: "corrupt"}
    if name == "fp16":  # There a gradient that is not finite is the scaler's to skip.
        del faults[25]
    options = {"batches": 50, "model": STEADY}
    run = Run("result", faults, handler=HANDLERS[name](), **options).run()
    assert_same(run.learned(), without(faults, handler=HANDLERS[name](), **options).learned())
    skips = run.events(*KINDS.values())
    assert brief(skips) == [(KINDS[fault], at) for at, fault in faults.items()]
    printed = capsys.readouterr().err
    for event in skips:
        start = (event["iteration"] - 1) * SIZE
        assert event["rank"] == 0
        assert event["batches"][0]["samples"] == list(range(start, start + SIZE))
        assert printed.count(event["message"]) == 1
    log = run.log()
    assert all(row["train/loss"] < 1.5 for row in log)
    assert (log[-1]["recover/skipped"], log[-1]["recover/bad_batches"]) == (len(faults), 2)
    assert "recover/rollbacks" not in log[-1]


@pytest.mark.parametrize("name", ["default", "plain function"])
def test_a_batch_that_only_overflows_a_running_variance_is_skipped(name):
    options = {"batches": 10, "model": STEADY | {"skip": False}}
    run = Run("result", {5: "extreme"}, handler=HANDLERS[name](), **options).run()
    assert_same(run.learned(), without({5}, handler=HANDLERS[name](), **options).learned())
    assert "running variance has overflowed" in run.events("non_finite")[0]["message"]


def test_running_variances_may_have_any_shapes():
    layers = [torch.nn.BatchNorm1d(2) for _ in range(2)]
    layers[1].running_var = torch.ones(1, 3, 1)
    assert unless_overflowed(torch.ones(()), layers, torch.device("cpu")) == 1
    layers[1].running_var[0, 2] = torch.inf
    assert unless_overflowed(torch.ones(()), layers, torch.device("cpu")).isnan()


@pytest.mark.parametrize("name", HANDLERS)
def test_a_healthy_run_is_the_same_with_and_without_it(name, capsys):
    runs = [
        Run(str(recover), batches=40, recover=recover, handler=HANDLERS[name]()).evaluate().run()
        for recover in (True, False)
    ]
    assert_same(*[(run.learned(), run.log()) for run in runs])
    assert not os.path.exists("True/events.jsonl")
    assert capsys.readouterr().err == ""


def test_with_accumulation_a_nan_costs_the_update_and_a_corrupt_file_only_its_batch():
    handler = ppx.Handler(F.cross_entropy, accumulate=2)
    run = Run("result", {3: "nan", 10: "corrupt"}, batches=10, handler=handler, model=STEADY).run()
    handler = ppx.Handler(F.cross_entropy, accumulate=2)
    assert_same(
        run.learned(), without({3, 4, 10}, batches=10, handler=handler, model=STEADY).learned()
    )
    nan, corrupt = run.events()
    assert [batch["batch"] for batch in nan["batches"]] == [2, 3]
    assert (corrupt["iteration"], corrupt["batches"][0]["at_fault"]) == (5, [74])


@pytest.mark.parametrize("faults", [{5: "nan"}, {5: "corrupt"}, {4: "corrupt"}], ids=str)
def test_the_short_last_update_of_an_epoch_names_only_its_own_batch(faults):
    def options():
        handler = ppx.Handler(F.cross_entropy, accumulate=2)
        return {"batches": 5, "model": STEADY, "handler": handler}

    run = Run("result", faults, **options()).run()
    assert [batch["batch"] + 1 for event in run.events() for batch in event["batches"]] == [*faults]
    if 5 in faults:
        assert_same(run.learned(), without(faults, **options()).learned())


def test_bad_data_at_the_very_end_has_the_same_budget_as_elsewhere():
    faults = dict.fromkeys(range(3, 13), "nan")
    assert len(Run("result", faults, batches=12).run().events()) == 10


class Centred(nn.Module):
    """Keeps a running mean in a parameter, as some codebooks do."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, inputs):
        return inputs - self.centre.data.lerp_(inputs.mean(0), 0.1)


def scripted(name, batches, recover):
    """Return all state after a run whose step function does more than one ``update``."""

    def loss_of(batch):
        return F.cross_entropy(model(centre(batch[0])), batch[1])

    def step(manager, batch):
        if name == "clears its gradients":
            (loss := loss_of(batch)).backward()
            adams["main"].step()
            adams["main"].zero_grad()
            return {"nll": loss}
        if name == "fp16 in pieces":
            adams["main"].zero_grad()
            handler.backward(loss := loss_of(batch))
            handler.step("main")
            return {"loss": loss}
        if name == "runs models outside":
            probe(batch[0])
        loss = handler.update("main", loss_of)
        scheduler.step()
        if name == "runs models outside":
            model(batch[0])
        if name == "steps another by hand":
            adams["probe"].zero_grad()
            probe(batch[0]).sum().mul(math.nan if batch[2] else 1).backward()
            adams["probe"].step()
        return {"loss": loss}

    seed()
    model, probe = (nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)) for _ in range(2))
    centre = Centred() if name == "writes a parameter" else nn.BatchNorm1d(4, affine=False)
    models = {"main": model, "probe": probe}
    adams = {key: torch.optim.Adam(each.parameters()) for key, each in models.items()}
    scheduler = torch.optim.lr_scheduler.ExponentialLR(adams["main"], 0.9)
    handler = ppx.Handler(step=step, precision="fp16" if "fp16" in name else "fp32")
    options = {"max_epochs": 1, "out_dir": str(recover), "extensions": [ext.Recover()] * recover}
    options["state_objects"] = {} if name == "writes a parameter" else {"centre": centre}
    models |= {"centre": centre} if name == "writes a parameter" else {}
    ppx.Trainer(handler, models=models, optimizers=adams, **options).run(batches)
    return [each.state_dict() for each in (model, probe, centre, scheduler, *adams.values())]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    "name",
    [
        "runs models outside",
        "clears its gradients",
        "fp16 in pieces",
        "steps another by hand",
        "writes a parameter",
    ],
)
def test_a_bad_batch_leaves_no_trace_whatever_the_step_function_does(name):
    good = [(*batch, False) for batch in make_loader()]
    factor = 1 if name == "steps another by hand" else math.nan
    bad = good[0][0] * factor, good[0][1], True
    found = scripted(name, [bad, bad, *good[:3], bad, *good[3:]], True)
    assert_same(found, scripted(name, good, False))
    assert [event["iteration"] for event in events("True", "non_finite")] == [1, 2, 6]
    assert bool(events("True", "rollback")) == (name != "runs models outside")


def test_what_a_step_reports_beside_its_loss_is_no_loss():
    def step(manager, batch):
        return by_hand(manager, batch) | {"loss_scale": 1e4 if manager.iteration > 20 else 1}

    assert Run(batches=24, handler=step).run().events() == []


def test_a_stretch_of_nan_data_is_not_taken_for_a_divergence():
    faults = dict.fromkeys(range(20, 40), "nan")
    run = Run("result", faults, batches=45, model=STEADY).run()
    assert_same(run.learned(), without(faults, batches=45, model=STEADY).learned())


def test_other_extensions_go_on_working_and_see_no_nan():
    def reads_the_loss(manager):
        seen.append(manager.observation["train/loss"].item())

    seen, metrics = [], ext.BatchMetrics({"mean": lambda output, _: output.mean()})
    others = [reads_the_loss, metrics, ext.NonFiniteGuard(), ext.Throughput(), ext.Timing()]
    run = Run("result", {3: "nan", 5: "corrupt"}, batches=10, extensions=others).run()
    assert [at for at, loss in enumerate(seen, 1) if math.isnan(loss)] == [3, 5]
    assert all(map(math.isfinite, run.log()[0].values()))


def test_a_scheduler_that_the_step_function_steps_waits_too():
    def step(manager, batch):
        values = with_update(manager, batch)
        scheduler.step()
        return values

    run = Run(faults={4: "nan"}, batches=8, handler=ppx.Handler(step=step))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
    run.run()
    assert scheduler.last_epoch == 7
    assert run.optimizer.param_groups[0]["lr"] == pytest.approx(0.02 * (0.5 * 0.99) ** 7)


def test_each_update_of_a_step_function_is_judged_on_its_own():
    def step(manager, batch):
        update, factor = manager.trainer.handler.update, math.nan if manager.iteration == 2 else 1
        first = update("a", lambda b: models["a"](b[0]).square().mean() * factor)
        return {"a_loss": first, "b_loss": update("b", lambda b: models["b"](b[0]).square().mean())}

    models = {name: nn.Linear(4, 2) for name in "ab"}
    adams = {name: torch.optim.Adam(model.parameters()) for name, model in models.items()}
    trainer = ppx.Trainer(ppx.Handler(step=step), models=models, optimizers=adams, max_epochs=1)
    trainer.extend(ext.Recover())
    trainer.run(make_loader())
    assert [adams[name].state[models[name].bias]["step"] for name in "ab"] == [5, 6]


def test_a_gradient_whose_square_would_ruin_adam_is_skipped():
    trainer = make_trainer(ppx.Handler(lambda o, t: (o * t).mean()), max_epochs=1)
    trainer.extend(ext.Recover())
    trainer.run([(torch.ones(2, 4), torch.full((2, 3), scale)) for scale in (1, 1e24, 1)])
    assert brief(events("result")) == [("non_finite", 2)]


def test_a_batch_without_targets_is_no_fault():
    batches = list(make_loader())
    batches[2][1].fill_(-100)
    make_trainer(max_epochs=1, extensions=[ext.Recover()]).run(batches)
    assert events("result") == []


def test_buffers_that_are_replaced_or_written_through_data_come_back():
    class Counting(nn.Linear):
        def forward(self, inputs):
            self.written.data.add_(inputs.sum())
            self.replaced = torch.cat([self.replaced, inputs.sum()[None]])
            return super().forward(inputs)

    model = Counting(1, 1)
    model.register_buffer("written", torch.zeros(()))
    model.register_buffer("replaced", torch.zeros(0))
    sgd = torch.optim.SGD(model.parameters(), 0.01)
    trainer = ppx.Trainer(ppx.Handler(F.mse_loss), models=model, optimizers=sgd, max_epochs=1)
    trainer.extend(ext.Recover())
    trainer.run([(torch.full((1, 1), x), torch.ones(1, 1)) for x in (1.0, math.nan, 2.0)])
    assert (model.written, model.replaced.tolist()) == (3, [1, 2])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_error_names_the_sample_in_every_epoch(workers, capsys):
    loader = DataLoader(Samples(4, {2: "corrupt"}), SIZE, shuffle=True, num_workers=workers)
    run = Run(loader=loader, max_epochs=2).run()
    assert run.manager.iteration == 8
    assert len(run.events()) == 2
    for event in run.events():
        (batch,) = event["batches"]
        assert batch["at_fault"] == [10]
        assert 10 in batch["samples"]
        assert "raise OSError" in event["traceback"]
    assert "at sample 10, with OSError: cannot identify image file" in capsys.readouterr().err


def test_a_secret_in_a_loaders_error_is_stored_nowhere():
    class Refused(OSError):
        def __str__(self):
            return "cannot fetch https://me:hunter2hunter2@example.invalid/1.png"

    run = Run(faults={2: Refused}, batches=3, recover=ext.Recover(skips=0))
    with pytest.raises(RuntimeError, match="cannot fetch") as caught:
        run.run()
    stored = b"".join(path.read_bytes() for path in run.out_dir.rglob("*") if path.is_file())
    assert b"cannot fetch" in stored
    assert b"hunter2" not in stored + f"{caught.value} {caught.value.__cause__}".encode()


def test_a_corrupt_validation_batch_is_left_out_of_the_score(capsys):
    run = Run(batches=4).evaluate(4, {3: "corrupt"}).run()
    rest = ppx.Evaluator(ppx.Handler(F.cross_entropy), run.model)
    with run.manager.evaluating():
        assert run.log()[0]["val/loss"] == rest.run(DataLoader(Samples(2), SIZE))["val/loss"]
    assert "the loader of Evaluator has failed at sample 18" in capsys.readouterr().err


def test_a_validation_set_that_is_mostly_corrupt_saves_the_run_and_stops_it():
    with pytest.raises(RuntimeError, match="2 of 3 batches of Evaluator have failed"):
        Run(batches=6).evaluate(4, {1: "corrupt", 3: "corrupt"}).run()
    assert os.path.exists("result/checkpoints/iter_4.pt")


def test_a_step_with_a_scaler_of_its_own_may_overflow():
    def step(manager, batch):
        optimizer = manager.optimizers["main"]
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(manager.models["main"](*batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return {"loss": loss}

    scaler = torch.amp.GradScaler("cpu", 2.0**24)
    assert Run(batches=12, handler=step).run().events() == []
    assert scaler.get_scale() < 2**22


def test_an_optimizer_with_a_closure_is_taken_back_after_a_nan():
    def train(out_dir, scales):
        seed()
        model = nn.Linear(1, 1)
        lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=2)
        options = {"max_epochs": 1, "out_dir": out_dir, "extensions": [ext.Recover()]}
        trainer = ppx.Trainer(ppx.Handler(F.mse_loss), models=model, optimizers=lbfgs, **options)
        trainer.run([(torch.ones(2, 1), torch.full((2, 1), scale)) for scale in scales])
        return model.state_dict()

    assert_same(train("nan", [1.0, math.nan, 2.0]), train("clean", [1.0, 2.0]))


def test_an_optimizer_with_a_closure_is_rolled_back_from_a_divergence():
    def poison(manager):
        if manager.iteration == 20 and not manager.skipped:
            model.bias.detach().add_(100)

    seed()
    model, extensions = nn.Linear(1, 1), [poison, ext.Recover()]
    lbfgs = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=1, history_size=1)
    trainer = ppx.Trainer(
        ppx.Handler(F.mse_loss), models=model, optimizers=lbfgs, max_epochs=1, extensions=extensions
    )
    trainer.run([(x, 2 * x) for x in torch.randn(40, 16, 1)])
    assert [event["skipped"] for event in events("result", "rollback")] == [[11, 36]]


class Stream(IterableDataset):
    def __init__(self, samples, is_generator=False):
        self.samples, self.is_generator = samples, is_generator

    def __iter__(self):
        numbers = range(len(self.samples))
        if self.is_generator:
            return (self.samples[number] for number in numbers)
        return map(self.samples.__getitem__, numbers)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_goes_on_after_an_error_and_shows_its_bad_batch(workers):
    loader = DataLoader(Stream(Samples(6, {2: "corrupt", 5: "nan"})), SIZE, num_workers=workers)
    corrupt, nan = Run(loader=loader).run().events()
    assert corrupt["batches"][0]["batch"] == 1
    assert any(row[0] == "NaN" for row in nan["batches"][0]["preview"][0][0])


def test_an_error_of_the_collate_function_costs_one_batch_even_the_last():
    def collate(numbers):
        return default_collate([samples[number] for number in numbers])

    samples = Samples(4, {4: "corrupt"})
    loader = DataLoader(Stream(range(len(samples)), is_generator=True), SIZE, collate_fn=collate)
    assert brief(Run(loader=loader).run().events()) == [("loader_error", 4)]


def test_a_generator_that_has_died_is_not_taken_for_the_end_of_the_epoch():
    run = Run(loader=DataLoader(Stream(Samples(6, {3: "corrupt"}), is_generator=True), SIZE))
    with pytest.raises(RuntimeError, match="cannot go on after an error"):
        run.run()
    assert (run.out_dir / "checkpoints/iter_2.pt").exists()


@pytest.mark.parametrize("bug", [TypeError, NameError, AttributeError, KeyError, AssertionError])
def test_a_bug_in_the_dataset_is_raised(bug):
    with pytest.raises(bug, match="a mistake"):
        Run(faults={3: bug}, batches=5).run()


def test_the_errors_to_skip_can_be_chosen():
    recover = ext.Recover(data_errors=KeyError)
    run = Run(faults={2: KeyError, 4: "corrupt"}, batches=5, recover=recover)
    with pytest.raises(OSError, match="cannot identify"):
        run.run()
    assert brief(run.events()) == [("loader_error", 2)]


@pytest.mark.parametrize("place", ["loss", "sampler", "extension"])
def test_a_bug_anywhere_else_is_raised(place):
    def fail(here):
        if here == place and run.manager.iteration == 2:
            raise ValueError("a mistake")

    class Sampler:
        def __iter__(self):
            return (fail("sampler") or number for number in range(40))

    handler = ppx.Handler(lambda *pair: fail("loss") or F.cross_entropy(*pair))
    loader = DataLoader(Samples(5), SIZE, sampler=Sampler())
    run = Run(handler=handler, loader=loader, extensions=[lambda _: fail("extension")])
    with pytest.raises(ValueError, match="a mistake"):
        run.run()


@pytest.mark.parametrize("batches", [3, 60])
def test_a_loader_that_always_fails_ends_the_run_with_its_error(batches):
    run = Run(faults=dict.fromkeys(range(99), ValueError), batches=batches)
    with pytest.raises(RuntimeError, match="in a row had trouble") as caught:
        run.run()
    assert 'raise fault("a mistake' in str(caught.value.__cause__)


def test_a_spent_budget_saves_the_run_and_tells_the_story():
    faults = {2: "nan", 5: "corrupt", 7: "nan"}
    options = {"faults": faults, "batches": 12, "model": STEADY}
    with pytest.raises(RuntimeError, match="3 of the last 7 iterations") as caught:
        Run(recover=ext.Recover(skips=2), **options).run()
    for part in (
        "Iteration 2: the loss is NaN",
        "sample 34",
        "skips=",
        "iter_7.pt",
        "events.jsonl",
    ):
        assert part in str(caught.value)
    assert events("result")[-1]["kind"] == "gave_up"
    assert_same(Run(**options).run().learned(), without(faults, batches=12, model=STEADY).learned())


def test_the_events_of_an_earlier_run_are_set_aside():
    for _ in range(2):
        Run(
            faults={2: "nan"}, batches=3, every=None, extensions=[ext.Checkpoint(resume="fresh")]
        ).run()
    assert len(events("result")) == 1
    assert os.path.exists("result/events.jsonl.old1")


def test_lazy_layers_and_sparse_gradients_work():
    seed()
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.LazyLinear(1))
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    trainer = ppx.Trainer(ppx.Handler(F.mse_loss), models=model, optimizers=sgd, max_epochs=1)
    trainer.extend(ext.Recover())
    trainer.run([(torch.tensor([1, 1]), torch.full((2, 1), y)) for y in (1.0, math.nan, 2.0)])
    assert brief(events("result")) == [("non_finite", 2)]
    assert ppx.load_checkpoint("result/checkpoints/start.pt")["iteration"] == 1


def test_what_cannot_work_is_refused_early():
    with pytest.raises(TypeError, match="classes of errors"):
        ext.Recover(data_errors="OSError")
    with pytest.raises(ValueError, match="one Recover"):
        Run(extensions=[ext.Recover()]).run()
    manager = ppx.ExtensionsManager(nn.Linear(1, 1), None, 1, iters_per_epoch=1)
    manager.extend(ext.Recover())
    with pytest.raises(ValueError, match="needs a Trainer"):
        manager.start()
