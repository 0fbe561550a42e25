"""A run's last weights are evaluated, once, and only scores of the same data are compared."""

import pytest

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import assert_same, make_loader, make_trainer, weights


def run(limit, trigger=True, out_dir="result"):
    trainer, made = make_trainer(evaluate=trigger, max_iterations=limit, out_dir=out_dir), []
    trainer.extend(lambda m: made.append(m.iteration), trigger=ppx.triggers.On("after_test"))
    trainer.extend(ext.Checkpoint())
    trainer.run(make_loader(shuffle=True))
    return trainer, made


def test_the_last_weights_are_evaluated():
    trainer, made = run(10)
    assert made == [6, 10]
    alone = ppx.Evaluator(trainer.handler, trainer.models).run(make_loader(10))
    assert abs(trainer.manager.observation["val/loss"] - alone["val/loss"]) < 1e-6


def test_weights_that_have_been_evaluated_are_not_evaluated_again():
    assert run(12)[1] == [6, 12]
    assert run(12)[1] == []
    assert run(10, ppx.triggers.On("after_train"), "other")[1] == [10]


def test_a_raised_limit_still_gives_the_straight_runs_weights():
    run(10)
    assert_same(weights(run(15)[0]), weights(run(15, out_dir="straight")[0]))


def basis_after(epochs, size, eval_len=None, batch_size=4, **options):
    trainer = make_trainer(max_epochs=epochs, extensions=[ext.Checkpoint(**options)])
    trainer.extend(ppx.Evaluator(trainer.handler, trainer.models))
    trainer.run(make_loader(), make_loader(size, batch_size), eval_len=eval_len)
    return trainer.manager.basis_of("val/loss")


def test_a_resume_with_other_validation_data_is_an_error_unless_it_is_adopted():
    first = basis_after(1, 10)
    assert first is not None and basis_after(2, 10, batch_size=5) == first
    with pytest.raises(ValueError, match=r"evaluator 'val' is not the checkpoint's.*adopt"):
        basis_after(3, 11)
    adopted = basis_after(3, 11, changed="adopt")
    assert first != adopted == basis_after(4, 11) != basis_after(5, 11, eval_len=1)
