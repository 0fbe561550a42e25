"""Requests that all ranks must agree on, settled without a wait in an ordinary step."""

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ppx_hooks.distributed.topology import Ranks, Tally
from ppx_hooks.manager.entries import Call, Entry
from ppx_hooks.triggers.latches import Latch

_SECONDS_BETWEEN_VOTES = 0.2
_MOST_ITERATIONS_BETWEEN_VOTES = 50


class Agreed(NamedTuple):
    """What some rank asked for in the last vote."""

    stop: bool = False
    interrupt: bool = False


class Consensus:
    """Votes on stops, interruptions, clocks and manual triggers.

    Each rank sends its requests after a tick, and reads their sum before the next, so the
    all-reduce runs during the step. A rank that wants to stop does wait for the sum. If all want
    to, then all are waiting, and the run stops at once; if not, it stops one iteration later.

    There is a vote after each iteration in which the script's code may have run, so what that
    asks for happens at a fixed iteration. Only clocks and signals can arise in the others, and
    for them a few votes a second are enough.
    """

    def __init__(self, manager: Any, entries: Sequence[Entry], own_step: bool) -> None:
        self._manager = manager
        self._ranks = ranks = manager.ranks
        common = _common_entries(ranks, entries)
        leaves = [leaf for e in sorted(common, key=lambda e: e.name) for leaf in e.trigger.leaves()]
        latches = (leaf for leaf in leaves if isinstance(leaf, Latch) and not leaf.agreed)
        self._latches = list(dict.fromkeys(latches))
        for latch in self._latches:
            latch.shared = True
        ranks.width = max(ranks.width, 3 + len(self._latches))
        in_step = {entry for entry in common if entry.needs_all_ranks or self._is_agreed(entry)}
        unforeseen = (e.methods or e not in in_step for e in entries if not e.same_on_all_ranks)
        self._every_iteration = ranks.any("the list of extensions", own_step or any(unforeseen))
        self._tally: Tally | None = None
        self._next_vote = 0
        self._last_vote = time.perf_counter(), manager.iteration

    def _is_agreed(self, entry: Entry) -> bool:
        return all(leaf.agreed or leaf in self._latches for leaf in entry.trigger.leaves())

    def asker(self, entry: Entry) -> Call:
        """Return the function that asks an entry's trigger."""
        compare = entry.needs_all_ranks and not self._is_agreed(entry)
        if entry.same_on_all_ranks and not compare:
            return entry.trigger
        return functools.partial(self._ask, entry, compare)

    def _ask(self, entry: Entry, compare: bool, manager: Any) -> bool:
        fires = entry.trigger(manager)
        if compare:  # Nobody can tell what a predicate will say, so the ranks compare at once.
            fires = self._ranks.any(f"the trigger of {entry.name}", fires)
        if fires and not entry.same_on_all_ranks:
            self._next_vote = 0
        return fires

    def send(self, stop: bool, interrupt: bool) -> bool:
        """Send this rank's requests, if a vote is due. Return whether every rank wants to stop."""
        manager = self._manager
        iteration = manager.iteration
        if iteration < self._next_vote and not self._every_iteration:
            return False
        (then, before), self._last_vote = self._last_vote, (time.perf_counter(), iteration)
        rate = (iteration - before) / (self._last_vote[0] - then)
        gap = int(_SECONDS_BETWEEN_VOTES * rate) if self._ranks.is_main else 0
        ready = [not latch.granted and latch.requested(manager) for latch in self._latches]
        self._tally = self._ranks.tally("the end of an iteration", [stop, interrupt, gap, *ready])
        self._next_vote = iteration + 1
        return stop and self._tally.result()[0] == self._ranks.size

    def receive(self) -> Agreed:
        """Apply the requests from the last all-reduce."""
        if self._tally is None:
            return Agreed()
        (stops, interrupts, gap, *requests), self._tally = self._tally.result(), None
        if self._next_vote:  # Otherwise the script's code has run since, and a vote is due.
            self._next_vote = self._last_vote[1] + min(int(gap), _MOST_ITERATIONS_BETWEEN_VOTES)
        for latch, requested in zip(self._latches, requests, strict=True):
            if requested:
                latch.granted = True
                latch.wake()
        return Agreed(stops > 0, interrupts > 0)

    def restart(self) -> None:
        """Drop the vote under way, which belongs to a stretch that has been rolled back."""
        if self._tally is not None:
            self._tally.result()
        self._tally, self._next_vote = None, 0
        self._last_vote = time.perf_counter(), self._manager.iteration


def _common_entries(ranks: Ranks, entries: Sequence[Entry]) -> list[Entry]:
    """List the entries that all ranks have. One that needs all ranks must be among them."""
    # In this order, an error names what the script registered before what that added in turn.
    entries = sorted(entries, key=lambda entry: entry.number)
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
