"""Every Python sample in the manual runs.

A sample of a reference page starts with the names of `setting`. If it leaves `trainer` unstarted,
that is run too. The samples of a guide start with nothing, and follow each other. A fragment that
cannot run on its own is marked ``py`` in place of ``python``.
"""

import re
from code import InteractiveConsole

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from tests.support import ROOT, make_loader, make_trainer
from tests.test_examples_workloads import tiny_gpt2  # noqa: F401

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if "how-to" in page.parts or page.stem in ("README", "tutorial")]
PRETRAINED = "distilbert/distilgpt2"


def samples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    if page not in GUIDES
    for number, code in enumerate(samples_of(page))
]


def setting():
    trainer = make_trainer(evaluate=True)
    optimizer = trainer.optimizers["main"]
    return {
        "__name__": "__main__",
        "torch": torch,
        "nn": torch.nn,
        "F": F,
        "ppx": ppx,
        "ext": ppx.extensions,
        "hooks": ppx.hooks,
        "triggers": ppx.triggers,
        "trainer": trainer,
        "handler": ppx.Handler(F.cross_entropy),
        "model": trainer.models["main"],
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "train_loader": make_loader(shuffle=True),
        "val_loader": make_loader(10),
    }


@pytest.mark.parametrize("code", SAMPLES)
def test_sample_runs(code):
    names = setting()
    exec(code, names)
    manager = names.get("manager", names["trainer"].manager)
    if manager.stage == "new":
        names["trainer"].run(names["train_loader"])
    assert manager.stopped
    assert manager.error is None


@pytest.fixture(scope="module")
def tiny_pretrained(tiny_gpt2):  # noqa: F811
    """Takes the place of the guides' pretrained model, so that the tests need no network."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(tiny_gpt2, eos_token="!").save_pretrained(tiny_gpt2)
    return tiny_gpt2


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_guide_runs_from_top_to_bottom(page, request):
    names, code = {"__name__": "__main__"}, "\n".join(samples_of(page))
    if PRETRAINED in code:
        code = code.replace(PRETRAINED, str(request.getfixturevalue("tiny_pretrained")))
    exec(code.replace("max_epochs=300", "max_epochs=2"), names)
    assert names["trainer"].manager.stopped
    assert names["trainer"].manager.error is None


def test_the_tutorial_can_be_pasted_into_the_interpreter(capsys):
    console = InteractiveConsole()
    console.runcode = lambda _: None  # There, a block that no blank line ends is a SyntaxError.
    for line in "\n".join(samples_of(ROOT / "docs/tutorial.md")).splitlines():
        console.push(line)
    assert capsys.readouterr().err == ""


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_every_page_can_be_found():
    readme, site = PAGES[0].read_text(), (ROOT / "mkdocs.yml").read_text()
    pages = [str(page.relative_to(ROOT / "docs")) for page in PAGES[1:]]
    assert [page for page in pages if f"- {page}\n" not in site] == []
    assert [p for p in pages if f"(docs/{p})" not in readme and not p.startswith("api/")] == []


def test_the_api_reference_has_every_top_level_name():
    page = (ROOT / "docs/api/index.md").read_text()
    listed = set(re.findall(r"(?:::: ppx_hooks\.|`)(\w+)", page))
    assert set(ppx.__all__) - listed <= {path.stem for path in (ROOT / "docs/api").glob("*.md")}
