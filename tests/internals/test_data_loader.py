"""The private parts of the loaders and of multiprocessing that the data layer uses."""

import multiprocessing
import os
import time
from multiprocessing import forkserver

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ppx_hooks._support.internals import data_loader, processes

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")
CHANGED = "A private part has changed. Adapt _support/internals/data_loader.py or processes.py."


def test_a_copy_takes_another_sampler_and_has_workers_of_its_own():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    running = iter(loader)
    assert vars(loader)[data_loader.LIVE_ITERATOR] is running, CHANGED
    twin = data_loader.copy_with(loader, batch_sampler=[[3]])
    assert [batch.tolist() for batch in twin] == [[3]], CHANGED
    before = len(multiprocessing.active_children())
    data_loader.end_workers(running)
    assert len(multiprocessing.active_children()) == before - 1, CHANGED


def test_an_iterator_keeps_the_attributes_that_it_was_made_with():
    loader = DataLoader(range(4), 2)
    with data_loader.swapped(loader, collate_fn=sum):
        iterator = iter(loader)
    assert list(iterator) == [1, 5], CHANGED


def test_the_seed_is_drawn_as_a_loader_draws_it():
    own, loaders = (DataLoader([0], generator=torch.Generator().manual_seed(0)) for _ in range(2))
    data_loader.draw_worker_seed(own)
    iter(loaders)
    assert own.generator.get_state().equal(loaders.generator.get_state()), CHANGED


def count_passes(worker):
    def wrap(collate, make_fetcher):
        fetcher = make_fetcher()
        passes.append(fetcher.collate is collate and fetcher.is_batched)
        fetcher.answer_with(lambda index: list(passes))
        return fetcher

    passes = []
    data_loader.wrap_fetchers(wrap)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_worker_makes_a_fetcher_for_each_pass(kind):
    loader = kind([0], num_workers=1, persistent_workers=True, worker_init_fn=count_passes)
    assert [*loader, *loader] == [[True], [True, True]], CHANGED


def test_torchdatas_loader_is_known_and_can_forget_a_loaded_state():
    loader = StatefulDataLoader([0, 1])
    assert data_loader.is_torchdata(loader), CHANGED
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    data_loader.forget_loaded_state(loader)
    assert len(list(loader)) == 2, CHANGED


def test_the_state_of_torchdatas_loader_has_its_places_under_known_keys():
    states = (StatefulDataLoader([0], num_workers=n).state_dict() for n in (0, 1))
    assert set(data_loader.PLACES) <= set().union(*states), CHANGED


def test_terminate_can_be_replaced():
    process, calls = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60]), []
    process.start()
    try:
        processes.replace_terminate(process, lambda: calls.append("replaced"))
        process.terminate()
        assert calls == ["replaced"], CHANGED
    finally:
        process.kill()
        process.join()


def test_a_separate_fork_server_is_another_process():
    def server():
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            return pool.apply(os.getppid)

    connect = forkserver.connect_to_new_process
    processes.start_fork_server()
    with processes.separate_fork_server():
        separate = server()
    assert forkserver.connect_to_new_process == connect
    assert separate not in (server(), os.getpid()), CHANGED
