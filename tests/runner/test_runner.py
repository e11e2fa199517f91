"""Batch runs, on small notebooks made for the purpose."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import nbformat
import pandas as pd
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from fewbits.runner import catalogue, cli, execution, folders
from support import ROOT

VALIDATION = """from fewbits.reporting import parameters as p
settings = p.check(globals(), note=p.text("text"), fate=p.text("text"))"""
BODY = """import sys, pandas as pd
from fewbits.reporting import report
report.table("notes", pd.DataFrame({"note": [note], "python": [sys.executable]}), note)
report.table("numbers", pd.DataFrame({"x": [-0.1, 1 / 3]}), "")
report.answer(note)"""
ENDING = """import os, pathlib, time
if fate == "raise": raise ValueError("it <broke>")
if fate == "die": os._exit(1)
if fate == "forget": cycle = [open("unclosed.txt", "w")]; cycle.append(cycle); cycle[0].write("kept")
if fate == "bloat": print("x" * 10**6)
if fate == "hang": pathlib.Path("kernel.pid").write_text(str(os.getpid())); time.sleep(600)"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    folder = tmp_path / "suite"
    folder.mkdir()
    for name, ending in (("01_frail", ENDING), ("02_sturdy", "pass")):
        cells = [
            new_markdown_cell(f"# Is {name} fine?"),
            new_code_cell('note = "first"\nfate = "live"', metadata={"tags": ["parameters"]}),
            new_code_cell(VALIDATION, metadata={"tags": ["validation"]}),
            new_code_cell(BODY),
            new_code_cell(ending),
        ]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), folder / f"{name}.ipynb")
    monkeypatch.setattr(catalogue.all_notebooks, "__defaults__", (folder, ()))
    monkeypatch.chdir(tmp_path)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_failure_keeps_the_good_report_and_its_own_output_and_others_finish(suite, tmp_path, capsys):
    out = tmp_path / "reports" / "latest"
    assert cli.main(["run", "frail", "-p", "fate", "forget"]) == 0
    assert (tmp_path / "unclosed.txt").read_text() == "kept"
    (out / "01_frail" / "tables" / "mine.txt").write_text("my own notes")
    good = contents(out / "01_frail")

    for fate, message in (("raise", "ValueError: it &lt;broke&gt;"), ("die", "DeadKernelError")):
        assert cli.main(["run", "-p", "fate", fate, "-p", "note", fate]) == 1
        assert "01_frail failed" in capsys.readouterr().err
        assert contents(out / "01_frail") == good
        assert fate in (out / "01_frail.failed" / "tables" / "notes.csv").read_text()
        assert message in (out / "01_frail.failed" / "01_frail.html").read_text()
        assert message in (out / "index.html").read_text()
        assert json.loads((out / "02_sturdy" / "summary.json").read_text())["answer"] == fate

    assert cli.main(["run", "frail"]) == 0
    assert not list(out.glob("*.failed*"))
    assert sorted(contents(out / "01_frail.earlier-1").values()) == sorted(good.values())
    assert (out / "01_frail" / "tables" / "mine.txt").read_text() == "my own notes"
    assert "Is 02_sturdy fine?" in (out / "index.html").read_text()


def test_text_stays_text_and_the_kernel_is_this_python(suite, tmp_path, monkeypatch):
    other = tmp_path / "jupyter" / "kernels" / "python3"
    other.mkdir(parents=True)
    (other / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "x", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    note, out = "=1+1 <script>alert('é\\n\"')</script> {{ 7*7 }}\n$(x)", tmp_path / "out {a} b"

    assert cli.main(["run", "sturdy", "-p", "note", note, "--out", str(out)]) == 0
    assert json.loads((out / "02_sturdy" / "summary.json").read_text())["answer"] == note
    for page in (out / "index.html", out / "02_sturdy" / "02_sturdy.html"):
        assert "<script" not in page.read_text()
        assert "&lt;script&gt;" in page.read_text()
    table = (out / "02_sturdy" / "tables" / "notes.csv").read_text()
    assert table.splitlines()[1].startswith("\"'=1+1")
    assert table.strip().endswith(sys.executable)


@pytest.mark.parametrize("taken", ["01_frail/thesis.tex", "index.html", f"{folders.LINKED}/mine.html"])
def test_files_that_no_run_wrote_are_never_replaced(suite, tmp_path, capsys, taken):
    (tmp_path / taken).parent.mkdir(exist_ok=True)
    mine = '<!DOCTYPE html>\n<html lang="en">\n<head>\n<title>fewbits: questions and answers</title>mine'
    (tmp_path / taken).write_text(mine)
    assert cli.main(["run", "--out", "."]) == 2
    assert "choose another --out" in capsys.readouterr().err
    assert (tmp_path / taken).read_text() == mine


@pytest.fixture
def rerun(suite, tmp_path, monkeypatch):
    """Runs a notebook into `out` without a kernel, and returns what is kept aside there."""
    monkeypatch.setattr(execution, "_execute", lambda notebook, *_: (nbformat.read(notebook.path, 4), None))

    def run(*arguments):
        assert cli.main(["run", "sturdy", "--out", "out", *arguments]) == 0
        return sorted((tmp_path / "out").rglob(f"*{folders.EARLIER}*"))

    return run


@pytest.mark.parametrize("other", [["--profile", "smoke"], ["--profile", "full", "-p", "note", "other"]])
def test_a_report_of_other_settings_is_kept_aside_and_a_repeated_one_is_not(rerun, tmp_path, capsys, other):
    assert rerun("--profile", "full") == rerun("--profile", "full") == []
    full = list(contents(tmp_path / "out/02_sturdy").values())
    (aside,) = rerun(*other)
    assert sorted(contents(aside).values()) == sorted(full)
    assert f"is kept as out/{aside.name}" in capsys.readouterr().err
    assert f'href="{aside.name}/02_sturdy.html"' in (tmp_path / "out/index.html").read_text()
    assert rerun(*other) == [aside]


@pytest.mark.parametrize(
    "edited", ["02_sturdy/02_sturdy.ipynb", "02_sturdy/summary.json", "index.html", "fewbits-pages/docs/running.html"]
)
def test_a_file_that_was_edited_is_kept_aside(rerun, tmp_path, edited):
    rerun()
    file = tmp_path / "out" / edited
    mine = file.read_bytes().replace(b"fine?", b"fine, as I added?").replace(b"Set-up", b"My set-up")
    file.write_bytes(mine)
    assert len(rerun()) == 1
    assert file.read_bytes() != mine
    assert mine in contents(tmp_path / "out").values()


def test_a_report_of_an_earlier_release_may_have_been_edited_so_it_is_kept(rerun, tmp_path):
    rerun()
    file = tmp_path / "out/02_sturdy/summary.json"
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "sha256"}))
    (tmp_path / "out" / folders.LINKED / folders.LINKED_MARK).write_text("")
    for page in (tmp_path / "out" / folders.LINKED).rglob("*.html"):
        page.write_text(page.read_text().rpartition("<!--")[0])
    assert [path.name for path in rerun()] == ["02_sturdy.earlier-1", f"{folders.LINKED}.earlier-1"]


def test_a_users_hidden_files_are_not_taken_for_a_runs(rerun, tmp_path):
    (tmp_path / "out/.running-notes").mkdir(parents=True)
    for name in (".lock", ".running-notes/monday.txt"):
        (tmp_path / "out" / name).write_text("mine")
    mine = contents(tmp_path / "out")
    rerun()
    assert mine.items() <= contents(tmp_path / "out").items()


def test_a_profile_serves_a_folder_that_lacks_its_notebooks_and_parameters(suite):
    profile = {"09_deleted": {"size": "1"}, "size": "1", "02_sturdy": {"dropped": "1", "note": "mine"}}
    ((_, values),) = catalogue.notebook_runs(["sturdy"], profile, [], catalogue.all_notebooks())
    assert values == {"note": "mine"}


def test_a_number_that_two_notebooks_share_is_refused(suite, capsys):
    shutil.copy(suite / "02_sturdy.ipynb", suite / "02_mine.ipynb")
    assert cli.main(["run", "2"]) == 2
    assert "could mean 02_mine or 02_sturdy" in capsys.readouterr().err


def test_a_folder_of_kept_jobs_is_left_alone_and_out_of_the_index(rerun, suite, tmp_path):
    jobs = tmp_path / "out/jobs"
    jobs.mkdir(parents=True)
    (jobs / "0123abcd.job").write_bytes(b"measured")
    kept = contents(jobs)
    assert cli.main(["run", "sturdy", "--out", "out"]) == 0
    assert "jobs/" not in (tmp_path / "out/index.html").read_text()
    (suite / "02_sturdy.ipynb").rename(suite / "jobs.ipynb")
    assert cli.main(["run", "jobs", "--out", "out"]) == 2
    assert contents(jobs) == kept


@pytest.mark.parametrize("title", ["questions and answers", "a sweep over seed"])
def test_an_index_of_the_first_release_may_be_replaced(tmp_path, title):
    first_release = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>fewbits: {title}</title>"""
    (tmp_path / "index.html").write_text(first_release, newline="\r\n")
    folders.prepare(tmp_path, [])
    (tmp_path / "index.html").write_text(first_release.replace(title, "my notes"))
    with pytest.raises(ValueError, match="is not an index of reports"):
        folders.prepare(tmp_path, [])


def test_the_manuals_minimal_notebook_runs_beside_ordinary_and_broken_ones(tmp_path, monkeypatch, capsys):
    docs = ROOT / "docs"
    minimal, manual = nbformat.read(docs / "minimal.ipynb", 4), (docs / "own-notebook.md").read_text()
    assert all(cell.source in manual for cell in minimal.cells)
    monkeypatch.chdir(tmp_path)
    shutil.copy(docs / "minimal.ipynb", tmp_path)
    nbformat.write(new_notebook(cells=[new_code_cell("1 + 1")]), "scratch.ipynb")

    assert cli.main(["list", "--notebooks", "."]) == 0
    said = capsys.readouterr()
    assert "repeats=8" in said.out
    assert "left out: scratch.ipynb needs a cell tagged" in said.err
    assert cli.main(["run", "scratch", "--notebooks", "."]) == 2
    (tmp_path / "broken.ipynb").write_text("{")
    assert cli.main(["run", "minimal", "--notebooks", ".", "-p", "repeats", "3", "--out", "out"]) == 0
    summary = json.loads((tmp_path / "out/minimal/summary.json").read_text())
    assert "raises the error" in summary["answer"]
    assert summary["answer"] in (tmp_path / "out/index.html").read_text()
    assert pd.read_csv(tmp_path / "out/minimal/tables/errors_plotted.csv")["count"].tolist() == [3, 3]


def start(*arguments, **options):
    command = [sys.executable, "-m", "fewbits", "run", "--notebooks", "suite", "--out", "out", *arguments]
    return subprocess.Popen(command, **options)


def listing(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != folders.LOCK)


def hanging_run(tmp_path, **options):
    """A run that is in the middle of a notebook, and its kernel."""
    process = start("-p", "fate", "hang", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options)
    pid = tmp_path / "kernel.pid"
    while process.poll() is None and not (pid.exists() and pid.read_text()):
        time.sleep(0.1)
    return process, psutil.Process(int(pid.read_text()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


posix = pytest.mark.skipif(os.name != "posix", reason="sends signals and sets limits")


@posix
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_kernel_no_scraps_and_no_traceback(suite, tmp_path, stop):
    process, kernel = hanging_run(tmp_path, stderr=subprocess.PIPE, text=True)
    process.send_signal(stop)
    said = process.communicate(timeout=120)[1]
    assert "interrupted. Finished reports are kept." in said
    assert "Traceback" not in said
    assert process.returncode == 130
    assert listing(tmp_path / "out") == []
    assert has_ended(kernel)


@posix
def test_runs_share_a_folder_and_clear_up_after_one_that_was_killed(suite, tmp_path):
    out = tmp_path / "out"
    process, kernel = hanging_run(tmp_path)
    rivals = [start("sturdy", "-p", "note", note) for note in ("one", "two")]
    assert [rival.wait(120) for rival in rivals] == [0, 0]
    note = json.loads((out / "02_sturdy/summary.json").read_text())["answer"]
    assert pd.read_csv(out / "02_sturdy/tables/notes.csv").note[0] == note
    assert f"<p>{note}</p>" in (out / "index.html").read_text()
    (scratch,) = out.glob(f"{folders.SCRATCH}*")  # the live run's

    process.kill()
    process.wait()
    deadline = time.monotonic() + 60
    while not has_ended(kernel) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert has_ended(kernel)

    # As if it had been killed between the two renames of a swap.
    good = contents(out / "02_sturdy")
    for name in ("report", "attic"):
        (scratch / name).mkdir()
    (out / "02_sturdy").rename(scratch / "attic/02_sturdy")
    assert cli.main(["run", "frail", "--out", "out"]) == 0
    assert listing(out) == ["01_frail", "02_sturdy", "02_sturdy.earlier-1", folders.LINKED, "index.html"]
    assert contents(out / "02_sturdy") == good


@posix
def test_a_full_disk_leaves_the_last_report_whole(suite, tmp_path):
    import resource

    assert cli.main(["run", "frail", "--out", "out"]) == 0
    good = contents(tmp_path / "out")
    process = start(
        "frail", "-p", "fate", "bloat", stderr=subprocess.PIPE, text=True, env=os.environ | {"IPYTHONDIR": "ipython"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
    )  # fmt: skip
    assert "could not be written: File too large" in process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert contents(tmp_path / "out") == good


def test_a_sweep_gathers_tables_and_keeps_odd_values_as_text(suite, tmp_path):
    values = ["plain", "=../<script>", " plain "]
    assert cli.main(["run", "sturdy", "--out", "out", "--sweep", "Note", *values]) == 0
    sweep = tmp_path / "out/sweep-note"
    assert listing(tmp_path / "out") == ["sweep-note"]
    assert len(list(sweep.glob("note-*/02_sturdy/summary.json"))) == 2
    assert (sweep / "tables/02_sturdy/numbers.csv").read_text().splitlines() == [
        "swept_note,x",
        *(f"{note},{x}" for note in ("plain", "'=../<script>") for x in (-0.1, 1 / 3)),
    ]
    page = (sweep / "index.html").read_text()
    assert "note = =../&lt;script&gt;" in page
    assert "<script" not in page


def test_a_sweep_shows_a_failed_value_and_leaves_its_rows_out(suite, tmp_path):
    assert cli.main(["run", "frail", "--out", "out", "--sweep", "fate", "raise", "live"]) == 1
    assert "it &lt;broke&gt;" in (tmp_path / "out/sweep-fate/index.html").read_text()
    assert pd.read_csv(tmp_path / "out/sweep-fate/tables/01_frail/notes.csv").swept_fate.tolist() == ["live"]


def test_copying_never_replaces_an_edited_notebook(suite, tmp_path, capsys):
    assert cli.main(["copy", "mine"]) == 0
    (tmp_path / "mine/01_frail.ipynb").write_text("{edited")
    (tmp_path / "mine/02_sturdy.ipynb").unlink()
    assert cli.main(["copy", "mine"]) == 0
    assert (tmp_path / "mine/01_frail.ipynb").read_text() == "{edited"
    assert (tmp_path / "mine/02_sturdy.ipynb").read_bytes() == (suite / "02_sturdy.ipynb").read_bytes()
    assert cli.main(["run", "--notebooks", "mine"]) == 2
    assert "01_frail.ipynb is not a readable notebook" in capsys.readouterr().err
    (tmp_path / "mine/01_frail.ipynb").write_text((suite / "01_frail.ipynb").read_text(), "utf-8-sig", newline="\r\n")
    assert cli.main(["run", "frail", "--notebooks", "mine"]) == 0
    shutil.rmtree(tmp_path / "mine")
    assert cli.main(["run", "--notebooks", "mine"]) == 2
