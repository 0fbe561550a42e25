"""ppe's `create_trainer` and `create_evaluator`. ppe itself builds the handler from the options."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from pytorch_pfn_extras import engine as ppe
from pytorch_pfn_extras.training.triggers import EarlyStoppingTrigger
from pytorch_pfn_extras.writing import Writer
from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe import state_objects_of
from ppx_hooks._support.models import modules
from ppx_hooks.engine.evaluator import PpeEvaluator
from ppx_hooks.engine.spans import Spans
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.manager.limits import Limits
from ppx_hooks.trainer import Trainer
from ppx_hooks.triggers import TriggerLike


def create_trainer(
    models: nn.Module | Mapping[str, nn.Module],
    optimizers: Optimizer | Mapping[str, Optimizer],
    max_epochs: float | None = None,
    *,
    extensions: Iterable[Any] | None = None,
    out_dir: str | os.PathLike[str] = "result",
    stop_trigger: TriggerLike | None = None,
    writer: Writer | None = None,
    evaluator: Any = None,
    device: torch.device | str = "cpu",
    logic: Any = None,
    transform_model: Callable[[str, nn.Module], nn.Module] = modules.without_parallel,
    handler_class: Any = None,
    options: Mapping[str, Any] | None = None,
    runtime_options: Mapping[str, Any] | None = None,
    profile: torch.profiler.profile | None = None,
    enable_profile: bool = False,
    enable_trace: bool = False,
    max_iterations: int | None = None,
    state_objects: Mapping[str, Any] | None = None,
) -> Trainer:
    """Return a `Trainer` that runs ppe's handler, logic and runtime::

        trainer = create_trainer(ppe.to(model, "cpu"), optimizer, 5)
        trainer.extend(extensions.Checkpoint())
        trainer.run(loader)

    Args:
        max_epochs: A limit, unless `stop_trigger` states a length: then that replaces it.
        device, logic, handler_class, options, runtime_options: What ppe makes the handler of.
            Whatever has a ``state_dict`` among the options is saved with the run.
        enable_profile, enable_trace: Record each step and each extension with ppe's profiler.

    The other arguments are those of `Trainer`.
    """
    models = _named(models)
    built: Any = ppe.create_trainer(
        models,
        optimizers,
        0,
        device=device,
        logic=logic,
        handler_class=handler_class,
        options=dict(options or {}),
        runtime_options=runtime_options,
    )
    saved = {**state_objects_of(built), **(state_objects or {})}
    limits: dict[str, Any] = {"max_epochs": max_epochs, "max_iterations": max_iterations}
    if isinstance(stop_trigger, EarlyStoppingTrigger):
        # As a limit too, so that raising it continues the run.
        length, unit = stop_trigger.get_training_length()
        limits["max_epochs"] = length if unit == "epoch" else None
        if unit == "iteration":
            limits["max_iterations"] = min(length, max_iterations or length)
    elif stop_trigger is not None and Limits(None, None, stop_trigger).trigger is None:
        limits["max_epochs"] = None  # ppe demands the argument and ignores it, so it is a dummy.
    trainer = Trainer(
        built.handler,
        models=models,
        optimizers=optimizers,
        evaluator=evaluator,
        stop_trigger=stop_trigger,
        out_dir=out_dir,
        extensions=extensions,
        state_objects=saved,
        profile=profile,
        writer=writer,
        transform_model=transform_model,
        **limits,
    )
    if enable_profile or enable_trace or profile is not None:
        trainer.extend(Spans(enable_profile or profile is not None, enable_trace, device))
    return trainer


def create_evaluator(
    models: nn.Module | Mapping[str, nn.Module],
    *,
    progress_bar: bool = False,
    device: torch.device | str = "cpu",
    metrics: Sequence[Callable[[Any, Any], Mapping[str, Any]]] | None = None,
    logic: Any = None,
    handler_class: Any = None,
    options: Mapping[str, Any] | None = None,
    runtime_options: Mapping[str, Any] | None = None,
    profile: torch.profiler.profile | None = None,
    distributed: bool = False,
) -> Evaluator:
    """Return an `Evaluator` that runs ppe's handler, logic and runtime, and keeps ppe's keys.

    Args:
        progress_bar: Whether to show a bar during each evaluation.
        metrics: Functions ``(batch, outputs)`` whose mappings are added to the outputs. Those
            named in ``options["eval_report_keys"]`` are reported as ``val/<key>``.
        device, logic, handler_class, options, runtime_options: What ppe makes the handler of.
        profile: A ``torch.profiler.profile``, which is entered, and stepped each batch.
        distributed: Join the means of all processes, for a script that divides its own data.
    """
    if metrics is not None and (
        not isinstance(metrics, Sequence) or not all(map(callable, metrics))
    ):
        raise TypeError(
            f"metrics must be a list of functions (batch, outputs), not {metrics!r}. "
            "For a mapping of names to metrics, use ppx_hooks.Evaluator."
        )
    return PpeEvaluator(
        ppe.create_evaluator(
            _named(models),
            progress_bar=progress_bar,
            device=device,
            metrics=metrics,  # type: ignore[arg-type]
            logic=logic,
            handler_class=handler_class,
            options=dict(options or {}),
            runtime_options=runtime_options,
            profile=profile,
            distributed=distributed,
        )
    )


def _named(models: nn.Module | Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    return arguments.named("models", models, "named_modules", "a torch.nn.Module")
