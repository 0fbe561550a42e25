"""Puts what `Recover` meets into words, events and counts, so that bad data can be found."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ppx_hooks._support.console.secrets import masked
from ppx_hooks.batches.structure import Path, children, is_sequence, walk
from ppx_hooks.data.failures import Origin
from ppx_hooks.extensions.recovery.events import Events, as_json
from ppx_hooks.extensions.recovery.ledger import Finding, Ledger
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Location

_STORY_LINES, _PRINTED_SAMPLES, _PREVIEWED_ROWS, _PREVIEWED_VALUES = 5, 8, 64, 16


class Narrator:
    """All ranks call each method together.

    Attributes:
        batches: Those of the iteration under way, each with its origin.
    """

    def __init__(self, manager: ExtensionsManager, events: Events, ledger: Ledger) -> None:
        self._manager, self._events, self._ledger = manager, events, ledger
        self.batches: Sequence[tuple[Any, Origin]] = ()
        self._story: list[tuple[str, str | None]] = []  # Messages, with a loader's traceback.

    def _tell(self, kind: str, now: int, rank: int | None, text: str, **details: Any) -> None:
        message = masked(f"Iteration {now}: {text}.")
        self._story = [*self._story[1 - _STORY_LINES :], (message, details.get("traceback"))]
        self._events.add(kind, now, rank, message, **details)

    def _places(self, only: int | None, with_values: bool = True) -> list[dict[str, Any]]:
        """Say where the iteration's batches came from, on all ranks or on one."""
        ranks, own = self._manager.ranks, []
        for batch, origin in self.batches if only in (None, ranks.rank) else ():
            own.append(_place(origin, ranks.rank, origin.samples))
            if origin.samples is None:
                own[-1]["preview"] = as_json(_preview(batch)) if with_values else None
        return [place for part in ranks.exchange("the samples of an update", own) for place in part]

    def skipped(self, finding: Finding, now: int) -> None:
        """Tell of an update that is not made."""
        places = self._places(finding.rank)
        text = f"{finding.text}. Skipping the update of {self._in_words(places)}"
        self._tell(finding.kind, now, finding.rank, text, batches=places, **finding.values)

    def left_out(self, now: int) -> None:
        """Note the samples of an iteration that a roll-back has given up. That has been printed."""
        text = f"Iteration {now} is left out after a roll-back."
        self._events.write("left_out", now, None, text, batches=self._places(None))

    def failed(self, origin: Origin, now: int, loader: str = "the loader") -> None:
        """Tell of each rank that has failed to load its batch at one place."""
        for rank, failure in origin.failures.items():
            if failure is not None:
                self._ledger.record.count("bad_batches")
                place = _place(origin, rank, failure.samples, at_fault=failure.at_fault)
                text = f"{loader} has failed at {self._in_words([place])}, with {failure.error}"
                details = {"batches": [place], "traceback": failure.trace}
                details["number"] = f"{loader} {origin.position}"
                self._tell("loader_error", now, rank, f"{text}. Skipping the batch", **details)

    def split(self, name: str, size: int, short: list[int]) -> None:
        """Tell of the size that fits, for "train" or for an evaluator, and remember it."""
        manager, rank = self._manager, short[0] if len(short) == 1 else None
        self._ledger.record.sizes[name] = size
        self._ledger.record.count("splits")
        details: dict[str, Any] = {"size": size, "number": f"{name} {size}"}
        cure = f"the batches of {name} are split into pieces of {size}"
        if name == "train":
            details["batches"] = self._places(rank, with_values=False)
            cure = f"training batches are split into pieces of {size}"
            if (unit := manager.trainer.handler.cutter.unit) != "samples":
                cure += f" {unit}"
            parts = (part for model in manager.raw_models.values() for part in model.modules())
            if any(getattr(part, "running_mean", None) is not None for part in parts):
                cure += ", and BatchNorm takes its statistics from each piece alone"
        text = f"memory has run out{self._on(rank)}. From now on, {cure}"
        self._tell("out_of_memory", manager.iteration + (name == "train"), rank, text, **details)

    def going_back(self, to: int) -> None:
        """Tell of the plan's request, for which the run takes the state of an iteration."""
        plan, request = self._ledger.plan, self._ledger.plan.going_back
        assert request is not None
        now, details = request["iteration"], {"to": to, "skipped": request["skipped"]}
        text = f"Iteration {now}: {request['text']}, from the state at iteration {to}."
        self._events.add(request["kind"], now, None, text, number=plan.returns, **details)

    def giving_up(self, story: str) -> None:
        """Note that the run ends, with the first line of the plan's story."""
        text, number = story.partition(" The latest events")[0], self._ledger.plan.returns
        self._events.write("gave_up", self._manager.iteration, None, text, number=number)

    def error(self, story: str, saved: Location | None) -> RuntimeError:
        """Return the error that ends the run."""
        lines = "".join(f"\n  {message}" for message, _ in self._story)
        where = f"The run is saved in {saved}. " if saved else ""
        error = RuntimeError(f"{story}{lines}\n{where}All events are in {self._events.path}.")
        if traces := [trace for _, trace in self._story if trace]:
            error.__cause__ = RuntimeError(f"The loader's last error:\n{traces[-1]}")
        return error

    def _on(self, rank: int | None) -> str:
        return f" on rank {rank}" if rank is not None and self._manager.ranks.size > 1 else ""

    def _in_words(self, places: list[dict[str, Any]]) -> str:
        """Name the first few samples, or for data without indices the place of the batch."""
        first = places[0]
        if any(place["rank"] != first["rank"] for place in places):
            return f"batch {first['batch']} of pass {first['pass']} on all ranks"
        if first["samples"] is None:
            numbers = ", ".join(str(place["batch"]) for place in places)
            noun = "batches" if len(places) > 1 else "batch"
            return f"{noun} {numbers} of pass {first['pass']}{self._on(first['rank'])}"
        chosen = [place.get("at_fault") or place["samples"] for place in places]
        samples = [s for part in chosen for s in (part if isinstance(part, list) else [part])]
        listed = ", ".join(map(str, samples[:_PRINTED_SAMPLES]))
        if len(samples) > _PRINTED_SAMPLES:
            listed += f" and {len(samples) - _PRINTED_SAMPLES} more"
        return f"{'sample' if len(samples) == 1 else 'samples'} {listed}{self._on(first['rank'])}"


def _place(origin: Origin, rank: int, samples: Any, **more: Any) -> dict[str, Any]:
    place = {"rank": rank, "pass": origin.passes, "batch": origin.position, "samples": samples}
    return dict(as_json(place | more))


def _preview(batch: Any) -> Any:
    """Return the first values of each sample, by which it can be found in data without indices."""
    return walk(
        batch,
        _first_values,
        at_container=lambda part, items: list(items.values()) if is_sequence(part) else items,
        inside=lambda part: children(part[:_PREVIEWED_ROWS] if is_sequence(part) else part),
    )


def _first_values(leaf: Any, _: Path) -> Any:
    if isinstance(leaf, Tensor) and (leaf.is_sparse or leaf.is_nested):
        return None
    if isinstance(leaf, Tensor | np.ndarray):
        rows = leaf.reshape(len(leaf), -1) if leaf.ndim > 1 and len(leaf) else leaf.reshape(-1, 1)
        return rows[:_PREVIEWED_ROWS, :_PREVIEWED_VALUES]
    return leaf[:200] if isinstance(leaf, str) else leaf if isinstance(leaf, int | float) else None
