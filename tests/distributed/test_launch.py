"""Ranks find their devices, their network and each other."""

import datetime
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ppx_hooks.distributed import launch

MINUTE = datetime.timedelta(minutes=1)


def launch_on(store, size):
    """Join `size` ranks, of which rank 0 comes last, and return the store that each gets."""
    with ThreadPoolExecutor(size) as pool:
        join = launch.store_of_this_launch
        return list(pool.map(lambda r: join(store, r, size, MINUTE), reversed(range(size))))


def test_each_launch_gets_a_store_of_its_own_whatever_the_last_one_left():
    store = dist.HashStore()
    for number, size in enumerate([3, 3, 2, 4]):
        first, *others = launch_on(store, size)
        assert not first.check(["address"])
        first.set("address", str(number))
        assert [int(other.get("address")) for other in others] == [number] * (size - 1)
        store.add("ppx_hooks/tickets", 1)  # A rank that died while it waited for its answer.
        with pytest.raises(TimeoutError, match="Only 1 of 2 ranks"):  # And a launch that failed.
            launch.store_of_this_launch(store, 0, 2, datetime.timedelta(milliseconds=10))


@pytest.fixture
def network(monkeypatch):
    """A machine with several interfaces, whose own name stands for 127.0.1.1."""
    table = {
        "lo": "127.0.0.1",
        "docker0": "172.17.0.1",
        "eth0": "192.0.2.1",  # It is down.
        "eth2": "fe80::1%eth2",
        "eth10": "192.0.2.10",
        "eth1": "192.0.2.2",
        "ib0": "2001:db8::1",
    }
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET6 if ":" in ip else socket.AF_INET, address=ip)]
        for name, ip in table.items()
    }
    states = {name: SimpleNamespace(isup=name != "eth0") for name in table}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: addresses)
    monkeypatch.setattr("psutil.net_if_stats", lambda: states)
    monkeypatch.setattr("socket.gethostbyname", lambda name: "127.0.1.1")


@pytest.mark.parametrize(
    ("rule", "interface"),
    [
        ("eth1", "eth10"),
        ("=eth1", "eth1"),
        ("ib,none", "ib0"),
        ("^docker,eth", "ib0"),
        ("^=docker0,eth10", "eth1"),
        ("lo", "lo"),
        ("none", None),
    ],
)
def test_gloo_follows_the_interface_that_nccl_was_given(network, rule, interface):
    assert launch.interface_for_gloo({"NCCL_SOCKET_IFNAME": rule}) == interface


def test_several_machines_do_not_meet_at_a_loopback_address(network, monkeypatch):
    several = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}
    assert launch.interface_for_gloo(several) == "eth10"
    assert launch.interface_for_gloo({"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}) is None
    monkeypatch.setattr("socket.gethostbyname", lambda name: "192.0.2.2")
    assert launch.interface_for_gloo(several) is None


def test_side_groups_keep_the_timeout_and_their_error_names_the_cure(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        launch.host_group(MINUTE)
        assert launch.host_group()._get_backend(torch.device("cpu")).options._timeout == MINUTE
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
        with pytest.raises(RuntimeError, match=r"set GLOO_SOCKET_IFNAME .* one of .*lo"):
            launch.host_group()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("given", "local_rank", "count", "own"),
    [
        ("cuda:3", None, 4, "cuda:3"),
        ("cuda", None, 4, "cuda:2"),
        ("cuda", "1", 4, "cuda:1"),
        ("xpu:0", "3", 4, "xpu:3"),
        ("cuda", "3", 1, "cuda:0"),
        ("cpu", "3", 4, "cpu"),
    ],
)
def test_a_rank_takes_its_own_device(monkeypatch, given, local_rank, count, own):
    monkeypatch.setattr("torch.accelerator.current_device_index", lambda: 2)
    monkeypatch.setattr("torch.accelerator.device_count", lambda: count)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank is not None:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert launch.own_device(torch.device(given)) == torch.device(own)


def test_more_processes_than_devices_are_refused(monkeypatch):
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="which has 2 cuda devices"):
        launch.own_device(torch.device("cuda"))
