"""Output that a notebook redraws in place. It is plain HTML, so a saved notebook keeps it."""

import html
import io
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

if TYPE_CHECKING:
    _Bar = tqdm[Any]
else:
    _Bar = tqdm


def in_notebook() -> bool:
    """Return whether a Jupyter kernel runs this process."""
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class Panel:
    """One output of the cell that first draws in it, with a part for each owner."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[str, str]] = {}
        self._handle: Any = None

    def draw(self, owner: object, markup: str, text: str) -> None:
        """Replace the owner's part. `text` is for a front end that shows no HTML."""
        from IPython.display import display

        self._parts[id(owner)] = markup, text
        markups, texts = zip(*self._parts.values(), strict=True)
        data = {"text/html": "".join(markups), "text/plain": "\n".join(filter(None, texts))}
        if not markup:
            del self._parts[id(owner)]
        if self._handle is None:
            self._handle = display(data, raw=True, display_id=True)  # type: ignore[no-untyped-call]
        else:
            self._handle.update(data, raw=True)


class _NotebookBar(_Bar):
    """A bar of tqdm's that draws in a `Panel`."""

    def __init__(self, *args: Any, panel: Panel, **options: Any) -> None:
        self._panel = panel
        options.update(file=io.StringIO(), dynamic_ncols=False)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg == "":  # The bar is closed, and leaves nothing.
            return self._panel.draw(self, "", "")
        line = self.bar_format or "{desc} {n_fmt}/{total_fmt} [{remaining} left, {rate_fmt}]"
        line = line.replace(" |{bar:10}|", "")
        fields: dict[str, Any] = {**self.format_dict, "bar_format": line, "ncols": None}
        text = self.format_meter(**fields)
        share = f' value="{self.n}" max="{self.total}"' if self.total else ""
        bar = f'<progress{share} style="vertical-align: middle"></progress> '
        is_shown = self.total or not self.disable  # One without a total would move for ever.
        self._panel.draw(self, f"<div>{bar if is_shown else ''}{html.escape(text)}</div>", text)


def new_bar(*args: Any, panel: Panel | None = None, **options: Any) -> "tqdm[Any]":
    """Return a bar, which takes tqdm's arguments. Bars with one `panel` share an output."""
    if options.get("file") is not None or not in_notebook():
        return tqdm(*args, **options)
    options["disable"] = bool(options.get("disable"))  # None would look for a terminal.
    return _NotebookBar(*args, panel=panel or Panel(), **options)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return an HTML table of these texts."""

    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", cells) for cells in rows)
    return f"<table><thead>{line('th', head)}</thead><tbody>{body}</tbody></table>"
