"""Tells the core how to run ppe's own objects."""

from pytorch_pfn_extras.handler import BaseHandler
from pytorch_pfn_extras.training import Evaluator
from pytorch_pfn_extras.training import extensions as theirs
from pytorch_pfn_extras.training.triggers import EarlyStoppingTrigger

from ppx_hooks._support import plugins
from ppx_hooks._support.internals.ppe import Snapshot
from ppx_hooks.engine.evaluator import PpeEvaluator
from ppx_hooks.engine.extensions import (
    BarAdapter,
    EarlyStoppingState,
    EvaluatorAdapter,
    SchedulerAdapter,
    SnapshotAdapter,
)
from ppx_hooks.engine.handler import PpeHandler
from ppx_hooks.engine.snapshots import from_ppe_snapshot
from ppx_hooks.evaluation.evaluator import as_evaluator
from ppx_hooks.manager.entries import extension_of
from ppx_hooks.step.handler import as_handler
from ppx_hooks.triggers.base import keeper_of


def register() -> None:
    """Register an adapter for each type of ppe that needs one."""
    as_handler.register(BaseHandler, PpeHandler)
    as_evaluator.register(Evaluator, PpeEvaluator)
    extension_of.register(Snapshot, SnapshotAdapter)
    extension_of.register(theirs.LRScheduler, SchedulerAdapter)
    extension_of.register(theirs.Evaluator, EvaluatorAdapter)
    extension_of.register(theirs.ProgressBarCLI, BarAdapter)
    if hasattr(theirs, "ProgressBarNotebook"):  # ppe has it only where ipywidgets is installed.
        extension_of.register(theirs.ProgressBarNotebook, BarAdapter)
    keeper_of.register(EarlyStoppingTrigger, EarlyStoppingState)
    plugins.state_converters.append(from_ppe_snapshot)
