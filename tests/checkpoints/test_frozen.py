"""Large tensors that do not change are stored once."""

import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.checkpoints.parts import BASE, flip, make_frozen_model, names, train_frozen
from tests.support import Killed, assert_same, kill_at, seed


def copies(folder="result"):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()) / BASE


def saved(iteration, folder="result/checkpoints"):
    return ppx.load_checkpoint(f"{folder}/iter_{iteration}.pt")["models"]["main"]


def test_checkpoints_and_bests_share_one_copy_over_resumes():
    def parts():
        return ext.KeepBest("train/loss", "min", keep=2), ext.EMA(0.5)

    with pytest.raises(Killed):
        train_frozen(*parts(), kill_at(3))
    (pack,) = Path("result/frozen").iterdir()
    written = pack.stat().st_mtime_ns
    resumed = train_frozen(*parts())
    assert (copies() < 1.2, pack.stat().st_mtime_ns) == (True, written)
    assert_same(resumed[6], train_frozen(*parts(), out_dir="straight")[6])
    assert_same(saved(6), resumed[6])
    ppx.load_weights(other := make_frozen_model(1), "result/best")
    assert_same(other[1].weight.data, resumed[6]["1.weight"])


CHANGES = {
    "data": lambda weight: weight.data[77, 5].add_(1),
    "numpy": lambda weight: weight.numpy().__setitem__((1, 2), weight[1, 2].item() + 1),
    "swap": lambda weight: weight.data[:2].copy_(weight.data[:2].flip(0)),
    "replaced": lambda weight: setattr(weight, "data", weight.data * 1.01),
    "thawed": lambda weight: weight.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("when", [{1}, {3}, {4}, {1, 2, 3, 4, 5, 6, 7, 8}])
def test_a_frozen_tensor_that_changes_is_never_saved_stale(change, when, monkeypatch):
    def meddle(manager):
        if manager.iteration in when:
            change(manager.models["main"][1].weight)

    monkeypatch.setattr("ppx_hooks.checkpoints.frozen._LEAST_PACK", 10_000)
    history = train_frozen(meddle, model=make_frozen_model(width=80), epochs=4, keep=None)
    assert_same({iteration: saved(iteration) for iteration in history}, history)
    assert Path("result/frozen").exists() or 1 in when


def test_a_shared_file_goes_only_when_nothing_needs_it():
    def meddle(manager):
        if manager.iteration in (3, 9):
            manager.models["main"][1].weight.data.mul_(2)
        if manager.iteration == 8:  # The first checkpoint is long written.
            shutil.copy("result/checkpoints/iter_2.pt", "result/mine.pt")

    history = train_frozen(meddle, epochs=9)
    assert len(names("result/frozen")) == 2  # Of three.
    assert_same(ppx.load_checkpoint("result/mine.pt")["models"]["main"], history[2])
    Path("result/mine.pt").unlink()
    train_frozen(model=make_frozen_model(1), epochs=1, resume="fresh")
    assert_same(saved(18, "result/checkpoints/old1"), history[18])
    assert len(names("result/frozen")) == 2


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: flip(path, 99999)])
def test_the_scripts_model_stands_in_for_a_lost_shared_file(harm):
    history = train_frozen(epochs=2)
    harm(*Path("result/frozen").iterdir())
    for load in (ppx.load_checkpoint, lambda path: ppx.load_weights(make_frozen_model(1), path)):
        with pytest.raises(ppx.DamagedCheckpointError, match=r"'1\.weight'.*frozen folder"):
            load("result")
    with pytest.raises(ppx.DamagedCheckpointError):
        train_frozen(model=make_frozen_model(1))
    ppx.load_weights(model := make_frozen_model(), "result")
    assert_same(model.state_dict(), history[4])
    assert_same(
        ppx.load_checkpoint("result", models=make_frozen_model())["models"]["main"], history[4]
    )
    assert_same(train_frozen()[6], train_frozen(out_dir="straight")[6])
    assert_same(saved(4), history[4])  # The resumed run has written the shared file again.


def test_a_shared_file_that_is_deleted_during_the_run_is_written_again():
    def delete(manager):
        if manager.iteration == 5:
            shutil.rmtree("result/frozen")

    assert_same(train_frozen(delete, background=False)[6], saved(6))


def test_a_run_that_starts_elsewhere_or_saves_elsewhere_stands_alone():
    train_frozen(epochs=1, out_dir="source")
    history = train_frozen(
        model=make_frozen_model(1), resume="source", folder="elsewhere", suffix="_a"
    )
    shutil.rmtree("source")
    Path("elsewhere").rename("moved")
    assert_same(ppx.load_checkpoint("moved/iter_6_a.pt")["models"]["main"], history[6])


def test_one_file_is_an_option_and_the_rule_for_a_small_frozen_part():
    best = ext.KeepBest("train/loss", "min", single_file=True)
    history = train_frozen(best, single_file=True)
    assert_same(torch.load("result/checkpoints/iter_6.pt")["models"]["main"], history[6])
    assert torch.load(f"{best.folder}/{best.kept[0]['file']}")["models"]["main"]["1.weight"].ndim
    model = make_frozen_model().requires_grad_()
    model[0].requires_grad_(False)
    history = train_frozen(model=model, out_dir="small")
    assert_same(torch.load("small/checkpoints/iter_6.pt")["models"]["main"], history[6])
    assert names("result") | names("small") == {"best", "checkpoints", "run.json", "status.json"}


def test_ties_come_back_and_equal_tensors_stay_apart():
    model = make_frozen_model()
    model.register_buffer("tied", model[1].weight.data)
    model.register_buffer("equal", model[1].weight.data.clone())
    train_frozen(model=model, epochs=1)
    loaded = saved(2)
    assert loaded["tied"].data_ptr() == loaded["1.weight"].data_ptr() != loaded["equal"].data_ptr()
    assert copies() < 1.1


def test_the_adapter_of_a_lora_run_is_exported_alone():
    def lora():
        seed()
        config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=20000)
        adapter = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapter)

    model, tokens = lora(), torch.randint(99, (2, 5))
    optimizer = torch.optim.AdamW(model.parameters())
    parts = {"max_epochs": 3, "extensions": [ext.Checkpoint()]}
    trainer = ppx.Trainer(ppx.Handler(), models=model, optimizers=optimizer, **parts)
    trainer.run([{"input_ids": tokens, "labels": tokens}])
    assert Path("result/checkpoints/iter_3.pt").stat().st_size < 100_000
    ppx.export_safetensors("result", "adapter.safetensors", trained_only=True)
    trained = {key: p.data for key, p in model.named_parameters() if p.requires_grad}
    assert_same(safetensors.torch.load_file("adapter.safetensors"), trained)
    ppx.load_weights(other := lora(), "adapter.safetensors", strict=False)
    assert_same(other.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="which parameters were trained"):
        ppx.export_safetensors("adapter.safetensors", "again.safetensors", trained_only=True)
