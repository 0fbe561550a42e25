"""Puts what `Recover` meets into words, events and counts. All ranks call each method together."""

from collections.abc import Sequence
from typing import Any

from ppx_hooks._support.console.secrets import masked
from ppx_hooks.data.failures import Failure, Origin
from ppx_hooks.extensions.recovery import samples
from ppx_hooks.extensions.recovery.events import Events
from ppx_hooks.extensions.recovery.ledger import Finding, Record
from ppx_hooks.manager import ExtensionsManager

_STORY_LINES = 5


class Narrator:
    """Tells of the iteration under way, whose batches came from `origins`.

    Attributes:
        last_trace: The traceback of the loader's latest error.
    """

    def __init__(
        self, manager: ExtensionsManager, events: Events, record: Record, origins: Sequence[Origin]
    ) -> None:
        self._manager, self._events, self._record, self._origins = manager, events, record, origins
        self.last_trace = ""

    def origins(self, batches: int) -> list[Origin]:
        """Return those of an iteration with so many batches. The last of an epoch may be short."""
        return list(self._origins)[-batches:]

    def _tell(self, kind: str, now: int, rank: int | None, text: str, **details: Any) -> None:
        message = masked(f"Iteration {now}: {text}.")  # The story goes into checkpoints.
        self._record.story = [*self._record.story[1 - _STORY_LINES :], message]
        self._events.add(kind, now, rank, message, **details)

    def skip(self, finding: Finding, batches: Sequence[Any], now: int) -> None:
        """Tell of an update that is not made."""
        ranks = self._manager.ranks
        found = samples.describe(self.origins(len(batches)), batches, ranks, finding.rank)
        text = f"{finding.text}. Skipping the update of {samples.in_words(found, ranks.size)}"
        self._record.count("skipped")
        self._tell(finding.kind, now, finding.rank, text, batches=found, **finding.values)

    def left_out(self, batches: Sequence[Any], now: int) -> None:
        """Note the samples of an iteration that a roll-back has given up. That has been printed."""
        found = samples.describe(self.origins(len(batches)), batches, self._manager.ranks, None)
        self._record.count("skipped")
        text = f"Iteration {now} is left out after a roll-back."
        self._events.write("left_out", now, None, text, batches=found)

    def failures(self, origin: Origin, now: int, loader: str = "the loader") -> None:
        """Tell of each rank that has failed to load its batch at one place."""
        for rank, failure in origin.failures.items():
            if failure is not None:
                self._failure(origin, rank, failure, now, loader)

    def _failure(self, origin: Origin, rank: int, failure: Failure, now: int, loader: str) -> None:
        found = [samples.describe_failure(origin, rank, failure)]
        where = samples.in_words(found, self._manager.ranks.size)
        text = f"{loader} has failed at {where}, with {failure.error}. Skipping the batch"
        self._record.count("bad_batches")
        self.last_trace = failure.trace
        details = {"batches": found, "traceback": failure.trace}
        self._tell("loader_error", now, rank, text, number=f"{loader} {origin.position}", **details)

    def split(self, name: str, size: int, short: list[int], batches: int = 0) -> None:
        """Tell of the size that fits, for "train" or for an evaluator, and remember it.

        `batches` is the number of those that the training iteration has.
        """
        manager, is_training = self._manager, name == "train"
        rank = short[0] if len(short) == 1 else None
        details: dict[str, Any] = {"size": size, "number": f"{name} {size}"}
        if is_training:
            unseen = [None] * batches  # Nothing is wrong with their values.
            details["batches"] = samples.describe(
                self.origins(batches), unseen, manager.ranks, rank
            )
        where = f" on rank {rank}" if rank is not None and manager.ranks.size > 1 else ""
        which = "training batches" if is_training else f"the batches of {name}"
        text = f"memory has run out{where}. From now on, {which} are split into pieces of {size}"
        if is_training and (unit := manager.trainer.handler.cutter.unit) != "samples":
            text += f" {unit}"
        parts = (part for model in manager.raw_models.values() for part in model.modules())
        if is_training and any(getattr(p, "running_mean", None) is not None for p in parts):
            text += ", and BatchNorm takes its statistics from each piece alone"
        self._record.sizes[name] = size
        self._record.count("splits")
        self._tell("out_of_memory", manager.iteration + is_training, rank, text, **details)
