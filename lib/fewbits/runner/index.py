"""The pages around the reports: the index, the manual, and for each notebook a signpost to its report or command."""

import base64
import re
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from ..reporting.resources import index_layout
from .folders import EARLIER, FAILED, read_summary
from .rendering import INTERVAL, Linker, destinations, manual_html, render

Report = dict[str, Any]  # a summary, with the name of its `folder`
MOST_WORDS = 50
ROOT = "../../"  # from a signpost or a page of the manual to the output folder


def _opening(answer: str) -> str:
    """The whole sentences that fit on the first screen: half a sentence could mislead."""
    sentences = re.split(r"(?<=\.) ", answer)
    lengths = accumulate(len(sentence.split()) for sentence in sentences)
    kept = [sentence for sentence, length in zip(sentences, lengths, strict=True) if length <= MOST_WORDS]
    return " ".join(kept if kept == sentences else [*kept, "(More below.)"])


def _named(names: list[str], reports: list[Report]) -> list[Report]:
    return [report for name in names for report in reports if report["name"] == name]


def _answers_to(key: str, reports: list[Report]) -> list[Report]:
    """Each report that gave an answer for this dispute, with that answer in place of its first."""
    answers = []
    for report in reports:
        own = next((answer for answer in report.get("answers", []) if answer.get("dispute") == key), None)
        if own:
            facts = {name: value for name, value in report.items() if name != "figure"}
            answers.append(facts | own | {"brief": own["answer"], "opening": _opening(own["answer"])})
    return answers


def _dispute(key: str, dispute: dict[str, Any], reports: list[Report], strangers: list[Report]) -> dict[str, Any]:
    """A dispute with its `answers` and further `evidence`. `strangers` are the reports of a user's own notebooks."""
    good = [report for report in reports if not report.get("error")]
    failed = [report for report in reports if report.get("error")]
    answers = _answers_to(key, _named(dispute["notebooks"], good))
    offered = _answers_to(key, strangers)
    if not answers:
        answers = offered[:1]
        offered = offered[1:]
    answering = {answer["folder"] for answer in answers}
    related = _named(dispute["notebooks"] + dispute.get("evidence", []), good)
    run = {report["name"] for report in reports}
    return dispute | {
        "answers": [answer | {"label": dispute.get("labels", {}).get(answer["name"])} for answer in answers],
        "evidence": [report for report in related if report["folder"] not in answering] + offered,
        "failed": _named(dispute["notebooks"], failed),
        "not_run": [name for name in dispute["notebooks"] if name not in run],
    }


def _placed_names(layout: dict[str, Any]) -> set[str]:
    names = {name for group in layout["groups"].values() for name in group}
    for dispute in layout["disputes"].values():
        names.update(dispute["notebooks"], dispute.get("evidence", []))
    return names


def _arrange(summaries: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The `disputes`, `groups` and `failed` runs of an index, from each folder's summary."""
    layout = index_layout()
    reports = []
    for folder, summary in summaries.items():
        report = {"name": folder, **summary, "folder": folder, "outdated": folder + FAILED in summaries}
        report["brief"] = INTERVAL.sub("", summary.get("answer", ""))
        report["purpose"] = layout["tools"].get(report["name"])
        reports.append(report)
    good = [report for report in reports if not report.get("error")]
    placed = _placed_names(layout)
    strangers = [report for report in good if report["name"] not in placed]
    disputes = {key: _dispute(key, dispute, reports, strangers) for key, dispute in layout["disputes"].items()}

    in_disputes = {each["folder"] for dispute in disputes.values() for each in dispute["answers"] + dispute["evidence"]}
    groups = {"More questions": [report for report in strangers if report["folder"] not in in_disputes]}
    groups |= {title: _named(names, good) for title, names in layout["groups"].items()}
    return {
        "disputes": disputes,
        "groups": {title: group for title, group in groups.items() if group},
        "failed": [report for report in reports if report.get("error")],
    }


def with_figure(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    """The summary, with its main figure as `image`, in base64, so that a page can hold it."""
    file = folder / "figures" / Path(summary.get("figure", {}).get("file", "")).name
    return summary | {"image": base64.b64encode(file.read_bytes()).decode()} if file.is_file() else summary


def index_page(out: Path) -> str:
    """The disputes and then the other questions, from every report under `out`, whichever run wrote it."""
    summaries = {folder.name: read_summary(folder) for folder in sorted(out.glob("[!.]*"))}
    reports = {name: summary for name, summary in summaries.items() if summary}
    earlier = [summary | {"folder": name} for name, summary in reports.items() if EARLIER in name]
    index = _arrange({name: summary for name, summary in reports.items() if EARLIER not in name})
    for dispute in index["disputes"].values():
        dispute["answers"] = [with_figure(out / answer["folder"], answer) for answer in dispute["answers"]]
    return render("index.html.j2", linker=Linker(), earlier=earlier, **index)


@cache
def _manual_page(name: str) -> str:
    body = manual_html(name, ROOT)
    return render("manual.html.j2", title=body.split("</h1>")[0].striptags(), body=body, root=ROOT)


def _signpost(name: str, out: Path) -> str:
    folder = next((each for each in (name, name + FAILED) if read_summary(out / each)), None)
    return render("signpost.html.j2", name=name, folder=folder, root=ROOT)


def linked_pages(out: Path) -> dict[str, str]:
    """Each page, by its path in the output folder `out`."""
    return {
        path: _manual_page(name) if name.startswith("docs/") else _signpost(name, out)
        for name, path in destinations().items()
    }
