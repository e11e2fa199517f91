"""From an executed notebook to its report: a self-contained page, tables, figures and a summary."""

import base64
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import nbformat
from markupsafe import Markup

from ..reporting.live import RECORD
from ..reporting.resources import index_layout
from .folders import SUMMARY, write_files
from .rendering import Linker, code_html, markdown_html, render

LEFT_OUT = {"live", "papermill-error-cell-tag"}  # tags of cells that a page does not show
FOLDS = {
    "parameters": "The parameters, and their defaults",
    "injected-parameters": "The values that this run was given",
    "validation": "Check the parameters",
}
SUMMARIZED = ("file", "alt", "anchor", "csv", "plotted", "code")  # what a summary says of an answer's figure
SUFFIXES = {"json": ".json", "code": ".py"}  # of the files that hold text to copy
MOST_LISTED = 5  # findings at the top of a page


def _record_of(output: Any) -> Any:
    return output.get("metadata", {}).get(RECORD, {})


def _code_anchor(cell_number: int) -> str:
    return f"code-{cell_number}"


def _recorded_outputs(notebook: nbformat.NotebookNode) -> Iterator[tuple[int, Any]]:
    """Each output that `report` made, with the number of its cell."""
    for number, cell in enumerate(notebook.cells):
        yield from ((number, output) for output in cell.get("outputs", []) if _record_of(output))


@dataclass
class Outline:
    answers: list[dict[str, Any]] = field(default_factory=list)
    findings: list[tuple[str, str]] = field(default_factory=list)  # the text, and the anchor of its evidence
    notices: list[str] = field(default_factory=list)
    exhibits: dict[str, dict[str, Any]] = field(default_factory=dict)  # figures and tables, by anchor
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, notebook: nbformat.NotebookNode) -> "Outline":
        outline = cls()
        last = ""  # the anchor of the latest figure or table
        for cell_number, output in _recorded_outputs(notebook):
            record = _record_of(output)
            if record.kind == "notice":
                outline.notices.append(record.text)
            elif record.kind == "findings":
                outline.answers.append({key: value for key, value in record.items() if key != "kind"})
            elif record.kind == "finding":
                outline.findings.append((record.text, record.see or last))
            elif record.kind in SUFFIXES:
                record.file = outline._add_file(record.name, SUFFIXES[record.kind], record[record.kind].encode())
            elif record.kind in ("figure", "table"):
                last = outline._add_exhibit(record, output)
                if "live" not in notebook.cells[cell_number].metadata.get("tags", []):
                    outline.exhibits[last]["code"] = _code_anchor(cell_number)
        outline._link()
        return outline

    def _add_file(self, stem: str, suffix: str, content: bytes) -> str:
        """Returns its name, which gains a number if another file has it, in any letter case."""
        taken = {name.lower(): held for name, held in self.files.items()} | {SUMMARY: b""}
        names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
        name = next(name for name in names if taken.get(name.lower(), content) == content)
        self.files[name] = content
        return name

    def _add_exhibit(self, record: Any, output: Any) -> str:
        if f"{record.kind}-{record.name}" in self.exhibits:  # the text's links lead to the first of that name
            record.name += f"-{len(self.exhibits) + 1}"
        anchor = f"{record.kind}-{record.name}"
        exhibit = {"anchor": anchor, "kind": record.kind, "title": record.get("finding")}
        self.exhibits[anchor] = exhibit
        for key, stem in (("csv", record.name), ("plotted", f"{record.name}_plotted")):
            if key in record:
                exhibit[key] = self._add_file(f"tables/{stem}", ".csv", record[key].encode())
        if record.kind == "figure":
            exhibit |= {"alt": record.alt, "image": output.data["image/png"]}
            exhibit["file"] = self._add_file(f"figures/{record.name}", ".png", base64.b64decode(exhibit["image"]))
            if record.get("finding"):
                self.findings.append((record.finding, anchor))
        return anchor

    def _anchor(self, name: str, *prefixes: str) -> str:
        anchor = next((prefix + name for prefix in prefixes if prefix + name in self.exhibits), "")
        if name and not anchor:
            self.notices.append(f"The text points to {name!r}, but the notebook shows no figure of that name.")
        return anchor

    def _link(self) -> None:
        """Turn names into anchors, and number the exhibits as the page shows them: the answers' figures first."""
        leading = [self._anchor(answer.pop("figure"), "figure-") for answer in self.answers]
        counts = {"figure": 0, "table": 0}
        for anchor in dict.fromkeys([*filter(None, leading), *self.exhibits]):
            exhibit = self.exhibits[anchor]
            counts[exhibit["kind"]] += 1
            exhibit |= {"label": f"{exhibit['kind'].title()} {counts[exhibit['kind']]}", "leads": anchor in leading}
        for answer, anchor in zip(self.answers, leading, strict=True):
            if anchor:
                answer["figure"] = {key: value for key, value in self.exhibits[anchor].items() if key in SUMMARIZED}
        self.findings = [(text, self._anchor(see, "", "figure-", "table-")) for text, see in self.findings]

    @property
    def listed(self) -> list[tuple[str, str]]:
        """The findings for the top of the page: the first few that no answer or figure's title has said."""
        titles = {(each["title"], anchor) for anchor, each in self.exhibits.items()}
        said = " ".join(answer.get(part, "") for answer in self.answers for part in ("answer", "advice", "strength"))
        stated = [(text, anchor) for text, anchor in self.findings if (text, anchor) not in titles and text not in said]
        return stated[:MOST_LISTED]

    def summary(self) -> dict[str, Any]:
        """For summary.json. The first answer also stands at the top level."""
        first = self.answers[0] if self.answers else {"answer": ""}
        return first | {
            "details": [text for text, _ in self.findings],
            "notices": self.notices,
            "answers": self.answers,
        }


def _label_and_code(cell: Any) -> tuple[str, str]:
    """The label of a cell's fold comes from its tag, or else is the comment that it starts with."""
    for tag in cell.metadata.get("tags", []):
        if tag in FOLDS:
            return FOLDS[tag], cell.source
    comment = re.match(r"# (.+?)\.?(\n|$)", cell.source)
    return (comment[1], cell.source[comment.end() :]) if comment else ("", cell.source)


def _shown_cell(cell: Any, number: int, linker: Linker) -> dict[str, Any]:
    if cell.cell_type == "markdown":
        return {"prose": linker.html(markdown_html(cell.source, cell.get("attachments")))}
    label, code = _label_and_code(cell)
    return {
        "anchor": _code_anchor(number),
        "label": label,
        "code": code_html(code),
        "open": "shown" in cell.metadata.get("tags", []),
        "outputs": [(_record_of(output), output) for output in cell.outputs],
    }


def _is_shown(cell: Any) -> bool:
    return cell.cell_type != "raw" and bool(cell.source.strip()) and LEFT_OUT.isdisjoint(cell.metadata.get("tags", []))


def _sections(cells: list[dict[str, Any]]) -> list[tuple[Markup, str]]:
    """The anchor and the title of each second-level heading."""
    prose = "".join(cell.get("prose", "") for cell in cells)
    headings = re.findall(r'<h2 id="([^"]+)">(.*?)<a class="anchor-link"', prose)
    return [(Markup(anchor), Markup(title).striptags()) for anchor, title in headings]


def _page(notebook: nbformat.NotebookNode, summary: dict[str, Any], outline: Outline) -> str:
    cells = {number: cell for number, cell in enumerate(copy.deepcopy(notebook.cells)) if _is_shown(cell)}
    first = next(iter(cells.values()))
    if first.cell_type == "markdown":
        first.source = first.source.partition("\n")[2]  # the title goes above the answer
    linker = Linker("../", summary["name"])
    shown = [_shown_cell(cell, number, linker) for number, cell in cells.items()]
    return render(
        "report.html.j2",
        summary=summary,
        outline=outline,
        cells=shown,
        sections=_sections(shown),
        disputes=index_layout()["disputes"],
        linker=linker,
    )


def _is_transient(output: Any) -> bool:
    """Whether it only shows progress. Each line of a bar on stderr starts with a carriage return."""
    is_bar = output.get("name") == "stderr" and all(line[:1] in "\r" for line in output.text.split("\n"))
    return is_bar or _record_of(output).get("kind") == "transient"


def write_report(notebook: nbformat.NotebookNode, facts: dict[str, Any], folder: Path) -> None:
    """Fill `folder`. `facts` gives the run's name, question, profile, parameters, finishing time and error."""
    notebook = copy.deepcopy(notebook)
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if not _is_transient(output)]
    notebook.metadata.pop("widgets", None)  # the state of explorers, which need a live kernel
    outline = Outline.read(notebook)
    summary = facts | outline.summary()
    pages = {"ipynb": nbformat.writes(notebook), "html": _page(notebook, summary, outline)}
    files = {f"{facts['name']}.{suffix}": text.encode() for suffix, text in pages.items()}
    write_files(folder, outline.files | files, summary)
