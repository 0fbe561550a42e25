"""What every kind of storage promises."""

import ast
import contextlib
import os
import pickle
import random
import re
from pathlib import Path

import pytest

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.storage import file_name, location
from tests.support import ROOT, Killed, idle_trainer, make_model


def test_commit_list_move_and_remove(root):
    folder, odd = location(root), "%E4 a+b#é&.pt"
    assert (folder.iterdir(), folder.exists()) == ([], False)
    for name, content in {"a/b/c": b"deep", "a/empty": b"", odd: b"odd", "ab": b"x"}.items():
        (folder / name).write_bytes(content)
    assert [path.name for path in folder.iterdir()] == [odd, "a", "ab"]
    assert {p.name: p.read_bytes() for p in (folder / "a").walk()} == {"c": b"deep", "empty": b""}
    assert [(folder / n).is_dir() for n in ("a", "ab", "none")] == [True, False, False]
    assert [(folder / n).is_file() for n in ("a", "ab", "none")] == [False, True, False]
    assert (folder / "a").set_aside() == folder / "a.old1"
    assert (folder / "a.old1/b/c").read_text() == "deep"
    assert (folder / odd).set_aside().read_bytes() == b"odd"
    for name in ("a.old1", "none", f"{odd}.old1"):
        (folder / name).remove()
    assert pickle.loads(pickle.dumps(folder)).iterdir() == [folder / "ab"]
    with pytest.raises(FileNotFoundError):
        (folder / "none").read_bytes()


@pytest.mark.parametrize("size", [10, 20_000_000])
def test_a_commit_is_whole_or_leaves_the_old_file(root, size):
    path, content = location(root) / "file", random.Random(0).randbytes(size)
    path.write_bytes(b"old")
    with contextlib.suppress(Killed), path.commit() as file:
        file.write(content)
        raise Killed
    assert (path.read_bytes(), path.parent.iterdir()) == (b"old", [path])
    path.write_bytes(content)
    assert path.read_bytes() == content
    with path.open() as file:
        file.seek(size - 7)
        assert file.read(3) == content[-7:-4]


def test_a_journal_appends_and_rewinds(root):
    path, chance, expected = location(root) / "log", random.Random(1), b""
    journal = path.journal()
    journal.rewind(0)
    for step in range(60):
        if chance.random() < 0.15:
            expected = expected[: int(len(expected) * chance.uniform(0.6, 1))]
            journal.rewind(len(expected))
        else:
            expected += (data := chance.randbytes(chance.choice([10, 3000, 9000])))
            assert journal.append(data) == len(expected)
        if chance.random() < 0.7:
            journal.sync()
            path.wait()
        if step % 12 == 11:  # As a run that was killed after a checkpoint finds it.
            journal.sync()
            journal = path.journal()
            with journal.open() as file:
                assert file.read() == expected
    journal.close()
    assert (path.read_bytes(), path.parent.iterdir()) == (expected, [path])


def test_a_lock_keeps_out_this_process_too(root):
    lock = location(root).lock()
    with pytest.raises(RuntimeError, match="in this process"):
        location(root).lock()
    lock.release()
    location(root).lock().release()


@pytest.mark.parametrize(
    "spell",
    [str, Path, str.upper, lambda url: f" {url}/", lambda url: url.replace("s3:", "s3a:")],
)
def test_a_url_is_one_in_any_spelling(s3, spell):
    assert str(location(spell("s3://bucket/run"))).lower() == "s3://bucket/run"


USES = [
    lambda where: idle_trainer(out_dir=where, extensions=[ext.LogReport()]).run([0]),
    lambda where: idle_trainer(extensions=[ext.Checkpoint(folder=where)]).run([0]),
    lambda where: idle_trainer(extensions=[ext.Checkpoint(resume=where)]).run([0]),
    lambda where: idle_trainer(extensions=[ext.TensorBoard(where)]).run([0]),
    lambda where: idle_trainer(extensions=[ext.LogReport(filename=where)]).run([0]),
    lambda where: idle_trainer(extensions=[ext.PlotReport(filename=f"{where}.png")]).run([0]),
    lambda where: idle_trainer(extensions=[ppx.hooks.SaveCheckpointHook(1, where)]).run([0]),
    lambda where: idle_trainer(extensions=[ppx.hooks.LoadCheckpointHook(where)]).run([0]),
    lambda where: ppx.load_weights(make_model(), where),
    lambda where: ppx.load_checkpoint(where),
    lambda where: ppx.export_safetensors("result", where),
]


@pytest.mark.parametrize(
    "where",
    [
        "hdfs://host/run",
        Path("oss://bucket/run"),
        Path("/work") / "s3://bucket/run",
        "result/gs://bucket/run",
        "simplecache::s3://bucket/run",
        "s3:bucket/run",
        "s3://",
        "s3://name:hunter2@bucket/run",
        "az://container/run?sig=hunter2",
    ],
)
def test_what_looks_like_a_url_is_never_a_local_folder(s3, where):
    for use in USES:
        with pytest.raises(ValueError, match="URL") as caught:
            use(where)
        assert "hunter2" not in str(caught.value)
    assert set(os.listdir()) <= {"result"}


def test_local_names_stay_local(tmp_path):
    for name in ("lr:0.1", "2020-01-02T03:04/run", "s3", "s3/run"):
        assert not location(name).is_remote
    assert idle_trainer(out_dir=f"file://{tmp_path}/a%20b").manager.out_dir == tmp_path / "a b"


def test_names_from_text_fit_and_differ():
    texts = ["验证" * 15, "验证" * 15 + "2", "x" * 300, "x" * 301, "../..", "😀" * 99]
    names = [file_name(text) for text in texts]
    assert len(set(names)) == len(texts)
    for name in [*names, file_name("x" * 255)]:
        location(f"folder/{name}/file").write_bytes(b"")
        assert location(f"folder/{name}").set_aside("damaged").parent == location("folder")


FILE_MODULES = {"shutil", "tempfile", "glob", "fcntl", "mmap", "obstore", "botocore", "fsspec"}
OS_CALLS = {
    *("open", "fdopen", "listdir", "scandir", "walk", "mkdir", "makedirs", "remove", "unlink"),
    *("rmdir", "rename", "replace", "truncate", "fsync", "stat", "link", "symlink", "path"),
}
PATH_METHODS = {
    "mkdir",
    "unlink",
    "rmdir",
    "touch",
    "glob",
    "rglob",
    "stat",
    "rename",
    "expanduser",
}


def touches_files(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        names = [getattr(node, "module", None) or alias.name for alias in node.names]
        return any(name.split(".")[0] in FILE_MODULES for name in names)
    if isinstance(node, ast.Attribute):
        owner = ast.unparse(node.value)
        return (
            (owner in ("os", "io") and node.attr in OS_CALLS)
            or node.attr in PATH_METHODS
            or (owner.endswith(".out_dir") and node.attr not in ("name", "parent"))
        )
    if isinstance(node, ast.BinOp):  # A Path that is made of out_dir would get past the storage.
        return ast.unparse(node.left).endswith(".out_dir")
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("open", "Path", "pathlib.Path", "logging.FileHandler")
    return False


def test_only_the_storage_touches_files():
    sample = "import shutil; open(a); os.remove(a); Path(a); m.out_dir / a; a.mkdir()"
    assert sum(map(touches_files, ast.walk(ast.parse(sample)))) == 6
    package, found = ROOT / "ppx_hooks", []
    for path in set(package.rglob("*.py")) - set((package / "storage").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            is_torch_io = isinstance(node, ast.Call) and re.search(
                r"torch\.(save|load|\w+_file)$", ast.unparse(node.func)
            )
            # These give torch and safetensors only memory, or what the storage has opened.
            is_allowed = path.name in ("archive.py", "pretrained.py", "as_bytes.py")
            if touches_files(node) or (is_torch_io and not is_allowed):
                found.append(f"{path.relative_to(package)}: {ast.unparse(node)}")
    assert found == []
