"""Do the losses of real libraries get the joined batch's gradient? Usage: real_losses.py [WORD].

Each loss is trained for two updates of three uneven micro-batches, at a rate of 0. The first has
dropout on, and the experiment. The second is in eval mode, so that its gradient can be compared
with that of one joined batch, and with the plain mean's. Start it under torchrun for two ranks.
"""

import contextlib
import functools
import importlib.util
import io
import os
import sys
import tempfile
import warnings

import monai.losses as monai
import torch
import torch.nn.functional as F
import transformers as hf
from pytorch_metric_learning import losses as metric_learning
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses as st
from sentence_transformers.sentence_transformer import modules
from torch import nn
from trl.trainer.utils import selective_log_softmax

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.batches.splitting import take_rows

PARTS, N, T, V = [range(8), range(8, 16), range(16, 19)], 19, 12, 31
EMBEDDING = "sentence_embedding"
RANKS = int(os.environ.get("WORLD_SIZE", 1))
SMALL = {"vocab_size": V, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True}
VISION = {"image_size": 8, "patch_size": 4, **SMALL}


def text(kind):
    tokens = torch.randint(3, V, (N, T))
    lengths = torch.cat([torch.randint(3, T + 1, (8,)), torch.randint(3, 6, (11,))])
    mask = torch.arange(T) < lengths[:, None]
    batch = {"input_ids": tokens * mask, "attention_mask": mask.long()}
    labels = {
        "causal": tokens.masked_fill(~mask, -100),
        "masked": tokens.masked_fill(~mask | (torch.rand(N, T) < 0.6), -100),
        "tags": (tokens % 2).masked_fill(~mask, -100),
        "class": tokens[:, 0] % 2,
        "several": torch.randint(2, (N, 2)).float(),
    }
    if kind == "packed":
        return {"input_ids": tokens, "labels": tokens}
    if kind == "span":
        return batch | {"start_positions": lengths % 2, "end_positions": (lengths - 1) * 2}
    if kind == "pretraining":
        return batch | {"labels": labels["masked"], "next_sentence_label": labels["class"]}
    return batch | {"labels": labels[kind]}


def of_transformers(name, kind, **settings):
    kind_of_model = getattr(hf, name)
    model = kind_of_model(kind_of_model.config_class(**settings))
    return model, text(kind) if isinstance(kind, str) else kind(), {}


def pictures(**more):
    return {"pixel_values": torch.randn(N, 3, 8, 8), **more}


def speech():
    labels = text("causal")["labels"][:, :5]
    return {"input_values": torch.randn(N, 200), "labels": labels}


def preferences(kind):
    policy, reference = (of_transformers("LlamaForCausalLM", "causal", **DECODER)[0] for _ in "ab")
    chosen, rejected = text("causal"), text("causal")

    def log_probabilities(model, rows):
        logits = model(rows["input_ids"], rows["attention_mask"]).logits[:, :-1]
        mask = rows["attention_mask"][:, 1:]
        return selective_log_softmax(logits, rows["input_ids"][:, 1:]) * mask, mask

    def compute_loss(model, batch):
        (good, mask), (bad, _) = (log_probabilities(model, batch[key]) for key in "cr")
        with torch.no_grad():
            old, old_bad = (log_probabilities(reference, batch[key])[0] for key in "cr")
        margin = (good - old).sum(1) - (bad - old_bad).sum(1)
        gain = -(good - old).exp().clamp(0.8, 1.2) * batch["advantage"][:, None] * mask
        return {
            "DPO": lambda: -F.logsigmoid(0.1 * margin).mean(),
            "IPO": lambda: (margin - 5).square().mean(),
            "DPO with SFT": lambda: -F.logsigmoid(0.1 * margin).mean() - good.sum() / mask.sum(),
            "GRPO": lambda: (gain.sum(1) / mask.sum(1).clamp(min=1)).mean(),
            "BNPO": lambda: gain.sum() / mask.sum().clamp(min=1),
            "Dr. GRPO": lambda: gain.sum() / (len(gain) * 256),
        }[kind]()

    batch = {"c": chosen, "r": rejected, "advantage": torch.randn(N)}
    return policy, batch, {"compute_loss": compute_loss}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [modules.Dense(6, 16), modules.Dropout(0.1), modules.Dense(16, 8)]
        self.encoder = SentenceTransformer(modules=layers, device="cpu")

    def forward(self, columns):
        return [self.encoder({EMBEDDING: x})[EMBEDDING] for x in columns.unbind(1)]


def sentences(name, columns, labels, as_model=False):
    model = Towers()
    loss = getattr(st, name)(model.encoder)
    batch = torch.randn(N, columns, 6), labels()
    if not as_model:
        return model, batch, {"loss_fn": lambda o, y: loss.compute_loss_from_embeddings(o, y)}
    if as_model == "widths":
        loss = st.MatryoshkaLoss(model.encoder, loss, [8, 4])

    def compute_loss(_, batch):
        return loss([{EMBEDDING: x} for x in batch[0].unbind(1)], batch[1])

    return model.encoder, batch, {"compute_loss": compute_loss}


def classifier(loss_fn, target):
    model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 5))
    return model, (torch.randn(N, 6), target()), {"loss_fn": loss_fn}


def segmenter(loss_fn):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Dropout2d(0.1), nn.Conv2d(4, 2, 1))
    masks = (torch.rand(N, 2, 8, 8) < torch.rand(N, 1, 1, 1)).float()
    return model, (torch.randn(N, 3, 8, 8), masks), {"loss_fn": loss_fn}


def classes():
    return torch.arange(N) * 7 % 3


def bits():
    return (torch.rand(N, 5) < 0.4).float()


def scores():
    return torch.rand(N)


def timm_losses():
    """Import them without the rest of timm, which needs torchvision."""
    sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    return importlib.import_module("timm.loss")


def cases():
    timm = timm_losses()
    t5 = {"vocab_size": V, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    t5 |= {"decoder_start_token_id": 0}
    wav = SMALL | {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "layerdrop": 0.0}
    wav |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
    models = [
        ("LlamaForCausalLM", "causal", DECODER),
        ("Gemma2ForCausalLM", "causal", DECODER),
        ("GPT2LMHeadModel", "causal", {k: v for k, v in SMALL.items() if "inter" not in k}),
        ("Olmo2ForCausalLM", "packed", DECODER),
        ("LlamaForSequenceClassification", "class", DECODER),
        ("BertForMaskedLM", "masked", SMALL),
        ("BertForPreTraining", "pretraining", SMALL),
        ("BertForQuestionAnswering", "span", SMALL),
        ("RobertaForTokenClassification", "tags", SMALL),
        ("DebertaV2ForSequenceClassification", "several", SMALL | {"pooler_hidden_size": 16}),
        ("ElectraForPreTraining", "tags", SMALL),
        ("ModernBertForMaskedLM", "masked", SMALL | {"cls_token_id": 1, "sep_token_id": 2}),
        ("T5ForConditionalGeneration", "causal", t5),
        ("ViTForImageClassification", lambda: pictures(labels=classes() % 2), VISION),
        (
            "ViTForMaskedImageModeling",
            lambda: pictures(bool_masked_pos=torch.rand(N, 4) < 0.5),
            VISION | {"encoder_stride": 4},
        ),
        ("Wav2Vec2ForCTC", speech, wav | {"ctc_loss_reduction": "sum"}),
    ]
    for name, kind, settings in models:
        yield name, functools.partial(of_transformers, name, kind, **settings)
    for name in ("DPO", "IPO", "DPO with SFT", "GRPO", "BNPO", "Dr. GRPO"):
        yield name, functools.partial(preferences, name)
    for name, columns, labels in [
        ("MultipleNegativesRankingLoss", 2, classes),
        ("CoSENTLoss", 2, scores),
        ("AnglELoss", 2, scores),
        ("CosineSimilarityLoss", 2, scores),
        ("TripletLoss", 3, classes),
    ]:
        yield name, functools.partial(sentences, name, columns, labels)
    yield "ContrastiveLoss", lambda: sentences("ContrastiveLoss", 2, lambda: classes() % 2, True)
    yield "MatryoshkaLoss", lambda: sentences("CosineSimilarityLoss", 2, scores, "widths")
    for loss, target in [
        (timm.LabelSmoothingCrossEntropy(), classes),
        (timm.SoftTargetCrossEntropy(), lambda: torch.rand(N, 5).softmax(1)),
        (timm.BinaryCrossEntropy(sum_classes=True), classes),
        (timm.AsymmetricLossMultiLabel(), bits),
        (timm.AsymmetricLossSingleLabel(), classes),
        (metric_learning.SupConLoss(), classes),
        (metric_learning.TripletMarginLoss(), classes),
        (metric_learning.MultiSimilarityLoss(), classes),
        (metric_learning.CircleLoss(), classes),
    ]:
        yield type(loss).__name__, functools.partial(classifier, loss, target)
    for name, options in [
        ("DiceLoss", {"sigmoid": True}),
        ("DiceLoss", {"sigmoid": True, "batch": True}),
        ("DiceCELoss", {"sigmoid": True, "batch": True}),
        ("DiceFocalLoss", {"sigmoid": True}),
        ("GeneralizedDiceLoss", {"sigmoid": True, "batch": True}),
        ("TverskyLoss", {"sigmoid": True, "reduction": "sum"}),
        ("FocalLoss", {}),
    ]:
        loss = getattr(monai, name)(**options)
        yield f"{name} {' '.join(options)}", functools.partial(segmenter, loss)
    # These have a term that is a function of the whole batch inside the model, so none is exact.
    mixtral, qwen = EXPERTS | {"num_local_experts": 4}, EXPERTS | {"num_experts": 4}
    yield "* Mixtral", lambda: of_transformers("MixtralForCausalLM", "packed", **mixtral)
    yield "* Qwen3-MoE", lambda: of_transformers("Qwen3MoeForCausalLM", "packed", **qwen)
    name = "MultipleNegativesRankingLoss"
    yield "* Matryoshka of pairs", lambda: sentences(name, 2, classes, "widths")


def gradient(model):
    parts = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return torch.cat([part.flatten() for part in parts])


def errors(make):
    """Return how far the Handler's gradient and the plain mean's are from the joined batch's."""
    torch.manual_seed(0)
    model, whole, options = make()
    batches = [take_rows(whole, rows, N) for rows in PARTS]
    handler, found = ppx.Handler(**options, accumulate=-(-len(PARTS) // RANKS)), []
    for pieces in ([whole], batches):
        model.eval().zero_grad()
        for piece in pieces:
            (ppx.Handler(**options).forward(model, piece).loss / len(pieces)).backward()
        found.append(gradient(model))
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0)
    with tempfile.TemporaryDirectory() as out:
        trainer = ppx.Trainer(
            handler, models=model, optimizers=optimizer, max_epochs=2, out_dir=out
        )
        trainer.extend(lambda _: model.eval(), trigger=(1, "epoch"))
        trainer.extend(ext.Distribute(find_unused_parameters=True))
        trainer.run(batches)
    return [float((g - found[0]).norm() / found[0].norm()) for g in (gradient(model), found[1])]


def main():
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    show = print if os.environ.get("RANK", "0") == "0" else lambda *_: None
    exact = joinable = worse = 0
    for name, make in cases():
        if all(word in name for word in sys.argv[1:]):
            with contextlib.redirect_stderr(io.StringIO()) as said:
                ours, plain = errors(make)
            joinable, exact = joinable + (name[0] != "*"), exact + (name[0] != "*" and ours < 1e-4)
            worse += ours > max(plain, 1e-4)
            show(
                f"{name:38} {ours:8.1e}  plain mean {plain:8.1e}  {said.getvalue()[11:90].strip()}"
            )
    show(f"{exact} of {joinable} are exact. {worse} are further off than the plain mean.")


if __name__ == "__main__":
    main()
