from pathlib import Path

from tests.support import torchrun


def test_two_ranks_train_as_in_ppe_and_resume_exactly():
    assert torchrun(2, Path(__file__).with_name("on_ranks.py")).stdout.count("agrees") == 2
