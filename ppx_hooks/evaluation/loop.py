"""The one loop over the batches of an evaluation or a prediction."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.internals.process_groups import collectives_started
from ppx_hooks._support.models import modes, modules
from ppx_hooks._support.rng import Generators, GlobalGenerators, owned_generators
from ppx_hooks.batches.structure import mover
from ppx_hooks.data import peers
from ppx_hooks.data.loaders import is_ready_made
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.evaluation.relay import Relay
from ppx_hooks.evaluation.sharded import Sized, in_step

_AS_THEY_ARE = contextlib.nullcontext()


@contextlib.contextmanager
def leaving_no_trace(
    models: Collection[nn.Module],
    loader: Any,
    training: bool,
    *,
    may_draw: bool = False,
    switched: Collection[nn.Module] = (),
) -> Iterator[None]:
    """Switch the models' mode for a block, and put modes, buffers and random streams back.

    With `may_draw`, the global streams go on, and only the loader's own are put back.
    `switched` has the models for which the caller does all that already.
    """
    owned = {} if is_ready_made(loader) else owned_generators(loader)
    streams = Generators(owned) if may_draw else GlobalGenerators(owned, modules.device_of(models))
    rest = [model for model in models if model not in switched]
    with streams.preserved(), modes.evaluating(rest, (), training) if rest else _AS_THEY_ARE:
        yield


def reporter_of(models: Mapping[str, nn.Module]) -> reporting.Reporter:
    """Return a reporter that knows the models' modules, and keeps their reports from a run."""
    reporter = reporting.Reporter()
    for name, model in models.items():
        reporter.add_observers(name, modules.unwrap(model).named_modules())
    return reporter


def for_each_batch(
    batches: Iterable[Sized],
    count: Callable[[Any, int | None], Any] | None,
    visit: Callable[[Any, Any], None],
    forward: Callable[[Any], Any],
    models: Collection[nn.Module],
    ranks: Ranks,
    relay: Relay | None = None,
) -> None:
    """Call ``visit(batch, count)`` without gradients, with each batch on the models' device.

    If one rank raises, all do, so that they can save together.

    Args:
        count: Gets a batch and its size before the batch moves. Without it, the count is the size.
        forward: Runs the models on a batch. A rank that has run out calls it if the others
            need that: for a sharded model, or if their first batches have sent messages.
        relay: What `visit` sends its results to.
    """
    move = mover(modules.device_of(models))
    if ranks.peers.size > 1:
        batches = peers.alike(batches, ranks.peers, ranks.peers)
    rest = iter(batches)
    turns: Iterator[Sized | None] = rest
    needs_all = ranks.size > 1 and bool(modules.sharded_units(models))
    first: list[Sized] = []

    def loop(most: int | None = None) -> int:
        made = 0
        for turn in itertools.islice(turns, most):
            made += 1
            if turn is not None:
                batch, size = turn
                counted = size if count is None else count(batch, size)
                visit(move(batch) if move else batch, counted)
        return made

    def first_batch_communicates() -> bool:
        nonlocal turns
        first.extend(itertools.islice(rest, 1))
        turns, before = itertools.chain(first, rest), collectives_started(dist.group.WORLD)
        loop(1)
        return collectives_started(dist.group.WORLD) > before

    def together(work: Callable[[], Any]) -> list[Any]:
        # After an error in a pass that needs all ranks, the others wait in it and cannot be told.
        topic = "an evaluation"
        return ranks.exchange(topic, work()) if needs_all else ranks.on_each(topic, work)

    def one_period(relay: Relay) -> tuple[bool, bytes]:
        return loop(relay.period) == relay.period, relay.packed()

    with torch.no_grad(), modules.kept_local(models if ranks.size > 1 else ()):
        if ranks.size > 1 and not needs_all:
            needs_all = any(ranks.on_each("a first batch", first_batch_communicates))
        if needs_all:
            turns = in_step(rest, ranks, lambda b: forward(move(b) if move else b), *first)
        if relay is None or ranks.size == 1:
            together(loop)
            return
        may_have_more = True
        while may_have_more:
            outcomes = together(functools.partial(one_period, relay))
            may_have_more = any(was_full for was_full, _ in outcomes)
            relay.deliver([message for _, message in outcomes])
