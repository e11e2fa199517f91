"""From what is wrong to a verdict."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from . import wording
from .bias import measure_bias
from .case import Case
from .causes import Flaw, element_cause, other_roundings, scale_cause
from .elements import elements_fit, wrong_elements
from .scales import wrong_scales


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
    if not bias.tells_nearest:
        advice = "too few values lie between two elements to tell it from rounding to nearest. Give a few thousand."
        return Finding("undecided", [f"Every element is a neighbour of its value, but {advice}"])
    return Finding(
        "consistent", [f"The mean error is within the {bias.overall_limit:.2g} of a step that chance allows."]
    )


def _judge_faults(
    case: Case, other_layout: Flaw | None, stored: torch.Tensor, wrong: tuple[torch.Tensor, ...], shape: torch.Size
) -> Finding:
    """Scales first. What explains them is assumed while the elements are explained."""
    bad_scales, bad_elements = wrong
    details = []
    if bad_scales.any():
        details.append(wording.about_scales(case, bad_scales, shape))
    if bad_elements.any():
        details.append(wording.about_elements(case, bad_elements, shape))

    if other_layout and not wrong_scales(other_layout.case).any() and elements_fit(other_layout.case):
        return Finding("wrong", details, (other_layout,))
    causes = []
    first = scale_cause(case, bad_scales) if bad_scales.any() else None
    if first:
        causes.append(first)
        case = first.case
    second = element_cause(case, bad_elements, stored) if bad_elements.any() and not elements_fit(case) else None
    if second:
        causes.append(second)
    return Finding("wrong", details, tuple(causes))


def _choose_layout(cases: dict[bool, Case], swizzled: bool | None) -> bool:
    """Whether to read the scales as swizzled: as the caller says, or else whichever way fits better."""
    if swizzled is not None and swizzled not in cases:
        possible = "plain" if swizzled else "swizzled"
        raise ValueError(f"By their shape these scales can only be {possible}, but swizzled={swizzled} was passed.")
    if swizzled is not None:
        return swizzled
    if len(cases) == 1:
        return next(iter(cases))

    def misfit(layout: bool) -> int:
        case = cases[layout]
        return int(wrong_scales(case).sum() + wrong_elements(case).sum())

    return min(cases, key=misfit)


def _judge_tensor_scale(case: Case) -> Finding | None:
    """Only whether it is a usable number: any such may have been calibrated."""
    is_usable = case.tensor_scale.isfinite() & ((case.tensor_scale > 0) | (case.amax == 0))
    if is_usable.all():
        return None
    words = f"the tensor scale is {float(case.tensor_scale[~is_usable][0]):g}, and must be positive and finite"
    if case.amax.isfinite().all():
        return Finding("wrong", [], (Flaw("unusable tensor scale", words, case),))
    return Finding("undecided", [f"x holds NaN or infinity, and {words}. Give finite values."])


def _verdict(case: Case, outcome: Finding, is_swizzled: bool) -> str:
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
    layout = ["The scales were read as swizzled."] if is_swizzled else []
    return " ".join([opening, *outcome.details, *layout])


def judge(
    cases: dict[bool, Case], swizzled: bool | None, stored: torch.Tensor, shape: torch.Size, is_padded: bool
) -> QuantizerDiagnosis:
    layout = _choose_layout(cases, swizzled)
    case = cases[layout]
    wrong = wrong_scales(case), wrong_elements(case)

    if unusable := _judge_tensor_scale(case):
        outcome = unusable
    elif any(each.any() for each in wrong):
        words = "the scales are not swizzled" if layout else "the scales are swizzled"
        other_layout = Flaw("scale layout", words, cases[not layout]) if len(cases) > 1 else None
        outcome = _judge_faults(case, other_layout, stored, wrong, shape)
    elif doubt := _reason_to_doubt(case):
        outcome = Finding("undecided", [doubt])
    elif case.rounding == "stochastic":
        outcome = _judge_draws(case)
    else:
        outcome = Finding("consistent", [])

    blocks = (*shape[:-2], *case.tiling.counts)[-len(shape) :]
    return QuantizerDiagnosis(
        status=outcome.status,
        verdict=_verdict(case, outcome, layout),
        causes=tuple(cause.name for cause in outcome.causes),
        unchecked=wording.not_checked(case, is_padded, layout_was_guessed=swizzled is None and len(cases) > 1),
        wrong_scales=wrong[0].reshape(blocks),
        wrong_elements=wrong[1].reshape(shape),
    )
