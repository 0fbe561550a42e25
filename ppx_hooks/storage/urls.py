"""Tell a URL from a local path."""

import os
import re
import urllib.parse
from pathlib import Path

from ppx_hooks.storage.base import Location
from ppx_hooks.storage.local import LocalLocation
from ppx_hooks.storage.remote.buckets import bucket_of
from ppx_hooks.storage.remote.objects import ObjectLocation

PathOrUrl = str | os.PathLike[str] | Location

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "azure": "az"}
# pathlib turns "s3://bucket" into "s3:/bucket", so one slash is enough.
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+):[/\\]+(.*)", re.IGNORECASE | re.DOTALL)
# What becomes of a URL that was joined to a folder, made absolute or mistyped.
_MANGLED_URL = re.compile(
    rf"://|(^|[/:])\s*({'|'.join(_SCHEMES)}|https?|hdfs|abfss?):(/|$)|^({'|'.join(_SCHEMES)}):",
    re.IGNORECASE,
)


def location(where: PathOrUrl, within: PathOrUrl | None = None) -> Location:
    """Return the place that a path or a URL names. A relative path starts at `within`."""
    if isinstance(where, Location):
        return where
    if not isinstance(where, str | os.PathLike):
        raise TypeError(f"Expected a path or a URL, not {where!r}.")
    # The path classes of cloud libraries show their URL as text, and os.fspath would download it.
    text = str(where) if _URL.fullmatch(str(where)) else os.fspath(where)
    if url := _URL.fullmatch(text):
        return _from_url(url[1].lower(), url[2].rstrip())
    if _MANGLED_URL.search(text):
        raise ValueError(
            "A path holds something like a URL, so it is not taken for a local folder. Give the "
            "URL by itself, as in 's3://bucket/run', and do not join it to a folder or resolve it."
        )
    path = Path(text).expanduser()
    if within is None or path.is_absolute():
        return LocalLocation(path)
    return location(within) / str(path)


def _from_url(scheme: str, rest: str) -> Location:
    """Return the place that a URL names. No error repeats the URL, which may hold a secret."""
    if scheme == "file":
        return LocalLocation(Path("/", urllib.parse.unquote(rest.removeprefix("localhost/"))))
    if scheme not in _SCHEMES:
        raise ValueError(
            f"URLs that start with {scheme}:// are not supported. Use s3://, gs://, az:// or a "
            "local folder. The address of a server goes into AWS_ENDPOINT_URL."
        )
    bucket, _, key = rest.replace("\\", "/").partition("/")
    if not re.fullmatch(r"\w[\w.-]*", bucket) or "?" in key:
        raise ValueError(
            f"A URL must have the form {scheme}://bucket/folder. Credentials, options and the "
            "address of a server go into environment variables."
        )
    return ObjectLocation(bucket_of(_SCHEMES[scheme], bucket)) / key
