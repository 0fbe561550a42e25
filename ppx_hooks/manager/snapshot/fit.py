"""Whether a saved state fits a run, and whether a run still fits the script that began it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ppx_hooks._support.internals.modules import buffer_slots, loads_by_itself
from ppx_hooks._support.models import modules, states
from ppx_hooks.manager.components import Components
from ppx_hooks.manager.snapshot.schema import State

CURE = (
    "To resume, have the script make the same change before the run starts. Or end the run at the "
    "change, and go on with a new Trainer that has an out_dir of its own."
)


def check_fit(
    components: Components, state: State, regrouped: Mapping[str, Sequence[Sequence[Any]]]
) -> None:
    """Refuse a state that does not fit, and name each difference.

    `regrouped` has the groups that some of the optimizers will be given before they are loaded.
    """
    models, optimizers, found = components.models, components.optimizers, {}
    for part, own, saved in (
        ("models", models, state["models"]),
        ("optimizers", optimizers, state["optimizers"]),
    ):
        for name in own.keys() ^ saved.keys():
            where = "missing from the checkpoint" if name in own else "not in this run"
            found[f"{part}[{name!r}]"] = where
    for name in models.keys() & state["models"].keys():
        states.materialize(models[name], state["models"][name])
        differences = states.differences(models[name], state["models"][name])
        found |= {f"{name}: {key}": how for key, how in differences.items()}
    for name, optimizer in components.grouped_optimizers.items():
        if groups := state["optimizers"].get(name, {}).get("param_groups"):
            before = [len(group["params"]) for group in groups]
            own_groups = regrouped.get(name, [group["params"] for group in optimizer.param_groups])
            if before != (now := list(map(len, own_groups))):
                found[f"optimizers[{name!r}]"] = f"groups of {before} parameters, now {now}"
    for name, kind in state["optimizer_kinds"].items():
        if name in optimizers and kind != type(optimizers[name]).__name__:
            found[f"optimizers[{name!r}]"] = f"{kind}, now {type(optimizers[name]).__name__}"
    if found:
        cure = "Use another out_dir for a new run. load_weights(strict=False) takes what fits."
        if state["restructured"]:
            cure = f"The saved run changed its models or optimizers while it trained. {CURE}"
        raise ValueError(
            f"The checkpoint does not fit this run:{states.list_differences(found)}\n{cure}"
        )


class Structure:
    """The shapes and the kinds that a script has built, which are all that it could load."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._kinds = self._kinds_now()
        self._shapes = {name: _shapes(model) for name, model in components.models.items()}

    def _kinds_now(self) -> dict[str, str]:
        optimizers = self._components.optimizers.items()
        kinds = {f"optimizer {name!r}": type(optimizer).__name__ for name, optimizer in optimizers}
        return kinds | {f"model {name!r}": "a model" for name in self._components.models}

    def changes(self, state: State) -> list[str]:
        """Describe what would keep a new start of the script from loading this state of the run."""
        found = _described(self._kinds, self._kinds_now())
        for name, model in self._components.models.items():
            before, now = self._shapes.get(name), _shapes(model)
            if before is not None and before != now:
                found += _described(*_saved_and_fixed(model, before, now, state["models"][name]))
        for name, groups in state["param_groups"].items():
            if any(None in group for group in groups["names"]):
                found.append(f"optimizer {name!r} has a parameter that is in no model")
        return found


def _shapes(model: nn.Module) -> dict[str, Any]:
    """Return each tensor's shape, or None for one that takes whatever shape is loaded."""
    shapes: dict[str, Any] = {}
    for path, part in model.named_modules():
        buffers = buffer_slots(part)
        parameters = part.named_parameters(recurse=False, remove_duplicate=False)
        for name, tensor in itertools.chain(parameters, buffers.items()):
            is_open = tensor is None or nn.parameter.is_lazy(tensor)
            if name in buffers and not is_open:
                is_open = not tensor.numel() or loads_by_itself(part)  # type: ignore[union-attr]
            shapes[f"{path}.{name}".lstrip(".")] = None if is_open else tuple(tensor.shape)  # type: ignore[union-attr]
    return shapes


def _saved_and_fixed(
    model: nn.Module, before: dict[str, Any], now: dict[str, Any], saved: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Leave out the tensors that no checkpoint holds, and those that could take any shape."""
    ignored = {key for key in now if modules.plain_name(model, key) not in saved}
    ignored |= {key for key in now if key in before and before[key] is None}

    def rest(shapes: dict[str, Any]) -> dict[str, Any]:
        kept = (key for key in shapes if key not in ignored)
        return {modules.plain_name(model, key): shapes[key] for key in kept}

    return rest(before), rest(now)


def _described(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        *(f"{key} is new" for key in now if key not in before),
        *(f"{key} is gone" for key in before if key not in now),
        *(f"{k} was {v} and is {now[k]}" for k, v in before.items() if now.get(k, v) != v),
    ]
