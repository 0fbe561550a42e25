"""What checkpoints cost: the loop's stall, the work in all, memory, loading and frozen tensors."""

import multiprocessing
import resource
import statistics
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from measure import Row, interleave, millis, quiet, ratios, table

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.checkpoints.saver import saver_of


def timed(function, clock=time.perf_counter):
    start = clock()
    result = function()
    return clock() - start, result


def make_model():
    """A model that comes to 384 MB with Adam's state."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(32)))
    return model, torch.optim.Adam(model.parameters())


def stepped():
    model, optimizer = make_model()
    model(torch.ones(1000)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


class PeakMemory(threading.Thread):
    """The growth of the resident size, at its highest within a block."""

    def __enter__(self):
        self._process, self._done = psutil.Process(), threading.Event()
        self._before, self.growth = self._process.memory_info().rss, 0
        self.start()
        return self

    def run(self):
        while not self._done.wait(0.005):
            self.growth = max(self.growth, self._process.memory_info().rss - self._before)

    def __exit__(self, *_):
        self._done.set()
        self.join()


def last_save(model, optimizer, out_dir, extensions, saves=2, clock=time.perf_counter):
    """Return how long a run's last save holds the loop, and the CPU time that it takes in all."""
    manager = ppx.ExtensionsManager(model, optimizer, 9, iters_per_epoch=1, out_dir=out_dir)
    for extension in extensions:
        manager.extend(extension, trigger=(1, "epoch"))
    with manager:
        for _ in range(saves):
            with manager.run_iteration(count=1):
                ppx.report({"score": manager.iteration})
                start, cpu = clock(), time.process_time()
            held = clock() - start
            saver_of(manager).wait()  # As the steps between two checkpoints would.
            cpu = time.process_time() - cpu
    return held, cpu


def stall_rows(rounds):
    model, optimizer = stepped()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
    tensors = [
        *state["model"].values(),
        *(t for s in state["optimizer"].values() for t in s.values()),
    ]
    size, buffers = sum(t.nbytes for t in tensors), [t.clone() for t in tensors]
    growth, ours_in_all, torch_in_all = [], [], []

    def copy(folder):
        return timed(lambda: [b.copy_(t) for b, t in zip(buffers, tensors, strict=True)])[0]

    def ours(folder):
        with PeakMemory() as memory:
            held, cpu = last_save(model, optimizer, folder, [ext.Checkpoint(keep=1)])
        growth.append(memory.growth / size)
        ours_in_all.append(cpu)
        return held

    def torch_save(folder):
        cpu = time.process_time()
        held = timed(lambda: torch.save(state, f"{folder}/state.pt"))[0]
        torch_in_all.append(time.process_time() - cpu)
        return held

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
    times = interleave(contenders, rounds)
    floor = times.pop("copy")
    for name, own in times.items():
        work = f"Loop held by {size / 1e6:.0f} MB: {name} / a copy into kept buffers"
        target = 1.3 if name == "ppx_hooks" else None
        yield Row(work, ratios(own, floor), f"{millis(own)} and {millis(floor)}", at_most=target)
    yield Row(
        "CPU time of that checkpoint in all, checked and synced / torch.save",
        ratios(ours_in_all[1:], torch_in_all[1:]),
        f"{millis(ours_in_all)} and {millis(torch_in_all)}",
    )
    # Later runs reuse memory that the first one freed, so only the highest counts.
    detail = f"the highest of {len(growth)} runs; median {statistics.median(growth):.2f}"
    yield Row("Extra memory while saving / the state's size", [max(growth)], detail, at_most=1.05)


def best_rows(rounds):
    class WaitingEMA(ext.EMA):
        """Its own update is no part of a save, so it makes only the first."""

        def __call__(self, manager):
            if manager.iteration == 1:
                super().__call__(manager)

    def held(*more):
        def run(folder):
            extensions = [WaitingEMA(), ext.Checkpoint(keep=1), *(make() for make in more)]
            return last_save(*parts, folder, extensions, clock=time.thread_time)[0]

        return run

    parts = stepped()
    times = interleave({"both": held(lambda: ext.KeepBest("score", "max")), "one": held()}, rounds)
    yield Row(
        "Loop held with EMA: KeepBest and Checkpoint / Checkpoint alone",
        ratios(times["both"], times["one"]),
        f"{millis(times['both'])} and {millis(times['one'])}",
        at_most=2,
    )


def load_once(how, folder):
    """Resume in a new process. Return the CPU time, and the growth of the peak resident size."""

    def with_torch():
        state = torch.load(f"{folder}/checkpoints/iter_1.pt", mmap=True, weights_only=True)
        model.load_state_dict(state["models"]["main"])
        optimizer.load_state_dict(state["optimizers"]["main"])

    def load():
        with_torch() if how == "torch" else manager.start()
        # A mapped tensor is read only when it is used, as the first update would.
        return [t.sum() for state in optimizer.state.values() for t in state.values()]

    torch.set_num_threads(1)
    model, optimizer = make_model()
    manager = ppx.ExtensionsManager(model, optimizer, 1, iters_per_epoch=1, out_dir=folder)
    manager.extend(ext.Checkpoint())
    before = psutil.Process().memory_info().rss
    with quiet():
        seconds, sums = timed(load, time.process_time)
    assert len(sums) == 3 * 64
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    # A mapped page becomes the process's own only when it is written to.
    tensors = [t for state in optimizer.state.values() for t in state.values()]
    written = timed(lambda: [t.mul_(1) for t in tensors], time.process_time)[0]
    return seconds, seconds + written, memory


def write_one(folder):
    manager = ppx.ExtensionsManager(*stepped(), 1, iters_per_epoch=1, out_dir=folder)
    manager.extend(ext.Checkpoint())
    with manager.run_iteration():
        pass


def loading_rows(rounds):
    def apart(function, *arguments):
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *arguments).result()

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ppx_hooks", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        apart(write_one, folder)
        loads = {how: lambda _, how=how: apart(load_once, how, folder) for how in ("ours", "torch")}
        results = interleave(loads, rounds)
    (cpu, used, memory), (their_cpu, their_used, their_memory) = (
        zip(*r, strict=True) for r in results.values()
    )
    work = "Resuming from 384 MB, verified / torch.load(mmap=True): "
    detail = f"{millis(cpu)} and {millis(their_cpu)}"
    yield Row(work + "CPU time", ratios(cpu, their_cpu), detail, at_most=4)
    detail = f"{millis(used)} and {millis(their_used)}"
    yield Row(work + "CPU time up to the first update", ratios(used, their_used), detail)
    detail = " and ".join(f"{statistics.median(m) / 1e6:.0f} MB" for m in (memory, their_memory))
    yield Row(work + "memory", ratios(memory, their_memory), detail, at_most=1.15)


def frozen_rows(rounds):
    import peft
    import transformers

    # The shapes of distilgpt2. Its values make no difference.
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    base_size = sum(p.nbytes for p in base.parameters())
    adapter = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model, tokens = peft.get_peft_model(base, adapter), torch.randint(99, (1, 4))
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    model(tokens).logits.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    sizes = {}

    def run(folder, single_file=False):
        checkpoint = ext.Checkpoint(single_file=single_file)
        result = last_save(model, optimizer, folder, [checkpoint], 3, time.thread_time)
        if not single_file:
            sizes.update({path.name: path.stat().st_size for path in Path(folder).rglob("*.pt")})
        return result

    results = interleave({"once": run, "whole": lambda folder: run(folder, True)}, rounds)
    (held, cpu), (whole_held, whole_cpu) = (zip(*r, strict=True) for r in results.values())
    total, later, needed = (
        sum(sizes.values()),
        sizes["iter_3.pt"],
        3 * sum(p.nbytes for p in trained),
    )
    detail = f"{total / 1e6:.0f} and {base_size / 1e6:.0f} MB"
    yield Row("Three LoRA checkpoints / the base model", [total / base_size], detail, at_most=1.1)
    detail = f"{later / 1e6:.2f} and {needed / 1e6:.2f} MB"
    yield Row("A later one / the adapter with Adam's state", [later / needed], detail, at_most=2)
    detail = f"{millis(held)} and {millis(whole_held)}"
    yield Row("Loop held by it / by a single file", ratios(held, whole_held), detail, at_most=0.1)
    detail = f"{millis(cpu)} and {millis(whole_cpu)}"
    yield Row("Its CPU time in all / a single file's", ratios(cpu, whole_cpu), detail)


def rows(rounds):
    for group in (stall_rows, best_rows, loading_rows, frozen_rows):
        yield from group(min(rounds, 3))  # A round writes gigabytes.


if __name__ == "__main__":
    print(table(rows(5)))
