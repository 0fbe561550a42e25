"""KeepBest: the checkpoints with the best values of a key."""

import functools
import json
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks.checkpoints import frozen, store
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.finding import BEST_RECORD, read_best_record
from ppx_hooks.checkpoints.saver import Saver, SaveRequest, saver_of
from ppx_hooks.extensions.base import StockExtension, extensions_of
from ppx_hooks.extensions.safeguards import add_record
from ppx_hooks.extensions.saving.checkpoint import Checkpoint
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.records import layout
from ppx_hooks.reporting.summaries import Summary, means
from ppx_hooks.storage import Location
from ppx_hooks.triggers import Reported
from ppx_hooks.triggers.values import is_better

Kept = list[dict[str, Any]]
Basis = dict[str, str | None]  # Under "basis", the data that the values were measured on, if known.


class KeepBest(StockExtension):
    """Saves a checkpoint whenever a fresh value of `key` is among the `keep` best.

    The files go to ``<out_dir>/best/<key>/``, beside ``best.json``, which gives the value and the
    iteration of each. They hold the weights as they were evaluated: with `EMA`, the averaged ones.
    Values that were measured on other validation data are set aside, and never compared.

    Args:
        mode: "min" if lower is better, "max" if higher is.
        single_file: As for `Checkpoint`.

    Attributes:
        kept: Value, iteration, epoch and file of each checkpoint, the best first.
        spares: How many more to hold until the run ends. After a roll-back they take the place of
            those that it sets aside. `Recover` sets it.
    """

    # Before Checkpoint, so that no run resumes past a best that was never written.
    priority = -50
    needs_all_ranks = True
    same_on_all_ranks = True

    def __init__(self, key: str, mode: str, keep: int = 1, *, single_file: bool = False) -> None:
        self.trigger = Reported(key)
        self.key, self.mode = key, arguments.one_of("mode", mode, ("min", "max"))
        self._keep = arguments.whole("keep", keep)
        self._single_file = arguments.flag("single_file", single_file)
        self.kept: Kept = []
        self.spares = 0
        self._spare: Kept = []
        self._basis: Basis = {}
        self._saver: Saver | None = None
        self._here: str | None = None
        self._written_in: str | None = None

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        add_record(manager)
        self._out_dir = storage.location(manager.out_dir)
        self._packs = None if self._single_file else self._out_dir / frozen.FOLDER
        self.folder = self._out_dir / "best" / storage.file_name(self.key)
        for other in extensions_of(manager, KeepBest):
            if other is not self and storage.file_name(other.key) == self.folder.name:
                raise ValueError(f"Two KeepBests would write to {self.folder}. Remove one.")

    def initialize(self, manager: ExtensionsManager) -> None:
        self._window = manager.window(self.name, [self.key])
        manager.require(self.key, self.name)

    # The bests come from best.json, since the checkpoint may be older than the latest of them.

    def before_train(self, manager: ExtensionsManager) -> None:
        self._saver, self._here = saver_of(manager), self.folder.resolve().hashed
        self._is_sharded = self._saver.is_sharded
        in_place = manager.resumed_in_place and self._written_in is not None
        is_own = manager.resumed and (in_place or self._written_in == self._here)
        self._reload(manager, is_own, is_rollback=False)
        self._saver.prepare(manager, self._out_dir / ".lock", self._packs)
        # The save can wait for the end of the cut, unless a later extension might change the
        # weights there, or fail.
        later = manager.entries[manager.entries.index(manager.entry_of(self)) + 1 :]
        others = (e.extension for e in later if e.call is not None and e.phase == "main")
        is_followed = not all(isinstance(other, KeepBest | Checkpoint) for other in others)
        self._saves_last = not manager.ranks.any("the order of the extensions", is_followed)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        saver_of(manager).drop_requests()
        self._wait(manager)
        self._reload(manager, is_own=True, is_rollback=True)

    def _reload(self, manager: ExtensionsManager, is_own: bool, is_rollback: bool) -> None:
        def stays(path: Location, iteration: int) -> bool:
            if not is_rollback:
                return _is_sound(manager, path)
            if iteration > manager.iteration and path.exists():
                _set_aside(manager, path, "is later than where the run goes on")
            return iteration <= manager.iteration

        def read() -> tuple[Kept, Kept, Basis]:
            manager.claim_out_dir()
            if (record := self._own_record(manager, is_own)) is None:
                return [], [], {}
            self._basis = {"basis": record["basis"]} if "basis" in record else {}
            layout.remove_debris(self.folder)
            for iteration in record["replaced"]:
                store.remove(self._path(iteration))
            listed, count = [*record["kept"], *record.get("spare", [])], len(record["kept"])
            left = [i for i in listed if stays(self._path(i["iteration"]), i["iteration"])]
            if left != listed:
                self._write_record(left[:count], left[count:], self._basis, [])
            return left[:count], left[count:], self._basis

        self.kept, self._spare, self._basis = manager.ranks.on_main("reading the best so far", read)

    def _own_record(self, manager: ExtensionsManager, is_own: bool) -> dict[str, Any] | None:
        """Read ``best.json``. If it is damaged or another run's, set its folder aside."""
        try:
            record = read_best_record(self.folder)
            if is_own and (record["key"], record["mode"]) == (self.key, self.mode):
                return record
            _set_aside(manager, self.folder, "is from an earlier run")
        except FileNotFoundError:
            pass
        except DamagedCheckpointError:
            _set_aside(manager, self.folder, f"is unfit, as {BEST_RECORD} is damaged", "damaged")
        return None

    def _write_record(self, kept: Kept, spare: Kept, basis: Basis, replaced: Kept) -> None:
        """Write ``best.json``, and then delete the files that it lists as replaced."""
        if not kept:
            (self.folder / BEST_RECORD).remove()
            return
        iterations = [item["iteration"] for item in replaced]
        record = {"key": self.key, "mode": self.mode, **basis, **kept[0]}
        record |= {"kept": kept, "replaced": iterations} | ({"spare": spare} if spare else {})
        (self.folder / BEST_RECORD).write_text(json.dumps(record, indent=2) + "\n")
        for iteration in iterations:
            store.remove(self._path(iteration), self._is_sharded)

    def best_so_far(self) -> dict[str, Any] | None:
        """Return the best value, for ``ppx status``."""
        best = next(iter(self.kept), None)
        return best and {"key": self.key, "mode": self.mode} | {
            name: best[name] for name in ("value", "iteration")
        }

    # New values.

    def __call__(self, manager: ExtensionsManager) -> None:
        mean = self._window.take().get(self.key)
        # A key that each update reports is judged by its mean, and any other by its newest value.
        value = mean if self.key in manager.counts else self._just_reported(manager)
        if value is None and mean is not None:
            raise ValueError(
                f"{self.name} fired when {self.key!r} belonged to earlier weights. Leave its "
                "trigger out, or give it one that fires together with the evaluation."
            )
        self._consider(manager, value)

    def after_train(self, manager: ExtensionsManager) -> None:
        """Consider the closing evaluation, which comes after the last tick."""
        self._consider(manager, self._just_reported(manager))
        manager.at_cut(self._finish, phase="last")

    def _just_reported(self, manager: ExtensionsManager) -> float | None:
        now = Summary()
        now.observe(manager.observation, keys=[self.key])
        own = now.sums() if manager.ranks.peers.is_main else {}  # Tensor peers report alike.
        return means(manager.ranks.exchange(self.name, own)).get(self.key)

    def _consider(self, manager: ExtensionsManager, value: float | None) -> None:
        if value is None:
            return
        basis = {"basis": manager.basis_of(self.key)}
        if self.kept and self._basis not in ({}, basis):
            self._wait(manager)
            why = "was scored on other validation data"
            manager.ranks.on_main("the old bests", lambda: _set_aside(manager, self.folder, why))
            self.kept, self._spare = [], []
        self._basis = basis
        # A resumed run meets again the iterations that it recorded after its checkpoint.
        again = [item["value"] for item in self.kept if item["iteration"] == manager.iteration]
        worst = self.kept[self._keep - 1]["value"] if len(self.kept) >= self._keep else None
        if is_better(value, again[0] if again else worst, self.mode):
            manager.at_cut(lambda _: self._request(manager, value))

    def _path(self, iteration: int) -> Location:
        return self.folder / layout.name_of(iteration)

    def _request(self, manager: ExtensionsManager, value: float) -> None:
        saver, path = saver_of(manager), self._path(manager.iteration)
        new = {
            "value": value,
            "iteration": manager.iteration,
            "epoch": manager.epoch,
            "file": path.name,
        }
        others = [
            item for item in self.kept + self._spare if item["iteration"] != manager.iteration
        ]
        sign = 1 if self.mode == "min" else -1
        ranked = sorted([*others, new], key=lambda item: (sign * item["value"], item["iteration"]))
        held = self._keep + self.spares
        self.kept, self._spare = ranked[: self._keep], ranked[self._keep : held]
        note = functools.partial(
            self._write_record, self.kept, self._spare, self._basis, ranked[held:]
        )
        saver.request(SaveRequest(path, self._packs, note, as_evaluated=True))
        if self._saves_last:  # A Checkpoint of this cut then shares the copy of the state.
            manager.at_cut(saver.flush, phase="last")
        else:
            saver.flush(manager)

    def _finish(self, manager: ExtensionsManager) -> None:
        saver_of(manager).flush(manager)
        self._wait(manager)
        spare, self._spare = self._spare, []
        if spare and manager.ranks.is_main:
            self._write_record(self.kept, [], self._basis, spare)

    def _wait(self, manager: ExtensionsManager) -> None:
        manager.ranks.on_each("writing the best checkpoint", saver_of(manager).wait)

    def finalize(self, manager: ExtensionsManager) -> None:
        if self._saver is not None:
            self._saver.close()

    def state_dict(self) -> dict[str, Any]:
        return {"folder": self._here or self._written_in}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._written_in = to_load["folder"]


def _set_aside(manager: ExtensionsManager, path: Location, why: str, label: str = "old") -> None:
    manager.say(f"{path} {why}: renamed {path.set_aside(label).name}.")


def _is_sound(manager: ExtensionsManager, path: Location) -> bool:
    if not path.exists():
        manager.say(f"{path} is missing, so it no longer counts among the best.")
        return False
    try:
        store.verify(path)
    except DamagedCheckpointError:
        _set_aside(manager, path, "is damaged, so it no longer counts among the best", "damaged")
        return False
    return True
