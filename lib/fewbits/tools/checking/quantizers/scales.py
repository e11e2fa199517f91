"""Which scales a rule allows. A rule never lowers the scale as amax grows, so nudging amax gives the two ends."""

from dataclasses import replace

import torch

from ....backends.reference.rounding import exponent_of, power_of_two, round_to_grid
from ....ops.cast import cast
from ....ops.quantize import quantize
from ....specs.formats import FP32
from ....specs.modes import NEAREST, Rounding
from ....specs.schemes import ScaleRule
from .case import FP32_ROUNDING, Case

# Up to seven roundings in the kernel, approximate reciprocals included, and those of our own order.
SLACK = 12 * FP32_ROUNDING

# Rules for E8M0 scales that `quantize` lacks: `floor`, but a step higher once amax's significand reaches this.
LIBRARY_RULES = {"torchao-ceil": 1 + FP32.epsilon, "compressed-tensors": 1.75}


def _nudges(case: Case) -> tuple[float, float]:
    """How far below and above amax, as a share of it, another order of operations could act."""
    rule = case.scheme.scale_rule
    slack = SLACK + case.narrow_slack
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
    """The least and the most that each scale may be, for each candidate that the rule tries."""
    rule = case.scheme.scale_rule
    candidates = [rule]
    if rule and case.scheme.tries_several_scales:
        candidates = [replace(rule, factors=(factor,), absolute_error=None) for factor in rule.factors]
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

    misses = (x - values).abs() + (SLACK + case.narrow_slack) * x.abs()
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
