"""Event files as TensorBoard's own reader sees them."""

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray


def read_board(folder="result/tensorboard"):
    return EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()


def curve(board, tag):
    return [(e.step, make_ndarray(e.tensor_proto).tolist()) for e in board.Tensors(tag)]


def steps(board, tag):
    return [event.step for event in board.Tensors(tag)]
