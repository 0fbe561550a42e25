"""Real processes that start at once, since they are forked from a process that has imported torch.

`forked` runs a script as python would, and `on_ranks` as torchrun would. The tests of imports use
`support.run_python`, and those of torchrun's own signals and restarts use `support.torchrun`.
"""

import atexit
import contextlib
import datetime
import faulthandler
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ppx_hooks
from ppx_hooks.distributed import topology, watcher
from tests.support import child_environment

_ALWAYS_IMPORTED = ["torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
_IMPORTED_IF_TESTS_HAVE = {
    *("datasets", "hypothesis", "peft", "torchmetrics", "webdataset"),
    *("torchdata.stateful_dataloader", "transformers.modeling_utils"),
}


def forked(*arguments, check=True, timeout=200, **environment):
    """Run ``python *arguments`` in one process, and return it with its output."""
    done = _launch([{}], arguments, check, timeout, environment)
    (done.returncode,) = done.returncode
    return done


def on_ranks(size, *arguments, check=True, timeout=200, **environment):
    """Run ``python *arguments`` on each rank. Return the output of all, with a list of exit codes.

    A rank that fails does not end the others, so a test sees whether they end by themselves.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "GLOO_SOCKET_IFNAME": "lo"},
        **{"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"},
    } | environment
    own = [dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(size)]
    return _launch(own, arguments, check, timeout, environment)


def _launch(own_environments, arguments, check, timeout, environment):
    with tempfile.TemporaryDirectory() as folder:
        request = {
            "imports": sorted(_IMPORTED_IF_TESTS_HAVE & sys.modules.keys()),
            "arguments": list(map(str, arguments)),
            "environments": [child_environment(**environment | own) for own in own_environments],
            "cwd": os.getcwd(),
            "outputs": [f"{folder}/stdout", f"{folder}/stderr"],
            "timeout": timeout,
        }
        codes = _ask(request)
        outputs = [Path(path).read_text() for path in request["outputs"]]
    assert not check or not any(codes), "\n".join([f"The exit codes are {codes}.", *outputs])
    return subprocess.CompletedProcess(arguments, codes, *outputs)


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", __name__]
    server = subprocess.Popen(command, env=child_environment(), start_new_session=True, **pipes)
    atexit.register(_end, server)
    return server


def _end(server):
    if server.returncode is None:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _ask(request):
    server = _server()
    try:
        print(json.dumps(request), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())
    except BaseException:  # The test has timed out, and the next must not get its answer.
        _end(server)
        _server.cache_clear()
        raise


def _serve():
    """Fork the ranks of each request. Only a rank returns anything: its number and its request."""
    for package in (ppx_hooks, ppx_hooks.extensions):  # They import a name at its first use.
        for name in package.__all__:
            getattr(package, name)
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    for request in map(json.loads, sys.stdin):
        for name in _ALWAYS_IMPORTED + request["imports"]:
            importlib.import_module(name)
        gc.freeze()  # A collection would copy every page that the ranks share.
        children = []
        for rank in range(len(request["environments"])):
            if not (child := os.fork()):
                return rank, request
            children.append(child)
        deadline = time.monotonic() + request["timeout"]
        print(json.dumps([_exit_code(child, deadline) for child in children]), flush=True)
    sys.exit()


def _exit_code(child, deadline):
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.02)
    return os.waitstatus_to_exitcode(ended[1])


def _run(rank, request):
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environments"][rank])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in enumerate(request["outputs"], 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    faulthandler.dump_traceback_later(request["timeout"] - 1)  # This shows where a rank hangs.
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, gloo's threads would displace them and then spin on a lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.seed()  # New processes have different seeds.
    np.random.seed()
    sys.argv = request["arguments"]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif sys.argv[0] == "-c":
        exec(sys.argv.pop(1), {"__name__": "__main__"})
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def run_scenarios(scenarios, names=()):
    """On a rank, call each scenario with its name, and save what they return for `results_of`."""
    results = {}
    for name in names or scenarios:
        began = time.process_time()
        with _groups_ended():
            results[name] = scenarios[name](name)
        if rank() == 0:
            print(f"{name}: {time.process_time() - began:.1f} s of CPU", flush=True)
    torch.save(results, f"rank{rank()}.pt")


def results_of(size, *arguments, **options):
    """Launch a script that calls `run_scenarios`. Return, by scenario, what each rank has got."""
    print(on_ranks(size, *arguments, **options).stdout)
    results = [torch.load(f"rank{number}.pt") for number in range(size)]
    return {name: [own[name] for own in results] for name in results[0]}


def launched(function):
    """Make a fixture that calls `function` once for a module, in the folder under "folder"."""

    @pytest.fixture(scope="module", name=function.__name__)
    def fixture(tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp(function.__name__))
            return function() | {"folder": Path.cwd()}

    return fixture


def be_impatient():
    """On a rank that is about to be stuck, shorten the seconds that it takes to give up."""
    watcher.PERIOD = 0.05
    topology._BETWEEN_CHECKS = topology._BEFORE_LEAVING = datetime.timedelta(seconds=0.1)


@contextlib.contextmanager
def _groups_ended():
    """Each run makes groups, whose threads would go on polling through all later scenarios."""
    made, new_group = [], dist.new_group

    def noted(*arguments, **options):
        made.append(new_group(*arguments, **options))
        return made[-1]

    with mock.patch.object(dist, "new_group", noted):
        yield
    dist.barrier()
    lasting = topology.everyone().group
    for group in made:
        if group is not lasting and isinstance(group, dist.ProcessGroup):
            dist.destroy_process_group(group)


def rank():
    return int(os.environ.get("RANK", 0))


def size():
    return int(os.environ.get("WORLD_SIZE", 1))


def error_of(function):
    """Return what a function raises, as text."""
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    _run(*_serve())
