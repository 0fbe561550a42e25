"""The checks for NaN accept any tensor that torch can save."""

import importlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.checkpoints.finite import fault_of
from tests.support import Killed, assert_same, kill_at, seed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Many kinds are prototypes.


class Thin(torch.Tensor):
    pass


KINDS = {
    "sparse": lambda t: t.to_sparse(),
    "compressed rows": lambda t: t.to_sparse_csr(),
    "compressed blocks": lambda t: t.to_sparse_bsc((1, 1)),
    "nested": lambda t: torch.nested.nested_tensor([t[0], t[1, :1]]),
    "jagged": lambda t: torch.nested.nested_tensor([t, t[:1]], layout=torch.jagged),
    "float8": lambda t: t.to(torch.float8_e5m2),
    "complex": lambda t: torch.complex(t, t).conj(),
    "complex of 32 bits": lambda t: torch.complex(t, t).to(torch.complex32),
    "mkldnn": lambda t: t.to_mkldnn(),
    "subclass": lambda t: t.as_subclass(Thin),
    "half that overflows in a sum": lambda t: (t * 6e4).half(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_is_found_in_any_kind_of_tensor(kind):
    for value, fault in [(1.0, None), (math.nan, "NaN"), (-math.inf, "inf")]:
        assert fault_of(KINDS[kind](torch.tensor([[1.0, value], [0.0, 1.0]]))) == fault


def test_what_cannot_hold_nan_or_be_looked_into_passes():
    ones = torch.ones(2, 2)
    quantized = torch.quantize_per_tensor(ones, 0.1, 0, torch.qint8)
    masked = torch.masked.masked_tensor(ones, ones.bool())
    for tensor in quantized, masked, ones.long(), ones.to("meta"), nn.UninitializedParameter():
        assert fault_of(tensor) is None


def train(out_dir, make_optimizer, *extensions, buffers=(), bad=None):
    seed()
    model = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 1))
    for number, kind in enumerate(buffers):
        model.register_buffer(f"extra{number}", KINDS[kind](torch.eye(2)))
    batches = [
        (x, x[:, :1] * (math.nan if n == bad else 1)) for n, x in enumerate(torch.randn(8, 4, 64))
    ]
    optimizer = make_optimizer(model.parameters(), lr=0.01)
    options = {"max_epochs": 1, "out_dir": out_dir, "extensions": extensions}
    trainer = ppx.Trainer(ppx.Handler(F.mse_loss), models=model, optimizers=optimizer, **options)
    trainer.extend(ext.Checkpoint(), trigger=(3, "iteration"))
    trainer.run(batches)
    return [parameter.detach() for parameter in model.parameters()], optimizer


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
@torch.compiler.set_stance("force_eager")  # torchao compiles its step, which takes a minute.
def test_an_optimizer_with_quantized_state_trains_and_resumes_exactly(name):
    kind = getattr(importlib.import_module("torchao.optim"), name)
    straight, optimizer = train("straight", kind, ext.Recover(), bad=1)
    assert type(optimizer.state_dict()["state"][0]["exp_avg"]) is not torch.Tensor
    with pytest.raises(Killed):
        train("killed", kind, ext.Recover(), kill_at(5), bad=1)
    assert_same(train("killed", kind, ext.Recover(), bad=1)[0], straight)
    optimizer.state_dict()["state"][0]["exp_avg"].scale[0] = math.nan
    assert fault_of(optimizer.state_dict()["state"][0]["exp_avg"]) == "NaN"


@pytest.mark.parametrize("kind", ["sparse", "compressed rows", "float8", "subclass"])
def test_a_model_with_such_a_buffer_trains_and_resumes_exactly(kind):
    options = {"buffers": [kind], "bad": 1}
    straight, _ = train("straight", torch.optim.Adam, ext.Recover(), **options)
    with pytest.raises(Killed):
        train("killed", torch.optim.Adam, ext.Recover(), kill_at(5), **options)
    assert_same(train("killed", torch.optim.Adam, ext.Recover(), **options)[0], straight)
