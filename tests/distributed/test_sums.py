"""Both ways to sum, on real ranks. They are forked from one process, which spares five imports."""

import json
import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

from ppx_hooks.distributed import sums
from tests.support import run_python

SIZE = 5
pytestmark = pytest.mark.xdist_group("sums")


def numbers(rank):
    return [rank, 0.1 * 7**rank, True]


def out_of_order(summer, rank):
    first, second = summer.start(numbers(rank)), summer.start([1])
    return (second(), first())[::-1] if rank % 2 else (first(), second())


def error_of(wait):
    with pytest.raises(RuntimeError) as raised:
        wait()
    return str(raised.value)


def on_rank(rank, barrier):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=SIZE)
    found = {}
    for size in range(2, SIZE + 1):
        group = dist.new_group(list(range(size)))
        if rank < size:
            found[f"near {size}"] = out_of_order(near := sums.connect(group, 200), rank)
            found[f"far {size}"] = out_of_order(sums.Butterfly(group), rank)
    found["near"] = type(near).__name__

    impatient = sums.connect(group, 0.05)
    if rank == 0:
        found["silent"] = error_of(impatient.start([1]))
    if rank == 2:  # The others cannot reach its socket, as if it were on another machine.
        tempfile.tempdir = str(Path("long" * 40).resolve())
        os.mkdir(tempfile.tempdir)
    apart = sums.connect(group, 200)
    found["apart"] = type(apart).__name__, apart.start([1])()

    barrier.wait()
    if rank != 3:
        found["ended"] = error_of(near.start([1]))
    Path(f"{rank}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sums"))
        run_python(__file__, GLOO_SOCKET_IFNAME="lo")
        return [json.loads(Path(f"{rank}.json").read_text()) for rank in range(SIZE)]


@pytest.mark.parametrize("way", ["near", "far"])
@pytest.mark.parametrize("size", range(2, SIZE + 1))
def test_all_ranks_get_the_same_bits_in_whatever_order_they_wait(ranks, way, size):
    first, *others = (found[f"{way} {size}"] for found in ranks[:size])
    assert others == [first] * (size - 1)
    assert first[0] == pytest.approx(list(map(sum, zip(*map(numbers, range(size)), strict=True))))
    assert first[1] == [size]


def test_sockets_are_used_only_if_every_rank_reaches_every_other(ranks):
    assert [found["near"] for found in ranks] == ["Neighbours"] * SIZE
    assert [found["apart"] for found in ranks] == [["Butterfly", [SIZE]]] * SIZE


def test_a_rank_that_is_silent_or_has_ended_is_named(ranks):
    assert "has not answered for 0.05 s" in ranks[0]["silent"]
    assert {found["ended"] for found in ranks if "ended" in found} == {
        "Rank 3 has ended. Its own output says why."
    }


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(SIZE)
    processes = [fork.Process(target=on_rank, args=[rank, barrier]) for rank in range(SIZE)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * SIZE
