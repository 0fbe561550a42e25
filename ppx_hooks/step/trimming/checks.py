"""Try trimming on the user's own model, on a few rows, against the same rows untrimmed."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
from ppx_hooks.step.counting.terms import Measured
from ppx_hooks.step.counting.verdict import Verdict
from ppx_hooks.step.trimming.restoring import Layout, Restorer
from ppx_hooks.step.trimming.rows import Cut, RowTable

# The relative differences that rounding explains, by the coarsest type that the model computes in.
# The gradients of pretrained models were seen to differ by up to 2e-4 in float32.
_TOLERANCES = {torch.bfloat16: 0.12, torch.float16: 0.02, torch.float32: 2e-3}
# A gradient is compared at about this many of its elements, so no second copy of it is needed.
_ELEMENTS = 4096
# A loss near 0 is rounded as if it were about this large.
_SMALL_LOSS = 0.01


class Trial(NamedTuple):
    """What a model has made of some pieces.

    Attributes:
        loss: That of all of them joined.
        verdict: What the experiment on the loss has found, if there has been one.
        gradients: A `glimpse` of each. Without them, the outputs are compared.
        reports: The values that came beside the loss.
    """

    loss: Any = 0.0
    measured: Sequence[Measured] = ()
    verdict: Verdict | None = None
    gradients: Sequence[Tensor] = ()
    reports: Mapping[str, Any] = {}

    @property
    def counts(self) -> list[float]:
        """What each term of the joined loss is a mean over."""
        counts: dict[str, float] = collections.defaultdict(float)
        for key, term in (item for measured in self.measured for item in measured.terms.items()):
            counts[key] += float(term.count)
        return [counts[key] for key in sorted(counts)]

    @property
    def scores(self) -> list[Tensor]:
        """The centred logits of each label, summed, so that their order does not matter.

        A loss alone hardly changes while a model is untrained.
        """
        sums: dict[tuple[int, int], Tensor] = {}
        for scores, target, ignored in (each for own in self.measured for each in own.scored):
            rows = scores.movedim(min(1, scores.ndim - 1), -1).reshape(target.numel(), -1)
            for row, label in zip(rows, target.flatten().tolist(), strict=True):
                if label != ignored:
                    own, key = _finite(glimpse(row)), (len(row), label)
                    sums[key] = sums.get(key, 0) + own - own.mean()
        return [torch.cat([sums[key] for key in sorted(sums)])] if sums else []


class TrimVerdict(NamedTuple):
    """What leaves the results as they are, for batches of one form.

    Attributes:
        split: Computing the rows in other groups than the loader's.
        padding: Leaving out their padding too.
        shift: If the head may leave out unscored positions, as in `Cut.shift`.
        layout: How to put the outputs of pieces together, if anything reads them.
    """

    split: bool = False
    padding: bool = False
    shift: int | None = None
    layout: Layout = {}  # noqa: RUF012  (It is never written to.)


def glimpse(gradient: Tensor | None) -> Tensor:
    """Return evenly spread elements of this rank's part of a gradient."""
    if gradient is None:
        return torch.zeros(1)
    flat = modules.local_part(gradient.to_dense() if gradient.is_sparse else gradient).flatten()
    # An odd step does not keep to a few columns of a matrix.
    return flat[:: len(flat) // _ELEMENTS | 1].to("cpu", torch.float64, copy=True)


class TrimCheck:
    """The experiments on one sample of rows. All `ranks` make them together, on the same sample.

    Args:
        run: Computes some cuts of the sample, and gives their outputs to the restorer if anything
            reads those.
    """

    def __init__(
        self,
        sample: RowTable,
        run: Callable[[Sequence[Cut], Restorer], Trial],
        models: Collection[nn.Module],
        ranks: Ranks,
        owners: Sequence[Any],
    ) -> None:
        self._sample, self._run, self._models, self._ranks = sample, run, models, ranks
        self._whole, self._sandbox = sample.whole, Sandbox([*map(modules.unwrap, models), *owners])
        has_tf32 = self._sandbox.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
        self._types = {torch.float16 if has_tf32 else torch.float32}  # Those have one mantissa.
        self._output: Any = None
        self._layout: Layout = {}
        self._draws = False
        self._reads_padding: list[bool] = []  # For each embedding that was watched.
        self._objections: dict[str, str | None] = {}

    def verdict(self, tries_head: bool) -> TrimVerdict | None:
        """Return what may be done, or None if these rows cannot tell, as with a loss of NaN."""
        found = self._objections
        why: str | None
        with self._sandbox.undone(), dynamo.eagerly():  # These few passes are not worth compiling.
            try:
                self._reference, self._output = self._without_noise()
            except Exception as error:
                why = f"it cannot be tried on {self._sample.size} of its rows ({self._of(error)})"
                found |= {"split": why, "head": why if tries_head else None}
                return TrimVerdict()
            if not self._is_telling():
                return None
            found["padding"] = self._objection(split=True, trim=True)
            found["split"] = found["padding"] and self._objection(split=True)
            split, trim = not found["split"], not found["padding"]
            for shift in (1, 0) if tries_head else ():
                why = self._objection(split, trim, shift)
                if not why and split and self._reference.reports:  # One piece shows those.
                    why = self._objection(shift=shift)
                found["head"] = why and found.get("head", why)
                if not why:
                    return TrimVerdict(split, trim, shift, self._layout)
        return TrimVerdict(split, trim, None, self._layout)

    def explained(self, verdict: TrimVerdict | None, is_bounded: bool) -> Iterator[str]:
        """Yield a line for each part of trimming that stays off."""
        if verdict is None and is_bounded:
            yield (
                "max_tokens is not kept until trim has been checked. The rows that it tried gave "
                "no finite loss or no gradient, so it tries again with the next batch."
            )
        if why := self._objections.get("split"):
            bound = ", and max_tokens is not kept" if is_bounded else ""
            yield (
                f"trim keeps the loader's batches and their padding{bound}: it tried their rows in "
                f"other groups, but {why}. If the loss compares rows, give it as Handler(loss_fn), "
                "which gets the outputs of all pieces."
            )
        elif why := self._objections.get("padding"):
            yield (
                f"trim keeps the padding: it tried to leave it out, but {why}. Pad on the right, "
                "and keep the padding out of the model's results and its loss."
            )
        if why := self._objections.get("head"):
            yield f"trim computes all logits: it tried only those that a label scores, but {why}."

    def _objection(
        self, split: bool = False, trim: bool = False, shift: int | None = None
    ) -> str | None:
        """Compute the sample in one way. Return how its results differ, if they do on any rank."""
        sample, rows = self._sample, list(range(self._sample.size))
        # The shortest row goes alone, and the others change places.
        groups = [rows[:1], rows[:0:-1]] if split and len(rows) > 1 else [rows]
        widths = [sample.needed(own) if trim else sample.widths for own in groups]
        # Axes of one width could not be told apart in the outputs.
        widths[0] = [
            min(whole, width + widths[0][:number].count(width))
            for number, (width, whole) in enumerate(zip(widths[0], sample.widths, strict=True))
        ]
        cuts = [Cut(sample, own, width, shift) for own, width in zip(groups, widths, strict=True)]
        try:
            trial, restorer = self._trial(cuts)
            why = self._difference(trial, restorer, len(cuts))
        except Exception as error:
            why = f"the model then fails ({self._of(error)})"
        if why is None and trim and any(self._reads_padding):
            why = "the loss has a gradient in the padding"
        if why is None:
            self._layout = restorer.layout
        return next(filter(None, self._ranks.exchange("a check of trimming", why)), None)

    def _trial(self, cuts: Sequence[Cut]) -> tuple[Trial, Restorer]:
        restorer = Restorer(cuts, self._whole, None, self._output)
        with reports_apart() as reports, self._sandbox.models_kept():
            return self._run(cuts, restorer)._replace(reports=reports), restorer

    def _of(self, error: Exception) -> str:
        """Describe an error of a trial, which is an answer unless memory has run out."""
        if memory.is_out_of_memory(error) or isinstance(error, AlarmError | OutOfStepError):
            raise error
        memory.forget_failed_pass(self._models)
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"

    def _difference(self, trial: Trial, restorer: Restorer, pieces: int) -> str | None:
        reference = self._reference
        tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in self._types)
        # An auxiliary loss may be too small to show in the total, and in 16 bits it never does.
        if pieces > 1 and trial.verdict is not None and trial.verdict.depends_on_pieces:
            return "a term of the loss is a function of the whole batch"
        if _distance(reference.counts, trial.counts) > 1e-5:
            return "the loss is then a mean over other items"
        gradients, scores = [reference.gradients, trial.gradients], [reference.scores, trial.scores]
        if is_coarse := tolerance > _TOLERANCES[torch.float32]:
            # In 16 bits, rounding alone can change a single tensor's gradient by a tenth.
            gradients = [[torch.cat([*own])] if own else [] for own in gradients]
        distances = {
            "loss": _distance([reference.loss], [trial.loss], _SMALL_LOSS),
            "gradient": _distance(gradients[0], gradients[1]),
        }
        if [own.shape for own in scores[0]] == [own.shape for own in scores[1]]:
            distances["score of a label"] = _distance(scores[0], scores[1])
        # A value that training logs may depend on the pieces, as it does under `accumulate`.
        for key, value in reference.reports.items() if pieces == 1 or not trial.gradients else ():
            other = trial.reports.get(key)
            if isinstance(value, Tensor | float) and isinstance(other, Tensor | float):
                distances[f"value {key!r}"] = _distance([value], [other])
        if not trial.gradients:
            pairs = restorer.beside_like()
            distances["output"] = max((_distance([a], [b]) for a, b in pairs), default=0.0)
        for name, distance in distances.items():
            if not distance <= (tolerance if is_coarse or name == "gradient" else tolerance / 10):
                noise = ", or by the random numbers that it draws" if self._draws else ""
                return f"the {name} then changes by {100 * distance:.2g}%{noise}"
        return None

    # The untrimmed sample, which the other trials are compared with.

    def _without_noise(self) -> tuple[Trial, Any]:
        """Return its trial and its output, with each module that draws random numbers in eval mode.

        The other modules keep their mode, since BatchNorm or an extra loss may read the padding
        only in training.
        """
        while True:
            before = self._sandbox.generators.capture()
            with self._watched() as drawing:
                trial, restorer = self._trial([self._whole])
            noisy = [module for module in drawing if module.training]
            if not self._ranks.any("the noise of a model", bool(noisy)):
                self._draws = not same_state(before, self._sandbox.generators.capture())
                return trial, restorer.result()
            for module in noisy:
                module.training = False

    @contextlib.contextmanager
    def _watched(self) -> Iterator[set[nn.Module]]:
        """Collect the modules whose own code draws random numbers, and the types of all outputs."""
        drawing: set[nn.Module] = set()
        running: list[nn.Module] = []
        state = self._sandbox.generators.capture()

        def note_draws() -> None:
            nonlocal state
            before, state = state, self._sandbox.generators.capture()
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
        # An embedding of positions may be given the tokens, or only their shape.
        if not (is_coarse and inputs and getattr(inputs[0], "shape", None) == output.shape[:-1]):
            return None
        if not (torch.is_grad_enabled() and (paddings := self._sample.paddings_of(inputs[0]))):
            return None

        # A hook that held `self` would close a cycle through the graph, which Python cannot
        # collect, and so the model would never be freed.
        found = self._reads_padding

        def note(gradient: Tensor) -> None:
            is_read = (gradient.abs() > 0).any(-1).cpu()
            found.append(all(is_read[padding].any() for padding in paddings))

        # The embedding may be frozen, and the model may add to its output in place.
        watched: Tensor = output.requires_grad_().clone()
        output.register_hook(note)
        return watched

    def _is_telling(self) -> bool:
        """Return whether a change would show: the results are finite, and a gradient is not 0."""
        reference = self._reference
        loss, gradients = reference.loss, reference.gradients
        is_finite = all(value.isfinite().all() for value in (torch.as_tensor(loss), *gradients))
        is_flat = bool(gradients) and not any(map(Tensor.any, gradients))
        is_empty = bool(reference.counts) and not any(reference.counts)
        everyone = self._ranks.exchange("a sample to check", (is_finite and not is_empty, is_flat))
        return all(sound for sound, _ in everyone) and not all(flat for _, flat in everyone)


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
