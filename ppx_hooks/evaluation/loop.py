"""The one loop over the batches of an evaluation or a prediction."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ppx_hooks._support import modes, modules
from ppx_hooks._support.generators import GlobalGenerators, owned_generators
from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks.data.batches import mover
from ppx_hooks.distributed.topology import Ranks

#: A batch, and its number of samples if the loader knows that.
Sized = tuple[Any, int | None]


@contextlib.contextmanager
def leaving_no_trace(models: Collection[nn.Module], loader: Any, training: bool) -> Iterator[None]:
    """Switch the models' mode for a block, and put modes, buffers and random streams back."""
    streams = GlobalGenerators(owned_generators(loader), modules.device_of(models))
    with streams.preserved(), modes.evaluating(models, (), training):
        yield


def for_each_batch(
    batches: Iterable[Sized],
    count: Callable[[Any, int | None], Any],
    visit: Callable[[Any, Any], None],
    forward: Callable[[Any], Any],
    models: Collection[nn.Module],
    ranks: Ranks,
) -> None:
    """Call ``visit(batch, count)`` without gradients, with each batch on the models' device.

    If one rank raises, all do, so that they can save together.

    Args:
        count: Gets a batch and its size before the batch moves.
        forward: Runs the models on a batch. A rank that has run out calls it for sharded ones.
    """
    move = mover(modules.device_of(models))
    is_sharded = ranks.size > 1 and bool(modules.sharded_units(models))
    if is_sharded:
        batches = _in_step(batches, ranks, lambda batch: forward(move(batch) if move else batch))

    def loop() -> None:
        for batch, size in batches:
            counted = count(batch, size)
            visit(move(batch) if move else batch, counted)

    with torch.no_grad(), modules.kept_local(models if ranks.size > 1 else ()):
        if is_sharded:  # After an error in a forward pass, the others wait for this rank's shards.
            loop()
        else:
            ranks.on_each("an evaluation", loop)


def _in_step(batches: Iterable[Sized], ranks: Ranks, run: Callable[[Any], Any]) -> Iterator[Sized]:
    """Yield the batches, then run a filler for as long as any other rank has some.

    A sharded model gathers its parameters from every rank in each forward pass.
    """
    iterator, filler = iter(batches), []
    for number in itertools.count():
        fetched, error = [], None
        try:
            fetched = list(itertools.islice(iterator, 1))
        except BaseException as raised:
            error = raised
        having, failed = ranks.tally("a batch", [len(fetched), error is not None]).result()
        if failed:
            ranks.on_each("fetching a batch", lambda error=error: _raise(error))  # type: ignore[misc]
        if not having:
            return
        if number == 0:
            is_lacking = having < ranks.size
            filler = max(ranks.exchange("a filler", fetched), key=len) if is_lacking else fetched
        if fetched:
            yield fetched[0]
        else:
            with reporting.report_scope({}):
                run(filler[0][0])


def _raise(error: BaseException | None) -> None:
    if error is not None:
        raise error
