from dataclasses import replace

import mmaemu
import pytest
import torch
from mmasim import nv_ptx

import fewbits as fb
from fewbits.ops.products.plans import execute
from support import DTYPES, assert_same_bits


def identified(kernel, format="e4m3"):
    """The result, after checking it once more on inputs of another shape."""
    found = fb.identify(kernel, format, depth=512)
    a, b = torch.randn(16, 1024).to(DTYPES[format]), torch.randn(48, 1024).to(DTYPES[format])
    assert_same_bits(fb.gemm(a, b, found), kernel(a, b).float())
    return found


@pytest.mark.parametrize(
    ("instruction", "format", "name"),
    [
        (nv_ptx.WGMMA("Hopper", "m64n8k32.f32.e4m3.e4m3"), "e4m3", "hopper-wgmma-fp32"),
        (nv_ptx.WGMMA("Hopper", "m64n8k32.f16.e4m3.e4m3"), "e4m3", "hopper-wgmma-fp16"),
        (nv_ptx.MMA("Ada Lovelace", "m16n8k32.f32.e5m2.e5m2.f32"), "e5m2", "ada-mma-fp32"),
        (nv_ptx.TCGen05MMA("Blackwell", "m64n8k32.kind::f8f6f4.f32.e4m3.e4m3"), "e4m3", "blackwell-tcgen05-fp32"),
        (nv_ptx.MMA("Volta", "m8n8k4.f32.f16.f16.f32"), "fp16", "volta-mma-fp32"),
        (nv_ptx.MMA("Ampere", "m16n8k8.f32.tf32.tf32.f32"), "tf32", "ampere-mma-fp32"),
    ],
)
def test_mmasim_as_a_black_box(instruction, format, name):
    def kernel(a, b):
        return instruction(a, b.T, torch.zeros(len(a), len(b), dtype=instruction.c_type))

    assert identified(kernel, format) == fb.ACCUMULATORS[name]


@pytest.mark.parametrize(
    ("profile", "fast", "name"),
    [
        ("hopper", True, "hopper-wgmma-fp32"),
        ("hopper", False, "hopper-wgmma-fp32-every-128"),
        ("ada", True, "ada-mma-fp32"),
    ],
)
def test_mmaemu_as_a_black_box(profile, fast, name):
    assert identified(lambda a, b: mmaemu.accumulate(a, b, use_fast_accum=fast, profile=profile, splitk=1)).name == name


@pytest.mark.parametrize(
    ("products", "kept", "mantissa", "rounding", "interval"),
    [
        (8, 17, 17, "toward-zero", None),
        (64, 15, 12, "nearest", 192),
        (16, 11, 14, "toward-zero", 48),
        (2, 26, 23, "nearest", None),
    ],
)
def test_hardware_that_no_preset_describes(products, kept, mantissa, rounding, interval):
    path = fb.Datapath(("e4m3",), products, kept, mantissa, rounding=rounding)
    found = identified(lambda a, b: fb.gemm(a, b, fb.Accumulator("secret", "fp32", (path,)), promote_every=interval))
    assert (replace(found.datapaths[0], evidence=path.evidence), found.promote_every) == (path, interval)


@pytest.mark.parametrize(
    ("name", "interval"),
    [("hopper-mma-fp16", 128), ("hopper-mma-fp32", None), ("ieee-fp16", 64), ("ieee-bf16", None), ("exact", None)],
)
def test_two_passes_and_idealized_sums(name, interval):
    found = identified(lambda a, b: fb.gemm(a, b, name, promote_every=interval))
    assert (found.name.startswith(name), found.promote_every) == (True, interval)


@pytest.mark.parametrize("interval", [None, 96])
@pytest.mark.parametrize(
    ("number", "format"),
    [(1, "fp16"), (1, "bf16"), (2, "fp16"), (3, "fp16"), (3, "tf32"), (3, "e4m3fnuz"), (3, "e5m2fnuz")],
)
def test_amd_and_its_promotions(number, format, interval):
    preset = fb.ACCUMULATORS[f"cdna{number}-mfma-fp32"]
    found = identified(lambda a, b: execute(fb.Kernel(preset, interval), a, b), format)
    assert (found.datapaths, found.promote_every) == (preset.datapaths, interval)


def test_a_kernel_that_nothing_reproduces_is_an_error():
    with pytest.raises(ValueError, match=r"32 products to a step, 13 kept bits.*unscaled float32"):
        fb.identify(lambda a, b: fb.gemm(a, b, "hopper-wgmma-fp32").bfloat16(), depth=512)
    with pytest.raises(ValueError, match="No accumulator reproduces"):
        fb.identify(lambda a, b: torch.zeros(64, 64), depth=512)
    with pytest.raises(ValueError, match=r"must return a @ b\.T"):
        fb.identify(lambda a, b: a)


def test_verdicts_do_not_depend_on_the_default_dtype():
    a, b = (fb.quantize(torch.randn(rows, 256), "fp8-row") for rows in (4, 5))

    def results():
        verdict = fb.diagnose(a, b, fb.gemm(a, b, "ada-mma-fp32") * 2).verdict
        return verdict, fb.identify(lambda a, b: fb.gemm(a, b, "ada-mma-fp32"), depth=512).name

    expected = results()
    torch.set_default_dtype(torch.float64)
    try:
        assert results() == expected
    finally:
        torch.set_default_dtype(torch.float32)
