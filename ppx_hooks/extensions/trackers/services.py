"""The calls that each tracking service needs. Only this module uses their clients."""

import json
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from ppx_hooks._support.config import Config, flattened
from ppx_hooks.storage import names

Steps = dict[str, int]  # By key, the last step that a service has been given.


class Point(NamedTuple):
    """The values of one step, and when they were measured, in seconds since 1970."""

    step: int
    time: float
    values: dict[str, float]


class Opened(NamedTuple):
    """A run at a service.

    Attributes:
        steps: What the service has, by its own word. None if it cannot be asked.
        where: What to tell the user about where the run is.
    """

    id: str
    steps: Steps | None
    where: str


class Service(Protocol):
    """A tracking service. Any call may raise, or take long; `open` is then called again."""

    def open(self, key: str, last_id: str | None, config: Config) -> Opened:
        """Find the run that `key` stands for, or create it if it is new or has been deleted."""

    def name_of(self, key: str) -> str:
        """Return a reported key as the service can take it."""

    def send(self, points: list[Point]) -> None:
        """Add values to the run."""

    def note(self, name: str, text: str) -> None:
        """Show a text with the run."""

    def close(self, outcome: str) -> None:
        """End this life of the run: "finished", "failed", or anything else if it may go on."""


class MLflowService:
    """MLflow, through its client class, which leaves the script's active run alone."""

    _TAG = "ppx_hooks.run"
    _LONGEST_KEY, _LONGEST_VALUE = 250, 6000

    def __init__(self, options: Mapping[str, Any]) -> None:
        # The sender retries by itself. A retry within the client could store a batch twice.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        import mlflow

        self._options = options
        self._client: Any = mlflow.MlflowClient(options["tracking_uri"])

    def open(self, key: str, last_id: str | None, config: Config) -> Opened:
        client, options = self._client, self._options
        run = client.get_run(options["run_id"]) if options["run_id"] else self._own_run(key)
        self._id = run.info.run_id
        client.update_run(self._id, status="RUNNING")
        self._write_config(config, run.data.params)
        # Of each key, a run's data holds the value with the highest step.
        steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        return Opened(self._id, steps, f"run {self._id} of experiment {run.info.experiment_id}")

    def _own_run(self, key: str) -> Any:
        """A tag finds the run again, even if a kill came right after its creation."""
        client, options = self._client, self._options
        name = options["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if name:
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        else:
            experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if runs := client.search_runs([experiment], f"tags.`{self._TAG}` = '{key}'", max_results=1):
            return client.get_run(runs[0].info.run_id)
        tags = options["tags"] | {self._TAG: key}
        return client.create_run(experiment, tags=tags, run_name=options["run_name"])

    def _write_config(self, config: Config, stored: Mapping[str, str]) -> None:
        """A parameter can never change in MLflow, so a new value of one becomes a tag."""
        from mlflow.entities import Param, RunTag

        texts = {
            self.name_of(key): (v if isinstance(v, str) else json.dumps(v))[: self._LONGEST_VALUE]
            for key, v in flattened(config).items()
        }
        new = [Param(key, text) for key, text in texts.items() if key not in stored]
        changed = [
            RunTag(self.name_of(f"changed.{key}"), text)
            for key, text in texts.items()
            if stored.get(key, text) != text
        ]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def name_of(self, key: str) -> str:
        """MLflow refuses a whole batch for one odd name. A hash keeps two such names apart."""
        is_path = posixpath.normpath(key) == key and not key.startswith(("/", "."))
        if is_path and len(key) <= self._LONGEST_KEY and re.fullmatch(r"[\w/. -]+", key):
            return key
        start = "/".join(re.sub(r"[^\w -]", "_", part) or "_" for part in key.split("/"))
        return f"{start[: self._LONGEST_KEY - 10]}-{names.short_hash(key)[:4]}"

    def send(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(key, value, int(1000 * point.time), point.step)
            for point in points
            for key, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def note(self, name: str, text: str) -> None:
        self._client.set_tag(self._id, name, text, synchronous=True)

    def close(self, outcome: str) -> None:
        if not self._options["run_id"]:  # A run that the script has started is its own to end.
            status = {"finished": "FINISHED", "failed": "FAILED"}.get(outcome, "KILLED")
            self._client.set_terminated(self._id, status)


class WandBService:
    """Weights & Biases. With a `run` of the script's, it writes to that and never ends it."""

    def __init__(self, options: Mapping[str, Any], run: Any = None) -> None:
        self._options, self._run, self._is_own = options, run, run is None
        if run is not None:
            _give_steps_their_own_axis(run)

    def _start(self, run_id: str, last_id: str | None) -> Any:
        """W&B never takes the id of a deleted run again, so its successor gets a longer one."""
        import wandb

        # This process is not the script, so its output and its code say nothing of the run.
        settings = wandb.Settings(console="off", silent=True, disable_code=True)
        run_id = last_id if last_id and last_id.startswith(run_id) else run_id
        while True:
            # With "must", a missing run is an error at once. With "allow", it may be a time-out.
            resume: Any = "must" if run_id == last_id else "allow"
            try:
                return wandb.init(id=run_id, resume=resume, settings=settings, **self._options)
            except wandb.Error as error:
                is_missing = isinstance(error, wandb.errors.UsageError) and "resume" in str(error)
                is_gone = (is_missing and resume == "must") or "created and deleted" in str(error)
                if not is_gone or len(run_id) > 100:
                    raise
            run_id += "-new"

    def open(self, key: str, last_id: str | None, config: Config) -> Opened:
        if self._run is None:
            self._run = self._start(os.environ.get("WANDB_RUN_ID") or key, last_id)
        run = self._run
        run.config.update(config, allow_val_change=True)
        run.define_metric("iteration")
        if self._is_own:
            run.define_metric("*", step_metric="iteration")
        self._defined: set[str] = set()
        if run.offline or run.disabled:
            return Opened(run.id, None, posixpath.dirname(run.dir))
        last = run.summary.get("iteration")
        steps = {} if last is None else dict.fromkeys(run.summary.keys(), int(last))
        return Opened(run.id, steps, str(run.url))

    def name_of(self, key: str) -> str:
        return key

    def send(self, points: list[Point]) -> None:
        run = self._run
        for point in points:
            values = point.values | {"iteration": point.step}
            if self._is_own:
                # W&B drops a row whose own step does not rise, such as a second of one iteration.
                run.log(values, step=max(point.step, run.step), commit=True)
            else:  # The script's own charts keep their axis.
                for key in point.values.keys() - self._defined:
                    run.define_metric(key.replace("*", "_"), step_metric="iteration")
                    self._defined.add(key)
                run.log(values)

    def note(self, name: str, text: str) -> None:
        self._run.summary[name] = text

    def close(self, outcome: str) -> None:
        if self._is_own:
            if outcome not in ("finished", "failed"):  # W&B needs this and a status other than 0.
                self._run.mark_preempting()
            self._run.finish(exit_code=int(outcome != "finished"))


def _give_steps_their_own_axis(run: Any) -> None:
    """Keep what the script logs with ``step=``, by making that step a value of its rows.

    A run has one step, which each of our rows raises, and W&B drops whatever is logged with a
    lower one. The change is to this one run's ``log``, and so ends with that run.
    """
    import wandb

    if hasattr(plain := run.log, "keeps_steps"):
        return

    def log(data: Any, step: int | None = None, commit: bool | None = None) -> None:
        if step is not None:
            for key in data.keys() - defined:
                run.define_metric(key.replace("*", "_"), step_metric="script_step")
                defined.add(key)
            data = {**data, "script_step": step}
        plain(data, commit=commit)

    defined: set[str] = set()
    vars(log)["keeps_steps"] = True
    run.log = log
    if wandb.run is run:
        wandb.log = log


SERVICES: dict[str, Any] = {"mlflow": MLflowService, "wandb": WandBService}
