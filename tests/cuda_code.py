"""Has Inductor and Triton build the compiled update for an H100, on a machine with no GPU.

    python -m tests.cuda_code [FORM...] [OPTIMIZER...]

It needs a CUDA build of torch, which ``make cuda-code`` fetches. A Trainer runs on the simulated
device, and each of its graphs is also compiled as if that device were CUDA, down to the kernels'
machine code. Nothing is launched, so this shows no result, no speed and no recording.
"""

import contextlib
import copy
import io
import os
import re
import sys
import tempfile
import time
import types
import warnings
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
import torch.utils._triton
from torch import nn, optim

import ppx_hooks as ppx
from tests.device import simulated

CUDA = torch.device("cuda", 0)
OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, lr=0.01),
    "fused": partial(optim.AdamW, lr=0.01, fused=True),
    "Adam": partial(optim.Adam, lr=torch.tensor(0.01), weight_decay=0.1, amsgrad=True),
    "SGD": partial(optim.SGD, lr=0.1),
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "RMSprop": partial(optim.RMSprop, momentum=0.5),
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1),
}
#: By form, the graphs that the device must get: for a replay, and in all.
FORMS = {"replayed": (1, 1), "whole": (0, 1), "varying": (0, 1), "accumulated": (0, 2)}
FORMS |= {"parts": (0, 3), "evaluation": (0, 1)}


class Generated(BaseException):
    """Ends a compile when its code is there, since that code cannot be run."""


def pretend_an_h100():
    """Answer what Inductor and Triton ask of the GPU and its driver."""
    properties = types.SimpleNamespace(
        name="NVIDIA H100",
        major=9,
        minor=0,
        multi_processor_count=132,
        regs_per_multiprocessor=2**16,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        shared_memory_per_block_optin=227 * 2**10,
        warp_size=32,
        L2_cache_size=50 * 2**20,
        total_memory=80 * 2**30,
        gcnArchName="",
    )
    answers = {"get_device_properties": properties, "current_device": 0, "is_bf16_supported": True}
    answers |= {"get_device_capability": (9, 0), "get_compute_capability": 90, "_lazy_init": None}
    torch.utils._triton.has_triton = lambda: True
    torch.utils._triton.triton_hash_with_backend = lambda: "H100"
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.runtime import triton_helpers

    triton_helpers.set_driver_to_gpu = lambda: None
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        for name, answer in answers.items():
            setattr(owner, name, staticmethod(lambda *_, answer=answer, **__: answer))
    torch._C._ensureCUDADeviceGuardSet()
    torch._inductor.config.use_static_cuda_launcher = False  # It would hide the machine code.
    torch._inductor.config.use_joint_graph_passes = False  # They take a minute to set up.


def on_cuda(graph, fakes):
    """Return a traced graph and its inputs, with CUDA in place of the simulated device."""

    def moved(value):
        if isinstance(value, torch.device) and value.type == simulated.NAME:
            return CUDA
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return value
        with value.fake_mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CUDA)

    twin = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in twin.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
    twin.recompile()
    return twin, list(map(moved, fakes))


def host_pointers(lowering, code):
    """List the host's tensors whose addresses a kernel is given, which Triton refuses."""
    named = {**lowering.graph_inputs, **{each.get_name(): each for each in lowering.buffers}}
    devices = {
        name: each.get_device() for name, each in named.items() if hasattr(each, "get_device")
    }
    on_host = {name for name, device in devices.items() if device and device.type == "cpu"}
    launches = re.findall(r"triton_\w+\.run\((.*)", code)
    return [
        n for launch in launches for n in re.findall(r"\w+\b(?!\.item)", launch) if n in on_host
    ]


def build_kernels(compile_graph, graph, fakes, static):
    """Compile a graph for CUDA, and return the number of its kernels."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.graph import GraphLowering

    kernels = []

    def build(_, name, source, **__):
        kernels.append(getattr(PyCodeCache.load(source), name))
        kernels[-1].precompile(warm_cache_only=True)
        assert all(result.kernel.asm["cubin"] for result in kernels[-1].compile_results)

    def load(lowering, wrapper):
        pointers = host_pointers(lowering, wrapper.value)
        assert not pointers, f"A kernel is given memory of the host: {pointers}"
        assert static is None or lowering.device_types == {"cuda"}, "The host has work in a replay."
        assert static is None or not lowering.disable_cudagraphs_reason, (
            "Inductor would not replay."
        )
        with mock.patch.object(AsyncCompile, "triton", build):
            load_module(lowering, wrapper)
        raise Generated

    load_module = GraphLowering._compile_to_module_lines
    loading = mock.patch.object(GraphLowering, "_compile_to_module_lines", load)
    with loading, contextlib.suppress(Generated):
        compile_graph(*on_cuda(graph, fakes), static)
    assert kernels, "Inductor has generated no kernel."
    return len(kernels)


class OwnBackward(ppx.Handler):
    def backward(self, loss):
        loss.backward()


def run(form, name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))
    model.to(simulated.NAME)
    sizes = range(4, 10) if form == "varying" else [8] * 6
    batches = [(torch.randn(size, 8), torch.randint(4, (size,))) for size in sizes]
    options = {"clip_norm": 1, "precision": "bf16", "accumulate": 1 + (form == "accumulated")}
    kind = OwnBackward if form == "parts" else ppx.Handler
    handler = kind(F.cross_entropy, compile=True, **options)
    if form == "evaluation":
        return ppx.Evaluator(handler, model).run(batches)
    optimizer = OPTIMIZERS[name](model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        parts = {"models": model, "optimizers": optimizer, "out_dir": folder}
        return ppx.Trainer(handler, max_epochs=1, **parts).run(batches)


def check(form, name):
    """Train in one form, and return the kernels of each of the device's graphs."""
    from torch._dynamo.backends.common import aot_autograd

    from ppx_hooks._support.internals import compiler
    from ppx_hooks.step.compiled import accelerators

    def whole(graph, fakes, static=None):
        if all(fake.is_cpu for fake in fakes if isinstance(fake, torch.Tensor)):
            return compile_graph(graph, fakes)  # The host's half, which is also run and checked.
        built.append((static is not None, build_kernels(compile_graph, graph, fakes, static)))
        return torch.no_grad()(graph.forward)

    def one_pass(graph, _):
        fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        passes.append((graph, fakes))
        return lambda *inputs: graph.forward(*inputs)

    compile_graph, built, passes, said = compiler.compile_graph, [], [], io.StringIO()
    in_parts = aot_autograd(fw_compiler=one_pass, bw_compiler=one_pass)
    replaying = [simulated.NAME] if form in ("replayed", "varying") else []
    with (
        mock.patch.multiple(compiler, compile_graph=whole, compile_passes=in_parts),
        mock.patch.object(accelerators, "REPLAYING_DEVICES", replaying),
        contextlib.redirect_stderr(said),
    ):
        run(form, name)
    for graph, fakes in passes:
        whole(graph, fakes)
    found = sum(is_replayed for is_replayed, _ in built), len(built)
    assert found == FORMS[form] and "check" not in said.getvalue(), said.getvalue()
    return [kernels for _, kernels in built]


def main(chosen):
    if unknown := set(chosen) - {*FORMS, *OPTIMIZERS}:
        sys.exit(f"{', '.join(unknown)}: choose among {', '.join([*FORMS, *OPTIMIZERS])}.")
    if torch.version.cuda is None:
        sys.exit("This needs a CUDA build of torch, though no GPU. `make cuda-code` fetches one.")
    warnings.simplefilter("ignore")
    simulated.install()
    pretend_an_h100()
    failures = 0
    for form in [form for form in FORMS if form in chosen] or FORMS:
        names = [name for name in OPTIMIZERS if name in chosen] or list(OPTIMIZERS)
        # In these forms the optimizer has no part, or the same graph as in "accumulated".
        for name in names[:1] if form in ("parts", "evaluation") else names:
            start = time.perf_counter()
            try:
                verdict = f"{' + '.join(map(str, check(form, name)))} kernels"
            except Exception as error:
                failures, verdict = failures + 1, f"FAILED\n{error}"
            print(f"{form}, {name}: {verdict} ({time.perf_counter() - start:.0f} s)", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    main(sys.argv[1:])
