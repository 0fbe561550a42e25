"""Windows: the means of what was reported since an extension last looked."""

import itertools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import Summary, Sums, means, weigh


class _Run(Protocol):
    iteration: int
    observation: dict[str, Any]
    counts: Mapping[str, float]
    ranks: Ranks


class Window:
    """Collects reported scalars. Get one from `ExtensionsManager.window`."""

    def __init__(self, owner: "Windows", name: str, keys: Collection[str] | None) -> None:
        self._owner, self.name, self.keys = owner, name, keys
        self.summary = Summary()
        self.read_from: Mapping[str, Any] | None = None
        self._read_keys = 0

    def take(self) -> dict[str, float]:
        """Return the means since the last call, this iteration included, and start again.

        Means are weighted by count, over all ranks, which all make this call together.
        """
        owner, run = self._owner, self._owner.run
        self.add_unread(self.summary)
        self.read_from, self._read_keys = run.observation, len(run.observation)
        sums, self.summary = self.summary.sums(), Summary()
        row = means(run.ranks.exchange(self.name, sums))
        owner.latest.update(row)
        return row

    def add_unread(self, summary: Summary) -> list[str]:
        """Add what the current observation has gained since `take` last saw it."""
        run = self._owner.run
        if run.observation is self._owner.recorded:
            return []
        is_late = self.read_from is run.observation
        seen = self._read_keys if is_late else 0
        unread = dict(itertools.islice(run.observation.items(), seen, None))
        summary.observe(unread, 1, run.counts, self.keys)
        return [key for key, _, _ in weigh(unread, {})] if is_late and self.keys is None else []


class Windows:
    """All windows of a run.

    Attributes:
        latest: By key, the last mean that any window gave.
        gauges: Functions that give values which hold at the moment a row is written.
    """

    def __init__(self, run: _Run) -> None:
        self.run = run
        self.latest: dict[str, float] = {}
        self.gauges: list[Callable[[], Mapping[str, float]]] = []
        self.recorded: Mapping[str, Any] | None = None
        self._open: dict[str, Window] = {}
        self._saved: dict[str, Sums] = {}
        self._late: set[str] = set()

    def open(self, name: str, keys: Collection[str] | None) -> Window:
        """Return the window of that name, which is new or continues a saved one."""
        if name not in self._open:
            self._open[name] = Window(self, name, keys)
            self._open[name].summary.merge(self._saved.pop(name, {}))
        return self._open[name]

    def record(self) -> None:
        """Add the finished iteration's observation to every window."""
        observation, counts = self.run.observation, self.run.counts
        for window in self._open.values():
            if window.read_from is observation:
                self._warn_late(window.add_unread(window.summary), window.name)
            else:
                window.summary.observe(observation, 1, counts, window.keys)
        self.recorded = observation

    def _warn_late(self, keys: list[str], reader: str) -> None:
        for key in set(keys) - self._late:
            self._late.add(key)
            warnings.warn(
                f"{key!r} was reported after {reader} had run, so it goes into the next row. "
                "Give its extension priority=PRIORITY_WRITER.",
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Sums]:
        """Return each window's sums, as they will be once this iteration is recorded."""
        state = {}
        for name, window in self._open.items():
            copy = Summary()
            copy.merge(window.summary.sums())
            if self.run.iteration:  # What comes before training is never recorded.
                window.add_unread(copy)
            state[name] = copy.sums()
        return {**self._saved, **state}

    def load_state_dict(self, *states: dict[str, Sums]) -> None:
        """Continue saved windows. Several states, from several ranks, are joined."""
        joined: dict[str, Summary] = {}
        for name, sums in itertools.chain.from_iterable(state.items() for state in states):
            joined.setdefault(name, Summary()).merge(sums)
        for name, window in self._open.items():
            window.summary = joined.pop(name, Summary())
        self._saved = {name: summary.sums() for name, summary in joined.items()}
