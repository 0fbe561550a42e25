"""The small messages between ranks. The ranks run this file."""

import sys
import threading

import pytest
import torch
import torch.distributed as dist

from ppx_hooks.distributed.topology import OutOfStepError, Ranks
from tests.ranks import be_impatient, error_of, launched, on_ranks, results_of, run_scenarios

SIZE = 3


def numbers(rank):
    return [rank, 0.1 * 7**rank, True]


def any_order(_):
    ranks = Ranks(dist.new_group())
    first, second = ranks.tally("one", numbers(ranks.rank)), ranks.tally("two", [1])
    if ranks.rank % 2:
        second.result()
    return first.result(), second.result()


def other_topics(_):
    ranks = Ranks(dist.new_group())
    return error_of(ranks.tally("saving" if ranks.rank == 2 else "logging").result)


def stuck():
    """Rank 0 waits for a tally, and rank 1 in a collective of another group."""
    be_impatient()
    ranks, other = Ranks(dist.new_group()), dist.new_group()
    if ranks.rank:
        dist.all_reduce(torch.ones(1), group=other)
    threading.Timer(0.1, ranks.abort, ["it cannot end"]).start()
    try:
        ranks.on_each("a division", lambda: 1 / 0)
    finally:
        with pytest.raises(OutOfStepError, match="it cannot end"):
            ranks.tally("the next").result()
        ranks.leave()


@launched
def ranks():
    return results_of(SIZE, __file__)


def test_all_ranks_get_the_same_bits_in_whatever_order_they_wait(ranks):
    sums = list(map(sum, zip(*map(numbers, range(SIZE)), strict=True)))
    assert ranks["any_order"] == [(sums, [SIZE])] * SIZE


def test_a_rank_that_has_taken_another_path_is_named(ranks):
    first, _, last = ranks["other_topics"]
    assert "at 'logging' and rank 2 is not" in first
    assert "at 'saving' and rank 0 is not" in last


def test_a_rank_exits_with_its_own_error_although_its_tally_is_never_answered():
    done = on_ranks(2, __file__, "stuck", check=False, timeout=60)
    assert done.returncode == [1, 1]
    assert "ZeroDivisionError" in done.stderr


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if sys.argv[1:]:
        stuck()
    run_scenarios({"any_order": any_order, "other_topics": other_topics})
    dist.destroy_process_group()
