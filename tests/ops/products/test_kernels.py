"""A kernel's choices, and batches that broadcast."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import fewbits as fb
from fewbits.ops.products.gemm import run_kernel
from fewbits.specs.kernels import Kernel
from fewbits.studies import timing
from support import assert_same_bits, e4m3

HOPPER = "hopper-wgmma-fp32"
BLACKWELL = "blackwell-tcgen05-fp32"


@pytest.mark.parametrize("scaling", ["together", "a-first", "b-first", "each-run"])
@pytest.mark.parametrize("interval", [None, 64])
def test_a_split_kernel_equals_its_definition(backend, scaling, interval):
    a, b, c = fb.quantize(torch.randn(5, 300), "fp8-row"), fb.quantize(torch.randn(7, 300), "fp8-row"), torch.randn(7)
    pieces = zip(e4m3(a.elements).split(128, 1), e4m3(b.elements).split(128, 1), strict=True)
    runs, first, second = [fb.gemm(x, y, HOPPER, None, interval) for x, y in pieces], a.scales, b.scales.T
    expected = {
        "together": sum(runs) * (first * second),
        "a-first": sum(runs) * first * second,
        "b-first": sum(runs) * second * first,
        "each-run": sum(run * (first * second) for run in runs),
    }[scaling] + c
    kernel = Kernel(fb.ACCUMULATORS[HOPPER], interval, split_k=3, scaling=scaling)
    assert_same_bits(run_kernel(kernel, a, b, c, backend=backend), expected)


def fma(x, y, z):
    """Exact in float64 for these sizes, but for a tie that random data does not meet."""
    return (x.double() * y.double() + z.double()).float()


def test_each_named_kernel_takes_its_librarys_order(backend):
    a, b = fb.quantize(torch.randn(9, 384), "fp8-row"), fb.quantize(torch.randn(40, 384), "fp8-row")
    c, sa, sb, x, y = torch.randn(40).bfloat16().float(), a.scales, b.scales.T, e4m3(a.elements), e4m3(b.elements)
    fast, slow = fb.gemm(x, y, HOPPER), fb.gemm(x, y, HOPPER, None, 128)
    expected = {
        "cublas-h100": slow * (sa * sb) + c,
        "cublas-h100-fast": fast * (sa * sb) + c,
        "cublas-ada": fb.gemm(x, y, "ada-mma-fp32", None, 128) * (sa * sb) + c,
        "cublas-ada-fast": fb.gemm(x, y, "ada-mma-fp32") * (sa * sb) + c,
        "torch-rowwise": sa * (sb * slow) + c,
        "torch-rowwise-fast": sa * (sb * fast) + c,
        "vllm-cutlass": fma(sa, sb * fast, c),
        "vllm-cutlass-small-m": fma(sb, sa * fast, c),
    }
    found = {name: fb.run_kernel(name, a, b, c, backend=backend) for name in expected}
    found["vllm-triton"] = fb.run_kernel("vllm-triton", a, b, c, backend=backend, output="bf16")
    expected["vllm-triton"] = ((sb * (sa * fast)).bfloat16() + c.bfloat16()).float()

    a, b = fb.quantize(a.dequantize(), "fp8-block"), fb.quantize(b.dequantize(), "fp8-block")
    together, in_turn = torch.zeros(2, 9, 40)
    for k, (x, y) in enumerate(zip(e4m3(a.elements).split(128, 1), e4m3(b.elements).split(128, 1), strict=True)):
        partial, sa, sb = fb.gemm(x, y, HOPPER), a.scales[:, k, None], b.scales[:, k]
        together, in_turn = fma(sa * sb, partial, together), fma(partial * sa, sb, in_turn)
    blocks = {"deepgemm-hopper": together + c, "vllm-cutlass-block": together + c, "vllm-triton-block": in_turn + c}
    found |= {name: fb.run_kernel(name, a, b, c, backend=backend) for name in blocks}

    a, b = (fb.quantize(q.dequantize(), "mxfp8") for q in (a, b))
    expected |= blocks | {"deepgemm-blackwell": fb.gemm(a, b, "blackwell-tcgen05-fp32") + c}
    found["deepgemm-blackwell"] = fb.run_kernel("deepgemm-blackwell", a, b, c, backend=backend)
    assert expected.keys() == fb.KERNELS.keys()
    for name, kernel in fb.KERNELS.items():
        assert_same_bits(found[name], expected[name])
        assert ("recorded on" in kernel.evidence) == name.startswith("cublas")


def in_blocks_of_32(q):
    """The same elements and power-of-two scales, as MX holds them."""
    scales = q.tiling.spread(q.scales)[:, ::32]
    return fb.Quantized(q.elements, scales, q.tensor_scale, replace(fb.SCHEMES["mxfp8"], element=q.scheme.element))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("split_k", [1, 2])
def test_deepgemm_on_blackwell_puts_power_of_two_scales_inside_the_instruction(backend, split_k):
    a = fb.quantize(torch.randn(9, 1000) * torch.rand(1000) * 9, "fp8-block", scale_rule="ceil")
    b = fb.quantize(torch.randn(130, 1000), "fp8-block", (128, 128), scale_rule="ceil")
    for right in (b, fb.quantize(b.dequantize(), "mxfp4")):
        found = fb.run_kernel("deepgemm-blackwell", a, right, backend=backend, split_k=split_k)
        assert_same_bits(found, fb.gemm(in_blocks_of_32(a), in_blocks_of_32(right), BLACKWELL, split_k=split_k))
    assert (fb.run_kernel("deepgemm-blackwell", a, b) != fb.gemm(a, b, BLACKWELL)).float().mean() > 0.2


def test_deepgemm_on_blackwell_takes_fp4_through_the_mxfp8_instruction():
    a, b = (
        fb.quantize(torch.randn(8, 16, 32).mul(torch.randn(8, 16, 1).mul(3).exp()).flatten(1), "mxfp4") for _ in "ab"
    )
    mxfp8_only = replace(fb.ACCUMULATORS[BLACKWELL], datapaths=fb.ACCUMULATORS[BLACKWELL].datapaths[-1:])
    found = fb.run_kernel("deepgemm-blackwell", a, b)
    assert_same_bits(found, fb.gemm(a, b, mxfp8_only))
    assert not torch.equal(found, fb.gemm(a, b, BLACKWELL))


@pytest.mark.parametrize(
    ("scheme", "a_rule", "b_rule"),
    [("fp8-block", None, None), ("fp8-block", "ceil", None), ("fp8-row", "ceil", "ceil"), ("nvfp4", None, None)],
)
def test_deepgemm_on_blackwell_warns_of_scales_that_it_would_reject(scheme, a_rule, b_rule):
    a, b = (fb.quantize(torch.randn(4, 512), scheme, scale_rule=rule) for rule in (a_rule, b_rule))
    with pytest.warns(UserWarning, match="rejects all but powers of two"):
        assert_same_bits(fb.run_kernel("deepgemm-blackwell", a, b), fb.gemm(a, b, BLACKWELL))


@pytest.mark.parametrize("name", [HOPPER, "hopper-mma-fp16", "ieee-bf16"])
@pytest.mark.parametrize(("scheme", "interval"), [("fp8-block", None), ("fp8-tensor", 96), ("fp8-tensor", None)])
def test_gemm_splits_k_into_runs_of_whole_tiles(backend, name, scheme, interval):
    a, b = (fb.quantize(torch.randn(rows, 600), scheme, target=7) for rows in (3, 4))
    if scheme == "fp8-tensor":
        a, b = e4m3(a.elements), e4m3(b.elements)

    def part(x, first, stop):
        if isinstance(x, fb.Quantized):
            return replace(x, elements=x.elements[:, first:stop], scales=x.scales[:, first // 128 : stop // 128])
        return x[:, first:stop]

    runs = [fb.gemm(part(a, k, k + 256), part(b, k, k + 256), name, None, interval) for k in (0, 256, 512)]
    for split_k in (3, 4):  # five tiles: the fourth run gets none
        assert_same_bits(fb.gemm(a, b, name, torch.ones(4), interval, split_k=split_k, backend=backend), sum(runs) + 1)


def test_a_split_must_not_cut_a_scaled_block():
    q = fb.quantize(torch.ones(1, 512), "fp8-block", block=(1, 256))
    with pytest.raises(ValueError, match="multiple of 256"):
        fb.gemm(q, q, HOPPER, split_k=2)


@pytest.mark.parametrize("scheme", ["fp8-row", "fp8-block", "nvfp4"])
def test_every_way_to_broadcast_equals_a_loop(backend, scheme):
    name = "blackwell-tcgen05-fp32"
    for left, right in itertools.product([(), (1, 3), (2, 1), (2, 3)], repeat=2):
        x, y, c = torch.randn(*left, 2, 160), torch.randn(*right, 5, 160), torch.randn(2, 1)
        x[..., 0, 0] = y[..., 0, 0] = 9  # so that each matrix has the whole tensor's scale
        d = fb.gemm(fb.quantize(x, scheme), fb.quantize(y, scheme), name, c, backend=backend)
        x, y = (each.expand(*d.shape[:-2], -1, -1).reshape(-1, *each.shape[-2:]) for each in (x, y))
        looped = [fb.gemm(fb.quantize(a, scheme), fb.quantize(b, scheme), name, c) for a, b in zip(x, y, strict=True)]
        assert_same_bits(d, torch.stack(looped).view(d.shape))


@pytest.mark.parametrize("name", [HOPPER, "fp32", "exact"])
@pytest.mark.parametrize(("left", "right"), [((200, 1), (1, 1024)), ((100, 2, 1), (1, 2, 512))])
def test_a_broadcast_operand_is_not_copied(name, left, right):
    a, b = e4m3(torch.randn(*left, 1024)), e4m3(torch.randn(*right, 1024))
    fb.gemm(a[:1], b, name)
    added = timing.added_memory(lambda: fb.gemm(a, b, name))
    assert added < 50e6 or math.isnan(added)  # a copy for each entry would take 400 MB or more


def test_padding_counts_toward_the_size_limit():
    column = torch.ones(1, 1).expand(2**21, 1)
    with pytest.raises(ValueError, match="over the limit"):
        fb.hadamard(column, 4096)
    with pytest.raises(ValueError, match="over the limit"):
        fb.quantize(column, "nvfp4", rotation=4096)
