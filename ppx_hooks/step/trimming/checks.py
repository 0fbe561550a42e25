"""Try trimming on the user's own model, on a few rows, against the same rows untrimmed."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals import dynamo
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import memory, modules
from ppx_hooks._support.models.sandbox import Sandbox
from ppx_hooks._support.rng import same_state
from ppx_hooks.batches.structure import leaves
from ppx_hooks.distributed.topology import AlarmError, OutOfStepError, Ranks
from ppx_hooks.step.counting.terms import Measured, Scored
from ppx_hooks.step.trimming import restoring
from ppx_hooks.step.trimming.pieces import Planned, planned
from ppx_hooks.step.trimming.rows import RowTable

# The relative differences that rounding explains, by the coarsest type that the model computes in.
# The gradients of pretrained models were seen to differ by up to 2e-4 in float32.
_TOLERANCES = {torch.bfloat16: 0.12, torch.float16: 0.02, torch.float32: 2e-3}
# A gradient is compared at about this many of its elements, so no second copy of it is needed.
_ELEMENTS = 4096
# A loss near 0 is rounded as if it were about this large.
_SMALL_LOSS = 0.01


class Trial(NamedTuple):
    """What a model has made of some pieces, joined.

    Attributes:
        numbers: The loss, and anything else that must not change.
        counts: What the terms of the loss are means over.
        reports: The values that came beside the loss.
        outputs: The model's output for each piece, if anything will read those.
        weights: What each piece counts for in a scalar among those.
        gradients: A `glimpse` of each. Without them, the outputs are compared.
        scores: What `by_label` gives. A loss alone hardly changes while a model is untrained.
    """

    numbers: Sequence[Any] = ()
    counts: Sequence[float] = ()
    reports: Mapping[str, Any] | None = None
    outputs: Sequence[Any] = ()
    weights: Sequence[Any] = ()
    gradients: Sequence[Tensor] = ()
    scores: Sequence[Tensor] = ()


class TrimVerdict(NamedTuple):
    """What leaves the results as they are, for batches of one form.

    Attributes:
        split: Computing the rows in other groups than the loader's.
        padding: Leaving out their padding too.
        shift: If the head may leave out unscored positions, as in `Planned.head`.
        layout: How to put the outputs of pieces together, if anything reads them.
    """

    split: bool = False
    padding: bool = False
    shift: int | None = None
    layout: restoring.Layout = {}  # noqa: RUF012  (It is never written to.)


def totals(pieces: Iterable[Measured]) -> list[float]:
    """Return what each term of the joined loss is a mean over."""
    counts: dict[str, float] = {}
    for measured in pieces:
        for key, term in measured.terms.items():
            counts[key] = counts.get(key, 0.0) + float(term.count)
    return [counts[key] for key in sorted(counts)]


def glimpse(gradient: Tensor | None) -> Tensor:
    """Return evenly spread elements of this rank's part of a gradient."""
    if gradient is None:
        return torch.zeros(1)
    flat = modules.local_part(gradient.to_dense() if gradient.is_sparse else gradient).flatten()
    # An odd step does not keep to a few columns of a matrix.
    return flat[:: len(flat) // _ELEMENTS | 1].to("cpu", torch.float64, copy=True)


def by_label(scored: Iterable[Scored]) -> list[Tensor]:
    """Return the centred logits of each label, summed, so that their order does not matter."""
    sums: dict[tuple[int, int], Tensor] = {}
    for scores, target, ignored in scored:
        rows = scores.movedim(min(1, scores.ndim - 1), -1).reshape(target.numel(), -1)
        for row, label in zip(rows, target.flatten().tolist(), strict=True):
            if label != ignored:
                own, key = _finite(glimpse(row)), (len(row), label)
                sums[key] = sums.get(key, 0) + own - own.mean()
    return [torch.cat([sums[key] for key in sorted(sums)])] if sums else []


class TrimCheck:
    """The experiments on one sample of rows. All `ranks` make them together, on the same sample.

    Attributes:
        objections: Why "split", "padding" or "head" has to stay off.
        may_split: Whether the rows have given the same results in other groups.
    """

    def __init__(
        self,
        sample: RowTable,
        run: Callable[[Sequence[Planned]], Trial],
        models: Collection[nn.Module],
        ranks: Ranks,
        owners: Sequence[Any],
    ) -> None:
        self._sample, self._run, self._models, self._ranks = sample, run, models, ranks
        self._sandbox = Sandbox([*map(modules.unwrap, models), *owners])
        self._random = self._sandbox.generators
        self._types: set[torch.dtype] = set()
        self._layout: restoring.Layout = {}
        self._draws = self._reads_padding = self.may_split = False
        self.objections: dict[str, str] = {}

    def verdict(self, tries_head: bool) -> TrimVerdict | None:
        """Return what may be done, or None if these rows cannot tell, as with a loss of NaN."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._random.preserved())
            stack.enter_context(dynamo.eagerly())  # These few passes are not worth compiling.
            try:
                self._reference = self._without_noise(stack)
            except Exception as error:
                why = f"it cannot be tried on {self._sample.size} of its rows ({self._of(error)})"
                self.objections = dict.fromkeys(["split", "padding", "head"][: 2 + tries_head], why)
                return TrimVerdict()
            if not self._is_telling():
                return None
            verdict = self._compared((1, 0) if tries_head else ())
        self.may_split = verdict.split
        return verdict

    def _compared(self, shifts: Sequence[int]) -> TrimVerdict:
        # Most models pass with everything at once, which is the cheapest trial too.
        for shift in shifts:
            if self._objection(True, True, shift) is None:
                if not (self._reference.reports and self._objection(False, False, shift)):
                    return TrimVerdict(True, True, shift, self._layout)
        found = {"padding": self._objection(True, True, None)}
        found["split"] = found["padding"] and self._objection(True, False, None)
        tried = {shift: self._objection(False, False, shift) for shift in shifts}
        passed = [shift for shift, why in tried.items() if why is None and found["padding"]]
        if shifts and not passed:
            found["head"] = next(filter(None, tried.values()))
        self.objections = {half: why for half, why in found.items() if why}
        return TrimVerdict(
            not found["split"], not found["padding"], [*passed, None][0], self._layout
        )

    def _objection(self, split: bool, trim: bool, shift: int | None) -> str | None:
        """Compute the sample in one way. Return how its results differ, if they do on any rank."""
        sample = self._sample
        rows = list(range(sample.size))
        # The shortest row goes alone, and the others change places.
        groups = [rows[:1], rows[:0:-1]] if split and len(rows) > 1 else [rows]
        widths = [sample.needed(own) if trim else sample.widths for own in groups]
        # Axes of one width could not be told apart in the outputs.
        widths[0] = [
            min(whole, width + widths[0][:number].count(width))
            for number, (width, whole) in enumerate(zip(widths[0], sample.widths, strict=True))
        ]
        pieces = [planned(sample, *own, shift) for own in zip(groups, widths, strict=True)]
        try:
            why = self._difference(self._trial(pieces), pieces)
        except Exception as error:
            why = f"the model then fails ({self._of(error)})"
        if why is None and trim and self._reads_padding:
            why = "the loss has a gradient in the padding"
        return next(filter(None, self._ranks.exchange("a check of trimming", why)), None)

    def _trial(self, pieces: Sequence[Planned]) -> Trial:
        with reports_apart(), self._sandbox.models_kept():
            return self._run(pieces)

    def _of(self, error: Exception) -> str:
        """Describe an error of a trial, which is an answer unless memory has run out."""
        if memory.is_out_of_memory(error) or isinstance(error, AlarmError | OutOfStepError):
            raise error
        memory.forget_failed_pass(self._models)
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"

    def _without_noise(self, stack: contextlib.ExitStack) -> Trial:
        """Compute the untrimmed sample, with each module that draws random numbers in eval mode.

        The other modules keep their mode, since BatchNorm or an extra loss may read the padding
        only in training.
        """
        rows = list(range(self._sample.size))
        while True:
            before = self._random.capture()
            with self._watched() as drawing:
                trial = self._trial([planned(self._sample, rows, self._sample.widths, None)])
            noisy = [module for module in drawing if module.training]
            if not self._ranks.any("the noise of a model", bool(noisy)):
                self._draws = not same_state(before, self._random.capture())
                return trial
            for module in noisy:
                stack.callback(setattr, module, "training", True)
                module.training = False

    @contextlib.contextmanager
    def _watched(self) -> Iterator[set[nn.Module]]:
        """Collect the modules whose own code draws random numbers, and the types of all outputs."""
        drawing: set[nn.Module] = set()
        running: list[nn.Module] = []
        state = self._random.capture()

        def note_draws() -> None:
            nonlocal state
            before, state = state, self._random.capture()
            if not same_state(before, state):
                drawing.update(running[-1:])

        def enter(module: nn.Module, inputs: Any) -> None:
            note_draws()
            running.append(module)

        def leave(module: nn.Module, inputs: Any, output: Any) -> None:
            note_draws()
            del running[-1:]
            self._types.update(leaf.dtype for leaf in leaves(output) if isinstance(leaf, Tensor))

        with contextlib.ExitStack() as hooks:
            for part in {part for model in self._models for part in model.modules()}:
                if not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_pre_hook(enter))
                    hooks.enter_context(part.register_forward_hook(leave, always_call=True))
                if isinstance(part, nn.Embedding):
                    hooks.enter_context(part.register_forward_hook(self._watch_padding))
            yield drawing

    def _watch_padding(self, embedding: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        """Note whether the loss has a gradient at the embeddings of the padding.

        Rounding to 16 bits hides a small change in the results, but a masked gradient is exactly 0.
        """
        is_coarse = getattr(output, "dtype", None) in (torch.bfloat16, torch.float16)
        if not (is_coarse and inputs and torch.is_grad_enabled()):
            return None
        # An embedding of positions may be given the tokens, or only their shape.
        is_of_tokens = getattr(inputs[0], "shape", None) == output.shape[:-1]
        paddings = self._sample.paddings_of(inputs[0]) if is_of_tokens else []

        def note(gradient: Tensor) -> None:
            is_read = (gradient.abs() > 0).any(-1).cpu()
            self._reads_padding |= all(is_read[padding].any() for padding in paddings)

        if not paddings:
            return None
        # The embedding may be frozen, and the model may add to its output in place.
        watched: Tensor = output.requires_grad_().clone()
        output.register_hook(note)
        return watched

    def _is_telling(self) -> bool:
        """Return whether a change would show: the results are finite, and a gradient is not 0."""
        reference = self._reference
        values = [*map(torch.as_tensor, reference.numbers), *reference.gradients]
        is_finite = all(value.isfinite().all() for value in values)
        is_flat = bool(reference.gradients) and not any(map(Tensor.any, reference.gradients))
        is_empty = bool(reference.counts) and not any(reference.counts)
        everyone = self._ranks.exchange("a sample to check", (is_finite and not is_empty, is_flat))
        return all(sound for sound, _ in everyone) and not all(flat for _, flat in everyone)

    @functools.cached_property
    def _tolerance(self) -> float:
        has_tf32 = modules.device_of(self._models).type == "cuda"  # Its mantissa is float16's.
        if has_tf32 and torch.backends.cuda.matmul.allow_tf32:
            self._types.add(torch.float16)
        return max(_TOLERANCES[t] for t in {torch.float32, *self._types} if t in _TOLERANCES)

    def _difference(self, trial: Trial, pieces: Sequence[Planned]) -> str | None:
        reference, tolerance = self._reference, self._tolerance
        if _distance(reference.counts, trial.counts) > 1e-5:
            return "the loss is then a mean over other items"
        gradients = [reference.gradients, trial.gradients]
        if is_coarse := tolerance > _TOLERANCES[torch.float32]:
            # In 16 bits, rounding alone can change a single tensor's gradient by a tenth.
            gradients = [[torch.cat([*own])] if own else [] for own in gradients]
        distances = {
            "loss": _distance(reference.numbers, trial.numbers, _SMALL_LOSS),
            "gradient": _distance(gradients[0], gradients[1]),
        }
        if [own.shape for own in reference.scores] == [own.shape for own in trial.scores]:
            distances["score of a label"] = _distance(reference.scores, trial.scores)
        # A value that training logs may depend on the pieces, as it does under `accumulate`.
        if len(pieces) == 1 or not reference.gradients:
            for key, value in (reference.reports or {}).items():
                other = (trial.reports or {}).get(key)
                if isinstance(value, Tensor | float) and isinstance(other, Tensor | float):
                    distances[f"value {key!r}"] = _distance([value], [other])
        layout = self._layout
        if reference.outputs:
            layout = restoring.layout_of(reference.outputs[0], trial.outputs, pieces, self._sample)
        if reference.outputs and not reference.gradients:
            distances["output"] = self._distance_of_outputs(trial, pieces, layout)
        for name, distance in distances.items():
            if not distance <= (tolerance if is_coarse or name == "gradient" else tolerance / 10):
                noise = ", or by the random numbers that it draws" if self._draws else ""
                return f"the {name} then changes by {100 * distance:.2g}%{noise}"
        if len(pieces) > 1 or self._sample.size == 1:
            self._layout = layout
        return None

    def _distance_of_outputs(
        self, trial: Trial, pieces: Sequence[Planned], layout: restoring.Layout
    ) -> float:
        restorer = restoring.Restorer(self._sample, layout, self._sample.size)
        for piece, output, weight in itertools.zip_longest(pieces, trial.outputs, trial.weights):
            restorer.add(piece, output, weight)
        whole = restorer.result()
        pairs = restoring.side_by_side(self._reference.outputs[0], whole, self._sample, layout)
        return max((_distance([left], [right]) for left, right in pairs), default=0.0)


def _distance(expected: Sequence[Any], found: Sequence[Any], least: float = 1e-30) -> float:
    """Return the largest relative difference between two lists of numbers or tensors.

    A tensor that is 0 but for rounding, as the gradient of an attention's key bias is, is measured
    against the others.
    """
    if len(expected) != len(found):
        return float("inf")
    pairs = [tuple(map(_finite, pair)) for pair in zip(expected, found, strict=True)]
    norms = torch.tensor([float(left.norm()) for left, _ in pairs] or [0.0])
    errors = torch.tensor([float((left - right).norm()) for left, right in pairs] or [0.0])
    floor = norms.square().mean().sqrt() / 10 + least
    return float((errors / norms.clamp(min=floor)).max())


def _finite(value: Any) -> Tensor:
    """Return a number or a tensor on the host. A masked score of minus infinity becomes 0."""
    tensor = torch.as_tensor(value).detach().cpu()
    return tensor.float().nan_to_num(float("nan"), 0.0, 0.0)


def explained(objections: Mapping[str, str], is_bounded: bool, where: str) -> list[str]:
    """Return a line for each part of trimming that stays off."""
    lines = []
    if "split" in objections:
        bound = ", and max_tokens is not kept" if is_bounded else ""
        lines.append(
            f"{where}trim keeps the loader's batches and their padding{bound}: it tried their "
            f"rows in other groups, but {objections['split']}. If the loss compares rows, give it "
            "as Handler(loss_fn), which gets the outputs of all pieces."
        )
    elif "padding" in objections:
        lines.append(
            f"{where}trim keeps the padding: it tried to leave it out, but "
            f"{objections['padding']}. Pad on the right, and keep the padding out of the model's "
            "results and its loss."
        )
    if "head" in objections:
        lines.append(
            f"{where}trim computes all logits: it tried only those that a label scores, but "
            f"{objections['head']}."
        )
    return lines
