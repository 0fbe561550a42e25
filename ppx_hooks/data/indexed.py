"""A map-style DataLoader. It resumes by drawing its indices again, and reads no sample twice."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.internals.data_loader import draw_worker_seed
from ppx_hooks._support.rng import GLOBAL, GlobalGenerators, State, set_state, state_of
from ppx_hooks.data import dealing, loaders
from ppx_hooks.data.cursor import Cursor, Loaded
from ppx_hooks.data.declared import sample_makers
from ppx_hooks.data.order import Order
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.workers import WorkerConfig, WorkerStart
from ppx_hooks.distributed.topology import Ranks


class _Setup(NamedTuple):
    """What stays fixed during a pass.

    Attributes:
        offset: If the pass began on another number of ranks, the batches that those took.
        indices: The whole order, if this rank's sampler cannot draw it again.
        seeding: The state of the generator that the workers' seed was drawn from.
        workers_epoch: The epoch in which persistent workers got their copy of the dataset.
    """

    offset: int = 0
    indices: list[Any] | None = None
    seeding: bytes | None = None
    workers_epoch: int = 0


class Indices:
    """A sampler whose indices can be replaced, since persistent workers keep their first one."""

    def __init__(self) -> None:
        self.current: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.current


class IndexedCursor(Cursor):
    """Runs a copy of the loader on indices that are recorded as they are drawn.

    One process draws them as the loader asks. Several ranks list the whole pass at its start, and
    a rank with a shorter share fills it up with batches of size 0.

    Args:
        divides: Whether the sampler gives the order of all ranks together.
    """

    kind = "indexed"
    reader: Reader

    def __init__(self, loader: DataLoader[Any], ranks: Ranks, divides: bool) -> None:
        self._loader, self._ranks, self._divides = loader, ranks, divides
        self._is_listed = ranks.size > 1 or ranks.global_batch
        self.order, self.reader = Order(loader), Reader(loader)
        self._dataset, self._indices = sample_makers(loader), Indices()
        self._setup, self._read = _Setup(), 0
        self._rounds: int | None = None  # The batches of a listed pass.
        self._fillers: frozenset[int] = frozenset()
        self._whole: list[Any] | None = None  # The order that `seek` has listed.
        self._is_started, self._idle = False, 0
        self._length = loaders.length_of(loader)
        if self._is_listed and not ranks.global_batch:
            own = dealing.rounds_in(loader, ranks.size) if divides else len(loader)
            self._length = max(ranks.exchange("the length of the data", own))

    def length(self) -> int | None:
        return self._length if self._rounds is None or self._setup.offset else self._rounds

    def guaranteed(self) -> int:
        if self._rounds is not None:
            return self._rounds
        return (self._length or 0) if self.order.is_predictable else 0

    def sees_all(self) -> bool:
        is_whole = self._divides or self._ranks.size == 1
        return is_whole or dealing.undivided(self._loader) is not None

    # A pass.

    def open(self, epoch: int) -> None:
        order, is_first = self.order, not self.order.is_used
        self._warn_of_changed_sampler()
        order.begin(epoch, self._private_state() if self._ranks.global_batch else None)
        self._read, self._rounds, self._fillers = 0, None, frozenset()
        if self.reader.has_workers:
            self._setup = self._setup._replace(offset=0, indices=None)
        else:
            self._setup = _Setup(workers_epoch=epoch)
            self._configure_workers({}, 0)
        if self._is_listed:
            self._indices.current = self._share(self._list())
        else:
            # The length may have changed, but a sampler of one's own may be slow to tell it.
            if order.is_predictable or not is_first or loaders.epoch_takers(order.root):
                self._length = loaders.length_of(self._loader)
            self._indices.current = self._draw_lazily()
        self._is_started = False

    def _private_state(self) -> State:
        """The model's draws depend on the number of ranks, so they must not move the order."""
        order = self.order
        if order.current is not None and order.current.private:
            return order.current.private
        first = self._ranks.from_main("the order of the data", order.generators.capture())
        order.owned.restore(first)
        return {name: first[name] for name in GLOBAL}

    def _warn_of_changed_sampler(self) -> None:
        watch, sampler = self.order.watch, self.order.root
        if self.is_saved and watch is not None and watch.has_changed_since():
            if not loaders.epoch_takers(sampler):  # The script may have called that itself.
                self.is_saved = False  # It is said once.
                warn_inexact(
                    f"the run changes its {type(sampler).__name__}, which has no state_dict",
                    "Give the sampler state_dict and load_state_dict.",
                )

    def _draw_lazily(self) -> Iterator[Any]:
        """Return the order, with the draws that a DataLoader makes when it begins a pass."""
        self.order.start()
        self._draw_worker_seed()
        if self.reader.num_workers and not self.reader.has_workers:
            self.order.start()
        return self.order.rest()

    def _draw_worker_seed(self) -> None:
        if not self.reader.has_workers:
            with self.order.privately():
                seeding = state_of(self._loader.generator or torch.default_generator)
                draw_worker_seed(self._loader)
            self._setup = self._setup._replace(seeding=seeding)

    def _list(self) -> list[Any]:
        """Draw the whole order now. If it is divided, every rank draws rank 0's."""
        order, ranks, listed = self.order, self._ranks, list[Any]()
        topic = "drawing the order of the data"
        if not self._divides or ranks.global_batch:
            ranks.on_each(topic, lambda: listed.extend(self._draw_lazily()))
            return listed
        self._draw_worker_seed()
        common = ranks.from_main("the order of the data", order.generators.capture())

        def draw() -> None:
            # Rank 0 spends its random numbers as a single process would.
            with contextlib.nullcontext() if ranks.is_main else order.generators.preserved():
                order.generators.restore(common)
                order.start()
                listed.extend(order.rest())

        ranks.on_each(topic, draw)
        return listed

    def _share(self, whole: list[Any]) -> Iterator[Any]:
        """Return this rank's indices for the rest of a listed pass, with its fillers."""
        loader, ranks, offset = self._loader, self._ranks, self._setup.offset
        if self._divides and len(set(ranks.exchange("the order", self.order.record.evidence))) > 1:
            whole = ranks.from_main("the order of the data", whole)
            self._setup = self._setup._replace(indices=whole)
        if ranks.global_batch:
            own = dealing.slices(loader, whole[offset:], ranks.rank, ranks.size)
        elif self._divides or offset:
            own = dealing.deal(loader, whole[offset:], ranks.rank, ranks.size, not offset)
        else:
            own = dealing.without_padding(loader, whole) if ranks.size > 1 else whole
        lengths = ranks.exchange("the length of the pass", (len(own), len(whole)))
        self._rounds = max(length for length, _ in lengths)
        if self._rounds and not all(drawn for _, drawn in lengths):
            raise ValueError("The training data has too few batches to give one to every rank.")
        own = own + [dealing.NOTHING] * (self._rounds - len(own))
        self._fillers = frozenset(n for n, share in enumerate(own) if share is dealing.NOTHING)
        filler = next((share for share in [*own, *whole] if share is not dealing.NOTHING), None)
        return (filler if share is dealing.NOTHING else share for share in own[self._read :])

    def _configure_workers(self, random: dict[int, State], idle: int, at_pass: int = 0) -> None:
        starts = {
            number: WorkerStart(random.get(number, {}), idle=int(number < idle))
            for number in range(self._loader.num_workers)
        }
        # These give the workers of all ranks the same seeds.
        is_alike = self._loader.generator is not None or self._ranks.global_batch
        rank = self._ranks.rank if is_alike else 0
        config = WorkerConfig({at_pass: starts}, rank, {0: list(GLOBAL)}, reports_random=True)
        self.reader.configure(config)
        self.reader.worker_random = random

    def _start_reader(self) -> None:
        """Start the loader. Its seed has been drawn already, so it draws that from a copy."""
        source = self._loader.generator or torch.default_generator
        seeds = torch.Generator(source.device)
        set_state(seeds, self._setup.seeding or state_of(source))
        sampler = {loaders.sampler_attribute(self._loader): self._indices}
        self.reader.start(generator=seeds, **sampler)
        self._is_started = True

    def fetch(self) -> Loaded | None:
        is_first = not self._is_started
        if is_first:
            self._start_reader()
        if (loaded := self.reader.fetch()) is None:
            return None
        if is_first:
            self.order.find_generators()
        self._read += 1
        return loaded._replace(size=0) if self._read - 1 in self._fillers else loaded

    # Places.

    def place(self, will_save: bool = False) -> Any:
        reader, dataset = self.reader, self._dataset.note(will_save)
        order = self.order.place(will_save)
        return order, self._setup, self._read, reader.worker_random, reader.late, dataset

    def state(self, place: Any) -> State:
        order, setup, read, worker_random, late, dataset = place
        return {
            **setup._asdict(),
            "order": self.order.state(order._replace(owned=order.owned | late)),
            "read": read,
            "is_whole": self._divides or self._ranks.size == 1 or setup.offset > 0,
            "global_batch": self._ranks.global_batch,
            "worker_random": worker_random,
            "num_workers": self._loader.num_workers,
            "dataset": self._dataset.capture() if dataset is None else dataset,
        }

    def resized(self, state: State, ranks_before: int) -> tuple[State, int] | None:
        is_whole = self._divides or self._ranks.size == 1
        if not (state["is_whole"] and is_whole) and dealing.undivided(self._loader) is None:
            return None
        state = state | {"seeding": None, "worker_random": {}}
        if state["global_batch"] and self._ranks.global_batch:
            return state, state["read"]
        taken = state["read"] * (1 if state["global_batch"] else ranks_before)
        return state | {"offset": state["offset"] + taken, "read": 0}, 0

    def seek(self, state: State | None, midway: bool) -> None:
        order, reader = self.order, self.reader
        reader.close()
        self._setup, self._read, self._rounds, self._whole = _Setup(), 0, None, None
        self._fillers, self._is_started = frozenset(), False
        if state is None:
            return order.seek_end(None)
        self._setup, self._read = _Setup(*(state[n] for n in _Setup._fields)), state["read"]
        saved = state["order"]
        if midway:
            self._seek_midway(saved)
            order.declared.restore(saved["declared"])
        else:
            order.seek_end(saved)
        self._dataset.restore(state["dataset"])
        reader.late = {n: s for n, s in saved["owned"].items() if n not in order.owned.names}
        is_same = state["num_workers"] == self._loader.num_workers
        # Batch n must reach worker n % num_workers, and a new loader starts with worker 0.
        self._idle = self._read % (self._loader.num_workers or 1) if midway else 0
        self._revive_workers(state["worker_random"] if is_same else {}, self._idle)
        return None

    def _seek_midway(self, saved: State) -> None:
        order, setup = self.order, self._setup
        if setup.offset and dealing.undivided(self._loader) is not None:
            order.seek_end(saved)
            self._whole = list(dealing.undivided(self._loader) or ())
        elif self._is_listed or setup.offset or setup.indices is not None:
            listed: list[Any] = []
            order.seek(saved, listed, verify=setup.indices is None)
            listed.extend(order.rest())
            self._whole = setup.indices or listed
        else:  # Workers have been sent indices whose batches the run has not taken.
            ahead: Any = collections.deque(maxlen=saved["current"]["read"] - self._read)
            order.seek(saved, ahead)
            self._indices.current = itertools.chain(ahead, order.rest())

    def _revive_workers(self, random: dict[int, State], idle: int) -> None:
        last = self.order.current
        if not self._loader.persistent_workers or last is None or last.epoch is None:
            return self._configure_workers(random, idle)
        # Persistent workers keep the dataset as it was when they started, on an empty pass here.
        self._configure_workers(random, idle, at_pass=1)
        dataset, rest, self._indices.current = self._loader.dataset, self._indices.current, iter(())
        with GlobalGenerators().preserved(), self.order.owned.preserved():
            loaders.set_epoch(dataset, self._setup.workers_epoch)
            self._start_reader()
            loaders.set_epoch(dataset, last.epoch)
        self._indices.current, self._is_started = rest, False
        return None

    def resume(self) -> None:
        if not self._is_listed:
            self._length = loaders.length_of(self._loader)
        rest = self._indices.current if self._whole is None else self._share(self._whole)
        self._indices.current, self._whole = itertools.chain([None] * self._idle, rest), None

    def close(self) -> None:
        self.reader.close()
