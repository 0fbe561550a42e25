"""Hooks in the styles of ColossalAI, xpmir and Inferno. Give any of them to `extend`."""

from ppx_hooks.hooks.base_hook import BaseHook
from ppx_hooks.hooks.checkpoint_hooks import LoadCheckpointHook, SaveCheckpointHook
from ppx_hooks.hooks.constraints import Clamp, Normalize
from ppx_hooks.hooks.log_hooks import (
    LogMemoryByEpochHook,
    LogMetricByEpochHook,
    LogMetricByStepHook,
    LogTimingByEpochHook,
    ParallelMode,
    TensorboardHook,
)
from ppx_hooks.hooks.metric_hooks import (
    AccuracyHook,
    LossHook,
    LRSchedulerHook,
    MetricHook,
    ThroughputHook,
)
from ppx_hooks.hooks.state_hook import StateHook
from ppx_hooks.hooks.timer import MultiTimer
from ppx_hooks.hooks.xpmir import (
    DistributableModel,
    DistributedHook,
    Hook,
    InitializationHook,
    InitializationTrainingHook,
    StepTrainingHook,
    TrainingHook,
)

__all__ = [
    "AccuracyHook",
    "BaseHook",
    "Clamp",
    "DistributableModel",
    "DistributedHook",
    "Hook",
    "InitializationHook",
    "InitializationTrainingHook",
    "LRSchedulerHook",
    "LoadCheckpointHook",
    "LogMemoryByEpochHook",
    "LogMetricByEpochHook",
    "LogMetricByStepHook",
    "LogTimingByEpochHook",
    "LossHook",
    "MetricHook",
    "MultiTimer",
    "Normalize",
    "ParallelMode",
    "SaveCheckpointHook",
    "StateHook",
    "StepTrainingHook",
    "TensorboardHook",
    "ThroughputHook",
    "TrainingHook",
]
