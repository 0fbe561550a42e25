"""Give memory and values to a model that was built on the meta device, sharded or not."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ppx_hooks._support.internals.tensors import version
from ppx_hooks._support.models import devices, layouts, modules
from ppx_hooks._support.objects.variables import MODULE_TABLES
from ppx_hooks._support.serialization import codec
from ppx_hooks.distributed import adapters, constructors, wrapping

# The methods by which modules set their tensors: torch's, and that of transformers and timm.
_INITIALISERS = ("reset_parameters", "_reset_parameters", "init_weights")
_UNSET = 255  # In every byte, this makes a float NaN.


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def _loose_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that modules hold in plain attributes, also within lists and mappings."""
    for path, module in model.named_modules():
        for name in sorted(vars(module).keys() - MODULE_TABLES):
            for tensor in codec.tensors_in(vars(module)[name]):
                yield f"{path}.{name}".lstrip("."), tensor


class Blank:
    """The tensors of a model that have no values yet. Make it before the model is sharded."""

    def __init__(self, model: nn.Module) -> None:
        self._model = modules.unwrap(model)
        # By name, how often the constructor has written to the tensor, which was lost.
        untraced = constructors.untraced_writes(self._model, _INITIALISERS)
        self._writes = {
            name: math.inf if name in untraced else version(tensor)
            for name, tensor in _named_tensors(self._model).items()
            if tensor.is_meta
        }
        self._classes = {module: type(module) for module in self._model.modules()}

    def fill(self, device: torch.device, home: torch.device, init: Any) -> None:
        """Allocate the tensors and initialise them, on all ranks together and from one seed.

        Args:
            home: Where shards are kept, which is the host if FSDP offloads them.
            init: A function of the model, which is called after the modules' own initialisers.
        """
        model, tensors = self._model, _named_tensors(self._model)
        for name in self._writes:
            _allocate(tensors[name], home if modules.is_sharded(tensors[name]) else device)
        if not modules.sharded_units([model]):  # FSDP has moved what had values already.
            devices.move(model, device)
        # FSDP gives its units other classes. transformers would take those for a user's, and leave
        # out some steps of its initialiser.
        classes = ((m, "__class__", own) for m, own in self._classes.items() if type(m) is not own)
        with torch.no_grad(), _shown_whole(model, device), wrapping.swapped(classes):
            shown = {n: (t, version(t)) for n, t in _named_tensors(model).items()}
            # What the script has given values keeps them, though an initialiser may reach it.
            given = [(t, t.clone()) for n, (t, _) in shown.items() if n not in self._writes]
            with adapters.taken_out(model) as base, wrapping.swapped(_untied(base)):
                for module in _children_first(base, set()):
                    _initialise(module)
            adapted = adapters.initialise(model)
            for tensor, value in given:
                tensor.copy_(value)
            if init is not None:
                init(model)
            for name, now in _named_tensors(model).items():
                if name in self._writes and now not in adapted:
                    before, start = shown[name]
                    self._judge(name, now, version(now) - start if now is before else None, init)

    def _judge(self, name: str, tensor: Tensor, writes: int | None, init: Any) -> None:
        """Note whether a tensor has been initialised. `writes` is None if it has been replaced."""
        if writes is not None and writes < self._writes[name] and init is None:
            _unset(tensor)  # The constructor did more than the initialisers have repeated.
        elif writes != 0 and not isinstance(tensor, nn.Parameter):
            del self._writes[name]  # A buffer may be NaN or -1 by design.

    def check(self, called: str) -> None:
        """Refuse a model with a tensor that neither `fill` nor a checkpoint has set."""
        tensors = _named_tensors(self._model)
        # torch may compute with a tensor that has no values, and give whatever the memory held.
        if loose := [name for name, tensor in _loose_tensors(self._model) if tensor.is_meta]:
            raise ValueError(
                f"Model {called!r} was built on the meta device, and {loose[0]} is still there, "
                "since it is neither a parameter nor a buffer. Register it with register_buffer(), "
                "and set it in reset_parameters() or in an init= for Distribute."
            )
        if unset := [name for name in self._writes if name in tensors and _is_unset(tensors[name])]:
            more = f" and {len(unset) - 5} more" if len(unset) > 5 else ""
            raise ValueError(
                f"Model {called!r} was built on the meta device, where its constructor could not "
                f"set {', '.join(unset[:5])}{more}, and no reset_parameters() or init_weights() "
                "has repeated that. Move the code into such a method, or give Distribute an init=."
            )


def drop_blank_state(optimizer: Any) -> None:
    """Drop the state that Adagrad, for one, makes when it is built. A step makes it again."""
    state = getattr(optimizer, "state", {})
    for key in [key for key, own in state.items() if any(t.is_meta for t in codec.tensors_in(own))]:
        del state[key]


def _allocate(tensor: Tensor, device: torch.device) -> None:
    """Give a tensor memory. It stays one object, for optimizers and for what is tied to it."""
    new = torch.empty_like(tensor, device=device)
    _unset(new)
    if isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, tensor.requires_grad)
    vars(new).update(vars(tensor) | vars(new))
    torch.utils.swap_tensors(tensor, new)


def _bytes_of(tensor: Tensor) -> Tensor:
    local = modules.local_part(tensor.detach()).data
    return local.as_strided((local.numel(),), (1,)).view(torch.uint8)


def _unset(tensor: Tensor) -> None:
    _bytes_of(tensor).fill_(_UNSET)


def _is_unset(tensor: Tensor) -> bool:
    local = modules.local_part(tensor.detach())
    if local.is_floating_point() or local.is_complex():
        return bool(local.isnan().any())
    return bool(local.numel() and (_bytes_of(local) == _UNSET).all())


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the modules in the order in which their constructors end."""
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _children_first(child, seen)
    yield module


def _initialise(module: nn.Module) -> None:
    for name in _INITIALISERS:
        if callable(getattr(type(module), name, None)):
            try:
                inspect.signature(method := getattr(module, name)).bind()
            except TypeError:  # One that needs arguments is for the module's parent to call.
                continue
            method()
            return


def _untied(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Leave a tied weight to its first module. The others had their own when they were built."""
    owners: dict[Tensor, nn.Module] = {}
    for module, name, parameter in wrapping.parameter_slots(model):
        if owners.setdefault(parameter, module) is not module:
            yield module, name, nn.Parameter(torch.empty_like(parameter))


@contextlib.contextmanager
def _shown_whole(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Give a model plain, whole parameters for a block, of which few take memory at one time.

    So an initialiser need not know of sharding, and draws what it would in a single process.
    """
    slots = [slot for slot in wrapping.parameter_slots(model) if modules.is_sharded(slot[2])]
    pager = _Pager(device)
    stand_ins = {sharded: pager.add(sharded) for sharded in dict.fromkeys(s[2] for s in slots)}
    with wrapping.swapped((module, name, stand_ins[sharded]) for module, name, sharded in slots):
        with pager if slots else contextlib.nullcontext():
            yield
            for module, name, sharded in slots:  # An initialiser may have put in another tensor.
                pager.adopt(sharded, getattr(module, name))
        pager.evict()


class _Pager(TorchFunctionMode):
    """Gathers a stand-in's values when a function is about to use it, and shards the others."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # By the id of the storage, which views share: it, the whole tensor and the sharded one.
        self._pages: dict[int, tuple[torch.UntypedStorage, Tensor, Any]] = {}
        self._own_page: dict[Tensor, int] = {}
        self._resident: set[int] = set()

    def add(self, sharded: Tensor) -> nn.Parameter:
        whole = torch.empty(sharded.shape, dtype=sharded.dtype, device=self._device)
        (storage := whole.untyped_storage()).resize_(0)
        self._pages[id(storage)] = storage, whole.data, sharded
        self._own_page[sharded] = id(storage)
        return nn.Parameter(whole, sharded.requires_grad)

    def adopt(self, sharded: Tensor, now: Tensor) -> None:
        if id(now.untyped_storage()) != (page := self._own_page[sharded]):
            self._pages[page][1].copy_(now)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        if name not in _WITHOUT_VALUES:
            tensors = [t for t in codec.tensors_in([args, kwargs]) if t.layout == torch.strided]
            pages = dict.fromkeys(id(tensor.untyped_storage()) for tensor in tensors)
            needed = [page for page in pages if page in self._pages]
            if not self._resident.issuperset(needed):
                self.evict(keep=needed)
                for page in needed:
                    self._bring(page)
        return func(*args, **(kwargs or {}))

    def _bring(self, page: int) -> None:
        if page not in self._resident:
            storage, whole, sharded = self._pages[page]
            storage.resize_(whole.nbytes)
            whole.copy_(modules.joined(sharded.detach()))
            self._resident.add(page)

    def evict(self, keep: Any = ()) -> None:
        """Store this rank's part of the whole tensors, and free them."""
        for page in self._resident.difference(keep):
            storage, whole, sharded = self._pages[page]
            layouts.take_own_part(sharded, whole)
            if storage.resizable():  # numpy may hold it.
                storage.resize_(0)
                self._resident.remove(page)


# Functions and properties that loops over all parameters use, and that need no gathering.
_WITHOUT_VALUES = {
    *("shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_meta", "requires_grad"),
    *("grad_fn", "untyped_storage", "_version", "is_inference"),
}
