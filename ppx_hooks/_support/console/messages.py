"""Messages for the person who runs the script."""

import sys
import warnings

from tqdm import tqdm

from ppx_hooks._support.console.secrets import masked


class InexactResumeWarning(UserWarning):
    """A resumed run may differ from one that was never stopped."""


def say(text: str) -> None:
    """Print a line on standard error, above any progress bar. Schedulers keep it in a file."""
    tqdm.write(f"ppx_hooks: {printable(masked(text))}", file=sys.stderr)


def warn_inexact(cause: str, cure: str) -> None:
    """Tell the user that exact resume is out of reach, why, and what would restore it."""
    message = f"This run may not resume exactly: {cause}. {cure}"
    warnings.warn(message, InexactResumeWarning, stacklevel=2)


def printable(text: object) -> str:
    """Escape control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
