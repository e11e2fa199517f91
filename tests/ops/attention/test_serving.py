"""Attention as servers call it: FP8 inputs with descales, quantized caches, static scales and lazy rescaling."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fewbits as fb
from fewbits.studies.errors import relative_error
from support import assert_same_bits, e4m3

FA3 = "flash-attention-3-fp8"


def inputs(queries=9, keys=200):
    return torch.randn(2, 4, queries, 64), torch.randn(2, 2, keys, 64) + 0.5, torch.randn(2, 2, keys, 64)


def stored(x):
    """E4M3 elements, and a descale for each sequence and KV head."""
    heads = [fb.quantize(head, "fp8-tensor") for head in x.unflatten(1, (2, -1)).flatten(0, 1)]
    elements = torch.stack([head.elements for head in heads]).view(x.shape)
    return e4m3(elements), torch.stack([head.scales.flatten()[0] for head in heads]).view(2, 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recipe", [FA3, "vllm-fp8"])
def test_a_caller_who_quantizes_as_the_recipe_does_gets_its_bits_in_bf16(recipe):
    q, k, v = inputs()
    (q8, q_descale), (k8, k_descale), (v8, v_descale) = map(stored, (q, k, v))
    found = fb.attention(q8, k8, v8, recipe, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    assert found.dtype == torch.bfloat16
    assert torch.equal(found, fb.attention(q, k, v, recipe).bfloat16())


@pytest.mark.parametrize(
    "recipe",
    [
        f"{FA3} *.accumulator=exact",
        f"{FA3} *.scheme=fp8-row",
        f"{FA3} *.scheme=mxfp8 *.accumulator=blackwell-tcgen05-fp32",
    ],
)
def test_fp8_inputs_are_not_quantized_again(recipe):
    q8, k8, v8 = map(e4m3, inputs(keys=1))
    assert_same_bits(
        fb.attention(q8, k8, v8, recipe) + 0.0, v8.float().repeat_interleave(2, 1).expand(-1, -1, 9, -1) + 0.0
    )
    q8, k8, v8 = map(e4m3, inputs())
    at_scale_1 = fb.attention(q8.float(), k8.float(), v8.float(), f"{recipe} *.scale=1")
    assert_same_bits(fb.attention(q8, k8, v8, recipe), at_scale_1)


@pytest.mark.parametrize("recipe", ["unquantized", "sage-attention-3", f"{FA3} *.element=e5m2", f"{FA3} *.smooth=true"])
def test_descales_count_where_the_inputs_cannot_be_taken_as_they_are(recipe):
    q, k, v = inputs()
    (k8, k_descale), (v8, v_descale) = stored(k), stored(v)
    padding = torch.arange(200) < torch.tensor([200, 150])[:, None, None, None]
    values = k8.float() * k_descale[..., None, None], v8.float() * v_descale[..., None, None]
    found = fb.attention(q, k8, v8, recipe, padding, k_descale=k_descale, v_descale=v_descale)
    assert_same_bits(found, fb.attention(q, *values, recipe, padding))


def test_a_setting_that_does_nothing_gives_a_warning():
    q, k, v = inputs(1, 3)
    with pytest.warns(UserWarning, match="k.scale does nothing. Give its scale as k_descale"):
        fb.attention(q, e4m3(k), v, "fp8-kv-cache k.scale=2", k_descale=3)
    with pytest.warns(UserWarning, match="v.target does nothing"):
        fb.attention(q, k, e4m3(v), "sage-attention-2++")
    for changes in (f"{FA3} p.scale_rule=ceil", f"{FA3} v.scale=1 v.target=7", "sage-attention-2 k.min_amax=1"):
        with pytest.warns(UserWarning, match="nothing"):
            fb.get_attention_recipe(changes)


@pytest.mark.parametrize(
    ("recipe", "scheme", "options"),
    [
        ("fp8-kv-cache", "fp8-tensor", {}),
        ("fp8-kv-cache [kv].scale=0.02", "fp8-tensor", {"scales": 0.02}),
        ("fp8-kv-cache k.block=1xall v.block=allx1", "fp8-row", {}),
        ("nvfp4-kv-cache", "nvfp4", {}),
        ("nvfp4-kv-cache [kv].scale=1", "nvfp4", {"tensor_scale": 1}),
        ("nvfp4-kv-cache [kv].scheme=mxfp4 v.block=32x1", "mxfp4", {}),
    ],
)
def test_a_cache_is_torchs_attention_on_k_and_v_rounded_along_each_tokens_channels(recipe, scheme, options):
    q, k, v = inputs()
    rounded = [torch.stack([fb.fake_quantize(head, scheme, **options) for head in x.flatten(0, 1)]) for x in (k, v)]
    expected = sdpa(q, *(x.view(k.shape) for x in rounded), enable_gqa=True)
    torch.testing.assert_close(fb.attention(q, k, v, recipe), expected)


def test_a_static_scale_of_1_loses_a_small_v():
    q, k, v = torch.randn(8, 64), torch.randn(512, 64), 0.001 * torch.randn(512, 64)
    exact = fb.attention(q, k, v, "unquantized")
    assert relative_error(fb.attention(q, k, v, "fp8-kv-cache k.scale=1 v.scale=1"), exact) == pytest.approx(0.6, 0.15)
    assert relative_error(fb.attention(q, k, v, "fp8-kv-cache"), exact) == pytest.approx(0.04, 0.15)


def test_p_clips_where_a_rescale_is_skipped():
    q, k, v = torch.ones(1, 1), torch.tensor([0.0, 2.0]).repeat_interleave(128)[:, None], torch.ones(256, 1)
    recipe = f"{FA3} tile.keys=128 tile.order=first-to-last"
    clipped = fb.attention(q, k, v, f"{recipe} tile.rescale_threshold=4").item()
    assert clipped == pytest.approx((256 + 448) / (256 * (1 + math.e**2)), 1e-6)
    assert round(clipped, 4) == 0.3278
    # The second tile passes the first by 2.885 in base 2.
    assert_same_bits(fb.attention(q, k, v, f"{recipe} tile.rescale_threshold=2.8"), fb.attention(q, k, v, recipe))
    assert fb.attention(q, k, v, recipe).item() == pytest.approx(1, 1e-3)


def test_a_skipped_rescale_is_exact_while_p_is_unquantized():
    q, k, v = inputs(150, 150)
    found = fb.attention(3 * q, k, v, "unquantized tile.keys=16 tile.rescale_threshold=8", is_causal=True)
    torch.testing.assert_close(found, sdpa(3 * q, k, v, is_causal=True, enable_gqa=True), atol=1e-5, rtol=1e-5)


def test_vllms_prefill_and_decoding_first_differ_at_97_keys():
    q, k, v = torch.randn(8, 128), torch.randn(97, 128), torch.randn(97, 128)

    def agree(keys):
        return torch.equal(*(fb.attention(q, k[:keys], v[:keys], name) for name in ("vllm-fp8", "vllm-fp8-decode")))

    assert [keys for keys in range(1, 98) if not agree(keys)] == [97]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("recipe", ["sage-attention-2", "sage-attention-3"])
def test_k_is_smoothed_in_its_own_dtype(recipe, dtype):
    q, k, v = inputs()
    k = (k + 20 * torch.randn(64)).to(dtype)
    as_sage_does = (k - k.mean(-2, keepdim=True)).float()
    found = fb.attention(q, k, v, recipe)
    assert_same_bits(found, fb.attention(q, as_sage_does, v, f"{recipe} k.smooth=false"))
    assert not torch.equal(found, fb.attention(q, k.float(), v, recipe))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache_under_a_static_scale_needs_its_descale(dtype):
    q, k, v = torch.randn(3, 2, 64, 32)
    stored = [(x / 0.05).to(dtype) for x in (k, v)]
    with pytest.raises(ValueError, match=r"pass k_descale=0\.05"):
        fb.attention(q, *stored, "fp8-kv-cache [kv].scale=0.05")
    out = fb.attention(q, *stored, "fp8-kv-cache [kv].scale=0.05", k_descale=0.05, v_descale=0.05)
    truth = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    assert (out - truth).norm() < 0.2 * truth.norm()


def test_a_change_reaches_the_recipe_that_alone_subtracts():
    x = torch.randn(3, 2, 200, 32)
    recipe = fb.get_attention_recipe(FA3)
    for changes in ("v.target=7 tile.keys=64", "pv.promote_every=32"):
        assert_same_bits(
            fb.attention(*x, recipe.alone().changed(changes)), fb.attention(*x, recipe.changed(changes).alone())
        )
