"""The parameters that a run has added to its optimizers, or moved between their groups."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks.manager.components import Components

#: The names of each group's parameters. None stands for one that a new process could not find.
Groups = list[list[str | None]]


class ParamGroups:
    """Saves by name what the groups hold, so that a resume can give the script's the same."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._at_start: dict[str, Groups] | None = None
        self._loose: dict[str, Tensor] = {}

    def note_script(self) -> None:
        """Record the groups as the script has built them."""
        if self._at_start is None:
            modules.reshard(self._components.raw_models.values())
            self._loose = self._components.loose_parameters()
            self._at_start = self._now()

    def _by_name(self) -> dict[str, Tensor]:
        # After a forward pass, FSDP may show whole copies in place of the trained parameters.
        modules.reshard(self._components.raw_models.values())
        return self._loose | {
            f"{name}.{modules.plain_name(model, path)}": parameter
            for name, model in self._components.models.items()
            for path, parameter in model.named_parameters()
        }

    def _now(self) -> dict[str, Groups]:
        names = {parameter: name for name, parameter in self._by_name().items()}
        return {
            name: [[names.get(p) for p in group["params"]] for group in optimizer.param_groups]
            for name, optimizer in self._components.grouped_optimizers.items()
        }

    def changed(self) -> dict[str, Any]:
        """Return by optimizer the groups that differ from the script's, with the script's sizes."""
        at_start = self._at_start or {}
        return {
            name: {"first_sizes": _sizes(at_start[name]), "names": groups}
            for name, groups in self._now().items()
            if groups != at_start.get(name, groups)
        }

    def to_restore(self, changed: Mapping[str, Any]) -> dict[str, list[list[Tensor]]]:
        """Return the groups of a saved run, for each optimizer that now has others and can change.

        `changed` is what `changed` gave then. A script whose own groups differ is left to the check
        of whether the checkpoint fits.
        """
        known, found = self._by_name(), {}
        for name, now in self._now().items():
            wanted = at_start = (self._at_start or {}).get(name, now)
            if name in changed and changed[name]["first_sizes"] == _sizes(at_start):
                wanted = changed[name]["names"]
            if wanted != now and all(key in known for group in wanted for key in group):
                found[name] = [[known[str(key)] for key in group] for group in wanted]
        return found


def regroup(optimizer: Any, groups: list[list[Tensor]], saved: Mapping[str, Any]) -> None:
    """Give an optimizer these parameters, so that its `saved` state can be loaded."""
    del optimizer.param_groups[len(groups) :]
    for group, parameters in zip(optimizer.param_groups, groups, strict=False):
        group["params"][:] = parameters
    for number in range(len(optimizer.param_groups), len(groups)):
        settings = dict(saved["param_groups"][number] if "param_groups" in saved else {})
        names = settings.pop("param_names", None)
        members = groups[number] if names is None else zip(names, groups[number], strict=True)
        optimizer.add_param_group(settings | {"params": list(members)})


def _sizes(groups: Groups) -> list[int]:
    return list(map(len, groups))
