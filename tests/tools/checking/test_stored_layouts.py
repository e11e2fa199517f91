"""Libraries' layouts, each written here from its own formula. One reader serves the checks of GEMMs and quantizers."""

from dataclasses import replace

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from torch.nn.functional import pad
from torchao.prototype.mx_formats.utils import to_blocked

import fewbits as fb
from fewbits.testing import assert_gemm, assert_quantized
from grouped_grid import BLACKWELL, HOPPER, grouped_gemm
from support import e4m3


def packed(q):
    return fb.pack_fp4(fb.encode(q.elements, "e2m1")).view(torch.float4_e2m1fn_x2)


def in_8x4_tiles(scales):
    """As FlashInfer's get_sf_out_offset_8x4 places them."""
    height, across = scales.shape
    row, column = torch.meshgrid(torch.arange(height), torch.arange(across), indexing="ij")
    tiles = -(-across // 4)
    buffer = scales.new_zeros(-(-height // 8) * tiles * 32)
    buffer[(row // 8 * tiles + column // 4) * 32 + row % 8 * 4 + column % 4] = scales
    return buffer.view(-1, 4 * tiles)


@pytest.mark.parametrize("shape", [(16, 256), (5, 96)])
def test_nvfp4_scales_in_8x4_tiles(shape):
    x = torch.randn(shape)
    a, b = fb.quantize(x, "nvfp4"), fb.quantize(torch.randn(12, shape[1]), "nvfp4")
    codes = in_8x4_tiles(fb.encode(a.scales, "e4m3"))
    for scales in (codes, codes.flatten()):
        found = assert_gemm(packed(a), b, fb.gemm(a, b, BLACKWELL), a_scale=scales, a_tensor_scale=a.tensor_scale)
        assert (found.status, "a are in 8×4 tiles" in found.verdict) == ("consistent", True)
    assert_quantized(x, packed(a), codes, "nvfp4", tensor_scale=a.tensor_scale, swizzled="8x4")
    with pytest.raises(AssertionError, match="the scales are in 8×4 tiles"):
        assert_quantized(x, packed(a), codes, "nvfp4", tensor_scale=a.tensor_scale, swizzled=False)


def test_a_kernel_that_reads_8x4_tiles_as_plain_is_wrong():
    a, b = (fb.quantize(torch.randn(16, 256), "nvfp4") for _ in "ab")
    misread = replace(a, scales=in_8x4_tiles(a.scales))
    with pytest.raises(AssertionError, match=r"^wrong"):
        assert_gemm(misread, b, fb.gemm(misread, b, BLACKWELL))


def test_swizzled_mxfp4_bytes_are_not_taken_for_as_many_plain_nvfp4_ones():
    a, b = (fb.quantize(torch.randn(rows, 256), "mxfp4") for rows in (64, 8))
    scales = to_blocked(fb.encode(a.scales, "e8m0"))
    assert assert_gemm(packed(a), b, fb.gemm(a, b, BLACKWELL), a_scale=scales).status == "consistent"


def test_groups_whose_scales_start_where_flashinfer_puts_them():
    sizes = [130, 0, 3, 128, 20]
    offs = torch.tensor(sizes).cumsum(0)
    a = fb.quantize(torch.randn(sum(sizes), 128), "mxfp8")
    b = fb.quantize(torch.randn(len(sizes), 8, 128), "mxfp8")
    buffer = torch.randint(100, 140, ((sum(sizes) + 127 * len(sizes)) // 128 * 128, 4), dtype=torch.uint8)
    for group, part in enumerate(fb.encode(a.scales, "e8m0").split(sizes)):
        if len(part):
            start = (int(offs[group]) - len(part) + 127 * group) // 128 * 128
            tiles = to_blocked(part).view(-1, 4)
            buffer[start : start + len(tiles)] = tiles
    d = grouped_gemm(a, b, offs, BLACKWELL)
    assert assert_gemm(e4m3(a.elements), b, d, a_scale=buffer, offs=offs).status == "consistent"


@pytest.mark.parametrize(("height", "depth"), [(30, 512), (3, 512), (8, 1024)])
def test_transformer_engines_fp8_scales(height, depth):
    x = torch.randn(height, depth)
    a, b = fb.quantize(x, "fp8-block"), fb.quantize(torch.randn(130, depth), "fp8-block", (128, 128))
    a_scale = pad(a.scales.T, (0, -height % 4), value=7).contiguous()
    found = assert_gemm(e4m3(a.elements), b, fb.gemm(a, b, HOPPER), a_scale=a_scale)
    assert found.status == "consistent"
    if height != depth // 128:
        assert_quantized(x, a.elements, a_scale, "fp8-block")


def test_square_scales_that_a_kernel_reads_along_the_wrong_axis_never_pass():
    for side, status in ((4, "undecided"), (8, "wrong")):  # 16 scales are too few for the values to tell
        a, b = (fb.quantize(torch.randn(side, 128 * side), "fp8-block") for _ in "ab")
        with pytest.raises(AssertionError, match=f"^{status}"):
            assert_gemm(e4m3(a.elements), b, fb.gemm(replace(a, scales=a.scales.T), b, HOPPER), a_scale=a.scales)


def test_torchs_row_scales_of_b_are_not_taken_for_as_many_square_blocks():
    a, b = (fb.quantize(torch.randn(rows, 512), "fp8-row") for rows in (8, 4))
    assert assert_gemm(a, e4m3(b.elements), fb.gemm(a, b, HOPPER), b_scale=b.scales.T).status == "consistent"


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_int4_packed_with_an_offset_of_8(dtype):
    a, w = torch.randn(8, 256).bfloat16(), torch.randn(12, 256)
    b = fb.quantize(w, "fp8-block", element="int4")
    stored = pack_to_int32(b.elements.to(torch.int8), 4).contiguous().view(dtype)
    assert "offset by 8" in assert_quantized(w, stored, b.scales, "fp8-block", element="int4").verdict
    d = fb.gemm(a, b.dequantize().bfloat16(), "ampere-mma-fp32").bfloat16()
    found = assert_gemm(a, stored, d, b_format="int4", b_scale=b.scales)
    assert (found.status, "offset by 8" in found.verdict) == ("consistent", True)


def test_a_square_blocks_scale_in_its_first_row_alone():
    x = torch.randn(128, 128)
    q = fb.quantize(x, "mxfp8", (32, 32))
    by_rows = fb.encode(q.by_rows().scales, "e8m0")
    assert_quantized(x, q.elements, to_blocked(by_rows), "mxfp8", block=(32, 32))
    by_rows[torch.arange(128) % 32 > 0] = 0
    with pytest.raises(AssertionError, match=r"^wrong: The cause: the rows of a block disagree.*16 of 16 blocks"):
        assert_quantized(x, q.elements, to_blocked(by_rows), "mxfp8", block=(32, 32))
