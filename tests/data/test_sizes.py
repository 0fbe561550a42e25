"""A batch's size is what its loader collated, and only failing that what the batch shows."""

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ppx_hooks.batches.structure import batch_size, known_size
from ppx_hooks.data.evaluation import evaluation_share
from ppx_hooks.data.feed import Feed
from ppx_hooks.data.loaders import set_epoch
from ppx_hooks.distributed.topology import Ranks
from tests.data import parts


def opaque(samples):
    return torch.zeros(3, 5)


class FetchesWhole(parts.Samples):
    def __getitems__(self, indices):
        return torch.zeros(3)


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("kind", "dataset"),
    [
        (DataLoader, parts.Samples(10)),
        (DataLoader, FetchesWhole(10)),
        (DataLoader, parts.Stream(10)),
        (StatefulDataLoader, parts.Samples(10)),
    ],
)
def test_the_size_is_what_was_collated(kind, dataset, workers):
    loader = kind(dataset, 8, collate_fn=opaque, num_workers=workers)
    feed, sizes = Feed(loader, Ranks()), []
    for _ in range(4):
        feed.take()
        feed.has_ended()  # A look at the next batch does not change the size of this one.
        sizes.append(feed.size)
    feed.close()
    assert sizes == [8, 2, 8, 2]
    assert [size for _, size in evaluation_share(loader, Ranks(), None)] == [8, 2]
    assert loader.collate_fn is opaque


@pytest.mark.parametrize(
    "loader", [[torch.zeros(3)], DataLoader([torch.zeros(3)], None), parts.Wrapper([0])]
)
def test_the_size_of_a_ready_made_batch_is_not_guessed(loader):
    feed = Feed(loader, Ranks())
    feed.take()
    feed.close()
    assert feed.size is None


def images(count):
    return [torch.zeros(3, 4 + n, 5) for n in range(count)]


def boxes(count):
    return [{"boxes": torch.zeros(3, 4), "labels": torch.zeros(3)} for _ in range(count)]


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ((torch.zeros(8, 3), torch.zeros(8)), 8),
        ({"images": images(8), "targets": boxes(8)}, 8),
        ((images(2), boxes(2)), 2),
        (([torch.zeros(3, 4, 4)] * 5, boxes(5)), 5),
        ((images(4), torch.zeros(4)), 4),
        ([{"image": image} for image in images(6)], 6),
        (([torch.zeros(8, 3, 4), torch.zeros(8, 3, 2)], torch.zeros(8)), 8),
        (({"ids": torch.zeros(8, 3)}, {"ids": torch.zeros(8, 9)}), 8),
        (["a", "b", "c"], 3),
        ({"tokens": [[1] * 40, [2] * 7, [3] * 3], "labels": [0, 1, 0]}, 3),
        ([[1] * n for n in range(1, 6)], 5),
        (([[1] * 9] * 4, torch.zeros(4)), 4),
        ((["a", "b"], ["c", "d"]), 2),
        (TensorDict({"x": torch.zeros(6, 2)}, [6]), 6),
        ((torch.zeros(8, 3), torch.zeros(5)), None),
        (object(), None),
        (torch.zeros(()), None),
    ],
)
def test_the_size_that_a_batch_shows(batch, size):
    assert known_size(batch) == size


def test_a_batch_whose_parts_disagree_counts_as_its_first_tensor():
    assert (batch_size((torch.zeros(8, 3), torch.zeros(5))), batch_size(object())) == (8, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_batch_of_graphs_counts_its_graphs():
    from torch_geometric.data import Batch, Data

    assert known_size(Batch.from_data_list([Data(x=torch.zeros(n, 2)) for n in (3, 4)])) == 2


class Told:
    __slots__ = ("epoch", "held")

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_the_epoch_reaches_a_part_however_it_is_held():
    told = [Told() for _ in range(5)]
    first, second, third, fourth, fifth = told
    first.held = second
    holder = parts.Wrapper([first, {"key": third}, lambda: fourth, fifth.set_epoch])
    set_epoch(holder, 7)
    assert [part.epoch for part in told] == [7] * 5


def test_a_holder_has_the_last_word_on_the_epoch_of_its_part():
    class Offset(parts.Wrapper):
        def set_epoch(self, epoch):
            self.inner.set_epoch(epoch + 100)

    holder = Offset(Told())
    set_epoch(holder, 1)
    assert holder.inner.epoch == 101
