"""ColossalAI's hooks that save and load."""

import functools

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks.checkpoints.resuming import StartFrom
from ppx_hooks.extensions import Checkpoint
from ppx_hooks.extensions.base import StockExtension, extensions_of
from ppx_hooks.hooks.base_hook import Preset
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import PathOrUrl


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
        checkpoint_dir: PathOrUrl | None = None,
        suffix: str = "",
        priority: float = 10,
    ) -> None:
        checkpoint = Checkpoint(keep=None, folder=checkpoint_dir, suffix=suffix)
        super().__init__(checkpoint, (arguments.whole("interval", interval), "epoch"), priority)


class LoadCheckpointHook(Preset):
    """`ppx_hooks.StartFrom`: starts the run from a checkpoint. Finding none is an error.

    Once the run has saved checkpoints of its own, running the script again continues from those.

    Args:
        checkpoint_dir, suffix: As they were given to `SaveCheckpointHook`.
        epoch: Takes the checkpoint from the end of that epoch. -1 takes the latest.
        finetune: Loads the weights alone. Counters and optimizers start anew.
        strict: With `finetune`, whether every key must fit. A resume always needs all of them.
    """

    def __init__(
        self,
        checkpoint_dir: PathOrUrl | None = None,
        epoch: int | str = -1,
        finetune: bool = False,
        strict: bool = False,
        suffix: str = "",
        priority: float = 0,
    ) -> None:
        number = int(epoch) if isinstance(epoch, str) and epoch.lstrip("-").isdecimal() else epoch
        wanted = None if number == -1 else arguments.whole("epoch, if not -1,", number)
        start = functools.partial(
            StartFrom,
            epoch=wanted,
            suffix=suffix,
            weights_only=arguments.flag("finetune", finetune),
            strict=arguments.flag("strict", strict),
        )
        super().__init__(_Start(checkpoint_dir, start), (1, "iteration"), priority)


class _Start(StockExtension):
    """Gives the starting point to the run's Checkpoints, or loads it if there are none."""

    needs_all_ranks = True

    def __init__(self, folder: PathOrUrl | None, make: "functools.partial[StartFrom]") -> None:
        self._folder, self._make = folder, make

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        self._start = self._make(self._folder or storage.location("checkpoints", manager.out_dir))
        self._savers = extensions_of(manager, Checkpoint)
        for saver in self._savers:
            saver.resume = self._start

    def restore(self, manager: ExtensionsManager) -> None:
        if not self._savers:
            self._start.load(manager)
