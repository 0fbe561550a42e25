"""Every kind of loader gives a hand-written loop's batches, and goes on from any place."""

import functools

import pytest
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data import parts
from tests.data.kinds import IN_PROCESS, KINDS, REMEMBERING, Run, assert_resumes, by_hand

pytestmark = [
    pytest.mark.xdist_group("kinds"),  # One worker runs each hand-written loop.
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:'set_vital'"),
    pytest.mark.filterwarnings("error::ppx_hooks.InexactResumeWarning"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),  # webdataset leaves its shards open.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
STEPS = 18  # Three passes.


@functools.cache
def straight(kind):
    states = []
    with Run(KINDS[kind]) as run:
        states.append(run.state())
        return run.steps(STEPS, states), states


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_process_goes_on_exactly(kind):
    seen, states = straight(kind)
    assert seen == by_hand(KINDS[kind])
    for place in range(STEPS) if kind in IN_PROCESS else (7, 12, 15):
        with Run(KINDS[kind]).load(states[place]) as run:
            assert run.steps(STEPS - place) == seen[place:], place


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_saves_places_that_hold_too(kind):
    seen, states = straight(kind)
    state, place = states[2], 2
    for count in (0, 1, 3, 0, 2, 5, 5) if kind in IN_PROCESS else (4, 7, 5):
        with Run(KINDS[kind]).load(state) as run:
            assert run.steps(count) == seen[place : place + count], place
            state, place = run.state(), place + count


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in REMEMBERING])
def test_a_live_feed_goes_back_and_forth(kind):
    states = []
    with Run(KINDS[kind]) as run:
        states.append(run.state())
        seen = run.steps(STEPS, states)
        for place in (8, 8, 0, 14, 6, 1, 12) if kind in IN_PROCESS else (8, 0, 12):
            assert run.load(states[place]).steps(4) == seen[place : place + 4], place
            if place == 0:
                run.feed.close()


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(parts.Noisy(), 4, collate_fn=parts.Masking(), num_workers=1),
        lambda: StatefulDataLoader(parts.FailsToLoad(False), 4, num_workers=1),
    ],
    ids=["a late generator", "a state that fails to load"],
)
def test_new_workers_go_on_exactly(make):
    assert_resumes(make, 10, (6, 8))


@pytest.mark.parametrize("stream", [parts.RarelyMasks, lambda: parts.KeepsItsPlace(False)])
def test_the_workers_of_torchdata_draw_the_same_numbers_after_a_resume(stream, monkeypatch):
    def on_rank_1(make):
        run = Run(make)
        run.feed._stream.rank, run.feed._stream.reseeds = 1, {2: None}
        return run

    monkeypatch.setattr("ppx_hooks.data.anchors.PAUSE", 0)
    assert_resumes(lambda: StatefulDataLoader(stream(), 1, num_workers=1), 24, (5, 8), on_rank_1)


class UnequalShares(parts.KeepsItsPlace):
    def __iter__(self):
        share = (6, 0, 1, 4)[get_worker_info().id]
        self.next, self.start = self.start, 0
        while self.next < share:
            self.next += 1
            yield parts.augmented(10 * share + self.next)


@pytest.mark.parametrize("pause", [0, 1e9], ids=["every batch", "one"])
def test_workers_go_on_in_turn_from_their_anchors_when_some_have_run_out(pause, monkeypatch):
    def make():
        return DataLoader(UnequalShares(False), num_workers=4)

    monkeypatch.setattr("ppx_hooks.data.anchors.PAUSE", pause)
    for state in assert_resumes(make, 10, (6, 7, 9)):
        assert state["cursor"]["is_trusted"]


def test_a_pass_that_has_begun_inside_a_wrapper_loses_no_batch():
    def make():
        return parts.OffersAState(StatefulDataLoader(range(12), 2))

    with Run(make) as run:
        assert run.steps(STEPS) == by_hand(make)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "list"])
def test_an_update_whose_fourth_batch_fails_leaves_the_place_before_its_first(kind):
    seen, _ = straight(kind)
    for place in (5, 6, 9) if kind in IN_PROCESS else [11]:
        with Run(KINDS[kind]) as run:
            run.steps(place)
            run.feed.plan(ends_epochs=False, saves_failures=True)
            takes = iter([run.feed.take] * 3 + [lambda: 1 / 0])
            run.feed.take = lambda takes=takes: next(takes)()
            with pytest.raises(ZeroDivisionError):
                run.feed.take_update(4)
            state = run.state()
        with Run(KINDS[kind]).load(state) as run:
            assert run.steps(4) == seen[place : place + 4], place
