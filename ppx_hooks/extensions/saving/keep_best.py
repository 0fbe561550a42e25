"""KeepBest: the checkpoints with the best values of a key."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from ppx_hooks._support import arguments, codec, states
from ppx_hooks.checkpoints import store
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.saver import Saver, saver_of
from ppx_hooks.checkpoints.weights import RECORD, read_record
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import Summary, means
from ppx_hooks.storage import files
from ppx_hooks.triggers import Reported
from ppx_hooks.triggers.values import is_better

Kept = list[dict[str, Any]]


class KeepBest(StockExtension):
    """Saves a checkpoint whenever a fresh value of `key` is among the `keep` best.

    The files go to ``<out_dir>/best/<key>/``, beside ``best.json``, which gives the value and the
    iteration of each. They hold the weights as they were evaluated: with `EMA`, the averaged ones.

    Args:
        mode: "min" if lower is better, "max" if higher is.

    Attributes:
        kept: Value, iteration, epoch and file of each checkpoint, the best first.
    """

    # Before Checkpoint, so that no run resumes past a best that was never written.
    priority = -50
    needs_all_ranks = True
    same_on_all_ranks = True

    def __init__(self, key: str, mode: str, keep: int = 1) -> None:
        self.trigger = Reported(key)
        self.key, self.mode = key, arguments.one_of("mode", mode, ("min", "max"))
        self._keep = arguments.whole("keep", keep)
        self.kept: Kept = []
        self._saver: Saver | None = None
        self._here: str | None = None
        self._written_in: str | None = None

    def initialize(self, manager: ExtensionsManager) -> None:
        self.folder = manager.out_dir / "best" / files.file_name(self.key)
        for entry in manager.entries:
            other = entry.extension
            if other is not self and isinstance(other, KeepBest):
                if files.file_name(other.key) == self.folder.name:
                    raise ValueError(f"Two KeepBests would write to {self.folder}. Remove one.")
        self._window = manager.window(self.name, [self.key])
        manager.require(self.key, self.name)
        manager.at_last_cut(self._wait, phase="last")

    def before_train(self, manager: ExtensionsManager) -> None:
        self._saver, self._here = saver_of(manager), files.token(self.folder.resolve())
        self.kept = manager.ranks.on_main("reading the best so far", lambda: self._open(manager))

    def _open(self, manager: ExtensionsManager) -> Kept:
        """Read the record. It, not the checkpoint, knows of bests from just before a crash."""
        manager.claim_out_dir()
        if not (self.folder / RECORD).exists():
            return []
        try:
            record = read_record(self.folder / RECORD)
        except DamagedCheckpointError:
            aside = files.set_aside(self.folder, "damaged")
            manager.say(f"{self.folder / RECORD} is damaged: its folder is renamed {aside.name}.")
            return []
        in_place = manager.resumed_in_place and self._written_in is not None
        is_own = manager.resumed and (in_place or self._written_in == self._here)
        if not is_own or (record["key"], record["mode"]) != (self.key, self.mode):
            aside = files.set_aside(self.folder)
            manager.say(f"{self.folder} is from an earlier run: renamed {aside.name}.")
            return []
        for debris in self.folder.glob(f".*{files.TEMPORARY}"):
            shutil.rmtree(debris) if debris.is_dir() else debris.unlink()
        for iteration in record["replaced"]:
            store.remove(self._path(iteration))
        kept = [item for item in record["kept"] if self._path(item["iteration"]).exists()]
        return [{**item, "value": float(item["value"])} for item in kept]

    def __call__(self, manager: ExtensionsManager) -> None:
        value = self._fresh(manager)
        if value is None:
            return
        # A resumed run meets again the iterations that it recorded after its checkpoint.
        again = [item["value"] for item in self.kept if item["iteration"] == manager.iteration]
        worst = self.kept[self._keep - 1]["value"] if len(self.kept) >= self._keep else None
        if is_better(value, again[0] if again else worst, self.mode):
            manager.at_cut(lambda _: self._save(manager, value))

    def _fresh(self, manager: ExtensionsManager) -> float | None:
        """Return the value that the current weights have earned."""
        mean = self._window.take().get(self.key)
        if self.key in manager.counts:  # The update reports it, batch by batch.
            return mean
        now = Summary()
        now.observe(manager.observation, keys=[self.key])
        value = means(manager.ranks.exchange(self.name, now.sums())).get(self.key)
        if value is None and mean is not None:
            raise ValueError(
                f"{self.name} fired when {self.key!r} belonged to earlier weights. Leave its "
                "trigger out, or give it one that fires together with the evaluation."
            )
        return value

    def _path(self, iteration: int) -> Path:
        return self.folder / store.name_of(iteration)

    def _save(self, manager: ExtensionsManager, value: float) -> None:
        path = self._path(manager.iteration)
        new = {
            "value": value,
            "iteration": manager.iteration,
            "epoch": manager.epoch,
            "file": path.name,
        }
        self.kept = [item for item in self.kept if item["iteration"] != manager.iteration]
        sign = 1 if self.mode == "min" else -1
        ranked = sorted(
            [*self.kept, new], key=lambda item: (sign * item["value"], item["iteration"])
        )
        self.kept, replaced = (
            ranked[: self._keep],
            [item["iteration"] for item in ranked[self._keep :]],
        )
        record = {"key": self.key, "mode": self.mode, **self.kept[0], "kept": self.kept}
        text = json.dumps(record | {"replaced": replaced}, indent=2) + "\n"

        def write_record() -> None:
            with files.atomic(self.folder / RECORD) as file:
                file.write(text.encode())
            for iteration in replaced:
                store.remove(self._path(iteration))

        state = manager.state_dict(all_ranks=True)
        if manager.evaluation_contexts:
            with manager.evaluating():
                evaluated = {name: states.plain_state(m) for name, m in manager.models.items()}
                copies = codec.map_tensors(codec.encode(evaluated), torch.clone)
            state |= {"training_models": state["models"], "models": copies}
        saver_of(manager).save(manager, path, state, write_record)

    def _wait(self, manager: ExtensionsManager) -> None:
        manager.ranks.on_each("writing the best checkpoint", saver_of(manager).wait)

    def finalize(self, manager: ExtensionsManager) -> None:
        if self._saver is not None:
            self._saver.close()

    def state_dict(self) -> dict[str, Any]:
        return {"folder": self._here or self._written_in}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._written_in = to_load["folder"]
