from pathlib import Path

import pytest
import torch
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.hooks import LoadCheckpointHook, SaveCheckpointHook
from tests.support import Killed, assert_same, kill_at, make_loader, make_trainer, weights


def run(*extensions, epochs=4, out="result", prepare=lambda model: None):
    """Return the trainer, with the iteration and the weights that it started from."""
    trainer = make_trainer(max_epochs=epochs, out_dir=out, extensions=extensions)
    prepare(trainer.models["main"])

    def note(manager):
        trainer.start = manager.iteration, weights(trainer)

    trainer.extend(note, trigger=ppx.triggers.On("before_train"))
    trainer.run(make_loader(8, shuffle=True))
    return trainer


def names(folder):
    return {path.name for path in Path(folder).glob("*.pt")}


def test_saves_after_epochs_5_10_15_and_at_the_end():
    run(SaveCheckpointHook(5, "saved", "_a"), epochs=21)
    assert names("saved") == {f"iter_{2 * epoch}_a.pt" for epoch in (5, 10, 15, 20, 21)}


@pytest.mark.parametrize("load", [[], [LoadCheckpointHook]])
def test_a_rerun_resumes_exactly(load):
    with pytest.raises(Killed):
        run(SaveCheckpointHook(), kill_at(5))
    trainer = run(SaveCheckpointHook(), *(make() for make in load))
    assert trainer.start[0] == 4
    assert_same(weights(trainer), weights(run(out="straight")))


@pytest.mark.parametrize(("epoch", "start"), [(-1, 6), ("-1", 6), (1, 2), ("2", 4)])
def test_loads_an_epoch_with_no_saver(epoch, start):
    run(SaveCheckpointHook(1, "saved", "_a"), epochs=3)
    trainer = run(LoadCheckpointHook("saved", epoch, suffix="_a"), out="second")
    assert trainer.start[0] == start
    assert_same(weights(trainer), weights(run(out="straight")))


@pytest.mark.parametrize("out", ["result", "second"])
@pytest.mark.parametrize("saver", [SaveCheckpointHook, ext.Checkpoint])
def test_an_older_epoch_wins_over_the_newest_but_not_over_the_runs_own_progress(out, saver):
    straight = weights(run(SaveCheckpointHook()))
    starts = []

    def again(*more):
        note = ppx.make_extension(ppx.triggers.On("before_train"))(
            lambda manager: starts.append(manager.iteration)
        )
        load = LoadCheckpointHook("result/checkpoints", 1, priority=500)
        return run(saver(), load, note, *more, out=out)

    with pytest.raises(Killed):
        again(kill_at(7))
    assert_same(weights(again()), straight)
    assert starts == [2, 6]


def test_the_latest_sound_one():
    run(SaveCheckpointHook(), epochs=3)
    newest = Path("result/checkpoints/iter_6.pt")
    newest.write_bytes(newest.read_bytes()[:100])
    assert run(LoadCheckpointHook()).start[0] == 4
    assert run(LoadCheckpointHook(epoch=1)).start[0] == 2
    with pytest.raises(FileNotFoundError, match=r"epoch 3.*\[1, 2\]"):
        run(LoadCheckpointHook(epoch=3))


def test_finding_none_is_an_error():
    with pytest.raises(FileNotFoundError, match="found no"):
        run(LoadCheckpointHook(), SaveCheckpointHook())
    run(SaveCheckpointHook(), epochs=1.5)
    with pytest.raises(FileNotFoundError, match="found no iter_<number>_b"):
        run(LoadCheckpointHook(suffix="_b"))
    with pytest.raises(FileNotFoundError, match="end of epoch 2"):
        run(LoadCheckpointHook(epoch=2))


def test_finetune_loads_weights_alone_and_then_resumes_itself():
    trained = weights(run(SaveCheckpointHook()))

    def tune(*more, out="tuned"):
        return run(
            LoadCheckpointHook("result", finetune=True), SaveCheckpointHook(), *more, out=out
        )

    straight = tune(out="straight")
    assert_same(straight.start, (0, trained))
    by_hand = run(out="by_hand", prepare=lambda model: model.load_state_dict(trained))
    assert_same(weights(straight), weights(by_hand))
    with pytest.raises(Killed):
        tune(kill_at(5))
    resumed = tune()
    assert resumed.start[0] == 4
    assert_same(weights(resumed), weights(straight))
    with pytest.raises(ValueError, match="another out_dir"):
        tune(out="result")


def test_strict(capsys):
    trained = weights(run(SaveCheckpointHook()))

    def tune(**options):
        hook = LoadCheckpointHook("result", finetune=True, **options)
        return run(hook, out="tuned", prepare=lambda model: model.add_module("3", nn.Linear(8, 5)))

    with pytest.raises(ValueError, match=r"3\.weight"):
        tune(strict=True)
    assert torch.equal(tune().start[1]["0.weight"], trained["0.weight"])
    assert "but for 3.weight, 3.bias" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SaveCheckpointHook(0), "interval"),
        (lambda: SaveCheckpointHook("saved"), "interval"),
        (lambda: LoadCheckpointHook(epoch=-2), "epoch"),
        (lambda: LoadCheckpointHook(epoch="last"), "epoch"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("finetune", [False, True])
def test_a_rerun_goes_on_whatever_has_become_of_the_source(finetune):
    def again(epochs):
        load = LoadCheckpointHook("source/checkpoints", finetune=finetune)
        return run(load, SaveCheckpointHook(), epochs=epochs).start[0]

    run(SaveCheckpointHook(), epochs=1, out="source")
    again(3)
    run(SaveCheckpointHook(), epochs=2, out="source")
    assert again(4) == 6
    Path("source").rename("archived")
    assert again(5) == 8


def test_text_is_not_taken_for_true():
    with pytest.raises(TypeError, match="finetune must be True or False"):
        LoadCheckpointHook(finetune="no")
