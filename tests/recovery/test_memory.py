"""A batch that runs out of memory is split, and gives what the whole one would have."""

import collections

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.batches.splitting import CannotSplitError, split
from tests.recovery.runs import Run, brief, events, run_out_of_memory
from tests.recovery.test_skipping import HANDLERS
from tests.step.losses import LOSSES, make_batches, make_model
from tests.support import assert_same

PLAIN = {"norm": False, "dropout": 0}


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("name", ["default", "clipped", "handler.update"])
def test_a_split_run_learns_and_measures_what_the_whole_one_does(name, where):
    model = PLAIN | {"fits": 3, "where": where}
    run = Run("split", batches=10, handler=HANDLERS[name](), model=model).evaluate(5).run()
    whole = Run("whole", batches=10, handler=HANDLERS[name](), model=PLAIN).evaluate(5).run()
    torch.testing.assert_close(run.learned(), whole.learned())
    assert run.log()[0] == pytest.approx(whole.log()[0] | {"recover/splits": 2})
    assert [(event["iteration"], event["size"]) for event in run.events()] == [(1, 2), (5, 2)]
    # Each size is found once, for training and for evaluation, and then remembered.
    assert [size for size in run.model.seen if size != 2] == [8, 4, 8, 4]


@pytest.mark.parametrize("count", [None, lambda batch: (batch[1] != -100).sum()])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_gradient_of_padded_rows_is_that_of_the_joined_batch(accumulate, count):
    def gradients(fits):
        model = make_model()
        model.register_forward_pre_hook(lambda _, x: run_out_of_memory() if len(x[0]) > fits else x)
        handler = ppx.Handler(LOSSES["lambda"], accumulate=accumulate, count=count)
        options = {"max_iterations": 1, "out_dir": str(fits), "extensions": [ext.Recover()]}
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        ppx.Trainer(handler, models=model, optimizers=sgd, **options).run(batches)
        return [parameter.grad for parameter in model.parameters()]

    batches = make_batches([[1, 6, 2, 5, 3], [4, 1, 6]])
    torch.testing.assert_close(gradients(2), gradients(9))
    assert events("2")[0]["size"] == 2


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_the_errors_of_cudas_libraries_mean_a_lack_of_memory_too(text, monkeypatch):
    def fail():
        raise RuntimeError(text)

    monkeypatch.setattr("tests.recovery.runs.run_out_of_memory", fail)
    assert brief(Run(batches=2, model={"fits": 4}).run().events()) == [("out_of_memory", 1)]


def test_batch_norm_sees_the_pieces_and_nothing_of_the_failed_attempt(capsys):
    run = Run(batches=5, model={"fits": 4}).run()
    assert run.model.norm.num_batches_tracked == 10
    assert "BatchNorm takes its statistics from each piece" in capsys.readouterr().err


def test_a_piece_that_is_too_small_for_batch_norm_saves_the_run_and_stops_it():
    run = Run(batches=3, model={"fits": 1})
    with pytest.raises(RuntimeError, match="BatchNorm refuses a piece of one sample"):
        run.run()


def test_the_size_is_remembered_over_a_resume():
    Run(max_iterations=2, model={"fits": 4}).run()
    assert Run(max_iterations=3, model={"fits": 4}).run().model.seen == [4, 4]


def test_a_sample_that_never_fits_saves_the_run_and_stops_it():
    def shrink(manager):
        run.model.fits = 0 if manager.iteration == 3 else 8

    run = Run(batches=9, model=PLAIN, extensions=[shrink])
    with pytest.raises(
        RuntimeError, match=r"(?s)one sample is too large.*samples 24, .*iter_4\.pt"
    ):
        run.run()
    assert brief(run.events()) == [("out_of_memory", 4), ("gave_up", 4)]


def test_an_evaluation_that_never_fits_saves_the_run_and_raises():
    run = Run(batches=9, model=PLAIN).evaluate(4)
    run.model.register_forward_pre_hook(lambda m, _: None if m.training else run_out_of_memory())
    with pytest.raises(RuntimeError, match="allocate memory"):
        run.run()
    assert (run.out_dir / "checkpoints/iter_4.pt").exists()


def test_a_step_of_your_own_cannot_be_split_and_raises():
    with pytest.raises(RuntimeError, match="allocate memory"):
        Run(batches=2, handler=HANDLERS["plain function"](), model={"fits": 4}).run()


def test_a_batch_that_puts_time_first_is_refused():
    model = torch.nn.Linear(2, 1)
    model.register_forward_pre_hook(lambda *_: run_out_of_memory())
    sgd = torch.optim.SGD(model.parameters())
    handler = ppx.Handler(lambda output, target: F.mse_loss(output[-1], target))
    trainer = ppx.Trainer(handler, models=model, optimizers=sgd, max_epochs=1)
    trainer.extend(ext.Recover())
    with pytest.raises(RuntimeError, match=r"shape \(7, 4, 2\), whose first dimension"):
        trainer.run([(torch.ones(7, 4, 2), torch.ones(4, 1))])


Pair = collections.namedtuple("Pair", "views name")


@given(size=st.integers(2, 6), parts=st.integers(1, 6))
def test_every_part_of_a_batch_is_cut_alike(size, parts):
    def batch_of(rows):
        numbers = torch.tensor(rows)
        inputs = {
            "pair": Pair([numbers[:, None] + 0.5, numbers[:, None] + 1.5], [str(n) for n in rows]),
            "images": [torch.ones(3, n + 1) for n in rows],
            "boxes": [{"area": torch.tensor([n])} for n in rows],
            "array": np.array(rows),
            "shared": (torch.ones(1, 9), 0.5, None),
        }
        return inputs, numbers

    pieces, start = split(batch_of(range(size)), size, min(parts, size)), 0
    for piece, count in pieces:
        expected = batch_of(range(start, start := start + count))
        assert piece[0].pop("pair").name == expected[0].pop("pair").name
        assert_same(piece, expected)
    assert start == size
    assert pieces[0][1] - pieces[-1][1] in (0, 1)


def test_an_unknown_object_is_not_split():
    with pytest.raises(CannotSplitError, match="holds a set"):
        split([torch.ones(4), {1}], 4, 2)
