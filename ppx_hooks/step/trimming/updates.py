"""Cuts a run's updates into pieces: to trim them, or because memory has run out."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modules
from ppx_hooks.batches.structure import mover
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.accumulation import Passes, accumulate
from ppx_hooks.step.counting.counter import LossCounter
from ppx_hooks.step.counting.terms import MAIN, Measured, Piece
from ppx_hooks.step.forward import Computation, Outputs
from ppx_hooks.step.trimming import checks, planner
from ppx_hooks.step.trimming.head import plain_batch
from ppx_hooks.step.trimming.pieces import Planned, as_planned, on_device
from ppx_hooks.step.trimming.restoring import Restorer
from ppx_hooks.step.trimming.state import Trimming
from ppx_hooks.step.whole_batch import WholeBatch

Count = Callable[[Any], Any]


class Cutter:
    """Cuts batches by their samples, for a Handler that does not trim.

    Args:
        ranks: All of the run's, which get the same number of pieces.
        count: The Handler's, if the script has given one.

    Attributes:
        largest: The size of the latest update's largest piece that could be cut further, or 0.
        unit: What that size and a bound count.
    """

    def __init__(self, ranks: Ranks, count: Count | None) -> None:
        self._ranks, self._count = ranks, count
        self._given: Sequence[Piece] = ()
        self._pieces: Sequence[Planned] | None = None
        self.unit = "samples"

    @property
    def largest(self) -> int:
        pieces = self._as_planned(self._given) if self._pieces is None else self._pieces
        return max((piece.size for piece in pieces if piece.samples > 1), default=0)

    def _as_planned(self, given: Sequence[Piece]) -> list[Planned]:
        return [as_planned(piece, self._count is not None) for piece in given]

    def cut(
        self, given: Sequence[Piece], most: int | None, computation: Computation, passes: Passes
    ) -> Sequence[Piece]:
        """Return the pieces for an update's batches, each within the bound `most`."""
        self._given, self._pieces = given, None
        if most is None:
            return given
        batches = self._as_planned([piece._replace(on_host=None) for piece in given])
        pieces = planner.by_samples(planner.to_plan(batches), most)
        own = pieces if any(batch.samples for batch in batches) else []
        count = max(self._ranks.exchange("the pieces of an update", len(own) or 1))
        self._pieces = pieces
        filled = planner.with_fillers(own, pieces[-1], count)
        return [on_device(piece, None, self._count) for piece in filled]

    def computing(self, computation: Computation) -> Computation:
        """Return a computation that takes the pieces."""
        return computation

    def note(self, index: int, measured: Measured) -> None:
        """Hear of the forward pass of a piece."""

    def outputs(self, last: Outputs | None, loss: Tensor, target_of: Any) -> Outputs | None:
        """Return what extensions see of the update, given the outputs of its `last` piece."""
        return last


class Trimmer(Cutter):
    """Cuts the updates of one loss with the planner.

    Args:
        job: Without a trial, which this class adds.
        name: That of the loss.
        may_be_edited: Whether the script may change a batch after its move to the device.
    """

    def __init__(
        self,
        trimming: Trimming,
        job: planner.Job,
        name: str,
        count: Count | None,
        may_be_edited: bool,
    ) -> None:
        super().__init__(job.ranks, count)
        self._trimming, self._job, self._may_be_edited = trimming, job, may_be_edited
        self._move = mover(modules.device_of(job.models))
        verdicts = trimming.verdicts(name)
        job = job._replace(trial=self._trial, checking=self._checking)
        self._planner = planner.Planner(job, trimming.max_tokens, trimming.hook, verdicts)
        self._restorer: Restorer | None = None
        self._first = 0

    @property
    def largest(self) -> int:
        return self._planner.largest

    def cut(
        self, given: Sequence[Piece], most: int | None, computation: Computation, passes: Passes
    ) -> Sequence[Piece]:
        self._given, self._computation, self._passes = given, computation, passes
        if self._may_be_edited:
            given = [piece._replace(on_host=None) for piece in given]
        batches = self._as_planned(given)
        plan = self._planner.plan(batches, most, self._repeats)
        self._pieces, self._restorer = plan.pieces, None
        self.unit = "samples" if plan.table is None else "positions"
        is_cut = any(piece.given is None and piece.samples for piece in plan.pieces)
        if plan.table is not None and plan.verdict.split and is_cut and self._job.reader:
            samples = planner.to_plan(batches)[-1].samples
            self._restorer = Restorer(plan.table, plan.verdict.layout, samples)
            self._first = plan.first
        return [on_device(piece, self._move, self._count) for piece in plan.pieces]

    def _repeats(self) -> float:
        """A function of the whole batch takes a second forward pass if there are several pieces."""
        verdict = self._passes.counter.verdict
        return 4 / 3 if verdict is not None and verdict.most_joined else 1

    def computing(self, computation: Computation) -> Computation:
        return self._trimming.hook.around(computation)

    def note(self, index: int, measured: Measured) -> None:
        if self._restorer is not None and self._pieces and isinstance(measured.result, Outputs):
            if (piece := self._pieces[index]).samples and index >= self._first:
                self._restorer.add(piece, measured.result.output, measured.terms[MAIN].count)

    def outputs(self, last: Outputs | None, loss: Tensor, target_of: Any) -> Outputs | None:
        restorer, self._restorer = self._restorer, None
        if last is None or restorer is None:
            return last
        batch = [piece for piece in self._given if piece.samples or piece is self._given[0]][-1]
        return Outputs(restorer.result(), target_of(batch.batch), loss)

    # The checks.

    @contextlib.contextmanager
    def _checking(self, sample: Planned, check: checks.TrimCheck) -> Iterator[None]:
        """Find out on a few untrimmed rows what the loss is a mean over, unless that is known.

        Not every loss can be run on such rows, so the run takes that over only if the check passes.
        """
        counter, self._examined = self._passes.counter, self._passes.counter.apart()
        if counter.verdict is None:
            pieces = [on_device(sample, self._move, self._count)]
            self._examined.prepare(self._computation, pieces, self._passes.ranks, is_joined=True)
        yield
        found, known = self._examined.verdict, counter.setting.knowledge
        if counter.verdict is None and found is not None and not found.is_open and check.may_split:
            known.load_state_dict(
                self._examined.setting.knowledge.state_dict() | {"said": known.said}
            )
            counter.say_once(found.line())

    def _trial(self, planned: Sequence[Planned]) -> checks.Trial:
        """Make the passes of an update of these pieces, and take the gradients away again."""
        pieces = [on_device(piece, self._move, self._count) for piece in planned]
        computation, ranks = self.computing(self._computation), self._passes.ranks
        counter = self._examined.apart()
        counter.setting.knowledge.wait = 2  # No trial may start another look at the loss.
        seen: dict[int, Measured] = {}

        def forward(index: int) -> Measured:
            measured = (
                whole.measure(index) if whole else counter.measure(computation, pieces[index])
            )
            seen[index] = measured
            return measured

        own: Any = {"forward": forward, "pieces": pieces, "counter": counter}
        passes = self._passes._replace(**own, backward=Tensor.backward, note_joined=lambda _: None)
        parameters = [p for each in passes.optimizers for p in modules.parameters_of(each)]
        try:
            with self._trimming.precisely(passes.models), reports_apart() as reports:
                whole = prepared(counter, computation, pieces, ranks, is_joined=True)
                loss = accumulate(passes)[0]
            gradients = [checks.glimpse(parameter.grad) for parameter in parameters]
        finally:
            for optimizer in passes.optimizers:
                optimizer.zero_grad()
        results = [each.result for each in seen.values() if isinstance(each.result, Outputs)]
        outputs = [result.output for result in results] if self._job.reader else []
        return checks.Trial([loss], checks.totals(seen.values()), reports, outputs, (), gradients)


def prepared(
    counter: LossCounter,
    computation: Computation,
    pieces: Sequence[Piece],
    ranks: Ranks,
    is_joined: bool,
) -> WholeBatch | None:
    """Prepare for an update's passes. Return what makes them if they are joined at the outputs."""
    plain = [piece._replace(batch=plain_batch(piece.batch)) for piece in pieces]
    counter.prepare(computation, plain, ranks, is_joined)
    if not is_joined or counter.verdict is None or not counter.verdict.most_joined:
        return None
    whole = WholeBatch(computation, pieces, counter, ranks)
    return whole if whole.is_possible else None
