import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import fewbits as fb
from fewbits.backends import numba, reference
from fewbits.ops.products.plans import plan
from fewbits.specs.kernels import Kernel
from fewbits.studies.timing import threads
from support import assert_same_bits, e4m3, spread_values

HOPPER = "hopper-wgmma-fp32"


def round_exactly(value, name):
    """The nearest value of an IEEE format to a Fraction, ties to even."""
    format, exponent = fb.FORMATS[name], fb.FORMATS[name].min_exponent
    while abs(value) >= Fraction(2) ** (exponent + 1):
        exponent += 1
    spacing = Fraction(2) ** (exponent - format.mantissa_bits)
    return round(value / spacing) * spacing


def test_the_addend_is_truncated_too(backend):
    zeros = e4m3(torch.zeros(1, 32))
    assert fb.gemm(zeros, zeros, HOPPER, torch.tensor(1 + 2**-14), backend=backend) == 1


def test_long_sums_stall_unless_promoted(backend):
    ones = e4m3(torch.ones(1, 32768))
    assert fb.gemm(ones, ones, HOPPER, backend=backend) == 16384
    assert fb.gemm(ones, ones, HOPPER, promote_every=128, backend=backend) == 32768


def test_fp16_needs_headroom(backend):
    a, b = e4m3(torch.full((1, 32), 448.0)), e4m3(torch.tensor([[448.0], [4.5]]).expand(2, 32))
    assert fb.gemm(a, b, "hopper-wgmma-fp16", backend=backend).tolist() == [[math.inf, 64512]]


@pytest.mark.parametrize("name", ["fp16", "bf16", "fp32"])
def test_ieee_accumulators_round_every_exact_addition(name, backend):
    a, b = spread_values((2, 4, 150), -12, 2).float()
    expected = torch.empty(4, 4)
    for row, column in np.ndindex(4, 4):
        total = Fraction(0)
        for x, y in zip(a[row].tolist(), b[column].tolist(), strict=True):
            total = round_exactly(total + Fraction(x) * Fraction(y), name)
        expected[row, column] = float(total)
    assert_same_bits(fb.gemm(a, b, f"ieee-{name}", backend=backend), expected)


def test_ieee_additions_are_not_rounded_twice(backend):
    # The product is 2^-24 - 2^-70: in float64 the sum would round up to a tie, and then to the wrong side.
    a, b = torch.tensor([[1 + 2**-23]]), torch.tensor([[(1 - 2**-23) * 2**-24]])
    assert fb.gemm(a, b, "ieee-fp32", torch.tensor(1 + 2**-23), backend=backend).item() == 1 + 2**-23


def test_exact_rounds_once_and_fp32_is_torchs_matmul():
    a = torch.tensor([[2.0**30, 1, -(2.0**30), 2**-25]], dtype=torch.float64)
    assert fb.gemm(a[:, :3], torch.ones(1, 3), "exact", torch.tensor(-1 + 2**-40, dtype=torch.float64)) == 2**-40
    x, w = torch.randn(2, 20, 64)
    qx, qw = fb.quantize(x, "nvfp4"), fb.quantize(w, "mxfp4")
    assert torch.allclose(fb.gemm(qx, qw, "fp32"), qx.dequantize() @ qw.dequantize().T, atol=1e-5)
    assert_same_bits(fb.gemm(qx, qw, "exact"), (qx.dequantize().double() @ qw.dequantize().double().T).float())


@pytest.mark.parametrize("promote_every", [None, 32])
def test_block_scales_enter_by_one_fused_multiply_add(promote_every, backend):
    qa = fb.quantize(torch.randn(3, 300), "fp8-block")
    qb = fb.quantize(torch.randn(5, 300), "fp8-block", block=(2, 128))
    c, interval = torch.randn(3, 5), promote_every or 128
    totals = np.full((3, 5), Fraction(0))
    for first in range(0, 300, interval):
        partial = fb.gemm(*(e4m3(q.elements[:, first : first + interval]) for q in (qa, qb)), HOPPER)
        for row, column in np.ndindex(3, 5):
            scale = (qa.scales[row, first // 128] * qb.scales[column // 2, first // 128]).item()
            exact = totals[row, column] + Fraction(scale) * Fraction(partial[row, column].item())
            totals[row, column] = round_exactly(exact, "fp32")
    expected = torch.from_numpy(totals.astype(np.float32)) + c
    assert_same_bits(fb.gemm(qa, qb, HOPPER, c, promote_every, backend=backend), expected)


@pytest.mark.parametrize("promote_every", [None, 64])
def test_row_and_tensor_scales_come_at_the_end_and_then_the_addend(promote_every, backend):
    qa, qb = fb.quantize(torch.randn(3, 200), "fp8-row"), fb.quantize(torch.randn(5, 200), "fp8-tensor")
    c = torch.randn(5)
    sums = fb.gemm(e4m3(qa.elements), e4m3(qb.elements), HOPPER, promote_every=promote_every)
    assert_same_bits(fb.gemm(qa, qb, HOPPER, c, promote_every, backend=backend), sums * (qa.scales * qb.scales) + c)


@pytest.mark.parametrize("name", fb.ACCUMULATORS)
def test_small_integers_are_exact_in_any_batch_and_stride(name, backend):
    a, b = torch.randint(-1, 2, (2, 1, 90, 5)).half().mT, torch.randint(-1, 2, (3, 34, 180)).half()[..., ::2]
    c = torch.arange(34.0)
    assert_same_bits(fb.gemm(a, b, name, c, backend=backend), a.float() @ b.float().mT + c)
    assert_same_bits(fb.gemm(a, b[0], name, backend=backend), a.float() @ b[0].float().T + 0.0)


@pytest.mark.parametrize("name", [HOPPER, "hopper-mma-fp16", "exact", "ieee-bf16"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 32), (3, 0, 32), (2, 3, 0)])
def test_empty_operands(name, m, n, k, backend):
    a, b = fb.quantize(torch.ones(m, k), "fp8-block"), fb.quantize(torch.ones(n, k), "fp8-row")
    assert_same_bits(fb.gemm(a, b, name, torch.tensor(2.0), backend=backend), torch.full((m, n), 2.0))


@given(
    name=st.sampled_from([name for name in fb.ACCUMULATORS if name[:3] in ("ada", "hop", "bla", "iee")]),
    kept_bits=st.none() | st.integers(1, 40),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 400)),
    schemes=st.tuples(*[st.sampled_from([None, "fp8-tensor", "fp8-row", "fp8-block"])] * 2),
    target=st.sampled_from([448, 7, 0.1]),
    promote_every=st.sampled_from([None, 32, 128]),
    addend=st.sampled_from([None, 0, -20, -130, 12]),
    spoil=st.booleans(),
)
def test_backends_agree(name, kept_bits, sizes, schemes, target, promote_every, addend, spoil):
    accumulator, (m, n, k) = fb.ACCUMULATORS[name], sizes
    if kept_bits and accumulator.datapaths:
        accumulator = accumulator.with_kept_bits(kept_bits)
    torch.manual_seed(k)
    values = [spread_values((rows, k), -9, 5).float() for rows in (m, n)]
    if spoil:
        values[0][0, -1] = math.nan
    a, b = (fb.quantize(x, s, target=target) if s else e4m3(x) for x, s in zip(values, schemes, strict=True))
    c = None if addend is None else fb.cast(spread_values((m, n), addend - 2, addend), accumulator.output)
    fast, plain = (fb.gemm(a, b, accumulator, c, promote_every, backend=backend) for backend in ("numba", "torch"))
    assert torch.equal(fast.view(torch.int32), plain.view(torch.int32))
    assert not spoil or fast[0].isnan().all()


@pytest.mark.parametrize("products", [1, 6, 48, 256])
def test_a_new_instruction_is_only_data(products):
    path = fb.Datapath(("fp16",), products, fraction_bits=26, mantissa_bits=20)
    accumulator = fb.Accumulator("mine", "fp32", (path,))
    a, b = torch.rand(600, 700).half() + 1, torch.rand(3, 700).half() + 1
    for promote_every in (None, products * 5):
        result = fb.gemm(a, b, accumulator, promote_every=promote_every)
        assert_same_bits(result, fb.gemm(a, b, accumulator, promote_every=promote_every, backend="torch"))
        assert torch.allclose(result, fb.gemm(a, b, "exact"), rtol=1e-3)


def test_an_addend_that_the_accumulator_cannot_hold_is_rounded_with_a_warning():
    zeros = torch.zeros(1, 16).half()
    with pytest.warns(UserWarning, match="rounded to fp16"):
        assert fb.gemm(zeros, zeros, "hopper-mma-fp16", torch.tensor(1.0001)) == 1


X = torch.ones(4, 64)


@pytest.mark.parametrize(
    ("a", "b", "name", "options", "message"),
    [
        (X, X, "hopper-wgmma", {}, "Did you mean 'hopper-wgmma-fp"),
        (X, X.T, HOPPER, {}, r"K differs.*pass b\.mT"),
        (X[0], X, HOPPER, {}, r"x\[None\]"),
        (X.expand(2, 4, 64), X.expand(3, 4, 64), HOPPER, {}, "leading axes"),
        (X, X, HOPPER, {"c": torch.ones(3)}, "does not broadcast"),
        (e4m3(X), e4m3(X), "ampere-mma-fp32", {}, "use one of: ada-mma-fp32"),
        (X.bfloat16(), X.bfloat16(), "hopper-wgmma-fp16", {}, "must be fp16, or e4m3/e5m2"),
        (X.half(), X.bfloat16(), HOPPER, {}, "cannot multiply fp16 by bf16"),
        (X.double(), X.double(), HOPPER, {}, "use the accumulator 'exact'"),
        (fb.quantize(X, "nvfp4"), X, HOPPER, {}, "e2m1 with e4m3 block scales by tf32.*use one of: exact"),
        (fb.quantize(X, "nvfp4"), fb.quantize(X, "nvfp4"), HOPPER, {}, "use one of: blackwell-tcgen05-fp32, exact"),
        (*[fb.quantize(X, "mxfp8", (1, 16))] * 2, "blackwell-tcgen05-fp32", {}, "multiple of 32"),
        (e4m3(X), e4m3(X), HOPPER, {"promote_every": 48}, "multiple of 32"),
        (e4m3(X), e4m3(X), HOPPER, {"promote_every": 0}, "positive integer"),
        (fb.quantize(X, "fp8-block"), e4m3(X), HOPPER, {"promote_every": 96}, "must divide 128"),
        (fb.quantize(X, "fp8-block", (1, 16)), e4m3(X), HOPPER, {}, "scales change every 16"),
        (X * 0.7, X, HOPPER, {"a_format": "e4m3", "b_format": "e4m3"}, "not on the e4m3 grid"),
        (X[:1].expand(2**17, 64), X[:1].expand(2**17, 64), HOPPER, {}, "over the limit"),
    ],
)
def test_bad_calls_say_what_would_work(a, b, name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fb.gemm(a, b, name, **options)


@pytest.mark.parametrize("exponents", [(-30, -29), (-30, 29), (28, 29), (-33, -28)])
@pytest.mark.parametrize("zeros", [0.5, 0.97])
def test_zeros_beside_the_extremes_of_the_narrow_kernel_never_set_the_alignment(exponents, zeros):
    a, b = (spread_values((rows, 150), *exponents, zeros).bfloat16() for rows in (19, 83))
    b[::2] = spread_values((42, 150), -30, -29, zeros).bfloat16()
    assert_same_bits(*(fb.gemm(a, b, "hopper-wgmma-fp32", backend=backend) for backend in ("numba", "torch")))


@pytest.mark.parametrize("name", [HOPPER, "cdna3-mfma-fp32"])
@pytest.mark.parametrize("count", [1, 3])
def test_extreme_values_in_some_tiles_of_strided_operands(name, count):
    """Those tiles alone are summed again in wider types, from the addend."""
    a, b = (torch.randn(3, rows, 200).bfloat16().float()[::2, 1:, 30:170] for rows in (41, 151))
    c = torch.randn(2, 40, 150)
    b[0, 70, 139], b[1, 149, 0], a[1, 39, 64], c[0, 3, 5] = math.inf, 2.0**-120, 2.0**90, 2.0**-140
    work = plan(Kernel(fb.ACCUMULATORS[name]), a, b, None, (None, None))
    x, y = work.a._replace(values=a), work.b._replace(values=b)
    with threads(count):
        assert_same_bits(*(each.sum_products(x, y, c.clone(), work.step) for each in (numba, reference)))
