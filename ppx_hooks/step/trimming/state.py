"""What a Handler keeps for trimming, and the hint for one that does not trim."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks.batches.structure import by_path
from ppx_hooks.step.stepper import Precision
from ppx_hooks.step.trimming.checks import TrimVerdict
from ppx_hooks.step.trimming.head import HeadHook


class Trimming:
    """The settings and the verdicts of a Handler with ``trim=True``."""

    def __init__(self, max_tokens: int | None, precision: Precision) -> None:
        self.max_tokens, self._precision = max_tokens, precision
        self.hook = HeadHook()
        self._verdicts: dict[str, dict[str, TrimVerdict]] = {}

    def verdicts(self, loss: str) -> dict[str, TrimVerdict]:
        """Return those of a loss, by the form of a batch. Checkpoints hold what is added."""
        return self._verdicts.setdefault(loss, {})

    def say_unbounded(self, say: Callable[[str], None], where: str) -> None:
        """Say where batches go whole, if the script relies on a bound."""
        if self.max_tokens is not None:
            say(f"max_tokens is not kept in {where}.")

    def state_dict(self) -> dict[str, Any]:
        """Return the verdicts."""
        return {
            loss: {form: verdict._asdict() for form, verdict in own.items()}
            for loss, own in self._verdicts.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what `state_dict` gave. An empty state forgets everything."""
        for own in self._verdicts.values():
            own.clear()
        for loss, saved in state.items():
            self.verdicts(loss).update({form: TrimVerdict(**each) for form, each in saved.items()})

    @contextlib.contextmanager
    def precisely(self, models: Sequence[nn.Module]) -> Iterator[None]:
        """Leave out autocast if the weights allow it, since its rounding hides small changes."""
        dtype, parameters = self._precision.dtype, (p for m in models for p in m.parameters())
        if all(p.dtype in (torch.float32, torch.float64) for p in parameters):
            self._precision.dtype = None
        try:
            yield
        finally:
            self._precision.dtype = dtype


class PaddingHint:
    """Counts the padding in a run's first updates, to say whether trimming would pay."""

    #: The updates that are looked at.
    UPDATES = 16

    def __init__(self) -> None:
        self._tokens = self._positions = 0
        self._is_said = False

    def after(self, batches: Sequence[Any]) -> str | None:
        """Count the masks of these batches. Return a line once a third is padding."""
        for path, mask in by_path(list(batches)).items():
            is_mask = "attention_mask" in str(path[-1]) and isinstance(mask, Tensor)
            if is_mask and mask.is_cpu and mask.ndim == 2:
                self._tokens += int(mask.count_nonzero())
                self._positions += mask.numel()
        if self._is_said or 3 * self._tokens >= 2 * self._positions:
            return None
        self._is_said = True
        return (
            f"{1 - self._tokens / self._positions:.0%} of the positions so far are padding. "
            "Handler(trim=True) makes the same updates without computing it."
        )
