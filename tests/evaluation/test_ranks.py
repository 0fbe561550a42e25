from pathlib import Path

from tests.ranks import on_ranks


def test_two_ranks_predict_and_measure_as_one_process():
    output = on_ranks(2, Path(__file__).with_name("on_ranks.py")).stdout
    assert "rank 0 agrees" in output
    assert "rank 1 agrees" in output
