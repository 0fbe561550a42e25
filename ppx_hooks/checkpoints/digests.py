"""Tell from a tensor's bytes whether it has changed.

Version counters cannot: they miss a write through ``.data``, through numpy or by a custom kernel.
"""

import concurrent.futures
import functools
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

_CHUNK = 1 << 22


class Digest(NamedTuple):
    """A tensor's identity by content.

    Attributes:
        text: A 128-bit hash of the type, the shape and the bytes.
        sums: For a tensor on a device, checksums that are made there, which spares the transfer.
    """

    text: str
    sums: Tensor | None = None


def digests_of(pairs: list[tuple[Tensor, Digest | None]]) -> list[Digest]:
    """Apply `digest_of` to each pair, on as many threads as torch itself uses."""
    threads = min(torch.get_num_threads(), len(pairs))
    # Another thread would not wait for the work on this one's stream.
    if threads < 2 or not all(tensor.is_cpu for tensor, _ in pairs):
        return [digest_of(*pair) for pair in pairs]
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda pair: digest_of(*pair), pairs))


def digest_of(tensor: Tensor, earlier: Digest | None = None) -> Digest:
    """Return the digest of a dense tensor. `earlier` is the one that it had before."""
    form = f"{tensor.dtype}{tuple(tensor.shape)}"
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    sums = None
    if flat.device.type != "cpu":
        sums = checksums(flat, xxhash.xxh32_intdigest(form.encode())).cpu()
        if earlier is not None and earlier.sums is not None and torch.equal(sums, earlier.sums):
            return earlier
    hashed = xxhash.xxh3_128(form.encode())
    # DLPack, since .numpy() would leave the tensor's storage unable to grow.
    hashed.update(torch.from_dlpack(flat.cpu().view(torch.uint8)).numpy().data)
    return Digest(hashed.hexdigest(), sums)


def checksums(flat: Tensor, salt: int = 0) -> Tensor:
    """Return for each chunk the sum of its words times random odd numbers, modulo 2**64."""
    words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    factors = _factors(flat.device)
    return torch.stack([(c * factors[: len(c)]).sum() for c in words.split(_CHUNK)]) + salt


@functools.cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    halves = torch.randint(-(2**62), 2**62, (_CHUNK,), generator=generator, device="cpu")
    return (halves * 2 + 1).to(device)
