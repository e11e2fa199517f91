"""docs/api.md, from the docstrings. `make api` writes it."""

import inspect
import re

import griffe
from griffe2md import render_object_docs

import fewbits as fb
import fewbits.testing
from support import ROOT

PAGE = ROOT / "docs" / "api.md"
OPENING = """# API

Every public name, after `import fewbits as fb`. `make api` writes this page from the docstrings.
The tables of presets list their own contents when they are printed: {tables}.
"""
OPTIONS = {"show_root_full_path": False, "show_object_full_path": False, "summary": False, "members": False}
OPTIONS |= {"heading_level": 3, "show_bases": False}
# By the folder that holds them.
SECTIONS = {
    "ops": "Operations",
    "models": "Models",
    "studies": "Experiments",
    "specs": "Formats, schemes, kernels and recipes",
    "tools": "Tools",
    "testing": "In your tests: `fb.testing`",
    "migrate": "Old pickles: `fb.migrate`",
}


def public_objects():
    """The functions and classes."""
    checks = [each for name, each in vars(fewbits.testing).items() if name.startswith("assert_")]
    return [each for each in (*(getattr(fb, name) for name in fb.__all__), *checks, fb.migrate.load) if callable(each)]


def render():
    parsing = {"docstring_parser": "google", "docstring_options": {"returns_multiple_items": False}}
    package = griffe.load("fewbits", search_paths=[ROOT / "lib"], **parsing)
    parts = {folder: [f"## {title}\n"] for folder, title in SECTIONS.items()}
    for each in sorted(public_objects(), key=lambda each: (inspect.isclass(each), each.__name__)):
        path = each.__module__.removeprefix("fewbits.")
        described = package[f"{path}.{each.__name__}"]
        parts[path.partition(".")[0]].append(render_object_docs(described, OPTIONS, format_md=True))
    tables = ", ".join(f"`fb.{name}`" for name in fb.__all__ if name.isupper())
    page = "\n".join([OPENING.format(tables=tables), *(part for section in parts.values() for part in section)])
    page = page.replace("```python", "```py")  # a signature is no example to run
    return re.sub(r"\[([\w*\\]+)\]\(#[\w.]+\)", r"\1", page)  # names are linked to anchors that the page lacks


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
