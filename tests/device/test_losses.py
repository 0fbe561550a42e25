"""A count stays on the device, so no code on the host knows that a mean is over nothing."""

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.device import DEVICE, Waits
from tests.step.losses import (
    LOSSES,
    PAD,
    flat,
    handler_for,
    joined,
    kept,
    make_batches,
    make_model,
    squares,
)
from tests.support import read_log

masked = LOSSES["masked squares"]
EMPTY_MEANS = {
    "a quotient": masked,
    "a product": lambda o, t: (squares(o, t) * kept(t)).sum() * (1 / kept(t).sum()),
    "declared": lambda o, t: (masked(o, t) * 2, kept(t).sum()),
    "in a stack": lambda o, t: torch.stack([masked(o, t), o.square().mean()]).sum(),
}


@pytest.mark.parametrize("loss_fn", EMPTY_MEANS.values(), ids=EMPTY_MEANS)
def test_a_micro_batch_without_labels_adds_no_nan(loss_fn):
    model, batches = make_model(), make_batches([[2, 1], [0, 0], [6, 6, 5]])
    optimizer, handler = torch.optim.SGD(model.parameters(), 0), ppx.Handler(loss_fn, accumulate=3)
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=2, device=DEVICE)
    trainer.run(batches)
    found = [parameter.grad.cpu() for parameter in model.parameters()]
    torch.testing.assert_close(found, joined(loss_fn, batches)[1])


def by_target(output, target):
    return target[:, 0] < 5


def by_output(output, target):
    return output[:, 0].abs() < 5


def by_writing(output, target):
    return torch.ones_like(target[:, 0]).masked_fill_(target[:, 0] > 5, 0)


def on_device(handler, model, batches, *extensions):
    optimizer, waits = torch.optim.SGD(model.parameters(), 0), Waits()
    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=optimizer,
        max_epochs=1,
        extensions=extensions,
        device=DEVICE,
    )
    found = waits.between(trainer, 2, 4)
    trainer.run(batches)
    return [parameter.grad.cpu() for parameter in model.parameters()], found


@pytest.mark.parametrize("form", ["loss_fn", "model", "step"])
@pytest.mark.parametrize("choose", [by_target, by_output, by_writing])
def test_a_count_that_has_matched_a_formula_by_chance_is_still_exact(choose, form):
    def loss_fn(output, target):
        chosen = choose(output, target)
        return F.mse_loss(output, target) + (output[:, 1].abs() * chosen).sum() / chosen.sum()

    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    batches = [(torch.randn(4, 3), torch.randn(4, 2)) for _ in range(8)]
    for part in batches[-1]:  # Only the last update has rows that are not chosen.
        part[1:] = 1000 if part.shape[1] == 3 else 6
    _, expected = joined(loss_fn, batches[-2:], model)
    gradients, waits = on_device(*handler_for(form, model, loss_fn, accumulate=2), batches)
    torch.testing.assert_close(gradients, expected)
    assert not waits


def test_counts_that_the_batch_shows_need_no_second_forward_pass():
    def loss_fn(scores, target):
        penalty = (scores[..., 0].square() * kept(target)).sum() / kept(target).sum().clamp(min=1)
        return LOSSES["auxiliary"](scores, target.to(scores.device)) + penalty

    model, calls = make_model(), []
    model.register_forward_hook(lambda *_: calls.append(None))
    batches = make_batches([[2, 1], [6, 6, 5], [3, 4], [1, 6, 2]] * 2)
    _, expected = joined(loss_fn, batches[-2:])
    forget = ppx.make_extension((1, "iteration"))(lambda run: run.iteration > 2 or calls.clear())
    gradients, waits = on_device(ppx.Handler(loss_fn, accumulate=2), model, batches, forget)
    torch.testing.assert_close(gradients, expected)
    assert len(calls) == 4 and not waits


def test_a_count_that_is_drawn_is_not_drawn_again_on_the_host():
    def loss_fn(output, target):
        chosen = torch.rand_like(target) < 2
        return F.mse_loss(output, target) + (output * chosen).sum() / chosen.sum()

    def state_after(loss_fn):
        torch.manual_seed(0)
        batches = [(torch.randn(4, 3), torch.randn(4, 2)) for _ in range(8)]
        on_device(ppx.Handler(loss_fn, accumulate=2), torch.nn.Linear(3, 2), batches)
        return torch.get_rng_state()

    assert torch.equal(state_after(loss_fn), state_after(F.mse_loss))


def test_labels_that_an_extension_hides_on_the_device_do_not_count():
    class Hide(ppx.Extension):
        def before_train_iter(self, manager):
            if manager.iteration == 3:
                manager.batch[1][:, 1:] = PAD

    batches = make_batches([[2, 1], [6, 6, 5], [3, 4], [1, 6, 2]] * 2)
    handler = ppx.Handler(LOSSES["auxiliary"], accumulate=2)
    gradients, _ = on_device(handler, make_model(), batches, Hide())
    batches[-1][1][:, 1:] = PAD
    torch.testing.assert_close(gradients, joined(LOSSES["auxiliary"], batches[-2:])[1])


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda loss: loss.detach().cpu()])
def test_a_loss_that_a_step_has_read_is_weighted_by_its_count_under_any_name(read):
    def step(manager, batch):
        return {"error": read(handler.update("main", lambda b: flat(model(b[0]), b[1])))}

    model, batches = make_model(), make_batches([[2, 1], [6, 6, 5]])
    handler = ppx.Handler(step=step)
    on_device(handler, model, batches, ext.LogReport())
    assert read_log()[0]["train/error"] == pytest.approx(joined(flat, batches)[0])


def test_a_step_that_returns_another_number_does_not_wait():
    def step(manager, batch):
        handler.update("main", lambda b: flat(model(b[0]), b[1]))
        return {"loss_scale": 2.0}

    model, handler = make_model(), ppx.Handler(step=step)
    assert not on_device(handler, model, make_batches([[2, 1]] * 4))[1]
