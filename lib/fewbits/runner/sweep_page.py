"""One parameter swept over several values: a run for each, and their tables gathered."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ..reporting.report import as_text
from . import folders
from .catalogue import Notebook
from .index import with_figure
from .rendering import Linker, render

TABLES = "tables"


def run_folder(parameter: str, value: str) -> str:
    """A name that is safe on any disk, and differs for different values."""
    safe = re.sub(r"[^a-z0-9.]+", "-", value.lower())[-40:].strip(".-")
    suffix = "" if safe == value else f"-{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:6]}"
    return f"{parameter}-{safe}{suffix}"


def _gather(parameter: str, reports: Mapping[str, tuple[Path, dict[str, Any]]]) -> dict[str, bytes]:
    """Each table of one notebook, with the rows of every run under a first column for the swept value."""
    parts: dict[str, list[pd.DataFrame]] = {}
    for value, (folder, summary) in reports.items():
        for file in summary["files"]:
            if file.endswith(".csv"):
                table = pd.read_csv(folder / file, dtype=str, keep_default_na=False)  # as text, so no digit changes
                table.insert(0, f"swept_{parameter}", as_text(value))
                parts.setdefault(Path(file).name, []).append(table)
    return {name: pd.concat(tables).to_csv(index=False, lineterminator="\n").encode() for name, tables in parts.items()}


def write_comparison(
    out: Path, parameter: str, notebooks: Sequence[Notebook], errors: Mapping[str, Mapping[str, str | None]]
) -> None:
    """Write `out/index.html` and `out/tables/`. `errors[value][notebook]` is None for each run that finished."""
    files: dict[str, bytes] = {}
    sections = []
    for notebook in notebooks:
        runs = []
        reports = {}
        for value, outcome in errors.items():
            folder = out / run_folder(parameter, value) / notebook.name
            # After a failure the folder may hold an earlier run's report, which must not be compared.
            summary = None if outcome[notebook.name] else folders.read_summary(folder)
            if summary:
                reports[value] = folder, summary
            shown = with_figure(folder, summary) if summary else {"error": outcome[notebook.name] or "No report."}
            root = f"{folder.parent.name}/"
            page = f"{root}{notebook.name}/{notebook.name}.html"
            runs.append(shown | {"value": value, "page": page, "linker": Linker(root, notebook.name)})
        tables = {f"{notebook.name}/{name}": content for name, content in _gather(parameter, reports).items()}
        files |= tables
        sections.append({"question": notebook.question, "runs": runs, "tables": list(tables)})
    manual = run_folder(parameter, next(iter(errors))) + "/"  # each run's folder has a copy
    page = render("comparison.html.j2", parameter=parameter, sections=sections, root=manual)
    with folders.scratch_in(out) as scratch:
        folders.write_files(scratch / "report", files, {"question": f"Tables by {parameter}"})
        with folders.lock(out):
            folders.swap_in(scratch, [out / TABLES])
            folders.replace_index(scratch, page)
