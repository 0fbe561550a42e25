"""Four real ranks on gloo, forked from one process so that torch is imported only once."""

import contextlib
import gc
import os
import sys
import time
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor.parallel
import torch.multiprocessing

import ppx_hooks as ppx
from ppx_hooks.distributed import topology
from ppx_hooks.distributed.launch import patient_threads

RANKS = 4


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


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
    for group in made:
        if group is not topology.everyone().group and isinstance(group, dist.ProcessGroup):
            dist.destroy_process_group(group)


def _run(number, scenarios):
    os.environ.update(RANK=str(number), WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    store = dist.FileStore("store", RANKS)
    with patient_threads("gloo"):
        dist.init_process_group("gloo", store=store, rank=number, world_size=RANKS)
    warnings.simplefilter("error", ppx.InexactResumeWarning)
    topology.everyone()
    results = {}
    for name, scenario in scenarios.items():
        began = time.process_time()
        with _groups_ended():
            results[name] = scenario(name)
        if number == 0:
            print(f"{name}: {time.process_time() - began:.1f} s of CPU", flush=True)
    torch.save(results, f"rank{number}.pt")
    dist.destroy_process_group()


def launch(scenarios):
    """Call each scenario, or those that the command line names, and save what they return."""
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    chosen = {name: scenarios[name] for name in sys.argv[1:] or scenarios}
    gc.freeze()  # A collection would copy every page that the ranks share.
    torch.multiprocessing.start_processes(_run, (chosen,), RANKS, start_method="fork")
