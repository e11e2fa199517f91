"""A check passes only the arithmetic that was declared, and its failure says how to declare what it found."""

import re
from dataclasses import replace

import pytest
import torch

import fewbits as fb
from fewbits.runner.cli import main
from fewbits.testing import assert_gemm, assert_quantized
from support import e4m3

HOPPER = "hopper-wgmma-fp32"
BLACKWELL = "blackwell-tcgen05-fp32"


def fp8(height=16, width=12, depth=128):
    return e4m3(torch.randn(height, depth)), e4m3(torch.randn(width, depth))


def fp16_sums():
    a, b = fp8()
    return a, b, fb.gemm(a, b, "hopper-wgmma-fp16").bfloat16()


def fp16_partial_sums():
    a, b = torch.randn(2, 16, 256).half()
    return a, b, fb.run_kernel(fb.Kernel(HOPPER, split_k=2, partials="fp16", output="fp16"), a, b).half()


def an_e4m3_output():
    a, b = fp8(64, 48, 512)
    return a, b, e4m3(fb.gemm(a, b, HOPPER)).float()


def an_fp16_output_that_errs_less_than_hoppers_sums():
    a, b = fp8(8, 8, 512)
    return a, b, fb.gemm(a, b, HOPPER, promote_every=96).half().float()


def fp8_sums_of_float32_operands():
    a, b = fp8()
    return a.float(), b.float(), fb.gemm(a, b, HOPPER)


def float32_operands_rounded_to_fp16():
    a, b = torch.randn(2, 16, 128)
    return a, b, fb.gemm(a.half(), b.half(), HOPPER)


def operands_dequantized_to_bf16():
    a, b = (fb.quantize(torch.randn(16, 128), "fp8-row") for _ in "ab")
    return a, b, fb.gemm(a.dequantize().bfloat16(), b.dequantize().bfloat16(), HOPPER)


@pytest.mark.parametrize(
    ("kernel", "declaration"),
    [
        (fp16_sums, {"accumulator": "fp16"}),
        (fp16_partial_sums, {"accumulator": "fp16"}),
        (an_e4m3_output, {"d_format": "e4m3"}),
        (an_fp16_output_that_errs_less_than_hoppers_sums, {"d_format": "fp16"}),
        (fp8_sums_of_float32_operands, {"a_format": "e4m3", "b_format": "e4m3"}),
        (float32_operands_rounded_to_fp16, {"a_format": "fp16", "b_format": "fp16"}),
        (operands_dequantized_to_bf16, {"a_format": "bf16", "b_format": "bf16"}),
    ],
)
def test_coarser_arithmetic_fails_until_it_is_declared_as_the_failure_says(kernel, declaration):
    tensors = kernel()
    with pytest.raises(AssertionError, match=r"^wrong") as caught:
        assert_gemm(*tensors)
    assert dict(re.findall(r"(\w+)='(\w+)'", str(caught.value))) == declaration
    assert_gemm(*tensors, **declaration)


def test_diagnose_goes_on_describing():
    assert fb.diagnose(*fp16_sums()).kernel.accumulator.name == "hopper-wgmma-fp16"
    assert "rounded to E4M3" in fb.diagnose(*an_e4m3_output()).verdict


def test_fp16_sums_do_not_excuse_scales_that_were_rounded_to_bf16():
    a, b = fp8(64, 48, 512)
    a_scale, b_scale = torch.rand(64, 1) + 0.5, torch.rand(1, 48) + 0.5
    d = fb.gemm(a, b, HOPPER, promote_every=128) * (a_scale.bfloat16().float() * b_scale.bfloat16().float())
    with pytest.raises(AssertionError, match=r"^wrong.*scales rounded to BF16: those of a and b"):
        assert_gemm(a, b, d, a_scale=a_scale, b_scale=b_scale)


def test_a_format_allows_finer_sums_and_a_preset_only_its_own():
    a, b = fp8()
    d = fb.gemm(a, b, HOPPER)
    for accumulator in ("FP16", HOPPER):
        assert assert_gemm(a, b, d, accumulator=accumulator).status == "consistent"
    with pytest.raises(AssertionError, match=f"pass accumulator='{HOPPER}'"):
        assert_gemm(a, b, d, accumulator=BLACKWELL)
    own = fb.ACCUMULATORS[HOPPER].with_kept_bits(9)
    assert assert_gemm(a, b, fb.gemm(a, b, own), accumulator=own).status == "consistent"
    with pytest.raises(ValueError, match="ampere-mma-fp32 cannot multiply e4m3"):
        assert_gemm(a, b, d, accumulator="ampere-mma-fp32")
    with pytest.raises(ValueError, match="Did you mean 'fp16'"):
        assert_gemm(a, b, d, accumulator="f16")


def test_bf16_sums_are_declared_like_any_other():
    a, b = torch.randn(2, 8, 256).bfloat16()
    d = sum(fb.gemm(x, y, HOPPER).bfloat16() for x, y in zip(a.chunk(2, 1), b.chunk(2, 1), strict=True))
    with pytest.raises(AssertionError, match="accumulator='bf16'"):
        assert_gemm(a, b, d)
    assert_gemm(a, b, d, accumulator="bf16")
    assert_gemm(a, b, d, allow_bf16_partials=True)


def test_bf16_partial_sums_are_found_before_their_scales_too():
    a, b = (fb.quantize(torch.randn(8, 256), "fp8-row") for _ in "ab")
    with pytest.raises(AssertionError, match="BF16 partial sums, rounded in 2 runs"):
        assert_gemm(a, b, fb.run_kernel("cublas-h100", a, b, split_k=2, partials="bf16"))


def test_sums_that_a_narrow_format_holds_by_nature_need_no_declaration():
    a, b = torch.randint(-1, 2, (2, 16, 64)).float()
    assert assert_gemm(a, b, a @ b.T).status == "consistent"


def test_nor_do_fp32_sums_of_bf16_values_that_are_held_in_float32():
    a, b = torch.randn(2, 16, 256).bfloat16()
    assert assert_gemm(a.float(), b.float(), fb.gemm(a, b, HOPPER)).passed


def test_check_follows_the_same_rule(tmp_path, capsys):
    path = str(tmp_path / "dump.pt")
    content = dict(zip("abd", fp16_sums(), strict=True))
    torch.save(content, path)
    assert main(["check", path]) == 1
    assert main(["check", path, *capsys.readouterr().out.partition("or add ")[2].split()]) == 0
    torch.save(content | {"Accumulator": " FP16 "}, path)
    assert main(["check", path]) == 0


def check(x, q, **options):
    return assert_quantized(x, q.elements, q.scales, q.scheme, **{"tensor_scale": q.tensor_scale} | options)


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda s: 1 / s, "is inverted"), (lambda s: s / 64, "0.015625 times.*too large"), (lambda s: s * 2, "2 times")],
)
def test_a_tensor_scale_must_follow_from_x_unless_it_was_given(change, words):
    x = torch.randn(128, 256)
    q = fb.quantize(x, "nvfp4", tensor_scale=change(x.abs().max() / 2688))
    with pytest.raises(AssertionError, match=f"^wrong.*{words}.*static='tensor_scale'"):
        check(x, q)
    check(x, q, static=True)
    check(x, q, static="tensor_scale")


def test_a_given_tensor_scale_leaves_the_block_scales_to_be_judged():
    x = torch.randn(16, 64)
    q = fb.quantize(x, "nvfp4", scales=2.0, tensor_scale=0.5)
    check(x, q, static=True)
    with pytest.raises(AssertionError, match="scales are wrong"):
        check(x, q, static="tensor_scale")


def test_a_tensor_scale_of_one_stands_for_none_only_where_x_suits_it():
    x = torch.randn(16, 64)
    assert "taken as given" in str(check(x, fb.quantize(x, "nvfp4", tensor_scale=1)))
    for factor in (3e-3, 3e3):
        with pytest.raises(AssertionError, match="the tensor scale is"):
            check(x * factor, fb.quantize(x * factor, "nvfp4", tensor_scale=1))


def drawn(x, draws, signed=False):
    """NVFP4 that goes away from zero, or if `signed` upward, where a draw is under the chance of that."""
    q = fb.quantize(x, "nvfp4")
    grid = fb.decode(torch.arange(8), "e2m1")
    sizes = (x.abs() / (q.scales * q.tensor_scale).repeat_interleave(16, 1)).clamp(max=6)
    lower = (torch.searchsorted(grid, sizes, right=True) - 1).clamp(max=6)
    chance = (sizes - grid[lower]) / grid.diff()[lower]
    draws = torch.where(signed & (x < 0), 1 - draws, draws)
    return replace(q, elements=grid[lower + (draws < chance)].copysign(x))


def test_draws_that_repeat_every_16_rows_fail():
    x = torch.randn(256, 2048).abs()
    sound, repeating = drawn(x, torch.rand(256, 2048)), drawn(x, torch.rand(16, 2048).repeat(16, 1))
    errors = [(q.dequantize() - x).sum(0).norm() for q in (sound, repeating)]
    assert errors[1] > 2 * errors[0]
    check(x, sound, rounding="stochastic")
    with pytest.raises(AssertionError, match=r"^wrong.*draws repeat: values that lie 16 rows apart"):
        check(x, repeating, rounding="stochastic")


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("period", [1000, 8192])
def test_so_do_draws_that_repeat_anywhere_in_values_of_either_sign(period, signed):
    x = torch.randn(64, 256)
    draws = torch.rand(period)[torch.arange(x.numel()) % period].view_as(x)
    with pytest.raises(AssertionError, match="draws repeat"):
        check(x, drawn(x, draws, signed), rounding="stochastic")


def test_values_that_repeat_are_not_taken_for_draws_that_do():
    x = torch.randn(256).repeat(64, 1)
    check(x, drawn(x, torch.rand(64, 256)), rounding="stochastic")
