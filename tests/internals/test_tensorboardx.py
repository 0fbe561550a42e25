import os
from unittest import mock

from ppx_hooks._support.internals.tensorboardx import RedirectedWriter


def test_every_event_goes_to_the_given_file():
    writer = RedirectedWriter(file := mock.Mock())
    writer.add_scalar("x", 1)
    writer.flush()
    calls = [call[0] for call in file.method_calls]
    assert (calls, os.listdir()) == (["add_summary", "flush"], []), (
        "tensorboardX no longer asks _get_file_writer for its file"
    )
