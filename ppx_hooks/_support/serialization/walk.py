"""The walk over a state, which is made of nested dicts, lists and tuples.

`leaves` reads a state and `replaced` copies one. Both visit its values in the same order, and stop
at those that `is_leaf` chooses. Of a list of plain numbers, it may be shown only the two extremes.
"""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ppx_hooks._support.internals.modules import set_version_notes, version_notes

#: The keys and indices that lead to a value.
Place = tuple[Any, ...]
IsLeaf = Callable[[Any], bool]
_REBUILT = dict, collections.OrderedDict, list, tuple


def leaves(state: Any, is_leaf: IsLeaf, at: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield the place and the value of each leaf."""
    if is_leaf(state):
        yield at, state
    else:
        for key, item in _children(state, is_leaf) or ():
            yield from leaves(item, is_leaf, (*at, key))


def replaced(
    state: Any, is_leaf: IsLeaf, change: Callable[[Place, Any], Any], at: Place = ()
) -> Any:
    """Return a state in new containers, with ``change(place, leaf)`` in place of each leaf."""
    if is_leaf(state):
        return change(at, state)
    # Another kind of dict may need more than its items to be built, so it stays as it is.
    children = _children(state, is_leaf) if type(state) in _REBUILT else None
    if children is None:
        return state.copy() if type(state) is list else state
    items = [(key, replaced(item, is_leaf, change, (*at, key))) for key, item in children]
    return rebuild(state, items) if isinstance(state, dict) else type(state)(v for _, v in items)


def marked(*keys: str) -> IsLeaf:
    """Choose the markers that stand for other values: the dicts that have one of these keys."""
    return lambda value: type(value) is dict and any(key in value for key in keys)


def _children(value: Any, is_leaf: IsLeaf) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's items by key, or None if there is nothing to visit in `value`."""
    if isinstance(value, dict):
        return value.items()
    if type(value) not in (list, tuple):
        return None
    # A sampler's indices may be millions, which are too many to visit one by one.
    if set(map(type, value)) in ({int}, {float}):
        if not (is_leaf(min(value)) or is_leaf(max(value))):
            return None
    return enumerate(value)


def rebuild(mapping: dict[Any, Any], items: Any) -> dict[Any, Any]:
    """Make a dict of the same kind from `items`, keeping a module's version notes."""
    result = type(mapping)(items)
    if (notes := version_notes(mapping)) is not None:
        set_version_notes(result, notes)
    return result
