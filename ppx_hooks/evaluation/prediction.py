"""Prediction: each sample's output, from the one loop over batches."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from ppx_hooks._support.console.notebook import in_notebook, new_bar
from ppx_hooks._support.models import modules
from ppx_hooks.batches import outputs
from ppx_hooks.batches.structure import batch_size, known_size
from ppx_hooks.data.prediction import Share
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.evaluation.loop import for_each_batch, reporter_of
from ppx_hooks.evaluation.relay import Relay
from ppx_hooks.evaluation.trimmed import TrimmedForward
from ppx_hooks.evaluation.unbatched import Items, is_unbatched
from ppx_hooks.step.counting.terms import Piece
from ppx_hooks.step.handler import Handler
from ppx_hooks.step.trimming.planner import Job

#: ``write(indices, output)``, which gets one batch's output and the places of its samples.
Write = Callable[[list[int], Any], Any]

_LINE_EVERY = 30  # The seconds between two lines of progress, where there is no terminal.


def predict_all(
    loader: Any,
    share: Share,
    run: Callable[[Any], Any],
    models: Mapping[str, nn.Module],
    ranks: Ranks,
    collector: "Collector",
    handler: Handler | None,
    shows_bar: bool,
) -> None:
    """Give `collector` the output of ``run(batch)`` for every batch of every rank's `share`.

    Args:
        handler: The one whose forward pass `run` is, or None for a function of the script. A
            forward pass may be trimmed, and the parts of its output that have no rows are dropped.
    """
    relay = Relay(ranks, collector.receive, collector.is_writing)
    is_sharded = ranks.size > 1 and bool(modules.sharded_units(models.values()))
    items = Items(loader, run, may_try=not is_sharded) if is_unbatched(loader) else None
    trimmed = None
    if handler is not None and handler.trimming is not None and not handler.overrides("eval_step"):
        job = Job([*models.values()], ranks, handler.say_once)
        trimmed = TrimmedForward(handler.trimming, job, run)

    def forward(batch: Any, on_host: Any = None, size: int | None = None) -> Any:
        is_batch = size is not None or items is None or items.are_batches or is_sharded
        if trimmed is None or not is_batch:
            return run(batch)
        return trimmed(Piece(batch, size or batch_size(batch), on_host))

    def visit(batch: Any, on_host: Any, size: int | None) -> None:
        output = forward(batch, on_host, size)
        if size is None and items is not None:
            output, size = items.as_batch(batch, output)
        if size is None:
            size = batch_size(batch)
            size = size if outputs.has_rows(output, size) else known_size(output) or size
        relay.send((size, outputs.by_sample(output, size, drop_others=handler is not None)))

    with _bar(share, shows_bar) as batches, reporter_of(models):
        for_each_batch(batches, visit, forward, models.values(), ranks, relay)


class Collector:
    """Receives the batches' outputs in turn, and keeps them or passes them to `write`."""

    def __init__(
        self, indices: Iterator[Sequence[int]] | None, write: Write | None, is_main: bool
    ) -> None:
        self._indices, self._write = indices, write if is_main else None
        self._kept: list[tuple[int, Any]] = []
        self._samples, self.is_writing = 0, write is not None
        self.receive = self._kept.append if write is None else self._pass_on

    def _pass_on(self, item: tuple[int, Any]) -> None:
        size, output = item
        start, self._samples = self._samples, self._samples + size
        if self._write is not None:
            indices = range(start, start + size) if self._indices is None else next(self._indices)
            self._write(list(indices), output)

    def result(self) -> Any:
        """Return all outputs as one batch in the dataset's order, or None if they were written."""
        if not self._kept and not self._samples:
            raise ValueError("The loader is empty: it gave no batch.")
        if not self._kept:
            return None
        sizes, parts = zip(*self._kept, strict=True)
        indices = np.fromiter(itertools.chain.from_iterable(self._indices or ()), np.int64)
        is_in_order = (indices[:-1] <= indices[1:]).all()
        return outputs.joined(parts, sizes, None if is_in_order else np.argsort(indices))


def _bar(share: Share, is_shown: bool) -> Any:
    """Wrap the batches in a bar, which appears only if they take a noticeable time."""
    options: dict[str, Any] = {"delay": 0.5, "leave": False}
    if not in_notebook() and not sys.stderr.isatty():
        line = "predict: batch {n_fmt}/{total_fmt}, {rate_fmt}, {remaining} left"
        options = {"file": _Lines(), "bar_format": line, "leave": False}
        options |= dict.fromkeys(("delay", "mininterval", "maxinterval"), _LINE_EVERY)
    return new_bar(share.batches, "predict", share.length, disable=not is_shown, **options)


class _Lines:
    """A file for tqdm that turns each redraw into a line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass
