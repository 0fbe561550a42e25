"""Triggers say when an extension runs."""

from ppx_hooks.triggers.base import Trigger, Wait
from ppx_hooks.triggers.combined import TriggerLike, get_trigger
from ppx_hooks.triggers.counted import (
    EpochLastIterTrigger,
    IntervalTrigger,
    ManualScheduleTrigger,
    On,
)
from ppx_hooks.triggers.latches import ManualTrigger, OnceTrigger, TimeTrigger
from ppx_hooks.triggers.values import MaxValueTrigger, MinValueTrigger, Reported

__all__ = [
    "EpochLastIterTrigger",
    "IntervalTrigger",
    "ManualScheduleTrigger",
    "ManualTrigger",
    "MaxValueTrigger",
    "MinValueTrigger",
    "On",
    "OnceTrigger",
    "Reported",
    "TimeTrigger",
    "Trigger",
    "TriggerLike",
    "Wait",
    "get_trigger",
]
