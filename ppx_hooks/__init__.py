"""A PyTorch trainer that resumes exactly, keeps its checkpoints safe, and costs next to nothing."""

from typing import TYPE_CHECKING

from ppx_hooks._support import lazy

# Each of these is imported when it is first used.
if TYPE_CHECKING:
    from ppx_hooks import engine, extensions, hooks, metrics, triggers
    from ppx_hooks._support.console.messages import InexactResumeWarning
    from ppx_hooks._support.internals.ppe_core import (
        PRIORITY_EDITOR,
        PRIORITY_READER,
        PRIORITY_SNAPSHOT,
        PRIORITY_WRITER,
        Extension,
        ExtensionEntry,
        make_extension,
        report,
    )
    from ppx_hooks.checkpoints.archive import DamagedCheckpointError
    from ppx_hooks.checkpoints.start import StartFrom
    from ppx_hooks.checkpoints.weights import export_safetensors, load_checkpoint, load_weights
    from ppx_hooks.evaluation.evaluator import Evaluator
    from ppx_hooks.manager import ExtensionsManager
    from ppx_hooks.range_test import RangeTest, find_lr
    from ppx_hooks.records.status import run_status
    from ppx_hooks.reporting.summaries import Last, Sum
    from ppx_hooks.step.forward import Outputs
    from ppx_hooks.step.handler import Handler
    from ppx_hooks.trainer import Trainer
else:
    __getattr__, __dir__ = lazy.exports(__name__)

__all__ = [
    "PRIORITY_EDITOR",
    "PRIORITY_READER",
    "PRIORITY_SNAPSHOT",
    "PRIORITY_WRITER",
    "DamagedCheckpointError",
    "Evaluator",
    "Extension",
    "ExtensionEntry",
    "ExtensionsManager",
    "Handler",
    "InexactResumeWarning",
    "Last",
    "Outputs",
    "RangeTest",
    "StartFrom",
    "Sum",
    "Trainer",
    "engine",
    "export_safetensors",
    "extensions",
    "find_lr",
    "hooks",
    "load_checkpoint",
    "load_weights",
    "make_extension",
    "metrics",
    "report",
    "run_status",
    "triggers",
]
