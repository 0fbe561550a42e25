"""The digits examples, run as a user runs them."""

import shutil
import signal
import subprocess
import sys
import zipfile

from tests.examples import EXAMPLES, run_forked, run_here
from tests.ranks import forked
from tests.support import ROOT, read_log

# The fork server has imported the checkout's package, so this forgets that first.
FROM_SITE = """
import runpy, sys
def ours(): return [name for name in sys.modules if name.partition(".")[0] == "ppx_hooks"]
for name in ours(): del sys.modules[name]
sys.path.insert(0, site := sys.argv.pop(1))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
assert all(sys.modules[name].__file__.startswith(site) for name in ours())
"""


def test_digits_goes_on_after_an_interrupt_and_the_custom_loop_equals_it(capsys):
    arguments = "--epochs", 4, "--out", "digits"
    first = run_forked("digits", *arguments, signal=signal.SIGTERM, at=50)
    assert first.returncode == [128 + signal.SIGTERM]
    run_here("digits", *arguments)
    assert "Resuming from" in capsys.readouterr().err
    run_here("custom_loop", "--epochs", 4, "--out", "custom")
    rows = read_log("digits/log.jsonl")
    assert rows[-1]["val/accuracy"] >= 0.95
    assert rows == read_log("custom/log.jsonl")


def test_distributed_goes_on_on_two_ranks_from_where_one_process_left_it():
    run_here("distributed", "--out", "run", "--epochs", 2)
    done = run_forked("distributed", "--out", "run", "--epochs", 4, ranks=2)
    assert [row["iteration"] for row in read_log("run/log.jsonl")] == [43, 86, 108, 130]
    assert done.stdout.count("val/accuracy") == 1


def test_a_wheel_and_a_clone_install_the_same_files_which_run_outside_the_checkout(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "ppx_hooks", project / "ppx_hooks", ignore=lambda *_: ["__pycache__"])
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=project)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
    (wheel,) = project.glob("dist/*.whl")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    run(*pip, "--no-build-isolation", "--target", site, f"git+file://{project}")
    installed = {str(f.relative_to(site)) for f in site.glob("ppx_hooks/**/*") if f.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("ppx_hooks/")} == installed
    assert "ppx_hooks/py.typed" in installed

    forked("-c", FROM_SITE, site, shutil.copy(EXAMPLES / "digits.py", tmp_path), "--epochs", 4)
    assert read_log("result/digits/log.jsonl")[-1]["val/accuracy"] >= 0.95
