"""Refusals in a real JupyterLab, which sends each cell on its own, so that some arrive after an error."""

import json
import os
import subprocess
import sys
import time

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from browsing import chromium

PATIENCE = 600  # seconds; only a hang takes that long
PARAMETERS = "size = 512\nrepeats = 8\nseed = 0"
VALIDATION = """from fewbits.reporting import parameters as p
settings = p.check(globals(), size=p.whole(64, 999), repeats=p.REPEATS, seed=p.SEED)"""
ANSWER = """from fewbits.reporting import report
report.answer(f"Measured at {measured}.")"""
NOTEBOOK = "window.jupyterapp?.shell.currentWidget"
SHOWN = f"{NOTEBOOK}.model.toJSON().cells.map(cell => JSON.stringify(cell.outputs))"


def write_notebook(path):
    cells = [new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})]
    cells += [new_code_cell(source) for source in (VALIDATION, "measured = size", ANSWER)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def address(server, runtime):
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        if any(runtime.glob("jpserver-*-open.html")):  # written after the JSON is whole
            return json.loads(next(runtime.glob("jpserver-*.json")).read_text())
        time.sleep(0.2)
    pytest.fail("JupyterLab did not start")


@pytest.fixture
def lab(tmp_path):
    """The page of a JupyterLab that has the notebook open."""
    write_notebook(tmp_path / "trial.ipynb")
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(tmp_path / name) for name in folders}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--expose-app-in-browser", "--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--ServerApp.jpserver_extensions=jupyter_lsp=False", "--ServerApp.websocket_ping_interval=0"]
    with chromium() as browser, subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            started = address(server, tmp_path / "JUPYTER_RUNTIME_DIR")
            page = browser.new_page()
            page.set_default_timeout(1000 * PATIENCE)
            page.goto(f"{started['url']}lab/tree/trial.ipynb?token={started['token']}")
            page.wait_for_function(f"{NOTEBOOK}?.sessionContext?.session?.kernel?.status == 'idle'", polling=200)
            yield page
        finally:
            server.terminate()


def execute(page, command):
    page.evaluate("name => window.jupyterapp.commands.execute(name).catch(() => {}).then(() => {})", command)
    # The kernel answers in order: by the first reply it has seen every cell, and by the second it accepts new ones.
    for _ in range(2):
        page.evaluate(f"{NOTEBOOK}.sessionContext.session.kernel.requestKernelInfo().then(() => {{}})")
    return page.evaluate(SHOWN)


def run_all(page, parameters):
    page.evaluate(f"source => {NOTEBOOK}.model.cells.get(0).sharedModel.setSource(source)", parameters)
    return execute(page, "notebook:run-all-cells")


def run_late(page, index):
    """As when a busy browser sends a cell after the kernel has emptied its queue."""
    page.evaluate("index => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
    return execute(page, "notebook:run-cell")[index]


def test_a_refusal_appears_once_and_no_answer_follows(lab):
    slips = {
        PARAMETERS.replace("512", "10"): "size must be",
        PARAMETERS + "\nblock_size = 32": "Unknown parameter 'block_size'",
        "N = 256": "no longer sets",
        PARAMETERS.replace("512", "25 6"): "parameters cell failed",
    }
    for slip, refusal in slips.items():
        assert "Measured at 512." in run_all(lab, PARAMETERS)[-1]
        assert "Measured at" not in "".join(run_all(lab, slip))
        late = [run_late(lab, index) for index in (1, 2, 3)]
        assert "Measured at" not in late[-1]
        assert [refusal in shown for shown in late] == [True, False, False]
        assert all("Held back" in shown for shown in late[1:])
    assert "Measured at 256." in run_all(lab, PARAMETERS.replace("512", "256"))[-1]
