from pathlib import Path

from tests.support import torchrun


def test_two_ranks_predict_and_measure_as_one_process():
    output = torchrun(2, Path(__file__).with_name("on_ranks.py")).stdout
    assert "rank 0 agrees" in output
    assert "rank 1 agrees" in output
