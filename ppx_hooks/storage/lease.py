"""A lease: the right to write to a folder, which its holder must keep renewing.

It stands in for the kernel's locks where there are none: in object stores and on some network
file systems. No two machines' clocks are ever compared.
"""

import abc
import contextlib
import json
import math
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ppx_hooks._support.console.messages import say
from ppx_hooks.storage import names
from ppx_hooks.storage.base import Location

_RENEWALS_PER_TERM = 6


class LeaseLostError(RuntimeError):
    """Another run has taken over the folder."""


class Versioned(NamedTuple):
    """The content of a lease file, and what identifies that version of it."""

    content: bytes
    version: Any


def seconds_from(variable: str, default: float) -> float:
    """Return the duration that an environment variable sets."""
    text = os.environ.get(variable) or str(default)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"{variable} must be a positive number of seconds, not {text!r}.")


def refusal(folder: Location, holder: dict[str, Any]) -> RuntimeError:
    """Return the error for a folder that a live run holds."""
    if holder.get("machine") == _machine() and holder.get("pid") == os.getpid():
        return RuntimeError(
            f"Another run in this process is using {folder}. "
            "Call finalize() on its manager, or choose another out_dir."
        )
    who = f" (process {holder.get('pid')} on {holder.get('host')!r})" if holder else ""
    return RuntimeError(
        f"Another live run is using {folder}{who}. Wait for it or choose another out_dir. "
        "If these are ranks of one run, add extensions.Distribute()."
    )


def describe_self(folder: Location) -> dict[str, Any]:
    """Return what a lock file says about the process that holds it."""
    return {
        "id": uuid.uuid4().hex,
        "host": socket.gethostname(),
        "machine": _machine(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "folder": folder.resolve().hashed,
        "seconds": seconds_from("PPX_LEASE_SECONDS", 30),
    }


def holder_in(content: bytes) -> dict[str, Any]:
    """Return what a lock file says about its holder. That is nothing if the lock is free."""
    with contextlib.suppress(ValueError):
        if isinstance(holder := json.loads(content), dict) and "id" in holder:
            return holder
    return {}


def is_running(holder: dict[str, Any]) -> bool | None:
    """Return whether the holder's process exists, or None if that cannot be seen from here."""
    if holder["machine"] != _machine():
        return None
    try:
        process = psutil.Process(holder["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        return process.create_time() == holder["started"] or None
    except psutil.NoSuchProcess:
        return None if psutil.pid_exists(holder["pid"]) else False
    except psutil.AccessDenied:
        return None


def _machine() -> str:
    """Identify the set of processes whose numbers this one can see. Each container has its own."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        boot += os.readlink("/proc/self/ns/pid")
    except OSError:
        boot = str(psutil.boot_time())
    return names.short_hash(socket.gethostname() + boot)


# By process and lock file. A lease that was lost stays here, so that late writes are refused too.
_LEASES: dict[tuple[int, str], "Lease"] = {}


def confirm_leases(target: Location | str) -> None:
    """Raise LeaseLostError if a place or a URL is in a folder whose lease this process has lost."""
    for (process, _), lease in list(_LEASES.items()):
        path = target if isinstance(target, str) else target.resolve()
        if process == os.getpid() and f"{path}/".startswith(f"{str(lease.folder).rstrip('/')}/"):
            lease.confirm()


class Lease(abc.ABC):
    """One run's hold on a folder, by the small file at `path`, which a subclass reads and writes.

    Call `acquire` on rank 0, and `follow` on other ranks.
    """

    def __init__(self, path: Location) -> None:
        self.folder, self._shown = path.parent.resolve(), path.parent
        self._entry = os.getpid(), str(path.resolve())
        self._own = describe_self(self.folder)
        self._holder: str = self._own["id"]
        self._held: Versioned | None = None
        self._renewals = 0
        self._renewed_at = 0.0
        self._is_lost = False
        self._turn = threading.Lock()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="ppx_hooks lease", daemon=True)

    @abc.abstractmethod
    def _read(self) -> Versioned | None:
        """Return the file, or None if there is none."""

    @abc.abstractmethod
    def _swap(self, expected: Versioned | None, content: bytes) -> Versioned | None:
        """Write the file if it is still as `expected`, and return it. Otherwise return None."""

    @abc.abstractmethod
    def _clear(self, expected: Versioned) -> None:
        """Mark the lease as free, if the file is still as `expected`."""

    def _age(self) -> float:
        """Return at least how many seconds ago the file was written, by the storage's clock."""
        return 0.0

    def acquire(self) -> None:
        """Take the lease. Wait out a holder that has gone silent, and refuse one that renews."""
        earlier = _LEASES.get(self._entry)
        if earlier is not None and not earlier._released.is_set():
            raise refusal(self._shown, self._own)
        watched, deadline = None, 0.0
        while self._held is None:
            found = self._read()
            holder = holder_in(found.content) if found else {}
            if holder.get("id") == self._holder:  # The swap worked, and its answer was lost.
                self._held = found
            elif not holder or is_running(holder) is False:
                self._held = self._swap(found, self._content())
            elif watched is None:
                watched, left = found, holder["seconds"] - self._age()
                deadline = time.monotonic() + left
                if left > 0:
                    say(
                        f"{self._shown} is held by a run on {holder['host']!r}. Waiting up to "
                        f"{math.ceil(left)} s to see whether that run is alive."
                    )
            elif found != watched:
                raise refusal(self._shown, holder)
            elif (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, 0.5))
            else:
                self._held = self._swap(found, self._content())
        self._renewed_at = time.monotonic()
        _LEASES[self._entry] = self
        self._thread.start()

    def follow(self) -> None:
        """Tie this process's writes to the lease that another rank has just taken."""
        found = self._read()
        self._holder = holder_in(found.content if found else b"").get("id", self._holder)
        _LEASES[self._entry] = self

    def is_valid(self) -> bool:
        """Ask the storage whether the lease is still this run's."""
        if time.monotonic() - self._renewed_at > self._own["seconds"] / 2:
            self._renew()
        return self._look() is not None

    def confirm(self) -> None:
        """Raise LeaseLostError unless the lease `is_valid`."""
        if not self.is_valid():
            raise LeaseLostError(
                f"Another run has taken over {self._shown}, since this one was silent for more "
                f"than {self._own['seconds']:g} s. This run may no longer change anything there."
            )

    def _content(self) -> bytes:
        # Stores derive the version from the content, so each renewal must differ from the last.
        self._renewals += 1
        return json.dumps(self._own | {"renewal": self._renewals}).encode()

    def _look(self) -> Versioned | None:
        found = None if self._is_lost else self._read()
        if found is None or holder_in(found.content).get("id") != self._holder:
            self._is_lost = True
            return None
        return found

    def _renew(self) -> None:
        with self._turn:
            while self._held is not None and not self._is_lost:
                started = time.monotonic()
                if renewed := self._swap(self._held, self._content()):
                    self._held, self._renewed_at = renewed, started
                    return
                self._held = self._look()  # An earlier renewal's answer may have been lost.

    def _keep(self) -> None:
        while not self._released.wait(self._own["seconds"] / _RENEWALS_PER_TERM):
            with contextlib.suppress(OSError):  # After an outage the lease holds, unless taken.
                self._renew()

    def release(self) -> None:
        """Let other runs in. If the storage cannot be reached, the lease runs out by itself."""
        self._released.set()
        if self._thread.is_alive():
            self._thread.join()
            with contextlib.suppress(OSError):
                if found := self._look():
                    self._clear(found)
        self._held = None
        if not self._is_lost and _LEASES.get(self._entry) is self:
            del _LEASES[self._entry]
