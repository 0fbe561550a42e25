"""Find the schedulers of an optimizer, which does not know them itself.

The garbage collector knows every object that refers to another, wherever the script keeps it.
Asking it takes some tens of milliseconds.
"""

import gc
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from ppx_hooks._support.serialization import members
from ppx_hooks.extensions.training import schedules


def holders_of(optimizers: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return by name the objects with a ``step`` method that have the optimizer as an attribute.

    An optimizer that another one wraps counts as that one.
    """
    names = {id(o): name for name, outer in optimizers.items() for o in _with_inner(outer)}
    targets = [inner for outer in optimizers.values() for inner in _with_inner(outer)]
    found: dict[str, list[Any]] = {name: [] for name in optimizers}
    for holder in _referrers(targets):
        is_ours = type(holder).__module__.startswith("ppx_hooks.") or id(holder) in names
        if not is_ours and not isinstance(holder, Optimizer):
            held = getattr(holder, "__dict__", {}).values()
            for name in {names[id(value)] for value in held if id(value) in names}:
                found[name].append(holder)
    return found


def schedulers_among(holders: list[Any]) -> list[Any]:
    """List the holders that can be saved, but not those that another of them holds and saves."""
    schedulers = list(filter(members.is_scheduler, holders))
    inner = {id(part) for scheduler in schedulers for part in schedules.parts_of(scheduler)[1:]}
    return [scheduler for scheduler in schedulers if id(scheduler) not in inner]


def _with_inner(optimizer: Any) -> list[Any]:
    held = getattr(optimizer, "__dict__", {}).values()
    return [optimizer, *(value for value in held if isinstance(value, Optimizer))]


def _referrers(targets: list[Any]) -> list[Any]:
    """List the objects with a ``step`` method that refer to one of the optimizers."""
    if not targets:
        return []
    # An instance refers to its class, so the search finds the optimizers too unless the script has
    # hidden them with gc.freeze().
    found = gc.get_referrers(*targets, *map(type, targets))
    is_frozen = not set(map(id, found)).issuperset(map(id, targets))
    if is_frozen:
        gc.unfreeze()
        found = gc.get_referrers(*targets)
    # Python may keep an object's attributes in a dict, which is then what refers to the optimizer.
    if tables := [t for t in found if type(t) is dict and _may_be_attributes(t, targets)]:
        found += gc.get_referrers(*tables)
    if is_frozen:
        gc.freeze()
    return list({id(h): h for h in found if callable(getattr(type(h), "step", None))}.values())


def _may_be_attributes(table: dict[Any, Any], targets: list[Any]) -> bool:
    """Return False for a module's globals and for optimizers by name, to spare a second search."""
    optimizers, held = set(map(id, targets)), set(map(id, table.values()))
    return "__builtins__" not in table and bool(held & optimizers) and bool(held - optimizers)
