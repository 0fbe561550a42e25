"""What is imported when: a process pays only for what it uses."""

import pytest

import ppx_hooks as ppx
from tests.support import run_python

USUAL_RUN = """
import sys
import ppx_hooks as ppx
assert "torch" not in sys.modules

import torch
from ppx_hooks import extensions as ext

def make():
    model = torch.nn.Linear(2, 2)
    handler = ppx.Handler(torch.nn.functional.mse_loss)
    usual = [ext.LogReport(), ext.PrintReport(), ext.ProgressBar(), ext.Checkpoint()]
    usual += [ext.KeepBest("val/loss", "min"), ext.EarlyStopping("val/loss", "min")]
    return ppx.Trainer(
        handler,
        models=model,
        optimizers=torch.optim.SGD(model.parameters()),
        evaluator=ppx.Evaluator(handler, model),
        max_epochs=1,
        extensions=usual,
    )

data = [(torch.ones(1, 2), torch.ones(1, 2))]
for _ in "first", "resumed":
    make().run(data, data)
heavy = {"pytorch_pfn_extras", "pandas", "IPython", "tensorboardX", "matplotlib", "rich"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)

# A later import of ppe is whole, and shares what we have loaded of it.
import inspect
import pytorch_pfn_extras as ppe

assert ppe.training.Extension is ppe.training.extension.Extension is ppx.Extension
assert ppe.reporting.report is ppx.report
assert ppe.training.extensions.observe_lr is ext.observe_lr
assert ppe.writing.SimpleWriter is sys.modules["pytorch_pfn_extras.writing"].SimpleWriter
assert ppe.reporting.__spec__.origin == inspect.getsourcefile(ppx.report)
assert callable(ppe.compile)
trainer = make()
trainer.extend(ppe.training.extensions.snapshot(), "snapshot")
adapted = trainer.manager.entry_of(trainer.manager.get_extension("snapshot")).extension
assert type(adapted).__module__.startswith("ppx_hooks.engine")
"""


COMPILED_RUN = """
import sys
from tests.step.compiling import only_tracing, train
from tests.step.losses import WithLoss, flat, make_batches, make_model

assert "pytorch_pfn_extras" not in sys.modules
with only_tracing():
    model = WithLoss(make_model(), lambda output, target: {"loss": flat(output, target)})
    train(True, lambda: model, loss_fn=None, batches=make_batches([[2, 3]] * 4), accumulate=2)
"""


def test_an_update_is_one_graph_although_compiling_it_imports_ppe():
    said = run_python("-c", COMPILED_RUN).stderr
    assert "Compiled the update" in said and "in parts" not in said


def test_a_usual_run_imports_nothing_heavy_and_ppe_still_works_afterwards():
    run_python("-c", USUAL_RUN)


@pytest.mark.parametrize("package", [ppx, ppx.extensions, ppx.engine])
def test_a_lazy_package_offers_exactly_its_public_names(package):
    assert set(package.__all__) <= set(dir(package))
    assert all(getattr(package, name) is not None for name in package.__all__)
    with pytest.raises(AttributeError, match="has no attribute 'Trainee'"):
        package.Trainee  # noqa: B018
