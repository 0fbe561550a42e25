"""A PyTorch trainer that resumes exactly, keeps its checkpoints safe, and costs next to nothing."""

from pytorch_pfn_extras.reporting import report
from pytorch_pfn_extras.training.extension import (
    PRIORITY_EDITOR,
    PRIORITY_READER,
    PRIORITY_SNAPSHOT,
    PRIORITY_WRITER,
    Extension,
    ExtensionEntry,
    make_extension,
)

from ppx_hooks import engine, extensions, hooks, metrics, triggers
from ppx_hooks._support.console import InexactResumeWarning
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.start import StartFrom
from ppx_hooks.checkpoints.weights import export_safetensors, load_checkpoint, load_weights
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import Last, Sum
from ppx_hooks.step.forward import Outputs
from ppx_hooks.step.handler import Handler
from ppx_hooks.trainer import Trainer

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
    "StartFrom",
    "Sum",
    "Trainer",
    "engine",
    "export_safetensors",
    "extensions",
    "hooks",
    "load_checkpoint",
    "load_weights",
    "make_extension",
    "metrics",
    "report",
    "triggers",
]
