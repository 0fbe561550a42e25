"""Fine-tune T5 to translate a program's messages, choose by BLEU, and write its translations.

Run it with python, or on several processes: torchrun --nproc-per-node 2 examples/translation.py
"""

import json
import random
from pathlib import Path

import polib
import sacrebleu
import torch
from common import make_parser, parse, positive, warm_up_then_decay
from torch.utils.data import DataLoader
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.metrics import IGNORED, WholeSet

GIT_IN_GERMAN = Path("/usr/share/locale/de/LC_MESSAGES/git.mo")


def parse_arguments():
    parser = make_parser(__doc__, "result/translation")
    add = parser.add_argument
    add("--model", default="google-t5/t5-small", help="a Hugging Face name, or a folder")
    add("--catalog", type=Path, default=GIT_IN_GERMAN, help="gettext's .po or .mo file")
    add("--prefix", default="translate English to German: ", help="what T5 is told to do")
    add("--train", type=positive, default=480, help="messages to learn from")
    add("--held-out", type=positive, default=100, help="messages to validate on, and to test on")
    add("--epochs", type=positive, default=2)
    add("--batch-size", type=positive, default=8, help="messages in a batch, on each process")
    add("--length", type=positive, default=48, help="the most tokens in a message")
    add("--lr", type=float, default=5e-4, help="the highest learning rate")
    return parse(parser, train=16, held_out=5, length=8)


class Task:
    """The messages as three loaders, and how to translate and to score them."""

    def __init__(self, args):
        self.args, self.tokenizer = args, AutoTokenizer.from_pretrained(args.model)
        if not args.catalog.is_file():
            raise SystemExit(f"There is no {args.catalog}. Give --catalog a .po or .mo file.")
        read = polib.mofile if args.catalog.suffix == ".mo" else polib.pofile
        texts = {e.msgid.strip(): e.msgstr.strip() for e in read(str(args.catalog)) if e.msgstr}
        pairs = [pair for pair in texts.items() if "\n" not in pair[0] and 20 < len(pair[0]) < 70]
        random.Random(0).shuffle(pairs)
        held = args.held_out
        if len(pairs) <= 2 * held:
            raise SystemExit(f"{args.catalog} has {len(pairs)} sentences. Lower --held-out.")
        self.train = self.loader(pairs[2 * held :][: args.train], shuffle=True)
        self.val, self.test = self.loader(pairs[:held]), self.loader(pairs[held : 2 * held])

    def loader(self, pairs, shuffle=False):
        return DataLoader(pairs, self.args.batch_size, shuffle, collate_fn=self.collate)

    def collate(self, pairs):
        options = {"padding": True, "truncation": True, "max_length": self.args.length}
        sources = [self.args.prefix + source for source, _ in pairs]
        targets = self.tokenizer([target for _, target in pairs], return_tensors="pt", **options)
        labels = targets.input_ids.masked_fill(targets.attention_mask == 0, IGNORED)
        return {**self.tokenizer(sources, return_tensors="pt", **options), "labels": labels}

    def translate(self, model, batch):
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
        ids = model.generate(**inputs, max_new_tokens=self.args.length)
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)

    def bleu(self, translations, _=None):
        """Score the validation set's translations, which come in its order."""
        return sacrebleu.corpus_bleu(translations, [[pair[1] for pair in self.val.dataset]]).score

    def save(self, translations):
        pairs = zip(self.test.dataset, translations, strict=True)
        rows = [{"source": s, "reference": r, "translation": t} for (s, r), t in pairs]
        text = json.dumps(rows, indent=2, ensure_ascii=False)
        (self.args.out / "translations.json").write_text(text, encoding="utf-8")


def prepare(args):
    torch.manual_seed(0)
    return AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32), Task(args)


def train(args, model, task):
    handler, bleu = ppx.Handler(clip_norm=1.0), WholeSet(task.bleu, predict=task.translate)
    evaluator = ppx.Evaluator(handler, model, metrics={"bleu": bleu})
    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True),
        max_epochs=args.epochs,
        out_dir=args.out,
        device=args.device,
        extensions=[ext.Distribute(), ext.LRScheduler(warm_up_then_decay), ext.ProgressBar()],
    )
    trainer.extend(evaluator, call_before_training=True)
    for each in ext.LogReport(), ext.PrintReport(), ext.KeepBest("val/bleu", "max"):
        trainer.extend(each)
    trainer.extend(ext.Checkpoint(keep=1))
    trainer.run(task.train, task.val)
    translations = evaluator.predict(task.test, task.translate, weights="best")
    if trainer.manager.ranks.is_main:
        task.save(translations)


def main():
    args = parse_arguments()
    train(args, *prepare(args))


if __name__ == "__main__":
    main()
