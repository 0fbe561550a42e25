"""The ranks as a grid, along whose axes a model is replicated, sharded and split."""

import contextlib
import datetime
import functools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.models import modules
from ppx_hooks._support.models.optimizers import load_optimizer
from ppx_hooks.distributed import export, launch, wrapping
from ppx_hooks.distributed.topology import Ranks


class Sizes(NamedTuple):
    """The ranks along each axis. The last varies fastest, since its ranks talk the most."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1


AXES = Sizes._fields
_THE_REST = -1


def checked(mesh: Any, strategy: str) -> dict[str, int]:
    """Return the size of each axis that `mesh` names, with -1 for the one that takes the rest."""
    if _is_device_mesh(mesh):
        names = mesh.mesh_dim_names or ()
        if names != tuple(axis for axis in AXES if axis in names) or not names:
            # Such a mesh means what it does to fully_shard.
            if mesh.ndim > 2 or "tensor" in names:
                raise ValueError(f"Name the axes of the DeviceMesh from {AXES}, in that order.")
            names = AXES[2 - mesh.ndim : 2]
        if "tensor" in names and mesh.mesh.flatten().tolist() != list(range(mesh.size())):
            raise ValueError("A DeviceMesh with a tensor axis must hold the ranks in their order.")
        return dict(zip(names, mesh.shape, strict=True))
    if not isinstance(mesh, Mapping | None):
        raise TypeError(f"mesh must be like {{'shard': 4, 'tensor': 2}}, not {mesh!r}.")
    sizes = {
        arguments.one_of("An axis of the mesh", axis, AXES): (
            _THE_REST if size == _THE_REST else arguments.whole(f"mesh[{axis!r}]", size)
        )
        for axis, size in (mesh or {}).items()
    }
    if list(sizes.values()).count(_THE_REST) > 1:
        raise ValueError(f"Only one axis of the mesh can take the rest with -1, not as in {sizes}.")
    if _THE_REST not in sizes.values():
        sizes.setdefault("shard" if strategy == "fsdp" else "replicate", _THE_REST)
    return sizes


def _is_device_mesh(mesh: Any) -> bool:
    return isinstance(mesh, torch.distributed.DeviceMesh)


def may_shard(mesh: Any, sizes: Mapping[str, int]) -> bool:
    """Return whether a mesh is one for FSDP. That does not depend on the number of ranks."""
    return _is_device_mesh(mesh) or not sizes.keys().isdisjoint(("shard", "tensor"))


def mixed_precision(dtype: Any, is_sharded: bool, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of ``fully_shard`` or DDP for computing in `dtype`."""
    if not (is_sharded or isinstance(dtype, str | torch.dtype)):
        return {"mixed_precision": dtype}  # DDP has an option of this name.
    if str(dtype).lower().removeprefix("torch.") not in ("bf16", "bfloat16"):
        raise ValueError(f"mixed_precision must be 'bf16', not {dtype!r}. Or give an mp_policy.")
    if not is_sharded:
        raise ValueError("mixed_precision is FSDP's. For DDP, give the Handler precision='bf16'.")
    if "mp_policy" in options:
        raise ValueError("Give mixed_precision or mp_policy, not both.")
    return {"mp_policy": "bf16"}  # `shard` makes the policies, which differ among the units.


def offloads(options: Mapping[str, Any]) -> bool:
    """Return whether these options of ``fully_shard`` keep the shards on the host."""
    if "offload_policy" not in options:
        return False
    from torch.distributed.fsdp import CPUOffloadPolicy

    return isinstance(options["offload_policy"], CPUOffloadPolicy)


def fitted(sizes: Mapping[str, int], world: int) -> Sizes:
    """Return the sizes that `checked` gave, for a number of ranks."""
    stated = {axis: size for axis, size in sizes.items() if size != _THE_REST}
    rest, left = divmod(world, product := math.prod(stated.values()))
    if left or (rest > 1 and len(stated) == len(sizes)):
        raise ValueError(
            f"The mesh {stated} is for {product} ranks, and the run has {world}. Start as many, "
            "or give one axis the size -1 to have it take the rest."
        )
    return Sizes(**(dict.fromkeys(sizes, rest) | stated))


def ranks_of(sizes: Sizes, timeout: datetime.timedelta, shard: Any) -> Ranks:
    """Return the ranks of a run with their groups, whose messages go over the host."""
    everyone = launch.host_group(timeout)
    if sizes.tensor == 1:
        return Ranks(everyone, shard)
    grid = torch.arange(math.prod(sizes), device="cpu").view(-1, sizes.tensor)

    def own(rows: torch.Tensor) -> Any:
        if rows.shape[1] == 1:
            return None
        # Every rank takes part in making every group.
        groups = {tuple(row): launch.host_group(ranks=row) for row in rows.tolist()}
        return next(group for row, group in groups.items() if everyone.rank() in row)

    peers = Ranks(own(grid))
    return Ranks(everyone, shard, Ranks(own(grid.T), shard, peers=peers), peers)


_DATA_GROUPS: "weakref.WeakKeyDictionary[nn.Module, Ranks]" = weakref.WeakKeyDictionary()


def note_data_group(model: nn.Module, ranks: Ranks) -> None:
    """Remember which ranks give a sharded model different batches, for its use outside the run."""
    _DATA_GROUPS.update(dict.fromkeys(modules.sharded_units([model]), ranks))


def data_group_of(models: Iterable[nn.Module]) -> Ranks | None:
    """Return what `note_data_group` was told for any of the models."""
    return next(filter(None, map(_DATA_GROUPS.get, modules.sharded_units(models))), None)


_MESHES: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def device_meshes(
    sizes: Sizes, kind: str, timeout: datetime.timedelta, given: Any
) -> tuple[Any, Any]:
    """Return torch's meshes for FSDP and for the tensor axis, if any. All ranks call it."""
    if _is_device_mesh(given) and sizes.tensor == 1 and given.ndim < 3 and sizes.shard > 1:
        return given, None
    # FSDP needs an axis to shard over, though one of a single rank will do.
    axes = {axis: n for axis, n in sizes._asdict().items() if n > 1 or axis == "shard"}
    made, key = _MESHES.setdefault(torch.distributed.group.WORLD, {}), (kind, sizes, timeout)
    if key not in made:  # Its groups hold memory until the end, so a script's runs share it.
        made[key] = _new_mesh(kind, axes, timeout)
    data = made[key][tuple(axis for axis in axes if axis != "tensor")]
    return data, made[key]["tensor"] if sizes.tensor > 1 else None


def _new_mesh(kind: str, axes: dict[str, int], timeout: datetime.timedelta) -> Any:
    """Make a mesh whose groups have `timeout`, which ``init_device_mesh`` does not take."""
    dist = torch.distributed
    grid = torch.arange(math.prod(axes.values()), device="cpu").view(*axes.values())
    groups: list[Any] = []
    for number, size in enumerate(grid.shape):
        rows = grid.movedim(number, -1).reshape(-1, size).tolist()
        if len(rows) == 1:
            groups.append(dist.group.WORLD)
        else:
            groups.append(dist.new_subgroups_by_enumeration(rows, timeout)[0])
    return dist.DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=tuple(axes))


def _units_to_shard(model: nn.Module, classes: Any) -> list[nn.Module]:
    """List the units. By default no expert is one, since all ranks must run every unit."""
    lists = (part for name, part in model.named_modules() if name.endswith("experts"))
    experts = {expert for part in lists if classes is None for expert in part.modules()}
    return [unit for unit in wrapping.units_of(model, classes) if unit not in experts]


def shard(model: nn.Module, mesh: Any, units: Any, options: Mapping[str, Any]) -> None:
    """Shard a model in place with FSDP.

    Every parameter becomes a DTensor, also where only the tensor axis has several ranks, because
    an optimizer's fast paths cannot mix those with other tensors.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    inner = outer = dict(options)
    norms: list[nn.Module] = []
    if options.get("mp_policy") == "bf16":
        policy = functools.partial(MixedPrecisionPolicy, torch.bfloat16, torch.float32)
        inner = inner | {"mp_policy": policy()}
        # A loss needs its inputs in float32.
        outer = outer | {"mp_policy": policy(output_dtype=torch.float32)}
        # The weights of a norm must have the type of its running statistics.
        norms = [part for part in model.modules() if getattr(part, "track_running_stats", False)]
    for norm in norms:
        fully_shard(norm, mesh=mesh, **{**options, "mp_policy": MixedPrecisionPolicy()})
    for unit in reversed(_units_to_shard(model, units)):  # The innermost first.
        if unit not in norms:
            fully_shard(unit, mesh=mesh, **inner)
    fully_shard(model, mesh=mesh, **outer)
    export.gather_for_save_pretrained(model)


@contextlib.contextmanager
def optimizers_following(model: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """After a block that replaces a model's parameters, point the optimizers at the new ones."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    states = {optimizer: optimizer.state_dict() for optimizer in optimizers}
    yield
    for optimizer, state in states.items():
        optimizer.state.clear()
        for group in optimizer.param_groups:
            group["params"][:] = [
                model.get_parameter(names[p]) if p in names else p for p in group["params"]
            ]
        if state["state"] and not any(p.is_meta for p in modules.parameters_of(optimizer)):
            load_optimizer(optimizer, state)
