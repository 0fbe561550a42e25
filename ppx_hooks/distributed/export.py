"""Let a sharded model of Hugging Face write its usual folder."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ppx_hooks._support.models import modules
from ppx_hooks.distributed import wrapping
from ppx_hooks.distributed.topology import everyone


def gather_for_save_pretrained(model: nn.Module) -> None:
    """Have the ``save_pretrained`` of a model, or of its parts, write whole weights on rank 0."""
    for part in model.modules():
        own: Any = getattr(type(part), "save_pretrained", None)
        if own is not None and any(map(modules.is_sharded, part.parameters())):
            vars(part)["save_pretrained"] = functools.partial(_save, own, part)


def _save(method: Callable[..., Any], model: nn.Module, /, *args: Any, **options: Any) -> None:
    save = functools.partial(method, model, *args, **options)
    modules.reshard([model])
    is_gathered = not any(map(modules.is_sharded, model.parameters()))  # By a model around it.
    has_own_way = options.get("state_dict") is not None or options.get("distributed_checkpoint")
    if is_gathered or has_own_way:
        save()
        return
    ranks = everyone()
    ranks.tally("save_pretrained, which all ranks must call for a sharded model").result()
    whole: dict[Tensor, nn.Parameter] = {}
    for shard in filter(modules.is_sharded, model.parameters()):
        gathered = modules.joined(shard.detach())
        if ranks.is_main:
            whole[shard] = nn.Parameter(gathered.cpu(), shard.requires_grad)
    slots = wrapping.parameter_slots(model)
    with wrapping.swapped((part, name, whole[p]) for part, name, p in slots if p in whole):
        ranks.on_main("save_pretrained", save)
