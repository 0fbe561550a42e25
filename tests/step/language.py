"""Tiny language models of Hugging Face, and a LoRA fine-tune by the toolkit and by hand."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

VOCABULARY, ACCUMULATE, EPOCHS = 11, 2, 2
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1}


def gpt2():
    import transformers as hf

    torch.manual_seed(0)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(num_attention_heads=1, **_SIZES, **tokens, **no_dropout)
    )


def encoder_decoder():
    import transformers as hf

    torch.manual_seed(0)
    no_dropout = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    parts = [
        hf.BertConfig(num_attention_heads=1, intermediate_size=8, **_SIZES, **no_dropout)
        for _ in range(2)
    ]
    config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    config.decoder_start_token_id = config.pad_token_id = 0
    return hf.EncoderDecoderModel(config)


def rows(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]


def pad(samples):
    labels = pad_sequence(samples, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != -100, "labels": labels}


def with_lora(base):
    """Return the model with its optimizer and a warm-up schedule."""
    import peft

    torch.manual_seed(1)
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base.eval(), peft.LoraConfig(r=2, fan_in_fan_out=True))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    return model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)


def adapters(model):
    return [p.detach().clone() for p in model.parameters() if p.requires_grad]


def fine_tune(base, samples, batch_size, out_dir):
    model, optimizer, schedule = with_lora(base)
    handler = ppx.Handler(accumulate=ACCUMULATE)
    options = {"max_epochs": EPOCHS, "out_dir": out_dir}
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
    trainer.extend(ext.LRScheduler(schedule), trigger=(1, "iteration"))
    trainer.extend(ext.Distribute())
    trainer.run(DataLoader(samples, batch_size, collate_fn=pad))
    return adapters(model)


def fine_tune_by_hand(base, samples, batch_size):
    model, optimizer, schedule = with_lora(base)
    batches = list(DataLoader(samples, batch_size, collate_fn=pad))
    model.train()
    for start in [*range(0, len(batches), ACCUMULATE)] * EPOCHS:
        window = batches[start : start + ACCUMULATE]
        tokens = sum((batch["labels"][:, 1:] != -100).sum() for batch in window)
        optimizer.zero_grad()
        for batch in window:
            logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            scores, labels = logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
            (F.cross_entropy(scores, labels, reduction="sum") / tokens).backward()
        optimizer.step()
        schedule.step()
    return adapters(model)


SAMPLES = rows([3, 30, 7, 4, 22, 2, 9, 17, 5, 12, 26, 3, 8])
