"""The one writer of a run's checkpoints.

`Checkpoint` and `KeepBest` each `request` a file, and `flush` makes one save of them:

1. `_capture`, in the loop: take the run's state, put markers in place of its frozen tensors, and
   copy the rest into host buffers.
2. `_write`, in the background: store the logs, check the copy for NaN, and write each file, by
   `archive` or by `sharded`. Only then are older checkpoints deleted.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support.background import Task, Worker
from ppx_hooks._support.console.messages import say
from ppx_hooks._support.models import modules, states
from ppx_hooks._support.serialization import codec
from ppx_hooks.checkpoints import archive, evaluated, sharded
from ppx_hooks.checkpoints.finite import FiniteCheck
from ppx_hooks.checkpoints.frozen import Packer
from ppx_hooks.checkpoints.parameters import ParameterKeys, live_tensors
from ppx_hooks.checkpoints.staging import Stage
from ppx_hooks.distributed.launch import host_group
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Location, Lock

State = dict[str, Any]
_SAVERS: "weakref.WeakKeyDictionary[ExtensionsManager, Saver]" = weakref.WeakKeyDictionary()


def saver_of(manager: ExtensionsManager) -> "Saver":
    """Return the run's writer. All extensions share it, and so share one copy of the state."""
    if manager not in _SAVERS or _SAVERS[manager].is_closed:
        _SAVERS[manager] = Saver(manager)
    return _SAVERS[manager]


@dataclasses.dataclass
class SaveRequest:
    """One checkpoint to write from the state at the next `Saver.flush`.

    Attributes:
        packs: The folder for its frozen tensors, or None if it is to hold them itself.
        then: Is called on rank 0 once the checkpoint is committed.
        as_evaluated: Whether its models are to be as ``manager.evaluating()`` shows them.
    """

    path: Location
    packs: Location | None
    then: Callable[[], None] = lambda: None
    background: bool = True
    as_evaluated: bool = False


class Saver:
    """Writes checkpoints, one save at a time. All ranks call each method together.

    Attributes:
        is_sharded: Whether the models are spread over the ranks, so that every rank writes.
    """

    def __init__(self, manager: ExtensionsManager) -> None:
        tensors = live_tensors(manager)
        self.is_sharded = any(modules.is_sharded(t) for m in tensors.values() for t in m.values())
        self.is_closed = False
        self._is_main = manager.ranks.is_main
        self._writes = self._is_main or self.is_sharded
        # The background thread's messages must not mix with those of the loop.
        self._writers = Ranks(host_group()) if self.is_sharded else Ranks()
        self._worker, self._cancel = Worker("checkpoint", daemon=False), threading.Event()
        self._requests: list[SaveRequest] = []
        self._folders: set[Location] = set()
        self._shared_locks: list[Lock] = []
        self._packers: dict[Location | None, Packer] = {}
        self._stage = Stage()
        self._keys = ParameterKeys()
        self._keys.update(manager)
        models = manager.raw_models.values()
        self._finite = FiniteCheck(tensors, manager.optimizers, models) if self._writes else None

    def prepare(self, manager: ExtensionsManager, lock: Location, packs: Location | None) -> None:
        """Prepare, before any update, to write into the folder whose `lock` rank 0 holds."""

        def share_lock() -> None:
            if not self._is_main and (shared := lock.parent.share_lock(lock.name)):
                self._shared_locks.append(shared)

        def find_packs() -> None:
            if packs is not None and packs not in self._packers:
                ranks, weights = manager.ranks if self.is_sharded else None, live_tensors(manager)
                self._packers[packs] = Packer(packs, ranks, weights, self._keys.training)

        if self.is_sharded:
            find_packs()
        else:
            manager.ranks.on_main("finding the frozen tensors", find_packs)
        if lock.parent not in self._folders:
            self._folders.add(lock.parent)
            manager.ranks.on_each("sharing the lock", share_lock)

    def request(self, request: SaveRequest) -> None:
        """Have the next `flush` write a checkpoint."""
        self._requests.append(request)

    def drop_requests(self) -> None:
        """Forget what has been asked for since the last `flush`."""
        self._requests = []

    def flush(self, manager: ExtensionsManager, is_urgent: bool = False) -> None:
        """Take the state as it is now, and write the checkpoints that have been asked for.

        The logs are stored first. If that fails, only a save that `is_urgent` is still written.
        """
        requests, self._requests = self._requests, []
        if not requests:
            return
        self.join()
        for entry in manager.entries:
            entry.optional("check_before_save", manager)
        in_background = all(request.background for request in requests)
        files = self._capture(manager, requests, copies=in_background or self.is_sharded)
        extensions = (entry.extension for entry in manager.entries)
        syncs = [each.sync_files for each in extensions if hasattr(each, "sync_files")]
        out_dir = storage.location(manager.out_dir)
        if out_dir.is_remote and not all(r.path.is_within(out_dir) for r in requests):
            syncs.append(out_dir.wait)  # Only changes to one bucket keep their order by themselves.

        def write_in_background() -> None:
            try:
                self._write(files, syncs, is_urgent)
            except BaseException as error:
                manager.at_cut(lambda _: self.join())  # So that the run hears of it soon.
                self._worker.fail(error)  # No outage is retried here: the storage has done that.

        if in_background:
            self._worker.add(Task(write_in_background))
        else:
            self._write(files, syncs, is_urgent)
            self.wait()

    def _capture(
        self, manager: ExtensionsManager, requests: list[SaveRequest], copies: bool
    ) -> list[tuple[SaveRequest, State]]:
        """Return each request with the state for its file, on the ranks that write."""
        state = manager.state_dict(all_ranks=True)
        weights, bests = state["models"], [n for n, r in enumerate(requests) if r.as_evaluated]
        differs = bool(bests) and evaluated.differs(manager)
        scored = evaluated.without_entering(manager, weights) if differs else None
        must_enter = differs and scored is None
        if not self._writes:
            with manager.evaluating() if must_enter else contextlib.nullcontext():
                return []  # The contexts may need every rank.
        self._keys.update(manager)
        state["trained"] = {name: sorted(keys) for name, keys in self._keys.trained.items()}
        for folder in dict.fromkeys(r.packs for r in requests if r.packs is not None):
            self._packers[folder].store(weights, self._keys.training, self._write_file)

        def marked(request: SaveRequest, models: Any, stored: Any) -> Any:
            packer = self._packers.get(request.packs)
            return packer.marked(models, stored) if packer else models

        files = [state | {"models": marked(request, weights, weights)} for request in requests]
        shown = {} if scored is None else {n: marked(requests[n], scored, weights) for n in bests}
        self._stage.recycle()
        if copies:
            files, shown = self._stage.copy((files, shown))
        if must_enter:
            with manager.evaluating():
                scored = codec.encode({k: states.plain_state(m) for k, m in manager.models.items()})
                shown = self._stage.copy({n: marked(requests[n], scored, {}) for n in bests})
        for n, models in shown.items():
            files[n] |= {"training_models": files[n]["models"], "models": models}
        return list(zip(requests, files, strict=True))

    def _write(
        self, files: list[tuple[SaveRequest, State]], syncs: list[Any], is_urgent: bool
    ) -> None:
        def sync_logs() -> None:
            for sync in syncs:
                try:
                    sync()
                except OSError as error:
                    if not is_urgent:
                        raise
                    say(f"Saving although a log may lack its last rows: {error}")

        def check() -> None:
            if self._finite is not None:
                self._finite.check(files[0][1], self._keys.all)

        self._remove_unneeded_packs()  # In a bucket, the last save may have arrived only by now.
        self._writers.on_each("syncing the logs", sync_logs)
        self._writers.on_each("checking the state", check)
        for request, state in files:
            self._write_file(request.path, state)
            if self._is_main:
                request.then()
        self._remove_unneeded_packs()

    def _remove_unneeded_packs(self) -> None:
        for packer in self._packers.values():
            packer.remove_unneeded()

    def _write_file(self, path: Location, state: State) -> None:
        if self.is_sharded:
            sharded.write(path, state, self._writers)
            return
        if not path.is_remote and path.is_dir():  # The run was sharded when it was last here.
            path.set_aside()
        archive.write(path, state, self._cancel)

    def is_stalled(self, manager: ExtensionsManager) -> bool:
        """Return whether a save would have to wait for the end of an outage.

        Only a sharded save does: it cannot be completed before every rank's upload is.
        """
        remote = [folder for folder in self._folders if folder.is_remote]
        while self.is_sharded and remote:
            is_writing = not self._worker.join(0.1)
            own = is_writing, is_writing and any(folder.is_stalled for folder in remote)
            writing, stalled = map(any, zip(*manager.ranks.exchange("an upload", own), strict=True))
            if stalled or not writing:
                return stalled
        return False

    def join(self) -> None:
        """Wait for the background write, though not for its uploads, and raise its error."""
        self._worker.join()
        self._worker.raise_failure()

    def wait(self) -> None:
        """Wait until all that has been flushed is stored, and raise the error if it is not."""
        self.join()
        for folder in self._folders:
            folder.wait()

    def abandon(self) -> None:
        """Cancel the write under way."""
        self._cancel.set()
        for folder in self._folders:
            folder.abandon()

    def close(self) -> None:
        """Finish the write under way, and free the copy of the state."""
        if self.is_closed:
            return
        self.is_closed = True
        with contextlib.ExitStack() as stack:
            for lock in self._shared_locks:
                stack.callback(lock.release)
            stack.callback(setattr, self, "_stage", Stage())
            if self._cancel.is_set():
                stack.enter_context(contextlib.suppress(InterruptedError))
            self.wait()
            self._remove_unneeded_packs()
