"""Hadamard butterflies: within a tile that is then quantized, or from one tensor into another."""

import numpy as np

from ....specs.modes import STOCHASTIC, Rounding
from .blocks import magnitude_bits
from .compiling import ceil_div, inline, routine, serial_kernel
from .lanes import (
    WIDTH,
    Pointer,
    Vector,
    at,
    at_least,
    exchange,
    filled,
    lane_numbers,
    largest_lane,
    load,
    on_stack,
    read,
    record_at,
    store,
    where,
    write,
)
from .rounding import one_nan, uniform_draws
from .settings import SETTINGS, Settings


@routine
def draw_signs(signs: Pointer, size: int, mode: int, first_key: int, second_key: int) -> None:
    """A group's signs: random if the mode is stochastic."""
    for index in range(0, size, WIDTH):
        ones = filled(read(signs, index), 1)
        draws = uniform_draws(ones, Rounding(mode, first_key, second_key), index, np.intp(1))
        write(signs, index, where(draws < (0.5 if mode == STOCHASTIC else 0.0), -1, ones))


@inline
def _butterfly(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    return a + b, a - b


@routine
def rotate(tile: Pointer, depth: int, size: int, signs: Pointer, gain: float) -> None:
    """Each `size` values times their signs, through butterflies at distances 1, 2, 4, ..., and times `gain`."""
    distance = 1
    while distance < size:
        apart = distance * WIDTH
        reach = 4 if 4 * distance <= size else 2  # two stages at once halve the stores
        factor = gain if reach * distance == size else np.float32(1)
        for number in range(depth >> (reach // 2)):
            within = number & (distance - 1)
            place = (number - within) * reach + within
            index = place * WIDTH
            sign = place & (size - 1)
            a = read(tile, index)
            b = read(tile, index + apart)
            if distance == 1:
                a = a * signs[sign]
                b = b * signs[sign + 1]
            a, b = _butterfly(a, b)
            if reach == 4:
                c = read(tile, index + 2 * apart)
                d = read(tile, index + 3 * apart)
                if distance == 1:
                    c = c * signs[sign + 2]
                    d = d * signs[sign + 3]
                c, d = _butterfly(c, d)
                a, c = _butterfly(a, c)
                b, d = _butterfly(b, d)
                write(tile, index + 2 * apart, c * factor)
                write(tile, index + 3 * apart, d * factor)
            write(tile, index, a * factor)
            write(tile, index + apart, b * factor)
        distance *= reach


@inline
def _between_lanes(x: Vector, partner: Vector, distance: int) -> Vector:
    return where((lane_numbers(x) & distance) == 0, x + partner, partner - x)


@routine
def _distant_stages(values: Pointer, count: int, distance: int, limit: int, gain: float) -> None:
    """Butterflies among `count` values, at `distance`, twice that, and so on below `limit`. The last applies `gain`."""
    while distance < limit:
        is_last = 2 * distance == limit
        first = 0
        while first < count:
            for index in range(first, first + distance, WIDTH):
                available = first + distance - index
                a = load(values, index, WIDTH, available)
                b = load(values, index + distance, WIDTH, available)
                a, b = _butterfly(a, b)
                store(values, index, one_nan(a * gain) if is_last else a, available)
                store(values, index + distance, one_nan(b * gain) if is_last else b, available)
            first += 2 * distance
        distance *= 2


@routine
def _rotate_neighbours(settings: Settings, source: Pointer, target: Pointer, count: int, signs: Pointer) -> int:
    """Groups that lie side by side. `signs` fill at least one vector. Returns the bits of the largest magnitude."""
    size = settings.rotation
    gain = settings.gain
    largest = magnitude_bits(filled(read(signs, 0), 0))
    for index in range(0, count, WIDTH):
        x = load(source, index, WIDTH, count - index) * read(signs, index & (size - 1))
        largest = at_least(largest, magnitude_bits(x))
        x = _between_lanes(x, exchange(x, 1), 1)
        if size > 2:
            x = _between_lanes(x, exchange(x, 2), 2)
        if size > 4:
            x = _between_lanes(x, exchange(x, 4), 4)
        if size > 8:
            x = _between_lanes(x, exchange(x, 8), 8)
        store(target, index, one_nan(x * gain) if size <= WIDTH else x, count - index)
    _distant_stages(target, count, np.intp(WIDTH), size, gain)
    return largest_lane(largest)


@routine
def _rotate_rows(settings: Settings, source: Pointer, target: Pointer, signs: Pointer) -> int:
    """One group of whole rows, as in a transposed matrix. Returns the bits of the largest magnitude."""
    length = settings.length
    largest = magnitude_bits(filled(read(signs, 0), 0))
    for row in range(settings.rotation):
        sign = signs[row]
        for column in range(0, length, WIDTH):
            index = row * length + column
            x = load(source, index, WIDTH, length - column)
            largest = at_least(largest, magnitude_bits(x))
            store(target, index, x * sign, length - column)
    count = settings.rotation * length
    _distant_stages(target, count, length, count, settings.gain)
    return largest_lane(largest)


@serial_kernel
def run_share(job: int, addresses: tuple, keys: tuple, largest: int, part: int, parts: int) -> int:
    """Rotate in the order of memory, called as `tiles.run_share` is.

    Groups run down the columns of a matrix of `height` by `length`, and `span` values hold whole groups.
    """
    settings_address, x, out, _ = addresses
    settings = record_at(settings_address, SETTINGS)
    size = settings.rotation
    signs = on_stack(size + WIDTH)
    draw_signs(signs, size, settings.sign_mode, keys[2], keys[3])
    for index in range(size, WIDTH):
        signs[index] = signs[index - size]

    count = settings.height * settings.length
    tasks = ceil_div(count, settings.span)
    seen = 0
    for task in range(tasks * part // parts, tasks * (part + 1) // parts):
        start = task * settings.span
        source = at(x, start)
        target = at(out, start)
        if settings.length == 1:
            seen = max(seen, _rotate_neighbours(settings, source, target, min(settings.span, count - start), signs))
        else:
            seen = max(seen, _rotate_rows(settings, source, target, signs))
    return seen
