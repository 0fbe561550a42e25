"""The stock extensions."""

from pytorch_pfn_extras.training.extensions import observe_lr, observe_value

from ppx_hooks.extensions.base import RowWriter
from ppx_hooks.extensions.checkpoint import Checkpoint
from ppx_hooks.extensions.distribute import Distribute
from ppx_hooks.extensions.early_stopping import EarlyStopping
from ppx_hooks.extensions.ema import EMA
from ppx_hooks.extensions.keep_best import KeepBest
from ppx_hooks.extensions.log_report import LogReport
from ppx_hooks.extensions.lr_scheduler import LRScheduler
from ppx_hooks.extensions.print_report import PrintReport
from ppx_hooks.extensions.progress_bar import ProgressBar
from ppx_hooks.extensions.tensorboard import TensorBoard

__all__ = [
    "EMA",
    "Checkpoint",
    "Distribute",
    "EarlyStopping",
    "KeepBest",
    "LRScheduler",
    "LogReport",
    "PrintReport",
    "ProgressBar",
    "RowWriter",
    "TensorBoard",
    "observe_lr",
    "observe_value",
]
