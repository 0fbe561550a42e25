"""The layout of the generators' memory, which `generator_memory` reads."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from ppx_hooks._support.rng import (
    GLOBAL,
    Apart,
    Generators,
    GlobalGenerators,
    global_snapshot,
)
from ppx_hooks.data.draws import DrawLog, read_log, words_drawn

CHANGED = "The memory of this generator has changed. Adapt _support/internals/generator_memory.py."
# Each leaves a spare normal number every other time.
DRAWS = {
    "python": lambda: random.gauss(0, 1),
    "numpy": np.random.randn,
    "torch": lambda: torch.randn(()).item(),
}
ONE_WORD = {
    "python": lambda: random.getrandbits(32),
    "numpy": lambda: np.random.randint(2**32, dtype=np.uint32),
    "torch": lambda: torch.rand(()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_snapshot_holds_the_whole_state(name):
    generators, draw = GlobalGenerators(), DRAWS[name]
    for _ in range(400):  # Past a refill of the generator's words.
        snapshot = generators.snapshot()
        expected = draw(), draw()
        assert generators.snapshot()[name] != snapshot[name], CHANGED
        generators.restore(snapshot)
        assert (draw(), draw()) == expected, CHANGED
        draw()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_change_of_a_torch_generator_shows_in_its_memory(dtype):
    generator = torch.Generator()
    generators = Generators({"own": generator})
    for number in range(700):  # Every other draw only uses up a spare normal number.
        torch.randn((), dtype=dtype, generator=generator)
        if number % 100 == 0:
            generator.manual_seed(number)
        assert generators.snapshot()["own"] == generator.get_state().numpy().tobytes(), CHANGED


@pytest.mark.parametrize("name", DRAWS)
def test_the_words_that_were_drawn_are_counted(name):
    generators = GlobalGenerators()
    generators.seed(0)
    for count in (1, 622, 1, 1, 1300):
        before = generators.snapshot()[name]
        for _ in range(count):
            ONE_WORD[name]()
        assert words_drawn(name, before, generators.snapshot()[name]) == count, CHANGED


@pytest.mark.parametrize("name", DRAWS)
def test_a_log_gives_back_each_state_from_the_number_of_refills(name):
    generators, log, states = GlobalGenerators(), DrawLog(), []
    for fetch in range(6):
        for _ in range(301 * fetch + 1):
            DRAWS[name]()
        before = generators.snapshot()
        DRAWS[name]()
        log.note(fetch, before, generators.snapshot())
        states.append((fetch, {name: before[name]}))
    assert list(read_log(log.state())) == states, CHANGED
    assert len(log.state()[name][0]) < 2 * 2496, CHANGED  # Only the first entry holds words.


def test_the_global_generators_are_those_of_the_modules():
    random.seed(1), np.random.seed(1)
    assert GLOBAL["python"].random() == random.Random(1).random(), CHANGED
    assert GLOBAL["numpy"].rand() == np.random.RandomState(1).rand(), CHANGED


def test_a_snapshot_is_the_same_object_until_a_global_generator_changes():
    changes = [*DRAWS.values(), *ONE_WORD.values(), lambda: torch.randn((), dtype=torch.float64)]
    for number in range(700):  # A seed leaves the index where another seed has left it.
        seeds = [partial(seed, number) for seed in (torch.manual_seed, random.seed, np.random.seed)]
        for change in seeds if number < 3 else changes:
            before = global_snapshot()
            assert global_snapshot() is before, CHANGED
            change()
            assert global_snapshot() == Generators(GLOBAL).snapshot(), CHANGED


@pytest.mark.parametrize("algorithm", [np.random.MT19937, np.random.PCG64])
def test_a_snapshot_follows_a_new_global_bit_generator(algorithm):
    generators, first = GlobalGenerators(), np.random.get_bit_generator()
    np.random.set_bit_generator(algorithm(1))
    try:
        for _ in range(2):
            with generators.preserved():
                expected = np.random.rand()
            assert np.random.rand() == expected, CHANGED
    finally:
        np.random.set_bit_generator(first)


def test_a_state_that_is_kept_apart_gives_its_own_numbers_and_leaves_the_others():
    def draw():
        return [function() for function in DRAWS.values()]

    generators, expected = GlobalGenerators(), []
    for seed in (1, 2):
        generators.seed(seed)
        expected.append([draw() for _ in range(700)])
    generators.seed(1)
    apart = Apart(generators.snapshot())
    generators.seed(2)
    for inner, outer in zip(*expected, strict=True):
        with apart:
            assert draw() == inner, CHANGED
        with apart:
            pass
        assert draw() == outer, CHANGED


def test_another_algorithm_is_read_through_its_public_state():
    generator = np.random.RandomState(np.random.PCG64(0))
    generators = Generators({"own": generator})
    snapshot, expected = generators.snapshot(), generator.rand()
    generators.restore(snapshot)
    assert generator.rand() == expected
