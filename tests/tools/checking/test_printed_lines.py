"""What the report and the manual tell a reader to type passes a sound scaled kernel, and fails a broken one."""

import json
import re

import pytest
import torch

import fewbits as fb
from fewbits.runner.cli import main
from support import ROOT, e4m3

MANUAL = (ROOT / "docs/checking.md").read_text()
NOTEBOOK = json.loads((ROOT / "notebooks/08_check_kernel.ipynb").read_text())
REPORT = "".join(line for cell in NOTEBOOK["cells"] for line in cell["source"])


def variables(factor):
    a, b = (fb.quantize(torch.randn(128, 128), "fp8-row") for _ in "ab")
    tensors = {"a": e4m3(a.elements), "b": e4m3(b.elements), "a_scale": a.scales, "b_scale": b.scales.T}
    return tensors | {"d": (factor * fb.gemm(a, b, "hopper-wgmma-fp32")).bfloat16(), "fb": fb, "torch": torch}


def test_every_printed_assertion():
    lines = set(re.findall(r"fb\.testing\.assert_gemm\(a, .*?\)", REPORT))
    assert lines
    for line in lines:
        exec(line, variables(1))
        with pytest.raises(AssertionError):
            exec(line, variables(-1))


@pytest.mark.parametrize("page", [MANUAL, REPORT], ids=["manual", "report"])
def test_the_dump_and_its_command(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```py\n([^`]*torch\.save[^`]*)```", page)[1], variables(1))
    assert main(re.search(r"`fewbits (check .*?)`", page)[1].split()) == 0


@pytest.mark.parametrize("name", ["test_dense_gemm", "test_grouped_gemm", "test_quantizer"])
def test_the_manuals_opening_tests_pass(name):
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], namespace)
    namespace[name]()
