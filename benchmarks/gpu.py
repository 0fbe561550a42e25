"""A LoRA fine-tune of a Llama and a ResNet on an accelerator, beside a loop by hand and two peers.

Each row is printed when its run ends. A row that fails or runs out of time says so, and the others
go on. The Llama needs about 40 GB of device memory.

Throughput counts tokens without padding, over the steps after a warm-up that holds any compile. A
host wait is a call in those steps which ``torch.cuda.set_sync_debug_mode`` flags. A checkpoint's
stall is the time that it adds to the next step: first a run's first, and then a later one.
"""

import argparse
import contextlib
import gc
import os
import signal
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial

import gpu_jobs
import gpu_trainers as trainers
import torch
from measure import quiet

JOBS = {"Llama": gpu_jobs.llama, "ResNet": gpu_jobs.resnet}
TRAINERS = {
    "By hand": trainers.by_hand,
    "ppx_hooks": trainers.ours,
    "trim=True": partial(trainers.ours, trim=True),
    "max_tokens=2048": partial(trainers.ours, max_tokens=2048),
    "Hugging Face": trainers.hugging_face,
    "Lightning": trainers.with_lightning,
    "compile=True": partial(trainers.ours, compile=True),
}
COLUMNS = ["Job", "Trainer", "Throughput", "/ by hand", "Peak memory", "Host waits", "Stalls"]
WARM_UP = 12  # A graph for sizes that vary has been compiled and checked by then.


class OutOfTime(BaseException):
    """Ends a row. No trainer takes it for an error of its own."""


class Meter:
    """Measures a run from a hook on its optimizer, which every trainer calls alike.

    After the timed steps come eight on one batch, two of which are followed by a checkpoint.
    """

    def __init__(self, device, timed, pause):
        self._device, self._module, self._pause = device, torch.get_device_module(device), pause
        self.first, self.last = WARM_UP, WARM_UP + timed
        self.order, self.saves = [*range(self.last), *[0] * 8], [self.last + 3, self.last + 6]
        self._step, self._times, self._watch, self.waits = 0, {}, contextlib.ExitStack(), None

    def __call__(self, *_):
        self._step += 1
        if self._step == self.last:
            self.close()
        if self._step == self.first or self._step >= self.last:
            self._module.synchronize()
            self._times[self._step] = time.perf_counter()
        if self._step == self.first:
            self._watch.enter_context(self._counting_waits())
        if self._step == self.saves[1] - 1:
            time.sleep(self._pause)  # Real checkpoints are minutes apart, so the first is written.

    def close(self):
        self._watch.close()

    @contextlib.contextmanager
    def _counting_waits(self):
        if self._device == "cuda":
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                yield
                torch.cuda.set_sync_debug_mode("default")
            self.waits = sum("a synchronizing" in str(warning.message) for warning in caught)
        elif self._device == "sim":
            from tests.device.simulated import waits

            before = len(waits)
            yield
            self.waits = len(waits) - before
        else:
            yield

    def throughput(self, work):
        return sum(work[self.first : self.last]) / (
            self._times[self.last] - self._times[self.first]
        )

    def stalls(self):
        took = lambda step: self._times[step] - self._times[step - 1]  # noqa: E731
        plain = statistics.mean(took(step) for step in (self.saves[0] - 1, self.saves[0]))
        return [max(took(step + 1) - plain, 0) for step in self.saves]


def measure(job, train, device, meter):
    """Train once, and return the peak memory in bytes, if the device counts that."""
    module = torch.get_device_module(device)
    torch.manual_seed(0)
    with torch.device(device):
        model = job.build().to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    optimizer.register_step_post_hook(meter)
    counts = hasattr(module, "max_memory_allocated")
    if counts:
        module.empty_cache()
        module.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder, quiet(), contextlib.closing(meter):
        train(model, optimizer, job.loader, device, meter.saves, folder)
    return module.max_memory_allocated() if counts else None


@contextlib.contextmanager
def within(seconds):
    def end(*_):
        raise OutOfTime

    if seconds < 1:
        end()
    signal.signal(signal.SIGALRM, end)
    signal.alarm(int(seconds))
    try:
        yield
    finally:
        signal.alarm(0)


def planned(device, jobs, names):
    """List the rows. Compiles come last, the longest at the very end, since time may run out."""
    rows = [(job, name) for job in jobs for name in names]
    rows = [row for row in rows if row[0] == "Llama" or not row[1].startswith(("trim", "max_"))]
    if device == "sim":  # The peers do not know it, and it has no compiler.
        rows = [row for row in rows if row[1] not in ("Hugging Face", "Lightning", "compile=True")]
    return sorted(rows, key=lambda row: (row[1] == "compile=True") * (1 + (row[0] == "Llama")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", help="cuda, xpu, cpu or sim")
    parser.add_argument("--tiny", action="store_true", help="rehearse with tiny models")
    parser.add_argument("--seconds", type=float, default=3600, help="the time for all rows")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument(
        "--no-cudnn-attention",
        action="store_true",
        help="its plan for each new shape is kept, which favours the later rows",
    )
    args, start = parser.parse_args(), time.monotonic()
    if args.no_cudnn_attention:
        torch.backends.cuda.enable_cudnn_sdp(False)
    if args.device == "sim":
        os.environ["TEST_DEVICE"] = "sim"
        import tests.device  # noqa: F401
    elif args.device != "cpu" and not torch.get_device_module(args.device).is_available():
        sys.exit(f"torch {torch.__version__} finds no {args.device} device.")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    by_hand, has_failed = {}, False
    for job_name, name in planned(args.device, args.jobs, args.trainers):
        meter = Meter(args.device, *((10, 0.2) if args.tiny else (30, 4)))
        gc.collect()
        try:
            with within(args.seconds - (time.monotonic() - start)):
                job = JOBS[job_name](meter.order, args.device in ("cuda", "xpu"), args.tiny)
                peak = measure(job, TRAINERS[name], args.device, meter)
        except OutOfTime:
            cells = ["not measured: out of time"]
        except ImportError as error:
            cells = [f"not measured: {' '.join(str(error).split())[:100]}"]
        except Exception as error:
            cells, has_failed = [f"FAILED: {' '.join(repr(error).split())[:300]}"], True
        else:
            rate = meter.throughput(job.work)
            by_hand |= {job_name: rate} if name == "By hand" else {}
            cells = [
                f"{rate:,.0f} {job.unit}/s",
                f"{rate / by_hand[job_name]:.2f}" if job_name in by_hand else "",
                "" if peak is None else f"{peak / 1e6:,.0f} MB",
                "" if meter.waits is None else f"{meter.waits} in {meter.last - meter.first} steps",
                " and ".join(f"{stall * 1e3:,.0f} ms" for stall in meter.stalls()),
            ]
        print(f"| {job_name} | {name} | {' | '.join(cells)} |", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
