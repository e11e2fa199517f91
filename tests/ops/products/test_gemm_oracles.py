"""`gemm` against recorded hardware and two independent emulators."""

import itertools
import json
import math
import re
from collections import Counter
from dataclasses import replace

import mmaemu
import numpy as np
import pytest
import torch
from mmasim import nv_ptx

import fewbits as fb
from fewbits.backends.reference import sum_products
from fewbits.ops.products.plans import plan
from fewbits.specs.kernels import Kernel
from regimes import REGIMES, operand
from support import DTYPES, assert_same_bits, e4m3, spread_values

ARCHITECTURES = {
    "volta": "Volta",
    "ampere": "Ampere",
    "ada": "Ada Lovelace",
    "hopper": "Hopper",
    "blackwell": "Blackwell",
}
PAIRINGS = [
    (name, a.name, b.name)
    for name, accumulator in fb.ACCUMULATORS.items()
    for path in accumulator.datapaths
    if not (path.two_passes or path.scale or path.kind)
    for a, b in itertools.product(path.inputs, repeat=2)
]


def test_every_recorded_row_is_reproduced(shared, backend):
    files = sorted((shared / "gpu-vectors").glob("*.npz"))
    assert len(files) >= 48
    for file in files:
        recording = np.load(file)
        a, b, c, d = (torch.from_numpy(recording[key]) for key in "abcd")
        dtype, name = DTYPES[str(recording["input"])], str(recording["accumulator"])
        result = fb.gemm(a.to(dtype)[:, None], b.to(dtype)[:, None], name, c[:, None, None], backend=backend)
        assert_same_bits(result.flatten(), d)


def test_presets_claim_exactly_the_recordings_that_exist(shared):
    recorded = {}
    for file in (shared / "gpu-vectors").glob("*.npz"):
        recording = np.load(file)
        key = str(recording["accumulator"]), str(recording["input"])
        recorded.setdefault(key, set()).add(file.name.split("-")[0])
    claimed = {
        (name, format.name): set(path.evidence.removeprefix("recorded on ").lower().split(", "))
        for name, accumulator in fb.ACCUMULATORS.items()
        for path in accumulator.datapaths
        for format in path.inputs
        if path.evidence.startswith("recorded")
    }
    assert claimed == recorded


def test_tcgen05_claims_exactly_the_single_results_that_exist(shared):
    counts = Counter()
    for case in json.loads((shared / "library-gemms/b200-tcgen05.json").read_text())["cases"]:
        preset, scale = fb.ACCUMULATORS[f"blackwell-tcgen05-{case['accumulate']}"], case.get("scale_format")
        path = preset.datapath_for(*map(fb.FORMATS.get, (case["a_format"], case["b_format"], scale, scale)))
        if case.get("kind") == "mxf8f6f4":  # for two FP4 operands `gemm` takes the FP4 instruction instead
            path, scheme = preset.datapaths[-1], fb.SCHEMES["mxfp4"]
            a, b, x, y, c, d = (
                fb.decode(torch.tensor([case[key]]).view(1, -1), format)
                for keys, format in (("a b", "e2m1"), ("scale_a scale_b", scale), ("c d", "fp32"))
                for key in keys.split()
            )
            operands = (fb.Quantized(*each, torch.ones(()), scheme) for each in ((a, x), (b, y)))
            work = plan(Kernel(replace(preset, datapaths=(path,))), *operands, None, (None, None))
            assert_same_bits(sum_products(work.a, work.b, c[None], work.step)[0], d)
        counts[preset.name, path] += 1
    assert counts == {
        (name, path): int(claim[1])
        for name, preset in fb.ACCUMULATORS.items()
        for path in preset.datapaths
        if name.startswith("blackwell") and (claim := re.search(r"(\d+) single results", path.evidence))
    }


def simulated_instruction(name, a, b):
    family, kind, output = name.split("-")
    k = {"tf32": 8, "fp16": 16, "bf16": 16}.get(a, 32)
    a, b, d = (each.replace("fp", "f") for each in (a, b, output))
    if kind == "wgmma":
        return nv_ptx.WGMMA("Hopper", f"m64n8k{k}.{d}.{a}.{b}")
    if kind == "tcgen05":
        group = {8: "tf32", 16: "f16", 32: "f8f6f4"}[k]
        return nv_ptx.TCGen05MMA("Blackwell", f"m64n8k{k}.kind::{group}.{d}.{a}.{b}")
    shape = "m8n8k4" if family == "volta" else f"m16n8k{k}"
    return nv_ptx.MMA(ARCHITECTURES[family], f"{shape}.{d}.{a}.{b}.{d}")


def as_simulator_input(values, name):
    if name in DTYPES:
        return values.to(DTYPES[name])
    return fb.encode(values, name) << (6 - fb.FORMATS[name].bits)  # left-aligned in six bits


@pytest.mark.parametrize(("name", "a_format", "b_format"), PAIRINGS)
def test_long_chains_equal_mmasim(name, a_format, b_format):
    instruction, output = simulated_instruction(name, a_format, b_format), name[-4:]
    for regime in REGIMES:
        a, b = operand((5, 320), a_format, regime), operand((6, 320), b_format, regime)
        c = operand((5, 6), output, "ordinary" if regime == "special" else regime)
        expected = instruction(
            as_simulator_input(a, a_format), as_simulator_input(b, b_format).T, c.to(instruction.c_type)
        ).float()
        for backend in ("numba", "torch"):
            assert_same_bits(fb.gemm(a, b, name, c, a_format=a_format, b_format=b_format, backend=backend), expected)


def test_float32_is_truncated_to_tf32(backend):
    a, b = torch.randn(2, 9, 64)
    expected = simulated_instruction("hopper-wgmma-fp32", "tf32", "tf32")(a, b.T, torch.zeros(9, 9))
    assert_same_bits(fb.gemm(a, b, "hopper-wgmma-fp32", backend=backend), expected)


def test_the_chains_can_tell_the_exponent_of_zero():
    a, b = (operand((64, 16), "bf16", "tiny products") * 2.0**-6 for _ in range(2))
    a, b = a.bfloat16(), b.bfloat16()
    expected = simulated_instruction("hopper-wgmma-fp32", "bf16", "bf16")(a, b.T, torch.zeros(64, 64))
    assert_same_bits(fb.gemm(a, b, "hopper-wgmma-fp32"), expected)
    assert not torch.equal(fb.gemm(a, b, replace(fb.ACCUMULATORS["hopper-wgmma-fp32"], zero_exponent=-126)), expected)


@pytest.mark.parametrize("output", ["fp32", "fp16"])
def test_two_passes_equal_their_construction_from_mmasims_fp16_steps(output, backend):
    instruction = simulated_instruction(f"hopper-mma-{output}", "fp16", "fp16")
    for regime in ("ordinary", "subnormal", "everything"):
        a, b = operand((5, 320), "e4m3", regime), operand((6, 320), "e5m2", regime)
        expected = zero = torch.zeros(5, 6, dtype=instruction.c_type)
        first = torch.arange(32) % 4 < 2
        for left, right in zip(a.half().split(32, 1), b.half().split(32, 1), strict=True):
            partial = instruction(left[:, first], right[:, first].T, zero)
            expected = expected + instruction(left[:, ~first], right[:, ~first].T, partial)
        result = fb.gemm(a, b, f"hopper-mma-{output}", a_format="e4m3", b_format="e5m2", backend=backend)
        assert_same_bits(result, expected.float())


@pytest.mark.parametrize(("name", "profile"), [("hopper-wgmma-fp32", "hopper"), ("ada-mma-fp32", "ada")])
def test_ragged_products_equal_mmaemu(name, profile, backend):
    a, b = e4m3(torch.randn(37, 1000) * 30), torch.randn(70, 1000).to(torch.float8_e5m2)
    expected = mmaemu.accumulate(a, b, use_fast_accum=True, profile=profile, splitk=1)
    assert_same_bits(fb.gemm(a, b, name, backend=backend), expected)


def test_promotion_equals_mmaemu(backend):
    a, b = e4m3(torch.randn(2, 40, 1024) * 30)
    expected = mmaemu.accumulate(a, b, use_fast_accum=False, profile="hopper", splitk=1)
    assert_same_bits(fb.gemm(a, b, "hopper-wgmma-fp32", promote_every=128, backend=backend), expected)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("gpu", "reduction", "profile", "scheme"),
    [
        ("h100", "in-order", "hopper", "contiguous"),
        ("ada", "in-order", "ada", "serial"),
        ("ada", "pairwise", "ada", "pairwise"),
    ],
)
def test_split_library_calls_equal_mmaemu(gpu, reduction, profile, scheme, fast):
    a, b, scales = e4m3(torch.randn(16, 1920) * 30), e4m3(torch.randn(32, 1920)).T, torch.tensor([0.037, 0.21])
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn):
        options = {"out_dtype": dtype, "use_fast_accum": fast}
        expected = mmaemu.scaled_mm(a, b, *scales, **options, profile=profile, splitk=(5, scheme))
        found = fb.scaled_mm(a, b, *scales, **options, gpu=gpu, split_k=5, reduction=reduction)
        assert_same_bits(found.float(), expected.float())


BLACKWELL = "blackwell-tcgen05-fp32"
BLOCK_SCALED = [
    ("nvfp4", "nvfp4", 16, "k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3"),
    ("mxfp4", "mxfp4", 32, "k64.kind::mxf4.block32.f32.e2m1.e2m1.ue8m0"),
    ("mxfp4", "mxfp4", 16, "k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue8m0"),
    ("mxfp8", "mxfp8", 32, "k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.ue8m0"),
    ("mxfp6-e2m3", "mxfp6-e3m2", 32, "k32.kind::mxf8f6f4.block32.f32.e2m3.e3m2.ue8m0"),
    ("mxfp8", "mxfp4", 32, "k32.kind::mxf8f6f4.block32.f32.e4m3.e2m1.ue8m0"),
]


def simulate_block_scaled(instruction, a, b, block, c):
    def elements(q):
        if instruction.k == 64:
            return fb.pack_fp4(fb.encode(q.elements, "e2m1"))
        return as_simulator_input(q.elements, q.scheme.element.name)

    def scales(q):
        return fb.encode(q.tiling.spread(q.scales)[:, ::block], q.scheme.scale).view(instruction.s_type)

    steps = a.shape[1] // instruction.k
    for parts in zip(*(x.chunk(steps, 1) for x in (elements(a), elements(b), scales(a), scales(b))), strict=True):
        c = instruction(parts[0], parts[1].T, c, parts[2], parts[3].T)
    return c


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize(("a_scheme", "b_scheme", "block", "name"), BLOCK_SCALED)
def test_block_scaled_chains_equal_mmasim(a_scheme, b_scheme, block, name, square):
    instruction = nv_ptx.TCGen05MMABlockScale("Blackwell", f"m128n8{name}")
    for low, high in [(-2, 2), (-22, 0), (-80, -62), (-149, 100), (55, 66)]:
        x, w = (
            torch.randn(rows, 256 // block, block) * spread_values((rows, 256 // block, 1), low, high)
            for rows in (7, 40)
        )
        x, w = x.flatten(1), w.flatten(1)
        x[0, :16], w[0, :8], x[1, 8:16], x[2, 100] = 0, 0, 0, math.nan if low == -22 else 1e-30
        a, b = fb.quantize(x, a_scheme, (1, block)), fb.quantize(w, b_scheme, (block if square else 1, block))
        c = spread_values((7, 40), max(2 * low, -149), min(2 * high, 126)).float()
        if a_scheme == "nvfp4":  # the tensor scales come after the instruction, and then the addend
            expected = simulate_block_scaled(instruction, a, b, block, 0 * c) * (a.tensor_scale * b.tensor_scale) + c
        else:
            expected = simulate_block_scaled(instruction, a, b, block, c)
        for backend in ("numba", "torch"):
            assert_same_bits(fb.gemm(a, b, BLACKWELL, c, backend=backend), expected)


def test_on_nvfp4_mmasims_rtx_50_equals_the_instruction_that_sage_attention_3_borrows():
    instruction = nv_ptx.MMABlockScale("RTX Blackwell", "m16n8k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.f32.ue4m3")
    a, b = (fb.quantize(spread_values((rows, 256), -6, 9), "nvfp4", tensor_scale=1) for rows in (16, 8))
    assert_same_bits(fb.gemm(a, b, BLACKWELL), simulate_block_scaled(instruction, a, b, 16, torch.zeros(16, 8)))


@pytest.mark.parametrize("promote_every", [None, 64])
@pytest.mark.parametrize(
    ("scheme", "outer_block"), [("nvfp4", None), ("nvfp4", (1, 128)), ("mxfp4", None), ("mxfp8", None)]
)
def test_block_scaled_products_with_batches_ragged_edges_and_promotion(scheme, outer_block, promote_every):
    a, b = (fb.quantize(torch.randn(2, rows, 333), scheme, outer_block=outer_block) for rows in (5, 35))
    result = fb.gemm(a, b, BLACKWELL, promote_every=promote_every)
    assert_same_bits(result, fb.gemm(a, b, BLACKWELL, promote_every=promote_every, backend="torch"))
    assert torch.allclose(result, fb.gemm(a, b, "exact"), atol=1e-4)
