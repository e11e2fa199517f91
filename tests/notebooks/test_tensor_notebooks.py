"""The notebooks on tensors, edited as a reader would edit them, in this process."""

import io
from collections import defaultdict

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch

from fewbits.files.gguf_types import row_bytes
from fewbits.reporting import plots, report
from support import ROOT, write_gguf

SMALL = {"model": "synthetic", "size": 64, "repeats": 2, "layers": 2, "tokens": 32, "draws": 4}


@pytest.fixture
def run(monkeypatch):
    """Runs every cell twice, after `edit`. Figures are not drawn: `plotted` has the rows that each was given."""
    said = defaultdict(list)
    tables = {}
    plotted = {}

    def show(html, plain, kind, **record):
        said[kind].append(plain)
        if kind == "table":
            tables[record["name"]] = pd.read_csv(io.StringIO(record["csv"]))

    def figure(name, rows, data=None, title="", note=""):
        plotted[name] = rows
        said[name] = title

    monkeypatch.setattr(report, "_show", show)
    monkeypatch.setattr(report, "figure", figure)
    for kind in ("bars", "lines", "curves", "points"):
        monkeypatch.setattr(plots, kind, lambda rows, *_, **__: rows)

    def run(name, edit=("", ""), **parameters):
        namespace = {}
        for cell in nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4).cells:
            tags = cell.metadata.get("tags", [])
            if cell.cell_type == "code" and "live" not in tags:
                for _ in range(2):
                    exec(cell.source.replace(*edit), namespace)
            if "parameters" in tags:
                namespace |= SMALL | parameters
        return namespace | {"said": said, "tables": tables, "plotted": plotted}

    return run


def test_an_added_method_is_measured_as_written(run):
    methods = """METHODS = {
    "doubled": lambda q, w: (q(w), 2 * q(w)),
    "random in both": lambda q, w, seed: 2 * [q(w, rounding="stochastic", seed=seed)],
"""
    found = run("03_requantization", ("METHODS = {\n", methods), scheme="MXFP8-ceil")
    bars = found["plotted"]["bias"].groupby(["method", "part"]).value.mean()
    assert bars["doubled"].tolist() == pytest.approx([1, 0])
    assert bars["random in both"].abs().max() < 1e-6
    assert bars["stochastic dY, for scale", "noise"] > 0.01  # which gives the axis a readable scale
    assert all(found["said"][name].startswith("Under MXFP8-CEIL") for name in ("bias", "gradient", "distance"))
    found["METHODS"]["unseeded"] = lambda q, w: (q(w), q(w, rounding="stochastic"))
    with pytest.raises(ValueError, match="pass `seed=seed`"):  # or its noise would pass for bias
        found["both_weights"](torch.ones(2, 2), "nvfp4", "unseeded", 0)


def test_an_added_block_shape_is_measured_as_written(run):
    found = run("02_blocks_1d_vs_2d", ("BLOCKS = {", 'BLOCKS = {"tiny": lambda side: (2, 2),'), scheme="nvint4")
    bars = found["plotted"]["trade"].groupby(["measure", "blocks"]).value.mean()
    assert bars["weight error"].sort_values().index.tolist() == ["tiny", "1D", "2D"]
    assert bars["forward-backward mismatch", "tiny"] == 0
    assert found["said"]["findings"][-1].startswith("Under NVINT4")


def test_an_added_grid_is_drawn_and_blocks_are_grouped_by_their_crest_factor(run):
    found = run("19_fp4_or_int4", ("GRIDS = {", 'GRIDS = {"FP6": "mxfp6-e2m3",'))
    bars = found["plotted"]["integers"].groupby("grid").error.mean()
    assert bars["MXINT8"] < bars["FP6"] < bars["NVFP4"]
    w = torch.cat([6 * torch.ones(3, 16), 6 * torch.eye(1, 16), torch.zeros(1, 16)])
    w[0, 0] = 5.5  # which becomes 6
    sums = found["by_crest"](w, "NVFP4")
    assert sums[["crest", "blocks"]].to_numpy().tolist() == [[1, 3], [4, 1]]
    assert sums.squared_errors.tolist() == pytest.approx([0.5**2 / w[0].square().sum().item(), 0], abs=1e-9)


def test_the_engine_decides_which_of_a_files_tables_are_slow(run, tmp_path):
    tables = {"a": ("Q5_K", 256), "b": ("IQ4_NL", 160), "c": ("IQ4_NL", 256), "d": ("NVFP4", 256)}
    packed = {
        f"{name}.token_embd.weight": (np.zeros((4, row_bytes(kind, width)), np.uint8), kind)
        for name, (kind, width) in tables.items()
    }
    choices = {"gguf": str(write_gguf(tmp_path / "m.gguf", packed)), "engine": "llama.cpp", "table_type": "Q8_0"}
    found = run("07_embedding_lookup", **choices, table_rows=1000, width=256, quality_rows=64)
    assert found["tables"]["your_tables"].device.tolist() == ["fine", "slow", "fine", "slow"]
    answer = found["said"]["findings"][-1]
    assert "copies 270 kB" in answer and "2 of 4 embedding tables" in answer
    assert "reported" not in answer  # that was another table
