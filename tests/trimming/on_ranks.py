"""Trimming on ranks whose batches differ in their lengths and their number."""

import functools

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.models import modules
from tests import ranks
from tests.trimming import parts

# The first rank's batch has one length and the second's many. The last batch has no partner.
LENGTHS = [20] * 6 + parts.LENGTHS[:6] + parts.LENGTHS[6:]


def scenario(make, task, collate, loss_fn, strategy, name, **options):
    """Return the weights, an evaluation and predictions, which must be those of plain ranks."""
    found = []
    for trim in (False, True):
        model, batches = make(), parts.batches_of(parts.rows_of(task, LENGTHS), 6, collate)
        handler = ppx.Handler(loss_fn, trim=trim)
        distribute = ext.Distribute(strategy, **options)
        trainer = parts.trainer_of(model, handler, out_dir=f"{name}{trim}", extensions=[distribute])
        trainer.run(DataLoader(batches, None))
        evaluator = ppx.Evaluator(handler, model)
        weights = {key: modules.joined(value) for key, value in model.state_dict().items()}
        loss = evaluator.run(batches, share=True)["val/loss"]
        predicted = evaluator.predict(batches)
        first = (
            predicted[0]
            if loss_fn
            else torch.stack([row[-1 if collate is LEFT else 0] for row in predicted.logits])
        )
        found.append({"weights": weights, "loss": loss, "first": first})
    verdicts = handler.state_dict()["trimming"]
    return {"plain": found[0], "trimmed": found[1], "verdicts": verdicts}


LEFT = functools.partial(parts.padded, side="left")
CAUSAL = functools.partial(scenario, parts.llama, "causal", parts.padded, None)
SCENARIOS = {
    "ddp": functools.partial(CAUSAL, "ddp"),
    "fsdp": functools.partial(CAUSAL, "fsdp", activation_checkpointing=True),
    "left": functools.partial(scenario, parts.gpt2, "causal", LEFT, None, "fsdp"),
    "contrastive": functools.partial(
        scenario, parts.Towers, "all", parts.pairs, parts.in_batch_negatives, "ddp"
    ),
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    ranks.run_scenarios(SCENARIOS)
