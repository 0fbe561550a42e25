"""Compare the notes of two lives: what differs first, and which variables may be the cause."""

import re
from collections.abc import Iterator
from typing import Any

Trace = dict[str, Any]
Difference = dict[str, Any]

# In the order in which an iteration has them.
PARTS = {
    "batch": "the batch",
    "random": "the state of the random generator",
    "hyperparameters": "the hyperparameter",
    "reports": "the reported",
    "weights": "the weight or buffer",
    "optimizers": "the optimizer's",
    "scores": "the score",
}
# The other parts are only evidence: a batch may hold a time that nothing reads.
_RESULTS = ("weights", "optimizers", "scores")
_MOST_SUSPECTS = 5

_CURES = {
    "batch": (
        "The data depends on something that is not saved. Give the dataset, the sampler or the "
        "collator state_dict and load_state_dict."
    ),
    "random": "Something draws random numbers in one life only, such as on its first call.",
    "hyperparameters": (
        "Whatever sets it has lost its place. Compute it from manager.iteration, or pass its "
        "scheduler in state_objects=."
    ),
    "scores": "The weights are the same, so the evaluation depends on something that is not saved.",
}
_UNSAVED = (
    "Nobody saves that state. Make it a buffer of the model, compute it from manager.iteration, or "
    "give its owner state_dict and load_state_dict and pass that in state_objects=."
)
_UNSEEDED = (
    "Two resumes from one checkpoint differ from each other too. Look for a generator or a tensor "
    "that is made without a seed, a clock, the order of a set, or a kernel that is not "
    "deterministic: torch.use_deterministic_algorithms(True) names those."
)


def first_difference(straight: list[Trace], resumed: list[Trace]) -> Difference | None:
    """Return the first thing that differs on any rank, if the results differ at all."""
    found: list[Difference] = [
        difference | {"rank": rank}
        for rank, pair in enumerate(zip(straight, resumed, strict=True))
        for difference in _differences(*pair)
    ]
    if not any(difference["part"] in _RESULTS for difference in found):
        return None
    return min(found, key=lambda d: (d["iteration"], list(PARTS).index(d["part"])))


def lost_weights(straight: list[Trace], resumed: list[Trace]) -> Difference | None:
    """Return a copy of the weights that the script trains by itself, and that a resume loses.

    An average that only the end of the script reads changes no update, and yet is its result.
    """
    for rank, (old, new) in enumerate(zip(straight, resumed, strict=True)):
        for name in old["weights"]:
            first, saved, last = (old[at].get(name) for at in ("at_start", "at_save", "at_end"))
            restored, ended = (new[at].get(name) for at in ("at_start", "at_end"))
            if first != saved != restored and last != ended:
                where = {"iteration": max(map(int, old["updates"])), "rank": rank}
                return where | {"part": "weights", "name": name, "straight": last, "resumed": ended}
    return None


def _differences(straight: Trace, resumed: Trace) -> Iterator[Difference]:
    """Yield the first difference within each part of each update."""
    for iteration in straight["updates"] | resumed["updates"]:
        for part in PARTS:
            old, new = (t["updates"].get(iteration, {}).get(part, {}) for t in (straight, resumed))
            if (name := next((n for n in old | new if old.get(n) != new.get(n)), None)) is not None:
                values = {"straight": old.get(name), "resumed": new.get(name)}
                yield {"iteration": int(iteration), "part": part, "name": name} | values


def suspects(straight: Trace, resumed: Trace, only_reset: bool) -> list[dict[str, Any]]:
    """Return the script's variables that a resume does not bring back.

    One is ``reset`` if training had changed it, and the resumed run has its first value again.
    """
    first, saved, restored = straight["at_start"], straight["at_save"], resumed["at_start"]
    found = [
        {"name": name, "saved": value, "resumed": restored.get(name)}
        | {"reset": first.get(name) == restored.get(name)}
        for name, value in saved.items()
        # A variable of the loop's body has no value yet when the run starts.
        if restored.get(name) != value and (name in restored or "." in name)
    ]
    if only_reset:  # One that agrees again in the end is computed anew in each update.
        old, new = straight["at_end"], resumed["at_end"]
        found = [i for i in found if i["reset"] and old.get(i["name"]) != new.get(i["name"])]
    # One tensor stands for all that a variable holds, which may be a whole model.
    kept: dict[str, dict[str, Any]] = {}
    for item in sorted(found, key=lambda item: not item["reset"]):
        variable = re.split(r"[.\[]", name := item["name"])[0]
        has_weights = any(
            w.startswith((f"{variable}.", f"{variable}[")) for w in straight["weights"]
        )
        kept.setdefault(variable if has_weights and item["saved"][0] == "#" else name, item)
    return list(kept.values())[:_MOST_SUSPECTS]


def cause(difference: Difference, found: list[dict[str, Any]], is_repeatable: bool) -> str:
    """Return the likely cause, and its cure."""
    if not is_repeatable:
        return _UNSEEDED
    if found and difference["part"] not in ("batch", "hyperparameters"):
        return _UNSAVED
    unseen = "The update depends on state that is not saved, and that no variable in reach shows."
    return _CURES.get(difference["part"], unseen)
