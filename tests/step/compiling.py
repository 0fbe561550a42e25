"""A run that is made with and without the compiler, and a way to leave out Inductor's C++."""

import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.step.losses import make_batches
from tests.support import make_loader, read_log, seed

BATCHES = list(make_loader(24, 4))


def only_tracing(monkeypatch):
    """Run the traced graphs as they are, and list them. They hold all that the toolkit adds.

    It shares the test's `monkeypatch`, so that later patches are undone in the right order.
    """
    from ppx_hooks._support.internals import compiler

    graphs = []

    def whole(graph, fakes):
        graphs.append(graph)
        return torch.no_grad()(graph.forward)

    def passes(graph, examples):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(compiler, "compile_graph", whole)
    monkeypatch.setattr(compiler, "compile_passes", passes)
    return graphs


def varying_batches():
    batches = make_batches([[6, 2, 5, 3][: 2 + n % 3] for n in range(18)])
    return [tuple(part[:, : 2 + n % 5].clone() for part in pair) for n, pair in enumerate(batches)]


def small_model():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def train(
    compiles,
    make_model=small_model,
    make_optimizer=adamw,
    loss_fn=F.cross_entropy,
    batches=BATCHES,
    add=lambda trainer: None,
    epochs=1,
    out_dir=None,
    **options,
):
    """Return everything that a run has made: weights, optimizer state, gradients and log."""
    seed()
    model, out_dir = make_model(), out_dir or f"compiled-{compiles}"
    handler = ppx.Handler(loss_fn, compile=compiles, **options)
    trainer = ppx.Trainer(
        handler, models=model, optimizers=make_optimizer(model), max_epochs=epochs, out_dir=out_dir
    )
    trainer.extend(ext.LogReport(), trigger=(2, "iteration"))
    add(trainer)
    trainer.run(batches)
    return {
        "weights": model.state_dict(),
        "state": [optimizer.state_dict()["state"] for optimizer in trainer.optimizers.values()],
        "gradients": [p.grad if p.grad is None else p.grad.to_dense() for p in model.parameters()],
        "log": read_log(f"{out_dir}/log.jsonl") if trainer.manager.ranks.is_main else [],
    }


def assert_like_eager(tolerance=1e-5, **options):
    found, expected = train(True, **options), train(False, **options)
    torch.testing.assert_close(found, expected, rtol=tolerance * 10, atol=tolerance)
    return found


def at(iteration, change):
    """Return an `add` that calls ``change(model, optimizer)`` after that iteration."""

    def call(manager):
        if manager.iteration == iteration:
            change(manager.models["main"], manager.optimizers["main"])

    return lambda trainer: trainer.extend(call)
