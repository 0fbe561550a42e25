import collections
import dataclasses
import datetime
import enum
import errno
import fractions
import shutil
import threading
import typing
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.checkpoints import archive
from ppx_hooks.checkpoints.staging import Stage
from ppx_hooks.storage import location
from tests.checkpoints.parts import FOLDER, Holder, flip, names, round_trip, run
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_model,
    read_log,
    seed,
    weights,
)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("damage", [truncate, flip, lambda path: path.write_bytes(b"")])
def test_resumes_from_the_newest_sound_checkpoint(damage, capsys):
    straight = weights(run())
    damage(FOLDER / "iter_18.pt")
    assert_same(weights(run()), straight)
    said = capsys.readouterr().err
    assert "iter_18.pt is damaged" in said
    assert "iter_12.pt, at iteration 12" in said


def test_with_none_sound_it_never_starts_afresh():
    run()
    for path in FOLDER.iterdir():
        flip(path)
    for _ in range(2):
        with pytest.raises(ppx.DamagedCheckpointError, match="Every checkpoint"):
            run()
    assert len(names()) == 3


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_no_flipped_byte_changes_what_is_loaded():
    path, state = Path("file.pt"), {"weight": torch.arange(9.0), "step": 3}
    archive.write(location(path), state)
    unnoticed = 0
    for position in range(path.stat().st_size):
        flip(path, position)
        try:
            loaded = archive.read(location(path))
        except ppx.DamagedCheckpointError:
            with pytest.raises(ppx.DamagedCheckpointError):
                archive.verify(location(path))
        else:
            assert_same(loaded, state)
            unnoticed += 1
        flip(path, position)
    assert unnoticed <= len("ppx_hooks crc32=00000000")  # Only the stamp itself can change.


@pytest.mark.parametrize("background", [True, False])
def test_a_full_disk(background):
    def fill(manager):
        if manager.iteration == 11:
            (FOLDER / ".iter_12.pt.partial").symlink_to("/dev/full")

    with pytest.raises(OSError, match=r"No space left on device.*iter_12\.pt") as caught:
        run(fill, checkpoint=ext.Checkpoint(keep=1, background=background))
    assert caught.value.errno == errno.ENOSPC
    assert names() == {"iter_6.pt"}


def test_weights_that_change_during_a_write_do_not_reach_the_file():
    class SlowDisk:
        released = threading.Event()

        def __call__(self, manager):
            if manager.iteration == 6:
                self.expected = {
                    k: v.clone() for k, v in manager.models["main"].state_dict().items()
                }
            if manager.iteration == 11:
                assert "iter_6.pt" not in names()
                self.released.set()

        def sync_files(self):
            self.released.wait(60)

    disk = SlowDisk()
    run(disk)
    assert_same(torch.load(FOLDER / "iter_6.pt")["models"]["main"], disk.expected)


def test_staging_keeps_its_buffers_and_ties():
    stage, tied = Stage(), torch.ones(5)
    first = stage.copy({"a": tied, "b": tied.detach(), "c": torch.eye(3).to_sparse()})
    assert first["a"] is first["b"]
    assert first["a"].data_ptr() != tied.data_ptr()
    assert_same(first["c"].to_dense(), torch.eye(3))
    stage.recycle()
    assert stage.copy({"new": torch.ones(2), "a": tied * 2})["a"] is first["a"]


def test_retention_touches_only_this_runs_files():
    run(out_dir="source", epochs=1)
    FOLDER.mkdir(parents=True)
    (FOLDER / "older_run").mkdir()
    for name in ("best.pt", "older_run/model.pt"):
        (FOLDER / name).write_text("mine")

    def copy_in(manager):
        shutil.copy("source/checkpoints/iter_6.pt", FOLDER / "iter_1.pt")

    run(copy_in, checkpoint=ext.Checkpoint(keep=1, resume="source/checkpoints/iter_6.pt"))
    assert names() == {"best.pt", "older_run", "iter_1.pt", "iter_18.pt"}
    assert names("source/checkpoints") == {"iter_6.pt"}


def test_a_script_with_a_resume_path_continues_its_own_checkpoints(capsys):
    straight = weights(run(out_dir="straight"))
    run(out_dir="source", epochs=1)
    with pytest.raises(Killed):
        run(kill_at(14), checkpoint=ext.Checkpoint(resume="source"))
    assert_same(weights(run(checkpoint=ext.Checkpoint(resume="source"))), straight)
    assert "result/checkpoints/iter_12.pt" in capsys.readouterr().err


def test_going_back_keeps_the_later_checkpoints_aside():
    run()
    run(checkpoint=ext.Checkpoint(keep=1, resume=FOLDER / "iter_6.pt"), epochs=2)
    assert names() == {"iter_6.pt", "iter_12.pt", "iter_12.pt.old1", "iter_18.pt.old1"}


def test_resume_refuses_what_would_mix_two_runs():
    with pytest.raises(FileNotFoundError, match="nowhere"):
        run(checkpoint=ext.Checkpoint(resume="nowhere.pt"))
    run(out_dir="other")
    run(ext.LogReport(), checkpoint=ext.Checkpoint(resume=False))
    for resume in (False, "other"):
        with pytest.raises(FileExistsError, match="another out_dir"):
            run(ext.LogReport(), checkpoint=ext.Checkpoint(resume=resume))
    assert len(read_log()) == 3
    with pytest.raises(ValueError, match="Join their triggers"):
        run(ext.Checkpoint())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_never_replace_a_good_checkpoint(value):
    def spoil(manager):
        if manager.iteration == 12:
            manager.models["main"][3].bias.data[1] = value

    with pytest.raises(FloatingPointError, match=r"'3\.bias'"):
        run(spoil, checkpoint=ext.Checkpoint(keep=1), epochs=2)
    assert names() == {"iter_6.pt"}


class Colour(enum.IntEnum):
    RED = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Derived:
    width: int

    def __post_init__(self):
        self.area = self.width**2


@dataclasses.dataclass
class Box(typing.Generic[typing.AnyStr]):
    content: typing.AnyStr


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float


Point = collections.namedtuple("Point", "x y")
COMMON = [
    np.float32(0.1),
    np.float64(0.1),
    np.bool_(True),
    np.str_("text"),
    b"",
    Path("a/b"),
    2**3000,
    Box[str]("text"),
    1j,
    {1, 2},
    range(3),
    fractions.Fraction(1, 3),
    datetime.datetime(2020, 1, 2, 3),
    collections.deque([1], maxlen=3),
    collections.defaultdict(list, a=[1]),
    collections.Counter("aab"),
    {(1, 2): 3, np.int64(4): 5},
    {"__ppx__": "mine"},
    Colour.RED,
    Access.READ | Access.WRITE,
    Access(0),
    Config(0.5),
    Point(1, b"x"),
]


@settings(max_examples=15)
@given(
    st.just(COMMON)
    | st.recursive(
        st.sampled_from(COMMON) | st.text() | st.binary() | st.integers(),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
        max_leaves=6,
    )
)
def test_common_values_survive_with_their_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_arrays_and_versions_survive():
    for array in (
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.zeros((0, 2)),
        np.array(["a", "bc"]),
    ):
        np.testing.assert_array_equal(round_trip(array), array, strict=True)
    assert round_trip(torch.__version__) == torch.__version__


def test_a_dataclass_keeps_what_is_no_field():
    assert vars(round_trip(Derived(3))) == {"width": 3, "area": 9}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_views_that_differ_only_in_sign_and_tensors_without_a_shape_or_data_are_saved():
    turns = torch.polar(torch.ones(3), torch.arange(3.0))
    views = [turns, turns.conj(), turns.imag, turns.conj().imag]
    rows = [torch.ones(2), torch.ones(1)]
    held = [views, torch.nested.nested_tensor(rows), torch.ones(2, device="meta")]
    run(state_objects={"held": Holder(held)}, epochs=1)
    run(state_objects={"held": (holder := Holder())}, epochs=2)
    assert_same((holder.value[0], holder.value[1].unbind()), (views, rows))
    assert holder.value[2].is_meta


def test_a_value_that_cannot_be_saved_is_named_at_the_first_save():
    with pytest.raises(
        TypeError, match=r"\['state_objects'\]\['held'\]\['value'\]\[0\] is a .*lock"
    ):
        run(state_objects={"held": Holder([threading.Lock()])})


def test_a_file_that_would_run_code_is_refused():
    class Trap:
        def __reduce__(self):
            return Path("sprung").touch, ()

    torch.save({"format": 1, "trap": Trap()}, "trap.pt")
    with pytest.raises(ValueError, match="could run any code"):
        run(checkpoint=ext.Checkpoint(resume="trap.pt"))
    assert not Path("sprung").exists()


def trainer_of(model, rate=0.1, kind=torch.optim.SGD, **options):
    optimizer = kind(model.parameters(), lr=rate)
    options = {"max_epochs": 1} | options
    return ppx.Trainer(ppx.Handler(F.cross_entropy), models=model, optimizers=optimizer, **options)


def test_what_does_not_fit_is_refused_before_anything_is_loaded():
    state = trainer_of(make_model()).state_dict()
    other = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 5), nn.ReLU(), nn.Linear(5, 3, bias=False))
    before = other[0].weight.clone()
    with pytest.raises(ValueError, match="does not fit") as caught:
        trainer_of(other).load_state_dict(state)
    for line in ("1.weight: missing", "3.bias: not in the model", "3.weight: (3, 8) in the check"):
        assert line in str(caught.value)
    assert_same(other[0].weight, before)
    with pytest.raises(ValueError, match="format 99"):
        trainer_of(make_model()).load_state_dict(state | {"format": 99})
    state = run(epochs=1).state_dict()
    with pytest.raises(ValueError, match="SGD, now Adam"):
        trainer_of(make_model(), kind=torch.optim.Adam).load_state_dict(state)


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel])
def test_wrapped_and_plain_models_share_checkpoints(wrap):
    def wrapped():
        model = make_model()
        model[0] = wrap(model[0])
        return wrap(model)

    for source, target in ((wrapped(), make_model()), (make_model(), wrapped())):
        state, loading = trainer_of(source).state_dict(), trainer_of(target)
        assert list(state["models"]["main"]) == list(make_model().state_dict())
        loading.load_state_dict(state)
        assert_same(list(target.parameters()), list(source.parameters()))


@pytest.mark.parametrize(
    ("loader", "named"),
    [
        (make_loader(24, 8), "batch size: 4 in the checkpoint, 8 in the script"),
        (make_loader(12, 4), "data length: 24 in the checkpoint, 12 in the script"),
    ],
)
def test_other_data_is_named_and_can_be_adopted(loader, named):
    run(epochs=1.5)
    with pytest.raises(ValueError, match=rf"(?s){named}.*changed='adopt'"):
        run(loader=loader)
    assert run(loader=loader, checkpoint=ext.Checkpoint(changed="adopt")).iteration == 9 + 2 * 3


@pytest.mark.parametrize(("changed", "rates"), [("keep", [0.05, 0.025]), ("adopt", [0.2, 0.1])])
def test_another_learning_rate_is_named_and_can_be_chosen(changed, rates):
    def train(rate, epochs, changed="raise"):
        seed()
        trainer = trainer_of(make_model(), rate, max_epochs=epochs, extensions=[ext.LogReport()])
        halving = torch.optim.lr_scheduler.LambdaLR(trainer.optimizers["main"], lambda n: 0.5**n)
        trainer.extend(ext.LRScheduler(halving))
        trainer.extend(ext.Checkpoint(changed=changed))
        trainer.run(make_loader())

    train(0.1, 1)
    with pytest.raises(
        ValueError, match=r"(?s)learning rate.*0\.1 in the checkpoint, 0\.4.*'keep'"
    ):
        train(0.4, 3)
    train(0.4, 2, changed)
    train(0.4, 3, changed)
    assert [row["lr"] for row in read_log()] == pytest.approx([0.1, *rates])


def test_extensions_may_come_and_go_between_runs():
    straight = weights(run(out_dir="straight"))
    run(ext.PrintReport(), epochs=1)
    assert_same(weights(run(ext.LogReport())), straight)
    assert [row["epoch"] for row in read_log()] == [2, 3]


def test_weights_alone_from_a_file_a_folder_or_safetensors():
    trained = weights(run())
    ppx.export_safetensors("result", "model.safetensors")
    assert_same(safetensors.torch.load_file("model.safetensors"), trained)
    torch.save(trained, "plain.pt")
    for source in ("result", FOLDER, FOLDER / "iter_18.pt", "model.safetensors", "plain.pt"):
        model = make_model()
        assert ppx.load_weights(model, source) == {}
        assert_same(model.state_dict(), trained)
    model[3] = nn.Linear(8, 5)
    nn.init.zeros_(model[0].weight)
    with pytest.raises(ValueError, match="strict=False"):
        ppx.load_weights(model, "result")
    assert list(ppx.load_weights(model, "result", strict=False)) == ["3.weight", "3.bias"]
    assert_same(model[0].weight.data, trained["0.weight"])
    with pytest.raises(ValueError, match="No key fits"):
        ppx.load_weights(nn.Linear(1, 1), "result", strict=False)


def test_tied_weights_are_exported():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    trainer_of(model, extensions=[ext.Checkpoint()]).run(make_loader())
    ppx.export_safetensors("result", "tied.safetensors")
    assert_same(safetensors.torch.load_file("tied.safetensors"), model.state_dict())
    safetensors.torch.save_model(model, "once.safetensors")
    assert ppx.load_weights(model, "once.safetensors") == {}
