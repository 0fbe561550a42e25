"""Places in the data that the first release saved lead to the batches that it would have given.

The fixture holds, by kind of loader and by step, that release's ``Feed.state_dict()`` and the
global random state, from the loop of `kinds.Run`.
"""

import io
import lzma
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.data import parts
from tests.data.kinds import KINDS, PERSISTENT, Run, by_hand

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")
FIXTURE = Path(__file__).parent / "format_1_places.xz"
SAVED = {
    **{name: KINDS[name] for name in ("list", "in place", "shuffled, persistent", "torchdata")},
    "counter": KINDS["late counter"],
    "augmented stream": lambda: DataLoader(parts.Stream(), 3),
    "persistent stream": lambda: DataLoader(parts.InOrder(), 2, **PERSISTENT),
}


@pytest.mark.parametrize("place", [6, 9])
@pytest.mark.parametrize("kind", SAVED)
def test_it_resumes_exactly_and_so_does_the_next_checkpoint(kind, place):
    state = torch.load(io.BytesIO(lzma.decompress(FIXTURE.read_bytes())))[f"{kind} {place}"]
    assert "place" in state["feed"]
    with Run(SAVED[kind]).load(state) as run:
        seen, state = run.steps(4), run.state()
    with Run(SAVED[kind]).load(state) as run:
        assert seen + run.steps(4) == by_hand(SAVED[kind])[place : place + 8]
