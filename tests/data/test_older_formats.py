"""Places that earlier releases saved lead to the batches that those would have given.

Each fixture holds, by kind of loader and by step, that release's ``Feed.state_dict()`` and the
global random state, from the loop of `kinds.Run`.
"""

import functools
import io
import lzma
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from ppx_hooks._support.serialization import codec
from ppx_hooks.migrations import places
from tests.data import parts
from tests.data.kinds import KINDS, PERSISTENT, Run, by_hand

pytestmark = [
    pytest.mark.xdist_group("kinds"),  # One worker runs each hand-written loop.
    pytest.mark.filterwarnings("error::ppx_hooks.InexactResumeWarning"),
    pytest.mark.filterwarnings("ignore:'set_vital'"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),  # webdataset leaves its shards open.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
FORMAT_1 = {
    **{name: KINDS[name] for name in ("list", "in place", "shuffled, persistent", "torchdata")},
    "counter": KINDS["late counter"],
    "augmented stream": lambda: DataLoader(parts.Stream(), 3),
    "persistent stream": lambda: DataLoader(parts.InOrder(), 2, **PERSISTENT),
}


@functools.cache
def fixture(version, name="places"):
    packed = (Path(__file__).parent / f"format_{version}_{name}.xz").read_bytes()
    return torch.load(io.BytesIO(lzma.decompress(packed)))


def migrated(version, name):
    return upgraded(version, fixture(version)[name])


def upgraded(version, saved):
    state = codec.decode(saved)
    place = places.place_from_format_1(state["feed"]) if version == 1 else state["feed"]
    return codec.encode(state | {"feed": places.place_from_format_2(place)})


def assert_goes_on(make, state, place):
    with Run(make).load(state) as run:
        seen, state = run.steps(2), run.state()
    with Run(make).load(state) as run:
        assert seen + run.steps(4) == by_hand(make)[place : place + 6]


@pytest.mark.parametrize("place", [6, 9])
@pytest.mark.parametrize("kind", FORMAT_1)
def test_format_1_resumes_exactly_and_so_does_the_next_checkpoint(kind, place):
    assert_goes_on(FORMAT_1[kind], migrated(1, f"{kind} {place}"), place)


@pytest.mark.parametrize("name", fixture(2))
def test_format_2_resumes_exactly_and_so_does_the_next_checkpoint(name):
    kind, _, place = name.rpartition(" ")
    assert_goes_on(KINDS[kind], migrated(2, name), int(place))
