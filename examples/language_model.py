"""Fine-tune a causal language model on a text. Interrupt it and run it again: it goes on."""

import inspect
import random
import re
import textwrap
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import torch
from common import make_parser, parse, positive, warm_up_then_decay
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.metrics import IGNORED, perplexity

COLUMNS = ["iteration", "train/loss", "train/grad_norm", "val/perplexity", "other/perplexity", "lr"]


class Rows(IterableDataset):
    """Passages as a stream of rows of tokens. It tokenizes as it goes, so it has no length."""

    def __init__(self, passages, tokenizer, context, shuffle):
        self.passages, self.tokenizer = passages, tokenizer
        self.context, self.shuffle = context, shuffle

    def __iter__(self):
        passages = self.passages
        for passage in random.sample(passages, len(passages)) if self.shuffle else passages:
            tokens = torch.tensor(self.tokenizer.encode(passage, verbose=False))
            # A row's first token is not predicted, so it is also the last of the row before.
            for start in range(0, len(tokens) - 1, self.context - 1):
                yield tokens[start : start + self.context]


def pad(rows):
    labels = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def python_reference():
    # Topics repeat each other, which would put training text into the validation set.
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path):
    try:
        # Tokenizers learned an accented letter as one character, and some programs write two.
        return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text. Save it as UTF-8. ({error})") from error


def passages_of(text, name, least):
    """Cut a text into passages of about 1,500 characters that end with a word."""
    passages = re.findall(r".{1,1500}\S{0,50}", text.strip(), re.DOTALL)
    if len(passages) < least:
        raise SystemExit(f"{name} has too little text. Give over {1550 * (least - 1)} characters.")
    return passages


def make_loaders(args, tokenizer):
    """Return the training stream, and the two validation sets by name."""

    def loader(passages, shuffle=False):
        rows = Rows(passages, tokenizer, args.context, shuffle)
        return DataLoader(rows, args.batch_size, collate_fn=pad)

    text = read_text(args.text) if args.text else python_reference()
    other_text = read_text(args.other) if args.other else inspect.getsource(textwrap)
    train = passages_of(text, args.text, least=2)
    other = passages_of(other_text, args.other, least=1)[: args.val_passages]
    # Held out from all over the text, and at most a tenth of it.
    spread = slice(None, None, max(10, -(-len(train) // args.val_passages)))
    held_out = train[spread]
    del train[spread]
    return loader(train, shuffle=True), {"val": loader(held_out), "other": loader(other)}


def parse_arguments():
    parser = make_parser(__doc__, "result/language_model")
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    add("--text", type=Path, help="a UTF-8 file to learn; without it, Python's language reference")
    add("--other", type=Path, help="a text to measure only; without it, Python's textwrap.py")
    add("--steps", type=positive, default=45, help="updates")
    add("--every", type=positive, default=15, help="updates between evaluations and checkpoints")
    add("--context", type=positive, default=128, help="tokens in a row")
    add("--batch-size", type=positive, default=2, help="rows in a batch")
    add("--accumulate", type=positive, default=2, help="batches in an update")
    add("--val-passages", type=positive, default=8, help="the most passages in a validation set")
    add("--lr", type=float, default=1e-4, help="the highest learning rate")
    return parse(parser, steps=6, every=3, context=32, val_passages=1)


def main():
    args = parse_arguments()
    out, steps = args.out, args.steps
    torch.manual_seed(0)
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train_loader, val_loaders = make_loaders(args, tokenizer)
    # Weights that were published in 16 bits would round small updates away.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    longest = getattr(model.config, "max_position_embeddings", args.context)
    if not 2 <= args.context <= longest:
        raise SystemExit(f"--context must be from 2 to {longest} for {args.model}.")
    adam = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    scheduler = warm_up_then_decay(adam, steps)

    handler = ppx.Handler(accumulate=args.accumulate, clip_norm=1.0)
    trainer = ppx.Trainer(handler, models=model, optimizers=adam, max_iterations=steps, out_dir=out)
    every = ppx.triggers.ManualScheduleTrigger([*range(0, steps, args.every)[1:], steps], "step")
    for name, loader in val_loaders.items():
        evaluator = ppx.Evaluator(
            handler, model, metrics={"perplexity": perplexity}, loader=loader, prefix=name
        )
        trainer.extend(evaluator, name, every, call_before_training=True)
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    trainer.extend(ext.LogReport(), trigger=every)
    trainer.extend(ext.PrintReport(COLUMNS), trigger=every)
    trainer.extend(ext.ProgressBar())
    trainer.extend(ext.Checkpoint(keep=2), trigger=every)
    trainer.run(train_loader)

    model.save_pretrained(out / "model")
    tokenizer.save_pretrained(out / "model")


if __name__ == "__main__":
    main()
