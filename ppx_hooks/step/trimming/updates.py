"""Cuts a run's updates into pieces: to trim them, or because memory has run out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks.step.accumulation import Passes, make_passes
from ppx_hooks.step.counting.terms import MAIN, Measured, Piece
from ppx_hooks.step.forward import Computation, Outputs
from ppx_hooks.step.trimming.checks import Trial, TrimVerdict, glimpse
from ppx_hooks.step.trimming.head import with_all_labels
from ppx_hooks.step.trimming.planner import Job, Plan, Planner
from ppx_hooks.step.trimming.rows import RowTable
from ppx_hooks.step.trimming.state import Trimming
from ppx_hooks.step.whole_batch import WholeBatch


class Prepared(NamedTuple):
    """The pieces of an update, with a computation that takes them.

    Attributes:
        whole: Joins their outputs, if the loss is a function of the whole batch and that can be.
    """

    pieces: Sequence[Piece]
    computation: Computation
    whole: WholeBatch | None


class Cutter(Planner):
    """Plans the updates of the loss with that `name`.

    Args:
        may_be_edited: Whether the script may change a batch after its move to the device.
    """

    is_training = True

    def __init__(
        self,
        trimming: Trimming | None,
        job: Job,
        name: str,
        reader: str | None,
        may_be_edited: bool,
    ) -> None:
        super().__init__(trimming, job, trimming.verdicts(name) if trimming else {}, reader)
        self._may_be_edited = may_be_edited
        self._plan: Plan | None = None
        self._uncut: Sequence[Piece] = ()

    @property
    def largest(self) -> int:
        """The size of the latest update's largest piece that has several rows, or 0."""
        sizes = [size for size in map(self._samples, self._uncut) if size > 1]
        return max(sizes, default=0) if self._uncut else self._largest

    def cut(
        self, given: Sequence[Piece], most: int | None, computation: Computation, passes: Passes
    ) -> Prepared:
        """Cut an update's batches into pieces within the bound `most`, and prepare the counter."""
        if self._trimming is None and most is None:
            self._uncut, self._plan = given, None
            return self._prepared(given, computation, passes)
        self._computation, self._passes, self._uncut, self._plan = computation, passes, (), None
        if self._may_be_edited:
            given = [piece._replace(on_host=None) for piece in given]
        self._plan = self.plan(given, most)
        cut = self._prepared(self._plan.pieces, computation, passes)
        if cut.whole is None and self._needs_whole_batches(len(cut.pieces)):
            self._job.say(
                "Where the loss cannot get the joined outputs, trim keeps the loader's batches, "
                "even beyond any max_tokens."
            )
            self._plan = self.plan(given, most, trims=False)
            cut = self._prepared(self._plan.pieces, computation, passes)
        return cut

    def _prepared(
        self, pieces: Sequence[Piece], computation: Computation, passes: Passes, joins: bool = False
    ) -> Prepared:
        counter, ranks, plain, whole = passes.counter, passes.ranks, pieces, None
        is_joined = joins or len(pieces) > 1 or ranks.size > 1
        if self._trimming is not None:
            computation = self._trimming.hook.around(computation)
            plain = list(map(with_all_labels, pieces))
        counter.prepare(computation, plain, ranks, is_joined)
        if is_joined and counter.verdict is not None and counter.verdict.most_joined:
            whole = WholeBatch(computation, pieces, counter, ranks)
        return Prepared(pieces, computation, whole if whole and whole.is_possible else None)

    def _needs_whole_batches(self, pieces: int) -> bool:
        """Return whether pieces that are not joined at their outputs would change the loss.

        The check has joined a few rows, but a real update may be too large or too varied for that.
        """
        loss = self._passes.counter.verdict
        if loss is None or not (loss.most_joined or loss.depends_on_pieces):
            return False
        may_split = any(verdict.split for verdict in self._verdicts.values())
        return may_split and (pieces > 1 or self._passes.ranks.size > 1)

    def note(self, index: int, measured: Measured) -> None:
        """Hear of the forward pass of a piece."""
        if self._plan and self._plan.restorer and isinstance(measured.result, Outputs):
            self._plan.restorer.add(index, measured.result.output, measured.terms[MAIN].count)

    def outputs(self, last: Outputs | None, loss: Tensor, target_of: Any) -> Outputs | None:
        """Return what extensions see of the update, given the outputs of its `last` piece."""
        plan, self._plan = self._plan, None
        if last is None or plan is None or plan.restorer is None or plan.restorer.is_whole:
            return last
        return Outputs(plan.restorer.result(), target_of(plan.batch), loss)

    def _repeats(self, passes: int) -> float:
        """A function of the whole batch takes a second forward pass if there are several pieces."""
        verdict = self._passes.counter.verdict
        return 4 / 3 if passes > 1 and verdict is not None and verdict.most_joined else 1

    def _check(self, sample: RowTable, for_loss: RowTable, tries_head: bool) -> TrimVerdict | None:
        """First find out on a few untrimmed rows what the loss is a mean over, if that is unknown.

        Not every loss can be run on such rows, so the run takes that over only if the check passes.
        """
        self._largest = min(sample.whole.size, self._most)
        for optimizer in self._passes.optimizers:
            optimizer.zero_grad()  # The last update's gradients would wait in memory.
        counter, self._examined = self._passes.counter, self._passes.counter.apart()
        if counter.verdict is None:
            pieces = [self._piece(for_loss.whole)]
            self._examined.prepare(self._computation, pieces, self._passes.ranks, is_joined=True)
        verdict = super()._check(sample, for_loss, tries_head)
        found, known = self._examined.verdict, counter.setting.knowledge
        if verdict and verdict.split and counter.verdict is None and found and not found.is_open:
            learned = self._examined.setting.knowledge.state_dict()
            known.load_state_dict(learned | {"said": known.said})
            counter.say_once(found.line())
        return verdict

    def _trial(self, plan: Plan) -> Trial:
        counter, self._plan = self._examined.apart(), plan
        counter.setting.knowledge.wait = 2  # No trial may start another look at the loss.
        seen: dict[int, Measured] = {}

        def forward(n: int) -> Measured:
            seen[n] = whole.measure(n) if whole else counter.measure(computation, pieces[n])
            self.note(n, seen[n])
            return seen[n]

        own: Any = {"forward": forward, "pieces": plan.pieces, "counter": counter}
        passes = self._passes._replace(**own, backward=Tensor.backward, note_joined=lambda _: None)
        pieces, computation, whole = self._prepared(
            plan.pieces, self._computation, passes, joins=True
        )
        loss = make_passes(passes).loss
        parameters = [p for each in passes.optimizers for p in modules.parameters_of(each)]
        gradients = [glimpse(parameter.grad) for parameter in parameters]
        return Trial(loss, list(seen.values()), counter.verdict, gradients)
