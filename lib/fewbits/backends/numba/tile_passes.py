"""Passes by `kernels/tiles.py`, which copies 16 rows at a time into a tile and works along those rows."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ...base.integers import ceil_div, round_up
from ...specs.formats import FP32, Format
from ...specs.modes import EDEN_GROUP, MS_EDEN, NEAREST
from ...specs.schemes import Scheme
from ..reference.layout import Shape, padded_shape, stays_turned, sums_along_rows
from ..reference.tiles import Tiling
from .kernels import tiles
from .kernels.blocks import NOTE, OUTER, OWN
from .kernels.lanes import WIDTH
from .passes import LONGEST_SPAN, Fields, Pass, rotation_fields, rounding_fields, scale_fields

SPAN = 128  # of a tile, where the blocks allow
TURNED_SPAN = 16  # a transposed tensor is read as that many streams
MOST_BLOCKS = 256  # along a tile, whose notes live on the stack


@dataclass
class TilePass(Pass):
    """Its notes, which `kernels/blocks.py` describes, are `[matrices, stripes of 16 rows, blocks, NOTE]`."""

    flipped: bool  # the kernel's rows are the tensor's columns
    counts: tuple[int, int, int]  # of the kernel's matrices, of rows in each, and of blocks in a row

    def new_notes(self) -> np.ndarray:
        batch, height, across = self.counts
        return np.empty(batch * ceil_div(height, WIDTH) * across * NOTE, np.float32)

    def _vectors(self, notes: np.ndarray, place: int) -> np.ndarray:
        """A view of the vector at `place` in every note, as `[matrices, stripes, 16 rows, blocks]`."""
        batch, _, across = self.counts
        return notes.reshape(batch, -1, across, NOTE)[..., place : place + WIDTH].swapaxes(2, 3)

    def noted(self, notes: np.ndarray, place: int, row_step: int = 1, block_step: int = 1) -> torch.Tensor:
        """What the notes hold at `place`, for the kernel's rows and blocks in these steps, along the tensor's axes."""
        batch, height, across = self.counts
        values = self._vectors(notes, place).reshape(batch, -1, across)[:, :height:row_step, ::block_step]
        return torch.from_numpy((values.swapaxes(1, 2) if self.flipped else values).copy())

    def notes_of(self, scales: torch.Tensor, rows: int) -> np.ndarray:
        """New notes that tell the kernel to round under `scales`, for blocks that are `rows` of its rows high."""
        notes = self.new_notes()
        vectors = self._vectors(notes, 0)
        block_of_row = np.arange(vectors.shape[1] * WIDTH).reshape(-1, WIDTH) // rows
        by_block = (scales.mT if self.flipped else scales).numpy()
        vectors[...] = by_block.take(block_of_row, axis=1, mode="clip")  # the last stripe may overhang
        return notes

    def scales(self, notes: np.ndarray, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
        """The block scales and the outer ones."""
        rows = int(self.fields["rows"])
        scales = self.noted(notes, OWN, rows).view(-1, *Tiling.over(self.shape, scheme.block).counts)
        if scheme.outer_block == (None, None):
            return scales, torch.tensor(notes[OUTER], device="cpu")
        outer = self.noted(notes, OUTER, rows, int(self.fields["blocks_per_outer"]))
        return scales, outer.view(-1, *Tiling.over(self.shape, scheme.outer_block).counts)


class _Matrices(NamedTuple):
    """A tensor as the kernel walks it. Its rows hold `stored` values, and a rotation pads them to `length`."""

    batch: int
    height: int
    stored: int
    length: int

    @classmethod
    def of(cls, shape: Shape, rotation: int = 0) -> "_Matrices":
        height, stored = (1, 1, *shape)[-2:]
        return cls(math.prod(shape[:-2]), height, stored, round_up(stored, rotation or 1))

    def recut(self, unit: int) -> "_Matrices":
        """The same memory as rows of one tile's span, so that a tile is one stretch of it. Rows hold whole units."""
        if self.stored != self.length or self.length % unit:
            return self
        size = self.batch * self.height * self.length
        length = unit * math.gcd(size // unit, max(1, SPAN // unit))
        return _Matrices(1, size // length, length, length)


def _prefetch_fields(name: str, row: int, column: int, span: int, goes_down: bool) -> Fields:
    """Where the cache lines of a coming tile lie, in a tensor with these strides."""
    if (row, column) == (span, 1):  # one stretch of memory is fetched in order, which is twice as fast
        near = WIDTH
        far = WIDTH**2
    else:
        near = row * column  # one of the two is 1
        far = WIDTH * column
    ahead = WIDTH * max(row, 2) if goes_down else span * column
    return {f"{name}_near": near, f"{name}_far": far, f"{name}_ahead": ahead}


def _walk_fields(matrices: _Matrices, reads_turned: bool, writes_turned: bool, flipped: bool, unit: int) -> Fields:
    """The sizes and strides by which the kernel finds its tiles, which start at multiples of `unit`."""
    batch, height, stored, length = matrices
    strides = {
        "x": (1, height) if reads_turned else (stored, 1),
        "out": (1, height) if writes_turned else (length, 1),
        "draw": (length, 1),
    }
    if flipped:  # never with a rotation, so nothing is padded
        strides = {name: (column, row) for name, (row, column) in strides.items()}
        height, length = length, height
        stored = length
    lanes_adjoin = strides["x"][0] == 1
    span = min(length, round_up(TURNED_SPAN if lanes_adjoin else SPAN, math.lcm(unit, WIDTH)))

    fields: Fields = {"batch": batch, "height": height, "length": length, "x_length": stored, "span": span}
    for name, (row, column) in strides.items():
        fields |= {f"{name}_row": row, f"{name}_column": column}
    goes_down = span == length or (lanes_adjoin and batch == 1)
    for name in ("x", "out"):
        fields |= _prefetch_fields(name, *strides[name], span, goes_down)
    return fields


def _tile_pass(
    fields: Fields, shape: Shape, reads_turned: bool, writes_turned: bool, flipped: bool, needs_survey: bool
) -> TilePass:
    batch, height, length, columns = (int(fields[name]) for name in ("batch", "height", "length", "columns"))
    tasks = batch * ceil_div(height, WIDTH)
    counts = batch, height, ceil_div(length, columns)
    return TilePass(tiles.run_share, fields, shape, reads_turned, writes_turned, tasks, needs_survey, flipped, counts)


@lru_cache(maxsize=1024)
def partial_pass(
    shape: Shape,
    turned: bool,
    rows: int,
    columns: int,
    element: Format = FP32,
    mode: int = NEAREST,
    rescale: bool = False,
) -> TilePass:
    """Measuring or rounding alone, for blocks of any shape. Each line along a block's longer side has its own note."""
    flipped = rows > columns
    fields = _walk_fields(_Matrices.of(shape), turned, turned, flipped, unit=1)
    fields |= rounding_fields(element, mode, rescale) | {"columns": max(rows, columns)}
    return _tile_pass(fields, shape, turned, turned, flipped, needs_survey=False)


def tile_pass(
    shape: Shape, turned: bool, scheme: Scheme, mode: int, rescale: bool, rotation: int, sign_mode: int
) -> TilePass | None:
    """All of a quantization, or None if a block or an outer block does not fit in a tile."""
    result = padded_shape(shape, rotation)
    has_sums = sums_along_rows(scheme, mode)
    has_outer = scheme.outer_block != (None, None)
    block = Tiling.over(result, scheme.block)
    outer = Tiling.over(result, scheme.outer_block)
    flipped = block.rows > block.columns and not (rotation or has_sums)
    if flipped:
        block = block.mT
        outer = outer.mT
    # A tile fills a short matrix up with rows of zeros, so a block as high as the matrix may take those too.
    rows = WIDTH if 1 < block.rows == block.height < WIDTH else block.rows
    if WIDTH % rows or scheme.block == (None, None):
        return None
    if (has_sums and rows > 1) or (has_outer and outer.rows != block.rows):
        return None

    fields = scale_fields(scheme, mode) | rounding_fields(scheme.element, mode, rescale)
    fields |= rotation_fields(rotation, sign_mode) | {"rows": rows, "columns": block.columns}
    unit = math.lcm(block.columns, rotation or 1)  # no tile may end inside a block, a rotation or a group of either
    if mode == MS_EDEN:
        unit = math.lcm(unit, EDEN_GROUP)
    if has_outer:
        unit = math.lcm(unit, outer.columns)
        fields["blocks_per_outer"] = ceil_div(outer.columns, block.columns)

    matrices = _Matrices.of(shape, rotation)
    if rows == 1 and not (turned or flipped):
        matrices = matrices.recut(unit)
    writes_turned = turned and stays_turned(shape, scheme, mode, rotation)
    fields |= _walk_fields(matrices, turned, writes_turned, flipped, unit)
    if fields["span"] > min(LONGEST_SPAN, MOST_BLOCKS * block.columns):
        return None
    needs_survey = scheme.is_two_level and not has_outer
    return _tile_pass(fields, result, turned, writes_turned, flipped, needs_survey)
