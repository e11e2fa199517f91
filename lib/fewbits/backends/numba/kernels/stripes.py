"""Quantizing in the order of memory, for blocks that reach over several of its rows.

A stripe is one block high, and is worked on `span` columns at a time, with a column to a lane. It is read twice, the
second time from the cache, and never copied. A transposed tensor's 1×16 blocks are 16×1 here.
"""

import numpy as np

from ....specs.modes import NEAREST, STOCHASTIC, Rounding
from .blocks import (
    INFINITY_BITS,
    NOTE,
    OUTER,
    OWN,
    by_chance,
    choose_scales,
    element_limits,
    largest_among,
    magnitude_bits,
    multiplier_of,
    signed_value,
    survey,
    to_nearest,
)
from .compiling import ceil_div, routine, serial_kernel
from .lanes import (
    WIDTH,
    Pointer,
    at,
    at_least,
    filled,
    largest_lane,
    load,
    magnitude,
    on_stack,
    prefetch,
    read,
    record_at,
    reinterpret,
    store,
    write,
)
from .rounding import uniform_draws
from .settings import SETTINGS, SURVEY, Settings


@routine
def _measure(settings: Settings, source: Pointer, rows: int, depth: int, notes: Pointer, least: int) -> int:
    """Note the amax of each column's block, but at least the bits `least`. Returns the bits of the largest."""
    length = settings.length
    columns = settings.columns
    start = filled(reinterpret(read(notes, 0)), least)
    overall = start
    note = 0
    step = max(columns, WIDTH)
    for first in range(0, depth, step):
        stop = min(depth, first + step)
        amax = start
        for column in range(first, stop, WIDTH):
            for row in range(rows):
                amax = at_least(amax, magnitude_bits(load(source, row * length + column, WIDTH, depth - column)))
        amax = largest_among(amax, columns)
        write(notes, note, reinterpret(amax))
        overall = at_least(overall, amax)
        note += NOTE
    return largest_lane(overall)


@routine
def _spread(settings: Settings, notes: Pointer, depth: int, multipliers: Pointer, scales: Pointer) -> None:
    """For each column, what its values are multiplied by before rounding, and after."""
    note = 0
    step = max(settings.columns, WIDTH)
    for first in range(0, depth, step):
        scale = read(notes, note)
        multiplier = multiplier_of(scale)
        for column in range(first, min(depth, first + step), WIDTH):
            write(multipliers, column, multiplier)
            write(scales, column, scale if settings.rescale else filled(scale, 1))
        note += NOTE


@routine
def _round_row(
    settings: Settings, source: Pointer, target: Pointer, depth: int, multipliers: Pointer, scales: Pointer,
    keys: tuple, number: int,
) -> None:  # fmt: skip
    """The first value has the draw `number`."""
    limits = element_limits(settings)
    zero = settings.zero
    ahead = settings.x_ahead
    stride = settings.draw_column
    rounding = Rounding(settings.mode, keys[0], keys[1])
    for column in range(0, depth, WIDTH):
        prefetch(source, column + ahead)  # what is measured next
        x = load(source, column, WIDTH, depth - column)
        scaled = magnitude(x) * read(multipliers, column)
        if rounding.mode == NEAREST:
            element = to_nearest(scaled, limits)
        elif rounding.mode == STOCHASTIC:
            element = by_chance(scaled, uniform_draws(x, rounding, number + column * stride, stride), limits)
        else:
            element = by_chance(scaled, filled(x, 1), limits)
        store(target, column, signed_value(element, x, zero, read(scales, column)), depth - column)


@routine
def _keep_scales(settings: Settings, notes: Pointer, depth: int, kept: Pointer) -> None:
    """Copy each block's own scale from the notes."""
    block = note = 0
    step = max(settings.columns, WIDTH)
    for first in range(0, depth, step):
        for lane in range(0, min(step, depth - first), settings.columns):
            kept[block] = notes[note + OWN + lane]
            block += 1
        note += NOTE


@serial_kernel
def run_share(job: int, addresses: tuple, keys: tuple, largest: int, part: int, parts: int) -> int:
    """Survey or quantize, called as `tiles.run_share` is. A block's columns divide 16, or are a multiple of it.

    In place of notes, the last address takes the tensor scale and then the blocks' scales, if it is not 0.
    """
    settings_address, x, out, kept = addresses
    settings = record_at(settings_address, SETTINGS)
    if job == SURVEY:
        return survey(settings, at(x, 0), part, parts)
    height = settings.height
    length = settings.length
    span = settings.span
    notes = on_stack(span // WIDTH * NOTE)
    multipliers = on_stack(span)
    scales = on_stack(span)

    down = ceil_div(height, settings.rows)
    across = ceil_div(length, settings.columns)
    spans = ceil_div(length, span)
    tasks = settings.batch * down * spans
    seen = 0
    for task in range(tasks * part // parts, tasks * (part + 1) // parts):
        stripe = task // spans
        matrix_start = stripe // down * height * length
        top = stripe % down * settings.rows
        left = task % spans * span
        rows = min(settings.rows, height - top)
        depth = min(span, length - left)
        start = matrix_start + top * length + left

        if settings.is_one_block:
            seen = _measure(settings, at(x, start), np.intp(0), depth, notes, largest)
        else:
            seen = max(seen, _measure(settings, at(x, start), rows, depth, notes, np.intp(0)))
        if seen >= INFINITY_BITS:
            break
        noted = ceil_div(depth, max(settings.columns, WIDTH))
        choose_scales(settings, notes, noted * settings.columns, notes, largest)  # one factor, so it reads no values
        if kept:
            at(kept, 0)[0] = notes[OUTER]
            _keep_scales(settings, notes, depth, at(kept, 1 + stripe * across + left // settings.columns))
        _spread(settings, notes, depth, multipliers, scales)
        for row in range(rows):
            index = start + row * length
            number = matrix_start + (top + row) * settings.draw_row + left * settings.draw_column
            _round_row(settings, at(x, index), at(out, index), depth, multipliers, scales, keys, number)
    return seen
