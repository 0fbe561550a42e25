"""How a process was set up: its command, its code and its libraries, and what differs next time."""

import contextlib
import difflib
import functools
import hashlib
import importlib.metadata
import json
import platform
import shlex
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support.config import Config, flattened
from ppx_hooks._support.console.secrets import masked

_GIT_SECONDS = 10
_UNSET = "(not set)"
_DIGESTS = {"code.edits": "the uncommitted edits", "code.script": "the script's text"}


def describe(config: Config, ranks: int) -> dict[str, Any]:
    """Return the part of ``run.json`` that a resumed run compares with its own."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return {
        "config": config,
        "command": masked(["python", *sys.orig_argv[1:]]),
        "code": _code(script),
        "ranks": ranks,
        "versions": _versions(),
    }


@functools.cache  # A process runs the code that it has imported, whatever is edited later.
def _code(script: str | None) -> dict[str, Any]:
    code: dict[str, Any] = {"commit": None, "clean": None, "edits": None, "script": None}
    folders = ["."]
    with contextlib.suppress(OSError, ValueError):
        if script is not None:
            code["script"] = _digest(storage.location(script).read_bytes())
            # A launcher such as pytest or ipykernel lies in the environment, and not the project.
            if "site-packages" not in script:
                folders.insert(0, str(storage.location(script).parent))
    for folder in folders:
        if commit := _git(folder, "rev-parse", "--verify", "HEAD"):
            code["commit"] = commit.decode().strip()
            edits = _git(folder, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
            if edits is not None:
                code |= {"clean": not edits, "edits": _digest(edits) if edits else None}
            break
    return code


def _git(folder: str, *arguments: str) -> bytes | None:
    """Return git's output, or None if there is no git, no repository or no answer in time."""
    command = ["git", "--no-optional-locks", "-C", folder, *arguments]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_GIT_SECONDS
        )
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that have been imported."""
    names = set(filter(str.isidentifier, list(sys.modules))) - sys.stdlib_module_names
    found = {name: _version(name) for name in sorted(names)}
    return {"python": platform.python_version()} | {n: v for n, v in found.items() if v}


@functools.cache
def _version(name: str) -> str | None:
    if name.startswith("_"):
        return None
    # Asking the module for the attribute would run its __getattr__, which may warn or import.
    own = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
    if isinstance(own, str):
        return str(own)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return ``[before, now]`` for each thing in which two results of `describe` differ."""
    old, new = _comparable(before), _comparable(now)
    found = {key: [old.get(key, _UNSET), new.get(key, _UNSET)] for key in old | new}
    return {
        key: pair
        for key, pair in found.items()
        # A library that only one of them has imported says nothing about its version.
        if pair[0] != pair[1] and not (key.startswith("versions.") and _UNSET in pair)
    }


def _comparable(setup: Mapping[str, Any]) -> dict[str, Any]:
    parts = {key: setup[key] for key in ("config", "ranks", "code", "versions") if setup[key]}
    command = setup["command"]
    if command[1:2] == ["-u"]:  # torchrun adds this flag, which only unbuffers the output.
        command = [command[0], *command[2:]]
    flat = flattened(parts) | {"command": shlex.join(command)}
    return {key: value for key, value in flat.items() if key != "code.clean"}


def in_words(found: Mapping[str, list[Any]]) -> list[str]:
    """Return a phrase for each of the `changes`."""
    return [_phrase(key, old, new) for key, (old, new) in found.items()]


def _phrase(key: str, old: Any, new: Any) -> str:
    if key in _DIGESTS:
        return _DIGESTS[key]
    if key == "command":
        old, new = _differing_words(shlex.split(old), shlex.split(new))
    name = key.removeprefix("versions.").removeprefix("code.")
    return f"{name} {_shown(key, old)} -> {_shown(key, new)}"


def _differing_words(old: list[str], new: list[str]) -> tuple[str, str]:
    """Return what differs between two commands, each value with the option before it."""
    words: tuple[list[str], list[str]] = [], []
    for kind, i, i_end, j, j_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            has_option = kind == "replace" and i > 0 and old[i - 1].startswith("-")
            words[0].extend(old[i - has_option : i_end])
            words[1].extend(new[j - has_option : j_end])
    return shlex.join(words[0]), shlex.join(words[1])


def _shown(key: str, value: Any) -> str:
    if key == "code.commit":
        return str(value)[:10]
    is_bare = value == _UNSET or key.startswith("versions.")
    text = str(value) if is_bare else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:197]}..."
