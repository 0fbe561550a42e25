"""Turns the addends that a trace has seen in one batch into terms with counts, by the rules."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ppx_hooks.step.counting.formulas import SAMPLES, Countable
from ppx_hooks.step.counting.terms import MAIN, Addend, Term, as_one, on_host
from ppx_hooks.step.counting.torch_losses import LOSSES
from ppx_hooks.step.counting.verdict import WHOLE, Rule

_AS_SEEN = Rule("confirmed", divisor="")
_BY_SAMPLES = Rule("confirmed", formulas=[SAMPLES])


def without_dummies(loss: Any, addends: Mapping[str, Addend], is_whole: bool) -> dict[str, Addend]:
    """Return the addends that were not multiplied by 0, or the loss as the only one."""
    real = {key: addend for key, addend in addends.items() if not addend.is_dummy}
    return {WHOLE: as_one(loss, list(real.values()))} if real and is_whole else real


def unchecked_rules(addends: Mapping[str, Addend]) -> dict[str, Rule]:
    """Return the rules for one of torch's losses, or for a loss that only logs join."""
    divisors = {key: addend.divisor() for key, addend in addends.items()}
    (key, first), *others = addends.items()
    if not others:
        if divisors[key] is not None:
            return {key: _AS_SEEN}
        is_sum = first.call in LOSSES
        return {key: Rule("confirmed", None, [SAMPLES], is_sum) if is_sum else Rule("unknown")}
    # A tensor was counted in the batch. A size may be that of one sample, in a loop over them.
    counted = [key for key, divisor in divisors.items() if torch.is_tensor(divisor)]
    rules = dict.fromkeys(sorted(counted, key=lambda key: addends[key].labels is None), _AS_SEEN)
    for key, divisor in divisors.items():
        rules.setdefault(key, Rule("unknown") if divisor is None and counted else _BY_SAMPLES)
    return rules


def terms_of(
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
        return batch.count(rule.formulas[0]) or 0.0
    divisor = addend.labels if rule.divisor is None else addend.divisor(rule.divisor)
    if divisor is None:  # Nothing is confirmed, so it goes by its labels or its samples.
        return batch.labels() if addend.divisor() is None else batch.samples
    count = on_host(divisor)
    # A value of 0 over a divisor of 1 is a mean over nothing, as with max(count, 1).
    may_have_floor = addend.is_quotient and (rule.per_sample != 1 or batch.samples > 1)
    if may_have_floor and (isinstance(count, Tensor) or count <= 1):
        return on_host(count * ((addend.value != 0) | (count > 1)))
    return count
