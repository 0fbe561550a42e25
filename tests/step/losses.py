"""Many ways to write a loss over padded rows, and what one joined batch makes of each."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ppx_hooks as ppx

V, PAD = 5, -100
WEIGHT = torch.tensor([0.2, 1.0, 7.0, 1.0, 0.5])


def flat(scores, target, **options):
    return F.cross_entropy(scores.reshape(-1, V), target.reshape(-1), **options)


def each(scores, target):
    return F.cross_entropy(scores.transpose(1, 2), target, reduction="none")


def kept(target):
    return target != PAD


def squares(scores, target):
    return (scores[..., 0] - target.clamp(min=0)).square()


class Subclass(nn.CrossEntropyLoss):
    def forward(self, scores, target):
        return super().forward(scores.flatten(0, 1), target.flatten())


def in_place(scores, target):
    loss = flat(scores, target) * 1
    loss += 0.3 * scores[:, 0].square().mean()
    loss /= 2
    return loss


def soft(scores, target):
    return F.cross_entropy(scores[kept(target)], F.one_hot(target[kept(target)], V) * 0.9 + 0.02)


def even_classes(target):
    return target.masked_fill(target % 2 == 1, PAD)


def sometimes(scores, target):
    loss = flat(scores, target)
    if (target == 3).any():
        loss = loss + flat(scores, target.masked_fill(target != 3, PAD))
    return loss


def per_sample(scores, target):
    losses = [F.cross_entropy(s, t.clamp(min=0)) for s, t in zip(scores, target, strict=True)]
    return torch.stack(losses).mean()


def chunked(scores, target):
    pairs = zip(scores.chunk(2, 1), target.chunk(2, 1), strict=True)
    return sum(flat(*pair, reduction="sum") for pair in pairs) / kept(target).sum()


def two_tasks(scores, target):
    return [flat(scores, target), scores.square().mean()]


def learned_weights(scores, target):
    spread = torch.tensor([0.3, -0.2], requires_grad=True)
    return (torch.stack(two_tasks(scores, target)) * (-spread).exp() + spread).sum()


def filled_in(scores, target):
    losses = torch.zeros(3)
    losses[0], losses[2] = two_tasks(scores, target)
    losses[0] *= 2
    losses[1] += scores.abs().mean()
    losses[1] *= 0.5
    losses[1] += scores[:, 0].abs().mean()
    return losses.sum()


def of_one_element(scores, target):
    first, second = torch.zeros(1), torch.zeros(1)
    first += flat(scores, target)
    second += scores.square().mean()
    return torch.cat([first, second]).sum()


def normalised_mask(scores, target):
    mask = kept(target).float()
    mask /= mask.mean()
    errors = squares(scores, target) * mask
    return torch.where(errors.isnan(), torch.zeros_like(errors), errors).mean()


def weighted_chunks(scores, target):
    pairs, total = zip(scores.chunk(2, 1), target.chunk(2, 1), strict=True), kept(target).sum()
    parts = [flat(s, t) * kept(t).sum() / total for s, t in pairs if kept(t).any()]
    return sum(parts) if parts else flat(scores, target)


def sum_for_each_sample(scores, target):
    pairs = zip(scores, target, strict=True)
    return torch.stack([F.cross_entropy(s, t, reduction="sum") for s, t in pairs]).mean()


LOSSES = {
    "lambda": lambda o, t: flat(o, t),
    "subclass": Subclass(),
    "built each time": lambda o, t: nn.CrossEntropyLoss(WEIGHT, reduction="mean")(o.mT, t),
    "scaled": lambda o, t: flat(o, t) * 0.3 / 2,
    "smoothed": lambda o, t: flat(o, t, label_smoothing=0.1),
    "weighted": lambda o, t: flat(o, t, weight=WEIGHT),
    "weighted and smoothed": Subclass(WEIGHT, label_smoothing=0.2),
    "own ignore_index": lambda o, t: flat(o, t.clamp(min=0), ignore_index=0),
    "nll": lambda o, t: F.nll_loss(o.log_softmax(2).transpose(1, 2), t),
    "shifted": lambda o, t: flat(o[:, :-1], t[:, 1:]),
    "soft": soft,
    "sum": lambda o, t: flat(o, t, reduction="sum"),
    "own sum": lambda o, t: (squares(o, t) * kept(t)).sum() * 0.1,
    "sum over tokens": lambda o, t: flat(o, t, reduction="sum") / kept(t).sum(),
    "sum over a number": lambda o, t: flat(o, t, reduction="sum") / max(int(kept(t).sum()), 1),
    "sum over samples": lambda o, t: flat(o, t, reduction="sum") / len(t),
    "sum times a share": lambda o, t: each(o, t).sum() * (1 / len(t)),
    "masked mean": lambda o, t: (each(o, t) * kept(t)).sum() / kept(t).float().sum(),
    "clamped": lambda o, t: each(o, t).sum() / kept(t).sum().clamp(min=1),
    "epsilon": lambda o, t: torch.sum(each(o, t)) / (kept(t).sum() + 1e-8),
    "selected": lambda o, t: each(o, t)[kept(t)].mean(),
    "mean with padding": lambda o, t: each(o, t).mean(),
    "mean, then sum": lambda o, t: squares(o, t).mean(0).sum(),
    "divided, then summed": lambda o, t: (each(o, t) / kept(t).sum().clamp(min=1)).sum(),
    "times an inverse": lambda o, t: each(o, t).sum() * (1 / kept(t).sum()),
    "mean over a mean": lambda o, t: each(o, t).mean() / kept(t).float().mean(),
    "nanmean": lambda o, t: each(o, t).masked_fill(~kept(t), torch.nan).nanmean(),
    "einsum": lambda o, t: torch.einsum("bt,bt", squares(o, t), kept(t).float()) / kept(t).sum(),
    "norm": lambda o, t: (o[..., 0] * kept(t)).norm() ** 2 / kept(t).count_nonzero(),
    "sums in turn": lambda o, t: each(o, t).sum(0).sum(),
    "masked squares": lambda o, t: (squares(o, t) * kept(t)).sum() / kept(t).sum(),
    "mse": lambda o, t: F.mse_loss(o[..., 0][kept(t)], t[kept(t)].float()),
    "kl": lambda o, t: F.kl_div(o.log_softmax(2), torch.full_like(o, 0.2), reduction="batchmean"),
    "auxiliary": lambda o, t: flat(o, t) + 0.1 * o.square().mean(),
    "auxiliary first": lambda o, t: o.square().mean() + flat(o, t),
    "two entropies": lambda o, t: flat(o, t) - 0.5 * flat(o.flip(2), even_classes(t)),
    "heads in a loop": lambda o, t: sum(flat(o, each) for each in (t, even_classes(t))) / 2,
    "mean and sum": lambda o, t: flat(o, t) + 0.01 * o.square().sum(),
    "in place": in_place,
    "stacked": lambda o, t: torch.stack(two_tasks(o, t)) @ torch.tensor([1.0, 0.3]),
    "learned weights": learned_weights,
    "filled in": filled_in,
    "of one element": of_one_element,
    "normalised mask": normalised_mask,
    "weighted chunks": weighted_chunks,
    "sum for each sample": sum_for_each_sample,
    "in bits": lambda o, t: flat(o, t, reduction="sum") / 0.693 / kept(t).sum(),
    "sometimes": sometimes,
    "chunked": chunked,
    "declared": lambda o, t: (each(o, t).sum() / kept(t).sum(), kept(t).sum()),
    "declared by key": lambda o, t: {"loss": flat(o, t), "count": int(kept(t).sum())},
    "checkpointed": lambda o, t: checkpoint(flat, o, t, use_reentrant=False),
}


def value_of(result):
    if isinstance(result, dict):
        return result["loss"]
    return result[0] if isinstance(result, tuple) else result


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(V, 6), nn.Tanh(), nn.Linear(6, V))


class WithLoss(nn.Module):
    def __init__(self, model, loss_fn):
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, inputs, target):
        return self.loss_fn(self.model(inputs), target)


def handler_for(form, model, loss_fn, **options):
    """Return a handler that reaches the loss in one of a script's ways, and its model."""

    class Forward(ppx.Handler):
        def forward(self, model, batch):
            output = model(batch[0])
            loss = loss_fn(output, batch[1])
            return ppx.Outputs(
                output, batch[1], (loss["loss"], loss["count"]) if type(loss) is dict else loss
            )

    def compute_loss(given, batch):
        assert given is model  # It is not DDP's wrapper, which lacks the model's attributes.
        return loss_fn(given(batch[0]), batch[1])

    def step(manager, batch):
        return {"loss": handler.update("main", lambda b: loss_fn(model(b[0]), b[1]))}

    if form == "model":
        return ppx.Handler(**options), WithLoss(model, loss_fn)
    if form == "compute_loss":
        return ppx.Handler(compute_loss=compute_loss, **options), model
    if form == "forward":
        return Forward(**options), model
    handler = ppx.Handler(loss_fn, step=step if form == "step" else None, **options)
    return handler, model


FORMS = ["loss_fn", "model", "compute_loss", "forward", "step"]


def make_batches(lengths, seed=0):
    """Return a batch for each list of row lengths. All rows are padded to 6."""
    generator, batches = torch.Generator().manual_seed(seed), []
    for rows in lengths:
        inputs, target = torch.randint(V, (2, len(rows), 6), generator=generator)
        batches.append(
            (inputs, target.masked_fill(torch.arange(6) >= torch.tensor(rows)[:, None], PAD))
        )
    return batches


def joined(loss_fn, batches, model=None):
    """Return the loss and the gradients of the joined batch."""
    model = model or make_model()
    inputs, target = map(torch.cat, zip(*batches, strict=True))
    loss = value_of(loss_fn(model(inputs), target))
    return loss.item(), list(torch.autograd.grad(loss, list(model.parameters())))
