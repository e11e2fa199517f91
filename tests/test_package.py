import os
import re
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import distribution

import cloudpickle
import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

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


BARE = ["torch", "numpy", "numba", "filelock", "lazy_loader"]
IN_A_BARE_ENVIRONMENT = """
import importlib.util, torch, fewbits as fb
assert not any(map(importlib.util.find_spec, ["pandas", "safetensors", "scipy", "yaml"]))
a, b = torch.randn(2, 32, 256).to(torch.float8_e4m3fn)
d = fb.scaled_mm(a, b.T, 0.5, 0.25, out_dtype=torch.bfloat16)
fb.testing.assert_gemm(a, b, d, a_scale=0.5, b_scale=0.25)
assert fb.diagnose(a, b, d).status == "wrong"
x = torch.randn(32, 64)
q = fb.quantize(x, "nvfp4")
fb.testing.assert_quantized(x, q.elements, q.scales, "nvfp4", tensor_scale=q.tensor_scale)
model = fb.convert(torch.nn.Sequential(torch.nn.Linear(64, 64)), "nvidia-nvfp4")
with fb.watch(model):
    model(x).sum().backward()
assert "nvidia-nvfp4" in str(fb.coverage(model))
fb.attention(*torch.randn(3, 1, 1, 16, 64), "flash-attention-3-fp8")
"""


def test_the_library_and_the_kernel_checks_need_only_the_five_packages_that_the_readme_names(tmp_path):
    assert f"pip install {' '.join(BARE)}" in PAGES[0].read_text()
    waiting, found = list(BARE), {}
    while waiting:
        package = distribution(waiting.pop())
        if found.setdefault(package.name, package) is package:
            needs = map(Requirement, package.requires or [])
            waiting += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    entries = {file.parts[0]: package for package in found.values() for file in package.files}
    for name in entries.keys() - {"..", "__pycache__"}:
        (tmp_path / name).symlink_to(entries[name].locate_file(name))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT / "lib"]))}
    subprocess.run([sys.executable, "-S", "-c", IN_A_BARE_ENVIRONMENT], env=environment, check=True)


def test_only_a_tools_own_notebook_imports_it():
    users = defaultdict(set)
    for path in ROOT.glob("notebooks/*.ipynb"):
        text = path.read_text()
        public = [getattr(fb, name) for name in re.findall(r"\bfb\.(\w+)\(", text)]
        for tool in re.findall(r"fewbits\.tools\.(\w+)", " ".join([text, *(each.__module__ for each in public)])):
            users[tool].add(path.stem)
    assert {tool: names for tool, names in users.items() if len(names) > 1} == {}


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
