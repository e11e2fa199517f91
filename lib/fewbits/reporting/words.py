"""Numbers as a sentence says them: few digits, and a comparative only where the whole interval supports it.

A digit's *place* is its power of ten: 0 for units, −2 for hundredths.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal

from ..studies.statistics import Estimate

Value = Estimate | float
Wording = Callable[[Value], str]
UNKNOWN = "an unknown amount"
TOO_NOISY = "an amount too noisy to tell"
LEAST_PERCENT = 0.0001
PLAIN_PLACES = range(-6, 15)  # a number that starts at any other place gets a power of ten
WIDEST_RATIO = 10  # a range from below 1 to above this says nothing
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def _as_estimate(value: Value) -> Estimate:
    return value if isinstance(value, Estimate) else Estimate(float(value), float(value), float(value))


def _scaled(value: Value, factor: float) -> Estimate:
    each = _as_estimate(value)
    low, high = sorted((factor * each.low, factor * each.high))
    return Estimate(factor * each.mean, low, high)


def _half_width(each: Estimate) -> float:
    return (each.high - each.low) / 2


def _leading_place(value: float) -> int:
    return int(f"{value:.12e}".partition("e")[2])


def _at_place(value: float, place: int) -> str:
    return f"{round(value, -place):z,.{max(0, -place)}f}".replace("-", "−")


def _last_place(each: Estimate, digits: int) -> int:
    """The place of the last digit worth writing."""
    leading = _leading_place(float(f"{each.mean:.{digits}g}"))
    last = leading - digits + 1
    half = _half_width(each)
    if 0 < half < math.inf:
        last = max(last, _leading_place(half))
    return min(last, leading)


def _two_digits(value: float, rounding: str) -> float:
    exact = Decimal(f"{value:.12g}")
    return float(exact.quantize(Decimal(1).scaleb(exact.adjusted() - 1), rounding))


def number(value: Value, digits: int = 2) -> str:
    """At most `digits` significant digits, and none finer than the first of the interval's half-width."""
    each = _as_estimate(value)
    if not math.isfinite(each.mean):
        return UNKNOWN
    if each.mean == 0:
        return "0"
    place = _last_place(each, digits)
    power = _leading_place(round(each.mean, -place))
    if power in PLAIN_PLACES:
        return _at_place(each.mean, place)
    return f"{_at_place(each.mean / 10.0**power, place - power)}×10{str(power).translate(SUPERSCRIPTS)}"


def percent(value: Value, digits: int = 2) -> str:
    """A share, rounded as by `number`. Only a whole is called 100%, and a trace is "under 0.0001%"."""
    each = _scaled(value, 100)
    if not math.isfinite(each.mean):
        return UNKNOWN
    magnitude = abs(float(f"{each.mean:.12g}"))
    if 0 < magnitude < LEAST_PERCENT:
        return f"under {LEAST_PERCENT}%" if each.mean > 0 else f"between −{LEAST_PERCENT}% and 0"
    if magnitude == 100 or round(magnitude, -_last_place(each, digits)) != 100:
        return f"{number(each, digits)}%"
    if magnitude > 100.5:
        return f"{_at_place(each.mean, 0)}%"
    whole = "100%" if each.mean > 0 else "−100%"
    return f"nearly {whole}" if magnitude < 100 else f"just past {whole}"


def nats(value: Value) -> str:
    """A loss, rounded as by `number`."""
    text = number(value)
    return text if text == UNKNOWN else f"{text} nats"


def times(value: Value) -> str:
    """A ratio, to stand before a noun: "3.2 times", or below 0.2 "1/200 of". If it may be 1 or 0, its range."""
    each = _as_estimate(value)
    may_be_one = each.low < 1 < each.high
    if not math.isfinite(each.mean) or (may_be_one and each.high > WIDEST_RATIO):
        return "an unknown multiple of"
    if each.low <= 0 < each.high:
        return f"at most {bound(each.high)} times"
    if may_be_one:
        return f"between {number(_two_digits(each.low, ROUND_FLOOR))} and {bound(each.high)} times"
    if 0 < each.mean < 0.2:
        inverse = _scaled(each, 1 / each.mean**2)  # its interval, to first order
        return f"1/{number(inverse, 1 if inverse.mean < 10 else 2)} of"
    would_hide_a_difference = round(each.mean, -_last_place(each, 2)) == 1 and abs(each.mean - 1) > 1e-6
    if would_hide_a_difference:
        return f"{_at_place(each.mean, _leading_place(each.mean - 1))} times"
    return f"{number(each)} times"


def bound(value: Value, unit: Wording = number) -> str:
    """The largest magnitude in the interval, rounded up, to follow "less than" or "at most".

    Ask `is_telling` first, unless the bound is worth saying whatever its size.
    """
    each = _as_estimate(value)
    if not math.isfinite(_half_width(each)):
        return UNKNOWN
    reach = _two_digits(max(abs(each.low), abs(each.high)), ROUND_CEILING)
    return unit(reach).removeprefix("under ")


def is_telling(value: Value, against: float) -> bool:
    """Whether all of the interval is smaller than `against`, the size that a reader would compare it with."""
    each = _as_estimate(value)
    return abs(each.low) < abs(against) and abs(each.high) < abs(against)


def _at_most(value: Value, unit: Wording, against: float | None) -> str:
    reach = bound(value, unit)
    if reach == UNKNOWN:
        return UNKNOWN
    if against is None:
        against = 1 if reach.endswith("%") else math.inf
    return f"at most {reach}" if is_telling(value, against) else TOO_NOISY


def change(
    value: Estimate,
    what: str,
    unit: Wording = percent,
    up: str = "raises",
    down: str = "lowers",
    against: float | None = None,
) -> str:
    """Such as "raises the error by 24%", or if the interval spans zero, "changes the error by at most 0.3%".

    A bound that reaches `against`, which for a percentage is 100% unless given, is called too noisy to tell.
    """
    if value.low > 0 or value.high < 0:
        magnitude = _scaled(value, math.copysign(1, value.mean))
        return f"{value.verdict(up, down)} {what} by {unit(magnitude)}"
    if value.low == value.high == 0:
        return f"leaves {what} unchanged"
    return f"changes {what} by {_at_most(value, unit, against)}"


def _both_ends(before: Estimate, after: Estimate, unit: str) -> list[str]:
    """To the same place, one that tells them apart, unless that would make either of them 0 or 100%."""
    ends = [_scaled(each, 100 if unit == "%" else 1) for each in (before, after)]
    wanted = min(_last_place(each, 2) for each in ends)
    supported = max(_last_place(each, 9) for each in ends)
    place = min(max(wanted, supported), _leading_place(ends[1].mean - ends[0].mean))
    landmarks = (0, 100) if unit == "%" else (0,)
    is_false = any(round(each.mean, -place) in landmarks and each.mean not in landmarks for each in ends)
    is_trace = unit == "%" and min(abs(each.mean) for each in ends) < LEAST_PERCENT
    if is_false or is_trace:
        return [percent(each) if unit == "%" else number(each) + unit for each in (before, after)]
    return [_at_place(each.mean, place) + unit for each in ends]


def from_to(effect: Estimate, what: str, before: Value, after: Value, unit: str = "%") -> str:
    """Such as "raises the error from 9.5% to 11.7%". If the relative `effect` spans zero, its `change`."""
    first = _as_estimate(before)
    second = _as_estimate(after)
    if unit == "%" and all(abs(100 * each.mean) < LEAST_PERCENT for each in (first, second)):
        return f"leaves {what} under {LEAST_PERCENT}%"
    rises = effect.low > 0 and second.mean > first.mean
    falls = effect.high < 0 and second.mean < first.mean
    has_ends = all(each.mean != 0 and math.isfinite(each.mean) for each in (first, second))
    if has_ends and (rises or falls):
        start, end = _both_ends(first, second, unit)
        if start != end:
            return f"{'raises' if rises else 'lowers'} {what} from {start} to {end}"
    return change(effect, what)


def amount(value: Estimate, unit: Wording = percent, against: float | None = None) -> str:
    """A size that cannot truly be negative: "14%", or if the interval reaches zero, its top: "at most 0.03%".

    `against` is as for `change`.
    """
    if value.low <= 0 < value.high:
        return _at_most(value.high, unit, against)
    return "too little to measure" if value.mean < 0 else unit(value)


def onset(crossing: Mapping[str, float], name: str) -> str:
    """A `statistics.crossing`: "from K = 512", "perhaps from K = 512", or "at no K up to 65,536"."""
    perhaps, surely, last = (f"{crossing[key]:,.12g}" for key in ("perhaps", "surely", "last_tried"))
    if math.isnan(crossing["perhaps"]):
        return f"at no {name} up to {last}"
    if math.isnan(crossing["surely"]):
        return f"perhaps from {name} = {perhaps}"
    return f"from {name} = {surely}" if perhaps == surely else f"from {name} = {surely}, if not {perhaps}"


def _seems_to_reach_zero(each: Estimate, place: int) -> bool:
    return round(abs(each.mean) / 10**place) <= math.ceil(_half_width(each) / 10**place)


def with_interval(value: Estimate, unit: str = "") -> str:
    """For a table: "9.46% ± 0.03%", to the half-width's first digit and 4 digits at most. `unit` is "%" or "".

    An interval that stays clear of zero gets the further digits that it takes to show that.
    """
    each = _scaled(value, 100 if unit == "%" else 1)
    half = _half_width(each)
    if not math.isfinite(each.mean):
        return "not finite"
    if not 0 < half < math.inf:
        return percent(value, 3) if unit == "%" else number(each, 3) + unit
    if unit == "%" and is_telling(each, LEAST_PERCENT):
        return f"0% ± {LEAST_PERCENT}%"
    finest = _leading_place(each.mean) - 3 if each.mean else _leading_place(half)
    place = max(_leading_place(half), finest)
    while place > finest and half < abs(each.mean) and _seems_to_reach_zero(each, place):
        place -= 1
    rounded_up = math.ceil(half / 10**place) * 10**place
    return f"{_at_place(each.mean, place)}{unit} ± {_at_place(rounded_up, place)}{unit}"


def size(nbytes: float) -> str:
    """Such as "43 kB" or "1.9 GB"."""
    if not math.isfinite(nbytes):
        return UNKNOWN
    power = min(4, _leading_place(float(f"{nbytes:.2g}")) // 3)
    return f"{number(nbytes / 1000**power)} {' kMGT'[power]}B" if power > 0 else count(round(nbytes), "byte")


def count(how_many: int, noun: str, plural: str = "") -> str:
    """Such as "1 layer" or "1,024 layers"."""
    return f"{how_many:,} {noun if how_many == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], last: str = "and") -> str:
    """Such as "a, b and c"."""
    *others, final = [str(item) for item in items] or ["none"]
    return f"{', '.join(others)} {last} {final}" if others else final
