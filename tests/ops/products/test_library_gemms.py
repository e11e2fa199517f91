"""Library calls and Blackwell's instruction, against recordings."""

import json

import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.utils import to_blocked

import fewbits as fb
from fewbits.backends import choose_backend
from fewbits.ops.products.plans import plan
from fewbits.specs.kernels import Kernel
from support import DTYPES, assert_same_bits, e4m3

HOPPER = "hopper-wgmma-fp32"
CDNA3 = "cdna3-mfma-fp32"
A, B = e4m3(torch.ones(2, 32)), e4m3(torch.ones(32, 3))
LONG = {"a": e4m3(torch.ones(2, 256)), "b": e4m3(torch.ones(256, 3))}
E8M0_ONES = torch.ones(512).to(torch.float8_e8m0fnu)


@pytest.mark.filterwarnings("ignore:scale_result does nothing", "error:torch._scaled_mm rejects")
@pytest.mark.parametrize(("gpu", "count"), [("h100", 61), ("ada", 1551)])
def test_every_recorded_scaled_mm_call_is_reproduced(shared, gpu, count):
    recording = np.load(shared / f"library-gemms/{gpu}.npz")
    cases = json.loads(str(recording["index"]))
    assert len(cases) == count
    for case in cases:
        a, b = (torch.from_numpy(recording[case[side]]).view(DTYPES[case[f"{side}_format"]]) for side in "ab")
        options = {name: case[name] for name in ("scale_result", "use_fast_accum", "split_k", "reduction")}
        dtype = getattr(torch, case["out_dtype"])
        d = fb.scaled_mm(a, b.T, case["scale_a"], case["scale_b"], out_dtype=dtype, gpu=gpu, **options)
        assert d.dtype == dtype
        assert d.view(torch.uint8).numpy().tobytes() == recording[case["d"]].tobytes(), case


def test_every_recorded_b200_result_is_reproduced(shared, backend):
    def values(codes, format):
        codes = torch.tensor([codes])
        return fb.decode(codes >> 13 if format == "tf32" else codes, format)

    cases = json.loads((shared / "library-gemms/b200-tcgen05.json").read_text())["cases"]
    assert len(cases) == 51
    for case in cases:
        operands, formats = [], {}
        for side in "ab":
            x = values(case[side], case[f"{side}_format"])
            if "kind" in case:
                rule = "floor" if case["scale_format"] == "e8m0" else "nearest"
                scheme = fb.Scheme("", case[f"{side}_format"], case["scale_format"], (1, case["scale_block"]), rule)
                x = fb.Quantized(x, values(case[f"scale_{side}"], scheme.scale), torch.ones(()), scheme)
            else:
                formats[f"{side}_format"] = case[f"{side}_format"]
            operands.append(x)
        c, d = (values([case[name]], case["accumulate"]) for name in "cd")
        name = f"blackwell-tcgen05-{case['accumulate']}"
        # A tensor scale, even of 1, would move c to the end; the instruction itself starts from it.
        work = plan(Kernel(fb.ACCUMULATORS[name]), *operands, None, tuple(formats.values()) or (None, None))
        assert_same_bits(choose_backend(backend, c).sum_products(work.a, work.b, c[None], work.step)[0], d)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("split", [1, 3, 9])
def test_adas_interleaved_split_equals_a_loop_over_tiles(backend, fast, split):
    a, b = e4m3(torch.randn(3, 450)), e4m3(torch.randn(5, 450))
    owner = torch.arange(450) // 64 % split
    runs = [
        fb.gemm(a[:, owner == run], b[:, owner == run], "ada-mma-fp32", None, None if fast else 128)
        for run in range(split)
    ]
    options = {"out_dtype": torch.float32, "use_fast_accum": fast, "gpu": "ada", "split_k": split, "backend": backend}
    assert_same_bits(fb.scaled_mm(a, b.T, 0.5, 4, **options), sum(runs) * 2)


@pytest.mark.parametrize("by_rows", [False, True])
def test_scales_and_bias_mean_what_they_do_in_torch(by_rows):
    """Small whole numbers, whose sums are exact in any order."""
    a, b, bias = (
        e4m3(torch.randint(-2, 3, (16, 32)).float()),
        e4m3(torch.randint(-2, 3, (48, 32)).float()),
        torch.arange(48.0),
    )
    scales = (2.0 ** torch.randint(3, (16, 1)), 2.0 ** torch.randint(3, (1, 48))) if by_rows else torch.tensor([0.5, 4])
    ours, theirs = (
        f(a, b.T, *scales, bias.bfloat16(), out_dtype=torch.bfloat16) for f in (fb.scaled_mm, torch._scaled_mm)
    )
    assert_same_bits(ours.float(), theirs.float())
    assert fb.scaled_mm(a, b.T, *scales).dtype == a.dtype


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gpu", ["h100", "H200"])
@pytest.mark.parametrize(("a_rows", "b_rows"), [(1, 128), (128, 1), (1, 1)])
@pytest.mark.parametrize("depth", [128, 320])
def test_hoppers_block_scales_are_laid_out_as_in_torch(gpu, a_rows, b_rows, depth):
    a = fb.quantize(torch.randn(130, depth), "fp8-block", (a_rows, 128))
    b = fb.quantize(torch.randn(144, depth), "fp8-block", (b_rows, 128))
    found = fb.scaled_mm(e4m3(a.elements), e4m3(b.elements).T, a.scales, b.scales.T, out_dtype=torch.float32, gpu=gpu)
    is_row_wise = depth == 128 and a_rows == b_rows  # torch prefers that reading
    assert_same_bits(
        found, fb.run_kernel("torch-rowwise", *map(by_rows, (a, b))) if is_row_wise else fb.gemm(a, b, HOPPER)
    )


def by_rows(q):
    return fb.Quantized(q.elements, q.scales, q.tensor_scale, fb.SCHEMES["fp8-row"])


@pytest.mark.filterwarnings("error:torch._scaled_mm", "error:use_fast_accum")
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "nvfp4"])
def test_a_b200_takes_swizzled_scales_and_packed_fp4(scheme):
    def stored(q):
        scales = to_blocked(fb.encode(q.scales, q.scheme.scale))
        scales = scales.view(torch.float8_e4m3fn if scheme == "nvfp4" else torch.float8_e8m0fnu)
        if scheme == "mxfp8":
            return e4m3(q.elements), scales
        return fb.pack_fp4(fb.encode(q.elements, "e2m1")).view(torch.float4_e2m1fn_x2), scales

    a, b = (fb.quantize(torch.randn(rows, 160) * torch.rand(rows, 1), scheme, tensor_scale=1) for rows in (130, 48))
    (x, x_scales), (y, y_scales) = stored(a), stored(b)
    found = fb.scaled_mm(x, y.T, x_scales, y_scales, out_dtype=torch.float32, gpu="b200")
    assert_same_bits(found, fb.gemm(a, b, "blackwell-tcgen05-fp32"))


@pytest.mark.parametrize(
    ("gpu", "element", "sums", "interval"),
    [
        ("h200", "e4m3", HOPPER, 128),
        ("b200", "e4m3", "blackwell-tcgen05-fp32", None),
        ("MI300X", "e4m3fnuz", CDNA3, None),
    ],
)
def test_other_gpus_sum_with_their_own_instruction(gpu, element, sums, interval):
    a, b = (torch.randn(rows, 512).to(DTYPES[element]) for rows in (5, 16))
    a[0, 0] = torch.nan
    total = fb.gemm(a, b, sums, None, interval)
    assert_same_bits(fb.scaled_mm(a, b.T, 3, 0.25, out_dtype=torch.float32, gpu=gpu), total * 0.75)
    assert_same_bits(fb.scaled_mm(a, b.T, 1, 1, None, 0.5, gpu=gpu).float(), fb.cast(total / 2, element))
    rows, columns = 2.0 ** torch.randint(4, (5, 1)), torch.rand(1, 16)
    found = fb.scaled_mm(a, b.T, rows, columns, out_dtype=torch.bfloat16, gpu=gpu)
    assert_same_bits(found.float(), (total * columns * rows).bfloat16().float())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": A.to(torch.float8_e5m2), "b": B.to(torch.float8_e5m2)}, "rejects E5M2 times E5M2"),
        ({"bias": torch.zeros(3).bfloat16(), "out_dtype": torch.float32}, "rejects a bias with a float32 output"),
        ({"bias": torch.zeros(3).half(), "out_dtype": torch.bfloat16}, "rejects a bias that is not torch.bfloat16"),
        ({"scale_a": torch.ones(2, 1)}, "rejects a tensor scale beside row scales"),
        ({"scale_b": torch.ones(1, 3)}, "rejects a tensor scale beside row scales"),
        ({"scale_a": torch.ones(2, 1), "scale_b": torch.ones(1, 3), "gpu": "ada"}, "rejects row scales with an output"),
        ({"scale_result": 2, "out_dtype": torch.float16}, "scale_result does nothing"),
        ({"use_fast_accum": True, "gpu": "b200"}, "use_fast_accum does nothing"),
    ],
)
def test_what_torch_rejects_or_ignores_is_computed_with_a_warning(changes, message):
    with pytest.warns(UserWarning, match=message) as caught:
        found = fb.scaled_mm(**{"a": A, "b": B, "scale_a": 1, "scale_b": 1} | changes)
    assert len(caught) == 1
    assert (found.float() == 32).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": A.float()}, "Use gemm"),
        ({"b": B.T}, r"b as \[K, N\]"),
        ({"scale_a": torch.ones(2)}, r"one number or \[2, 1\]"),
        ({"bias": torch.ones(2)}, "N = 3"),
        ({"out_dtype": torch.int8}, "out_dtype must be"),
        ({"gpu": "a100"}, "Choose from: h100, h200, ada, b200, mi300"),
        ({"gpu": "mi300"}, "Pass gpu='h100'"),
        ({"scale_result": torch.ones(2)}, "scale_result must be one number"),
        ({"scale_a": E8M0_ONES, "scale_b": E8M0_ONES}, "mx scales on b200, not on h100"),
        ({"scale_a": E8M0_ONES[:2], "scale_b": E8M0_ONES, "gpu": "b200"}, "must have 128 × 4"),
        ({**LONG, "scale_a": torch.ones(2, 2), "scale_b": torch.ones(2, 3), "gpu": "ada"}, "on h100 and h200"),
        ({**LONG, "scale_a": torch.ones(2, 2)}, "both operands or for neither"),
        ({"split_k": 0}, "split_k must be"),
        ({"reduction": "tree"}, "Unknown reduction"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fb.scaled_mm(**{"a": A, "b": B, "scale_a": 1, "scale_b": 1} | changes)
