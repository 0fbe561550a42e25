"""Decide where a run starts: from a checkpoint of its own, from another's, or anew."""

import contextlib
import dataclasses
import os
from typing import Any, Literal

from ppx_hooks import storage
from ppx_hooks._support.serialization import codec
from ppx_hooks.checkpoints import finding, store
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.start import StartFrom
from ppx_hooks.checkpoints.targets import Targets
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Location, names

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


class Chooser:
    """Chooses for the `Checkpoint` that is registered as `name`, and writes to `folder`.

    Attributes:
        loaded_iteration: That of the state which the run had been given before, if any.
    """

    def __init__(
        self, manager: ExtensionsManager, name: str, folder: Location, suffix: str, loaded: Lineage
    ) -> None:
        self._loaded = loaded
        self._unsound: dict[Location, str] = {}  # What other ranks have found in their own parts.
        self._name, self._folder, self._suffix = name, folder, suffix
        self._out_dir = storage.location(manager.out_dir)
        self.loaded_iteration = manager.iteration if manager.resumed else None

    def choose(self, manager: ExtensionsManager, resume: Resume) -> Choice:
        """Read the checkpoint to start from, and change nothing."""
        present = store.listed(self._folder, self._suffix)
        if resume is False and present:
            raise FileExistsError(
                f"{self._folder} holds another run's checkpoints, and resume is False. Choose "
                "another out_dir, or pass resume='fresh' to set that run aside."
            )
        if resume == "fresh":
            return self._restarted(manager, present)
        own = self._newest(manager, present)
        return (
            self._started(manager, resume, own, present) if isinstance(resume, StartFrom) else own
        )

    def choose_and_clear(self, manager: ExtensionsManager, resume: Resume) -> Choice:
        """Choose on rank 0, move what is in the way aside, and read the state on every rank."""
        ranks, on_main = manager.ranks, Choice()

        def decide() -> tuple[Choice, bool]:
            nonlocal on_main
            on_main = Choice()  # Frees the state of an earlier choice.
            store.remove_debris(self._folder, self._suffix)
            on_main = self.choose(manager, resume)
            return dataclasses.replace(on_main, state=None), on_main.state is not None

        def read() -> Any:
            if ranks.is_main or choice.path is None or not has_state:
                return on_main.state
            return self._read(manager, choice.path, verified=False)

        def clear() -> None:
            for path in choice.damaged:
                aside = path.set_aside("damaged")
                manager.say(f"{path} is damaged, so it is passed over and renamed {aside.name}.")
            if resume == "fresh" and choice.path is None:
                self._set_run_aside(manager)

        while True:
            choice, has_state = ranks.on_main("finding a checkpoint", decide)
            try:
                choice.state = store.together(ranks, read)
                break
            except DamagedCheckpointError as error:
                assert choice.path is not None
                self._unsound[choice.path] = str(error)
        ranks.on_main("setting checkpoints aside", clear)
        return choice

    def _read(self, manager: ExtensionsManager, path: Location, verified: bool = True) -> Any:
        if path in self._unsound:
            raise DamagedCheckpointError(self._unsound[path])
        targets = Targets(manager.models, manager.optimizers)
        return store.read(path, manager.models, targets, verified)

    def _newest(self, manager: ExtensionsManager, present: dict[int, Location]) -> Choice:
        loaded = self.loaded_iteration
        if newer := [path for n, path in present.items() if loaded is None or n > loaded]:
            path, state, damaged = store.first_sound(newer, lambda p: self._read(manager, p))
            return Choice(path, state, True, damaged)
        return Choice()

    def _lineage(self, choice: Choice) -> Lineage:
        if choice.state is None:
            return self._loaded
        saved = choice.state.get("extensions", {}).get(self._name)
        return Lineage.of(codec.decode(saved)["extension"] if saved else {})

    def _restarted(self, manager: ExtensionsManager, present: dict[int, Location]) -> Choice:
        """A job that its scheduler has restarted goes on with the run that it began itself."""
        if any((now := _restarts()).values()):
            with contextlib.suppress(DamagedCheckpointError):
                own = self._newest(manager, present)
                if any(now.get(job, 0) > n for job, n in self._lineage(own).restarts.items()):
                    return own
        return Choice()

    def _started(
        self,
        manager: ExtensionsManager,
        start: StartFrom,
        own: Choice,
        present: dict[int, Location],
    ) -> Choice:
        origin = set(self._lineage(own).origin or ())
        if not origin.isdisjoint(start.source_hashes()):
            return own
        if start.weights_only:
            return self._fine_tuned(manager, start, own, present)
        path, state = start.find(lambda path: self._read(manager, path))
        if own.path is not None:
            if own.path.resolve() == path.resolve() or origin & set(
                StartFrom(path).source_hashes()
            ):
                return own
        if present and not (path.is_within(self._out_dir) or path.is_within(self._folder)):
            raise FileExistsError(
                f"{self._folder} holds checkpoints that do not descend from {start.source}. "
                "Choose another out_dir, or pass resume=True to continue them."
            )
        return Choice(path, state)

    def _fine_tuned(
        self,
        manager: ExtensionsManager,
        start: StartFrom,
        own: Choice,
        present: dict[int, Location],
    ) -> Choice:
        try:
            path, _ = start.find(lambda path: None)
        except FileNotFoundError:
            if own.path is None:
                raise
            return own
        if path.resolve() in {other.resolve() for other in present.values()}:
            raise ValueError(
                f"This run would save into {self._folder}, and so resume the run that it is to "
                "fine-tune. Give it another out_dir, folder or suffix."
            )
        return own if own.path is not None or self.loaded_iteration is not None else Choice(path)

    def _set_run_aside(self, manager: ExtensionsManager) -> None:
        """Logs need no help: a run that has not resumed sets the old ones aside by itself."""
        if present := store.listed(self._folder, self._suffix):
            aside = self._folder.free_name("old")
            for path in reversed(present.values()):  # A crash must not leave an older one on top.
                path.move(aside / path.name)
            manager.say(
                f"Starting anew: the checkpoints of {self._folder} are kept in {aside.name}. "
                "To continue this run later, leave out resume='fresh'."
            )
        for folder in finding.best_folders(self._out_dir / "best"):
            manager.say(f"{folder} is from an earlier run: renamed {folder.set_aside().name}.")
