"""The one loop over the batches of an evaluation or a prediction."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.internals.process_groups import collectives_started
from ppx_hooks._support.models import modules
from ppx_hooks.batches.structure import mover
from ppx_hooks.data.evaluation import Sized
from ppx_hooks.data.ranks.lockstep import same_on_peers
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.evaluation.relay import Relay
from ppx_hooks.evaluation.sharded import in_step


def reporter_of(models: Mapping[str, nn.Module]) -> reporting.Reporter:
    """Return a reporter that knows the models' modules, and keeps their reports from a run."""
    reporter = reporting.Reporter()
    for name, model in models.items():
        reporter.add_observers(name, modules.unwrap(model).named_modules())
    return reporter


def for_each_batch(
    batches: Iterable[Sized],
    visit: Callable[[Any, Any, int | None], None],
    fill_in: Callable[[Any], Any],
    models: Collection[nn.Module],
    ranks: Ranks,
    relay: Relay | None,
) -> None:
    """Call ``visit(batch, on_host, size)`` without gradients, with each batch on the device.

    If one rank raises, all do, so that they can save together.

    Args:
        fill_in: Runs the models on a batch. A rank that has run out calls it if the others
            need that: for a sharded model, or if their first batches have sent messages.
        relay: What `visit` sends its results to.
    """
    move = mover(modules.device_of(models)) or (lambda batch: batch)
    rest = iter(
        same_on_peers(batches, ranks.peers, ranks.peers) if ranks.peers.size > 1 else batches
    )
    first: list[Sized] = []

    def visit_each(turns: Iterable[Sized | None]) -> int:
        made = 0
        for turn in turns:
            made += 1
            if turn is not None:
                visit(move(turn[0]), *turn)
        return made

    def first_batch_communicates() -> bool:
        first.extend(itertools.islice(rest, 1))
        before = collectives_started(dist.group.WORLD)
        visit_each(first)
        return collectives_started(dist.group.WORLD) > before

    def one_period() -> tuple[bool, bytes]:
        period = relay.period if relay else None
        made = visit_each(itertools.islice(turns, period))
        return made == period, relay.packed() if relay else b""

    with torch.no_grad(), modules.kept_local(models if ranks.size > 1 else ()):
        if ranks.size == 1:
            visit_each(rest)
            return
        needs_all = bool(modules.sharded_units(models))
        needs_all = needs_all or any(ranks.on_each("a first batch", first_batch_communicates))
        turns = in_step(rest, ranks, lambda own: fill_in(move(own)), *first) if needs_all else rest
        has_more, topic = True, "an evaluation"
        while has_more:
            if needs_all:  # After an error in a pass, the others wait in it and cannot be told.
                done = ranks.exchange(topic, one_period())
            else:
                done = ranks.on_each(topic, one_period)
            has_more = any(was_full for was_full, _ in done)
            if relay is not None:
                relay.deliver([message for _, message in done])
