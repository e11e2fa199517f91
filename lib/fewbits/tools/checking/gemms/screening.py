"""Looking beyond the sample: for a fault in a few outputs, and for the groups or matrices that hold it."""

from typing import NamedTuple

import torch

from ....ops.products.operands import values_of
from ....specs.kernels import Kernel
from .problem import EXACT, Indices, Problem

CHECKING_PRODUCTS = 2**32  # that the closest kernel repeats
SCREENING_PRODUCTS = 2**37  # that an FP32 matmul repeats
BAND = 2**22  # outputs that are screened at a time
EVERYTHING = 2**96  # products
SUSPECTS = 4
UNCHECKED = -1
DIFFERENT = 1
EDGE = 0.9  # past this share of the output's largest value, a sound sum's error may carry it out of range

GROSS = 8  # times the worst error of the best group
BEYOND_CHANCE = 20  # mismatches that a group with none would have had, if it were like another
TELLING = 8  # mismatches, below which their share says little


class RowErrors(NamedTuple):
    """For each row of `d`, as `[batch, M]`: its worst error against an FP32 product, and that error's column.

    An error is what rounding the output cannot account for, over the usual size of such a product.
    """

    worst: torch.Tensor
    columns: torch.Tensor

    def suspects(self) -> torch.Tensor:
        """`[count, 3]`: the places in `d` of the worst outputs."""
        places = self.worst.flatten().topk(min(SUSPECTS, self.worst.numel())).indices
        matrices = places // self.worst.shape[1]
        rows = places % self.worst.shape[1]
        return torch.stack([matrices, rows, self.columns[matrices, rows]], 1)


class Strays(NamedTuple):
    """The places in `d`, as `[count, 3]`, of NaN and infinity where the exact product is finite and in range."""

    places: torch.Tensor
    at_the_edge: bool  # all are infinities that only just overflow


def widened(indices: Indices, outputs: torch.Tensor) -> Indices:
    """With the matrices, rows and columns of `outputs[count, 3]`."""
    matrices, rows, columns = (torch.cat(pair).unique() for pair in zip(indices, outputs.T, strict=True))
    return matrices, rows, columns


def _worst_in_rows(part: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    left = values_of(part.a)
    right = values_of(part.b)
    column_sizes = torch.linalg.vector_norm(right, dim=-1)[:, None] * part.depth**-0.5
    batch, height, width = part.d.shape
    step = max(1, BAND // (batch * width))
    found = []
    for top in range(0, height, step):
        band = slice(top, top + step)
        addend = 0 if part.c is None else part.c[:, band].float()
        product = part.rounded(left[:, band] @ right.mT + addend)
        d = part.d[:, band]
        size = torch.linalg.vector_norm(left[:, band], dim=-1, keepdim=True) * column_sizes
        errors = (d - product).abs_().sub_(product.abs() * part.output.epsilon).div_(size)
        agrees = (d == product) | (product.isnan() & d.isnan())
        found.append(errors.nan_to_num_(torch.inf).masked_fill_(agrees, 0).max(-1))
    return torch.cat([each.values for each in found], 1), torch.cat([each.indices for each in found], 1)


def row_errors(whole: Problem) -> RowErrors:
    errors = RowErrors(torch.zeros(whole.d.shape[:2]), torch.zeros(whole.d.shape[:2], dtype=torch.long))
    for indices in whole.cover(SCREENING_PRODUCTS):
        matrices, rows, columns = whole.at(indices)
        worst, places = _worst_in_rows(whole.take(indices))
        at = matrices[..., 0], rows[..., 0]
        errors.worst[at] = worst
        errors.columns[at] = columns[places]
    return errors


def is_at_the_edge(problem: Problem, exact: torch.Tensor) -> torch.Tensor:
    """Which outputs are an infinity that the exact product is close to, or past."""
    return problem.d.isinf() & (exact * problem.d.sign() > EDGE * problem.output.largest)


def strays_of(whole: Problem) -> Strays:
    """Every output is looked at, however many there are."""
    if whole.d.isfinite().all():
        return Strays(torch.zeros(0, 3, dtype=torch.long), True)
    found = torch.zeros(whole.d.shape, dtype=torch.bool)
    at_the_edge = True
    for matrices, rows, columns in whole.cover(EVERYTHING):
        special = ~whole.d[whole.at((matrices, rows, columns))].isfinite()
        if not special.any():
            continue
        indices = matrices[special.any((1, 2))], rows[special.any((0, 2))], columns[special.any((0, 1))]
        part = whole.take(indices)
        exact = part.run(EXACT)
        scaled = exact * (part.scale_result or 1)
        # An FP8 output saturates, so its rounding does not show what is out of range.
        in_range = part.rounded(exact).isfinite() if part.output.bits > 8 else scaled.abs() <= part.output.largest
        strays = ~part.d.isfinite() & in_range
        found[whole.at(indices)] = strays
        at_the_edge &= bool(is_at_the_edge(part, scaled)[strays].all())
    return Strays(found.nonzero(), at_the_edge)


def mismatches_of(whole: Problem, kernel: Kernel, sample: Indices) -> torch.Tensor:
    """For each output, whether it differs from the kernel's: 0, DIFFERENT or UNCHECKED."""
    found = torch.full(whole.d.shape, UNCHECKED, dtype=torch.int8)
    part = whole.take(sample)
    found[whole.at(sample)] = (~part.same(part.run(kernel))).to(torch.int8)
    if (found != UNCHECKED).all():
        return found
    is_slow = kernel.accumulator.method == "ieee"
    for indices in whole.cover(CHECKING_PRODUCTS // 8 if is_slow else CHECKING_PRODUCTS):
        part = whole.take(indices)
        found[whole.at(indices)] = (~part.same(part.compute(kernel))).to(torch.int8)
    return found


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
