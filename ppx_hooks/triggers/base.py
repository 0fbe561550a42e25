"""What every trigger has: an event, a condition, and the earliest moment when it could hold."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol

from ppx_hooks._support.events import TICK
from ppx_hooks._support.internals import ppe_core
from ppx_hooks._support.plugins import Adaptable
from ppx_hooks.reporting.windows import Window


class Amounts(Protocol):
    """The samples and the tokens of a run."""

    def use(self, unit: str) -> None: ...
    def now(self, unit: str) -> int: ...
    def before(self, unit: str) -> int: ...


class RunView(Protocol):
    """The part of a manager that triggers read."""

    epoch_start: int
    last_epoch_start: int
    event: str
    observation: dict[str, Any]
    answers: dict[int, tuple[int, bool]]

    @property
    def iteration(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def iters_per_epoch(self) -> int | None: ...
    @property
    def elapsed_time(self) -> float: ...
    @property
    def totals(self) -> Amounts: ...
    def window(self, name: str, keys: Collection[str] | None = None) -> Window: ...
    def require(self, key: str, watcher: str) -> None: ...
    def basis_of(self, key: str) -> str | None: ...


class Wait(NamedTuple):
    """A trigger need not be asked again until the first of these happens."""

    iteration: float = math.inf
    epoch: float = math.inf
    seconds: float = math.inf
    keys: tuple[str, ...] = ()
    samples: float = math.inf
    tokens: float = math.inf

    @property
    def is_for_epoch(self) -> bool:
        """Whether nothing but the end of an epoch ends the wait."""
        return self.epoch < math.inf and self == Wait(epoch=self.epoch)


ALWAYS = Wait(iteration=0)


class Trigger(ppe_core.Trigger):
    """The base of the stock triggers. Subclass it with `fires`, and `wait` if you can tell.

    ``a & b`` fires when both do, and ``a | b`` when either does. One side may be a tuple, a
    predicate or a trigger of ppe.
    """

    events = frozenset({TICK})
    #: Whether `fires` has no side effect, so that it may be skipped or asked out of turn.
    pure = False
    #: Whether ranks that have made the same iterations always get the same answer.
    agreed = False
    #: Whether `fires` may look at the batch, the outputs or the gradients.
    reads_update = True

    def fires(self, manager: Any) -> bool:
        """Return whether the condition holds now."""
        raise NotImplementedError

    def wait(self, manager: Any) -> Wait:
        """Return when the condition could next hold. The default is every iteration."""
        return ALWAYS

    def bind(self, manager: Any, name: str) -> None:
        """Prepare for a run. `name` is this trigger's own, and the same in a resumed run."""

    def leaves(self) -> Iterator["Trigger"]:
        """Yield the triggers that this one is made of."""
        yield self

    @property
    def identity(self) -> int:
        """Triggers with one identity share one answer an iteration."""
        return id(self)

    def __call__(self, manager: Any) -> bool:
        answers, identity, iteration = manager.answers, self.identity, manager.iteration
        known = answers.get(identity)
        if known is None or known[0] != iteration:
            known = answers[identity] = (iteration, bool(self.fires(manager)))
        return known[1]  # type: ignore[no-any-return]

    # `combined` fills these in: its classes derive from this one.
    _join: dict[str, Callable[[Any, Any], "Trigger"]] = {}  # noqa: RUF012

    def __and__(self, other: Any) -> "Trigger":
        return self._join["&"](self, other)

    def __rand__(self, other: Any) -> "Trigger":
        return self._join["&"](other, self)

    def __or__(self, other: Any) -> "Trigger":
        return self._join["|"](self, other)

    def __ror__(self, other: Any) -> "Trigger":
        return self._join["|"](other, self)


@Adaptable
def keeper_of(function: Any) -> Any:
    """Return what may have a predicate's ``state_dict``. Adapters register their types."""
    return function


class Predicate(Trigger):
    """A function of the manager, or a trigger of ppe. It is asked every iteration."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function, self._keeper = function, keeper_of(function)
        self.stateful = all(hasattr(self._keeper, m) for m in ("state_dict", "load_state_dict"))

    def fires(self, manager: RunView) -> bool:
        return bool(self.function(manager))

    @property
    def identity(self) -> int:
        # Each lookup of a method makes a new object, so it is known by its owner and its name.
        owner = getattr(self.function, "__self__", None)
        if owner is None:
            return id(self.function)
        return hash((id(owner), self.function.__name__))

    def state_dict(self) -> dict[str, Any]:
        return self._keeper.state_dict() if self.stateful else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.stateful:
            self._keeper.load_state_dict(state)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)
