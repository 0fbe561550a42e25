"""Saving and exporting take no more memory than they must."""

import tracemalloc

import pytest
import safetensors.torch
import torch

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.checkpoints.parts import BASE, make_frozen_model, train_frozen
from tests.support import assert_same


def allocated_by_torch(action):
    """Return the bytes of all tensors that are made in this thread, freed or not."""
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


@pytest.mark.parametrize("saves", [ext.Checkpoint, lambda: ext.KeepBest("x", "min")])
def test_the_first_save_makes_no_copy_of_a_frozen_base(saves):
    model = make_frozen_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"models": model, "optimizers": optimizer, "extensions": [saves()]}
    trainer = ppx.Trainer(lambda *_: ppx.report({"x": 1}), max_epochs=1, **options)
    assert 0 < allocated_by_torch(lambda: trainer.run([0])) < BASE / 10
    source = "result" if saves is ext.Checkpoint else "result/best"
    assert_same(ppx.load_checkpoint(source)["models"]["main"], model.state_dict())


def test_an_export_copies_no_tensor_and_holds_no_bytes():
    model = make_frozen_model()
    model.register_buffer("tied", model[1].weight.data)
    train_frozen(model=model, epochs=1)
    ppx.export_safetensors("result", "first.safetensors")  # This imports what it needs.
    mapped = allocated_by_torch(lambda: ppx.export_safetensors("result", "a.safetensors"))
    assert mapped < 1.1 * BASE  # torch counts the map of the file.
    tracemalloc.start()
    try:
        ppx.export_safetensors("result", "a.safetensors")
        assert tracemalloc.get_traced_memory()[1] < BASE / 3
    finally:
        tracemalloc.stop()
    assert_same(safetensors.torch.load_file("a.safetensors"), model.state_dict())


def test_the_library_reads_an_export_of_any_dtype_shape_and_order():
    kinds = [torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.float64]
    weights = {f"é {kind}": torch.arange(6).view(2, 3).to(kind).T[:, :1] for kind in kinds}
    weights |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    torch.save(weights, "weights.pt")
    ppx.export_safetensors("weights.pt", "a.safetensors")
    assert_same(safetensors.torch.load_file("a.safetensors"), weights)
    torch.save({"eye": torch.eye(2).to_sparse()}, "sparse.pt")
    with pytest.raises(TypeError, match=r"'eye' is a torch\.sparse_coo"):
        ppx.export_safetensors("sparse.pt", "a.safetensors")
