"""An evaluation that passes over a corrupt batch, and starts again with smaller ones if it must."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ppx_hooks.batches.splitting import CannotSplitError, split
from ppx_hooks.batches.structure import known_size
from ppx_hooks.data.evaluation import Sized, evaluation_share
from ppx_hooks.data.failures import Failure, Origin, Tolerance
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.evaluation.evaluator import Share
from ppx_hooks.extensions.recovery import memory
from ppx_hooks.extensions.recovery.ledger import Record
from ppx_hooks.extensions.recovery.narrator import Narrator
from ppx_hooks.extensions.recovery.thresholds import SHARE_OF_EVALUATION
from ppx_hooks.manager import ExtensionsManager


class Supervisor:
    """The `supervisor` of the evaluator that is registered as `name`."""

    def __init__(
        self,
        manager: ExtensionsManager,
        name: str,
        record: Record,
        narrator: Narrator,
        tolerance: Tolerance,
    ) -> None:
        self._manager, self._name, self._record = manager, name, record
        self._narrator, self._tolerance = narrator, tolerance
        self._most: int | None = None
        self._latest: int | None = None  # The samples of the batch that was given last.
        self._failed: list[Origin] = []

    def __call__(self, evaluate: Callable[[Share], None]) -> None:
        manager, ranks = self._manager, self._manager.ranks.data
        models, short = list(manager.raw_models.values()), list[int]()
        self._most = self._record.sizes.get(self._name)
        while True:
            try:
                evaluate(self._share)
                break
            except BaseException as error:
                if not (short := memory.short_ranks(error, ranks, models)):
                    raise
                self._most = memory.halved(self._latest or 1, ranks, short)
                if self._most is None:
                    manager.say(f"Recover gives up: {self._name} cannot split its batch further.")
                    raise
            memory.free_memory(manager)
        if short and self._most:
            self._narrator.split(self._name, self._most, short)
        for origins in ranks.exchange("the batches that failed", self._failed):
            for origin in origins:
                self._narrator.failed(origin, manager.iteration, f"the loader of {self._name}")

    def _share(self, loader: Any, ranks: Ranks, limit: int | None) -> Iterator[Sized]:
        self._failed, self._latest = [], None
        return self._pieces(evaluation_share(loader, ranks, limit, self._tolerance), ranks.rank)

    def _pieces(self, batches: Iterable[Sized], rank: int) -> Iterator[Sized]:
        count, last = 0, None
        for count, (batch, size) in enumerate(batches, 1):
            if type(batch) is Failure:
                self._failed.append(Origin(0, count - 1, None, {rank: (last := batch)}))
                continue
            self._latest = known_size(batch) if size is None else size
            if self._most is None or self._latest is None or self._latest <= self._most:
                yield batch, size
                continue
            for piece in self._split(batch, self._latest, math.ceil(self._latest / self._most)):
                self._latest = piece[1]
                yield piece
        lost = len(self._failed)
        if last is not None and (lost > max(1, SHARE_OF_EVALUATION * count) or lost == count):
            raise RuntimeError(
                f"Recover gives up: {lost} of {count} batches of {self._name} have failed to load. "
                "Mend the data."
            ) from RuntimeError(f"The loader's last error:\n{last.trace}")

    def _split(self, batch: Any, size: int, parts: int) -> list[tuple[Any, int]]:
        try:
            return split(batch, size, parts)
        except CannotSplitError as error:
            raise RuntimeError(
                f"{self._name} lacks memory, and its batch cannot be split: {error}. Give its "
                "loader a smaller batch size."
            ) from None
