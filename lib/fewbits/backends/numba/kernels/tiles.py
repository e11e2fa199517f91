"""One pass over a float32 tensor, which measures or quantizes it a tile at a time, after any rotation.

A tile holds `span` values of each of 16 rows, one row to a lane. Blocks and rotations run along rows, so every
butterfly, maximum and ordered sum is an operation on whole vectors, however the tensor lies in memory.
"""

import numpy as np
from numba import prange

from ....specs.modes import MS_EDEN
from .blocks import INFINITY_BITS, NOTE, choose_scales, correct_scales, measure, round_blocks, survey
from .compiling import call_at, ceil_div, kernel, routine, serial_kernel
from .lanes import WIDTH, Pointer, at, on_stack, read, record_at, transpose_square, write
from .rotation import draw_signs, rotate
from .settings import QUANTIZE, ROUND, SETTINGS, SURVEY

SQUARE = 8  # the side of what is transposed at once


@routine
def _copy(
    source: Pointer, source_row: int, source_column: int, target: Pointer, target_row: int, target_column: int,
    rows: int, columns: int,
) -> None:  # fmt: skip
    """Copy up to 16 rows, given the strides of both sides. Each side has a stride of 1."""
    done = 0
    if rows == WIDTH and source_row == target_row == 1:
        for column in range(columns):
            write(target, column * target_column, read(source, column * source_column))
        return
    if rows == WIDTH:
        done = columns - columns % SQUARE
        for row in range(0, WIDTH, SQUARE):
            for column in range(0, done, SQUARE):
                start = row * source_row + column * source_column
                place = row * target_row + column * target_column
                transpose_square(
                    source, start, source_row * source_column, target, place, target_row * target_column, SQUARE
                )
    for column in range(done, columns):
        for row in range(rows):
            target[row * target_row + column * target_column] = source[row * source_row + column * source_column]


@serial_kernel
def run_share(job: int, addresses: tuple, keys: tuple, largest: int, part: int, parts: int) -> int:
    """Do one of `parts` shares of a job, and return the bits of the largest magnitude that it measured.

    `addresses` are those of the settings, the tensor, its result, and the notes: `[stripes of 16 rows, blocks, NOTE]`,
    or 0 if nobody will read them. `keys` are two for the rounding and two for the signs. `largest` has the bits of the
    tensor's amax, if that is needed.
    """
    settings_address, x, out, notes = addresses
    settings = record_at(settings_address, SETTINGS)
    if job == SURVEY and not settings.rotation:
        return survey(settings, at(x, 0), part, parts)
    height = settings.height
    length = settings.length
    span = settings.span
    columns = settings.columns
    tile = on_stack(span * WIDTH)
    draws = on_stack(span * WIDTH)
    own_notes = on_stack((span // columns + 1) * NOTE)
    signs = on_stack(settings.rotation + WIDTH)
    draw_signs(signs, settings.rotation, settings.sign_mode, keys[2], keys[3])
    # As plain integers: Numba would compile `_copy` again for each constant.
    tile_row = np.intp(1)
    tile_column = np.intp(WIDTH)

    down = ceil_div(height, WIDTH)
    across = ceil_div(length, columns)
    spans = ceil_div(length, span)
    first_stripe = settings.batch * down * part // parts
    stripes = settings.batch * down * (part + 1) // parts - first_stripe
    seen = 0
    for task in range(stripes * spans):
        if settings.x_row == 1 and settings.batch == 1:  # downward is the order of memory
            stripe = first_stripe + task % stripes
            left = task // stripes * span
        else:
            stripe = first_stripe + task // spans
            left = task % spans * span
        matrix = stripe // down
        row = stripe % down * WIDTH
        rows = min(WIDTH, height - row)
        depth = min(span, length - left)
        source = at(x, matrix * height * settings.x_length + row * settings.x_row + left * settings.x_column)
        target = at(out, matrix * height * length + row * settings.out_row + left * settings.out_column)
        noted = at(notes, (stripe * across + left // columns) * NOTE) if notes else own_notes

        stored = min(depth, settings.x_length - left)
        for index in range(stored * WIDTH if rows == WIDTH else 0, depth * WIDTH):  # past the tensor's edges
            tile[index] = 0
        _copy(source, settings.x_row, settings.x_column, tile, tile_row, tile_column, rows, stored)
        if settings.rotation:
            rotate(tile, depth, settings.rotation, signs, settings.gain)
        if job != ROUND:
            seen = max(seen, measure(settings, tile, depth, left % columns, noted))
        if job < ROUND:  # it only measures
            continue
        if job == QUANTIZE:
            if seen >= INFINITY_BITS:
                break
            choose_scales(settings, tile, depth, noted, largest)
            if settings.mode == MS_EDEN:
                number = (matrix * height + row) * across + left // columns
                correct_scales(settings, tile, depth, noted, keys, number, across)
        number = matrix * height * length + row * settings.draw_row + left * settings.draw_column
        round_blocks(settings, tile, depth, left % columns, noted, keys, number, draws, source, target)
        _copy(tile, tile_row, tile_column, target, settings.out_row, settings.out_column, rows, depth)
    return seen


@kernel
def run_in_parallel(code: int, job: int, addresses: tuple, keys: tuple, largest: int, seen: np.ndarray) -> None:
    """`run_share`, called by its address: Numba would compile it three more times to link it into a parallel loop."""
    for part in prange(seen.size):
        seen[part] = call_at(code, (job, addresses, keys, largest, np.intp(part), seen.size))


@kernel
def dots(x: np.ndarray, y: np.ndarray, rows: int, columns: int, power: int, out: np.ndarray) -> None:
    """Each block's float64 sum of x y, or of |x - y| to the `power` 1 or 2: along each row, then downward."""
    _, height, length = x.shape
    down = out.shape[1]
    for task in prange(x.shape[0] * down):
        matrix, stripe = divmod(np.intp(task), down)
        for block in range(out.shape[2]):
            total = 0.0
            for row in range(stripe * rows, min(height, (stripe + 1) * rows)):
                row_sum = 0.0
                for column in range(block * columns, min(length, (block + 1) * columns)):
                    index = np.uintp(column)
                    first = np.float64(x[matrix, row, index])
                    second = np.float64(y[matrix, row, index])
                    miss = abs(first - second)
                    if power:
                        row_sum += miss if power == 1 else miss * miss
                    else:
                        row_sum += first * second
                total += row_sum
            out[matrix, stripe, block] = total
