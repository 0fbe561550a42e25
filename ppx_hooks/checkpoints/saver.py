"""The one writer of a run's checkpoints, which works in the background."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ppx_hooks import storage
from ppx_hooks._support.console.messages import say
from ppx_hooks._support.models import modules, states
from ppx_hooks._support.serialization import codec
from ppx_hooks.checkpoints import archive, evaluated, frozen, sharded
from ppx_hooks.checkpoints.finite import FiniteCheck
from ppx_hooks.checkpoints.parameters import ParameterKeys, live_tensors
from ppx_hooks.checkpoints.sharded_packs import ShardedPacks, joined
from ppx_hooks.checkpoints.staging import Stage
from ppx_hooks.distributed.launch import host_group
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Location, Lock

_SAVERS: "weakref.WeakKeyDictionary[ExtensionsManager, Saver]" = weakref.WeakKeyDictionary()


def saver_of(manager: ExtensionsManager) -> "Saver":
    """Return the run's writer. All extensions share it, and so share one copy of the state."""
    if manager not in _SAVERS or _SAVERS[manager].is_closed:
        _SAVERS[manager] = Saver(manager)
    return _SAVERS[manager]


@dataclasses.dataclass(frozen=True)
class Home:
    """The locked folder that a checkpoint lies in, at some depth.

    Attributes:
        suffix: Tells apart the locks and the frozen tensors of runs that share the folder.
    """

    folder: Location
    suffix: str = ""

    @property
    def lock_name(self) -> str:
        """The name of the lock's file."""
        return f".lock{self.suffix}"


@dataclasses.dataclass
class Request:
    """One file to write from the state at the next `Saver.flush`.

    Attributes:
        then: Is called on rank 0 once the file is committed.
        as_evaluated: Whether its models are to be as ``manager.evaluating()`` shows them.
    """

    path: Location
    home: Home
    then: Callable[[], None]
    single_file: bool
    background: bool = True
    as_evaluated: bool = False


class Saver:
    """Writes checkpoints, one save at a time. All ranks call each method together.

    The requests of one cut are one save: they share one state and one copy of it.

    Attributes:
        is_sharded: Whether the models are spread over the ranks, so that every rank writes.
    """

    def __init__(self, manager: ExtensionsManager) -> None:
        self.is_closed = False
        self._stage = Stage()
        self._requests: list[Request] = []
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._cancel = threading.Event()
        self._homes: set[Home] = set()
        self._packs: dict[Home, frozen.Packs] = {}
        self._shared_locks: list[Lock] = []
        tensors = live_tensors(manager)
        self.is_sharded = any(modules.is_sharded(t) for m in tensors.values() for t in m.values())
        self._is_main = manager.ranks.is_main
        self._writes = self._is_main or self.is_sharded
        # The background thread's messages must not mix with those of the loop.
        self._ranks = Ranks(host_group()) if self.is_sharded else Ranks()
        self._keys, self._watcher = ParameterKeys(), frozen.Watcher()
        self._keys.update(manager)
        models = manager.raw_models.values()
        self._finite = FiniteCheck(tensors, manager.optimizers, models) if self._writes else None

    def add_home(self, manager: ExtensionsManager, home: Home, single_file: bool) -> None:
        """Prepare to write into a folder that rank 0 has locked. Call it before any update."""

        def find_packs() -> None:
            if home in self._packs:
                return
            tensors = live_tensors(manager)
            if not self._packs:
                self._watcher.look(tensors, self._keys.training)
            folder = home.folder / f"{frozen.FOLDER}{home.suffix}"
            packs = ShardedPacks(folder, manager.ranks) if self.is_sharded else frozen.Packs(folder)
            packs.find(set(self._whole(manager, self._watcher.seen, tensors).values()))
            self._packs[home] = packs

        def share_lock() -> None:
            if not self._is_main and (lock := home.folder.share_lock(home.lock_name)):
                self._shared_locks.append(lock)

        if not single_file:
            if self.is_sharded:
                find_packs()
            else:
                manager.ranks.on_main("finding the frozen tensors", find_packs)
        if home not in self._homes:
            self._homes.add(home)
            manager.ranks.on_each("sharing the lock", share_lock)

    def _whole(
        self, manager: ExtensionsManager, own: frozen.Digests, weights: frozen.Weights
    ) -> frozen.Digests:
        """Turn the digests of this rank's shards into those of the whole tensors."""
        return joined(own, weights, manager.ranks) if self.is_sharded else own

    def request(self, request: Request) -> None:
        """Have the next `flush` write a file."""
        self._requests.append(request)

    def drop_requests(self) -> None:
        """Forget what has been asked for since the last `flush`."""
        self._requests = []

    def is_stalled(self, manager: ExtensionsManager) -> bool:
        """Return whether a save would have to wait for the end of an outage.

        Only a sharded save does: it cannot be completed before every rank's upload is.
        """
        remote = [home.folder for home in self._homes if home.folder.is_remote]
        if not (self.is_sharded and remote):
            return False
        while True:
            if self._thread is not None:
                self._thread.join(0.1)
            is_writing = self._thread is not None and self._thread.is_alive()
            own = is_writing, is_writing and any(folder.is_stalled for folder in remote)
            writing, stalled = map(any, zip(*manager.ranks.exchange("an upload", own), strict=True))
            if stalled or not writing:
                return stalled

    def flush(self, manager: ExtensionsManager, is_urgent: bool = False) -> None:
        """Take the state as it is now, and write the files that have been asked for.

        The logs are stored first. If that fails, only a save that `is_urgent` is still written.
        """
        requests, self._requests = self._requests, []
        if not requests:
            return
        self.join()
        files = self._capture(manager, requests)
        syncs = [
            e.extension.sync_files for e in manager.entries if hasattr(e.extension, "sync_files")
        ]
        out_dir = storage.location(manager.out_dir)
        if out_dir.is_remote and not all(r.path.is_within(out_dir) for r in requests):
            syncs.append(out_dir.wait)  # Only changes to one bucket keep their order by themselves.

        def write_in_background() -> None:
            try:
                self._write(files, syncs, is_urgent)
            except BaseException as error:
                self._error = error
                manager.at_cut(lambda _: self.join())

        if all(request.background for request in requests):
            self._thread = threading.Thread(target=write_in_background, name="ppx_hooks checkpoint")
            self._thread.start()
        else:
            self._write(files, syncs, is_urgent)
            self.wait()

    def _capture(self, manager: ExtensionsManager, requests: list[Request]) -> list["_File"]:
        state = manager.state_dict(all_ranks=True)
        wants_evaluated = any(request.as_evaluated for request in requests)
        differs = wants_evaluated and evaluated.differs(manager)
        known = evaluated.without_entering(manager, state["models"]) if differs else None
        must_enter = differs and known is None
        if not self._writes:
            with manager.evaluating() if must_enter else contextlib.nullcontext():
                return []  # The contexts may need every rank.
        self._keys.update(manager)
        state["trained"] = {name: sorted(keys) for name, keys in self._keys.trained.items()}
        unchanged = self._watcher.look(state["models"], self._keys.training) if self._packs else {}
        whole = self._whole(manager, unchanged, state["models"])
        files = [self._plan(request, state, whole) for request in requests]
        bests = [file for file in files if file.request.as_evaluated]
        if known is not None:
            same = {
                (n, k): d for (n, k), d in unchanged.items() if known[n][k] is state["models"][n][k]
            }
            _set_evaluated(bests, self._marked(bests, known, same))
        self._stage.recycle()
        if self.is_sharded or all(request.background for request in requests):
            copies = self._stage.copy([file.state for file in files])
            for file, copy in zip(files, copies, strict=True):
                file.state = copy
                file.packs = Stage().copy(file.packs)  # These buffers will not be needed again.
        if must_enter:
            with manager.evaluating():
                seen = codec.encode({n: states.plain_state(m) for n, m in manager.models.items()})
                same = self._whole(manager, self._watcher.confirm(seen, unchanged), seen)
                _set_evaluated(bests, self._stage.copy(self._marked(bests, seen, same)))
        return files

    def _packs_of(self, request: Request) -> frozen.Packs | None:
        return None if request.single_file else self._packs.get(request.home)

    def _plan(self, request: Request, state: dict[str, Any], unchanged: frozen.Digests) -> "_File":
        if (packs := self._packs_of(request)) is None:
            return _File(request, state, {})
        new = packs.plan(state["models"], unchanged)
        return _File(
            request, state | {"models": packs.with_markers(state["models"], unchanged)}, new
        )

    def _marked(self, files: list["_File"], weights: Any, unchanged: frozen.Digests) -> list[Any]:
        packs = (self._packs_of(file.request) for file in files)
        return [weights if p is None else p.with_markers(weights, unchanged) for p in packs]

    def _write(
        self, files: list["_File"], syncs: list[Callable[[], None]], is_urgent: bool
    ) -> None:
        def sync_logs() -> None:
            for sync in syncs:
                try:
                    sync()
                except OSError as error:
                    if not is_urgent:
                        raise
                    say(f"Saving although a log may lack its last rows: {error}")

        try:
            self._remove_unneeded_packs()
            self._ranks.on_each("syncing the logs", sync_logs)
            if files:
                self._ranks.on_each("checking the state", lambda: self._check(files[0].state))
            for file in files:
                self._write_file(file)
        except BaseException:
            for packs in self._packs.values():
                packs.forget()
            raise
        self._remove_unneeded_packs()

    def _check(self, state: dict[str, Any]) -> None:
        assert self._finite is not None
        self._finite.check(state, self._keys.all)

    def _write_file(self, file: "_File") -> None:
        path = file.request.path
        for pack, tensors in file.packs.items():
            if self.is_sharded:
                sharded.write(pack, tensors, self._ranks)
            else:
                archive.write(pack, tensors, self._cancel, _size_of(tensors))
        if self.is_sharded:
            sharded.write(path, file.state, self._ranks)
        else:
            if not path.is_remote and path.is_dir():  # The run was sharded when it was last here.
                path.set_aside()
            archive.write(path, file.state, self._cancel, _size_of(file.state))
        if self._is_main:
            file.request.then()

    def _remove_unneeded_packs(self) -> None:
        for packs in self._packs.values():
            # A checkpoint that is still on its way cannot be asked what it needs.
            if not packs.folder.parent.is_busy:
                with contextlib.suppress(OSError):  # It costs only space, and is tried again.
                    packs.remove_unneeded()

    def join(self) -> None:
        """Wait for the background thread, though not for its uploads, and raise its error."""
        if self._thread is not None:
            self._thread.join()
        error, self._error, self._thread = self._error, None, None
        if error is not None:
            raise error

    def wait(self) -> None:
        """Wait until all that has been flushed is stored, and raise the error if it is not."""
        self.join()
        for home in self._homes:
            home.folder.wait()

    def abandon(self) -> None:
        """Cancel the write under way."""
        self._cancel.set()
        for home in self._homes:
            home.folder.abandon()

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


@dataclasses.dataclass
class _File:
    request: Request
    state: dict[str, Any]
    packs: dict[Location, dict[str, Tensor]]


def _set_evaluated(files: list[_File], weights: list[Any]) -> None:
    for file, own in zip(files, weights, strict=True):
        file.state = file.state | {"training_models": file.state["models"], "models": own}


def _size_of(state: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in codec.tensors_in(state))
