"""Block scales in the order that Blackwell's tensor cores load them."""

import math
from collections.abc import Sequence

import torch

from ..base.checks import padded
from ..base.integers import ceil_div, round_up

TILE_ROWS = 128
TILE_COLUMNS = 4
Tile = tuple[int, int]  # the rows in a band, and the bands, whose rows are interleaved
BLACKWELL_TILE = (32, 4)
SMALL_TILE = (8, 1)  # FlashInfer's 8×4
DECISIVE = 5  # standard deviations of chance


def tiled(height: int, across: int) -> tuple[int, int]:
    """The shape to which a matrix of scales is padded."""
    return round_up(height, TILE_ROWS), round_up(across, TILE_COLUMNS)


def in_whole_tiles(scales: torch.Tensor) -> torch.Tensor:
    """Matrices of scales `[..., height, across]`, padded with zeros to the shape `tiled`."""
    height, across = scales.shape[-2:]
    tall, wide = tiled(height, across)
    return torch.nn.functional.pad(scales, (0, wide - across, 0, tall - height))


def swizzled(scales: torch.Tensor) -> torch.Tensor:
    """Plain matrices `[..., height, across]`, as padded and swizzled buffers of the shape `tiled`."""
    whole = in_whole_tiles(scales)
    tiles = whole.reshape(-1, 4, 32, whole.shape[-1] // TILE_COLUMNS, TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(whole.shape)


def unswizzled(scales: torch.Tensor, height: int, across: int, tile: Tile = BLACKWELL_TILE) -> torch.Tensor:
    """A padded and swizzled buffer of any shape, as a plain matrix that is still padded."""
    wide = round_up(across, TILE_COLUMNS)
    tiles = scales.reshape(ceil_div(height, math.prod(tile)), wide // TILE_COLUMNS, *tile, TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(-1, wide)


def _residuals(sizes: torch.Tensor) -> torch.Tensor:
    """Logarithms, less their rows' and columns' means. Empty blocks count for nothing."""
    logs = sizes.log().nan_to_num(math.nan, math.nan, math.nan)
    logs -= logs.nanmean(1, keepdim=True)
    return (logs - logs.nanmean(0, keepdim=True)).nan_to_num().flatten()


def links(candidates: Sequence[torch.Tensor], elements: torch.Tensor, length: int) -> list[float]:
    """How well each matrix of scales belongs to these blocks of elements, in standard deviations of chance.

    A block with one large value has both a large scale and small elements. Scales in the wrong order lose that link.
    """
    means = padded(elements.abs(), length).unflatten(1, (-1, length)).mean(2)
    fullness = _residuals(means)
    correlations = (torch.cosine_similarity(fullness, _residuals(scales * (means > 0)), 0) for scales in candidates)
    return [abs(each.item()) * len(fullness) ** 0.5 for each in correlations]


def fits_better(own: torch.Tensor, other: torch.Tensor, elements: torch.Tensor, length: int) -> bool | None:
    """Whether the scales `own` belong to these blocks of elements, or the `other`. None if the values do not say."""
    own_link, other_link = links([own, other], elements, length)
    if max(own_link, other_link) < max(DECISIVE, 2 * min(own_link, other_link)):
        return None
    return own_link > other_link
