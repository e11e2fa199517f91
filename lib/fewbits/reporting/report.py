"""What a notebook shows. Each output carries a record in its metadata, from which a run makes its files."""

import base64
import io
import json
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from html import escape
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure
from PIL import Image

from ..base.names import unknown
from ..studies.statistics import Estimate, estimate
from . import words
from .guard import require_fresh_values
from .live import RECORD, status_line
from .panels import Plot
from .resources import index_layout

if TYPE_CHECKING:
    from ..studies.language.studied_model import StudiedModel

PACKAGES = ("fewbits", "torch", "numba", "numpy", "pandas", "scipy", "transformers")
PIXELS_AN_INCH = 200
SHOWN_PIXELS_AN_INCH = 112


def as_text(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def to_csv(frame: pd.DataFrame) -> str:
    return frame.map(as_text).rename(columns=as_text).to_csv(index=False, lineterminator="\n")


def _table_html(frame: pd.DataFrame, prose: bool) -> str:
    readable = frame.rename(columns=lambda column: str(column).replace("_", " "))
    with pd.option_context("display.max_colwidth", None):
        table = readable.to_html(
            index=False, border=0, classes="prose" if prose else None, float_format="{:.6g}".format
        )
    return f'<div class="scroll">{table}</div>'


def _caption_html(caption: str) -> str:
    return f'<p class="caption">{escape(caption)}</p>'


def _show(html: str, plain: str, **record: Any) -> None:
    require_fresh_values()
    display({"text/html": html, "text/plain": plain}, raw=True, metadata={RECORD: record})


def _file_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"{name!r} becomes a file name, so use letters, digits, - and _ only.")
    return name


def notice(text: str) -> None:
    """Warn the reader of what the inputs lack. The exported report shows it at the top."""
    _show(f"<p><strong>{escape(text)}</strong></p>", text, kind="notice", text=text)


def notices(subject: "StudiedModel") -> None:
    """A `notice` for each thing that the model or its text lacks."""
    for text in dict.fromkeys(subject.notices):
        notice(text)


def progress() -> Callable[[int, int], None]:
    """A line that counts finished jobs, and goes when all are. It needs no widget."""
    say = status_line()
    start = time.monotonic()

    def show(done: int, total: int) -> None:
        elapsed = timedelta(seconds=round(time.monotonic() - start))
        say(f"{done} of {total} jobs finished, after {elapsed}" if done < total else "")

    return show


def table(
    name: str,
    data: pd.DataFrame,
    caption: str,
    shown: pd.DataFrame | None = None,
    prose: bool = False,
    folded: bool = False,
) -> None:
    """Show `shown`, or else `data`, wrapping its lines if it is `prose`. A run saves `data` as `name`.csv.

    Of a `folded` table the page shows the caption, until it is opened.
    """
    shown = data if shown is None else shown
    html = _caption_html(caption) + _table_html(shown, prose)
    plain = f"{caption}\n{shown.to_string(index=False)}"
    _show(html, plain, kind="table", name=_file_name(name), csv=to_csv(data), folded=folded)


def formatted(frame: pd.DataFrame, **formats: Callable[[Any], str] | str) -> pd.DataFrame:
    """For a table's `shown`: columns put through a function of `words`, or a format like ".2f". NaN is left blank."""
    texts = {
        column: frame[column].map(f"{{:{how}}}".format if isinstance(how, str) else how, na_action="ignore")
        for column, how in formats.items()
    }
    return frame.assign(**{column: text.astype(object).fillna("") for column, text in texts.items()})


def _spread(cells: pd.DataFrame, across: str | None) -> pd.DataFrame:
    """The index becomes columns, and each value of its level `across` gets columns of its own."""
    if across is None:
        return cells.reset_index()
    parts = {value: part.droplevel(across) for value, part in cells.groupby(level=across, sort=False)}
    wide = pd.concat(parts, axis=1, sort=False).fillna("")
    names = [f"{value}: {column}" if cells.shape[1] > 1 else value for value, column in wide.columns]
    return wide.set_axis(names, axis=1).reset_index()


def means(
    name: str,
    data: pd.DataFrame,
    by: Sequence[str],
    caption: str,
    across: str | None = None,
    folded: bool = True,
    **units: str,
) -> None:
    """A `table` of each group's mean ± its 95% interval, for each column in `units` ("%", or "" for a number).

    The values of the column `across` become columns. The CSV has every row of `data`.
    """
    groups = data.groupby([*by, across] if across else list(by), sort=False)
    cells = {
        column: groups[column].agg(lambda values, unit=unit: words.with_interval(estimate(values), unit))
        for column, unit in units.items()
    }
    table(name, data, caption, _spread(pd.DataFrame(cells), across), folded=folded)


def estimates(
    name: str,
    data: pd.DataFrame,
    by: Sequence[str],
    caption: str,
    across: str | None = None,
    unit: str = "",
    folded: bool = True,
    heading: str = "mean",
) -> None:
    """Like `means`, for rows that already hold `mean`, `low` and `high`, with the mean midway."""
    rows = data.set_index([*by, across] if across else list(by))
    cells = rows.apply(lambda row: words.with_interval(Estimate.of(row), unit), axis=1).to_frame(heading)
    table(name, data, caption, _spread(cells, across), folded=folded)


def matrices(name: str, tensors: Mapping[str, Any], caption: str) -> None:
    """A `table` of small matrices, one to a row."""
    rows = [
        {"matrix": label} | {f"[{i},{j}]": value for (i, j), value in np.ndenumerate(matrix.tolist())}
        for label, matrix in tensors.items()
    ]
    data = pd.DataFrame(rows)
    table(name, data, caption, formatted(data, **dict.fromkeys(data.columns[1:], ".4g")))


def _png(drawn: Figure) -> str:
    """In base64. A palette makes it a third of the size, and a run holds each figure three times."""
    full = io.BytesIO()
    small = io.BytesIO()
    drawn.savefig(full, format="png", dpi=PIXELS_AN_INCH, pil_kwargs={"compress_level": 0})
    Image.open(full).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(small, "png")
    return base64.b64encode(small.getvalue()).decode()


def figure(
    name: str, drawn: Figure, data: pd.DataFrame | None = None, title: str = "", note: str = "", folded: bool = False
) -> None:
    """Show a figure. A run saves it as `name`.png, what it plots as `name`_plotted.csv, and `data` as `name`.csv.

    A `title` states a finding, and the `note` says how the numbers were obtained. Of a `folded` figure the page shows
    the title, until it is opened, and the summary does not count that title as a finding.
    """
    require_fresh_values()
    record: dict[str, Any] = {"kind": "figure", "name": _file_name(name), "finding": title}
    if folded:
        record |= {"folded": True, "title": title, "finding": ""}
    if isinstance(drawn, Plot):
        drawn.head(title or drawn.get_suptitle().replace("\n", " "), note or drawn.note)
        note = drawn.note
        if drawn.rows is not None:
            record["plotted"] = to_csv(drawn.rows)
    elif title:
        drawn.suptitle(f"{title}\n{note}".strip(), wrap=True, parse_math=False)
    if data is not None:
        record["csv"] = to_csv(data)
    alt = f"{title or drawn.get_suptitle()} {note}".replace("\n", " ").strip()
    record["alt"] = alt
    shown = {"alt": alt, "width": round(SHOWN_PIXELS_AN_INCH * drawn.get_figwidth())}
    display({"image/png": _png(drawn), "text/plain": alt}, raw=True, metadata={RECORD: record, "image/png": shown})


def _show_file(kind: str, name: str, text: str, caption: str, folded: bool) -> None:
    html = f"{_caption_html(caption)}<pre>{escape(text)}</pre>"
    _show(html, f"{caption}\n{text}", kind=kind, name=_file_name(name), folded=folded, **{kind: text})


def json_file(name: str, value: Any, caption: str, folded: bool = False) -> None:
    """Show `value` as JSON. A run saves it as `name`.json. `folded` is as for a `table`."""
    _show_file("json", name, json.dumps(value, indent=1), caption, folded)


def code_file(name: str, text: str, caption: str, folded: bool = False) -> None:
    """Show lines of Python for the reader to copy. A run saves them as `name`.py. `folded` is as for a `table`."""
    _show_file("code", name, text, caption, folded)


def finding(text: str, see: str = "") -> None:
    """One sentence of result, which must make sense out of its place.

    The page also lists the first five at the top, each linked to the figure or table `see`, or to the last one shown.
    """
    _show(f'<p class="finding"><strong>{escape(text)}</strong></p>', text, kind="finding", text=text, see=see)


def answer(text: str, figure: str = "", advice: str = "", trust: str = "", dispute: str = "") -> None:
    """What the page opens with: the answer, the name of the figure that shows it, what to do, how far to trust it.

    With a `dispute` of data/index.yaml, the index may give it as that dispute's answer. A notebook may give several.
    """
    disputes = index_layout()["disputes"]
    if dispute and dispute not in disputes:
        raise ValueError(unknown("dispute", dispute, disputes))
    parts = {"What to do.": advice, "How far to trust it.": trust}
    html = f"<h2>{escape(disputes[dispute]['question']) if dispute else 'The answer'}</h2>"
    html += f"<p><strong>{escape(text)}</strong></p>"
    html += "".join(f"<p><em>{label}</em> {escape(part)}</p>" for label, part in parts.items() if part)
    record = {"answer": text, "figure": figure, "advice": advice, "strength": trust, "dispute": dispute}
    _show(html, "\n".join([text, advice, trust]), kind="findings", **record)


def provenance(
    settings: dict[str, Any], subject: "StudiedModel | None" = None, hashes: dict[str, str] | None = None
) -> None:
    """Versions, parameters, seeds and input hashes."""
    rows = [("version", "python", platform.python_version())]
    rows += [("version", package, version(package)) for package in PACKAGES]
    rows += [("parameter", name, str(value)) for name, value in settings.items()]
    digests = (subject.hashes if subject else {}) | (hashes or {})
    rows += [("SHA-256", name, digest) for name, digest in digests.items()]
    used = pd.DataFrame(rows, columns=["kind", "name", "value"])
    table("provenance", used, "The versions, parameters and inputs of this run.", folded=True)
