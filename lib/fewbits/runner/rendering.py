"""Templates, Markdown, code and the manual as HTML, in which a mention of a notebook or of the manual is a link.

A mention, like `11_mismatch` or `docs/running.md`, leads into one folder beside the reports. Every run fills it, so
the link works whichever notebooks were run.
"""

import base64
import posixpath
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from bs4 import BeautifulSoup, Comment
from markupsafe import Markup, escape
from nbconvert.filters import strip_ansi
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from ..files.bundled import DOCS, NOTEBOOKS
from .folders import LINKED

TEMPLATES = Path(__file__).parent / "templates"
INTERVAL = re.compile(r" \[[-+−\d.%e]+, [-+−\d.%e]+\]")  # as an `Estimate` formats itself
GLOSSARY = "docs/glossary.md"
# Not as part of a longer name or path, which would be a user's file.
MENTION = re.compile(r"(?<![\w/\\.-])(\d\d_\w+|docs/[\w-]+\.md(?:#[\w-]+)?)(?![\w/\\-]|\.\w)")
UNLINKED_TAGS = ["a", "pre", "script", "style"]


@cache
def destinations() -> dict[str, str]:
    """Each name that can be linked, and its page's path in an output folder."""
    reports = {path.stem: f"{LINKED}/reports/{path.stem}.html" for path in sorted(NOTEBOOKS.glob("[0-9]*.ipynb"))}
    manual = {f"docs/{path.name}": f"{LINKED}/docs/{path.stem}.html" for path in sorted(DOCS.glob("*.md"))}
    return reports | manual


@dataclass(frozen=True)
class Linker:
    root: str = ""  # the way from the page to its output folder, such as "../"
    own_name: str = ""  # a page does not link to itself

    def address(self, mention: str) -> str | None:
        name, mark, fragment = mention.partition("#")
        if name == self.own_name or name not in destinations():
            return None
        return self.root + destinations()[name] + mark + fragment

    def _anchor(self, mention: re.Match[str]) -> str:
        address = self.address(mention[0])
        return Markup('<a href="{}">{}</a>').format(address, mention[0]) if address else mention[0]

    def text(self, text: str) -> Markup:
        """Plain text as HTML, with its mentions linked and what is between backticks shown as code."""
        html = re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text)))
        return Markup(MENTION.sub(self._anchor, html))

    def html(self, html: str) -> Markup:
        """HTML with the mentions in its running text linked."""
        if not MENTION.search(html):
            return Markup(html)
        soup = BeautifulSoup(html, "html.parser")
        for text in soup.find_all(string=MENTION):
            if not (isinstance(text, Comment) or text.find_parent(UNLINKED_TAGS)):
                linked = MENTION.sub(self._anchor, str(escape(str(text))))
                text.replace_with(BeautifulSoup(linked, "html.parser"))
        return Markup(soup.decode())


def markdown_html(source: str, attachments: Any = None) -> str:
    renderer = IPythonRenderer(escape=False, attachments=attachments, anchor_link_text="#")
    return MarkdownWithMath(renderer=renderer).render(source)


def code_html(source: str) -> Markup:
    return Markup(highlight(source, PythonLexer(), HtmlFormatter()))


def _name_headings(soup: BeautifulSoup) -> None:
    """Give them the anchors that GitHub does, which the manual's links are written for."""
    seen: Counter[str] = Counter()
    for heading in soup.select("h1, h2, h3, h4, h5, h6"):
        for link in heading.select("a.anchor-link"):
            link.decompose()
        anchor = re.sub(r"[^\w -]", "", heading.get_text().strip().lower()).replace(" ", "-")
        heading["id"] = f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def _redirect_links(soup: BeautifulSoup, linker: Linker) -> None:
    """A link to another file of the repository goes to its page here, or if it has none, becomes text."""
    for link in soup.select("a[href]"):
        href = str(link["href"])
        if href.startswith(("https:", "#")):
            continue
        path = posixpath.normpath(f"docs/{href}")
        address = linker.address(path) or linker.address(Path(path).stem)
        if address:
            link["href"] = address
        else:
            link.unwrap()


@cache
def manual_html(name: str, root: str) -> Markup:
    """A page of the manual, like `docs/running.md`, for a page from which `root` leads to the output folder."""
    soup = BeautifulSoup(markdown_html((DOCS.parent / name).read_text(encoding="utf-8")), "html.parser")
    _name_headings(soup)
    _redirect_links(soup, Linker(root))
    for table in soup.select("table"):
        table.wrap(soup.new_tag("div", attrs={"class": "scroll"}))
    return Linker(root, name).html(soup.decode())


def _glossary(root: str) -> Markup:
    """Without its title, to stand at the foot of a page."""
    return manual_html(GLOSSARY, root).partition(Markup("</h1>"))[2]


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True)
    environment.filters["strip_ansi"] = strip_ansi
    environment.tests["with_intervals"] = INTERVAL.search
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.globals["glossary"] = _glossary
    return environment


@cache
def _css() -> str:
    return (TEMPLATES / "style.css").read_text(encoding="utf-8") + HtmlFormatter().get_style_defs(".highlight")


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(css=_css(), **values)
