"""The digits examples, run as a user runs them."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from tests.support import ROOT, child_environment, read_log, run_python, torchrun

EXAMPLES = ROOT / "examples"


def test_digits_goes_on_after_an_interrupt_and_the_custom_loop_equals_it():
    command = [sys.executable, EXAMPLES / "digits.py", "--epochs", "10", "--out", "digits"]
    with subprocess.Popen(command, env=child_environment()) as first:
        while first.poll() is None and not list(Path("digits").glob("checkpoints/iter_*")):
            time.sleep(0.01)
        first.terminate()
    assert first.returncode == 128 + signal.SIGTERM
    assert "Resuming from" in run_python(*command[1:]).stderr
    run_python(EXAMPLES / "custom_loop.py", "--epochs", 10, "--out", "custom")
    rows = read_log("digits/log.jsonl")
    assert rows[-1]["val/accuracy"] >= 0.95
    assert rows == read_log("custom/log.jsonl")


def test_distributed_goes_on_under_torchrun_from_where_python_left_it():
    arguments = [EXAMPLES / "distributed.py", "--out", "run", "--epochs"]
    run_python(*arguments, 2)
    done = torchrun(2, *arguments, 4)
    assert [row["iteration"] for row in read_log("run/log.jsonl")] == [43, 86, 108, 130]
    assert done.stdout.count("val/accuracy") == 1


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_example_outside_the_checkout(source, tmp_path):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "ppx_hooks", project / "ppx_hooks", ignore=lambda *_: ["__pycache__"])
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
        (requirement,) = project.glob("dist/*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
            run("git", *command, cwd=project)
        requirement = f"git+file://{project}"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    run(*pip, "--target", site, requirement)
    assert (site / "ppx_hooks/py.typed").exists()

    # Without `site`, Python finds the dependencies but not the checkout's editable install.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    example = shutil.copy(EXAMPLES / "digits.py", tmp_path)
    run(sys.executable, "-S", example, "--epochs", "4", env={**os.environ, "PYTHONPATH": path})
    assert read_log("result/digits/log.jsonl")[-1]["val/accuracy"] >= 0.95
