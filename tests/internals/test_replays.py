"""The module by which Inductor's CUDA graphs are noticed."""

import inspect

from ppx_hooks._support.internals import replays


def test_inductor_replays_by_way_of_that_module():
    from torch._inductor.compile_fx import cudagraphify

    assert f"from {replays.MODULE} import" in inspect.getsource(cudagraphify)
