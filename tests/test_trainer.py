import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import (
    assert_same,
    idle_trainer,
    make_dataset,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)


def by_hand(loader, epochs):
    seed()
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(epochs):
        for inputs, target in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), target).backward()
            optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("evaluate", [None, True, (3, "iteration")])
def test_weights_equal_a_hand_written_loop(evaluate):
    stock = [ext.LogReport(), ext.PrintReport(), ext.ProgressBar(), ext.Checkpoint()]
    trainer = make_trainer(evaluate=evaluate, max_epochs=3, extensions=stock)
    trainer.run(make_loader(38, shuffle=True))
    assert_same(weights(trainer), by_hand(make_loader(38, shuffle=True), 3))


def test_members_exist_from_construction():
    trainer = make_trainer()
    assert (trainer.epoch, trainer.epoch_detail, trainer.iteration) == (0, 0.0, 0)
    assert trainer.is_before_training
    assert trainer.get_optimizer("main") is trainer.manager.optimizers["main"]
    assert list(trainer.state_dict()["models"]["main"]) == list(make_model().state_dict())


def test_members_during_a_run():
    trainer, seen = make_trainer(max_iterations=5), []
    trainer.extend(lambda manager: seen.append(trainer.epoch_detail))
    trainer.run(make_loader(16))
    assert seen == [0.25, 0.5, 0.75, 1.0, 1.25]
    assert [trainer.is_epoch_last_iter(n) for n in range(4)] == [False, False, False, True]


def test_set_optimizer_takes_effect_during_a_run():
    trainer, kept = make_trainer(), []

    def switch(manager):
        kept.append(weights(trainer))
        trainer.set_optimizer("main", torch.optim.SGD(trainer.models["main"].parameters(), lr=0))

    trainer.extend(switch, trigger=(1, "epoch"))
    trainer.run(make_loader())
    assert_same(kept[0], kept[1])


def test_the_profiler_is_stepped():
    traces = []
    profile = torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1),
        on_trace_ready=lambda done: traces.append([e.name for e in done.events()]),
    )
    make_trainer(profile=profile).run(make_loader())
    assert [trace.count("Optimizer.step#SGD.step") for trace in traces] == [2]


def batches_by_epoch(data, run=None, **limits):
    seen = {}
    trainer = idle_trainer(lambda m, batch: seen.setdefault(m.epoch, []).append(batch), **limits)
    trainer.extend(ext.LogReport())
    trainer.run(data, **run or {})
    return seen


class Claims:
    def __init__(self, claimed, real):
        self.claimed, self.real = claimed, real

    def __len__(self):
        return self.claimed

    def __iter__(self):
        return iter(range(self.real))


@pytest.mark.parametrize("real", [8, 13])
def test_a_wrong_length_still_ends_each_epoch_once(real):
    assert batches_by_epoch(Claims(10, real)) == {0: list(range(real)), 1: list(range(real))}
    assert [row["iteration"] for row in read_log()] == [real, 2 * real]


def test_train_len_goes_on_in_the_data_and_wraps():
    assert batches_by_epoch(iter(range(1, 99)), {"train_len": 4})[1] == [5, 6, 7, 8]
    assert batches_by_epoch(range(6), {"train_len": 4}) == {0: [0, 1, 2, 3], 1: [4, 5, 0, 1]}


def test_samplers_and_datasets_get_set_epoch():
    dataset, epochs = make_dataset(), []
    dataset.set_epoch = epochs.append
    sampler = DistributedSampler(dataset, 1, 0)
    seen = batches_by_epoch(
        DataLoader(torch.utils.data.Subset(dataset, range(24)), 24, sampler=sampler)
    )
    assert (epochs, sampler.epoch) == ([0, 1], 1)
    assert not torch.equal(seen[0][0][0], seen[1][0][0])


def test_the_modes_that_the_script_chose_outlast_training_and_evaluation():
    whole, mixed, teacher = make_model().eval(), make_model(), make_model().eval()
    mixed[2].eval()
    optimizer = torch.optim.SGD([*whole.parameters(), *mixed.parameters()], lr=0.1)
    models = {"whole": whole, "mixed": mixed, "teacher": teacher}
    evaluator = ppx.Evaluator(lambda manager, batch: {"on": mixed.training}, models, loader=[0])
    trainer = ppx.Trainer(
        lambda manager, batch: None,
        models=models,
        optimizers=optimizer,
        evaluator=evaluator,
        max_epochs=1,
    )
    trainer.run([0])
    assert trainer.manager.observation["val/on"] == 0
    assert [part.training for part in mixed] == [True, True, False, True]
    assert (whole.training, teacher.training) == (False, False)


def test_several_evaluators_have_their_own_prefix_loader_and_trigger():
    seed()
    model, handler = make_model(), ppx.Handler(F.cross_entropy)
    evaluators = {
        "near": ppx.Evaluator(handler, model),
        "far": (ppx.Evaluator(handler, model, loader=make_loader(7)), (2, "epoch")),
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = ppx.Trainer(
        handler, models=model, optimizers=optimizer, evaluator=evaluators, max_epochs=2
    )
    trainer.extend(ext.LogReport())
    trainer.run(make_loader(), make_loader(9))
    first, second = read_log()
    assert "near/loss" in first
    assert "far/loss" not in first
    for prefix, size in (("near", 9), ("far", 7)):
        inputs, target = make_dataset(size).tensors
        expected = F.cross_entropy(model.eval()(inputs), target).item()
        assert second[f"{prefix}/loss"] == pytest.approx(expected)


def test_models_and_nested_batches_follow_the_device():
    seen = []
    trainer = idle_trainer(lambda manager, batch: seen.append(batch), device="meta", max_epochs=1)
    trainer.run([{"a": [torch.ones(1), ("text", torch.ones(2))]}])
    assert trainer.models["main"][0].weight.is_meta
    first, (text, second) = seen[0]["a"]
    assert (first.is_meta, text, second.is_meta) == (True, "text", True)
