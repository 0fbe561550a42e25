"""Train a LoRA adapter for a budget of tokens, and export the best one for PEFT."""

import random
from pathlib import Path

import torch
from common import make_parser, parse, positive, warm_up_then_decay
from language_model import make_loaders
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.metrics import perplexity


def parse_arguments():
    parser = make_parser(__doc__, "result/lora")
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    add("--text", type=Path, help="a UTF-8 file to learn; without it, Python's language reference")
    add("--tokens", type=positive, default=16_000, help="the budget, without padding")
    add("--every", type=positive, default=4_000, help="tokens between evaluations and checkpoints")
    add("--context", type=positive, default=128, help="tokens in a row")
    add("--batch-size", type=positive, default=4, help="rows in an update")
    add("--max-tokens", type=positive, help="the most positions in one pass, to bound the memory")
    add("--val-passages", type=positive, default=8, help="the most passages to validate on")
    add("--rank", type=positive, default=8, help="the adapter's rank")
    add("--lr", type=float, default=2e-3, help="the highest learning rate")
    parser.set_defaults(other=None)
    return parse(parser, tokens=600, every=200, context=32, val_passages=1)


def prepare(args):
    """Return the model, the training stream and the validation data."""
    torch.manual_seed(0)
    random.seed(0)
    train_loader, val_loaders = make_loaders(args, AutoTokenizer.from_pretrained(args.model))
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    lora = LoraConfig(r=args.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(base, lora), train_loader, val_loaders["val"]


def train(args, model, train_loader, val_loader):
    adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)
    # The same updates as without trim, from passes that hold next to no padding.
    handler = ppx.Handler(clip_norm=1.0, trim=True, max_tokens=args.max_tokens)
    every = (args.every, "token")
    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=adam,
        evaluator=(ppx.Evaluator(handler, model, metrics={"perplexity": perplexity}), every),
        stop_trigger=(args.tokens, "token"),
        out_dir=args.out,
        device=args.device,
        extensions=[ext.ProgressBar(), ext.Throughput(), ext.KeepBest("val/loss", "min")],
    )
    trainer.extend(ext.LRScheduler(warm_up_then_decay), trigger=(100, "token"))
    for extension in ext.LogReport(), ext.PrintReport(), ext.Checkpoint():
        trainer.extend(extension, trigger=every)
    trainer.run(train_loader, val_loader)
    ppx.load_weights(model, args.out / "best")
    model.save_pretrained(args.out / "adapter")


def main():
    args = parse_arguments()
    train(args, *prepare(args))


if __name__ == "__main__":
    main()
