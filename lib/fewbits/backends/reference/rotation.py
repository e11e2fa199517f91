"""Hadamard butterflies over float32 groups of `size` values."""

import math

import torch

from ...specs.modes import STOCHASTIC, Rounding
from .layout import is_turned, laid_out
from .rounding import one_nan, uniform_draws


def with_signs(x: torch.Tensor, size: int, signs: Rounding) -> torch.Tensor:
    """Times random signs, the same in every group, if `signs` is stochastic."""
    negative = (uniform_draws(torch.Size([size]), signs, x.device) < 0.5) & (signs.mode == STOCHASTIC)
    return (x.unflatten(-1, (x.shape[-1] // size, size)) * torch.where(negative, -1, 1)).flatten(-2)


def hadamard(x: torch.Tensor, size: int, signs: Rounding) -> torch.Tensor:
    """Rotate groups along the last axis, which is a multiple of `size`. A turned matrix stays turned."""
    groups = with_signs(x, size, signs).reshape(-1, size)
    rotated = _butterflies(groups, size)
    if not math.isfinite(rotated.sum()):  # a sum may overflow although the result fits, so it is taken further down
        with_headroom = _butterflies(groups / (2 * size), size) * (2 * size)
        rotated = one_nan(torch.where(rotated.isfinite(), rotated, with_headroom))
    return laid_out(rotated.view(x.shape), x.dim() == 2 and is_turned(x))


def _butterflies(groups: torch.Tensor, size: int) -> torch.Tensor:
    """Each row times Sylvester's matrix, and then times 1/√size."""
    for stage in range(size.bit_length() - 1):
        first, second = groups.view(len(groups), size >> (stage + 1), 2, 1 << stage).unbind(2)
        groups = torch.stack([first + second, first - second], 2).flatten(1)
    return groups * size**-0.5
