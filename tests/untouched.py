"""Trains, resumes and evaluates, and fails if that has changed another library or the process."""

import gc
import os
import resource
import signal
import sys
import threading
import types
import warnings

import ppx_hooks as ppx

assert "torch" not in sys.modules, "The package must load without torch."

import pytorch_pfn_extras  # noqa: E402, F401  (What its own import does is not ours.)
import torch  # noqa: E402
from torch.utils.data import DataLoader, IterableDataset, TensorDataset  # noqa: E402

LIBRARIES = ("torch", "pytorch_pfn_extras", "numpy", "multiprocessing", "random", "threading")


def code_of_libraries():
    """Return every function and class of the libraries' modules, and every method of theirs."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES and type(module) is types.ModuleType:
            for key, value in list(vars(module).items()):
                if issubclass(type(value), type) and value.__module__ == name:
                    found |= {(name, key, inner): part for inner, part in vars(value).items()}
                found[name, key] = value
    kinds = type, types.FunctionType, types.BuiltinFunctionType, staticmethod, classmethod, property
    return {place: value for place, value in found.items() if issubclass(type(value), kinds)}


def state_of_process():
    optimizers, modules = sys.modules["torch.optim.optimizer"], torch.nn.modules.module
    tables = {**vars(optimizers), **vars(modules)}
    return {
        "import hooks": (list(sys.meta_path), list(sys.path_hooks)),
        "other hooks": (sys.excepthook, threading.excepthook, sys.gettrace(), sys.getprofile()),
        "streams": (sys.stdout, sys.stderr),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "warnings": list(warnings.filters),
        "collector": (gc.isenabled(), gc.get_threshold(), list(gc.callbacks)),
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "priority": os.getpriority(os.PRIO_PROCESS, 0),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "global hooks": {
            name: len(table)
            for name, table in tables.items()
            if name.startswith("_global_") and isinstance(table, dict)
        },
    }


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)


def train(data, epochs, out_dir):
    from ppx_hooks import extensions as ext

    model, handler = torch.nn.Linear(2, 2), ppx.Handler(torch.nn.CrossEntropyLoss(), accumulate=2)
    usual = [ext.LogReport(), ext.PrintReport(), ext.ProgressBar(), ext.Checkpoint()]
    usual += [ext.KeepBest("val/loss", "min"), ext.EarlyStopping("val/loss", "min")]
    ppx.Trainer(
        handler,
        models=model,
        optimizers=torch.optim.SGD(model.parameters()),
        evaluator=ppx.Evaluator(handler, model),
        max_epochs=epochs,
        extensions=usual,
        out_dir=out_dir,
    ).run(DataLoader(data, 2), DataLoader(rows, 2))


rows = TensorDataset(torch.ones(8, 2), torch.zeros(8, dtype=torch.long))
# torch wraps the step of an optimizer's class when the first one is made.
torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()
code, process = code_of_libraries(), state_of_process()
for epochs in 1, 2:
    train(rows, epochs, "indexed")
    train(Stream(), epochs, "streamed")

now = code_of_libraries()
patched = [place for place, value in code.items() if now.get(place) is not value]
changed = {
    key: (process[key], now) for key, now in state_of_process().items() if now != process[key]
}
assert not patched and not changed, (patched, changed)
heavy = {"tensorboardX", "rich", "transformers"} & set(sys.modules)
assert not heavy, f"A plain run has imported {heavy}."
