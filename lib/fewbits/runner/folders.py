"""Output folders: what is in them is replaced whole or not at all, and only if the new run makes it again."""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..reporting.parameters import ParameterError

SUMMARY = "summary.json"
SUMMARY_VERSION = 1
FAILED = ".failed"  # ends the name of a failed run's folder
EARLIER = ".earlier-"  # and a number: in the name of what was kept aside
SCRATCH = ".fewbits-running-"
LOCK = ".fewbits-lock"
LINKED = "fewbits-pages"  # the folder that links in reports lead to
LINKED_MARK = ".written-by-fewbits"
_SEALED = "Each page ends with its SHA-256."  # what that mark says
# How every index of ours starts. A title alone would not do: a user's own page may be about fewbits too.
_OUR_INDEX = re.compile(
    rb"<!DOCTYPE html>\s+<html lang=\"en\">\s+<head>\s+(<meta [^>]*>\s+){2}"
    rb"<meta [^>]*\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\s+"
    rb"<title>fewbits: (questions and answers|a sweep over [^<]+)</title>"
)
_SEAL = re.compile(rb"(.*)<!-- SHA-256 (\w+) -->\n", re.DOTALL)  # ends a page that no summary lists


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The summary of a report's folder; None if the folder is not one of ours."""
    try:
        summary = json.loads((folder / SUMMARY).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and {"version", "question", "files"} <= summary.keys() else None


def _digest_of_all(summary: dict[str, Any], files: dict[str, bytes]) -> str:
    facts = {key: value for key, value in summary.items() if key != "sha256"}
    return _digest(json.dumps([facts, [_digest(files[name]) for name in sorted(files)]]).encode())


def write_files(folder: Path, files: dict[str, bytes], summary: dict[str, Any]) -> None:
    """Write `files`, and a summary that lists them as ours."""
    listing = {"version": SUMMARY_VERSION, **summary, "files": sorted(files)}
    listing["sha256"] = _digest_of_all(listing, files)
    for name, content in (files | {SUMMARY: json.dumps(listing, indent=1).encode()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def prepare(out: Path, names: Iterable[str]) -> None:
    """Create `out` for the folders `names`, refusing to replace anything in it that a run did not write."""
    for name in names:
        for folder in (out / name, out / (name + FAILED)):
            if folder.exists() and read_summary(folder) is None:
                raise ParameterError(f"{folder} exists and is not a report. Move it, or choose another --out.")
    linked = out / LINKED
    if linked.exists() and not (linked / LINKED_MARK).exists():
        raise ParameterError(f"{linked} exists and no run wrote it. Move it, or choose another --out.")
    index = out / "index.html"
    if index.exists() and not (index.is_file() and _OUR_INDEX.match(index.read_bytes())):
        raise ParameterError(f"{index} exists and is not an index of reports. Move it, or choose another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise ParameterError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None


def lock(out: Path) -> FileLock:
    return FileLock(out / LOCK)


def _restore(attic: Path, out: Path) -> None:
    """Put back the reports that a swap moved aside and did not replace."""
    for folder in attic.glob("*"):
        if not (out / folder.name).exists():
            folder.rename(out / folder.name)


def _clear_abandoned(out: Path) -> None:
    """Remove what killed runs left. A live run holds the lock in its scratch folder."""
    for folder in out.glob(f"{SCRATCH}*"):
        try:
            with FileLock(folder / "alive", timeout=0):
                if (folder / "report").exists():
                    _restore(folder / "attic", out)
        except (Timeout, PermissionError):
            continue
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def scratch_in(out: Path) -> Iterator[Path]:
    """A folder to build in, on the same disk as `out` so that renaming is enough."""
    with lock(out):
        _clear_abandoned(out)
        scratch = Path(tempfile.mkdtemp(dir=out, prefix=SCRATCH))
        alive = FileLock(scratch / "alive")
        alive.acquire()
    try:
        yield scratch
    finally:
        with lock(out):
            alive.release()
            shutil.rmtree(scratch, ignore_errors=True)


def _added_files(folder: Path) -> list[Path]:
    """What the user put in a report's folder, relative to it."""
    summary = read_summary(folder)
    ours = {*summary["files"], SUMMARY} if summary else set()
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path for path in paths if path.as_posix() not in ours]


def _is_expendable(folder: Path, successor: dict[str, Any]) -> bool:
    """Whether it is as a run wrote it, and that run failed or had the successor's settings."""
    summary = read_summary(folder) or {}
    try:
        files = {name: (folder / name).read_bytes() for name in summary.get("files", [])}
    except OSError:
        return False
    is_repeated = all(summary.get(key) == successor.get(key) for key in ("profile", "parameters"))
    return summary.get("sha256") == _digest_of_all(summary, files) and (is_repeated or bool(summary.get("error")))


def _keep_aside(path: Path, suffix: str = "") -> None:
    """Under a new name in the same folder, so that its links still work."""
    names = (f"{path.name.removesuffix(suffix)}{EARLIER}{number}{suffix}" for number in count(1))
    aside = next(each for each in map(path.with_name, names) if not os.path.lexists(each))
    path.rename(aside)
    print(f"fewbits: the earlier {path.name} is kept as {aside}.", file=sys.stderr)


def swap_in(scratch: Path, outdated: list[Path]) -> None:
    """Rename `scratch/report` to the first of `outdated`. It inherits the user's files from them all.

    One that was edited, or that holds the results of other settings, is kept aside.
    """
    fresh = scratch / "report"
    attic = scratch / "attic"
    present = [folder for folder in outdated if folder.exists()]
    for folder in present:
        for path in _added_files(folder):
            copy = fresh / path
            while copy.exists():
                copy = copy.with_name(f"kept-{copy.name}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / path, copy, follow_symlinks=False)
    successor = read_summary(fresh) or {}
    attic.mkdir()
    try:
        for folder in present:
            if _is_expendable(folder, successor):
                folder.rename(attic / folder.name)
            else:
                _keep_aside(folder)
        fresh.rename(outdated[0])
    finally:
        if fresh.exists():  # interrupted between the renames
            _restore(attic, scratch.parent)


def _is_as_written(page: Path) -> bool:
    sealed = _SEAL.fullmatch(page.read_bytes())
    return sealed is not None and _digest(sealed[1]) == sealed[2].decode()


def _replace_page(scratch: Path, path: str, page: str) -> None:
    target = scratch.parent / path
    target.parent.mkdir(exist_ok=True)
    content = page.encode()
    (scratch / "page.html").write_bytes(content + f"<!-- SHA-256 {_digest(content)} -->\n".encode())
    if target.exists() and not _is_as_written(target):
        _keep_aside(target, ".html")
    (scratch / "page.html").replace(target)


def replace_index(scratch: Path, page: str) -> None:
    _replace_page(scratch, "index.html", page)


def replace_linked(scratch: Path, pages: dict[str, str]) -> None:
    """Put each page in place whole. Its path starts with LINKED, and whatever else is in that folder stays."""
    linked = scratch.parent / LINKED
    mark = linked / LINKED_MARK
    if linked.exists() and not (mark.exists() and mark.read_text() == _SEALED):  # no page would show an edit
        _keep_aside(linked)
    if not linked.exists():
        (scratch / LINKED).mkdir()
        (scratch / LINKED / LINKED_MARK).write_text(_SEALED)
        (scratch / LINKED).rename(linked)
    for path, page in pages.items():
        _replace_page(scratch, path, page)
