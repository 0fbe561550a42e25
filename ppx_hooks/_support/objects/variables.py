"""Read the variables of a script's own code, to name those that change and that nobody saves.

This serves only to explain, in ``ppx check`` and after `find_lr`. It writes nothing, and looks at a
sample of large containers.
"""

import collections
import contextlib
import functools
import itertools
import numbers
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ppx_hooks._support import rng
from ppx_hooks._support.models import modules
from ppx_hooks._support.objects.walk import SCALARS, SHORT, Named, attributes_of, variables_of, walk
from ppx_hooks._support.serialization.digests import digest

IsForeign = Callable[[Any], bool]

_DEPTH, _WIDTH = 16, 20_000
_LARGEST_VARIABLE = 1 << 22  # A larger array is data, and too slow to read.
#: The attributes in which every module keeps its parameters, buffers, children and hooks.
MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
_FRAMEWORK = frozenset(
    {"ppx_hooks", "pytorch_pfn_extras", "torch", "tqdm", *sys.stdlib_module_names}
)


def is_framework(module: Any) -> bool:
    """Return whether a module's name is one of Python's, torch's or the toolkit's."""
    return str(module).partition(".")[0] in _FRAMEWORK


def is_installed(module: Any) -> bool:
    """Return whether a module's name is one of those, or of any installed library."""
    file = attributes_of(sys.modules.get(str(module).partition(".")[0])).get("__file__") or ""
    return is_framework(module) or "site-packages" in file or "dist-packages" in file


def variables_below(
    roots: Iterable[Named], skipping: Iterable[Any], is_foreign: IsForeign = is_framework
) -> Iterator[tuple[str, Any, str]]:
    """Yield the name, the value and the `text_of` each variable that `roots` can reach.

    `is_foreign` says by a module's name whether to stay out of its functions and objects. A model's
    layers are entered whoever wrote them.
    """
    seen = {id(thing): thing for thing in skipping}

    def is_new(named: Named) -> bool:
        return id(named[1]) not in seen and not _is_data(named[1])

    def parts_of(name: str, value: Any) -> Iterator[Named]:
        return filter(is_new, _parts_of(name, value, is_foreign))

    # Root by root, so that what two of them share is named after the first.
    for root in filter(is_new, roots):
        for name, value in walk([root], parts_of, _DEPTH, _WIDTH):
            if not isinstance(value, SCALARS):
                seen[id(value)] = value
            if (text := text_of(value)) is not None:
                yield name, value, text
            elif isinstance(value, list | dict | set | collections.deque):
                yield f"len({name})", value, str(len(value))
            # Asked for its state, torchdata's loader would start a pass.
            elif declares_state(value) and not isinstance(value, DataLoader):
                if not _is_the_scripts(value, is_foreign):
                    with contextlib.suppress(TypeError):  # Its state may be none that can be saved.
                        yield f"{name}.state_dict()", value, f"#{digest(value.state_dict())}"


def declares_state(value: Any) -> bool:
    """Return whether an object can be saved and loaded, and is no part of the run itself."""
    kind = type(value)
    is_saved = all(callable(getattr(kind, n, None)) for n in ("state_dict", "load_state_dict"))
    return is_saved and not kind.__module__.startswith(("ppx_hooks.", "pytorch_pfn_extras."))


def text_of(value: Any) -> str | None:
    """Return a short text that stands for a value without parts. A digest starts with ``#``."""
    if value is None or isinstance(value, numbers.Number | np.generic):
        return str(value)
    if isinstance(value, str | bytes):
        return repr(value) if len(value) <= 40 else f"#{digest(value)}"
    if isinstance(value, np.ndarray):
        return f"#{digest(ascii(value.tolist()) if value.dtype.hasobject else value)}"
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # It may have no plain data.
            own = modules.local_part(value.detach())
            return str(own.item()) if own.numel() == 1 else f"#{digest(own)}"
        return type(value).__name__
    is_generator = isinstance(value, rng.Generator) and not isinstance(value, random.SystemRandom)
    return f"#{digest(rng.state_of(value))}" if is_generator else None


def _parts_of(name: str, value: Any, is_foreign: IsForeign) -> list[Named]:
    kind = type(value)
    if kind is types.FunctionType:
        kept = [(f"{value.__name__}.{key}", item) for key, item in vars(value).items()]
        return [] if is_foreign(value.__module__) else [*variables_of(value), *kept]
    if kind is types.MethodType:
        return [(name, value.__self__)]
    if kind is functools.partial:
        return [(name, value.func), (f"{name}.args", value.args), (name, value.keywords)]
    if isinstance(value, dict | list | tuple | collections.deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        first = itertools.islice(items, SHORT)
        return [(f"{name}[{k!r}]", item) for k, item in first if isinstance(k, str | int)]
    if isinstance(value, type | types.ModuleType | Tensor):
        return []
    own = attributes_of(value)
    if isinstance(value, nn.Module):
        own = {k: v for k, v in own.items() if k not in MODULE_TABLES}
        own |= dict(value.named_parameters(recurse=False))
        own |= dict(value.named_buffers(recurse=False)) | dict(value.named_children())
    elif isinstance(value, DataLoader):
        own = {k: own.get(k) for k in ("dataset", "sampler", "batch_sampler", "collate_fn")}
    elif not _is_the_scripts(value, is_foreign):
        return []
    parts = [(f"{name}.{key}", item) for key, item in own.items()]
    if kind.__module__ == "__main__":  # Its methods may count in a global variable.
        parts += [(name, m) for m in vars(kind).values() if type(m) is types.FunctionType]
    return parts


def _is_the_scripts(value: Any, is_foreign: IsForeign) -> bool:
    """Return whether an object's attributes count as variables of the script."""
    kind = type(value)
    is_holder = kind.__name__ in ("Namespace", "SimpleNamespace")
    return is_holder or isinstance(value, nn.Module) or not is_foreign(kind.__module__)


def _is_data(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_weight = isinstance(value, nn.Parameter) or nn.parameter.is_lazy(value)
        return not is_weight and value.numel() > _LARGEST_VARIABLE
    return isinstance(value, np.ndarray) and value.size > _LARGEST_VARIABLE
