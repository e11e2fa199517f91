import warnings
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings, strategies as st

import fewbits as fb
from support import e4m3, spread_values

HOPPER = "hopper-wgmma-fp32"


def operands_for(accumulator, choice, values):
    """Operands that the accumulator takes, and their formats."""
    paths = accumulator.datapaths or fb.ACCUMULATORS["blackwell-tcgen05-fp32"].datapaths
    path = paths[choice % len(paths)]
    format = path.inputs[choice // 7 % len(path.inputs)]
    if path.scale:
        scheme = "nvfp4" if path.scale.name == "e4m3" else "mxfp8"
        return [fb.quantize(x, scheme, element=format) for x in values], {}
    if format.bits <= 8 and choice % 3:
        scheme = ["fp8-row", "fp8-block"][choice % 3 - 1]
        return [fb.quantize(x, scheme, element=format, target=4) for x in values], {}
    if format.name == "tf32":
        return values, {}
    return [fb.cast(x, format) for x in values], {"a_format": format, "b_format": format}


@pytest.mark.parametrize("name", fb.ACCUMULATORS)
@settings(max_examples=25)
@given(
    choice=st.integers(0, 200),
    depth=st.integers(1, 300),
    exponents=st.sampled_from([(-1, 0), (-12, 3), (-20, -8), (3, 8), (-70, -60)]),
    one_signed=st.booleans(),
    promote_every=st.sampled_from([None, 64, 128]),
    addend=st.sampled_from([None, 1e-3, 100]),
    output=st.sampled_from(["fp32", "bf16", "fp16"]),
)
def test_the_bound_holds(name, choice, depth, exponents, one_signed, promote_every, addend, output):
    torch.manual_seed(choice + depth)
    values = [spread_values((rows, depth), *exponents).float() for rows in (6, 7)]
    (a, b), formats = operands_for(fb.ACCUMULATORS[name], choice, [x.abs() if one_signed else x for x in values])
    c = None if addend is None else addend * torch.randn(6, 7)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        limits = fb.tolerance(a, b, name, c, promote_every, output=output, **formats)
        d = fb.cast(fb.gemm(a, b, name, c, promote_every, **formats), output, saturate=False)
    assert not limits.exceeded_by(d).any()
    # An infinite bound excuses anything, so it is allowed only where a sum comes near overflow.
    x, y = (each.dequantize() if isinstance(each, fb.Quantized) else each for each in (a, b))
    reach = x.abs().double() @ y.abs().double().T + (0 if c is None else c.abs())
    largest = min(fb.ACCUMULATORS[name].output.largest, fb.FORMATS[output].largest)
    assert limits.bound[reach < largest / 4].isfinite().all()


@pytest.mark.parametrize("name", [name for name, each in fb.ACCUMULATORS.items() if each.datapaths])
def test_a_dropped_step_exceeds_the_bound(name):
    path = fb.ACCUMULATORS[name].datapaths[-1 if "tcgen05" not in name else 0]
    a, b = fb.cast(torch.randn(2, 32, 1024), path.inputs[0])
    formats = {"a_format": path.inputs[0], "b_format": path.inputs[0]}
    limits = fb.tolerance(a, b, name, **formats)
    assert not limits.exceeded_by(fb.gemm(a, b, name, **formats)).any()
    a[:, 512 : 512 + path.width] = 0
    assert limits.exceeded_by(fb.gemm(a, b, name, **formats)).any()


def test_the_bound_is_nearly_reached_by_the_worst_inputs():
    a = torch.full((1, 32), 1.875 * 2**-7)  # just under the unit, beside a product of 1
    a[0, 0] = 1
    a, b = e4m3(a * 16), e4m3(torch.cat([torch.ones(1, 1), torch.full((1, 31), 2**-7)], 1) * 16)
    limits = fb.tolerance(a, b, HOPPER)
    assert 0.8 * limits.bound.item() < limits.typical < limits.bound.item()


def test_nan_exceeds_and_a_useless_bound_warns():
    a, b = e4m3(torch.randn(2, 4, 64))
    assert fb.tolerance(a, b, HOPPER).exceeded_by(torch.full((4, 4), torch.nan)).all()
    with pytest.warns(UserWarning, match="all-zero output would pass the bound"):
        fb.tolerance(e4m3(torch.full((1, 32), 448.0)), e4m3(torch.full((1, 32), 448.0)), "hopper-wgmma-fp16")


@pytest.mark.filterwarnings("ignore:scale_result does nothing")
@pytest.mark.parametrize("output", ["fp32", "bf16", "e4m3"])
@pytest.mark.parametrize(("name", "scheme"), [("vllm-cutlass", "fp8-row"), ("vllm-triton-block", "fp8-block")])
def test_tolerance_bounds_a_kernel(name, scheme, output):
    a, b, c = fb.quantize(torch.randn(6, 512), scheme), fb.quantize(torch.randn(7, 512), scheme), torch.randn(7)
    kernel = replace(fb.KERNELS[name], output=output, split_k=2, partials="bf16")
    limits, d = fb.tolerance(a, b, kernel, c, scale_result=16), fb.run_kernel(kernel, a, b, c, scale_result=16)
    assert not limits.exceeded_by(d).any()
    assert limits.exceeded_by(-d).float().mean() > 0.9


@pytest.mark.parametrize("scaling", ["together", "a-first", "b-first", "each-run"])
@pytest.mark.parametrize("interval", [None, 64])
def test_the_bound_is_tight_in_each_order_of_the_scales(scaling, interval):
    a, b, c = fb.quantize(torch.randn(5, 300), "fp8-row"), fb.quantize(torch.randn(7, 300), "fp8-row"), torch.randn(7)
    kernel = fb.Kernel(fb.ACCUMULATORS[HOPPER], interval, split_k=3, scaling=scaling)
    limits = fb.tolerance(a, b, kernel, c)
    assert not limits.exceeded_by(fb.run_kernel(kernel, a, b, c)).any()
    assert limits.bound.max() < limits.reference.std() / 10
