"""The language model, GAN and Fashion-MNIST examples, at their quick size."""

import contextlib
import gzip
import importlib
import io
import math
import signal
import struct
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tests.examples import EXAMPLES, run_forked
from tests.support import assert_same, read_log

IMAGES = Path("/usr/share/datasets/fashion-mnist")
needs_images = pytest.mark.skipif(
    not IMAGES.is_dir(),
    reason="Fashion-MNIST is absent: install Debian's dataset-fashion-mnist",
)


@pytest.fixture
def example(monkeypatch):
    """Imports a module of the examples."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def run(example, monkeypatch):
    """Runs an example in this process, which spares the imports of a child."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--quick", *map(str, arguments)])
        example(name).main()

    return run


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A folder with a random GPT-2 and a tokenizer of bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("gpt2")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def few_images(tmp_path_factory):
    """Arguments for the images of a quick run. Unpacking all the others is slow."""
    folder, count = tmp_path_factory.mktemp("images"), 1280
    for packed in IMAGES.glob("*-ubyte.gz"):
        with gzip.open(packed) as file:
            header = file.read(4)
            shape = struct.unpack(f">{header[3]}I", file.read(4 * header[3]))
            header += struct.pack(f">{header[3]}I", count, *shape[1:])
            (folder / packed.stem).write_bytes(header + file.read(count * math.prod(shape[1:])))
    return "--data", folder


def last_state(out):
    paths = Path(out).glob("checkpoints/iter_*.pt")
    return torch.load(max(paths, key=lambda path: int(path.stem[5:])), weights_only=True)


def check_resume(run, name, number, iteration, *arguments):
    """Stop a child with a signal. Run again, it must end as the run in "straight" did."""
    options = "--quick", "--out", "stopped", *arguments
    child = run_forked(name, *options, signal=number, at=iteration)
    assert child.returncode in ([-number], [128 + number]), child.stderr
    straight = last_state("straight")
    saved_at = last_state("stopped")["iteration"]
    assert 0 < saved_at < straight["iteration"]

    with contextlib.redirect_stderr(io.StringIO()) as said:
        run(name, "--out", "stopped", *arguments)
    assert f"at iteration {saved_at}." in said.getvalue()  # A fresh start would end the same.
    assert_same(last_state("stopped")["models"], straight["models"])
    assert read_log("stopped/log.jsonl") == read_log("straight/log.jsonl")


def test_language_model_learns_and_resumes(run, tiny_gpt2):
    arguments = "--model", tiny_gpt2, "--lr", 0.01, "--steps", 62, "--every", 20
    run("language_model", "--out", "straight", *arguments)
    rows = read_log("straight/log.jsonl")
    assert [row["iteration"] for row in rows] == [0, 20, 40, 60, 62]
    for key in ("val/perplexity", "other/perplexity"):
        assert rows[-1][key] < rows[0][key] / 4
    check_resume(run, "language_model", signal.SIGKILL, 45, *arguments)


def test_perplexity_is_that_of_all_tokens_under_the_exported_model(run, tiny_gpt2):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "A whole row of thirty-two tokens: Zé!"
    Path("other.txt").write_text(text, encoding="utf-8")
    arguments = "--model", tiny_gpt2, "--lr", 0.01, "--other", "other.txt", "--batch-size", 1
    run("language_model", *arguments)

    out = Path("result/language_model_quick")
    model = AutoModelForCausalLM.from_pretrained(out / "model")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(out / "model").encode(text))
    rows = tokens[:32], tokens[31:]
    losses = [F.cross_entropy(model(r[None]).logits[0, :-1], r[1:], reduction="none") for r in rows]
    assert list(map(len, losses)) == [31, 6]
    expected = math.exp(torch.cat(losses).mean().item())
    assert read_log(out / "log.jsonl")[-1]["other/perplexity"] == pytest.approx(expected, rel=1e-5)


def test_a_short_text_wraps_and_reads_the_same_however_saved(run, tiny_gpt2):
    text = "".join(f"Line {number} of the café's menu.\n" for number in range(80))
    Path("unix.txt").write_text(text, encoding="utf-8")
    decomposed = unicodedata.normalize("NFD", text)
    Path("other.txt").write_text(decomposed, encoding="utf-8-sig", newline="\r\n")
    for name in ("unix", "other"):
        arguments = "--text", f"{name}.txt", "--out", name, "--steps", 12, "--every", 12
        run("language_model", "--model", tiny_gpt2, *arguments)
    assert read_log("unix/log.jsonl")[-1]["epoch"] > 0
    assert read_log("other/log.jsonl") == read_log("unix/log.jsonl")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b"A few words.", "too little text"), (b"caf\xe9s", "not UTF-8")],
)
def test_a_bad_text_is_named(run, tiny_gpt2, content, message):
    if content is not None:
        Path("my.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message) as error:
        run("language_model", "--model", tiny_gpt2, "--text", "my.txt")
    assert "my.txt" in str(error.value)


@needs_images
def test_classifier_learns_resumes_and_can_be_made_longer(run, few_images):
    run("fashion_mnist", "--out", "straight")
    assert read_log("straight/log.jsonl")[-1]["test/accuracy"] > 0.7
    check_resume(run, "fashion_mnist", signal.SIGTERM, 27, *few_images)
    run("fashion_mnist", "--out", "straight", "--epochs", 3, *few_images)
    _, second, third = read_log("straight/log.jsonl")
    assert third["train/loss"] < second["train/loss"]


def board_images(out):
    events = EventAccumulator(f"{out}/tensorboard", size_guidance={"tensors": 0})
    events.Reload()
    return [
        (event.step, np.array(Image.open(io.BytesIO(event.tensor_proto.string_val[2]))))
        for event in events.Tensors("samples")
    ]


@needs_images
def test_gan_draws_with_the_average_and_resumes(run, example, few_images):
    run("gan", "--out", "straight", *few_images)
    check_resume(run, "gan", signal.SIGKILL, 14, *few_images)
    files = [np.array(Image.open(path)) for path in sorted(Path("straight/samples").iterdir())]
    assert len(files) == 2
    assert not np.array_equal(*files)
    np.testing.assert_array_equal(Image.open("stopped/samples/epoch_002.png"), files[1])
    for out in ("straight", "stopped"):
        steps, images = zip(*board_images(out), strict=True)
        assert steps == (10, 20)
        np.testing.assert_array_equal([image[..., 0] for image in images], files)

    state, generator = last_state("straight"), example("gan").make_generator().eval()
    noise = torch.randn(48, 64, generator=torch.Generator().manual_seed(0))

    def distance_to_first_tile(weights):
        generator.load_state_dict(state["models"]["g"] | weights)
        return np.abs((generator(noise)[0, 0].detach().numpy() + 1) * 127.5 - files[1][:28, :28])

    average = state["extensions"]["EMA"]["extension"]["g"]["values"]
    assert distance_to_first_tile(average).max() < 1 < distance_to_first_tile({}).max()


def test_idx_files_are_read_packed_or_not(example):
    read_idx = example("common").read_idx
    data = struct.pack(">4B2I", 0, 0, 8, 2, 2, 3) + bytes(range(6))
    Path("plain").write_bytes(data)
    Path("packed.gz").write_bytes(gzip.compress(data))
    Path("cut").write_bytes(data[:-1])
    for name in ("plain", "packed"):
        assert read_idx(Path(), name).tolist() == [[0, 1, 2], [3, 4, 5]]
    for name, message in (("cut", "no whole IDX file"), ("absent", "dataset-fashion-mnist")):
        with pytest.raises(SystemExit, match=message):
            read_idx(Path(), name)


@pytest.mark.parametrize(
    ("name", "most"), [("fashion_mnist", 12), ("gan", 12), ("language_model", 14)]
)
def test_the_set_up_is_short(name, most):
    source = (EXAMPLES / f"{name}.py").read_text()
    set_up = source[source.index("handler = ppx.Handler(") : source.index("trainer.run(")]
    assert len(set_up.splitlines()) <= most
