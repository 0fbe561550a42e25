"""The saved states that a run can go back to: its checkpoints, and the state at its start."""

from collections.abc import Callable, Sequence

from ppx_hooks._support.models import modules
from ppx_hooks._support.serialization import codec
from ppx_hooks.checkpoints import store
from ppx_hooks.checkpoints.finite import FiniteCheck
from ppx_hooks.checkpoints.parameters import ParameterKeys, live_tensors
from ppx_hooks.extensions.recovery.ledger import ReplayPlan
from ppx_hooks.extensions.recovery.thresholds import REACH
from ppx_hooks.extensions.saving.checkpoint import Checkpoint
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.records import layout
from ppx_hooks.storage import Location


class Anchors:
    """Keeps a state from before any trouble that is yet to be noticed, and goes back to one.

    It is the `Warden` of the run's checkpoints. All ranks call each method together. Without
    `keeps_states` the run never goes back to a file, and only NaN is kept out of its checkpoints.
    """

    def __init__(self, manager: ExtensionsManager, plan: ReplayPlan, keeps_states: bool) -> None:
        self._manager, self._plan, self._keeps_states = manager, plan, keeps_states
        found = (entry.extension for entry in manager.entries)
        self._checkpoints = list(dict.fromkeys(e for e in found if isinstance(e, Checkpoint)))
        self._first = first = self._checkpoints[0]
        # Its name keeps it from being resumed: a run that has made no update ties no folder.
        self._start = first.folder / f"start{first.suffix}.pt"
        models = manager.raw_models.values()
        self._finite = FiniteCheck(live_tensors(manager), manager.optimizers, models)
        self._has_objected, self._may_have_start = False, True
        for checkpoint in self._checkpoints:
            checkpoint.warden = self

    def _listed(self, latest: int) -> list[tuple[int, Location]]:
        """List the states up to an iteration, the newest first."""
        floor = self._plan.floor
        found = [(floor, self._start)] if self._start.exists() else []
        for checkpoint in self._checkpoints:
            found += layout.listed(checkpoint.folder, checkpoint.suffix).items()
        return sorted(((n, path) for n, path in found if floor <= n <= latest), key=lambda a: -a[0])

    def reach(self, iteration: int) -> bool:
        """Return whether the run can go back to an iteration."""
        return self._manager.ranks.on_main("the checkpoints", lambda: bool(self._listed(iteration)))

    def save_start(self, manager: ExtensionsManager) -> None:
        """Write the state as it is at this cut, and go back no further from now on."""
        self._plan.floor = manager.iteration
        self._first.write_to(manager, self._start)

    def save_soon(self) -> None:
        """Ask for a checkpoint at the next cut."""
        self._first(self._manager)

    def save_now(self) -> Location:
        """Write a checkpoint at this cut, and wait for it."""
        return self._first.save(self._manager)

    def go_back(self, latest: int, announce: Callable[[int], None]) -> None:
        """Load the newest sound state up to an iteration. `announce` gets the state's own first."""
        manager, ranks = self._manager, self._manager.ranks
        self._first.wait(manager)
        if not (listed := ranks.on_main("the checkpoints", lambda: self._listed(latest))):
            raise FileNotFoundError(
                f"The run must go back to iteration {latest}, but {self._first.folder} has no "
                "checkpoint from before that. Leave a running job's checkpoints in place."
            )
        _, state, _ = store.first_sound(
            (path for _, path in listed), lambda path: store.read_into_run(path, manager, ranks)
        )
        announce(state["iteration"])
        # First, so that a crash never leaves a checkpoint whose logs have been cut back.
        for checkpoint in self._checkpoints:
            checkpoint.set_aside_after(manager, state["iteration"])
        self._has_objected = False
        # The script may have changed its settings since, at a resume that allowed it.
        changed = "report" if manager.changed in ("keep", "report") else "adopt"
        manager.load_state_dict(state, changed=changed, in_place=True, consume=True)

    def are_weights_finite(self) -> bool:
        """Return whether the weights and the optimizers would pass the check before a save."""
        manager, keys = self._manager, ParameterKeys()
        modules.reshard(manager.raw_models.values())
        keys.update(manager)
        saved = {name: optimizer.state_dict() for name, optimizer in manager.optimizers.items()}
        state = {"models": live_tensors(manager), "loose_parameters": {}, "iteration": 0}
        try:
            self._finite.check(state | {"optimizers": codec.encode(saved)}, keys.all)
            is_bad = False
        except FloatingPointError:
            is_bad = True
        return not manager.ranks.any("the check of the weights", is_bad)

    # What a Checkpoint asks.

    def may_save(self) -> bool:
        """Leave a bad state for the next update to notice. If that does not, the writer raises."""
        self._has_objected = not self._has_objected and not self.are_weights_finite()
        return not self._has_objected

    def needed(self, saved: Sequence[int]) -> set[int]:
        """Return the newest checkpoint that is known to be healthy, and the next that will be."""
        if not self._keeps_states:
            return set()
        plan = self._plan
        horizon = plan.horizon(self._manager.iteration)
        own = [iteration for iteration in saved if iteration > plan.floor]
        # Until this save is committed, a resume would begin at the one before it.
        if self._may_have_start and len(own) > 2 and own[0] <= own[-2] - REACH:
            self._may_have_start = False
            if self._manager.ranks.is_main:
                store.remove(self._start)
        return {*[n for n in own if n <= horizon][-1:], *[n for n in own if n > horizon][:1]}
