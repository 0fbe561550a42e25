"""Copies of a run's weights on the host: to ask about a batch, and to go back to."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.models import buffers, modules, states
from ppx_hooks._support.models.optimizers import load_optimizer, optimizer_state, set_hyperparameter
from ppx_hooks._support.serialization import codec
from ppx_hooks.checkpoints.parameters import ParameterKeys
from ppx_hooks.extensions.recovery import thresholds
from ppx_hooks.manager import ExtensionsManager

Copy = dict[str, Any]


class RecentCopy:
    """The trained weights of a recent iteration, whose update has shown them to be healthy.

    The copy is saved with the run, so that no decision depends on when the run was killed.

    Attributes:
        is_whole: Whether the run goes back to this copy, since its data cannot be read again. It
            is then exact, with the buffers and the optimizers. Otherwise bfloat16 will do.
        kept: The copy, with its "iteration". None until an update has gone well.
        unproven: One from just before this iteration, which takes its place if all goes well.
    """

    def __init__(self) -> None:
        self.is_whole = False
        self.kept: Copy | None = None
        self.unproven: Copy | None = None

    def join(self, manager: ExtensionsManager, is_whole: bool) -> None:
        """Begin to serve a run."""
        self._manager, self.is_whole = manager, is_whole
        if self.kept is not None and is_whole != ("optimizers" in self.kept):
            self.kept = None  # The run was saved with another kind of loader.

    @property
    def can_answer(self) -> bool:
        """Whether there are older weights to ask."""
        return bool(self.kept and self.kept["weights"])

    def is_due(self) -> bool:
        """Return whether the copy is old enough for a new one."""
        done = self._manager.iteration
        period = min(done * thresholds.COPY_SHARE, thresholds.LONGEST_COPY_PERIOD)
        period = max(period, thresholds.SHORTEST_COPY_PERIOD)
        return self.kept is None or done - self.kept["iteration"] >= period

    def take(self) -> None:
        """Copy the state before an iteration."""
        manager = self._manager
        if any(map(modules.is_lazy, modules.submodules(manager.raw_models.values()))):
            return
        if self.is_whole:
            self.unproven = exact_copy(manager, with_frozen=False)
        else:
            self.unproven = {"weights": {k: _rounded(w) for k, w in _trained(manager).items()}}
        self.unproven["iteration"] = manager.iteration

    def settle(self, is_healthy: bool) -> None:
        """Keep or drop what `take` has copied, after the iteration."""
        unproven, self.unproven = self.unproven, None
        if is_healthy and unproven is not None:
            self.kept = unproven

    @contextlib.contextmanager
    def lent_to(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Give these optimizers' parameters their older values for a block.

        All others stay as they are: an opponent or a target network is a part of the question.
        """
        assert self.kept is not None
        weights = _trained(self._manager, optimizers)
        present = _on_host(weights)
        try:
            _write(weights, self.kept["weights"])
            yield
        finally:
            modules.reshard(self._manager.raw_models.values())
            _write(weights, present)

    def go_back_to(self, copy: Copy) -> None:
        """Put a whole copy back. The learning rates stay, since their schedulers go on."""
        groups = [g for o in self._manager.optimizers.values() for g in _groups_of(o)]
        rates = [(group, _on_host(group["lr"])) for group in groups if "lr" in group]
        put_back(self._manager, copy)
        for group, rate in rates:
            set_hyperparameter(group, "lr", rate)

    def go_back(self) -> None:
        """Give up all updates since the copy that is kept. An EMA of them starts anew."""
        if self.kept is None:
            return
        manager = self._manager
        # A checkpoint holds rank 0's copy, so any other would be lost in a kill.
        of_main = manager.ranks.from_main("the buffers", self.kept["models"])
        self.go_back_to(self.kept | {"models": of_main})
        models = nn.ModuleList(manager.models.values())
        for follower in states.WEIGHT_FOLLOWERS:
            follower.forget({*models.parameters(), *models.buffers()})


def exact_copy(manager: ExtensionsManager, with_frozen: bool) -> Copy:
    """Copy what an update changes. Parameters that are not trained may be far the largest part."""
    weights, keys = _trained(manager), ParameterKeys()
    keys.update(manager)
    left_out = keys.training if with_frozen else keys.all
    rest = {
        name: {k: v for k, v in states.plain_state(model).items() if k not in left_out[name]}
        for name, model in manager.models.items()
    }
    optimizers = {name: optimizer_state(each) for name, each in manager.optimizers.items()}
    copy: Copy = _on_host({"weights": weights, "models": rest, "optimizers": optimizers})
    return copy


def put_back(manager: ExtensionsManager, copy: Copy) -> None:
    """Undo what has happened since `exact_copy`."""
    _write(_trained(manager), copy["weights"])
    for name, model in manager.models.items():
        states.load_plain_state(model, copy["models"][name])
    for name, optimizer in manager.optimizers.items():
        saved = copy["optimizers"].get(name)  # The run may have added an optimizer or a group.
        if saved is not None and len(saved.get("param_groups", ())) == len(_groups_of(optimizer)):
            load_optimizer(optimizer, saved)


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    return list(getattr(optimizer, "param_groups", ()))


def _trained(
    manager: ExtensionsManager, among: Sequence[Optimizer] | None = None
) -> dict[str, Tensor]:
    modules.reshard(manager.raw_models.values())
    return {
        f"{name}/{number}": parameter.detach()
        for name, optimizer in manager.optimizers.items()
        if among is None or optimizer in among
        for number, parameter in enumerate(modules.parameters_of(optimizer))
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }


def _write(weights: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    for key, weight in weights.items():
        if key in values and values[key].shape == weight.shape:  # It may be thawed or pruned since.
            buffers.overwrite(weight, modules.laid_out_like(weight, values[key]))


def _on_host(value: Any) -> Any:
    return codec.transformed(value, lambda tensor: tensor.to("cpu", copy=True))


def _rounded(weight: Tensor) -> Any:
    is_plain = type(modules.local_part(weight)) is Tensor and weight.is_floating_point()
    return weight.to("cpu", torch.bfloat16, copy=True) if is_plain else _on_host(weight)
