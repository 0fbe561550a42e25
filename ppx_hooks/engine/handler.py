"""A handler of ppe as a Handler: its steps, and its callbacks at the matching events."""

import contextlib
import copy
import time
from collections.abc import Sequence
from typing import Any

from pytorch_pfn_extras import reporting
from pytorch_pfn_extras.training.extension import PRIORITY_SNAPSHOT

from ppx_hooks._support.internals.optimizers import OPTIMIZER_STEPPED
from ppx_hooks._support.internals.ppe import logic_of, scaler_of
from ppx_hooks._support.models import modes
from ppx_hooks._support.models.optimizers import copy_hyperparameters, set_hyperparameters
from ppx_hooks._support.rng import GlobalGenerators, State
from ppx_hooks.engine.evaluator import EvaluationSteps, PpeEvaluator
from ppx_hooks.extensions.base import StockExtension, extensions_of
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.step.forward import Outputs, target_of


class PpeHandler(EvaluationSteps):
    """What a Trainer runs for a handler of ppe, which it holds as `wrapped`."""

    _callbacks: "_Callbacks"

    def check(self, manager: ExtensionsManager) -> None:
        """Register the callbacks, and whatever the logic has to save."""
        if hasattr(self, "_callbacks"):  # set_optimizer checks again.
            return
        logic = logic_of(self.wrapped)
        if hasattr(logic, "state_dict") and hasattr(logic, "load_state_dict"):
            manager.state_objects.setdefault("logic", logic)
        scaler = scaler_of(self.wrapped)
        if scaler is not None and scaler.is_enabled():
            manager.scalers["main"] = scaler
        self._callbacks = callbacks = _Callbacks(self.wrapped, manager)
        manager.extend(callbacks, "ppe_handler", phase="first")
        # ppe ends an epoch after its extensions. A snapshot must still see what that changes.
        manager.extend(callbacks.end_epoch, "train_epoch_end", (1, "epoch"), PRIORITY_SNAPSHOT + 1)

    def run(self, batches: Sequence[Any], sizes: Sequence[Any]) -> StepResult:
        """Make one update with ppe's ``train_step``."""
        manager, (batch,) = self.manager, batches
        self._callbacks.before_train_epoch(manager)  # A run may have been closed within an epoch.
        scaler = manager.scalers.get("main")
        scale = scaler.get_scale() if scaler else 0
        start = time.perf_counter()

        def complete(index: int, outputs: Any) -> None:
            manager.outputs = Outputs(outputs, target_of(batch), None)
            self.wrapped.train_post_step(manager.trainer, index, batch, outputs)
            reporting.report({"elapsed_time": time.perf_counter() - start})

        index = manager.iteration - manager.epoch_start
        self.wrapped.train_step(manager.trainer, index, batch, complete_fn=complete)
        # A scaler lowers its scale exactly when it skips an update.
        skipped = [*manager.optimizers.values()] if scaler and scaler.get_scale() < scale else []
        return StepResult({}, items=sizes[0], skipped=skipped)


class _Callbacks(StockExtension):
    """Calls a ppe handler's set-up, epoch and clean-up methods."""

    def __init__(self, handler: Any, manager: ExtensionsManager) -> None:
        self._handler, self._manager = handler, manager
        self._random: State = {}
        self._in_epoch = self._continued = False

    def before_train(self, manager: ExtensionsManager) -> None:
        with contextlib.ExitStack() as stack:
            if self._continued and manager.resumed:
                # These calls switch modes, which the checkpoint knows better.
                stack.enter_context(modes.in_mode(manager.raw_models.values(), True))
            self._handler.train_setup(manager.trainer, manager.loader)
            for evaluator in extensions_of(manager, PpeEvaluator):
                evaluator.set_up()
            if self._in_epoch:
                self._repeat_epoch_begin(manager)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        if self._in_epoch:
            self._repeat_epoch_begin(manager)

    def _repeat_epoch_begin(self, manager: ExtensionsManager) -> None:
        """Let the logic redo what it derives from the epoch. What it saves is done already."""
        logic = manager.state_objects.get("logic")
        saved = None if logic is None else copy.deepcopy(logic.state_dict())
        groups = [g for o in manager.optimizers.values() for g in getattr(o, "param_groups", ())]
        hyperparameters = copy_hyperparameters(groups)
        streams = GlobalGenerators(device=manager.device)
        with streams.preserved():
            streams.restore(self._random)
            self._handler.train_epoch_begin(manager.trainer, manager.loader)
        set_hyperparameters(groups, hyperparameters)
        if logic is not None:
            logic.load_state_dict(saved)

    def before_train_epoch(self, manager: ExtensionsManager) -> None:
        if not self._in_epoch:
            self._in_epoch, self._random = True, GlobalGenerators(device=manager.device).capture()
            self._handler.train_epoch_begin(manager.trainer, manager.loader)

    def end_epoch(self, manager: ExtensionsManager) -> None:
        if self._in_epoch:
            self._in_epoch = False
            self._handler.train_epoch_end(manager.trainer)

    def after_train(self, manager: ExtensionsManager) -> None:
        self.end_epoch(manager)
        self._handler.train_cleanup(manager.trainer)

    def state_dict(self) -> dict[str, Any]:
        # ppe's LRScheduler may wait for this mark, which torch's schedulers set.
        stepped = [n for n, o in self._manager.optimizers.items() if vars(o).get(OPTIMIZER_STEPPED)]
        return {"in_epoch": self._in_epoch, "random": self._random, "stepped": stepped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_epoch, self._random, self._continued = state["in_epoch"], state["random"], True
        for name in state["stepped"]:
            vars(self._manager.optimizers[name])[OPTIMIZER_STEPPED] = True
