"""A map-style DataLoader. It resumes by drawing its indices again, and reads no sample twice."""

import collections
import contextlib
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.internals.data_loader import draw_worker_seed
from ppx_hooks._support.rng import GLOBAL, State, set_state, state_of
from ppx_hooks._support.serialization.as_bytes import from_bytes, to_bytes
from ppx_hooks.data import loaders
from ppx_hooks.data.cursor import Cursor, Loaded, Place, PlaceNotFound
from ppx_hooks.data.declared import Declared, adjustable_arguments, parts_with_state, sample_makers
from ppx_hooks.data.passes import Pass, RecordingCursor, Rereading
from ppx_hooks.data.ranks import dealing
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.workers import WorkerConfig, WorkerStart
from ppx_hooks.distributed.topology import Ranks

_TOPIC = "the order of the data"


class Order(RecordingCursor):
    """The passes of a loader's sampler. Their evidence is a checksum of all their indices.

    Attributes:
        is_predictable: Whether the sampler is torch's or a list, whose length can be trusted.
        redrawn: The last indices that `seek` has drawn again, as many as its ``maxlen``.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        sampler, skip = loaders.index_sampler(loader), [loader.dataset]
        self.is_predictable = loaders.is_predictable(sampler)
        own = {} if self.is_predictable else parts_with_state(sampler, skip)
        declared = Declared(own | adjustable_arguments(loader))
        super().__init__(loader, sampler, declared, None if self.is_predictable else skip)
        self.redrawn: collections.deque[Any] = collections.deque(maxlen=0)
        # The last batches, which workers may be loading. A changed state may not give them again.
        self._latest: tuple[Any, ...] = ()
        self._in_flight = loader.num_workers * (loader.prefetch_factor or 0) if own else 0
        self._has_own_state, self._reading_changes_state = bool(own), False
        self._is_midway = self._is_restarted = False  # These describe the latest `seek`.
        self._after_first: State = {}
        self._mismatch: PlaceNotFound | None = None
        self.stop()

    def _start(self) -> None:
        self._iterator = map(Loaded, self.root)

    def _next(self) -> Loaded | None:
        return next(self._iterator, None)

    def stop(self) -> None:
        self._iterator = map(Loaded, ())

    def fetch(self) -> Loaded | None:
        if (loaded := self._fetch(self._next, not self.is_predictable)) is not None:
            self.record.evidence = _with_item(self.record.evidence, loaded.batch)
            if self._in_flight:
                self._latest = (*self._latest, loaded.batch)[-self._in_flight :]
        return loaded

    def rest(self) -> Iterator[Any]:
        """Yield the indices of each batch that is left."""
        return (loaded.batch for loaded in iter(self.fetch, None))

    def was_changed_by_the_run(self) -> bool:
        """Return whether other code has changed the sampler's attributes since its last pass."""
        is_changed = self._watch is not None and self._watch.has_changed_since()
        return is_changed and not loaders.epoch_takers(self.root)  # It may have called set_epoch.

    def seek(self, state: State | None, midway: bool, keep: int | None = 0) -> None:
        self.redrawn = collections.deque(maxlen=keep)
        self._is_midway, self._is_restarted, self._mismatch = midway, False, None
        super().seek(state, midway)
        if state is None:
            return
        self._latest = from_bytes(state["latest"]) if state.get("latest") else ()
        if self._mismatch is not None:
            # A sampler that follows the run's changes at once cannot give its indices again. Its
            # state stands in for that, if `verify` finds that it leads to the right next ones.
            is_changed = self.declared.differing(state["declared"])
            if not is_changed or keep is None or len(self._latest) < keep:
                raise self._mismatch
            self.redrawn.extend(self._latest)
        if self._has_own_state and self.current is not None and midway:
            earlier = self.current.declared, self._after_first
            self._reading_changes_state = any(map(self.declared.differing, earlier))
        self.load(state["declared"])

    def load(self, states: State) -> None:
        """Give the sampler what the run has changed in its state, and keep its place."""
        if not (differing := self.declared.differing(states)):
            return
        skips = self._has_own_state and self.current and self.declared.skip_after_a_load()
        if skips and (self.record.ended or (self._is_midway and self._reading_changes_state)):
            self._restart_from(self.declared, states)
            self._is_restarted = True
        else:
            self.declared.load(differing)

    def verify(self, evidence: int | None) -> None:
        """If `seek` has relied on a state, raise unless the indices since give this `evidence`."""
        is_in_doubt = self._mismatch or (self._is_restarted and evidence is not None)
        if is_in_doubt and evidence != self.record.evidence:
            raise self._other_indices()

    def place(self, will_save: bool) -> Place:
        place, latest = super().place(will_save), self._latest

        def described() -> State:
            with contextlib.suppress(TypeError):  # A dataset's keys may be any objects.
                return place() | {"latest": to_bytes(latest) if latest else None}
            return place()

        return described

    def _read_passes(self, passes: list[Rereading]) -> None:
        if not (self._is_midway and self._has_own_state):
            return super()._read_passes(passes)
        for record, count in passes[:-1]:
            self._read_again(record, count, loads=False)
        try:
            super()._read_passes(passes[-1:])
        except PlaceNotFound as error:
            self._mismatch = error
        return None

    def _compare(self, record: Pass, count: int | None) -> None:
        self.redrawn.clear()
        drawn, evidence = 0, None
        most = record.read if count is None and not record.ended else count
        while drawn != most and (loaded := self._fetch_again(record, drawn)) is not None:
            drawn, evidence = drawn + 1, _with_item(evidence, loaded.batch)
            self.redrawn.append(loaded.batch)
            if drawn == 1 and self._has_own_state:
                self._after_first = self.declared.capture()
        if count is None and record.evidence is None:
            record.read, record.evidence = drawn, evidence
        elif count is None and (drawn, evidence) != (record.read, record.evidence):
            raise self._other_indices()

    def _other_indices(self) -> PlaceNotFound:
        return PlaceNotFound(
            f"{type(loaders.unbatched(self.root)).__name__} gave other indices when its pass was "
            "drawn again",
            "Put the data back, seed what the sampler draws from, or give it state_dict and "
            "load_state_dict for whatever changes in it.",
        )

    def _miss_end(self, error: PlaceNotFound) -> None:
        if not self.declared:  # Otherwise its state is loaded next, and makes up for it.
            super()._miss_end(error)


def _with_item(evidence: int | None, item: Any) -> int:
    return zlib.crc32(ascii(item).encode(), evidence or 0)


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


class IndexedCursor(Cursor):
    """Runs a copy of the loader on indices that an `Order` records as they are drawn.

    One process draws them as the loader asks. Several ranks list the whole pass at its start, and
    a rank with a shorter share fills it up with batches of size 0.

    Args:
        divides: Whether the sampler gives the order of all ranks together.
    """

    reader: Reader
    ends_alike = True

    def __init__(self, loader: DataLoader[Any], ranks: Ranks, divides: bool) -> None:
        self._loader, self._ranks, self._divides = loader, ranks, divides
        self._is_listed = ranks.size > 1 or ranks.global_batch
        self._is_whole = divides or ranks.size == 1
        self.sees_all = self._is_whole or dealing.undivided(loader) is not None
        self._order, self.reader, self._dataset = (
            Order(loader),
            Reader(loader),
            sample_makers(loader),
        )
        self.parts_with_state = self._order.declared, self._dataset
        self._setup, self._read, self._idle = _Setup(), 0, 0
        self._indices: Iterable[Any] | None = None  # Those of a pass that the reader has not begun.
        self._share: dealing.Rounds | None = None
        self._length = loaders.length_of(loader)
        if self._is_listed and not ranks.global_batch:
            own = dealing.rounds_in(loader, ranks.size) if divides else len(loader)
            self._length = max(ranks.exchange("the length of the data", own))

    def length(self) -> int | None:
        return self._length if self._share is None or self._setup.offset else self.guaranteed()

    def guaranteed(self) -> int:
        if self._share is not None:
            return len(self._share.indices)
        return (self._length or 0) if self._order.is_predictable else 0

    # A pass.

    def open(self, epoch: int) -> None:
        order, ranks, is_first = self._order, self._ranks, not self._order.is_used
        if self.is_saved and order.was_changed_by_the_run():
            self.is_saved = False  # It is said once.
            warn_inexact(
                f"the run changes its {type(order.root).__name__}, which has no state_dict",
                "Give the sampler state_dict and load_state_dict.",
            )
        # The model's draws depend on the number of ranks, so they must not move a global order.
        private = ranks.from_main(_TOPIC, order.next_private()) if ranks.global_batch else None
        order.open(epoch, private)
        self._read, self._share = 0, None
        if self.reader.has_workers:
            self._setup = self._setup._replace(offset=0, indices=None)
        else:
            self._setup = _Setup(workers_epoch=epoch)
            self._configure_workers({}, idle=0)
        if self._is_listed:
            self._indices = self._deal(self._list())
            return
        # The length may have changed, but a sampler of one's own may be slow to tell it.
        if order.is_predictable or not is_first or loaders.epoch_takers(order.root):
            self._length = loaders.length_of(self._loader)
        self._indices = self._draw_as_the_loader_would()

    def fetch(self) -> Loaded | None:
        if is_first := self._indices is not None:
            self._start_reader(self._indices)
            self._indices = None
        if (loaded := self.reader.fetch()) is None:
            return None
        if is_first:
            self._order.generators.find()
        self._read += 1
        if self._share is not None and self._read - 1 in self._share.fillers:
            return loaded._replace(size=0)
        is_made_whole = self._ranks.global_batch and self._loader.batch_sampler is None
        return dealing.own_rows(loaded, self._ranks) if is_made_whole else loaded

    def _draw_as_the_loader_would(self) -> Iterator[Any]:
        """Return the order, after the draws that a DataLoader makes when it begins a pass."""
        self._order.start()
        self._draw_worker_seed()
        if self.reader.num_workers and not self.reader.has_workers:
            self._order.start()
        return self._order.rest()

    def _draw_worker_seed(self) -> None:
        if not self.reader.has_workers:
            with self._order.privately():
                seeding = state_of(self._loader.generator or torch.default_generator)
                draw_worker_seed(self._loader)
            self._setup = self._setup._replace(seeding=seeding)

    def _configure_workers(self, random: dict[int, State], idle: int, at_pass: int = 0) -> None:
        starts = {
            number: WorkerStart(random.get(number, {}), idle=int(number < idle))
            for number in range(self._loader.num_workers)
        }
        # Either of these gives the workers of all ranks the same seeds.
        is_alike = self._loader.generator is not None or self._ranks.global_batch
        config = WorkerConfig({at_pass: starts}, {0: list(GLOBAL)})
        self.reader.configure(config, rank=self._ranks.rank if is_alike else 0)
        self.reader.worker_random = random

    def _start_reader(self, indices: Iterable[Any] | None) -> None:
        """Start the loader. Its seed has been drawn already, so it draws that from a copy."""
        source = self._loader.generator or torch.default_generator
        seeds = torch.Generator(source.device)
        set_state(seeds, self._setup.seeding or state_of(source))
        self.reader.start(self._order.generators, indices, generator=seeds)

    # A pass on several ranks.

    def _list(self) -> list[Any]:
        """Draw the whole order now. If it is divided, every rank draws rank 0's."""
        order, ranks, listed = self._order, self._ranks, list[Any]()
        if not self._divides:
            ranks.on_each(_TOPIC, lambda: listed.extend(self._draw_as_the_loader_would()))
            return listed
        if not ranks.global_batch:  # Each rank's workers have a seed of their own.
            self._draw_worker_seed()
        generators = order.generators.all
        common = ranks.from_main(_TOPIC, generators.capture())

        def draw() -> None:
            # Rank 0 spends its random numbers as a single process would.
            with contextlib.nullcontext() if ranks.is_main else generators.preserved():
                generators.restore(common)
                listed.extend(
                    self._draw_as_the_loader_would() if ranks.global_batch else order.rest()
                )

        ranks.on_each(_TOPIC, draw)
        return listed

    def _deal(self, whole: list[Any]) -> list[Any]:
        """Return this rank's indices for the rest of a listed pass."""
        ranks = self._ranks
        if self._divides and len(set(ranks.exchange(_TOPIC, self._order.record.evidence))) > 1:
            whole = ranks.from_main(_TOPIC, whole)  # The sampler has no seed.
            self._setup = self._setup._replace(indices=whole)
        self._share = dealing.share_of(
            self._loader, whole, self._setup.offset, ranks, self._divides
        )
        return self._share.indices[self._read :]

    # Places.

    def place(self, will_save: bool) -> Place:
        order, dataset = self._order.place(will_save), self._dataset.note(will_save)
        setup, read, worker_random = self._setup, self._read, self.reader.worker_random
        return lambda: {
            **setup._asdict(),
            "order": order(),
            "read": read,
            "is_whole": self._is_whole or setup.offset > 0,
            "global_batch": self._ranks.global_batch,
            "worker_random": worker_random,
            "num_workers": self._loader.num_workers,
            "dataset": dataset(),
        }

    def present(self, will_save: bool, is_ahead: bool) -> Place:
        if not is_ahead:  # The place has it all.
            return dict
        order, dataset = self._order.declared.note(will_save), self._dataset.note(will_save)
        evidence = self._order.record.evidence
        return lambda: {"order": order(), "dataset": dataset(), "evidence": evidence}

    def catch_up(self, present: State) -> None:
        self._order.verify(present.get("evidence"))
        if present:
            self._order.load(present["order"])
            self._dataset.restore(present["dataset"])

    def resized(self, state: State, ranks_before: int) -> tuple[State, int] | None:
        if not (state["is_whole"] and self._is_whole) and dealing.undivided(self._loader) is None:
            return None
        state = state | {"seeding": None, "worker_random": {}}
        if state["global_batch"] and self._ranks.global_batch:
            return state, state["read"]
        taken = state["read"] * (1 if state["global_batch"] else ranks_before)
        return state | {"offset": state["offset"] + taken, "read": 0}, 0

    def seek(self, state: State | None, midway: bool) -> None:
        self.reader.close()
        self._setup, self._read, self._share = _Setup(), 0, None
        if state is None:
            return self._order.seek(None, midway)
        self._setup, self._read = _Setup(*(state[n] for n in _Setup._fields)), state["read"]
        if midway:
            self._indices = self._draw_again(state["order"])
        else:
            self._order.seek(state["order"], midway)
        self._dataset.restore(state["dataset"])
        workers = self._loader.num_workers
        # Batch n must reach worker n % num_workers, and a new loader starts with worker 0.
        self._idle = self._read % (workers or 1) if midway else 0
        self._revive_workers(state["worker_random"] if state["num_workers"] == workers else {})
        return None

    def _draw_again(self, saved: State) -> Iterable[Any]:
        """Return the rest of a saved pass, or as a list all of it if it has yet to be dealt."""
        order, setup = self._order, self._setup
        is_undivided = setup.offset and dealing.undivided(self._loader) is not None
        if is_undivided or setup.indices is not None:
            order.seek(saved, midway=False)
            return setup.indices or list(dealing.undivided(self._loader) or ())
        if self._is_listed or setup.offset:
            order.seek(saved, midway=True, keep=None)
            return [*order.redrawn, *order.rest()]
        # Workers have been sent indices whose batches the run has not taken.
        order.seek(saved, midway=True, keep=saved["current"]["read"] - self._read)
        return itertools.chain(order.redrawn, order.rest())

    def _revive_workers(self, random: dict[int, State]) -> None:
        last, dataset = self._order.current, self._loader.dataset
        if not self._loader.persistent_workers or last is None or last.epoch is None:
            return self._configure_workers(random, self._idle)
        # Persistent workers keep the dataset as it was when they started, on an empty pass here.
        self._configure_workers(random, self._idle, at_pass=1)
        with self._order.generators.all.preserved():
            loaders.set_epoch(dataset, self._setup.workers_epoch)
            self._start_reader(())
            loaders.set_epoch(dataset, last.epoch)
        return None

    def resume(self) -> None:
        if not self._is_listed:
            self._length = loaders.length_of(self._loader)
        rest = self._deal(self._indices) if isinstance(self._indices, list) else self._indices
        self._indices = itertools.chain([None] * self._idle, rest or ())

    def close(self) -> None:
        self.reader.close()
