"""Which elements a rounding allows, under the kernel's own scales."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ....backends.reference.rounding import exponent_of, power_of_two, round_to_grid
from ....specs.formats import FP32, Format
from ....specs.modes import NEAREST, Rounding
from .case import FP32_ROUNDING, Case

# Two approximate reciprocals of up to two roundings each, two products, and a tensor scale that was inverted.
SLACK = 8 * FP32_ROUNDING
PIECE = 2**18  # values judged at a time, to bound the memory

Rounder = Callable[[torch.Tensor, Format], torch.Tensor]


def spacing_at(sizes: torch.Tensor, element: Format) -> torch.Tensor:
    """The gap between the two elements on either side of each magnitude."""
    exponent = exponent_of(sizes).clamp(element.min_exponent, element.max_exponent)
    return power_of_two(exponent - element.fraction_bits)


def _in_steps(to_whole: Callable[[torch.Tensor], torch.Tensor]) -> Rounder:
    def rounder(sizes: torch.Tensor, element: Format) -> torch.Tensor:
        spacing = spacing_at(sizes, element)
        return to_whole(sizes / spacing) * spacing

    return rounder


def _to_even(sizes: torch.Tensor, element: Format) -> torch.Tensor:
    return round_to_grid(sizes, element, Rounding(NEAREST))


_down = _in_steps(torch.floor)
_up = _in_steps(torch.ceil)
_ties_up = _in_steps(lambda steps: (steps + 0.5).floor())
_ties_down = _in_steps(lambda steps: (steps - 0.5).ceil())

# For each rounding, what gives the smallest magnitude that it allows, and what gives the largest.
ROUNDERS: dict[str, tuple[Rounder, Rounder]] = {
    "nearest": (_to_even, _to_even),
    "stochastic": (_down, _up),
    "toward-zero": (_down, _down),
    "ties-away": (_ties_up, _ties_up),
    "ties-toward-zero": (_ties_down, _ties_down),
}


class Piece(NamedTuple):
    """Some whole rows, as float64 magnitudes that are already clipped to the elements' range."""

    exact: torch.Tensor  # |x| over its scales
    least: torch.Tensor  # the smallest that FP32 could make of that
    most: torch.Tensor
    found: torch.Tensor  # the kernel's element: negative if its sign is not x's
    negative: torch.Tensor
    judged: torch.Tensor  # False where the block or its scale is not finite, or the scale is zero
    unscaled: torch.Tensor  # True where a finite block has the scale zero


def _is_power_of_two(values: torch.Tensor) -> torch.Tensor:
    return torch.frexp(values).mantissa == 0.5


def _slack(case: Case) -> torch.Tensor:
    """For each block, the most by which the kernel's quotient may be off, as a share of it."""
    combined = case.combined
    tensor_scale = case.tensor_scale.double()
    subnormal = FP32.smallest / torch.minimum(combined, tensor_scale)  # a tiny scale has fewer bits
    slack = (SLACK + case.narrow_slack + subnormal).clamp(max=1)
    # Dividing by a power of two is exact in any order, so there a tie is a tie.
    is_exact = _is_power_of_two(case.scales) & _is_power_of_two(tensor_scale) & case.x_is_exact
    is_exact &= (tensor_scale >= FP32.smallest_normal) & (combined >= FP32.smallest_normal / 2)
    return slack.masked_fill(is_exact, 0)


def pieces(case: Case) -> Iterator[Piece]:
    """The whole tensor, in order."""
    tiling = case.tiling
    largest = case.scheme.element.largest
    # Two's complement has one more negative value, which a scheme may use if its scales reach past the largest.
    spare = case.scheme.element.is_integer and (case.static or (case.scheme.target or 0) > largest)
    combined = case.combined
    slack = _slack(case)
    judged = case.amax.isfinite() & combined.isfinite() & (combined > 0)
    unscaled = case.amax.isfinite() & (combined == 0)
    # A kernel may cap its multiplier at the largest float32, as Transformer Engine does.
    capped = combined.clamp(min=1 / FP32.largest)
    per_block = torch.stack([combined, capped / (1 - slack), combined / (1 + slack), judged, unscaled]).flatten(1, 2)

    x = case.x.flatten(0, 1)
    elements = case.elements.flatten(0, 1)
    for rows in torch.arange(len(x)).split(max(1, PIECE // tiling.length)):
        block_rows = rows // tiling.height * tiling.counts[0] + rows % tiling.height // tiling.rows
        spread = replace(tiling, height=len(rows), rows=1).spread(per_block[:, block_rows])
        negative = x[rows] < 0
        exact, least, most = (x[rows].abs() / spread[:3]).nan_to_num(0).clamp(min=0)
        most = torch.minimum(most, largest + spare * negative.double())
        found = torch.where(negative, -elements[rows], elements[rows]).double()
        yield Piece(
            exact.clamp(max=largest), least.clamp(max=largest), most, found, negative, spread[3] > 0, spread[4] > 0
        )


def allowed(piece: Piece, case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    """The smallest and the largest magnitude that each element may have."""
    lower, upper = ROUNDERS[case.rounding]
    return lower(piece.least, case.scheme.element), upper(piece.most, case.scheme.element)


def _wrong(piece: Piece, case: Case) -> torch.Tensor:
    low, high = allowed(piece, case)
    fits = (low <= piece.found) & (piece.found <= high) & (_down(piece.found, case.scheme.element) == piece.found)
    return (piece.judged & ~fits) | (piece.unscaled & ~piece.found.isfinite())


def wrong_elements(case: Case) -> torch.Tensor:
    """True for each element that no order of operations could give."""
    return torch.cat([_wrong(piece, case) for piece in pieces(case)]).view(case.x.shape)


def elements_fit(case: Case) -> bool:
    """Whether none is wrong. It stops at the first that is."""
    return not any(_wrong(piece, case).any() for piece in pieces(case))


def count_ties(case: Case) -> tuple[int, int]:
    """How many values are exactly between two elements in any order of operations, and how many only nearly."""
    element = case.scheme.element
    exact = near = 0
    for piece in pieces(case):
        is_tie = piece.judged & (_ties_down(piece.least, element) != _ties_up(piece.most, element))
        exact += int((is_tie & (piece.least == piece.most)).sum())
        near += int((is_tie & (piece.least != piece.most)).sum())
    return exact, near
