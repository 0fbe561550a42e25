"""Logs that go to a tracking service.

`tracker` appends each row to a file in the run's folder. The thread of `sender` hands that file's
lines to `worker`, a process of its own, which calls one of the `services`.
"""
