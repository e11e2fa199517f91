"""Known faults. Each is a changed `Case`, and is named only if under it nothing is wrong any more."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch

from ....base.checks import padded
from ....ops.cast import cast
from ....specs.formats import FORMATS, FP32
from ....specs.schemes import SCALE_RULES
from .draws import measure_bias
from .rules import LIBRARY_RULES, SCALE_SLACK, Case, elements_fit, off_grid, wrong_scales

FEWEST_SIGNS = 8  # of 16-bit arithmetic


class Flaw(NamedTuple):
    name: str
    words: str
    case: Case  # what the kernel seems to have done


def if_meant(option: str) -> str:
    return f"(if that is meant, pass {option})"


def _misreadings(case: Case) -> Iterator[Flaw]:
    """Scales that are right, but not what or where the caller takes them to be."""
    if case.scheme.is_two_level:
        words = "tensor_scale is inverted: pass the multiplier that dequantizes, 1 / global_scale"
        yield Flaw("inverted tensor scale", words, replace(case, tensor_scale=1 / case.tensor_scale))
        ones = torch.ones_like(case.tensor_scale)
        yield Flaw("unused tensor scale", "the kernel did not use tensor_scale", replace(case, tensor_scale=ones))
    else:
        words = "the scales are inverted: they multiply x, where they should multiply the elements"
        yield Flaw("inverted scales", words, replace(case, scales=1 / case.scales))
    matrices, down, across = case.scales.shape
    by_columns = case.scales.reshape(matrices, across, down).mT
    yield Flaw("transposed scales", "the scales are stored column by column", replace(case, scales=by_columns))


def _another_rule(name: str, case: Case) -> Flaw:
    return Flaw("another scale rule", f"the scales follow the rule {name} {if_meant(f'scale_rule={name!r}')}", case)


def _other_rules(case: Case) -> Iterator[Flaw]:
    scheme = case.scheme
    for name, rule in SCALE_RULES.items():
        if rule.suits(scheme.scale):
            other = replace(case, scheme=replace(scheme, scale_rule=rule), steps_up_from=None)
            yield _another_rule(name, other)
    if scheme.scale == FP32:
        plain = replace(case, scheme=replace(scheme, scale_rule=None))
        yield Flaw("another scale rule", "the scales are not raised to powers of two", plain)
    if scheme.scale.powers_only:
        floor = replace(scheme, scale_rule=SCALE_RULES["floor"])
        for name, significand in LIBRARY_RULES.items():
            other = replace(case, scheme=floor, steps_up_from=significand)
            yield _another_rule(name, other)


def _other_limits(case: Case) -> Iterator[Flaw]:
    """A floor or a target of the kernel's own, read off its scales."""
    scheme = case.scheme
    is_live = (case.amax > 0) & case.amax.isfinite() & (case.scales > 0) & case.scales.isfinite()
    if not is_live.any():
        return
    scales = case.scales[is_live]
    floor = float(scales.min())
    if floor < scales.max():
        words = f"no scale goes under {floor:.9g} {if_meant(f'min_scale={floor:.9g}')}"
        yield Flaw("floored scales", words, replace(case, min_scale=floor))
    if scheme.scale == FP32 and scheme.scale_rule is None:
        target = float((case.amax[is_live].double() / scales).median())
        usual = scheme.target or scheme.element.largest
        words = f"amax is scaled to {target:.6g}, not to {usual:g}"
        yield Flaw("another target", words, replace(case, amax=case.amax * (usual / target)))
    elif not scheme.is_two_level:
        for factor in (0.25, 0.5, 2, 4):
            words = f"every scale is {factor:g} times the rule's"
            yield Flaw("another scale rule", words, replace(case, amax=case.amax * factor))


def _narrow_arithmetic(case: Case, wrong: torch.Tensor) -> Iterator[Flaw]:
    """This only widens what is allowed, so it would also excuse a stray value, which it does not explain."""
    if wrong.sum() < min(FEWEST_SIGNS, wrong.numel()):
        return
    for name in ("fp16", "bf16"):
        words = f"the arithmetic is no more precise than {name.upper()} {if_meant(f'precision={name!r}')}"
        yield Flaw("16-bit arithmetic", words, replace(case, precision=FORMATS[name]))


def _ideal_scales(case: Case) -> torch.Tensor:
    """What maps each amax to the target, before any rounding."""
    scheme = case.scheme
    factor = scheme.scale_rule.factors[0] if scheme.scale_rule else 1
    amax = case.amax.double().clamp(min=scheme.min_amax or 0)
    return amax * factor / (scheme.target or scheme.element.largest) / case.tensor_scale


def _are_truncated(case: Case) -> bool:
    ideal = _ideal_scales(case)
    low, high = (
        cast(ideal * (1 + n), case.scheme.scale, "toward-zero", backend="torch") for n in (-SCALE_SLACK, SCALE_SLACK)
    )
    return bool(((low <= case.scales) & (case.scales <= high))[case.amax.isfinite() & (case.amax > 0)].all())


def scale_cause(case: Case, wrong: torch.Tensor) -> Flaw | None:
    """Why the scales marked `wrong` are."""
    scale_name = case.scheme.scale.name.upper()
    if (case.amax[wrong] == 0).all():
        return Flaw("zero blocks", "a block of zeros gets a scale that is no valid number", case)
    for cause in chain(_misreadings(case), _other_rules(case), _narrow_arithmetic(case, wrong), _other_limits(case)):
        if not wrong_scales(cause.case).any():
            return cause
    if off_grid(case).any():
        return Flaw("unrounded scale", f"the scales are not rounded to {scale_name}", case)
    if case.scheme.scale != FP32 and _are_truncated(case):
        return Flaw("another scale rule", f"the scales are rounded down to {scale_name}", case)
    return None


_ROUNDINGS = {
    "nearest": ("nearest rounding", "the elements are rounded to nearest"),
    "ties-away": ("ties away", "ties are rounded away from zero, not to even"),
    "ties-toward-zero": ("ties toward zero", "ties are rounded toward zero, not to even"),
    "toward-zero": ("truncation", "the elements are truncated toward zero"),
}


def other_roundings(case: Case) -> Iterator[Flaw]:
    for rounding, (name, words) in _ROUNDINGS.items():
        if rounding != case.rounding:
            yield Flaw(name, words, replace(case, rounding=rounding))


def _element_suspects(case: Case, stored: torch.Tensor) -> Iterator[Flaw]:
    element = case.scheme.element
    yield from other_roundings(case)
    if element.bits == 4:
        height, length = case.x.shape[1:]
        swapped = padded(stored, 2).unflatten(-1, (-1, 2)).flip(-1).flatten(-2)[:, :height, :length]
        words = "the nibbles are swapped: the first of two values belongs in the low one"
        yield Flaw("swapped nibbles", words, replace(case, elements=swapped))

    unrounded = _ideal_scales(case).masked_fill(case.scales == 0, 0)
    words = "the elements were made with an unrounded scale, and not with the one that is stored"
    yield Flaw("unrounded scale", words, replace(case, scales=unrounded))

    saturated = torch.where(case.elements.isfinite(), case.elements, element.largest * case.x.sign())
    words = f"values beyond {element.largest:g} become NaN or infinity, where they should saturate"
    yield Flaw("no saturation", words, replace(case, elements=saturated))


def element_cause(case: Case, wrong: torch.Tensor, stored: torch.Tensor) -> Flaw | None:
    """Why the elements marked `wrong` are. `stored` holds all of them, with their padding."""
    if case.static:  # a misread scale then shows only in the elements
        for cause in _misreadings(case):
            if (cause.case.combined > 0).all() and cause.case.combined.isfinite().all() and elements_fit(cause.case):
                return cause
    for cause in chain(_element_suspects(case, stored), _narrow_arithmetic(case, wrong)):
        if elements_fit(cause.case):
            return cause
    drawn = replace(case, rounding="stochastic")
    bias = measure_bias(drawn) if elements_fit(drawn) else None
    if bias and bias.tells_nearest and not bias.is_found:
        words = "the elements are rounded stochastically " + if_meant("rounding='stochastic'")
        return Flaw("stochastic rounding", words, drawn)
    return None
