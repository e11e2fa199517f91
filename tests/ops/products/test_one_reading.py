"""`gemm` reads an operand one way, or refuses it."""

import pytest
import torch

import fewbits as fb
from support import assert_same_bits

HOPPER = "hopper-wgmma-fp32"


def test_cast_values_are_not_summed_as_tf32_in_silence():
    ones = fb.cast(torch.ones(1, 32768), "e4m3")
    with pytest.raises(ValueError, match="a_format='e4m3' and b_format='e4m3', or 'tf32'"):
        fb.gemm(ones, ones, HOPPER)
    assert fb.gemm(ones, ones, HOPPER, a_format="e4m3", b_format="e4m3") == 16384
    assert fb.gemm(ones, ones, HOPPER, a_format="tf32", b_format="tf32") == 32768


@pytest.mark.parametrize("formats", [("e4m3", "e5m2"), ("bf16", "bf16")])
def test_nor_are_those_of_other_formats_or_under_a_named_kernel(formats):
    a, b = (fb.cast(torch.randn(16, 512), format) for format in formats)
    with pytest.raises(ValueError, match="fit a narrower format"):
        fb.run_kernel("cublas-h100", a, b)


def test_float32_is_taken_where_only_one_reading_is_possible_or_all_agree():
    x, ones = torch.randn(4, 64), torch.ones(4, 64)
    assert (fb.gemm(ones, ones, HOPPER) == 64).all()
    assert (fb.gemm(ones, ones, HOPPER, promote_every=8) == 64).all()  # too often for FP8
    assert torch.allclose(fb.gemm(ones, x, HOPPER), ones @ x.T, atol=0.05)


def test_a_recipe_says_what_its_operands_are():
    ones = torch.ones(1, 32768)
    assert fb.matmul(ones, ones, f"unquantized fprop.accumulator={HOPPER}") == 32768
    assert fb.matmul(ones, ones, f"unquantized fprop.accumulator={HOPPER} fprop_*.format=e4m3") == 16384


@pytest.mark.parametrize("accumulator", ["fp32", "exact", "blackwell-tcgen05-fp32"])
def test_both_operands_are_rotated_alike_or_refused(accumulator):
    x, w = torch.randn(2, 8, 64)
    a = fb.quantize(x, "nvfp4", rotation=16, sign_seed=1)
    others = [fb.quantize(w, "nvfp4", rotation=size, sign_seed=seed) for size, seed in ((None, None), (32, 1), (16, 2))]
    for b in (*others, w):
        for pair in ((a, b), (b, a.mT.mT), (a.by_rows(), b)):
            with pytest.raises(ValueError, match="a rotation of 16 with sign_seed=1"):
                fb.gemm(*pair, accumulator)
    by_hand = (fb.quantize(fb.hadamard(each, 16, 1), "nvfp4") for each in (x, w))
    alike = fb.gemm(a, fb.quantize(w, "nvfp4", rotation=16, sign_seed=1), accumulator)
    assert_same_bits(alike, fb.gemm(*by_hand, accumulator))


def test_signs_may_be_named_or_spelled_and_a_rotation_across_k_is_the_results():
    x = torch.randn(16, 16)
    a, b = (fb.quantize(x, "mxfp8", rotation=16, sign_seed=s) for s in ("transformer-engine", "+++-+------+-+--"))
    assert_same_bits(fb.gemm(a, b, "exact"), fb.gemm(a, a, "exact"))
    assert_same_bits(fb.gemm(a.mT, x, "exact"), fb.gemm(a.dequantize().T, x, "exact"))
