import pytest

from tests.step.compiling import only_tracing


@pytest.fixture
def graphs(monkeypatch):
    """Leave out Inductor, and list the graphs that it would have got."""
    return only_tracing(monkeypatch)


@pytest.fixture
def notes(capsys):
    """Return a function that lists what has been said about falling back."""
    lines = lambda: capsys.readouterr().err.splitlines()  # noqa: E731
    return lambda: [
        line for line in lines() if line.startswith(("ppx_hooks: The", "ppx_hooks: Ev"))
    ]
