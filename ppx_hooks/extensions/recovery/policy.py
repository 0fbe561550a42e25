"""When to roll back and when to give up. It decides from the ledger alone, alike on all ranks."""

import dataclasses
from collections.abc import Callable

from ppx_hooks.extensions.recovery.history import Drift
from ppx_hooks.extensions.recovery.ledger import WINDOW, Finding, Plan, Record, Rollback

#: So many suspect updates in a row mean that the weights are at fault, and not the batches.
PATIENCE = 8
# The updates that did the damage looked fine, so a roll-back also leaves out this many before the
# first that did not. It is four times as many each time that the trouble comes straight back.
_MARGIN, _SOON = 10, 32
_BAD_DATA = "Mend the data, or raise the budget: Recover({}=...)."
_DIVERGES = (
    "Lower the learning rate, clip the gradients, or look at the samples. If the loss is meant to "
    "rise there, call Recover.expect_change() when it does, or give Recover(spikes=False)."
)


@dataclasses.dataclass(frozen=True)
class Budgets:
    """The arguments of `Recover` with these names."""

    skips: int
    in_a_row: int
    rollbacks: int


class Policy:
    """Writes decisions into the plan, for the iteration `now` that has just been attempted."""

    def __init__(self, budgets: Budgets, record: Record, plan: Plan, now: int) -> None:
        self._budgets, self._record, self._plan, self._now = budgets, record, plan, now

    def after_trouble(self, finding: Finding | None, are_finite: Callable[[], bool]) -> None:
        """Count an iteration in which an update, or without a `finding` a batch, was skipped."""
        record, budgets, now = self._record, self._budgets, self._now
        record.troubles = [at for at in record.troubles if at > now - WINDOW] + [now]
        record.in_a_row += 1
        if finding is not None and finding.kind == "out_of_memory":
            return self._stop_here(finding.text, "Make the samples or the model smaller.")
        if finding is not None and not finding.is_in_data:
            record.suspects.append(now)
            record.are_tolerable &= finding.is_tolerable
            if finding.kind == "non_finite" and len(record.suspects) == 1 and not are_finite():
                return self.diverged(now, "the weights are no longer finite")
            if len(record.suspects) >= min(PATIENCE, budgets.in_a_row) and self._may_be_damaged():
                count = len(record.suspects)
                return self.diverged(record.suspects[0], f"{count} updates in a row were bad")
        if record.in_a_row > budgets.in_a_row:
            self._too_many_in_a_row()
        elif len(record.troubles) > budgets.skips:
            why = f"{len(record.troubles)} of the last {min(now, WINDOW)} iterations had trouble"
            self._stop_here(why, _BAD_DATA.format("skips"))
        return None

    def at_the_end(self, are_finite: bool, drift: Drift | None) -> None:
        """The run is about to end, so a trouble that is still open cannot be waited out."""
        record = self._record
        if not are_finite:
            self.diverged(self._now + 1, "the weights are no longer finite")
        elif len(record.suspects) > 1 and self._may_be_damaged():
            self.diverged(record.suspects[0], f"the last {len(record.suspects)} updates were bad")
        elif len(record.suspects) >= PATIENCE or (record.in_a_row and not record.kept_at):
            self._too_many_in_a_row()
        elif self._plan.leaves_out(self._now) and not record.kept_at:
            self._stop_here("roll-backs have left out every update", _DIVERGES)
        elif drift is not None:
            self.drifted(drift)

    def drifted(self, drift: Drift) -> None:
        """Roll back, unless that has just failed to help against a mild rise."""
        if drift.is_mild and (earlier := self._same_trouble(drift.since)):
            self._accept(earlier)
        else:
            self.diverged(drift.since, drift.text)

    def _may_be_damaged(self) -> bool:
        """Return whether any update has been kept since the run was last in a healthy state."""
        plan = self._plan
        firsts = [each.first for each in plan.rollbacks if each.first <= self._now]
        return self._record.kept_at >= max([plan.floor + 1, *firsts[-1:]])

    def _same_trouble(self, since: int) -> list[Rollback]:
        """List the latest roll-backs, as far as each was followed at once by the next trouble."""
        found: list[Rollback] = []
        for each in reversed(self._plan.rollbacks):
            if since - each.last > _SOON:
                break
            found.insert(0, each)
            since = each.since
        return found

    def diverged(self, since: int, cause: str) -> None:
        """Go back to before a trouble that has shown from iteration `since` on."""
        plan, now = self._plan, self._now
        earlier = self._same_trouble(since)
        first = max(since - _MARGIN * 4 ** len(earlier), plan.horizon(now) + 1)
        recent = [each for each in plan.rollbacks if each.last > now - WINDOW]
        if len(recent) >= self._budgets.rollbacks:
            why = f"{cause} at iteration {now}, and the budget of {len(recent)} roll-backs is spent"
            return self._stop_before(earlier, since, why)
        plan.rollbacks.append(Rollback(first, since, now, cause))
        text = f"{cause}. Rolling back, and leaving out iterations {first} to {now}"
        return self._go_back(first, text, [first, now])

    def redo(self, finding: Finding, is_compiled: bool) -> None:
        """Take back an update that could be judged only after its step."""
        if is_compiled:
            self._plan.checked.append(self._now)
        else:
            self._plan.undone[self._now] = finding
        self._plan.furthest = max(self._plan.furthest, self._now)
        text = f"{finding.text}, and the step has begun. Rolling back to undo it"
        self._request(self._now - 1, text, None)

    def _too_many_in_a_row(self) -> None:
        record = self._record
        why = f"{record.in_a_row} iterations in a row had trouble"
        earlier = self._same_trouble(record.suspects[0]) if record.suspects else []
        if not earlier or 2 * len(record.suspects) < record.in_a_row:
            self._stop_here(why, _DIVERGES if record.suspects else _BAD_DATA.format("in_a_row"))
        elif not record.are_tolerable:
            self._stop_before(earlier, record.suspects[0], f"{why}, even after a roll-back")
        else:
            self._accept(earlier)

    def _accept(self, earlier: list[Rollback]) -> None:
        """Healthy weights give this loss too, so the data or the objective has changed."""
        first = self._withdraw(earlier, earlier[0].first)
        self._plan.new_levels.append(since := max(earlier[0].since, first))
        text = f"the loss has had a new level since iteration {since}. Going back to train on it"
        self._go_back(first, text, None, "new_level")

    def _withdraw(self, rollbacks: list[Rollback], first: int) -> int:
        """Take back the latest roll-backs. Return the first iteration that this changes."""
        plan = self._plan
        horizon = plan.horizon(self._now)
        first = min([first, *(each.first for each in rollbacks)])
        del plan.rollbacks[len(plan.rollbacks) - len(rollbacks) :]
        # What lies beyond the horizon stays as it happened.
        settled = (each for each in rollbacks if each.first <= horizon)
        plan.rollbacks += [dataclasses.replace(r, last=min(r.last, horizon)) for r in settled]
        return max(first, horizon + 1)

    def _go_back(
        self, first: int, text: str, skipped: list[int] | None, kind: str = "rollback"
    ) -> None:
        self._plan.forget_from(first)
        self._plan.furthest = max(self._plan.furthest, self._now)
        self._request(first - 1, text, skipped, kind)

    def _request(
        self, latest: int, text: str, skipped: list[int] | None, kind: str = "rollback"
    ) -> None:
        plan = self._plan
        plan.returns += 1
        plan.going_back = {"latest": latest, "text": text, "skipped": skipped, "kind": kind}
        plan.going_back["iteration"] = self._now

    def _stop_here(self, why: str, cure: str) -> None:
        self._plan.halt = self._now, self._story(why, cure)

    def _stop_before(self, earlier: list[Rollback], since: int, why: str) -> None:
        """Stop at the last healthy state, from which a mended script loses no batch."""
        story = self._story(why, _DIVERGES)
        first = self._withdraw(earlier, since - _MARGIN)
        self._plan.halt = first - 1, story
        self._go_back(first, f"{why}. Going back to save the last healthy state", None)

    def _story(self, why: str, cure: str) -> str:
        rollbacks = [
            f"Iteration {each.last}: {each.cause}. Rolled back, and left out iterations "
            f"{each.first} to {each.last}."
            for each in self._plan.rollbacks
            if each.last > self._now - WINDOW
        ]
        events = "".join(f"\n  {line}" for line in [*rollbacks, *self._record.story])
        return f"Recover gives up: {why}. {cure} The latest events:{events}"
