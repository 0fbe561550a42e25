"""What gloo does without promising it."""

import contextlib
import datetime
import itertools
import os
from typing import Any

import torch


def disconnect(group: Any) -> None:
    """Close a group's connections, so that its collectives fail on every rank.

    gloo's ``abort`` does nothing. But a receive that times out closes all connections of its
    network interface, which the tag selects.
    """
    interfaces = len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    others = set(range(group.size())) - {group.rank()}
    never_sent = [torch.empty(1, device="cpu")]
    for tag, other in itertools.product(range(interfaces), others):
        with contextlib.suppress(RuntimeError):
            group.recv(never_sent, other, tag).wait(datetime.timedelta(milliseconds=1))
