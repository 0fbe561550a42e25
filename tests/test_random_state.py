import random

import numpy as np
import pytest
import torch

from ppx_hooks._support.generators import Streams, Touched
from tests.support import seed

DRAWS = {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(())}


@pytest.mark.parametrize("name", DRAWS)
def test_every_single_draw_is_noticed(name):
    seed()
    for _ in range(700):  # Past a refill of the generator's words.
        touched = Touched(Streams(), known=())
        assert touched.capture() == {}
        DRAWS[name]()
        assert list(touched.capture()) == [name]


def test_a_generator_with_a_spare_normal_number_is_always_captured():
    seed()
    random.gauss(0, 1), np.random.randn()
    assert list(Touched(Streams(), known=()).capture()) == ["python", "numpy"]
