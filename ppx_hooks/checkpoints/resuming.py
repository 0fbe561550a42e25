"""Decide where a run starts: from a checkpoint of its own, from another's, or anew."""

import contextlib
import dataclasses
import functools
import os
from typing import Any, Literal

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.serialization import codec
from ppx_hooks.checkpoints import finding, pretrained, store
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.weights import load_weights
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.records import layout
from ppx_hooks.storage import Location, PathOrUrl, names


class StartFrom:
    """Where a run begins, for ``Checkpoint(resume=...)``::

        Checkpoint(resume=StartFrom("pretrained", weights_only=True))

    Once the run has saved a checkpoint, running the script again continues from its own.

    Args:
        source: A checkpoint, a run's folder or a folder of `KeepBest`, as a path or a URL.
        epoch: Takes the folder's checkpoint from the end of that epoch, in place of the newest.
        suffix: As it was given to the `Checkpoint` that wrote the folder.
        weights_only: Loads the weights alone. Counters and optimizers start anew.
        strict: With `weights_only`, whether every key must fit.
    """

    def __init__(
        self,
        source: PathOrUrl,
        *,
        epoch: int | None = None,
        suffix: str = "",
        weights_only: bool = False,
        strict: bool = True,
    ) -> None:
        self.source = storage.location(source)
        self._epoch = None if epoch is None else arguments.whole("epoch", epoch)
        self._suffix = suffix
        self.weights_only = arguments.flag("weights_only", weights_only)
        self._strict = arguments.flag("strict", strict)

    def source_hashes(self) -> list[str]:
        """Hash the source as written, which outlasts a move of the project, and as resolved."""
        epoch = "" if self._epoch is None else f" at epoch {self._epoch}"
        return [names.short_hash(f"{path}{epoch}") for path in (self.source, self.source.resolve())]

    def find_weights(self) -> Location:
        """Return the checkpoint, verified, for `load_weights`."""
        if self.weights_only and pretrained.files_of(self.source):
            return self.source
        return finding.load_first(self.source, store.verify, self._epoch, self._suffix)[0]

    def load_weights(self, manager: ExtensionsManager, path: Location) -> None:
        """Load the weights of the checkpoint that `find_weights` gave."""
        models = manager.models
        for name, model in models.items():
            saved_as = name if len(models) > 1 else None
            left = load_weights(model, path, name=saved_as, strict=self._strict)
            but = f", but for {', '.join(left)}" if left else ""
            manager.say(f"Model {name!r} starts from the weights of {path}{but}.")

    def read(self, manager: ExtensionsManager, ranks: Ranks) -> tuple[Location, Any]:
        """Return the checkpoint and its state. All `ranks` call it together."""
        read = functools.partial(store.read_into_run, manager=manager, ranks=ranks)
        return finding.load_first(self.source, read, self._epoch, self._suffix, ranks)

    def load(self, manager: ExtensionsManager) -> None:
        """Start a run that has no `Checkpoint` from here. Call it on every rank, at `restore`."""
        if not self.weights_only:
            path, state = self.read(manager, manager.ranks)
            manager.load_state_dict(state, consume=True)
            manager.say(f"Resuming from {path}, at iteration {manager.iteration}.")
        elif not manager.resumed:
            self.load_weights(manager, manager.ranks.on_main("finding weights", self.find_weights))


Resume = bool | Literal["fresh"] | StartFrom


@dataclasses.dataclass
class Choice:
    """Where a run starts.

    Attributes:
        path: The checkpoint, or None for a new run.
        state: What it holds, or None if only its weights are to be loaded.
        is_own: Whether it is the newest of the run's own folder.
        damaged: The newer checkpoints of that folder, which are passed over.
    """

    path: Location | None = None
    state: Any = None
    is_own: bool = False
    damaged: list[Location] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Lineage:
    """What a checkpoint notes of how its run began, so that a rerun does not begin once more.

    Attributes:
        origin: The `source_hashes` of the run's `StartFrom`.
        restarts: For a run that began "fresh": by job, how often its scheduler had restarted it.
    """

    origin: list[str] | None = None
    restarts: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "Lineage":
        """Read it from the state of a `Checkpoint`, which may be empty."""
        return cls(saved.get("origin"), saved.get("restarts", {}))

    def continued(self, resume: Resume, choice: Choice) -> "Lineage":
        """Return what the checkpoints of a run that has started from `choice` are to note."""
        origin = self.origin if choice.is_own or choice.path is None else None
        if isinstance(resume, StartFrom):
            origin = sorted({*(origin or ()), *resume.source_hashes()})
        return Lineage(origin, _restarts() if resume == "fresh" else {})


def _restarts() -> dict[str, int]:
    """Return how often SLURM and torchrun say that they have restarted this job."""
    found = {}
    if job := os.environ.get("SLURM_JOB_ID"):
        found[f"slurm {job}"] = os.environ.get("SLURM_RESTART_COUNT")
    if run := os.environ.get("TORCHELASTIC_RUN_ID"):
        # Unrelated launches may share a run's id, but not the agent that is their parent.
        found[f"torchrun {run} {os.getppid()}"] = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return {names.short_hash(job): int(count or 0) for job, count in found.items()}


@dataclasses.dataclass
class Chooser:
    """Chooses where a run starts. All `ranks` call it together, and the first looks at the files.

    Attributes:
        name, folder, suffix: Those of the `Checkpoint`.
        loaded_iteration, loaded_lineage: Those of a state that the script has loaded, if it has.
    """

    manager: ExtensionsManager
    ranks: Ranks
    name: str
    folder: Location
    suffix: str
    loaded_iteration: int | None
    loaded_lineage: Lineage

    def choose(self, resume: Resume) -> Choice:
        """Read the checkpoint to start from, and change nothing."""
        present = self.ranks.on_main("listing the checkpoints", self._listed)
        if resume is False and present:
            raise FileExistsError(
                f"{self.folder} holds another run's checkpoints, and resume is False. Choose "
                "another out_dir, or pass resume='fresh' to set that run aside."
            )
        if resume == "fresh":
            return self._restarted(present)
        own = self._newest(present)
        return self._started(resume, own, present) if isinstance(resume, StartFrom) else own

    def _listed(self) -> dict[int, Location]:
        return layout.listed(self.folder, self.suffix)

    def _newest(self, present: dict[int, Location]) -> Choice:
        loaded = self.loaded_iteration
        if newer := [path for n, path in present.items() if loaded is None or n > loaded]:
            read = functools.partial(store.read_into_run, manager=self.manager, ranks=self.ranks)
            path, state, damaged = store.first_sound(newer, read)
            return Choice(path, state, True, damaged)
        return Choice()

    def _lineage(self, choice: Choice) -> Lineage:
        lineage = self.loaded_lineage
        if choice.state is not None:
            saved = choice.state.get("extensions", {}).get(self.name)
            lineage = Lineage.of(codec.decode(saved)["extension"] if saved else {})
        return self.ranks.from_main("the run's origin", lineage)

    def _restarted(self, present: dict[int, Location]) -> Choice:
        """Start anew, unless SLURM or torchrun has restarted the job that began this run."""
        now = self.ranks.from_main("the job's restarts", _restarts())
        if any(now.values()):
            with contextlib.suppress(DamagedCheckpointError):
                own = self._newest(present)
                if any(now.get(job, 0) > n for job, n in self._lineage(own).restarts.items()):
                    return own
        return Choice()

    def _started(self, start: StartFrom, own: Choice, present: dict[int, Location]) -> Choice:
        """Go on from the run's `own` checkpoint if it descends from `start`."""
        origin, ask = set(self._lineage(own).origin or ()), self.ranks.on_main

        def descends_from(source: StartFrom) -> bool:
            return not origin.isdisjoint(source.source_hashes())

        def is_to_go_on(path: Location) -> bool:
            if own.path and (
                own.path.resolve() == path.resolve() or descends_from(StartFrom(path))
            ):
                return True
            out_dir = storage.location(self.manager.out_dir)
            if present and not (path.is_within(out_dir) or path.is_within(self.folder)):
                raise FileExistsError(
                    f"{self.folder} holds checkpoints that do not descend from {start.source}. "
                    "Choose another out_dir, or pass resume=True to continue them."
                )
            return False

        if ask("the run's origin", lambda: descends_from(start)):
            return own
        if start.weights_only:
            weights = ask("finding weights", lambda: self._weights_to_tune(start, own, present))
            return Choice(weights) if weights else own
        path, state = start.read(self.manager, self.ranks)
        return own if ask("the run's origin", lambda: is_to_go_on(path)) else Choice(path, state)

    def _weights_to_tune(
        self, start: StartFrom, own: Choice, present: dict[int, Location]
    ) -> Location | None:
        """Return the weights to begin with, or None if the run has got further already."""
        try:
            path = start.find_weights()
        except FileNotFoundError:
            if own.path is None:
                raise
            return None
        if path.resolve() in {other.resolve() for other in present.values()}:
            raise ValueError(
                f"This run would save into {self.folder}, and so resume the run that it is to "
                "fine-tune. Give it another out_dir, folder or suffix."
            )
        return path if own.path is None and self.loaded_iteration is None else None

    def clear_the_way(self, resume: Resume, choice: Choice) -> None:
        """On rank 0, rename the damaged checkpoints, and for a fresh start those of the old run.

        Logs need no help: a run that has not resumed sets the old ones aside by itself.
        """
        say = self.manager.say
        layout.remove_debris(self.folder, self.suffix)
        for path in choice.damaged:
            aside = path.set_aside("damaged")
            say(f"{path} is damaged, so it is passed over and renamed {aside.name}.")
        if resume != "fresh" or choice.path is not None:
            return
        if present := self._listed():
            aside = self.folder.free_name("old")
            for path in reversed(present.values()):  # A crash must not leave an older one on top.
                path.move(aside / path.name)
            say(
                f"Starting anew: the checkpoints of {self.folder} are kept in {aside.name}. "
                "To continue this run later, leave out resume='fresh'."
            )
        for folder in finding.best_folders(storage.location("best", self.manager.out_dir)):
            say(f"{folder} is from an earlier run: renamed {folder.set_aside().name}.")
