import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_dataset,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)

X, Y = make_dataset(6).tensors
Pair = collections.namedtuple("Pair", "image digit")


@dataclasses.dataclass(frozen=True)
class Record:
    label: torch.Tensor
    image: torch.Tensor


def train(handler, model, batches, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1)
    trainer = ppx.Trainer(
        handler, models=model, optimizers=optimizer, **{"max_epochs": 1} | options
    )
    trainer.run(batches)
    return trainer


def linear():
    seed()
    return nn.Linear(4, 3)


def gradient_of(inputs=X, target=Y):
    model = linear()
    F.cross_entropy(model(inputs), target).backward()
    return model.weight.grad


@pytest.mark.parametrize(
    "batch",
    [(X, Y), [X, Y], {"pixels": X, "label": Y}, Pair(X, Y), Record(Y, X), ({"input": X}, Y)],
)
def test_batches_for_a_loss_function(batch):
    model = linear()
    train(ppx.Handler(F.cross_entropy), model, [batch])
    assert_same(model.weight.grad, gradient_of())


class Spread(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, image, label):
        logits = self.layer(image)
        ppx.report({"size": logits.abs().mean()}, self)
        return {"loss": F.cross_entropy(logits, label), "spread": logits.std(), "logits": logits}


class Whole(Spread):
    def forward(self, batch):
        image, label = batch.values() if isinstance(batch, dict) else batch
        return F.cross_entropy(self.layer(image), label).reshape(1)


@pytest.mark.parametrize(
    ("kind", "batch"),
    [
        (Spread, (X, Y)),
        (Spread, {"label": Y, "image": X}),
        (Spread, Record(Y, X)),
        (Whole, (X, Y)),
        (Whole, Pair(X, Y)),
        (Whole, {"x": X, "y": Y}),
    ],
)
def test_only_the_loss_that_a_model_returns_trains(kind, batch):
    model = kind()
    trainer = train(ppx.Handler(), model, [batch])
    assert_same(model.layer.weight.grad, gradient_of())
    extra = {"train/spread", "main/size"} if kind is Spread else set()
    assert set(trainer.manager.observation) == {"train/loss"} | extra
    assert not any(value.requires_grad for value in trainer.manager.observation.values())


@pytest.mark.xdist_group("transformers")
def test_a_hugging_face_model_and_batch():
    from transformers import BatchEncoding, BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    model = BertForSequenceClassification(BertConfig(num_hidden_layers=1, num_labels=3, **sizes))
    tokens = torch.randint(9, (6, 5))
    batch = BatchEncoding({"input_ids": tokens, "attention_mask": tokens * 0 + 1, "labels": Y})
    train(ppx.Handler(), model, [batch])
    output, metrics = model.eval()(**batch), {"accuracy": ppx.metrics.accuracy}
    right = (output.logits.argmax(1) == Y).double().mean().item()
    for handler in (ppx.Handler(), ppx.Handler(F.cross_entropy)):
        result = ppx.Evaluator(handler, model, metrics=metrics).run([batch])
        assert result == pytest.approx({"val/loss": output.loss.item(), "val/accuracy": right})


def test_errors_name_the_loss_the_batch_or_the_optimizer():
    with pytest.raises(ValueError, match=r"scalar.*shape \(6,\)"):
        train(ppx.Handler(nn.CrossEntropyLoss(reduction="none")), linear(), [(X, Y)])
    with pytest.raises(TypeError, match="has the keys"):
        train(ppx.Handler(F.cross_entropy), linear(), [{"a": X, "b": Y}])
    models = {"main": linear(), "critic": linear()}
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=1) for name, m in models.items()}
    with pytest.raises(ValueError, match="never step optimizer 'critic'"):
        ppx.Trainer(ppx.Handler(), models=models, optimizers=optimizers, max_epochs=1)
    with pytest.raises(ValueError, match="'bf16'"):
        ppx.Handler(precision="int8")


def test_optimizers_may_share_out_one_model():
    model = linear()
    before = copy.deepcopy(model)
    optimizers = {name: torch.optim.SGD([p], lr=1) for name, p in model.named_parameters()}
    train(ppx.Handler(F.cross_entropy), model, [(X, Y)], optimizers)
    assert_same(model.weight, before.weight - model.weight.grad)
    assert_same(model.bias, before.bias - model.bias.grad)


def test_the_parameters_of_a_loss_are_saved():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return F.cross_entropy(output * self.scale, target)

    model, loss = linear(), Tempered()
    optimizer = torch.optim.SGD([*model.parameters(), loss.scale], lr=1)
    trainer = train(ppx.Handler(loss), model, [(X, Y)], optimizer)
    assert trainer.state_dict()["models"]["loss"]["scale"] == loss.scale != 1


def tokens(valid):
    inputs, target = make_dataset(20).tensors
    return inputs + valid, target.masked_fill(torch.arange(20) >= valid, -100)


def count_tokens(batch):
    return (batch[1] != -100).sum()


@settings(max_examples=25)
@given(
    st.sampled_from([[2, 20]]) | st.lists(st.integers(0, 20), min_size=1, max_size=4).filter(any)
)
def test_accumulation_gives_the_gradient_of_the_joined_batch(valid):
    model, batches = linear(), [tokens(n) for n in valid]
    trainer = train(ppx.Handler(F.cross_entropy, accumulate=4, count=count_tokens), model, batches)
    inputs, target = map(torch.cat, zip(*batches, strict=True))
    torch.testing.assert_close(model.weight.grad, gradient_of(inputs, target))
    loss = F.cross_entropy(linear()(inputs), target).detach()
    torch.testing.assert_close(trainer.manager.observation["train/loss"], loss)


@pytest.mark.parametrize("sized", [True, False])
def test_a_short_last_window_is_applied_as_by_hand(sized):
    class Stream:
        def __iter__(self):
            return iter(make_loader(28))

    trainer = make_trainer(ppx.Handler(F.cross_entropy, accumulate=3))
    trainer.run(make_loader(28) if sized else Stream())
    seed()
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        for n, (inputs, target) in enumerate(make_loader(28)):
            (F.cross_entropy(model(inputs), target) / (3 if n < 6 else 1)).backward()
            if n in (2, 5, 6):
                optimizer.step()
                optimizer.zero_grad()
    assert trainer.iteration == 6
    assert_same(weights(trainer), model.state_dict())


def test_reports_from_micro_batches_are_weighted():
    model = Spread()
    expected = model.layer(X).abs().mean().item()
    trainer = train(ppx.Handler(accumulate=2), model, [(X[:1], Y[:1]), (X[1:], Y[1:])])
    assert trainer.manager.observation["main/size"] == pytest.approx(expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("fp16", 2e-3)])
def test_clipping_comes_after_unscaling(precision, tolerance):
    model = linear()
    trainer = train(
        ppx.Handler(F.cross_entropy, clip_norm=0.01, precision=precision), model, [(X, Y)]
    )
    plain = linear()
    F.cross_entropy(plain(X), Y).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.01).item()
    assert trainer.manager.observation["train/grad_norm"].item() == pytest.approx(norm, tolerance)
    torch.testing.assert_close(model.weight.grad, plain.weight.grad, atol=tolerance / 100, rtol=0)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_precision_holds_in_training_and_evaluation(precision, dtype):
    trainer, seen = (
        make_trainer(ppx.Handler(F.cross_entropy, precision=precision), evaluate=True),
        set(),
    )
    trainer.models["main"].register_forward_hook(
        lambda m, _, out: seen.add((m.training, out.dtype))
    )
    trainer.run(make_loader())
    assert seen == {(True, dtype), (False, dtype)}


def overflowing_run(out_dir, *extensions):
    def loss(output, target):
        overflow = trainer.iteration + 1 in (1, 5)
        return F.cross_entropy(output, target) * (1e30 if overflow else 0.01)

    handler = ppx.Handler(loss, precision="fp16")
    trainer = make_trainer(handler, max_iterations=8, out_dir=out_dir, extensions=extensions)
    scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizers["main"], 1, 0.9)
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    trainer.extend(ext.Checkpoint(), trigger=(1, "iteration"))
    trainer.run(make_loader())
    return trainer, scheduler


@pytest.mark.filterwarnings("error")
def test_skipped_updates_hold_the_scheduler_and_the_scaler_is_saved():
    straight, scheduler = overflowing_run("straight")
    assert (straight.iteration, scheduler.last_epoch) == (8, 6)
    with pytest.raises(Killed):
        overflowing_run("killed", kill_at(4))
    resumed, _ = overflowing_run("killed")
    assert resumed.state_dict()["scaler"]["main"]["scale"] == 2**14
    assert_same(weights(resumed), weights(straight))


def test_lbfgs_gets_its_closure():
    model, plain = linear(), linear()
    train(ppx.Handler(F.cross_entropy), model, [(X, Y)], torch.optim.LBFGS(model.parameters()))
    optimizer = torch.optim.LBFGS(plain.parameters())

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(plain(X), Y)
        loss.backward()
        return loss

    optimizer.step(closure)
    assert_same(model.state_dict(), plain.state_dict())


def two_players(batches, low_level=False, **options):
    seed()
    models = {"G": nn.Linear(4, 4), "D": nn.Linear(4, 1)}
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=0.1) for name, m in models.items()}
    G, D = models.values()
    losses = {
        "D": lambda x: 0.1 * (F.softplus(-D(x)) + F.softplus(D(G(x).detach()))).float().mean(),
        "G": lambda x: 0.1 * F.softplus(-D(G(x))).float().mean(),
    }

    def step(manager, batch):
        if not low_level:
            return {name: handler.update(name, losses[name]) for name in "DDG"}
        for name in "DDG":
            optimizers[name].zero_grad()
            with handler.autocast():
                loss = losses[name](batch)
            handler.backward(loss)
            handler.step(name)

    handler = ppx.Handler(step=step, clip_norm=0.05, **options)
    trainer = train(handler, models, batches, optimizers, extensions=[ext.LogReport()])
    return trainer.state_dict()["models"]


def test_a_step_function_keeps_accumulation_clipping_and_precision():
    joined = two_players([X])
    assert {"train/D", "train/G", "train/grad_norm/D", "train/grad_norm/G"} < set(read_log()[0])
    assert_same(two_players([X], low_level=True), joined)
    torch.testing.assert_close(two_players([X[:1], X[1:]], accumulate=2), joined)
    for low_level in (False, True):
        halved = two_players([X], low_level, precision="fp16")
        torch.testing.assert_close(halved, joined, atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match=r"handler\.update"):
        two_players([X, X], low_level=True, accumulate=2)


@pytest.mark.parametrize("child", [False, True])
def test_the_toolkit_causes_no_graph_break_or_recompilation(child):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model = Spread()
    if child:
        model.layer = torch.compile(model.layer, backend=backend, fullgraph=True)
    else:
        model = torch.compile(model, backend=backend, fullgraph=True)
    handler = ppx.Handler(accumulate=2, clip_norm=1)
    evaluator = ppx.Evaluator(handler, model, loader=[(X, Y)] * 2)
    stock = [ext.LogReport(), ext.Checkpoint(), ext.ProgressBar()]
    trainer = train(
        handler, model, [(X, Y)] * 4, evaluator=evaluator, max_epochs=3, extensions=stock
    )
    assert len(graphs) == 2  # One with gradients, and one without.
    assert list(weights(trainer)) == ["layer.weight", "layer.bias"]
    assert {"main/size", "val/main/size"} < set(read_log()[-1])


def test_a_report_with_its_own_count_keeps_it_over_micro_batches():
    def loss(output, target):
        ppx.report({"hit": (float(len(target) == 1), 49 if len(target) == 1 else 1)})
        return F.cross_entropy(output, target)

    batches = [(X[:1], Y[:1])] * 2 + [(X, Y)] * 2
    train(ppx.Handler(loss, accumulate=2), linear(), batches, extensions=[ext.LogReport()])
    assert read_log()[0]["hit"] == 0.98


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_batch_with_no_items_changes_nothing(precision):
    model = linear()
    handler = ppx.Handler(F.cross_entropy, count=count_tokens, precision=precision)
    train(handler, model, [tokens(0)])
    assert_same(model.state_dict(), linear().state_dict())


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, inputs, target):
        return F.cross_entropy(self.layer(inputs), target)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("own_loss", [False, True])
def test_a_torchscript_model_trains_and_resumes(own_loss):
    for epochs in (1, 2):
        model = torch.jit.script(WithLoss() if own_loss else nn.Sequential(linear()))
        handler = ppx.Handler(None if own_loss else F.cross_entropy)
        train(handler, model, [(X, Y)], max_epochs=epochs, extensions=[ext.Checkpoint(), ext.EMA()])
    plain = linear()
    train(ppx.Handler(F.cross_entropy), plain, [(X, Y)], max_epochs=2)
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))


def test_a_batch_with_a_spare_field_is_explained():
    with pytest.raises(TypeError, match="such as an index"):
        train(ppx.Handler(F.cross_entropy), linear(), [(X, Y, torch.arange(6))])


def test_a_last_batch_of_one_sample_stays_a_list():
    class Reader(nn.Linear):
        def forward(self, texts):
            seen.append(texts)
            return super().forward(torch.ones(len(texts), 4))

    seen, samples = [], [("ab", 0), ("cd", 1), ("ef", 2)]
    train(ppx.Handler(F.cross_entropy), Reader(4, 3), torch.utils.data.DataLoader(samples, 2))
    assert list(map(list, seen)) == [["ab", "cd"], ["ef"]]


def test_the_target_tells_the_size_of_a_ragged_batch():
    words, offsets, target = torch.arange(9), torch.tensor([0, 7]), torch.zeros(2)
    handler = ppx.Handler(F.mse_loss)
    assert handler.count((words, offsets, target)) == 2
    assert handler.count({"words": words, "offsets": offsets, "y": target}) == 2


@pytest.mark.parametrize("on_class", [True, False])
def test_an_optimizers_own_zero_grad_is_called(on_class):
    class Keeping(torch.optim.SGD):
        def zero_grad(self):
            pass

    model = linear()
    optimizer = (Keeping if on_class else torch.optim.SGD)(model.parameters(), lr=0)
    if not on_class:
        optimizer.zero_grad = lambda: None
    train(ppx.Handler(F.cross_entropy), model, [(X, Y)] * 2, optimizer)
    assert_same(model.weight.grad, 2 * gradient_of())


def test_an_override_sees_the_outputs_and_the_skip_of_its_own_update():
    seen = []

    class Looking(ppx.Handler):
        def train_step(self, manager, batch):
            values = super().train_step(manager, batch)
            output, target, _ = manager.outputs
            seen.append((len(output) == len(target), target is batch[1], len(manager.skipped)))
            return values

    def loss_fn(output, target):
        return F.cross_entropy(output, target) * (float("inf") if len(seen) == 1 else 1e-3)

    make_trainer(Looking(loss_fn, precision="fp16"), max_iterations=3).run(make_loader())
    assert seen == [(True, True, 0), (True, True, 1), (True, True, 0)]
