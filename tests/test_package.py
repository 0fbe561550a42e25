"""The shape of the package: its import order and its docstrings."""

import ast
import collections
import functools
import graphlib
import inspect
import re

import pytest

import ppx_hooks as ppx
from tests.support import ROOT, make_loader, make_trainer

# As drawn in docs/architecture.md. A part imports from its own row and from the rows above.
ROWS = [
    "_support",
    "storage",
    "records",
    "distributed",
    "reporting",
    "batches",
    "data",
    "triggers streams",
    "migrations",
    "manager",
    "step metrics",
    "checkpoints",
    "evaluation",
    "trainer",
    "extensions",
    "hooks engine range_test",
    "cli",
    "__init__ __main__ _assembly",
]
ROW_OF = {part: number for number, row in enumerate(ROWS) for part in row.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "ppx_hooks").rglob("*.py")
}


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports_of(path):
    """Yield our modules that a file imports, by a statement or by name."""
    imports_by_name = re.search(r"import_module|__import__|lazy\.exports", path.read_text())
    for node in nodes_of(path):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import."
            if node.module.startswith("ppx_hooks"):
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    yield inner if inner in FILES else node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif imports_by_name and isinstance(node, ast.Constant) and node.value in FILES:
            yield from {node.value} - {"ppx_hooks"}


def row_of(module):
    return ROW_OF[[*module.split("."), "__init__"][1]]


def test_imports_go_one_way():
    graph = {module: set(imports_of(path)) for module, path in FILES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.
    upwards = [(a, b) for a, imported in graph.items() for b in imported if row_of(b) > row_of(a)]
    assert upwards == []


def test_an_import_by_name_counts_as_an_import(tmp_path):
    file = tmp_path / "low.py"
    file.write_text('importlib.import_module("ppx_hooks.cli.main")\nimport ppx_hooks.trainer')
    assert set(imports_of(file)) == {"ppx_hooks.cli.main", "ppx_hooks.trainer"}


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


def manual_members():
    page = (ROOT / "docs/writing-extensions.md").read_text()
    tables = page[page.index("## What the manager offers") : page.index("## Going back")]
    first_cells = re.findall(r"^\| (`.*?) \|", tables, re.M)
    return set(re.findall(r"`(\w+)", " ".join(first_cells)))


def test_the_manual_lists_the_members_of_the_manager():
    trainer = make_trainer(evaluate=True, extensions=[ppx.extensions.Checkpoint()])
    trainer.run(make_loader())
    assert {name for name in dir(trainer.manager) if name[0] != "_"} == manual_members()
    assert len(vars(trainer.manager)) <= 30


def attributes_in(*folders):
    """Yield (file, the text of the object, the name) for each use of an attribute."""
    for module, path in FILES.items():
        if not folders or module.startswith(tuple(f"ppx_hooks.{name}" for name in folders)):
            for node in nodes_of(path):
                if isinstance(node, ast.Attribute):
                    yield module, ast.unparse(node.value), node.attr


def test_extensions_use_only_what_the_manual_documents():
    users = "extensions", "hooks", "engine", "evaluation", "checkpoints", "step"
    on_manager = {
        (module, name)
        for module, owner, name in attributes_in(*users)
        if re.search(r"(^|[._])manager(_of\(\w+\))?$", owner)
    }
    assert len(on_manager) > 50
    assert {use for use in on_manager if use[1] not in manual_members()} == set()
    behind_the_face = ("lifecycle", "loop", "parts", "own_loop", "registry")
    for module, path in FILES.items():
        if module.split(".")[1:2] in ([user] for user in users):
            assert "lifecycle_of" not in path.read_text(), module
            assert not {f"ppx_hooks.manager.{n}" for n in behind_the_face} & set(imports_of(path))


def test_private_parts_of_other_libraries_are_used_from_one_place():
    nodes = [node for path in FILES.values() for node in nodes_of(path)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    ours |= {name for _, owner, name in attributes_in() if owner == "self"}
    ours |= {"_fields", "_replace", "_asdict", "_exit"}  # Python's own, and public.
    outside = [(m, p) for m, p in FILES.items() if not m.startswith("ppx_hooks._support.internals")]
    uses = [
        f"{module}: {owner}.{name}"
        for module, owner, name in attributes_in()
        if re.fullmatch(r"_[^_].*", name) and name not in ours and module in dict(outside)
    ]
    for module, path in outside:
        for node in nodes_of(path):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                private = (name for name in names if re.search(r"\._[^_]", name))
                uses += [f"{module}: {n}" for n in private if not n.startswith("ppx_hooks")]
    assert uses == []


def test_the_top_level_shows_the_layers():
    assert len(list((ROOT / "ppx_hooks").glob("*.py"))) <= 8


def test_the_page_on_the_architecture_names_only_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    assert len(named) > 30
    assert [
        n for n in named if not ((ROOT / n).exists() or (ROOT / "ppx_hooks" / n).exists())
    ] == []


def test_no_two_public_classes_have_one_name():
    classes = {
        (module, node.name)
        for module, path in FILES.items()
        for node in nodes_of(path)
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    }
    names = collections.Counter(name for _, name in classes)
    assert [name for name, count in names.items() if count > 1] == []
