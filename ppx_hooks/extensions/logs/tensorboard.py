"""TensorBoard: a run's rows, hyperparameters and histograms as event files."""

import os
from collections.abc import Iterable
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.config import Config, as_config, flattened
from ppx_hooks.extensions.base import extensions_of
from ppx_hooks.extensions.logs.rows import Row, RowWriter
from ppx_hooks.extensions.safeguards import add_record
from ppx_hooks.extensions.tensors import KINDS, choices, whole_tensors
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Location, PathOrUrl

_LAST_BUCKET = 1e19


class TensorBoard(RowWriter):
    """Writes a row of means each time its trigger fires, with the iteration as the step.

    A resumed run cuts the files back to its checkpoint, so each step appears once.

    Args:
        log_dir: The folder of the event files. By default, ``<out_dir>/tensorboard``.
        keys: The keys to write. By default, all.
        hparams: Settings for the HParams tab, on top of the run's `config`.
        histograms: "weights", "gradients", or True for both. Each firing adds one a parameter.
        ranks: The ranks that write, each to ``<log_dir>/rank_<n>``. By default rank 0 writes,
            to `log_dir` itself.

    Attributes:
        writer: A tensorboardX ``SummaryWriter`` on the same files, for images and the like. The
            step defaults to the iteration. On a rank that does not write, it drops what it gets.
    """

    same_on_all_ranks = True

    def __init__(
        self,
        log_dir: PathOrUrl | None = None,
        *,
        keys: str | Iterable[str] | None = None,
        hparams: Any = None,
        histograms: bool | str | Iterable[str] = False,
        ranks: int | Iterable[int] | None = None,
    ) -> None:
        from ppx_hooks.extensions.logs.event_file import BoardWriter, EventFile  # Slow to import.

        super().__init__(keys)
        if not isinstance(log_dir, str | os.PathLike | Location | None):
            raise TypeError(f"log_dir must be a folder, not {log_dir!r}. Keys go in keys=.")
        self._log_dir = None if log_dir is None else storage.output(log_dir)
        self._hparams = flattened(as_config(hparams, "hparams"))
        if isinstance(histograms, bool):
            histograms = KINDS if histograms else ()
        self._histograms = choices("histograms", histograms, KINDS)
        self.reads_update, self.reads_outputs = "gradients" in self._histograms, False
        self._ranks = None
        if ranks is not None:
            listed = ranks if isinstance(ranks, Iterable) else [ranks]
            self._ranks = [arguments.whole("A rank", rank, least=0) for rank in listed]
        self._file = EventFile()
        self._saved: dict[str, Any] = {"rank": 0, "place": None}
        self._is_open = False  # Whether the files are further on than `_saved`.
        self.writer: Any = BoardWriter(self._file)

    def _folder(self, manager: ExtensionsManager) -> Location:
        return self._log_dir or storage.location("tensorboard", manager.out_dir)

    def writes(self, manager: ExtensionsManager) -> bool:
        return manager.ranks.rank in ([0] if self._ranks is None else self._ranks)

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        super().after_hook_is_attached(manager)
        add_record(manager)

    def initialize(self, manager: ExtensionsManager) -> None:
        super().initialize(manager)
        self._rank, size, folder = manager.ranks.rank, manager.ranks.size, self._folder(manager)
        # The script may run on fewer ranks than it lists, but one of them must write.
        if self._ranks is not None and not any(rank < size for rank in self._ranks):
            raise ValueError(f"ranks is {self._ranks}, but this run's ranks are 0 to {size - 1}.")
        for other in extensions_of(manager, TensorBoard):
            if other is not self and other._folder(manager).resolve() == folder.resolve():
                raise ValueError(f"Two TensorBoards would write to {folder}. Give a log_dir.")
        if not self.writes(manager):
            self._file.mute(manager, folder)

    def open(self, manager: ExtensionsManager) -> None:
        manager.claim_out_dir()
        self._open(manager, keep_later=not manager.resumed_in_place)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        if self.writes(manager) and not self._is_open:
            self._open(manager, keep_later=True)

    def _open(self, manager: ExtensionsManager, keep_later: bool) -> None:
        folder = self._folder(manager) / ("" if self._ranks is None else f"rank_{self._rank}")
        # On another number of ranks, each rank is given rank 0's state.
        place = self._saved["place"] if self._saved["rank"] == self._rank else None
        self._is_continued = self._file.open(manager, folder, place, keep_later)
        self._is_open = True

    def write_config(self, manager: ExtensionsManager, config: Config) -> None:
        from tensorboardX.summary import hparams

        # The HParams tab shows one set of values for a run.
        if not self._is_continued and (settings := flattened(config) | self._hparams):
            known = {key: _as_hparam(value) for key, value in settings.items()}
            # With no list of metrics, the tab offers every scalar of the run.
            _, session, _ = hparams(known, {})
            self._file.add_summary(session, 0)

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        # add_scalar would make one tag of "a b" and "a:b".
        kept = [key for key in row if key != "iteration" and (not self.keys or key in self.keys)]
        values = [Summary.Value(tag=key, simple_value=row[key]) for key in kept]
        self._file.add_summary(Summary(value=values), int(row["iteration"]))

    def __call__(self, manager: ExtensionsManager) -> None:
        super().__call__(manager)
        for kind in self._histograms:
            for stem, name, tensor in whole_tensors(manager, kind):
                if self.writes(manager) and (finite := tensor[tensor.isfinite()]).numel():
                    values = finite.clamp(-_LAST_BUCKET, _LAST_BUCKET).cpu().numpy()
                    self.writer.add_histogram(f"{stem}/{name}", values)

    def sync_files(self) -> None:
        """Store the events. A checkpoint's writer calls this first."""
        self._file.sync()

    def finalize(self, manager: ExtensionsManager) -> None:
        self._file.close()

    def state_dict(self) -> dict[str, Any]:
        if not self._is_open or self._file.place is None:
            return self._saved
        return {"rank": self._rank, "place": dict(self._file.place)}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._saved, self._is_open = to_load, False


def _as_hparam(value: Any) -> Any:
    """Turn into text what a double cannot hold, such as a long seed. The tab has no integers."""
    fits = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
    return value if fits else str(value)
