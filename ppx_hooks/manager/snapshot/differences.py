"""What a rank holds otherwise than rank 0, which is all that a checkpoint needs of it."""

import functools
import operator
from typing import Any

from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks._support.serialization import codec, walk
from ppx_hooks._support.serialization.digests import digest
from ppx_hooks.distributed.topology import Ranks

# Stands for a sharded tensor. Every rank's part of it is saved under rank 0's name for it.
_AS_ON_MAIN = "__as_on_main__"
Named = dict[Any, Any]


def from_main(own: Named, ranks: Ranks) -> Named:
    """Return the values that differ from rank 0's of the same name. All ranks call this."""
    marked = {name: codec.map_tensors(codec.encode(value), _marked) for name, value in own.items()}
    digests = {name: digest(value) for name, value in marked.items()}
    on_main = ranks.from_main("the state of rank 0", digests)
    return {n: codec.decode(value) for n, value in marked.items() if digests[n] != on_main.get(n)}


def applied(on_main: Named, differing: Named) -> Named:
    """Return a rank's own values, from rank 0's and what `from_main` gave."""

    def own(name: Any) -> Any:
        def of_main(place: tuple[Any, ...], _: Any) -> Any:
            return functools.reduce(operator.getitem, place, codec.encode(on_main[name]))

        return codec.decode(walk.replaced(codec.encode(differing[name]), _is_marker, of_main))

    return on_main | {name: own(name) for name in differing}


def _is_marker(value: Any) -> bool:
    return isinstance(value, dict) and _AS_ON_MAIN in value


def _marked(tensor: Tensor) -> Any:
    return {_AS_ON_MAIN: True} if modules.is_sharded(tensor) else tensor
