"""The planner: from the batches of an update to the pieces that compute it.

A plan depends on the data, the settings and the verdicts, and never on a clock.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from ppx_hooks._support.models import modules
from ppx_hooks.batches.splitting import CannotSplitError, split
from ppx_hooks.batches.structure import batch_size
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting.terms import IGNORED
from ppx_hooks.step.trimming import checks, grouping, head
from ppx_hooks.step.trimming.checks import Trial, Verdict
from ppx_hooks.step.trimming.grouping import Budget
from ppx_hooks.step.trimming.pieces import Piece, piece_of
from ppx_hooks.step.trimming.rows import Rows

# The fixed cost of a pass, in positions. An accelerator idles through a small pass while the host
# launches its kernels.
_PASS_COST_ON_CPU, _PASS_COST_ON_ACCELERATOR = 20, 1024
# The loader's batches are kept unless other pieces cost less than this share of them.
_WORTHWHILE = 0.97
# A check takes this many rows, and their padding up to about this many positions in all.
_SAMPLE_ROWS, _SAMPLE_POSITIONS = 3, 256
_UNBOUNDED = 2**62


class Job(NamedTuple):
    """What pieces are planned for.

    Attributes:
        trial: Computes some pieces for a check, and leaves nothing behind.
        ranks: Those that make their passes together.
        reads_outputs: Whether more than the loss is wanted of the model.
        say: Prints a line, unless it has been printed before.
    """

    models: Sequence[nn.Module]
    trial: Callable[[Sequence[Piece]], Trial]
    ranks: Ranks
    reads_outputs: bool
    say: Callable[[str], None]


class Plan(NamedTuple):
    """The pieces of an update.

    Attributes:
        table: What the pieces with `rows` were taken from, if that is one table.
        verdict: That table's.
    """

    pieces: list[Piece]
    table: Rows | None = None
    verdict: Verdict = Verdict()


class _Part(NamedTuple):
    """Batches that can share pieces. `table` is None if they have no rows of tokens."""

    batches: Sequence[Piece]
    table: Rows | None


class Planner:
    """Plans the updates of one loss, or the batches of one evaluation.

    Args:
        verdicts: By the form of a batch, what the checks have found. The planner adds to it.
    """

    def __init__(
        self,
        job: Job,
        max_tokens: int | None,
        hook: head.HeadHook,
        verdicts: dict[str, Verdict],
    ) -> None:
        self._job, self._max_tokens, self._hook, self._verdicts = job, max_tokens, hook, verdicts
        self._head = next(filter(None, map(head.find_head, job.models)), None)
        self._has_decoder = head.has_decoder(job.models)
        is_cpu = modules.device_of(job.models).type == "cpu"
        self._pass_cost = _PASS_COST_ON_CPU if is_cpu else _PASS_COST_ON_ACCELERATOR

    def plan(self, batches: Sequence[Piece], most: int | None = None, repeats: float = 1) -> Plan:
        """Return pieces for these batches. Every rank gets as many.

        Args:
            most: The most positions in a piece, even if smaller pieces change the loss.
            repeats: How much more a position costs if there are several pieces.
        """
        real = [batch for batch in batches if batch.samples]
        parts = self._parts(real or [Piece(batches[0].batch, batch_size(batches[0].batch))])
        ranks, tried = self._job.ranks, set[str]()
        while True:
            pieces = [piece for part in parts for piece in self._pieces(part, most, repeats)]
            due = self._unchecked(parts, tried, most, repeats)
            own = len(pieces) if real else 1, due is not None
            counts, wanted = zip(*ranks.exchange("the pieces of an update", own), strict=True)
            if not any(wanted):
                break
            tried.add(self._check(due, most))
        if real and len(parts) == 1 and len(pieces) < max(counts):
            pieces = self._pieces(parts[0], most, repeats, at_least=max(counts))
        if any(piece.scored is not None for piece in pieces) and self._head is not None:
            self._hook.install(self._head)
        pieces = with_fillers(pieces if real else [], pieces[-1], max(counts))
        if len(parts) > 1 or (table := parts[0].table) is None:
            return Plan(pieces)
        return Plan(pieces, table, self._verdicts.get(self._form(table), Verdict()))

    def _parts(self, batches: Sequence[Piece]) -> list[_Part]:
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

    def _table(self, batches: Sequence[Piece]) -> Rows | None:
        given, sizes = [piece.batch for piece in batches], [piece.samples for piece in batches]
        try:
            table = Rows.of(given, sizes, self._has_decoder, not self._job.reads_outputs)
        except CannotSplitError:
            return None
        return table if table.axes else None

    # The pieces that the verdicts allow.

    def _pieces(
        self, part: _Part, most: int | None, repeats: float, at_least: int = 1
    ) -> list[Piece]:
        if (table := part.table) is None:
            return by_samples(part.batches, most)
        verdict = self._verdicts.get(self._form(table), Verdict())
        if verdict.padding and (groups := self._regrouped(part, most, repeats, at_least)):
            return [piece_of(table, rows, table.needed(rows), verdict.shift) for rows in groups]
        bound = self._bound(most) if verdict.split else most
        pieces, start = [], 0
        for number, batch in enumerate(part.batches):
            widths = [axis.widths[number] for axis in table.axes]
            count = -(-batch.samples // max(1, (bound or _UNBOUNDED) // sum(widths)))
            rows, start = range(start, start + batch.samples), start + batch.samples
            if count == 1 and verdict.shift is None:
                pieces.append(batch._replace(rows=rows, widths=widths))
            else:
                pieces += [
                    piece_of(table, own, widths, verdict.shift) for own in _even(rows, count)
                ]
        return pieces

    def _bound(self, most: int | None) -> int | None:
        return min(filter(None, (most, self._max_tokens)), default=None)

    def _regrouped(
        self, part: _Part, most: int | None, repeats: float, at_least: int = 1
    ) -> list[list[int]] | None:
        """Return the rows of each pass, or None if the loader's batches are about as good."""
        table, sizes = part.table, [batch.samples for batch in part.batches]
        assert table is not None
        widths = map(sum, zip(*(axis.widths for axis in table.axes), strict=True))
        given = [size * width for size, width in zip(sizes, widths, strict=True)]
        # Without a stated bound, no piece takes more memory than the loader's largest batch.
        bound = min(self._max_tokens or max(given), most or _UNBOUNDED)
        most_rows = max(sizes) if table.has_other_inputs else table.size
        lengths = table.lengths
        groups = grouping.group(lengths, Budget(bound, most_rows, self._pass_cost), at_least)
        planned = [len(rows) * grouping.width_of(lengths[rows]) for rows in groups]
        if max(planned) > bound and self._max_tokens == bound:
            self._job.say(f"A row that is longer than max_tokens={bound} gets a pass of its own.")

        def cost(passes: list[int]) -> float:
            return (sum(passes) + self._pass_cost * len(passes)) * (repeats if passes[1:] else 1)

        is_needed = max(given) > bound or at_least > len(given)
        return groups if is_needed or cost(planned) < _WORTHWHILE * cost(given) else None

    # The checks.

    def _tries_head(self, table: Rows) -> bool:
        if self._head is None or table.labels is None or self._job.reads_outputs:
            return False
        return bool((table.columns[table.labels] == IGNORED).any())

    def _form(self, table: Rows) -> str:
        """Name all that a verdict depends on. Batches of another form get their own check."""
        axes = [(axis.side, list(axis.fills), axis.ignores_padding) for axis in table.axes]
        uses = self._tries_head(table), self._job.reads_outputs, table.size > 1
        return repr((axes, *uses))

    def _unchecked(
        self, parts: Sequence[_Part], tried: set[str], most: int | None, repeats: float
    ) -> Rows | None:
        """Return a table that trimming would change, and whose form has no verdict yet."""
        for part in parts:
            table = part.table
            if table is not None and self._form(table) not in tried.union(self._verdicts):
                if self._tries_head(table) or self._regrouped(part, most, repeats):
                    return table
        return None

    def _check(self, table: Rows | None, most: int | None) -> str:
        """Check the table of the first rank that has one, on all ranks. Return its form."""

        def sample() -> tuple[str, Rows, bool]:
            assert table is not None
            rows = _SAMPLE_ROWS if table.size > 1 else 1
            few = table.sample(rows, _SAMPLE_POSITIONS, self._bound(most) or _UNBOUNDED)
            return self._form(table), few, self._tries_head(table)

        job = self._job
        if job.ranks.size == 1:
            form, few, tries_head = sample()
        else:
            form, few, tries_head = job.ranks.from_first("a sample", sample if table else None)
        if tries_head and self._head is not None:
            self._hook.install(self._head)
        check = checks.Check(few, job.trial, job.models, job.ranks)
        if (verdict := check.verdict(tries_head)) is not None:
            self._verdicts[form] = verdict
        for line in checks.explained(check.objections, self._max_tokens is not None):
            job.say(line)
        return form


def by_samples(batches: Sequence[Piece], most: int | None) -> list[Piece]:
    """Cut each batch into even pieces of at most `most` samples."""
    if most is None:
        return list(batches)
    cut = (split(batch, size, -(-size // most)) for batch, size, *_ in batches)
    return list(itertools.starmap(Piece, itertools.chain.from_iterable(cut)))


def with_fillers(pieces: Sequence[Piece], like: Piece, count: int) -> list[Piece]:
    """Make `count` pieces of these, since each pass of a sharded model needs every rank."""
    return [*pieces, *[like._replace(samples=0, rows=())] * (count - len(pieces))]


def _even(rows: range, count: int) -> list[range]:
    return [rows[len(rows) * n // count : len(rows) * (n + 1) // count] for n in range(count)]
