"""Broken outputs that resemble sound ones, and who is blamed for them."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings, strategies as st
from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

import fewbits as fb
import verdict_grid
from fewbits.tools.checking.dumps import read_dump
from support import e4m3

HOPPER = "hopper-wgmma-fp32"
BLACKWELL = "blackwell-tcgen05-fp32"


def pair(scheme, height, width, depth):
    return [fb.quantize(torch.randn(rows, depth), scheme) for rows in (height, width)]


def test_no_disguised_fault_passes_unless_a_gpu_that_does_the_same_is_named():
    grid = verdict_grid.measure_disguised([1024], [0]).set_index("fault")
    like_hardware = ["flushed FP16 subnormals", "2% too small, on positive operands"]
    assert set(grid.drop(like_hardware).status) == {"wrong"}
    assert grid.gpu["flushed FP16 subnormals"] == "MI250"
    assert grid.status[like_hardware[1]] == "wrong" or grid.gpu[like_hardware[1]]
    assert grid.status[like_hardware[1]] in ("wrong", "undecided")


def test_an_fp16_accumulators_own_bits_are_called_an_overflow():
    a, b = e4m3(torch.rand(2, 8, 128) * torch.tensor([1, 100] * 4)[:, None])
    with pytest.raises(AssertionError, match=r"^wrong.*16 outputs are NaN or infinite.*overflowed"):
        fb.testing.assert_gemm(a, b, fb.gemm(a, b, "ada-mma-fp16"))


def test_what_the_exact_product_does_too_is_no_fault():
    a, b = e4m3(torch.rand(2, 8, 128) * torch.tensor([1, 100] * 4)[:, None])
    assert fb.diagnose(a, b, fb.gemm(a, b, HOPPER).half()).status == "consistent"
    unknown = fb.gemm(a, b, fb.ACCUMULATORS[HOPPER].with_kept_bits(12)).half()
    assert fb.diagnose(a, b, unknown).status != "wrong"


def test_nan_operands_vouch_for_nothing():
    a = e4m3(torch.randn(8, 64))
    assert fb.diagnose(a, a, torch.full((8, 8), math.nan), a_scale=math.nan).status == "undecided"


def test_a_diagnosis_prints_its_verdict():
    a, b = e4m3(torch.randn(2, 8, 64))
    found = fb.diagnose(a, b, fb.gemm(a, b, HOPPER))
    assert repr(found) == str(found) == f"consistent: {found.verdict}"
    assert "(H100)" in found.verdict


def test_only_the_operand_whose_scales_are_misread_is_blamed():
    a = fb.quantize(torch.randn(128, 512), "mxfp8")
    b = fb.quantize(torch.randn(128, 512), "mxfp4")
    misread = replace(a, scales=from_blocked(a.scales.flatten(), 128, 16))
    swizzled = replace(b, scales=to_blocked(b.scales).view(128, 16))
    found = fb.diagnose(a, swizzled, fb.gemm(misread, b, BLACKWELL))
    assert (found.status, found.cause.name) == ("wrong", "the scales of a are plain, but are read as swizzled")


@pytest.mark.parametrize("height", [128, 40])
def test_swizzled_scales_read_as_plain_are_named(height):
    a, b = pair("nvfp4", height, 8, 128)
    buffer = to_blocked(a.scales).view(128, 8)
    d = fb.gemm(replace(a, scales=buffer[:height]), b, BLACKWELL)
    found = fb.diagnose(a.elements, b, d, a_format="e2m1", a_scale=e4m3(buffer), a_tensor_scale=a.tensor_scale)
    assert (found.status, found.cause.name) == ("wrong", "swizzled scales read as plain: those of a")


@pytest.mark.parametrize("output", [torch.float32, torch.bfloat16])
def test_fnuz_bytes_read_as_ocp_are_named(output):
    a, b = (torch.randn(rows, 256).to(torch.float8_e4m3fnuz) for rows in (32, 48))
    as_ocp = [x.view(torch.float8_e4m3fn) for x in (a, b)]
    for d in (fb.gemm(*as_ocp, HOPPER), 4 * fb.gemm(a, b, "cdna3-mfma-fp32")):
        assert fb.diagnose(a, b, d.to(output)).cause.name.startswith("FNUZ bytes read as OCP")
    assert fb.diagnose(*as_ocp, fb.gemm(a, b, "cdna3-mfma-fp32").to(output)).cause.name.startswith(
        "OCP bytes read as FNUZ"
    )


def test_the_nan_that_fnuzs_largest_value_becomes_is_traced_to_it():
    a, b = (fb.quantize(torch.randn(12, 256), "fp8-tensor", element="e4m3fnuz") for _ in "ab")
    as_ocp = (q.elements.to(torch.float8_e4m3fnuz).view(torch.float8_e4m3fn) for q in (a, b))
    d = fb.gemm(*as_ocp, HOPPER) * (a.scales * b.scales)
    assert d.isnan().any()
    assert fb.diagnose(a, b, d).cause.name.startswith("FNUZ bytes read as OCP")


def test_where_either_operand_would_do_neither_is_singled_out():
    a, b = e4m3(torch.randn(2, 8, 128))
    found = fb.diagnose(a, b, 0.3 * fb.gemm(a, b, HOPPER), a_scale=0.3, b_scale=0.3)
    assert found.cause.name == "missing scales: those of a or b are never applied"


SPOILS = {
    "NaN": lambda d, where: d.masked_fill(where, math.nan),
    "infinity": lambda d, where: d.masked_fill(where, math.inf),
    "unwritten": lambda d, where: d.masked_fill(where, 0),
    "negated": lambda d, where: torch.where(where, -d, d),
    "a tenth too large": lambda d, where: torch.where(where, 1.1 * d, d),
    "another row's": lambda d, where: torch.where(where, d.roll(1, 0), d),
}
SPOILED_DUMPS = {
    "rotated original": lambda dump: {"a_original": fb.hadamard(dump["a_original"], 16, 0)},
    "smoothed original": lambda dump: {"a_original": dump["a_original"] * torch.logspace(-1, 1, 128)},
    "alpha that the kernel lacks": lambda dump: {"alpha": 0.5, "scheme": None},
    "bias that the kernel lacks": lambda dump: {"bias": torch.ones(12)},
    "another row's scales": lambda dump: {"a_scale": dump["a_scale"].roll(1, 0)},
}


@settings(max_examples=12, phases=[Phase.generate])
@given(
    scheme=st.sampled_from(["fp8-row", "fp8-block", "mxfp8", "nvfp4"]),
    is_known=st.booleans(),
    output=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    spoil=st.sampled_from([*SPOILS, *SPOILED_DUMPS]),
    rows=st.sampled_from([1, 8, 16]),
    columns=st.sampled_from([4, 12]),
    seed=st.integers(0, 1000),
)
def test_no_spoiled_output_or_dump_passes(tmp_path_factory, scheme, is_known, output, spoil, rows, columns, seed):
    torch.manual_seed(seed)
    x = torch.randn(16, 128)
    a = fb.quantize(x, scheme)
    b = fb.quantize(torch.randn(12, 128), scheme)
    sums = fb.ACCUMULATORS[HOPPER if scheme.startswith("fp8") else BLACKWELL]
    d = fb.gemm(a, b, sums if is_known else sums.with_kept_bits(15 if scheme.startswith("fp8") else 24)).to(output)
    dump = {"d": d, "a_original": x, "scheme": scheme}
    for side, q in (("a", a), ("b", b)):
        dump |= {side: q.elements, f"{side}_scale": q.scales}
        dump |= {f"{side}_tensor_scale": q.tensor_scale} if scheme == "nvfp4" else {}
    where = (torch.arange(16)[:, None] < rows) & (torch.arange(12) < columns)
    changes = {"d": SPOILS[spoil](d, where)} if spoil in SPOILS else SPOILED_DUMPS[spoil](dump)

    path = tmp_path_factory.mktemp("spoiled") / "dump.pt"
    for content, passes in ((dump, True), (dump | changes, False)):
        torch.save(content, path)
        found = read_dump(path).check()
        assert found.passed == passes, found


def test_the_checks_need_none_of_the_notebooks_packages():
    code = """import sys
from importlib.metadata import packages_distributions
import torch, numpy, numba, filelock, lazy_loader

needed = {name.partition(".")[0] for name in sys.modules} | {"fewbits", "numba", "llvmlite"}
sys.modules.update(dict.fromkeys(packages_distributions().keys() - needed))  # importing any other now fails
import fewbits as fb

a, b = torch.randn(2, 8, 64).to(torch.float8_e4m3fn)
d = fb.gemm(a, b, "hopper-wgmma-fp32")
fb.testing.assert_gemm(a, b, d)
try:
    fb.testing.assert_gemm(a, b, d.bfloat16().float())
except AssertionError as error:
    print(error)
q = fb.quantize(d, "mxfp8")
fb.testing.assert_quantized(d, q.elements, q.scales, "mxfp8")"""
    assert "d_format='bf16'" in subprocess.check_output([sys.executable, "-c", code], text=True)
