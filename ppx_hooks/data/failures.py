"""Batches that fail to load: carrying on after them, and saying where each batch came from."""

import dataclasses
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ppx_hooks._support.console.secrets import masked

# These tell of a mistake in the code, or of the process, and not of what a file holds.
_NEVER_THE_DATA = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    MemoryError,
    NameError,
    NotImplementedError,
    RecursionError,
    SyntaxError,
    TypeError,
)


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The errors that cost one batch. Without `errors`, all but those that are typical of bugs."""

    errors: tuple[type[Exception], ...] | None = None

    def covers(self, error: Exception) -> bool:
        """Return whether to go on after `error`."""
        if self.errors is None:
            return not isinstance(error, _NEVER_THE_DATA)
        return isinstance(error, self.errors)


@dataclasses.dataclass(frozen=True)
class Failure:
    """Takes the place of a batch that could not be loaded.

    Attributes:
        error, trace: The exception in one line, and with its traceback.
        samples: The indices of the batch, if it has any.
        at_fault: Those of them that also fail when they are read alone.
    """

    error: str
    trace: str
    samples: Any = None
    at_fault: list[Any] | None = None


#: By rank, why it has no batch. If no rank has one, those that had run out anyway have None.
Failures = Mapping[int, Failure | None]


class Origin(NamedTuple):
    """Where a batch came from.

    Attributes:
        passes, position: The passes over the loader, and the batches of this pass, before it.
        samples: Its indices, if the loader reads by index.
        failures: Empty, unless the loader has failed at this place on some rank.
    """

    passes: int
    position: int
    samples: Any
    failures: Failures


class Forgiving:
    """Calls ``fetch(index)``, and returns a `Failure` where that raises an error of the data.

    Args:
        dataset: The map-style dataset that `fetch` reads in batches, if it does.
        is_stream: Whether an error may end the data, as it ends a generator.
    """

    def __init__(
        self, fetch: Callable[[Any], Any], tolerance: Tolerance, dataset: Any, is_stream: bool
    ) -> None:
        self._fetch, self._tolerance = fetch, tolerance
        self._dataset, self._is_stream = dataset, is_stream
        self._ahead: list[Any] = []

    def __call__(self, index: Any) -> Any:
        try:
            batch = self._ahead.pop() if self._ahead else self._fetch(index)
            if isinstance(batch, Exception):
                raise batch
        except Exception as error:
            if isinstance(error, StopIteration) or not self._tolerance.covers(error):
                raise
            if self._is_stream and not getattr(error, FROM_COLLATE, False):
                self._check_stream_goes_on(error, index)
            return self._failure(error, index)
        return batch

    def _check_stream_goes_on(self, error: Exception, index: Any) -> None:
        """Read the next batch early. Skipping must not cost the rest of the pass unnoticed."""
        try:
            self._ahead.append(self._fetch(index))
        except StopIteration:
            raise DeadStreamError(
                f"The training stream has ended with {_one_line(error)}. A generator cannot go on "
                "after an error, so that batch cannot be skipped. Catch the error inside the "
                "stream, or decode the samples in the loader's collate_fn."
            ) from error
        except Exception as later:
            self._ahead.append(later)

    def _failure(self, error: Exception, index: Any) -> Failure:
        trace = masked("".join(traceback.format_exception(error)))
        if self._is_stream:
            return Failure(_one_line(error), trace)
        at_fault = None if self._dataset is None else list(filter(self._fails, index))
        return Failure(_one_line(error), trace, index, at_fault)

    def _fails(self, index: Any) -> bool:
        dataset = self._dataset
        try:
            dataset.__getitems__([index]) if getattr(dataset, "__getitems__", 0) else dataset[index]
        except Exception:
            return True
        return False


class DeadStreamError(RuntimeError):
    """A stream has raised an error, and gives nothing more."""


#: The attribute that marks an error of a ``collate_fn``, which leaves the stream before it whole.
FROM_COLLATE = "raised_in_collate_fn"


def _one_line(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(masked(str(error)).split())
    return f"{type(error).__name__}: {text[:300]} (in {frame.name}, line {frame.lineno})"
