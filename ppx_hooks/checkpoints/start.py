"""StartFrom: the checkpoint from which a new run begins."""

from collections.abc import Callable
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks.checkpoints import finding, pretrained, store
from ppx_hooks.checkpoints.targets import Targets
from ppx_hooks.checkpoints.weights import load_weights
from ppx_hooks.manager import ExtensionsManager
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

    def find(self, read: Callable[[Location], Any]) -> tuple[Location, Any]:
        """Return the checkpoint, and what `read` gives for it unless only weights are wanted."""

        def load(path: Location) -> Any:
            if not self.weights_only:
                return read(path)
            store.verify(path)
            return None

        if self.weights_only and pretrained.files_of(self.source):
            return self.source, None
        return finding.load_first(self.source, load, self._epoch, self._suffix)

    def find_weights(self) -> Location:
        """Return the checkpoint, verified, for `load_weights`."""
        return self.find(store.verify)[0]

    def load_weights(self, manager: ExtensionsManager, path: Location) -> None:
        """Load the weights of the checkpoint that `find` gave."""
        models = manager.models
        for name, model in models.items():
            saved_as = name if len(models) > 1 else None
            left = load_weights(model, path, name=saved_as, strict=self._strict)
            but = f", but for {', '.join(left)}" if left else ""
            manager.say(f"Model {name!r} starts from the weights of {path}{but}.")

    def load(self, manager: ExtensionsManager) -> None:
        """Start a run that has no `Checkpoint` from here. Call it on every rank, at `restore`."""
        models, targets = manager.models, Targets(manager.models, manager.optimizers)

        def read(path: Location) -> Any:
            return store.together(manager.ranks, lambda: store.read(path, models, targets))

        if not (self.weights_only and manager.resumed):
            path, state = self.find(read)
            if self.weights_only:
                self.load_weights(manager, path)
            else:
                manager.load_state_dict(state, consume=True)
                manager.say(f"Resuming from {path}, at iteration {manager.iteration}.")
