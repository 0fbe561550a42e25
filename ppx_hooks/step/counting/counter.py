"""Makes the forward passes of one loss, and gives each one's terms with their counts."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import nn

from ppx_hooks._support.internals import dynamo
from ppx_hooks._support.models import modules
from ppx_hooks._support.models.sandbox import Sandbox
from ppx_hooks.batches.structure import cloned, leaves
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting import watcher, weighing
from ppx_hooks.step.counting.experiment import Experiment
from ppx_hooks.step.counting.formulas import Countable, Learned, agreed_counts, like_first
from ppx_hooks.step.counting.knowledge import Knowledge
from ppx_hooks.step.counting.mirror import MirroringTrace
from ppx_hooks.step.counting.rows import shared_pieces
from ppx_hooks.step.counting.terms import (
    MAIN,
    Count,
    Measured,
    Piece,
    Seen,
    Term,
    counts_of,
    on_host,
)
from ppx_hooks.step.counting.trace import MOST_ADDENDS, Trace
from ppx_hooks.step.counting.trials import unheard
from ppx_hooks.step.counting.verdict import WHOLE, Rule, Verdict
from ppx_hooks.step.forward import Computation
from ppx_hooks.step.joining import Counts

_PASSES_TO_TRUST = 3
_TOPIC = "the counts of a loss"
_WITHOUT_COMPILER = (
    "Where batches are joined, the loss runs without the compiler, which would hide what its terms "
    "are means over. To have it compiled, return (mean, count) from it, or give Handler(count=...)."
)
_SECOND_PASS = (
    "Each micro-batch has a second forward pass, since the terms of the loss are means over "
    "different things that its batch does not show. To spare that, return (mean, count) from the "
    "loss, or give Handler(count=...)."
)


@dataclasses.dataclass
class Setting:
    """What a `LossCounter` works with.

    Attributes:
        counts_given: Whether each piece's `samples` is what its loss is a mean over.
        keep_scores: Whether metrics need to know what the cross-entropies compared.
        may_be_edited: Whether the script may change a batch after its move to the device.
    """

    models: Sequence[nn.Module]
    device: torch.device
    say: Callable[[str], None]
    knowledge: Knowledge
    counts_given: bool = False
    keep_scores: bool = False
    may_be_edited: bool = False


class LossCounter:
    """Call `prepare` before an update or an evaluation, and `measure` for each of its pieces.

    A count is the divisor that a trace sees. Compiled code hides its calls from a trace, so there
    it comes from the formulas that have agreed with the divisor in eager passes.

    Attributes:
        joins_outputs: Whether a `WholeBatch` makes the passes of this update, as one term.
    """

    #: Whether to trace no more passes than it takes to learn the formulas.
    spares_traces = False

    def __init__(self, setting: Setting) -> None:
        self.setting, self._known = setting, setting.knowledge
        # Terms whose counts are in proportion in all pieces of an update can share one weight.
        self._is_joined = self._has_one_weight = self.joins_outputs = False

    @property
    def verdict(self) -> Verdict | None:
        """That of the experiment, if there has been one."""
        return self._known.verdict

    def apart(self) -> "LossCounter":
        """Return a counter for trials, which compiles nothing, is silent and learns for itself."""
        known = copy.deepcopy(self._known)
        return LossCounter(dataclasses.replace(self.setting, say=lambda _: None, knowledge=known))

    def say_once(self, text: str | None) -> None:
        """Tell the user something, unless this run has done so."""
        if text and text not in self._known.said:
            self._known.said.append(text)
            self.setting.say(text)

    # The experiment. All ranks make these calls together.

    def may_examine(self, computation: Computation) -> bool:
        """Return whether `prepare` has a use for pieces."""
        if self.setting.counts_given or computation.torch_loss is not None:
            return False
        return self._known.is_in_doubt or bool(self._ambiguous_rules)

    def prepare(
        self, computation: Computation, pieces: Sequence[Piece], ranks: Ranks, is_joined: bool
    ) -> None:
        """Make the experiment if one is due."""
        known, self._computation, self._is_joined = self._known, computation, is_joined
        known.wait, self.joins_outputs = max(known.wait - 1, 0), False
        if is_joined and self.may_examine(computation) and self._is_due(pieces, ranks):
            self._examine(pieces, ranks)
        elif known.layout is None and not self.setting.counts_given and self._has_compiled_parts:
            # Else the first real pass would find the layout, and so run without the compiler.
            if computation.torch_loss is not None:
                known.layout = watcher.Layout([watcher.MODEL], False)
            else:
                self._examine(pieces, ranks, only_layout=True)
        may_share = self._has_several_counts and self._may_be_hidden
        self._has_one_weight = may_share and self._are_in_proportion(pieces, ranks)

    def examine_new_terms(self, pieces: Sequence[Piece], ranks: Ranks) -> None:
        """Make the experiment again, on pieces that have had terms which the verdict lacks."""
        if not self._known.wait:
            self._examine(pieces, ranks)

    def _is_due(self, pieces: Sequence[Piece], ranks: Ranks) -> bool:
        if self._known.is_in_doubt:
            return not self._known.wait
        # Several formulas have fitted a term. A batch on which they differ can tell which is right.
        batches, rules = self._countables(pieces), self._ambiguous_rules
        return ranks.any(_TOPIC, any(like_first(r.formulas, batches) != r.formulas for r in rules))

    def _examine(self, pieces: Sequence[Piece], ranks: Ranks, only_layout: bool = False) -> None:
        known, setting = self._known, self.setting
        if not (shared := shared_pieces(pieces, setting.device, ranks)):
            return
        with self.sandbox.generators.preserved():
            experiment = Experiment(self._computation, shared, setting.models, ranks)
            first = experiment.explore(setting.keep_scores)
            if not only_layout:
                line = known.adopt(experiment.verdict()).line()
                if first is not None or known.tries > 1:  # Else the real pass is about to raise.
                    self.say_once(line)
        # The formulas that it could not tell apart on these pieces must not start it again.
        for rule in self._ambiguous_rules:
            left = ranks.exchange(_TOPIC, like_first(rule.formulas, self._countables(pieces)))
            rule.formulas = [f for f in rule.formulas if all(f in each for each in left)]
        if first is not None:
            (seen, known.layout), known.formulas = first, None
            self._counted(seen, shared[0])

    # The counts of an update, before its passes. All ranks make these calls together.

    def totals_ahead(self, pieces: Sequence[Piece], ranks: Ranks) -> tuple[Counts | None, bool]:
        """Return the totals of all ranks, if they are needed or given, and whether they are sure.

        Terms with different counts need them. Formulas give a piece's counts if they all agree.
        Any other piece has a forward pass that is undone, which leaves the formulas that are right.
        """
        device, own, learned = self.setting.device, Counts(), self._known.formulas or Learned()
        if self.setting.counts_given:
            return Counts({MAIN: sum(p.samples for p in pieces)}, 1).over(ranks, device), True
        if len(pieces) == 1 or not self._has_several_counts or self._has_one_weight:
            return None, False
        found = [learned.foreseen(self._countable(p)) if p.samples else {} for p in pieces]
        in_doubt = {index for index, counts in enumerate(found) if counts is None}
        if not all(learned.current.values()):
            in_doubt = set(range(len(pieces)))
            self.say_once(_SECOND_PASS)
        in_doubt = in_doubt.union(*ranks.exchange(_TOPIC, in_doubt))
        with self.rehearsal() if in_doubt else contextlib.nullcontext():
            for index, piece in enumerate(pieces):
                # A sharded model needs every rank, even one that has only a filler.
                if index in in_doubt and (piece.samples or ranks.size > 1):
                    found[index] = self._counts_by_pass(piece, own)
                if piece.samples:
                    own.add(found[index] or {}, piece.samples)
        return own.over(ranks, device), len(in_doubt) == len(pieces)

    def _counts_by_pass(self, piece: Piece, totals: Counts) -> Mapping[str, Count]:
        measured = self.measure(self._computation, piece._replace(batch=cloned(piece.batch)))
        totals.has_new_terms |= measured.has_new_terms
        return counts_of(measured.terms)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Undo a block of forward passes, so that the real ones then draw the same numbers."""
        sandbox = self.sandbox
        with sandbox.generators.preserved(), sandbox.models_kept(), unheard(self.setting.models):
            yield

    def _are_in_proportion(self, pieces: Sequence[Piece], ranks: Ranks) -> bool:
        """Return whether each piece of each rank has the same share of every term's total."""
        rules = [rule for rule in self._rules.values() if rule.is_confirmed]
        if not torch.is_grad_enabled() or any(rule.is_sum for rule in rules):
            return False
        learned, ratios = self._known.formulas or Learned(), set()
        tables = learned.of_terms if learned.passes >= _PASSES_TO_TRUST else {}
        for batch in self._countables(pieces):
            counts = [count for count in agreed_counts(tables, batch).values() if count]
            ratios.add(tuple(round(count / counts[0], 9) for count in counts))
        ratios = set().union(*ranks.exchange("the shares of the terms", ratios))
        return [len(each) for each in ratios] == [len(rules)]

    # Each forward pass.

    def measure(self, computation: Computation, piece: Piece) -> Measured:
        """Compute the loss of a batch, and return it with its terms."""
        self._computation = computation
        return self.weigh(self.see(computation, piece), piece)

    def see(self, computation: Computation, piece: Piece) -> Seen:
        """Make a forward pass, with no more of a trace than its counts need."""
        if not self.needs_trace(piece):
            return watcher.unwatched(computation.compute, piece.batch)
        known, models, keep_scores = self._known, self.setting.models, self.setting.keep_scores
        if known.layout is None:
            seen, known.layout = watcher.explore(computation, piece.batch, models, keep_scores)
            return seen
        options = keep_scores, 1 if WHOLE in self._rules else MOST_ADDENDS
        trace = MirroringTrace(piece, *options) if self._is_mirrored(piece) else Trace(*options)
        return watcher.watch(computation, piece.batch, models, known.layout, trace)

    def _is_mirrored(self, piece: Piece) -> bool:
        if not self._needs_totals or self.setting.may_be_edited:
            return False
        return any(torch.is_tensor(part) and not part.is_cpu for part in leaves(piece.batch))

    def needs_trace(self, piece: Piece) -> bool:
        """Return whether a batch's counts or scores can be had only from a trace."""
        learned, layout = self._known.formulas, self._known.layout
        if self._computation.torch_loss is not None:  # Only what the model reports needs one.
            return layout is None or not (watcher.MODEL in layout.skipped or self._is_hidden)
        if self.setting.keep_scores or self.setting.counts_given:
            return self.setting.keep_scores
        if learned is None or learned.is_declared:
            return learned is None
        tables = learned.tables
        if self._is_hidden and not self._is_joined:  # A log is not worth giving up the compiler.
            tables = list(filter(None, tables))
        elif not self._avoids_traces or self._weighs_each_term(learned) or learned.is_due:
            return True
        batch = self._countable(piece)
        return any(batch.agreed(table) is None for table in tables)

    def weigh(self, seen: Seen, piece: Piece) -> Measured:
        """Return a forward pass with the terms and the counts that join it with others."""
        setting, torch_loss = self.setting, self._computation.torch_loss
        if torch_loss is not None and setting.keep_scores:
            seen = seen._replace(scored=weighing.scored_by(torch_loss, seen))
        if setting.counts_given:
            return weighing.as_one_mean(seen, piece.samples)
        if torch_loss is not None:
            return weighing.by_options(torch_loss, seen, piece.samples or 1)
        if seen.declared is not None and self.verdict is None and not self.spares_traces:
            self._examine([piece], Ranks())  # Even a log must not be weighted by an accuracy.
        return self._counted(seen, piece)

    def _counted(self, seen: Seen, piece: Piece) -> Measured:
        known, verdict, batch = self._known, self.verdict, self._countable(piece)
        if seen.declared is not None and (verdict is None or verdict.trusts_count):
            known.formulas = Learned()
            return weighing.as_one_mean(seen, on_host(seen.declared))
        if known.formulas is not None and known.formulas.is_declared:
            known.formulas = None  # The loss has stopped declaring its count.
        learned = known.formulas or Learned()
        if seen.addends is None:
            learned.passes += 1
            return weighing.by_formulas(seen, learned, self._rules, batch)
        if verdict is not None and verdict.most_joined and not self._is_joined:
            seen = seen._replace(addends={})  # It counts by samples, as it does on joined outputs.
        measured = weighing.by_rules(seen, self._rules, batch)
        if piece.samples and (self._avoids_traces or self._needs_totals):
            measured = self._learn(learned, measured, seen, batch)
        if self._has_one_weight:
            return measured._replace(terms={MAIN: Term(seen.loss, measured.terms[MAIN].count)})
        return measured

    def _learn(
        self, learned: Learned, measured: Measured, seen: Seen, batch: Countable
    ) -> Measured:
        """Keep the formulas that give a traced pass's counts, and return it counted on the host."""
        is_hidden = self._is_hidden and self._is_joined
        if is_hidden and (self._weighs_each_term(learned) or not all(learned.tables)):
            self.say_once(_WITHOUT_COMPILER)
        values = measured.counts if self._avoids_traces else {}
        # Reading a count from a device is a wait. It is worth one to check what weights gradients.
        may_wait = is_hidden and learned.is_due
        terms = learned.learn(measured.terms, values, seen, batch, may_wait, self._needs_totals)
        self._known.formulas = learned if MAIN in learned.of_terms else None
        return measured._replace(terms=terms)

    def _weighs_each_term(self, learned: Learned) -> bool:
        return len(learned.of_terms) > 1 and not self._has_one_weight

    @property
    def _rules(self) -> Mapping[str, Rule]:
        return {} if self.verdict is None else self.verdict.rules

    @property
    def _ambiguous_rules(self) -> list[Rule]:
        return [rule for rule in self._rules.values() if len(rule.formulas) > 1]

    @property
    def _has_several_counts(self) -> bool:
        is_weighted = self._is_joined and not self.joins_outputs
        return is_weighted and self.verdict is not None and self.verdict.has_several_counts

    @property
    def _needs_totals(self) -> bool:
        return self._has_several_counts and torch.is_grad_enabled()

    @property
    def _avoids_traces(self) -> bool:
        return self.spares_traces or self._is_hidden

    @property
    def _is_hidden(self) -> bool:
        """Whether tracing the loss takes running it without the compiler."""
        return self._known.layout is not None and self._known.layout.is_compiled

    @property
    def _may_be_hidden(self) -> bool:
        """Whether that can be so on any rank."""
        return self._is_hidden

    @functools.cached_property
    def sandbox(self) -> Sandbox:
        """Undoes a pass that is made twice."""
        return Sandbox([*map(modules.unwrap, self.setting.models), *self._computation.owners])

    @functools.cached_property
    def _has_compiled_parts(self) -> bool:
        return any(map(dynamo.is_compiled, modules.submodules(self.setting.models)))

    def _countable(self, piece: Piece) -> Countable:
        batch = piece.batch if piece.on_host is None else piece.on_host
        return Countable(batch, self._computation.target_of(batch), piece.samples or 1)

    def _countables(self, pieces: Sequence[Piece]) -> list[Countable]:
        return [self._countable(piece) for piece in pieces if piece.samples]
