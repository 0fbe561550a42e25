import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import make_loader, make_trainer


def reported(trainer):
    observation = trainer.manager.observation
    return {k: float(v) for k, v in observation.items() if k.startswith(("weights", "gradients"))}


@pytest.mark.parametrize(
    ("depth", "groups"),
    [
        (None, {f"/{name}": [name] for name in ("0.weight", "0.bias", "3.weight", "3.bias")}),
        (1, {"/0": ["0.weight", "0.bias"], "/3": ["3.weight", "3.bias"]}),
        (0, {"": ["0.weight", "0.bias", "3.weight", "3.bias"]}),
    ],
)
@pytest.mark.parametrize("statistics", [("mean", "std", "min", "max", "norm"), ("norm",)])
def test_equals_torch_on_the_joined_tensors(depth, groups, statistics):
    trainer = make_trainer(extensions=[ext.ParameterStatistics(depth=depth, statistics=statistics)])
    trainer.run(make_loader())
    expected = {}
    for group, names in groups.items():
        parameters = list(map(trainer.models["main"].get_parameter, names))
        for kind, tensors in (("weights", parameters), ("gradients", [p.grad for p in parameters])):
            x = torch.cat([tensor.detach().flatten() for tensor in tensors])
            values = x.mean(), x.std(correction=0), x.min(), x.max(), x.norm()
            for name, value in zip(("mean", "std", "min", "max", "norm"), values, strict=True):
                if name in statistics:
                    expected[f"{kind}{group}/{name}"] = value.item()
    assert reported(trainer) == pytest.approx(expected, abs=1e-6)


def test_the_norm_of_a_large_weight_is_precise_and_new_layers_are_followed():
    model = nn.Sequential(nn.Linear(4000, 2000, bias=False))
    trainer = ppx.Trainer(lambda *_: None, models=model, optimizers={}, max_epochs=2)
    trainer.extend(ext.ParameterStatistics(statistics="norm"))
    trainer.extend(lambda _: model.append(nn.Linear(1, 1, bias=False)))
    trainer.run([0])
    norms = {f"weights/{n}.weight/norm": model[n].weight.double().norm().item() for n in (0, 1)}
    assert reported(trainer) == pytest.approx(norms, rel=1e-5)


def test_one_model_of_several_with_sparse_and_missing_gradients():
    table = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Linear(1, 1))
    models = {"table": table, "other": nn.Linear(1, 1)}
    trainer = ppx.Trainer(
        lambda _, index: table[0](index).sum().backward(),
        models=models,
        optimizers={},
        max_epochs=1,
    )
    trainer.extend(ext.ParameterStatistics("table", of="gradients", statistics=["mean"]))
    trainer.run([torch.tensor([1])])
    assert reported(trainer) == pytest.approx({"gradients/table/0.weight/mean": 1 / 3})


def test_the_gradients_of_a_skipped_update_are_left_out():
    handler = ppx.Handler(lambda *pair: F.cross_entropy(*pair) * 1e30, precision="fp16")
    trainer = make_trainer(handler, max_epochs=1)
    trainer.extend(ext.ParameterStatistics(statistics="norm", depth=0))
    trainer.run(make_loader(4))
    assert list(reported(trainer)) == ["weights/norm"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"of": "weight"}, "Did you mean 'weights'"),
        ({"statistics": ["median"]}, "A statistic"),
        ({"depth": -1}, "depth"),
        ({"model": "net"}, "'main'"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(extensions=[ext.ParameterStatistics(**options)]).run(make_loader())
