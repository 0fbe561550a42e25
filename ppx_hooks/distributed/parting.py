"""Notice at once when ranks part ways, as they do when only one of them skips a step.

Where they next meet in a tally, its topic and its stamp show that. But one rank may wait in a tally
while another waits inside the model, each for a message that the other has left out.
"""

import contextlib
import json
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support.internals.process_groups import collectives_started, training_groups
from ppx_hooks.distributed.topology import SKIP_TOGETHER, Ranks

_PERIOD = 1.0
_LOOKS_AT_A_STANDSTILL = 3


class Parting:
    """Stamps the tallies with the optimizers' steps, and breaks a deadlock with an error.

    All ranks send their tallies and their collectives in one order. So a rank that is ahead of
    another in the one and behind it in the other has left something out, however slow either is.
    """

    def __init__(
        self, ranks: Ranks, models: Iterable[nn.Module], optimizers: Iterable[Optimizer]
    ) -> None:
        self._ranks, self._store = ranks, ranks.group.get_group_store()
        # A loop that is never finalized must not keep the groups from being destroyed.
        self._groups = list(map(weakref.ref, training_groups(models, of_all_ranks=True)))
        self._hooks, self._closed = contextlib.ExitStack(), threading.Event()
        for optimizer in optimizers:
            with contextlib.suppress(AttributeError):  # A wrapper may take no hook.
                self._hooks.callback(optimizer.register_step_post_hook(self._stamp).remove)
        self._thread = threading.Thread(target=self._watch, name="ppx_hooks parting", daemon=True)
        self._thread.start()

    def _stamp(self, *_: Any) -> None:
        self._ranks.stamp += 1

    def _watch(self) -> None:
        last, looks = None, 0
        with contextlib.suppress(RuntimeError):  # The store's host has ended, and so will the run.
            while not self._closed.wait(_PERIOD):
                groups = filter(None, (group() for group in self._groups))
                now = self._ranks.tallies, sum(map(collectives_started, groups))
                last, looks = now, looks + 1 if now == last else 0
                if looks >= _LOOKS_AT_A_STANDSTILL:
                    self._compare(*now)

    def _compare(self, tallies: int, collectives: int) -> None:
        ranks, store = self._ranks, self._store
        store.set(f"parting/{ranks.rank}", json.dumps([tallies, collectives]))
        for other in {(ranks.rank + step) % ranks.size for step in (1, -1)}:
            if store.check([key := f"parting/{other}"]):
                their_tallies, their_collectives = json.loads(store.get(key))
                if tallies > their_tallies and collectives < their_collectives:
                    ranks.abort(
                        f"The ranks are out of step: rank {other} waits inside the model, in a "
                        f"collective that rank {ranks.rank} has not joined. {SKIP_TOGETHER}"
                    )

    def close(self) -> None:
        """Stop watching."""
        self._closed.set()
        self._thread.join()
        self._hooks.close()
