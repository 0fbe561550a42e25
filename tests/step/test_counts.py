"""However a loss is written, several batches give what one joined batch gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.step.losses import (
    FORMS,
    LOSSES,
    WithLoss,
    flat,
    handler_for,
    joined,
    kept,
    make_batches,
    make_model,
    per_sample,
)
from tests.support import assert_same, read_log

BATCHES = make_batches([[2, 1], [6, 6, 5], [0, 0], [3]])


def train(handler, model, batches, *extensions, lr=0.0, epochs=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    options = {"max_epochs": epochs, "extensions": [ext.LogReport(), *extensions]}
    ppx.Trainer(handler, models=model, optimizers=optimizer, **options).run(batches)
    return read_log()[-1]


def assert_joined(handler, model, batches, expected):
    loss, gradients = expected
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0), []
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=2)
    window = trainer.manager.window("rows")  # A log would give the same rows, by way of the disk.
    trainer.extend(lambda _: rows.append(window.take()["train/loss"]), trigger=(1, "epoch"))
    trainer.run(batches)
    assert rows[-1] == pytest.approx(loss, rel=1e-5)
    found = [p.grad for p in model.parameters()]
    torch.testing.assert_close(found, gradients, rtol=1e-4, atol=1e-6)
    assert ppx.Evaluator(handler, model).run(batches)["val/loss"] == pytest.approx(loss, rel=1e-5)


# A loss_fn is examined at the model's outputs. The other forms all run the model, so they take
# turns, except where the loss returns more than a tensor.
WAYS = [
    (name, form)
    for number, name in enumerate(LOSSES)
    for form in (FORMS if "declared" in name else [FORMS[0], FORMS[1 + number % 4]])
]


@pytest.mark.parametrize(("name", "form"), WAYS)
def test_the_gradient_and_the_mean_are_those_of_the_joined_batch(name, form):
    handler, model = handler_for(form, make_model(), LOSSES[name], accumulate=4)
    assert_joined(handler, model, BATCHES, joined(LOSSES[name], BATCHES))


@pytest.mark.parametrize("name", ["lambda", "two entropies", "masked mean", "declared"])
@pytest.mark.parametrize("lengths", [[[0], [2, 3], [6]], [[6, 6], [6, 6], [1, 0]], [[5], [0]]])
def test_the_first_micro_batch_need_not_be_typical(name, lengths):
    handler, model = handler_for("loss_fn", make_model(), LOSSES[name], accumulate=3)
    batches = make_batches(lengths)
    assert_joined(handler, model, batches, joined(LOSSES[name], batches))


@pytest.mark.parametrize("name", ["lambda", "masked mean", "mean over a mean", "two entropies"])
def test_a_loss_may_close_over_what_the_step_made_of_its_batch(name):
    model, loss_fn = make_model(), LOSSES[name]

    def step(manager, batch):
        inputs, target = (part.clone() for part in batch)
        return {"loss": handler.update("main", lambda _: loss_fn(model(inputs), target))}

    handler = ppx.Handler(step=step)
    expected = joined(loss_fn, BATCHES)[0]
    assert train(handler, model, BATCHES)["train/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("copied", [float, torch.Tensor.detach, torch.Tensor.double])
def test_a_step_may_return_a_copy_of_the_loss_of_its_update(copied):
    model, loss_fn = make_model(), LOSSES["two entropies"]

    def step(manager, batch):
        return {"loss": copied(handler.update("main", lambda b: loss_fn(model(b[0]), b[1])))}

    handler = ppx.Handler(step=step)
    expected = joined(loss_fn, BATCHES)[0]
    assert train(handler, model, BATCHES)["train/loss"] == pytest.approx(expected, rel=1e-5)


SEVERAL_TERMS = {
    "auxiliary first": LOSSES["auxiliary first"],
    "masked mean last": lambda o, t: o.square().mean() + LOSSES["masked mean"](o, t),
    "two entropies": LOSSES["two entropies"],
}


@pytest.mark.parametrize("form", [*FORMS, "accumulated", "plain step"])
@pytest.mark.parametrize("loss_fn", SEVERAL_TERMS.values(), ids=SEVERAL_TERMS)
def test_a_row_joins_its_updates_term_by_term_and_tokens_are_the_scored_targets(loss_fn, form):
    def step(manager, batch):
        return {"loss": loss_fn(model(batch[0]), batch[1])}

    def counting(manager):
        manager.totals.use("token")

    accumulate = 3 if form == "accumulated" else 1
    handler, model = handler_for(form, make_model(), loss_fn, accumulate=accumulate)
    counter = ppx.make_extension(initializer=counting)(lambda manager: None)
    batches = [batch for batch in BATCHES if kept(batch[1]).any()] * 2 + BATCHES[:1]
    row = train(step if form == "plain step" else handler, model, batches, counter, epochs=1)
    assert row["train/loss"] == pytest.approx(joined(loss_fn, batches)[0], rel=1e-5)
    assert row["tokens"] == sum(kept(target).sum() for _, target in batches)


def test_a_term_of_only_some_updates_counts_in_those_alone():
    def loss_fn(output, target):
        return flat(output, target) + (output.square().mean() if len(target) == 3 else 0)

    batches = BATCHES[:2]
    losses = [joined(loss_fn, [batch])[0] for batch in batches]
    row = train(ppx.Handler(loss_fn), make_model(), batches)
    assert row["train/loss"] == pytest.approx((3 * losses[0] + 17 * losses[1]) / 20)


def test_a_loop_over_a_list_of_samples_shows_in_the_first_batch():
    class Detector(nn.Linear):
        def forward(self, images, names):
            return sum(nn.Linear.forward(self, x).square().mean() for x in images) / len(images)

    # The rows of every image divide by the size of the batch, as those of a whole batch would.
    model, images = Detector(4, 1), [torch.randn(rows, 4) for rows in (2, 4, 8, 2)]
    loader = torch.utils.data.DataLoader(images, 2, collate_fn=lambda xs: (xs, ["a", "b"]))
    row = train(ppx.Handler(), model, loader, epochs=1)
    assert row["train/loss"] == pytest.approx(model(images, None).item())


def test_a_compiled_model_with_a_graph_break_that_computes_its_loss():
    class Recurrent(nn.ModuleList):
        def forward(self, inputs, target):
            return flat(self[1](self[0](inputs))[0], target)

    model = Recurrent([nn.Embedding(5, 5), nn.LSTM(5, 5, batch_first=True)])
    row = train(ppx.Handler(), torch.compile(model, backend="eager"), BATCHES[:1], epochs=1)
    assert row["train/loss"] == pytest.approx(model(*BATCHES[0]).item())


def test_a_loss_for_each_sample_is_a_mean_over_samples():
    batches = make_batches([[2, 1], [6, 6, 5], [3]])
    handler = ppx.Handler(per_sample, accumulate=3)
    assert_joined(handler, make_model(), batches, joined(per_sample, batches))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("form", ["loss_fn", "model"])
def test_a_penalty_on_the_weights_counts_once(form, reduction):
    def loss_fn(scores, target):
        penalty = sum((p - old).square().sum() for p, old in zip(model.parameters(), start))  # noqa: B905
        return flat(scores, target, reduction=reduction) + 0.1 * penalty

    model = make_model()
    start = [torch.ones_like(p) for p in model.parameters()]
    handler, whole = handler_for(form, model, loss_fn, accumulate=4)
    assert_joined(handler, whole, BATCHES, joined(loss_fn, BATCHES, model))


def test_a_term_that_the_model_makes_for_the_loss_function():
    class Experts(WithLoss):
        def forward(self, inputs):
            scores = self.model(inputs)
            return scores, scores[inputs > 1].square().mean()

    def loss_fn(output, target):
        return flat(output[0], target) + output[1]

    model = Experts(make_model(), None)
    handler = ppx.Handler(loss_fn, accumulate=4)
    assert_joined(handler, model, BATCHES, joined(loss_fn, BATCHES, model))


@pytest.mark.parametrize(
    "name", ["lambda", "two entropies", "masked mean", "own sum", "in place", "built each time"]
)
def test_a_compiled_model_that_computes_its_loss(name, capsys):
    graphs = []
    torch.compiler.reset()
    model = WithLoss(make_model(), LOSSES[name])
    model = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    batches = make_batches([[2, 1], [6, 5], [3, 3]])
    assert_joined(ppx.Handler(accumulate=3), model, batches, joined(LOSSES[name], batches))
    is_compiled = name in ("lambda", "masked mean", "own sum")
    assert len(graphs) == 2 * is_compiled  # One with gradients, and one without.
    assert ("without the compiler" in capsys.readouterr().err) != is_compiled


@pytest.mark.parametrize("name", ["lambda", "two entropies"])
def test_under_autocast(name):
    model = make_model()
    train(ppx.Handler(LOSSES[name], accumulate=4, precision="bf16"), model, BATCHES)
    found = [p.grad for p in model.parameters()]
    torch.testing.assert_close(found, joined(LOSSES[name], BATCHES)[1], rtol=0.05, atol=2e-3)


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_loss_that_gains_a_term_during_the_run_keeps_dropout_and_statistics(accumulate):
    def run(declared):
        def loss_fn(scores, target):
            loss = flat(scores, target)
            loss = loss + flat(scores * 2, target) if late else loss
            return (loss, kept(target).sum()) if declared else loss

        model, late = nn.Sequential(make_model(), nn.BatchNorm1d(6), nn.Dropout(0.5)), []
        switch = ppx.make_extension((1, "epoch"))(lambda _: late.append(True))
        batches = make_batches([[2, 1], [6, 6, 5], [1, 1], [3]])
        row = train(ppx.Handler(loss_fn, accumulate=accumulate), model, batches, switch, lr=0.1)
        return row["train/loss"], model.state_dict(), torch.rand(())

    torch.testing.assert_close(run(False), run(True))


def test_two_forward_passes_draw_and_count_like_one():
    model = nn.Sequential(make_model(), nn.BatchNorm1d(6), nn.Dropout(0.5))
    twin, loss_fn = copy.deepcopy(model), LOSSES["two entropies"]
    torch.manual_seed(1)
    train(ppx.Handler(loss_fn, accumulate=4), model, BATCHES, epochs=1)
    torch.manual_seed(1)
    scores = torch.cat([twin(inputs) for inputs, _ in BATCHES])
    loss_fn(scores, torch.cat([target for _, target in BATCHES])).backward()
    assert_same(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


@pytest.mark.parametrize("form", ["loss_fn", "model"])
@pytest.mark.parametrize("name", ["lambda", "auxiliary", "mean and sum", "stacked"])
def test_terms_whose_counts_the_batch_shows_take_one_forward_pass(name, form):
    model, calls = make_model(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    handler, whole = handler_for(form, model, LOSSES[name], accumulate=4)
    train(handler, whole, BATCHES, lambda run: run.iteration == 1 and calls.clear(), epochs=3)
    assert len(calls) == 2 * 4


@pytest.mark.parametrize("place", range(4, 12, 3))
def test_a_formula_that_fits_by_chance_costs_one_forward_pass_of_one_piece(place):
    """Until one label is 0, the labels other than 0 are as many as the elements of the mean."""
    batches = [(inputs, y.where(y != 0, 1)) for inputs, y in make_batches([[6, 3]] * 12)]
    batches[place][1][0, 0] = 0
    model, calls = make_model(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    handler, whole = handler_for("model", model, LOSSES["auxiliary"], accumulate=4)
    train(handler, whole, batches, lambda run: run.iteration == 1 and calls.clear(), epochs=1)
    assert len(calls) == 8 + 1
    found = [p.grad for p in model.parameters()]
    torch.testing.assert_close(found, joined(LOSSES["auxiliary"], batches[8:])[1])


def test_a_second_forward_pass_draws_the_same_mask_from_the_models_own_generator():
    class Masked(WithLoss):
        def forward(self, inputs, target):
            scores, drawn = self.model(inputs), torch.rand(inputs.shape, generator=self.own)
            masks.append(drawn < 0.6)
            return self.loss_fn(scores, target, masks[-1])

    def loss_fn(scores, target, mask):
        return flat(scores, target) + scores[mask].square().mean()

    model, masks, batches = Masked(make_model(), loss_fn), [], make_batches([[6, 3, 2, 6]] * 2)
    model.own = torch.Generator().manual_seed(0)
    train(ppx.Handler(accumulate=2), model, batches, epochs=1)
    twin = torch.Generator().manual_seed(0)
    mask = torch.cat([torch.rand(4, 6, generator=twin) < 0.6 for _ in batches])
    assert_same(torch.cat(masks[-2:]), mask)
    expected = joined(lambda scores, target: loss_fn(scores, target, mask), batches)[1]
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)


def test_a_compiled_update_counts_a_penalty_beside_a_sum_once(graphs):
    def loss_fn(scores, target):
        return flat(scores, target, reduction="sum") + model[2].weight.square().sum()

    model, batches = make_model(), make_batches([[2, 1], [6, 5], [3, 3]])
    train(ppx.Handler(loss_fn, accumulate=3, compile=True), model, batches)
    found = [p.grad for p in model.parameters()]
    torch.testing.assert_close(found, joined(loss_fn, batches, model)[1])


def test_terms_whose_counts_only_the_loss_shows_take_two_and_say_so(capsys):
    train(ppx.Handler(LOSSES["two entropies"], accumulate=4), make_model(), BATCHES)
    assert capsys.readouterr().err.count("second forward pass") == 1


def test_a_step_function_that_returns_its_loss():
    def step(manager, batch):
        loss = flat(model(batch[0]), batch[1])
        return {"loss": loss, "number": loss.item(), "rows": len(batch[0])}

    def declaring(manager, batch):
        return {"loss": step(manager, batch)["loss"].item() * 1, "count": kept(batch[1]).sum()}

    model, loss = make_model(), joined(flat, BATCHES)[0]
    expected = {"loss": loss, "number": loss, "rows": 18 / 8}
    row = train(step, model, BATCHES)
    assert {key: row[f"train/{key}"] for key in expected} == pytest.approx(expected)
    assert ppx.Evaluator(step, model, prefix="").run(BATCHES) == pytest.approx(expected)
    assert train(declaring, model, BATCHES)["train/loss"] == pytest.approx(loss)
    assert ppx.Evaluator(declaring, model).run(BATCHES) == pytest.approx({"val/loss": loss})


def test_an_overridden_eval_step():
    class Own(ppx.Handler):
        def eval_step(self, models, batch):
            scores = models["main"](batch[0])
            return ppx.Outputs(scores, batch[1], flat(scores, batch[1]))

    found = ppx.Evaluator(Own(), make_model()).run(BATCHES)
    assert found["val/loss"] == pytest.approx(joined(flat, BATCHES)[0])


def test_a_declared_count_also_weights_the_metrics():
    metrics = {"share": lambda o, t: (t[kept(t)] == 1).double().mean()}
    found = ppx.Evaluator(ppx.Handler(LOSSES["declared"]), make_model(), metrics=metrics).run(
        BATCHES
    )
    target = torch.cat([target for _, target in BATCHES])
    assert found["val/share"] == pytest.approx(metrics["share"](None, target).item())


@pytest.mark.parametrize(
    ("count", "message"),
    [(lambda o: -1, "0 or more"), (lambda o: o.sum(), "has a gradient"), (len, None)],
)
def test_a_wrong_count_is_refused(count, message):
    def loss_fn(scores, target):
        return {"loss": flat(scores, target), "count": count(scores) if message else kept(target)}

    with pytest.raises(ValueError, match=message or "one number"):
        train(ppx.Handler(loss_fn), make_model(), BATCHES)


def scripted(scores, target):
    return F.cross_entropy(scores.transpose(1, 2), target)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_loss_that_cannot_be_seen_is_counted_by_the_experiment():
    loss_fn = torch.jit.script(scripted)
    handler = ppx.Handler(loss_fn, accumulate=4)
    assert_joined(handler, make_model(), BATCHES, joined(flat, BATCHES))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_a_scripted_layer_gives_is_not_taken_for_a_tensor_that_has_been_freed():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.jit.script(make_model())

        def forward(self, inputs, target):
            constants = [torch.ones(2) for _ in range(1000)]
            del constants[::2]
            return self.layers(inputs).square().sum()

    model = Model()
    train(ppx.Handler(accumulate=4), model, BATCHES)
    expected = joined(lambda output, target: output.square().sum(), BATCHES)[1]
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)


@pytest.mark.parametrize(
    "name", ["stacked", "mean, then sum", "divided, then summed", "normalised mask"]
)
def test_in_compiled_code_a_sum_of_means_is_not_taken_for_a_sum(name):
    torch.compiler.reset()
    model = torch.compile(WithLoss(make_model(), LOSSES[name]), backend="eager")
    assert_joined(ppx.Handler(accumulate=4), model, BATCHES, joined(LOSSES[name], BATCHES))


RESUMES_LOOPS = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="Dynamo cannot resume it there."
)


@pytest.mark.parametrize(
    "name", ["sum times a share", pytest.param("weighted chunks", marks=RESUMES_LOOPS)]
)
def test_a_compiled_loss_may_have_a_float_that_varies_or_a_graph_break(name):
    torch.compiler.reset()
    model = torch.compile(WithLoss(make_model(), LOSSES[name]), backend="eager")
    train(ppx.Handler(accumulate=4), model, BATCHES)
    expected = joined(LOSSES[name], BATCHES)[1]
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)


def test_a_term_made_of_sums_over_the_batch_is_no_sum():
    def loss_fn(scores, target):
        rows = scores.flatten(0, 1).softmax(1)
        return flat(scores, target) + (rows.sum(0) / torch.ones_like(rows).sum(0)).sum()  # Adds 1.

    handler = ppx.Handler(loss_fn, accumulate=4)
    assert_joined(handler, make_model(), BATCHES, joined(loss_fn, BATCHES))


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("form", ["loss_fn", "model"])
def test_values_beside_the_loss_have_their_own_counts(form, accumulate):
    def loss_fn(scores, target):
        return {"loss": flat(scores, target), "smooth": flat(scores, target, label_smoothing=0.5)}

    def report(module, inputs, scores):
        ppx.report({"low": scores[inputs[0] < 3].mean()})

    model, metrics = make_model(), {"nll": lambda o, t: flat(o * 2, t)}
    inputs, target = map(torch.cat, zip(*BATCHES, strict=True))
    scores = model(inputs).detach()
    expected = [loss_fn(scores, target)["smooth"], scores[inputs < 3].mean()]
    model.register_forward_hook(report)
    handler, whole = handler_for(form, model, loss_fn, accumulate=accumulate)
    row, found = train(handler, whole, BATCHES), ppx.Evaluator(handler, whole).run(BATCHES)
    for values in ([row["train/smooth"], row["low"]], [found["val/smooth"], found["val/low"]]):
        assert values == pytest.approx(list(map(float, expected)), rel=1e-5)
    found = ppx.Evaluator(ppx.Handler(flat), model, metrics=metrics).run(BATCHES)
    assert found["val/nll"] == pytest.approx(flat(scores * 2, target).item())


def test_the_loader_says_how_many_samples_a_batch_holds():
    class Detector(nn.Linear):
        def forward(self, images, boxes):
            ppx.report({"images": len(images)})
            return super().forward(torch.stack(images)).square().sum(1).mean()

    def collate(samples):
        return {"images": list(samples), "boxes": [{"box": torch.ones(7, 4)} for _ in samples]}

    loader = torch.utils.data.DataLoader(torch.randn(10, 3, 4), 8, collate_fn=collate)
    assert train(ppx.Handler(), Detector(4, 1), loader)["images"] == (64 + 4) / 10
    assert ppx.Evaluator(ppx.Handler(), Detector(4, 1)).run(loader)["val/images"] == 6.8


def test_sparse_gradients_are_clipped():
    def gradients(sparse):
        model = make_model()
        model[0].sparse = sparse
        row = train(ppx.Handler(flat, accumulate=4, clip_norm=0.01), model, BATCHES)
        assert model[0].weight.grad.is_sparse == sparse
        return row["train/grad_norm"], [p.grad.to_dense() for p in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False), rtol=1e-5, atol=1e-8)
