import os
import re
import subprocess
import sys

import cloudpickle
import pytest
from hatchling.builders.wheel import WheelBuilder

import fewbits as fb
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_installed_wheel_copies_out_and_runs_its_notebooks(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site, environment = tmp_path / "site", os.environ | {"PYTHONPATH": str(tmp_path / "site")}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target", site, wheel)
    where = "from fewbits.files import bundled; print(bundled.NOTEBOOKS)"
    assert run(sys.executable, "-c", where).strip() == str(site / "fewbits/notebooks")
    run(site / "bin/fewbits", "copy", "mine")
    copied, ours = (
        {path.name: path.read_bytes() for path in each.glob("*.ipynb")}
        for each in (tmp_path / "mine", ROOT / "notebooks")
    )
    assert copied == ours
    run(site / "bin/fewbits", "run", "formats", "--notebooks", "mine", "--profile", "smoke")
    assert (tmp_path / "reports/latest/fewbits-pages/docs/checking.html").is_file()
    assert "E4M3 scales leave an error" in (tmp_path / "reports/latest/index.html").read_text()


def imported_by(code):
    output = subprocess.check_output([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True)
    return set(output.split())


def test_the_numeric_core_imports_no_notebook_machinery():
    core = sorted(set(fb.__all__) - {"read_checkpoint", "rank_layers", "Ranking"})
    assert not imported_by(f"from fewbits import {', '.join(core)}") & {
        "pandas",
        "matplotlib",
        "transformers",
        "IPython",
    }


def test_the_command_line_refuses_a_request_without_importing_torch():
    code = "from fewbits.runner import cli; assert cli.main(['run', 'formats', '-p', 'size', 'big']) == 2"
    assert not imported_by(code) & {"torch", "numba"}


def test_a_function_that_uses_the_package_can_be_sent_to_a_worker():
    assert cloudpickle.loads(cloudpickle.dumps(lambda: fb.cast(2.4, "e2m1")))() == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run_and_its_links_lead_somewhere(page):
    text, namespace = page.read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, namespace)
    assert [link for link in re.findall(r"\]\((?!https:)([^)#]+)", text) if not (page.parent / link).exists()] == []
