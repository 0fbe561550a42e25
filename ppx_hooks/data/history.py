"""What evaluations leave behind in their data, so that a resume or a roll-back finds it again.

Most validation data starts every pass alike, and then only its generators are saved. A pass that
changes its stream or its sampler is recorded as a training pass is, and replayed.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, Sampler

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.rng import Generators, GlobalGenerators, State, owned_generators
from ppx_hooks.data import attributes, digests, loaders
from ppx_hooks.data.declared import Declared, sample_makers
from ppx_hooks.data.failures import Tolerance
from ppx_hooks.data.fingerprints import Fingerprint
from ppx_hooks.data.replay import Replayer
from ppx_hooks.data.sources import END, PlaceNotFound

#: Gives a loader's batches up to a limit, each with its size.
Read = Callable[[int | None, Tolerance | None], Iterator[Any]]

_CURE = "Have the validation data give the same batches each time that it is read."


class _Passes(Replayer):
    """The passes that have changed `root`, which is a loader or its sampler.

    Attributes:
        latest: The place after the last of them, or None if there has been none.
    """

    def __init__(self, loader: Any, root: Any, read: Read, fingerprint: Fingerprint) -> None:
        super().__init__(loader, root, [loader.dataset] if loaders.is_map_style(loader) else [])
        self._read_items, self._fingerprint = read, fingerprint
        self.latest: State | None = None
        self._limit: int | None = None
        self._tolerance: Tolerance | None = None
        self._is_open = self._can_go_back = False
        self._left: tuple[State, int] | None = None
        self._wanted: State = {}

    def is_read_by(self, other: Any) -> bool:
        """Return whether another loader iterates over `root`, or over a part of it."""
        theirs = {id(part) for _, part in attributes.parts_of(other)}
        own = (part for _, part in attributes.parts_of(self.root, self._skip))
        iterated = [part for part in own if isinstance(part, IterableDataset | Sampler)]
        return not theirs.isdisjoint(map(id, [self.root, loaders.unbatched(self.root), *iterated]))

    def new_undo(self) -> attributes.Undo:
        """Return what puts `root` back as it is now."""
        return attributes.Undo(self.root, self._skip)

    def record(self, limit: int | None, tolerance: Tolerance | None) -> Iterator[Any]:
        """Make a pass."""
        if self._is_open:  # A listener of the evaluation reads the same data.
            yield from self._read_items(limit, tolerance)
            return
        epochs = self._look_for_changes()
        self.begin(0)
        tape = self.tape
        assert tape is not None
        tape.carries = False
        tape.workers = {"limit": limit, "forgives": tolerance is not None, "epochs": epochs}
        self._limit, self._tolerance, self._is_open = limit, tolerance, True
        try:
            self._iterator = self.open()
            while (item := self.fetch(self._iterator)) is not END:
                yield item
        finally:
            if self.tape is tape:
                self.end_pass()

    def end_pass(self) -> None:
        """End the open pass, if there is one, and forget it unless it has changed anything."""
        tape = self.tape
        if not self._is_open or tape is None:
            return
        self._is_open = False
        self._hand_over()
        if not self.ended:
            tape.workers["limit"] = self.read
            self._finish(tape)
        tape.carries = tape.hidden or tape.tail != self._at_begin
        if tape.carries or not self.declared.are_in(tape.declared):
            tape.carries = True
            self.latest = self.state(self.place(will_save=True))
        self._stand_at(self.latest)

    def _stand_at(self, place: State | None) -> None:
        self.latest, self._earlier, self.tape = place, (), None
        if place is not None:
            self.adopt(place)
            self._left = self._outside_view()

    def _outside_view(self) -> tuple[State, int]:
        return loaders.epochs_of(self.loader), attributes.checksum(self.root, self._skip)

    def _look_for_changes(self) -> State:
        """Note what would keep the object from going back. Return the epochs that it was told."""
        if self._undo is None:
            self._can_go_back = not attributes.one_shots(self.root, self._skip)
        if self.latest is None or self._left is None:
            return loaders.epochs_of(self.loader)
        epochs, checksum = self._outside_view()
        # Going back would also take back what the script has changed, such as a repair.
        self._can_go_back &= epochs != self._left[0] or checksum == self._left[1]
        return epochs

    def go_to(self, place: State | None) -> None:
        """Bring the object to where it stood after other passes, or say that it cannot be."""
        self.end_pass()
        if _summary(place) == _summary(self.latest):
            self.latest = place
            return
        self._look_for_changes()
        if self.latest is not None and not self._can_go_back:
            if place is None or not self._has_items_of(place, self.latest["evidence"]):
                warn_inexact("the validation data has moved on, and cannot go back", _CURE)
            return
        self.reset()
        if place is not None:
            self._wanted = place
            with GlobalGenerators().preserved(), contextlib.suppress(PlaceNotFound):
                self.seek(place, collections.deque(maxlen=0))
            self._hand_over()
            if not self._has_items_of(place, self.evidence):
                warn_inexact("the validation data gave other batches in a replay", _CURE)
        self._stand_at(place)

    def _has_items_of(self, place: State, evidence: Any) -> bool:
        old, new = place["evidence"] or (), evidence or ()
        if not self._fingerprint["repeatable"]:
            return True
        if self._fingerprint["noisy"] and self.root is self.loader:
            return len(old) == len(new) and digests.same_items(old, new)
        return len(old) == len(new) and not digests.differing_fields(old, new)

    def _agrees(self, saved: Any) -> bool:
        wanted = self._wanted
        is_there = self.declared.are_in(wanted["declared"])
        return is_there and self._has_items_of(wanted, self.evidence)

    def _ways(self, saved: State) -> list[str]:
        # Hugging Face's streams take a loaded state for the start of every later pass. So one is
        # loaded only if the pass does not lead to the saved state without it.
        return sorted(super()._ways(saved), key=lambda way: way != "none")

    def _is_in_pass(self, saved: State) -> bool:
        return False

    def _has_moved(self) -> bool:
        return self.tape is not None

    def _prepare(self, tapes: list[State], number: int, target: State) -> None:
        setup = tapes[number]["workers"]
        self._limit = setup["limit"]
        self._tolerance = Tolerance((Exception,)) if setup["forgives"] else None

    def _tell(self, epoch: int, saved: State | None) -> None:
        if saved is not None:
            loaders.restore_epochs(self.loader, saved["workers"]["epochs"])

    def _iterate(self) -> Iterator[Any]:
        return self._read_items(self._limit, self._tolerance)

    def _observe(self, item: Any) -> None:
        super()._observe(item[0] if self.root is self.loader else item)  # A batch has its size.


def _summary(place: State | None) -> Any:
    return place and (len(place["earlier"]), place["tape"]["tail"], list(place["evidence"] or ()))


class History:
    """The state of a run's validation loader. Nothing in it needs the other ranks.

    Args:
        read: Gives the loader's batches.
        fingerprint: That of the data, which tells how far a replay may differ.
        trained: The training loader. A stream or a sampler that it reads too is not recorded, but
            put back after each evaluation, since a replay of the training knows of none.

    Attributes:
        owner: The run.
        has_batches, has_indices: Whether the loader's batches, or the items of its sampler, must
            be taken from `items`.
    """

    def __init__(
        self, loader: Any, read: Read, fingerprint: Fingerprint, owner: object, trained: Any
    ) -> None:
        self._loader, self.owner = loader, owner
        self._is_map_style = loaders.is_map_style(loader)
        self._dataset = sample_makers(loader) if self._is_map_style else Declared()
        self._passes: _Passes | None = None
        self.has_batches = self.has_indices = False
        if loaders.is_indexed(loader):
            sampler = loaders.index_sampler(loader)
            self.has_indices = not loaders.is_predictable(sampler)
            if self.has_indices:
                self._passes = _Passes(
                    loader, sampler, lambda limit, _: itertools.islice(sampler, limit), fingerprint
                )
        elif self._is_map_style or not (loaders.is_data_loader(loader) and loader.num_workers):
            self.has_batches, self._passes = True, _Passes(loader, loader, read, fingerprint)
        self._new_undo: Callable[[], attributes.Undo] | None = None
        if self._passes is not None and self._passes.is_read_by(trained):
            self._new_undo, self._passes = self._passes.new_undo, None
            self.has_batches = self.has_indices = False
        self._mark: State | None = None
        self._is_within = False
        self._may_make_generators = self._is_map_style and not loader.num_workers

    def items(self, limit: int | None, tolerance: Tolerance | None = None) -> Iterator[Any]:
        """Make a recorded pass over the loader or its sampler."""
        assert self._passes is not None
        return self._passes.record(limit, tolerance)

    def _place(self) -> State:
        return {
            "passes": self._passes and self._passes.latest,
            "dataset": self._dataset.capture() if self._dataset else {},
        }

    def _go_to(self, place: State) -> None:
        if self._passes is not None:
            self._passes.go_to(place["passes"])
        self._dataset.restore(place["dataset"])

    @contextlib.contextmanager
    def evaluation(self) -> Iterator[None]:
        """Run an evaluation in the block. If that raises, it counts as not made."""
        if self._is_within:
            yield
            return
        if self._mark is not None:  # This waits until now, so that a signal is answered at once.
            with Generators(owned_generators(self._loader)).preserved():
                self._go_to(self._mark)
        self._mark, self._is_within = self._place(), True
        undo = None
        if self._may_make_generators:
            collate = None if self.has_batches else self._loader.collate_fn  # Or it is replayed.
            undo = attributes.NewGenerators(self._loader.dataset, collate)
        put_back = self._new_undo and self._new_undo()
        try:
            yield
            self._mark = None
        finally:
            self._is_within = False
            if put_back is not None:
                put_back()
            if self._passes is not None:
                self._passes.end_pass()
            self._may_make_generators = undo is not None and undo()

    def close(self) -> None:
        """End the workers that the evaluations have left inside the loader."""
        if not self._is_map_style and not attributes.one_shots(self._loader):
            loaders.end_hidden_workers(self._loader)

    def state_dict(self) -> State:
        """Return the state between two evaluations."""
        generators = Generators(owned_generators(self._loader)).capture()
        own = {"generators": generators, "epochs": loaders.epochs_of(self._loader)}
        return (self._mark or self._place()) | own

    def load_state_dict(self, state: State) -> None:
        """Go to what `state_dict` gave."""
        self._mark = None
        self._go_to(state)
        loaders.restore_epochs(self._loader, state["epochs"])
        Generators(owned_generators(self._loader)).restore(state["generators"])
