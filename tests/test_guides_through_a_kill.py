"""The guides on stages, folds and pretraining do what a hand-written loop does, killed or not."""

import copy
import itertools
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset

import ppx_hooks as ppx
from tests.ranks import on_ranks
from tests.support import ROOT, Killed, assert_same, kill_at
from tests.test_docs import PRETRAINED, samples_of, tiny_gpt2, tiny_pretrained  # noqa: F401


def blocks_of(page, pretrained=PRETRAINED):
    blocks = samples_of(ROOT / f"docs/how-to/{page}.md")
    return [block.replace(PRETRAINED, str(pretrained)) for block in blocks]


def executed(blocks):
    names = {"__name__": "__main__"}
    exec("\n".join(blocks), names)
    return names


def run_until_killed(blocks, iteration, out_dir="result"):
    run = ppx.Trainer.run

    def with_a_kill(trainer, *loaders):
        if Path(trainer.manager.out_dir).absolute() == Path(out_dir).absolute():
            trainer.extend(kill_at(iteration))
        run(trainer, *loaders)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(ppx.Trainer, "run", with_a_kill)
        executed(blocks)


def test_stages(tiny_pretrained, capsys):  # noqa: F811
    blocks = blocks_of("stages", tiny_pretrained)
    for iteration in (10, 18, 21):
        run_until_killed(blocks, iteration)
    resumed = executed(blocks)
    assert resumed["trainer"].iteration == 8 + 8 + 4 + 2
    os.rename("result", "killed")
    assert_same(resumed["model"].state_dict(), executed(blocks)["model"].state_dict())
    assert "cannot load" not in capsys.readouterr().err

    names = executed(blocks[:1])
    model, optimizer = names["model"].train(), names["optimizer"]
    sgd = torch.optim.SGD([torch.ones(1)])
    share, samples, rates = resumed["cosine"](sgd, 32).lr_lambdas[0], 0, [1e-3, 5e-5]
    for epoch, accumulate in enumerate([1, 1, 2, 4]):
        if epoch == 1:
            body = model.base_model.requires_grad_(True)
            optimizer.add_param_group({"params": body.parameters()})
        batches = iter(names["train_loader"])
        while taken := list(itertools.islice(batches, accumulate)):
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                group["lr"] = rate * share(samples // 4)
            optimizer.zero_grad()
            for batch in taken:
                (model(**batch).loss / accumulate).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            samples += 4 * accumulate
    torch.testing.assert_close(resumed["model"].state_dict(), model.state_dict(), atol=2e-6, rtol=0)


def test_k_fold():
    blocks = blocks_of("k-fold")
    run_until_killed(blocks, 15, "folds/1")
    names = executed(blocks)
    digits, labels, logits = names["digits"], names["labels"], names["held_out_logits"]
    folds = names["StratifiedKFold"](3, shuffle=True, random_state=0).split(labels, labels)
    for fold, (train, held_out) in enumerate(folds):
        model = copy.deepcopy(names["model"])
        torch.manual_seed(fold)
        for layer in (model[0], model[3]):
            layer.reset_parameters()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for _ in range(3):
            for inputs, target in DataLoader(Subset(digits, train), 128, shuffle=True):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), target).backward()
                optimizer.step()
        inputs, target = digits[held_out]
        expected = model.eval()(inputs).detach()
        torch.testing.assert_close(logits[held_out], expected)
        accuracy = (expected.argmax(1) == target).double().mean().item()
        assert 0.85 < names["scores"][fold] == pytest.approx(accuracy)


# Each rank notes its batches, saves every third update, and dies at the one that it is told.
_BEFORE_THE_RUN = """
import os, signal
def note(manager):
    name = f"{os.environ['NOTES']}/{manager.ranks.rank}-{manager.iteration}.pt"
    torch.save(manager.batch["input_ids"], name)
    if manager.iteration == int(os.environ["KILL"]):
        os.kill(os.getpid(), signal.SIGKILL)
trainer.extend(note)
"""


def test_pretraining_on_two_ranks_with_workers(tiny_pretrained):  # noqa: F811
    corpus, *blocks = blocks_of("pretrain", tiny_pretrained)
    executed([corpus])
    script = "\n".join(blocks).replace("trainer.run(", f"{_BEFORE_THE_RUN}\ntrainer.run(")
    script = script.replace(
        '(), trigger=(30, "minute")', '(background=False), trigger=(3, "iteration")'
    )
    Path("pretrain.py").write_text(script)

    def outcome(notes, kills):
        os.mkdir(notes)
        for kill in (*kills, -1):
            done = on_ranks(2, "pretrain.py", check=kill < 0, NOTES=notes, KILL=str(kill))
            assert kill < 0 or -9 in done.returncode, done.stderr
            assert "exactly" not in done.stderr
        os.rename("result", f"{notes}_result")
        batches = {path.stem: torch.load(path) for path in Path(notes).iterdir()}
        return batches, ppx.load_checkpoint(f"{notes}_result")["models"]

    straight = outcome("straight", ())
    assert_same(outcome("killed", (4, 8)), straight)
    rows = [tuple(row) for batch in straight[0].values() for row in batch.tolist()]
    assert len(set(rows)) == len(rows) == 2 * 10 * 4
