"""What it costs the host to find out what a loss is a mean over, beside a hand-written loop."""

import functools
import time

import models
import torch
import torch.nn.functional as F
import transformers
from measure import Row, interleave, millis, quiet, ratios, table

import ppx_hooks as ppx

UPDATES = 3


@functools.cache
def mixtral():
    sizes = {key: getattr(models.llama().config, key) for key in models.SIZES}
    experts = {"num_local_experts": 4, "num_key_value_heads": 2, "output_router_logits": True}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**sizes, **experts, use_cache=False)
    )


def own_loss(model, batch):
    return model(**batch).loss


def with_z_loss(model, batch):
    output = model(**batch)
    return output.loss + 1e-4 * output.logits.logsumexp(-1).square().mean()


def dpo(model, batch):
    def log_probabilities():
        logits = model(batch["input_ids"]).logits[:, :-1].transpose(1, 2)
        return -F.cross_entropy(logits, batch["labels"][:, 1:], reduction="none").sum(1)

    with torch.no_grad():
        reference = log_probabilities()
    chosen, rejected = (log_probabilities() - reference).view(-1, 2).unbind(1)
    margin = 0.1 * (chosen - rejected)
    return {"loss": -F.logsigmoid(margin).mean(), "margin": margin.mean()}


def padded(count):
    batches = [models.text() for _ in range(count)]
    for number, batch in enumerate(batches):
        batch["labels"][0, -1 - number % 5 :] = -100
    return batches


def training(work, model, loss_of, accumulate=1, is_step=False):
    """Time the updates after the first, which has the experiment. That is timed on its own."""
    batches, optimizer = padded(accumulate * (UPDATES + 1)), models.adamw(model.train())

    def step(_, *window):
        optimizer.zero_grad()
        for batch in window:
            loss = loss_of(model, batch)
            loss = loss["loss"] if isinstance(loss, dict) else loss
            (loss / len(window)).backward()
        optimizer.step()
        return {"loss": loss}

    def by_hand(_):
        start = time.process_time()
        for first in range(accumulate, len(batches), accumulate):
            step(None, *batches[first : first + accumulate])["loss"].item()
        return (time.process_time() - start) / UPDATES

    def ours(folder):
        handler = step if is_step else ppx.Handler(compute_loss=loss_of, accumulate=accumulate)
        times, options = [time.process_time()], {"max_epochs": 1, "out_dir": folder}
        trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
        trainer.extend(lambda _: times.append(time.process_time()))
        trainer.run(batches)
        firsts.append(times[1] - times[0])
        return (times[-1] - times[1]) / UPDATES

    firsts = []
    found = interleave({"ours": ours, "by hand": by_hand}, 7)
    detail = f"{millis(found['by hand'])} by hand; the first update takes {millis(firsts)}"
    return Row(work, ratios(*found.values()), detail, at_most=1.1)


def evaluation(work, model, make, metrics=None, **options):
    batches = [make() for _ in range(30)]
    evaluator = ppx.Evaluator(ppx.Handler(**options), model, metrics=metrics)

    @torch.no_grad()
    def by_hand():
        model.eval()
        for batch in batches:
            output = model(**batch)
            output.loss.item()
            if metrics:
                (output.logits.argmax(-1) == batch["labels"]).sum().item()

    def timed(function, _):
        start = time.process_time()
        function()
        return time.process_time() - start

    ways = {"ours": lambda: evaluator.run(batches), "by hand": by_hand}
    found = interleave({name: functools.partial(timed, way) for name, way in ways.items()}, 7)
    return Row(work, ratios(*found.values()), f"{millis(found['by hand'])} by hand", at_most=1.1)


def rows():
    llama, accuracy = models.llama(), {"accuracy": ppx.metrics.accuracy}
    yield evaluation("Evaluating a Llama", llama, models.text)
    yield evaluation("Evaluating a BERT", models.bert(), models.sentences)
    count = {"count": lambda batch: (batch["labels"][:, 1:] != -100).sum()}
    yield evaluation("The Llama with `count=` and accuracy", llama, models.text, accuracy, **count)
    yield training("A plain step function", llama, own_loss, is_step=True)
    yield training("Mixtral with its auxiliary loss", mixtral(), own_loss)
    yield training("The same with `accumulate=4`", mixtral(), own_loss, 4)
    yield training("Cross-entropy plus z-loss, `accumulate=4`", llama, with_z_loss, 4)
    yield training("DPO that returns a dict", llama, dpo)


if __name__ == "__main__":
    with quiet():
        found = list(rows())
    print(table(found))
