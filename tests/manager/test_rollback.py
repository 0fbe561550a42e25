"""A state that is loaded at a cut of a live run takes everything back."""

import copy

import pytest

from tests.manager.rich_run import RichRun
from tests.support import assert_same, idle_trainer


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("back_to", "back_from"), [(1, 2), (3, 7), (4, 5), (2, 8), (4, 4)])
def test_a_run_that_is_rolled_back_ends_as_the_straight_one(stream, back_to, back_from):
    def at_cut(manager):
        made.append(manager.iteration)
        if len(made) == back_to:
            kept.append(copy.deepcopy(manager.state_dict()))
        if len(made) == back_from:
            manager.models["main"][0].requires_grad_(False)
            manager.load_state_dict(kept[0])

    made, kept, run = [], [], RichRun("rolled", stream=stream)
    run.trainer.extend(lambda manager: manager.at_cut(at_cut))
    rolled = run.run()
    assert made == [*range(1, back_from + 1), *range(back_to + 1, 9)]
    assert_same(rolled, RichRun("straight", stream=stream).run())


def test_a_state_is_not_loaded_within_an_iteration():
    trainer = idle_trainer(extensions=[lambda m: m.load_state_dict(m.state_dict())])
    with pytest.raises(RuntimeError, match="at_cut"):
        trainer.run(range(3))
