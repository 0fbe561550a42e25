"""A PyTorch trainer that resumes exactly, keeps its checkpoints safe, and costs next to nothing."""

from typing import TYPE_CHECKING

from ppx_hooks._support import lazy, plugins

# Each name is imported from its origin when it is first used.
_ORIGINS = {
    "DamagedCheckpointError": "ppx_hooks.checkpoints.archive",
    "Evaluator": "ppx_hooks.evaluation.evaluator",
    "Extension": "ppx_hooks._support.internals.ppe_core",
    "ExtensionEntry": "ppx_hooks._support.internals.ppe_core",
    "ExtensionsManager": "ppx_hooks.manager",
    "Handler": "ppx_hooks.step.handler",
    "InexactResumeWarning": "ppx_hooks._support.console.messages",
    "Last": "ppx_hooks.reporting.summaries",
    "Outputs": "ppx_hooks.step.forward",
    "PRIORITY_EDITOR": "ppx_hooks._support.internals.ppe_core",
    "PRIORITY_READER": "ppx_hooks._support.internals.ppe_core",
    "PRIORITY_SNAPSHOT": "ppx_hooks._support.internals.ppe_core",
    "PRIORITY_WRITER": "ppx_hooks._support.internals.ppe_core",
    "RangeTest": "ppx_hooks.range_test",
    "StartFrom": "ppx_hooks.checkpoints.resuming",
    "Sum": "ppx_hooks.reporting.summaries",
    "Trainer": "ppx_hooks.trainer",
    "engine": "ppx_hooks.engine",
    "export_safetensors": "ppx_hooks.checkpoints.weights",
    "extensions": "ppx_hooks.extensions",
    "find_lr": "ppx_hooks.range_test",
    "hooks": "ppx_hooks.hooks",
    "load_checkpoint": "ppx_hooks.checkpoints.weights",
    "load_weights": "ppx_hooks.checkpoints.weights",
    "make_extension": "ppx_hooks._support.internals.ppe_core",
    "metrics": "ppx_hooks.metrics",
    "report": "ppx_hooks.reporting.reports",
    "run_status": "ppx_hooks.records.status",
    "streams": "ppx_hooks.streams",
    "triggers": "ppx_hooks.triggers",
    "weighted": "ppx_hooks.step.joining",
}

if TYPE_CHECKING:
    from ppx_hooks import engine, extensions, hooks, metrics, streams, triggers
    from ppx_hooks._support.console.messages import InexactResumeWarning
    from ppx_hooks._support.internals.ppe_core import (
        PRIORITY_EDITOR,
        PRIORITY_READER,
        PRIORITY_SNAPSHOT,
        PRIORITY_WRITER,
        Extension,
        ExtensionEntry,
        make_extension,
    )
    from ppx_hooks.checkpoints.archive import DamagedCheckpointError
    from ppx_hooks.checkpoints.resuming import StartFrom
    from ppx_hooks.checkpoints.weights import export_safetensors, load_checkpoint, load_weights
    from ppx_hooks.evaluation.evaluator import Evaluator
    from ppx_hooks.manager import ExtensionsManager
    from ppx_hooks.range_test import RangeTest, find_lr
    from ppx_hooks.records.status import run_status
    from ppx_hooks.reporting.reports import report
    from ppx_hooks.reporting.summaries import Last, Sum
    from ppx_hooks.step.forward import Outputs
    from ppx_hooks.step.handler import Handler
    from ppx_hooks.step.joining import weighted
    from ppx_hooks.trainer import Trainer
else:
    __getattr__, __dir__ = lazy.exports(__name__, _ORIGINS)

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
    "streams",
    "triggers",
    "weighted",
]


def _assemble() -> None:
    from ppx_hooks._assembly import assemble

    assemble()


plugins.loaders.append(_assemble)
