"""The state of an iteration that was interrupted before its cut."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from ppx_hooks._support.serialization import codec
from ppx_hooks.batches.structure import map_batch, walk, with_children
from ppx_hooks.manager.interruption import Unfinished
from ppx_hooks.manager.parts import Parts
from ppx_hooks.manager.snapshot.schema import ByName
from ppx_hooks.reporting.summaries import as_number


def needs_update(parts: Parts) -> bool:
    """Return whether an entry that is yet to run may read the batch, outputs or gradients."""
    rest = parts.interruption.unfinished
    if rest is None or rest.at == "fetch":
        return False
    return any(e.reads_update and e.name not in rest.done for e in parts.registry.entries)


def capture(parts: Parts) -> ByName | None:
    """Return what the rest of the iteration needs. None if it has had its cut."""
    rest, reports, update = parts.interruption.unfinished, parts.reports, parts.update
    if rest is None:
        return None
    has_values = rest.at != "fetch" or reports.is_kept_open
    values = reports.observation if has_values else {}
    shown = {"batch": update.batch, "outputs": update.outputs} if needs_update(parts) else {}
    return {
        "rest": dataclasses.asdict(rest),
        "observation": savable_reports(values),
        "counts": dict(reports.counts),
        "kinds": dict(reports.kinds),
        "update": _savable({**shown, "count": update.count}),
        "skipped": [n for n, o in parts.components.optimizers.items() if o in update.skipped],
    }


def savable_reports(values: Mapping[str, Any]) -> ByName:
    """Return what a checkpoint can hold of an observation."""
    return _savable({key: as_number(v) if callable(v) else v for key, v in values.items()})


def _savable(values: Mapping[str, Any]) -> ByName:
    """Return the values that a checkpoint can hold. Another must not cost the run its save."""
    kept = {}
    for key, value in values.items():
        with contextlib.suppress(TypeError):
            try:
                codec.encode(value)
            except TypeError:
                codec.encode(value := walk(value, lambda leaf, _: leaf, _as_dict))
            kept[key] = value
    return kept


def _as_dict(container: Any, items: dict[Any, Any]) -> Any:
    """Turn a library's own mapping, such as a tokenizer's batch, into a dict."""
    return items if isinstance(container, Mapping) else with_children(container, items)


def restore(parts: Parts, saved: ByName | None) -> None:
    """Put back what `capture` gave, for `Loop.finish_iteration`."""
    parts.interruption.unfinished = None if saved is None else Unfinished(**saved["rest"])
    if saved is None:
        return
    components, update = parts.components, parts.update
    in_tick = saved["rest"]["at"] != "fetch"
    parts.reports.reopen(saved["observation"], saved["counts"], saved["kinds"], in_tick)
    shown = map_batch(saved["update"], lambda part: part.to(components.device))
    update.batch, update.outputs, update.count = map(shown.get, ("batch", "outputs", "count"))
    update.skipped = [components.optimizers[name] for name in saved["skipped"]]
