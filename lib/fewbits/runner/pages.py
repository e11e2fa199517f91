"""From an executed notebook to its files: a self-contained page, tables, figures and a summary."""

import base64
import copy
import re
from pathlib import Path
from typing import Any

import nbformat
from markupsafe import Markup

from ..reporting.resources import index_layout
from .folders import EARLIER, read_summary, write_files
from .index import arrange
from .links import Linker
from .outline import Outline, code_anchor, record_of
from .rendering import code_html, markdown_html, render

LEFT_OUT = {"live", "papermill-error-cell-tag"}  # tags of cells that a page does not show
FOLDS = {
    "parameters": "The parameters, and their defaults",
    "injected-parameters": "The values that this run was given",
    "validation": "Check the parameters",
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
        "anchor": code_anchor(number),
        "label": label,
        "code": code_html(code),
        "open": "shown" in cell.metadata.get("tags", []),
        "outputs": [(record_of(output), output) for output in cell.outputs],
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


def write_report(notebook: nbformat.NotebookNode, facts: dict[str, Any], folder: Path) -> None:
    """Fill `folder`. `facts` gives the run's name, question, profile, parameters, finishing time and error."""
    notebook = copy.deepcopy(notebook)
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if record_of(output).get("kind") != "transient"]
    notebook.metadata.pop("widgets", None)  # the state of explorers, which need a live kernel
    outline = Outline.read(notebook)
    summary = facts | outline.summary()
    pages = {"ipynb": nbformat.writes(notebook), "html": _page(notebook, summary, outline)}
    files = {f"{facts['name']}.{suffix}": text.encode() for suffix, text in pages.items()}
    write_files(folder, outline.files | files, summary)


def with_figure(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    """The summary, with its main figure as `image`, in base64, so that a page can hold it."""
    file = folder / "figures" / Path(summary.get("figure", {}).get("file", "")).name
    return summary | {"image": base64.b64encode(file.read_bytes()).decode()} if file.is_file() else summary


def index_page(out: Path) -> str:
    """The disputes and then the other questions, from every report under `out`, whichever run wrote it."""
    summaries = {folder.name: read_summary(folder) for folder in sorted(out.glob("[!.]*"))}
    reports = {name: summary for name, summary in summaries.items() if summary}
    earlier = [summary | {"folder": name} for name, summary in reports.items() if EARLIER in name]
    index = arrange({name: summary for name, summary in reports.items() if EARLIER not in name})
    for dispute in index["disputes"].values():
        dispute["answers"] = [with_figure(out / answer["folder"], answer) for answer in dispute["answers"]]
    return render("index.html.j2", linker=Linker(), earlier=earlier, **index)
