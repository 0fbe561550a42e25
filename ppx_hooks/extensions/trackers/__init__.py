"""Logs that go to a tracking service.

`tracker` appends each row to a file in the run's folder. In the background, `sender` hands that
file's lines to one of the `services`, which usually works in a `process` of its own.
"""
