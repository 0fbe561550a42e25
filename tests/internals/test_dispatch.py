"""The dispatch mode and the schemas by which a check learns what an update writes to."""

import torch

from ppx_hooks._support.internals.dispatch import Intercepting


def test_the_operations_of_both_passes_show_with_the_tensors_that_they_write_to():
    def note(operation):
        seen.setdefault(operation.name, []).extend(map(id, operation.written))
        return operation.run()

    weight, first, second, seen = torch.ones(2, 2, requires_grad=True), *torch.ones(2, 2), {}
    with Intercepting(note):
        (weight @ weight).tanh().sum().backward()
        torch._foreach_add_([first], [second])
        torch.neg(first, out=second)
    assert (seen["aten::mm"], seen["aten::tanh_backward"]) == ([], [])
    assert (seen["aten::_foreach_add_"], seen["aten::neg"]) == ([id(first)], [id(second)])
