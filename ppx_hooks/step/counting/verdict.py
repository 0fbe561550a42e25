"""What an experiment has decided about a loss, and how that is put to the user."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ppx_hooks.step.counting.formulas import SAMPLES

#: The key of the whole loss, when it is taken as one term.
WHOLE = "whole"
#: What a term may be a mean over. Of several terms, the main one comes earliest here.
LABELS, COUNTED, ELEMENTS = "its labels", "a count in the batch", "its elements"


@dataclasses.dataclass
class Rule:
    """How one term is counted. With neither a divisor nor formulas, it follows the main term.

    Attributes:
        divisor: Which of the divisors that the trace sees is its count.
        formulas: Otherwise, those that have given its count. The first is used.
        is_sum: Whether it is the number of samples times such a mean.
        per_sample: Its count for each sample of the experiment.
        status: "confirmed", "constant", "refuted", "unknown" if these rows did not tell, or
            "unchecked" if no rows can.
        over: What the count is, in words.
    """

    status: str
    divisor: str | None = None
    formulas: list[str] = dataclasses.field(default_factory=list)
    is_sum: bool = False
    per_sample: float = 1.0
    over: str = ""

    @property
    def is_confirmed(self) -> bool:
        """Whether the term has a count of its own."""
        return self.status == "confirmed"

    def __str__(self) -> str:
        if self.is_sum:
            by_samples = self.formulas == [SAMPLES]
            return "a sum" if by_samples else f"the batch's size times a mean over {self.over}"
        return {
            "confirmed": f"a mean over {self.over}",
            "constant": "the same for every batch",
            "refuted": "a function of the whole batch, as far as its rows show",
        }.get(self.status, "not known to be a mean or a sum")


@dataclasses.dataclass
class Verdict:
    """How the losses of several batches are joined.

    Attributes:
        rules: By the key of a term, the main one first. Or one rule for `WHOLE`.
        trusts_count: Whether a count that the loss returns is used.
        most_joined: If the loss is computed on joined outputs, the most samples for that.
        why_apart: If a function of the whole batch is not, the reason.
        is_turned: Whether the samples are taken to lie along the second dimension, unconfirmed.
    """

    rules: dict[str, Rule]
    trusts_count: bool = True
    most_joined: int = 0
    why_apart: str = ""
    is_turned: bool = False

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Verdict":
        """Return the verdict that `dataclasses.asdict` has saved."""
        return cls(**{**state, "rules": {k: Rule(**v) for k, v in state["rules"].items()}})

    @property
    def is_open(self) -> bool:
        """Whether another batch may tell more."""
        return any(rule.status == "unknown" for rule in self.rules.values())

    @property
    def has_several_counts(self) -> bool:
        """Whether the terms are weighted one by one. Nothing shares the weight of a sum."""
        main, *others = self.rules.values()
        return any(main.is_sum or rule.is_confirmed for rule in others)

    @property
    def is_confirmed(self) -> bool:
        """Whether weights give the joined batch's loss."""
        return all(rule.status in ("confirmed", "constant") for rule in self.rules.values())

    @property
    def depends_on_pieces(self) -> bool:
        """Whether a function of the whole batch is computed for each piece on its own."""
        return not self.most_joined and any(r.status == "refuted" for r in self.rules.values())

    def line(self) -> str | None:
        """Return what to tell the user, which is nothing for one plain mean."""
        (first, *others), parts = self.rules.values(), []
        if not self.trusts_count:
            parts.append(
                "The loss's second value is not what it is a mean over, so it is not used as a "
                "count. To log it, return a mapping with a 'loss' key."
            )
        if self.is_turned:
            parts.append(
                "The loss is taken for a mean over samples that lie along the second dimension. If "
                "they lie along the first, use a DataLoader whose batch_size is not that size."
            )
        if self.most_joined:
            parts.append(
                "The loss is a function of the whole batch, so it is computed on the joined "
                f"outputs of up to {self.most_joined:,} samples. With accumulate, that takes a "
                "second forward pass. Handler(count=...) has it computed for each batch instead."
            )
            return " ".join(parts)
        if len(others) > 5:
            confirmed = sum(rule.is_confirmed for rule in self.rules.values())
            parts.append(f"The loss has {len(self.rules)} terms, {confirmed} with their own count.")
        elif others:
            terms = (f"{key.rpartition(' ')[0]} is {rule}" for key, rule in self.rules.items())
            parts.append(f"The loss has {len(self.rules)} terms: {'; '.join(terms)}.")
        elif first.is_sum or not first.is_confirmed:
            parts.append(f"The loss is {first}.")
        if any(rule.is_sum for rule in self.rules.values()):
            parts.append("A sum adds up over micro-batches, ranks and a whole evaluation.")
        if not self.is_confirmed:
            parts.append(
                "What is neither a mean nor a sum is computed for each micro-batch and rank on its "
                f"own{self.why_apart and ', since '}{self.why_apart}, and weighted by its labels "
                "or samples. Handler(count=...) gives another weight."
            )
        return " ".join(parts) or None
