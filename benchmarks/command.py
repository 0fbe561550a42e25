"""How long ``ppx status`` and ``ppx compare`` take, and what a tracker costs the loop.

Each row of the command is its wall time over the 0.5 s that it should answer in.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
from measure import Row, interleave, millis, quiet, ratios, table
from s3 import bucket_on

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

TARGET, STEPS = 0.5, 20


def train(out_dir, extensions, steps):
    """Return the seconds of a step of the Llama with a row in each, without start and end."""
    trainer = ppx.Trainer(
        ppx.Handler(),
        models=models.llama(),
        optimizers=models.adamw(models.llama()),
        max_iterations=steps,
        out_dir=out_dir,
        config={f"setting_{number}": str(out_dir)[-1] * (number < 5) for number in range(100)},
    )
    for extension in extensions:
        trainer.extend(extension, trigger=(1, "iteration"))
    with quiet():
        trainer.run([models.text()] * steps)
    return trainer.manager.elapsed_time / steps


def command_row(work, rounds, *arguments):
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "ppx_hooks", *map(str, arguments)])
        seconds.append(time.perf_counter() - start)
    return Row(f"{work} / 0.5 s", [s / TARGET for s in seconds], millis(seconds), at_most=1)


def command_rows(rounds):
    with tempfile.TemporaryDirectory() as folder:
        run, sweep = Path(folder, "long"), Path(folder, "sweep")
        train(run, [ext.LogReport(), ext.Checkpoint(keep=1)], 3)
        for number in range(100):
            shutil.copytree(run, sweep / str(number))
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps(record | {"lives": record["lives"] * 1000}))
        (run / "log.jsonl").write_text((run / "log.jsonl").read_text() * 333_334)
        yield command_row("`ppx status`, 1,000 lives and a million rows", rounds, "status", run)
        yield command_row("`ppx compare`, 100 runs", rounds, "compare", sweep)
    with bucket_on() as (_, _, bucket):
        train(url := f"s3://{bucket}/run", [ext.LogReport(), ext.Checkpoint()], 1)
        yield command_row("`ppx status`, S3 on 127.0.0.1", rounds, "status", url)


def tracker_rows(rounds):
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        hanging = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        logs = {
            "LogReport": lambda folder: ext.LogReport(),
            "MLflow": lambda folder: ext.MLflow(tracking_uri=f"{folder}/store"),
            "MLflow, whose server hangs": lambda _: ext.MLflow(tracking_uri=hanging, patience=0),
            "W&B offline": lambda folder: ext.WandB(mode="offline", dir=folder),
        }
        sides = {n: lambda f, log=log: train(f, [log(f)], STEPS) for n, log in logs.items()}
        times = interleave(sides, min(rounds, 2))
    plain = times.pop("LogReport")
    for name, own in times.items():
        detail = f"{millis(own)} and {millis(plain)} a step"
        yield Row(f"Llama's step with {name} / with `LogReport`", ratios(own, plain), detail, 1.1)


def rows(rounds):
    yield from command_rows(rounds)
    yield from tracker_rows(rounds)


if __name__ == "__main__":
    print(table(list(rows(5))))
