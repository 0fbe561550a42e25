"""Pretrain a small Llama on a stream of bytes, on a mesh of ranks, from the meta device.

    torchrun --nproc-per-node 4 examples/llama.py --tensor 2

Interrupt it and run it again, on any mesh or with `python`: it goes on.
"""

import random
import sysconfig
from pathlib import Path

import torch
from common import make_parser, parse, positive, warm_up_then_decay
from torch.utils.data import DataLoader, IterableDataset
from transformers import LlamaConfig, LlamaForCausalLM

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.metrics import perplexity

COLUMNS = ["iteration", "train/loss", "train/grad_norm", "val/perplexity", "lr"]
HEAD_WIDTH = 16


class Bytes(IterableDataset):
    """Files as a stream of rows of bytes, mixed in a buffer."""

    def __init__(self, files, context):
        self.files, self.context = files, context

    def split_by_rank(self, rank, size):
        """With this method, each rank opens only its own files."""
        return Bytes(self.files[rank::size], self.context)

    def __iter__(self):
        waiting = []
        for file in random.sample(self.files, len(self.files)):
            data = file.read_bytes()
            starts = range(0, len(data) - self.context + 1, self.context)
            waiting += (data[start : start + self.context] for start in starts)
            random.shuffle(waiting)
            while len(waiting) > 2000:
                yield as_row(waiting.pop())
        yield from map(as_row, waiting)


def as_row(data):
    tokens = torch.tensor(list(data))
    return {"input_ids": tokens, "labels": tokens}


def parse_arguments():
    parser = make_parser(__doc__.partition("\n")[0], "result/llama")
    add = parser.add_argument
    add("--data", type=Path, help="a folder of text files; without it, Python's standard library")
    add("--tensor", type=positive, default=1, help="ranks that split each layer")
    add("--replicate", type=positive, default=1, help="copies of the model; other ranks shard it")
    add("--layers", type=positive, default=2, help="layers of the model")
    add("--heads", type=positive, default=4, help=f"attention heads, each {HEAD_WIDTH} wide")
    add("--steps", type=positive, default=200, help="updates")
    add("--every", type=positive, default=50, help="updates between evaluations and checkpoints")
    add("--context", type=positive, default=64, help="bytes in a row")
    add("--batch-size", type=positive, default=8, help="rows in each batch of a rank")
    add("--lr", type=float, default=5e-3, help="the highest learning rate")
    add("--bf16", action="store_true", help="compute in bfloat16")
    add("--recompute", action="store_true", help="save memory with activation checkpointing")
    args = parse(parser, steps=2, every=1, layers=1, context=8, batch_size=2)
    if args.heads % args.tensor:
        parser.error("--tensor must divide --heads")
    return args


def make_loaders(args):
    found = args.data.rglob("*") if args.data else Path(sysconfig.get_path("stdlib")).glob("*.py")
    files = sorted(file for file in found if file.is_file())
    if len(files) < 2:
        raise SystemExit(f"{args.data} needs two files or more, since some are held out.")
    held_out = files[::20]
    del files[::20]
    return (DataLoader(Bytes(part, args.context), args.batch_size) for part in (files, held_out))


def main():
    args = parse_arguments()
    torch.manual_seed(0)
    random.seed(0)
    width = args.heads * HEAD_WIDTH
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=args.layers,
        num_attention_heads=args.heads,
        max_position_embeddings=args.context,
        use_cache=False,
    )
    with torch.device("meta"):  # No rank ever holds the whole model.
        model = LlamaForCausalLM(config)
    adam = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.95), fused=True)

    handler = ppx.Handler(clip_norm=1.0)
    every = (args.every, "iteration")
    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=adam,
        evaluator=(ppx.Evaluator(handler, model, metrics={"perplexity": perplexity}), every),
        max_iterations=args.steps,
        out_dir=args.out,
        device=args.device,
    )
    # A model of transformers knows how to split its layers, so no plan is needed.
    distribute = ext.Distribute(
        mesh={"replicate": args.replicate, "shard": -1, "tensor": args.tensor},
        activation_checkpointing=args.recompute,
        mixed_precision="bf16" if args.bf16 else None,
    )
    trainer.extend(distribute)
    trainer.extend(ext.LRScheduler(warm_up_then_decay(adam, args.steps)), trigger=(1, "iteration"))
    trainer.extend(ext.LogReport(), trigger=every)
    trainer.extend(ext.PrintReport(COLUMNS), trigger=every)
    trainer.extend(ext.ProgressBar())
    trainer.extend(ext.Checkpoint(keep=2), trigger=every)
    trainer.run(*make_loaders(args), eval_len=min(args.every, 16))


if __name__ == "__main__":
    main()
