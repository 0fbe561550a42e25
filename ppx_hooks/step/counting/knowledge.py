"""What a run has learned of one loss. A checkpoint holds it."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from ppx_hooks.step.counting.formulas import Learned
from ppx_hooks.step.counting.verdict import Verdict
from ppx_hooks.step.counting.watcher import Layout

# An experiment that could not decide is made again after 1, 4, 16 and so on further rounds.
_PATIENCE = 4


@dataclasses.dataclass
class Knowledge:
    """The verdict on a loss, which is the same on all ranks, and what makes its passes cheap.

    Attributes:
        tries, wait: The experiments so far, and the rounds until one may be repeated.
        layout: Where the loss is made. None until a whole pass has been traced.
        formulas: Those that have given this rank's counts. None until a pass has shown them.
        said: What the user has been told.
    """

    verdict: Verdict | None = None
    tries: int = 0
    wait: int = 0
    layout: Layout | None = None
    formulas: Learned | None = None
    said: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_in_doubt(self) -> bool:
        """Whether there is a term that no experiment has decided."""
        return self.verdict is None or self.verdict.is_open

    def adopt(self, verdict: Verdict) -> Verdict:
        """Take the result of an experiment, without losing what an earlier one has confirmed."""
        self.wait, self.tries = _PATIENCE**self.tries, self.tries + 1
        rules = {} if self.verdict is None else self.verdict.rules
        confirmed = {key: rule for key, rule in rules.items() if rule.is_confirmed}
        if self.verdict is not None and confirmed:
            main = verdict.rules.get(next(iter(confirmed)))
            if main is None or not main.is_confirmed:
                return self.verdict  # This batch has shown less, or the loss of another task.
            verdict.rules = confirmed | verdict.rules
        self.verdict = verdict
        return verdict

    def state_dict(self) -> dict[str, Any]:
        """Return the fields as plain values."""
        return dataclasses.asdict(self) | {"layout": self.layout and list(self.layout)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what `state_dict` gave. An empty state forgets everything."""
        state = copy.deepcopy(state)  # A roll-back may load the same state again.
        vars(self).update(vars(Knowledge(**state)))
        self.verdict = state.get("verdict") and Verdict.from_state(state["verdict"])
        self.layout = state.get("layout") and Layout(*state["layout"])
        self.formulas = state.get("formulas") and Learned(**state["formulas"])
