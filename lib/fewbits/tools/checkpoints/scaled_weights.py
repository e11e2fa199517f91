"""One layer's tensors as a weight: finding its blocks, checking its scales' shape, and reading the two together."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...base.integers import ceil_div
from ...files.safetensors_file import DTYPES, FLOATS
from ...files.stored import Mapped, Rows, numbered
from ...ops.codes import decode_bytes
from ...ops.swizzling import tiled
from ...specs.formats import FORMATS, FP32
from ...specs.schemes import SCHEMES, Block, Scheme
from .entries import ScaledWeight
from .layouts import FP8_FORMATS, Layout
from .settings import Settings
from .swizzling import read_swizzled

Parts = dict[str, Mapped]  # a layer's tensors, by the endings of their names
Shape = tuple[int, ...]
WHOLE: Block = (None, None)


def clipped(block: Block, shape: Shape) -> Shape:
    """A block's real size in a matrix of this shape. Two blocks may differ only beyond the matrix's edge."""
    return tuple(min(side or size, size) for side, size in zip(block, shape[-2:], strict=True))


def _blocks(layout: Layout, scheme: Scheme, height: int, settings: Settings) -> list[Block]:
    """The blocks that the settings allow, the likeliest first."""
    declared = [value for key in layout.block_keys for value in settings.get(key, [])]
    blocks = [tuple(value[-2:]) if isinstance(value, list) else (1, value) for value in declared if value != -1]
    if scheme.scale != FP32:
        return sorted(blocks, key=lambda block: block != scheme.block) or [scheme.block]
    # `weight_block_size` holds for the whole model, where other settings hold for a group of layers.
    if blocks and layout.block_keys == ("weight_block_size",):
        return blocks
    each_matrix = (max(height, 1), None)
    return [*blocks, WHOLE, each_matrix, (1, None)]


def _scale_shape(shape: Shape, block: Block) -> Shape:
    counts = [ceil_div(size, side or max(size, 1)) for size, side in zip(shape[-2:], block, strict=True)]
    return (*shape[:-2], *counts)


def _fits(found: Shape, needed: Shape, block: Block) -> bool:
    """Producers drop trailing axes of 1, and ModelOpt puts one after each axis."""
    if math.prod(found) == 1:
        return block == WHOLE or math.prod(needed) == 1
    spread = (*needed[:-1], 1, needed[-1], 1)
    restored = found + (1,) * (len(needed) - len(found))
    return block != WHOLE and (found == spread or restored == needed)


def _swapped(shape: Shape, transposed: bool) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1]) if transposed else shape


def _padded_size(shape: Shape, block: Block) -> int:
    """How many scales there are when each matrix's fill whole tiles."""
    *batch, down, across = _scale_shape(shape, block)
    return math.prod(batch) * math.prod(tiled(down, across))


def _fitting_scheme(layout: Layout, schemes: list[Scheme], shape: Shape, scales: Mapped) -> Scheme:
    """The one of `schemes` whose blocks give scales of the stored shape."""
    found = _swapped(scales.shape, layout.transposed)
    fitting = [each for each in schemes if _fits(found, _scale_shape(shape, each.block), each.block)]
    sizes = sorted({clipped(each.block, shape) for each in fitting})
    if len(sizes) > 1:
        raise ValueError(f"unknown layout: the config names blocks of {sizes}, and {scales.name} fits each of them.")
    if fitting:
        return fitting[0]
    block = schemes[0].block
    described = f"{scales.name} is {list(scales.shape)}"
    if layout.block_keys and block == WHOLE:
        raise ValueError(
            f"its block size is not given, and {described}: not one scale, nor one for each row of {list(shape)}. "
            "Put its config.json, which names the block, beside the file."
        )
    needed = _swapped(_scale_shape(shape, block), layout.transposed)
    is_padded = math.prod(found) == _padded_size(shape, block)
    fix = "If they are padded and swizzled, set `swizzled`." if is_padded else "Export it again."
    raise ValueError(
        f"wrong scale shape: {described}, but {block[0] or 'all'}×{block[1] or 'all'} blocks need {list(needed)}. {fix}"
    )


def _global_scales(layout: Layout, parts: Parts, matrices: int) -> torch.Tensor:
    if not layout.global_scale:
        return torch.ones(1)
    stored = parts[layout.global_scale]
    if stored.layout not in FLOATS or math.prod(stored.shape) not in (1, matrices):
        raise ValueError(
            f"wrong scale shape: {stored.name} is {stored.layout} {list(stored.shape)}, not one float or one for each "
            "expert."
        )
    values = stored.whole().float().flatten()
    return values.reciprocal() if layout.global_divides else values


def _logical_shape(layout: Layout, elements: Mapped, bits: int) -> Shape:
    """`[..., N, K]`, in values."""
    in_bytes = (*elements.shape[:-1], elements.region.row_bytes)
    if layout.split_rows:
        in_bytes = (*in_bytes[:-2], math.prod(in_bytes[-2:]))
    *leading, row_bytes = _swapped(in_bytes, layout.transposed)
    return (*leading, row_bytes * 8 // bits)


@dataclass(frozen=True)
class _Reader:
    """Reads rows of a weight's elements, and rows of its scales."""

    elements: Mapped
    scales: Mapped
    shape: Shape
    scheme: Scheme
    is_transposed: bool
    is_swizzled: bool

    def __call__(self, element_rows: Rows, scale_rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        packed = torch.from_numpy(self._element_bytes(element_rows))
        return decode_bytes(packed, self.scheme.element), self._scales(scale_rows)

    def _element_bytes(self, rows: Rows) -> np.ndarray:
        row_bytes = self.shape[-1] * self.scheme.element.bits // 8
        region = replace(self.elements.region, count=math.prod(self.shape[:-1]), row_bytes=row_bytes)
        return region.read_transposed(rows, self.shape[-2]) if self.is_transposed else region.read(rows)

    def _scales(self, rows: Rows) -> torch.Tensor:
        *batch, down, across = _scale_shape(self.shape, self.scheme.block)
        item_bytes = DTYPES[self.scales.layout].itemsize
        region = replace(self.scales.region, count=math.prod(batch) * down, row_bytes=across * item_bytes)
        numbers = numbered(rows, region.count)
        if self.scheme.block == WHOLE:
            raw = self.scales.region.read(np.zeros_like(numbers))
        elif self.is_swizzled:
            raw = read_swizzled(self.scales.region, self.shape[-2], across, numbers)
        elif self.is_transposed:
            raw = region.read_transposed(numbers, down, item_bytes)
        else:
            raw = region.read(rows)
        if item_bytes > 1:
            return self.scales.to_values(raw).float()
        format = self.scheme.scale if self.scheme.scale.bits == 8 else FORMATS["e8m0"]
        return decode_bytes(torch.from_numpy(raw), format)


def scaled_weight(name: str, layout: Layout, parts: Parts, settings: Settings, swizzled: bool | None) -> ScaledWeight:
    """The weight that `parts` make in this layout, or a `ValueError` that says what does not fit."""
    elements = parts[layout.elements]
    scales = parts[layout.scales]
    scheme = SCHEMES[layout.encoding.scheme]
    scheme = replace(scheme, element=FP8_FORMATS.get(elements.layout, scheme.element))
    shape = _logical_shape(layout, elements, scheme.element.bits)
    schemes = [replace(scheme, block=block) for block in _blocks(layout, scheme, shape[-2], settings)]
    plain_shape = _scale_shape(shape, schemes[0].block)

    revealed = settings.get("is_swizzled_scales", [None])[0]
    may_swizzle = scheme.scale != FP32 and not layout.transposed and math.prod(shape) > 0
    is_swizzled = may_swizzle and bool(swizzled if revealed is None else revealed)
    fills_tiles = may_swizzle and scales.stored_bytes == _padded_size(shape, schemes[0].block)
    scheme = schemes[0] if is_swizzled and fills_tiles else _fitting_scheme(layout, schemes, shape, scales)
    if is_swizzled and not fills_tiles:
        raise ValueError(
            f"wrong scale shape: {scales.name} is {list(scales.shape)}, but swizzled scales are padded to "
            f"{list(tiled(*plain_shape[-2:]))}. Leave `swizzled` unset."
        )
    tensor_scales = _global_scales(layout, parts, math.prod(shape[:-2]))

    def read_as(is_swizzled: bool) -> ScaledWeight:
        return ScaledWeight(
            name,
            f"{layout.name}, swizzled" if is_swizzled else layout.name,
            shape,
            sum(stored.stored_bytes for stored in parts.values()),
            scheme,
            _Reader(elements, scales, shape, scheme, layout.transposed, is_swizzled),
            tensor_scales,
            is_fused=layout.is_fused,
            is_swizzled=is_swizzled,
            scale_dtype=scales.layout,
        )

    is_ambiguous = fills_tiles and revealed is None and scales.shape == plain_shape
    return replace(read_as(is_swizzled), in_other_order=read_as(not is_swizzled) if is_ambiguous else None)
