"""Which groups of a grouped GEMM, or which matrices of a batch, are at fault."""

from typing import NamedTuple

import torch

from .problem import Problem
from .screening import DIFFERENT, RowErrors

GROSS = 8  # times the worst error of the best group
BEYOND_CHANCE = 20  # mismatches that a group with none would have had, if it were like another
TELLING = 8  # mismatches, below which their share says little


class Blame(NamedTuple):
    groups: tuple[int, ...]
    stand_out: bool  # they differ from a kernel that has all the bits of another group, and not by chance


def blame(whole: Problem, mismatches: torch.Tensor, errors: RowErrors) -> Blame:
    """The groups that stand out by their bits or by the size of their errors; if none does, all that differ."""
    owners = whole.owners.flatten()
    count = int(owners.max()) + 1

    def by_group(rows: torch.Tensor, how: str = "sum") -> torch.Tensor:
        return torch.zeros(count, dtype=torch.float64).scatter_reduce(0, owners, rows.flatten().double(), how)

    different = by_group((mismatches == DIFFERENT).sum(-1))
    # Any kernel reproduces the zeros of a padded row, so they are no evidence.
    same = by_group(((mismatches == 0) & (whole.d != 0)).sum(-1))
    differs = different > 0
    largest_clean = same.where(~differs, 0).max()
    by_bits = differs & (different / (different + same) * largest_clean >= BEYOND_CHANCE)

    worst = by_group(errors.worst, "amax").clamp(min=whole.output.epsilon)
    best = worst.where(differs | (same > 0), torch.inf).min()
    by_size = differs & (worst > GROSS * best)

    chosen = by_bits | by_size
    groups = (chosen if chosen.any() else differs).nonzero().flatten()
    return Blame(tuple(groups.tolist()), bool((by_bits & (different >= TELLING)).any()))
