"""An accelerator named "sim", for machines that have none. It computes with the CPU's kernels.

Its tensors are ordinary `torch.Tensor` objects: host memory that DLPack has given another device.
It is as strict as CUDA where a program can go wrong:

- An operation that mixes devices raises, and so does a message between ranks from the host.
- Each moment at which the host would wait is noted in `waits`.
- A non-blocking copy to the host arrives later, so that reading it too early gives stale numbers.
- Each of its two devices has a random generator of its own.
- Autocast lowers matrix products, so fp16 can overflow.

It does not reach code that asks for CUDA by name, and it has no compiler and no sparse tensors.
An error in a backward pass aborts the process, since torch then calls Python while it unwinds.
`install` cannot be undone, and makes this torch's accelerator. So it needs a process of its own.
"""

import contextlib
import copy
import ctypes
import functools
import traceback
import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
NAME = "sim"
#: The cause and the place of each wait so far.
waits = []

_LAG = 50  # The operations by which the device is behind the host.
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_libraries = []


class _State:
    index = issued = done = allocated = peak = 0
    limit = float("inf")
    copies = []  # noqa: RUF012
    pinned = weakref.WeakKeyDictionary()  # noqa: RUF012
    generators = (torch.Generator(), torch.Generator())


# Memory.


def _relabelled(tensor, kind, index=0):
    capsule = torch._C._to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    device[:] = kind, index
    return torch._C._from_dlpack(capsule)


def _is_on_device(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _on_host(value):
    """Return a CPU tensor on the same memory. Anything but a tensor of the device stays."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if type(value) in (list, tuple):
        return [_on_host(item) for item in value]
    if not _is_on_device(value):
        return value
    if not value.numel():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
    return _relabelled(value, _DLPACK_CPU)


def _on_device(value, index):
    if type(value) in (list, tuple):
        return type(value)(_on_device(item, index) for item in value)
    if not isinstance(value, Tensor):
        return value
    if _State.allocated + value.nbytes > _State.limit:
        raise torch.OutOfMemoryError(
            f"sim is out of memory. Tried to allocate {value.nbytes} bytes."
        )
    _count_memory(value.nbytes)
    weakref.finalize(value.untyped_storage(), _count_memory, -value.nbytes).atexit = False
    return _relabelled(value, _DLPACK_EXTENSION, index)


def _count_memory(size):
    _State.allocated += size
    _State.peak = max(_State.peak, _State.allocated)


@contextlib.contextmanager
def limited(spare):
    """Refuse more than `spare` bytes beyond those that are in use."""
    _State.limit = _State.allocated + spare
    try:
        yield
    finally:
        _State.limit = float("inf")


def _pinned(tensor):
    storage = tensor.untyped_storage()
    _State.pinned[storage] = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes() + 1)
    return tensor


def _with_pinning(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return _pinned(tensor) if pin_memory else tensor

    return make


def _is_pinned(tensor, device=None):
    return tensor.is_cpu and any(tensor.data_ptr() in part for part in _State.pinned.values())


# Time.


def _catch_up(issued):
    _State.done = max(_State.done, issued)
    while _State.copies and _State.copies[0][0] <= _State.done:
        _, target, values = _State.copies.pop(0)
        target.numpy()[...] = values.numpy()  # NumPy leaves the tensor's version alone.


def _issue():
    _State.issued += 1
    _catch_up(_State.issued - _LAG)


def _wait(cause):
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = (f for f in frames if f.f_globals.get("__name__", "").startswith(("ppx_hooks", "tests")))
    frame = next((f for f in own if f.f_globals is not globals()), None)
    waits.append(f"{cause} in {frame and frame.f_globals['__name__']}:{frame and frame.f_lineno}")
    _catch_up(_State.issued)


class _Event:
    def __init__(self, *_, **__):
        self._issued = 0

    def record(self, stream=None):
        self._issued = _State.issued

    def query(self):
        return self._issued <= _State.done

    def synchronize(self):
        _wait("an event")

    def wait(self, stream=None):
        pass


class _Stream(torch.Stream):
    """All streams are one, so nothing has to wait for another."""

    def __new__(cls, *_, **__):
        return super().__new__(cls, NAME)

    def record_event(self, event=None):
        event = event or _Event()
        event.record()
        return event

    def wait_event(self, event):
        pass

    def synchronize(self):
        _wait("a stream")


# Operations.


def _bytes_of(tensor):
    return tensor.detach().unsqueeze(-1).view(torch.uint8)


def _copy(source, target, non_blocking=False):
    _issue()
    if not non_blocking and not (_is_on_device(source) and _is_on_device(target)):
        _wait("a blocking copy")
    elif not _is_on_device(target) and _is_pinned(target):
        values = torch.empty_like(target).copy_(_on_host(source))
        _State.copies.append((_State.issued, _bytes_of(target), _bytes_of(values)))
        return target
    elif not _is_on_device(target):
        _wait("a copy to memory that is not pinned")
    _on_host(target).copy_(_on_host(source))
    return target


def _to_copy(tensor, *, device=None, dtype=None, non_blocking=False, memory_format=None, **_):
    layout = {"dtype": dtype, "memory_format": memory_format or torch.preserve_format}
    target = torch.empty_like(tensor, device=device, **layout)
    if non_blocking and target.is_cpu:
        _pinned(target.fill_(torch.nan if target.is_floating_point() else 1))
    return target.copy_(tensor, non_blocking)


def _resize(tensor, size, memory_format=None):
    resized = _on_host(tensor).clone().resize_(size, memory_format=memory_format)
    tensor.data = _on_device(resized, tensor.device.index)
    return tensor


@functools.cache
def _signature(op):
    arguments = op._schema.arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    tensors = [a.name for a in arguments if str(a.type) == "Tensor"]
    return [a.name for a in arguments], written, tensors


def _index_of(op, given, written):
    """Return the device that an operation runs on. As on CUDA, it may read a scalar of the host."""
    devices = {value for value in given.values() if isinstance(value, torch.device)}
    for name, value in given.items():
        for tensor in value if type(value) in (list, tuple) else [value]:
            if not isinstance(tensor, Tensor):
                continue
            if name == "indices" and type(value) in (list, tuple):
                if tensor.is_cpu or tensor.dtype == torch.bool:
                    _wait("indexing by a mask or from the host")
            elif not tensor.is_cpu or tensor.ndim or name in written or name == "tensors":
                devices.add(tensor.device)
    places = {(d.type, _State.index if d.index is None else d.index) for d in devices}
    if len(places) > 1 or any(kind != NAME for kind, _ in places):
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}: {found}")
    return places.pop()[1]


@contextlib.contextmanager
def _drawing_from(generator):
    host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


_READ_BY_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _run(op, *args, **kwargs):
    if op.is_view:
        return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
    names, written, tensors = _signature(op)
    given = dict(zip(names, args, strict=False)) | kwargs
    index = _index_of(op, given, written)
    _issue()
    if _READ_BY_HOST.intersection(op.tags) and op.overloadpacket is not aten.index:
        _wait(op.name())
    # torch hands a Python number over as it was given, and only the packet takes that for a tensor.
    call = op if all(isinstance(given[name], Tensor) for name in tensors) else op.overloadpacket
    draws = torch.Tag.nondeterministic_seeded in op.tags
    with _drawing_from(_State.generators[index]) if draws else contextlib.nullcontext():
        result = call(*_on_host(args), **{k: _on_host(v) for k, v in kwargs.items()})
    if not written or result is None or not op._schema.returns[0].alias_info:
        return _on_device(result, index)
    results = result if isinstance(result, tuple) else (result,)
    written = written[: len(results)]
    for name, new in zip(written, results, strict=True):
        if new.shape != given[name].shape:  # The kernel has resized an empty `out`.
            given[name].data = _on_device(new, index)
    return tuple(given[name] for name in written) if results is result else given[written[0]]


def _kernel(function):
    """Keep a kernel's own work from the modes that watch the script's operations."""

    def kernel(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return kernel


def _autocast(op, is_lowered, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if is_lowered else torch.float32

    def cast(value):
        return value.to(dtype) if _is_on_device(value) and value.is_floating_point() else value

    with torch.autocast(NAME, enabled=False):
        return op(*tree_map(cast, args), **kwargs)


def _register_kernels():
    everything, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, own])
    everything.fallback(_kernel(_run), "PrivateUse1")
    kernels = {"_copy_from": _copy, "_to_copy": _to_copy, "resize_": _resize}
    kernels["record_stream"] = lambda tensor, stream: None
    for op in (aten.convolution.default, aten.convolution_backward.default):
        kernels[op.name().removeprefix("aten::")] = functools.partial(_run, op)
    # Without a kernel of its own, an operation would be made of others, and round differently.
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        space, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if space == "aten" and packet not in ("copy_", "set_"):
            op = getattr(getattr(aten, packet), overload or "default")
            kernels.setdefault(name, functools.partial(_run, op))
    for name, function in kernels.items():
        own.impl(name, _kernel(function), "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    lowered, raised = ["linear", "matmul", "conv2d"], ["cross_entropy_loss", "mse_loss"]
    for name in lowered + raised:
        cast = functools.partial(_autocast, getattr(aten, name).default, name in lowered)
        own.impl(name, _kernel(cast), "AutocastPrivateUse1")


# Messages between ranks.


class _Group(dist.ProcessGroup):
    """Carries the device's tensors over gloo. Like NCCL, it refuses those of the host."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "simccl"

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def _send(self, name, results, *args):
        if not all(_is_on_device(t) for t in tree_leaves((results, args)) if isinstance(t, Tensor)):
            raise RuntimeError("No backend type associated with device type cpu")
        getattr(self._gloo, name)(*_on_host([results, *args])).wait()
        future = torch.futures.Future()
        future.set_result(results)
        return _create_work_from_future(future)

    def allreduce(self, tensors, *options):
        return self._send("allreduce", tensors, *options)

    def broadcast(self, tensors, *options):
        return self._send("broadcast", tensors, *options)

    def allgather(self, outputs, inputs, *options):
        return self._send("allgather", outputs, inputs, *options)

    def all_gather_single(self, output, part, *_):
        return self._send("_allgather_base", output, part)

    def all_gather_single_coalesced(self, outputs, parts, *_):
        return list(map(self.all_gather_single, outputs, parts))[-1]

    def reduce_scatter_single(self, output, whole, options):
        return self._send("_reduce_scatter_base", output, whole, options)

    def barrier(self, *_, **__):
        return self._gloo.barrier()

    def _get_sequence_number_for_group(self):
        return self._gloo._get_sequence_number_for_group()

    # These are the names that torch 2.11 calls.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced


# What torch knows as ``torch.sim``.


def _index(device):
    index = device if isinstance(device, int) else torch.device(device or NAME).index
    return _State.index if index is None else index


class _Module(backend_registration._DummyBackendModule):
    Stream, Event, current_stream = _Stream, _Event, _Stream

    def device_count(self):
        return len(_State.generators)

    def current_device(self):
        return _State.index

    def set_device(self, device):
        _State.index = _index(device)
        if _State.index:
            Tensor.to = _to_current(torch._C.TensorBase.to)
        elif "to" in vars(Tensor):  # The compiler knows only torch's own.
            del Tensor.to

    def stream(self, stream):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        _wait("synchronize")

    def manual_seed_all(self, seed):
        for generator in _State.generators:
            generator.manual_seed(seed + 1)  # A device draws other numbers than the host.

    def get_rng_state(self, device=None):
        return _State.generators[_index(device)].get_state()

    def set_rng_state(self, state, device=None):
        _State.generators[_index(device)].set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def memory_allocated(self, device=None):
        return _State.allocated

    def max_memory_allocated(self, device=None):
        return _State.peak

    def reset_peak_memory_stats(self, device=None):
        _State.peak = _State.allocated

    def empty_cache(self):
        pass


def _by_way_of_the_host(method, instead):
    """torch copies and pickles a tensor by its storage, which here has no allocator."""
    return lambda tensor, arg: (instead if _is_on_device(tensor) else method)(tensor, arg)


def _deep_copy(tensor, memo):
    if id(tensor) not in memo:
        memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        memo[id(tensor)].grad = copy.deepcopy(tensor.grad, memo)
    return memo[id(tensor)]


def _reduce(tensor, protocol):
    parts = tensor.detach().cpu(), tensor.dtype, str(tensor.device), tensor.requires_grad
    return torch._utils._rebuild_device_tensor_from_cpu_tensor, parts


def _to_current(move):
    """A device without an index is the current one. torch would take the first."""

    def resolved(value):
        is_bare = isinstance(value, str | torch.device) and str(value) == NAME
        return torch.device(NAME, _State.index) if is_bare else value

    return lambda tensor, *args, **kwargs: move(
        tensor, *map(resolved, args), **tree_map(resolved, kwargs)
    )


def _keeping_parameters(move):
    """As on CUDA, a module that is moved keeps its Parameter objects by default."""

    def moved(module, *args, **kwargs):
        flags = torch.__future__
        swaps = flags.get_swap_module_params_on_conversion()
        replaces = flags.get_overwrite_module_params_on_conversion()
        flags.set_swap_module_params_on_conversion(swaps or not replaces)
        try:
            return move(module, *args, **kwargs)
        finally:
            flags.set_swap_module_params_on_conversion(swaps)

    return moved


def install():
    """Make "sim" the accelerator of this process. Call it before the first backward pass."""
    module = _Module()
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    _register_kernels()
    dist.Backend.register_backend("simccl", _Group, devices=[NAME])
    torch.nn.Module.to = _keeping_parameters(torch.nn.Module.to)
    # Autograd has a thread for only the first device of a back end that is written in Python.
    torch.autograd.set_multithreading_enabled(False)
    # A back end in C++ would supply the rest.
    torch.Event = _Event
    torch.accelerator.synchronize = module.synchronize
    torch.accelerator.current_device_index = module.current_device
    torch.accelerator.set_device_index = module.set_device
    torch.accelerator.empty_cache = module.empty_cache
    for name in ("empty", "empty_like", "empty_strided", "zeros"):
        setattr(torch, name, _with_pinning(getattr(torch, name)))
    resize = torch.UntypedStorage.resize_  # FSDP frees whole parameters so. Here they stay.
    torch.UntypedStorage.resize_ = lambda s, size: s if s.device.type == NAME else resize(s, size)
    Tensor.is_pinned = _is_pinned
    Tensor.pin_memory = lambda tensor, device=None: _pinned(tensor.clone())
    Tensor.__deepcopy__ = _by_way_of_the_host(Tensor.__deepcopy__, _deep_copy)
    Tensor.__reduce_ex__ = _by_way_of_the_host(Tensor.__reduce_ex__, _reduce)
