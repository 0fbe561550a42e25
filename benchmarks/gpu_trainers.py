"""The trainers of benchmarks/gpu.py.

Each makes one pass over the loader with autocast to bf16, clips the gradients, logs every 10 steps,
and saves a checkpoint after each step of `saves`. It is given a fused AdamW.
"""

import torch

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

LOG_EVERY, CLIP_NORM = 10, 1.0


def by_hand(model, optimizer, loader, device, saves, folder):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    total = torch.zeros((), device=device)
    for step, batch in enumerate(loader, 1):
        batch = {key: value.to(device, non_blocking=True) for key, value in batch.items()}
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), CLIP_NORM)
        optimizer.step()
        total += loss.detach()
        if step % LOG_EVERY == 0:
            print(total.item() / LOG_EVERY)
            total.zero_()
        if step in saves:
            weights = {name: tensor.detach() for name, tensor in trained.items()}
            state = weights, dict(model.named_buffers()), optimizer.state_dict()
            torch.save(state, f"{folder}/last.pt")


def ours(model, optimizer, loader, device, saves, folder, **options):
    handler = ppx.Handler(clip_norm=CLIP_NORM, precision="bf16", **options)
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=1, out_dir=folder)
    trainer.extend(ext.LogReport(), trigger=(LOG_EVERY, "iteration"))
    trainer.extend(ext.ProgressBar())
    trainer.extend(ext.Checkpoint(), trigger=ppx.triggers.ManualScheduleTrigger(saves, "iteration"))
    trainer.run(loader)


def hugging_face(model, optimizer, loader, device, saves, folder):
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader)

    class Saving(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step in saves

    options = {"bf16": True, "max_grad_norm": CLIP_NORM, "logging_steps": LOG_EVERY}
    options |= {"num_train_epochs": 1, "save_strategy": "no", "report_to": "none"}
    options |= {"accelerator_config": {"non_blocking": True}, "use_cpu": device == "cpu"}
    args = transformers.TrainingArguments(folder, lr_scheduler_type="constant", **options)
    if args.n_gpu > 1:
        raise NotImplementedError("it would use every GPU; set CUDA_VISIBLE_DEVICES=0")
    parts = {"train_dataset": loader.dataset, "optimizers": (optimizer, None)}
    Trainer(model, args, callbacks=[Saving()], **parts).train()


def with_lightning(model, optimizer, loader, device, saves, folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_):
            if self.global_step in saves:
                self.trainer.save_checkpoint(f"{folder}/last.ckpt")

        def configure_optimizers(self):
            return optimizer

        def configure_gradient_clipping(self, *_, **__):
            # Lightning's own clipping refuses a fused optimizer.
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], CLIP_NORM)

    options = {"accelerator": device, "devices": 1, "precision": "bf16-mixed", "max_epochs": 1}
    options |= {
        "log_every_n_steps": LOG_EVERY,
        "logger": lightning.pytorch.loggers.CSVLogger(folder),
    }
    options |= {"enable_checkpointing": False, "enable_model_summary": False}
    lightning.Trainer(**options).fit(Module(), loader)
