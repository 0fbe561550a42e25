"""Trainer: the training loop."""

import contextlib
import copy
import os
import types
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.assignments import check_assignment
from ppx_hooks._support.internals.ppe_core import Extension
from ppx_hooks._support.models import modules
from ppx_hooks.batches.structure import mover
from ppx_hooks.data.loaders import check_loader
from ppx_hooks.evaluation.evaluator import Evaluator, as_evaluator
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.loop import Loop
from ppx_hooks.manager.manager import lifecycle_of
from ppx_hooks.manager.own_loop import FAILED
from ppx_hooks.manager.update import RunStep
from ppx_hooks.step.function import FunctionStep
from ppx_hooks.step.handler import Handler, as_handler
from ppx_hooks.triggers import TriggerLike


class Trainer:
    """Trains models with a handler, and runs extensions as their triggers fire::

        trainer = Trainer(Handler(F.cross_entropy), models=model, optimizers=sgd, max_epochs=5)
        trainer.extend(extensions.LogReport())
        trainer.run(train_loader)

    Args:
        handler: A `Handler`; a function ``step(manager, batch)`` that makes a whole update and
            returns None or a mapping of scalars, reported as ``train/<key>``; or one of ppe.
        models, optimizers: One, which is named "main", or a mapping of names to them.
        evaluator: An `Evaluator`, ``(evaluator, trigger)``, or a mapping of prefixes to either.
        max_epochs, max_iterations, stop_trigger: Limits. The first one reached ends the run.
        device: Where to train. By default, where the model is. Batches follow it.
        state_objects: Further objects to save, by name. Each has a ``state_dict``.
        config: The script's settings: a mapping, a dataclass or a namespace. They are kept in
            ``run.json`` and in checkpoints, and go to every tracker.
        profile: A ``torch.profiler.profile``, which is entered, and stepped each iteration.
        manager_options: `writer` and `transform_model`, for the `ExtensionsManager`.
    """

    def __init__(
        self,
        handler: Any,
        *,
        models: nn.Module | Mapping[str, nn.Module],
        optimizers: Optimizer | Mapping[str, Optimizer],
        evaluator: Any = None,
        max_epochs: float | None = None,
        max_iterations: int | None = None,
        stop_trigger: TriggerLike | None = None,
        out_dir: str | os.PathLike[str] = "result",
        device: torch.device | str | int | None = None,
        extensions: Iterable[Any] | None = (),
        state_objects: Mapping[str, Any] | None = None,
        config: Any = None,
        profile: torch.profiler.profile | None = None,
        **manager_options: Any,
    ) -> None:
        self._handler = handler = as_handler(handler)
        self._step = handler if isinstance(handler, Handler) else FunctionStep(handler)
        self._manager = manager = ExtensionsManager(
            models,
            optimizers,
            max_epochs,
            max_iterations=max_iterations,
            stop_trigger=stop_trigger,
            out_dir=out_dir,
            device=device,
            state_objects=state_objects,
            config=config,
            **{"transform_model": modules.without_parallel, **manager_options},
        )
        manager.trainer = self
        self._evaluators: dict[str, Evaluator] = {}
        self._add_evaluators(evaluator)
        self._profile = profile
        if isinstance(self.handler, Handler):
            self.handler.check(manager)
            lifecycle_of(manager).parts.components.handler = self.handler
        manager.extend(_Attach(self._step), "Handler")
        if profile is not None:
            manager.extend(lambda _: profile.step(), "profile", phase="last")
        for extension in extensions or ():
            manager.extend(extension)

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is Trainer:  # A subclass has its own uses for attributes.
            check_assignment(self, name)
        super().__setattr__(name, value)

    def _add_evaluators(self, given: Any) -> None:
        named = isinstance(given, Mapping)
        for name, item in (given if named else {} if given is None else {"": given}).items():
            item, trigger = item if isinstance(item, tuple | list) else (item, None)
            evaluator = as_evaluator(item)
            if named:  # One evaluator may serve under several prefixes.
                evaluator = copy.copy(evaluator)
                evaluator.prefix = name
            self._evaluators[evaluator.prefix] = evaluator
            self._manager.extend(evaluator, name or "Evaluator", trigger)

    def run(
        self,
        train_loader: Iterable[Any],
        val_loader: Iterable[Any] | None = None,
        *,
        train_len: int | None = None,
        eval_len: int | None = None,
    ) -> None:
        """Train until a limit is reached. After Ctrl-C, calling it again goes on.

        Args:
            train_loader: Any iterable of batches, with or without a length.
            val_loader: The data of each evaluator that has none of its own.
            train_len: The iterations in an epoch. The data goes on where it stopped, and wraps.
            eval_len: The most batches in an evaluation.
        """
        manager, lifecycle, step = self._manager, lifecycle_of(self._manager), self._step
        if manager.stage == "ended" and not lifecycle.can_go_on:
            if manager.error is not None:
                raise RuntimeError(FAILED) from manager.error
            return lifecycle.say_why_over()
        self._give_evaluators(val_loader, eval_len)
        length = None if train_len is None else arguments.whole("train_len", train_len)
        if manager.stage == "new":  # A later value is the run's change, and not the script's.
            self._first_accumulate = step.accumulate
        lifecycle.use_data(train_loader, length, self._first_accumulate, step.runs_own_code)
        manager.start()
        with lifecycle.guard():
            with self._profile or contextlib.nullcontext():
                self._train(lifecycle.loop, step)
            lifecycle.finish()

    def _train(self, loop: Loop, step: Handler | FunctionStep) -> None:
        """The loop. Its events are drawn in the manual's page on concepts."""
        manager, move = self._manager, mover(self._manager.device)
        run: RunStep = step.run
        if isinstance(step, Handler) and step.may_look:
            run = loop.showing_outputs(run, step.under_way)
        for wrapper in lifecycle_of(manager).parts.registry.step_wrappers:
            run = wrapper(run)
        while not manager.stopped:
            loop.begin_epoch()
            epoch_over = False
            while not (epoch_over or loop.ends_epoch_late()):
                loop.follow_accumulate(step.accumulate)
                on_host, sizes = loop.fetch()
                batches = on_host if move is None else list(map(move, on_host))
                counts = step.receive(batches, on_host, sizes)
                loop.begin_iteration(batches[-1], sizes[-1])
                result = run(batches, counts)
                epoch_over = loop.end_iteration(result)  # It runs the tick and the cut.

    def _give_evaluators(self, val_loader: Any, eval_len: int | None) -> None:
        if val_loader is not None:
            check_loader("val_loader", val_loader)
        evaluators = [
            e.extension for e in self._manager.entries if isinstance(e.extension, Evaluator)
        ]
        if val_loader is not None and not evaluators:
            warnings.warn("val_loader is not used: the Trainer has no evaluator.", stacklevel=3)
        for evaluator in evaluators:
            evaluator.take_data(val_loader, eval_len)

    def extend(
        self,
        extension: Any,
        name: str | None = None,
        trigger: TriggerLike | None = None,
        priority: int | None = None,
        *,
        phase: str | None = None,
        call_before_training: bool | None = None,
    ) -> None:
        """Register an extension. See `ExtensionsManager.extend`."""
        self._manager.extend(
            extension,
            name,
            trigger,
            priority,
            phase=phase,
            call_before_training=call_before_training,
        )

    @property
    def manager(self) -> ExtensionsManager:
        """The manager, which extensions receive."""
        return self._manager

    @property
    def handler(self) -> Any:
        """What makes the updates."""
        return self._handler

    @property
    def evaluators(self) -> Mapping[str, Evaluator]:
        """The evaluators that the Trainer was built with, by prefix."""
        return types.MappingProxyType(self._evaluators)

    @property
    def models(self) -> Mapping[str, nn.Module]:
        """The models by name, with any wrappers."""
        return self._manager.raw_models

    @property
    def optimizers(self) -> Mapping[str, Optimizer]:
        """The optimizers by name."""
        return self._manager.optimizers

    @property
    def epoch(self) -> int:
        """The epochs made."""
        return self._manager.epoch

    @property
    def epoch_detail(self) -> float:
        """The epochs made, with the fraction of the current one."""
        return self._manager.epoch_detail

    @property
    def iteration(self) -> int:
        """The updates attempted."""
        return self._manager.iteration

    @property
    def is_before_training(self) -> bool:
        """Whether no iteration has been made."""
        return self._manager.is_before_training

    def get_optimizer(self, name: str) -> Optimizer:
        """Return the optimizer of that name."""
        return self.optimizers[arguments.one_of("An optimizer's name", name, self.optimizers)]

    def set_optimizer(self, name: str, optimizer: Optimizer) -> None:
        """Add or replace an optimizer, before or during the run."""
        manager = self._manager
        arguments.named("optimizer", optimizer, "param_groups", "an optimizer")
        manager.optimizers[name] = optimizer
        if isinstance(self.handler, Handler):
            self.handler.check(manager)
        self._step.attach(manager)

    def is_epoch_last_iter(self, idx: int) -> bool:
        """Return whether iteration `idx` of an epoch, counted from 0, is its last."""
        return idx + 1 == self._manager.iters_per_epoch

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the run. See `ExtensionsManager.state_dict`."""
        return self._manager.state_dict()

    def load_state_dict(self, to_load: Mapping[str, Any], *, changed: str = "raise") -> None:
        """Continue from a saved state. See `ExtensionsManager.load_state_dict`."""
        self._manager.load_state_dict(to_load, changed=changed)


class _Attach(Extension):
    """Gives the handler the models once they are placed and wrapped, and saves what it learns."""

    phase = "first"
    reads_update = False

    def __init__(self, handler: Handler | FunctionStep) -> None:
        self._handler = handler

    def initialize(self, manager: Any) -> None:
        self._handler.attach(manager)

    def finalize(self, manager: Any) -> None:
        if isinstance(self._handler, Handler):
            self._handler.release()

    def state_dict(self) -> dict[str, Any]:
        return self._handler.state_dict()

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._handler.load_state_dict(to_load)
