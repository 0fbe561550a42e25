"""Attributes of the manager that one of its parts owns."""

import operator
from typing import Any


def view(path: str, doc: str, settable: bool = False) -> Any:
    """Return a property for the attribute at the dotted `path` within the manager's `Parts`."""
    owner, _, name = f"_parts.{path}".rpartition(".")

    def assign(manager: Any, value: Any) -> None:
        setattr(operator.attrgetter(owner)(manager), name, value)

    return property(operator.attrgetter(f"{owner}.{name}"), assign if settable else None, doc=doc)
