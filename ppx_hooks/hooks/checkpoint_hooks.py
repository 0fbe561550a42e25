"""ColossalAI's hooks that save and load."""

import contextlib
import os
from pathlib import Path
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.console import say
from ppx_hooks.checkpoints import store
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.weights import load_weights, locate
from ppx_hooks.extensions import Checkpoint
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.hooks.base_hook import Preset
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import files


class SaveCheckpointHook(Preset):
    """`extensions.Checkpoint`: saves every `interval` epochs and at the end, and keeps all.

    Running the script again resumes from the newest, unless a `LoadCheckpointHook` names another.

    Args:
        checkpoint_dir: By default, ``<out_dir>/checkpoints``.
        suffix: Goes into the names: ``iter_<number><suffix>.pt``.
    """

    def __init__(
        self,
        interval: int = 1,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        suffix: str = "",
        priority: float = 10,
    ) -> None:
        checkpoint = Checkpoint(keep=None, folder=checkpoint_dir, suffix=suffix)
        super().__init__(checkpoint, (arguments.whole("interval", interval), "epoch"), priority)


class LoadCheckpointHook(Preset):
    """Starts the run from a checkpoint. Finding none is an error.

    Once the run has saved checkpoints of its own, running the script again continues from those.

    Args:
        checkpoint_dir, suffix: As they were given to `SaveCheckpointHook`.
        epoch: Takes the checkpoint from the end of that epoch. -1 takes the latest.
        finetune: Loads the weights alone. Counters and optimizers start anew.
        strict: With `finetune`, whether every key must fit. A resume always needs all of them.
    """

    def __init__(
        self,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        epoch: int | str = -1,
        finetune: bool = False,
        strict: bool = False,
        suffix: str = "",
        priority: float = 0,
    ) -> None:
        number = int(epoch) if isinstance(epoch, str) and epoch.lstrip("-").isdecimal() else epoch
        wanted = None if number == -1 else arguments.whole("epoch, if not -1,", number)
        folder = None if checkpoint_dir is None else Path(checkpoint_dir).expanduser()
        load = _Load(folder, files.file_name(suffix), wanted, finetune, strict)
        super().__init__(load, (1, "iteration"), priority)


class _Load(StockExtension):
    needs_all_ranks = True

    def __init__(
        self, folder: Path | None, suffix: str, epoch: int | None, finetune: bool, strict: bool
    ) -> None:
        self._folder, self._suffix, self._epoch = folder, suffix, epoch
        self._finetune = arguments.flag("finetune", finetune)
        self._strict = arguments.flag("strict", strict)
        self._path: Path | None = None

    def initialize(self, manager: ExtensionsManager) -> None:
        """Act before any Checkpoint restores, so that the run's own progress has the last word."""
        folder = self._folder or manager.out_dir / "checkpoints"
        savers = [e.extension for e in manager.entries if isinstance(e.extension, Checkpoint)]
        path = manager.ranks.on_main("finding a checkpoint", lambda: self._source(folder, savers))
        if path is None:
            return
        here = [
            saver
            for saver in savers
            if saver.folder.resolve() == path.parent.resolve() and saver.suffix == self._suffix
        ]
        if self._finetune:
            if here:
                raise ValueError(
                    f"This run would save into {path.parent}, and so resume the run that it is to "
                    "fine-tune. Give it another out_dir, checkpoint_dir or suffix."
                )
            if not manager.resumed:
                self._load_weights(manager, path)
        elif not savers:
            self._path = path
        elif not (here and self._epoch is None):  # The latest of its own needs no telling.
            for saver in savers:
                saver.resume, saver.origin = path, folder if self._epoch is None else None

    def restore(self, manager: ExtensionsManager) -> None:
        if self._path is not None:
            manager.load_state_dict(store.read(self._path, like=manager.models.values()))
            manager.say(f"Resuming from {self._path}, at iteration {manager.iteration}.")

    def _load_weights(self, manager: ExtensionsManager, path: Path) -> None:
        models = manager.models
        for name, model in models.items():
            saved_as = name if len(models) > 1 else None
            left = load_weights(model, path, name=saved_as, strict=self._strict)
            but = f", but for {', '.join(left)}" if left else ""
            manager.say(f"Model {name!r} starts from the weights of {path}{but}.")

    def _source(self, folder: Path, savers: list[Checkpoint]) -> Path | None:
        """Return the checkpoint to start from. None: it is gone, but the run has its own by now."""
        try:
            return self._find(folder)
        except FileNotFoundError:
            sources = [(f.resolve(), self._suffix) for f in (folder, folder / "checkpoints")]
            places = [(saver.folder.resolve(), saver.suffix) for saver in savers]
            if any(place not in sources and store.listed(*place) for place in places):
                return None
            raise

    def _find(self, folder: Path) -> Path:
        listed = store.listed(folder, self._suffix) or store.listed(
            folder / "checkpoints", self._suffix
        )
        if not listed:
            raise FileNotFoundError(
                f"{self.name} found no iter_<number>{self._suffix}.pt in {folder}. To resume only "
                "if there is a checkpoint, use SaveCheckpointHook or Checkpoint alone."
            )
        if self._epoch is None:
            path, damaged = store.first_sound(listed.values())
            if damaged:
                say(f"{damaged[0]} is damaged. Using {path}.")
            assert path is not None
            return path
        by_epoch = {_epoch_ended_by(path): path for path in listed.values()}
        if self._epoch not in by_epoch:
            raise FileNotFoundError(
                f"{folder} has no sound checkpoint from the end of epoch {self._epoch}. It has "
                f"those of epochs {sorted(filter(None, by_epoch))}."
            )
        return locate(by_epoch[self._epoch])


def _epoch_ended_by(path: Path) -> int | None:
    def select(state: Any) -> Any:
        return state["epoch"] if state["iteration"] == state["epoch_starts"][1] else None

    # Only the one that is chosen is verified, which reads the whole file.
    with contextlib.suppress(DamagedCheckpointError, OSError, RuntimeError):
        return store.read(path, select=select)  # type: ignore[no-any-return]
    return None
