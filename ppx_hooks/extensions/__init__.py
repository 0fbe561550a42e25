"""The stock extensions."""

from typing import TYPE_CHECKING

from ppx_hooks._support import lazy

# Each name is imported from its origin when it is first used.
_ORIGINS = {
    "BatchMetrics": "ppx_hooks.extensions.monitors.batch_metrics",
    "Checkpoint": "ppx_hooks.extensions.saving.checkpoint",
    "Distribute": "ppx_hooks.extensions.training.distribute",
    "EMA": "ppx_hooks.extensions.training.ema",
    "EarlyStopping": "ppx_hooks.extensions.training.early_stopping",
    "KeepBest": "ppx_hooks.extensions.saving.keep_best",
    "LRScheduler": "ppx_hooks.extensions.training.lr_scheduler",
    "LineReport": "ppx_hooks.extensions.logs.line_report",
    "LogReport": "ppx_hooks.extensions.logs.log_report",
    "MLflow": "ppx_hooks.extensions.trackers.tracker",
    "Memory": "ppx_hooks.extensions.monitors.memory",
    "NonFiniteGuard": "ppx_hooks.extensions.training.guard",
    "ParameterStatistics": "ppx_hooks.extensions.monitors.statistics",
    "PlotReport": "ppx_hooks.extensions.logs.plot_report",
    "PrintReport": "ppx_hooks.extensions.logs.print_report",
    "ProgressBar": "ppx_hooks.extensions.logs.progress_bar",
    "Recover": "ppx_hooks.extensions.recovery.recover",
    "RowWriter": "ppx_hooks.extensions.logs.rows",
    "TensorBoard": "ppx_hooks.extensions.logs.tensorboard",
    "Throughput": "ppx_hooks.extensions.monitors.throughput",
    "TimelineTrace": "pytorch_pfn_extras.training.extensions",
    "Timing": "ppx_hooks.extensions.monitors.timing",
    "WandB": "ppx_hooks.extensions.trackers.tracker",
    "Watchdog": "ppx_hooks.extensions.hangs.watchdog",
    "observe_lr": "ppx_hooks._support.internals.ppe_core",
    "observe_value": "ppx_hooks._support.internals.ppe_core",
}

if TYPE_CHECKING:
    from pytorch_pfn_extras.training.extensions import TimelineTrace

    from ppx_hooks._support.internals.ppe_core import observe_lr, observe_value
    from ppx_hooks.extensions.hangs.watchdog import Watchdog
    from ppx_hooks.extensions.logs.line_report import LineReport
    from ppx_hooks.extensions.logs.log_report import LogReport
    from ppx_hooks.extensions.logs.plot_report import PlotReport
    from ppx_hooks.extensions.logs.print_report import PrintReport
    from ppx_hooks.extensions.logs.progress_bar import ProgressBar
    from ppx_hooks.extensions.logs.rows import RowWriter
    from ppx_hooks.extensions.logs.tensorboard import TensorBoard
    from ppx_hooks.extensions.monitors.batch_metrics import BatchMetrics
    from ppx_hooks.extensions.monitors.memory import Memory
    from ppx_hooks.extensions.monitors.statistics import ParameterStatistics
    from ppx_hooks.extensions.monitors.throughput import Throughput
    from ppx_hooks.extensions.monitors.timing import Timing
    from ppx_hooks.extensions.recovery.recover import Recover
    from ppx_hooks.extensions.saving.checkpoint import Checkpoint
    from ppx_hooks.extensions.saving.keep_best import KeepBest
    from ppx_hooks.extensions.trackers.tracker import MLflow, WandB
    from ppx_hooks.extensions.training.distribute import Distribute
    from ppx_hooks.extensions.training.early_stopping import EarlyStopping
    from ppx_hooks.extensions.training.ema import EMA
    from ppx_hooks.extensions.training.guard import NonFiniteGuard
    from ppx_hooks.extensions.training.lr_scheduler import LRScheduler
else:
    __getattr__, __dir__ = lazy.exports(__name__, _ORIGINS)

__all__ = [
    "EMA",
    "BatchMetrics",
    "Checkpoint",
    "Distribute",
    "EarlyStopping",
    "KeepBest",
    "LRScheduler",
    "LineReport",
    "LogReport",
    "MLflow",
    "Memory",
    "NonFiniteGuard",
    "ParameterStatistics",
    "PlotReport",
    "PrintReport",
    "ProgressBar",
    "Recover",
    "RowWriter",
    "TensorBoard",
    "Throughput",
    "TimelineTrace",
    "Timing",
    "WandB",
    "Watchdog",
    "observe_lr",
    "observe_value",
]
