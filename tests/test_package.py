"""The shape of the package: its import order and its docstrings."""

import ast
import graphlib
import inspect

import pytest

import ppx_hooks as ppx
from tests.support import ROOT

# As drawn in docs/architecture.md. A part imports from its own row and from the rows above.
ROWS = [
    "_support",
    "storage",
    "distributed",
    "reporting",
    "data",
    "triggers",
    "manager",
    "step metrics",
    "evaluation",
    "trainer",
    "checkpoints",
    "extensions",
    "hooks engine",
    "__init__",
]
ROW_OF = {part: number for number, row in enumerate(ROWS) for part in row.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "ppx_hooks").rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ppx_hooks"):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in FILES else node.module


def row_of(module):
    return ROW_OF[[*module.split("."), "__init__"][1]]


def test_imports_go_one_way():
    graph = {module: set(imports_of(path)) for module, path in FILES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.
    upwards = [(a, b) for a, imported in graph.items() for b in imported if row_of(b) > row_of(a)]
    assert upwards == []


@pytest.mark.parametrize("module", [ppx, ppx.extensions, ppx.triggers, ppx.hooks, ppx.engine])
def test_public_names_have_docstrings(module):
    named = {name: getattr(module, name) for name in module.__all__}
    ours = {n: v for n, v in named.items() if getattr(v, "__module__", "").startswith("ppx_hooks")}
    assert ours
    assert [name for name, value in ours.items() if not value.__doc__] == []


@pytest.mark.parametrize("kind", [ppx.Trainer, ppx.ExtensionsManager, ppx.Handler, ppx.Evaluator])
def test_public_members_have_docstrings(kind):
    members = [(n, m) for n, m in inspect.getmembers(kind) if not n.startswith("_")]
    code = [(n, m) for n, m in members if inspect.isfunction(m) or isinstance(m, property)]
    ours = [(n, m) for n, m in code if getattr(m, "fget", m).__module__.startswith("ppx_hooks")]
    assert [name for name, member in ours if not inspect.getdoc(member)] == []
