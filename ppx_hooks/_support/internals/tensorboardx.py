"""The private parts of tensorboardX that let its writer use another file."""

from typing import Any

from tensorboardX import SummaryWriter


class RedirectedWriter(SummaryWriter):  # type: ignore[misc]
    """A `SummaryWriter` whose events go to `file`.

    tensorboardX has no argument for that. Every one of its methods asks ``_get_file_writer``, which
    would create a folder and a thread with a queue that loses events in a crash.
    """

    all_writers: Any

    def __init__(self, file: Any) -> None:
        self._file = file
        super().__init__(logdir=".")

    def _get_file_writer(self) -> Any:
        self.file_writer, self.all_writers = self._file, self.all_writers or {"": self._file}
        return self._file
