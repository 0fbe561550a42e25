"""How long a checkpoint of 384 MB holds the loop, and how much memory it takes."""

import statistics
import time
import warnings

import psutil
import torch
import torch.distributed.checkpoint as dcp
from measure import Row, interleave, millis, ratios, table

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.checkpoints.saver import saver_of


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def rows(rounds):
    model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(32)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1000)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
    tensors = [
        *state["model"].values(),
        *(t for s in state["optimizer"].values() for t in s.values()),
    ]
    size, buffers = sum(t.nbytes for t in tensors), [t.clone() for t in tensors]
    process, growth = psutil.Process(), []

    def copy(folder):
        return timed(lambda: [b.copy_(t) for b, t in zip(buffers, tensors, strict=True)])[0]

    def ours(folder):
        """The second save of a run, which finds the buffers of the first."""
        manager = ppx.ExtensionsManager(model, optimizer, 9, iters_per_epoch=1, out_dir=folder)
        manager.extend(ext.Checkpoint(keep=1))
        before = peak = process.memory_info().rss
        with manager:
            for _ in range(2):
                start = time.perf_counter()
                with manager.run_iteration():
                    pass
                held = time.perf_counter() - start
                while not (manager.out_dir / f"checkpoints/iter_{manager.iteration}.pt").exists():
                    peak = max(peak, process.memory_info().rss)
                    time.sleep(0.005)
                saver_of(manager).wait()  # As the steps between two checkpoints would.
        growth.append((peak - before) / size)
        return held

    def torch_save(folder):
        return timed(lambda: torch.save(state, f"{folder}/state.pt"))[0]

    def async_save(folder):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            held, future = timed(lambda: dcp.async_save(state, checkpoint_id=folder, no_dist=True))
            future.result()
        return held

    contenders = {
        "copy": copy,
        "ppx_hooks": ours,
        "torch.save": torch_save,
        "dcp.async_save": async_save,
    }
    times = interleave(contenders, rounds * 3)
    floor = times.pop("copy")
    for name, own in times.items():
        work = f"Loop held by {size / 1e6:.0f} MB: {name} / a copy into kept buffers"
        target = 1.3 if name == "ppx_hooks" else None
        yield Row(work, ratios(own, floor), f"{millis(own)} and {millis(floor)}", at_most=target)
    # Later runs reuse memory that the first one freed, so only the highest counts.
    detail = f"the highest of {len(growth)} runs; median {statistics.median(growth):.2f}"
    yield Row("Extra memory while saving / the state's size", [max(growth)], detail, at_most=1.05)


if __name__ == "__main__":
    print(table(rows(5)))
