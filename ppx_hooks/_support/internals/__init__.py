"""Every use of a private part of torch, numpy, multiprocessing or ppe, each with its reason.

``tests/internals`` fails with a clear message when one of those parts changes.
"""
