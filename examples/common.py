"""What the larger examples share: options, a schedule, and the reading of Fashion-MNIST."""

import argparse
import gzip
import math
import struct
from pathlib import Path

import torch

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def make_parser(description, out):
    """Return a parser with the options that every example has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=out, help="the run's folder")
    parser.add_argument("--quick", action="store_true", help="a small run, to try things out")
    parser.add_argument("--device", default="cpu", help="where to train, such as cuda")
    return parser


def parse(parser, **quick):
    """Return the arguments. With --quick, `quick` replaces the defaults."""
    if parser.parse_args().quick:
        # A folder of its own, or the full run would find the quick one's checkpoints.
        parser.set_defaults(out=f"{parser.get_default('out')}_quick", **quick)
    return parser.parse_args()


def positive(text):
    """Read an option that counts something."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def warm_up_then_decay(optimizer, steps):
    """Return a schedule that rises for a tenth of the steps, then falls in a line.

    It is a function of `steps` with no state of its own, so a finished run can be made longer.
    """
    rise = math.ceil(steps / 10)
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / rise, (steps - done) / (steps - rise + 1))
    )


def read_idx(folder, name):
    """Return the bytes in an IDX file, gzipped or not, as a tensor of the shape in its header."""
    packed, plain = folder / f"{name}.gz", folder / name
    if not packed.is_file() and not plain.is_file():
        raise SystemExit(
            f"{folder} has no {name} or {packed.name}. Install Debian's dataset-fashion-mnist, "
            "or give --data the folder of the IDX files."
        )
    path = packed if packed.is_file() else plain
    try:
        data = gzip.decompress(path.read_bytes()) if path is packed else path.read_bytes()
        (axes,) = struct.unpack_from("3xB", data)
        shape = struct.unpack_from(f">4x{axes}I", data)
        return torch.frombuffer(bytearray(data[4 + 4 * axes :]), dtype=torch.uint8).view(shape)
    except Exception as error:
        raise SystemExit(f"{path} is no whole IDX file ({error}). Fetch it again.") from error


def read_fashion_mnist(folder, part, limit=None):
    """Return the images of "train" or "t10k", of shape (N, 1, 28, 28) in [-1, 1], and labels."""
    images = read_idx(folder, f"{part}-images-idx3-ubyte")[:limit]
    labels = read_idx(folder, f"{part}-labels-idx1-ubyte")[:limit]
    return images.unsqueeze(1) / 127.5 - 1, labels.long()
