"""A small and a medium model on a GPU, beside a hand-written loop and Lightning.

A host wait is a call that ``torch.cuda.set_sync_debug_mode`` flags.
"""

import time
import warnings
from functools import partial

import mlp
import torch
import torch.nn.functional as F
from measure import Row, interleave, micros, quiet, ratios, table
from torch import nn

MODELS = {"small": (64, 1, 32), "medium": (2048, 8, 512)}  # width, depth, batch size


def by_hand(data, folder, model, optimizer, scheduler):
    device = next(model.parameters()).device
    total = torch.zeros((), device=device)
    for _ in range(mlp.EPOCHS):
        for step, batch in enumerate(data, 1):
            inputs, target = (part.to(device, non_blocking=True) for part in batch)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), target)
            loss.backward()
            optimizer.step()
            scheduler.step()
            total += loss.detach()
            if step % 100 == 0:
                print(total.item() / 100)
                total.zero_()
        torch.save(
            [part.state_dict() for part in (model, optimizer, scheduler)], f"{folder}/last.pt"
        )


def train(contender, width, depth, data, folder):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(width, 10)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    torch.cuda.synchronize()
    start = time.perf_counter()
    contender(data, folder, model, optimizer, scheduler)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / (len(data) * mlp.EPOCHS)


def host_waits(run, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        run(folder)
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


def rows(rounds):
    if not torch.cuda.is_available():
        return
    lightning = partial(mlp.with_lightning, device="cuda")
    contenders = {"by hand": by_hand, "ppx_hooks": mlp.ours, "Lightning": lightning}
    for size, (width, depth, batch) in MODELS.items():
        inputs, target = torch.randn(batch, width), torch.randint(10, (batch,))
        data = [(inputs.pin_memory(), target.pin_memory())] * 500
        runs = {name: partial(train, run, width, depth, data) for name, run in contenders.items()}
        with quiet():
            times = interleave(runs, rounds)
            waits = interleave({name: partial(host_waits, run) for name, run in runs.items()}, 1)
        hand = times.pop("by hand")
        for name, own in times.items():
            detail = f"{micros(own)} and {micros(hand)} a step; "
            detail += f"{waits[name][0]} and {waits['by hand'][0]} host waits in 1,000 steps"
            yield Row(f"GPU, {size} model: {name} / by hand", ratios(own, hand), detail)


if __name__ == "__main__":
    print(table(rows(5)))
