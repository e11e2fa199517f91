"""A name works wherever names are taken, and means one thing."""

from dataclasses import replace

import pytest
import torch

import fewbits as fb
from support import assert_same_bits


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6-e2m3", "mxfp8", "nvfp4", "fp8-block"])
def test_ceil_after_a_schemes_name_rounds_its_scales_up(name):
    x = torch.randn(8, 256)
    expected = fb.quantize(x, name, scale_rule="ceil")
    assert_same_bits(fb.fake_quantize(x, f"{name}-CEIL"), expected.dequantize())
    schemes = [
        fb.quantize(x, f"{name}-ceil").scheme,
        fb.get_recipe(f"{name}-ceil").fprop_x.scheme,
        fb.get_recipe(f"unquantized dgrad_w.scheme={name}-ceil").dgrad_w.scheme,
        fb.get_attention_recipe(f"unquantized k.scheme={name}-ceil").k.scheme,
    ]
    assert schemes == [expected.scheme] * 4


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8-block"])
@pytest.mark.parametrize("rule", [replace(fb.SCALE_RULES["ceil"], name="up"), fb.ScaleRule("up", round_up=True)])
def test_a_rule_that_rounds_up_works_under_any_name(scheme, rule, backend):
    x = torch.randn(8, 256)
    assert_same_bits(*(fb.fake_quantize(x, scheme, scale_rule=each, backend=backend) for each in (rule, "ceil")))


def test_the_nearest_rule_works_under_any_name():
    x = torch.randn(8, 256)
    rules = fb.ScaleRule("mine"), "nearest"
    assert_same_bits(*(fb.fake_quantize(x, "nvfp4", None, rule, "ms-eden", seed=0) for rule in rules))


@pytest.mark.parametrize("name", ["FP8_BLOCK", " fp8_block "])
def test_llm_compressors_fp8_block_is_not_taken_for_ours(name):
    for take in (fb.get_recipe, fb.Treatment, lambda name: fb.get_recipe(f"bf16 fprop_w.scheme={name}")):
        with pytest.raises(ValueError, match=r"128×128.*'ct-fp8-block'"):
            take(name)
    assert fb.get_recipe("FP8-BLOCK").fprop_w.scheme.block == (1, 128)
