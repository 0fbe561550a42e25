"""The stock extensions."""

from pytorch_pfn_extras.training.extensions import TimelineTrace, observe_lr, observe_value

from ppx_hooks.extensions.base import RowWriter
from ppx_hooks.extensions.batch_metrics import BatchMetrics
from ppx_hooks.extensions.checkpoint import Checkpoint
from ppx_hooks.extensions.distribute import Distribute
from ppx_hooks.extensions.early_stopping import EarlyStopping
from ppx_hooks.extensions.ema import EMA
from ppx_hooks.extensions.guard import NonFiniteGuard
from ppx_hooks.extensions.keep_best import KeepBest
from ppx_hooks.extensions.line_report import LineReport
from ppx_hooks.extensions.log_report import LogReport
from ppx_hooks.extensions.lr_scheduler import LRScheduler
from ppx_hooks.extensions.memory import Memory
from ppx_hooks.extensions.plot_report import PlotReport
from ppx_hooks.extensions.print_report import PrintReport
from ppx_hooks.extensions.progress_bar import ProgressBar
from ppx_hooks.extensions.statistics import ParameterStatistics
from ppx_hooks.extensions.tensorboard import TensorBoard
from ppx_hooks.extensions.throughput import Throughput
from ppx_hooks.extensions.timing import Timing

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
    "Memory",
    "NonFiniteGuard",
    "ParameterStatistics",
    "PlotReport",
    "PrintReport",
    "ProgressBar",
    "RowWriter",
    "TensorBoard",
    "Throughput",
    "TimelineTrace",
    "Timing",
    "observe_lr",
    "observe_value",
]
