"""The models and the text of the fine-tuning benchmark. Python's own source needs no download."""

import ast
import dataclasses
import functools
import itertools
import random
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers as hf
from peft import LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from torch import nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@functools.cache
def functions():
    """Pairs of a documented function's description and its body, from the standard library."""
    pairs = []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and node.body[1:] and ast.get_docstring(node):
                head = f"{node.name}({ast.unparse(node.args)}): {ast.get_docstring(node)}\n"
                pairs.append((head, "\n".join(ast.unparse(line) for line in node.body[1:])))
    return random.Random(1).sample(pairs, len(pairs))


@functools.cache
def reference():
    """Pairs of a paragraph of the language reference and the next one."""
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    pairs = list(itertools.pairwise(paragraphs))
    return random.Random(1).sample(pairs, len(pairs))


TEXTS = {"functions": functions, "reference": reference}


@dataclasses.dataclass
class Task:
    """What every trainer is given. An update has `batch_size` times `accumulate` rows."""

    model: nn.Module
    tokenizer: hf.PreTrainedTokenizerBase
    rows: list
    collate: Callable
    batch_size: int = 8
    accumulate: int = 2
    loss_fn: Callable | None = None


def encoded(tokenizer, texts, longest):
    return tokenizer(list(texts), truncation=True, max_length=longest).input_ids


def causal(pairs, name="distilbert/distilgpt2"):
    """LoRA on prompts and answers. Only the answers are scored."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = []
    prompts, answers = zip(*pairs, strict=True)
    both = zip(encoded(tokenizer, prompts, 128), encoded(tokenizer, answers, 256), strict=True)
    for prompt, answer in both:
        labels = [-100] * len(prompt) + answer
        rows.append({"input_ids": (prompt + answer)[:256], "labels": labels[:256]})
    base = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    base.config.use_cache = False
    model = get_peft_model(
        base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    return Task(model, tokenizer, rows, hf.DataCollatorForSeq2Seq(tokenizer))


def masked(pairs, name="distilbert/distilbert-base-uncased"):
    """All weights, with 15% of the tokens masked."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    rows = [{"input_ids": ids} for ids in encoded(tokenizer, (text for text, _ in pairs), 128)]
    model = hf.AutoModelForMaskedLM.from_pretrained(name)
    return Task(model, tokenizer, rows, hf.DataCollatorForLanguageModeling(tokenizer))


def classifier(pairs, name=MINILM):
    """All weights. The class says whether the first text of a pair speaks of returning."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    texts = encoded(tokenizer, (text for _, text in pairs), 256)
    classes = [int("return" in text.lower()) for text, _ in pairs]
    rows = [{"input_ids": i, "labels": c} for i, c in zip(texts, classes, strict=True)]
    model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    return Task(model, tokenizer, rows, hf.DataCollatorWithPadding(tokenizer))


def t5(pairs, name="google-t5/t5-small"):
    """All weights. It describes the second text of a pair with the first."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    targets, sources = zip(*pairs, strict=True)
    both = zip(encoded(tokenizer, sources, 192), encoded(tokenizer, targets, 64), strict=True)
    rows = [{"input_ids": source, "labels": target} for source, target in both]
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    model.config.use_cache = False
    return Task(model, tokenizer, rows, hf.DataCollatorForSeq2Seq(tokenizer))


class Towers(nn.Module):
    """One encoder for queries and documents."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, query, document):
        return tuple(self.encoder(dict(side))["sentence_embedding"] for side in (query, document))


def in_batch_negatives(embeddings, target):
    """The loss of sentence-transformers' MultipleNegativesRankingLoss."""
    queries, documents = (F.normalize(side) for side in embeddings)
    return F.cross_entropy(20 * queries @ documents.T, torch.arange(len(queries)))


def embedding(pairs, name=MINILM):
    """All weights. Each of 32 queries finds its document among the update's."""
    encoder = SentenceTransformer(name, device="cpu")
    encoder.max_seq_length = 128
    options = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}

    def collate(rows):
        sides = {
            key: dict(encoder.tokenizer([row[key] for row in rows], **options)) for key in rows[0]
        }
        return sides, torch.zeros(len(rows))

    rows = [{"query": query, "document": document} for query, document in pairs]
    return Task(Towers(encoder), encoder.tokenizer, rows, collate, 32, 1, in_batch_negatives)


TASKS = {
    "causal": causal,
    "masked": masked,
    "classifier": classifier,
    "t5": t5,
    "embedding": embedding,
    "llama": functools.partial(causal, name="HuggingFaceTB/SmolLM2-135M-Instruct"),
}
