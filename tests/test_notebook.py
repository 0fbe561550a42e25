"""Cells run in a real Jupyter kernel, which is interrupted as its stop button would do it."""

from pathlib import Path

import pytest
from jupyter_client.manager import KernelManager

from tests.support import child_environment

SET_UP = """
import os, pathlib, time
import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import assert_same, make_loader, make_trainer, weights

def wait_for_the_button(manager):
    if manager.iteration == 8 and not os.path.exists("pressed"):
        print("ready", flush=True)
        while not os.path.exists("pressed"):
            time.sleep(0.01)

def build(*extensions, out_dir="result"):
    extensions = [ext.ProgressBar(), ext.PrintReport(), *extensions]
    return make_trainer(evaluate=True, max_epochs=3, extensions=extensions, out_dir=out_dir)

def slow(batches):
    for batch in batches:
        time.sleep(0.1)
        yield batch
"""


class Cell:
    """What a front end would show of one cell."""

    def __init__(self):
        self.displays, self.drawings, self.text, self.error = {}, [], "", None

    def take(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind in ("display_data", "update_display_data"):
            self.displays[content["transient"]["display_id"]] = content["data"]["text/html"]
            self.drawings.append(content["data"]["text/html"])
        elif kind == "stream":
            self.text += content["text"]
        elif kind == "error":
            self.error = content["ename"], content["evalue"]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("jupyter"))
    environment = child_environment(IPYTHONDIR=home)
    # Jupyter picks its ports before the kernel binds them, and another test could come between.
    manager = KernelManager(transport="ipc", ip=f"{home}/k")
    manager.start_kernel(env=environment, cwd=home)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(200)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def run(kernel):
    manager, client = kernel

    def run(code, error=None):
        cell = Cell()

        def take(message):
            cell.take(message)
            if "ready" in cell.text and not Path("pressed").exists():
                manager.interrupt_kernel()
                Path("pressed").touch()

        client.execute_interactive(code, output_hook=take, timeout=200, stop_on_error=False)
        assert (cell.error and cell.error[0]) == error, cell.error
        return cell

    run(f"{SET_UP}\nos.chdir({str(Path.cwd())!r})")
    return run


def test_a_run_shows_one_bar_and_one_table(run):
    cell = run(
        "trainer = build()\n"
        "trainer.extend(lambda _: ppx.report({'<b>': 1}), priority=ppx.PRIORITY_WRITER)\n"
        "trainer.evaluators['val'].loader = type('Slow', (), {\n"
        "    '__iter__': lambda _: slow(make_loader(12)), '__len__': lambda _: 3})()\n"
        "trainer.run(make_loader())"
    )
    bar, table = cell.displays.values()
    assert cell.text == ""
    assert bar.count("<progress") == 1
    assert 'value="18" max="18"' in bar
    assert "epoch 3/3 18/18" in bar
    assert any("epoch 1/3" in drawing and "/progress> val " in drawing for drawing in cell.drawings)
    assert table.count("<tr>") == 4
    assert "<th>val/accuracy</th>" in table
    assert "&lt;b&gt;" in table
    assert "<b>" not in bar + table
    cell = run("found = trainer.evaluators['val'].predict(slow(make_loader(32)))")
    assert "predict" in cell.drawings[0]
    assert [*cell.displays.values(), cell.text] == ["", ""]


def test_an_interrupted_run_goes_on_in_the_next_cell(run):
    run("straight = build(out_dir='straight'); straight.run(make_loader(shuffle=True))")
    run("trainer = build(wait_for_the_button, ext.Checkpoint(), ext.LogReport())")
    train = "trainer.run(make_loader(shuffle=True))"
    assert "iter_" in run(train, error="KeyboardInterrupt").text
    bar, table = run(train).displays.values()
    assert "18/18" in bar
    assert table.count("<tr>") == 4
    run("assert_same(weights(trainer), weights(straight))")
    again = run(train)
    assert "Nothing to do" in again.text
    assert not again.displays


def test_a_cell_that_builds_the_run_resumes_it(run):
    run("straight = build(out_dir='straight'); straight.run(make_loader(shuffle=True))")
    cell = (
        "trainer = build(wait_for_the_button, ext.Checkpoint(), ext.LogReport())\n"
        "trainer.run(make_loader(shuffle=True))"
    )
    run(cell, error="KeyboardInterrupt")
    assert "Resuming" in run(cell).text
    assert "Nothing to do" in run(cell).text
    run("assert_same(weights(trainer), weights(straight))")
    assert len(Path("result/log.jsonl").read_text().splitlines()) == 3


def test_without_a_checkpoint_the_interrupt_comes_at_once(run):
    run("trainer = build(wait_for_the_button)")
    run("trainer.run(make_loader())", error="KeyboardInterrupt")
    assert "18/18" in next(iter(run("trainer.run(make_loader())").displays.values()))
