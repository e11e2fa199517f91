import math

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fewbits as fb
import slow_attention as slow
from fewbits.studies.errors import relative_error
from support import assert_same_bits

FA3, PRESETS = "flash-attention-3-fp8", list(fb.ATTENTION_RECIPES)
ON_CORES = [name for name in PRESETS if fb.ATTENTION_RECIPES[name].pv.accumulator.datapaths]
ON_HOPPER = "q.block=2xall k.block=32xall tile.keys=128 pv.accumulator=hopper-wgmma-fp32 pv.promote_every=tile"
KERNELS = {
    FA3: (slow.flash_attention_3, {}),
    f"{FA3} pv.promote_every=32": (slow.flash_attention_3, {"promote_every": 32}),
    f"{FA3} pv.promote_every=256": (slow.flash_attention_3, {"promote_every": 256}),
    "sage-attention-2": (slow.sage_attention_2, {}),
    "sage-attention-2++": (slow.sage_attention_2, {"accumulator": "ada-mma-fp16", "target": 2.25}),
    "sage-attention-3": (slow.sage_attention_3, {}),
    "vllm-fp8": (slow.flash_attention_3, {"promote_every": "tile", "sizes": {64: 128, 128: 192}}),
    "vllm-fp8-decode": (slow.flash_attention_3, {"promote_every": "tile", "sizes": {64: 128, 128: 96}}),
    f"sage-attention-2 {ON_HOPPER}": (
        slow.sage_attention_2,
        {"accumulator": "hopper-wgmma-fp32", "warp": 16, "tile": 128},
    ),
}


def inputs(queries, keys, channels=64, heads=4, kv_heads=2, batch=(), values=None):
    q, k = torch.randn(*batch, heads, queries, channels) + 0.5, torch.randn(*batch, kv_heads, keys, channels) - 0.5
    return q, k, torch.randn(*batch, kv_heads, keys, values or channels) + 1


@pytest.mark.parametrize("recipe", KERNELS)
@pytest.mark.parametrize(
    ("queries", "keys", "channels", "mask"), [(170, 170, 64, "causal"), (1, 470, 128, None), (9, 330, 64, "random")]
)
def test_each_preset_equals_its_kernel_written_out(recipe, queries, keys, channels, mask):
    q, k, v = inputs(queries, keys, channels, *((2, 1) if mask == "causal" else (4, 2)), values=8)
    seen = torch.ones(queries, keys, dtype=torch.bool)
    seen = seen.tril() if mask == "causal" else seen
    if mask == "random":
        seen[1:] = torch.rand(queries - 1, keys) < 0.5
        seen[1, 100:] = seen[2, :200] = False
    kernel, options = KERNELS[recipe]
    ours = fb.attention(q, k, v, recipe, seen if mask == "random" else None, is_causal=mask == "causal")
    assert_same_bits(ours + 0.0, slow.slow_attention(kernel, q, k, v, seen, **options) + 0.0)


@settings(max_examples=40)
@given(st.data())
def test_unquantized_equals_torch(data):
    def draw(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 99)))
    queries, keys, kv_heads, batch = draw(1, 7, 140), draw(1, 5, 300), draw(1, 2), draw((), (2,), (2, 1))
    q, k, v = inputs(queries, keys, draw(3, 64), kv_heads * draw(1, 3), kv_heads, batch, draw(None, 5))
    options = {"scale": draw(None, 0.3, -0.1), "enable_gqa": True, "is_causal": draw(False, False, True)}
    if not options["is_causal"] and draw(True, True, False):
        noise = torch.randn([draw(1, side) for side in (*q.shape[:-1], keys)])
        options["attn_mask"] = draw(noise > 0, noise, noise.masked_fill(noise < 0, -math.inf))
    exact = {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in options.items()}
    recipe = draw("unquantized", "unquantized *.smooth=true tile.order=last-to-first tile.keys=48 *.promote_every=20")
    expected = sdpa(q.double(), k.double(), v.double(), **exact).float()
    torch.testing.assert_close(fb.attention(q, k, v, recipe, **options), expected, atol=1e-5, rtol=1e-5)


def test_shapes_and_dtypes_are_torchs():
    q, k, v = inputs(5, 9, 16, batch=(3,), kv_heads=4)
    for x, y, z in [(q[0, 0], k[0, 0], v[0, 0]), (q, k[:1], v[0]), (q[:, :1], k, v), (q[..., :0, :], k, v)]:
        torch.testing.assert_close(fb.attention(x, y, z, "unquantized"), sdpa(x, y, z))
    assert not fb.attention(q, k[..., :0, :], v[..., :0, :], FA3).any()
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        narrow = [x.to(dtype) for x in (q, k, v)]
        assert torch.equal(fb.attention(*narrow, FA3), fb.attention(*(x.float() for x in narrow), FA3).to(dtype))


@pytest.mark.parametrize("recipe", PRESETS)
def test_padding_and_other_sequences_change_no_bit(recipe):
    q, k, v = inputs(150, 150, batch=(2,))
    before = [x.clone() for x in (q, k, v)]
    short = fb.attention(q[1, :, 21:], k[1, :, 21:], v[1, :, 21:], recipe, is_causal=True)
    whole = fb.attention(q[0], k[0], v[0], recipe, is_causal=True)
    assert all(map(torch.equal, before, (q, k, v)))
    q[1, :, :21], k[1, :, :21], v[1, :, :21] = 1e9, math.inf, math.nan
    padding = torch.arange(150) >= torch.tensor([0, 21])[:, None, None, None]
    square = padding & torch.ones(150, 150, dtype=torch.bool).tril()
    additive = torch.zeros(square.shape).masked_fill(~square, torch.finfo().min)
    for mask, is_causal in ((padding, True), (square, False), (additive, False), (square.expand(2, 4, -1, -1), True)):
        out = fb.attention(q, k, v, recipe, mask, is_causal=is_causal)
        assert not out[1, :, :21].any()
        for ours, expected in ((out[0], whole), (out[1, :, 21:], short)):
            assert_same_bits(ours, expected) if recipe in ON_CORES else torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("recipe", [*ON_CORES, f"{FA3} pv.promote_every=96 *.smooth=true"])
def test_bits_depend_neither_on_the_backend_nor_on_how_the_work_is_cut(recipe, monkeypatch):
    q, k, v = inputs(135, 135, 32, values=4)
    expected = fb.attention(q, k, v, recipe, is_causal=True)
    monkeypatch.setattr("fewbits.ops.attention.attention.SCORES_AT_ONCE", 12_000)
    assert_same_bits(fb.attention(q, k, v, recipe, is_causal=True, backend="torch") + 0.0, expected + 0.0)


@pytest.mark.parametrize(
    ("recipe", "most"),
    [
        ("sage-attention-2 q.element=int4 k.element=int4 q.smooth=true", 0.1),
        ("sage-attention-3 *.tensor_scale=true qk.promote_every=64", 0.1),
        ("sage-attention-3 *.scheme=mxfp4 *.scale_rule=ceil", 0.2),
        ("sage-attention-3 *.scheme=mxfp8 *.scale_rule=ceil", 0.03),
        ("sage-attention-3 *.accumulator=ieee-fp32", 0.1),
        (f"{FA3} *.scheme=fp8-row *.target=8 *.accumulator=hopper-mma-fp16", 0.03),
        (f"{FA3} *.element=fp16 *.accumulator=ampere-mma-fp32", 0.001),
    ],
)
def test_other_recipes_stay_near_exact_attention(recipe, most):
    q, k, v = inputs(20, 200, 80)
    assert 1e-6 < relative_error(fb.attention(q, k, v, recipe), sdpa(q, k, v, enable_gqa=True)) < most


def test_a_long_sum_stalls_unless_it_is_promoted_and_fp16_needs_its_lower_target():
    q, k, v = torch.zeros(1, 64), torch.zeros(40_000, 64), torch.ones(40_000, 1)
    # Each product is 256 · 448 = 1.75 · 2^16, which is cut to nothing once the sum reaches 2^30.
    assert fb.attention(q, k, v, FA3).item() == pytest.approx(2**30 / (256 * 448 * 40_000), rel=0.01)
    assert fb.attention(q, k, v, f"{FA3} pv.promote_every=160").item() == pytest.approx(1, rel=1e-5)
    assert fb.attention(q, k[:256], v[:256], "sage-attention-2++").item() == pytest.approx(1, rel=1e-3)
    assert not fb.attention(q, k[:256], v[:256], "sage-attention-2++ v.target=2.5").isfinite()


def test_an_accumulator_alone_is_unquantized_attention_plus_its_error():
    x, recipe = inputs(3, 400), fb.get_attention_recipe(FA3)
    error = fb.attention(*x, recipe) - fb.attention(*x, f"{FA3} pv.accumulator=exact")
    assert error.any()
    assert_same_bits(fb.attention(*x, recipe.alone()), fb.attention(*x, "unquantized") + error)


def test_no_tensor_grows_with_the_square_of_the_length():
    class Largest(TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes = (x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x))
            self.bytes = max([self.bytes, *sizes])
            return result

    length = 4096
    with Largest() as largest:
        padding = torch.zeros(length).masked_fill(torch.arange(length) < 3, -math.inf)
        fb.attention(*inputs(length, length, 4, 1, 1), "unquantized", padding, is_causal=True)
    assert length < largest.bytes <= length**2 // 4


def test_a_gradient_is_an_error():
    q, k, v = inputs(2, 3)
    out = fb.attention(q, k, v.requires_grad_(), FA3)
    with pytest.raises(RuntimeError, match="forward only"):
        out.mul_(2).sum().backward()


def test_names_read_as_typed_and_presets_say_what_they_rest_on():
    typed = fb.get_attention_recipe("  Flash_Attention-3-FP8  PV.promote-every = 32 V.smooth=True")
    assert (typed.pv.promote_every, typed.v.smooth, typed.k.smooth) == (32, True, False)
    assert "borrows blackwell-tcgen05-fp32" in fb.ATTENTION_RECIPES["sage-attention-3"]._repr_html_()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("sage-attention2", "Did you mean 'sage-attention-2'"),
        (f"{FA3} pv.promote=32", "Did you mean 'promote_every'"),
        (f"{FA3} pv.promote_every=48", "multiple of 32"),
        (f"{FA3} pv.promote_every=0", "positive integer"),
        (f"{FA3} tile.keys=100", "multiple of 32"),
        (f"{FA3} tile.keys=1e6", "1 to 4096"),
        (f"{FA3} v.smooth=perhaps", "Unknown truth value"),
        (f"{FA3} p.smooth=true", "part with a smooth"),
        (f"{FA3} v.scheme=none", "pv.accumulator.*cannot multiply"),
        (f"{FA3} v.scheme=fp8-block", "span the summed axis"),
        ("sage-attention-2 k.scheme=fp8-row", "k.threads=none"),
        ("sage-attention-3 v.scale_rule=four-over-six", "only scale rule is nearest"),
        ("sage-attention-3 p.block=16x16", "one row"),
        (f"{FA3} qk.promote_every=tile", "in channels"),
        (f"{FA3} tile.rescale_threshold=-1", "from 0 to 64"),
        (f"{FA3} k.scale=0", "positive number"),
        (f"{FA3} p.scale=1", "part with a scale"),
        ("fp8-kv-cache q.scale=1", "Set its scheme first"),
        ("sage-attention-2 k.scale=1", "per-thread scales are measured"),
        ("sage-attention-3 k.scale=1", "k.tensor_scale=true"),
    ],
)
def test_a_recipe_that_no_kernel_could_run_is_refused(recipe, message):
    with pytest.raises(ValueError, match=message):
        fb.attention(*inputs(2, 3), recipe)


def test_bad_arguments_name_their_cause():
    q, k, v = inputs(2, 3, batch=(5,))
    for arguments, options, message in [
        ((q, k[..., :8], v), {}, "attention takes"),
        ((q[:, :3], k, v), {}, "must divide"),
        ((q, k, v), {"enable_gqa": False}, "enable_gqa"),
        ((q, k, v), {"attn_mask": torch.ones(5, 3).bool()}, r"mask\[:, None, None\]"),
        ((q, k, v), {"attn_mask": torch.ones(2, 3).long()}, r"mask.bool\(\)"),
        ((q, k, v), {"dropout_p": 0.1}, "Dropout"),
        ((q, k, v), {"scale": math.nan}, "finite"),
        ((q.long(), k, v), {}, "query has dtype"),
        ((q, k, v), {"q_descale": torch.ones(5, 4)}, r"KV head: \[5, 2\]"),
        ((q, k, v), {"v_descale": math.inf}, "v_descale must be finite"),
        ((q[..., :0, :], k, v), {"backend": "bogus"}, "Unknown backend"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fb.attention(*arguments, FA3, **options)
