"""The cells of the notebooks on FP16 sums, run in this process: their arithmetic, and each verdict."""

import math
from unittest import mock

import nbformat
import pandas as pd
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fewbits as fb
from fewbits import reporting
from fewbits.files.captured_attention import Attention
from fewbits.reporting import plots, report  # noqa: F401 (loaded, so that they can be replaced)
from fewbits.studies import jobs
from fewbits.studies.errors import relative_error
from support import ROOT, InProcess, assert_same_bits

FA3 = "flash-attention-3-fp8"
ATTENTION = {"lengths": [128, 512], "head_size": 16, "intervals": [192], "real_keys": 64, "layers": 1}


def run(name, until=None, **parameters):
    """The notebook's names after its cells, or those before the one labelled `until`. Nothing is drawn or stored."""
    names = {}
    (path,) = ROOT.glob(f"notebooks/{name}_*.ipynb")
    silent = mock.patch.multiple(reporting, plots=mock.DEFAULT, report=mock.DEFAULT)
    with silent, mock.patch.object(jobs, "Pool", lambda *_: InProcess()):
        for cell in nbformat.read(path, as_version=4).cells:
            tags = cell.metadata.get("tags", [])
            if until and cell.source.startswith(f"# {until}"):
                break
            if cell.cell_type == "code" and "live" not in tags:
                exec(cell.source, names)
            if "parameters" in tags:
                names |= {"model": "synthetic", "cache": "none"} if "cache" in names else {"model": "synthetic"}
                names |= parameters
    return names


def answer(names):
    return names["report"].answer.call_args.args[0]


@pytest.mark.parametrize(
    ("parameters", "opening"),
    [
        ({}, "Yes, if"),
        ({"target": 448}, "Not if"),
        ({"target": 0.01}, "Only at a price"),  # the sums alone look harmless beside so damaged an FP8
        ({"tolerated": 1e-9}, "Only at a price"),
    ],
)
def test_inference_says_yes_only_when_the_whole_setting_holds(parameters, opening):
    assert answer(run("05", tokens=96, context=16, gpus=["hopper"], targets=[14], **parameters)).startswith(opening)


@pytest.fixture(scope="module")
def own_layer(tmp_path_factory):
    """More tokens, and a longer K, than the notebooks take by default."""
    path = tmp_path_factory.mktemp("own") / "tensors.pt"
    source = torch.Generator().manual_seed(0)
    shapes = {"one.x": (4224, 4352), "one.w": (8, 4352), "one.dy": (4224, 8)}
    torch.save({name: torch.randn(shape, generator=source).bfloat16() for name, shape in shapes.items()}, path)
    return str(path)


@pytest.fixture(scope="module")
def training(own_layer):
    return run("04", tensors=own_layer, rows=8, depths=[128])


def test_a_users_tensors_are_answered_for_at_their_own_depths(training, own_layer):
    assert "Over 4,224 tokens" in answer(training)
    assert set(training["others"].k) == {4352, 8}
    assert run("15", "Add small products", tensors=own_layer)["K"] == 4352


def test_the_weight_gradient_is_quantized_as_deepseeks_recipe_does(training):
    dy, x = training["dy_and_x"]("one", end=512)
    w = torch.randn(8, 128, requires_grad=True)
    fb.matmul(x.T, w, "deepseek-fp8 *.accumulator=hopper-wgmma-fp32").backward(dy.T)
    pair = training["in_fp8"](dy, x, 128, 448, requantize=True)
    assert_same_bits(fb.gemm(*pair, "hopper-wgmma-fp32", promote_every=128), w.grad[:, :8])


def test_shrinkage_and_noise_are_told_apart(training):
    shrinkage, noise = training["split"](torch.tensor([[1.98, 0.1]]), torch.tensor([[2.0, 0]]))
    assert shrinkage == pytest.approx(0.01, rel=1e-4)
    assert noise.flatten().tolist() == pytest.approx([0, 0.05])


@pytest.fixture(scope="module")
def attention():
    return run("12", **ATTENTION)


def real_errors(names, call, arms, shorter):
    with mock.patch.dict(names, calls=[call]):
        squares = pd.concat(names["on_real"](arms, shorter))
    return names["relative"](squares, ["sums", "keys"]).set_index(["sums", "keys"]), squares


def test_attentions_errors_are_those_of_the_last_queries_at_each_length(attention):
    q, k, v = torch.randn(1, 4, 300, 32), torch.randn(1, 2, 300, 32), torch.randn(1, 2, 300, 32) + 1
    arms = {"own": FA3, "overflowing": attention["FP16"]}
    errors, _ = real_errors(attention, Attention("a", q, k, v, 0.2, None), arms, [200, 999])
    assert list(errors.loc["own"].index) == [200, 300]
    assert errors["sum"]["overflowing", 300] == math.inf
    truth = sdpa(q, k, v, is_causal=True, scale=0.2, enable_gqa=True)[:, :, 72:200]
    given, mask = (q[:, :, 72:200], k[:, :, :200], v[:, :, :200]), torch.ones(200, 200).tril().bool()[72:]
    own, exact = (fb.attention(*given, recipe, mask, scale=0.2) for recipe in (FA3, f"{FA3} pv.accumulator=exact"))
    expected = [relative_error(own, exact, truth), relative_error(exact, truth)]
    assert errors.loc["own", 200].tolist() == pytest.approx(expected, 1e-4)


def test_a_window_and_a_bias_for_each_head_are_part_of_the_truth(attention):
    q, k, v = torch.randn(1, 4, 60, 32), torch.randn(1, 2, 60, 32), torch.randn(1, 2, 60, 32)
    bias = torch.randn(1, 4, 60, 60)
    bias[:, :, 7] = -torch.inf  # a query that sees no key
    _, squares = real_errors(attention, Attention("a", q, k, v, None, True, mask=bias, window=9), {"": FA3}, [30])
    in_window = torch.ones(60, 60).tril().triu(-8).bool()
    truth = sdpa(q, k, v, bias.masked_fill(~in_window, -torch.inf), enable_gqa=True)[0]
    expected = torch.cat([truth[:, :length].square().sum((1, 2)) for length in (30, 60)])
    assert squares.truth.tolist() == pytest.approx(expected.tolist(), 1e-5)


def test_attention_cannot_tell_when_the_interval_spans_the_limit(attention):
    worst = max(attention["promoted"], key=lambda each: each.high)
    lowest = min(each.low for each in attention["promoted"])
    (cell,) = (
        cell.source
        for cell in nbformat.read(ROOT / "notebooks/12_attention.ipynb", as_version=4).cells
        if cell.source.startswith("# Judge")
    )
    spanned = attention["promoted"][0]
    verdicts = []
    for tolerated, cases in ((worst.high, 2), (spanned.mean, 1), (lowest / 2, 2)):
        names = attention | {"tolerated": tolerated, "ENDS": list(attention["ENDS"])[:cases]}
        exec(cell, names)
        verdicts.append(names["verdict"].split()[0])
    assert verdicts == ["Yes,", "This", "Not"]


def test_a_format_is_judged_by_its_interval_and_fp4_against_smoothed_fp8():
    def judged(tolerated_kl):
        return run("16", tokens=64, context=16, tolerated_kl=tolerated_kl)

    names = judged(100)
    assert answer(names).startswith("In FP8, yes")
    assert "cannot tell" in answer(judged(names["fp8"].mean))
    assert answer(judged(1e-12)).startswith("Not in plain FP8")
    kl = names["kl"].mean()
    assert names["fp4_over_fp8"].mean == pytest.approx(kl.filter(like="FP4").item() / kl["FP8, with Q and K smoothed"])
