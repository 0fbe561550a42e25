"""Split a model's layers among tensor peers: ranks that compute one batch together."""

import collections
import fnmatch
import functools
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.models import modules
from ppx_hooks.distributed import adapters
from ppx_hooks.distributed.topology import Ranks

TensorPlan = Mapping[str, Any] | Callable[[nn.Module, Any], Any]

_SUMMED = "replicated_with_grad_allreduce"
# The names that the plans of transformers use: (is column-wise, takes whole input, gives whole).
_STYLES = {
    "colwise": (True, True, False),
    "colwise_gather_output": (True, True, True),
    "colwise_rep": (True, True, True),
    "embedding_colwise": (True, True, True),
    "rowwise": (False, False, True),
    "rowwise_split_input": (False, True, True),
    "rowwise_rep": (False, True, True),
    "embedding_rowwise": (False, True, True),
}


class Split:
    """A plan of tensor parallelism. Without one, each model's own ``tp_plan`` is used."""

    def __init__(self, plan: TensorPlan | None) -> None:
        if not (plan is None or isinstance(plan, Mapping) or callable(plan)):
            raise TypeError(
                "plan must map the names of modules to styles, as in {'layers.*.up': 'colwise'}, "
                f"or be a function of the model and the tensor mesh, not {plan!r}."
            )
        for path, style in plan.items() if isinstance(plan, Mapping) else ():
            if isinstance(style, str):
                arguments.one_of(f"plan[{path!r}]", style, [*_STYLES, _SUMMED])
        self._plan = plan

    def check(self, models: Collection[nn.Module], is_needed: bool) -> None:
        """Refuse a plan that names what no model has, and the lack of one that `is_needed`."""
        plain = list(map(modules.unwrap, models))
        for path in self._plan if isinstance(self._plan, Mapping) else ():
            if not any(_matches(model, path) for model in plain):
                raise ValueError(
                    f"The plan names {path!r}, and no model has such a module. A name is as in "
                    "named_modules(), with * for any one part."
                )
        if is_needed and not any(map(self._plan_of, plain)):
            raise ValueError(
                "The mesh has a tensor axis, but nothing says how to split the model. Give a plan, "
                "such as plan={'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}."
            )

    def _plan_of(self, model: nn.Module) -> Any:
        if self._plan is not None:
            return self._plan
        # A wrapper, such as PEFT's, may pass on the attribute of a model that lies deeper.
        for path, part in model.named_modules():
            if hasattr(type(part), "tp_plan") or "tp_plan" in vars(part):
                declared: Any = part.tp_plan or {}
                return {f"{path}.{key}".lstrip("."): style for key, style in declared.items()}
        return {}

    def apply(self, model: nn.Module, mesh: Any) -> None:
        """Split the layers of `model` over a mesh of one axis."""
        names = collections.defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        plan = self._plan_of(model)
        if callable(plan):
            plan(model, mesh)
        else:
            for path, style in plan.items():
                for name, module in _matches(model, path):
                    _apply(name, module, style, mesh)
        for before, tied in names.items():
            # Some of torch's styles thaw what they split, and all untie it.
            model.get_parameter(tied[0]).requires_grad_(before.requires_grad)
            _tie(model, tied)


def _matches(model: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    wanted = path.split(".")
    return [
        (name, module)
        for name, module in model.named_modules()
        if len(parts := name.split(".")) == len(wanted)
        and all(map(fnmatch.fnmatchcase, parts, wanted))
    ]


def _apply(name: str, module: nn.Module, style: Any, mesh: Any) -> None:
    from torch.distributed.tensor import Replicate, Shard, parallel

    if style == _SUMMED:
        module.register_forward_pre_hook(_GradientSum(mesh.get_group()))
        return
    if isinstance(style, str):
        known = arguments.one_of(f"The style of {name!r}", style, [*_STYLES, _SUMMED])
        by_columns, takes_whole, gives_whole = _STYLES[known]
        style = (parallel.ColwiseParallel if by_columns else parallel.RowwiseParallel)(
            input_layouts=Replicate() if takes_whole else Shard(-1),
            output_layouts=Replicate() if gives_whole else Shard(-1),
        )
    parts = [module]
    if isinstance(style, parallel.ColwiseParallel | parallel.RowwiseParallel):
        parts = adapters.parts_to_split(name, module, isinstance(style, parallel.ColwiseParallel))
    for part in parts:
        _split(name, part, style, mesh)


def _split(name: str, module: nn.Module, style: Any, mesh: Any) -> None:
    from torch.distributed.tensor import parallel

    if isinstance(style, parallel.RowwiseParallel) and isinstance(module, nn.Linear):
        # torch takes the ranks' inputs to be of one size, and they would wait for each other.
        if module.in_features % mesh.size():
            raise ValueError(
                f"{name} has {module.in_features} input features, which {mesh.size()} ranks cannot "
                "share evenly. Choose another size for the tensor axis, or for the layer."
            )
    try:
        parallel.parallelize_module(module, mesh, style)
    except NotImplementedError as error:
        raise TypeError(
            f"The plan cannot split {name}, a {type(module).__name__}: {error}"
        ) from None


def _tie(model: nn.Module, names: list[str]) -> None:
    first = model.get_parameter(names[0])
    for name in names[1:]:
        if getattr(model.get_parameter(name), "placements", None) != getattr(
            first, "placements", None
        ):
            raise ValueError(
                f"{names[0]} and {name} are one tensor, and the plan splits them in different "
                "ways. Leave both out, or give an embedding 'embedding_rowwise' and the layer "
                "that is tied to it 'colwise_gather_output'."
            )
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, first)


class _GradientSum:
    """Sums over the peers the gradients of a module that each of them gives a part of the input."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._hooked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __call__(self, module: nn.Module, _: Any) -> None:
        for parameter in module.parameters():  # FSDP has other parameters during a pass.
            if parameter.requires_grad and id(parameter) not in self._hooked:
                self._hooked[id(parameter)] = parameter
                parameter.register_hook(self._sum)

    def _sum(self, gradient: Tensor) -> Tensor:
        dist.all_reduce(total := gradient.clone(), group=self._group)
        return total


def compare_peers(models: Mapping[str, nn.Module], optimizer: Optimizer, ranks: Ranks) -> Any:
    """Before steps 1, 2, 4 and so on, check that peers agree on the gradients of what is not split.

    They do not if a layer outside the plan gets split inputs, and would then drift apart.

    Returns:
        The hook on the optimizer.
    """
    trained, steps = set(modules.parameters_of(optimizer)), [0]
    replicated = {
        f"{key} of model {name!r}": parameter
        for name, model in models.items()
        for key, parameter in modules.unwrap(model).named_parameters()
        if parameter in trained and modules.is_sharded(parameter)
        if "tensor" not in (parameter.device_mesh.mesh_dim_names or ())  # type: ignore[attr-defined]
    }

    def before_step(*_: Any) -> None:
        steps[0] += 1
        if steps[0].bit_count() == 1:
            sums = {name: _sums(p.grad) for name, p in replicated.items() if p.grad is not None}
            first = ranks.peers.from_main("the peers' gradients", sums)
            ranks.on_each(
                "comparing the peers' gradients", functools.partial(_compare, first, sums)
            )

    return optimizer.register_step_pre_hook(before_step)


def _sums(gradient: Tensor) -> list[float]:
    values = modules.local_part(gradient).flatten()
    precise = torch.promote_types(values.dtype, torch.float32)
    sums = (part.sum(dtype=precise).real for part in (values, values[::2], values[::3]))
    return torch.stack([torch.linalg.vector_norm(values, dtype=precise), *sums]).tolist()


def _compare(first: dict[str, list[float]], own: dict[str, list[float]]) -> None:
    noise = 1e-4 * max((sums[0] for sums in own.values()), default=0)
    # The layer that is nearest to the loss is the cause, if there are several.
    for name in reversed([name for name in own if name in first]):
        distance = max(abs(a - b) for a, b in zip(first[name], own[name], strict=True))
        if distance > 0.05 * own[name][0] + noise:
            raise RuntimeError(
                f"Tensor peers have different gradients for {name}, which the plan does not split. "
                "If that layer gets split inputs, as a norm of each head does, give it "
                f"{_SUMMED!r} in the plan. Otherwise, see that a 'rowwise' layer follows each "
                "'colwise' one, and that the peers draw the same random numbers."
            )
