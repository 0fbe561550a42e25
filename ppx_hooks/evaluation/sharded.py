"""Running a model that needs every rank in every pass, on ranks that have unequal work.

Under FSDP, each unit gathers its parameters from all ranks. A loss may gather its negatives too.
"""

import contextlib
import functools
import itertools
import math
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.models import modules
from ppx_hooks.batches.splitting import CannotSplitError, take_rows
from ppx_hooks.batches.structure import known_size
from ppx_hooks.data.evaluation import Sized
from ppx_hooks.distributed import branches
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.distributed.watcher import Watcher


@contextlib.contextmanager
def watched(ranks: Ranks, models: Collection[nn.Module]) -> Iterator[None]:
    """Outside a run, raise if one rank waits inside a model for another that will never come."""
    with contextlib.ExitStack() as stack:
        if not modules.sharded_units(models):  # `in_step` keeps those together.
            stack.push(Watcher(ranks, models))
        try:
            yield
        except BaseException:
            ranks.leave()
            raise


def in_step(
    batches: Iterable[Sized], ranks: Ranks, run: Callable[[Any], Any], filler: Sized | None = None
) -> Iterator[Sized | None]:
    """Yield the batches. Then `run` a filler and yield None, for as long as any rank has some.

    Without a given `filler`, a rank takes its own first batch, or else another rank's.
    """
    iterator = iter(batches)
    while True:
        fetched, error = [], None
        try:
            fetched = list(itertools.islice(iterator, 1))
        except BaseException as raised:
            error = raised
        filler = filler or next(iter(fetched), None)
        own = [len(fetched), error is not None, sum(map(_size, fetched)), filler is None]
        having, failed, samples, lacking = ranks.tally("a batch", own).result()
        if failed:
            ranks.on_each("fetching a batch", functools.partial(_raise, error))
        if not having:
            return
        if lacking:
            (lent,) = ranks.from_first("a filler", fetched.copy if fetched else None)
            filler = filler or lent
        if fetched:
            yield fetched[0]
        else:
            assert filler is not None
            with reporting.report_scope({}):
                run(_resized(filler, math.ceil(samples / having)))
            yield None


def _size(sized: Sized) -> int:
    return sized[1] or known_size(sized[0]) or 0


def _resized(filler: Sized, rows: int) -> Any:
    """Give a filler as many rows as the real batches have, since a gather needs equal shapes."""
    if rows and (own := _size(filler)) not in (0, rows):
        with contextlib.suppress(CannotSplitError):
            return take_rows(filler[0], [row % own for row in range(rows)], own)
    return filler[0]


def _raise(error: BaseException | None) -> None:
    if error is not None:
        raise error


class FreeCalls:
    """Lets a function call any method of sharded models, as often as its batch needs.

    ``generate`` does both: it runs the encoder on its own, and stops when its texts have ended.
    So the ranks tell each other which unit is next, and one that has finished goes on giving its
    shards to the others.
    """

    def __init__(self, models: Collection[nn.Module], ranks: Ranks) -> None:
        self._ranks, self._models = ranks, models
        self._units = modules.sharded_units(models)
        inner = {u for unit in self._units for u in modules.sharded_units(unit.children())}
        self._roots = [unit for unit in self._units if unit not in inner]

    def call(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """Return ``function(batch)``. All ranks call this together."""
        for root in self._roots:
            _gather_root(root)
        with branches.in_any_order(), contextlib.ExitStack() as hooks:
            for number, unit in enumerate(self._units):
                announce = torch.compiler.disable(functools.partial(self._announce, number))
                hooks.enter_context(unit.register_forward_pre_hook(announce, prepend=True))
            result = function(batch)
        has_waited = False
        while self._meet(None):
            has_waited = True
        if self._ranks.any("the end of a batch", has_waited):
            modules.reshard(self._models)  # The ranks may have left different units whole.
        return result

    def _announce(self, number: int, *_: object) -> None:
        self._meet(number)

    def _meet(self, own: int | None) -> bool:
        """Say which unit this rank runs next, if any. Return whether any rank runs one."""
        mine = [0, 0, 0] if own is None else [1, own, own**2]
        running, total, squares = self._ranks.tally("a sharded unit", mine).result()
        if running * squares != total**2:  # Only equal numbers have no variance.
            raise RuntimeError(
                "The ranks run different parts of a sharded model at the same time, which FSDP "
                "cannot serve. Make the function take the same path for every batch, or load the "
                "weights into a model that is not sharded."
            )
        if 0 < running < self._ranks.size:
            unit = self._units[int(total // running)]
            # Whether the unit is still whole depends on its options, so all gather it anew.
            unit.reshard()
            unit.unshard()
            if own is None:
                unit.reshard()
        return running > 0


def _gather_root(root: Any) -> None:
    """Gather the parameters of an outermost unit, which any of its methods may read."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    # FSDP takes the first unit that runs for the root, so that must not be one of its layers.
    root.ppx_enter = types.MethodType(lambda _: None, root)
    try:
        register_fsdp_forward_method(root, "ppx_enter")
        root.ppx_enter()
    finally:
        del root.ppx_enter
    root.unshard()
