"""What a loss is a mean over is decided by an experiment, and never by a size that fits."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.step.losses import (
    FORMS,
    LOSSES,
    V,
    WithLoss,
    each,
    flat,
    handler_for,
    joined,
    kept,
    make_batches,
    make_model,
)
from tests.step.test_counts import BATCHES, assert_joined, train
from tests.support import assert_same


def regression(sizes, outputs=2):
    torch.manual_seed(0)
    batches = [(torch.randn(size, 4), torch.randn(size, outputs)) for size in sizes]
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs)), batches


SIZES_THAT_FIT = {
    "half a sum": lambda o, y: 0.5 * (o - y).square().sum(),
    "a sum over a constant": lambda o, y: (o - y).abs().sum() / 1000,
    "a sum over the outputs": lambda o, y: (o - y).abs().sum() / o.shape[1],
    "a mean times the size": lambda o, y: F.mse_loss(o, y) * len(y),
    "a mean of some, times the size": lambda o, y: (o - y)[y > -1].abs().mean() * len(y),
    "a loop that is not divided": lambda o, y: sum(map(F.mse_loss, o, y)),
    "a loop over the outputs": lambda o, y: sum(map(F.l1_loss, o.T, y.T)),
    "a mean of means": lambda o, y: (o - y).square().mean(0).mean(),
    "a mean of sums": lambda o, y: (o - y).square().sum(0).mean(),
}


@pytest.mark.parametrize("form", ["loss_fn", "model"])
@pytest.mark.parametrize("name", SIZES_THAT_FIT)
@settings(max_examples=4)
@given(st.lists(st.integers(2, 5), min_size=2, max_size=4), st.integers(2, 3))
def test_a_size_that_fits_by_chance_misleads_nothing(name, form, sizes, outputs):
    (model, batches), loss_fn = regression(sizes, outputs), SIZES_THAT_FIT[name]
    handler, whole = handler_for(form, model, loss_fn, accumulate=4)
    assert_joined(handler, whole, batches, joined(loss_fn, batches, model))


def per_sequence(scores, target):
    return (each(scores, target).sum(0) / kept(target).sum(0)).mean()


@pytest.mark.parametrize("is_collated", [False, True])
@pytest.mark.parametrize("form", ["loss_fn", "model"])
@pytest.mark.parametrize("loss_fn", [lambda o, t: each(o, t).sum(0).mean(), per_sequence, flat])
def test_a_loss_over_batches_that_have_time_first(loss_fn, form, is_collated):
    def collate(rows):
        return [torch.stack(column, 1) for column in zip(*rows, strict=True)]

    (rows,) = make_batches([[2, 1, 6, 6, 5, 3, 4, 2, 6, 1]])
    loader = DataLoader(TensorDataset(*rows), 4, collate_fn=collate)
    expected = joined(loss_fn, [[part.T for part in rows]])
    handler, model = handler_for(form, make_model(), loss_fn, accumulate=3)
    assert_joined(handler, model, loader if is_collated else list(loader), expected)


def concordance(scores, target):
    guess, truth = scores[..., 0], target.clamp(min=0).float()
    shared = ((guess - guess.mean(0)) * (truth - truth.mean(0))).mean(0)
    return (1 - 2 * shared / (guess.var(0, False) + truth.var(0, False) + 1)).mean()


OVER_SAMPLES = {
    "variance": lambda o, t: o.var(0).mean(),
    "spread": lambda o, t: (o - o.mean(0)).abs().mean(),
    "beside a mean": lambda o, t: flat(o, t) + F.relu(1 - (o.var(0, False) + 1e-4).sqrt()).mean(),
    "concordance": concordance,
}


@pytest.mark.parametrize("sizes", [[4, 4, 4], [6, 6, 3], [8, 5]])
@pytest.mark.parametrize("name", OVER_SAMPLES)
def test_a_statistic_over_the_samples_is_not_taken_for_one_over_time(name, sizes):
    batches, loss_fn = make_batches([[6] * size for size in sizes]), OVER_SAMPLES[name]
    handler = ppx.Handler(loss_fn, accumulate=3)
    assert_joined(handler, make_model(), batches, joined(loss_fn, batches))


def test_a_model_that_mixes_its_rows_shows_that_time_comes_first(capsys):
    class Recurrent(nn.Sequential):
        def forward(self, inputs):
            return super().forward(inputs)[0]

    model, loss_fn = Recurrent(make_model(), nn.GRU(V, V)), OVER_SAMPLES["variance"]
    batches = [[part.T for part in batch] for batch in make_batches([[6] * 4, [6] * 4, [6] * 2])]
    whole = [torch.cat(parts, 1) for parts in zip(*batches, strict=True)]
    handler = ppx.Handler(loss_fn, accumulate=3)
    assert_joined(handler, model, batches, joined(loss_fn, [whole], model))
    assert "along the second dimension" in capsys.readouterr().err


DUMMIES = [lambda o: 0 * o.sum(), lambda o: o.mean() * 0.0, lambda o: o.new_zeros(()) * o.sum()]


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("dummy", DUMMIES)
@pytest.mark.parametrize("name", ["lambda", "selected", "masked mean"])
def test_a_dummy_loss_for_a_batch_of_padding_counts_for_nothing(name, dummy, place):
    def loss_fn(scores, target):
        return LOSSES[name](scores, target) if kept(target).any() else dummy(scores)

    lengths = [[2, 1], [6, 6, 5]]
    batches = make_batches([*lengths[:place], [0, 0], *lengths[place:]])
    handler, model = handler_for("model", make_model(), loss_fn, accumulate=3)
    assert_joined(handler, model, batches, joined(loss_fn, batches))


class Fused(torch.autograd.Function):
    """A cross-entropy that no trace can see into, as with a kernel of one's own."""

    @staticmethod
    def forward(context, scores, target):
        shifted = scores.numpy(force=True) - scores.logsumexp(1, True).numpy(force=True)
        chosen = np.eye(V, dtype="f")[target.clamp(min=0)] * kept(target).numpy()[:, None]
        gradient = np.exp(shifted) * chosen.sum(1, keepdims=True) - chosen
        context.gradient = torch.from_numpy(gradient / max(chosen.sum(), 1))
        return torch.from_numpy(np.array(-(shifted * chosen).sum() / max(chosen.sum(), 1)))

    @staticmethod
    def backward(context, weight):
        return context.gradient * weight, None


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("lengths", [[[2, 1], [6, 6, 5], [3]], [[6, 6], [6, 6], [6, 2]]])
def test_a_function_that_cannot_be_seen_into_is_weighted_by_its_labels(form, shift, lengths):
    def loss_fn(scores, target):
        return Fused.apply(scores[:, : 6 - shift].flatten(0, 1), target[:, shift:].flatten())

    batches = make_batches(lengths)
    handler, model = handler_for(form, make_model(), loss_fn, accumulate=3)
    assert_joined(handler, model, batches, joined(loss_fn, batches))


def test_formulas_that_fit_a_batch_without_padding_are_told_apart_by_a_later_one():
    def loss_fn(scores, target):
        return each(scores, target).sum() * (1 / len(target))

    batches = make_batches([[6, 6], [6, 6], [6, 1, 2], [3]])
    model = make_model()
    train(ppx.Handler(loss_fn, accumulate=2), model, batches, epochs=1)
    found = [p.grad for p in model.parameters()]
    torch.testing.assert_close(found, joined(loss_fn, batches[2:])[1])


def hits(scores, target):
    return (scores.argmax(2) == target).sum()


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("second", [hits, lambda o, t: hits(o, t) / kept(t).sum(), lambda *_: 1])
def test_a_second_value_that_is_no_count_is_not_taken_for_one(second, accumulate, capsys):
    batches = make_batches([[6, 5, 6, 4, 6, 2], [1, 2], [6, 3, 3]])
    model = WithLoss(make_model(), lambda o, t: (flat(o, t), second(o, t)))
    handler, (loss, gradients) = ppx.Handler(accumulate=accumulate), joined(flat, batches)
    assert train(handler, model, batches)["train/loss"] == pytest.approx(loss)
    assert ppx.Evaluator(handler, model).run(batches)["val/loss"] == pytest.approx(loss)
    if accumulate > 1:
        torch.testing.assert_close([p.grad for p in model.parameters()], gradients)
    assert capsys.readouterr().err.count("not used as a count") == 1


def noisy_mean(scores, target):
    return ((scores - torch.randn_like(scores)).square() * torch.rand(len(scores), 1)).mean()


@pytest.mark.parametrize("form", ["loss_fn", "compute_loss"])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_sum", [False, True])
def test_noise_does_not_confuse_a_mean_and_a_sum(is_sum, seed, form, capsys):
    model, batches = regression([32] * 2, 8)
    torch.manual_seed(seed)
    loss_fn = (lambda o, y: noisy_mean(o, y) * len(o)) if is_sum else noisy_mean
    train(*handler_for(form, model, loss_fn, accumulate=2), batches, epochs=1)
    assert ("is a sum" in capsys.readouterr().err) == is_sum


def test_a_loss_that_takes_gradients_itself():
    def penalty(model, batch):
        inputs = batch[0].detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slope.square().sum()

    model, batches = regression([3, 5, 2])
    train(ppx.Handler(compute_loss=penalty, accumulate=3), model, batches)
    loss = penalty(model, [torch.cat([inputs for inputs, _ in batches])])
    torch.testing.assert_close(model[0].weight.grad, torch.autograd.grad(loss, model[0].weight)[0])


class Restless(nn.Module):
    """It changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(make_model(), nn.BatchNorm1d(6), nn.Dropout(0.3))
        self.own, self.passes = torch.Generator().manual_seed(1), 0

    def forward(self, inputs, target):
        self.passes += 1
        self.layers[0][2].weight.data.mul_(0.99)
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.own)
        ppx.report({"passes": self.passes})
        return flat(self.layers(inputs) * (1 + 0.1 * noise), target)


def test_the_experiment_leaves_no_trace():
    def run(**options):
        model = Restless()
        random.seed(0), np.random.seed(0)
        row = train(ppx.Handler(accumulate=2, **options), model, BATCHES[:2], lr=0.1)
        draws = random.random(), np.random.rand(), torch.rand(()), model.own.get_state()
        return model.state_dict(), model.passes, row["train/loss"], draws

    torch.testing.assert_close(run(), run(count=lambda batch: kept(batch[1]).sum()))


@pytest.mark.parametrize("name", ["lambda", "two entropies"])
def test_a_loss_may_take_its_batch_apart(name):
    def compute_loss(model, batch):
        batch["inputs"] = (batch["inputs"] + 1) % V
        return LOSSES[name](model(batch["inputs"]), batch.pop("labels"))

    def loader():
        return [{"inputs": (inputs - 1) % V, "labels": target} for inputs, target in BATCHES]

    handler, model = ppx.Handler(compute_loss=compute_loss, accumulate=4), make_model()
    loss, gradients = joined(LOSSES[name], BATCHES)
    train(handler, model, loader(), epochs=1)
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients)
    assert ppx.Evaluator(handler, model).run(loader())["val/loss"] == pytest.approx(loss)


def test_the_statistics_of_a_teacher_that_the_loss_closes_over_are_left_alone():
    def run(**options):
        model, batches = regression([4, 3])
        teacher = nn.BatchNorm1d(2)

        def compute_loss(model, batch):
            return F.mse_loss(model(batch[0]), teacher(batch[1]))

        train(ppx.Handler(compute_loss=compute_loss, accumulate=2, **options), model, batches)
        return teacher.state_dict()

    assert_same(run(), run(count=lambda batch: len(batch[0])))


def test_a_rare_term_is_examined_on_the_batch_that_has_it():
    def loss_fn(output, target):
        rare = target[:, 0] > 5
        return F.mse_loss(output, target) + (output[rare].abs().mean() if rare.any() else 0)

    model, batches = regression([4, 4, 4, 4])
    batches[1][1][:1, 0] = batches[3][1][1:, 0] = 6
    train(*handler_for("model", model, loss_fn, accumulate=4), batches)
    found = [p.grad for p in model.parameters()]
    torch.testing.assert_close(found, joined(loss_fn, batches, model)[1])


@pytest.mark.parametrize("reduction", [torch.mean, torch.sum])
def test_a_batch_of_graphs_is_cut_into_graphs(reduction):
    from torch_geometric.data import Batch, Data

    def compute_loss(model, graphs):
        return reduction((model(graphs.x) - graphs.y).square())

    model, parts = regression([3, 9, 2, 2, 7, 4])
    graphs = [Data(x=inputs, y=target) for inputs, target in parts]
    loss = compute_loss(model, Batch.from_data_list(graphs))
    expected = loss.item(), list(torch.autograd.grad(loss, list(model.parameters())))
    batches = [Batch.from_data_list(graphs[:2]), Batch.from_data_list(graphs[2:])]
    assert_joined(ppx.Handler(compute_loss=compute_loss, accumulate=2), model, batches, expected)


def test_a_formula_that_fits_the_first_batch_by_chance_is_dropped():
    def step(manager, batch):
        return {"loss": model(batch[0])[batch[1] > 0].mean()}

    model, batches = regression([4] * 4)
    batches[0][1].abs_()
    expected = step(None, list(map(torch.cat, zip(*batches, strict=True))))["loss"].item()
    assert train(step, model, batches)["train/loss"] == pytest.approx(expected)


def forward_passes(handler, *extensions, epochs=2):
    model, calls = make_model(), []
    model.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    batches = [(inputs[:, 0], target[:, 0]) for inputs, target in BATCHES[:2]]
    train(handler, model, batches, *extensions, epochs=epochs)
    return calls


def own_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / 7


@pytest.mark.parametrize(
    "options",
    [
        {"loss_fn": nn.CrossEntropyLoss(), "accumulate": 2},
        {"compute_loss": own_loss, "accumulate": 2, "count": lambda batch: len(batch[0])},
        {"compute_loss": own_loss},
    ],
    ids=["torch's own", "a given count", "nothing is joined"],
)
def test_there_is_no_experiment_where_none_is_needed(options, capsys):
    assert forward_passes(ppx.Handler(**options)) == [2, 3, 2, 3]
    assert not capsys.readouterr().err


def test_the_verdict_is_made_and_said_once_in_a_run_and_its_resumes(capsys):
    first = forward_passes(ppx.Handler(compute_loss=own_loss, accumulate=2), ext.Checkpoint())
    handler = ppx.Handler(compute_loss=own_loss, accumulate=2)
    assert forward_passes(handler, ext.Checkpoint(), epochs=3) == [2, 3]
    assert len(first) < 4 + 8 and max(first) <= 5
    assert capsys.readouterr().err.count("The loss is a sum.") == 1


def test_a_plain_mean_is_not_spoken_of(capsys):
    handler, model = handler_for("model", make_model(), flat, accumulate=4)
    assert_joined(handler, model, BATCHES, joined(flat, BATCHES))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("form", [*FORMS, "plain step"])
def test_after_the_first_update_no_layer_is_traced(form):
    def step(manager, batch):
        return {"loss": LOSSES["auxiliary"](model(batch[0]), batch[1])}

    model, traced = make_model(), []
    look = torch.overrides.has_torch_function
    model[1].register_forward_hook(lambda _, inputs, __: traced.append(look(inputs)))
    handler, whole = handler_for(form, model, LOSSES["auxiliary"], accumulate=4)
    forget = ppx.make_extension((1, "epoch"))(lambda run: run.epoch == 1 and traced.clear())
    train(step if form == "plain step" else handler, whole, BATCHES, forget)
    assert traced == [False] * 4


def test_a_lazy_layer_is_made_by_the_experiment_and_stays_made():
    _, batches = regression([3, 5])
    model, loss_fn = nn.LazyLinear(2), SIZES_THAT_FIT["half a sum"]
    train(ppx.Handler(loss_fn, accumulate=2), model, batches)
    found = [p.grad for p in model.parameters()]
    torch.testing.assert_close(found, joined(loss_fn, batches, model)[1])


def test_a_loss_may_be_assigned_during_a_run():
    def switch(manager):
        handler.loss_fn = LOSSES["own sum"]

    handler, model = ppx.Handler(flat, accumulate=4), make_model()
    train(handler, model, BATCHES, switch)
    found = [p.grad for p in model.parameters()]
    torch.testing.assert_close(found, joined(LOSSES["own sum"], BATCHES)[1])


@pytest.mark.parametrize("name", ["precision", "compile", "count", "step", "acumulate"])
def test_any_other_setting_cannot_be_assigned(name):
    with pytest.raises(AttributeError):
        setattr(ppx.Handler(), name, 2)


def test_a_handler_has_one_loss():
    with pytest.raises(ValueError, match="not both"):
        ppx.Handler(flat, compute_loss=own_loss)


def test_counts_are_not_added_up_in_16_bits():
    model, batch = nn.Linear(1, 1, bias=False), [torch.ones(1, 1, dtype=torch.bfloat16)] * 2
    expected = 2 * (model.weight.item() - 1)

    class AsOnDevice(torch.Tensor):
        """A count of this type is never read as a number."""

    def declaring(model, batch):
        loss = (model(batch[0].float()) - batch[1]).square().mean()
        return loss, batch[1].sum().as_subclass(AsOnDevice)

    handler = ppx.Handler(compute_loss=declaring, accumulate=512)
    train(handler, model, [batch] * 512, epochs=1)
    assert model.weight.grad.item() == pytest.approx(expected, rel=1e-4)


# Functions of the whole batch.


def info_nce(output, target):
    scores = F.normalize(output) @ F.normalize(target).T * 5
    return F.cross_entropy(scores, torch.arange(len(scores)))


def dice(output, target):
    guess, truth = output.sigmoid(), (target > 0).float()
    return 1 - 2 * (guess * truth).sum() / (guess.sum() + truth.sum())


def cox(output, target):
    risks = output[:, 0][target[:, 0].argsort(descending=True)]
    return -(risks - risks.logcumsumexp(0)).mean()


WHOLE_BATCH = {
    "InfoNCE": info_nce,
    "Dice": dice,
    "Cox": cox,
    "RMSE": lambda o, y: F.mse_loss(o, y).sqrt(),
    "a mean plus Dice": lambda o, y: F.mse_loss(o, y) + 0.1 * dice(o, y),
    "correlation": lambda o, y: -torch.corrcoef(torch.stack([o[:, 0], y[:, 0]]))[0, 1],
    "two widths": lambda o, y: info_nce(o, y) + info_nce(o[:, :2], y[:, :2]),
}


@pytest.mark.parametrize("sizes", [[16, 16, 2], [1, 1, 1, 1], [3, 2]])
@pytest.mark.parametrize("name", WHOLE_BATCH)
def test_a_function_of_the_whole_batch_gets_the_whole_batch(name, sizes, capsys):
    (model, batches), loss_fn = regression(sizes, 3), WHOLE_BATCH[name]
    handler = ppx.Handler(loss_fn, accumulate=4)
    assert_joined(handler, model, batches, joined(loss_fn, batches, model))
    assert capsys.readouterr().err.count("joined outputs") in (1, 2)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, output, target):
        loss = info_nce((output - self.centre) * self.scale + 1, target)
        if self.training:
            self.centre = self.centre.lerp(output.detach().mean(0), 0.5)
        return loss


def with_dropout_and_statistics():
    model, batches = regression([6, 5, 3], 3)
    return nn.Sequential(model, nn.BatchNorm1d(3), nn.Dropout(0.3)), Tempered(), batches


def test_joined_outputs_have_the_dropout_and_the_statistics_of_one_pass():
    model, loss_fn, batches = with_dropout_and_statistics()
    both = nn.ModuleList([model, loss_fn])
    twin = copy.deepcopy(both)
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(both.parameters(), lr=0.5)
    handler = ppx.Handler(loss_fn, accumulate=3)
    ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=2).run(batches)
    after = torch.get_rng_state()
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        outputs = torch.cat([twin[0](inputs) for inputs, _ in batches])
        twin[1](outputs, torch.cat([target for _, target in batches])).backward()
        optimizer.step()
    torch.testing.assert_close(both.state_dict(), twin.state_dict())
    assert_same(after, torch.get_rng_state())


def test_a_loss_may_take_the_output_alone():
    class Towers(nn.Linear):
        def forward(self, left, right):
            return super().forward(left), super().forward(right), self.bias.sum().exp()

    def loss_fn(output):
        left, right, scale = output
        return F.cross_entropy(left @ right.T * scale, torch.arange(len(left)))

    model, batches = Towers(4, 3), regression([4, 4, 3], 4)[1]
    loss = loss_fn(model(*map(torch.cat, zip(*batches, strict=True))))
    expected = loss.item(), list(torch.autograd.grad(loss, list(model.parameters())))
    assert_joined(ppx.Handler(loss_fn, accumulate=3), model, batches, expected)


def halves(output, target):
    return info_nce(*output[: len(output) // 2 * 2].chunk(2))


@pytest.mark.parametrize(
    ("form", "loss_fn", "options", "said"),
    [
        ("model", dice, {}, "only a loss_fn can get joined outputs"),
        ("model", info_nce, {}, "only a loss_fn can get joined outputs"),
        ("loss_fn", halves, {}, "the order of the rows"),
        ("loss_fn", info_nce, {"count": lambda batch: len(batch[0])}, ""),
    ],
)
def test_elsewhere_it_is_computed_for_each_micro_batch(form, loss_fn, options, said, capsys):
    model, batches = regression([8, 8, 4], 3)
    parts = [joined(loss_fn, [batch], model) for batch in batches]
    loss = (2 * parts[0][0] + 2 * parts[1][0] + parts[2][0]) / 5
    gradients = [(2 * a + 2 * b + c) / 5 for a, b, c in zip(*(g for _, g in parts), strict=True)]
    handler, whole = handler_for(form, model, loss_fn, accumulate=3, **options)
    assert train(handler, whole, batches)["train/loss"] == pytest.approx(loss)
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients)
    assert said in capsys.readouterr().err


def test_a_short_last_batch_with_as_many_samples_as_terms_is_no_loop_over_samples():
    (model, batches), loss_fn = regression([16, 16, 2], 3), WHOLE_BATCH["two widths"]
    parts = [joined(loss_fn, [batch], model)[1] for batch in batches]
    train(*handler_for("model", model, loss_fn, accumulate=3), batches)
    expected = [(16 * a + 16 * b + 2 * c) / 34 for a, b, c in zip(*parts, strict=True)]
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)


def test_outputs_that_would_be_too_large_are_not_joined(monkeypatch, capsys):
    monkeypatch.setattr("ppx_hooks.step.counting.experiment.MOST_JOINED", 15 * 15)
    model, batches = regression([8, 8], 3)
    loss = sum(joined(info_nce, [batch], model)[0] for batch in batches) / 2
    handler = ppx.Handler(info_nce, accumulate=2)
    assert train(handler, model, batches)["train/loss"] == pytest.approx(loss)
    assert ppx.Evaluator(handler, model).run(batches)["val/loss"] == pytest.approx(loss)
    assert "over 15 samples" in capsys.readouterr().err


def test_outputs_of_other_shapes_are_not_joined(capsys):
    torch.manual_seed(0)
    model, loss_fn = nn.Linear(4, 1), WHOLE_BATCH["RMSE"]
    batches = [(torch.randn(4, length, 4), torch.randn(4, length, 1)) for length in (3, 5)]
    loss = sum(joined(loss_fn, [batch], model)[0] for batch in batches) / 2
    row = train(ppx.Handler(loss_fn, accumulate=2), model, batches)
    assert row["train/loss"] == pytest.approx(loss)
    assert capsys.readouterr().err.count("differ in shape") == 1


def test_batches_with_a_value_of_their_own_are_not_joined(capsys):
    def loss_fn(output, target):
        return target["weight"] * dice(output, target["truth"])

    model, parts = regression([4, 4], 3)
    batches = [(x, {"truth": y, "weight": w}) for (x, y), w in zip(parts, (0.2, 0.9), strict=True)]
    expected = sum(loss_fn(model(x), y).item() for x, y in batches) / 2
    handler = ppx.Handler(loss_fn, accumulate=2)
    assert train(handler, model, batches)["train/loss"] == pytest.approx(expected)
    assert ppx.Evaluator(handler, model).run(batches)["val/loss"] == pytest.approx(expected)
    assert "not per sample" in capsys.readouterr().err


@pytest.mark.parametrize("scale", [lambda target: 1, len])
def test_a_total_that_the_model_gives_to_the_loss_function_follows_the_rows(scale):
    class Encoder(nn.Linear):
        def forward(self, inputs):
            output = super().forward(inputs)
            return output, output.square().sum()

    def loss_fn(output, target):
        return F.mse_loss(output[0], target) + output[1].sum() / scale(target)

    model, batches = Encoder(4, 2), regression([4, 3, 2])[1]
    assert_joined(
        ppx.Handler(loss_fn, accumulate=3), model, batches, joined(loss_fn, batches, model)
    )


def test_a_model_that_counts_its_passes_counts_each_once():
    class Annealed(nn.Linear):
        def forward(self, inputs):
            self.passes += 1
            return super().forward(inputs.mul_(2)) * self.passes

    model, batches = Annealed(4, 3), regression([4, 3], 3)[1]
    model.passes, twin = 0, copy.deepcopy(batches)
    outputs = torch.cat([model(inputs) for inputs, _ in twin])
    loss = info_nce(outputs + 1, torch.cat([target for _, target in twin]))
    model.passes, expected = 0, torch.autograd.grad(loss, model.weight)[0]
    train(ppx.Handler(lambda o, y: info_nce(o + 1, y), accumulate=2), model, batches, epochs=1)
    torch.testing.assert_close((model.passes, model.weight.grad), (2, expected))


def test_labels_that_number_the_rows_of_their_batch_are_not_joined():
    def loss_fn(output, target):
        return F.cross_entropy(output @ output.flip(1).T, target)

    model, batches = regression([4, 4], 3)
    batches = [(inputs, torch.arange(4)) for inputs, _ in batches]
    loss = sum(joined(loss_fn, [batch], model)[0] for batch in batches) / 2
    row = train(ppx.Handler(loss_fn, accumulate=2), model, batches)
    assert row["train/loss"] == pytest.approx(loss)
