"""MLflow and WandB: logs that continue one run of a tracking service over all lives of ours."""

import contextlib
import importlib.util
import json
import os
import sys
import time
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.config import Config
from ppx_hooks._support.console.secrets import masked
from ppx_hooks.extensions.logs.log_report import LogReport
from ppx_hooks.extensions.logs.rows import Row
from ppx_hooks.extensions.records.life import outcome_of
from ppx_hooks.extensions.safeguards import add_record
from ppx_hooks.extensions.trackers.process import ServiceProcess
from ppx_hooks.extensions.trackers.sender import Sender
from ppx_hooks.extensions.trackers.services import TIME, MLflowService, Service, WandBService
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.records import files
from ppx_hooks.storage.diversion import diversion

_LINK = {"run": str, "key": str, "id": str | None, "steps": {...: int}}
_SECONDS_WHEN_INTERRUPTED = 5  # A preempted machine may have only 30 in all.


class Tracker(LogReport):
    """A log whose rows go to ``<out_dir>/trackers/<name>.jsonl``, and from there to a service.

    Beside that file, ``<name>.json`` says which run of the service they go to. A checkpoint does
    not, so a run that branches off into another `out_dir` gets a run of its own there.
    """

    _keeps_abandoned_rows = False

    def __init__(self, package: str, keys: str | Iterable[str] | None, patience: float) -> None:
        super().__init__(keys)
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"{type(self).__name__} needs the package {package}: run "
                f'pip install ".[{package}]" in the clone, or pip install {package}.'
            )
        self._patience = float(arguments.exact("patience", patience, zero=True))
        self._sender: Sender | None = None
        self._link: dict[str, Any] = {}
        self._last_step = 0

    @property
    def run_id(self) -> str | None:
        """The service's id of the run, on rank 0, once the service has first been reached."""
        return self._link.get("id")

    def _service(self, manager: ExtensionsManager) -> Service | ServiceProcess:
        raise NotImplementedError

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        super().after_hook_is_attached(manager)
        self._record, self._stem = add_record(manager), f"trackers/{storage.file_name(self.name)}"
        self._filename = f"{self._stem}.jsonl"

    def write_config(self, manager: ExtensionsManager, config: Config) -> None:
        link_file = storage.location(f"{self._stem}.json", manager.out_dir)
        self._link = self._find_link(manager, link_file)
        if diversion() is None:  # A rehearsal is no run to track.
            service = self._service(manager)
            self._sender = Sender(self.name, service, self._file, link_file, self._link, config)

    def _find_link(self, manager: ExtensionsManager, file: storage.Location) -> dict[str, Any]:
        own, link = self._record.run_id(manager), {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            link = json.loads(file.read_bytes())
        if files.fits(link, _LINK) and link["run"] == own:
            # A run that is taken back to an older checkpoint would be silent up to its old end.
            is_from_elsewhere = manager.resumed and not manager.resumed_in_place
            went_back = is_from_elsewhere and self._record.checkpoints
            if not went_back or max(link["steps"].values(), default=0) <= manager.iteration:
                return link
        link = {"run": own, "key": uuid.uuid4().hex[:16], "id": None, "steps": {}}
        file.write_text(json.dumps(link))
        return link

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        self._last_step = max(self._last_step, manager.iteration)
        if self._sender is not None:
            kept = {k: v for k, v in row.items() if k in (self.keys or row) or k == "iteration"}
            with self._sender.lock:
                super().write(manager, kept | {TIME: time.time()})
            self._sender.send_soon()

    def after_rollback(self, manager: ExtensionsManager) -> None:
        if self._sender is not None:
            now, last = manager.iteration, self._last_step
            text = f"Steps {now + 1} to {last} were made again, and may show their first try."
            notes = [(f"ppx_hooks.rollback.{now}", text)] if last > now else []
            with self._sender.lock:
                super().after_rollback(manager)
                self._sender.note_rollback(notes)

    def finalize(self, manager: ExtensionsManager) -> None:
        sender, self._sender = self._sender, None
        try:
            if sender is not None:
                outcome, _ = outcome_of(manager)
                hurry = _SECONDS_WHEN_INTERRUPTED if outcome == "interrupted" else self._patience
                sender.finish(outcome, min(hurry, self._patience))
        finally:
            super().finalize(manager)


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

    def _service(self, manager: ExtensionsManager) -> ServiceProcess:
        options = self._options | {"run_id": os.environ.get("MLFLOW_RUN_ID")}
        options["run_name"] = options["run_name"] or _name_of(manager)
        if (mlflow := sys.modules.get("mlflow")) and (active := mlflow.active_run()):
            options["run_id"] = active.info.run_id
        return ServiceProcess(MLflowService(options))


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
            self._options["tags"] = masked([*map(str, [tags] if isinstance(tags, str) else tags)])

    def _service(self, manager: ExtensionsManager) -> Service | ServiceProcess:
        if (run := getattr(sys.modules.get("wandb"), "run", None)) is not None:
            return WandBService({}, run)  # Its client is at work in this process already.
        name = self._options["name"] or os.environ.get("WANDB_NAME") or _name_of(manager)
        return ServiceProcess(WandBService(self._options | {"name": name}))


def _name_of(manager: ExtensionsManager) -> str:
    return storage.location(manager.out_dir).resolve().name


def _texts(**given: Any) -> dict[str, Any]:
    for name, value in given.items():
        if not isinstance(value, str | os.PathLike | None):
            raise TypeError(f"{name} must be text, not {value!r}. Keys go in keys=.")
    # The client's process could not unpickle a text of the script's own class, such as an enum.
    plain: dict[str, Any] = json.loads(json.dumps(given, default=os.fspath))
    return plain
