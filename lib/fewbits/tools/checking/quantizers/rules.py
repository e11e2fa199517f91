"""One call of a quantizer, and the scales and elements that its rules allow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from ....backends.reference.rounding import exponent_of, power_of_two, round_to_grid
from ....backends.reference.tiles import Tiling
from ....ops.cast import cast
from ....ops.quantize import quantize
from ....specs.formats import FP32, Format
from ....specs.modes import NEAREST, Rounding
from ....specs.schemes import ScaleRule, Scheme
from ..stored.scales import PLAIN

FP32_ROUNDING = 2.0**-24  # the most that one operation changes its result, as a share of it
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Up to seven roundings in the kernel, approximate reciprocals included, and those of our own order.
SCALE_SLACK = 12 * FP32_ROUNDING

# Rules for E8M0 scales that `quantize` lacks: `floor`, but a step higher once amax's significand reaches this.
LIBRARY_RULES = {"torchao-ceil": 1 + FP32.epsilon, "compressed-tensors": 1.75}

# Two approximate reciprocals of up to two roundings each, two products, and a tensor scale that was inverted.
QUOTIENT_SLACK = 8 * FP32_ROUNDING
PIECE = 2**18  # values judged at a time, to bound the memory

Rounder = Callable[[torch.Tensor, Format], torch.Tensor]


@dataclass(frozen=True, eq=False)
class Case:
    """To try out a cause, `replace` a field and judge again."""

    x: torch.Tensor  # [matrices, M, K]
    elements: torch.Tensor  # like x
    amax: torch.Tensor  # [matrices, down, across]; not finite where the block holds NaN or infinity
    scales: torch.Tensor  # like amax
    tensor_scale: torch.Tensor  # like amax; ones where the scheme has none
    scheme: Scheme
    rounding: str
    precision: Format = FP32  # of the kernel's arithmetic
    min_scale: float = 0.0
    steps_up_from: float | None = None  # for a library's own rule: see `LIBRARY_RULES`
    static: bool = False  # the scales were given to the kernel, so no rule holds them
    static_tensor_scale: bool = False  # likewise
    layout: str = PLAIN  # in which the scales were read
    encoding: str = ""  # of the elements, if not the usual one
    uneven: torch.Tensor | None = None  # like amax: blocks whose scale is stored for each row, and differs between them

    @property
    def tiling(self) -> Tiling:
        return Tiling.over(self.x.shape, self.scheme.block)

    @property
    def combined(self) -> torch.Tensor:
        """Each block's scale times the tensor scale, exactly."""
        return self.scales.double() * self.tensor_scale.double()

    @property
    def narrow_slack(self) -> float:
        """What a narrower arithmetic adds to FP32's error: it rounds a reciprocal, a product and perhaps x."""
        if self.precision == FP32:
            return 0.0
        roundings = 2 if self.x_is_exact else 3
        return roundings * self.precision.epsilon / 2

    @cached_property
    def x_is_exact(self) -> bool:
        """Whether the kernel's arithmetic holds the input without rounding it."""
        if self.precision == FP32:
            return True
        narrowed = self.x.to(PRECISIONS[self.precision.name])
        return bool(((narrowed == self.x) | self.x.isnan()).all())


def _nudges(case: Case) -> tuple[float, float]:
    """How far below and above amax, as a share of it, another order of operations could act."""
    rule = case.scheme.scale_rule
    slack = SCALE_SLACK + case.narrow_slack
    gives_powers = rule is not None and not case.scheme.is_two_level
    if not gives_powers or not case.x_is_exact:
        return slack, slack
    # A quotient just over a power of two may round down to it. None at or under it can round past it.
    return (slack, 0.0) if rule and rule.round_up else (0.0, 0.0)


def _by_rule(case: Case, rule: ScaleRule | None, nudge: float) -> torch.Tensor:
    """The scales that `quantize` gives, if each amax is first multiplied by `nudge`."""
    scheme = replace(case.scheme, block=(1, 1), outer_block=(None, None), scale_rule=rule)
    amax = (case.amax.double() * nudge / case.tensor_scale).nan_to_num(0, FP32.largest, 0)
    if case.steps_up_from is not None:
        power = power_of_two(exponent_of(amax))
        amax = torch.where(amax >= case.steps_up_from * power, 2 * power, amax)
    amax = amax.clamp(0, FP32.largest).float()
    return quantize(amax, scheme, tensor_scale=1.0 if scheme.is_two_level else None, backend="torch").scales


def allowed_ranges(case: Case) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The least and the most that each scale may be, for each candidate that the rule tries.

    A rule never lowers the scale as amax grows, so nudging amax gives the two ends.
    """
    rule = case.scheme.scale_rule
    candidates = [rule]
    if rule and case.scheme.tries_several_scales:
        candidates = [replace(rule, factors=(factor,), absolute_error=False) for factor in rule.factors]
    down, up = _nudges(case)
    return [(_by_rule(case, each, 1 - down), _by_rule(case, each, 1 + up)) for each in candidates]


def _errors(case: Case, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's error under these scales, and how far FP32 could misjudge it."""
    element = case.scheme.element
    tiling = case.tiling
    x = case.x.double()
    combined = tiling.spread(scales.double() * case.tensor_scale)
    scaled = (x / combined).nan_to_num(0).clamp(-element.largest, element.largest)
    values = round_to_grid(scaled, element, Rounding(NEAREST)) * combined
    power = 1 if case.scheme.scale_rule and case.scheme.scale_rule.absolute_error else 2
    error = tiling.dots(x, values, power)

    misses = (x - values).abs() + (SCALE_SLACK + case.narrow_slack) * x.abs()
    largest = tiling.dots(misses, torch.zeros_like(x), power)
    summing = tiling.rows * tiling.columns * FP32_ROUNDING + case.narrow_slack
    return error, largest * (1 + summing) - error


def _is_beaten(case: Case, ranges: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """Where one of the rule's candidates has clearly less error than the kernel's scale."""
    own, own_doubt = _errors(case, case.scales)
    beaten = torch.zeros_like(own, dtype=torch.bool)
    for ends in ranges:
        at_low, at_high = (torch.add(*_errors(case, end)) for end in ends)
        beaten |= torch.maximum(at_low, at_high) < own - own_doubt
    return beaten


def off_grid(case: Case) -> torch.Tensor:
    """Scales that are numbers, but not values of the scheme's scale format."""
    return (case.scales > 0) & (cast(case.scales, case.scheme.scale, backend="torch") != case.scales)


def wrong_scales(case: Case) -> torch.Tensor:
    """True for each block whose scale breaks the rule. Blocks that hold NaN or infinity are not judged."""
    is_valid = case.scales.isfinite() & (case.scales >= 0) & ~off_grid(case)
    if case.static:
        return case.amax.isfinite() & ~is_valid
    ranges = allowed_ranges(case)
    follows = torch.zeros_like(is_valid)
    for low, high in ranges:
        follows |= (case.scales >= low.clamp(min=case.min_scale)) & (case.scales <= high.clamp(min=case.min_scale))
    if len(ranges) > 1:
        follows &= ~_is_beaten(case, ranges)
    # Where the rule leaves only zeros, no scale can do worse, and libraries differ in what they put there.
    is_free = (case.amax == 0) | (torch.stack([low for low, _ in ranges]).amax(0) == 0)
    return case.amax.isfinite() & ~(is_valid & (follows | is_free))


def tensor_scale_ratio(case: Case) -> float | None:
    """The tensor scale over what x's amax gives, where that is furthest from 1. None if FP32 explains them all."""
    scheme = case.scheme
    if not (scheme.is_two_level and case.amax.isfinite().all() and case.amax.any()):
        return None
    own = scheme.blocks_per_outer
    misses = []
    for outer_block in [own, (case.amax.shape[1], None)] if own == (None, None) else [own]:  # or one for each matrix
        outer = Tiling.over(case.amax.shape, outer_block)
        by_block = replace(scheme, block=(1, 1), outer_block=outer_block)
        usual = quantize(case.amax, by_block, backend="torch").tensor_scale
        usual = outer.spread(usual) if usual.dim() else usual
        ratios = (case.tensor_scale.double() / usual).where(case.amax > 0, 1)
        if ((ratios - 1).abs() <= SCALE_SLACK + case.narrow_slack + FP32.smallest / usual).all():
            return None
        misses.append(float(ratios.flatten()[ratios.log().abs().argmax()]))
    return misses[0]


def clipped_blocks(case: Case) -> int:
    """How many are too large for any block scale under their tensor scale."""
    reach = case.scheme.element.largest * case.scheme.scale.largest * case.tensor_scale
    return int((case.amax.isfinite() & (case.amax > reach * (1 + SCALE_SLACK))).sum())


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
    slack = (QUOTIENT_SLACK + case.narrow_slack + subnormal).clamp(max=1)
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
