"""Checkpoint: save the run, and resume it when the script runs again."""

import os
import shutil
from pathlib import Path
from typing import Any

from pytorch_pfn_extras.training.extension import PRIORITY_SNAPSHOT

from ppx_hooks._support import arguments, codec
from ppx_hooks.checkpoints import store
from ppx_hooks.checkpoints.saver import Saver, saver_of
from ppx_hooks.checkpoints.weights import locate
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.saving.preemption import Preemption
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.snapshot.settings import CHOICES
from ppx_hooks.storage import files


class Checkpoint(StockExtension):
    """Saves the run when its trigger fires, when it ends, and on SIGTERM, SIGUSR1 or Ctrl-C.

    Running the script again resumes from the newest sound checkpoint, bit for bit.

    Args:
        keep: How many of this run's checkpoints to keep. None keeps all.
        resume: True resumes if there is a checkpoint. False refuses a folder that has one. A path
            starts from there; once this run has saved, a rerun continues from its own.
        background: Whether to write from a copy in a thread, while training goes on.
        changed: What to do if the script's hyperparameters or data are not the checkpoint's:
            "raise" an error, "keep" the saved hyperparameters, or "adopt" the script's.
        folder: Where to save, instead of ``<out_dir>/checkpoints``.
        suffix: Goes into the names: ``iter_<number><suffix>.pt``.
    """

    trigger = (1, "epoch")
    priority = PRIORITY_SNAPSHOT
    needs_all_ranks = True
    same_on_all_ranks = True

    def __init__(
        self,
        keep: int | None = 3,
        resume: bool | str | os.PathLike[str] = True,
        background: bool = True,
        *,
        changed: str = "raise",
        folder: str | os.PathLike[str] | None = None,
        suffix: str = "",
    ) -> None:
        self._keep = None if keep is None else arguments.whole("keep", keep)
        if not isinstance(resume, bool | str | os.PathLike):
            raise TypeError(f"resume must be True, False or a path, not {resume!r}.")
        self.resume = resume if isinstance(resume, bool) else Path(resume).expanduser()
        self.origin: Path | None = None  # Stands for a `resume` that may differ in a rerun.
        self._background = background
        self._changed = arguments.one_of("changed", changed, CHOICES)
        self._given_folder = None if folder is None else Path(folder).expanduser()
        self.suffix = files.file_name(suffix)
        self._written: list[int] = []
        self._origin: list[str] | None = None
        self._written_in: str | None = None
        self._saved: tuple[int, int, str | None] | None = None
        self._saver: Saver | None = None
        self._lock: files.FolderLock | None = None
        self._preemption = Preemption(self.save)

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        self.folder = self._folder_in(manager)
        if "on_exception" in manager.entry_of(self).trigger.events:
            raise ValueError("A Checkpoint cannot run on_exception: the state is not whole there.")
        siblings = [e.extension for e in manager.entries if isinstance(e.extension, Checkpoint)]
        places = [(other._folder_in(manager).resolve(), other.suffix) for other in set(siblings)]
        if len(set(places)) < len(places):
            raise ValueError(
                f"Two Checkpoints would write to {self.folder}. Join their triggers, as in "
                "TimeTrigger(1800) | (1, 'epoch'), or give one another folder."
            )
        if siblings[0] is self:
            manager.extend(self._preemption, f"{self.name}/preemption")
        manager.at_last_cut(self.save)

    def _folder_in(self, manager: ExtensionsManager) -> Path:
        return self._given_folder or manager.out_dir / "checkpoints"

    def restore(self, manager: ExtensionsManager) -> None:
        path, is_own = manager.ranks.on_main("finding a checkpoint", lambda: self._choose(manager))
        if path is not None:
            if manager.resumed and is_own:
                manager.say(f"{path} is later than the state that was loaded, and replaces it.")
            state = store.read(path, like=manager.models.values())
            manager.load_state_dict(state, changed=self._changed, in_place=is_own)
            manager.say(f"Resuming from {path}, at iteration {manager.iteration}.")
        if not is_own and self._written_in != files.token(self.folder.resolve()):
            self._written = []
        if path is not None and not is_own:
            self._origin = self._asked_origin()
            manager.ranks.on_main("going back to a checkpoint", lambda: self._branch(manager, path))
            self._written = [n for n in self._written if n < manager.iteration]
        self._written_in = files.token(self.folder.resolve())

    def _asked_origin(self) -> list[str]:
        """Name `resume` as written, which outlasts a move of the project, and as resolved."""
        path = self.origin or self.resume
        return [] if isinstance(path, bool) else [files.token(path), files.token(path.resolve())]

    def _choose(self, manager: ExtensionsManager) -> tuple[Path | None, bool]:
        """Return the checkpoint to resume from, and whether it is this run's own."""
        out_dir = manager.claim_out_dir().resolve()
        if not self.folder.resolve().is_relative_to(out_dir) and not self.suffix:
            self._lock = files.FolderLock(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        for debris in self.folder.glob(f".iter_*{self.suffix}.pt*{files.TEMPORARY}"):
            shutil.rmtree(debris) if debris.is_dir() else debris.unlink()
        present = store.listed(self.folder, self.suffix)
        if self.resume is False and present:
            raise FileExistsError(
                f"{self.folder} holds another run's checkpoints, and resume is False. "
                "Choose another out_dir, or remove them."
            )
        newer = [p for n, p in present.items() if not manager.resumed or n > manager.iteration]
        newest, damaged = store.first_sound(newer)
        if isinstance(self.resume, Path) and (newest is None or not self._descends(newest)):
            path = locate(self.resume)
            if present and not any(
                map(path.resolve().is_relative_to, (out_dir, self.folder.resolve()))
            ):
                raise FileExistsError(
                    f"{self.folder} holds checkpoints that do not descend from {self.resume}. "
                    "Choose another out_dir, or pass resume=True to continue them."
                )
            return path, False
        for path in damaged:
            aside = files.set_aside(path, "damaged")
            manager.say(f"{path} is damaged, so it is passed over and renamed {aside.name}.")
        return newest, newest is not None

    def _descends(self, path: Path) -> bool:
        saved = codec.decode(store.read(path, select=lambda s: s["extensions"].get(self.name, {})))
        origin = saved["extension"]["origin"] if saved else None
        return not set(origin or ()).isdisjoint(self._asked_origin())

    def _branch(self, manager: ExtensionsManager, path: Path) -> None:
        """Set aside the checkpoints of the future that going back to `path` gives up."""
        for iteration, later in store.listed(self.folder, self.suffix).items():
            if iteration > manager.iteration:
                manager.say(
                    f"{later} is later than {path.name}: renamed {files.set_aside(later).name}."
                )

    def before_train(self, manager: ExtensionsManager) -> None:
        self._saver, self._saved = saver_of(manager), None

    def __call__(self, manager: ExtensionsManager) -> None:
        manager.at_cut(self._save)

    def _save(self, manager: ExtensionsManager) -> None:
        moment = manager.iteration, manager.epoch, manager.stop_reason
        if self._saved == moment:
            return
        self._saved = moment
        # The file lists those that are about to go, so a crash before they do leaves none for ever.
        self._written = sorted({*self._written, manager.iteration})
        state = manager.state_dict(all_ranks=True)
        stale = self._written[: -self._keep] if self._keep else []
        self._written = self._written[len(stale) :] if self._keep else []

        def remove_stale() -> None:
            for iteration in stale:
                store.remove(self._path(iteration))

        path = self._path(manager.iteration)
        saver_of(manager).save(manager, path, state, remove_stale, self._background)

    def _path(self, iteration: int) -> Path:
        return self.folder / store.name_of(iteration, self.suffix)

    def save(self, manager: ExtensionsManager) -> Path:
        """Save at a cut, on all ranks together, and return the checkpoint once it is durable."""
        self._save(manager)
        manager.ranks.on_each("writing a checkpoint", saver_of(manager).wait)
        return self._path(manager.iteration)

    def finalize(self, manager: ExtensionsManager) -> None:
        try:
            if self._saver is not None:
                self._saver.close(cancel=self._preemption.impatient)
        finally:
            if self._lock is not None:
                self._lock.release()

    def state_dict(self) -> dict[str, Any]:
        return {"written": self._written, "folder": self._written_in, "origin": self._origin}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._written, self._written_in = to_load["written"], to_load["folder"]
        self._origin = to_load["origin"]
