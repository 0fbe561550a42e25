"""ColossalAI's hooks that log."""

import enum
import logging
import os
from collections.abc import Iterable
from typing import Any

import psutil
import torch

from ppx_hooks._support import arguments
from ppx_hooks._support.models import devices
from ppx_hooks.extensions import LineReport, Memory, TensorBoard, Timing
from ppx_hooks.extensions.logs.line_report import line_writer
from ppx_hooks.extensions.logs.rows import Row
from ppx_hooks.extensions.monitors.memory import MIB
from ppx_hooks.extensions.monitors.timing import EVALUATION
from ppx_hooks.hooks.base_hook import Preset
from ppx_hooks.hooks.timer import MultiTimer
from ppx_hooks.manager import ExtensionsManager


def _every(interval: int) -> tuple[int, str]:
    return arguments.whole("interval", interval), "epoch"


class LogMetricByEpochHook(Preset):
    """`extensions.LineReport`: logs the means of every `interval`-th epoch."""

    def __init__(
        self, logger: logging.Logger | None = None, interval: int = 1, priority: float = 10
    ) -> None:
        super().__init__(_SomeEpochs(logger, _every(interval)[0]), (1, "epoch"), priority)


class _SomeEpochs(LineReport):
    """Takes each epoch's means, so that a line is about one epoch, and logs only some."""

    def __init__(self, logger: logging.Logger | None, interval: int) -> None:
        super().__init__(logger)
        self._interval = interval

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        at_end = manager.iteration == manager.epoch_start > 0
        if self._interval == 1 or (at_end and manager.epoch % self._interval == 0):
            super().write(manager, row)


class LogMetricByStepHook(Preset):
    """`extensions.LineReport`: prints each iteration's values, or gives them to `logger`."""

    def __init__(self, priority: float = 10, *, logger: logging.Logger | None = None) -> None:
        super().__init__(LineReport(logger), (1, "iteration"), priority)


class ParallelMode(enum.Enum):
    """The group in which `ranks` are numbered. Every rank is data-parallel, so both are one."""

    GLOBAL = "global"
    DATA = "data"


class TensorboardHook(Preset):
    """`extensions.TensorBoard`, with a row each iteration.

    Args:
        ranks: The ranks that write, each to ``<log_dir>/rank_<n>``. By default rank 0 writes,
            to `log_dir` itself.
        parallel_mode: Global or data. Tensor and pipeline groups do not exist here.

    Attributes:
        writer: The ``SummaryWriter``, for images and the like.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        ranks: Iterable[int] | None = None,
        parallel_mode: ParallelMode | str = ParallelMode.GLOBAL,
        priority: float = 10,
    ) -> None:
        mode = str(getattr(parallel_mode, "value", parallel_mode)).lower()
        arguments.one_of("parallel_mode", mode, [known.value for known in ParallelMode])
        super().__init__(TensorBoard(log_dir, ranks=ranks), (1, "iteration"), priority)
        self.writer = self.extension.writer


class LogTimingByEpochHook(Preset):
    """`extensions.Timing`: logs rank 0's times since the last line, every `interval` epochs.

    Args:
        timer: Its own stopwatches are logged too, and it is given the totals of the run's parts.
        log_eval: Whether a line has the time of the evaluations.
        ignore_num_train_steps: How many iterations to leave out, at the start and after a resume.
    """

    def __init__(
        self,
        timer: MultiTimer | None = None,
        logger: logging.Logger | None = None,
        interval: int = 1,
        priority: float = 10,
        log_eval: bool = True,
        ignore_num_train_steps: int = 0,
    ) -> None:
        if not isinstance(timer, MultiTimer | None):
            raise TypeError(f"timer must be a hooks.MultiTimer or None, not {timer!r}.")
        self.timer = timer or MultiTimer()
        warmup = arguments.whole("ignore_num_train_steps", ignore_num_train_steps, least=0)
        lines = _TimingLines(self.timer, logger, log_eval, warmup)
        super().__init__(lines, _every(interval), priority)


class _TimingLines(Timing):
    def __init__(self, timer: MultiTimer, logger: Any, log_eval: bool, warmup: int) -> None:
        super().__init__(warmup)
        self._timer, self._write_line = timer, line_writer(logger)
        self._log_eval = arguments.flag("log_eval", log_eval)

    def initialize(self, manager: ExtensionsManager) -> None:
        manager.state_objects[f"hooks/{self.name}/timer"] = self._timer

    def __call__(self, manager: ExtensionsManager) -> None:
        timer, taken = self._timer, self.take()
        if not self._log_eval:
            taken.pop(EVALUATION, None)
        parts = []
        for key, (each, steps) in sorted(taken.items(), key=lambda item: -item[1][0]):
            timer.add(key, each * steps, steps)
            name = key.removeprefix("time/").removeprefix("extension/")
            if each >= 0.01 * sum(each for each, _ in taken.values()) or "extension/" not in key:
                parts.append(f"{name} = {_span(each * steps)} ({_span(each)}/iteration)")
        for name in (name for name in timer.seconds if not name.startswith("time/")):
            total, each = timer.seconds[name], timer.mean(name)
            parts.append(f"{name} = {_span(total)} so far ({_span(each)} each)")
        if parts and manager.ranks.is_main:
            self._write_line(manager, parts)


def _span(seconds: float) -> str:
    return f"{round(seconds, 2):g} s" if seconds >= 1 else f"{round(1000 * seconds, 2):g} ms"


class LogMemoryByEpochHook(Preset):
    """`extensions.Memory`: logs the memory in use before training and every `interval` epochs.

    Args:
        log_eval: Whether to log after the evaluations of those epochs too.
        report_cpu: Whether to add the memory of the whole machine.
    """

    def __init__(
        self,
        logger: logging.Logger | None = None,
        interval: int = 1,
        priority: float = 10,
        log_eval: bool = True,
        report_cpu: bool = False,
    ) -> None:
        trigger = _every(interval)
        super().__init__(_MemoryLines(logger, trigger[0], log_eval, report_cpu), trigger, priority)


class _MemoryLines(Memory):
    def __init__(self, logger: Any, interval: int, log_eval: bool, report_cpu: bool) -> None:
        super().__init__()
        self._write_line, self._interval = line_writer(logger), interval
        self._log_eval = arguments.flag("log_eval", log_eval)
        self._report_cpu = arguments.flag("report_cpu", report_cpu)

    def initialize(self, manager: ExtensionsManager) -> None:
        """Leave the other logs as they are."""

    def before_train(self, manager: ExtensionsManager) -> None:
        if devices.memory(manager.device)[1] is not None:
            torch.get_device_module(manager.device).reset_peak_memory_stats(manager.device)
        self._log(manager, "before training")

    def __call__(self, manager: ExtensionsManager) -> None:
        self._log(manager, "after training")

    def after_test(self, manager: ExtensionsManager) -> None:
        # An evaluation within an epoch belongs to the epoch under way.
        epoch = manager.epoch + (manager.iteration > manager.epoch_start)
        if self._log_eval and epoch % self._interval == 0:
            self._log(manager, "after evaluation")

    def _log(self, manager: ExtensionsManager, when: str) -> None:
        values = self.compare(manager)
        if self._report_cpu:
            machine = psutil.virtual_memory()
            values |= {"machine": machine.used / MIB, "machine_available": machine.available / MIB}
        parts = [f"{key.removeprefix('memory/')} = {v:.0f} MiB" for key, v in values.items()]
        if manager.ranks.is_main:
            self._write_line(manager, [f"memory {when}", *parts])
