"""File names made from users' text."""

import hashlib
import re
import urllib.parse

LONGEST_NAME = 255  # In bytes, on the common file systems.


def file_name(text: str, longest: int = LONGEST_NAME) -> str:
    """Turn any text into one harmless part of a path: ``val/loss`` gives ``val_loss``.

    Text that would take more than `longest` bytes keeps its start, followed by its hash.
    """
    quoted = urllib.parse.quote(text.replace("/", "_"), safe="", errors="surrogatepass")
    quoted = "%2E" + quoted[1:] if quoted.startswith(".") else quoted
    if len(quoted) <= longest:
        return quoted
    start = re.sub(r"\W", "_", text[:32])
    return f"{start}-{short_hash(text)}"


def short_hash(text: str) -> str:
    """Return 16 hexadecimal digits that stand for `text` without revealing it."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def with_ending(name: str, ending: str) -> str:
    """Append `ending` to a name, and shorten the name if the result would be too long."""
    room = LONGEST_NAME - len(ending)
    if len(name.encode(errors="surrogateescape")) > room:
        name = name.encode(errors="ignore")[:room].decode(errors="ignore")
    return name + ending
