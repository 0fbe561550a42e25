"""How the processes of a launch find their devices and each other."""

import datetime
import ipaddress
import os
import resource
import socket
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist

_SPARE_FILES = 900
# What NCCL leaves out when NCCL_SOCKET_IFNAME is not set.
_NO_LOCAL_INTERFACE = "^lo,docker,virbr"
_TIMEOUTS: "weakref.WeakKeyDictionary[Any, datetime.timedelta]" = weakref.WeakKeyDictionary()


def backend_for(device: torch.device) -> str:
    """Return the name of torch's backend for messages between devices of this type."""
    return dist.Backend.default_device_backend_map.get(device.type, "gloo")


def default_device() -> torch.device:
    """Return this machine's accelerator if several of them can train together, or else the CPU."""
    if torch.accelerator.is_available() and dist.is_available():
        device = torch.accelerator.current_accelerator()
        if device is not None and backend_for(device) != "gloo":  # Apple's MPS has no backend.
            return device
    return torch.device("cpu")


def own_device(device: torch.device) -> torch.device:
    """Return the device of that type which belongs to this process, as one of several ranks."""
    if device.type in ("cpu", "meta"):
        return device
    if "LOCAL_RANK" not in os.environ:  # The script has placed its ranks, as under mp.spawn.
        index = torch.accelerator.current_device_index() if device.index is None else device.index
        return torch.device(device.type, index)
    index, count = int(os.environ["LOCAL_RANK"]), torch.accelerator.device_count()
    if count == 1:  # A launcher may show each process only its own device.
        return torch.device(device.type, 0)
    if index >= count:
        raise ValueError(
            f"This is process {index} of its machine, which has {count} {device.type} devices. "
            "Start one process for each device, or give the Trainer device='cpu'."
        )
    return torch.device(device.type, index)


def join(device: torch.device, timeout: datetime.timedelta) -> None:
    """Create torch's default process group from the variables that ``torchrun`` sets."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    _choose_interface()
    store, backend = store_of_this_launch(store, rank, size, timeout), backend_for(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def store_of_this_launch(
    store: "dist.Store", rank: int, size: int, timeout: datetime.timedelta
) -> "dist.Store":
    """Return a part of the store that no earlier launch has used. All ranks get the same.

    torchrun's store outlives a restart, and still holds the dead ranks' addresses. Its count of
    restarts cannot tell the launches apart, since each machine keeps its own. So each rank draws a
    ticket that no dead rank has had, and rank 0 answers it with the number of this launch.
    """
    store = dist.PrefixStore("ppx_hooks", store)
    if rank:
        launch = int(store.get(f"answer/{store.add('tickets', 1)}"))
        store.add(f"joined/{launch}", 1)
    else:
        launch, answered = store.add("launches", 1), 0
        deadline = time.monotonic() + timeout.total_seconds()
        while (joined := 1 + store.add(f"joined/{launch}", 0)) < size:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Only {joined} of {size} ranks have joined in {timeout.total_seconds():g} s. "
                    "Look at the others' output, or give Distribute a longer timeout."
                )
            drawn = store.add("tickets", 0)
            for ticket in range(answered, drawn):
                store.set(f"answer/{ticket + 1}", str(launch))
            answered = drawn
            time.sleep(0.005)
    return dist.PrefixStore(f"launch/{launch}", store)


def host_group(
    timeout: datetime.timedelta | None = None, ranks: Sequence[int] | None = None
) -> "dist.ProcessGroup":
    """Make a gloo group of all ranks, or of some. Every rank calls this.

    Its messages go over the host, and never queue behind the work of a device. Without a `timeout`
    it has that of the group before it.
    """
    if timeout is not None:
        _TIMEOUTS[dist.group.WORLD] = timeout
    _choose_interface()
    _allow_sockets(dist.get_world_size())
    try:
        group: dist.ProcessGroup = dist.new_group(
            ranks, _TIMEOUTS.get(dist.group.WORLD), backend="gloo"
        )
    except RuntimeError as error:
        raise RuntimeError(
            f"The ranks could not connect their hosts: {error}\nIf all of them are running, set "
            "GLOO_SOCKET_IFNAME to the network interface by which the machines reach each other, "
            f"which here is one of {', '.join(_interfaces())}."
        ) from error
    return group


def _allow_sockets(ranks: int) -> None:
    """Raise the limit on open files, often 1,024. A gloo group has a socket for each rank."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + ranks + _SPARE_FILES
    if 0 <= soft < needed:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard)
        )


def _choose_interface() -> None:
    """Have gloo use NCCL's network. It would use the address of the machine's name."""
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        if (name := interface_for_gloo(os.environ)) is not None:
            os.environ["GLOO_SOCKET_IFNAME"] = name


def interface_for_gloo(environment: Mapping[str, str]) -> str | None:
    """Return the network interface that NCCL would use, or None if gloo's own choice is good."""
    if not (rule := environment.get("NCCL_SOCKET_IFNAME")):
        size = environment.get("WORLD_SIZE")
        if environment.get("LOCAL_WORLD_SIZE", size) == size or not _is_own_name_loopback():
            return None
        rule = _NO_LOCAL_INTERFACE
    # The rule lists prefixes. "^" before it leaves those out, and "=" makes them whole names.
    excludes, rule = rule.startswith("^"), rule.removeprefix("^")
    is_exact, listed = rule.startswith("="), tuple(rule.removeprefix("=").split(","))
    matching = [
        name
        for name in _interfaces()
        if (name in listed if is_exact else name.startswith(listed)) != excludes
    ]
    return min(matching, key=lambda name: name.startswith("lo"), default=None)


def _is_own_name_loopback() -> bool:
    """Return whether the host's name has an address that no other reaches, as on Debian."""
    try:
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:  # gloo then takes the loopback address too.
        return True


def _interfaces() -> list[str]:
    """List the network interfaces that are up and have an address."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if name in up and any(map(_is_routable, addresses))
    ]


def _is_routable(address: Any) -> bool:
    is_ip = address.family in (socket.AF_INET, socket.AF_INET6)
    return is_ip and not ipaddress.ip_address(address.address).is_link_local
