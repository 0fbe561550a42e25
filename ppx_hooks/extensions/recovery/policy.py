"""When to roll back and when to give up. It decides from the ledger alone, alike on all ranks."""

import dataclasses
from typing import NamedTuple

from ppx_hooks.extensions.recovery.history import Rise
from ppx_hooks.extensions.recovery.ledger import Finding, Ledger, Rollback
from ppx_hooks.extensions.recovery.thresholds import MARGIN, SOON, WINDOW

_BAD_DATA = "Mend the data, or raise the budget: Recover({}=...)."
_DIVERGES = "Lower the learning rate, clip the gradients, or look at the samples."


class Budgets(NamedTuple):
    """The arguments of `Recover` with these names."""

    skips: int
    in_a_row: int
    rollbacks: int


class Policy:
    """Writes decisions into the plan, for the iteration `now` that has just been attempted."""

    def __init__(self, budgets: Budgets, ledger: Ledger, now: int) -> None:
        self._budgets, self._now = budgets, now
        self._record, self._plan, self._older = ledger.record, ledger.plan, ledger.older

    def count_trouble(self, finding: Finding | None) -> None:
        """Count an iteration in which an update, or without a `finding` a batch, was skipped."""
        record, budgets, now = self._record, self._budgets, self._now
        record.troubles = [at for at in record.troubles if at > now - WINDOW] + [now]
        record.in_a_row += 1
        if finding is not None and finding.kind == "out_of_memory":
            self._stop_here(finding.text, "Make the samples or the model smaller.")
        elif record.in_a_row > budgets.in_a_row:
            self._stop_after_a_row()
        elif len(record.troubles) > budgets.skips:
            why = f"{len(record.troubles)} of the last {min(now, WINDOW)} iterations had trouble"
            self._stop_here(why, _BAD_DATA.format("skips"))

    def redo(self, finding: Finding, is_one_graph: bool) -> None:
        """Take back, by a replay, an update that could be judged only after its step."""
        if is_one_graph:
            self._plan.checked.append(self._now)
        else:
            self._plan.undone[self._now] = finding
        text = f"{finding.text}, and the step has begun. Rolling back to undo it"
        self._request("rollback", self._now, text)

    def weights_are_lost(self, cause: str = "the weights are no longer finite") -> None:
        """Roll back on evidence that needs no confirmation."""
        since = min([self._now, *(rise.since for rise in self._record.rises)])
        self._diverged(since, cause, is_finite=False)

    def confirmed(self, rise: Rise) -> None:
        """Roll back from a rise that older weights have blamed on the present ones."""
        is_accepted = any(first <= rise.since <= last for first, last in self._plan.accepted)
        if not (is_accepted and rise.is_finite):
            self._diverged(rise.since, rise.describe(), rise.is_finite)
        rise.drop()

    def at_the_end(self, are_weights_finite: bool) -> None:
        """Decide on any trouble that is still open, since no further update will settle it."""
        record = self._record
        if not are_weights_finite:
            self._diverged(self._now + 1, "the weights are no longer finite", is_finite=False)
        elif rise := next((r for r in record.rises if r.confirmations and r.is_high), None):
            self.confirmed(rise)
        elif not record.kept_at and self._plan.leaves_out(self._now):
            self._stop_here("roll-backs have left out every update", _DIVERGES)
        elif not record.kept_at and record.in_a_row:
            self._stop_after_a_row()

    def _diverged(self, since: int, cause: str, is_finite: bool) -> None:
        plan, now, earlier = self._plan, self._now, self._same_trouble(since)
        spent = sum(each.last > now - WINDOW for each in plan.rollbacks)
        if spent < self._budgets.rollbacks:
            # A loss that is high at once shows that the last roll-back did not go far enough.
            goes_further = not is_finite or (earlier and since <= earlier[-1].last + 1)
            first = self._reachable(since - MARGIN * (4 ** len(earlier) if goes_further else 1))
            plan.rollbacks.append(Rollback(first, since, now, cause, is_finite))
            text = f"{cause}. Rolling back, and leaving out iterations {first} to {now}"
            self._change_course("rollback", first, text, skipped=[first, now])
        elif is_finite:
            self._train_through(earlier if all(e.is_finite for e in earlier) else [], since, cause)
        else:
            why = f"{cause} at iteration {now}, and the budget of {spent} roll-backs is spent"
            story, first = self._story(why, _DIVERGES), self._withdraw(earlier, since - MARGIN)
            self._change_course("rollback", first, f"{why}. Going back to the last healthy state")
            plan.halt = first - 1, story

    def _train_through(self, earlier: list[Rollback], since: int, cause: str) -> None:
        """Accept a rise that leaving batches out has not cured, as a part of this training."""
        text = f"{cause}, but the roll-backs are spent. Training on, as without Recover"
        if earlier and not self._older.is_whole:
            since = self._withdraw(earlier, since)
            self._change_course("new_level", since, f"{text}, and on what they left out")
        else:
            self._request("new_level", self._now + 1, text)
        self._plan.accepted.append((since, self._now + SOON))

    def _same_trouble(self, since: int) -> list[Rollback]:
        """List the latest roll-backs, as far as each was soon followed by the next trouble."""
        found: list[Rollback] = []
        for each in reversed(self._plan.rollbacks):
            if since - each.last > SOON:
                break
            found.insert(0, each)
            since = each.since
        return found

    def _withdraw(self, rollbacks: list[Rollback], first: int) -> int:
        """Take back the latest roll-backs. Return the first iteration that this changes."""
        plan, first = self._plan, self._reachable(min([first, *(e.first for e in rollbacks)]))
        del plan.rollbacks[len(plan.rollbacks) - len(rollbacks) :]
        # What the run cannot get back to stays as it happened.
        settled = (each for each in rollbacks if each.first < first)
        plan.rollbacks += [dataclasses.replace(r, last=min(r.last, first - 1)) for r in settled]
        return first

    def _reachable(self, first: int) -> int:
        """Return the iteration nearest to `first` that the run can get back to before."""
        if self._older.is_whole:  # There is only one state to go back to.
            return int(self._older.kept["iteration"]) + 1 if self._older.kept else self._now
        return max(first, self._plan.horizon(self._now) + 1)

    def _change_course(
        self, kind: str, first: int, text: str, skipped: list[int] | None = None
    ) -> None:
        """Go back, and drop the decisions about single iterations, which are then made anew."""
        plan = self._plan
        plan.undone = {at: finding for at, finding in plan.undone.items() if at < first}
        plan.checked, plan.halt = [at for at in plan.checked if at < first], None
        self._request(kind, first, text, skipped)

    def _request(self, kind: str, first: int, text: str, skipped: list[int] | None = None) -> None:
        plan = self._plan
        plan.returns, plan.furthest = plan.returns + 1, max(plan.furthest, self._now)
        plan.going_back = {"kind": kind, "latest": first - 1, "text": text, "skipped": skipped}
        plan.going_back["iteration"] = self._now

    def _stop_after_a_row(self) -> None:
        why = f"{self._record.in_a_row} iterations in a row had trouble"
        self._stop_here(why, _BAD_DATA.format("in_a_row"))

    def _stop_here(self, why: str, cure: str) -> None:
        self._plan.halt = self._now, self._story(why, cure)

    def _story(self, why: str, cure: str) -> str:
        rollbacks = [
            f"Iteration {each.last}: {each.cause}. Rolled back, and left out iterations "
            f"{each.first} to {each.last}."
            for each in self._plan.rollbacks
            if each.last > self._now - WINDOW
        ]
        events = "".join(f"\n  {line}" for line in rollbacks)  # The narrator adds the others.
        return f"Recover gives up: {why}. {cure} The latest events:{events}"
