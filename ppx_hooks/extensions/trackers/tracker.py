"""MLflow and WandB: logs that continue one run of a tracking service over all lives of ours."""

import contextlib
import importlib.util
import json
import os
import sys
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.config import Config
from ppx_hooks._support.console.secrets import masked
from ppx_hooks.extensions.logs.row_file import RowFile
from ppx_hooks.extensions.logs.rows import Row, RowWriter
from ppx_hooks.extensions.records.life import outcome_of
from ppx_hooks.extensions.safeguards import add_record
from ppx_hooks.extensions.trackers.process import SessionProcess
from ppx_hooks.extensions.trackers.sender import Channel, Sender
from ppx_hooks.extensions.trackers.services import WandBService
from ppx_hooks.extensions.trackers.session import Message, Session
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.records import files
from ppx_hooks.storage.diversion import diversion

_LINK = {"run": str, "key": str, "id": str | None, "steps": {...: int}}
_SECONDS_WHEN_INTERRUPTED = 5  # A preempted machine may have only 30 in all.


class Tracker(RowWriter):
    """A log whose rows go to ``<out_dir>/trackers/<name>.jsonl``, and from there to a service.

    Beside that file, ``<name>.json`` says which run of the service they go to. A checkpoint does
    not, so a run that branches off into another `out_dir` gets a run of its own there.
    """

    same_on_all_ranks, reads_update = True, False

    def __init__(self, package: str, keys: str | Iterable[str] | None, patience: float) -> None:
        super().__init__(keys)
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"{type(self).__name__} needs the package {package}: run "
                f'pip install ".[{package}]" in the clone, or pip install {package}.'
            )
        self._patience = float(arguments.exact("patience", patience, zero=True))
        self._file = RowFile()
        self._sender: Sender | None = None
        self._link: Message = {}
        self._last_step = 0

    @property
    def run_id(self) -> str | None:
        """The service's id of the run, on rank 0, once the service has first been reached."""
        return self._link.get("id")

    def _channel(self, manager: ExtensionsManager) -> Channel:
        raise NotImplementedError

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        super().after_hook_is_attached(manager)
        self._record = add_record(manager)

    def open(self, manager: ExtensionsManager) -> None:
        folder, stem = storage.location("trackers", manager.out_dir), storage.file_name(self.name)
        self._link_file = folder / f"{stem}.json"
        self._link = self._find_link(manager)
        self._file.open(manager, folder / f"{stem}.jsonl", keep_later=False)

    def _find_link(self, manager: ExtensionsManager) -> Message:
        own, link = self._record.run_id(manager), {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            link = json.loads(self._link_file.read_bytes())
        if files.fits(link, _LINK) and link["run"] == own:
            # A run that is taken back to an older checkpoint would be silent up to its old end.
            went_back = self._record.checkpoints and manager.resumed > manager.resumed_in_place
            if not went_back or max(link["steps"].values(), default=0) <= manager.iteration:
                return link
        link = {"run": own, "key": uuid.uuid4().hex[:16], "id": None, "steps": {}}
        self._link_file.write_text(json.dumps(link))
        return link

    def write_config(self, manager: ExtensionsManager, config: Config) -> None:
        if diversion() is None:  # A rehearsal is no run to track.
            run = self._link | {"config": config}
            self._sender = Sender(self.name, self._file, self._channel(manager), run, self._note)

    def _note(self, known: Message) -> None:
        self._link = self._link | known
        self._link_file.write_text(json.dumps(self._link))

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        self._last_step = max(self._last_step, int(row["iteration"]))
        if self._sender is not None:
            wanted = self.keys and {"iteration", *self.keys}
            self._sender.append({k: v for k, v in row.items() if not wanted or k in wanted})

    def after_rollback(self, manager: ExtensionsManager) -> None:
        if self._sender is not None:
            notes = {}
            if self._last_step > manager.iteration:
                notes[f"ppx_hooks.rollback.{manager.iteration}"] = (
                    f"Steps {manager.iteration + 1} to {self._last_step} were made again, and may "
                    "show their first try."
                )
            self._sender.go_back(lambda: self._file.go_back(manager, keep_later=False), notes)

    def sync_files(self) -> None:
        """Store the rows. A checkpoint's writer calls this first."""
        self._file.sync()

    def finalize(self, manager: ExtensionsManager) -> None:
        sender, self._sender = self._sender, None
        try:
            if sender is not None:
                outcome, _ = outcome_of(manager)
                hurry = _SECONDS_WHEN_INTERRUPTED if outcome == "interrupted" else self._patience
                sender.finish(outcome, min(hurry, self._patience))
        finally:
            self._file.close()

    def state_dict(self) -> dict[str, Any]:
        return self._file.state_dict()

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._file.load_state_dict(to_load)


class MLflow(Tracker):
    """Sends the config and, at each firing, a row of means to MLflow. The step is the iteration::

        trainer.extend(MLflow("digits"), trigger=(100, "iteration"))

    A resumed run continues the same MLflow run. An outage neither stops nor slows training. If the
    script has an active MLflow run, the rows go to that.

    Args:
        experiment: Its name. By default, what ``mlflow.set_experiment`` or the environment sets.
        run_name: By default, the name of `out_dir`.
        tracking_uri: By default, what ``mlflow.set_tracking_uri`` or the environment sets.
        tags: Tags for a new run.
        keys: The keys to send. By default, all.
        patience: The seconds that the end of the run waits for an answer.
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | os.PathLike[str] | None = None,
        tags: Mapping[str, Any] | None = None,
        keys: str | Iterable[str] | None = None,
        patience: float = 60,
    ) -> None:
        super().__init__("mlflow", keys, patience)
        self._options: dict[str, Any] = _texts(
            experiment=experiment, run_name=run_name, tracking_uri=tracking_uri
        )
        self._options["tags"] = masked({str(k): str(v) for k, v in dict(tags or {}).items()})

    def _channel(self, manager: ExtensionsManager) -> Channel:
        options = self._options | {"run_id": os.environ.get("MLFLOW_RUN_ID")}
        options["run_name"] = options["run_name"] or _name_of(manager)
        if (mlflow := sys.modules.get("mlflow")) and (active := mlflow.active_run()):
            options["run_id"] = active.info.run_id
        return SessionProcess("mlflow", options)


class WandB(Tracker):
    """Sends the config and a row of means at each firing to Weights & Biases::

        trainer.extend(WandB("digits"), trigger=(100, "iteration"))

    A resumed run continues the same W&B run. An outage neither stops nor slows training. If the
    script has called ``wandb.init`` itself, as in a sweep, the rows go to that run.

    Args:
        project, entity, group, job_type, tags, notes, mode, dir: As for ``wandb.init``. Its other
            settings come from the ``WANDB_`` variables of the environment.
        name: By default, the name of `out_dir`.
        keys: The keys to send. By default, all.
        patience: The seconds that the end of the run waits for an answer.
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        name: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        job_type: str | None = None,
        tags: str | Iterable[str] | None = None,
        notes: str | None = None,
        mode: str | None = None,
        dir: str | os.PathLike[str] | None = None,
        keys: str | Iterable[str] | None = None,
        patience: float = 60,
    ) -> None:
        super().__init__("wandb", keys, patience)
        if mode is not None:
            arguments.one_of("mode", mode, ("online", "offline", "disabled"))
        self._options: dict[str, Any] = _texts(project=project, name=name, entity=entity, dir=dir)
        self._options |= _texts(group=group, job_type=job_type, notes=masked(notes), mode=mode)
        if tags is not None:
            self._options["tags"] = masked([tags] if isinstance(tags, str) else [*map(str, tags)])

    def _channel(self, manager: ExtensionsManager) -> Channel:
        if (run := getattr(sys.modules.get("wandb"), "run", None)) is not None:
            service = WandBService({}, run)  # Its client is at work in this process already.
            return Session(lambda: service)
        name = self._options["name"] or os.environ.get("WANDB_NAME") or _name_of(manager)
        return SessionProcess("wandb", self._options | {"name": name})


def _name_of(manager: ExtensionsManager) -> str:
    return storage.location(manager.out_dir).resolve().name


def _texts(**given: Any) -> dict[str, Any]:
    for name, value in given.items():
        if not isinstance(value, str | os.PathLike | None):
            raise TypeError(f"{name} must be text, not {value!r}. Keys go in keys=.")
    return {name: value and os.fspath(value) for name, value in given.items()}
