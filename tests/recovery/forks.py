"""Real processes and ranks that are forked from the test's own, and so can run its closures."""

import contextlib
import gc
import multiprocessing
import os

import torch.distributed as dist


@contextlib.contextmanager
def started(function, count=1, folder="."):
    """Call `function` on each rank, with errors going to a file. Yield what waits for the codes."""

    def main(rank):
        gc.freeze()  # On a loaded machine, a full collection would pass for a hang.
        os.chdir(folder)
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        if count > 1:
            os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank))
            store = f"file://{os.getcwd()}/store"
            dist.init_process_group("gloo", store, rank=rank, world_size=count)
        function()

    def exit_codes():
        for process in processes:
            process.join(100)
        return [process.exitcode for process in processes]

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=main, args=[rank]) for rank in range(count)]
    try:
        for process in processes:
            process.start()
        yield exit_codes
    finally:
        for process in filter(lambda process: process.pid, processes):
            process.kill()
