from pathlib import Path

from tests.ranks import on_ranks


def test_two_ranks_train_as_in_ppe_and_resume_exactly():
    assert on_ranks(2, Path(__file__).with_name("on_ranks.py")).stdout.count("agrees") == 2
