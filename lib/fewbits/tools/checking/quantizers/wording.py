"""What was found about a quantizer, in words."""

from dataclasses import replace

import torch

from ....ops.quantize import quantize
from .bias import Bias
from .case import Case
from .elements import allowed, count_ties, pieces
from .scales import SLACK, allowed_ranges


def _first(wrong: torch.Tensor) -> tuple[int, ...]:
    return tuple(int(each) for each in torch.unravel_index(wrong.byte().argmax(), wrong.shape))


def _index(at: tuple[int, ...], shape: torch.Size) -> list[int]:
    """A place in `[matrices, rows, columns]`, by the axes of an input of `shape`."""
    leading = torch.unravel_index(torch.tensor(at[0]), shape[:-2]) if len(shape) > 2 else ()
    return [*map(int, leading), *at[1:]][-len(shape) :]


def _either(values: list[float], digits: int) -> str:
    return " or ".join(dict.fromkeys(f"{value + 0.0:.{digits}g}" for value in values))


def about_scales(case: Case, wrong: torch.Tensor, shape: torch.Size) -> str:
    at = _first(wrong)
    text = (
        f"{int(wrong.sum()):,} of {wrong.numel():,} scales are wrong. The first is that of block {_index(at, shape)}, "
        f"whose amax is {float(case.amax[at]):.9g}: it is {float(case.scales[at]):.9g}"
    )
    if case.static or case.amax[at] == 0:
        return f"{text}, which is no valid {case.scheme.scale.name.upper()} scale."
    ends = [max(float(end[at]), case.min_scale) for pair in allowed_ranges(case) for end in pair]
    if case.scheme.scale.bits == 32:  # the ends differ only by the slack
        ends = [sum(ends) / len(ends)]
    choice = "the better of " if case.scheme.tries_several_scales else ""
    return f"{text}, where the rule gives {choice}{_either(ends, 7)}."


def about_elements(case: Case, wrong: torch.Tensor, shape: torch.Size) -> str:
    at = matrix, row, column = _first(wrong)
    block = matrix, row // case.tiling.rows, column // case.tiling.columns
    alone = replace(
        case,
        **{name: getattr(case, name)[at].view(1, 1, 1) for name in ("x", "elements")},
        **{name: getattr(case, name)[block].view(1, 1, 1) for name in ("amax", "scales", "tensor_scale")},
    )
    sign = -1 if case.x[at] < 0 else 1
    ends = [sign * float(end) for end in allowed(next(pieces(alone)), alone)]
    text = (
        f"Under the kernel's own scales, {int(wrong.sum()):,} of {wrong.numel():,} elements are wrong. The first is "
        f"that of x{_index(at, shape)} = {float(alone.x):.9g}: it is {float(alone.elements):g}"
    )
    if alone.combined == 0:
        return f"{text}, under a scale of 0."
    return f"{text}, where {float(alone.x / alone.combined):.9g} rounds to {_either(ends, 6)}."


def about_bias(bias: Bias) -> str:
    direction = "away from" if bias.size > 0 else "toward"
    return (
        f"Every element is a neighbour of its value, but {bias.values} move {direction} zero by {abs(bias.size):.2g} "
        f"of a step on average, where chance allows {bias.limit:.2g}: the rounding is biased, or values share draws."
    )


def _tensor_scale_note(case: Case) -> list[str]:
    """A tensor scale is often calibrated on other data, so one that does not follow from x is no fault."""
    if not (case.scheme.is_two_level and case.x.any() and case.tensor_scale.isfinite().all()):
        return []
    outer = case.tiling.over(case.amax.shape, case.scheme.blocks_per_outer)
    by_block = replace(case.scheme, block=(1, 1), outer_block=case.scheme.blocks_per_outer)
    usual = quantize(case.amax, by_block, backend="torch").tensor_scale
    ratios = case.tensor_scale / (outer.spread(usual) if usual.dim() else usual)
    furthest = float(ratios.flatten()[ratios.log().abs().argmax()])
    if abs(furthest - 1) <= SLACK + case.narrow_slack:
        return []
    note = f"the tensor scale, which is {furthest:.7g} times what x's amax gives, and was taken as calibrated"
    reach = case.scheme.element.largest * case.scheme.scale.largest * case.tensor_scale
    clipped = int((case.amax.isfinite() & (case.amax > reach * (1 + SLACK))).sum())
    return [f"{note} ({clipped:,} blocks are too large for it)" if clipped else note]


def _tie_notes(case: Case) -> list[str]:
    if case.rounding in ("stochastic", "toward-zero"):
        return []
    exact, near = count_ties(case)
    notes = [f"which way {near:,} values went that lie within rounding of a tie"] if near else []
    if not exact:
        notes.append("the rule for ties, since none is exact (for that, give BF16 values under power-of-two scales)")
    return notes


def not_checked(case: Case, is_padded: bool, layout_was_guessed: bool) -> tuple[str, ...]:
    spoiled = int((~case.amax.isfinite()).sum())
    notes = {
        "the choice of scales, which were taken as given": case.static,
        f"{spoiled:,} blocks that hold NaN or infinity": spoiled > 0,
        "whether the scales should be swizzled (pass swizzled=True or False)": layout_was_guessed,
        "the padding": is_padded,
        "whether draws differ from call to call": case.rounding == "stochastic",
        "the sign of zero": case.scheme.element.has_negative_zero,
    }
    return (*_tensor_scale_note(case), *_tie_notes(case), *(note for note, applies in notes.items() if applies))
