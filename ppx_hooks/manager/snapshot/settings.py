"""Settings of a script that differ from those that its checkpoint was made with."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support.models.optimizers import IMPLEMENTATION, set_hyperparameter

CHOICES = ("raise", "keep", "adopt", "report")
_NO_SETTING = ("params", "param_names", *IMPLEMENTATION)

Say = Callable[[str], None]
Edit = tuple[str, int, str, Any, Any]


def of_optimizers(optimizers: Mapping[str, Optimizer]) -> dict[str, Any]:
    """Return each optimizer's hyperparameters, by group."""
    return {
        name: [
            {
                key: value.tolist() if isinstance(value, Tensor) else copy.deepcopy(value)
                for key, value in group.items()
                if key not in _NO_SETTING
            }
            for group in optimizer.param_groups
        ]
        for name, optimizer in optimizers.items()
    }


def refusal(lines: str) -> ValueError:
    """Return the error for settings that differ, one to a line."""
    return ValueError(
        f"The script has changed since the checkpoint:{lines}\nPass changed='adopt' to go on "
        "with the script's values, or changed='keep' for the checkpoint's, to Checkpoint or "
        "load_state_dict. For a new run, use another out_dir."
    )


def edits(before: Mapping[str, Any], now: Mapping[str, Any], changed: str, say: Say) -> list[Edit]:
    """List the hyperparameters to adopt, as (optimizer, group, key, old, new)."""
    found = []
    for name in before.keys() & now.keys():
        pairs = zip(before[name], now[name], strict=False)
        for number, (old, new) in enumerate(pairs):
            # A warm-up starts at 0 whatever the rate: then only `initial_lr` shows the change.
            keys = [key for key in old if key in new and old[key] != new[key]]
            if "initial_lr" in old and "initial_lr" in new:
                keys = [key for key in keys if key != "lr"]
            found += [(name, number, key, old[key], new[key]) for key in keys]
    lines = "".join(
        f"\n  {'learning rate' if key in ('lr', 'initial_lr') else key} of optimizer "
        f"{name!r}, group {number}: {old} in the checkpoint, {new} in the script"
        for name, number, key, old, new in found
    )
    if found:
        object_to(lines, changed, say)
    return found if changed == "adopt" else []


def object_to(lines: str, changed: str, say: Say) -> None:
    """Raise or tell that settings differ, one to a line, if `changed` asks for either."""
    if changed == "raise":
        raise refusal(lines)
    if changed == "report":
        _tell(say, f"The script has changed. The run goes on with the checkpoint's values:{lines}")


def _tell(say: Say, text: str) -> None:
    for line in text.splitlines():
        say(line)


def apply(found: list[Edit], optimizers: Mapping[str, Optimizer]) -> None:
    """Adopt the script's values. A new learning rate scales the schedule from where it stands."""
    for name, number, key, old, new in found:
        group = optimizers[name].param_groups[number]
        if key in ("lr", "initial_lr") and old:
            set_hyperparameter(group, "lr", group["lr"] / old * new)
        if key != "lr" or not old:
            set_hyperparameter(group, key, new)


def of_handler(handler: Any) -> dict[str, Any]:
    """Return the settings of a Handler that change its updates. `accumulate` goes with the data."""
    return {} if handler is None else {n: getattr(handler, n) for n in ("clip_norm", "precision")}


def handler_values_to_keep(
    before: Mapping[str, Any], now: Mapping[str, Any], changed: str, say: Say
) -> dict[str, Any]:
    """Raise or tell what differs in `of_handler`, and return the saved values to go on with."""
    lines = {
        key: f"\n  {key}: {old!r} in the checkpoint, {now[key]!r} in the script"
        for key, old in before.items()
        if now.get(key, old) != old
    }
    if not lines or changed == "adopt":
        return {}
    if changed == "raise":
        raise refusal("".join(lines.values()))
    if line := lines.pop("precision", None):  # A Handler's precision cannot be assigned.
        _tell(say, f"The script has changed. The run goes on with its precision:{line}")
    if lines:
        object_to("".join(lines.values()), changed, say)
    return {key: before[key] for key in lines}


def same_data(before: Mapping[str, Any], now: Mapping[str, Any], changed: str, say: Say) -> bool:
    """Return whether the saved place still means the same in the data."""
    keys = [key for key in before if key in now and before[key] != now[key]]
    lines = "".join(f"\n  {k}: {before[k]} in the checkpoint, {now[k]} in the script" for k in keys)
    if keys and changed == "report":
        _tell(say, f"The data has changed. The run goes on with the script's:{lines}")
    elif keys and changed != "adopt":
        raise ValueError(
            f"The data has changed since the checkpoint:{lines}\nPut it back to resume exactly, or "
            "pass changed='adopt' to Checkpoint or load_state_dict to start the current epoch "
            "again on the new data. For a new run, use another out_dir."
        )
    return not set(keys) - {"accumulate"}
