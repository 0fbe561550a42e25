"""One decision on all ranks, without a wait in an ordinary step."""

import functools
from collections.abc import Sequence

from ppx_hooks.collectives import Ranks, Tally
from ppx_hooks.manager.entries import Call, Entry
from ppx_hooks.triggers.base import Run
from ppx_hooks.triggers.latches import Latch


class Ballot:
    """Votes on stops, clocks and manual triggers.

    Each rank casts its wishes after a tick, and reads the count before the next: the sum travels
    during the step. A rank that wishes to stop does wait for the count. If all wish to, then all
    are waiting, and the run stops at once; if not, it stops one iteration later.
    """

    def __init__(self, run: Run, ranks: Ranks, entries: Sequence[Entry]) -> None:
        self._run, self._ranks = run, ranks
        own = {entry.name: (entry.needs_all_ranks, repr(entry.trigger)) for entry in entries}
        everyone = ranks.exchange("the list of extensions", own)
        for rank, registered in enumerate(everyone):
            for name, signature in registered.items():
                if signature[0] and any(other.get(name) != signature for other in everyone):
                    raise RuntimeError(
                        f"{name} needs every rank, but not all have registered it as rank {rank} "
                        "has. Register it on all of them, with the same trigger."
                    )
        common = [e for e in entries if all(o.get(e.name) == own[e.name] for o in everyone)]
        leaves = [leaf for e in sorted(common, key=lambda e: e.name) for leaf in e.trigger.leaves()]
        self._latches = list(
            dict.fromkeys(x for x in leaves if isinstance(x, Latch) and not x.agreed)
        )
        for latch in self._latches:
            latch.shared = True
        ranks.width = max(ranks.width, 1 + len(self._latches))
        self._tally: Tally | None = None

    def asker(self, entry: Entry) -> Call:
        """Return the function that asks an entry's trigger."""
        leaves = entry.trigger.leaves()
        if entry.needs_all_ranks and not all(x.agreed or x in self._latches for x in leaves):
            # Nobody can tell what a predicate will say, so the ranks must compare at once.
            return functools.partial(self._any, entry)
        return entry.trigger

    def _any(self, entry: Entry, run: Run) -> bool:
        return self._ranks.any(f"the trigger of {entry.name}", entry.trigger(run))

    def cast(self, stop: bool) -> bool:
        """Send this rank's wishes. Return whether every rank wishes to stop."""
        wishes = [not latch.granted and latch.wished(self._run) for latch in self._latches]
        self._tally = self._ranks.tally("the end of an iteration", [stop, *wishes])
        return stop and self._tally.result()[0] == self._ranks.size

    def count(self) -> bool:
        """Grant the wishes of the last vote. Return whether any rank wished to stop."""
        if self._tally is None:
            return False
        (stops, *wishes), self._tally = self._tally.result(), None
        for latch, wished in zip(self._latches, wishes, strict=True):
            if wished:
                latch.granted = True
                latch.wake()
        return stops > 0
