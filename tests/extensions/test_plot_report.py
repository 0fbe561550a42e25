import math
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ppx_hooks import extensions as ext
from ppx_hooks.extensions.logs import plot_report
from ppx_hooks.extensions.logs.curves import Curve, figure_of
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer, read_log


@pytest.fixture
def drawings(monkeypatch):
    """The points of each drawing, which is slow and so is not made."""
    made = []

    def note(curves, *_):
        made.append({key: np.transpose(c.arrays()[:2]).tolist() for key, c in curves.items()})
        return b""

    monkeypatch.setattr(plot_report, "picture_of", note)
    return made


def test_curves_are_whole_after_a_resume(drawings):
    def run(*more):
        trainer = make_trainer(evaluate=True, max_iterations=17, extensions=more)
        trainer.extend(ext.PlotReport(), trigger=(2, "iteration"))
        trainer.extend(ext.LogReport(), trigger=(2, "iteration"))
        trainer.extend(ext.Checkpoint(), trigger=(5, "iteration"))
        trainer.run(make_loader(shuffle=True))

    with pytest.raises(Killed):
        run(kill_at(9))
    assert [x for x, _ in drawings[-1]["train/loss"]] == [2, 4, 6, 8]
    run()
    assert [x for x, _ in drawings[-1]["train/loss"]] == [*range(2, 17, 2), 17]
    assert drawings[-1] == {
        key: [[row["iteration"], row[key]] for row in read_log() if key in row]
        for key in ("train/loss", "val/loss", "val/accuracy")
    }


def test_it_draws_now_and_then_and_at_the_end(drawings, monkeypatch):
    trainer = idle_trainer(lambda *_: {"x": 1}, max_epochs=1)
    monkeypatch.setattr(plot_report, "perf_counter", lambda: trainer.iteration)
    trainer.extend(ext.PlotReport(), trigger=(1, "iteration"))
    trainer.run(range(12))
    assert [len(drawing["train/x"]) for drawing in drawings] == [5, 10, 12]


def test_keys_and_epochs_on_the_x_axis(drawings, capsys):
    trainer = make_trainer(evaluate=True, max_epochs=1)
    trainer.extend(ext.PlotReport(["train/loss", "typo"], "epoch"), trigger=(3, "iteration"))
    trainer.run(make_loader())
    assert {key: [x for x, _ in xy] for key, xy in drawings[-1].items()} == {"train/loss": [0.5, 1]}
    assert "no curve of 'typo'" in capsys.readouterr().err


def test_a_real_picture_with_odd_keys_and_values():
    trainer = idle_trainer(lambda _, x: {r"$\oops{$": x}, max_epochs=1)
    trainer.extend(ext.PlotReport(filename="plots/a.png"), trigger=(1, "iteration"))
    trainer.run([math.nan, 1.0, 2.0, math.inf])
    with Image.open("result/plots/a.png") as picture:
        assert picture.size == (400, 300)
        assert (0x2B, 0x6C, 0xB0, 255) in [colour for _, colour in picture.getcolors(10**5)]
    assert sorted(p.name for p in Path("result/plots").iterdir()) == [".a.png.jsonl", "a.png"]


def test_panels():
    curve = Curve()
    curve.add(1, 1)
    keys = ["val/loss", "train/loss", "lr", "time/step", "time/extension/x", "weights/fc.bias/std"]
    axes = figure_of(dict.fromkeys(keys, curve), "epoch").axes
    assert {a.get_title("left"): len(a.lines) for a in axes} == {
        "loss": 2,
        "lr": 1,
        "time (seconds an iteration)": 2,
        "weights: std": 1,
    }


def test_many_keys_are_drawn_up_to_a_limit_that_the_picture_states(monkeypatch):
    monkeypatch.setattr("ppx_hooks.extensions.logs.curves.MOST_PANELS", 14)
    curve = Curve()
    curve.add(1, 1)
    keys = [*(f"val/recall/{n}" for n in range(30)), *(f"train/x{n}" for n in range(100))]
    figure = figure_of(dict.fromkeys(keys, curve), "epoch")
    assert [axes.get_title("left") for axes in figure.axes] == ["recall"] + [
        f"x{n}" for n in range(13)
    ]
    assert len(figure.axes[0].lines) + len(figure.axes[0].collections[0].get_paths()) == 30
    assert any("14 of 101 panels" in text.get_text() for text in figure.texts)


def test_a_long_curve_stays_small_and_keeps_its_spikes():
    curve = Curve()
    for x in range(20_001):
        curve.add(x, 1e6 if x == 777 else 2 * x)
    xs, ys, lows, highs = curve.arrays()
    assert Curve.LIMIT / 2 <= len(xs) <= Curve.LIMIT
    assert (ys != 2 * xs).sum() == 1
    assert (lows.min(), highs.max(), highs[-1]) == (0, 1e6, 40_000)
    assert len(set(np.diff(xs[:-1]))) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ext.PlotReport(x_key="step")], "x_key"),
        (lambda: [ext.PlotReport(filename="plot")], "'.png'"),
        (lambda: [ext.PlotReport("a"), ext.PlotReport("b")], "Two PlotReports"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(extensions=make()).run(make_loader())


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        ext.PlotReport()
