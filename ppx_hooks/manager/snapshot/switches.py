"""What a run has switched: modules' modes, frozen parameters, and settings of its Handler."""

from collections.abc import Iterator, Mapping
from typing import Any

from ppx_hooks._support.models import modules
from ppx_hooks.manager.components import Components

# A switch is named by its model, its path within that, and its kind. The Handler has no model.
Name = tuple[str, str, str]
_ATTRIBUTES = {"training": "training", "grad": "requires_grad"}
_OF_HANDLER = ("accumulate", "clip_norm")
_ATTRIBUTES |= {name: name for name in _OF_HANDLER}


class Switches:
    """Saves only what the run has switched, so the script may change how it sets them up."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._at_start: dict[Name, Any] | None = None

    def _each(self) -> Iterator[tuple[Name, Any]]:
        for name, model in self._components.models.items():
            for path, module in model.named_modules():
                yield (name, path, "training"), module
            for path, parameter in model.named_parameters():
                yield (name, path, "grad"), parameter
        if (handler := self._components.handler) is not None:
            yield from ((("", "", name), handler) for name in _OF_HANDLER)

    def _key(self, name: Name) -> str:
        model, path, kind = name
        if kind in _OF_HANDLER:
            return kind
        return f"{model}/{modules.plain_name(self._components.models[model], path)}/{kind}"

    def note_script(self) -> None:
        """Record the switches as the script has set them."""
        if self._at_start is None:
            self._at_start = {n: getattr(owner, _ATTRIBUTES[n[2]]) for n, owner in self._each()}

    def changed(self) -> dict[str, Any]:
        """Return the switches that differ from the script's."""
        at_start = self._at_start or {}
        now = ((name, getattr(owner, _ATTRIBUTES[name[2]])) for name, owner in self._each())
        return {self._key(name): on for name, on in now if on != at_start.get(name, on)}

    def restore(self, changed: Mapping[str, Any], undo_others: bool) -> None:
        """Set the switches that `changed` gave. `undo_others` resets the rest."""
        others = self._at_start or {} if undo_others else {}
        for name, owner in self._each() if changed or others else ():
            now = getattr(owner, attribute := _ATTRIBUTES[name[2]])
            if (value := changed.get(self._key(name), others.get(name, now))) != now:
                setattr(owner, attribute, value)
