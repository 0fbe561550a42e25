"""Real processes that start at once, since they are forked from a process that has imported torch.

`forked` runs a script as python would, and `on_ranks` as torchrun would. The tests of imports use
`support.run_python`, and those of torchrun's own signals and restarts use `support.torchrun`.
"""

import atexit
import contextlib
import datetime
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ppx_hooks.distributed import topology, watcher
from tests.support import child_environment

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
    command = [sys.executable, "-m", "tests.fork_server"]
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
