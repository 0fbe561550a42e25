"""The language-model example under ppx_hooks, and its model and data under Lightning and Ignite.

Each function is one rank's script. It returns with the model trained, or raises.
"""

import datetime
import itertools
import os
import random
import sys
from pathlib import Path

import ignite.engine
import ignite.handlers
import lightning
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import language_model as example

#: Each trainer takes a rank for hung after this long, to keep the benchmark short.
PATIENCE = datetime.timedelta(seconds=15)


def with_ppx_hooks(faults):
    """Run the example's own script, with three more extensions."""
    run = ppx.Trainer.run

    def run_in_chaos(trainer, loader):
        loader.collate_fn = faults.collating(loader.collate_fn)
        model, optimizer = trainer.models["main"], trainer.optimizers["main"]
        faults.attach(model, optimizer, lambda: trainer.iteration + 1)
        trainer.extend(ext.Distribute())
        trainer.extend(ext.Recover())
        trainer.extend(ext.Watchdog(at_least=PATIENCE.seconds))
        trainer.extend(ext.LogReport(["train/loss"], "steps.jsonl"), trigger=(1, "iteration"))
        run(trainer, loader)
        if not trainer.manager.ranks.is_main:  # The script goes on to export the model.
            model.save_pretrained = lambda _: None

    ppx.Trainer.run = run_in_chaos
    example.main()


class Share(IterableDataset):
    """This rank's rows, pass after pass."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        rows = itertools.chain.from_iterable(itertools.repeat(self.rows))
        return itertools.islice(rows, int(os.environ["RANK"]), None, 2)


def parts(faults):
    """Build what the example builds."""
    args = example.parse_arguments()
    torch.manual_seed(0)
    random.seed(0)
    rows = example.make_loaders(args, AutoTokenizer.from_pretrained(args.model))[0].dataset
    loader = DataLoader(Share(rows), args.batch_size, collate_fn=faults.collating(example.pad))
    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    adam = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    return args, loader, model, adam, example.warm_up_then_decay(adam, args.steps)


def with_lightning(faults):
    """SpikeDetection is left out: it raises, and the restart would meet the same batch."""
    args, loader, model, adam, scheduler = parts(faults)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def configure_optimizers(self):
            return [adam], [{"scheduler": scheduler, "interval": "step"}]

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        args.out, every_n_train_steps=args.every, save_last=True, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=lightning.pytorch.strategies.DDPStrategy(timeout=PATIENCE),
        max_steps=args.steps,
        accumulate_grad_batches=args.accumulate,
        gradient_clip_val=1.0,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
    )
    faults.attach(model, adam, lambda: trainer.global_step + 1)
    trainer.fit(Module(), loader, ckpt_path="last")
    if trainer.is_global_zero:
        model.save_pretrained(args.out / "model")


def with_ignite(faults):
    args, loader, model, adam, scheduler = parts(faults)
    dist.init_process_group("gloo", timeout=PATIENCE)
    wrapped, events = torch.nn.parallel.DistributedDataParallel(model), ignite.engine.Events

    def step(engine, batch):
        loss = wrapped(**batch).loss
        (loss / args.accumulate).backward()
        if engine.state.iteration % args.accumulate == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
            scheduler.step()
            adam.zero_grad()
        return loss.item()

    engine = ignite.engine.Engine(step)
    saved = {"model": model, "adam": adam, "scheduler": scheduler, "engine": engine}
    saving = ignite.handlers.Checkpoint(
        saved, ignite.handlers.DiskSaver(args.out, require_empty=False)
    )
    engine.add_event_handler(events.ITERATION_COMPLETED, ignite.handlers.TerminateOnNan())
    engine.add_event_handler(events.EPOCH_COMPLETED, saving)
    if found := sorted(args.out.glob("checkpoint_*.pt"), key=os.path.getmtime):
        ignite.handlers.Checkpoint.load_objects(saved, str(found[-1]))
    faults.attach(model, adam, lambda: (engine.state.iteration - 1) // args.accumulate + 1)
    engine.run(loader, args.steps // args.every, epoch_length=args.every * args.accumulate)
    if engine.state.iteration < args.steps * args.accumulate:
        raise RuntimeError("TerminateOnNan has ended the run")
    if dist.get_rank() == 0:
        model.save_pretrained(args.out / "model")


TRAINERS = {"ppx_hooks": with_ppx_hooks, "Lightning": with_lightning, "Ignite": with_ignite}
