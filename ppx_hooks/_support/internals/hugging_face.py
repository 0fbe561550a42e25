"""The private parts of Hugging Face's streams."""

import sys
from collections.abc import Iterable
from typing import Any


def forget_loaded_states(parts: Iterable[Any]) -> None:
    """Have the streams among `parts` begin their next pass from the top.

    After ``load_state_dict``, such a stream begins every pass of that epoch at the loaded place.
    """
    library = sys.modules.get("datasets")
    for part in parts if library else ():
        if isinstance(part, getattr(library, "IterableDataset", ())):
            vars(part)["_starting_state_dict"] = None
