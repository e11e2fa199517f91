"""Scales that fill whole tiles have one shape, plain or swizzled. Their values and the output say which they are."""

import itertools

import torch

from ...ops.products.operands import Input
from ...ops.products.stored_operands import Unswizzled
from ...ops.quantize import Quantized
from ...ops.swizzling import fits_better, tiled
from .causes import EXPLAINS
from .faults import can_be_swizzled, read_as_plain, read_as_swizzled
from .originals import relative_error
from .problem import EXACT, Problem
from .ranking import RANKING_PRODUCTS

ROWS_SEEN = 1024  # whose values are asked


def _other_order(x: Quantized) -> Quantized:
    """With the same stored scales taken for swizzled if they were taken for plain, and the reverse."""
    if isinstance(x, Unswizzled):
        return Quantized(x.elements, read_as_plain(x).scales, x.tensor_scale, x.scheme)
    return Unswizzled(x.elements, read_as_swizzled(x).scales, x.tensor_scale, x.scheme)


def _true_order(x: Quantized, other: Quantized, original: torch.Tensor | None) -> Quantized | None:
    """The one whose scales belong to the elements. None if neither the original nor the values say."""
    if original is not None:
        own_error = relative_error(x, original)
        other_error = relative_error(other, original)
        if min(own_error, other_error) < max(own_error, other_error) / 2:
            return x if own_error < other_error else other
    scales, other_scales, elements = (each.flatten(0, -2)[:ROWS_SEEN] for each in (x.scales, other.scales, x.elements))
    is_own = fits_better(scales, other_scales, elements, x.scheme.block[1] or 1)
    return None if is_own is None else x if is_own else other


def _orders(x: Input, original: torch.Tensor | None) -> tuple[list[Input], Input | None]:
    """The ways in which a kernel may read the operand, and the right one if that is known."""
    if not (isinstance(x, Quantized) and can_be_swizzled(x) and x.scales.shape[-2:] == tiled(*x.scales.shape[-2:])):
        return [x], x
    other = _other_order(x)
    return [x, other], _true_order(x, other, original)


def in_true_order(
    whole: Problem, a: Input, b: Input, originals: tuple[torch.Tensor | None, torch.Tensor | None]
) -> tuple[Input, Input]:
    """The operands with their scales in the order that belongs to them; failing evidence, as the kernel read them."""
    a_orders, true_a = _orders(a, originals[0])
    b_orders, true_b = _orders(b, originals[1])
    if true_a is not None and true_b is not None:
        return true_a, true_b
    pairs = list(itertools.product(a_orders, b_orders))
    indices = whole.sample(RANKING_PRODUCTS)
    distances = [whole.with_operands(*pair).take(indices).fit(EXACT).distance for pair in pairs]
    least = min(distances)
    read_a, read_b = pairs[distances.index(least) if least < EXPLAINS * distances[0] else 0]
    return (read_a if true_a is None else true_a), (read_b if true_b is None else true_b)
