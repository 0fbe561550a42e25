"""The adapter for pytorch-pfn-extras (ppe): its factories, handlers, evaluators and snapshots."""

from pytorch_pfn_extras.handler import BaseHandler
from pytorch_pfn_extras.training import Evaluator
from pytorch_pfn_extras.training.extensions import Evaluator as EvaluatorExtension
from pytorch_pfn_extras.training.extensions import ProgressBarCLI
from pytorch_pfn_extras.training.extensions._snapshot import _Snapshot
from pytorch_pfn_extras.training.triggers import EarlyStoppingTrigger

from ppx_hooks.engine.evaluator import PpeEvaluator
from ppx_hooks.engine.extensions import Patience, evaluator_call, progress_bar_call, snapshot_call
from ppx_hooks.engine.factories import create_evaluator, create_trainer
from ppx_hooks.engine.handler import PpeHandler
from ppx_hooks.engine.snapshots import upgrade
from ppx_hooks.evaluation.evaluator import as_evaluator
from ppx_hooks.manager.entries import call_of
from ppx_hooks.manager.manager import UPGRADES
from ppx_hooks.step.handler import as_handler
from ppx_hooks.triggers.base import keeper_of

__all__ = ["create_evaluator", "create_trainer"]

as_handler.register(BaseHandler, PpeHandler)
as_evaluator.register(Evaluator, PpeEvaluator)
call_of.register(_Snapshot, snapshot_call)
call_of.register(ProgressBarCLI, progress_bar_call)
call_of.register(EvaluatorExtension, evaluator_call)
keeper_of.register(EarlyStoppingTrigger, Patience)
UPGRADES.append(upgrade)
