"""Carries out what the plan asks for: going back to a saved state, and giving up."""

from collections.abc import Sequence
from typing import Any

from ppx_hooks._support.models import modules
from ppx_hooks._support.serialization import codec
from ppx_hooks.checkpoints import store
from ppx_hooks.checkpoints.finite import FiniteCheck
from ppx_hooks.checkpoints.parameters import ParameterKeys, live_tensors
from ppx_hooks.extensions.base import extensions_of
from ppx_hooks.extensions.recovery import thresholds
from ppx_hooks.extensions.recovery.ledger import Ledger
from ppx_hooks.extensions.recovery.narrator import Narrator
from ppx_hooks.extensions.saving.checkpoint import Checkpoint
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.records import layout
from ppx_hooks.storage import Location


class Rewinder:
    """Keeps a state from before any trouble that is yet to be noticed, and goes back to one.

    It is the `Warden` of the run's checkpoints. All ranks call each method together.
    """

    def __init__(self, manager: ExtensionsManager, ledger: Ledger, narrator: Narrator) -> None:
        self._manager, self._ledger, self._narrator = manager, ledger, narrator
        self._checkpoints = extensions_of(manager, Checkpoint)
        self._first = first = self._checkpoints[0]
        for checkpoint in self._checkpoints:
            checkpoint.warden = self
        # No resume loads a file of this name, so a script may still change before it has trained.
        self._start = first.folder / f"start{first.suffix}.pt"
        models = manager.raw_models.values()
        self._finite = FiniteCheck(live_tensors(manager), manager.optimizers, models)
        self._has_objected = self._awaits_weights = False
        self._may_have_start, plan = True, ledger.plan
        goes_on = ledger.is_loaded and manager.resumed_in_place
        if not (
            ledger.older.is_whole or (goes_on and self._listed(plan.horizon(manager.iteration)))
        ):
            plan.floor, plan.going_back = manager.iteration, None
            manager.at_cut(self._save_start, phase="last")

    def _listed(self, latest: int) -> list[Location]:
        """List the saved states up to an iteration, the newest first."""

        def look() -> list[Location]:
            floor = self._ledger.plan.floor
            found = [(floor, self._start)] if self._start.exists() else []
            for checkpoint in self._checkpoints:
                found += layout.listed(checkpoint.folder, checkpoint.suffix).items()
            return [path for n, path in sorted(found, key=lambda f: -f[0]) if floor <= n <= latest]

        return self._manager.ranks.on_main("the checkpoints", look)

    def _save_start(self, manager: ExtensionsManager) -> None:
        parts = modules.submodules(manager.models.values())
        # A lazy layer has no weights to save until it has seen a batch.
        self._awaits_weights = not manager.iteration and any(map(modules.is_lazy, parts))
        if not self._awaits_weights:
            self._ledger.plan.floor = manager.iteration
            self._first.write_to(manager, self._start)

    def begin_iteration(self, now: int) -> None:
        """Ask for the saves that the end of an iteration needs."""
        if self._awaits_weights:
            self._manager.at_cut(self._save_start, phase="last")
        elif now == self._ledger.plan.furthest:  # A later crash need not repeat the roll-back.
            self._first(self._manager)

    def act(self, now: int) -> None:
        """Go back or give up, here or at the next cut, if the plan says so."""
        ledger, plan = self._ledger, self._ledger.plan
        if (request := plan.going_back) and request["latest"] == request["iteration"]:
            self._narrator.going_back(request["latest"])  # The run goes on from where it is.
        elif request and ledger.older.is_whole:
            self._narrator.going_back(request["latest"])
            ledger.older.go_back()
            ledger.record.give_up_since(request["latest"])
        elif request:
            self._manager.at_cut(self._load, phase="first")
            return
        plan.going_back = None
        if plan.halt is not None and now >= plan.halt[0]:
            self._manager.at_cut(self._halt, phase="first")

    def _load(self, manager: ExtensionsManager) -> None:
        def read(path: Location) -> Any:
            return store.read_into_run(path, manager, manager.ranks)

        plan = self._ledger.plan
        if plan.going_back is None or manager.stage != "training":  # A resume will go back.
            return
        self._first.wait(manager)
        if not (listed := self._listed(latest := plan.going_back["latest"])):
            raise FileNotFoundError(
                f"The run must go back to iteration {latest}, but {self._first.folder} has no "
                "checkpoint from before that. Leave a running job's checkpoints in place."
            )
        _, state, _ = store.first_sound(listed, read)
        self._narrator.going_back(state["iteration"])
        plan.going_back, self._ledger.keeps_plan, self._has_objected = None, True, False
        # First, so that a crash never leaves a checkpoint whose logs have been cut back.
        for checkpoint in self._checkpoints:
            checkpoint.set_aside_after(manager, state["iteration"])
        # The script may have changed its settings since, at a resume that allowed it.
        changed = "report" if manager.changed in ("keep", "report") else "adopt"
        manager.load_state_dict(state, changed=changed, in_place=True, consume=True)

    def _halt(self, manager: ExtensionsManager) -> None:
        plan = self._ledger.plan
        if plan.halt is not None and manager.stage == "training":
            (_, story), plan.halt = plan.halt, None
            self._narrator.giving_up(story)
            # A run that has learned nothing would only tie its folder to the faulty data.
            saved = self._first.save(manager) if self._ledger.record.kept_at else None
            raise self._narrator.error(story, saved)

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
        """Put off one save of weights that are not finite, for the next update to heal them."""
        self._has_objected = not self._has_objected and not self.are_weights_finite()
        return not self._has_objected

    def needed(self, saved: Sequence[int]) -> set[int]:
        """Return the newest checkpoint that is known to be healthy, and the next that will be."""
        if self._ledger.older.is_whole:
            return set()
        plan = self._ledger.plan
        horizon = plan.horizon(self._manager.iteration)
        own = [iteration for iteration in saved if iteration > plan.floor]
        # Until this save is committed, a resume would begin at the one before it.
        if self._may_have_start and len(own) > 2 and own[0] <= own[-2] - thresholds.REACH:
            self._may_have_start = False
            if self._manager.ranks.is_main:
                store.remove(self._start)
        return {*[n for n in own if n <= horizon][-1:], *[n for n in own if n > horizon][:1]}
