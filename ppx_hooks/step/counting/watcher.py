"""Traces a forward pass, except inside the modules that make no part of the loss.

A trace costs a few microseconds for every torch call, which would double a deep model's time on
the host. So only the first pass is traced in full, to learn which modules can be left out.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support.internals import dynamo
from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks.step.counting.terms import Seen, declared_count
from ppx_hooks.step.counting.trace import Trace
from ppx_hooks.step.forward import Computation, loss_in

#: Stands for all that comes before a `loss_fn`, among the names of modules.
MODEL = "the model"


class Layout(NamedTuple):
    """Where a loss is made.

    Attributes:
        skipped: The outermost modules that make no part of it.
        is_compiled: Whether the script has compiled some of the rest, which hides its calls.
    """

    skipped: Sequence[str]
    is_compiled: bool


def unwatched(compute: Callable[[Any], Any], batch: Any) -> Seen:
    """Make a forward pass with no trace."""
    result = compute(batch)
    loss = loss_in(result)
    return Seen(result, loss, declared_count(loss))


def watch(
    computation: Computation,
    batch: Any,
    models: Sequence[nn.Module],
    layout: Layout,
    trace: Trace,
) -> Seen:
    """Make a forward pass, and trace it outside the modules that `layout` skips."""
    earlier = dict(reporting.get_current_reporter().observation)
    run, skipped = functools.partial(computation.compute, batch), layout.skipped
    if MODEL in skipped and computation.predict is not None:
        run, skipped = functools.partial(computation.score, *computation.predict(batch)), ()
    with contextlib.ExitStack() as stack:
        if layout.is_compiled:
            stack.enter_context(dynamo.eagerly())
        stack.enter_context(_pausing(trace, models, skipped, computation.optimizers))
        result = run()
    return seen_by(trace, result, _beside(result, earlier))


def explore(
    computation: Computation, batch: Any, models: Sequence[nn.Module], keep_scores: bool
) -> tuple[Seen, Layout]:
    """Trace a whole forward pass without the compiler, and return it with its layout."""
    earlier, trace = dict(reporting.get_current_reporter().observation), _Explorer(keep_scores)
    with contextlib.ExitStack() as stack:
        for name, module in _named_modules(models):
            _hook(stack, module, functools.partial(trace.enter, name), trace.leave)
        stack.enter_context(dynamo.eagerly())
        stack.enter_context(trace)
        if computation.predict is None:
            result = computation.compute(batch)
        else:
            trace.enter(MODEL)
            pair = computation.predict(batch)
            trace.leave()
            result = computation.score(*pair)
    beside = _beside(result, earlier)
    seen = seen_by(trace, result, beside)
    values = [seen.loss, *(beside[key] for key in seen.counts)]
    return seen, trace.layout(trace.places_of_scores.union(*map(trace.places_of, values)))


def seen_by(trace: Trace, result: Any, beside: Mapping[str, Any]) -> Seen:
    """Return what a trace makes of a function's result, and of the values `beside` its loss."""
    loss = loss_in(result)
    counts = {key: n for key, value in beside.items() if (n := trace.count_of(value)) is not None}
    addends = {} if loss is None else trace.addends_of(loss)
    return Seen(result, loss, declared_count(loss), addends, counts, trace.scored, trace.ignored)


def _beside(result: Any, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that a pass has reported, or returned beside its loss."""
    observation = reporting.get_current_reporter().observation
    values = {key: value for key, value in observation.items() if earlier.get(key) is not value}
    if isinstance(result, Mapping):
        values |= {key: value for key, value in result.items() if key != "loss"}
    return values


class _Explorer(Trace):
    """A trace that knows which modules are running."""

    def __init__(self, keep_scores: bool) -> None:
        super().__init__(keep_scores)
        self._thread = threading.get_ident()
        self._running: list[str] = []
        self._calls: dict[tuple[str, frozenset[str]], None] = {}
        self._compiled_places: set[frozenset[str]] = set()

    def enter(self, name: str, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            if not dynamo.would_be_compiled():  # A hook there would be compiled too.
                self._calls[name, self.place] = None
            self._running.append(name)
            self.place = frozenset(self._running)

    def leave(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._running.pop()
            self.place = frozenset(self._running)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.place not in self._compiled_places and dynamo.would_be_compiled():
            self._compiled_places.add(self.place)
        return super().__torch_function__(func, types, args, kwargs)

    def layout(self, needed: frozenset[str]) -> Layout:
        """Return the layout of a loss that is made in the `needed` modules."""
        outermost = (name for name, place in self._calls if name not in needed and place <= needed)
        skipped = list(dict.fromkeys(outermost))
        return Layout(skipped, any(place.isdisjoint(skipped) for place in self._compiled_places))


@contextlib.contextmanager
def _pausing(
    trace: Trace, models: Sequence[nn.Module], names: Sequence[str], optimizers: Sequence[Optimizer]
) -> Iterator[None]:
    """Enter a trace, and leave it for each call of the named modules and each optimizer's step."""
    paused_by: list[tuple[Any, int]] = []

    def pause(caller: Any, *_: Any) -> None:
        if dynamo.is_innermost(trace):
            trace.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            paused_by.append((caller, threading.get_ident()))

    def resume(caller: Any, *_: Any) -> None:
        if paused_by == [(caller, threading.get_ident())]:
            paused_by.clear()
            trace.__enter__()  # type: ignore[no-untyped-call]

    with contextlib.ExitStack() as stack:
        for name in names:
            number, _, path = name.partition(":")
            # A run may resume with other wrappers. Their modules are then traced.
            with contextlib.suppress(AttributeError, LookupError, ValueError):
                _hook(stack, models[int(number)].get_submodule(path), pause, resume)
        for optimizer in optimizers:
            stack.enter_context(optimizer.register_step_pre_hook(pause))
            stack.enter_context(optimizer.register_step_post_hook(resume))
        trace.__enter__()  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            if not paused_by:  # Ctrl-C leaves a module without a call of its hooks.
                trace.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _named_modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    known = set()
    for number, model in enumerate(models):
        for path, module in model.named_modules():
            if module not in known and not isinstance(module, torch.jit.ScriptModule):
                known.add(module)
                yield f"{number}:{path}", module


def _hook(
    stack: contextlib.ExitStack,
    module: nn.Module,
    before: Callable[..., None],
    after: Callable[..., None],
) -> None:
    stack.enter_context(module.register_forward_pre_hook(before, prepend=True))
    stack.enter_context(module.register_forward_hook(after, always_call=True))
