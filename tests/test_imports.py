"""What is imported when, and that a run leaves other libraries and the process as they were."""

import ast
import inspect

import pytest

import ppx_hooks as ppx
from tests.support import run_python


def test_a_plain_run_leaves_other_libraries_and_the_process_as_they_were():
    run_python("-m", "tests.untouched")


def test_the_function_that_first_uses_the_toolkit_frees_its_model():
    script = """
import gc, weakref, torch, ppx_hooks as ppx

def train():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    trainer = ppx.Trainer(ppx.Handler(torch.dist), models=model, optimizers=optimizer, max_epochs=1)
    trainer.run([(torch.ones(1, 1), torch.ones(1, 1))])
    return weakref.ref(model)

model = train()
gc.collect()
assert model() is None
"""
    run_python("-c", script)


@pytest.mark.parametrize("package", [ppx, ppx.extensions])
def test_a_lazy_package_offers_the_names_that_type_checkers_see(package):
    block = next(n for n in ast.parse(inspect.getsource(package)).body if isinstance(n, ast.If))
    for_checkers = {alias.name for node in block.body for alias in node.names}
    assert for_checkers == set(package.__all__) == set(package._ORIGINS) <= set(dir(package))
    assert all(getattr(package, name) is not None for name in package.__all__)
    with pytest.raises(AttributeError, match="has no attribute 'Trainee'"):
        package.Trainee  # noqa: B018
