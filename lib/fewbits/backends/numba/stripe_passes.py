"""Passes in the order of memory: rotations, and quantizing by `kernels/stripes.py`."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from ...base.checks import MAX_ROTATION
from ...base.integers import ceil_div, round_up
from ...specs.schemes import Scheme
from ..reference.layout import Shape, sums_along_rows
from ..reference.tiles import Tiling
from .kernels import rotation, stripes
from .kernels.lanes import WIDTH
from .passes import LONGEST_SPAN, Pass, rotation_fields, rounding_fields, scale_fields

CACHED = 2**16  # values that are still in the cache when they are read again
SHORTEST_SPAN = 256


@lru_cache(maxsize=1024)
def rotation_pass(shape: Shape, turned: bool, size: int, sign_mode: int) -> Pass:
    """The last axis is a multiple of `size`, and only a matrix may be turned."""
    count = math.prod(shape)
    length = shape[0] if turned else 1
    span = size * length if turned else MAX_ROTATION
    fields = rotation_fields(size, sign_mode) | {"height": count // length, "length": length, "span": span}
    return Pass(rotation.run_share, fields, shape, turned, turned, tasks=ceil_div(count, span), needs_survey=False)


@dataclass
class StripePass(Pass):
    """Its notes are the tensor scale, and then the block scales in the order of memory."""

    counts: tuple[int, int, int]  # of matrices, of stripes in each, and of blocks in a stripe

    def new_notes(self) -> np.ndarray:
        return np.empty(1 + math.prod(self.counts), np.float32)

    def scales(self, notes: np.ndarray, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
        """The block scales and the tensor scale."""
        scales = notes[1:].reshape(self.counts)
        if scheme.block == (None, None):
            scales = scales[:, :1, :1]
        elif self.reads_turned:
            scales = scales.swapaxes(1, 2)
        return torch.from_numpy(scales.copy()), torch.tensor(notes[0], device="cpu")


def stripe_pass(shape: Shape, turned: bool, scheme: Scheme, mode: int, rescale: bool) -> StripePass | None:
    """All of a quantization, or None if the blocks do not suit this kernel."""
    if sums_along_rows(scheme, mode) or scheme.outer_block != (None, None):
        return None
    blocks = Tiling.over(shape, scheme.block)
    if turned:
        blocks = blocks.mT
    is_one_block = scheme.block == (None, None)
    rows = blocks.rows
    columns = blocks.columns
    if is_one_block:
        rows = WIDTH
        columns = min(round_up(blocks.length, WIDTH), LONGEST_SPAN)
    elif columns == blocks.length:
        columns = round_up(columns, WIDTH)
    if rows == 1 or columns > LONGEST_SPAN or (columns % WIDTH and WIDTH % columns):
        return None

    wanted = min(max(CACHED // rows, SHORTEST_SPAN), LONGEST_SPAN, blocks.length)
    span = round_up(wanted, max(columns, WIDTH))
    batch = math.prod(shape[:-2])
    down = ceil_div(blocks.height, rows)
    fields = scale_fields(scheme, mode) | rounding_fields(scheme.element, mode, rescale)
    fields |= {"batch": batch, "height": blocks.height, "length": blocks.length, "span": span}
    fields |= {"rows": rows, "columns": columns, "is_one_block": is_one_block}
    fields["x_ahead"] = span if span < blocks.length else rows * blocks.length
    # Draws are numbered along the tensor's own rows, however it lies.
    fields["draw_row"] = 1 if turned else blocks.length
    fields["draw_column"] = blocks.height if turned else 1
    return StripePass(
        stripes.run_share,
        fields,
        shape,
        reads_turned=turned,
        writes_turned=turned,
        tasks=batch * down * ceil_div(blocks.length, span),
        needs_survey=is_one_block or scheme.is_two_level,
        counts=(batch, down, ceil_div(blocks.length, columns)),
    )
