"""From what is wrong to a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..stored.scales import PLAIN, TURNED
from . import wording
from .causes import Flaw, element_cause, other_roundings, scale_cause
from .draws import find_repeats, measure_bias
from .rules import Case, clipped_blocks, elements_fit, tensor_scale_ratio, wrong_elements, wrong_scales


@dataclass(frozen=True, eq=False, repr=False)
class QuantizerDiagnosis:
    """The verdict on one call of a quantizer. It prints as its status, its verdict and what was not checked.

    Attributes:
        status: `consistent`, `wrong`, or `undecided` if this input cannot say.
        verdict: What was found, with the first mismatch.
        causes: Short names of the known faults that explain it, such as `swapped nibbles`.
        unchecked: What this call says nothing about.
        wrong_scales: True for each block whose scale is wrong, shaped like the scales of `quantize`.
        wrong_elements: True for each element that is wrong under the kernel's own scales, shaped like `x`.
    """

    status: str
    verdict: str
    causes: tuple[str, ...]
    unchecked: tuple[str, ...]
    wrong_scales: torch.Tensor
    wrong_elements: torch.Tensor

    @property
    def passed(self) -> bool:
        return self.status == "consistent"

    def __repr__(self) -> str:
        text = f"{self.status}: {self.verdict}"
        return f"{text}\nNot checked: {'; '.join(self.unchecked)}." if self.unchecked else text


class Finding(NamedTuple):
    status: str
    details: list[str]
    causes: tuple[Flaw, ...] = ()


def _reason_to_doubt(case: Case) -> str | None:
    """Why an output in which nothing is wrong still shows nothing."""
    is_finite = case.amax.isfinite()
    if not is_finite.any():
        return "Every block holds NaN or infinity, and such blocks are not judged. Give finite values."
    is_kept = (case.tiling.maxima(case.elements) > 0) & (case.scales > 0)
    if case.amax[is_finite].any() and not is_kept[is_finite].any():
        return "The output is all zeros, which is all that these scales keep of x. Give a larger x or a smaller scale."
    return None


def _judge_draws(case: Case) -> Finding:
    bias = measure_bias(case)
    if bias.is_found:
        fixed = [cause for cause in other_roundings(case) if elements_fit(cause.case)]
        return Finding("wrong", [wording.about_bias(bias)], tuple(fixed[:1]))
    if distance := find_repeats(case):
        return Finding("wrong", [], (Flaw("repeated draws", wording.about_repeats(case, distance), case),))
    if not bias.tells_nearest:
        advice = "too few values lie between two elements to tell it from rounding to nearest. Give a few thousand."
        return Finding("undecided", [f"Every element is a neighbour of its value, but {advice}"])
    return Finding(
        "consistent", [f"The mean error is within the {bias.overall_limit:.2g} of a step that chance allows."]
    )


def _judge_faults(
    case: Case, others: list[Case], stored: torch.Tensor, wrong: tuple[torch.Tensor, ...], shape: torch.Size
) -> Finding:
    """Scales first. What explains them is assumed while the elements are explained."""
    bad_scales, bad_elements = wrong
    details = []
    if bad_scales.any():
        details.append(wording.about_scales(case, bad_scales, shape))
    if bad_elements.any():
        details.append(wording.about_elements(case, bad_elements, shape))

    for other in others:
        if other.layout != case.layout and not wrong_scales(other).any() and elements_fit(other):
            return Finding("wrong", details, (Flaw("scale layout", f"the scales are {other.layout}", other),))
    causes = []
    first = scale_cause(case, bad_scales) if bad_scales.any() else None
    if first:
        causes.append(first)
        case = first.case
    second = element_cause(case, bad_elements, stored) if bad_elements.any() and not elements_fit(case) else None
    if second:
        causes.append(second)
    return Finding("wrong", details, tuple(causes))


def _best_reading(cases: list[Case], layouts: Sequence[str]) -> tuple[Case, tuple[torch.Tensor, torch.Tensor]]:
    """Of those in one of the layouts, the one with the fewest faults; and its wrong scales and elements."""
    tried = []
    for case in cases:
        if case.layout in layouts:
            wrong = wrong_scales(case), wrong_elements(case)
            faults = sum(int(each.sum()) for each in wrong), case.uneven is not None
            tried.append((faults, case, wrong))
            if not any(faults):
                break
    if not tried:
        possible = " or ".join(dict.fromkeys(case.layout for case in cases))
        raise ValueError(f"By their shape these scales can only be {possible}, not {layouts[0]}. Check `swizzled`.")
    _, case, wrong = min(tried, key=lambda each: each[0])
    return case, wrong


def _unusable_tensor_scale(case: Case) -> Finding | None:
    is_usable = case.tensor_scale.isfinite() & ((case.tensor_scale > 0) | (case.amax == 0))
    if is_usable.all():
        return None
    words = f"the tensor scale is {float(case.tensor_scale[~is_usable][0]):g}, and must be positive and finite"
    if case.amax.isfinite().all():
        return Finding("wrong", [], (Flaw("unusable tensor scale", words, case),))
    return Finding("undecided", [f"x holds NaN or infinity, and {words}. Give finite values."])


def _other_tensor_scale(case: Case) -> Finding | None:
    """It must follow from x, unless it was given to the kernel, or is the 1 that stands for none and suits x."""
    ratio = None if case.static_tensor_scale else tensor_scale_ratio(case)
    if ratio is None:
        return None
    suits_x = not clipped_blocks(case) and case.scales.max() >= case.scheme.scale.smallest_normal
    if suits_x and (case.tensor_scale == 1).all():
        return None
    words = wording.about_tensor_scale(case, ratio)
    if math.isclose(ratio, float(case.tensor_scale.max()) ** 2, rel_tol=0.01):
        words = "the tensor scale is inverted: the kernel divides by it where it should multiply"
    advice = "if the kernel was given it, pass static='tensor_scale'"
    return Finding("wrong", [], (Flaw("another tensor scale", f"{words} ({advice})", case),))


def _verdict(case: Case, outcome: Finding) -> str:
    if outcome.status == "consistent":
        opening = (
            f"All {int(case.amax.isfinite().sum()):,} scales that were judged, and the elements under them, are what "
            f"{case.precision.name.upper()} arithmetic can give for {case.scheme.name}, rounding {case.rounding}."
        )
    elif outcome.status == "undecided":
        opening = "This input cannot decide."
    else:
        reasons = "; and ".join(cause.words for cause in outcome.causes)
        opening = f"The cause: {reasons}." if reasons else "No known fault explains the output."
    layout = [] if case.layout == PLAIN else [f"The scales were read as {case.layout}."]
    encoding = [f"The integers were read as {case.encoding}."] if case.encoding else []
    return " ".join([opening, *outcome.details, *layout, *encoding])


def judge(
    cases: list[Case], layouts: Sequence[str], stored: torch.Tensor, shape: torch.Size, is_padded: bool
) -> QuantizerDiagnosis:
    """The verdict on the best of several readings of one output, whose scales must be in one of those layouts."""
    case, wrong = _best_reading(cases, layouts)
    if unusable := _unusable_tensor_scale(case):
        outcome = unusable
    elif any(each.any() for each in wrong):
        outcome = _judge_faults(case, cases, stored, wrong, shape)
    elif case.uneven is not None:
        flaw = Flaw("uneven scales", "the rows of a block disagree on its scale", case)
        outcome = Finding("wrong", [wording.about_uneven(case.uneven, shape)], (flaw,))
        wrong = case.uneven, wrong[1]
    elif other := _other_tensor_scale(case):
        outcome = other
    elif doubt := _reason_to_doubt(case):
        outcome = Finding("undecided", [doubt])
    elif case.rounding == "stochastic":
        outcome = _judge_draws(case)
    else:
        outcome = Finding("consistent", [])

    choices = {each.layout for each in cases if each.layout in layouts and each.layout != TURNED}
    blocks = (*shape[:-2], *case.tiling.counts)[-len(shape) :]
    return QuantizerDiagnosis(
        status=outcome.status,
        verdict=_verdict(case, outcome),
        causes=tuple(cause.name for cause in outcome.causes),
        unchecked=wording.not_checked(case, is_padded, layout_was_guessed=len(choices) > 1),
        wrong_scales=wrong[0].reshape(blocks),
        wrong_elements=wrong[1].reshape(shape),
    )
