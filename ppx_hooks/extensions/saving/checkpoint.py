"""Checkpoint: save the run, and resume it when the script runs again."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, Protocol

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe_core import PRIORITY_SNAPSHOT
from ppx_hooks._support.rng import warn_of_hidden_generators
from ppx_hooks.checkpoints import finding, frozen, store
from ppx_hooks.checkpoints.resuming import Choice, Chooser, Lineage, Resume, StartFrom
from ppx_hooks.checkpoints.saver import Saver, SaveRequest, saver_of
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.extensions.base import StockExtension, extensions_of
from ppx_hooks.extensions.safeguards import add_record, add_safeguards
from ppx_hooks.extensions.saving.preemption import Preemption
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.snapshot.settings import CHOICES
from ppx_hooks.records import layout
from ppx_hooks.storage import Location, Lock, PathOrUrl
from ppx_hooks.triggers import TimeTrigger

_SECONDS_BETWEEN_SAVES = 600


class Warden(Protocol):
    """Has a say in what a `Checkpoint` saves and keeps. All ranks ask it together."""

    def may_save(self) -> bool:
        """Return whether to make a save that the trigger has asked for."""

    def needed(self, saved: Sequence[int]) -> set[int]:
        """Return those of the saved iterations whose checkpoints must stay, whatever `keep` is."""


class Checkpoint(StockExtension):
    """Saves the run when its trigger fires, when it ends, and when it is interrupted.

    The default trigger fires after each epoch and every 10 minutes. Running the script again
    resumes from the newest sound checkpoint, bit for bit.

    Args:
        keep: How many of this run's checkpoints to keep. None keeps all.
        resume: True resumes if there is a checkpoint. False refuses a folder that has one. "fresh"
            sets the folder's run aside and starts anew. A path, a URL or a `StartFrom` starts from
            there; once this run has saved, a rerun continues from its own.
        background: Whether to write from a copy in a thread, while training goes on.
        changed: What to do if the script's hyperparameters or data are not the checkpoint's:
            "raise" an error, "keep" the saved hyperparameters, or "adopt" the script's.
            "report" keeps the saved hyperparameters, adopts the data, and says what differs.
        folder: Where to save, instead of ``<out_dir>/checkpoints``.
        suffix: Goes into the names: ``iter_<number><suffix>.pt``.
        single_file: Whether each file holds everything. By default, large tensors that do not
            change are stored once, in ``<out_dir>/frozen``.
    """

    priority = PRIORITY_SNAPSHOT
    needs_all_ranks = True
    same_on_all_ranks = True

    def __init__(
        self,
        keep: int | None = 3,
        resume: bool | PathOrUrl | StartFrom = True,
        background: bool = True,
        *,
        changed: str = "raise",
        folder: PathOrUrl | None = None,
        suffix: str = "",
        single_file: bool = False,
    ) -> None:
        self.trigger = (1, "epoch") | TimeTrigger(_SECONDS_BETWEEN_SAVES)
        self._keep = None if keep is None else arguments.whole("keep", keep)
        self.resume = _checked(resume)
        self._background = background
        self._changed = arguments.one_of("changed", changed, CHOICES)
        self._given_folder = None if folder is None else storage.output(folder)
        self.suffix = finding.suffix_name(suffix)
        self._single_file = arguments.flag("single_file", single_file)
        self._written: list[int] = []  # The iterations of the checkpoints that `keep` may delete.
        self._being_deleted: list[int] = []  # Their deletion from a bucket may still be waiting.
        self._written_in: str | None = None  # A hash of the folder that those are in.
        self._lineage = Lineage()
        self._saved: tuple[int, int, str | None] | None = None  # The moment of the last save.
        self._saver: Saver | None = None
        self._lock: Lock | None = None
        self._loaded: tuple[int | None, Lineage]  # Of the state that the script itself has loaded.
        self._preloaded: tuple[Any, ...] | None = None  # The run's progress after `preload`.
        self.warden: Warden | None = None
        self._preemption = Preemption(self._save_unless_saved)

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        add_safeguards(manager, saved=True)
        add_record(manager).checkpoints.append(self)
        self.folder = self._folder_in(manager)
        out_dir = storage.location(manager.out_dir)
        self._is_outside = not self.folder.is_within(out_dir)
        # A folder outside `out_dir` has its own lock and packs, and runs may share it by suffix.
        root, suffix = (self.folder, self.suffix) if self._is_outside else (out_dir, "")
        self._lock_file = root / f".lock{suffix}"
        self._packs = None if self._single_file else root / f"{frozen.FOLDER}{suffix}"
        if "on_exception" in manager.entry_of(self).trigger.events:
            raise ValueError("A Checkpoint cannot run on_exception: the state is not whole there.")
        siblings = extensions_of(manager, Checkpoint)
        places = [(other._folder_in(manager).resolve(), other.suffix) for other in siblings]
        if len(set(places)) < len(places):
            raise ValueError(
                f"Two Checkpoints would write to {self.folder}. Join their triggers, as in "
                "TimeTrigger(1800) | (1, 'epoch'), or give one another folder."
            )
        if siblings[0] is self:
            manager.extend(self._preemption, f"{self.name}/preemption")
        manager.at_last_cut(self._save_at_the_end, phase="last")

    def _folder_in(self, manager: ExtensionsManager) -> Location:
        return self._given_folder or storage.location("checkpoints", manager.out_dir)

    # Resuming: `Chooser` picks and reads a checkpoint, and the manager loads its state.

    def _chooser(self, manager: ExtensionsManager, ranks: Ranks) -> Chooser:
        # What `preload` has loaded is not to be taken for a state that the script has loaded.
        if self._preloaded != _progress(manager):
            self._loaded = manager.iteration if manager.resumed else None, self._lineage
        self._preloaded = None
        folder = self._folder_in(manager)
        return Chooser(manager, ranks, self.name, folder, self.suffix, *self._loaded)

    def _resume_in(self, manager: ExtensionsManager) -> Resume:
        """Return `resume`, or "fresh" if any Checkpoint has that: this would load the old run."""
        is_fresh = any(other.resume == "fresh" for other in extensions_of(manager, Checkpoint))
        return "fresh" if is_fresh else self.resume

    def preload(self, manager: ExtensionsManager) -> None:
        """Load the state for a loop that reads its counters before it starts. No file changes."""
        choice = self._chooser(manager, Ranks()).choose(self._resume_in(manager))
        if choice.state is not None:
            self._load(manager, choice)
        self._preloaded = _progress(manager)

    def restore(self, manager: ExtensionsManager) -> None:
        ranks = manager.ranks
        resume, chooser = self._resume_in(manager), self._chooser(manager, ranks)
        ranks.on_main("locking the run's folder", lambda: self._claim(manager))
        choice = chooser.choose(resume)
        ranks.on_main("setting checkpoints aside", lambda: chooser.clear_the_way(resume, choice))
        if choice.state is not None:
            if chooser.loaded_iteration is not None and choice.is_own:
                manager.say(
                    f"{choice.path} is later than the state that was loaded, and replaces it."
                )
            self._load(manager, choice)
            manager.say(f"Resuming from {choice.path}, at iteration {manager.iteration}.")
        elif choice.path is not None and isinstance(resume, StartFrom):
            resume.load_weights(manager, choice.path)
        self._lineage = self._lineage.continued(resume, choice)
        self._take_over_folder(manager, choice)

    def _take_over_folder(self, manager: ExtensionsManager, choice: Choice) -> None:
        """Work out which checkpoints of the folder this run has written, and so may delete."""
        here = self.folder.resolve().hashed
        if not choice.is_own and self._written_in != here:
            self._written = []
        if choice.path is not None and not choice.is_own:  # The one that it starts from stays.
            self.set_aside_after(manager, manager.iteration)
            self._written = [n for n in self._written if n < manager.iteration]
        self._written_in = here

    def _load(self, manager: ExtensionsManager, choice: Choice) -> None:
        manager.load_state_dict(
            choice.state, changed=self._changed, in_place=choice.is_own, consume=True
        )

    def _claim(self, manager: ExtensionsManager) -> None:
        manager.claim_out_dir()
        if self._is_outside and self._lock is None:
            self._lock = self.folder.lock(self._lock_file.name)
        self.folder.create_folder()

    def set_aside_after(self, manager: ExtensionsManager, iteration: int) -> bool:
        """Rename the checkpoints that are later than the iteration to which the run goes back.

        Returns:
            Whether that has left the run without any.
        """

        def set_aside() -> bool:
            present = layout.listed(self.folder, self.suffix)
            later = [path for n, path in present.items() if n > iteration]
            for path in later:
                aside = path.set_aside()
                manager.say(f"{path} is later than where the run goes on: renamed {aside.name}.")
            return 0 < len(later) == len(present)

        self._written = [n for n in self._written if n <= iteration]
        return manager.ranks.on_main("going back to a checkpoint", set_aside)

    def before_train(self, manager: ExtensionsManager) -> None:
        if self._saver is not None:  # The run has ended once in this process, and goes on.
            manager.ranks.on_main("locking the run's folder", lambda: self._claim(manager))
            self.set_aside_after(manager, manager.iteration)
        self._saver, self._saved = saver_of(manager), None
        self._saver.prepare(manager, self._lock_file, self._packs)
        warn_of_hidden_generators(manager.raw_models.values())

    def after_rollback(self, manager: ExtensionsManager) -> None:
        self._saved = None
        saver_of(manager).drop_requests()
        self.wait(manager)
        if self.set_aside_after(manager, manager.iteration):
            self(manager)

    # Saving: the trigger asks for a save at the cut, which the run's `Saver` writes.

    def __call__(self, manager: ExtensionsManager) -> None:
        manager.at_cut(self._save_if_allowed, phase="last")

    def _save_if_allowed(self, manager: ExtensionsManager) -> None:
        if self._saved == _moment(manager):
            return
        if saver_of(manager).is_stalled(manager):
            manager.say(
                f"No checkpoint at iteration {manager.iteration}: the last one is still waiting "
                "for the storage."
            )
        elif self.warden is None or self.warden.may_save():
            self._begin_saving(manager)

    def _save_at_the_end(self, manager: ExtensionsManager) -> None:
        self._save_unless_saved(manager, is_urgent=False)

    def _save_unless_saved(self, manager: ExtensionsManager, is_urgent: bool = True) -> Location:
        """Save and wait. A run that is ending may have no time to write the same state twice."""
        if self._saved != _moment(manager):
            self._begin_saving(manager, is_urgent)
        self.wait(manager)
        return self._path(manager.iteration)

    def wait(self, manager: ExtensionsManager) -> None:
        """Wait, on all ranks together, until what has been saved so far is stored."""
        manager.ranks.on_each("writing a checkpoint", saver_of(manager).wait)

    def write_to(self, manager: ExtensionsManager, path: Location) -> None:
        """Save at a cut under another name in `folder`, which is neither resumed nor removed."""
        saver = saver_of(manager)
        saver.request(SaveRequest(path, self._packs, background=self._background))
        saver.flush(manager)

    def save(self, manager: ExtensionsManager) -> Location:
        """Save at a cut, on all ranks together, and return the checkpoint once it is stored.

        It replaces any earlier checkpoint of the same iteration.
        """
        self._saved = None
        return self._save_unless_saved(manager)

    def _begin_saving(self, manager: ExtensionsManager, is_urgent: bool = False) -> None:
        saver = saver_of(manager)
        # The saved state still lists the stale ones, so a resume deletes any that a crash left.
        self._written = sorted({*self._written, manager.iteration})
        stale = self._written[: -self._keep] if self._keep else []
        if self.warden is not None:
            stale = sorted(set(stale) - self.warden.needed(self._written))

        def remove_stale() -> None:
            for iteration in stale:
                store.remove(self._path(iteration), saver.is_sharded)

        saver.join()  # The last save has asked for its deletions by then.
        waiting = [n for n in self._being_deleted if self._path(n).is_busy]
        path = self._path(manager.iteration)
        saver.request(SaveRequest(path, self._packs, remove_stale, self._background))
        saver.flush(manager, is_urgent)
        self._saved = _moment(manager)
        self._written = [n for n in self._written if n not in stale] if self._keep else []
        if self.folder.is_remote:
            self._being_deleted = [*waiting, *stale]

    def _path(self, iteration: int) -> Location:
        return self.folder / layout.name_of(iteration, self.suffix)

    def on_exception(self, manager: ExtensionsManager) -> None:
        if self._saver is not None and self._preemption.impatient:
            self._saver.abandon()

    def finalize(self, manager: ExtensionsManager) -> None:
        lock, self._lock = self._lock, None
        with contextlib.ExitStack() as stack:
            if lock is not None:
                stack.callback(lock.release)
            if self._saver is not None:
                self._saver.close()

    def state_dict(self) -> dict[str, Any]:
        written = sorted({*self._being_deleted, *self._written})
        return {"written": written, "folder": self._written_in} | vars(self._lineage)

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        if self._saver is None:  # In a roll-back, the folder's files do not go back with the state.
            self._written, self._written_in = to_load["written"], to_load["folder"]
            self._lineage = Lineage.of(to_load)


def _checked(resume: Any) -> Resume:
    if isinstance(resume, bool | StartFrom) or (isinstance(resume, str) and resume == "fresh"):
        return resume  # type: ignore[return-value]
    if not isinstance(resume, str | os.PathLike | Location):
        raise TypeError(f"resume must be True, False, 'fresh' or a path, not {resume!r}.")
    return StartFrom(resume)


def _moment(manager: ExtensionsManager) -> tuple[int, int, str | None]:
    return manager.iteration, manager.epoch, manager.stop_reason


def _progress(manager: ExtensionsManager) -> tuple[Any, ...]:
    return manager.iteration, manager.elapsed_time, manager.resumed, manager.resumed_in_place
