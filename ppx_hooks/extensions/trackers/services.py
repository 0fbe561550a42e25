"""The calls that each tracking service needs. Only this module uses their clients."""

import abc
import json
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ppx_hooks._support.config import Config, flattened
from ppx_hooks.storage import names

Steps = dict[str, int]  # By key, the last step that a service has been given.
TIME = "__time__"  # The key under which a row in the file says when it was written.


class Point(NamedTuple):
    """The values of one step, and when they were measured, in seconds since 1970."""

    step: int
    time: float
    values: dict[str, float]


class Service(abc.ABC):
    """A tracking service. Any call may raise, or take long; `open` is then called again."""

    package: str

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method by its name, as a `ServiceProcess` does."""
        return getattr(self, method)(*arguments)

    @abc.abstractmethod
    def connect(self) -> None:
        """Make the client. Until then the object can be sent to another process."""

    @abc.abstractmethod
    def open(self, link: Mapping[str, Any], config: Config) -> tuple[str, Steps, str]:
        """Find the run of the link's ``key``, or create it if it is new or has been deleted.

        Returns its id, the steps that it has, and where the user can find it.
        """

    def send(self, lines: bytes, steps: Steps, notes: list[tuple[str, str]]) -> Steps:
        """Add the values of some rows that come after `steps`, and return the new steps."""
        points, steps = [], dict(steps)
        for row in map(json.loads, lines.splitlines()):
            step, moment = row.pop("iteration"), row.pop(TIME)
            named = {self._name_of(key): float(value) for key, value in row.items()}
            if values := {key: v for key, v in named.items() if step > steps.get(key, -1)}:
                points.append(Point(step, moment, values))
                steps |= dict.fromkeys(values, step)
        self._add(points, notes)
        return steps

    def _name_of(self, key: str) -> str:
        """Return a reported key as the service can take it."""
        return key

    @abc.abstractmethod
    def _add(self, points: list[Point], notes: list[tuple[str, str]]) -> None:
        """Add values to the run, and texts to show with it."""

    @abc.abstractmethod
    def close(self, outcome: str) -> None:
        """End this life of the run: "finished", "failed", or anything else if it may go on."""


class MLflowService(Service):
    """MLflow, through its client class, which leaves the script's active run alone."""

    package = "mlflow"
    _TAG = "ppx_hooks.run"
    _LONGEST_KEY, _LONGEST_VALUE = 250, 6000

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    def connect(self) -> None:
        # The sender retries by itself. A retry within the client could store a batch twice.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        import mlflow

        self._client: Any = mlflow.MlflowClient(self._options["tracking_uri"])

    def open(self, link: Mapping[str, Any], config: Config) -> tuple[str, Steps, str]:
        client, scripts_id = self._client, self._options["run_id"]
        run = client.get_run(scripts_id) if scripts_id else self._own_run(link["key"])
        self._id = run.info.run_id
        client.update_run(self._id, status="RUNNING")
        self._write_config(config, run.data.params)
        # Of each key, a run's data holds the value with the highest step.
        steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        return self._id, steps, f"run {self._id} of experiment {run.info.experiment_id}"

    def _own_run(self, key: str) -> Any:
        """Find the run by its tag, or create it. A kill may have come before its id was noted."""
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
        """Log the settings. MLflow's parameters cannot change, so a new value becomes a tag."""
        from mlflow.entities import Param, RunTag

        texts = {
            self._name_of(key): (v if isinstance(v, str) else json.dumps(v))[: self._LONGEST_VALUE]
            for key, v in flattened(config).items()
        }
        new = [Param(key, text) for key, text in texts.items() if key not in stored]
        changed = [
            RunTag(self._name_of(f"changed.{key}"), text)
            for key, text in texts.items()
            if stored.get(key, text) != text
        ]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def _name_of(self, key: str) -> str:
        """Replace a name for which MLflow would refuse the batch. A hash keeps two apart."""
        is_path = posixpath.normpath(key) == key and not key.startswith(("/", "."))
        if is_path and len(key) <= self._LONGEST_KEY and re.fullmatch(r"[\w/. -]+", key):
            return key
        start = "/".join(re.sub(r"[^\w -]", "_", part) or "_" for part in key.split("/"))
        return f"{start[: self._LONGEST_KEY - 10]}-{names.short_hash(key)[:4]}"

    def _add(self, points: list[Point], notes: list[tuple[str, str]]) -> None:
        from mlflow.entities import Metric, RunTag

        metrics = [
            Metric(key, value, int(1000 * point.time), point.step)
            for point in points
            for key, value in point.values.items()
        ]
        tags = [RunTag(name, text) for name, text in dict(notes).items()]
        self._client.log_batch(self._id, metrics=metrics, tags=tags, synchronous=True)

    def close(self, outcome: str) -> None:
        if not self._options["run_id"]:  # A run that the script has started is its own to end.
            status = {"finished": "FINISHED", "failed": "FAILED"}.get(outcome, "KILLED")
            self._client.set_terminated(self._id, status)


class WandBService(Service):
    """Weights & Biases. With a `run` of the script's, it writes to that and never ends it."""

    package = "wandb"

    def __init__(self, options: Mapping[str, Any], run: Any = None) -> None:
        self._options, self._run, self._is_own = options, run, run is None
        if run is not None:
            _give_steps_their_own_axis(run)

    def connect(self) -> None:
        """Do nothing, since W&B's client comes with the run that `open` starts."""

    def _start(self, run_id: str, last_id: str | None) -> Any:
        """Start or resume the run. W&B refuses a deleted run's id, so that gets a suffix."""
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

    def open(self, link: Mapping[str, Any], config: Config) -> tuple[str, Steps, str]:
        if self._run is None:
            self._run = self._start(os.environ.get("WANDB_RUN_ID") or link["key"], link["id"])
        run = self._run
        run.config.update(config, allow_val_change=True)
        run.define_metric("iteration")
        if self._is_own:
            run.define_metric("*", step_metric="iteration")
        self._defined: set[str] = set()
        if run.offline or run.disabled:  # It cannot be asked what it has.
            return run.id, link["steps"] if run.id == link["id"] else {}, posixpath.dirname(run.dir)
        last = run.summary.get("iteration")
        steps = {} if last is None else dict.fromkeys(run.summary.keys(), int(last))
        return run.id, steps, str(run.url)

    def _add(self, points: list[Point], notes: list[tuple[str, str]]) -> None:
        run = self._run
        for point in points:
            values = point.values | {"iteration": point.step}
            if self._is_own:
                # W&B drops a row whose own step does not rise, such as a second of one iteration.
                run.log(values, step=max(point.step, run.step), commit=True)
            else:  # The script's own charts keep their axis.
                _put_on_axis(run, point.values, "iteration", self._defined)
                run.log(values)
        for name, text in notes:
            run.summary[name] = text

    def close(self, outcome: str) -> None:
        if self._is_own:
            if outcome not in ("finished", "failed"):  # W&B needs this and a status other than 0.
                self._run.mark_preempting()
            self._run.finish(exit_code=int(outcome != "finished"))


def _put_on_axis(run: Any, values: Mapping[str, Any], axis: str, defined: set[str]) -> None:
    for key in values.keys() - defined:
        run.define_metric(key.replace("*", "_"), step_metric=axis)
        defined.add(key)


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
            _put_on_axis(run, data, "script_step", defined)
            data = {**data, "script_step": step}
        plain(data, commit=commit)

    defined: set[str] = set()
    vars(log)["keeps_steps"] = True
    run.log = log
    if wandb.run is run:
        wandb.log = log
