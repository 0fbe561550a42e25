"""Makes the forward passes of one loss, and gives each one's terms with their counts."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ppx_hooks._support.internals import dynamo
from ppx_hooks._support.models import modules
from ppx_hooks._support.models.sandbox import Sandbox
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting import torch_losses, watcher, weighing
from ppx_hooks.step.counting.experiment import Experiment
from ppx_hooks.step.counting.formulas import (
    Countable,
    Learned,
    agreed_counts,
    learned_from,
    like_first,
)
from ppx_hooks.step.counting.knowledge import Knowledge
from ppx_hooks.step.counting.rows import shared_pieces
from ppx_hooks.step.counting.terms import MAIN, Measured, Piece, Scored, Seen, Term, on_host
from ppx_hooks.step.counting.trace import MOST, Trace
from ppx_hooks.step.counting.verdict import WHOLE, Rule, Verdict
from ppx_hooks.step.forward import Computation, logits_of

_PASSES_TO_TRUST = 3
_WITHOUT_COMPILER = (
    "Where batches are joined, the loss runs without the compiler, which would hide what its terms "
    "are means over. To have it compiled, return (mean, count) from it, or give Handler(count=...)."
)


@dataclasses.dataclass
class Setting:
    """What a `LossCounter` works with.

    Attributes:
        counts_given: Whether each piece's `samples` is what its loss is a mean over.
        keep_scores: Whether metrics need to know what the cross-entropies compared.
    """

    models: Sequence[nn.Module]
    device: torch.device
    say: Callable[[str], None]
    knowledge: Knowledge
    counts_given: bool = False
    keep_scores: bool = False


class LossCounter:
    """Call `prepare` before an update or an evaluation, and `measure` for each of its pieces.

    A count is the divisor that a trace sees. Compiled code hides its calls from a trace, so there
    it comes from the formulas that have agreed with the divisor in eager passes.

    Attributes:
        with_new_terms: The numbers of the passes since `prepare` that have had a term which the
            verdict does not know.
    """

    #: Whether to trace no more passes than it takes to learn the formulas.
    spares_traces = False

    def __init__(self, setting: Setting) -> None:
        self.setting, self._known = setting, setting.knowledge
        self.with_new_terms: list[int] = []
        self._passes = 0
        self._is_joined = self._has_one_weight = False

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

    # Before the passes.

    def may_examine(self, computation: Computation) -> bool:
        """Return whether `prepare` has a use for pieces."""
        if self.setting.counts_given or computation.torch_loss is not None:
            return False
        return self._known.is_in_doubt or bool(self._rivals)

    def prepare(
        self, computation: Computation, pieces: Sequence[Piece], ranks: Ranks, is_joined: bool
    ) -> None:
        """Make the experiment if one is due. All ranks call this."""
        known, self._computation = self._known, computation
        self._is_joined, self.with_new_terms, self._passes = is_joined, [], 0
        known.wait = max(known.wait - 1, 0)
        if is_joined and self.may_examine(computation) and self._is_due(pieces, ranks):
            self._examine(pieces, ranks)
        elif known.layout is None and not self.setting.counts_given and self._has_compiled_parts:
            # The look at the layout must not take the place of a compiled pass.
            if computation.torch_loss is not None:
                known.layout = watcher.Layout([watcher.MODEL], False)
            else:
                self._examine(pieces, ranks, only_looks=True)
        self._has_one_weight = self._may_be_hidden and self._are_in_proportion(pieces, ranks)

    def examine_new_terms(self, pieces: Sequence[Piece], ranks: Ranks) -> None:
        """After the passes over `pieces`, look at those with new terms. All ranks call this."""
        if not self._known.wait:
            self._examine(
                [piece for n, piece in enumerate(pieces) if n in self.with_new_terms], ranks
            )

    def _is_due(self, pieces: Sequence[Piece], ranks: Ranks) -> bool:
        if self._known.is_in_doubt:
            return not self._known.wait
        # Several formulas have fitted a term. A batch on which they part can tell which is right.
        batches = self._countables(pieces)
        have_parted = any(like_first(r.formulas, batches) != r.formulas for r in self._rivals)
        return ranks.any("the counts of a loss", have_parted)

    def _examine(self, pieces: Sequence[Piece], ranks: Ranks, only_looks: bool = False) -> None:
        known, setting = self._known, self.setting
        if not (shared := shared_pieces(pieces, setting.device, ranks)):
            return
        experiment = Experiment(self._computation, shared, setting.models, ranks)
        with experiment.generators.preserved():
            look = experiment.explore(setting.keep_scores)
            if not only_looks:
                line = known.adopt(experiment.verdict()).line()
                if look is not None or known.tries > 1:  # Else the real pass is about to raise.
                    self.say_once(line)
        for rule in self._rivals:  # Those that it could not tell apart must not start it again.
            own = like_first(rule.formulas, self._countables(pieces))
            left = ranks.exchange("the counts of a loss", own)
            rule.formulas = [formula for formula in own if all(formula in each for each in left)]
        if look is not None:
            (seen, known.layout), known.formulas = look, None
            self._counted(seen, shared[0])

    def _are_in_proportion(self, pieces: Sequence[Piece], ranks: Ranks) -> bool:
        """Return whether each piece of each rank has the same share of every term's total."""
        rules = [rule for rule in self._rules.values() if rule.is_confirmed]
        if len(rules) < 2 or not torch.is_grad_enabled() or any(rule.is_sum for rule in rules):
            return False
        learned, ratios = self._known.formulas or Learned(), set()
        tables = learned.of_terms if learned.passes >= _PASSES_TO_TRUST else {}
        for batch in self._countables(pieces):
            counts = [count for count in agreed_counts(tables, batch).values() if count]
            ratios.add(tuple(round(count / counts[0], 9) for count in counts))
        ratios = set().union(*ranks.exchange("the shares of the terms", ratios))
        return [len(each) for each in ratios] == [len(rules)]

    # Each pass.

    def measure(self, computation: Computation, piece: Piece) -> Measured:
        """Compute the loss of a batch, and return it with its terms."""
        self._computation = computation
        measured = self.weigh(self.see(computation, piece), piece)
        self._passes += 1
        return measured

    def see(self, computation: Computation, piece: Piece) -> Seen:
        """Make a forward pass, with no more of a trace than its counts need."""
        known, setting = self._known, self.setting
        if not self.needs_trace(piece):
            return watcher.unwatched(computation.compute, piece.batch)
        if known.layout is None:
            look = computation, piece.batch, setting.models, setting.keep_scores
            seen, known.layout = watcher.explore(*look)
            return seen
        trace = Trace(setting.keep_scores, 1 if WHOLE in self._rules else MOST)
        return watcher.watch(computation, piece.batch, setting.models, known.layout, trace)

    def needs_trace(self, piece: Piece) -> bool:
        """Return whether a batch's counts or scores can be had only from a trace."""
        learned, layout = self._known.formulas, self._known.layout
        if self._computation.torch_loss is not None:  # Only what the model reports needs one.
            return not self._is_hidden and (layout is None or watcher.MODEL not in layout.skipped)
        if self.setting.keep_scores or self.setting.counts_given:
            return self.setting.keep_scores
        if learned is None or not (self._is_hidden or self.spares_traces):
            return learned is None or bool(learned.of_terms)  # A declared count needs no formula.
        tables = learned.tables
        if self._is_hidden and not self._is_joined:  # A log is not worth giving up the compiler.
            tables = list(filter(None, tables))
        elif (len(learned.of_terms) > 1 and not self._has_one_weight) or learned.is_due:
            return True
        batch = self._countable(piece)
        return any(batch.agreed(table) is None for table in tables)

    def weigh(self, seen: Seen, piece: Piece) -> Measured:
        """Return a forward pass with the terms and the counts that join it with others."""
        if self._computation.torch_loss is not None:
            return self._of_torch_loss(seen, piece)
        if self.setting.counts_given:
            terms = {MAIN: Term(seen.loss, piece.samples)}
            return Measured(seen.result, seen.loss, terms, piece.samples, seen.scored)
        if seen.declared is not None and self.verdict is None and not self.spares_traces:
            self._examine([piece], Ranks())  # Even a log must not be weighted by an accuracy.
        return self._counted(seen, piece)

    def expected(self, piece: Piece) -> dict[str, float] | None:
        """Return the counts that a batch's terms will have, if the batch alone tells them."""
        tables = (self._known.formulas or Learned()).of_terms
        keys = list(tables)[:1] if self._has_one_weight else list(tables)
        likeliest = {key: dict(list(tables[key].items())[:1]) for key in keys}
        counts = agreed_counts(likeliest, self._countable(piece))
        return counts if keys and len(counts) == len(keys) else None

    def _of_torch_loss(self, seen: Seen, piece: Piece) -> Measured:
        (output, target, _), samples = seen.result, piece.samples
        options: Any = torch_losses.options_of(self._computation.torch_loss)
        scores, ignored = logits_of(output), torch_losses.ignored_class(options, target)
        scored = () if ignored is None else (Scored(scores, target, ignored),)
        scored = scored if self.setting.keep_scores else ()
        if self.setting.counts_given:
            return Measured(
                seen.result, seen.loss, {MAIN: Term(seen.loss, samples)}, samples, scored
            )
        count, samples = torch_losses.denominator(options, scores.shape, target), samples or 1
        term = (
            Term(seen.loss, samples, samples) if count is None else Term(seen.loss, on_host(count))
        )
        counts = {key: on_host(own) for key, own in seen.counts.items()}
        return Measured(
            seen.result, seen.loss, {MAIN: term}, samples, scored, counts, not term.times
        )

    def _counted(self, seen: Seen, piece: Piece) -> Measured:
        result, loss, declared, addends, counts, scored, _ = seen
        known, batch = self._known, self._countable(piece)
        if declared is not None and (known.verdict is None or known.verdict.trusts_count):
            known.formulas, count = Learned(), on_host(declared)
            return Measured(result, loss, {MAIN: Term(loss, count)}, count, scored)
        if addends is None:
            return self._by_formulas(seen, batch)
        terms, shows_count = self._terms(seen, batch)
        counts = {key: on_host(count) for key, count in counts.items()}
        if piece.samples and (self._is_hidden or self.spares_traces or len(terms) > 1):
            terms = self._learn(terms, counts, seen, batch)
        if self._has_one_weight:
            terms = {MAIN: terms[MAIN]._replace(value=loss)}
        return Measured(result, loss, terms, batch.samples, scored, counts, shows_count)

    def _terms(self, seen: Seen, batch: Countable) -> tuple[dict[str, Term], bool]:
        """Return the terms of a traced pass, and whether the main one shows a count of its own."""
        loss, verdict = seen.loss, self.verdict
        if not seen.addends or (
            verdict is not None and verdict.most_joined and not self._is_joined
        ):
            return {MAIN: Term(loss, batch.samples)}, True  # Joined outputs count so too.
        if not (addends := weighing.without_dummies(loss, seen.addends, WHOLE in self._rules)):
            return {MAIN: Term(loss, 0.0)}, True
        rules = self._rules or weighing.unchecked_rules(addends)
        key, main = next(iter(rules.items()))
        if key in addends and not addends.keys() <= rules.keys():
            self.with_new_terms.append(self._passes)
        has_count = main.is_confirmed or any(each.labels is not None for each in addends.values())
        return weighing.terms_of(loss, addends, rules, batch), has_count and not main.is_sum

    def _learn(
        self, terms: dict[str, Term], counts: Mapping[str, object], seen: Seen, batch: Countable
    ) -> dict[str, Term]:
        """Keep the formulas that give this pass's counts. Return the terms, counted on the host."""
        earlier = self._known.formulas or Learned()
        by_value = all(torch.is_tensor(a.divisor()) for a in (seen.addends or {}).values())
        of_terms = {key: term.count for key, term in terms.items()}
        propose = functools.partial(batch.proposed, ignored=seen.ignored, by_value=by_value)
        of_terms, tables = learned_from(of_terms, earlier.of_terms, batch, propose)
        if MAIN in tables:
            of_values = counts if self._is_hidden or self.spares_traces else {}
            propose = functools.partial(propose, by_value=False)
            _, others = learned_from(of_values, earlier.of_values, batch, propose)
            self._known.formulas = Learned(tables, others, earlier.passes + 1)
            if self._is_hidden and self._is_joined and self._stays_eager(earlier):
                self.say_once(_WITHOUT_COMPILER)
        return {key: term._replace(count=of_terms[key]) for key, term in terms.items()}

    def _stays_eager(self, learned: Learned) -> bool:
        has_weights = len(learned.of_terms) > 1 and not self._has_one_weight
        return has_weights or not all(learned.tables)

    def _by_formulas(self, seen: Seen, batch: Countable) -> Measured:
        """Return a pass that was not traced as one term."""
        learned = self._known.formulas or Learned()
        learned.passes += 1
        is_sum = any(rule.is_sum for rule in list(self._rules.values())[:1])
        count = agreed_counts(learned.of_terms, batch).get(MAIN, batch.samples)
        terms = {MAIN: Term(seen.loss, count, batch.samples * is_sum)}
        counts = agreed_counts(learned.of_values, batch)
        return Measured(seen.result, seen.loss, terms, batch.samples, (), counts, not is_sum)

    @property
    def _rules(self) -> Mapping[str, Rule]:
        return {} if self.verdict is None else self.verdict.rules

    @property
    def _rivals(self) -> list[Rule]:
        return [rule for rule in self._rules.values() if len(rule.formulas) > 1]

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
        return any(map(dynamo.is_compiled, modules.parts_of(self.setting.models)))

    def _countable(self, piece: Piece) -> Countable:
        batch = piece.batch if piece.on_host is None else piece.on_host
        return Countable(batch, self._computation.target_of(batch), piece.samples or 1)

    def _countables(self, pieces: Sequence[Piece]) -> list[Countable]:
        return [self._countable(piece) for piece in pieces if piece.samples]
