"""A quantizer's output as it is stored, read into plain float32 `[matrices, rows, columns]`."""

import math
from typing import Any

import torch

from ....backends.reference.tiles import Tiling
from ....base.checks import float_tensor, padded
from ....base.integers import ceil_div, round_up
from ....ops.codes import decode, unpack_fp4
from ....ops.swizzling import TILE_COLUMNS, tiled, unswizzled
from ....specs.formats import FORMATS, FP32, Format, get_format
from ....specs.schemes import Scheme

LARGEST_TILE = 256  # a side is padded at most to a multiple of this


def _fits(stored: int, needed: int, tile: int = LARGEST_TILE) -> bool:
    return needed <= stored <= round_up(needed, tile)


def _values_of(codes: torch.Tensor, format: Format) -> torch.Tensor:
    """`decode` by a table, which needs less memory. A code that the format lacks gives NaN."""
    table = torch.full((256,), math.nan)
    table[: 2**format.bits] = decode(torch.arange(2**format.bits), format)
    return table[codes.int()]


def _unpack_fp6(packed: torch.Tensor) -> torch.Tensor:
    """Four codes from each three bytes, the first in the lowest bits."""
    low, middle, high = padded(packed, 3).int().unflatten(-1, (-1, 3)).unbind(-1)
    words = low | middle << 8 | high << 16
    codes = torch.stack([words >> shift & 63 for shift in (0, 6, 12, 18)], -1)
    return codes.flatten(-2)[..., : packed.shape[-1] * 8 // 6]


def _element_values(stored: torch.Tensor, length: int, element: Format) -> torch.Tensor:
    """Floats are values and bytes are codes, which are packed unless a row of `length` fits without."""
    if stored.is_floating_point() and stored.dtype.itemsize > 1:
        return stored.float()
    if stored.is_floating_point() and get_format(stored.dtype) != element:
        own = get_format(stored.dtype).name
        raise ValueError(f"elements are {own}, but the scheme's are {element.name}. Pass element={own!r}, or bytes.")
    if stored.dtype.itemsize > 1 or element.bits > 8:
        raise TypeError(f"elements are {stored.dtype}. Pass their values as floats, or codes as .view(torch.uint8).")
    is_long_enough = stored.shape[-1] >= length
    if element.is_integer and stored.dtype == torch.int8 and is_long_enough:
        return stored.float()
    codes = stored.view(torch.uint8)
    one_to_a_byte = is_long_enough and int(codes.max()) < 2**element.bits
    if element.bits == 4 and (stored.dtype == torch.float4_e2m1fn_x2 or not one_to_a_byte):
        return _values_of(unpack_fp4(codes), element)
    if element.bits == 6 and not one_to_a_byte:
        return _values_of(_unpack_fp6(codes), element)
    return _values_of(codes, element)


def read_elements(stored: torch.Tensor, shape: torch.Size, element: Format) -> torch.Tensor:
    """The elements of an input of `shape`, with any padding."""
    height, length = (1, *shape)[-2:]
    matrices = math.prod(shape[:-2])
    problem = (
        f"elements are {list(stored.shape)}, which does not fit x, {list(shape)}, as {element.name}. "
        "They must be laid out like x, and may be packed along the last axis or padded along the last two."
    )
    if not stored.numel():
        raise ValueError(problem)
    values = _element_values(torch.atleast_2d(stored), length, element)
    if values.shape[:-1].numel() == matrices * height and values.dim() == 2:  # the leading axes were flattened
        values = values.reshape(matrices, height, -1)
    rows, columns = values.shape[-2:]
    if values.shape[:-2].numel() != matrices or not (_fits(rows, height) and _fits(columns, length)):
        raise ValueError(problem)
    return values.reshape(matrices, rows, columns)


def _scale_values(stored: torch.Tensor, format: Format) -> torch.Tensor:
    if stored.is_floating_point():
        return stored.float()
    # Integers beside a scheme of FP32 scales are powers of two, which DeepGEMM packs four to an int32.
    format = FORMATS["e8m0"] if format == FP32 else format
    if stored.dtype not in (torch.uint8, torch.int8, torch.int32) or format.bits > 8:
        raise TypeError(f"scales are {stored.dtype}. Pass their values as floats, or their codes as bytes.")
    codes = stored.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return _values_of(codes, format).reshape(*stored.shape[:-1], -1)


def _as_plain(values: torch.Tensor, matrices: int, height: int, across: int, widest: int) -> torch.Tensor | None:
    is_vector = values.numel() == max(values.shape, default=1) and (values.dim() < 2 or 1 in (height, across))
    if values.numel() == matrices * height * across and (is_vector or across == 1 or values.shape[-1] == across):
        return values
    if values.dim() < 2 or values.shape[:-2].numel() != matrices:
        return None
    if _fits(values.shape[-2], height) and across <= values.shape[-1] <= round_up(widest, TILE_COLUMNS):
        return values[..., :height, :across]
    return None


def _as_swizzled(values: torch.Tensor, matrices: int, height: int, across: int, widest: int) -> torch.Tensor | None:
    for width in (across, widest):
        if values.numel() == matrices * math.prod(tiled(height, width)):
            plain = [unswizzled(each, height, width) for each in values.reshape(matrices, -1)]
            return torch.stack(plain)[:, :height, :across]
    return None


def _one_for_each_block(by_row: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    """From scales that are repeated for each row of a block. NaN where the repeats differ."""
    down_only = Tiling(tiling.height, by_row.shape[-1], tiling.rows, 1)
    first = by_row[:, :: tiling.rows]
    differs = down_only.maxima((down_only.spread(first) != by_row).float()) > 0
    return first.masked_fill(differs, math.nan)


def read_scales(
    stored: torch.Tensor, shape: torch.Size, padded_length: int, scheme: Scheme
) -> dict[bool, torch.Tensor]:
    """Each way to read the scales of an input of `shape`, keyed by whether it takes them as swizzled."""
    tiling = Tiling.over(shape, scheme.block)
    matrices = math.prod(shape[:-2])
    down, across = tiling.counts
    widest = ceil_div(padded_length, scheme.block[1] or padded_length)
    values = _scale_values(stored, scheme.scale)
    if scheme.block == (None, None):
        if values.numel() != 1 and not (values.numel() == matrices and (values == values.flatten()[0]).all()):
            raise ValueError(f"scales are {list(stored.shape)}, but {scheme.name} has one scale for the whole tensor.")
        return {False: values.flatten()[0].expand(matrices, 1, 1)}

    readings = {}
    for swizzled, read in ((False, _as_plain), (True, _as_swizzled)):
        # Tensor cores take a scale for each row, so those of a 2D block may be repeated.
        has_repeats = swizzled or values.numel() >= matrices * tiling.height * across
        height = tiling.height if has_repeats else down
        found = read(values, matrices, height, across, widest)
        if found is None:  # the matrices may be stacked into one
            found = read(values, 1, matrices * height, across, widest)
        if found is not None:
            found = found.reshape(matrices, height, across)
            readings[swizzled] = found if height == down else _one_for_each_block(found, tiling)
    if not readings:
        raise ValueError(
            f"scales are {list(stored.shape)}, but x, {list(shape)}, in blocks of {scheme.block} has "
            f"{[*shape[:-2], down, across]} of them: as that shape, padded, or swizzled. Check the scheme and `block`."
        )
    return readings


def read_tensor_scale(stored: Any, shape: torch.Size, scheme: Scheme) -> torch.Tensor:
    """The tensor scale that each block lies under."""
    if stored is None and scheme.is_two_level:
        raise ValueError(f"The scales of {scheme.name} lie under a tensor scale. Give tensor_scale too: 1 for none.")
    values = float_tensor(1.0 if stored is None else stored, "tensor_scale").cpu().float()
    if not scheme.is_two_level and not (values == 1).all():
        raise ValueError(f"{scheme.name} has no tensor scale above its own. Give scales alone.")
    matrices = math.prod(shape[:-2])
    counts = Tiling.over(shape, scheme.block).counts
    if values.numel() in (1, matrices):
        return values.reshape(-1, 1, 1).expand(matrices, *counts)
    outer = Tiling.over(counts, scheme.blocks_per_outer)
    if values.numel() != matrices * math.prod(outer.counts):
        raise ValueError(
            f"tensor_scale is {list(values.shape)}. It must be one number, one for each matrix, or one for each "
            f"outer block: {[*shape[:-2], *outer.counts]} with outer_block={scheme.outer_block}."
        )
    return outer.spread(values.reshape(matrices, *outer.counts))
