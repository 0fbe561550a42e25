"""The LoRA, translation and sweep examples, at their quick size on tiny random models."""

import json
import math
from pathlib import Path

import optuna
import polib
import pytest
import torch
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from tests.support import read_log
from tests.test_examples_workloads import example, run, tiny_gpt2  # noqa: F401

# ruff: noqa: F811


def test_lora_keeps_its_budget_and_exports_the_best_adapter(run, example, tiny_gpt2):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    run("lora", "--out", "run", "--model", tiny_gpt2, "--lr", 0.01)
    rows = read_log("run/log.jsonl")
    assert [row["tokens"] // 200 for row in rows] == [1, 2, 3]
    assert rows[-1]["val/perplexity"] < rows[0]["val/perplexity"]
    lora = example("lora")
    val_loader = lora.prepare(lora.parse_arguments())[2]
    base = AutoModelForCausalLM.from_pretrained(tiny_gpt2)
    exported = ppx.Evaluator(ppx.Handler(), PeftModel.from_pretrained(base, "run/adapter"))
    best = min(row["val/perplexity"] for row in rows)
    assert math.exp(exported.run(val_loader)["val/loss"]) == pytest.approx(best)


def test_translation_writes_what_the_best_weights_generate(run, example, tiny_gpt2):
    from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=256, decoder_start_token_id=0, **sizes)
    T5ForConditionalGeneration(config).save_pretrained("t5")
    AutoTokenizer.from_pretrained(tiny_gpt2, pad_token="!").save_pretrained("t5")
    catalog = polib.POFile()
    for n in range(30):
        catalog.append(polib.POEntry(msgid=f"{n} files could not be read", msgstr=f"{n} Dateien"))
    catalog.save("de.po")
    run("translation", "--out", "run", "--model", "t5", "--catalog", "de.po", "--prefix", "")
    rows = read_log("run/log.jsonl")
    assert [row["iteration"] for row in rows if "val/bleu" in row] == [0, 2, 4]
    assert rows[-1]["val/loss"] < rows[0]["val/loss"]
    translation = example("translation")
    model, task = translation.prepare(translation.parse_arguments())
    ppx.load_weights(model.eval(), "run/best")
    alone = DataLoader(task.test.dataset, collate_fn=task.collate)
    written = json.loads(Path("run/translations.json").read_text())
    assert [row["translation"] for row in written] == [task.translate(model, b)[0] for b in alone]
    assert [(row["source"], row["reference"]) for row in written] == task.test.dataset


def test_the_sweep_prunes_and_goes_on(run):
    run("sweep", "--out", "run", "--trials", 4)
    run("sweep", "--out", "run", "--trials", 7)
    journal = optuna.storages.journal.JournalFileBackend("run/study.log")
    study = optuna.load_study(study_name="digits", storage=optuna.storages.JournalStorage(journal))
    assert len({trial.params["lr"] for trial in study.trials}) == len(study.trials) == 7
    assert any(trial.state is optuna.trial.TrialState.PRUNED for trial in study.trials)
    best = study.best_trial
    assert read_log(f"run/trial_{best.number}/log.jsonl")[-1]["val/loss"] == best.value
