"""Evaluator: true means over a validation set."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from pytorch_pfn_extras import reporting
from pytorch_pfn_extras.training.extension import PRIORITY_WRITER, Extension
from torch import nn

from ppx_hooks._support import arguments, modes, modules
from ppx_hooks._support.generators import Streams, owned_generators
from ppx_hooks.data.batches import batch_size, mover
from ppx_hooks.data.feed import check_loader
from ppx_hooks.data.loaders import length_of, samplers_of
from ppx_hooks.data.sharding import evaluation_share
from ppx_hooks.distributed.topology import Ranks, everyone
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.evaluation import Evaluation
from ppx_hooks.metrics import Derived, logits_of, with_count
from ppx_hooks.reporting.summaries import NO_COUNTS, Last, Summary, means, weigh
from ppx_hooks.step.class_loss import Weigher
from ppx_hooks.step.forward import Outputs
from ppx_hooks.step.handler import Handler, as_handler

_END: Any = object()


class Evaluator(Extension):
    """Measures models on a loader, alone or as a Trainer's `evaluator`, or as any extension.

    It leaves the random streams and each submodule's train or eval mode as it found them.

    Args:
        handler: A Handler, or a function ``step(manager, batch)`` that returns a mapping of
            scalars. Outside a run, the function gets the evaluator for the manager.
        metrics: By name, ``fn(output, target)`` that gives a batch's mean, or an object with
            ``update``, ``compute`` and ``reset``, such as one of torchmetrics, or a
            `metrics.Derived`.
        loader: Its own data, instead of the Trainer's `val_loader`.
        prefix: Goes before each key: "val" gives ``val/loss``.
        mode: "eval", or "train" to keep dropout and batch statistics. Buffers are put back.

    Attributes:
        length: The batches that this rank expects in the evaluation under way, if known.
    """

    trigger = (1, "epoch")
    priority = PRIORITY_WRITER
    needs_all_ranks = repeatable = True
    reads_update = False
    same_on_all_ranks = True

    def __init__(
        self,
        handler: Any,
        models: nn.Module | Mapping[str, nn.Module],
        *,
        metrics: Mapping[str, Any] | None = None,
        loader: Iterable[Any] | None = None,
        prefix: str = "val",
        mode: str = "eval",
    ) -> None:
        self.handler = as_handler(handler)
        self.models = arguments.named("models", models, "named_modules", "a torch.nn.Module")
        if metrics is not None and not hasattr(metrics, "items"):
            raise TypeError("metrics must map names to metrics, as in {'accuracy': accuracy}.")
        self.metrics = dict(metrics.items()) if metrics is not None else {}
        self._derived = {n: m for n, m in self.metrics.items() if isinstance(m, Derived)}
        self.metrics = {n: m for n, m in self.metrics.items() if n not in self._derived}
        for name, metric in self.metrics.items():
            if isinstance(metric, type) or not (callable(metric) or _accumulates(metric)):
                raise TypeError(
                    f"Metric {name!r} must be fn(output, target), or an object with update, "
                    f"compute and reset, not {metric!r}."
                )
        if self.metrics and not isinstance(self.handler, Handler):
            raise TypeError("Metrics need a Handler. A step function returns its own scalars.")
        if loader is not None:
            check_loader("The validation loader", loader)
        self.loader, self.prefix = loader, prefix
        self.mode = arguments.one_of("mode", mode, ("eval", "train"))
        self._given: tuple[Any, int | None] = None, None
        self.length: int | None = None
        self._manager: ExtensionsManager | None = None
        self._evaluation: Evaluation | None = None

    def take_data(self, loader: Any, eval_len: int | None) -> None:
        """Take the Trainer's `val_loader`, for want of its own, and its `eval_len`."""
        self._given = loader, None if eval_len is None else arguments.whole("eval_len", eval_len)

    @property
    def _loader(self) -> Any:
        return self._given[0] if self.loader is None else self.loader

    def initialize(self, manager: Any) -> None:
        if self._loader is None:
            raise ValueError(
                f"Evaluator {self.prefix!r} has no data. Give run() a val_loader, or the "
                "Evaluator a loader."
            )
        if isinstance(self._loader, Iterator):
            raise TypeError(
                "The validation loader is an iterator, which only the first evaluation could "
                "read. Give a list, or an object whose __iter__ starts anew."
            )
        for name, metric in self.metrics.items():
            if manager.ranks.size > 1 and _accumulates(metric) and not hasattr(metric, "sync"):
                raise TypeError(
                    f"Metric {name!r} cannot be joined over ranks. Derive it from "
                    "torchmetrics.Metric, or make it a function that gives a batch's mean."
                )
        if modules.device_of(self.models.values()).type == "cpu" != manager.device.type:
            for model in self.models.values():
                model.to(manager.device)

    def __call__(self, manager: Any) -> None:
        """Evaluate as part of a run, with its events."""
        with manager.evaluating(training=self.mode == "train"), manager.evaluation(self) as own:
            self._manager, self._evaluation = manager, own
            try:
                self.run(eval_len=self._given[1])
            finally:
                self._manager = self._evaluation = None

    def run(self, loader: Any = None, *, eval_len: int | None = None) -> dict[str, float]:
        """Evaluate on `loader`, or on its first `eval_len` batches. Report and return the means."""
        loader = self._loader if loader is None else loader
        if loader is None:
            raise ValueError(
                "There is nothing to evaluate on. Give run() or the Evaluator a loader."
            )
        check_loader("The validation loader", loader)
        limit = None if eval_len is None else arguments.whole("eval_len", eval_len)
        manager, ranks = self._manager, self._ranks(loader)
        own = self._evaluation
        emit: Callable[[str], None] = own.emit if own else lambda event: None
        device = modules.device_of(self.models.values())
        known = [n for n in (length_of(loader), limit) if n is not None]
        self.length = len(range(ranks.rank, min(known), ranks.size)) if known else None
        with Streams(owned_generators(loader), device).preserved(), self._in_mode():
            emit("before_test")
            emit("before_test_epoch")
            with (
                torch.no_grad(),
                modules.kept_local(self.models.values() if ranks.size > 1 else ()),
            ):
                batches = (batch for batch, _ in evaluation_share(loader, ranks, limit))
                summary = self._measure_on_all(batches, device, ranks)
            result = self._results(summary, ranks)
            latest: dict[str, Any] = {key: Last(value) for key, value in result.items()}
            reporting.report(latest if manager else result)
            if manager:
                manager.windows.latest.update(result)
            emit("after_test_epoch")
            emit("after_test")
        return result

    def _ranks(self, loader: Any) -> Ranks:
        if self._manager is not None:
            return self._manager.ranks
        # Alone, each process reads the whole loader, unless that holds one rank's share.
        sharded = any(getattr(s, "num_replicas", 1) > 1 for s in samplers_of(loader))
        return everyone() if sharded and dist.is_initialized() else Ranks()

    @property
    def modules(self) -> list[nn.Module]:
        """What an evaluation calls: the models, and the loss if it is a module."""
        loss_fn = getattr(self.handler, "loss_fn", None)
        return [*self.models.values(), *([loss_fn] if isinstance(loss_fn, nn.Module) else [])]

    @contextlib.contextmanager
    def _in_mode(self) -> Iterator[None]:
        models, training = self.modules, self.mode == "train"
        with modes.in_mode(models, training), modes.buffers_kept(models if training else []):
            yield
        modules.reshard(models)

    def _measure_on_all(
        self, batches: Iterable[Any], device: torch.device, ranks: Ranks
    ) -> Summary:
        """Measure, and have every rank raise if one does, so that they can save together."""
        if modules.sharded_units(self.models.values()):  # The others would wait for its shards.
            return self._measure(batches, device, ranks)
        if self._evaluation is not None:
            batches = self._evaluation.interruptible(batches)
        own: list[Summary] = []
        ranks.on_each("an evaluation", lambda: own.append(self._measure(batches, device, ranks)))
        return own[0]

    def _measure(self, batches: Iterable[Any], device: torch.device, ranks: Ranks) -> Summary:
        handler, manager = self.handler, self._manager
        # A parallel wrapper would wait for ranks that have run out of batches.
        models = {name: modules.without_parallel(name, m) for name, m in self.models.items()}
        objects = [metric for metric in self.metrics.values() if _accumulates(metric)]
        for metric in objects:
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(device)
        step: Callable[[Any], Any]
        weigh_batch: Weigher
        class_loss = None
        if isinstance(handler, Handler):
            handler.place(device)
            step = functools.partial(handler.eval_step, models)
            class_loss = handler.class_loss(models, "eval_step")
            weigh_batch = handler.weigher(class_loss)
        else:
            step, weigh_batch = functools.partial(handler, manager or self), _by_size
        functions = [
            (name, with_count(fn, class_loss))
            for name, fn in self.metrics.items()
            if not _accumulates(fn)
        ]
        move = mover(device)
        if ranks.size > 1 and modules.sharded_units(models.values()):
            batches = _in_step(batches, ranks, lambda b: step(move(b) if move else b))
        shown = (
            self._evaluation if self._evaluation and self._evaluation.has_batch_listeners else None
        )

        summary, reporter, self._batches = Summary(), reporting.Reporter(), 0
        for name, model in models.items():
            reporter.add_observers(name, modules.unwrap(model).named_modules())
        with reporter:
            for batch in batches:
                self._batches += 1
                count, terms = weigh_batch(batch)
                batch = move(batch) if move else batch
                observation: dict[str, Any] = {}
                reporter.observation = observation
                if shown:
                    shown.batch, shown.count, shown.outputs = batch, count, None
                    shown.emit("before_test_iter")
                outputs = step(batch)
                if isinstance(outputs, Outputs):
                    output, target, loss = outputs
                    observation["loss"] = loss
                    for name, function in functions:
                        observation[name] = function(output, target)
                    for metric in objects:
                        metric.update(logits_of(output), target)
                elif outputs is not None:
                    observation.update(outputs)
                if shown:
                    if shown.outputs is None:  # A step function may have set it.
                        shown.outputs = outputs
                    shown.emit("after_test_iter")
                if self._batches == 1:
                    _check_scalars([name for name, _ in functions], observation)
                summary.observe(
                    observation, count, NO_COUNTS if terms == count else {"loss": terms}
                )
        return summary

    def _results(self, summary: Summary, ranks: Ranks) -> dict[str, float]:
        parts = ranks.exchange(f"evaluation {self.prefix!r}", (self._batches, summary.sums()))
        if not any(batches for batches, _ in parts):
            raise ValueError("The validation loader is empty: it gave no batch.")
        values = means(sums for _, sums in parts)
        for name, metric in self.metrics.items():
            if _accumulates(metric):
                if not all(batches for batches, _ in parts):
                    _shape_empty_states(metric, ranks)
                values |= _flattened(name, metric.compute())
        for name, derived in self._derived.items():
            values[name] = float(derived.function(values))
        start = f"{self.prefix}/" if self.prefix else ""
        return {start + str(key).removeprefix(start): value for key, value in values.items()}


def _by_size(batch: Any) -> tuple[float, float]:
    size = batch_size(batch)
    return size, size


def _accumulates(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _shape_empty_states(metric: Any, ranks: Ranks) -> None:
    """Give a rank that had no batch empty tensors like the others', which torchmetrics can join."""
    for part in metric.modules() if isinstance(metric, nn.Module) else ():
        for state in getattr(part, "metric_state", {}).values():
            if isinstance(state, list):
                own = [torch.atleast_1d(first)[:0].cpu().clone() for first in state[:1]]
                like = next(filter(None, ranks.exchange("a metric's state", own)), [])
                state += [] if state else [empty.to(part.device) for empty in like]


def _check_scalars(names: list[str], observation: dict[str, Any]) -> None:
    for name in set(names).difference(key for key, _, _ in weigh(observation, {})):
        found = getattr(observation[name], "shape", type(observation[name]).__name__)
        raise ValueError(f"Metric {name!r} must give one number, the batch's mean, not {found}.")


def _flattened(name: str, value: Any) -> dict[str, float]:
    """Return what a metric object computed as scalars: ``name``, ``name/key`` or ``name/0``."""
    if getattr(value, "ndim", 0):
        value = value.item() if value.reshape(-1).shape[0] == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {k: v for key, item in items for k, v in _flattened(f"{name}/{key}", item).items()}
    return {name: float(value)}


def _in_step(batches: Iterable[Any], ranks: Ranks, run: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield the batches, then keep running one for nothing until all ranks are done.

    A sharded model gathers its parameters from every rank in each forward pass.
    """
    iterator = iter(batches)
    head = list(itertools.islice(iterator, 1))
    lacking = ranks.any("a first batch", not head)
    filler = next(filter(None, ranks.exchange("a first batch", head)), []) if lacking else head
    iterator = itertools.chain(head, iterator)
    while True:
        batch = next(iterator, _END)
        if not ranks.any("the end of an evaluation", batch is not _END):
            return
        if batch is _END:
            with reporting.report_scope({}):
                run(filler[0])
        else:
            yield batch


@functools.singledispatch
def as_evaluator(evaluator: Any) -> Evaluator:
    """Return what a Trainer runs for `evaluator`. Adapters register their types."""
    if not isinstance(evaluator, Evaluator):
        raise TypeError(
            "evaluator must be an Evaluator, (evaluator, trigger), or a mapping of those, "
            f"not a {type(evaluator).__name__}."
        )
    return evaluator
