"""One decision on all ranks, without a wait in an ordinary step."""

import functools
import time
from collections.abc import Sequence

from ppx_hooks.distributed.topology import Ranks, Tally
from ppx_hooks.manager.entries import Call, Entry
from ppx_hooks.triggers.base import Run
from ppx_hooks.triggers.latches import Latch

_PERIOD = 0.2
_LONGEST_GAP = 50


class Ballot:
    """Votes on stops, clocks and manual triggers.

    Each rank casts its wishes after a tick, and reads the count before the next: the sum travels
    during the step. A rank that wishes to stop does wait for the count. If all wish to, then all
    are waiting, and the run stops at once; if not, it stops one iteration later.

    There is a vote after each iteration in which the user's code may have run, so what that asks
    for happens at a fixed iteration. Only clocks and signals can arise in the others, and for them
    a few votes a second are enough.
    """

    def __init__(self, run: Run, ranks: Ranks, entries: Sequence[Entry], own_step: bool) -> None:
        self._run, self._ranks = run, ranks
        common = _common_entries(ranks, entries)
        leaves = [leaf for e in sorted(common, key=lambda e: e.name) for leaf in e.trigger.leaves()]
        latches = (leaf for leaf in leaves if isinstance(leaf, Latch) and not leaf.agreed)
        self._latches = list(dict.fromkeys(latches))
        for latch in self._latches:
            latch.shared = True
        ranks.width = max(ranks.width, 2 + len(self._latches))
        in_step = {entry for entry in common if entry.needs_all_ranks or self._agreed(entry)}
        unforeseen = (e.methods or e not in in_step for e in entries if not e.is_stock)
        self._always = ranks.any("the list of extensions", own_step or any(unforeseen))
        self._tally: Tally | None = None
        self._next = 0
        self._last = time.perf_counter(), run.iteration

    def _agreed(self, entry: Entry) -> bool:
        return all(leaf.agreed or leaf in self._latches for leaf in entry.trigger.leaves())

    def asker(self, entry: Entry) -> Call:
        """Return the function that asks an entry's trigger."""
        compare = entry.needs_all_ranks and not self._agreed(entry)
        if entry.is_stock and not compare:
            return entry.trigger
        return functools.partial(self._ask, entry, compare)

    def _ask(self, entry: Entry, compare: bool, run: Run) -> bool:
        fires = entry.trigger(run)
        if compare:  # Nobody can tell what a predicate will say, so the ranks compare at once.
            fires = self._ranks.any(f"the trigger of {entry.name}", fires)
        if fires and not entry.is_stock:
            self._next = 0
        return fires

    def cast(self, stop: bool) -> bool:
        """Send this rank's wishes, if a vote is due. Return whether every rank wishes to stop."""
        iteration = self._run.iteration
        if iteration < self._next and not self._always:
            return False
        (then, before), self._last = self._last, (time.perf_counter(), iteration)
        gap = int(_PERIOD * (iteration - before) / (self._last[0] - then)) * self._ranks.is_main
        wishes = [not latch.granted and latch.wished(self._run) for latch in self._latches]
        self._tally = self._ranks.tally("the end of an iteration", [stop, gap, *wishes])
        self._next = iteration + 1
        return stop and self._tally.result()[0] == self._ranks.size

    def count(self) -> bool:
        """Grant the wishes of the last vote. Return whether any rank wished to stop."""
        if self._tally is None:
            return False
        (stops, gap, *wishes), self._tally = self._tally.result(), None
        if self._next:  # Else the user's code has run since, and a vote is due.
            self._next = self._last[1] + min(int(gap), _LONGEST_GAP)
        for latch, wished in zip(self._latches, wishes, strict=True):
            if wished:
                latch.granted = True
                latch.wake()
        return stops > 0


def _common_entries(ranks: Ranks, entries: Sequence[Entry]) -> list[Entry]:
    """List the entries that all ranks have. One that needs all ranks must be among them."""
    own = {entry.name: (entry.needs_all_ranks, repr(entry.trigger)) for entry in entries}
    everyone = ranks.exchange("the list of extensions", own)
    for rank, registered in enumerate(everyone):
        for name, signature in registered.items():
            if signature[0] and any(other.get(name) != signature for other in everyone):
                raise RuntimeError(
                    f"{name} needs every rank, but not all have registered it as rank {rank} "
                    "has. Register it on all of them, with the same trigger."
                )
    return [e for e in entries if all(other.get(e.name) == own[e.name] for other in everyone)]
