from dataclasses import replace

import pytest
import torch
from torchao.prototype.mx_formats.utils import to_blocked

import fewbits as fb
import grouped_grid
from fewbits.tools.checking.dumps import read_dump
from grouped_grid import grouped_gemm
from support import e4m3

HOPPER = "hopper-wgmma-fp32"
BLACKWELL = "blackwell-tcgen05-fp32"


def operands(scheme, sizes, width=32, depth=128):
    a = fb.quantize(torch.randn(sum(sizes), depth), scheme)
    b = fb.quantize(torch.randn(len(sizes), width, depth), scheme)
    return a, b, torch.tensor(sizes).cumsum(0).int()


def test_scales_that_skip_the_empty_group_convict_the_later_experts():
    a, b, offs = operands("mxfp8", [32, 0, 96, 64], 64, 256)
    assert fb.testing.assert_gemm(a, b, grouped_gemm(a, b, offs, BLACKWELL), offs=offs).status == "consistent"
    skipping = replace(b, scales=b.scales[[0, 1, 1, 2]])
    with pytest.raises(
        AssertionError, match=r"(?s)groups 2 and 3.*skip the empty groups.*first mismatch is d\[32, 0\]"
    ):
        fb.testing.assert_gemm(a, b, grouped_gemm(a, skipping, offs, BLACKWELL), offs=offs)


def test_the_grid_has_no_false_alarm_and_blames_the_right_groups():
    grid = grouped_grid.measure([3], ["fp8-block"])
    assert set(grid[grid.sound].status) == {"consistent", "plausible"}
    assert set(grid[~grid.sound].status) == {"wrong"}
    assert grid.blamed.all()
    assert grid.named.sum() == 4


def test_torchs_own_grouped_product_with_its_layout():
    a, b = torch.randn(40, 64).bfloat16(), torch.randn(3, 16, 64).bfloat16()
    offs = torch.tensor([8, 8, 32], dtype=torch.int32)
    d = torch._grouped_mm(a, b.mT, offs)
    d[32:] = torch.nan
    found = fb.testing.assert_gemm(a, b.mT, d, offs=offs, b_layout="kn")
    assert "Rows 32 to 39 are in no group" in found.verdict


def test_a_dump_with_torchs_scales_for_each_row_and_a_bias_for_each_expert(tmp_path):
    a, b, offs = operands("fp8-row", [5, 1, 0, 10], width=128)
    bias = torch.randn(4, 128)
    d = grouped_gemm(a, b, offs, HOPPER) + bias.repeat_interleave(torch.tensor([5, 1, 0, 10]), 0)
    content = {"a": e4m3(a.elements), "b": e4m3(b.elements), "d": d, "bias": bias, "offs": offs.tolist()}
    content |= {"scale_a": a.scales[:, 0], "scale_b": b.scales[..., 0], "b_original": b.dequantize()}
    torch.save(content, tmp_path / "dump.pt")
    assert read_dump(tmp_path / "dump.pt").diagnose().status == "consistent"


def test_mx_scales_swizzled_group_by_group():
    sizes = [32, 0, 130, 1]
    a, b, offs = operands("mxfp8", sizes)
    a_codes, b_codes = (fb.encode(q.scales, "e8m0") for q in (a, b))
    parts = [to_blocked(part).reshape(-1, 4) for part in a_codes.split(sizes) if len(part)]
    a_scale = torch.cat([*parts, torch.zeros(sum(sizes), 4, dtype=torch.uint8)]).view(torch.float8_e8m0fnu)
    b_scale = torch.stack([to_blocked(each).flatten() for each in b_codes]).view(torch.float8_e8m0fnu)
    d = grouped_gemm(a, b, offs, BLACKWELL).bfloat16()
    found = fb.diagnose(e4m3(a.elements), e4m3(b.elements), d, a_scale=a_scale, b_scale=b_scale, offs=offs)
    assert (found.status, "scales of a and b are swizzled" in found.verdict) == ("consistent", True)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8-tensor"])
def test_a_tensor_scale_for_each_expert(scheme):
    x, w = torch.randn(24, 128), torch.randn(3, 16, 128) * torch.tensor([1, 3, 9])[:, None, None]
    a = fb.quantize(x, scheme)
    experts = [fb.quantize(each, scheme) for each in w]
    rows = [fb.gemm(a, each, BLACKWELL)[8 * index : 8 * index + 8] for index, each in enumerate(experts)]
    b, b_scale, b_tensor_scale = (
        torch.stack([getattr(each, name) for each in experts]) for name in ("elements", "scales", "tensor_scale")
    )
    scales = (
        {"b_scale": b_scale, "b_tensor_scale": b_tensor_scale} if scheme == "nvfp4" else {"b_scale": b_scale.flatten()}
    )
    found = fb.diagnose(a, b, torch.cat(rows), offs=[8, 16, 24], b_original=w, b_scheme=scheme, **scales)
    assert (found.status, found.quantizers["b"].passed) == ("consistent", True), found


def test_one_kernel_must_explain_every_group():
    a, b, offs = operands("fp8-row", [16, 12, 8], depth=512)
    d = grouped_gemm(a, b, offs, "ada-mma-fp32")
    d[28:] = grouped_gemm(a, b, offs, HOPPER)[28:]
    found = fb.diagnose(a, b, d, offs=offs)
    assert (found.passed, found.groups) == (False, (2,))


def test_a_misrouted_row_is_found_among_many_groups_though_no_kernel_matches():
    a, b, offs = operands("fp8-row", [1, 0, 90, 7] * 8, 64, 256)
    sums = fb.ACCUMULATORS[HOPPER].with_kept_bits(14)
    early = offs.clone()
    early[14] -= 1
    assert fb.diagnose(a, b, grouped_gemm(a, b, offs, sums).bfloat16(), offs=offs).status == "plausible"
    found = fb.diagnose(a, b, grouped_gemm(a, b, early, sums).bfloat16(), offs=offs)
    assert (found.status, found.groups) == ("wrong", (14,))
    assert f"neighbouring expert: row {early[14]} is in group 14, but meets expert 15" in found.cause.name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": torch.ones(4, 32), "d": torch.ones(2, 6, 4)}, "Groups along K"),
        ({"a": torch.ones(2, 6, 32), "b": torch.ones(4, 32)}, "Groups along N"),
        ({"b": torch.ones(2, 32, 4)}, "b_layout='kn'"),
        ({"offs": [0, 2, 6]}, "with no 0 before them"),
        ({"offs": [4, 2]}, "pass their cumsum"),
        ({"offs": [4, 7]}, "at most a's 6 rows"),
        ({"offs": None}, "give offs"),
        ({"c": torch.ones(3, 4)}, "must broadcast"),
    ],
)
def test_other_groupings_are_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        fb.diagnose(
            **{"a": torch.ones(6, 32), "b": torch.ones(2, 4, 32), "d": torch.ones(6, 4), "offs": [2, 6]} | changes
        )
