"""Tells the user of each compile, and keeps what has been compiled."""

import time
from collections.abc import Callable
from typing import Any

from torch import fx


class CompileProgress:
    """The compiles of one subject, such as "the update".

    Attributes:
        traced: For each graph since it was last emptied, its digest and whether that was known.
    """

    def __init__(self, subject: str, say: Callable[[str], None]) -> None:
        self._subject, self._say = subject, say
        self._compiled: dict[str, Any] = {}
        self._said: set[str] = set()
        self._start: float | None = None
        self.traced: list[tuple[str, bool]] = []

    def begin(self) -> None:
        """Say that tracing starts, which alone takes seconds on a large model."""
        if self._start is None:
            self._start = time.perf_counter()
            self._say(f"Compiling {self._subject}: tracing.")

    def compiled(
        self, digest: str, graph: fx.GraphModule, build: Callable[[], Any], reuse: bool = True
    ) -> Any:
        """Return ``build()``, or with `reuse` what it gave for the same graph before."""
        self.traced.append((digest, digest in self._compiled))
        start, self._start = self._start or time.perf_counter(), None
        if digest not in self._compiled or not reuse:
            size = len(graph.graph.nodes)
            self._say(f"Compiling {self._subject}: making code for {size:,} operations.")
            self._compiled[digest] = build()
            self._say(f"Compiled {self._subject} in {time.perf_counter() - start:.1f} s.")
        return self._compiled[digest]

    def fall_back(self, form: str, why: str) -> None:
        """Say once in which form the subject runs, and why."""
        if form not in self._said:
            self._said.add(form)
            self._say(f"{self._subject[0].upper()}{self._subject[1:]} {form}: {why.rstrip('.')}.")
