"""Windows: the means of what was reported since an extension last looked."""

import itertools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import Addends, Summary, Sums, means, weigh


class _Current(Protocol):
    observation: dict[str, Any]
    counts: Mapping[str, Any]
    addends: Mapping[str, tuple[Any, Addends]]
    kinds: dict[str, str]


class Window:
    """Collects reported scalars. Get one from `ExtensionsManager.window`.

    Attributes:
        read: The observation that the summary holds a part of, and the number of keys in that part.
        taken_from: The observation that was current at the last `take`.
    """

    def __init__(self, owner: "Windows", name: str, keys: Collection[str] | None) -> None:
        self._owner, self.name, self.keys = owner, name, keys
        self.summary = Summary()
        self.read: tuple[Mapping[str, Any] | None, int] = None, 0
        self.taken_from: Mapping[str, Any] | None = None

    def take(self) -> dict[str, float]:
        """Return the means since the last call, this iteration included, and start again.

        Means are weighted by count, over all ranks, which all make this call together.
        """
        owner, observation = self._owner, self._owner.current.observation
        self.add_unread(self.summary)
        self.read, self.taken_from = (observation, len(observation)), observation
        sums, self.summary = self.summary.sums(), Summary()
        ranks = owner.ranks()  # Tensor peers report the same batch, so only the first one counts.
        row = means(ranks.exchange(self.name, sums if ranks.peers.is_main else {}))
        owner.latest.update(row)
        return row

    def add_unread(self, summary: Summary) -> Mapping[str, Any]:
        """Add what the current observation has gained since it was last read, and return that."""
        current = self._owner.current
        if current.observation is self._owner.recorded:
            return {}
        seen = self.read[1] if self.read[0] is current.observation else 0
        unread = dict(itertools.islice(current.observation.items(), seen, None))
        summary.observe(unread, 1, current.counts, self.keys, current.kinds, current.addends)
        return unread


class Windows:
    """All windows of a run.

    Attributes:
        latest: By key, the last mean that any window gave.
        gauges: Functions that give values which hold at the moment a row is written.
        recorded: The latest observation that all windows have been given.
    """

    def __init__(self, current: _Current, ranks: Callable[[], Ranks]) -> None:
        self.current, self.ranks = current, ranks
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
        observation = self.current.observation
        for window in self._open.values() if observation else ():
            unread = window.add_unread(window.summary)
            if unread and window.taken_from is observation and window.keys is None:
                self._warn_late([key for key, _, _ in weigh(unread, {})], window.name)
        self.recorded = observation

    def weighs(self, observation: Mapping[str, Any]) -> bool:
        """Return whether a window would take a value of `observation` that has no count."""
        return bool(self._open) and any(type(value) is not tuple for value in observation.values())

    def skip_current(self) -> None:
        """Note that every window holds what the current observation has so far."""
        for window in self._open.values():
            window.read = self.current.observation, len(self.current.observation)

    def _warn_late(self, keys: list[str], reader: str) -> None:
        for key in set(keys) - self._late:
            self._late.add(key)
            warnings.warn(
                f"{key!r} was reported after {reader} had run, so it goes into the next row. "
                "Give its extension priority=PRIORITY_WRITER.",
                stacklevel=2,
            )

    def state_dict(self, with_current: bool) -> dict[str, Sums]:
        """Return each window's sums. `with_current`: as they will be after this iteration."""
        state = {}
        for name, window in self._open.items():
            copy = Summary()
            copy.merge(window.summary.sums())
            if with_current:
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
