"""Values by name, as short texts that are equal in two processes exactly if the values are."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from ppx_hooks._support import rng
from ppx_hooks._support.objects.variables import is_framework, text_of, variables_below
from ppx_hooks._support.objects.walk import SHORT
from ppx_hooks._support.serialization.digests import digest
from ppx_hooks.batches.structure import Path, is_sequence, walk
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import weigh

Values = dict[str, str]


# What the two lives must agree on.


def inputs_of_update(manager: ExtensionsManager) -> dict[str, Values]:
    """Return what the coming update is given."""
    groups = {
        f"{name}.param_groups[{number}]": {k: v for k, v in group.items() if k != "params"}
        for name, optimizer in manager.optimizers.items()
        for number, group in enumerate(getattr(optimizer, "param_groups", ()))
    }
    return {
        "batch": _flat({"batch": manager.batch}),
        "random": _flat(rng.GLOBAL),
        "hyperparameters": _flat(groups),
    }


def reports_of_update(manager: ExtensionsManager) -> dict[str, Values]:
    """Return the losses. Other reports may be times, which always differ."""
    own = {key: value for key, value in manager.observation.items() if key in manager.counts}
    return {"reports": _numbers(own)}


def results_of_update(manager: ExtensionsManager, prefixes: tuple[str, ...]) -> dict[str, Values]:
    """Return the state at the cut, and the scores of any evaluation before it."""
    names = {
        parameter: f"{model_name}.{key}"
        for model_name, model in manager.models.items()
        for key, parameter in model.named_parameters()
    }
    states = {
        f"{name}.state[{names.get(parameter, number)}]": state
        for name, optimizer in manager.optimizers.items()
        for number, (parameter, state) in enumerate(getattr(optimizer, "state", {}).items())
    }
    scores = {k: v for k, v in manager.observation.items() if str(k).startswith(prefixes)}
    return {
        "weights": _flat({name: model.state_dict() for name, model in manager.models.items()}),
        "optimizers": _flat(states),
        "scores": _numbers(scores),
    }


def _numbers(reports: Mapping[str, Any]) -> Values:
    return {key: repr(float(value)) for key, value, _ in weigh(reports, {})}


def _flat(named: Mapping[str, Any]) -> Values:
    """Return the text of each leaf, under a name such as ``batch[0].labels``."""

    def of_leaf(leaf: Any, _: Path) -> Values:
        return {} if (text := text_of(leaf)) is None else {"": text}

    def of_container(container: Any, parts: dict[Any, Values]) -> Values:
        form = "[{}]" if is_sequence(container) else "{}" if container is named else ".{}"
        texts = {form.format(k) + rest: t for k, own in parts.items() for rest, t in own.items()}
        is_long = is_sequence(container) and len(texts) > SHORT
        return {"": f"#{digest(texts)}"} if is_long else texts

    flat: Values = walk(named, of_leaf, of_container)
    return flat


# Where a cause may lie.


def of_script(manager: ExtensionsManager) -> tuple[Values, list[str]]:
    """Return the variables that the script's code can reach, those nearest to the update first.

    Also name those that have the shape of a trained matrix, as an average or a teacher does.
    """
    roots: list[tuple[str, Any]] = [
        ("model" if name == "main" else name, model) for name, model in manager.models.items()
    ]
    handler = getattr(manager.trainer, "handler", None)
    roots += [("loss_fn", getattr(handler, "loss_fn", None)), ("handler", handler)]
    roots += [(entry.name, entry.given) for entry in manager.entries]
    roots += [*manager.state_objects.items(), ("loader", manager.loader), *_callers_variables()]
    own = [parameter for model in manager.models.values() for parameter in model.parameters()]
    shapes = {p.shape for p in own if p.requires_grad and not is_lazy(p) and p.ndim > 1}
    found: Values = {}
    weights = []
    for name, value, text in variables_below(roots, [*own, *manager.optimizers.values()]):
        found.setdefault(name, text)
        if isinstance(value, Tensor) and value.is_floating_point() and value.shape in shapes:
            weights.append(name)
    return found, weights


def _callers_variables() -> Iterator[tuple[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        if not is_framework(frame.f_globals.get("__name__")):
            yield from ((n, v) for n, v in list(frame.f_locals.items()) if not n.startswith("__"))
        frame = frame.f_back
