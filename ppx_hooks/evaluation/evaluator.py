"""Evaluator: true means over a validation set, and each sample's prediction."""

import contextlib
import functools
import hashlib
import json
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ppx_hooks._support import arguments
from ppx_hooks._support.assignments import check_assignment
from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER, Extension, reporting
from ppx_hooks._support.models import buffers, devices, modes, modules
from ppx_hooks._support.plugins import Adaptable
from ppx_hooks._support.rng import Generators, GlobalGenerators, owned_generators
from ppx_hooks.data.evaluation import Sized, evaluation_share, history_of
from ppx_hooks.data.fingerprints import Fingerprint, difference, fingerprint_data
from ppx_hooks.data.history import EvaluationHistory
from ppx_hooks.data.loaders import (
    check_loader,
    is_ready_made,
    is_single_pass,
    length_of,
    samplers_of,
)
from ppx_hooks.data.prediction import check_prediction_loader, prediction_share
from ppx_hooks.distributed import mesh, wrapping
from ppx_hooks.distributed.topology import Ranks, everyone
from ppx_hooks.evaluation.calls import Predict, forward_pass, own_function
from ppx_hooks.evaluation.measurement import Measurement
from ppx_hooks.evaluation.metric_set import MetricSet
from ppx_hooks.evaluation.prediction import Collector, Write, predict_all
from ppx_hooks.evaluation.sharded import watched
from ppx_hooks.evaluation.weights import using_weights
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.evaluation import Evaluation
from ppx_hooks.manager.side_draws import seed_generators
from ppx_hooks.reporting.summaries import Last
from ppx_hooks.step.counting.knowledge import Knowledge
from ppx_hooks.step.handler import Handler, as_handler
from ppx_hooks.storage import PathOrUrl

#: Gives this rank's batches of a loader, up to a limit.
Share = Callable[[Any, Ranks, int | None], Iterator[Sized]]


class Evaluator(Extension):
    """Measures models on a loader, alone or as a Trainer's `evaluator`, or as any extension.

    Each evaluation starts from the same random state, and leaves random streams, buffers and modes
    as it found them. If a run ends on weights that it has not measured, it evaluates once more.

    Args:
        handler: A Handler, or a function ``step(manager, batch)`` that returns a mapping of
            scalars. Outside a run, the function gets the evaluator for the manager.
        metrics: By name, ``fn(output, target)`` that gives a batch's mean, or an object with
            ``update``, ``compute`` and ``reset``, such as one of torchmetrics, or a
            `metrics.WholeSet` or a `metrics.Derived`.
        loader: Its own data, instead of the Trainer's `val_loader`.
        prefix: Goes before each key: "val" gives ``val/loss``.
        mode: "eval", or "train" to keep dropout and batch statistics.

    Attributes:
        length: The batches that this rank expects in the evaluation under way, if known.
        supervisor: If set, it makes each evaluation of a run, by calling the function that it is
            given with one that gives the batches. `extensions.Recover` sets it.
    """

    trigger = (1, "epoch")
    priority = PRIORITY_WRITER
    needs_all_ranks = repeatable = True
    reads_update = False
    same_on_all_ranks = True
    models: dict[str, nn.Module]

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
        self.handler, self.models = handler, models  # type: ignore[assignment]
        self.metrics, self.loader, self.prefix, self.mode = metrics, loader, prefix, mode
        self._knowledge, self._known_loss = Knowledge(), self._loss_parts
        self._given: tuple[Any, int | None] = None, None
        self.length: int | None = None
        self._manager: ExtensionsManager | None = None
        self._evaluation: Evaluation | None = None
        self.supervisor: Callable[[Callable[[Share], None]], None] | None = None
        self._share: Share = evaluation_share
        self._switched: Sequence[nn.Module] = ()
        self._measured_at: int | None = None
        self._run: ExtensionsManager | None = None
        self._data: Fingerprint = {}
        self._history: EvaluationHistory | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        """Check a setting whenever it is given. The next evaluation uses it."""
        if name == "handler":
            value = as_handler(value)
        elif name == "models":
            value = arguments.named("models", value, "named_modules", "a torch.nn.Module")
        elif name == "mode":
            value = arguments.one_of("mode", value, ("eval", "train"))
        elif name == "loader":
            if (run := vars(self).get("_run")) is not None and run.stage == "training":
                raise AttributeError(
                    "The validation data cannot change during a run, whose scores are compared "
                    "with each other. Add a second Evaluator with a prefix of its own."
                )
            if value is not None:
                check_loader("The validation loader", value)
        elif type(self) is Evaluator:  # A subclass has its own uses for attributes.
            check_assignment(self, name)
        super().__setattr__(name, value)

    @property
    def metrics(self) -> Mapping[str, Any]:
        """The metrics by name. Assign a new mapping to change them."""
        own = self._metrics
        return types.MappingProxyType(own.functions | own.objects | own.whole_sets | own.derived)

    @metrics.setter
    def metrics(self, metrics: Mapping[str, Any] | None) -> None:
        if metrics and not isinstance(self.handler, Handler):
            raise TypeError("Metrics need a Handler. A step function returns its own scalars.")
        self._metrics = MetricSet(metrics)

    def take_data(self, loader: Any, eval_len: int | None) -> None:
        """Take the Trainer's `val_loader`, for want of its own, and its `eval_len`."""
        self._given = loader, None if eval_len is None else arguments.whole("eval_len", eval_len)

    def shorten(self, batches: int) -> None:
        """Have the run's evaluations read at most that many batches. ``ppx check`` does."""
        self._given = self._given[0], min(self._given[1] or batches, batches)

    @property
    def _loader(self) -> Any:
        return self._given[0] if self.loader is None else self.loader

    def initialize(self, manager: Any) -> None:
        if self._loader is None:
            raise ValueError(
                f"Evaluator {self.prefix!r} has no data. Give run() a val_loader, or the "
                "Evaluator a loader."
            )
        if is_single_pass(self._loader):
            raise TypeError(
                "The validation loader is an iterator, which only the first evaluation could "
                "read. Give a list, or an object whose __iter__ starts anew."
            )
        if modules.device_of(self.models.values()).type == "cpu" != manager.device.type:
            for model in self.models.values():
                devices.move(model, manager.device)
        if self._run is not manager:  # Otherwise an interrupted run goes on.
            self._run, self._measured_at = manager, None
            look = functools.partial(fingerprint_data, self._loader)
            self._data = manager.ranks.on_main("the validation data", look)
        self._history = history_of(self._loader, manager, manager.loader)

    def validation_basis(self) -> tuple[str, str]:
        """Return the prefix of its keys, and a token for the data that a run measures them on."""
        text = json.dumps(self._data, sort_keys=True, default=repr)
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return self.prefix, f"{digest}/{self._given[1] or 'all'}"

    def __call__(self, manager: Any) -> None:
        """Evaluate as part of a run, with its events."""
        if self.supervisor is None:
            self._evaluate(manager, evaluation_share)
        else:
            self.supervisor(functools.partial(self._evaluate, manager))

    def _evaluate(self, manager: Any, share: Share) -> None:
        with manager.evaluating(training=self.mode == "train"), manager.evaluation(self) as own:
            self._manager, self._evaluation, self._share = manager, own, share
            self._switched = list(manager.raw_models.values())
            try:
                with self._history.evaluation() if self._history else contextlib.nullcontext():
                    self.run(eval_len=self._given[1])
            finally:
                self._manager, self._evaluation, self._share = None, None, evaluation_share
                self._switched = ()
        self._measured_at = manager.iteration

    def after_train(self, manager: ExtensionsManager) -> None:
        """Measure the last weights, unless that has been done or is this evaluator's trigger."""
        is_due_anyway = "after_train" in manager.entry_of(self).trigger.events
        if manager.iteration and self._measured_at != manager.iteration and not is_due_anyway:
            self(manager)

    def state_dict(self) -> dict[str, Any]:
        """Return when it last evaluated, a fingerprint of its data, and its loader's state."""
        loader = self._history and self._history.state_dict()
        return {
            "measured_at": self._measured_at,
            "loss": self._knowledge.state_dict(),
            "data": self._data,
            "loader": loader,
        }

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        """Continue from what `state_dict` gave. An empty state is that of a new evaluator."""
        self._measured_at = to_load.get("measured_at")
        self._knowledge, self._known_loss = Knowledge(), self._loss_parts
        self._knowledge.load_state_dict(to_load["loss"] if to_load else {})
        if not to_load.get("data") or self._run is None:
            return
        if (how := difference(to_load["data"], self._data)) is None:
            self._data = to_load["data"]  # Augmentation may give the same data another one.
            if self._history is not None and to_load["loader"]:
                self._history.load_state_dict(to_load["loader"])
        elif self._run.changed != "adopt":
            raise ValueError(
                f"The data of evaluator {self.prefix!r} is not the checkpoint's: {how}. If a "
                "random split differs, seed it. To go on with this data, give Checkpoint "
                "changed='adopt'. To start anew, give it resume='fresh'."
            )

    def run(
        self,
        loader: Any = None,
        *,
        eval_len: int | None = None,
        weights: PathOrUrl | None = None,
        share: bool | None = None,
    ) -> dict[str, Any]:
        """Evaluate on `loader`, or on its first `eval_len` batches. Report and return the values.

        Args:
            weights: As for `predict`.
            share: Whether all ranks make this call and share the work. By default they do only
                if they must: for a sharded model, or a loader with a ``DistributedSampler``.
        """
        loader = self._checked(loader, "run")
        limit = None if eval_len is None else arguments.whole("eval_len", eval_len)
        manager, ranks = self._manager, self._ranks(loader, share)
        own = self._evaluation
        emit: Callable[[str], None] = own.emit if own else lambda event: None
        device = modules.device_of(self.models.values())
        known = [n for n in (length_of(loader), limit) if n is not None]
        self.length = len(range(ranks.rank, min(known), ranks.size)) if known else None
        with self._prepared(loader, ranks, weights):
            # With the same noise each time, two scores differ only by the weights.
            seed_generators(device, ranks.rank)
            emit("before_test")
            emit("before_test_epoch")
            batches = self._share(loader, ranks, limit)
            batches = own.interruptible(batches) if own else batches
            result = self._results(self._measure(batches, device, ranks), ranks)
            # A row shows its latest evaluation, since no model had the mean of several.
            numbers = {key: value for key, value in result.items() if isinstance(value, float)}
            reported: Any = result | {key: Last(value) for key, value in numbers.items()}
            reporting.report(reported if manager else result)
            if manager:
                manager.windows.latest.update(numbers)
            emit("after_test_epoch")
            emit("after_test")
        return result

    def predict(
        self,
        loader: Any = None,
        fn: Predict | None = None,
        *,
        write: Write | None = None,
        weights: PathOrUrl | None = None,
        share: bool = True,
        bar: bool = True,
    ) -> Any:
        """Return each sample's output once, in the dataset's order, on the host::

            classes = evaluator.predict(test_loader, weights="best").argmax(1)

        The result is nested as one batch's output is. Tensors are concatenated, and those of
        unequal shapes give a list with one for each sample. Every rank gets all of it.

        Args:
            loader: Its batches need no target. Shuffling, padding and ``drop_last`` are undone.
            fn: ``fn(model, batch)``, in place of the forward pass. It returns tensors, or lists
                with one item for each sample, such as texts.
            write: ``write(indices, output)``, which gets each batch's output on rank 0, with the
                samples' places in the dataset. Nothing is then kept or returned.
            weights: "best" for those of `KeepBest`, "averaged" for those of `EMA`, or the path or
                the URL of a checkpoint. The models get their own back afterwards.
            share: Whether all ranks make this call and share the work. With False, this process
                predicts on its own.
            bar: Whether to show the progress.
        """
        for name, function in (("fn", fn), ("write", write)):
            if not (function is None or callable(function)):
                raise TypeError(f"{name} must be a function, not {function!r}.")
        loader, run = self._checked(loader, "predict"), self._own_run
        ranks, models = self._ranks(loader, share), self._unwrapped
        is_main = not (share and dist.is_initialized() and dist.get_rank())
        if isinstance(self.handler, Handler):
            self.handler.place(modules.device_of(models.values()))
        call = own_function(fn, self.handler, models, ranks) if fn else None
        call = call or forward_pass(self.handler, models)
        # Two calls should sample differently, but none may change the course of a run.
        may_draw = run is None or run.stage in ("new", "ended")
        with self._prepared(loader, ranks, weights, may_draw):
            with GlobalGenerators().preserved():
                own = prediction_share(loader, ranks)
            collector = Collector(own.indices, write, is_main)
            handler = self.handler if fn is None and isinstance(self.handler, Handler) else None
            predict_all(loader, own, call, models, ranks, collector, handler, bar and is_main)
        return collector.result()

    def _checked(self, loader: Any, method: str) -> Any:
        loader = self._loader if loader is None else loader
        if loader is None:
            raise ValueError(f"There is no data. Give {method}() or the Evaluator a loader.")
        if method == "run":
            # One rank's shard may be empty. An evaluation finds out together whether all are.
            check_loader("The validation loader", loader, dist.is_initialized())
        else:
            check_prediction_loader(loader)
        return loader

    @property
    def _own_run(self) -> ExtensionsManager | None:
        """The run that this evaluator is a part of, or in which its handler trains its models."""
        with contextlib.suppress(RuntimeError):  # The handler belongs to no run.
            if self._run is None and isinstance(self.handler, Handler):
                run = self.handler.manager
                trained = {p for model in run.models.values() for p in model.parameters()}
                own = (p for model in self.models.values() for p in model.parameters())
                return None if trained.isdisjoint(own) else run
        return self._run

    def _ranks(self, loader: Any, share: bool | None) -> Ranks:
        if self._manager is not None:
            return self._manager.ranks.data
        if not dist.is_initialized():
            return Ranks()
        if share is None:
            share = any(getattr(s, "num_replicas", 1) > 1 for s in samplers_of(loader))
            share = share or bool(modules.sharded_units(self.models.values()))
        if not arguments.flag("share", share):
            return Ranks()
        run = self._own_run
        if run is not None and run.ranks.size > 1:
            return run.ranks.data
        return mesh.data_group_of(self.models.values()) or everyone()

    @contextlib.contextmanager
    def _prepared(
        self, loader: Any, ranks: Ranks, weights: PathOrUrl | None, may_draw: bool = False
    ) -> Iterator[None]:
        """Give the models the weights and the mode to run with, and undo all that a block does.

        With `may_draw`, the global random streams go on, and only the loader's own are put back.
        """
        owned = {} if is_ready_made(loader) else owned_generators(loader)
        device = modules.device_of(self.modules)
        streams = Generators(owned) if may_draw else GlobalGenerators(owned, device)
        with contextlib.ExitStack() as stack:
            if self._manager is None and isinstance(self.handler, Handler):
                stack.callback(self.handler.release)
            if weights is not None:
                stack.enter_context(using_weights(weights, self.models, self._own_run, ranks))
            # The run's own call has switched its models. A listener's call must undo its own work.
            rest, self._switched = [m for m in self.modules if m not in self._switched], ()
            stack.enter_context(streams.preserved())
            stack.enter_context(modes.evaluating(rest, (), self.mode == "train"))
            if ranks.size > 1 and self._manager is None:  # Within a run, Distribute does this.
                stack.enter_context(watched(ranks, self.models.values()))
                for buffer in stack.enter_context(buffers.buffers_kept(self.models.values())):
                    wrapping.broadcast(buffer)
            yield

    @property
    def _unwrapped(self) -> dict[str, nn.Module]:
        """The models without parallel wrappers, which would wait for ranks that have run out."""
        return {name: modules.without_parallel(name, m) for name, m in self.models.items()}

    @property
    def modules(self) -> list[nn.Module]:
        """What an evaluation calls: the models, and the loss if it is a module."""
        loss_fn = getattr(self.handler, "loss_fn", None)
        return [*self.models.values(), *([loss_fn] if isinstance(loss_fn, nn.Module) else [])]

    @property
    def _loss_parts(self) -> tuple[Any, ...]:
        functions = (getattr(self.handler, name, None) for name in ("loss_fn", "compute_loss"))
        return self.handler, *functions, *self.models.values()

    def _measure(self, batches: Iterable[Sized], device: torch.device, ranks: Ranks) -> Measurement:
        handler = self.handler
        if not isinstance(handler, Handler):
            handler = functools.partial(handler, self._manager or self)
        models, shown = self._unwrapped, self._evaluation
        if self._known_loss != (loss := self._loss_parts):  # The script has assigned another.
            self._knowledge, self._known_loss = Knowledge(), loss
        own = Measurement(
            handler, models, self._metrics, device, shown, self.prefix, ranks, self._knowledge
        )
        own.measure(batches, self.models.values())
        return own

    def _results(self, measurement: Measurement, ranks: Ranks) -> dict[str, Any]:
        values = measurement.results(ranks, f"evaluation {self.prefix!r}")
        start = f"{self.prefix}/" if self.prefix else ""
        return {start + str(key).removeprefix(start): value for key, value in values.items()}


@Adaptable
def as_evaluator(evaluator: Any) -> Evaluator:
    """Return what a Trainer runs for `evaluator`. Adapters register their types."""
    if not isinstance(evaluator, Evaluator):
        raise TypeError(
            "evaluator must be an Evaluator, (evaluator, trigger), or a mapping of those, "
            f"not a {type(evaluator).__name__}."
        )
    return evaluator
