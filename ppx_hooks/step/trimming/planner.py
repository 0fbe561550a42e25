"""The planner: from the batches of an update to the pieces that compute it.

A plan depends on the data, the settings and the verdicts, and never on a clock.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from ppx_hooks._support.models import modules
from ppx_hooks.batches.splitting import CannotSplitError, split
from ppx_hooks.batches.structure import batch_size
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting.terms import IGNORED
from ppx_hooks.step.trimming import checks, grouping, head
from ppx_hooks.step.trimming.checks import Trial, TrimVerdict
from ppx_hooks.step.trimming.grouping import Budget
from ppx_hooks.step.trimming.pieces import Planned, planned
from ppx_hooks.step.trimming.rows import RowTable

# The fixed cost of a pass, in positions. An accelerator idles through a small pass while the host
# launches its kernels.
_PASS_COST_ON_CPU, _PASS_COST_ON_ACCELERATOR = 20, 1024
# However small it is, a backward pass also makes and adds up a gradient for each trained weight. On
# a CPU that takes as long as this many positions, if all weights are trained.
_GRADIENT_COST_ON_CPU = 120
# The loader's batches are kept unless other pieces cost less than this share of them.
_WORTHWHILE = 0.97
# A check and a look at the loss take this many rows, and their padding up to about
# this many positions in all.
_ROWS_FOR_CHECK, _ROWS_FOR_LOSS, _SAMPLE_POSITIONS = 3, 5, 256
# On a CPU, a pass of this many positions is as efficient as a larger one, and takes less memory.
_AMPLE_ON_CPU = 384
_UNBOUNDED = 2**62


class Job(NamedTuple):
    """What pieces are planned for.

    Attributes:
        ranks: Those that make their passes together.
        reader: The name of something that wants more of the model than its loss, if any.
        say: Prints a line, unless it has been printed before.
        trial: Computes some pieces for a check, and leaves nothing behind.
        checking: Gives a context for each check. It also gets a few untrimmed rows.
        owners: What may hold state beside the models, which a check must leave as it is.
    """

    models: Sequence[nn.Module]
    ranks: Ranks
    reader: str | None
    say: Callable[[str], None]
    is_training: bool
    trial: Callable[[Sequence[Planned]], Trial] = lambda pieces: Trial()
    checking: Callable[[Planned, checks.TrimCheck], Any] = lambda *_: contextlib.nullcontext()
    owners: Sequence[Any] = ()


class Plan(NamedTuple):
    """The pieces of an update.

    Attributes:
        table, verdict: Those of the last batch, if it has rows of tokens.
        first: The number of the first piece that was taken from that table.
    """

    pieces: list[Planned]
    table: RowTable | None = None
    verdict: TrimVerdict = TrimVerdict()
    first: int = 0


class _Part(NamedTuple):
    """Batches that can share pieces. `table` is None if they have no rows of tokens."""

    batches: Sequence[Planned]
    table: RowTable | None


class Planner:
    """Plans the updates of one loss, or the batches of one evaluation.

    Args:
        verdicts: By the form of a batch, what the checks have found. The planner adds to it.

    Attributes:
        largest: The `size` of the latest plan's largest piece that has several rows, or 0. During a
            check it is that of the sample.
    """

    def __init__(
        self,
        job: Job,
        max_tokens: int | None,
        hook: head.HeadHook,
        verdicts: dict[str, TrimVerdict],
    ) -> None:
        self._job, self._max_tokens, self._hook, self._verdicts = job, max_tokens, hook, verdicts
        self._head = next(filter(None, map(head.find_head, job.models)), None)
        self._has_decoder = head.has_decoder(job.models)
        self._is_cpu = modules.device_of(job.models).type == "cpu"
        self._most: int | None = None
        self.largest = 0

    def plan(
        self,
        batches: Sequence[Planned],
        most: int | None = None,
        repeats: Callable[[], float] = lambda: 1,
    ) -> Plan:
        """Return pieces for these batches. Every rank gets as many.

        Args:
            most: The most positions in a piece, even if smaller pieces change the loss.
            repeats: Gives how much more a position costs if there are several pieces.
        """
        self._most, self._repeats, self._pass_cost = most, repeats, self._fixed_cost()
        parts, tried = self._parts(to_plan(batches)), set[str]()
        is_filler = not any(batch.samples for batch in batches)
        while True:
            by_part, due = list(map(self._pieces, parts)), self._unchecked(parts, tried)
            pieces = list(itertools.chain(*by_part))
            self.largest = max((piece.size for piece in pieces if piece.samples > 1), default=0)
            own = 1 if is_filler else len(pieces), due is not None
            everyone = self._job.ranks.exchange("the pieces of an update", own)
            if not any(wants_check for _, wants_check in everyone):
                break
            tried.add(self._check(due))
        count, first = max(count for count, _ in everyone), len(pieces) - len(by_part[-1])
        if len(parts) == 1 and len(pieces) < count and not is_filler:
            pieces = self._pieces(parts[0], at_least=count)
        if self._head is not None and any(piece.head for piece in pieces):
            self._hook.install(self._head)
        pieces = with_fillers([] if is_filler else pieces, pieces[-1], count)
        if (table := parts[-1].table) is None:
            return Plan(pieces)
        return Plan(pieces, table, self._verdicts.get(self._form(table), TrimVerdict()), first)

    def exceeds_max_tokens(self, batch: Planned) -> bool:
        """Return whether a batch is too large for one pass."""
        table = None if self._max_tokens is None else self._table([batch])
        return table is not None and table.size * sum(table.widths) > (self._max_tokens or 0)

    def sample_of(self, batch: Planned) -> Planned:
        """Return a few untrimmed rows of a batch that are enough to look at its loss."""
        table = self._table([batch])
        return batch if table is None else self._rows_for_loss(table)

    def _fixed_cost(self) -> int:
        """Return the cost of a pass for now, since a script may thaw weights at any time."""
        if not self._is_cpu:
            return _PASS_COST_ON_ACCELERATOR
        weights = [weight for model in self._job.models for weight in model.parameters()]
        trained = sum(w.numel() for w in weights if w.requires_grad and self._job.is_training)
        share = trained / (sum(weight.numel() for weight in weights) or 1)
        return _PASS_COST_ON_CPU + int(_GRADIENT_COST_ON_CPU * share)

    def _rows_for_loss(self, table: RowTable) -> Planned:
        count = min(_ROWS_FOR_LOSS, table.size)
        few = table.sample(count, _SAMPLE_POSITIONS, self._bound or _UNBOUNDED)
        return Planned(few.batch, few.size)

    def _parts(self, batches: Sequence[Planned]) -> list[_Part]:
        if (table := self._table(batches)) is not None or len(batches) == 1:
            parts = [_Part(batches, table)]
        else:
            parts = [_Part([batch], self._table([batch])) for batch in batches]
        if parts[0].table is None:
            self._job.say(
                "trim finds no rows of tokens to cut in the batch. It needs tensors with the "
                "samples along their first dimension, among them an attention_mask or labels."
            )
        return parts

    def _table(self, batches: Sequence[Planned]) -> RowTable | None:
        given, sizes = [piece.batch for piece in batches], [piece.samples for piece in batches]
        try:
            table = RowTable.of(given, sizes, self._has_decoder, not self._job.reader)
        except CannotSplitError:
            return None
        return table if table.axes else None

    # The pieces that the verdicts allow.

    def _pieces(self, part: _Part, at_least: int = 1) -> list[Planned]:
        if (table := part.table) is None:
            return by_samples(part.batches, self._most)
        verdict = self._verdicts.get(self._form(table), TrimVerdict())
        if verdict.padding and (groups := self._regrouped(part, at_least)):
            return [planned(table, rows, table.needed(rows), verdict.shift) for rows in groups]
        bound = (self._bound if verdict.split else self._most) or _UNBOUNDED
        pieces, start = [], 0
        for number, batch in enumerate(part.batches):
            widths = [axis.widths[number] for axis in table.axes]
            count = -(-batch.samples // max(1, bound // sum(widths)))
            rows, start = range(start, start + batch.samples), start + batch.samples
            if count == 1 and verdict.shift is None:
                pieces.append(batch._replace(rows=rows, widths=widths))
            else:
                pieces += [planned(table, own, widths, verdict.shift) for own in _even(rows, count)]
        return pieces

    @property
    def _bound(self) -> int | None:
        return min(filter(None, (self._most, self._max_tokens)), default=None)

    def _regrouped(self, part: _Part, at_least: int = 1) -> list[list[int]] | None:
        """Return the rows of each pass, or None if the loader's batches are about as good."""
        table, sizes = part.table, [batch.samples for batch in part.batches]
        assert table is not None
        widths = map(sum, zip(*(axis.widths for axis in table.axes), strict=True))
        given = [size * width for size, width in zip(sizes, widths, strict=True)]
        # Without a stated bound, no piece takes more memory than the loader's largest batch.
        bound = min(self._max_tokens or max(given), self._most or _UNBOUNDED)
        most_rows = max(sizes) if table.has_other_inputs else table.size
        lengths = table.lengths
        is_free = self._is_cpu and self._max_tokens is None
        ample = min(bound, max(_AMPLE_ON_CPU, max(given) // 8)) if is_free else bound
        groups = grouping.group(lengths, Budget(ample, most_rows, self._pass_cost), at_least)
        sizes = [len(rows) * grouping.width_of(lengths[rows]) for rows in groups]
        if max(sizes) > bound and self._max_tokens == bound:
            self._job.say(f"A row that is longer than max_tokens={bound} gets a pass of its own.")

        def cost(passes: list[int]) -> float:
            repeats = self._repeats() if len(passes) > 1 else 1
            return repeats * (sum(passes) + self._pass_cost * len(passes))

        is_needed = max(given) > bound or at_least > len(given)
        return groups if is_needed or cost(sizes) < _WORTHWHILE * cost(given) else None

    # The checks.

    def _tries_head(self, table: RowTable) -> bool:
        if self._head is None or table.labels is None:
            return False
        if not (table.columns[table.labels] == IGNORED).any():
            return False
        if (reader := self._job.reader) and self._job.is_training:
            self._job.say(
                f"trim computes all logits, since {reader} may read manager.outputs. If it does "
                "not, set its attribute reads_outputs to False, which saves time and memory."
            )
        return not reader

    def _form(self, table: RowTable) -> str:
        """Name all that a verdict depends on. Batches of another form get their own check."""
        axes = [(axis.side, list(axis.fills), axis.ignores_padding) for axis in table.axes]
        return repr((axes, self._tries_head(table), bool(self._job.reader), table.size > 1))

    def _unchecked(self, parts: Sequence[_Part], tried: set[str]) -> RowTable | None:
        """Return a table that trimming would change, and whose form has no verdict yet."""
        for part in parts:
            table = part.table
            if table is not None and self._form(table) not in tried.union(self._verdicts):
                if self._tries_head(table) or self._regrouped(part):
                    return table
        return None

    def _check(self, table: RowTable | None) -> str:
        """Check the table of the first rank that has one, on all ranks. Return its form."""

        def sample() -> tuple[str, RowTable, Planned, bool]:
            assert table is not None
            count = _ROWS_FOR_CHECK if table.size > 1 else 1
            few = table.sample(count, _SAMPLE_POSITIONS, self._bound or _UNBOUNDED)
            return self._form(table), few, self._rows_for_loss(table), self._tries_head(table)

        job, give = self._job, None if table is None else sample
        shared = job.ranks.from_first("a sample", give) if job.ranks.size > 1 else sample()
        form, few, for_loss, tries_head = shared
        self.largest = min(few.size * sum(few.widths), self._most or _UNBOUNDED)
        if tries_head and self._head is not None:
            self._hook.install(self._head)
        check = checks.TrimCheck(few, job.trial, job.models, job.ranks, job.owners)
        with job.checking(for_loss, check):
            if (verdict := check.verdict(tries_head)) is not None:
                self._verdicts[form] = verdict
        where = "" if job.is_training else "Outside training, "
        if verdict is None and self._max_tokens is not None:
            job.say(
                f"{where}max_tokens is not kept until trim has been checked. The rows that it "
                "tried gave no finite loss or no gradient, so it tries again with the next batch."
            )
        for line in checks.explained(check.objections, self._max_tokens is not None, where):
            job.say(line)
        return form


def to_plan(batches: Sequence[Planned]) -> list[Planned]:
    """Leave out the fillers. If there is nothing else, one is planned as if it were real."""
    real, filler = [batch for batch in batches if batch.samples], batches[0].batch
    return real or [Planned(filler, batch_size(filler))]


def by_samples(batches: Sequence[Planned], most: int | None) -> list[Planned]:
    """Cut each batch into even pieces of at most `most` samples."""
    if most is None:
        return list(batches)
    pieces = []
    for batch in batches:
        count = -(-batch.samples // most)
        parts = split(batch.batch, batch.samples, count) if count > 1 else ()
        pieces += [Planned(*part) for part in parts] or [batch]
    return pieces


def with_fillers(pieces: Sequence[Planned], like: Planned, count: int) -> list[Planned]:
    """Make `count` pieces of these, since each pass of a sharded model needs every rank."""
    return [*pieces, *[like._replace(samples=0, given=None)] * (count - len(pieces))]


def _even(rows: range, count: int) -> list[range]:
    return [rows[len(rows) * n // count : len(rows) * (n + 1) // count] for n in range(count)]
