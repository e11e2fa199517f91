"""Every notebook, at the smoke profile, without a network."""

import ast
import json
import re
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup

import fewbits as fb
from fewbits.files.gguf_types import row_bytes
from fewbits.reporting.resources import index_layout
from fewbits.runner import catalogue
from support import ROOT, e4m3, offline, write_gguf

SUITE = catalogue.all_notebooks()
each_notebook = pytest.mark.parametrize("notebook", SUITE, ids=lambda notebook: notebook.name)


@each_notebook
def test_committed_notebooks_are_clean_and_every_parameter_has_a_comment_and_a_rule(notebook):
    cells = nbformat.read(notebook.path, as_version=4).cells
    assert not any(cell.get("outputs") for cell in cells)
    (parameters,) = (cell.source for cell in cells if "parameters" in cell.metadata.get("tags", []))
    assert all("  # " in line for line in parameters.splitlines() if line and not line.startswith("# "))
    assert notebook.validate(notebook.defaults) == notebook.defaults
    for name in notebook.defaults:
        with pytest.raises(ValueError, match=f"{name} must be"):
            notebook.validate({name: None})


def code_of(notebook):
    return [cell.source for cell in nbformat.read(notebook.path, as_version=4).cells if cell.cell_type == "code"]


@each_notebook
def test_a_notebook_is_short_and_reads_every_parameter(notebook):
    _, _, *others = code_of(notebook)
    assert len(notebook.defaults) <= 20
    assert sum(bool(line.strip()) for cell in code_of(notebook) for line in cell.splitlines()) < 300
    read = {node.id for node in ast.walk(ast.parse("\n".join(others))) if isinstance(node, ast.Name)}
    assert [name for name in notebook.defaults if name not in read] == []


@each_notebook
def test_a_notebook_uses_only_names_that_the_manual_describes(notebook):
    manual = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    described = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))))
    nodes = list(ast.walk(ast.parse("\n".join(code_of(notebook)))))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("fewbits")]
    imported = {alias.asname or alias.name: alias.name for node in imports for alias in node.names}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)]
    used = {*imported.values(), *(node.attr for node in attributes if node.value.id in imported)}
    assert used - described == set()


@each_notebook
def test_reports_are_whole_self_contained_and_lead_with_findings(smoke, notebook):
    folder = smoke / notebook.name
    page = (folder / f"{notebook.name}.html").read_text()
    summary = json.loads((folder / "summary.json").read_text())
    assert not re.search(r"\b(nan|inf)\b", " ".join([summary["answer"], *summary["details"]]))
    assert page.index('class="findings"') < page.index("<details")
    assert not re.search(r"<script|<link|<iframe|@import|url\(|src=\"(?!data:)", page)
    assert len(re.findall(r'<img [^>]*?alt="[^"]{20}', page)) == len(list(folder.glob("figures/*.png"))) > 0
    assert all((folder / link).exists() for link in re.findall(r'href="(?!https:|data:|#)([^"#]+)', page))
    assert all(len(pd.read_csv(table)) for table in folder.glob("tables/*.csv"))
    index = BeautifulSoup((smoke / "index.html").read_text(), "html.parser").get_text()
    assert notebook.question in index
    is_answered_there = any(answer["answer"].replace("`", "") in index for answer in summary["answers"])
    assert is_answered_there != (notebook.name in index_layout()["tools"])
    executed = (folder / f"{notebook.name}.ipynb").read_text()
    assert not any(str(local) in executed + page for local in (ROOT, smoke, sys.prefix))


@each_notebook
def test_each_cell_says_what_it_does(notebook):
    for cell in nbformat.read(notebook.path, as_version=4).cells:
        if cell.cell_type == "code" and not {"parameters", "validation", "live"} & set(cell.metadata.get("tags", [])):
            assert cell.source.startswith("# "), cell.source
        assert "# fmt: skip" not in cell.source


@each_notebook
def test_answers_are_short_and_plain_and_each_figure_says_where_it_comes_from(smoke, notebook):
    folder = smoke / notebook.name
    summary = json.loads((folder / "summary.json").read_text())
    for answer in summary["answers"]:
        assert len(answer["answer"].split()) <= 50
        assert all(answer.get(part) for part in ("figure", "advice", "strength"))
    said = " ".join([*(each["answer"] + " " + each["advice"] for each in summary["answers"]), *summary["details"]])
    assert not re.search(r"\[[-+\d]|\b(resolved|arms?|branched|headroom|one-signed)\b", said)
    assert not any("shows no figure" in notice for notice in summary["notices"])
    page = (folder / f"{notebook.name}.html").read_text()
    assert not re.search(
        r"jobs finished<|explorer|Compiling a kernel",
        re.sub(r'<details class="code".*?</details>', "", page, flags=re.S),
    )
    for alt in re.findall(r'<img [^>]*?alt="([^"]*)', page):
        assert re.search("measured|extrapolated|modelled|published|exact", alt, re.IGNORECASE), alt
    for table in folder.glob("tables/*.csv"):
        assert not re.search(r"\d%? (\[[-+]?\d|±)|(^|,)'?[-+]?[\d.]+%(,|$)", table.read_text(), re.MULTILINE), (
            table.name
        )


def test_the_reports_numbers_agree_with_theory(smoke):
    modes = pd.read_csv(smoke / "01_formats/tables/rounding_modes.csv").groupby("rounding").error.mean()
    assert modes["stochastic"] / modes["nearest"] == pytest.approx(2**0.5, rel=0.02)
    assert modes["toward-zero"] / modes["nearest"] == pytest.approx(2, rel=0.02)
    trade = pd.read_csv(smoke / "02_blocks_1d_vs_2d/tables/trade.csv")
    assert ((trade.mismatch == 0) == (trade.blocks == "2D")).all()
    split = pd.read_csv(smoke / "03_requantization/tables/bias_and_noise.csv")
    assert ((split.noise > 0) == split.method.str.contains("stochastic")).all()


def test_overflow_in_a_model_is_a_finding(smoke):
    targets = pd.read_csv(smoke / "05_inference/tables/targets.csv")
    assert (targets.overflowed == (targets.arm == "FP16 at 448")).all()
    assert (targets.kl.isna() == targets.overflowed).all()


def test_the_benchmark_checks_its_peers_bits(smoke):
    checks = pd.read_csv(smoke / "10_speed/tables/peers.csv").groupby("peer").check.agg(list)
    assert checks["mmaemu"] == checks["torchao"][1:] == ["100.0000% same bits"]
    assert checks["mmasim"] == ["not asked for"]


def test_a_second_run_gives_identical_tables(smoke, tmp_path):
    names = ["03_requantization", "08_check_kernel", "09_check_checkpoint"]
    assert offline(tmp_path, "fewbits", "run", *names, "--profile", "smoke", "--out", "out").returncode == 0
    for name in names:
        again, first = (
            {path.name: path.read_text() for path in (out / name).glob("tables/*")} for out in (tmp_path / "out", smoke)
        )
        assert again == first


def test_without_a_network_the_default_model_gives_way_but_a_named_one_fails(tmp_path):
    small = ["fewbits", "run", "blocks_1d_vs_2d", "-p", "size", "64", "-p", "repeats", "2", "--out", "out"]
    assert offline(tmp_path, *small).returncode == 0
    page = (tmp_path / "out/02_blocks_1d_vs_2d/02_blocks_1d_vs_2d.html").read_text()
    assert page.index("could not be fetched. Synthetic tensors") < page.index('class="findings"')
    named = offline(tmp_path, *small, "-p", "model", "HuggingFaceTB/SmolLM2-135M")
    assert named.returncode == 1
    assert "Cannot load the model" in named.stderr


def test_a_diverged_arm_is_a_finding(smoke, tmp_path):
    arm = "unquantized *.scheme=fp8-row *.accumulator=hopper-wgmma-fp16"
    options = ["-p", "arms", f"{arm}, nvfp4-2d", "-p", "cache", smoke.parents[1] / "fewbits", "--out", "out"]
    process = offline(tmp_path, "fewbits", "run", "training", "--profile", "smoke", *options)
    assert process.returncode == 0, process.stderr
    summary = json.loads((tmp_path / "out/06_training/summary.json").read_text())
    assert f"{arm} diverged with seeds 0, 1." in summary["notices"][0]
    assert "nvfp4-2d trains best" in summary["answer"]


def test_users_own_files_go_through_the_notebooks(tmp_path):
    tables = {"token_embd.weight": "Q8_0", "per_layer_token_embd.weight": "Q5_K", "<script>.weight": "MXFP4"}
    write_gguf(
        tmp_path / "m.gguf",
        {name: (np.zeros((4, row_bytes(kind, 256)), np.uint8), kind) for name, kind in tables.items()},
    )
    a, b = e4m3(torch.randn(8, 256)), e4m3(torch.randn(6, 256))
    d = fb.gemm(a[:, :224], b[:, :224], "ada-mma-fp32")
    np.savez(tmp_path / "k.npz", A=a.view(torch.uint8), B=b.view(torch.uint8).T, D=d)
    files = ["-p", "gguf", "m.gguf", "-p", "checkpoint", "m.gguf", "-p", "dump", "k.npz", "-p", "format", "E4M3"]
    process = offline(tmp_path, "fewbits", "run", "7", "8", "9", "--profile", "smoke", *files, "--out", "out")
    assert process.returncode == 0, process.stderr
    lookup, kernel, checkpoint = (path.read_text() for path in sorted(tmp_path.glob("out/*/*.html")))
    assert "1 of 2 embedding tables would be slow on the device. per_layer_token_embd.weight is Q5_K" in lookup
    assert "the last 32 products are missing" in kernel
    assert "Of the 3 tensors in m.gguf" in checkpoint
    assert "&lt;script&gt;" in checkpoint
    assert "<script" not in checkpoint


def test_plain_papermill_gives_the_same_tables_and_refuses_a_wrong_name(smoke, tmp_path):
    command = ["papermill", ROOT / "notebooks/01_formats.ipynb", "out.ipynb", "-p", "size", "1.28e2"]
    process = offline(tmp_path, *command, "-p", "repeats", "3")
    assert process.returncode == 0, process.stderr
    cells = nbformat.read(tmp_path / "out.ipynb", as_version=4).cells
    records = [output.metadata.get("fewbits", {}) for cell in cells for output in cell.get("outputs", [])]
    tables = {record["name"]: record["csv"] for record in records if "csv" in record}
    tables |= {f"{record['name']}_plotted": record["plotted"] for record in records if "plotted" in record}
    assert tables == {path.stem: path.read_text() for path in smoke.glob("01_formats/tables/*.csv")}
    assert "Did you mean 'repeats'" in offline(tmp_path, *command, "-p", "repeets", "3").stderr
