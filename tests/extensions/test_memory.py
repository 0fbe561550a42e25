import gc
import mmap

import psutil
import pytest
import torch

from ppx_hooks import extensions as ext
from tests.support import idle_trainer, read_log


def test_every_row_has_the_current_memory_and_the_peak():
    def step(manager, mebibytes):
        held.clear()
        if mebibytes:  # New pages: malloc might hand out some that earlier tests have touched.
            held.append(torch.frombuffer(mmap.mmap(-1, mebibytes * 2**20), dtype=torch.uint8))
            held[0].fill_(1)

    gc.collect()
    held, trainer = [], idle_trainer(step)
    trainer.extend(ext.Memory())
    trainer.extend(ext.LogReport(), trigger=(1, "iteration"))
    trainer.run([0, 100, 0])
    before, during, after = read_log()[3:]
    assert during["memory/process"] - before["memory/process"] == pytest.approx(100, abs=10)
    assert after["memory/process"] == pytest.approx(
        psutil.Process().memory_info().rss / 2**20, 0.05
    )
    assert after["memory/process_peak"] > after["memory/process"] + 90
    assert "memory/device" not in after


def test_its_trigger_reports_to_other_extensions():
    trainer, seen = idle_trainer(max_epochs=1), []
    trainer.extend(ext.Memory(), trigger=(2, "iteration"))
    trainer.extend(lambda manager: seen.append("memory/process" in manager.observation))
    trainer.run(range(4))
    assert seen == [False, True, False, True]
