"""Schedule-free training, EMA and divergence on two ranks. Two ranks run it."""

import functools
import math

import pytest
import torch.distributed as dist

from ppx_hooks import extensions as ext
from ppx_hooks._support.models import modules
from tests.support import assert_same, make_loader, make_model, seed
from tests.values.parts import OPTIMIZERS, straight_and_resumed, trainer_of
from tests.values.test_schedule_free import building


def whole(trainer):
    state = trainer.models["main"].state_dict()
    return {key: modules.laid_out_like(None, value).clone() for key, value in state.items()}


def build(strategy, out_dir, extensions):
    extensions += [ext.Distribute(strategy), ext.EMA(0.9)]
    make = building(OPTIMIZERS["reference"])
    return make(out_dir=f"{strategy}/{out_dir}", extensions=extensions, max_epochs=4)


for strategy in ("ddp", "fsdp"):
    straight, resumed = straight_and_resumed(functools.partial(build, strategy), kills=(7,))
    assert_same(whole(resumed), whole(straight))
    with straight.manager.evaluating(), resumed.manager.evaluating():
        assert_same(whole(resumed), whole(straight))


def poison(manager):
    if manager.iteration == 6 and dist.get_rank() == 1:
        for parameter in manager.models["main"].parameters():
            parameter.data.fill_(math.nan)


seed()
trainer = trainer_of(make_model(), max_epochs=9, extensions=[ext.Distribute(), poison])
trainer.extend(ext.LogReport())
with pytest.raises(FloatingPointError, match="NaN by iteration 10"):
    trainer.run(make_loader())
assert len(set(trainer.manager.ranks.exchange("the end", trainer.iteration))) == 1
print(f"rank {dist.get_rank()} agrees")
