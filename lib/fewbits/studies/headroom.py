"""How large FP8 operands may be before an FP16 sum of their products can overflow."""

import math

import torch

from ..ops.quantize import quantize
from ..specs.formats import FORMATS

SHORTEST_STEP = 16  # products between roundings, on any FP8 tensor core
MOST_GROWTH = 2.0  # a step's rounding never adds more than the step does
_FP16 = FORMATS["fp16"]
_E4M3 = FORMATS["e4m3"]


def worst_case_target(products: int) -> float:
    """The largest E4M3 value t such that no FP16 sum of `products` products of at most t² can overflow."""
    steps = min(math.ceil(products / SHORTEST_STEP), 2048)  # each may round up by half a unit in the last place
    growth = min(MOST_GROWTH, (1 + _FP16.epsilon / 2) ** steps)
    bound = math.sqrt(_FP16.largest / (products * growth))
    spacing = 2.0 ** max(math.floor(math.log2(bound)), _E4M3.min_exponent) * _E4M3.epsilon
    return math.floor(bound / spacing) * spacing


def halving_within(target: float) -> float:
    """448, halved until it is at most `target`. Halving changes no rounding but underflow."""
    return _E4M3.largest / 2 ** max(0, math.ceil(math.log2(_E4M3.largest / target)))


def fitting_target(a: torch.Tensor, b: torch.Tensor) -> float:
    """448, halved until no FP16 sum of these `[rows, K]` operands, with a scale to a row, can overflow.

    Their sums of |products| then fill half of FP16 at most, since rounding may double one. It holds for them alone.
    """
    left, right = (quantize(x, "fp8-row", target=_E4M3.largest).elements.abs() for x in (a, b))
    excess = (left @ right.T).max().item() / (_FP16.largest / MOST_GROWTH)
    halvings = math.log2(max(1, excess)) / 2  # each halves both operands, and so quarters a sum
    return _E4M3.largest / 2 ** math.ceil(halvings)
