"""How a batch goes into a model, and how the loss comes out."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.models import modules
from ppx_hooks.batches.structure import fields_of
from ppx_hooks.step.counting.terms import declare_count

TARGET_NAMES = ("target", "targets", "labels", "label", "y")


class Outputs(NamedTuple):
    """What the handler made of a batch. `manager.outputs` holds the latest."""

    output: Any
    target: Any
    loss: Tensor | None


def _target_name(fields: Mapping[Any, Any]) -> Any:
    return next((name for name in TARGET_NAMES if name in fields), None)


def target_of(batch: Any) -> Any:
    """Return the part of a batch that is named as a target, or the last of a tuple, or None."""
    fields = fields_of(batch)
    if fields is not None and (name := _target_name(fields)):
        return fields[name]
    return batch[-1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


class Computation(NamedTuple):
    """How the loss of a batch is computed.

    Attributes:
        compute: Gives a batch's `Outputs`, its loss, or a mapping of scalars.
        predict, score: With a `loss_fn`, the two halves of `compute`. The first gives a batch's
            output and target, and the second their `Outputs`.
        score_precisely: `score` without autocast.
        owners: What may hold state beside the models, such as a loss with a running centre.
        torch_loss: The `loss_fn`, if it is torch's own, whose count is known.
        replica: If the model is a DDP wrapper: that, and `compute` for the model inside it.
        optimizers: Those that `compute` steps, if it is a whole step function.
    """

    compute: Callable[[Any], Any]
    target_of: Callable[[Any], Any] = target_of
    predict: Any = None
    score: Any = None
    score_precisely: Any = None
    owners: Sequence[Any] = ()
    torch_loss: Any = None
    replica: tuple[Any, Callable[..., Any]] | None = None
    optimizers: Sequence[Optimizer] = ()


def split(batch: Any) -> tuple[Any, Any]:
    """Return a batch's inputs and its target."""
    if type(batch) in (list, tuple) and len(batch) == 2:
        return batch[0], batch[1]
    fields = fields_of(batch)
    if fields is not None and len(fields) > 1:
        name = _target_name(fields)
        if isinstance(batch, Mapping) and name is not None:
            inputs = {key: value for key, value in fields.items() if key != name}
            return (inputs if len(inputs) > 1 else next(iter(inputs.values()))), fields[name]
        if not isinstance(batch, Mapping):
            name = name or list(fields)[-1]
            batch = [*(value for key, value in fields.items() if key != name), fields[name]]
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]
    found = f"has the keys {list(fields)}" if fields else f"is a {type(batch).__name__}"
    raise TypeError(
        f"With a loss_fn, a batch is (inputs, target) or has a key among {TARGET_NAMES}, but this "
        f"one {found}. If the model computes its own loss, use Handler() without a loss_fn. If "
        "there is no target, let loss_fn take the output alone."
    )


def takes_target(loss_fn: Callable[..., Any]) -> bool:
    """Return whether a loss function takes a target beside the output."""
    function = modules.unwrap(loss_fn).forward if isinstance(loss_fn, nn.Module) else loss_fn
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # A built-in or scripted function may have no signature.
        pass
    return True


def caller(model: nn.Module, has_target: bool) -> Callable[[Any], Any]:
    """Return a function that gives `model` its inputs.

    A mapping becomes keywords and a tuple positional arguments, unless the model's ``forward``
    takes just one argument, which then gets the whole. `has_target` says that they are the inputs
    of ``(inputs, target)``, where a list of one is a batch of one sample.
    """
    parameters = list(inspect.signature(modules.unwrap(model).forward).parameters.values())
    takes_one = len(parameters) == 1 and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL
    only = parameters[0].name if takes_one else None

    def call(inputs: Any) -> Any:
        if type(inputs) in (list, tuple):
            wrapped = len(inputs) == 1 and not has_target and not isinstance(inputs[0], str)
            if only is None or wrapped:
                return model(*inputs)
        if isinstance(inputs, Mapping) and (only is None or list(inputs) == [only]):
            return model(**inputs)
        if only is None and (fields := fields_of(inputs)) is not None and len(parameters) > 1:
            by_name = fields.keys() <= {parameter.name for parameter in parameters}
            return model(**fields) if by_name else model(inputs)
        try:
            return model(inputs)
        except TypeError as error:
            raise TypeError(
                f"{error}\nThe model takes one argument, and was given the batch's inputs as a "
                f"{type(inputs).__name__}. If they hold more than it needs, such as an index, pick "
                "them out in a collate_fn or by overriding Handler.forward."
            ) from error

    return call


def logits_of(output: Any) -> Any:
    """Return the logits of an output that names them, as Hugging Face's do, else the output."""
    if type(output) is Tensor:
        return output
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def take_loss(result: Any, source: str) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the loss in what a model or a loss function gave, and its other named scalars.

    A count that comes with it, as ``(mean, count)`` or under "count", is declared on the loss.
    """
    loss, count, others = result, None, {}
    if type(result) is tuple and len(result) == 2 and _is_scalar(result[1]):
        loss, count = result
    elif not isinstance(result, Tensor):
        fields = fields_of(result) or {}
        loss, count = fields.get("loss", getattr(result, "loss", None)), fields.get("count")
        others = {
            key: value
            for key, value in fields.items()
            if key not in ("loss", "count")
            and (type(value) is float or getattr(value, "ndim", None) == 0)
        }
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"{source} returned a {type(result).__name__} with no loss. It must return a tensor, "
            "(mean, count), a 'loss' key or a .loss; a Hugging Face model needs 'labels' in the "
            "batch."
        )
    if loss.ndim:
        if loss.numel() != 1:
            raise ValueError(
                f"The loss must be a scalar, but {source} gave shape {tuple(loss.shape)}. Take its "
                "mean, or if this is the model's output, give Handler a loss_fn."
            )
        loss = loss.reshape(())
    if count is not None:
        if not _is_scalar(count) or (not isinstance(count, Tensor) and not count >= 0):
            raise ValueError(f"A count is one number, 0 or more, but {source} gave {count!r}.")
        if getattr(count, "requires_grad", False):
            raise ValueError(
                f"{source} returned two values, which are read as (mean, count), but the second "
                "has a gradient. Add it to the loss, or return a mapping with a 'loss' key."
            )
        declare_count(loss, count)
    return loss, others


def _is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0


def loss_in(result: Any) -> Any:
    """Return the loss in `Outputs` or in a mapping of scalars. Anything else is the loss itself."""
    if isinstance(result, Outputs):
        loss: Any = result.loss
    elif isinstance(result, Mapping):
        loss = result.get("loss")
    else:
        return result
    if type(loss) is tuple and isinstance(loss[0], Tensor):
        return take_loss(loss, "The step")[0]
    return loss
