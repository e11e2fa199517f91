"""What was found about a quantizer, in words."""

from dataclasses import replace

import torch

from .draws import MOST_COMPARED, Bias
from .rules import Case, allowed, allowed_ranges, clipped_blocks, count_ties, pieces, tensor_scale_ratio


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


def about_repeats(case: Case, distance: int) -> str:
    rows, rest = divmod(distance, case.x.shape[-1])
    apart = f"{distance:,} place{'s' * (distance > 1)}" if rest else f"{rows:,} row{'s' * (rows > 1)}"
    return f"the draws repeat: values that lie {apart} apart err together, so their errors do not average out"


def about_uneven(uneven: torch.Tensor, shape: torch.Size) -> str:
    return (
        f"In {int(uneven.sum()):,} of {uneven.numel():,} blocks, the rows hold different scales, first in block "
        f"{_index(_first(uneven), shape)}. A tensor core reads each row's own."
    )


def about_tensor_scale(case: Case, ratio: float) -> str:
    clipped = clipped_blocks(case)
    too_large = f", and {clipped:,} blocks are too large for it" if clipped else ""
    return f"the tensor scale is {ratio:.7g} times what x's amax gives{too_large}"


def _tensor_scale_note(case: Case) -> list[str]:
    if case.scheme.is_two_level and not case.amax.isfinite().all():
        return ["the tensor scale, since x has no finite amax"]
    is_taken = case.static_tensor_scale or (case.tensor_scale == 1).all()
    ratio = tensor_scale_ratio(case) if is_taken else None
    return [] if ratio is None else [f"the tensor scale, which was taken as given ({about_tensor_scale(case, ratio)})"]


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
        f"whether draws repeat past the first {MOST_COMPARED:,} values": (
            case.rounding == "stochastic" and case.x.numel() > MOST_COMPARED
        ),
        "the sign of zero": case.scheme.element.has_negative_zero,
    }
    return (*_tensor_scale_note(case), *_tie_notes(case), *(note for note, applies in notes.items() if applies))
