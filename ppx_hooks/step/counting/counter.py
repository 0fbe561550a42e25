"""Applies the verdict on a loss to each of its batches."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals import dynamo
from ppx_hooks._support.models import modules
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting import watcher
from ppx_hooks.step.counting.experiment import Experiment, shared_pieces
from ppx_hooks.step.counting.formulas import SAMPLES, Countable
from ppx_hooks.step.counting.terms import MAIN, Addend, Measured, Piece, Seen, Term, on_host
from ppx_hooks.step.counting.trace import LOSSES, MOST, Trace
from ppx_hooks.step.counting.verdict import WHOLE, Rule, Verdict
from ppx_hooks.step.forward import Computation

# An experiment that could not decide is made again after 1, 4, 16 and so on further rounds.
_PATIENCE = 4
_BESIDE = "value "


@dataclasses.dataclass
class Knowledge:
    """What has been learned of one loss. A checkpoint holds it.

    Attributes:
        verdict: That of the experiment, if there has been one. It is the same on all ranks.
        tries, wait: The experiments so far, and the rounds until one may be repeated.
        has_new_term: Whether a batch has had a term that the verdict does not know.
        layout: Where the loss is made.
        formulas: By term or reported value, those formulas that have given its count in each
            traced pass of this rank, with their scales. None until a pass has shown all counts.
        said: What the user has been told.
    """

    verdict: Verdict | None = None
    tries: int = 0
    wait: int = 0
    has_new_term: bool = False
    layout: watcher.Layout | None = None
    formulas: dict[str, dict[str, float]] | None = None
    said: list[str] = dataclasses.field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        """Return the fields as plain values."""
        return dataclasses.asdict(self) | {"layout": self.layout and list(self.layout)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what `state_dict` gave. An empty state forgets everything."""
        vars(self).update(vars(Knowledge(**state)))
        self.verdict = state.get("verdict") and Verdict.from_state(state["verdict"])
        self.layout = state.get("layout") and watcher.Layout(*state["layout"])
        self.said = list(self.said)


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
    """Makes the forward passes of one loss, and gives each one's terms with their counts.

    A count is the divisor that a trace sees. Code that the script has compiled cannot be traced,
    so there it comes from a formula that has agreed with the divisor in eager passes.

    Attributes:
        has_new_term: Whether a pass since `prepare` has had a term that the verdict does not know.
    """

    #: Whether to trace no more passes than it takes to learn the formulas.
    spares_traces = False

    def __init__(self, setting: Setting) -> None:
        self.setting, self._known = setting, setting.knowledge
        self.has_new_term = False
        self._is_joined = self._has_one_weight = False
        self._has_compiled_parts = any(map(dynamo.is_compiled, modules.parts_of(setting.models)))

    @property
    def verdict(self) -> Verdict | None:
        """That of the experiment, if there has been one."""
        return self._known.verdict

    def may_examine(self, computation: Computation) -> bool:
        """Return whether `prepare` has a use for more pieces than one."""
        verdict = self._known.verdict
        is_declared = self.setting.counts_given or computation.is_torch_loss
        return not is_declared and (verdict is None or verdict.is_open or verdict.has_rivals)

    def say_once(self, text: str | None) -> None:
        """Tell the user something, unless this run has done so."""
        if text and text not in self._known.said:
            self._known.said.append(text)
            self.setting.say(text)

    # The experiment.

    def prepare(
        self, computation: Computation, pieces: Sequence[Piece], ranks: Ranks, is_joined: bool
    ) -> None:
        """Make the experiment if one is due. All ranks call this before an update or evaluation."""
        known, self._is_joined, self.has_new_term = self._known, is_joined, False
        self._computation = computation
        if self.setting.counts_given:
            return
        if computation.is_torch_loss:
            if known.layout is None and self._has_compiled_parts:
                known.layout = watcher.Layout([watcher.MODEL], False)
            return
        known.wait = max(known.wait - 1, 0)
        if is_joined and self._is_due(pieces, ranks):
            self._examine(pieces, ranks)
        elif known.layout is None and self._has_compiled_parts:
            self._examine(pieces, ranks, only_looks=True)
        self._has_one_weight = self._may_be_hidden and self._are_in_proportion(pieces, ranks)

    def _is_due(self, pieces: Sequence[Piece], ranks: Ranks) -> bool:
        known = self._known
        if known.verdict is None or known.verdict.is_open or known.has_new_term:
            return not known.wait
        if not known.verdict.has_rivals:
            return False
        rivals = [rule.formulas for rule in known.verdict.rules.values() if len(rule.formulas) > 1]
        countables = [self._countable(piece) for piece in pieces if piece.samples]
        # Several formulas have fitted. A batch on which they part can tell which is right.
        have_parted = any(len(_like_first(own, countables)) < len(own) for own in rivals)
        return ranks.any("the counts of a loss", have_parted)

    def _examine(self, pieces: Sequence[Piece], ranks: Ranks, only_looks: bool = False) -> None:
        known, setting = self._known, self.setting
        if not (shared := shared_pieces(pieces, setting.device, ranks)):
            return
        experiment = Experiment(self._computation, shared, setting.models, ranks)
        with experiment.generators.preserved():
            look = experiment.explore(setting.keep_scores)
            if not only_looks:
                self._adopt(experiment.verdict(), pieces, ranks)
        if look is not None:
            seen, known.layout = look
            known.formulas = None
            self._counted(seen, shared[0])

    def _adopt(self, verdict: Verdict, pieces: Sequence[Piece], ranks: Ranks) -> None:
        known, earlier = self._known, self._known.verdict
        known.wait, known.tries, known.has_new_term = _PATIENCE**known.tries, known.tries + 1, False
        if earlier is not None and (main := next(iter(earlier.rules.items())))[1].is_confirmed:
            if not verdict.rules.get(main[0], Rule("unknown")).is_confirmed:
                verdict = earlier  # This batch has shown less, or the loss of another task.
            confirmed = {key: rule for key, rule in earlier.rules.items() if rule.is_confirmed}
            verdict.rules = confirmed | verdict.rules
        countables = [self._countable(piece) for piece in pieces if piece.samples]
        for rule in verdict.rules.values():
            if len(rule.formulas) > 1:
                left = ranks.exchange(
                    "the counts of a loss", _like_first(rule.formulas, countables)
                )
                rule.formulas = [f for f in rule.formulas if all(f in own for own in left)]
        known.verdict = verdict
        self.say_once(verdict.line())

    # Each forward pass.

    def measure(self, computation: Computation, piece: Piece) -> Measured:
        """Compute the loss of a batch, and return it with its terms."""
        self._computation = computation
        return self.weigh(self.see(computation, piece), piece)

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
        formulas = self._known.formulas
        if self.setting.keep_scores or self.setting.counts_given:
            return self.setting.keep_scores
        if formulas is None or not (self._is_hidden or self.spares_traces):
            return formulas != {}  # It is empty for a loss that declares its count.
        if not self._is_joined and self._is_hidden:  # A log is not worth a run without compiler.
            formulas = {key: scales for key, scales in formulas.items() if scales}
        elif len(self._terms_in(formulas)) > 1 and not self._has_one_weight:
            return True
        countable = self._countable(piece)
        return any(countable.agreed(scales) is None for scales in formulas.values())

    def weigh(self, seen: Seen, piece: Piece) -> Measured:
        """Return a forward pass with the terms and the counts that join it with others."""
        result, loss, declared, _, _, scored, _ = seen
        if self.setting.counts_given:
            return Measured(result, loss, {MAIN: Term(loss, piece.samples)}, piece.samples, scored)
        if declared is not None and self.verdict is None and not self.spares_traces:
            self._examine([piece], Ranks())  # Even a log must not be weighted by an accuracy.
        if seen.addends is not None and self._is_joined and self._is_hidden:
            if self._known.formulas is not None and not self.setting.keep_scores:
                self._say_why_eager()
        return self._counted(seen, piece)

    def _counted(self, seen: Seen, piece: Piece) -> Measured:
        result, loss, declared, addends, counts, scored, _ = seen
        known, samples = self._known, piece.samples or 1
        if declared is not None and (known.verdict is None or known.verdict.trusts_count):
            known.formulas, count = {}, on_host(declared)
            return Measured(result, loss, {MAIN: Term(loss, count)}, count, scored)
        if addends is None:
            return self._by_formulas(seen, piece)
        terms, shows_count = self._terms(loss, addends, piece)
        counts = {key: on_host(count) for key, count in counts.items()}
        if piece.samples and (self._is_hidden or self.spares_traces or len(terms) > 1):
            terms = self._learn(terms, counts, seen, piece)
        if self._has_one_weight and len(terms) > 1:
            terms = {MAIN: terms[MAIN]._replace(value=loss)}
        return Measured(result, loss, terms, samples, scored, counts, shows_count)

    @property
    def _rules(self) -> Mapping[str, Rule]:
        return {} if self._known.verdict is None else self._known.verdict.rules

    @property
    def _is_hidden(self) -> bool:
        """Whether tracing the loss takes running it without the compiler."""
        return self._known.layout is not None and self._known.layout.is_compiled

    @property
    def _may_be_hidden(self) -> bool:
        """Whether that can be so on any rank."""
        return self._is_hidden

    def _countable(self, piece: Piece) -> Countable:
        batch = piece.batch if piece.on_host is None else piece.on_host
        return Countable(batch, self._computation.target_of(batch), piece.samples or 1)

    # From addends to terms.

    def _terms(
        self, loss: Any, addends: Mapping[str, Addend], piece: Piece
    ) -> tuple[dict[str, Term], bool]:
        """Return the terms, and whether the main one shows a count of its own."""
        samples, rules = piece.samples or 1, self._rules
        real = {key: addend for key, addend in addends.items() if not addend.is_dummy}
        if self.verdict is not None and self.verdict.most_joined and not self._is_joined:
            return {MAIN: Term(loss, float(samples))}, True  # Joined outputs count so too.
        if not real:
            return {MAIN: Term(loss, 0.0 if addends else samples)}, True
        if WHOLE in rules:
            real = {WHOLE: next(iter(real.values()))._replace(value=loss)}
        if not rules:
            rules = self._unchecked(real)
        main_key, main_rule = next(iter(rules.items()))
        terms, followers = {MAIN: Term(None, 0.0)}, []
        for key, addend in real.items():
            rule = rules.get(key)
            if rule is None and main_key in real:
                self.has_new_term = True
                rule = Rule("confirmed", "counted") if addend.labels is not None else None
            if rule is None or not (rule.is_confirmed or key == main_key):
                followers.append(addend.value)
            else:
                term = Term(addend.value, self._count(rule, addend, piece), samples * rule.is_sum)
                terms[MAIN if key == main_key else key] = term
        if followers:
            value, key = sum(followers[1:], followers[0]), SAMPLES if main_rule.is_sum else MAIN
            if key == MAIN and main_key in real:
                terms[MAIN] = terms[MAIN]._replace(value=terms[MAIN].value + value)
            else:  # It is a dummy for a batch with no labels, or the loss of another task.
                count = samples * main_rule.per_sample if key == MAIN else samples
                terms[key] = Term(value, on_host((value != 0) * count) if key == MAIN else count)
        if terms[MAIN].value is None:
            terms[MAIN] = Term(torch.zeros_like(loss), 0.0)
        if len(terms) == 1:
            terms[MAIN] = terms[MAIN]._replace(value=loss)
        return terms, not main_rule.is_sum and (main_rule.is_confirmed or self._is_labelled(real))

    def _unchecked(self, addends: Mapping[str, Addend]) -> dict[str, Rule]:
        """Return the rules for one of torch's losses, or for a loss that only logs join."""
        (key, first), *others = addends.items()
        if not others and first.divisor() is None and first.call in LOSSES:
            return {key: Rule("confirmed", formulas=[SAMPLES], is_sum=True)}
        if not others:
            return {key: Rule("unknown") if first.divisor() is None else Rule("confirmed", "")}
        # A divisor that is a size may belong to one sample of a loop. A tensor was counted.
        counted = [key for key, addend in addends.items() if torch.is_tensor(addend.divisor())]
        counted.sort(key=lambda key: addends[key].labels is None)
        by_samples = Rule("confirmed", formulas=[SAMPLES])
        sized = [key for key, addend in addends.items() if addend.divisor() is not None]
        rules = {key: Rule("confirmed", "") for key in counted}
        rules |= {key: by_samples for key in sized if key not in rules}
        return (rules or {key: by_samples}) | {
            k: Rule("unknown") for k in addends if k not in sized
        }

    def _count(self, rule: Rule, addend: Addend, piece: Piece) -> Any:
        if rule.formulas == [SAMPLES]:
            return float(piece.samples or 1)
        if rule.formulas:
            return self._countable(piece).count(rule.formulas[0]) or 0.0
        divisor = addend.labels if rule.divisor is None else addend.divisor(rule.divisor)
        if divisor is None:  # Nothing is confirmed, so it goes by its labels or its samples.
            is_over_labels = addend.divisor() is None
            return self._countable(piece).labels() if is_over_labels else float(piece.samples or 1)
        count = on_host(divisor)
        may_have_floor = addend.is_quotient and (rule.per_sample != 1 or piece.samples > 1)
        if may_have_floor and (isinstance(count, Tensor) or count <= 1):
            return on_host(count * ((addend.value != 0) | (count > 1)))  # As in max(count, 1).
        return count

    @staticmethod
    def _is_labelled(addends: Mapping[str, Addend]) -> bool:
        return any(addend.labels is not None for addend in addends.values())

    # Counts without a trace.

    def _learn(
        self, terms: dict[str, Term], counts: Mapping[str, Any], seen: Seen, piece: Piece
    ) -> dict[str, Term]:
        """Keep the formulas that give this pass's counts. Return the terms, counted on the host."""
        known, countable = self._known, self._countable(piece)
        formulas, terms = dict(known.formulas or {}), dict(terms)
        found = {key: term.count for key, term in terms.items()}
        if self._is_hidden or self.spares_traces:
            found |= {_BESIDE + key: count for key, count in counts.items()}
        for key, count in found.items():
            if formulas.get(key) == {}:
                continue
            # Reading a count from a device is a wait, which only a doubt is worth.
            agreed = countable.agreed(formulas.get(key, {})) if torch.is_tensor(count) else None
            count = float(count) if agreed is None else agreed
            if key in terms:
                terms[key] = terms[key]._replace(count=count)
            if key in formulas:
                formulas[key] = countable.fitting(count, formulas[key])
            elif count:
                addends = (seen.addends or {}).values()
                by_value = key in terms and all(torch.is_tensor(a.divisor()) for a in addends)
                formulas[key] = countable.proposed(count, seen.ignored, by_value)
        if MAIN in formulas:
            known.formulas = formulas
        return terms

    def _by_formulas(self, seen: Seen, piece: Piece) -> Measured:
        """Return a pass that was not traced as one term."""
        countable, samples = self._countable(piece), piece.samples or 1
        found = {key: countable.agreed(own) for key, own in (self._known.formulas or {}).items()}
        known = {key: count for key, count in found.items() if count is not None}
        is_sum = any(rule.is_sum for rule in list(self._rules.values())[:1])
        term = Term(seen.loss, known.get(MAIN, samples), samples * is_sum)
        counts = {
            key.removeprefix(_BESIDE): known[key] for key in known.keys() - self._terms_in(known)
        }
        return Measured(seen.result, seen.loss, {MAIN: term}, samples, (), counts, not is_sum)

    def expected(self, piece: Piece) -> dict[str, float] | None:
        """Return the counts that a batch's terms will have, if the batch alone tells them."""
        countable, formulas = self._countable(piece), self._known.formulas or {}
        keys = [MAIN] if self._has_one_weight else self._terms_in(formulas)
        found = {key: countable.agreed(dict([*formulas.get(key, {}).items()][:1])) for key in keys}
        return None if not found or None in found.values() else found  # type: ignore[return-value]

    def _are_in_proportion(self, pieces: Sequence[Piece], ranks: Ranks) -> bool:
        """Return whether all pieces of all ranks give each term the same share of its total."""
        rules = [rule for rule in self._rules.values() if rule.is_confirmed]
        if len(rules) < 2 or not torch.is_grad_enabled() or any(rule.is_sum for rule in rules):
            return False
        formulas, ratios = self._known.formulas or {}, set()
        for countable in (self._countable(piece) for piece in pieces if piece.samples):
            counts = [countable.agreed(formulas[key]) for key in self._terms_in(formulas)]
            ratios.add(tuple(round(n / counts[0], 9) if n and counts[0] else None for n in counts))
        ratios = set().union(*ranks.exchange("the shares of the terms", ratios))
        return len(ratios) == 1 and all(len(own) == len(rules) and all(own) for own in ratios)

    @staticmethod
    def _terms_in(counts: Mapping[str, Any]) -> list[str]:
        return [key for key in counts if not key.startswith(_BESIDE)]

    def _say_why_eager(self) -> None:
        formulas = self._known.formulas or {}
        if len(self._terms_in(formulas)) > 1 or not formulas.get(MAIN):
            self.say_once(
                "Where batches are joined, the loss runs without the compiler, which would hide "
                "what its terms are means over. To have it compiled, return (mean, count) from it, "
                "or give Handler(count=...)."
            )


def _like_first(formulas: Sequence[str], countables: Sequence[Countable]) -> list[str]:
    """Return the formulas whose counts are in proportion with the first's in all these batches."""
    firsts = [countable.count(formulas[0]) or 0.0 for countable in countables]

    def is_alike(formula: str) -> bool:
        counts = [countable.count(formula) or 0.0 for countable in countables]
        pairs = zip(counts, firsts, strict=True)
        return all(
            abs(a * sum(firsts) - b * sum(counts)) <= 1e-6 * a * sum(firsts) for a, b in pairs
        )

    return list(filter(is_alike, formulas))
