"""The `train` functions of three examples, written for Lightning, and the lines that each takes.

Without arguments it counts. With an example's name and its arguments, it runs this version:

    python benchmarks/lightning_examples.py lora --quick
"""

import importlib
import inspect
import sys
from pathlib import Path

import lightning
import optuna
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from common import warm_up_then_decay
from digits import digits_loaders


def lora(args, model, train_loader, val_loader):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()
            self.register_buffer("tokens", torch.tensor(0))

        def training_step(self, batch):
            self.tokens += (batch["labels"][:, 1:] >= 0).sum()
            self.trainer.should_stop = bool(self.tokens >= args.tokens)
            loss = self.model(**batch).loss
            self.log_dict({"train/loss": loss, "tokens": self.tokens.float()})
            return loss

        def validation_step(self, batch):
            count = int((batch["labels"][:, 1:] >= 0).sum())
            self.log("val/loss", self.model(**batch).loss, batch_size=count)

        def on_validation_epoch_end(self):
            self.log("val/perplexity", self.trainer.callback_metrics["val/loss"].exp())

        def configure_optimizers(self):
            adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr)
            return [adam], [
                {"scheduler": warm_up_then_decay(adam, args.tokens), "interval": "step"}
            ]

        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(min(int(self.tokens), args.tokens))

    module, best = Module(), ModelCheckpoint(args.out, monitor="val/loss", save_last=True)
    trainer = lightning.Trainer(
        max_epochs=-1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        val_check_interval=args.every // (args.batch_size * args.context),
        accelerator=args.device,
        logger=CSVLogger(args.out),
        callbacks=[best, LearningRateMonitor()],
    )
    trainer.fit(module, train_loader, val_loader, ckpt_path="last")
    module.load_state_dict(torch.load(best.best_model_path)["state_dict"])
    model.save_pretrained(args.out / "adapter")


def translation(args, model, task):
    def in_order(texts, dataset):
        parts = [texts]
        if dist.is_initialized():
            dist.all_gather_object(parts := [None] * dist.get_world_size(), texts)
        return [parts[n % len(parts)][n // len(parts)] for n in range(len(dataset))]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.texts = model.train(), []

        def training_step(self, batch):
            self.log("train/loss", loss := self.model(**batch).loss)
            return loss

        def validation_step(self, batch):
            count = int((batch["labels"] >= 0).sum())
            self.log("val/loss", self.model(**batch).loss, batch_size=count, sync_dist=True)
            self.texts += task.translate(self.model, batch)

        def on_validation_epoch_end(self):
            self.log("val/bleu", task.bleu(in_order(self.texts, task.val.dataset)))
            self.texts.clear()

        def predict_step(self, batch):
            return task.translate(self.model, batch)

        def configure_optimizers(self):
            adam = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
            scheduler = warm_up_then_decay(adam, self.trainer.estimated_stepping_batches)
            return [adam], [{"scheduler": scheduler, "interval": "step"}]

    best = ModelCheckpoint(args.out, monitor="val/bleu", mode="max", save_last=True)
    trainer = lightning.Trainer(
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        num_sanity_val_steps=-1,
        accelerator=args.device,
        logger=CSVLogger(args.out),
        callbacks=[best, LearningRateMonitor()],
    )
    trainer.fit(Module(), task.train, task.val, ckpt_path="last")
    batches = trainer.predict(dataloaders=task.test, ckpt_path="best")
    translations = in_order([text for batch in batches for text in batch], task.test.dataset)
    if trainer.is_global_zero:
        task.save(translations)


def sweep(args, trial, model, optimizer):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model
            self.save_hyperparameters(trial.params)

        def training_step(self, batch):
            self.log("train/loss", loss := F.cross_entropy(self.model(batch[0]), batch[1]))
            return loss

        def validation_step(self, batch):
            scores = self.model(batch[0])
            self.log("val/loss", F.cross_entropy(scores, batch[1]))
            self.log("val/accuracy", (scores.argmax(1) == batch[1]).float().mean())

        def on_train_epoch_end(self):  # The package optuna-integration has this as a callback.
            trial.report(float(self.trainer.callback_metrics["val/loss"]), self.current_epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        def configure_optimizers(self):
            return optimizer

    trainer = lightning.Trainer(
        max_epochs=args.epochs,
        accelerator=args.device,
        logger=CSVLogger(args.out, f"trial_{trial.number}"),
        enable_checkpointing=False,
    )
    trainer.fit(Module(), *digits_loaders())
    return float(trainer.callback_metrics["val/loss"])


def lines_of(function):
    return sum(bool(line.strip()) for line in inspect.getsourcelines(function)[0])


if __name__ == "__main__":
    versions = {function.__name__: function for function in (lora, translation, sweep)}
    if len(sys.argv) > 1:
        example = importlib.import_module(name := sys.argv.pop(1))
        example.train = versions[name]
        example.main()
    else:
        for name, theirs in versions.items():
            ours = importlib.import_module(name).train
            print(f"{name}: {lines_of(ours)} lines, and {lines_of(theirs)} with Lightning")
