"""Choose the cursor for a loader, and how several ranks share it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ppx_hooks.data import division, loaders, sharding
from ppx_hooks.data.cursor import Cursor, ListCursor
from ppx_hooks.data.fingerprints import Fingerprint
from ppx_hooks.data.indexed import IndexedCursor
from ppx_hooks.data.lockstep import Lockstep
from ppx_hooks.data.shared_stream import SharedStream
from ppx_hooks.data.stateful import stream_cursor
from ppx_hooks.distributed.topology import Ranks


class CursorChoice(NamedTuple):
    """The `cursor` of a run, the `inner` one that reads for it, and the `parts` of its stream."""

    cursor: Cursor
    inner: Cursor
    parts: int = 1


def choose(loader: Any, ranks: Ranks, fingerprint: Callable[[], Fingerprint]) -> CursorChoice:
    """Return the cursor for a loader. All ranks that divide the data call this together."""
    if ranks.size == 1 and not ranks.global_batch:
        alone = (
            IndexedCursor(loader, ranks, False) if loaders.is_indexed(loader) else _plain(loader)
        )
        return CursorChoice(alone, alone)
    if (part := division.own_part(loader, ranks)) is not None:
        inner: Cursor = stream_cursor(part)
        return CursorChoice(
            SharedStream(inner, part, ranks, False, is_part=True), inner, ranks.size
        )
    is_whole = _is_whole(loader, ranks, fingerprint)
    if loaders.is_indexed(loader) and loaders.length_of(loader) is not None:
        inner = IndexedCursor(loader, ranks, bool(is_whole))
        cuts_rows = ranks.global_batch and loader.batch_sampler is None
        return CursorChoice(Lockstep(inner, ranks, votes=False, cuts_rows=cuts_rows), inner)
    inner = _plain(loader)
    return CursorChoice(SharedStream(inner, loader, ranks, is_whole, is_part=False), inner)


def _plain(loader: Any) -> Cursor:
    is_list = loaders.is_ready_made(loader) and not loaders.has_state(loader)
    return ListCursor(loader) if is_list else stream_cursor(loader)


def _is_whole(loader: Any, ranks: Ranks, fingerprint: Callable[[], Fingerprint]) -> bool | None:
    """Return whether every rank has all of the data. Of a stream, only its first batch tells."""
    stated = sharding.stated_need(loader, ranks)
    if stated is False:
        sharding.refuse_shards(ranks)
    if stated is not None or ranks.size == 1:
        return stated is not False
    if not loaders.can_be_sampled(loader):
        return None
    if not (is_whole := sharding.are_alike(loader, fingerprint(), ranks)):
        sharding.leave_alone(ranks)
    return is_whole
