import logging

import pytest

from ppx_hooks import extensions as ext
from tests.support import idle_trainer


def run(report):
    trainer = idle_trainer(lambda _, x: {"x": x, "50%\x1b": 1}, max_epochs=1, extensions=[report])
    trainer.run([1, 2])


def test_lines_go_to_the_logger(caplog, capsys):
    with caplog.at_level(logging.INFO):
        run(ext.LineReport(logging.getLogger("mine")))
    line = r"[epoch 1, iteration 2] train/x = 1.5 | train/50%\x1b = 1"
    assert caplog.record_tuples == [("mine", logging.INFO, line)]
    assert capsys.readouterr().out == ""


def test_without_a_logger_they_are_printed(capsys):
    run(ext.LineReport(keys="train/x"))
    assert capsys.readouterr().out == "[epoch 1, iteration 2] train/x = 1.5\n"


def test_a_name_is_no_logger():
    with pytest.raises(TypeError, match=r"logging\.Logger"):
        ext.LineReport("mine")
