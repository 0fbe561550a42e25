"""What two ranks run for test_ranks.py. In one process, each scenario gives its own reference."""

import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn import all_gather
from torch.utils.data import DataLoader, TensorDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.step import language
from tests.step.compiling import only_tracing
from tests.step.losses import FORMS, LOSSES, V, flat, handler_for, make_batches, make_model
from tests.step.test_experiment import WHOLE_BATCH, Tempered, regression
from tests.support import make_dataset

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DRAWS = range(60)


def draw(seed):
    """Return a loss, a way to reach it, a batch size, and the rows of one update."""
    rng = random.Random(seed)
    name, form = rng.choice(list(LOSSES)), rng.choice(FORMS)
    batch_size, accumulate, longest = rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 6])
    samples = rng.randint(2 * batch_size * (accumulate - 1) + 2, 2 * batch_size * accumulate)
    lengths = [6, *(rng.choice([6, rng.randint(0, longest)]) for _ in range(samples - 1))]
    (rows,) = make_batches([lengths], seed)
    rows[1][0] = torch.tensor([0, 1, 2, 3, 4, 2])  # No term is empty in the joined batch.
    order = torch.tensor(rng.sample(range(samples), samples))
    return name, form, batch_size, accumulate, tuple(part[order] for part in rows)


def run(handler, model, loader, out, lr=1.0, strategy="ddp", trained=None, ddp=None, **options):
    """Train for an epoch, and return the row of means and the weights."""
    trained = trained or model
    optimizer, row = torch.optim.SGD(trained.parameters(), lr=lr), {}
    options |= {"max_epochs": 1, "out_dir": out}
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
    trainer.extend(ext.Distribute(strategy, **(ddp or {})))
    window = trainer.manager.window("row")
    trainer.extend(lambda _: row.update(window.take()), trigger=(1, "epoch"))
    trainer.run(loader)
    state = [parameter.detach() for parameter in trained.parameters()]
    return row, [t.full_tensor() if hasattr(t, "full_tensor") else t for t in state]


def drawn(out, seed):
    """One update with a rate of 1, so the weights show its gradient."""
    name, form, batch_size, accumulate, rows = draw(seed)
    handler, model = handler_for(
        form, make_model(), LOSSES[name], accumulate=accumulate * 2 // SIZE
    )
    strategy = "fsdp" if seed % 6 == 0 and form != "step" else "ddp"
    return run(handler, model, DataLoader(TensorDataset(*rows), batch_size), out, 1, strategy)


def several_terms(out, accumulate):
    """The row joins three updates, whose two terms have counts out of proportion."""
    rows = make_batches([[1, 2, 1, 1, 6, 6, 5, 6, 2, 0, 3] * accumulate])[0]
    handler = ppx.Handler(LOSSES["auxiliary first"], accumulate=accumulate)
    return run(handler, make_model(), DataLoader(TensorDataset(*rows), 4 // SIZE), out)


def terms_that_ddp_copies(out):
    """While it looks for unused parameters, DDP returns a copy of the model's loss."""
    rows = make_batches([[1, 2, 1, 1, 6, 6, 5, 6, 2, 0, 3]])[0]
    handler, model = handler_for("model", make_model(), LOSSES["auxiliary first"])
    loader = DataLoader(TensorDataset(*rows), 4 // SIZE)
    return run(handler, model, loader, out, ddp={"find_unused_parameters": True})


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 3)


def ignored_labels(out):
    inputs, target = make_dataset(32).tensors
    target = target.masked_fill((torch.arange(32) * 7) % 10 < 6, -100)
    loader = DataLoader(TensorDataset(inputs, target), 8 // SIZE)
    return run(ppx.Handler(F.cross_entropy), linear(), loader, out)


def own_backward(out, kind, padded):
    """The last round has 3 samples on one rank and 2 on the other."""
    model, loss_fn = (make_model(), flat) if padded else (linear(), F.cross_entropy)
    rows = make_batches([[1, 6, 2, 5, 3, 6, 1, 1, 4, 2, 6]])[0]
    dataset = TensorDataset(*rows) if padded else make_dataset(11)
    loader, optimizer = DataLoader(dataset, 6 // SIZE), torch.optim.SGD(model.parameters(), lr=1)

    def step(manager, batch):
        optimizer.zero_grad()
        loss = loss_fn(model(batch[0]), batch[1]) + 0.01 * next(model.parameters()).square().sum()
        count = (batch[1] != -100).sum()
        if kind == "pieces":
            handler.backward(loss, count)
        else:
            ppx.weighted(manager, loss, count).backward()
        optimizer.step()

    handler = ppx.Handler(step=step) if kind == "pieces" else step
    if kind != "loop":
        return run(handler, model, loader, out)
    own_loop(step, model, optimizer, loader, out)
    return {}, list(model.state_dict().values())


def own_loop(step, model, optimizer, loader, out):
    manager = ppx.ExtensionsManager(model, optimizer, 1, out_dir=out, extensions=[ext.Distribute()])
    batches = manager.resumable(loader)
    while not manager.stop_trigger:
        for batch in batches:
            with manager.run_iteration():
                step(manager, batch)


def fillers(out, kind):
    """Rank 0 has one batch and rank 1 has three. Return what rank 0's BatchNorm has seen."""
    model = nn.Sequential(nn.BatchNorm1d(4), linear())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = list(DataLoader(make_dataset(16), 4))
    own = batches[1:] if RANK else batches[:1]

    def step(manager, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    if kind == "loop":
        own_loop(step, model, optimizer, own, out)
    else:
        run(step if kind == "function" else ppx.Handler(F.cross_entropy), model, own, out)
    return dict(model.named_buffers()), []


def evaluation(out, name):
    model, batches = make_model(), make_batches([[2, 1], [6, 6, 5], [3]])
    handler = ppx.Handler(LOSSES[name])
    evaluator = ppx.Evaluator(handler, model, loader=batches)
    return run(lambda manager, batch: None, model, range(2), out, evaluator=evaluator)


def of_several_buckets():
    embedding, _, _ = make_model()
    return nn.Sequential(embedding, nn.Linear(6, 520), nn.Linear(520, 520), nn.Linear(520, V))


def compiled(out, name, strategy="ddp", form="loss_fn", make=make_model, **options):
    """On two ranks it is compiled, and in one process it is not."""
    rows = make_batches([[1, 6, 2, 5, 3, 6, 1, 1, 4, 2, 6, 3] * 2])[0]
    options |= {"compile": SIZE > 1, "clip_norm": 0.5}
    handler, model = handler_for(form, make(), LOSSES[name], **options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        graphs = only_tracing(monkeypatch)
        loader = DataLoader(TensorDataset(*rows), 4 // SIZE)
        made = run(handler, model, loader, out, 1 if make is make_model else 0.01, strategy)
    assert SIZE == 1 or len(graphs) >= 1
    assert SIZE == 1 or make is make_model or len(graphs) == 2  # The passes, and the step.
    return made


def whole_batch(out, name, accumulate, samples=15, strategy="ddp"):
    """With 5 samples in batches of 2, a rank gets a filler."""
    model, (rows,) = regression([samples], 3)
    loss_fn = Tempered() if name == "tempered" else WHOLE_BATCH[name]
    size = 2 if samples == 5 else 8 // accumulate
    handler = ppx.Handler(loss_fn, accumulate=accumulate * 2 // SIZE)
    trained = nn.ModuleList([model, loss_fn] if name == "tempered" else [model])
    evaluator = ppx.Evaluator(handler, model, loader=DataLoader(TensorDataset(*rows), 4))
    loader = DataLoader(TensorDataset(*rows), size)
    loader = list(loader) if samples == 5 else loader
    return run(handler, model, loader, out, 1, strategy, trained, evaluator=evaluator)


def gathering(out):
    """The loss joins the ranks itself, so the Handler must not."""

    def loss_fn(output, target):
        if SIZE > 1:
            output, target = (torch.cat(all_gather(part)) for part in (output, target))
        return WHOLE_BATCH["InfoNCE"](output, target)

    model, (rows,) = regression([16], 3)
    return run(ppx.Handler(loss_fn), model, DataLoader(TensorDataset(*rows), 8 // SIZE), out)


def lora(out):
    return {}, language.fine_tune(language.gpt2(), language.SAMPLES[:12], 4 // SIZE, out)


LIKE_ONE_PROCESS = {
    "ignored labels": ignored_labels,
    **{f"several terms, {n}": partial(several_terms, accumulate=n) for n in (1, 2)},
    **{
        f"{name}, {n} pieces, {samples} samples, {strategy}": partial(
            whole_batch, name=name, accumulate=n, samples=samples, strategy=strategy
        )
        for name, n, samples, strategy in [
            *(("InfoNCE", 1, 15, "ddp"), ("Dice", 2, 15, "ddp"), ("Cox", 4, 15, "fsdp")),
            *(("tempered", 1, 15, "ddp"), ("tempered", 2, 5, "ddp"), ("RMSE", 1, 5, "fsdp")),
        ]
    },
    "terms that DDP copies": terms_that_ddp_copies,
    "a loss that gathers": gathering,
    "compiled": partial(compiled, name="lambda"),
    "compiled and accumulated": partial(compiled, name="masked mean", accumulate=2),
    "compiled in parts": partial(compiled, name="two entropies"),
    "compiled step function": partial(compiled, name="lambda", form="step"),
    "compiled over buckets": partial(compiled, name="lambda", make=of_several_buckets),
    "compiled and sharded": partial(compiled, name="lambda", strategy="fsdp"),
    **{
        f"{kind}, padded {padded}": partial(own_backward, kind=kind, padded=padded)
        for kind in ("function", "pieces", "loop")
        for padded in (False, True)
    },
    **{f"fillers, {k}": partial(fillers, kind=k) for k in ("handler", "function", "loop")},
    **{f"evaluation of {n}": partial(evaluation, name=n) for n in ("two entropies", "sum")},
}

if __name__ == "__main__":
    scenarios = LIKE_ONE_PROCESS | {"lora": lora} | {n: partial(drawn, seed=n) for n in DRAWS}
    results = {}
    for name, scenario in scenarios.items():
        print(name, flush=True)  # It tells which has failed.
        results[name] = scenario(f"out/{name}")
    torch.save(results, f"rank{RANK}.pt")
