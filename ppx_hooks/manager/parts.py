"""The parts of a run that hold its state."""

from dataclasses import dataclass, field
from typing import Any

from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager.components import Components
from ppx_hooks.manager.cuts import Cuts
from ppx_hooks.manager.folder import RunFolder
from ppx_hooks.manager.interruption import Interruption
from ppx_hooks.manager.limits import Limits
from ppx_hooks.manager.progress import Progress
from ppx_hooks.manager.registry import Registry
from ppx_hooks.manager.totals import Totals
from ppx_hooks.manager.training_data import TrainingData
from ppx_hooks.manager.update import Update
from ppx_hooks.reporting.reports import Reports


@dataclass(eq=False)
class Parts:
    """What the loop, the lifecycle and the snapshot work on.

    Attributes:
        manager: What triggers and extensions are given.
        own_step: Whether the script's code makes the updates, and so may do anything in them.
    """

    manager: Any
    components: Components
    limits: Limits
    data: TrainingData
    folder: RunFolder
    registry: Registry
    reports: Reports
    config: dict[str, Any]
    progress: Progress = field(default_factory=Progress)
    update: Update = field(default_factory=Update)
    cuts: Cuts = field(default_factory=Cuts)
    interruption: Interruption = field(default_factory=Interruption)
    ranks: Ranks = field(default_factory=Ranks)
    own_step: bool = True

    def __post_init__(self) -> None:
        self.totals = Totals(lambda: self.ranks.data, self.progress, self.limits.amounts)
