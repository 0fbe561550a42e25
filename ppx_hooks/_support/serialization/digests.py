"""Tell from its bytes whether a tensor or a state has changed, or differs between ranks.

Version counters cannot: they miss a write through ``.data``, through numpy or by a custom kernel.
"""

import concurrent.futures
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks._support.serialization import codec

_CHUNK = 1 << 22


def digest(value: Any) -> str:
    """Return a 128-bit hash of a tensor, or of any state that a checkpoint can hold.

    Equal values give the same hash in any process and on any device. Of a sharded tensor, only
    this rank's part counts. Tensors are copied to the host, one at a time.
    """
    return xxhash.xxh3_128_hexdigest(ascii(codec.map_tensors(codec.encode(value), _hash)).encode())


def _hash(tensor: Tensor) -> str:
    """Hash a tensor's type, shape and bytes. Checkpoints name their frozen tensors by this."""
    if torch.nn.parameter.is_lazy(tensor):
        return "lazy"
    tensor = modules.local_part(tensor.detach())
    if tensor.is_nested:
        return digest(tensor.unbind())
    if tensor.is_quantized:
        return digest(tensor.dequantize())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return digest([sparse.shape, sparse.indices(), sparse.values()])
    hashed = xxhash.xxh3_128(_form(tensor))
    if not tensor.is_meta:
        hashed.update(bytes_of(tensor))
    return hashed.hexdigest()


def _form(tensor: Tensor) -> bytes:
    return f"{tensor.dtype}{tuple(tensor.shape)}".encode()


def _flat(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    return flat.as_strided(flat.shape, (1,))  # One element counts as contiguous with any stride.


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a dense tensor's bytes in row-major order, without a copy if they lie so on a CPU."""
    # DLPack, since .numpy() would leave the tensor's storage unable to grow.
    return torch.from_dlpack(_flat(tensor).cpu().view(torch.uint8)).numpy().data


class TensorDigest(NamedTuple):
    """The hash of a dense tensor that is looked at again and again.

    Attributes:
        sums: For a tensor on a device, its `checksums`. While they stay, it need not be copied.
    """

    text: str
    sums: Tensor | None = None


def tensor_digest(tensor: Tensor, earlier: TensorDigest | None = None) -> TensorDigest:
    """Return the digest of a dense tensor. `earlier` is the one that it had before."""
    sums = None if tensor.is_cpu else checksums(tensor).cpu()
    if sums is not None and earlier is not None and earlier.sums is not None:
        if torch.equal(sums, earlier.sums):
            return earlier
    return TensorDigest(_hash(tensor), sums)


def tensor_digests(pairs: Sequence[tuple[Tensor, TensorDigest | None]]) -> list[TensorDigest]:
    """Apply `tensor_digest` to each pair, on as many threads as torch itself uses."""
    threads = min(torch.get_num_threads(), len(pairs))
    # Another thread would not wait for the work on this one's stream.
    if threads < 2 or not all(tensor.is_cpu for tensor, _ in pairs):
        return [tensor_digest(*pair) for pair in pairs]
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda pair: tensor_digest(*pair), pairs))


def checksums(tensor: Tensor) -> Tensor:
    """Return a few int64 sums of a dense tensor's bits. They are made on its device, with no wait.

    Each is the sum of one chunk's words times fixed random odd numbers, modulo 2**64.
    """
    words = _flat(tensor).view({1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
    factors = _factors(tensor.device)
    sums = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_CHUNK)])
    return sums + xxhash.xxh32_intdigest(_form(tensor))


@functools.cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    halves = torch.randint(-(2**62), 2**62, (_CHUNK,), generator=generator, device="cpu")
    return (halves * 2 + 1).to(device)
