"""What a rank holds otherwise than rank 0, which is all that a checkpoint needs of it."""

import functools
import operator
import pickle
from typing import Any

import torch
import xxhash
from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks._support.serialization import codec
from ppx_hooks.distributed.topology import Ranks

# Stands for a sharded tensor. Every rank's part of it is saved under rank 0's name for it.
_AS_ON_MAIN = "__as_on_main__"
Named = dict[Any, Any]


def from_main(own: Named, ranks: Ranks) -> Named:
    """Return the values that differ from rank 0's of the same name. All ranks call this."""
    encoded = {name: codec.encode(value) for name, value in own.items()}
    digests = {name: _digest(value) for name, value in encoded.items()}
    on_main = ranks.from_main("the state of rank 0", digests)

    def marked(tensor: Tensor) -> Any:
        return {_AS_ON_MAIN: True} if modules.is_sharded(tensor) else tensor

    return {
        name: codec.decode(codec.map_tensors(value, marked))
        for name, value in encoded.items()
        if digests[name] != on_main.get(name)
    }


def applied(on_main: Named, differing: Named) -> Named:
    """Return a rank's own values, from rank 0's and what `from_main` gave."""

    def own(name: Any) -> Any:
        def of_main(place: tuple[Any, ...], _: Any) -> Any:
            return functools.reduce(operator.getitem, place, codec.encode(on_main[name]))

        return codec.decode(codec.replaced(codec.encode(differing[name]), _is_marker, of_main))

    return on_main | {name: own(name) for name in differing}


def _is_marker(value: Any) -> bool:
    return isinstance(value, dict) and _AS_ON_MAIN in value


def _digest(encoded: Any) -> bytes:
    """Equal values may get different digests, which costs only space."""
    return xxhash.xxh3_128_digest(pickle.dumps(codec.map_tensors(encoded, _described)))


def _described(tensor: Tensor) -> Any:
    if modules.is_sharded(tensor):
        return _AS_ON_MAIN
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        return tensor.cpu()
    flat = tensor.cpu().resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)
    # DLPack, since .numpy() would leave the tensor's storage unable to grow.
    data = torch.from_dlpack(flat).numpy().data
    return f"{tensor.dtype}{tensor.shape}", xxhash.xxh3_128_digest(data)
