"""Let a sharded model of Hugging Face write its usual folder."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ppx_hooks._support.models import modules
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
    if (
        is_gathered
        or options.get("state_dict") is not None
        or options.get("distributed_checkpoint")
    ):
        save()
        return
    ranks = everyone()
    ranks.tally("save_pretrained, which all ranks must call for a sharded model").result()
    with _whole_on_main(model, ranks.is_main):
        ranks.on_main("save_pretrained", save)


@contextlib.contextmanager
def _whole_on_main(model: nn.Module, is_main: bool) -> Iterator[None]:
    """Give rank 0's model whole parameters for a block, on the host. All ranks enter it."""
    whole: dict[Tensor, nn.Parameter] = {}
    for shard in model.parameters():
        if modules.is_sharded(shard):
            gathered = modules.joined(shard.detach())
            if is_main:
                whole[shard] = nn.Parameter(gathered.cpu(), shard.requires_grad)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for name, shard in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if shard in whole:
                    stack.callback(setattr, module, name, shard)
                    setattr(module, name, whole[shard])
        yield
