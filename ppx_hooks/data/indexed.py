"""A map-style DataLoader, resumed without reading the samples that are skipped."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ppx_hooks._support.internals.data_loader import draw_worker_seed
from ppx_hooks._support.rng import GlobalGenerators, State, owned_generators
from ppx_hooks.data import attributes, dealing, format_1
from ppx_hooks.data.declared import sample_makers
from ppx_hooks.data.loaders import sampler_attribute, set_epoch
from ppx_hooks.data.order import Order
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.sources import END, Source
from ppx_hooks.data.workers import Briefing
from ppx_hooks.distributed.topology import Ranks


class _Pass(NamedTuple):
    """What stays fixed during a pass.

    Attributes:
        offset: If the pass began on another number of ranks, the batches that those took.
        indices: The whole order, if the sampler cannot be made to draw it again.
        seeding: The random state from which the loader drew its workers' seed.
        workers_epoch: The epoch in which persistent workers got their copy of the dataset.
    """

    offset: int = 0
    indices: list[Any] | None = None
    seeding: State | None = None
    workers_epoch: int = 0


class IndexedSource(Source):
    """Runs a copy of the loader on indices that are recorded as they are drawn.

    One process draws them as the loader asks. Several ranks list the whole pass at its start, and
    a rank with a shorter share fills it up with batches of size 0.

    Attributes:
        divide: Whether the sampler gives the order of all ranks together.
    """

    kind = "indexed"

    def __init__(self, loader: DataLoader[Any], ranks: Ranks, divide: bool) -> None:
        super().__init__(loader)
        self._ranks, self.divide = ranks, divide
        self._order, self._reader = Order(loader), Reader(loader)
        self.reader, self.copies = self._reader, self._order.copies
        self._pass, self._read = _Pass(), 0
        self._prepared: Iterator[Any] | None = None
        self._rounds: int | None = None
        self._real: int | None = None
        self._length = super().length()
        if ranks.size > 1:
            own = dealing.rounds_in(loader, ranks.size) if divide else len(loader)
            self._length = max(ranks.exchange("the length of the data", own))
        self._whole: list[Any] | None = None
        self._rest: Iterator[Any] = iter(())
        self._worker_random: dict[int, State] = {}
        self._dataset = sample_makers(loader)
        self._has_collated = False
        self._drop_new_generators = attributes.NewGenerators(loader.dataset, loader.collate_fn)

    def length(self) -> int | None:
        if self._ranks.size == 1:
            return super().length()
        return self._length if self._rounds is None or self._pass.offset else self._rounds

    def guaranteed(self) -> int:
        if self._rounds is not None:
            return self._rounds
        return (super().length() or 0) if self._order.is_predictable else 0

    def sees_all(self) -> bool:
        return self.divide or self._ranks.size == 1 or dealing.undivided(self.loader) is not None

    # A pass.

    def open(self, epoch: int) -> Iterator[Any]:
        order, reader = self._order, self._reader
        if order.has_memory and order.was_changed_outside():
            self.caution = (
                f"the run changes its {type(order.root).__name__}, which has no state_dict",
                "Give the sampler state_dict and load_state_dict.",
            )
        order.begin(epoch)
        self._read, self._rounds, self._real, self._prepared = 0, None, None, None
        if reader.is_started:
            self._pass = self._pass._replace(offset=0, indices=None)
        else:
            self._pass = _Pass(workers_epoch=epoch)
            self._restart({}, skips=0)
        is_unseeded = self.fingerprint is not None and not self.fingerprint["repeatable"]
        if self._ranks.size > 1 or (is_unseeded and self.length() is not None):
            self._prepared = self._share(self._list(), keep=is_unseeded)
        return self._batches()

    def indices(self) -> Iterator[Any]:
        """Stand in for the loader's sampler. The workers' seed is drawn right after this."""
        if self._prepared is not None:
            if not self._reader.is_started:
                self._all_generators().restore(self._pass.seeding or {})
            return self._prepared
        indices = self._order.open()
        if self._pass.seeding is None and self._reader.num_workers:
            self._pass = self._pass._replace(seeding=self._all_generators().snapshot())
        return self._drawn(indices)

    def _drawn(self, indices: Iterator[Any]) -> Iterator[Any]:
        fetch = self._order.fetch
        while (index := fetch(indices)) is not END:
            yield index

    def _all_generators(self) -> GlobalGenerators:
        return GlobalGenerators(owned_generators(self.loader, "loader"))

    def _restart(self, worker_random: dict[int, State], skips: int, at_pass: int = 0) -> None:
        # A generator that the script has seeded gives the workers of all ranks the same seeds.
        rank = self._ranks.rank if self.loader.generator is not None else 0
        briefing = Briefing(report_random=True, random={0: worker_random}, rank=rank)
        briefing.skips = {at_pass: skips}
        self._reader.restart(briefing, None, **{sampler_attribute(self.loader): _Indices(self)})
        self._reader.worker_random = worker_random

    def _start(self) -> Iterator[Any]:
        # Prepared indices have been drawn already, and so has the workers' seed.
        is_prepared = self._prepared is not None
        with self._all_generators().preserved() if is_prepared else contextlib.nullcontext():
            return self._reader.start()

    def _batches(self, batches: Iterator[Any] | None = None) -> Iterator[Any]:
        while True:
            self.fetching = True
            try:
                if batches is None:
                    batches = self._start()
                batch = next(batches, END)
            finally:
                self.fetching = False
            if batch is END:
                return
            if not self._has_collated:
                self._has_collated = True
                self._order.find_generators()
            is_filler = self._real is not None and self._read >= self._real
            self._read, self.size = self._read + 1, 0 if is_filler else self._reader.size
            yield batch

    def _list(self) -> list[Any]:
        """Draw the whole order now, with the draws in the order that the loader would make them."""
        order, generators = self._order, self._all_generators()
        listed: list[Any] = []

        def draw_seed() -> None:
            if not self._reader.is_started:
                self._pass = self._pass._replace(seeding=generators.snapshot())
                draw_worker_seed(self.loader)

        def draw_own() -> None:
            indices = order.open()
            draw_seed()
            if self._reader.num_workers and not self._reader.is_started:
                indices = order.open()
            listed.extend(self._drawn(indices))

        def draw_common() -> None:
            # Rank 0 spends its random numbers as a single process would.
            with contextlib.nullcontext() if self._ranks.is_main else generators.preserved():
                generators.restore(common)
                listed.extend(self._drawn(order.open()))

        if self.divide:
            draw_seed()
            common = self._ranks.from_main("the order of the data", generators.snapshot())
        self._ranks.on_each(
            "drawing the order of the data", draw_common if self.divide else draw_own
        )
        return listed

    def _share(self, whole: list[Any], keep: bool) -> Iterator[Any]:
        """Return this rank's indices for the rest of a listed pass, with its fillers."""
        ranks, offset = self._ranks, self._pass.offset
        if self.divide and len(set(ranks.exchange("the order", self._order.evidence))) > 1:
            whole, keep = ranks.from_main("the order of the data", whole), True
        if keep:
            self._pass = self._pass._replace(indices=whole)
        if self.divide or offset:
            own = dealing.deal(self.loader, whole[offset:], ranks.rank, ranks.size, not offset)
        else:
            own = dealing.without_padding(self.loader, whole) if ranks.size > 1 else whole
        lengths = ranks.exchange("the length of the pass", (len(own), len(whole)))
        self._real, self._rounds = len(own), max(length for length, _ in lengths)
        if self._rounds and not all(drawn for _, drawn in lengths):
            raise ValueError("The training data has too few batches to give one to every rank.")
        return iter((own + (own or whole)[:1] * (self._rounds - len(own)))[self._read :])

    # Places.

    def place(self, position: int, will_save: bool = False) -> Any:
        dataset = self._dataset.note(will_save) if self._dataset.parts else None
        return (
            self._order.place(will_save),
            self._pass,
            self._read,
            self._reader.worker_random,
            dataset,
        )

    def state(self, place: Any, next_batch: Any = END) -> State:
        order, fixed, read, worker_random, dataset = place
        return fixed._asdict() | {  # type: ignore[no-any-return]
            "order": self._order.state(order),
            "read": read,
            "dealt": self.divide or fixed.offset > 0,
            "worker_random": worker_random,
            "num_workers": self.loader.num_workers,
            "dataset": self._dataset.capture() if dataset is None else dataset,
        }

    def resized(self, state: State, before: int) -> tuple[State, int] | None:
        was_whole = state["dealt"] or before == 1
        is_whole = self.divide or self._ranks.size == 1
        if not (was_whole and is_whole) and dealing.undivided(self.loader) is None:
            return None
        offset = state["offset"] + state["read"] * before
        return state | {"offset": offset, "read": 0, "seeding": None, "worker_random": {}}, 0

    def seek(self, state: State | None, midway: bool) -> None:
        order = self._order
        self._reader.close()
        self._pass, self._read, self._rounds, self._real = _Pass(), 0, None, None
        if state is None:
            order.reset()
            return
        self._pass = _Pass(*(state[name] for name in _Pass._fields))
        self._read, saved = state["read"], state["order"]
        self._worker_random, self._whole = state["worker_random"], None
        if state["num_workers"] != self.loader.num_workers:
            self._worker_random = {}
        owned = saved["owned"]
        if saved["tape"] is None and self._has_collated:
            self._drop_new_generators()
            self._has_collated = False
        if not midway:
            order.seek_end(saved)
        elif self._pass.offset and (whole := self._undivided(saved)) is not None:
            self._whole = whole
        elif self._ranks.size > 1 or self._pass.offset or self._pass.indices is not None:
            owned = self._seek_listed(saved)
        else:
            ahead: collections.deque[Any] = collections.deque(maxlen=saved["read"] - self._read)
            rest = order.seek(saved, ahead)
            self._rest = itertools.chain(ahead, () if saved["ended"] else self._drawn(rest))
        order.declared.restore(saved["declared"])
        if "attributes" in state:
            format_1.restore_attributes(self.loader, state["attributes"])
        self._dataset.restore(state["dataset"])
        order.restore_generators(owned)
        if not midway and self.loader.persistent_workers and saved["tape"] is not None:
            self._revive_workers(skips=0)

    def _undivided(self, saved: State) -> list[Any] | None:
        if dealing.undivided(self.loader) is None:
            return None
        self._order.reset()
        self._order.begin(saved["tape"]["epoch"])
        return list(dealing.undivided(self.loader) or ())

    def _seek_listed(self, saved: State) -> State:
        """List the saved pass. Return the states of the loader's generators at the saved place."""
        order = self._order
        listed: list[Any] = []
        rest = order.seek(saved, listed, verify=self._pass.indices is None)
        before = order.owned.snapshot()
        listed.extend(() if order.ended else self._drawn(rest))
        self._whole = self._pass.indices or listed
        if not saved["read"]:
            return saved["owned"]  # type: ignore[no-any-return]
        after = order.owned.snapshot()
        drawn = {n for n, state in after.items() if type(state) is bytes and state != before[n]}
        return {name: state for name, state in saved["owned"].items() if name not in drawn}

    def rest_of_pass(self) -> Iterator[Any]:
        whole = self._whole
        indices = self._rest if whole is None else self._share(whole, keep=False)
        # Batch n must reach worker n % num_workers, and a new loader starts with worker 0. So each
        # worker before that one gets a request that it answers with nothing.
        skips = self._read % (self.loader.num_workers or 1)
        self._revive_workers(skips)
        self._prepared = itertools.chain([None] * skips, indices)
        return self._batches(self._start())

    def _revive_workers(self, skips: int) -> None:
        is_persistent = self.loader.persistent_workers
        self._restart(self._worker_random, skips, at_pass=is_persistent)
        if is_persistent:
            assert self._order.tape is not None
            # They keep the dataset as it was when they started, so they start on an empty pass.
            self._prepared = iter(())
            with self._all_generators().preserved():
                set_epoch(self.loader.dataset, self._pass.workers_epoch)
                self._start()
                set_epoch(self.loader.dataset, self._order.tape.epoch)

    def close(self) -> None:
        self._reader.close()


class _Indices:
    """Gives a source's indices to its copy of the loader."""

    def __init__(self, source: IndexedSource) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return self._source.indices()
