import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torchao.prototype.mx_formats.utils import to_blocked

import fewbits as fb
import sample_quantizers as samples
from fewbits.specs.schemes import SCALE_RULES
from fewbits.tools.checking.quantizers.diagnosing import diagnose_quantized
from support import spread_values


def check(x, q, scheme=None, **options):
    options = {"elements": q.elements, "scales": q.scales, "tensor_scale": q.tensor_scale} | options
    return diagnose_quantized(x, scheme=scheme or q.scheme, **options)


def passes(found):
    assert found.passed, found
    return found


def packed(q):
    return fb.pack_fp4(fb.encode(q.elements, q.scheme.element))


def test_the_grid_has_no_false_alarm_and_names_each_known_fault():
    grid = samples.measure([0])
    assert set(grid[grid.sound].status) == {"consistent"}
    assert set(grid[~grid.sound].status) == {"wrong"}
    table = samples.summarize(grid).set_index("quantizer")
    assert list(table.index) == list(samples.QUANTIZERS)
    known = [name for name, kernel in samples.QUANTIZERS.items() if kernel.cause]
    assert table.named[known].to_dict() == table.cases[known].to_dict()
    assert table.most_differing["multiplies by a reciprocal"] > 0  # a comparison of bytes would have failed it


@settings(max_examples=60)
@given(st.data())
def test_our_own_results_pass_under_every_scheme_rule_and_shape(data):
    scheme = fb.SCHEMES[data.draw(st.sampled_from(list(fb.SCHEMES)))]
    rule = data.draw(st.sampled_from([None, *(name for name, r in SCALE_RULES.items() if r.suits(scheme.scale))]))
    block = data.draw(st.sampled_from([None, (16, 16), (3, 5), (None, 1)]))
    shape = data.draw(st.sampled_from([(1,), (37,), (5, 70), (2, 19, 33), (2, 2, 4, 64)]))
    rounding = data.draw(st.sampled_from(["nearest", "toward-zero"]))
    low, high = data.draw(st.sampled_from([(-2, 2), (-30, 30), (-128, -118), (115, 126)]))
    torch.manual_seed(data.draw(st.integers(0, 99)))
    x = spread_values(shape, low, high).to(data.draw(st.sampled_from([torch.float32, torch.bfloat16])))
    q = fb.quantize(x, scheme, block, rule, rounding, backend="torch")
    found = check(x, q, rounding=rounding)
    assert found.status == ("consistent" if q.elements.any() or not x.any() else "undecided"), found
    assert (found.wrong_scales.shape, found.wrong_elements.shape) == (q.scales.shape, x.shape)


@pytest.mark.parametrize("scheme", list(fb.SCHEMES))
def test_one_wrong_element_or_scale_is_found_where_it_is(scheme):
    x = torch.randn(2, 9, 256)
    q = fb.quantize(x, scheme)
    at = (1, 4, int(x[1, 4].abs().argmax()))
    elements = q.elements.clone()
    elements[at] = fb.cast(elements[at] * 0.999, q.scheme.element, "toward-zero")
    found = check(x, q, elements=elements)
    assert found.wrong_elements.nonzero().tolist() == [list(at)]
    assert (found.status, found.causes) == ("wrong", ())
    assert f"x{list(at)}" in found.verdict

    if scheme != "fp8-tensor":
        scales = q.scales.clone()
        scales[1, 4, 0] /= 2
        assert check(x, q, scales=scales).wrong_scales.nonzero().tolist() == [[1, 4, 0]]


def test_the_allowance_is_a_few_roundings_wide():
    scale = torch.tensor(1.25)
    for excess, passed in ((2e-7, True), (1e-6, False)):
        x = torch.tensor([6, 2.5 * (1 + excess)]) * scale
        assert diagnose_quantized(x, [6, 2], scale, "nvfp4", tensor_scale=1).passed == passed
        assert diagnose_quantized([560.0], [448], scale * (1 + excess), "fp8-row").passed == passed


def test_ties_are_judged_where_they_are_exact_and_the_verdict_says_if_none_is():
    x = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    even, away, inward = [6, 0, 1, 1, 2, 2, 4, 4], [6, 0.5, 1, 1.5, 2, 3, 4, 6], [6, 0, 0.5, 1, 1.5, 2, 3, 4]
    assert "ties" not in str(passes(diagnose_quantized(x, even, 1, "nvfp4", tensor_scale=1)))
    assert diagnose_quantized(x, away, 1, "nvfp4", tensor_scale=1).causes == ("ties away",)
    assert diagnose_quantized(x, inward, 1, "mxfp4").causes == ("ties toward zero",)
    passes(diagnose_quantized(x, inward, 1, "mxfp4", rounding="ties-toward-zero"))
    assert "none is exact" in str(
        passes(diagnose_quantized(x * 3, away, 1, "nvfp4", tensor_scale=3, static="tensor_scale"))
    )


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("case", ["normal", "bf16", "wide", "tails"])
def test_transformer_engine_passes(shared, case, rows):
    reference = np.load(shared / "nvfp4-reference.npz")
    x = reference[f"{case}.x"]
    stored = [reference[f"{case}.{rows}x16.{part}"] for part in ("elements", "scales")]
    passes(diagnose_quantized(x, *stored, "nvfp4", tensor_scale=np.abs(x).max() / 2688, block=(rows, 16)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_torchaos_nvfp4_passes_with_its_floor(dtype):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    def judged(x, **options):
        tensor_scale = per_tensor_amax_to_scale(x.abs().max())
        scales, elements = nvfp4_quantize(x, 16, tensor_scale)
        return diagnose_quantized(x, elements, to_blocked(scales), "nvfp4", tensor_scale=tensor_scale, **options)

    x = torch.randn(130, 96).to(dtype)
    x[7] = 0
    assert "read as swizzled" in passes(judged(x)).verdict
    x[3] *= 2e-5
    assert "min_scale=0.015625" in judged(x).verdict
    passes(judged(x, min_scale=2**-6))


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp6-e2m3", "mxfp6-e3m2", "mxfp8"])
@pytest.mark.parametrize(
    ("mode", "rule"), [("FLOOR", "floor"), ("RCEIL", "ceil"), ("EVEN", "even"), ("CEIL", "torchao-ceil")]
)
def test_torchaos_mx_passes_under_its_rule_which_is_named(scheme, mode, rule):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    kind = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}.get(scheme, f"fp6_{scheme[-4:]}")
    x = torch.randn(128, 128).bfloat16() * torch.rand(128, 1).bfloat16()
    scales, elements = to_mx(x, kind, 32, ScaleCalculationMode[mode], is_swizzled_scales=True)
    passes(diagnose_quantized(x, elements, scales, scheme, scale_rule=rule))
    found = diagnose_quantized(x, elements, scales, scheme, scale_rule="ceil" if rule == "floor" else "floor")
    assert found.causes == ("another scale rule",)
    assert f"scale_rule={rule!r}" in found.verdict


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("preset", "scheme", "options"),
    [
        ("NVFP4", "nvfp4", {}),
        ("MXFP4", "mxfp4", {"scale_rule": "even"}),
        ("MXFP8", "mxfp8", {"scale_rule": "compressed-tensors"}),
        ("FP8_DYNAMIC", "fp8-row", {}),
        ("FP8_BLOCK", "fp8-block", {"block": (128, 128)}),
        ("W8A8", "fp8-row", {"element": "int8", "target": 127.5}),
        ("W4A16", "fp8-block", {"element": "int4", "target": 7.5}),
    ],
)
def test_compressed_tensors_passes(preset, scheme, options, dtype):
    from compressed_tensors.quantization import preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings = preset_name_to_scheme(preset, ["Linear"]).weights
    x = torch.randn(256, 256).bfloat16().to(dtype)
    x[5] = 0
    x[6] *= 1e-7
    rows, columns = options.get("block", fb.SCHEMES[scheme].block)
    blocks = x.view(256 // rows, rows, -1, columns or 256)
    gain = generate_gparam(x.min(), x.max()) if preset == "NVFP4" else None
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, gain)
    elements = quantize(x, scales, zeros, settings, global_scale=gain)
    # It works in the dtype of its input.
    options = options | {"precision": dtype, "tensor_scale": None if gain is None else 1 / gain}
    passes(diagnose_quantized(x, elements, scales, scheme, **options))
    if gain is not None and dtype == torch.float32:
        assert diagnose_quantized(x, elements, scales, scheme, tensor_scale=gain).causes == ("inverted tensor scale",)


@pytest.mark.parametrize("shape", [(128, 64), (40, 96), (3, 130, 47)])
@pytest.mark.parametrize("block", [(1, 16), (16, 16)])
def test_every_way_to_store_nvfp4_reads_alike(shape, block):
    x = torch.randn(shape).bfloat16()
    q = fb.quantize(x, "nvfp4", block)
    by_rows = q.by_rows().scales.to(torch.float8_e4m3fn)
    swizzled = torch.stack([to_blocked(each) for each in by_rows.view(-1, *by_rows.shape[-2:])])
    codes = by_rows.view(torch.uint8)
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 4, 0, -codes.shape[-2] % 128), value=127)
    for scales in (by_rows, codes, q.scales.flatten(), padded, swizzled, swizzled.view(torch.int32)):
        passes(check(x, q, elements=packed(q), scales=scales))
    wider = torch.nn.functional.pad(packed(q), (0, 8, 0, -shape[-2] % 128), value=0x77)
    for elements in (packed(q).view(torch.float4_e2m1fn_x2), fb.encode(q.elements, "e2m1"), packed(q).flatten(0, -2)):
        passes(check(x, q, elements=elements))
    assert "the padding" in passes(check(x, q, elements=wider)).unchecked
    assert check(x, q, elements=packed(q) << 4 | packed(q) >> 4).causes == ("swapped nibbles",)


def test_a_layout_that_is_asked_for_is_enforced():
    x = torch.randn(128, 128)
    q = fb.quantize(x, "mxfp8")
    assert any("swizzled" in note for note in passes(check(x, q)).unchecked)
    assert check(x, q, swizzled=True).causes == ("scale layout",)
    assert check(x, q, scales=to_blocked(q.scales), swizzled=False).causes == ("scale layout",)
    assert check(x, q, scales=q.scales.T.reshape(128, 4), swizzled=False).causes == ("transposed scales",)


def test_packed_fp6_integers_and_powers_of_two_in_int32():
    x = torch.randn(4, 512)
    q = fb.quantize(x, "mxfp6-e2m3")
    bits = np.unpackbits(fb.encode(q.elements, "e2m3").numpy()[..., None], axis=-1, count=6, bitorder="little")
    passes(check(x, q, elements=np.packbits(bits.reshape(4, -1), axis=-1, bitorder="little")))
    q = fb.quantize(x, "nvint4")
    for elements in (q.elements.to(torch.int8), packed(q), packed(q).view(torch.int8)):
        passes(check(x, q, elements=elements))
    q = fb.quantize(x, "fp8-block", scale_rule="ceil")
    passes(check(x, q, scales=fb.encode(q.scales, "e8m0").view(torch.int32)))


def test_faults_of_the_scales_are_named():
    x = torch.randn(32, 256)
    q = fb.quantize(x, "fp8-block")
    assert check(x, q, scales=1 / q.scales).causes == ("inverted scales",)
    assert "scaled to 224," in check(x, fb.quantize(x, "fp8-block", target=224), "fp8-block").verdict
    raised = fb.quantize(x, "fp8-block", scale_rule="ceil")
    assert check(x, raised, elements=q.elements).causes == ("unrounded scale",)
    both = fb.quantize(x, "mxfp4", scale_rule="ceil", rounding="toward-zero")
    assert check(x, both, "mxfp4").causes == ("another scale rule", "truncation")

    ideal = x.view(32, 16, 16).abs().amax(2) / 6
    q = fb.quantize(x, "nvfp4", scales=fb.cast(ideal, "e4m3", "toward-zero"), tensor_scale=1)
    assert "rounded down" in check(x, q).verdict
    assert "unrounded scale" in check(x, q, scales=ideal).causes
    assert check(x, q, tensor_scale=math.inf).causes == ("unusable tensor scale",)


def test_four_over_six_must_choose_the_better_scale():
    x = torch.randn(32, 256).bfloat16()
    best = fb.quantize(x, "nvfp4", scale_rule="four-over-six")
    passes(check(x, best))
    always_six = fb.quantize(x, "nvfp4", tensor_scale=best.tensor_scale)
    found = check(x, always_six, best.scheme)
    assert torch.equal(found.wrong_scales, always_six.scales != best.scales)


def test_zeros_overflow_and_values_that_are_not_finite():
    x = torch.cat([torch.ones(16), torch.zeros(16)])
    q = fb.quantize(x, "nvfp4")
    assert check(x, q, scales=[448, math.nan]).causes == ("zero blocks",)
    assert check(x, q, elements=torch.zeros(32)).status == "wrong"
    assert check(x, q, elements=torch.zeros(32), scales=[0, 0], tensor_scale=1e6, static=True).status == "undecided"
    passes(check(x * 0, fb.quantize(x * 0, "nvfp4")))
    assert diagnose_quantized([500.0, 1], [math.nan, 1], 1, "mxfp8").causes == ("no saturation",)
    x[20] = math.inf
    assert "1 blocks that hold NaN or infinity" in passes(check(x, fb.quantize(x, "nvfp4"))).unchecked
    assert check(x[16:], fb.quantize(x[16:], "nvfp4")).status == "undecided"


def test_calibrated_scales_pass_and_are_said_to_be_unchecked():
    x = torch.randn(2, 16, 64)
    assert "taken as given (" in str(
        passes(check(x, fb.quantize(x, "nvfp4", tensor_scale=1e-3), static="tensor_scale"))
    )
    assert "as given" not in str(passes(check(x, fb.quantize(x, "nvfp4", outer_block=(1, 32)))))
    q = fb.quantize(x, "fp8-tensor", scales=0.005)
    assert not check(x, q).passed
    passes(check(x, q, scales=0.005, static=True))
    assert check(x, q, scales=200, static=True).causes == ("inverted scales",)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "mxint8"])
def test_stochastic_rounding(scheme):
    x = torch.randn(64, 256).bfloat16()
    q = fb.quantize(x, scheme, rounding="stochastic", seed=0)
    passes(check(x, q, rounding="stochastic"))
    assert check(x, q).causes == ("stochastic rounding",)
    assert check(x, fb.quantize(x, scheme, rounding="toward-zero"), rounding="stochastic").causes == ("truncation",)
    assert check(x, q, elements=q.elements.roll(1), rounding="stochastic").wrong_elements.any()
    few = x[:1, :32]
    assert check(few, fb.quantize(few, scheme), rounding="stochastic").status == "undecided"


def test_a_bias_toward_one_sign_does_not_cancel():
    x = torch.randn(64, 256)
    q = fb.quantize(x, "mxint8")
    scaled = x / q.scales.repeat_interleave(32, 1)
    found = check(x, q, elements=(scaled + 0.85 * torch.rand_like(x)).floor(), rounding="stochastic")
    assert found.status == "wrong"
    assert "biased" in found.verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_scale": None}, "Give tensor_scale"),
        ({"tensor_scale": torch.ones(3)}, "one number"),
        ({"elements": torch.zeros(64, 8)}, "does not fit x"),
        ({"elements": torch.zeros(8, 64).to(torch.float8_e5m2)}, "element='e5m2'"),
        ({"elements": torch.zeros(8, 8, dtype=torch.int32)}, "view"),
        ({"scales": torch.ones(4, 7)}, r"has \[8, 4\]"),
        ({"swizzled": True}, "can only be plain"),
        ({"rounding": "ms-eden"}, "Choose from"),
        ({"scale_rule": "torchao-ceil"}, "for E8M0"),
        ({"static": True, "scale_rule": "ceil"}, "follow no rule"),
        ({"static": "yes"}, "or 'tensor_scale'"),
        ({"swizzled": "128x4"}, "'8x4' or None"),
        ({"min_scale": -1}, "positive"),
    ],
)
def test_bad_input_names_its_fix(options, message):
    x = torch.randn(8, 64)
    with pytest.raises((ValueError, TypeError), match=message):
        check(x, fb.quantize(x, "nvfp4"), **options)
