"""Random numbers for evaluations and samples, which leave those of training alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ppx_hooks._support.models import devices
from ppx_hooks._support.rng import GlobalGenerators, reseed
from ppx_hooks.manager.parts import Parts


def seed_generators(device: torch.device, *entropy: int) -> None:
    """Seed the generators that ``GlobalGenerators(device=device)`` can put back, and no others."""
    if devices.is_accelerator(device):
        reseed(*entropy)
    else:
        GlobalGenerators().seed(*entropy)


class SideDraws:
    """A random stream beside that of training, which starts anew at each iteration.

    It follows from the script's seed, the iteration and the rank, so it needs no saving.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._iteration: int | None = None
        self._state: dict[str, Any] = {}
        self._is_in_use = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Have a block draw from it, unless that is part of an update, or outside the run."""
        parts, progress = self._parts, self._parts.progress
        if self._is_in_use or parts.update.is_running or progress.stage in ("new", "ended"):
            yield
            return
        device, iteration = parts.components.device, progress.iteration
        generators = GlobalGenerators(device=device)
        with generators.preserved():
            if iteration == self._iteration:
                generators.restore(self._state)
            else:
                seed_generators(device, torch.initial_seed(), iteration, parts.ranks.data.rank)
            self._is_in_use = True
            try:
                yield
            finally:
                self._is_in_use = False
            self._iteration, self._state = iteration, generators.capture()
