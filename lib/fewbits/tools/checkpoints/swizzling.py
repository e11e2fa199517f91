"""Swizzled block scales in a checkpoint, which most headers do not reveal."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch

from ...files.stored import Region, StoredTensor
from ...ops.swizzling import TILE_COLUMNS, TILE_ROWS, fits_better, tiled
from .entries import ScaledWeight

SAMPLED_WEIGHTS = 16  # of a checkpoint
SAMPLED_VALUES = 2**17  # of each weight


def read_swizzled(region: Region, height: int, across: int, rows: np.ndarray) -> np.ndarray:
    """Rows of `across` scales, from matrices of `height` rows that are each padded and swizzled."""
    tall, wide = tiled(height, across)
    tiles = region.mapped().reshape(-1, tall // TILE_ROWS, wide // TILE_COLUMNS, 32, 4, TILE_COLUMNS)
    matrix, row = np.divmod(rows, height)
    found = tiles[matrix, row // TILE_ROWS, :, row % 32, row % TILE_ROWS // 32]
    return np.array(found).reshape(len(rows), wide)[:, :across]


def fits_its_order(entry: ScaledWeight) -> bool | None:
    """Whether the scales fit their blocks as they are read, or in the other order. None if the values do not say."""
    if entry.in_other_order is None:
        return True
    rows = slice(max(1, SAMPLED_VALUES // entry.shape[-1] // TILE_ROWS) * TILE_ROWS)
    elements, own = entry.read_parts(rows, rows)
    _, other = entry.in_other_order.read_parts(slice(0), rows)
    if torch.equal(own.nan_to_num(), other.nan_to_num()):
        return True
    return fits_better(own, other, elements, entry.scheme.block[1] or 1)


def unswizzled_by_values(entries: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Those weights, read again, whose values show swizzled scales. Warns of that, and of values that do not tell."""
    doubtful = [entry for entry in entries.values() if isinstance(entry, ScaledWeight) and entry.in_other_order]
    verdicts = [fits_its_order(entry) for entry in doubtful[:: len(doubtful) // SAMPLED_WEIGHTS + 1]]
    if False in verdicts:
        fits = [fits_its_order(entry) for entry in doubtful]
        most_fit = fits.count(True) >= fits.count(False)  # a weight whose values do not tell goes with most others
        swizzled = [entry for entry, fit in zip(doubtful, fits, strict=True) if not (most_fit if fit is None else fit)]
        warnings.warn(
            f"The scales of {len(swizzled)} weights, first {swizzled[0].name}, fit their elements only if unswizzled, "
            "and are read that way. The header does not say so, and a loader that expects plain scales will misread "
            "them. Set `swizzled` to decide for yourself.",
            stacklevel=4,
        )
        return {entry.name: entry.reordered() for entry in swizzled}
    if verdicts and True not in verdicts:
        warnings.warn(
            f"Neither the header nor the values say whether the scales of {len(doubtful)} weights, first "
            f"{doubtful[0].name}, are swizzled. They are read as plain. Set `swizzled` to say which they are.",
            stacklevel=4,
        )
    return {}
