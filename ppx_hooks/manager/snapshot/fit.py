"""Whether a saved state fits the models and optimizers of a run."""

from ppx_hooks._support.models import states
from ppx_hooks.manager.components import Components
from ppx_hooks.manager.snapshot.schema import State


def check_fit(components: Components, state: State) -> None:
    """Refuse a state that does not fit, and name each difference."""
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
            now = [len(group["params"]) for group in optimizer.param_groups]
            if before != now:
                found[f"optimizers[{name!r}]"] = f"groups of {before} parameters, now {now}"
    for name, kind in state["optimizer_kinds"].items():
        if name in optimizers and kind != type(optimizers[name]).__name__:
            found[f"optimizers[{name!r}]"] = f"{kind}, now {type(optimizers[name]).__name__}"
    if found:
        raise ValueError(
            f"The checkpoint does not fit this run:{states.list_differences(found)}\n"
            "Use another out_dir for a new run. load_weights(strict=False) takes what fits."
        )
