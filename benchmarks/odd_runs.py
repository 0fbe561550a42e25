"""Healthy runs whose losses look like trouble. Each function builds one, after the seed is set."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))
IMAGES = IMAGES.float() / 16


@dataclasses.dataclass
class Job:
    """What a Trainer needs. `error` measures the trained models, and lower is better."""

    handler: Any
    models: Any
    optimizers: Any
    data: Any
    error: Callable[[], Any]
    epochs: int = 1
    schedulers: tuple = ()


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def adam(model, lr=1e-2):
    return torch.optim.Adam(model.parameters(), lr)


def digits(count, classes=range(10)):
    rows = torch.isin(LABELS, torch.tensor(classes)).nonzero()[:, 0]
    return [(IMAGES[some], LABELS[some]) for some in rows[torch.randint(len(rows), (count, 32))]]


def classifier(data, epochs=1, lr=1e-2):
    model = mlp(64, 10)
    error = lambda: (model(IMAGES).argmax(1) != LABELS).float().mean()  # noqa: E731
    return Job(ppx.Handler(F.cross_entropy), model, adam(model, lr), data, error, epochs)


def regressor(data, epochs=1, lr=1e-3):
    model = mlp(8, 1)
    error = lambda: sum(F.l1_loss(model(x), y) for x, y in data) / len(data)  # noqa: E731
    return Job(ppx.Handler(F.mse_loss), model, adam(model, lr), data, error, epochs)


def sorted_by_class():
    return classifier([batch for n in range(10) for batch in digits(20, [n])], 4, 1e-3)


def one_class_at_the_end():
    return classifier(digits(194, range(9)) + digits(6, [9]), 4)


def generator_with_noisier_labels():
    def noisy(inputs, labels):
        return inputs, torch.where(torch.rand(32) < 0.5, torch.randint(10, (32,)), labels)

    batches = digits(900) + [noisy(*batch) for batch in digits(100)]
    return classifier(batch for batch in batches)


def series_of_many_scales():
    scales = (1.2 * torch.randn(30)).exp().repeat_interleave(20)
    inputs = [scale * (1 + 0.3 * torch.randn(32, 8)) for scale in scales]
    noise = [0.2 * scale * torch.randn(32, 1) for scale in scales]
    return regressor([(x, x.mean(1, True) + e) for x, e in zip(inputs, noise, strict=True)], 2)


def seasons():
    """A relation that turns round once a year, and a short, volatile peak season."""
    weights = torch.randn(2, 8, 1)

    def day(number):
        inputs, angle = torch.randn(32, 8), 2 * math.pi * number / 200
        targets = inputs @ (weights[0] + math.sin(angle) * weights[1])
        return inputs, targets + (4 if number % 200 > 180 else 0.1) * torch.randn(32, 1)

    return regressor(list(map(day, range(800))), lr=1e-2)


def heavy_tails():
    inputs, noise = torch.randn(800, 8, 8), torch.distributions.StudentT(1.5).sample((800, 8, 1))
    return regressor(list(zip(inputs, inputs.sum(2, True) + noise, strict=True)), lr=1e-2)


def tasks_in_turns():
    """Classification and a regression with a far larger loss share a body, 25 batches at a time."""
    model = mlp(64, 11)

    def loss(output, target):
        if target.is_floating_point():
            return F.mse_loss(output[:, 10], target)
        return F.cross_entropy(output[:, :10], target)

    data = [(x, 3.0 * y if n // 25 % 2 else y) for n, (x, y) in enumerate(digits(800))]
    error = lambda: loss(model(IMAGES), LABELS) + loss(model(IMAGES), 3.0 * LABELS)  # noqa: E731
    return Job(ppx.Handler(loss), model, adam(model), data, error)


def curriculum():
    return classifier([batch for n in range(2, 11, 2) for batch in digits(160, range(n))])


def warm_restarts():
    job = classifier(digits(800))
    job.optimizers = torch.optim.SGD(job.models.parameters(), 0.4, momentum=0.9)
    job.schedulers = (torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(job.optimizers, 200),)
    return job


def sparse_reward():
    """REINFORCE, where one action of a hundred is rewarded."""
    policy = mlp(4, 100)

    def loss(logits, _):
        choice = torch.distributions.Categorical(logits=logits)
        action = choice.sample()
        return -(choice.log_prob(action) * (action == 0) + 0.01 * choice.entropy()).mean()

    data = [(states, torch.zeros(4)) for states in torch.randn(800, 4, 4)]
    error = lambda: 1 - policy(data[0][0]).softmax(1)[:, 0].mean()  # noqa: E731
    return Job(ppx.Handler(loss), policy, adam(policy), data, error)


def q_learning():
    """A walk along 12 states with a reward at the end. Each new target makes the loss jump."""
    online, states = mlp(12, 2), torch.eye(12)
    target = copy.deepcopy(online).requires_grad_(False)

    def loss_of(batch):
        state, action = batch
        after = (state + 2 * action - 1).clamp(0, 11)
        worth = 10.0 * (after == 11) + 0.9 * target(states[after]).max(1).values
        return F.mse_loss(online(states[state]).gather(1, action[:, None])[:, 0], worth)

    def step(manager, batch):
        if manager.iteration % 50 == 0:
            target.load_state_dict(online.state_dict())
        return {"loss": handler.update("main", loss_of)}

    handler = ppx.Handler(step=step)
    data = list(zip(torch.randint(12, (800, 32)), torch.randint(2, (800, 32)), strict=True))
    error = lambda: (online(states).argmax(1) != 1).float().mean()  # noqa: E731
    return Job(handler, {"main": online, "target": target}, adam(online), data, error)


def ring(count):
    angles = torch.randint(8, (count, 32, 1)) * math.pi / 4
    return list(2 * torch.cat([angles.cos(), angles.sin()], 2) + 0.05 * torch.randn(count, 32, 2))


def gan():
    models = {"generator": mlp(4, 2), "critic": mlp(2, 1)}
    generator, critic = models.values()

    def step(manager, real):
        fake = generator(torch.randn(32, 4))  # Its graph is built outside the updates.
        told_apart = lambda b: F.softplus(-critic(b)) + F.softplus(critic(fake.detach()))  # noqa: E731
        first = handler.update("critic", lambda batch: told_apart(batch).mean())
        second = handler.update("generator", lambda _: F.softplus(-critic(fake)).mean())
        return {"critic_loss": first, "generator_loss": second}

    handler = ppx.Handler(step=step)
    error = lambda: (generator(torch.randn(512, 4)).norm(dim=1) - 2).abs().mean()  # noqa: E731
    return Job(handler, models, {n: adam(m) for n, m in models.items()}, ring(500), error)


def diffusion():
    """One level of noise for each batch, with a weight that makes some levels dominate."""
    model = mlp(3, 2)

    def loss(points, levels):
        noisy = points + levels * torch.randn_like(points)
        denoised = model(torch.cat([noisy / (1 + levels**2).sqrt(), levels.log()], 1))
        return ((1 + levels**-2) * (denoised - points).square()).mean()

    def step(manager, points):  # It makes its own backward pass.
        optimizer.zero_grad()
        (value := loss(points, (1.2 * torch.randn(()) - 1.2).exp().expand(32, 1))).backward()
        optimizer.step()
        return {"loss": value}

    optimizer, data = adam(model), ring(800)
    error = lambda: loss(torch.cat(data[:20]), torch.full((640, 1), 0.5))  # noqa: E731
    return Job(step, model, optimizer, data, error)


JOBS = {
    job.__name__: job
    for job in (
        *(sorted_by_class, one_class_at_the_end, generator_with_noisier_labels),
        *(series_of_many_scales, seasons, heavy_tails, tasks_in_turns, curriculum, warm_restarts),
        *(sparse_reward, q_learning, gan, diffusion),
    )
}


def train(name, seed, out_dir, *extensions):
    """Return the job after its training, and its trainer."""
    torch.manual_seed(seed)
    job = JOBS[name]()
    options = {"models": job.models, "optimizers": job.optimizers, "max_epochs": job.epochs}
    trainer = ppx.Trainer(job.handler, out_dir=out_dir, extensions=extensions, **options)
    for scheduler in job.schedulers:
        trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    trainer.run(job.data)
    return job, trainer
