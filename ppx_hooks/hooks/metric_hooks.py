"""ColossalAI's hooks that measure, and the one that steps a scheduler."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe_core import report
from ppx_hooks.extensions import LRScheduler, Throughput
from ppx_hooks.hooks.base_hook import BaseHook, Preset, manager_of, states_of
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import as_number
from ppx_hooks.step.listening import UpdateMeans
from ppx_hooks.step.updater import MicroBatch
from ppx_hooks.triggers import On


class MetricHook(BaseHook):
    """The base of hooks that measure something. Call `record` from the methods for batches."""

    def record(self, trainer: Any, name: str, value: Any, count: float | None = None) -> None:
        """Report a batch's mean as ``train/<name>``, or under the evaluator's prefix.

        Logs weight it by `count`, by default the batch's items. The latest value is also in
        ``trainer.states["metrics"]["train"][name]``, or under "test".
        """
        manager = manager_of(trainer)
        value = self._keep(trainer, name, value)
        if manager.evaluator is None:
            name, count = f"train/{name}", _items_in_batch(manager) if count is None else count
        report({name: value if count is None else (value, count)})  # type: ignore[dict-item]

    def _keep(self, trainer: Any, name: str, value: Any) -> Any:
        if (number := as_number(value)) is None:
            raise ValueError(f"Metric {name!r} must be one number, not {value!r}.")
        metrics = states_of(trainer).setdefault("metrics", {"train": {}, "test": {}})
        part = "train" if manager_of(trainer).evaluator is None else "test"
        metrics.setdefault(part, {})[name] = number
        return number


def _items_in_batch(manager: ExtensionsManager) -> Any:
    """Return the items of `manager.batch`, which is only the last micro-batch of the update."""
    handler: Any = getattr(manager.trainer, "handler", None)
    if getattr(handler, "accumulate", 1) == 1:
        return manager.count
    return handler.count_on_host([manager.batch], [manager.batch_size])[0]


class LossHook(MetricHook):
    """Keeps the latest loss in ``trainer.states["metrics"]``, and reports it if nothing has."""

    def __init__(self, priority: float = 0) -> None:
        super().__init__(priority)

    def after_train_iter(self, trainer: Any, output: Any, label: Any, loss: Any) -> None:
        if loss is None:
            raise ValueError(_NO_OUTPUTS.format("LossHook", "loss"))
        if "train/loss" in manager_of(trainer).observation:
            self._keep(trainer, "loss", loss[0] if type(loss) is tuple else loss)
        else:
            self.record(trainer, "loss", loss)

    def after_test_iter(self, trainer: Any, output: Any, label: Any, loss: Any) -> None:
        if loss is not None:  # The evaluator reports it.
            self._keep(trainer, "loss", loss[0] if type(loss) is tuple else loss)


class AccuracyHook(MetricHook):
    """Reports ``train/accuracy`` and ``val/accuracy``: right answers over items.

    A second one reports ``accuracy_1``, and so on.

    Args:
        accuracy_func: ``accuracy_func(output, label)``, the number of right answers in a batch.
            Items are the batch size, or what the Handler's `count` gives.
    """

    def __init__(self, accuracy_func: Callable[[Any, Any], Any], priority: float = 0) -> None:
        super().__init__(priority)
        if isinstance(accuracy_func, type) or not callable(accuracy_func):
            raise TypeError(f"accuracy_func must be fn(output, label), not {accuracy_func!r}.")
        self.accuracy_func, self._key = accuracy_func, "accuracy"

    def before_train(self, trainer: Any) -> None:
        manager = manager_of(trainer)
        given = (entry.given for entry in sorted(manager.entries, key=lambda entry: entry.number))
        number = [hook for hook in given if isinstance(hook, AccuracyHook)].index(self)
        self._key = f"accuracy_{number}" if number else "accuracy"
        self._means = UpdateMeans(manager, self._measure)

    def after_train_iter(self, trainer: Any, output: Any, label: Any, loss: Any) -> None:
        for key, (share, items) in self._means.pairs().items():
            self.record(trainer, key, share, items)

    def after_test_iter(self, trainer: Any, output: Any, label: Any, loss: Any) -> None:
        items = manager_of(trainer).count
        self.record(trainer, self._key, self._share(output, label, items), items)

    def _measure(self, seen: MicroBatch) -> dict[str, Any]:
        output, label, _ = seen.outputs or (None, None, None)
        return {self._key: self._share(output, label, seen.items)}

    def _share(self, output: Any, label: Any, items: Any) -> Any:
        if output is None:
            raise ValueError(_NO_OUTPUTS.format("AccuracyHook", "output"))
        given = self.accuracy_func(output, label)
        right = as_number(given)
        # A count that is on the device would have to be waited for, so it goes unchecked.
        if right is None or (isinstance(right, float) and (right % 1 or not 0 <= right <= items)):
            raise ValueError(
                f"accuracy_func must return how many of the batch's {items:g} items are right, "
                f"not {given!r}. For a share, use Evaluator(metrics=...) and BatchMetrics; to "
                "count tokens, give the Handler a count."
            )
        return right / items if isinstance(items, Tensor) or items else 0.0


class ThroughputHook(Preset, MetricHook):
    """`extensions.Throughput`, which leaves out the first `ignored_steps` iterations."""

    def __init__(self, ignored_steps: int = 0, priority: float = 10) -> None:
        throughput = Throughput(arguments.whole("ignored_steps", ignored_steps, least=0))
        # At this event it comes before every log, whatever their priorities.
        super().__init__(throughput, On("after_train_iter"), priority)


class LRSchedulerHook(Preset, MetricHook):
    """`extensions.LRScheduler`, after each epoch or after each iteration.

    Args:
        store_lr_in_state: Whether the rate goes into the logs as ``lr``, and into
            ``trainer.states["metrics"]["train"]``.
    """

    def __init__(
        self, lr_scheduler: Any, by_epoch: bool, store_lr_in_state: bool = True, priority: float = 1
    ) -> None:
        self.lr_scheduler = lr_scheduler
        self._store = arguments.flag("store_lr_in_state", store_lr_in_state)
        trigger = (1, "epoch" if arguments.flag("by_epoch", by_epoch) else "iteration")
        super().__init__(LRScheduler(lr_scheduler, log=store_lr_in_state), trigger, priority)

    def before_train_iter(self, trainer: Any) -> None:
        if self._store:
            self._keep(trainer, "lr", self.lr_scheduler.optimizer.param_groups[0]["lr"])


_NO_OUTPUTS = (
    "{} got no {}. In a step or a loop of your own, set "
    "manager.outputs = ppx_hooks.Outputs(output, target, loss)."
)
