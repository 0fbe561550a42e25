"""Real processes and ranks that are forked, and so need not import torch again."""

import gc
import multiprocessing
import os

import torch.distributed as dist


def in_processes(function, count=1, timeout=100):
    """Call `function` on each rank, and return the exit codes."""

    def main(rank):
        gc.freeze()  # On a loaded machine, a full collection would pass for a hang.
        if count > 1:
            os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank))
            store = f"file://{os.getcwd()}/store"
            dist.init_process_group("gloo", store, rank=rank, world_size=count)
        function()

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=main, args=[rank]) for rank in range(count)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout)
        return [process.exitcode for process in processes]
    finally:
        for process in filter(lambda process: process.pid, processes):
            process.kill()
