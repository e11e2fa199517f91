"""The status of sound and faulty kernels, from `diagnose`, `assert_gemm` and `fewbits check`."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.utils import to_blocked

import fewbits as fb
import verdict_grid
from fewbits.runner.cli import main
from fewbits.tools.checking.dumps import read_dump
from fewbits.tools.checking.reading import read_call
from support import DTYPES, e4m3

HOPPER, BLACKWELL = "hopper-wgmma-fp32", "blackwell-tcgen05-fp32"


def pair(scheme, height, width, depth, **options):
    return [fb.quantize(torch.randn(rows, depth), scheme, **options) for rows in (height, width)]


def assert_verdict(status, words, *arguments, **options):
    found = fb.diagnose(*arguments, **options)
    assert (found.status, words in found.verdict) == (status, True), found.verdict


def recorded_calls(shared, gpu):
    recording = np.load(shared / f"library-gemms/{gpu}.npz")
    for case in json.loads(str(recording["index"])):
        a, b = (torch.from_numpy(recording[case[side]]).view(DTYPES[case[f"{side}_format"]]) for side in "ab")
        d = torch.from_numpy(recording[case["d"]].view(np.uint8)).view(getattr(torch, case["out_dtype"]))
        yield (
            case,
            (a, b, d),
            {"a_scale": case["scale_a"], "b_scale": case["scale_b"], "scale_result": case["scale_result"]},
        )


@pytest.mark.parametrize(("gpu", "every"), [("h100", 8), ("ada", 130)])
def test_explain_finds_a_kernel_with_a_recorded_calls_bits(shared, gpu, every):
    for case, tensors, scales in list(recorded_calls(shared, gpu))[::every]:
        best = fb.explain(*tensors, **scales).iloc[0]
        assert best.matched == 1, case
        assert "wrong" not in best.verdict


def test_a_recorded_split_is_found_from_a_dump(shared, tmp_path, capsys):
    calls = recorded_calls(shared, "h100")
    _, (a, b, d), scales = next(call for call in calls if (call[0]["split_k"], call[0]["out_dtype"]) == (5, "float32"))
    torch.save({"a": a, "b": b, "d": d, "b_layout": "nk", **scales}, tmp_path / "dump.pt")
    assert main(["check", str(tmp_path / "dump.pt")]) == 0
    assert "K split into 5 runs of consecutive tiles of 128" in capsys.readouterr().out
    best = fb.explain(a, b, d, **scales).iloc[0]
    assert (best.accumulator, best.split_k) == (HOPPER, 5)
    operands = read_call(read_dump(tmp_path / "dump.pt").arguments, guessing=False).operands
    assert torch.equal(fb.run_kernel(best.kernel, *operands), d)


def test_a_pairwise_reduction_is_found():
    a, b = e4m3(torch.randn(2, 32, 1280) * torch.logspace(-2, 2, 1280))
    d = fb.scaled_mm(a, b.T, 1, 1, out_dtype=torch.float32, gpu="ada", split_k=7, reduction="pairwise")
    best = fb.explain(a, b, d).iloc[0]
    assert (best.split_k, best.reduction, best.matched) == (7, "pairwise", 1)
    assert "That is the order of cublas-ada." in best.verdict


def test_a_tenth_too_much_is_wrong_at_a_long_k():
    a, b = pair("fp8-row", 4, 4, 8192)
    assert_verdict("wrong", "1.1 times the exact product", a, b, 1.1 * fb.gemm(a, b, HOPPER, promote_every=128))


@pytest.mark.parametrize("factor", [-1, 1.5])
def test_a_bound_that_allows_anything_acquits_nothing(factor):
    a, b = pair("fp8-row", 8, 8, 128128)
    assert_verdict("wrong", "times the exact product", a, b, factor * fb.gemm(a, b, HOPPER))


def test_scales_raised_to_powers_of_two_are_named():
    a, b = pair("fp8-block", 16, 256, 512)
    raised = (replace(q, scales=q.scales.log2().ceil().exp2()) for q in (a, b))
    assert_verdict("wrong", "scales rounded to powers of two", a, b, fb.gemm(*raised, HOPPER))


def test_a_split_that_reuses_scales_is_named():
    growth = torch.tensor([1, 1.5, 2, 3]).repeat_interleave(128)
    a, b = (fb.quantize(torch.randn(rows, 512) * growth, "fp8-block") for rows in (16, 256))
    reused = (replace(q, scales=q.scales[:, [0, 1, 0, 1]]) for q in (a, b))
    assert_verdict("wrong", "the split reuses scales", a, b, fb.gemm(*reused, HOPPER, split_k=2))


@pytest.mark.parametrize(("side", "order"), [(8, [0, 1, 2, 3]), (16, [0, 1, 2, 3]), (16, [2, 0, 3, 1])])
def test_bf16_partial_sums_are_named_and_wrong_unless_allowed(side, order):
    a, b = (torch.rand(2, side, 2048) * 2 - 1).bfloat16()
    runs = [fb.gemm(x, y, HOPPER).bfloat16() for x, y in zip(a.chunk(4, 1), b.chunk(4, 1), strict=True)]
    d = sum(runs[run] for run in order)
    assert_verdict("wrong", "BF16 partial sums", a, b, d)
    allowed = fb.diagnose(a, b, d, allow_bf16_partials=True)
    assert allowed.status == ("consistent" if order == sorted(order) else "plausible")


@pytest.mark.parametrize("shape", [(128, 256, 256), (40, 80, 96)])
def test_swizzled_scales_are_said_to_be(tmp_path, shape):
    a, b = pair("nvfp4", *shape)
    content = {"d": fb.gemm(a, b, BLACKWELL).bfloat16(), "b_layout": "nk"}
    for side, q in (("a", a), ("b", b)):
        content[side] = fb.pack_fp4(fb.encode(q.elements, "e2m1")).view(torch.float4_e2m1fn_x2)
        content[f"{side}_scale"] = e4m3(to_blocked(q.scales)).reshape(-1, -(-q.scales.shape[1] // 4) * 4)
        content[f"{side}_tensor_scale"] = q.tensor_scale
    torch.save(content, tmp_path / "dump.pt")
    found = read_dump(tmp_path / "dump.pt").check()
    assert (found.status, "The scales of a and b are swizzled" in found.verdict) == ("consistent", True)


def test_a_quantized_may_hold_swizzled_scales_but_plain_ones_must_not_be_read_so():
    a, b = pair("nvfp4", 128, 128, 256)
    swizzled = replace(a, scales=to_blocked(a.scales).view(128, 16))
    assert_verdict("consistent", "The scales of a are swizzled", swizzled, b, fb.gemm(a, b, BLACKWELL))
    places = to_blocked(torch.arange(2048.0).view(128, 16)).flatten().long()
    misread = replace(a, scales=a.scales.flatten()[places.argsort()].view(128, 16))
    assert_verdict("wrong", "are plain, but are read as swizzled", a, b, fb.gemm(misread, b, BLACKWELL))


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weight_only_products_are_consistent(folded, dtype):
    a, b = torch.randn(16, 512).bfloat16(), fb.quantize(torch.randn(48, 512), "nvfp4")
    widened = (b if folded else replace(b, tensor_scale=torch.ones(()))).dequantize().bfloat16()
    d = fb.gemm(a, widened, "ampere-mma-fp32") * (1 if folded else b.tensor_scale)
    assert fb.testing.assert_gemm(a, b, d.to(dtype)).status == "consistent"
    assert fb.diagnose(a, b, (1.05 * d).to(dtype)).status == "wrong"


@pytest.mark.parametrize(
    ("name", "scheme", "changes"),
    [
        ("vllm-cutlass", "fp8-row", {}),
        ("vllm-triton", "fp8-row", {"output": "bf16"}),
        ("vllm-triton-block", "fp8-block", {}),
        ("cublas-h100-fast", "fp8-tensor", {"split_k": 3, "output": "e4m3"}),
    ],
)
def test_a_librarys_order_is_found(name, scheme, changes):
    (a, b), c = pair(scheme, 16, 48, 768), torch.randn(48)
    scale = 8 if changes.get("output") == "e4m3" else None
    d = fb.run_kernel(name, a, b, c, scale_result=scale, **changes).to(DTYPES.get(changes.get("output"), torch.float32))
    best = fb.explain(a, b, d, c, scale_result=scale).iloc[0]
    assert torch.equal(fb.run_kernel(best.kernel, a, b, c, scale_result=scale), d.float())


def test_amds_sums_are_found():
    a, b = torch.randn(2, 16, 512).to(torch.float8_e4m3fnuz)
    assert_verdict("consistent", "cdna3-mfma-fp32", a, b, fb.gemm(a, b, "cdna3-mfma-fp32"))


def test_no_sound_kernel_of_the_grid_is_called_wrong_and_gross_faults_are(monkeypatch):
    monkeypatch.setattr(verdict_grid, "SIZES", [0.05])
    monkeypatch.setattr(verdict_grid, "OUTPUTS", ["bf16"])
    sound, planted = verdict_grid.measure([2048], [7])
    assert set(sound.status) == {"consistent", "plausible"}
    assert planted.query("fault not in ['noise', 'one row too large']").caught_from.max() < math.inf


def test_data_that_cannot_decide_says_what_would():
    a, b = e4m3(torch.rand(2, 8, 32768) + 1)  # of one sign, where a sound one-level sum loses over 5%
    d = fb.gemm(a, b, fb.ACCUMULATORS[HOPPER].with_kept_bits(14))
    assert_verdict("undecided", "operands of mean zero", a, b, d)
    a, b = e4m3(torch.randn(2, 1, 4096))
    assert_verdict("undecided", "at least 8×8", a, b, fb.gemm(a, b, "exact") * 1.000123)


@pytest.mark.parametrize("value", [math.nan, math.inf, 300])
def test_one_bad_output_is_found_even_where_no_kernel_matches(value):
    a, b = e4m3(torch.randn(2, 200, 512))
    d = fb.gemm(a, b, fb.ACCUMULATORS[HOPPER].with_kept_bits(15))
    d[101, 57] = value
    assert fb.diagnose(a, b, d).status == "wrong"


def test_assert_gemm_takes_a_kernels_own_arguments_and_reports_the_first_mismatch():
    a, b, scales = e4m3(torch.randn(8, 256)), e4m3(torch.randn(12, 256)), (torch.rand(8, 1), torch.rand(1, 12))
    d = fb.scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16)
    assert fb.testing.assert_gemm(a, b, d, a_scale=scales[0], b_scale=scales[1]).status == "consistent"
    d[3, 5:7] = 512
    with pytest.raises(AssertionError, match=r"(?s)^wrong: .*2 outputs differ.*first mismatch is d\[3, 5\] = 512,"):
        fb.testing.assert_gemm(a, b, d, a_scale=scales[0], b_scale=scales[1])
    with pytest.raises(AssertionError, match=r"^undecided"):
        fb.testing.assert_gemm(a[:1], b[:1], fb.gemm(a[:1], b[:1], "exact") * 1.0000123)


def test_check_exits_by_status(tmp_path, capsys):
    a, b = e4m3(torch.randn(8, 256)), e4m3(torch.randn(12, 256))
    d = fb.gemm(a, b, fb.ACCUMULATORS[HOPPER].with_kept_bits(15))
    cases = [(0, "plausible", a, b, d), (1, "wrong", a, b, -d), (3, "undecided", a[:1], b[:2], 1.00001 * d[:1, :2])]
    for code, status, *tensors in cases:
        torch.save(dict(zip("abd", tensors, strict=True)), tmp_path / "dump.pt")
        assert main(["check", str(tmp_path / "dump.pt")]) == code
        assert capsys.readouterr().out.startswith(f"{status}: ")
    assert main(["check", str(tmp_path / "absent.pt")]) == 2
    assert "There is no file" in capsys.readouterr().err
