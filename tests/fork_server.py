"""The process that `ranks.forked` and `ranks.on_ranks` fork from. It reads one request a line."""

import atexit
import ctypes
import faulthandler
import importlib
import json
import os
import runpy
import signal
import sys
import time
import weakref

from tests import savings

_ALWAYS_IMPORTED = ["torch.distributed.fsdp", "torch.distributed.tensor.parallel", "tests.ranks"]
#: An exit takes these apart as it would in a new process, since they hold runs and process groups.
_TAKEN_APART = ("ppx_hooks", "tests", "torch.distributed.distributed_c10d")
_libraries = []


@atexit.register  # It is registered before any library's, and so it is called last.
def _leave_libraries_whole():
    """Hide the server's libraries from the exit, which would copy all their pages to free them."""
    modules = [sys.modules.pop(name, None) for name in _libraries]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))


def _prepare(libraries):
    with savings.importing():
        import torch

        import ppx_hooks
        from ppx_hooks._support.serialization.digests import checksums

        for name in _ALWAYS_IMPORTED + libraries:
            importlib.import_module(name)
        for package in (ppx_hooks, ppx_hooks.extensions):  # They import a name at its first use.
            for name in package.__all__:
                getattr(package, name)
        torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
        checksums(torch.zeros(1))  # The first one draws a large table.
    _spare_forks_the_servers_cleanup()


def _spare_forks_the_servers_cleanup():
    """A fork exits as Python does, and cleans up all that it has made itself."""
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False
    # C calls its exit handlers in reverse, so this leaves out those in which torch unloads itself.
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)
    own = {"__main__", *sys.stdlib_module_names}
    others = (name for name in sys.modules if name.partition(".")[0] not in own)
    _libraries[:] = [name for name in others if not name.startswith(_TAKEN_APART)]


def _serve():
    """Fork the ranks of each request. Only a rank returns anything: its number and its request."""
    imported = None
    for request in map(json.loads, sys.stdin):
        if request["imports"] != imported:
            _prepare(imported := request["imports"])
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
    import numpy as np
    import torch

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


if __name__ == "__main__":
    _run(*_serve())
