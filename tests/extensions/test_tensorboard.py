import argparse
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.extensions.boards import curve, read_board, steps
from tests.ranks import forked
from tests.support import (
    Killed,
    idle_trainer,
    kill_at,
    make_loader,
    make_trainer,
    read_log,
    run_python,
)


def run(*more, every=2, out="result", iterations=30):
    trainer = make_trainer(max_iterations=iterations, out_dir=out, extensions=more)
    board = ext.TensorBoard()
    trainer.extend(board, trigger=(every, "iteration"))
    trainer.extend(ext.LogReport(), trigger=(every, "iteration"))
    trainer.extend(ext.Checkpoint(background=False), trigger=(8, "iteration"))
    image = torch.zeros(3, 2, 2)
    trainer.extend(lambda _: board.writer.add_image("sample", image), trigger=(10, "iteration"))
    trainer.run(make_loader(shuffle=True))


def test_scalars_are_the_logs_means():
    run(every=4)
    expected = [(row["iteration"], np.float32(row["train/loss"])) for row in read_log()]
    assert curve(read_board(), "train/loss") == expected
    assert expected[-1][0] == 30


def test_each_step_once_after_crashes_also_for_a_reader_that_is_running():
    run(out="straight")
    live = None
    for crash in (13, 22, 23):
        with pytest.raises(Killed):
            run(kill_at(crash))
        live = live.Reload() if live else read_board()
    run()
    expected = curve(read_board("straight/tensorboard"), "train/loss")
    assert [step for step, _ in expected] == list(range(2, 31, 2))
    for board in (read_board(), live.Reload()):
        assert curve(board, "train/loss") == expected
        assert steps(board, "sample") == [10, 20, 30]
    unpurged = EventAccumulator("result/tensorboard", purge_orphaned_data=False).Reload()
    assert [(e.step, e.value) for e in unpurged.Scalars("train/loss")] == expected


def test_importing_the_package_imports_no_drawing_library():
    listed = run_python("-c", "import sys, ppx_hooks; print(*sys.modules)").stdout.split()
    assert not {"tensorboardX", "matplotlib"} & set(listed)


def test_sigkill_loses_no_step_and_the_start_method_stays_free():
    code = """
import multiprocessing, os, sys
from tests.extensions.test_tensorboard import run
def kill(manager):
    if manager.iteration == 17:
        assert multiprocessing.get_start_method(allow_none=True) is None
        os.kill(os.getpid(), 9)
run(kill)
"""
    done = forked("-c", code, check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    run()
    assert steps(read_board(), "train/loss") == list(range(2, 31, 2))


def test_the_last_partial_row_is_not_repeated_and_makes_way_for_a_longer_run():
    run(every=4, iterations=10)
    run(every=4, iterations=10)
    assert steps(read_board(), "train/loss") == [4, 8, 10]
    run(every=4, iterations=16)
    assert steps(read_board(), "train/loss") == [4, 8, 12, 16]


def test_an_earlier_run_becomes_a_run_of_its_own():
    for epochs in (3, 1):
        make_trainer(max_epochs=epochs, extensions=[ext.TensorBoard("board")]).run(make_loader())
    assert steps(read_board("board"), "train/loss") == [6]
    assert steps(read_board("board/old1"), "train/loss") == [6, 12, 18]


@pytest.mark.parametrize("how", ["back", "branch", "copy"])
def test_events_that_will_not_come_again_are_kept(how):
    def train(epochs, out_dir="result", **checkpoint):
        stock = [ext.TensorBoard("board"), ext.Checkpoint(keep=None, **checkpoint)]
        make_trainer(max_epochs=epochs, out_dir=out_dir, extensions=stock).run(make_loader())

    train(1)
    shutil.copytree("result", "copy")
    train(4)
    resume = how == "copy" or "result/checkpoints/iter_6.pt"
    train(2, "result" if how == "back" else how, resume=resume)
    assert steps(read_board("board"), "train/loss") == [6, 12]
    assert steps(read_board("board/old1"), "train/loss") == [6, 12, 18, 24]


def test_odd_keys_and_values():
    values = {"a b": 1, "a:b": torch.tensor(2, dtype=torch.bfloat16), "a_b": 1e300, "text": "x"}
    idle_trainer(lambda *_: values, max_epochs=1, extensions=[ext.TensorBoard()]).run([0])
    board = read_board()
    found = {tag: curve(board, tag)[0][1] for tag in board.Tags()["tensors"] if "/" in tag}
    assert found == {"train/a b": 1, "train/a:b": 2, "train/a_b": np.inf}


def test_keys_choose_the_scalars():
    make_trainer(evaluate=True, extensions=[ext.TensorBoard(keys="val/loss")]).run(make_loader())
    assert read_board().Tags()["tensors"] == ["val/loss"]


def test_hyperparameters():
    given = argparse.Namespace(
        lr=np.float32(0.5), net={"deep": True}, out=Path("a"), seed=None, act=torch.relu
    )
    given.entropy, given.steps = 2**100, 3
    make_trainer(extensions=[ext.TensorBoard(hparams=given)]).run(make_loader())
    content = read_board().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    assert {key: value.ListFields()[0][1] for key, value in found.items()} == {
        "lr": 0.5,
        "net.deep": True,
        "out": "a",
        "seed": "None",
        "act": "relu",
        "entropy": str(2**100),
        "steps": 3,
    }


@pytest.mark.parametrize(
    ("histograms", "kinds"),
    [(False, set()), ("weights", {"weights"}), (True, {"weights", "gradients"})],
)
def test_histograms_are_opt_in(histograms, kinds):
    make_trainer(extensions=[ext.TensorBoard(histograms=histograms)]).run(make_loader())
    board = read_board()
    assert {tag.split("/")[0] for tag in board.Tags()["tensors"] if "0.weight" in tag} == kinds
    for kind in kinds:
        rows = curve(board, f"{kind}/0.weight")
        assert [(step, sum(n for *_, n in buckets)) for step, buckets in rows] == [
            (6, 32),
            (12, 32),
        ]


def test_histograms_leave_out_what_is_not_finite():
    trainer = idle_trainer(max_epochs=1, extensions=[ext.TensorBoard(histograms=True)])
    model = trainer.models["main"].bfloat16()
    model[0].weight.data.fill_(torch.nan)
    model[3].bias.data = torch.tensor([torch.inf, 1e30, 1e30], dtype=torch.bfloat16)
    trainer.run([0])
    board = read_board()
    assert "weights/0.weight" not in board.Tags()["tensors"]
    assert sum(n for *_, n in curve(board, "weights/3.bias")[0][1]) == 2


def test_the_writer_works_before_and_after_the_run():
    board = ext.TensorBoard()
    board.writer.add_text("note", "hello")
    make_trainer(extensions=[board]).run(make_loader())
    board.writer.add_scalars("test", {"loss": 0.5})
    board.writer.close()
    assert steps(read_board(), "note/text_summary") == [0]
    assert curve(read_board(), "test/loss") == [(12, 0.5)]


def test_a_report_before_training_is_step_0():
    trainer = make_trainer(extensions=[ext.TensorBoard()])
    trainer.extend(
        lambda _: ppx.report({"x": 1}), trigger=ppx.triggers.On("before_train"), priority=300
    )
    trainer.run(make_loader())
    assert curve(read_board(), "x") == [(0, 1)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ext.TensorBoard(["train/loss"])], "keys="),
        (lambda: [ext.TensorBoard(histograms="grads")], "'gradients'"),
        (lambda: [ext.TensorBoard(hparams=[1])], "hparams must"),
        (lambda: [ext.TensorBoard(ranks=[-1])], "A rank"),
        (lambda: [ext.TensorBoard(ranks=[1])], "0 to 0"),
        (lambda: [ext.TensorBoard(), ext.TensorBoard()], "Two TensorBoards"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer(extensions=make()).run(make_loader())


def test_a_rerun_keeps_the_events_of_a_branch_that_shares_its_folder():
    for epochs, out_dir, resume in [(1, "a", True), (3, "b", "a"), (1, "a", True)]:
        stock = [ext.TensorBoard("board"), ext.Checkpoint(resume=resume)]
        make_trainer(max_epochs=epochs, out_dir=out_dir, extensions=stock).run(make_loader())
    assert steps(read_board("board/old1"), "train/loss") == [6, 12, 18]
