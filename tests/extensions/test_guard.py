import math
from pathlib import Path

import pytest
import torch

from ppx_hooks import Outputs
from ppx_hooks import extensions as ext
from tests.extensions.far import Far, far
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer


def guarded(wrap=torch.tensor, key="loss", trigger=None, keys=None, **options):
    trainer = idle_trainer(lambda _, value: {key: wrap(value)}, max_epochs=1, **options)
    trainer.extend(ext.NonFiniteGuard(keys), trigger=trigger)
    return trainer


@pytest.mark.parametrize("wrap", [float, torch.tensor, far, lambda value: (value, far(2))])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_stops_at_the_first_bad_loss(wrap, bad):
    trainer = guarded(wrap, "d_loss")
    with pytest.raises(FloatingPointError, match=r"train/d_loss .* at iteration 3\."):
        trainer.run([1.0, 2.0, bad, 1.0, 1.0])
    assert trainer.iteration == 3


@pytest.mark.parametrize("wrap", [torch.tensor, far])
@pytest.mark.parametrize(("every", "stop"), [(4, 4), (100, 6)])
def test_a_rare_trigger_misses_nothing(wrap, every, stop):
    trainer = guarded(wrap, trigger=(every, "iteration"))
    with pytest.raises(FloatingPointError, match="iteration 2"):
        trainer.run([1.0, math.inf, math.nan, 1.0, 1.0, 1.0])
    assert trainer.iteration == stop


def test_it_waits_for_the_device_only_at_the_end():
    trainer, start, waits = guarded(far), Far.waits, []
    trainer.extend(lambda _: waits.append(Far.waits - start))
    trainer.run([1.0] * 5)
    assert waits == [0] * 5
    assert Far.waits == start + 1


@pytest.mark.parametrize("wrap", [lambda v: (v, 0), lambda v: (far(v), far(0))])
def test_a_mean_over_nothing_is_no_failure(wrap):
    trainer = guarded(wrap)
    trainer.run([math.nan] * 2)
    assert trainer.iteration == 2


def test_the_last_good_checkpoint_stays():
    trainer = make_trainer(extensions=[ext.NonFiniteGuard()])
    trainer.extend(ext.Checkpoint(), trigger=(2, "iteration"))
    batches = list(make_loader())
    batches[3][0][0] = math.nan
    with pytest.raises(FloatingPointError, match=r"train/loss .* iteration 4"):
        trainer.run(batches)
    assert [path.name for path in Path("result/checkpoints").iterdir()] == ["iter_2.pt"]


def test_a_finding_survives_a_resume():
    def run(*more):
        trainer = guarded(far, trigger=(5, "iteration"), extensions=more)
        trainer.extend(ext.Checkpoint(), trigger=(2, "iteration"))
        trainer.run([math.inf] + [1.0] * 5)

    with pytest.raises(Killed):
        run(kill_at(3))
    with pytest.raises(FloatingPointError, match="iteration 1"):
        run()


def test_a_loss_that_is_only_in_the_outputs():
    def step(manager, loss):
        manager.outputs = Outputs(None, None, torch.tensor(loss))

    with pytest.raises(FloatingPointError, match="iteration 2"):
        idle_trainer(step, extensions=[ext.NonFiniteGuard()]).run([1.0, math.nan])


def test_keys():
    with pytest.warns(UserWarning, match="nothing to watch"):
        guarded(key="nll").run([math.nan])
    with pytest.raises(FloatingPointError, match="train/nll"):
        guarded(key="nll", keys="train/nll").run([math.nan])
    with pytest.raises(ValueError, match="Did you mean 'train/nll'"):
        guarded(key="nll", keys=["train/nl"]).run([1.0])
    with pytest.raises(TypeError, match="key"):
        ext.NonFiniteGuard(100)


def test_it_does_not_put_off_the_error_for_a_misspelt_key():
    extensions = [ext.NonFiniteGuard(), ext.EarlyStopping("val/los", "min")]
    trainer = make_trainer(evaluate=True, max_epochs=3, extensions=extensions)
    with pytest.raises(ValueError, match="never reported"):
        trainer.run(make_loader())
    assert trainer.epoch == 1
