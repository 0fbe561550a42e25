"""What `make docs` needs to turn pages and docstrings, as they read in the clone, into a site."""

import re
import textwrap
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    """Add the pages that live outside `docs`, and the examples that pages link to."""
    for page, source in {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        text = (ROOT / source).read_text().replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    for path in sorted((ROOT / "examples").glob("*.py")):
        text = f"# examples/{path.name}\n\n````python\n{path.read_text()}````\n"
        file = File.generated(config, f"examples/{path.stem}.md", content=text)
        file.inclusion = type(file.inclusion).NOT_IN_NAV
        files.append(file)


def on_page_markdown(markdown, **_):
    """Point the links that leave `docs` at the pages that `on_files` has added."""
    markdown = markdown.replace(r"\|", "|")  # Only GitHub needs that escape in a table's code.
    markdown = re.sub(r"\]\(((?:\.\./)*)\.\./(examples/\w+)\.py\)", r"](\1\2.md)", markdown)
    markdown = re.sub(r"\]\((examples/\w+)\.py\)", r"](\1.md)", markdown)
    markdown = re.sub(r"\]\(((?:\.\./)*)\.\./CHANGELOG\.md", r"](\1CHANGELOG.md", markdown)
    return re.sub(r"\]\(((?:\.\./)*)\.\./README\.md", r"](\1index.md", markdown)


class Docstrings(griffe.Extension):
    """Shows what the source documents in other ways than with a Markdown docstring."""

    def on_instance(self, obj, **_):
        if obj.docstring is not None:
            # A sample that is all of a docstring's body has lost its indentation.
            text = re.sub(r"::\n\n((?:    .*\n*)+|.*\Z)", _fenced, obj.docstring.value)
            # Arguments that share a description would be read as one name and its type.
            obj.docstring.value = re.sub(r"^    \w+(, \w+)+:", _joined, text, flags=re.M)

    def on_attribute_instance(self, attr, agent, **_):
        is_view = isinstance(attr.value, griffe.ExprCall) and str(attr.value.function) == "view"
        above = agent.code.splitlines()[: attr.lineno - 1][-1:]
        if is_view:  # One of the manager's properties, whose second argument describes it.
            attr.docstring = griffe.Docstring(str(attr.value.arguments[1])[1:-1], parent=attr)
        elif above and above[0].lstrip().startswith("#: "):
            attr.docstring = griffe.Docstring(above[0].lstrip()[3:], parent=attr)
        attr.value = None if attr.docstring else attr.value


def _joined(match):
    return match[0].replace(", ", ",\N{NO-BREAK SPACE}")


def _fenced(match):
    return f":\n\n```python\n{textwrap.dedent(match[1]).strip()}\n```\n\n"
