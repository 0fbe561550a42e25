"""``ppx verify``."""

import argparse
from typing import Any

from ppx_hooks import storage
from ppx_hooks.checkpoints import archive, finding, frozen, store
from ppx_hooks.cli import output
from ppx_hooks.manager.snapshot import check_format
from ppx_hooks.records import files, layout, status
from ppx_hooks.storage import Location


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Return each checkpoint with its fault, if it has one. Nothing is changed."""
    source = storage.location(options.run)
    paths, faults = _checkpoints_of(source)
    if not paths and not faults:
        raise FileNotFoundError(f"There is no checkpoint at {source}.")
    sound_packs: set[Location] = set()
    for path in paths:
        fault = _fault_of(path, sound_packs)
        # A live run may have replaced the checkpoint meanwhile.
        if fault is None or path.exists() or path in _checkpoints_of(source)[0]:
            faults[path] = fault
    found = [{"path": str(path), "fault": fault} for path, fault in faults.items()]
    return {"ok": not any(faults.values()), "checkpoints": found}


def _checkpoints_of(source: Location) -> tuple[list[Location], dict[Location, str | None]]:
    """Return the checkpoints that are there or that a record names, and the damaged records."""
    if layout.is_checkpoint(source):
        return [source], {}
    paths = [*layout.listed(source).values(), *layout.listed(source / "checkpoints").values()]
    faults: dict[Location, str | None] = {}
    try:
        own = status.own_checkpoints(source, files.read(source, files.STATUS))
        paths += [path for _, path in own]
    except files.UnreadableError as error:
        faults[source / files.STATUS] = str(error)
    for folder in finding.best_folders(source / "best") + finding.best_folders(source):
        try:
            kept = finding.read_best_record(folder)["kept"]
            paths += [folder / layout.name_of(item["iteration"]) for item in kept]
        except ValueError as error:
            faults[folder / finding.BEST_RECORD] = str(error)
    return list(dict.fromkeys(paths)), faults


def _fault_of(path: Location, sound_packs: set[Location]) -> str | None:
    """Check all bytes, with those of shared frozen tensors, and hold no tensor in memory."""
    if not path.exists():
        return "It is missing."
    try:
        if path.is_file():
            check_format(state := archive.read(path, mapped=True))
            frozen.verify_packs(path, state, sound_packs)
        else:
            store.verify(path)
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        return str(error)
    return None


def show(result: dict[str, Any], options: argparse.Namespace) -> None:
    """Print a line for each checkpoint, and the count."""
    out, found = output.console(), result["checkpoints"]
    rows = []
    for item in found:
        verdict = output.text("damaged", "red") if item["fault"] else output.text("sound", "green")
        rows.append((verdict, item["path"]))
        if item["fault"]:
            rows.append((output.text(""), item["fault"].replace(f"{item['path']} ", "It ", 1)))
    table = output.grid(rows)
    table.columns[0].no_wrap = True
    output.emit(out, table)
    damaged = sum(bool(item["fault"]) for item in found)
    out.print(f"{output.count(len(found), 'checkpoint')}, {damaged or 'none'} damaged.")
