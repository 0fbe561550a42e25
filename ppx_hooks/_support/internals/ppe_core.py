"""The names of ppe that the core builds on: its reporter, writers and base classes."""

from pytorch_pfn_extras import reporting, writing
from pytorch_pfn_extras.reporting import report

# ppe exports the base class of its triggers from no public module.
from pytorch_pfn_extras.training._trigger_util import Trigger
from pytorch_pfn_extras.training.extension import (
    PRIORITY_EDITOR,
    PRIORITY_READER,
    PRIORITY_SNAPSHOT,
    PRIORITY_WRITER,
    Extension,
    ExtensionEntry,
    make_extension,
)
from pytorch_pfn_extras.training.extensions.value_observation import observe_lr, observe_value

__all__ = [
    "PRIORITY_EDITOR",
    "PRIORITY_READER",
    "PRIORITY_SNAPSHOT",
    "PRIORITY_WRITER",
    "Extension",
    "ExtensionEntry",
    "Trigger",
    "make_extension",
    "observe_lr",
    "observe_value",
    "report",
    "reporting",
    "writing",
]
