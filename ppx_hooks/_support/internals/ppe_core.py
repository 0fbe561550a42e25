"""The names of ppe that the core builds on: its reporter, writers and base classes."""

from pytorch_pfn_extras import reporting, writing
from pytorch_pfn_extras._cupy import _cupy_import_error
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

# ppe keeps this error for its message. Its traceback holds each frame that led to the import, so
# the function that first used the toolkit would never free its model.
if _cupy_import_error is not None:
    _cupy_import_error.__traceback__ = None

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
