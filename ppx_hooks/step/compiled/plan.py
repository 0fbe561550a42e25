"""The decisions about what to compile, which a checkpoint holds.

Compiled and eager code round differently. For an exact resume, the form of an update must follow
from the run's history, and never from what this process happens to have compiled.
"""

import dataclasses
from typing import Any

from torch import Tensor

from ppx_hooks._support.internals import compiler
from ppx_hooks.batches.structure import leaves, map_batch

#: The most variants of one loss that are compiled in a run.
MOST_VARIANTS = 16
#: The calls of a new graph that are checked. A value that a graph has wrongly made a constant is
#: still right in the first.
CHECKED_CALLS = 3
# Shapes get a graph once they have come this often, and in this share of the batches.
_OFTEN, _SHARE = 3, 0.25

#: The dimensions that vary, each as (the number of a tensor in the batch, the dimension).
Varying = tuple[tuple[int, int], ...]


@dataclasses.dataclass(slots=True)
class CompilePlan:
    """What has happened to one loss, or to one optimizer step, so far.

    Attributes:
        not_whole, not_compiled, not_varying: Why it cannot be one graph, cannot be compiled, or
            cannot be compiled for sizes that vary. Empty while it can.
        not_joined: Why its step cannot be in the graph of its passes.
        checks: How many of the next compiled calls are to be checked against eager code.
        shapes: Those of the first batch, which have a graph of their own if they are common.
        all_batches, like_first: How many have come at all, and how many had those shapes.
        varying, odd_dimensions: Those that vary in the graph for other shapes, and in the data.
        batches, odd_batches: How many have come since `varying` changed, and had no graph.
        graphs: A digest of each graph that has been compiled.
        recompiled: Whether the latest call had to be traced again, and gave a known graph.
    """

    not_whole: str = ""
    not_compiled: str = ""
    not_varying: str = ""
    not_joined: str = ""
    checks: int = CHECKED_CALLS
    shapes: list[tuple[int, ...]] | None = None
    all_batches: int = 0
    like_first: int = 0
    varying: Varying = ()
    odd_dimensions: Varying = ()
    batches: int = 0
    odd_batches: int = 0
    graphs: list[str] = dataclasses.field(default_factory=list)
    variants: int = 0
    recompiled: bool = False

    def place(self, batch: Any) -> Varying | None:
        """Return the dimensions that vary in the graph for a batch, or None to run it eagerly.

        A rare shape, such as that of an epoch's last batch, is not worth a compile. The first
        batch runs eagerly too, since lazy layers and caches are filled in it.
        """
        shapes = [tuple(leaf.shape) for leaf in leaves(batch) if isinstance(leaf, Tensor)]
        is_first, self.shapes = self.shapes is None, shapes if self.shapes is None else self.shapes
        self.batches += 1
        self.all_batches += 1
        if shapes == self.shapes:
            self.like_first += 1
            if is_first:
                return None
            is_common = self.like_first >= max(_OFTEN, _SHARE * self.all_batches)
            if is_common or self.like_first == self.all_batches or self.not_varying:
                return ()
        elif self.not_varying or not self._can_vary_to(shapes):
            return None
        # The compiler treats the sizes 0 and 1 apart.
        return None if any(shapes[n][d] < 2 for n, d in self.varying) else self.varying or None

    def _can_vary_to(self, shapes: list[tuple[int, ...]]) -> bool:
        """Return whether `varying` covers some shapes. It grows once others have become common."""
        assert self.shapes is not None
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return False
        differing = {
            (number, dimension)
            for number, pair in enumerate(zip(shapes, self.shapes, strict=True))
            for dimension, (size, first) in enumerate(zip(*pair, strict=True))
            if size != first
        }
        if not differing.issubset(self.varying):
            self.odd_batches += 1
            self.odd_dimensions = tuple(sorted(differing.union(self.odd_dimensions)))
            if self.odd_batches < max(_OFTEN, _SHARE * self.batches):
                return False
            self.varying, self.odd_batches, self.batches = self.odd_dimensions, 0, 0
            self.checks = CHECKED_CALLS
        return True

    def copy_of(self, batch: Any, varying: Varying) -> Any:
        """Return a batch of the same data, whose varying dimensions are marked for the compiler.

        Its containers and tensors are new objects, so a pass may pop or reshape them.
        """
        assert self.shapes is not None

        def alias(part: Any) -> Any:
            if not isinstance(part, Tensor):
                return part
            return part if part.requires_grad else part.detach()

        batch = map_batch(batch, alias)
        tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)]
        for number, dimension in varying:
            compiler.mark_varying(
                tensors[number], dimension, max(self.shapes[number][dimension], 2)
            )
        return batch

    def give_up(self, field: str, why: str) -> None:
        """Rule out a form. The one that takes its place is checked in turn."""
        setattr(self, field, why)
        self.checks = CHECKED_CALLS

    def needs_check(self, traced: list[tuple[str, bool]]) -> bool:
        """Return whether to check a call that has traced these graphs so far."""
        return self.checks > 0 or any(digest not in self.graphs for digest, _ in traced)

    def note(self, traced: list[tuple[str, bool]], was_checked: bool) -> None:
        """Count the graphs of one call, each with whether this process had traced it before."""
        if not traced and not was_checked:
            self.recompiled = False
            return
        new = [digest for digest, _ in traced if digest not in self.graphs]
        # A resumed process traces known graphs again. That counts only where the last call did so.
        self.recompiled = any(again or self.recompiled for _, again in traced) and not new
        self.graphs += new
        self.checks = (CHECKED_CALLS if new else self.checks) - was_checked
        self.variants += bool(new) or self.recompiled
        if self.variants >= MOST_VARIANTS and not self.not_compiled:
            self.not_compiled = (
                f"it has been compiled {MOST_VARIANTS} times, since Python values that it reads "
                "keep changing. Keep those in tensors, such as buffers"
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the fields."""
        return dataclasses.asdict(self)
