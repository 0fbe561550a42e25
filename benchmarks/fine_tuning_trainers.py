"""The trainers of the fine-tuning benchmark. Each makes `updates` updates of a `Task`.

All compute in float32 with fused AdamW, and clip the gradient's norm at 1.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import datasets
import lightning
import torch
import transformers as hf
import trl
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses
from torch.utils.data import DataLoader

import ppx_hooks as ppx

RATE = 5e-5


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, fused=True)


def first_rows(task, updates):
    return task.rows[: updates * task.batch_size * task.accumulate]


def loader_of(task, rows):
    return DataLoader(rows, task.batch_size, collate_fn=task.collate)


def ours(task, updates, folder, **options):
    handler = ppx.Handler(task.loss_fn, accumulate=task.accumulate, clip_norm=1.0, **options)
    trainer = ppx.Trainer(
        handler, models=task.model, optimizers=adam(task.model), max_epochs=1, out_dir=folder
    )
    trainer.run(loader_of(task, first_rows(task, updates)))


def arguments(task, updates, folder):
    """The rows are shuffled already, so reading them in order gives all the same updates."""
    return {
        "output_dir": folder,
        "max_steps": updates,
        "per_device_train_batch_size": task.batch_size,
        "gradient_accumulation_steps": task.accumulate,
        "learning_rate": RATE,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
    }


def rows_for(task, updates, options):
    """Grouping by length needs the whole set to choose from. It starts with the longest rows."""
    is_grouped = options.get("train_sampling_strategy") == "group_by_length"
    return task.rows if is_grouped else first_rows(task, updates)


def hugging_face(task, updates, folder, **options):
    args = hf.TrainingArguments(**arguments(task, updates, folder) | options)
    rows = rows_for(task, updates, options)
    hf.Trainer(task.model, args, task.collate, rows).train()


def sft(task, updates, folder, **options):
    args = trl.SFTConfig(**arguments(task, updates, folder) | options)
    rows = datasets.Dataset.from_list(rows_for(task, updates, options))
    trl.SFTTrainer(task.model, args, train_dataset=rows, processing_class=task.tokenizer).train()


def sentence_transformer(task, updates, folder, loss=losses.MultipleNegativesRankingLoss):
    encoder, rows = task.model.encoder, datasets.Dataset.from_list(first_rows(task, updates))
    args = SentenceTransformerTrainingArguments(**arguments(task, updates, folder))
    SentenceTransformerTrainer(encoder, args, rows, loss=loss(encoder)).train()


class Module(lightning.LightningModule):
    def __init__(self, task):
        super().__init__()
        self.model, self.loss_fn = task.model.train(), task.loss_fn

    def training_step(self, batch):
        if self.loss_fn is None:
            return self.model(**batch).loss
        return self.loss_fn(self.model(**batch[0]), batch[1])

    def configure_optimizers(self):
        return adam(self.model)


def bucketed(task, updates):
    """Return batches from all over the sorted set. The first update, not timed, has the longest."""
    rows = sorted(task.rows, key=lambda row: -len(row.get("input_ids") or row["document"]))
    size, timed = task.batch_size, (updates - 1) * task.accumulate
    starts = [size * number for number in range(task.accumulate)]
    starts += [len(rows) * (2 * number + 1) // (2 * timed) for number in range(timed)]
    return list(itertools.chain.from_iterable(rows[start : start + size] for start in starts))


def with_lightning(task, updates, folder, choose=first_rows):
    trainer = lightning.Trainer(
        max_epochs=1,
        accumulate_grad_batches=task.accumulate,
        gradient_clip_val=1.0,
        enable_checkpointing=False,
        default_root_dir=folder,
        accelerator="cpu",
    )
    trainer.fit(Module(task), loader_of(task, choose(task, updates)))


class SetUp(NamedTuple):
    """A trainer with its options.

    Attributes:
        kind: "ours", "defaults", "tuned", or "sorted" if it changes which samples share an update.
    """

    name: str
    kind: str
    train: Callable
    tasks: tuple


CAUSAL = ("causal", "llama")
OWN_LOSS = (*CAUSAL, "masked", "classifier", "t5")
ALL = (*OWN_LOSS, "embedding")
_cached = functools.partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=4)


def _with(train, **options):
    return functools.partial(train, **options)


SET_UPS = [
    SetUp("ppx_hooks, trim", "ours", _with(ours, trim=True), ALL),
    SetUp("Trainer", "defaults", hugging_face, OWN_LOSS),
    SetUp(
        "Trainer, batch_rebalance",
        "tuned",
        _with(hugging_face, train_sampling_strategy="batch_rebalance"),
        OWN_LOSS,
    ),
    SetUp(
        "Trainer, group_by_length",
        "sorted",
        _with(hugging_face, train_sampling_strategy="group_by_length"),
        OWN_LOSS,
    ),
    SetUp("TRL", "defaults", sft, CAUSAL),
    SetUp(
        "TRL, padding_free, no checkpointing",
        "tuned",
        _with(sft, padding_free=True, gradient_checkpointing=False, max_length=None),
        CAUSAL,
    ),
    SetUp("sentence-transformers", "defaults", sentence_transformer, ("embedding",)),
    SetUp(
        "sentence-transformers, cached loss",
        "tuned",
        _with(sentence_transformer, loss=_cached),
        ("embedding",),
    ),
    SetUp("Lightning", "defaults", with_lightning, ALL),
    SetUp("Lightning, own length buckets", "sorted", _with(with_lightning, choose=bucketed), ALL),
]
