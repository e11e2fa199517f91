"""What an executed notebook says: its answers, findings, numbered figures and tables, and their files."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import nbformat

from ..reporting.live import RECORD

SUMMARIZED = ("file", "alt", "anchor", "csv", "plotted", "code")  # what a summary says of an answer's figure
MOST_LISTED = 5  # findings at the top of a page


def record_of(output: Any) -> Any:
    return output.get("metadata", {}).get(RECORD, {})


def code_anchor(cell_number: int) -> str:
    return f"code-{cell_number}"


def _recorded_outputs(notebook: nbformat.NotebookNode) -> Iterator[tuple[int, Any]]:
    """Each output that `report` made, with the number of its cell."""
    for number, cell in enumerate(notebook.cells):
        yield from ((number, output) for output in cell.get("outputs", []) if record_of(output))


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
            record = record_of(output)
            if record.kind == "notice":
                outline.notices.append(record.text)
            elif record.kind == "findings":
                outline.answers.append({key: value for key, value in record.items() if key not in ("kind", "details")})
                outline.findings += [(detail, "") for detail in record.get("details", [])]
            elif record.kind == "finding":
                outline.findings.append((record.text, record.see or last))
            elif record.kind == "json":
                outline.files[f"{record.name}.json"] = record.json.encode()
            elif record.kind == "code":
                outline.files[f"{record.name}.py"] = record.code.encode()
            elif record.kind in ("figure", "table"):
                last = outline._add_exhibit(record, output)
                if "live" not in notebook.cells[cell_number].metadata.get("tags", []):
                    outline.exhibits[last]["code"] = code_anchor(cell_number)
        outline._link()
        return outline

    def _add_exhibit(self, record: Any, output: Any) -> str:
        anchor = f"{record.kind}-{record.name}"
        exhibit = {"anchor": anchor, "kind": record.kind, "title": record.get("finding")}
        self.exhibits[anchor] = exhibit
        for key, file in (("csv", f"tables/{record.name}.csv"), ("plotted", f"tables/{record.name}_plotted.csv")):
            if key in record:
                exhibit[key] = file
                self.files[file] = record[key].encode()
        if record.kind == "figure":
            exhibit |= {"file": f"figures/{record.name}.png", "alt": record.alt, "image": output.data["image/png"]}
            self.files[exhibit["file"]] = base64.b64decode(exhibit["image"])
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
        """The findings for the top of the page: the first few that no answer or figure's title has said.

        One without evidence to link to is always listed, since the page may have no other place for it.
        """
        titles = {(each["title"], anchor) for anchor, each in self.exhibits.items()}
        said = " ".join(answer.get(part, "") for answer in self.answers for part in ("answer", "advice", "strength"))
        stated = [(text, anchor) for text, anchor in self.findings if (text, anchor) not in titles and text not in said]
        return stated[:MOST_LISTED] + [(text, anchor) for text, anchor in stated[MOST_LISTED:] if not anchor]

    def summary(self) -> dict[str, Any]:
        """For summary.json. The first answer also stands at the top level."""
        first = self.answers[0] if self.answers else {"answer": ""}
        return first | {
            "details": [text for text, _ in self.findings],
            "notices": self.notices,
            "answers": self.answers,
        }
