"""Arguments and dumps say the same thing in many ways. Each must be read, or refused by name."""

import pytest
import torch
from safetensors.torch import save_file
from torchao.prototype.mx_formats.utils import to_blocked

import fewbits as fb
from fewbits.ops.swizzling import swizzled
from fewbits.runner.cli import main
from fewbits.tools.checking.dumps import read_dump
from support import e4m3

HOPPER = "hopper-wgmma-fp32"
BLACKWELL = "blackwell-tcgen05-fp32"


@pytest.fixture
def judged(tmp_path):
    """`diagnose` by way of a dump, whose keys become its arguments."""

    def from_a_dump(a, b, d, c=None, b_layout="nk", quantizing=(), **options):
        content = {"a": a, "b": b, "d": d, "c": c, "b_layout": b_layout, **dict(quantizing), **options}
        torch.save(content, tmp_path / "dump.pt")
        return read_dump(tmp_path / "dump.pt").diagnose()

    return from_a_dump


def stored(scheme, x, side, **options):
    """The Quantized, and the arguments that a kernel's author has for it."""
    q = fb.quantize(x, scheme, **options)
    arguments = {side: e4m3(q.elements), f"{side}_scale": q.scales}
    if q.scheme.element.bits == 4:
        arguments[side] = fb.pack_fp4(fb.encode(q.elements, "e2m1")).view(torch.float4_e2m1fn_x2)
    if q.scheme.scale.bits == 8:
        arguments[f"{side}_scale"] = fb.encode(q.scales, q.scheme.scale)
    if q.scheme.is_two_level:
        arguments[f"{side}_tensor_scale"] = q.tensor_scale
    return q, arguments


@pytest.mark.parametrize(("format", "sums"), [("e4m3", HOPPER), ("e4m3fnuz", "cdna3-mfma-fp32"), ("bf16", HOPPER)])
def test_values_held_in_float32_are_read_as_what_they_are(judged, format, sums):
    a, b = fb.cast(torch.randn(2, 12, 256), format)
    d = fb.gemm(a, b, sums, a_format=format, b_format=format)
    found = judged(a, b, d)
    assert found.status == "consistent"
    assert format != "e4m3" or "values of a were read as E4M3" in found.verdict  # TF32 may give the others' bits
    assert judged(a, b, 1.05 * d).status == "wrong"


def test_scaled_values_held_in_float32(judged):
    a, b = (fb.quantize(torch.randn(12, 256), "fp8-row") for _ in "ab")
    found = judged(a.elements, b.elements, fb.gemm(a, b, HOPPER), a_scale=a.scales, b_scale=b.scales)
    assert found.status == "consistent"


def test_true_float32_stays_whole(judged):
    a, b = torch.randn(2, 12, 64)
    assert judged(a, b, fb.gemm(a, b, "ieee-fp32")).status == "consistent"


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_output_held_in_float32(judged, dtype):
    a, b = e4m3(torch.randn(2, 16, 256))
    d = fb.scaled_mm(a, b.T, 1, 1, scale_result=4, out_dtype=dtype).float()
    assert judged(a, b, d, scale_result=4).status == "consistent"
    assert judged(a, b, d, scale_result=2).status == "wrong"


def test_a_constant_is_not_taken_for_an_fp8_output():
    ones = e4m3(torch.ones(4, 66))
    assert fb.diagnose(ones, ones, torch.full((4, 4), 64.0)).status == "wrong"


@pytest.mark.parametrize("scheme", ["fp8-row", "mxfp8", "nvfp4"])
def test_alpha_and_beta_are_applied(judged, scheme):
    a, of_a = stored(scheme, torch.randn(8, 128), "a")
    b, of_b = stored(scheme, torch.randn(12, 128), "b")
    c = torch.randn(12)
    d = (0.3 * fb.gemm(a, b, BLACKWELL) + 2 * c).bfloat16()
    assert judged(**of_a, **of_b, d=d, c=c, alpha=0.3, beta=2).status == "consistent"


def test_alpha_in_place_of_the_tensor_scales(judged):
    x, w = torch.randn(2, 16, 128)
    a, of_a = stored("nvfp4", x, "a")
    b, of_b = stored("nvfp4", w, "b")
    alpha = (of_a.pop("a_tensor_scale") * of_b.pop("b_tensor_scale")).item()
    found = judged(**of_a, **of_b, d=fb.gemm(a, b, BLACKWELL), alpha=alpha, a_original=x, b_original=w)
    assert (found.status, "up to a factor" in found.verdict) == ("consistent", True)


def test_an_alpha_that_no_scale_can_hold_is_refused():
    a = torch.randn(8, 64).bfloat16()
    with pytest.raises(ValueError, match="alpha must be a power of two"):
        fb.diagnose(a, a, torch.ones(8, 8), alpha=0.3)


def test_safetensors_notes_hold_numbers_as_text_and_nothing_is_dropped_in_silence(tmp_path, capsys):
    a, b = e4m3(torch.randn(8, 64)), e4m3(torch.randn(12, 64))
    tensors = {"A": a, "B": b, "Out": 0.125 * fb.gemm(a, b, HOPPER)}
    save_file(tensors, tmp_path / "dump.safetensors", {"Alpha": " 1.25E-1 ", "activation": "gelu", "format": "pt"})
    assert main(["check", str(tmp_path / "dump.safetensors")]) == 0
    assert "not used: activation." in capsys.readouterr().err


def test_what_has_no_effect_is_said(judged):
    a, b = e4m3(torch.randn(2, 8, 64))
    verdict = judged(a, b, fb.gemm(a, b, HOPPER), a_scale=1, scale_result=3.0, block=64, a_scheme="fp8-tensor").verdict
    for words in ("scale_result was not applied", "`block` was not used", "quantizer of a was not checked"):
        assert words in verdict


def test_forgotten_scales_are_suggested():
    a, b = (fb.quantize(torch.randn(8, 128), "fp8-row") for _ in "ab")
    assert "pass them as a_scale" in fb.diagnose(e4m3(a.elements), e4m3(b.elements), fb.gemm(a, b, HOPPER)).verdict


def packed_in_int32(scales):
    """Each float's exponent byte, four to a word, and stored by columns."""
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    words = torch.nn.functional.pad(exponents, (0, -scales.shape[-1] % 4)).view(torch.int32)
    return words.mT.contiguous().mT


@pytest.mark.parametrize("kernel", ["deepgemm-hopper", "deepgemm-blackwell"])
@pytest.mark.parametrize(("storage", "depth"), [("fp32", 384), ("e8m0", 384), ("int32", 640), ("int32", 128)])
def test_deepgemms_power_of_two_scales(kernel, storage, depth):
    a = fb.quantize(torch.randn(6, depth) * torch.logspace(-1, 1, depth), "fp8-block", scale_rule="ceil")
    b = fb.quantize(torch.randn(130, depth), "fp8-block", (128, 128), "ceil")
    scales = {
        "fp32": (a.scales, b.scales),
        "e8m0": (a.scales.to(torch.float8_e8m0fnu), b.scales.to(torch.float8_e8m0fnu)),
        "int32": (packed_in_int32(a.scales), packed_in_int32(b.by_rows().scales)),
    }
    a_scale, b_scale = scales[storage]
    found = fb.diagnose(
        e4m3(a.elements), e4m3(b.elements), fb.run_kernel(kernel, a, b), a_scale=a_scale, b_scale=b_scale
    )
    assert found.status == "consistent"
    assert torch.equal(fb.run_kernel(found.kernel, a, b), fb.run_kernel(kernel, a, b))


def test_deepgemms_fp8_times_fp4():
    a = fb.quantize(torch.randn(8, 256), "fp8-block", scale_rule="ceil")
    b, of_b = stored("mxfp4", torch.randn(12, 256), "b")
    d = fb.run_kernel("deepgemm-blackwell", a, b)
    found = fb.diagnose(e4m3(a.elements), of_b["b"], d, a_scale=a.scales, b_scale=packed_in_int32(b.scales))
    assert found.status == "consistent"


def test_torchs_block_scales_of_b(judged):
    a, of_a = stored("fp8-block", torch.randn(4, 384), "a")
    b, of_b = stored("fp8-block", torch.randn(256, 384), "b", block=(128, 128))
    d = fb.gemm(a, b, HOPPER)
    padded = torch.nn.functional.pad(b.scales, (0, 1), value=torch.nan)
    for scale_b in (b.scales.T.contiguous(), padded.T):
        assert judged(**of_a, b=of_b["b"], d=d, b_scale=scale_b).status == "consistent"
    assert judged(**of_a, b=of_b["b"].T, d=d, b_scale=b.scales.T, b_layout="kn").status == "consistent"


def test_square_block_scales_are_not_guessed_at():
    a, of_a = stored("fp8-block", torch.randn(4, 256), "a")
    b, of_b = stored("fp8-block", torch.randn(256, 256) * torch.logspace(0, 1, 256), "b", block=(128, 128))
    d = fb.gemm(a, b, HOPPER)
    assert fb.diagnose(**of_a, b=of_b["b"].T, d=d, b_scale=b.scales.T, b_layout="kn").status == "consistent"
    doubt = fb.diagnose(**of_a, b=of_b["b"], d=d, b_scale=b.scales.T)
    assert (doubt.status, "pass b_scale.T" in doubt.verdict) == ("undecided", True)


def test_our_swizzle_is_torchaos():
    scales = torch.rand(2, 130, 7)
    assert torch.equal(swizzled(scales).flatten(1), torch.stack([to_blocked(each).flatten() for each in scales]))


@pytest.mark.parametrize("scheme", ["fp8-row", "mxfp8"])
def test_batches_take_scales(judged, scheme):
    a, of_a = stored(scheme, torch.randn(3, 8, 128), "a")
    b, of_b = stored(scheme, torch.randn(3, 12, 128), "b")
    d = fb.gemm(a, b, BLACKWELL)
    assert judged(**of_a, **of_b, d=d).status == "consistent"
    d[1] *= 1.1
    found = judged(**of_a, **of_b, d=d)
    assert (found.status, found.groups, "At fault: matrix 1" in found.verdict) == ("wrong", (1,), True)


def test_tokens_may_have_a_batch_axis_that_their_scales_lack(judged):
    a, of_a = stored("fp8-block", torch.randn(2, 5, 256), "a")
    b, of_b = stored("fp8-block", torch.randn(12, 256), "b")
    found = judged(of_a["a"], **of_b, d=fb.gemm(a, b, HOPPER), a_scale=a.scales.flatten(0, 1))
    assert found.status == "consistent"


@pytest.mark.parametrize("scheme", ["fp8-row", "nvfp4"])
def test_originals_are_always_reported_and_must_be_the_operands(judged, scheme):
    x, w = torch.randn(2, 16, 128)
    a, of_a = stored(scheme, x, "a", rounding="stochastic", seed=0)
    b, of_b = stored(scheme, w, "b")
    call = {**of_a, **of_b, "d": fb.gemm(a, b, BLACKWELL), "b_original": w}
    sound = judged(**call, a_original=x)
    assert (sound.status, "from a_original" in sound.verdict) == ("consistent", True)
    assert sound.operand_errors["a"] == pytest.approx(((a.dequantize() - x).norm() / x.norm()).item())
    rotated = judged(**call, a_original=fb.hadamard(x, 16, 0))
    assert rotated.status == "wrong"
    assert rotated.verdict.startswith("The operands are wrong: a is 1")
    assert "saved after any rotation or smoothing" in rotated.verdict


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8", "nvfp4"])
def test_a_named_scheme_has_its_quantizer_judged(judged, scheme):
    x, w = torch.randn(2, 16, 256)
    b, of_b = stored(scheme, w, "b", block=(128, 128) if scheme == "fp8-block" else None)
    for rounding, status in (("nearest", "consistent"), ("toward-zero", "wrong")):
        a, of_a = stored(scheme, x, "a", rounding=rounding)
        originals = {"a_original": x, "b_original": w, "a_scheme": scheme, "b_scheme": scheme}
        found = judged(**of_a, **of_b, d=fb.gemm(a, b, BLACKWELL), **originals)
        assert (found.status, found.quantizers["a"].status, found.quantizers["b"].passed) == (status, status, True)


def test_check_judges_the_quantizers_of_a_dump(tmp_path, capsys):
    x, w = torch.randn(8, 128), torch.randn(12, 128)
    a, of_a = stored("mxfp8", x, "a", scale_rule="ceil")
    b, of_b = stored("mxfp8", w, "b", scale_rule="ceil")
    content = {**of_a, **of_b, "d": fb.gemm(a, b, BLACKWELL), "a_original": x, "b_original": w}
    path = str(tmp_path / "dump.pt")
    torch.save(content, path)
    assert [main(["check", path]), main(["check", path, "--scheme", "MXFP8"])] == [0, 1]
    assert "The quantizer of a is wrong" in capsys.readouterr().out
    torch.save(content | {"scheme": "mxfp8", "scale_rule": "ceil"}, path)
    assert main(["check", path]) == 0


def test_assert_quantized():
    x = torch.randn(16, 64)
    q, of_q = stored("nvfp4", x, "a")
    assert fb.testing.assert_quantized(x, of_q["a"], of_q["a_scale"], "nvfp4", tensor_scale=q.tensor_scale).passed
    swapped = fb.pack_fp4(fb.encode(q.elements[:, torch.arange(64) ^ 1], "e2m1"))
    with pytest.raises(AssertionError, match="nibbles"):
        fb.testing.assert_quantized(x, swapped, of_q["a_scale"], "nvfp4", tensor_scale=q.tensor_scale)
