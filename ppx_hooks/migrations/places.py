"""The place in the training and the validation data, in older formats."""

from typing import Any

from ppx_hooks._support.serialization.as_bytes import to_bytes
from ppx_hooks.migrations import draws

ByName = dict[str, Any]

_GLOBAL = ("torch", "python", "numpy")


def from_format_1(state: ByName) -> ByName:
    """Give each rank's place the form of format 2."""
    ranks = {
        rank: own | {"data": own.get("data") and place_from_format_1(own["data"])}
        for rank, own in state["ranks"].items()
    }
    return state | {
        "ranks": {rank: draws.with_relative_devices(own, rank) for rank, own in ranks.items()}
    }


def from_format_2(state: ByName) -> ByName:
    """Turn the tapes of each rank's place and of each evaluator into recorded passes."""
    ranks = {
        rank: _with_evaluators(own) | {"data": own.get("data") and place_from_format_2(own["data"])}
        for rank, own in state["ranks"].items()
    }
    return _with_evaluators(state) | {"ranks": ranks}


# Format 1.


def place_from_format_1(old: ByName) -> ByName:
    """Return a feed's state as format 2 has it, with what only the loader itself can take up."""
    place, source = old["place"], old["place"]["source"]
    midway, epoch = place["midway"], old["passes"] - (not place["midway"])
    inherited: ByName = {}
    if source is not None:
        owned = {name: value for name, value in place["random"].items() if name not in _GLOBAL}
        if "origin" in source:
            before = source["origin"]["memory"] if midway else old["memory"]
            inherited = {"samplers": before, "adjusted": old["memory"] if midway else None}
            source = _indexed_from_format_1(source, epoch, midway, owned)
        else:
            inherited = {"stream": source.get("remembered", ())}
            source = _stream_from_format_1(source, epoch, midway, owned)
    return {
        "passes": old["passes"],
        "position": old["position"],
        "midway": midway,
        "end_unclaimed": False,
        "source": source,
        "before_next": None if old["ahead"] is None else place["random"],
        "fingerprint": None,
        "sees_all": False,
        "inherited": inherited | {"epoch": epoch},
    }


def _taped(epoch: int, start: ByName, owned: ByName, read: int, ended: bool) -> ByName:
    tape = {"epoch": epoch, "start": start, "opens": 1, "head": None, "tail": None, "format": 1}
    tape |= {name: {} for name in ("told", "declared", "moved", "draws", "workers")}
    tape |= {"carries": False, "hidden": False}
    place = {"earlier": [], "tape": tape, "read": read, "ended": ended, "evidence": None}
    return place | {"owned": owned, "declared": {}}


def _indexed_from_format_1(old: ByName, epoch: int, midway: bool, owned: ByName) -> ByName:
    origin, is_drawn_whole = old["origin"], old["dealt"] and midway
    order = _taped(epoch, origin.get("random", {}), owned, old["drawn"], old["ended"])
    order["tape"]["moved"] = {1: origin.get("first", {})}
    order["ended"] |= is_drawn_whole
    order["evidence"] = None if is_drawn_whole else old["checksum"] or None
    kept = {name: old[name] for name in ("offset", "seeding", "read", "dealt", "num_workers")}
    own = {"indices": None, "workers_epoch": 0, "worker_random": old["workers"], "dataset": {}}
    return kept | own | {"order": order}


def _stream_from_format_1(old: ByName, epoch: int, midway: bool, owned: ByName) -> ByName:
    is_shared = "split" in old  # Then the generators had been read one round further.
    owned = {} if is_shared and midway else owned
    new = _taped(epoch, old.get("start", {}), owned, old["read"], not midway)
    new["worker_random"] = {}
    if "own" in old:
        anchor = {"read": old["read"], "own": old["own"], "owned": owned, "witness": None}
        new["anchor"] = anchor | {"worker_random": {}, "random": {}}
    return new | {name: old[name] for name in ("split", "private") if name in old}


# Format 2.


def place_from_format_2(old: ByName) -> ByName:
    """Return a feed's state as format 3 has it."""
    source, parts = old["source"], old.get("parts", 1)
    inherited = old.get("inherited") or _inherited(source or {})
    kept = {key: old[key] for key in ("passes", "position", "midway", "end_unclaimed", "sees_all")}
    digest = (source or {}).get("next")
    return kept | {
        "cursor": source and _cursor(source, old["midway"]),
        "before_next": old["before_next"] and draws.states(old["before_next"]),
        "next": digest if isinstance(digest, dict) else None,
        # That of a divided stream described one part, and it now describes the whole.
        "fingerprint": old["fingerprint"] if parts == 1 else None,
        "parts": parts,
        "last_length": None,
        "inherited": inherited,
    }


def _inherited(source: ByName) -> ByName | None:
    """Return what a run of format 2 had kept of the checkpoint of format 1 that it began with."""
    passes = source.get("order", source)
    if not passes.get("inherited"):
        return None
    tape = passes["tape"] or {}
    return {**passes["inherited"], "epoch": tape["epoch"] if tape.get("format") == 1 else None}


def _cursor(source: ByName, midway: bool) -> ByName:
    if "leftovers" in source:
        parts = {n: _cursor(part["source"], True) for n, part in source["leftovers"].items()}
        return source | {"leftovers": parts}
    if "order" in source:
        return _indexed(source)
    if "tape" not in source:  # A list, whose subclass may have drawn an order of its own.
        source = _taped(source["epoch"], source["start"], {}, source["read"], not midway) | source
    stream = _stream(source)
    return stream | ({"is_whole": source["split"]} if "split" in source else {})


def _indexed(old: ByName) -> ByName:
    seeding = old["seeding"] or {}
    order = _passes(old["order"])
    return {name: old[name] for name in ("offset", "indices", "workers_epoch", "read")} | {
        "order": order,
        "seeding": draws.torch_state(seeding.get("loader.generator", seeding.get("torch"))),
        "is_whole": old["dealt"],
        "global_batch": False,
        "worker_random": _by_worker(old["worker_random"]),
        "num_workers": old["num_workers"],
        "dataset": old["dataset"],
    }


def _stream(old: ByName) -> ByName:
    new = _passes(old)
    current, previous = new["current"], None
    if current is not None:
        current["ended"] |= old.get("spent", False)
        current["worker_random"] = _by_worker(old.get("worker_random", {}))
        current["private"] = draws.states(old.get("private", {}))
        if old["ended"] and old.get("end"):
            current["anchors"] = _anchor_at_end(old["end"], old["read"], old["worker_random"])
        # A worker's first batch is right even if the state has lost the other workers' places.
        elif old.get("anchor") and old["anchor"]["read"] >= current["workers"]["count"]:
            current["anchors"] = _anchor(old["anchor"])
        elif before := old.get("before"):
            tape = old["tape"] | {
                "epoch": before["epoch"],
                "told": before["told"],
                "carries": False,
            }
            previous = _pass(tape, 0, True, None)
            previous["anchors"] = _anchor_at_end(before, 0, tape["workers"].get("random", {}))
    return new | {"epoch": current["epoch"] if current else 0, "previous": previous}


def _anchor_at_end(end: ByName, read: int, worker_random: dict[int, ByName]) -> dict[int, ByName]:
    anchor = {"read": read, "own": end["own"], "owned": {}, "random": {}, "witness": None}
    return _anchor(anchor | {"worker_random": worker_random})


def _anchor(old: ByName) -> dict[int, ByName]:
    own = old["own"]
    if isinstance(own, dict) and own.get("_iterator_finished"):
        own = own | {"_iterator_finished": False}  # torchdata would begin the next pass at once.
    random = draws.states(old["owned"] | old["random"])
    # Its log begins with the state of each generator that a later fetch drew from.
    for _, state in reversed(list(draws.entries(old.get("draws", {})))):
        random |= state
    new = {"own": to_bytes(own), "index": old["read"], "random": random, "declared": {}}
    new["witnesses"] = [] if old["witness"] is None else [old["witness"]]
    return {0: new | {"worker_random": _by_worker(old["worker_random"]), "made": {}}}


def _by_worker(random: dict[int, ByName]) -> dict[int, ByName]:
    """A worker named its generators by their paths from a list of the dataset and the collator."""
    roots = {".0": "loader.dataset", ".1": "loader.collate_fn"}
    return {
        worker: {roots.get(n[:2], n[:2]) + n[2:]: own for n, own in draws.states(state).items()}
        for worker, state in random.items()
    }


def _passes(old: ByName) -> ByName:
    current = old["tape"] and _pass(old["tape"], old["read"], old["ended"], old["evidence"])
    return {
        "earlier": [_pass(tape, tape["read"], True, None) for tape in old["earlier"]],
        "current": current,
        "read": old["read"],
        "owned": draws.states(old["owned"]),
        "declared": old["declared"] or {},
    }


def _pass(tape: ByName, read: int, ended: bool, evidence: Any) -> ByName:
    log = {-1: draws.states(tape["told"]), 0: draws.states(tape["start"])}
    moved = ((call, draws.states(state)) for call, state in tape["moved"].items())
    for call, state in (*draws.entries(tape["draws"]), *moved):
        if call < tape["opens"] + read + ended:
            log[call] = log.get(call, {}) | state
    if isinstance(evidence, list | tuple):  # These are the digests of batches 1, 2, 4 and so on.
        evidence = {2**power: digest for power, digest in enumerate(evidence)}
    reread = None
    if tape["carries"]:
        is_same_later = tape["tail"] in (None, tape["head"]) and not tape["hidden"]
        reread = "first" if is_same_later else "whole"
    return {name: tape[name] for name in ("epoch", "opens", "declared")} | {
        "read": read,
        "ended": ended,
        "evidence": evidence,
        "log": log,
        "reread": reread,
        "workers": _workers(tape["workers"]),
        "starts_workers": tape["workers"].get("starts", False),
        "anchors": {},
    }


def _workers(old: ByName) -> ByName:
    rank, alike = old.get("apart", (0, ((), ())))
    reseeds = {made: [n for n in _GLOBAL if n not in names] for made, names in enumerate(alike)}
    return {
        "count": old.get("count", 0),
        "epoch": old.get("epoch"),
        "random": _by_worker(old.get("random", {})),
        "rank": rank,
        "reseeds": reseeds,
    }


def _with_evaluators(part: ByName) -> ByName:
    entries = dict(part.get("extensions", {}))
    for name, entry in entries.items():
        own = entry.get("extension") if isinstance(entry, dict) else None
        if isinstance(own, dict) and {"measured_at", "data", "loader"} <= own.keys():
            loader = own["loader"] and history_from_format_2(own["loader"])
            entries[name] = entry | {"extension": own | {"loader": loader, "loss": {}}}
    return part | {"extensions": entries} if entries else part


def history_from_format_2(old: ByName) -> ByName:
    """Return the state of an evaluator's loader as format 3 has it."""
    generators = {f"loader{path}": own for path, own in draws.states(old["generators"]).items()}
    passes = old["passes"] and _stream(old["passes"])
    if passes is not None:
        tapes = [*old["passes"]["earlier"], old["passes"]["tape"]]
        for record, tape in zip([*passes["earlier"], passes["current"]], tapes, strict=True):
            # An evaluation stopped at its limit, and told no epoch.
            record["ended"] = tape["workers"]["limit"] is None
            record["epoch"], record["epochs"] = None, tape["workers"]["epochs"]
            record["evidence"] = None  # That of a sampler had another form.
    return old | {"passes": passes, "generators": generators}
