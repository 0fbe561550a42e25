"""Record passes over a sampler or a stream, so that they can be run again to a saved place.

A replay also brings back what the object remembers from pass to pass, such as a counter or a list
that it shuffles in place. Earlier passes are replayed only as far as that takes: not at all, up to
their first item, or whole. A checksum of the object's attributes shows which was enough.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from ppx_hooks._support.console.notebook import new_bar
from ppx_hooks._support.rng import (
    GLOBAL,
    Generators,
    GlobalGenerators,
    State,
    global_snapshot,
    owned_generators,
    same_state,
)
from ppx_hooks.data import attributes, format_1
from ppx_hooks.data.declared import Declared, parts_with_state
from ppx_hooks.data.digests import digest
from ppx_hooks.data.draws import DrawLog, read_log
from ppx_hooks.data.loaders import is_data_loader, is_map_style, set_epoch
from ppx_hooks.data.sources import END, PlaceNotFound


@dataclasses.dataclass
class Tape:
    """What it takes to run one pass again.

    Attributes:
        told: The state of the generators that ``set_epoch`` drew from, before it did.
        declared: The state of each part that has a ``state_dict``, before the pass.
        start: The state of the generators that the loader owns, before the pass.
        moved: By fetch, the state of those that it drew from after others had.
        opens: How often ``iter`` was called. A DataLoader with workers calls a sampler's twice.
        head, tail: The checksum of the attributes after the first item, and after the last.
        carries: Whether the pass has left something behind that later passes may depend on.
        hidden: Whether that lies where no checksum sees it, so that only a whole replay will do.
        workers: How the pass was set up: for a stream, its workers.
    """

    epoch: int
    told: State
    declared: State = dataclasses.field(default_factory=dict)
    start: State = dataclasses.field(default_factory=dict)
    moved: dict[int, State] = dataclasses.field(default_factory=dict)
    opens: int = 0
    draws: DrawLog = dataclasses.field(default_factory=DrawLog)
    head: Any = None
    tail: Any = None
    carries: bool = False
    hidden: bool = False
    workers: State = dataclasses.field(default_factory=dict)

    def state(self) -> State:
        """Return the tape as data for a checkpoint."""
        return {**vars(self), "moved": dict(self.moved), "draws": self.draws.state()}

    @classmethod
    def from_state(cls, state: State) -> "Tape":
        """Undo `state`."""
        fields: State = {field.name: state[field.name] for field in dataclasses.fields(cls)}
        fields.update(moved=dict(state["moved"]), draws=DrawLog(state["draws"]))
        return cls(**fields)


class Place(NamedTuple):
    """A point in a recorded pass: after `read` items, and the last has been if it has `ended`."""

    earlier: tuple[State, ...]
    tape: Tape | None
    read: int
    ended: bool
    evidence: Any
    owned: State
    declared: State | None


class Replayer:
    """Runs and records the passes over `root`, which is the loader or one of its samplers.

    Attributes:
        owned: The generators that the loader holds.
        declared: The parts of `root` that save their own state.
        copies: Copies of long lists that have been made before the first pass, for its undo.
        evidence: What identifies the items of this pass so far. It is replaced, never changed.
    """

    #: Whether every fetch may draw from the global generators, and not only the first.
    logs_every_fetch = True
    #: Whether every item goes into the evidence, and not only numbers 1, 2, 4, 8 and so on.
    observes_every_item = False
    #: Whether attributes may carry something from one pass to the next.
    has_memory = True

    def __init__(self, loader: Any, root: Any, skip: Collection[Any] = ()) -> None:
        self.loader, self.root, self._skip = loader, root, skip
        self.owned = Generators(owned_generators(loader, "loader"))
        self._globals = GlobalGenerators()
        self.declared = Declared()
        self.copies: attributes.Copies = {}
        self._undo: attributes.Undo | None = None
        self._inherited: Any = None
        self._earlier: tuple[State, ...] = ()
        self.tape: Tape | None = None
        self.read, self.ended = 0, False
        self.evidence: Any = None
        self._at_begin: Any = None
        self._owned_after: State = {}
        self._iterator: Iterator[Any] = iter(())
        self._one_shots: list[Any] = []

    def _iterate(self) -> Iterator[Any]:
        """Return ``iter(root)``."""
        raise NotImplementedError

    def _observe(self, item: Any) -> None:
        """Add item number `read`, counted from 1, to `evidence`."""
        self.evidence = (*(self.evidence or ())[: self.read.bit_length() - 1], digest(item))

    def _agrees(self, saved: Any) -> bool:
        """Return whether `evidence` is the saved evidence."""
        raise NotImplementedError

    def _prepare(self, tapes: list[State], number: int, target: State) -> None:
        """Get ready to replay ``tapes[number]``. The last of them holds the place `target`."""

    def _tell(self, epoch: int, saved: State | None) -> None:
        """Tell the loader's parts the epoch of a new pass, or of a `saved` one."""
        set_epoch(self.loader, epoch, only=format_1.epoch_holders(saved or {}))

    def _find_declared(self) -> dict[str, Any]:
        """Return, by path, the parts that can save their own state."""
        return parts_with_state(self.root, self._skip) if self.has_memory else {}

    def _checksum(self) -> Any:
        if not self.has_memory or any(part is self.root for part in self.declared.parts.values()):
            return 0
        return attributes.checksum(self.root, [*self._skip, *self.declared.parts.values()])

    def find_generators(self) -> None:
        """Look again for the loader's generators, since its parts may have made some."""
        self.owned = Generators(owned_generators(self.loader, "loader"))

    def restore_generators(self, saved: State) -> None:
        """Restore the loader's generators, also those that its parts have yet to make."""
        self.find_generators()
        loader, missing = self.loader, saved.keys() - self.owned.names - GLOBAL.keys()
        if not is_map_style(loader):  # A replay brings back those of the stream itself.
            missing = {name for name in missing if name.startswith("loader.collate_fn")}
        if missing and is_data_loader(loader) and not loader.num_workers:
            is_batched = loader.batch_sampler is not None
            attributes.make_generators(loader.dataset, loader.collate_fn, is_batched)
            self.find_generators()
        self.owned.restore(saved)

    def note_beginning(self) -> None:
        """Note the object as it is before its first pass, unless that has been done."""
        if self._undo is None:
            self.declared = Declared(self._find_declared())
            root = self.root if self.can_undo else None
            self._undo = attributes.Undo(root, self._skip, copies=self.copies)
            self.copies.clear()

    @property
    def can_undo(self) -> bool:
        """Whether the attributes are worth copying, so that a replay can start from scratch."""
        return self.has_memory

    # Recording.

    def begin(self, epoch: int) -> None:
        """Start the tape of a new pass, and tell the loader's parts the epoch."""
        self.note_beginning()
        if self.tape is not None and self.tape.carries:
            self._earlier += (self.tape.state() | {"declared": {}, "read": self.read},)
        self._start_tape(epoch)

    def _start_tape(self, epoch: int, saved: State | None = None) -> Tape:
        """Call ``set_epoch`` for a new tape, under the random state of a `saved` one."""
        self._at_begin = self._checksum()
        for generators in (self.owned, self._globals):
            generators.restore(saved["told"] if saved else {})
        before = self._globals.snapshot() | self.owned.snapshot()
        self._tell(epoch, saved)
        after = self._globals.snapshot() | self.owned.snapshot()
        told = {name: state for name, state in before.items() if not same_state(state, after[name])}
        self.find_generators()
        carries = bool(self.declared) and self.has_memory
        self.tape = Tape(epoch, told, self.declared.capture(), carries=carries)
        self.read, self.ended, self.evidence = 0, False, None
        self._one_shots = attributes.one_shots(self.root, self._skip) if self.has_memory else []
        return self.tape

    def open(self) -> Iterator[Any]:
        """Call ``iter``, for `fetch`."""
        tape = self.tape
        assert tape is not None
        if not tape.opens:
            tape.start = self.owned.snapshot()
            self._owned_after = dict(tape.start)
        iterator: Iterator[Any] = self._logged(tape, self._iterate)
        tape.opens += 1
        return iterator

    def fetch(self, iterator: Iterator[Any]) -> Any:
        """Return the next item, or `END`."""
        tape, read = self.tape, self.read
        assert tape is not None
        if read and not self.logs_every_fetch:
            item = next(iterator, END)
        elif self.owned.names:
            item = self._logged(tape, next, iterator, END)
        else:  # This is `_logged` for the usual case, without a call in every step.
            before = global_snapshot()
            item = next(iterator, END)
            if (after := global_snapshot()) is not before:
                self._log(tape, before, after)
        if item is END:
            self._finish(tape)
            return END
        self.read = read + 1
        if self.observes_every_item or not read & (read + 1):
            self._observe(item)
        if not read and self.has_memory:
            tape.head = self._checksum()
            tape.carries |= tape.head != self._at_begin
        if not read and self.logs_every_fetch:
            self.find_generators()
        return item

    def _logged(self, tape: Tape, call: Callable[..., Any], *arguments: Any) -> Any:
        before, owned = global_snapshot(), self.owned.snapshot()
        result = call(*arguments)
        if (drawn := global_snapshot()) is not before:
            self._log(tape, before, drawn)
        for name, after in self.owned.snapshot().items():
            if not same_state(owned[name], after):
                if not same_state(owned[name], self._owned_after.get(name)):
                    tape.moved.setdefault(tape.opens + self.read, {})[name] = owned[name]
                self._owned_after[name] = after
        return result

    def _log(self, tape: Tape, before: State, after: State) -> None:
        tape.draws.note(tape.opens + self.read, before, after)

    def _finish(self, tape: Tape) -> None:
        self.ended = True
        if self.has_memory:
            tape.tail = self._checksum()
            kept = set(map(id, attributes.one_shots(self.root, self._skip)))
            tape.hidden |= any(id(part) in kept for part in self._one_shots)
            tape.carries |= tape.hidden or tape.tail != self._at_begin

    def place(self, will_save: bool) -> Place:
        """Note the present place."""
        owned = self.owned.snapshot() if self.owned.names else {}
        declared = self.declared.note(will_save) if self.declared.parts else None
        fields = self._earlier, self.tape, self.read, self.ended, self.evidence, owned, declared
        return tuple.__new__(Place, fields)  # It spares a Python call in every fetch.

    def state(self, place: Place) -> State:
        """Describe a place for a checkpoint."""
        return place._asdict() | {
            "earlier": list(place.earlier),
            "tape": place.tape and place.tape.state(),
            "declared": self.declared.capture() if place.declared is None else place.declared,
            "inherited": self._inherited,
        }

    # Replaying.

    def reset(self) -> None:
        """Go back to before the first pass."""
        if self._undo is not None and self._has_moved():
            self._undo()
        self._earlier, self.tape, self.read, self.ended = (), None, 0, False

    def _has_moved(self) -> bool:
        tape = self.tape
        if tape is None:
            return False
        is_changed = self._at_begin is not None and self._checksum() != self._at_begin
        return bool(self._earlier) or tape.carries or is_changed

    def adopt(self, saved: State) -> None:
        """Go on recording from a saved place, at which the object stands."""
        tape = saved["tape"]
        self._earlier = tuple(saved["earlier"])
        self.tape = tape and Tape.from_state(tape)
        self.read, self.ended, self.evidence = saved["read"], saved["ended"], saved["evidence"]

    def inherit(self, saved: State) -> None:
        """Apply the attributes that a checkpoint of format 1 held. All replays start from them."""
        if saved["inherited"] is not None and self._inherited is None:
            self._inherited, self._undo = saved["inherited"], None
            format_1.restore_attributes(self.loader, self._inherited)

    def seek(self, saved: State, kept: Any, verify: bool = True) -> Iterator[Any]:
        """Replay up to a saved place, put the items into `kept`, and return the iterator."""
        if self._is_in_pass(saved) and self._replays_as_it_is(saved, kept):
            return self._hand_over()
        for is_last in self._attempts(saved):
            kept.clear()
            replay = self._replay(saved["tape"])
            for item in _with_bar(replay, saved["read"] + saved["ended"]):
                if item is END:
                    break
                kept.append(item)
                if self.read == 1 and not is_last and not self._has_head(saved):
                    break
            arrived = (self.read, self.ended) == (saved["read"], saved["ended"])
            arrived &= is_last or not self.read or self._has_head(saved)
            if (arrived and self._agrees(saved["evidence"])) if verify else (arrived or is_last):
                self._earlier = tuple(saved["earlier"])
                return self._hand_over()
        if self.read < saved["read"]:
            raise PlaceNotFound(
                f"it was saved after batch {saved['read']}, and the data now ends at batch "
                f"{self.read}",
                "Put the data back.",
            )
        raise PlaceNotFound(
            f"{type(self.root).__name__} gave other data when its pass was replayed",
            "Put the data back, seed what it draws from, or give it state_dict and "
            "load_state_dict for whatever the run changes in it.",
        )

    def _hand_over(self) -> Iterator[Any]:
        """Give up the iterator of the last replay, which may hold workers."""
        iterator, self._iterator = self._iterator, iter(())
        return iterator

    def _is_in_pass(self, saved: State) -> bool:
        """Return whether this process has been reading the saved pass itself."""
        tape = saved["tape"]
        is_simple = not (tape["workers"].get("count") or tape["declared"] or tape["hidden"])
        return is_simple and self.tape is not None and self.tape.epoch == tape["epoch"]

    def _replays_as_it_is(self, saved: State, kept: Any) -> bool:
        """Replay without an undo, which would also take back a repair made after an error."""
        if not self.has_memory or saved["evidence"] is None:
            return False
        self._prepare([saved["tape"]], 0, saved)
        replay = _with_bar(self._replay(saved["tape"]), saved["read"] + saved["ended"])
        kept.extend(item for item in replay if item is not END)
        assert self.tape is not None
        self.tape.head = saved["tape"]["head"]
        arrived = (self.read, self.ended) == (saved["read"], saved["ended"])
        return arrived and self._agrees(saved["evidence"])

    def seek_end(self, saved: State) -> None:
        """Bring the object to where it stood after a saved pass."""
        tape = saved["tape"]
        if tape is not None and self._is_in_pass(saved) and self.ended:
            pass  # The object stands there already.
        elif tape is None or not (saved["earlier"] or tape["carries"]):
            self.reset()
            self.inherit(saved)
            self.note_beginning()
            if tape is not None:
                self._start_tape(tape["epoch"], tape)
        else:
            for is_last in self._attempts(saved):
                replay = self._replay(tape)
                next(replay)
                if is_last or self._has_head(saved):
                    break
            is_there = self._checksum() == tape["tail"] and not tape["hidden"]
            if not (is_there and self.declared.are_in(saved["declared"])):
                _consume(replay, saved["read"])
        self._hand_over()
        self.adopt(saved)
        if self.tape is not None:
            self.tape.tail = self._checksum()

    def _has_head(self, saved: State) -> bool:
        assert self.tape is not None
        return saved["tape"]["head"] in (None, self.tape.head)

    def _ways(self, saved: State) -> list[str]:
        """List what may be enough to make up for the passes before the saved one."""
        earlier, tape = saved["earlier"], saved["tape"]
        if tape["declared"] and not self.has_memory:
            return ["declared"]
        if any(past["hidden"] for past in earlier):
            return ["whole"]
        return ["declared"] * bool(tape["declared"]) + ["none"] + ["heads", "whole"] * bool(earlier)

    def _attempts(self, saved: State) -> Iterator[bool]:
        """Prepare for the saved pass in ever more thorough ways. Yield true for the last."""
        earlier, tape, ways = saved["earlier"], saved["tape"], self._ways(saved)
        self.reset()
        self.inherit(saved)
        self.note_beginning()
        assert self._undo is not None
        for number, way in enumerate(ways):
            if number:
                self._hand_over()  # The ``finally`` blocks of a replay must run before the undo.
                self._undo()
            # The pass that started persistent workers has given them their seeds and their data.
            needed = [t for t in earlier if way in ("heads", "whole") or t["workers"].get("starts")]
            tapes = [*needed, tape]
            for index, past in enumerate(needed):
                self._prepare(tapes, index, saved)
                _consume(self._replay(past), past["read"] + 1 if way == "whole" else 1)
                self._hand_over()
            if way == "declared":
                self.declared.restore(tape["declared"])
            self._prepare(tapes, len(needed), saved)
            yield number == len(ways) - 1

    def _replay(self, saved: State) -> Iterator[Any]:
        """Open a recorded pass under its random states, and return its items and then `END`."""
        tape = self._start_tape(saved["epoch"], saved)
        tape.workers, tape.hidden = saved["workers"], saved["hidden"]
        tape.carries |= saved["carries"]
        self.restore_generators(saved["start"])
        self._globals.restore(saved["start"])
        log = read_log(saved["draws"])
        entry = next(log, None)

        def catch_up() -> None:
            nonlocal entry
            while entry is not None and entry[0] <= tape.opens + self.read:
                self._globals.restore(entry[1])
                entry = next(log, None)
            for generators in (self.owned, self._globals):
                generators.restore(saved["moved"].get(tape.opens + self.read, {}))

        def items() -> Iterator[Any]:
            while not self.ended:
                catch_up()
                yield self.fetch(self._iterator)

        for _ in range(saved["opens"]):
            catch_up()
            self._iterator = self.open()
        return items()


def _consume(items: Iterator[Any], count: int) -> None:
    collections.deque(_with_bar(items, count), maxlen=0)


def _with_bar(items: Iterator[Any], count: int) -> Iterator[Any]:
    with new_bar(
        desc="Replaying the data", total=count, unit="batch", delay=1, mininterval=1
    ) as bar:
        for item in itertools.islice(items, count):
            bar.update()
            yield item
