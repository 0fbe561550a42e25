"""The private parts of tensors, modules and optimizers are still what we take them for."""

import torch
import transformers
from torch import nn
from torch.optim import lr_scheduler

from ppx_hooks._support.internals import modules, optimizers, tensors


def test_a_write_raises_the_version_and_one_through_data_does_not():
    tensor = torch.ones(1)
    first = tensors.version(tensor)
    tensor.data.add_(1)
    assert tensors.version(tensor) == first
    assert tensors.version(tensor.add_(1)) > first


def test_a_tensor_takes_a_class_without_its_constructor():
    leaf = tensors.as_leaf_of_class(torch.ones(1), nn.Parameter, True)
    assert (type(leaf), leaf.requires_grad, leaf.is_leaf) == (nn.Parameter, True, True)


def test_the_table_of_buffers_has_the_empty_ones():
    assert modules.buffer_slots(nn.BatchNorm1d(1, track_running_stats=False))["running_var"] is None


def test_the_wrapper_of_compile_is_known():
    model = nn.Linear(1, 1)
    wrapper = torch.compile(model, backend="eager")
    assert (modules.is_compile_wrapper(wrapper), modules.is_compile_wrapper(model)) == (True, False)
    assert modules.child(wrapper, modules.COMPILED) is model


def test_a_state_has_notes_of_versions():
    assert modules.version_notes(nn.BatchNorm1d(1).state_dict()) == {"": {"version": 2}}


def test_transformers_marks_its_modules():
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=2))
    assert modules.is_from_transformers(model.h[0])
    assert not modules.is_from_transformers(nn.Linear(1, 1))


def test_schedulers_keep_their_parts_and_marks_where_they_did():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    parts = [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.StepLR(optimizer, 2)]
    chained = lr_scheduler.ChainedScheduler(parts)
    optimizer.step()
    assert optimizers.inner_schedulers(chained) == parts
    assert vars(optimizer)[optimizers.OPTIMIZER_STEPPED] is True
    assert set(optimizers.SCHEDULER_PROGRESS) <= {*chained.state_dict(), *parts[0].state_dict()}
    assert optimizers.takes_load_hooks(optimizer)


def test_a_module_that_resizes_its_buffers_as_it_loads_is_told_from_a_plain_one():
    assert modules.loads_by_itself(torch.ao.quantization.PerChannelMinMaxObserver())
    assert not modules.loads_by_itself(torch.nn.Linear(1, 1))
