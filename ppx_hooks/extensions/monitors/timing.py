"""Timing: where the time of a run goes."""

import collections
from time import perf_counter
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.console.messages import printable
from ppx_hooks._support.internals.ppe_core import PRIORITY_EDITOR
from ppx_hooks._support.models.devices import wait_for
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions.base import StockExtension, charged_to
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call, Entry

DATA, STEP, EVALUATION = "time/data", "time/step", "time/evaluation"


class Timing(StockExtension):
    """Reports the seconds that each part of the run takes, for each iteration.

    The keys are ``time/data`` (from one iteration to the next, which is the wait for a batch),
    ``time/step``, ``time/evaluation`` and ``time/extension/<name>``. No second is counted twice.
    A part that runs rarely is spread over the iterations since it last ran, so all compare.

    Args:
        warmup: How many iterations to leave out, at the start and after each resume.
        synchronize: Whether to wait for the device around each part. That slows the run; without
            it, the device's work is charged to whichever part next waits for it.

    Attributes:
        totals: By key, this rank's seconds so far. `summary` makes a table of them.
    """

    trigger = (1, "iteration")
    priority = PRIORITY_EDITOR + 50  # After the evaluations, before the logs.
    same_on_all_ranks = True

    def __init__(self, warmup: int = 0, *, synchronize: bool = False) -> None:
        self._warmup = arguments.whole("warmup", warmup, least=0)
        self._synchronize = synchronize
        self.totals: dict[str, float] = {}
        self._steps = 0
        self._unreported: dict[str, float] = collections.defaultdict(float)
        self._reported_at: dict[str, int] = {}
        self._part, self._mark = DATA, 0.0
        self._counting = False

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        self._manager = manager
        manager.wrap_calls(self._timed_entry)

    def _timed_entry(self, entry: Entry | None, call: Call) -> Call:
        if entry is None:  # An action of the cut, such as a save, is charged to whoever asked.
            return charged_to(self._part, call, self._switch)
        if entry.extension is self:
            return call
        is_evaluator = isinstance(entry.extension, Evaluator)
        part = EVALUATION if is_evaluator else f"time/extension/{entry.name}"
        return charged_to(part, call, self._switch)

    def _switch(self, part: str) -> str:
        """Charge the time since the last switch to the part that ends, and return that."""
        if self._synchronize:
            wait_for(self._manager.device)
        now, ended = perf_counter(), self._part
        if self._counting:
            self._unreported[ended] += now - self._mark
        self._part, self._mark = part, now
        return ended

    def before_train_iter(self, manager: ExtensionsManager) -> None:
        # The wait for a process's first batch cannot be told from its start-up, and is left out.
        self._switch(STEP)
        self._counting = not self._warmup

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        self._switch(DATA)
        if self._warmup:
            self._warmup -= 1
            self._counting = not self._warmup
        else:
            self._steps += 1

    def after_train(self, manager: ExtensionsManager) -> None:
        self._counting = False

    def take(self) -> dict[str, tuple[float, int]]:
        """Return (seconds an iteration, iterations) for each part that has run since last time."""
        taken = {}
        for part, seconds in list(self._unreported.items()):
            if steps := self._steps - self._reported_at.get(part, 0):
                taken[part] = (seconds / steps, steps)
                self.totals[part] = self.totals.get(part, 0) + self._unreported.pop(part)
                self._reported_at[part] = self._steps
        return taken

    def __call__(self, manager: ExtensionsManager) -> None:
        manager.observation.update(self.take())

    def summary(self) -> str:
        """Return a table of this rank's time so far, the slowest part first."""
        totals = collections.Counter(self.totals)
        totals.update(self._unreported)
        whole, steps = sum(totals.values()) or 1, self._steps or 1
        lines = [f"{'share':>6}  {'seconds':>9}  {'ms/iteration':>12}  part"]
        for part, seconds in totals.most_common():
            name = printable(part.removeprefix("time/"))
            lines.append(
                f"{seconds / whole:6.1%}  {seconds:9.3f}  {1000 * seconds / steps:12.3f}  {name}"
            )
        return "\n".join(lines)

    def state_dict(self) -> dict[str, Any]:
        return {
            "totals": self.totals,
            "steps": self._steps,
            "unreported": dict(self._unreported),
            "reported_at": self._reported_at,
        }

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self.totals, self._steps = to_load["totals"], to_load["steps"]
        self._unreported = collections.defaultdict(float, to_load["unreported"])
        self._reported_at = to_load["reported_at"]
