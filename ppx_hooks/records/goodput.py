"""Where a run's wall time has gone, over all its lives."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

UPDATES, STARTUP, REDONE = "updates", "startup", "redone"
CHECKPOINTS, EVALUATION = "checkpoints", "evaluation"
MEASURED = (UPDATES, STARTUP, REDONE, CHECKPOINTS, EVALUATION)


class GoodputClock:
    """Charges each second of a life to one part. Any thread may `read` it."""

    def __init__(self, since: float) -> None:
        """Begin with the seconds that start-up has taken so far."""
        seconds = dict.fromkeys(MEASURED, 0.0)
        self._state = seconds, STARTUP, time.perf_counter() - since

    def switch(self, part: str, *, ended_was: str | None = None) -> str:
        """Begin `part`, and return the one that ends. `ended_was` renames the stretch that ends."""
        (seconds, ended, mark), now = self._state, time.perf_counter()
        charged = ended_was or ended
        # One assignment replaces it all, so another thread never sees half of a switch.
        self._state = seconds | {charged: seconds[charged] + now - mark}, part, now
        return ended

    @property
    def part(self) -> str:
        """The part that is under way."""
        return self._state[1]

    def read(self) -> dict[str, float]:
        """Return the seconds of each part so far."""
        seconds, part, mark = self._state
        return seconds | {part: seconds[part] + time.perf_counter() - mark}


def goodput(lives: Sequence[Mapping[str, Any]], skipped: int = 0) -> dict[str, Any]:
    """Return the `share` of the `total` seconds that went into kept updates, and all `seconds`.

    A life knows the seconds of all its updates, and under ``kept`` those of the updates that the
    run's state has in it, from whichever life. The difference was lost, and is done again.

    Args:
        skipped: How many of the state's iterations were left without an update.
    """
    seconds = {part: sum(life["seconds"][part] for life in lives) for part in MEASURED}
    down = 0.0
    for life, following in itertools.pairwise(lives):
        # A killed life may have gone on, and saved, after it last wrote its status.
        unseen = max(following["kept"][0] - life["kept"][1], 0.0) * (life["outcome"] == "killed")
        seconds[UPDATES] += unseen
        if life["outcome"] != "finished":  # A run that is extended a week later was not down.
            down += max(following["started"] - life["ended"] - unseen, 0.0)
    # A run that branches off from another's checkpoint inherits updates that were not made here.
    inherited = min(life["kept"][0] for life in lives)
    kept = min(max(lives[-1]["kept"][1] - inherited, 0.0), seconds[UPDATES])
    seconds[REDONE] += seconds[UPDATES] - kept
    made = lives[-1]["iterations"][1] - min(life["iterations"][0] for life in lives)
    seconds["skipped"] = kept * min(skipped / made, 1) if made > 0 else 0.0
    seconds[UPDATES] = kept - seconds["skipped"]
    seconds["down"] = down
    total = sum(seconds.values())
    return {"share": seconds[UPDATES] / total if total else 0.0, "total": total, "seconds": seconds}
