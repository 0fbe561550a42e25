"""The ways to give a forward pass its terms and counts, from what has been seen of it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ppx_hooks.step.counting import torch_losses
from ppx_hooks.step.counting.formulas import SAMPLES, Countable, Learned, agreed_counts
from ppx_hooks.step.counting.terms import (
    MAIN,
    Addend,
    Count,
    Measured,
    Scored,
    Seen,
    Term,
    as_one,
    on_host,
)
from ppx_hooks.step.counting.verdict import WHOLE, Rule
from ppx_hooks.step.forward import logits_of

_AS_SEEN = Rule("confirmed", divisor="")
_BY_SAMPLES = Rule("confirmed", formulas=[SAMPLES])


def as_one_mean(seen: Seen, count: Count) -> Measured:
    """Return a pass whose count the script has stated."""
    return Measured(seen.result, seen.loss, {MAIN: Term(seen.loss, count)}, count, seen.scored)


def by_options(torch_loss: Any, seen: Seen, samples: float) -> Measured:
    """Return a pass of one of torch's own losses, whose options tell its count."""
    # A compiled graph has counted the labels already.
    count = next(iter(seen.addends.values())).labels if seen.addends else None
    if count is None:
        options: Any = torch_losses.options_of(torch_loss)
        output, target, _ = seen.result
        count = torch_losses.denominator(options, logits_of(output).shape, target)
    term = Term(seen.loss, samples, samples) if count is None else Term(seen.loss, on_host(count))
    counts, is_mean = _on_host(seen.counts), count is not None
    return Measured(seen.result, seen.loss, {MAIN: term}, samples, seen.scored, counts, is_mean)


def scored_by(torch_loss: Any, seen: Seen) -> list[Scored]:
    """Return what one of torch's own losses has compared, if its target holds class numbers."""
    output, target, _ = seen.result
    ignored = torch_losses.ignored_class(torch_losses.options_of(torch_loss) or {}, target)
    return [] if ignored is None else [Scored(logits_of(output), target, ignored)]


def by_formulas(
    seen: Seen, learned: Learned, rules: Mapping[str, Rule], batch: Countable
) -> Measured:
    """Return a pass that was not traced, as one term."""
    is_sum = next(iter(rules.values()), _BY_SAMPLES).is_sum
    count = agreed_counts(learned.of_terms, batch).get(MAIN, batch.samples)
    terms = {MAIN: Term(seen.loss, count, batch.samples * is_sum)}
    counts = agreed_counts(learned.of_values, batch)
    return Measured(seen.result, seen.loss, terms, batch.samples, (), counts, not is_sum)


def by_rules(seen: Seen, rules: Mapping[str, Rule], batch: Countable) -> Measured:
    """Return a traced pass. There are no `rules` where only logs join the batches."""
    loss, addends = seen.loss, {k: a for k, a in (seen.addends or {}).items() if not a.is_dummy}
    whole = {MAIN: Term(loss, 0.0 if seen.addends else batch.samples)}
    measured = Measured(seen.result, loss, whole, batch.samples, seen.scored, _on_host(seen.counts))
    if not addends:
        return measured
    if WHOLE in rules:
        addends = {WHOLE: as_one(loss, list(addends.values()))}
    rules = rules or _unchecked_rules(addends)
    key, main = next(iter(rules.items()))
    has_count = main.is_confirmed or any(each.labels is not None for each in addends.values())
    return measured._replace(
        terms=_terms(loss, addends, rules, batch),
        shows_count=has_count and not main.is_sum,
        has_new_terms=key in addends and not addends.keys() <= rules.keys(),
    )


def _on_host(counts: Mapping[str, Any]) -> Mapping[str, Count]:
    return counts and {key: on_host(count) for key, count in counts.items()}


def _unchecked_rules(addends: Mapping[str, Addend]) -> dict[str, Rule]:
    divisors = {key: addend.divisor() for key, addend in addends.items()}
    (key, first), *others = addends.items()
    if not others:
        if divisors[key] is not None:
            return {key: _AS_SEEN}
        is_sum = first.call in torch_losses.LOSSES
        return {key: Rule("confirmed", None, [SAMPLES], is_sum) if is_sum else Rule("unknown")}
    # A tensor was counted in the batch. A size may be that of one sample, in a loop over them.
    counted = [key for key, divisor in divisors.items() if torch.is_tensor(divisor)]
    rules = dict.fromkeys(sorted(counted, key=lambda key: addends[key].labels is None), _AS_SEEN)
    for key, divisor in divisors.items():
        rules.setdefault(key, Rule("unknown") if divisor is None and counted else _BY_SAMPLES)
    return rules


def _terms(
    loss: Any, addends: Mapping[str, Addend], rules: Mapping[str, Rule], batch: Countable
) -> dict[str, Term]:
    """Return the terms of a batch's loss. An addend without a count goes with the main term."""
    main_key, main_rule = next(iter(rules.items()))
    terms, followers = {}, []
    for key, addend in addends.items():
        rule = rules.get(key)
        if rule is None and main_key in addends and addend.labels is not None:
            rule = _AS_SEEN  # It is new, and torch has counted its labels.
        if rule is None or not (rule.is_confirmed or key == main_key):
            followers.append(addend.value)
        else:
            term = Term(addend.value, _count(rule, addend, batch), batch.samples * rule.is_sum)
            terms[MAIN if key == main_key else key] = term
    if followers:
        value = sum(followers[1:], followers[0])
        if main_rule.is_sum:  # What is not confirmed is never taken for a sum.
            terms[SAMPLES] = Term(value, batch.samples)
        elif MAIN in terms:
            terms[MAIN] = terms[MAIN]._replace(value=terms[MAIN].value + value)
        else:  # It is the loss of another task, or a 0 that stands in for a batch with no labels.
            terms[MAIN] = Term(value, on_host((value != 0) * batch.samples * main_rule.per_sample))
    if list(terms) == [MAIN]:
        return {MAIN: terms[MAIN]._replace(value=loss)}
    return {MAIN: terms.get(MAIN) or Term(torch.zeros_like(loss), 0.0)} | terms


def _count(rule: Rule, addend: Addend, batch: Countable) -> Any:
    if rule.formulas:
        return batch.by(rule.formulas[0]) or 0.0
    divisor = addend.labels if rule.divisor is None else addend.divisor(rule.divisor)
    if divisor is None:  # Nothing is confirmed, so it goes by its labels or its samples.
        return batch.labels() if addend.divisor() is None else batch.samples
    count = on_host(divisor)
    # A value of 0 over a divisor of 1 is a mean over nothing, as with max(count, 1).
    may_have_floor = addend.is_quotient and (rule.per_sample != 1 or batch.samples > 1)
    if may_have_floor and (isinstance(count, Tensor) or count <= 1):
        return on_host(count * ((addend.value != 0) | (count > 1)))
    return count
