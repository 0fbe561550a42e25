"""Attributes of the manager that one of its parts owns."""

import operator
from typing import Any


def view(path: str, doc: str, settable: bool = False) -> Any:
    """Return a property for the attribute at the dotted `path` within the manager's `Parts`.

    A `settable` one can be assigned in `before_init`, after which the run builds on it.
    """
    owner, _, name = f"_parts.{path}".rpartition(".")

    def assign(manager: Any, value: Any) -> None:
        if manager.event != "before_init":
            raise AttributeError(
                f"Assigning to manager.{name} takes effect only in an extension's before_init."
            )
        setattr(operator.attrgetter(owner)(manager), name, value)

    return property(operator.attrgetter(f"{owner}.{name}"), assign if settable else None, doc=doc)
