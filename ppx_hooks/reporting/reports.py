"""What a run reports: the current observation, and what each of its values is a mean over."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.internals.reporters import reporter_stack
from ppx_hooks._support.models import devices, modules
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import NO_ADDENDS, NO_COUNTS, Addends, Last, Sum
from ppx_hooks.reporting.windows import Windows

# For each run that is making an update, the reporters of the thread that makes it.
_UPDATING: dict["Reports", list[reporting.Reporter]] = {}


def report(values: Mapping[str, Any], observer: Any = None) -> None:
    """Put values into the current observation, from which the logs take their means::

        report({"train/entropy": entropy, "train/accuracy": (accuracy, count)})

    Another thread may report during an update, as a gradient hook does on an accelerator. Outside
    a run it does nothing. With an `observer`, a module of a model, its name prefixes the keys.
    """
    reporters = reporter_stack()
    if not reporters and len(updating := list(_UPDATING.values())) == 1:
        reporters = updating[0][:]
    if reporters:
        reporters[-1].report(values, observer)


class Reports:
    """Owns the observation, and passes each finished one on to the windows.

    Args:
        ranks: Gives the ranks whose means are joined.

    Attributes:
        observation: What has been reported in this iteration.
        counts: The keys that the update reported, and what each is a mean over.
        addends: By key, a value of the update that is a sum of several means, and those means.
        kinds: The keys of the observation that were reported as `Last` or as `Sum`.
        keys: Every key that the run has reported.
        is_kept_open: Whether the observation waits for the next iteration.
    """

    def __init__(self, ranks: Callable[[], Ranks]) -> None:
        self.reporter: reporting.Reporter = _Reporter(self)
        self.observation: dict[str, Any] = self.reporter.observation
        self.counts: Mapping[str, Any] = NO_COUNTS
        self.addends: Mapping[str, tuple[Any, Addends]] = NO_ADDENDS
        self.kinds: dict[str, str] = {}
        self.keys: set[str] = set()
        self.windows = Windows(self, ranks)
        self.is_kept_open = False

    def open(self) -> None:
        """Start a new observation, unless one is kept open for this moment."""
        if self.is_kept_open:
            self.is_kept_open = False
        else:
            self.observation = self.reporter.observation = {}

    def add(self, values: Mapping[str, Any]) -> None:
        """Put values into the observation. A `Last` or a `Sum` shows there as its bare value."""
        for key, value in values.items():
            if type(value) is Last or type(value) is Sum:
                self.kinds[key], value = value.kind, value.value
            self.observation[key] = _joined(value)

    def replace(self, values: Mapping[str, Any]) -> None:
        """Make the observation hold just these values. It stays the same dict for its readers."""
        values = dict(values)
        self.observation.clear()
        self.add(values)

    def admit_other_threads(self, admit: bool) -> None:
        """Begin or end the time in which `report` on another thread reaches this one's reporter."""
        if admit:
            _UPDATING[self] = reporter_stack()
        else:
            _UPDATING.pop(self, None)

    def weigh(
        self, count: Any, exceptions: Mapping[str, Any], addends: Mapping[str, Addends]
    ) -> None:
        """Make all that has been reported so far a mean over `count`, but for the `exceptions`."""
        # An evaluation may run the model before a log reads these.
        devices.make_lasting(self.observation)
        counts = self.counts = dict.fromkeys(self.observation, devices.lasting(count))
        for key, own in exceptions.items():
            counts[key] = devices.lasting(own)
        if addends:
            observation = self.observation
            self.addends = {k: (observation[k], devices.lasting(v)) for k, v in addends.items()}

    def close(self) -> None:
        """Add the finished iteration's observation to every window."""
        self.note_keys()
        self.windows.record()
        self.counts, self.addends, self.kinds = NO_COUNTS, NO_ADDENDS, {}

    def discard(self) -> None:
        """Drop the observation of an iteration that is given up."""
        self.is_kept_open, self.counts, self.kinds = False, NO_COUNTS, {}
        self.addends = NO_ADDENDS
        self.admit_other_threads(False)
        self.open()

    def reopen(
        self, values: dict[str, Any], counts: dict[str, Any], kinds: dict[str, str], counted: bool
    ) -> None:
        """Go on with a saved observation. If it is `counted`, the windows hold it already."""
        self.observation = self.reporter.observation = dict(values)
        self.counts, self.kinds, self.is_kept_open = dict(counts), dict(kinds), not counted
        self.addends = NO_ADDENDS
        if counted:
            self.windows.skip_current()

    def note_keys(self) -> None:
        """Add the observation's keys to `keys`."""
        for key in self.observation.keys() - self.keys:
            if not isinstance(key, str):
                raise TypeError(
                    f"A value was reported under {key!r}. Keys must be text, as in 'class/{key}'."
                )
            self.keys.add(key)

    def warn_outside(self) -> Callable[[], Any]:
        """Warn of each key that is reported where no reporter listens. Return what ends that."""
        stack, outside = reporter_stack(), _Outside()
        stack.insert(0, outside)
        return weakref.finalize(self, stack.remove, outside)


def _joined(value: Any) -> Any:
    """Join a sharded scalar while all ranks are here. Some of its readers run only on rank 0."""
    if type(value) is tuple:
        return tuple(map(_joined, value))
    is_scalar = modules.is_sharded(value) and value.numel() == 1
    return modules.joined(value).detach() if is_scalar else value


class _Reporter(reporting.Reporter):
    def __init__(self, reports: Reports) -> None:
        super().__init__()
        self._reports = reports

    def report(self, values: Mapping[str, Any], observer: Any = None) -> None:
        if self.observation is not self._reports.observation:
            super().report(values, observer)  # A micro-batch, say, has an observation of its own.
        elif observer is None:
            # Detaching a sharded sum may join it where it lies, so only a graph is cut off.
            self._reports.add(
                {
                    k: v.detach() if isinstance(v, Tensor) and v.requires_grad else v
                    for k, v in values.items()
                }
            )
        else:
            with self.scope(named := {}):  # type: ignore[var-annotated]
                super().report(values, observer)
            self._reports.add(named)


class _Outside(reporting.Reporter):
    """Gets what a hand-written loop reports between two iterations."""

    def __init__(self) -> None:
        super().__init__()
        self._own = self.observation
        self._warned: set[str] = set()

    def report(self, values: Mapping[str, Any], observer: Any = None) -> None:
        if self.observation is not self._own:  # The script collects them with report_scope.
            super().report(values)
        elif new := sorted(map(str, set(values) - self._warned)):
            self._warned.update(values)
            warnings.warn(
                f"{', '.join(new)}: reported outside run_iteration, which reaches no log. Report "
                "it in the block or from an extension. To evaluate, register "
                "manager.extend(Evaluator(handler, model, loader=val_loader)).",
                stacklevel=3,
            )
