"""Every saved value comes back with its type, dtype, shape and device."""

import collections
import copy
import io
import pathlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.models import optimizers
from ppx_hooks._support.serialization import codec, members
from tests.checkpoints.parts import Holder
from tests.support import Killed, assert_same, kill_at, make_loader, make_model, seed, weights
from tests.values.parts import straight_and_resumed, trainer_of


class Image(torch.Tensor):
    pass


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class History(list):
    pass


def through_a_checkpoint(value):
    for holder in (Holder(value), Holder()):
        options = {"state_objects": {"held": holder}, "extensions": [ext.Checkpoint()]}
        seed()
        trainer_of(make_model(), max_epochs=1, **options).run(make_loader(4))
    return holder.value


def test_tensors_keep_their_classes():
    class Local(torch.Tensor):
        pass

    image = torch.ones(2, dtype=torch.bfloat16).as_subclass(Image)
    image.canvas = (3, 4)
    values = [image, torch.ones(1).as_subclass(Local), TwoTensor(torch.ones(2), torch.zeros(2))]
    values += [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), requires_grad=False)]
    values += [torch.ones(3, requires_grad=True), torch.eye(2).to_sparse()]
    loaded = through_a_checkpoint(values)
    assert [(type(v), repr(v), v.is_leaf) for v in loaded] == [
        (type(v), repr(v), True) for v in values
    ]
    assert loaded[0].canvas == (3, 4)


def test_containers_keep_their_classes():
    history = History([1, 2])
    history.best = 2
    values = [Attributes(a=1), history, collections.OrderedDict({(1, 2): 3}), torch.__version__]
    values += [pathlib.PurePosixPath("a/b"), collections.Counter("aab")]
    loaded = through_a_checkpoint(values)
    assert [(type(v), v) for v in loaded] == [(type(v), v) for v in values]
    assert (loaded[0].a, loaded[1].best) == (1, 2)


def test_loading_calls_no_method_of_a_saved_class():
    calls = []

    class Watchful(dict):
        def __new__(cls):
            calls.append("new")
            return super().__new__(cls)

        def __setitem__(self, *_):
            calls.append("set")

    value = Watchful()
    value.update(a=1)
    assert (through_a_checkpoint(value), calls) == ({"a": 1}, ["new"])


@pytest.mark.parametrize("kind", ["tensor", "wrapper", "subclass"])
def test_a_file_cannot_name_just_any_callable(kind):
    rest = {"subclass": ["list", [], {}]}.get(kind, [torch.ones(1), False, {}])
    with pytest.raises(ValueError, match=r"os\.system"):
        codec.decode({codec.TAG: kind, "value": [["os", "system"], *rest]})


def test_a_value_that_holds_itself_is_named():
    history = History()
    history.owner = history
    with pytest.raises(TypeError, match=r"\['h'\].* holds itself"):
        codec.encode({"h": history})


def on_the_host(state):
    """Return a state as a file gives it back. The meta device stands for an accelerator."""
    file = io.BytesIO()
    host = codec.map_tensors(codec.encode(state), lambda t: torch.zeros(t.shape, dtype=t.dtype))
    torch.save(host, file)
    return codec.decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@pytest.mark.parametrize("now", ["meta", "cpu"])
def test_an_extensions_tensors_come_back_on_their_devices(now):
    value = [torch.ones(1), torch.ones(1, device="meta").as_subclass(Image)]
    holder, saved = Holder(), members.capture(Holder(value), torch.device("meta"))
    members.restore(holder, on_the_host(saved), torch.device(now))
    assert [(type(t), t.device.type) for t in holder.value] == [(torch.Tensor, "cpu"), (Image, now)]


def test_an_optimizers_state_comes_back_on_its_devices():
    def build():
        return torch.optim.SGD([weight := nn.Parameter(torch.ones(2, device="meta"))]), weight

    optimizer, weight = build()
    optimizer.state[weight] = {"offloaded": torch.ones(2), "own": [torch.ones(2, device="meta")]}
    optimizer.state["all"] = torch.ones((), device="meta")
    saved, (optimizer, weight) = on_the_host(optimizers.optimizer_state(optimizer)), build()
    optimizers.load_optimizer(optimizer, saved)
    state = optimizer.state[weight]
    assert state["offloaded"].is_cpu
    assert state["own"][0].is_meta
    assert optimizer.state["all"].is_meta


def test_a_loaded_extension_does_not_change_the_state_that_it_came_from():
    holder, saved = Holder(), {"value": torch.zeros(1)}
    members.restore(holder, saved, torch.device("cpu"))
    holder.value += 1
    assert saved["value"] == 0


class Mastered(torch.optim.Optimizer):
    """SGD on float32 copies, with state of the kinds that torch's own loading changes."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state.update(master=parameter.float(), mode="mean", signs=torch.zeros(1).long())
                state["recent"] = collections.deque(maxlen=2)
            state["recent"].append(parameter.grad.float())
            state["signs"] <<= 1
            state["master"] -= 0.01 * getattr(torch.stack([*state["recent"]]), state["mode"])(0)
            parameter.copy_(state["master"])


def in_bfloat16(make):
    def build(**options):
        model = make_model().bfloat16()
        return trainer_of(model, make(model.parameters()), **options)

    return build


@pytest.mark.parametrize(
    "make", [Mastered, torch.optim.NAdam, torch.optim.ASGD, torch.optim.Adafactor]
)
def test_optimizers_of_bfloat16_weights_resume_exactly(make):
    batches = [(inputs.bfloat16(), target) for inputs, target in make_loader()]
    straight, resumed = straight_and_resumed(in_bfloat16(make), loader=batches)
    assert_same(weights(resumed), weights(straight))
    assert repr(resumed.state_dict()["optimizers"]) == repr(straight.state_dict()["optimizers"])


def test_the_state_follows_a_model_that_the_script_now_builds_in_another_dtype():
    def run(dtype, epochs):
        model = nn.Linear(4, 3).to(dtype)

        def step(manager, batch):
            F.cross_entropy(model(batch[0].to(dtype)), batch[1]).backward()
            optimizer.step()

        optimizer = torch.optim.Adam(model.parameters())
        trainer = trainer_of(model, optimizer, step, max_epochs=epochs)
        trainer.extend(ext.Checkpoint())
        optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
        trainer.run(make_loader())
        return optimizer.state[model.weight]["exp_avg"].dtype

    assert [run(torch.float32, 1), run(torch.bfloat16, 2)] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize(("rate", "changed"), [(0.1, "raise"), (0.2, "adopt")])
def test_a_tensor_learning_rate_is_restored_in_place(rate, changed):
    def run(rate, epochs):
        model, rate = make_model(), torch.tensor(rate)
        optimizer = torch.optim.Adam(model.parameters(), lr=rate)
        trainer = trainer_of(model, optimizer, max_epochs=epochs)
        trainer.extend(ext.LRScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)))
        trainer.extend(ext.Checkpoint(changed=changed))
        trainer.run(make_loader())
        assert optimizer.param_groups[0]["lr"] is rate
        return rate.item()

    assert [run(0.1, 1), run(rate, 3)] == pytest.approx([0.05, rate / 8])


def test_fused_can_be_switched_on_before_a_resume():
    for epochs, fused in ((1, None), (2, True)):
        model = make_model()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        trainer_of(model, optimizer, max_epochs=epochs, extensions=[ext.Checkpoint()]).run(
            make_loader()
        )
    assert optimizer.param_groups[0]["fused"] is True
    assert optimizer.state[model[0].bias]["step"] == 12


def quantized(version):
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), make_model(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version)
    return quantization.prepare_qat(model)


class Scaled(nn.Linear):
    """Fills its buffers from its first batch."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("scale", None)
        self.register_buffer("seen", torch.empty(0))

    def forward(self, inputs):
        if self.scale is None:
            self.scale = inputs.std(0)
        self.seen = torch.cat([self.seen, inputs.mean().reshape(1)])
        return super().forward(inputs / self.scale + self.seen.mean())


class Strict(nn.Linear):
    def load_state_dict(self, state):
        return super().load_state_dict(state)


@pytest.mark.parametrize(
    "make", [lambda: quantized(0), lambda: quantized(1), Scaled, lambda: Strict(4, 3)]
)
def test_models_that_load_in_their_own_way_resume_exactly(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch.ao has deprecated much of itself.
        straight, resumed = straight_and_resumed(lambda **options: trainer_of(make(), **options))
        assert_same(weights(resumed), weights(straight))
        model = make()
        assert ppx.load_weights(model, "straight") == {}
    assert_same(dict(model.state_dict()), weights(straight))


def test_a_buffer_that_the_script_has_resized_is_still_refused():
    def run(size, *more):
        model = make_model()
        model.register_buffer("mask", torch.ones(size))
        before = copy.deepcopy(model.state_dict())
        try:
            trainer_of(model, extensions=[ext.Checkpoint(), *more]).run(make_loader())
        except ValueError:
            assert_same(model.state_dict(), before)
            raise

    with pytest.raises(Killed):
        run(2, kill_at(8))
    with pytest.raises(ValueError, match=r"mask: \(2,\) in the checkpoint, \(3,\) in the model"):
        run(3)
