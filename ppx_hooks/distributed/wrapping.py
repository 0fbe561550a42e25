"""Make a model parallel over the ranks, with DDP or FSDP2."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.internals import calls
from ppx_hooks._support.models import modules
from ppx_hooks.distributed.topology import everyone


def check_options(strategy: str, options: Iterable[str]) -> None:
    """Refuse options that the strategy lacks, also where one process would never use them."""
    if options:
        from torch.distributed.fsdp import fully_shard

        target: Any = fully_shard if strategy == "fsdp" else nn.parallel.DistributedDataParallel
        known = list(inspect.signature(target).parameters)[1:]
        for option in options:
            arguments.one_of(f"An option of {strategy}", option, known)


@contextlib.contextmanager
def swapped(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Give modules other attributes for a block. Each change is (module, name, value)."""
    with contextlib.ExitStack() as stack:
        for module, name, value in list(changes):
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def parameter_slots(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Yield each place of a parameter as (module, name, parameter). A tied one has several."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield module, name, parameter


def _is_replicated(part: nn.Module) -> bool:
    return modules.is_parallel(part) or detour_of(part) is not None


def has_parallel_part(model: nn.Module) -> bool:
    """Return whether any part of the model is wrapped or sharded."""
    return bool(modules.sharded_units([model])) or any(map(_is_replicated, model.modules()))


def broadcast(tensor: Tensor) -> None:
    """Give a tensor rank 0's value, unless it is sharded or has none yet."""
    if tensor.is_meta or modules.is_sharded(tensor):
        return
    dense = tensor.detach().contiguous()
    dist.broadcast(dense.reshape(-1).view(torch.uint8), 0, _group_for(tensor))
    tensor.detach().copy_(dense)


def _group_for(tensor: Tensor) -> "dist.ProcessGroup | None":
    """Return a group of all ranks that can carry a tensor. NCCL refuses those of the host."""
    return everyone().group if tensor.is_cpu and "cpu:" not in dist.get_backend_config() else None


def copy_from_main(model: nn.Module) -> None:
    """Give a model rank 0's weights."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        broadcast(tensor)


def units_of(model: nn.Module, classes: Any) -> list[nn.Module]:
    """List the parts of these classes or, for None, the members of the outermost ModuleLists."""
    if classes is not None:
        return [part for part in model.modules() if isinstance(part, classes) and part is not model]
    units = []
    for child in model.children():
        is_unit = isinstance(model, nn.ModuleList) and not isinstance(
            child, nn.ModuleList | nn.ModuleDict
        )
        units += [child] if is_unit else units_of(child, None)
    return list(dict.fromkeys(units))


def average_unwrapped(models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> list[Any]:
    """Average the gradients that no wrapper will, and return the hooks that do it.

    They are those of parameters outside the models, and of any that are frozen now and thaw later.
    """
    models = list(models)
    replicated = filter(_is_replicated, modules.submodules(models))
    covered = {p for part in replicated for p in part.parameters() if p.requires_grad}
    trained = dict.fromkeys(p for optimizer in optimizers for p in modules.parameters_of(optimizer))
    # A frozen parameter that is in no optimizer may yet join one, with add_param_group.
    frozen = (p for model in models for p in model.parameters() if _may_thaw(p))
    hooks = []
    for parameter in trained | dict.fromkeys(frozen):
        if parameter in covered or modules.is_sharded(parameter):
            continue
        if parameter in trained:  # The others got rank 0's values with their model.
            broadcast(parameter)
        if parameter.is_floating_point():
            thawed = parameter.requires_grad  # torch hooks only a tensor that wants gradients.
            hooks.append(parameter.requires_grad_().register_post_accumulate_grad_hook(_average))
            parameter.requires_grad_(thawed)
    return hooks


def _may_thaw(parameter: Tensor) -> bool:
    """Return whether a parameter is frozen, and is not of a quantised kind."""
    is_plain = type(parameter) is nn.Parameter and not parameter.is_inference()
    return is_plain and not parameter.requires_grad


def _average(parameter: Any) -> None:
    dist.all_reduce(parameter.grad, group=_group_for(parameter))
    parameter.grad.div_(dist.get_world_size())


def zero_loss(parameters: Iterable[Tensor]) -> Any:
    """Return a loss whose backward pass gives each parameter a gradient of zero."""
    return sum(p.reshape(-1)[:0].sum() for p in parameters)


def settle_buckets(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """Give DDP's gradient buckets their final layout before the first step.

    DDP lays them out anew after a process's first backward pass, and a sum over three or more
    ranks depends on the layout. A resumed run's first step would then round otherwise than the
    same step of the straight run. A pass that computes nothing takes that first place.
    """
    model = wrapper.module
    sparse = any(getattr(part, "sparse", False) is True for part in model.modules())
    # With find_unused_parameters DDP keeps its first layout. A static graph and sparse gradients
    # both fail on a pass that differs from the real ones.
    if wrapper.find_unused_parameters or wrapper.static_graph or sparse:
        return
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    earlier, gradients = calls.redirection(model), [parameter.grad for parameter in parameters]
    calls.redirect(model, lambda: zero_loss(parameters))
    model.zero_grad()
    with torch.enable_grad():
        wrapper().backward()
    calls.redirect(model, earlier)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def detour_of(model: nn.Module) -> nn.Module | None:
    """Return the DDP wrapper that a bare model's calls go through, if there is one."""
    call = calls.redirection(model)
    return call.wrapper if isinstance(call, Detour) else None


class Detour(contextlib.ExitStack):
    """Sends calls of the unwrapped model through its DDP wrapper, until it is closed.

    A script's step function holds the unwrapped model, and would otherwise train each rank apart.
    Calls without gradients stay on their rank.
    """

    def __init__(
        self, wrapper: nn.parallel.DistributedDataParallel, optimizers: list[Optimizer]
    ) -> None:
        super().__init__()
        self.wrapper, self._model = wrapper, wrapper.module
        self._direct, self._inside, self._used = calls.current_call(self._model), False, False
        self.callback(calls.redirect, self._model, calls.redirection(self._model))
        calls.redirect(self._model, self)
        self.enter_context(wrapper.register_forward_pre_hook(self._enter_wrapper))
        self.enter_context(wrapper.register_forward_hook(self._leave_wrapper, always_call=True))
        for optimizer in optimizers:
            self.enter_context(optimizer.register_step_post_hook(self._check))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        direct = self._inside or not torch.is_grad_enabled()
        return (self._direct if direct else self.wrapper)(*args, **kwargs)

    def _enter_wrapper(self, *_: object) -> None:
        self._inside = self._used = True

    def _leave_wrapper(self, *_: object) -> None:
        self._inside = False

    def _check(self, *_: object) -> None:
        if not self._used and any(p.grad is not None for p in self._model.parameters()):
            raise RuntimeError(
                f"{type(self._model).__name__} was trained without being called, so the ranks did "
                "not exchange its gradients. Call the model itself rather than its parts or its "
                "forward(), or give the Trainer those parts as its models."
            )
