"""Handler: one update from a batch, or from a window of micro-batches."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pytorch_pfn_extras.reporting import report
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks import arguments, forward, gradients, modules
from ppx_hooks.data.batches import batch_size
from ppx_hooks.forward import Outputs
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.metrics import logits_of
from ppx_hooks.summaries import Summary, weigh

Step = Callable[[ExtensionsManager, Any], Mapping[str, Any] | None]
_NOTHING = contextlib.nullcontext()
_ALIASES = {"32": "fp32", "float32": "fp32", "bfloat16": "bf16", "16": "fp16", "float16": "fp16"}


class Handler:
    """Turns batches into updates, and into losses for an Evaluator.

    Args:
        loss_fn: ``loss_fn(output, target)``, for batches of ``(inputs, target)``. Without it, the
            model takes the batch and returns the loss: a tensor, a "loss" key or a ``.loss``.
        accumulate: The batches in one update. Its gradient is that of the joined batch.
        clip_norm: The largest gradient norm. The norm is reported as ``train/grad_norm``.
        precision: "fp32", "bf16", or "fp16", which adds a gradient scaler.
        count: ``count(batch)``, the items that the loss is a mean over. Default: the batch size.
        step: ``step(manager, batch)``, which makes the whole update with `update`, or with
            `autocast`, `backward` and `step`. It may return scalars to report.

    To change one part, override `forward`, `backward`, `step`, `train_step` or `eval_step`.
    """

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        precision: str = "fp32",
        count: Callable[[Any], Any] | None = None,
        step: Step | None = None,
    ) -> None:
        for name, function in (("loss_fn", loss_fn), ("count", count), ("step", step)):
            if isinstance(function, type) or not (function is None or callable(function)):
                raise TypeError(
                    f"{name} must be a function or a callable object, not {function!r}."
                )
        self.loss_fn, self._count, self._step_function = loss_fn, count, step
        self.accumulate = arguments.whole("accumulate", accumulate)
        self.clip_norm = (
            None if clip_norm is None else float(arguments.exact("clip_norm", clip_norm))
        )
        precision = str(precision).lower().removeprefix("torch.").removesuffix("-mixed")
        precision = _ALIASES.get(precision, precision)
        self.precision = arguments.one_of("precision", precision, gradients.PRECISIONS)
        self._from_torch = getattr(loss_fn, "__module__", "").startswith("torch.")
        self._dtype = gradients.PRECISIONS[precision]
        self._manager: ExtensionsManager | None = None
        self._callers: dict[nn.Module, Callable[[Any], Any]] = {}
        self._batches: Sequence[Any] = ()
        self._shares: gradients.Shares | None = None
        self._optimizers: list[Optimizer] = []
        self._closures: set[Optimizer] = set()
        self._unscaled = False
        self.device = torch.device("cpu")

    # The parts to override.

    def forward(self, model: nn.Module, batch: Any) -> Outputs:
        """Run the model on one batch. Other scalars that come with the loss are reported."""
        call = self._callers.get(model) or self._callers.setdefault(model, forward.caller(model))
        if self.loss_fn is None:
            output = result = call(batch)
            target = forward.target_of(batch)
        else:
            inputs, target = forward.split(batch)
            output = call(inputs)
            result = self.loss_fn(logits_of(output) if self._from_torch else output, target)
        if type(result) is Tensor and not result.ndim:
            return Outputs(output, target, result)
        loss, others = forward.take_loss(result, "The model" if self.loss_fn is None else "loss_fn")
        prefix = "train/" if torch.is_grad_enabled() else ""  # An evaluator adds its own.
        report({prefix + key: value for key, value in others.items()})
        return Outputs(output, target, loss)

    def count(self, batch: Any) -> float:
        """Return the number of items that the batch's loss is a mean over."""
        if self._count is not None:
            return float(self._count(batch))
        # Inputs may put time first, but a target does not.
        if type(batch) in (list, tuple) and len(batch) == 2:
            target = batch[1]
            if isinstance(target, Tensor) and target.ndim:
                return target.shape[0]
        return batch_size(batch)

    def train_step(self, manager: ExtensionsManager, batch: Any) -> Mapping[str, Any] | None:
        """Make one update, and return the scalars to report as ``train/<key>``."""
        if self._step_function is not None:
            return self._step_function(manager, batch)
        return {"loss": self.update(self._optimizers, self._loss)}

    def _loss(self, batch: Any) -> Any:
        outputs = self.manager.outputs = self.forward(self._model, batch)
        return outputs.loss

    def eval_step(self, models: Mapping[str, nn.Module], batch: Any) -> Outputs:
        """Run one batch of an evaluation."""
        if self._dtype is None:
            return self.forward(_main(models), batch)
        with self.autocast():
            return self.forward(_main(models), batch)

    # What a step function calls.

    def update(
        self, optimizers: Optimizer | str | Sequence[Optimizer | str], loss_of: Callable[[Any], Any]
    ) -> Tensor:
        """Make a whole update of one or more optimizers, and return its mean loss.

        It zeroes their gradients, calls ``loss_of(batch)`` under autocast for each micro-batch
        of this iteration, runs the backward passes, clips and steps.
        """
        chosen = self._optimizers if optimizers is self._optimizers else self._resolve(optimizers)
        if self._closures and not self._closures.isdisjoint(chosen):
            return self._step_with_closure(chosen, loss_of)
        loss = self._gradients(chosen, loss_of)
        self.step(chosen)
        return loss

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward pass in this handler's precision."""
        return _NOTHING if self._dtype is None else torch.autocast(self.device.type, self._dtype)

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, with the loss scaled if the precision needs it."""
        if self.precision == "fp16":
            loss = self._scaler.scale(loss)
        loss.backward()

    def step(self, optimizers: Optimizer | str | Sequence[Optimizer | str]) -> None:
        """Unscale, clip and step. In fp16, an overflow skips the step: see `manager.skipped`."""
        chosen = self._optimizers if optimizers is self._optimizers else self._resolve(optimizers)
        if self.precision != "fp16":
            if self.clip_norm is not None:
                self._clip(chosen)
            for optimizer in chosen:
                optimizer.step()
            return
        self._unscaled = True
        if not gradients.unscale(self._scaler, chosen):
            self.manager.skipped = {*self.manager.skipped, *chosen}
            return
        if self.clip_norm is not None:
            self._clip(chosen)
        for optimizer in chosen:
            self._scaler.step(optimizer)

    # What a loop calls.

    @property
    def manager(self) -> ExtensionsManager:
        """The manager that this handler trains for."""
        if self._manager is None:
            raise RuntimeError(
                "This Handler belongs to no run. Give it to the Trainer; with a step function, "
                "as Handler(step=function)."
            )
        return self._manager

    def check(self, manager: ExtensionsManager) -> None:
        """Refuse models and optimizers that the default `train_step` would get wrong."""
        if self._step_function is not None or type(self).train_step is not Handler.train_step:
            return
        if not manager.optimizers:
            raise ValueError("There is no optimizer to step. Give the Trainer one.")
        trained = [_main(manager.raw_models)]
        if type(self).forward is not Handler.forward:
            trained = list(manager.raw_models.values())
        trained += [self.loss_fn] if isinstance(self.loss_fn, nn.Module) else []
        seen: set[Tensor] = set()
        for name, optimizer in manager.optimizers.items():
            own = modules.parameters_of(optimizer)
            if not any(modules.trains(optimizer, m) for m in trained) or not seen.isdisjoint(own):
                raise ValueError(
                    f"The Handler would never step optimizer {name!r} on parameters of its own: it "
                    "trains the main model, once a batch. Build the optimizer from that model's "
                    "parameters, or write a step function."
                )
            seen.update(own)
        if isinstance(self.loss_fn, nn.Module) and not seen.isdisjoint(self.loss_fn.parameters()):
            if not any(model is self.loss_fn for model in manager.raw_models.values()):
                manager.raw_models = {
                    "main": trained[0],
                    **manager.raw_models,
                    "loss": self.loss_fn,
                }

    def attach(self, manager: ExtensionsManager) -> None:
        """Join a run whose models are on their device, before its checkpoint is restored."""
        self._manager = manager
        self.place(manager.device)
        self._optimizers = list(manager.optimizers.values())
        self._closures = {o for o in self._optimizers if _needs_closure(o)}
        if "main" in manager.raw_models or len(manager.raw_models) == 1:
            self._model = _main(manager.raw_models)
        if self.precision == "fp16":
            if self._closures:
                raise ValueError("An optimizer that needs a closure cannot use fp16. Use bf16.")
            self._scaler = manager.scalers.setdefault(
                "main", torch.amp.GradScaler(self.device.type)
            )

    def place(self, device: torch.device) -> None:
        """Note the device of the models, and move the loss function there."""
        self.device = device
        if isinstance(self.loss_fn, nn.Module):
            self.loss_fn.to(device)

    def run(self, batches: Sequence[Any], counts: list[float]) -> None:
        """Make one iteration's update from its micro-batches, which are on the device."""
        manager = self.manager
        self._batches, manager.count = batches, sum(counts)
        simple = len(batches) == 1 and manager.ranks.size == 1 and counts[0]
        self._shares = None if simple else gradients.Shares(counts, manager.ranks)
        self._updated = False
        manager.skipped = ()
        if (values := self.train_step(manager, batches[-1])) is not None:
            report_step(manager, values)
        if len(batches) > 1 and not self._updated:
            raise RuntimeError(
                "With accumulate, a step function must call handler.update(optimizer, loss_of): "
                "its own batch is only the last of the micro-batches."
            )
        if self._unscaled:
            self._scaler.update()
            self._unscaled = False

    def _resolve(self, optimizers: Any) -> list[Optimizer]:
        known = self.manager.optimizers
        return [
            known[arguments.one_of("An optimizer's name", o, known)] if isinstance(o, str) else o
            for o in (optimizers if isinstance(optimizers, list | tuple) else [optimizers])
        ]

    def _clip(self, optimizers: list[Optimizer]) -> None:
        assert self.clip_norm is not None
        manager, key = self.manager, "train/grad_norm"
        if len(optimizers) < len(manager.optimizers):
            key += "/" + "+".join(n for n, o in manager.optimizers.items() if o in optimizers)
        manager.observation[key] = gradients.clip(optimizers, self.clip_norm)

    def _gradients(self, optimizers: list[Optimizer], loss_of: Callable[[Any], Any]) -> Tensor:
        for optimizer in optimizers:
            optimizer.zero_grad()
        self._updated = True
        if self._shares is not None:
            return self._accumulate(optimizers, loss_of, self._shares)
        loss = self._checked_loss(loss_of, self._batches[0])
        self.backward(loss)
        return loss.detach()

    def _checked_loss(self, loss_of: Callable[[Any], Any], batch: Any) -> Tensor:
        if self._dtype is None:
            loss = loss_of(batch)
        else:
            with self.autocast():
                loss = loss_of(batch)
        if type(loss) is Tensor and not loss.ndim:
            return loss
        return forward.take_loss(loss, "The loss function")[0]

    def _accumulate(
        self, optimizers: list[Optimizer], loss_of: Callable[[Any], Any], shares: gradients.Shares
    ) -> Tensor:
        manager, last = self.manager, len(self._batches) - 1
        alone = manager.ranks.size == 1
        always_local, local_until_last = self._local_models(optimizers)
        outer, reports = manager.reporter.observation, Summary()
        mean: Any = None
        for index, (batch, count) in enumerate(zip(self._batches, shares.counts, strict=True)):
            if alone and not count:
                continue  # Its loss is a mean over nothing.
            # Ranks exchange gradients once, in the last backward pass.
            local = local_until_last if index < last else always_local
            with gradients.unsynchronised(local) if local else _NOTHING:
                inner = manager.reporter.observation = {} if last else outer
                loss = self._checked_loss(loss_of, batch)
                manager.reporter.observation = outer
                if last:
                    reports.add(weigh(inner, {}, count))
                if count:
                    divisor = shares.divisor(index)
                    self.backward(loss if divisor == 1 else loss / divisor)
                    part = (
                        loss.detach().float() * (count / sum(shares.counts))
                        if last
                        else loss.detach()
                    )
                    mean = part if mean is None else mean + part
                else:
                    self.backward(gradients.nothing(loss, optimizers))
        outer.update({key: value for key, (value, _) in reports.pairs().items()})
        return torch.zeros((), device=self.device) if mean is None else mean

    def _local_models(self, optimizers: list[Optimizer]) -> tuple[list[Any], list[Any]]:
        """Return the models that keep their gradients in the last micro-batch, and before it."""
        models = list(self.manager.raw_models.values())
        if len(models) == 1:
            return [], models
        trained = [m for m in models if any(modules.trains(o, m) for o in optimizers)]
        # FSDP would keep a bystander's unsent gradients where zero_grad cannot reach them.
        bystanders = [m for m in models if m not in trained and isinstance(m, modules.PARALLEL)]
        return bystanders, trained + bystanders

    def _step_with_closure(
        self, optimizers: list[Optimizer], loss_of: Callable[[Any], Any]
    ) -> Tensor:
        if len(optimizers) > 1:
            raise ValueError("An optimizer that needs a closure must be stepped on its own.")
        ranks, losses = self.manager.ranks, []

        def closure() -> Any:
            losses.append(self._gradients(optimizers, loss_of))
            if self.clip_norm is not None:
                self._clip(optimizers)
            if ranks.size == 1:
                return losses[-1]
            # A line search must see one loss on all ranks.
            assert self._shares is not None
            count = sum(self._shares.counts)
            sums = ranks.exchange("a closure's loss", (float(losses[-1]) * count, count))
            return torch.tensor(sum(s for s, _ in sums) / sum(n for _, n in sums))

        optimizers[0].step(closure)
        return losses[0]


def _main(models: Mapping[str, nn.Module]) -> nn.Module:
    if "main" in models:
        return models["main"]
    if len(models) == 1:
        return next(iter(models.values()))
    raise ValueError(
        f"The Handler runs one model, but there are {list(models)}. Name one of them 'main', "
        "or write a step function."
    )


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def report_step(manager: ExtensionsManager, values: Any) -> None:
    """Report what a step function returned, as ``train/<key>``."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(
            f"The step function returned a {type(values).__name__}. It must return None or a "
            "mapping of scalars, such as {'loss': loss}."
        )
    observation = manager.observation
    for key, value in values.items():
        detach = isinstance(value, Tensor) and value.requires_grad
        observation[f"train/{key}"] = value.detach() if detach else value


@functools.singledispatch
def as_handler(handler: Any) -> Any:
    """Return what a Trainer or an Evaluator runs for `handler`. Adapters register their types."""
    if isinstance(handler, type) or not (isinstance(handler, Handler) or callable(handler)):
        raise TypeError(
            f"The handler must be a Handler or a function step(manager, batch), not {handler!r}."
        )
    if isinstance(handler, nn.Module) or getattr(handler, "__module__", "").startswith("torch."):
        raise TypeError(f"{handler!r} is no handler. For a loss function, give Handler(loss_fn).")
    return handler
