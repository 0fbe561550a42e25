"""When to roll back and when to give up. It decides from the ledger alone, alike on all ranks."""

import dataclasses
import statistics
from collections.abc import Callable

from ppx_hooks.extensions.recovery.history import Drift, History
from ppx_hooks.extensions.recovery.ledger import (
    REACH,
    WINDOW,
    Excuse,
    Finding,
    Plan,
    Record,
    Rollback,
    Trial,
)

#: So many suspect updates in a row mean that the weights are at fault, and not the batches.
PATIENCE = 8
# The updates that did the damage looked fine, so a roll-back also leaves out this many before the
# first that did not. It is four times as many each time that the trouble comes straight back.
_MARGIN, _SOON = 10, 32
# So many spikes with ordinary updates between them may be a part of the task, and get a trial.
_RECURRING = 6
_BAD_DATA = "Mend the data, or raise the budget: Recover({}=...)."
_SPIKY = " If the spikes belong to the task, give Recover(spikes=False)."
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
            record.are_spikes &= finding.kind == "spike"
            record.are_tolerable &= finding.is_tolerable
            if record.are_spikes and len(record.suspects) == 1 and self._tries_spikes(finding):
                return None
            if finding.kind == "non_finite" and len(record.suspects) == 1 and not are_finite():
                return self.diverged(now, "the weights are no longer finite")
            if len(record.suspects) >= min(PATIENCE, budgets.in_a_row) and self._may_be_damaged():
                count = len(record.suspects)
                return self.diverged(record.suspects[0], f"{count} updates in a row were bad")
        if record.in_a_row > budgets.in_a_row:
            self._too_many_in_a_row()
        elif len(record.troubles) > budgets.skips:
            why = f"{len(record.troubles)} of the last {min(now, WINDOW)} iterations had trouble"
            self._stop_here(why, _BAD_DATA.format("skips") + _SPIKY * bool(record.bursts))
        return None

    def at_the_end(self, are_finite: bool, drift: Drift | None) -> None:
        """The run is about to end, so a trouble that is still open cannot be waited out."""
        record = self._record
        if self._plan.trial is not None and are_finite:
            self.end_trial()
        elif not are_finite:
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
        earlier = [] if self._plan.trial else self._same_trouble(drift.since)
        if earlier and drift.is_mild:
            self._accept(earlier)
        else:
            self.diverged(drift.since, drift.text, drift.halfway)

    def note_loss(self, loss: float) -> None:
        """Just after a drift's roll-back, see whether the loss is down. If not, data raised it."""
        plan, now, losses = self._plan, self._now, self._record.first_losses
        latest = next((each for each in reversed(plan.rollbacks) if each.last < now), None)
        if latest is None or now > latest.last + PATIENCE:
            return
        losses.append(loss)
        if now == latest.last + PATIENCE and latest.healthy_loss is not None:
            is_open = latest is plan.rollbacks[-1] and plan.trial is None
            if is_open and statistics.median(losses) > latest.healthy_loss:
                self._accept([latest])
            latest.healthy_loss = None  # A replay must not decide this anew.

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

    def diverged(self, since: int, cause: str, healthy_loss: float | None = None) -> None:
        """Go back to before a trouble that has shown from iteration `since` on."""
        plan, now = self._plan, self._now
        if plan.trial is not None:
            return self._fail(plan.trial)
        earlier = self._same_trouble(since)
        first = max(since - _MARGIN * 4 ** len(earlier), plan.horizon(now) + 1)
        recent = [each for each in plan.rollbacks if each.last > now - WINDOW]
        if len(recent) >= self._budgets.rollbacks:
            why = f"{cause} at iteration {now}, and the budget of {len(recent)} roll-backs is spent"
            return self._stop_before(earlier, since, why)
        plan.rollbacks.append(Rollback(first, since, now, cause, healthy_loss))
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
        if self._plan.trial is not None and record.suspects:
            self._fail(self._plan.trial)
        elif not earlier or 2 * len(record.suspects) < record.in_a_row:
            self._stop_here(why, _DIVERGES if record.suspects else _BAD_DATA.format("in_a_row"))
        elif not record.are_spikes:
            self._stop_before(earlier, record.suspects[0], f"{why}, even after a roll-back")
        elif record.are_tolerable:
            self._accept(earlier)
        else:
            why += ", even after a roll-back, and training on them did not bring the loss down"
            story, known = self._story(why, _DIVERGES), self._judged()
            bounds = {name: history.tolerable_loss for name, history in known.items()}
            levels = {name: history.levels[-1] for name, history in known.items()}
            self._plan.trial = Trial(self._accept(earlier), self._now, bounds, levels, story)

    # Trials.

    def _judged(self) -> dict[str, History]:
        return {name: each for name, each in self._record.histories.items() if each.levels}

    def _tries_spikes(self, finding: Finding) -> bool:
        """Note a spike. If they keep coming, go back to train on them.

        What is skipped is never learned, so a hard part of the data would stay a spike for ever.
        """
        record, plan, now = self._record, self._plan, self._now
        burst = now, finding.values["loss"], finding.values["grad_norm"]
        record.bursts = [*(each for each in record.bursts if each[0] > now - REACH), burst]
        tried = max([plan.horizon(now), *(excuse.last for excuse in plan.excuses)])
        bursts = [each for each in record.bursts if each[0] > tried]
        if len(bursts) < _RECURRING or plan.trial is not None or now < plan.next_trial:
            return False
        iterations, losses, norms = zip(*bursts, strict=True)
        first, loss = iterations[0], statistics.median(losses)
        plan.excuses.append(Excuse(first, now, loss + 2 * abs(loss), 10 * statistics.median(norms)))
        plan.trial = Trial(first, now, {n: h.harmless_loss() for n, h in self._judged().items()})
        text = f"spikes have kept coming since iteration {first}. Going back to train on them"
        self._go_back(first, text, None, "new_level")
        return True

    def end_trial(self) -> None:
        """Keep what the trial has trained, or take it back."""
        trial, histories = self._plan.trial, self._record.histories
        assert trial is not None
        for name in trial.bounds.keys() & histories.keys():
            bound, history = trial.bounds[name], histories[name]
            if name in trial.levels:
                bound = max(bound, (trial.levels[name] + history.start) / 2)
            if history.easy_loss > bound:
                return self._fail(trial)
        self._plan.trial = None
        return None

    def _fail(self, trial: Trial) -> None:
        plan = self._plan
        plan.trial = None
        if trial.story is None:
            plan.excuses.pop()
            plan.next_trial = trial.last + WINDOW
            text = "training on the spikes has done harm. Going back to skip them"
            self._go_back(trial.first, text, None)
        else:
            plan.new_levels = [at for at in plan.new_levels if at < trial.first]
            first = self._withdraw([], trial.first - _MARGIN)
            plan.halt = first - 1, trial.story
            text = "the loss does not come down. Going back to save the last healthy state"
            self._go_back(first, text, None)

    # Going back.

    def _accept(self, earlier: list[Rollback]) -> int:
        """Healthy weights give this loss too, so the task has changed. Return since when."""
        first = self._withdraw(earlier, earlier[0].first)
        self._plan.new_levels.append(since := max(earlier[0].since, first))
        if earlier[0].healthy_loss is not None:  # A drift has reached its level only there.
            self._plan.new_levels.append(earlier[0].last)
        text = f"the loss has had a new level since iteration {since}. Going back to train on it"
        self._go_back(first, text, None, "new_level")
        return since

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
