"""Scales as kernels store them: as values or bytes; transposed, padded, swizzled or packed in int32."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from ....backends.reference.tiles import Tiling
from ....base.integers import ceil_div, round_up
from ....ops.codes import decode_bytes
from ....ops.swizzling import BLACKWELL_TILE, SMALL_TILE, TILE_COLUMNS, TILE_ROWS, Tile, tiled, unswizzled
from ....specs.formats import FORMATS, FP32, Format, get_format
from ....specs.schemes import Block, Scheme
from .elements import bytes_of

E4M3 = FORMATS["e4m3"]
E8M0 = FORMATS["e8m0"]
MOST_PADDING = 256  # an axis is padded at most to a multiple of this
PLAIN = "plain"
TURNED = "transposed"
SWIZZLED = "swizzled"
SMALL_TILES = "in 8×4 tiles"


def _after_whole_tiles(sizes: Sequence[int]) -> list[int]:
    return list(accumulate((round_up(size, TILE_ROWS) for size in sizes[:-1]), initial=0))


def _after_spare_tiles(sizes: Sequence[int]) -> list[int]:
    offsets = accumulate(sizes[:-1], initial=0)
    return [(offset + (TILE_ROWS - 1) * group) // TILE_ROWS * TILE_ROWS for group, offset in enumerate(offsets)]


class Layout(NamedTuple):
    """One way to store a matrix of scales, which has a row for each row of blocks."""

    name: str
    needs: str = ""  # what must hold of the operand: see `_traits`
    padding: tuple[int, int] = (1, 1)  # the multiples that its rows and columns are brought to
    turned: bool = False
    shape: str = "matrix"  # of the buffer: that padded `matrix`, a `larger` one, a `vector`, or `any`
    tile: Tile | None = None
    group_starts: Callable[[Sequence[int]], list[int]] | None = None  # the row at which each group's tiles begin


# Where several fit, and nothing tells them apart, the first is taken.
LAYOUTS = (
    Layout(PLAIN),
    Layout(PLAIN, "words", (1, 4)),  # DeepGEMM's int32
    Layout(TURNED, "words", (1, 4), turned=True),
    Layout(SWIZZLED, "narrow rows groups", tile=BLACKWELL_TILE, group_starts=_after_whole_tiles),  # torch
    Layout(SWIZZLED, "narrow rows groups", tile=BLACKWELL_TILE, group_starts=_after_spare_tiles),  # FlashInfer
    Layout(SWIZZLED, "narrow rows", (128, 4), shape="any", tile=BLACKWELL_TILE),
    Layout(SMALL_TILES, "narrow rows", (8, 4), shape="any", tile=SMALL_TILE),  # FlashInfer
    Layout(PLAIN, "narrow", shape="vector"),
    Layout(PLAIN, "scheme", shape="vector"),
    Layout(TURNED, turned=True),
    Layout(SWIZZLED, "narrow rows kn", (128, 4), turned=True, tile=BLACKWELL_TILE),
    Layout(TURNED, "rows", (4, 1), turned=True),  # Transformer Engine
    Layout(TURNED, "squares", (1, 4), turned=True),  # torch
    Layout(PLAIN, "squares", (1, 4)),  # Transformer Engine
    Layout(PLAIN, "narrow rows", (128, 4), shape="any"),
    Layout(TURNED, "narrow rows kn", (128, 4), turned=True),
    Layout(PLAIN, "scheme", (MOST_PADDING, 4), shape="larger"),
)


@dataclass(frozen=True)
class Storage:
    """What is known of how one operand was stored."""

    what: str  # its name in messages
    element: Format
    block: int | None = None  # the length of its blocks, if not a usual one
    scheme: Scheme | None = None  # that it is said to follow
    transposed: bool = False  # it came as [K, rows], so its scales probably did too
    group_sizes: Sequence[int] | None = None  # of its rows, in a grouped GEMM


@dataclass(frozen=True)
class Scales:
    """One reading: float32 `values[..., down, across]` in `format`, one for each `block`."""

    values: torch.Tensor
    format: Format
    block: Block
    layout: str = PLAIN
    is_tidy: bool = True  # it leaves only zeros of the buffer unread
    is_doubtful: bool = False  # it turns a square matrix, just as a kernel with a common fault would


def are_powers_of_two(x: torch.Tensor) -> bool:
    return bool((torch.frexp(x.float()).mantissa == 0.5).all())


def _are_words(scales: torch.Tensor) -> bool:
    return scales.dtype in (torch.int32, torch.uint32) and scales.dim() > 0


def _are_codes(scales: torch.Tensor) -> bool:
    return scales.dtype.itemsize == 1 or _are_words(scales)


def _is_one_in_16(scales: torch.Tensor, count: int, rows: int, depth: int) -> bool:
    """Whether `count` scales for each matrix are NVFP4's. Its plain ones may be as many as MX's swizzled ones."""
    across = ceil_div(depth, 16)
    if (across > 1 and scales.shape[-1:] == (across,)) or count == math.prod(tiled(rows, across)):
        return True
    in_small_tiles = round_up(rows, math.prod(SMALL_TILE)) * round_up(across, TILE_COLUMNS)
    is_one_for_each_row = count == rows and not _are_codes(scales)
    is_mx = count == math.prod(tiled(rows, ceil_div(depth, 32))) and scales.shape[-2:] != (across, rows)
    return count in (rows * across, in_small_tiles) and not (is_mx or is_one_for_each_row)


def _format_of(scales: torch.Tensor, shape: Sequence[int], storage: Storage) -> Format:
    scheme = storage.scheme
    if scales.is_floating_point() and _are_codes(scales):
        return get_format(scales.dtype)
    if scheme and scheme.scale != FP32:
        return scheme.scale
    if scheme or _are_words(scales) or storage.element.bits >= 8:
        return E8M0 if _are_codes(scales) else FP32

    *leading, rows, depth = shape
    count = scales.numel() // math.prod(leading)
    if storage.element.bits == 4 and _is_one_in_16(scales, count, rows, depth):
        return E4M3
    # Any other scales of narrow floats are MX ones, unless they are values for whole rows.
    return FP32 if not _are_codes(scales) and (count in (1, rows) or storage.element.is_integer) else E8M0


def _usual_blocks(scales: torch.Tensor, format: Format, storage: Storage) -> list[Block]:
    """Those that the scales may stand for, the likeliest first."""
    if length := storage.block or (storage.scheme and storage.scheme.block[1]):
        lengths = [length]
    elif format == FP32:
        lengths = [128, 32] if are_powers_of_two(scales) else [128]
    else:
        lengths = [32, 128] if format == E8M0 else [16]
    whole_rows: list[Block] = [(1, None)] if format == FP32 else []
    return whole_rows + [(rows, length) for length in lengths for rows in (1, length)]


def _traits(scales: torch.Tensor, format: Format, block: Block, storage: Storage) -> set[str]:
    traits = {
        "narrow": format != FP32,
        "words": _are_words(scales),
        "rows": block[0] == 1 and block[1],
        "squares": block[0] == block[1],
        "groups": storage.group_sizes,
        "kn": storage.transposed,
        "scheme": storage.scheme and storage.scheme.block[1] == block[1],
    }
    return {trait for trait, holds in traits.items() if holds}


def _of_groups(buffer: torch.Tensor, starts: list[int], sizes: Sequence[int], across: int) -> torch.Tensor | None:
    """The rows of all groups, each of which has tiles of its own."""
    wide = round_up(across, TILE_COLUMNS)
    spans = [
        (start, start + round_up(size, TILE_ROWS), size) for start, size in zip(starts, sizes, strict=True) if size
    ]
    if buffer.numel() % wide or buffer.numel() < spans[-1][1] * wide:
        return None
    lines = buffer.reshape(-1, wide)
    return torch.cat([unswizzled(lines[start:stop], size, across)[:size, :across] for start, stop, size in spans])


def _placed(parts: torch.Tensor, layout: Layout, down: int, across: int, storage: Storage) -> torch.Tensor | None:
    """`[matrices, down, across]` from a 2D buffer for each matrix, or None if those are not of this layout."""
    if layout.group_starts and (sizes := storage.group_sizes):
        rows = _of_groups(parts, layout.group_starts(sizes), sizes, across)
        return None if rows is None else torch.nn.functional.pad(rows, (0, 0, 0, down - len(rows)))[None]

    count, height, width = parts.shape
    tall, wide = map(round_up, (down, across), layout.padding)
    fits = {
        "matrix": (height, width) == (tall, wide),
        "larger": down <= height <= tall and across <= width <= wide,
        "vector": (height, width) == (tall * wide, 1),
        "any": height * width == tall * wide,
    }
    if not fits[layout.shape]:
        return None
    if layout.tile:
        parts = unswizzled(parts, count * tall, wide, layout.tile)
    return (parts if layout.shape == "larger" else parts.reshape(count, tall, wide))[:, :down, :across]


def _parts(scales: torch.Tensor, count: int, turned: bool) -> torch.Tensor | None:
    """As `count` 2D buffers of values or bytes, if they divide so. A vector becomes a column."""
    shape = scales.shape
    if scales.numel() % count:
        return None
    lines = math.prod(shape[:-1])
    is_vector = len(shape) < 2 or lines % count or (lines == count > 1 and len(shape) == 2)
    parts = scales.reshape(count, -1, 1 if is_vector else shape[-1])
    if turned:
        parts = parts.mT
    return bytes_of(parts) if _are_codes(scales) else parts.float()


def _readings(
    scales: torch.Tensor, shape: Sequence[int], format: Format, block: Block, storage: Storage
) -> Iterator[Scales]:
    """In every layout that fits. The matrices of a stack may be laid out apart, or as one."""
    *leading, rows, depth = shape
    matrices = math.prod(leading)
    down, across = Tiling.over((rows, depth), block).counts
    traits = _traits(scales, format, block, storage)
    layouts = [layout for layout in LAYOUTS if set(layout.needs.split()) <= traits]
    if storage.transposed:
        layouts.sort(key=lambda layout: not layout.turned)

    for count in dict.fromkeys([matrices, 1]):
        buffers = {turned: _parts(scales, count, turned) for turned in (False, True)}
        height = down * matrices // count
        for layout in layouts:
            parts = buffers[layout.turned]
            found = None if parts is None else _placed(parts, layout, height, across, storage)
            if parts is None or found is None:
                continue
            is_tidy = found.numel() == parts.numel() or bool(found.count_nonzero() == parts.count_nonzero())
            is_square = parts.shape[1:] == (height, across) == (across, height) and across > 1
            is_doubtful = is_square and not layout.tile and layout.turned != storage.transposed
            values = decode_bytes(found, format) if _are_codes(scales) else found
            yield Scales(values.reshape(*leading, down, across), format, block, layout.name, is_tidy, is_doubtful)


def for_each_row(scales: torch.Tensor, shape: Sequence[int], storage: Storage) -> torch.Tensor | None:
    """One number for each group or matrix, repeated as `[..., rows, 1]`. None if there are not that many."""
    *leading, rows, _ = shape
    sizes = storage.group_sizes
    if sizes and scales.numel() == len(sizes) != rows:
        spread = scales.flatten().float().repeat_interleave(torch.tensor(sizes))
        return torch.nn.functional.pad(spread, (0, rows - len(spread)))[:, None]
    if leading and scales.numel() == math.prod(leading):
        return scales.float().reshape(*leading, 1, 1).expand(*leading, rows, 1)
    return None


def read_scales(scales: torch.Tensor, shape: Sequence[int], storage: Storage, blocks: Sequence[Block]) -> list[Scales]:
    """Every reading of the scales of `[..., rows, K]` in one of those blocks, if any, the likeliest first."""
    if not scales.numel():
        return []
    format = _format_of(scales, shape, storage)
    found = [each for block in blocks for each in _readings(scales, shape, format, block, storage)]
    if _are_words(scales):  # up to K = 128, one word holds the scales of either length
        return found
    # Padding could be taken for the scales of shorter blocks, so it is assumed only where nothing else fits.
    unpadded = [each.block for each in found if each.values.numel() == scales.numel()]
    return [each for each in found if each.block in (unpadded or [found[0].block])]


def read_unknown_scales(scales: torch.Tensor, shape: Sequence[int], storage: Storage) -> list[Scales]:
    """`read_scales` where the blocks too must be found from the shape; or an error that says what would fit."""
    *leading, rows, depth = shape
    is_fp32 = not _are_codes(scales) and not (storage.scheme and storage.scheme.scale != FP32)
    if is_fp32 and scales.numel() == 1:
        return [Scales(scales.float().reshape(1, 1).expand(*leading, 1, 1), FP32, (None, None))]
    spread = for_each_row(scales, shape, storage) if is_fp32 else None
    shared = [] if spread is None else [Scales(spread, FP32, (1, None))]
    if shared and leading:
        return shared

    format = _format_of(scales, shape, storage)
    blocks = _usual_blocks(scales, format, storage)
    if found := read_scales(scales, shape, storage, blocks) + shared:
        return found
    side = storage.what
    length = next(block[1] for block in blocks if block[1])
    fitting = [[*leading, *Tiling.over((rows, depth), block).counts] for block in blocks if block[1] in (None, length)]
    raise ValueError(
        f"{side}_scale is {list(scales.shape)}, but {side} as {list(shape)} takes one of {fitting}. "
        f"Lay scales out like {side}, or set `block` if theirs is not {length} long."
    )
