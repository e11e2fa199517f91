"""One tensor's own values and scales, read a band of rows at a time."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import torch
from scipy import stats
from torch.nn.functional import pad

from ....base.checks import padded
from ....base.integers import round_up
from ....files.stored import StoredTensor
from ....ops.products.operands import values_of
from ....ops.quantize import Quantized
from ....specs.schemes import Scheme
from ..entries import ScaledWeight
from ..swizzling import fits_its_order
from .activations import is_activation_scale
from .flags import FP16_LARGEST, FP16_LEAST, Flag
from .reference import EXCESS, is_smoothed, squared_errors

BAND_VALUES = 2**21
CHANCE = 1e-6  # that a block of evenly spread values looks saturated
SHARED_REACH = 1 / 32  # layers that share one scale for the whole tensor fall short of the range, but not this far
LOW_TOP_SCALE = 448 * SHARED_REACH
LEAST_SCALE = 2.0**-126  # a server's FP32 may read less as zero, E8M0's code 0 included

_MAY_BE_INFINITE = re.compile(r"mask|_(min|max)$")  # masks, and the bounds of a clamp


@dataclass
class Scan:
    """What one pass over a tensor found."""

    counts: Counter[str] = field(default_factory=Counter)  # of what could be wrong
    largest: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # each matrix's largest magnitude
    squares: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # see `squared_errors`
    is_smoothed: bool = False


def _block_rows(entry: StoredTensor) -> int:
    if not isinstance(entry, ScaledWeight):
        return 1
    return entry.row_count if entry.scheme.block == (None, None) else min(entry.block_rows, entry.shape[-2])


def _stripes(entry: StoredTensor) -> Iterator[list[slice]]:
    """Runs of whole blocks, each as bands of rows. Only a block that is too large for one band has several."""
    if not math.prod(entry.shape):
        return
    band_rows = max(1, BAND_VALUES // math.prod(entry.shape[-1:]))
    block_rows = _block_rows(entry)
    stripe_rows = max(band_rows // block_rows, 1) * block_rows
    # Blocks start afresh in each matrix of a stack, unless they are one row or the whole of it.
    height = entry.row_count if block_rows in (1, entry.row_count) else entry.shape[-2]
    for top in range(0, entry.row_count, height):
        for first in range(top, top + height, stripe_rows):
            last = min(first + stripe_rows, top + height)
            yield [slice(start, min(start + band_rows, last)) for start in range(first, last, band_rows)]


def _top_share(scheme: Scheme) -> float:
    """The most of a block that rounds to the largest element, for evenly spread values under a sound scale."""
    element = scheme.element
    boundary = element.largest - 2.0**element.max_exponent * element.epsilon / 2
    reach = 2.0 ** (element.max_exponent + 1) if scheme.scale.powers_only else element.largest * 17 / 16
    return 1 - boundary / reach


@cache
def _too_many(trials: int, share: float) -> float:
    return stats.binom.isf(CHANCE, trials, share)


def _count_runs(q: Quantized, counts: Counter[str]) -> torch.Tensor:
    """Counts the elements at the limit in each row of each block, and returns those runs' largest magnitudes."""
    length = q.tiling.columns
    magnitudes = padded(q.elements.abs(), length).unflatten(-1, (-1, length))
    at_top = (magnitudes == q.scheme.element.largest).sum(-1, dtype=torch.int32)
    # The block's own largest value is always at the top, so it does not count.
    saturated = at_top > _too_many(length - 1, _top_share(q.scheme)) + 1
    counts.update(runs=at_top.numel(), saturated=int(saturated.sum()), at_top=int(at_top.sum()))
    return magnitudes.amax(-1)


def _note_largest(q: Quantized, peaks: torch.Tensor, band: slice, height: int, largest: dict[int, float]) -> None:
    """In float64, so that it shows what FP32 would lose. NaN and infinite parts have flags of their own."""
    sizes = (peaks.double() * q.scales * q.tensor_scale).abs().nan_to_num(0, posinf=0).amax(1)
    matrices = torch.arange(band.start, band.stop) // height
    for matrix in matrices.unique().tolist():
        largest[matrix] = max(largest[matrix], float(sizes[matrices == matrix].max()))


def _low_peak(entry: ScaledWeight) -> float:
    is_whole = entry.scheme.block[0] != 1 and entry.scheme.block[1] is None
    return entry.scheme.element.largest * (SHARED_REACH if is_whole else 1 / 2)


def _count_blocks(peaks: torch.Tensor, scales: torch.Tensor, entry: ScaledWeight) -> dict[str, int]:
    """From the peaks and scales of each row."""
    rows = min(_block_rows(entry), len(peaks))
    peaks = pad(peaks, (0, 0, 0, round_up(len(peaks), rows) - len(peaks))).unflatten(0, (-1, rows)).amax(1)
    scales = scales[::rows]
    found = {
        "nan_blocks": ~peaks.isfinite(),
        "nan_scales": ~scales.isfinite(),
        "negative_scales": scales < 0,
        "zero_scales": (scales.abs() < LEAST_SCALE) & (peaks > 0),
        "nonzero_blocks": peaks > 0,
        "low_blocks": (peaks > 0) & (peaks < _low_peak(entry)),
        "high_scales": scales >= LOW_TOP_SCALE,
    }
    return {"blocks": scales.numel()} | {name: int(where.sum()) for name, where in found.items()}


def _compare(stored: torch.Tensor | Quantized, original: torch.Tensor, entry: StoredTensor, found: Scan) -> None:
    is_first = not found.squares
    squares = squared_errors(stored, original, entry)
    for name, value in squares.items():
        found.squares[name] += value
    if is_first and isinstance(stored, Quantized) and isinstance(entry, ScaledWeight):
        is_far = squares["error"] > EXCESS * squares["our_error"]  # which spares sound weights the fit
        found.is_smoothed = is_far and is_smoothed(stored, original, entry)


def scan(entry: StoredTensor, original: StoredTensor | None) -> Scan:
    """Read the tensor once, beside its original if there is one."""
    found = Scan()
    for bands in _stripes(entry):
        peaks = scales = torch.zeros(())
        for band in bands:
            stored = entry.take(band)
            if isinstance(stored, Quantized):
                runs = _count_runs(stored, found.counts)
                _note_largest(stored, runs, band, entry.shape[-2], found.largest)
                # A small tensor kept from each band would pin the memory around it.
                peaks = torch.maximum(peaks, runs.amax(0, keepdim=True)) if len(bands) > 1 else runs
                scales = stored.scales[: len(peaks)]
            else:
                found.counts.update(nan_values=int(stored.isnan().sum()), infinite_values=int(stored.isinf().sum()))
            if original is not None:
                _compare(stored, values_of(original.take(band)), entry, found)
        if isinstance(entry, ScaledWeight):
            found.counts.update(_count_blocks(peaks, scales, entry))
    return found


def _broken_scales(entry: ScaledWeight, counts: Counter[str]) -> Iterator[tuple[str, str]]:
    of_blocks = f"of {counts['blocks']:,} blocks"
    outer = entry.tensor_scales
    if not outer.isfinite().all():
        yield "NaN scale", "the global scale multiplies by infinity or NaN"
    elif counts["nan_scales"]:
        yield "NaN scale", f"{counts['nan_scales']:,} {of_blocks}"
    if (outer.abs() < LEAST_SCALE).any():
        yield "zero scale", f"the global scale multiplies by {outer.abs().min():.3g}"
    elif counts["zero_scales"]:
        yield "zero scale", f"{counts['zero_scales']:,} {of_blocks} lose their values"
    if counts["negative_scales"] or (outer < 0).any():
        yield "negative scale", f"{counts['negative_scales']:,} {of_blocks}, and {int((outer < 0).sum())} global scales"


def _poor_fit(entry: ScaledWeight, counts: Counter[str]) -> Iterator[tuple[str, str]]:
    """Elements that do not fill their format's range as a sound scale makes them."""
    values = math.prod(entry.shape)
    length = min(entry.scheme.block[1] or entry.shape[-1], entry.shape[-1])
    expected = _top_share(entry.scheme)
    too_many = _too_many(values, expected + (1 - expected) / length)
    if counts["saturated"] > 100 * CHANCE * counts["runs"] or counts["at_top"] > too_many:
        share = counts["at_top"] / values
        yield "saturated blocks", f"{share:.1%} of elements are at the limit; {counts['saturated']:,} blocks stand out"
    has_global_scale = entry.scheme.is_two_level and bool((entry.tensor_scales != 1).any())
    if counts["low_blocks"] > counts["nonzero_blocks"] / 2:
        low = f"{counts['low_blocks']:,} of {counts['blocks']:,} blocks stay below {_low_peak(entry):g}"
        yield "unused range", f"{low}, of a possible {entry.scheme.element.largest:g}"
    elif has_global_scale and counts["nonzero_blocks"] and not counts["high_scales"]:
        yield "unused range", f"no block scale reaches {LOW_TOP_SCALE:g}, of a possible 448"


def _odd_sizes(found: Scan) -> Iterator[tuple[str, str]]:
    """Scales that are each a fine number, and together with the elements give no usable weight."""
    if max(found.largest.values()) > FP16_LARGEST:
        yield "huge values", f"they reach {max(found.largest.values()):.3g}, beyond FP16. A scale may be inverted"
    matrix = min(found.largest, key=found.largest.__getitem__)
    was_compared = bool(found.squares)  # then its error tells whether the original is as small
    if found.largest[matrix] < FP16_LEAST and not was_compared:
        where = f"expert {matrix}'s" if len(found.largest) > 1 else "its"
        yield "vanishing values", f"{where} largest is {found.largest[matrix]:.3g}, which is nothing in FP16"


def value_flags(entry: StoredTensor, found: Scan) -> list[Flag]:
    counts = found.counts
    faults: list[tuple[str, str]] = []
    if isinstance(entry, ScaledWeight) and counts["blocks"]:
        faults += list(_broken_scales(entry, counts)) or _odd_sizes(found)
        if counts["nan_blocks"]:
            faults.append(("NaN values", f"{counts['nan_blocks']:,} of {counts['blocks']:,} blocks"))
        faults += _poor_fit(entry, counts)
        if fits_its_order(entry) is False:
            faults.append(("misplaced scales", "they fit their elements only in the other order, swizzled or plain"))
    elif not is_activation_scale(entry.name):
        if counts["nan_values"]:
            faults.append(("NaN values", f"{counts['nan_values']:,} of them"))
        if counts["infinite_values"] and not _MAY_BE_INFINITE.search(entry.name):
            faults.append(("infinite values", f"{counts['infinite_values']:,} of them"))
    return [Flag(entry.name, *fault) for fault in faults]
