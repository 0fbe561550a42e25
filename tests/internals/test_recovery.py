"""The private parts that Recover and Watchdog use. tests/recovery has those that need ranks."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader

from ppx_hooks._support.internals import data_loader, frames, tensor_lists


def test_norms_are_each_tensors_own_and_do_not_overflow_in_16_bits():
    assert tensor_lists.wide_norms_of([torch.tensor([3.0, 4.0]), torch.zeros(2)]) == [5, 0]
    (norm,) = tensor_lists.wide_norms_of([torch.full((4,), 60000.0, dtype=torch.float16)])
    assert norm.item() == pytest.approx(120000, rel=1e-3)


def test_tensors_of_several_types_are_copied_in_one_call():
    targets = [torch.zeros(2), torch.zeros((), dtype=torch.int64)]
    tensor_lists.copy_each(targets, [torch.ones(2), torch.tensor(7)])
    assert [target.tolist() for target in targets] == [[1, 1], 7]


def test_a_loader_without_workers_takes_its_batches_from_its_fetcher():
    iterator = iter(DataLoader(range(4), 2))
    data_loader.fetcher_of(iterator).answer_with(lambda index: ("instead", index))
    assert list(iterator) == [("instead", [0, 1]), ("instead", [2, 3])]


def test_a_threads_frame_is_found():
    assert frames.frame_of(threading.get_ident()).f_code.co_name == "frame_of"
