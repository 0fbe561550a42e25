"""The planner: from the batches of an update to the pieces that compute it.

A plan depends on the data, the settings and the verdicts, and never on a clock.
"""

import abc
import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from ppx_hooks._support.models import modules
from ppx_hooks.batches.splitting import CannotSplitError, even_ranges
from ppx_hooks.batches.structure import batch_size, mover, shallow_copy
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting.terms import IGNORED, Piece, is_zero
from ppx_hooks.step.trimming import grouping, head
from ppx_hooks.step.trimming.checks import Trial, TrimCheck, TrimVerdict
from ppx_hooks.step.trimming.restoring import Restorer
from ppx_hooks.step.trimming.rows import Cut, RowTable
from ppx_hooks.step.trimming.state import Trimming

# The fixed cost of a pass, in positions. An accelerator idles through a small pass while the host
# launches its kernels.
_PASS_COST_ON_CPU, _PASS_COST_ON_ACCELERATOR = 20, 1024
# However small it is, a backward pass also makes and adds up a gradient for each trained weight. On
# a CPU that takes as long as this many positions, if all weights are trained.
_GRADIENT_COST_ON_CPU = 120
# The loader's batches are kept unless other pieces cost less than this share of them.
_WORTHWHILE = 0.97
# On a CPU, a pass of this many positions is as efficient as a larger one, and takes less memory.
_AMPLE_ON_CPU = 384
_ROWS_FOR_CHECK, _ROWS_FOR_LOSS = 3, 5
_UNBOUNDED = 2**62


class Job(NamedTuple):
    """What pieces are planned for.

    Attributes:
        ranks: Those that make their passes together, and so get the same number of pieces.
        say: Prints a line, unless it has been printed before.
        given_count: The Handler's `count`, if the script has given one.
        owners: What may hold state beside the models, which a check must leave as it is.
    """

    models: Sequence[nn.Module]
    ranks: Ranks
    say: Callable[[str], None]
    given_count: Callable[[Any], Any] | None = None
    owners: Sequence[Any] = ()


class Plan(NamedTuple):
    """The pieces that compute some batches, on the device.

    Attributes:
        batch: The last of those batches, on the device.
        restorer: Puts its output together, if something reads that.
        fillers: How many of the last pieces only keep this rank in step with the others.
    """

    pieces: list[Piece]
    batch: Any
    restorer: Restorer | None = None
    fillers: int = 0


class Planner(abc.ABC):
    """Plans the updates of one loss, or the batches of one evaluation.

    Args:
        trimming: Without it, batches are only split by their samples, to keep within a bound.
        verdicts: By the form of a batch, what the checks have found. The planner adds to it.
        reader: The name of something that wants more of the model than its loss, if any.

    Attributes:
        unit: What the size of a piece and a bound count, in the latest plan.
    """

    is_training = False

    def __init__(
        self,
        trimming: Trimming | None,
        job: Job,
        verdicts: dict[str, TrimVerdict],
        reader: str | None,
    ) -> None:
        self._trimming, self._job, self._verdicts, self._reader = trimming, job, verdicts, reader
        self._max_tokens = (trimming and trimming.max_tokens) or _UNBOUNDED
        self._is_bounded = self._max_tokens < _UNBOUNDED
        self._head = head.find_head(job.models) if trimming else None
        self._has_decoder = head.has_decoder(job.models)
        self._device = modules.device_of(job.models)
        self._move = mover(self._device)
        self._most, self._allowed = _UNBOUNDED, verdicts
        self._largest, self.unit = 0, "samples"

    def plan(self, given: Sequence[Piece], most: int | None = None, trims: bool = True) -> Plan:
        """Return pieces for the loader's batches. All ranks call this.

        Args:
            most: A bound on a piece's size that holds even if smaller pieces change the loss.
            trims: False keeps the batches as they are, whatever the checks have allowed.
        """
        # A rank that has no batch for an update gets a filler, which is planned as if it were real.
        real = [piece for piece in given if not (self.is_training and is_zero(piece.samples))]
        self._most, parts = most or _UNBOUNDED, self._as_loaded(real or given[:1])
        self._allowed = self._verdicts if trims else {}
        if self._trimming is not None and trims:
            if self._head is not None and not self._reader:
                self._trimming.hook.install(self._head)
            self._check_new_forms(parts)
        cuts, last = [cut for part in parts for cut in self._cuts(part)], parts[-1][-1]
        count = max(self._job.ranks.exchange("the pieces of an update", len(cuts) if real else 1))
        if real and len(parts) == 1 and len(cuts) < count:
            cuts = self._cuts(parts[0], at_least=count)
        if any(len(cut.rows) == 1 and cut.size > self._max_tokens for cut in cuts):
            self._job.say(
                f"A row that is longer than max_tokens={self._max_tokens}, with any padding that "
                "trim keeps, gets a pass of its own."
            )
        self._largest = max((cut.size for cut in cuts if len(cut.rows) > 1), default=0)
        self.unit = "positions" if last.widths else "samples"
        pieces = list(map(self._piece, cuts)) if real else []
        # Each pass of a sharded model needs every rank.
        spare = (self._piece(cuts[-1]) for _ in range(count - len(pieces)))
        fillers = [piece._replace(batch=shallow_copy(piece.batch), samples=0) for piece in spare]
        verdict, restorer = self._verdict(last.table), None
        if self._reader and real and (verdict.split or cuts[-1] is last):
            restorer = Restorer(cuts, last, verdict.layout)
        return Plan(pieces + fillers, (real or given)[-1].batch, restorer, len(fillers))

    def _as_loaded(self, given: Sequence[Piece]) -> list[list[Cut]]:
        """Return each batch as a cut, in one list for those that can share a table."""
        batches = [piece.batch if piece.on_host is None else piece.on_host for piece in given]
        sizes, table = list(map(self._samples, given)), None
        if self._trimming is not None:
            with contextlib.suppress(CannotSplitError):
                table = RowTable.of(batches, sizes, self._has_decoder, not self._reader)
        if table is None and len(given) > 1:
            return [part for piece in given for part in self._as_loaded([piece])]
        table = table or RowTable.without_axes(batches[0], sizes[0])
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        widths = ([axis.widths[number] for axis in table.axes] for number in range(len(given)))
        found = zip(bounds, widths, given, strict=True)
        return [[Cut(table, range(*rows), own, given=piece) for rows, own, piece in found]]

    def _samples(self, piece: Piece) -> int:
        is_size = self._job.given_count is None and piece.samples
        return int(piece.samples) if is_size else batch_size(piece.batch)

    def _piece(self, cut: Cut) -> Piece:
        """Put a cut on the device. The piece's `on_host` has the labels in their usual places."""
        if cut.given is not None:
            return cut.given
        # The script may pop a key from the batch that it gets, so that is a copy.
        table, move = cut.table.take(cut.rows, cut.widths), self._move or shallow_copy
        on_host, count = table.batch, self._job.given_count
        batch = move(on_host)
        if cut.shift is not None and (path := table.labels) is not None:
            batch = head.scored_batch(batch, path, table.columns[path], cut.shift, move)
        return Piece(batch, len(cut.rows) if count is None else count(on_host), on_host)

    # The cuts that the verdicts allow.

    def _cuts(self, loaded: Sequence[Cut], at_least: int = 1) -> list[Cut]:
        table, cuts = loaded[0].table, []
        verdict = self._verdict(table)
        if verdict.padding and (groups := self._regrouped(loaded, at_least)):
            return [Cut(table, rows, table.needed(rows), verdict.shift) for rows in groups]
        bound = min(self._most, self._max_tokens if verdict.split else _UNBOUNDED)
        for cut in loaded:
            count = -(-len(cut.rows) // max(1, bound // (sum(cut.widths) or 1)))
            if count == 1 and verdict.shift is None:
                cuts.append(cut)
            else:
                ranges = even_ranges(cut.rows, count)
                cuts += [Cut(table, rows, cut.widths, verdict.shift) for rows in ranges]
        return cuts

    def _regrouped(self, loaded: Sequence[Cut], at_least: int = 1) -> list[list[int]] | None:
        """Return the rows of each pass, or None if the loader's batches are about as good."""
        table, given = loaded[0].table, [cut.size for cut in loaded]
        # Without a stated bound, no piece takes more memory than the loader's largest batch.
        bound = ample = min(self._most, self._max_tokens if self._is_bounded else max(given))
        if self._device.type == "cpu" and not self._is_bounded:
            ample = min(bound, max(_AMPLE_ON_CPU, max(given) // 8))
        most_rows = max(len(cut.rows) for cut in loaded) if table.has_other_inputs else table.size
        lengths, pass_cost = table.lengths, self._pass_cost()
        groups = grouping.group(lengths, grouping.Budget(ample, most_rows, pass_cost), at_least)
        sizes = [len(rows) * grouping.width_of(lengths[rows]) for rows in groups]

        def cost(passes: list[int]) -> float:
            return self._repeats(len(passes)) * (sum(passes) + pass_cost * len(passes))

        is_needed = max(given) > bound or at_least > len(given)
        return groups if is_needed or cost(sizes) < _WORTHWHILE * cost(given) else None

    def _pass_cost(self) -> int:
        """Return the cost of a pass for now, since a script may thaw weights at any time."""
        if self._device.type != "cpu":
            return _PASS_COST_ON_ACCELERATOR
        weights = [w for model in self._job.models for w in model.parameters() if self.is_training]
        trained = sum(weight.numel() for weight in weights if weight.requires_grad)
        share = trained / (sum(weight.numel() for weight in weights) or 1)
        return _PASS_COST_ON_CPU + int(_GRADIENT_COST_ON_CPU * share)

    def _repeats(self, passes: int) -> float:
        """Return how much more a position costs than usual, if an update has that many passes."""
        return 1

    # The checks.

    def _tries_head(self, table: RowTable) -> bool:
        if self._head is None or table.labels is None:
            return False
        has_unscored = bool((table.columns[table.labels] == IGNORED).any())
        if has_unscored and self._reader and self.is_training:
            self._job.say(
                f"trim computes all logits, since {self._reader} may read manager.outputs. If it "
                "does not, set its attribute reads_outputs to False, which saves time and memory."
            )
        return has_unscored and not self._reader

    def _form(self, table: RowTable) -> str:
        """Name all that a verdict depends on. Batches of another form get their own check."""
        axes = [(axis.side, list(axis.fills), axis.ignores_padding) for axis in table.axes]
        return repr((axes, self._tries_head(table), bool(self._reader), table.size > 1))

    def _verdict(self, table: RowTable) -> TrimVerdict:
        return self._allowed.get(self._form(table), TrimVerdict())

    def _check_new_forms(self, parts: Sequence[Sequence[Cut]]) -> None:
        """Check each form without a verdict that trimming would change on any rank."""
        due, ranks = dict[str, RowTable](), self._job.ranks
        for part in parts:
            if not (table := part[0].table).axes:
                self._job.say(
                    "trim finds no rows of tokens to cut in the batch. It needs tensors with the "
                    "samples along their first dimension, among them an attention_mask or labels."
                )
            elif (form := self._form(table)) not in self._verdicts:
                due |= {form: table} if self._tries_head(table) or self._regrouped(part) else {}

        def offer() -> tuple[str, tuple[RowTable, RowTable, bool]]:
            form, table = next(iter(due.items()))
            sample = self._sample(table, _ROWS_FOR_CHECK if table.size > 1 else 1)
            return form, (sample, self._rows_for_loss(table), self._tries_head(table))

        while ranks.any("the checks of trimming", bool(due)):
            form, offered = ranks.from_first("a sample", offer if due else None)
            due.pop(form, None)
            if (verdict := self._check(*offered)) is not None:
                self._verdicts[form] = verdict

    def _sample(self, table: RowTable, rows: int) -> RowTable:
        bound = min(self._most, self._max_tokens)
        # The experiment on the loss doubles a lone row.
        return table.sample(rows, bound if rows > 1 else bound // 2)

    def _rows_for_loss(self, table: RowTable) -> RowTable:
        """Return a few untrimmed rows, on which to find out what the loss is a mean over."""
        return self._sample(table, min(_ROWS_FOR_LOSS, table.size))

    def _check(self, sample: RowTable, for_loss: RowTable, tries_head: bool) -> TrimVerdict | None:
        """Return what may be done, and say what may not. None means that the rows cannot tell."""
        job, trimming = self._job, self._trimming
        assert trimming is not None

        def trial(cuts: Sequence[Cut], restorer: Restorer) -> Trial:
            pieces, batch = list(map(self._piece, cuts)), self._piece(sample.whole).batch
            with trimming.precisely(job.models):
                return self._trial(Plan(pieces, batch, restorer if self._reader else None))

        check = TrimCheck(sample, trial, job.models, job.ranks, job.owners)
        verdict = check.verdict(tries_head)
        for line in check.explained(verdict, self._is_bounded):
            job.say(line if self.is_training else f"Outside training, {line}")
        return verdict

    @abc.abstractmethod
    def _trial(self, plan: Plan) -> Trial:
        """Compute the pieces of a check as real ones would be, and feed the plan's restorer."""
