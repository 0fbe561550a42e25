"""What four ranks run. Arguments choose among the scenarios.

Each scenario returns what it saw on its rank. Many also run in one process, as the reference.
"""

import contextlib
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.models.modules import is_sharded
from ppx_hooks._support.serialization.codec import map_tensors
from ppx_hooks.checkpoints.shard_files import ShardFile
from tests.mesh import streams
from tests.ranks import error_of, rank, run_scenarios, size
from tests.support import Killed, kill_at, read_log, seed

WORDS = 11  # No axis divides it.
PLAN = {
    "embed": "embedding_rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.head_norm": "replicated_with_grad_allreduce",
    "blocks.*.down": "rowwise",
    "out": "colwise_gather_output",
}
MESHES = {
    "shard-tensor": {"shard": 2, "tensor": 2},
    "replicate-tensor": {"tensor": 2},
    "replicate-shard": {"replicate": 2, "shard": -1},
    "tensor": {"tensor": 4},
    "shard": {"shard": 4},
    "replicate": {"replicate": 4},
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.head_norm = nn.LayerNorm(6), nn.Linear(6, 12), nn.LayerNorm(3)
        self.down, self.drop = nn.Linear(12, 6), nn.Dropout(dropout)

    def forward(self, inputs):
        heads = self.up(self.norm(inputs)).unflatten(-1, (-1, 3))
        return inputs + self.drop(self.down(self.head_norm(heads).tanh().flatten(-2)))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 6, padding_idx=7)
        self.blocks = nn.ModuleList([Block(dropout)])
        self.out = nn.Linear(6, WORDS)
        self.register_buffer("scale", torch.empty(6), persistent=False)
        self.init_weights()
        self.out.weight = self.embed.weight

    def init_weights(self):
        with torch.no_grad():
            self.scale.copy_(torch.linspace(0.5, 1.5, 6))
            # Each of these needs the whole tensor, and one comes back to it after another.
            nn.init.orthogonal_(self.blocks[0].down.weight)
            self.blocks[0].up.weight.div_(self.blocks[0].up.weight.norm())
            if type(self) is Net:  # transformers looks at the class too, and FSDP replaces that.
                self.blocks[0].down.weight[1].zero_()

    def forward(self, words):
        hidden = self.embed(words) * self.scale
        for block in self.blocks:
            hidden = block(hidden)
        return self.out(hidden).transpose(1, 2)


def rows(count):
    """Rows of words, and targets of which a different number counts in each."""
    words = torch.randint(WORDS, (count, 5), generator=torch.Generator().manual_seed(count))
    targets = words.roll(1, 1).masked_fill(torch.arange(5) > words[:, :1] // 2, -100)
    return torch.utils.data.TensorDataset(words, targets)


def whole(state):
    return map_tensors(state, lambda t: (t.full_tensor() if is_sharded(t) else t).clone())


def outcome(trainer):
    state = trainer.state_dict()
    ema = state["extensions"]["EMA"]["extension"]["main"]["values"]
    return whole([state["models"], state["optimizers"]["main"]["state"], ema])


def log_of(out):
    if dist.is_initialized():
        dist.barrier()
    return read_log(f"{out}/log.jsonl")


def data_size(mesh):
    return size() // MESHES[mesh].get("tensor", 1) if size() > 1 else 1


def build(
    out,
    mesh,
    *,
    device="cpu",
    dropout=0.0,
    adam=None,
    handler=None,
    run=None,
    spare=False,
    **options,
):
    seed()
    with torch.device(device):
        model = Net(dropout)
    if spare:
        model.blocks[0].spare = nn.Linear(6, 12)
        options["plan"] = PLAN | {"blocks.*.spare": "colwise"}
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3, **adam or {})
    handler = handler or ppx.Handler(F.cross_entropy, clip_norm=0.5)
    run = {"max_epochs": 1, "out_dir": out, "extensions": [ext.EMA(0.5)]} | (run or {})
    if isinstance(handler, ppx.Handler):
        metrics = {"accuracy": ppx.metrics.accuracy}
        loader = DataLoader(rows(5), 2)
        run["evaluator"] = ppx.Evaluator(handler, model, metrics=metrics, loader=loader)
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **run)
    if "tensor" in MESHES[mesh]:
        options.setdefault("plan", PLAN)
    trainer.extend(ext.Distribute(mesh=MESHES[mesh], **options))
    return trainer


def loader_for(mesh, count=21, joined=8, **options):
    return DataLoader(rows(count), joined // data_size(mesh), **options)


def trained(out, mesh, accumulate=1, precision="fp32", **options):
    """21 rows in joined batches of 8, with clipping, an average, an evaluation and a sum."""
    handler = ppx.Handler(
        F.cross_entropy, clip_norm=0.5, accumulate=accumulate, precision=precision
    )
    trainer = build(out, mesh, handler=handler, **options)
    if accumulate == 1:
        count = lambda m: ppx.report({"rows": ppx.Sum(m.batch_size)})  # noqa: E731
        trainer.extend(count, priority=999)
    trainer.extend(ext.LogReport())
    trainer.run(loader_for(mesh, 21 if accumulate == 1 else 24, 8 // accumulate))
    means = {key: trainer.manager.windows.latest[key] for key in ("train/loss", "val/loss")}
    return outcome(trainer), log_of(out), means


def own_step(out, mesh):
    """The script's own backward pass and clipping, whose norm is a DTensor."""

    def step(manager, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        ppx.weighted(manager, loss, (batch[1] != -100).sum()).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        ppx.report({"partial": model.out.bias.detach().square().sum()})
        optimizer.step()
        return {"norm": norm}

    trainer = build(out, mesh, handler=step)
    model, optimizer = trainer.models["main"], trainer.optimizers["main"]
    trainer.extend(ext.LogReport())
    trainer.run(loader_for(mesh, 16))
    return outcome(trainer), log_of(out)


def lora(out, device="cpu"):
    """The plan names layers that have adapters by now. Both factors start with values."""
    seed()
    with torch.device(device):
        model = Net()
    layers = {"target_modules": ["up", "down"], "modules_to_save": ["out"]}
    config = peft.LoraConfig(r=2, init_lora_weights=False, **layers)
    model = peft.inject_adapter_in_model(config, model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)
    handler = ppx.Handler(F.cross_entropy, clip_norm=0.05)
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=1, out_dir=out)
    trainer.extend(ext.Distribute(mesh=MESHES["shard-tensor"], plan=PLAN))
    trainer.run(loader_for("shard-tensor", 16))
    return whole(dict(model.state_dict()))


def unused_layer(out, device="cpu"):
    """A layer that the plan splits is never called. Weight decay must leave it alone."""
    trainer = build(out, "shard-tensor", adam={"weight_decay": 0.1}, spare=True)
    trainer.run(loader_for("shard-tensor", 16))
    return whole(dict(trainer.models["main"].state_dict()))


LIKE_ONE_PROCESS = {
    "unused layer": unused_layer,
    "shard-tensor": partial(trained, mesh="shard-tensor", device="meta", adam={"foreach": True}),
    "replicate-tensor": partial(trained, mesh="replicate-tensor", adam={"fused": True}),
    "tensor": partial(trained, mesh="tensor", activation_checkpointing=True, precision="fp16"),
    "replicate-shard": partial(trained, mesh="replicate-shard", accumulate=2, device="meta"),
    "replicate": partial(trained, mesh="replicate", device="meta"),
    "lora": lora,
    "own step": partial(own_step, mesh="shard"),
}


def resumed(out):
    """With dropout and shuffling, and with peers that the script has seeded differently."""

    def run(out, *extensions):
        options = {"dropout": 0.3, "device": "meta", "run": {"max_epochs": 2}}
        trainer = build(out, "shard-tensor", activation_checkpointing=True, **options)
        seed(rank())
        for extension in (ext.LogReport(), *extensions):
            trainer.extend(extension)
        trainer.extend(ext.Checkpoint(), trigger=(3, "iteration"))
        trainer.run(loader_for("shard-tensor", 16, shuffle=True))
        return outcome(trainer), log_of(out)

    with contextlib.suppress(Killed):
        run(out, kill_at(4))
    dist.barrier()
    return run(out), run(out + "-straight")


def one_step_on(out, mesh):
    """Take up the run in `out`, whatever has written it, and make one more update."""
    trainer, seen = build(out, mesh, device="meta"), {}
    trainer.extend(
        lambda m: seen.update(arrived=outcome(trainer), start=m.iteration),
        trigger=ppx.triggers.On("before_train"),
        phase="last",
    )

    def note(manager):
        if manager.iteration > seen["start"] + 1:
            raise Killed
        seen.update(left=outcome(trainer), rows=manager.batch[0].tolist())

    trainer.extend(note, priority=0)
    trainer.extend(ext.Checkpoint(), trigger=(1, "iteration"))
    with contextlib.suppress(Killed):
        trainer.run(DataLoader(rows(64), 1, shuffle=True))
    return seen


TOUR = ["shard-tensor", "replicate-shard", "tensor", "replicate"]


def tour(out):
    """One process has begun this run, and will go on with it."""
    steps = []
    for mesh in TOUR:
        steps.append(one_step_on(out, mesh))
        dist.barrier()
    return steps


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(2))

    def forward(self, inputs):
        return self.layers[1](self.layers[0](inputs))


def wide(out, mesh, iterations, model=None, keep=3, **options):
    with torch.device("meta"):
        model = model or Wide()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, 0.9)
    run = {"max_iterations": iterations, "out_dir": out}
    trainer = ppx.Trainer(ppx.Handler(F.mse_loss), models=model, optimizers=optimizer, **run)
    trainer.extend(ext.Distribute(mesh=mesh, **options))
    trainer.extend(ext.Checkpoint(keep=keep), trigger=(1, "iteration"))
    trainer.run([(torch.ones(1, 1024), torch.zeros(1, 1024))] * 16)
    dist.barrier()
    return trainer


def bytes_read(out):
    """Two ranks' files are read by four. A checkpoint whose last file is damaged is passed over."""
    wide(out, {"replicate": 2, "shard": 2}, 2)
    newest = Path(out, "checkpoints/iter_2.pt")
    stored = sum(file.stat().st_size for file in newest.glob("shards/*"))
    read, buffers = ShardFile._read, []

    def noted(*arguments):
        buffers.append(read(*arguments))
        return buffers[-1]

    with mock.patch.object(ShardFile, "_read", noted):
        wide(out, {"shard": 4}, 2)
    share = sum(buffer.untyped_storage().nbytes() for buffer in buffers) / stored
    dist.barrier()
    if rank() == 0:
        data = bytearray((newest / "shards/1.bin").read_bytes())
        data[2**21 - 1] ^= 1  # The last row of the first weight, which only rank 3 reads.
        (newest / "shards/1.bin").write_bytes(data)
    dist.barrier()
    iteration = wide(out, {"shard": 4}, 1).iteration
    return share, iteration, sorted(os.listdir(newest.parent))


def frozen(out):
    """The first layer is frozen. The run is resumed on its own mesh, and then on another."""
    packs = []
    for iterations, mesh in [(2, {"shard": 4}), (3, {"shard": 4}), (4, {"shard": 2})]:
        with torch.device("meta"):
            model = Wide()
        model.layers[0].requires_grad_(False)
        seed(iterations)  # Only the checkpoint can give the frozen layer its first values again.
        wide(out, mesh, iterations, model, keep=2 if iterations < 4 else 1)
        stored = Path(out, f"checkpoints/iter_{iterations}.pt/shards").iterdir()
        names = {
            path.name: (path / "state.pt").stat().st_mtime_ns for path in Path(out).glob("frozen/*")
        }
        weight = whole(model.layers[0].weight.detach())
        packs.append((names, sum(file.stat().st_size for file in stored), weight[::100, ::100]))
        dist.barrier()
    return packs


def from_safetensors(out):
    seed(5)
    weights = {k: v for k, v in Net().state_dict().items() if k != "out.weight"}
    if rank() == 0:
        safetensors.torch.save_file(weights, "pretrained.safetensors")
        safetensors.torch.save_file(weights | {"head": torch.ones(1)}, "other.safetensors")
    dist.barrier()
    trainer = build(out, "shard-tensor", device="meta", init="pretrained.safetensors")
    seen = []
    note = lambda m: seen.append(whole(m.models["main"].state_dict()))  # noqa: E731
    trainer.extend(note, trigger=ppx.triggers.On("before_train"))
    trainer.run(loader_for("shard-tensor", 8))
    left = ppx.load_weights(trainer.models["main"], "other.safetensors", strict=False)
    assert left == {"head": "not in the model"}
    return seen[0], weights | {"out.weight": weights["embed.weight"]}


def llama(out, device="meta"):
    """A model of transformers, with its own plan, initialiser and activation checkpointing."""
    seed()
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    with torch.device(device):
        model = LlamaForCausalLM(config)
    handler, optimizer = ppx.Handler(), torch.optim.SGD(model.parameters(), 0.5)
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=1, out_dir=out)
    trainer.extend(ext.Distribute(mesh=MESHES["shard-tensor"], activation_checkpointing=True))
    data = [{"input_ids": words, "labels": targets} for words, targets in rows(8)]
    trainer.run(DataLoader(data, 4 // data_size("shard-tensor")))
    # An evaluator that knows nothing of the run.
    evaluator = ppx.Evaluator(ppx.Handler(), model)
    logits = evaluator.predict(DataLoader(data[:3], 1), lambda m, b: m(**b).logits, bar=False)
    return whole(dict(model.state_dict())), logits, evaluator.run(DataLoader(data[:3], 1))


def bfloat16(out):
    trainer, seen = build(out, "shard", mixed_precision="bf16"), set()
    model = trainer.models["main"]
    model.scale = model.scale.bfloat16()
    model.blocks[0].drop = nn.BatchNorm1d(5)  # Its running statistics stay in float32.
    model.blocks[0].up.register_forward_hook(lambda _, __, y: seen.add(f"layer {y.dtype}"))
    trainer.extend(lambda m: seen.add(f"output {m.outputs.output.dtype}"))
    trainer.run(loader_for("shard", 8))
    return sorted(seen | {f"shard {model.out.weight.dtype}"})


def accumulating(out):
    """What a rank holds of the gradients when the second micro-batch begins."""
    handler = ppx.Handler(F.cross_entropy, accumulate=2)
    trainer, held = build(out, "shard", handler=handler), []

    def note(_):
        gradient = trainer.optimizers["main"].param_groups[0]["params"][3].grad
        held.append(None if gradient is None else list(gradient.to_local().shape))

    handler.listeners.append(note)
    trainer.run(loader_for("shard", 8, 4))
    return held


def refusals(out):
    def run(loader=None, **options):
        trainer = build(out, "replicate-tensor", **options)
        return error_of(lambda: trainer.run(loader or loader_for("replicate-tensor")))

    def without(name):
        return {key: style for key, style in PLAN.items() if key != name}

    with mock.patch.dict(MESHES, {"replicate-tensor": {"tensor": 3}}):
        misfit = run()
    return {
        "sampler": run(DataLoader(rows(8), 2, sampler=DistributedSampler(rows(8)))),
        "norm": run(plan=without("blocks.*.head_norm")),
        "tied": run(plan=without("out")),
        "misfit": misfit,
    }


def failed_peer(out):
    """Only the second peer of one pair cannot read a batch. All four save, and raise."""

    def collate(samples):
        if rank() == 3 and trainer.iteration == 1:
            raise OSError("unreadable")
        return torch.utils.data.default_collate(samples)

    trainer = build(out, "shard-tensor")
    trainer.extend(ext.Checkpoint())
    error = error_of(lambda: trainer.run(loader_for("shard-tensor", collate_fn=collate)))
    dist.barrier()
    return error, os.listdir(f"{out}/checkpoints")


OTHERS = [
    resumed,
    tour,
    bytes_read,
    frozen,
    from_safetensors,
    llama,
    bfloat16,
    accumulating,
    refusals,
    failed_peer,
]

if __name__ == "__main__":
    warnings.simplefilter("error", ppx.InexactResumeWarning)
    others = {scenario.__name__: scenario for scenario in OTHERS}
    run_scenarios(LIKE_ONE_PROCESS | streams.SCENARIOS | others, sys.argv[1:])
