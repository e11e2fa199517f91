"""Which reading of a call is meant, where its shapes and dtypes allow several: the formats, then the layouts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ...ops.products.operands import elements_of
from ...ops.quantize import Quantized
from ...ops.swizzling import DECISIVE, links
from ...specs.formats import FP32, Format
from .calls import Arguments, Call, original_of, unread_call, with_originals, with_readings, without_spare_rows
from .gemms.faults import EXPLAINS
from .gemms.problem import EXACT, Problem
from .gemms.search import RANKING_PRODUCTS, has_match
from .originals import relative_error
from .stored.elements import held_formats
from .stored.operands import Reading, Side, read_operand

TRIAL_PRODUCTS = 2**20  # on which a guess at the operands' formats is tried
ROWS_SEEN = 1024  # whose values are asked
CLOSE = 0.002  # a distance from the output that no wrong layout has
FEWEST_FP8 = 8  # distinct values. Fewer may lie on an FP8 grid because they are constants, not sums

Formats = tuple[Format | None, Format | None]


class _Guess(NamedTuple):
    """The readings of a and b in one pair of formats, and the call with the first of each."""

    a: list[Reading]
    b: list[Reading]
    call: Call


def with_true_output(call: Call) -> Problem:
    """With a narrower output format, if float32 `d` lies on its grid and no preset has those bits in float32."""
    whole = call.whole
    held = held_formats(whole.d) if whole.output == FP32 and whole.d.any() else []
    if not held:
        return whole
    indices = whole.sample(RANKING_PRODUCTS)
    sample = whole.take(indices)
    if has_match(sample):
        return whole

    is_varied = len(sample.d[sample.d.isfinite()].unique()) >= FEWEST_FP8
    formats = [each for each in held if each.bits == 16] + [each for each in held if each.bits == 8 and is_varied]
    readings = [whole.rounded_to(each, call.scale_result) for each in formats]
    return max(readings, key=lambda each: each.take(indices).fit(EXACT).matched, default=whole)


def _possible_formats(a: Side, b: Side, guessing: bool) -> list[Formats]:
    """First what the caller or the dtypes say, then what the values fit."""
    said = (a.format, b.format)
    of_a, of_b = (side.narrower_formats(guessing) for side in (a, b))
    if not (of_a and of_b):
        return [said, *((format, b.format) for format in of_a), *((a.format, format) for format in of_b)]
    shared = [(format, format) for format in of_a if format in of_b]
    small = [pair for pair in shared if pair[0].bits <= 8]
    return list(dict.fromkeys([said, *small, (of_a[0], of_b[0]), *shared]))


def _format_notes(sides: tuple[Side, Side], formats: Formats) -> Iterator[str]:
    for side, format in zip(sides, formats, strict=True):
        if format is not None and side.format is None:
            dtype = str(elements_of(side.x).dtype).removeprefix("torch.")
            yield f"The {dtype} values of {side.name} were read as {format.name.upper()}."


def _guesses(unread: Call, given: Arguments, guessing: bool) -> list[_Guess]:
    """One for each pair of formats that the scales allow."""
    a, b = unread.sides
    sizes = None if unread.offs is None else unread.offs.diff(prepend=unread.offs.new_zeros(1)).tolist()
    guesses = []
    errors = []
    for formats in _possible_formats(a, b, guessing):
        try:
            of_a = read_operand(a, formats[0], given.block, sizes)
            of_b = read_operand(b, formats[1], given.block, None)
        except ValueError as error:
            errors.append(error)
            continue
        noted = replace(unread, notes=tuple(_format_notes(unread.sides, formats)))
        guesses.append(_Guess(of_a, of_b, with_readings(noted, of_a[0], of_b[0], given.alpha)))
    if not guesses:
        raise errors[min(1, len(errors) - 1)]  # a guess, if there was one, got further than the dtype
    return guesses


def _likeliest(guesses: list[_Guess]) -> _Guess:
    """The first under which a preset has the output's bits; failing that, the first that narrows a format."""
    if len(guesses) == 1:
        return guesses[0]
    for guess in guesses:
        whole = with_true_output(guess.call)
        if has_match(whole.take(whole.sample(TRIAL_PRODUCTS))):
            return guess
    return next(guess for guess in guesses if guess.call.notes)


def _like_the_original(readings: list[Reading], side: Side) -> list[Reading]:
    """Those that lie about as close to it as any, up to a factor."""
    errors = []
    for each in readings:
        original = original_of(side, each.operand, up_to_a_factor=True)
        errors.append(0 if original is None else relative_error(each.operand, original))
    return [each for each, error in zip(readings, errors, strict=True) if error <= 2 * min(errors)]


def _linked(readings: list[Reading]) -> list[Reading]:
    """Those whose scales belong to the elements, if the values say so; or else all."""
    operands = [each.operand for each in readings if isinstance(each.operand, Quantized)]
    blocks = {x.scheme.block for x in operands}
    if len(operands) < 2 or len(blocks) > 1 or operands[0].scheme.block[0] != 1:
        return readings
    first = operands[0]
    scales = [x.scales.flatten(0, -2)[:ROWS_SEEN] for x in operands]
    found = links(scales, first.elements.flatten(0, -2)[:ROWS_SEEN], first.tiling.columns)
    if not max(found) >= DECISIVE:
        return readings
    return [each for each, link in zip(readings, found, strict=True) if 2 * link > max(found)]


def _true_layouts(readings: list[Reading], side: Side) -> list[Reading]:
    """Those that neither the original nor the values rule out. If one is left, it is in no doubt."""
    if len(readings) > 1:
        readings = _linked(_like_the_original(readings, side))
    return readings if len(readings) > 1 else [readings[0]._replace(is_doubtful=False)]


def _as_the_kernel_read(calls: list[Call]) -> Call:
    """The first, unless another lies much closer to the output."""

    def distance(call: Call) -> float:
        return call.whole.take(call.whole.sample(RANKING_PRODUCTS)).fit(EXACT).distance

    if len(calls) == 1 or distance(calls[0]) < CLOSE:
        return calls[0]
    closest = min(calls, key=distance)
    return closest if distance(closest) < EXPLAINS * distance(calls[0]) else calls[0]


def read_call(given: Arguments, guessing: bool) -> Call:
    """The call that those arguments describe. With `guessing`, operands may be narrower than their dtypes say."""
    unread = unread_call(given)
    guess = _likeliest(_guesses(unread, given, guessing))
    pairs = product(*map(_true_layouts, (guess.a, guess.b), unread.sides))
    call = _as_the_kernel_read([with_readings(guess.call, a, b, given.alpha) for a, b in pairs])
    if given.block and not any(isinstance(x, Quantized) and x.scheme.block[1] == given.block for x in call.operands):
        call = replace(call, notes=(*call.notes, f"No scales have blocks of {given.block}, so `block` was not used."))
    return without_spare_rows(with_originals(call, given.alpha is not None))
