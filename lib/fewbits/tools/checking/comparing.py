"""Whether an output's errors are like those of a sound kernel, where no kernel has its bits.

A test's score is what it measures over its limit. `docs/checking.md` gives the reasons for the limits.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ...ops.products.operands import Input
from ...ops.quantize import Quantized
from ...specs.formats import FP32
from ...specs.kernels import Kernel
from . import verdicts
from .errors import Errors, errors_of
from .problem import EXACT, Problem
from .screening import is_at_the_edge
from .searching import BF16, presets, wide_side

LADDER = (128, 512, 2048, 8192, 32768)  # promotion intervals, whose errors lie about four times apart
SIZE_MARGIN = 3  # over a sound kernel's scatter
DRIFT_MARGIN = 1.5  # over its slope and offset
LEAST_COARSE = 0.7  # less scatter than this share of a sound kernel's raises a doubt about a drift, but cannot convict
CHANCE = 4  # standard errors
WRONG = 1.5  # the score that convicts; between 1 and this, the data cannot decide
FAR_COARSER = 8  # a kernel whose typical error is this many times the output's cannot vouch for it
FEWEST = 8  # distinct outputs that statistics need
WRONG_IF_FEW = 10  # the score that convicts without them
HIDDEN = 0.05  # the data cannot decide if an error of this size could lie among the sound ones
GREAT_DRIFT = 0.01  # a slope past this passes only with a sound kernel's very bits, since a wrong scale gives the same
LIKE_BF16 = "its errors are like those of BF16 partial sums. If they are meant, pass allow_bf16_partials"
SHARPER = "Dump at least 8×8 outputs in float32, from operands of mean zero and a K of at most 4,096"

Result = tuple[Kernel, torch.Tensor]  # before the output's rounding


class Judgement(NamedTuple):
    status: str
    reason: str


class Likeness(NamedTuple):
    """How the output's errors compare with one sound kernel's."""

    kernel: Kernel
    distance: float  # between the two outputs
    scores: dict[str, float]
    vouches: bool  # every test passes, and not merely because the kernel is far coarser

    @property
    def score(self) -> float:
        return max(self.scores.values())


def _reordered(problem: Problem, reverse: bool) -> Problem:
    """The same products, with K's whole blocks in reverse or in a random order."""
    scaled = [x for x in (problem.a, problem.b) if isinstance(x, Quantized)]
    length = math.lcm(*(each[1] or 1 for x in scaled for each in (x.scheme.block, x.scheme.outer_block)))
    count = problem.depth // length
    source = torch.Generator().manual_seed(0)
    blocks = torch.arange(count).flip(0) if reverse else torch.randperm(count, generator=source)
    in_blocks = (blocks[:, None] * length + torch.arange(length)).flatten()
    order = torch.cat([in_blocks, torch.arange(count * length, problem.depth)])

    def moved(x: torch.Tensor, each: int | None) -> torch.Tensor:
        return x[..., order[::each] // each] if each else x

    def whole(x: Input) -> Input:
        if not isinstance(x, Quantized):
            return moved(x, 1)
        outer = moved(x.tensor_scale, x.scheme.outer_block[1])
        return Quantized(moved(x.elements, 1), moved(x.scales, x.scheme.block[1]), outer, x.scheme)

    return replace(problem, a=whole(problem.a), b=whole(problem.b), memory={})


def _sound_results(problem: Problem) -> Iterator[Result]:
    """Each GPU's sums and FP32's at a ladder of intervals, and without promotion in other orders of K too."""
    orders = problem.remembered("orders", lambda: [_reordered(problem, reverse) for reverse in (True, False)])
    unpromoted: dict[tuple[object, ...], Kernel] = {}
    for kernel in presets(problem, LADDER):
        sums = kernel.accumulator
        is_first = unpromoted.setdefault((sums.name, kernel.widen, kernel.folded), kernel) is kernel
        if sums.datapaths or (sums.output == FP32 and is_first):
            for each in [problem, *orders] if is_first else [problem]:
                yield kernel, each.run(kernel)


def _bf16_results(problem: Problem) -> Iterator[Result]:
    for split_k in (2, 8, 32):
        kernel = replace(EXACT, split_k=split_k, tile=32, partials=BF16, reduction="in-place")
        yield kernel, problem.run(kernel)


def _drift_scores(own: Errors, sound: Errors, chances: dict[str, float], coarser: float) -> dict[str, float]:
    """The slope and the offset, each against the sound kernel's in the same direction."""
    scores = {}
    for name, chance in chances.items():
        ours = getattr(own, name)
        theirs = max(0, getattr(sound, name) * math.copysign(1, ours))
        scores[name] = abs(ours) / (DRIFT_MARGIN * coarser * theirs + chance)
    return scores


def _tested(own: Errors, sound: Errors, rounded: Errors, leeway: float) -> tuple[dict[str, float], bool]:
    """The scores against a sound kernel, and whether it vouches. `sound` is its result, and `rounded` its output."""
    noise = CHANCE * max(own.scatter, rounded.scatter) / math.sqrt(own.count) + FP32.epsilon
    chances = {"slope": noise / (own.signal or 1) + leeway, "offset": noise}
    # Truncation brings drift and scatter together, so more of one is allowed only with more of the other.
    coarser = min(own.scatter / rounded.scatter, SIZE_MARGIN) if rounded.scatter else 1
    scores = _drift_scores(own, sound, chances, max(coarser, LEAST_COARSE))
    for name, (ours, counts) in own.groups.items():
        usual = sound.groups[name][0].clamp(min=sound.rms + leeway + FP32.epsilon)
        scores[name] = (ours / (SIZE_MARGIN * usual * (1 + 3 / counts.sqrt()))).max().item()
    passes = max(*scores.values(), *_drift_scores(own, sound, chances, coarser).values()) <= 1
    return scores, passes and rounded.typical <= FAR_COARSER * own.typical


def _likenesses(problem: Problem, own: Errors, results: Iterable[Result]) -> Iterator[Likeness]:
    """Against each kernel that does not overflow where the output is an ordinary number."""
    wide = wide_side(problem)
    leeway = wide.epsilon / 2 if wide else 0  # such kernels may hold a global scale in that format
    for kernel, result in results:
        rounded = replace(own, values=problem.rounded(result).double())
        if (result + rounded.values)[own.used].isfinite().all():
            sound = replace(own, values=result.double() * (problem.scale_result or 1))
            distance = ((rounded.values - own.values) / own.size)[own.used].norm().item()
            yield Likeness(kernel, distance, *_tested(own, sound, rounded, leeway))


def _special_outputs(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs that are no ordinary number, or should be none; and those of them that the exact product explains."""
    d = problem.d
    result = problem.run(EXACT)
    exact = result.double() * (problem.scale_result or 1)
    is_saturated = (d.abs() == problem.output.largest) & (exact.abs() >= problem.output.largest)
    special = ~d.isfinite() | ~exact.isfinite() | is_saturated
    return special, problem.same(result) | (d.isnan() & exact.isinf()) | is_at_the_edge(problem, exact)


def _times_exact(slope: float) -> str:
    digits = max(3, 2 - math.floor(math.log10(abs(slope))))
    return f"it is {1 + slope:.{digits}g} times the exact product".replace("-", "−")


def _flaw(own: Errors, scores: dict[str, float]) -> str:
    if scores["slope"] > 1 and own.scatter < abs(own.slope) / 2:
        return _times_exact(own.slope)
    if scores["offset"] > 1 and own.scatter < 2 * abs(own.offset):
        return f"it is offset by {own.offset:.2g} of an output's size"
    excess = own.excess[own.used]
    if excess.max() > 100 * max(own.typical, FP32.epsilon) or scores[""] <= 1:
        return f"some outputs err by up to {excess.max():.2g} of their size, more than sound sums do here"
    return f"its errors, {own.rms:.2g} of an output's size, are unlike those of sound sums on these operands"


def _short_of_wrong(problem: Problem, own: Errors, found: list[Likeness]) -> Judgement:
    """For errors that do not convict: `plausible`, naming the kernel that vouches for them, or `undecided`."""
    if own.count < FEWEST:
        return Judgement("undecided", f"it has too few distinct outputs to judge. {SHARPER}")
    vouching = [each for each in found if each.vouches]
    like = min(vouching, key=lambda each: each.distance) if vouching else min(found, key=lambda each: each.score)
    name = verdicts.resembled(like.kernel, [each.kernel for each in vouching])

    chance = CHANCE * own.scatter / math.sqrt(own.count)
    of_rounding = replace(own, values=problem.rounded(problem.run(EXACT)).double()).slope
    if abs(own.slope - of_rounding) - chance / (own.signal or 1) > GREAT_DRIFT:
        both = f"A wrong scale gives that, and on these operands a like drift comes from {name}"
        return Judgement("undecided", f"{_times_exact(own.slope)}. {both}. {SHARPER}")
    if not vouching:
        return Judgement("undecided", f"its errors are only partly like those of {name}. {SHARPER}")
    if abs(own.slope) + chance > HIDDEN:
        return Judgement("undecided", f"errors this large could hide a {HIDDEN:.0%} fault. {SHARPER}")
    sentences = [f"its errors, {own.rms:.2g} of an output's size, are like those of {name}."]
    sentences += verdicts.flushing(like.kernel, problem)
    return Judgement("plausible", " ".join(sentences).removesuffix("."))


def compare(problem: Problem, allow_bf16_partials: bool) -> Judgement:
    """`plausible`, `undecided` or `wrong`, with the reason as a clause. One kernel must account for every output."""
    special, explained = _special_outputs(problem)
    results = list(_sound_results(problem))
    if allow_bf16_partials:
        results += _bf16_results(problem)
    odd = special & ~explained
    if odd.any():
        results = [(kernel, result) for kernel, result in results if problem.same(result)[odd].all()]
    if not results:
        reason = f"{int(odd.sum()):,} outputs are, or should be, infinite, NaN or saturated unlike any sound kernel's"
        return Judgement("wrong", reason)
    used = ~special & problem.counted
    if not used.any():
        return Judgement("undecided", "no output is an ordinary number. Scale the operands down")

    own = errors_of(problem, used)
    found = list(_likenesses(problem, own, results))
    if not found:
        return Judgement("undecided", "sound kernels overflow here. Scale the operands down")
    closest = min(found, key=lambda each: each.score)
    if closest.score <= (WRONG if own.count >= FEWEST else WRONG_IF_FEW):
        return _short_of_wrong(problem, own, found)
    like_bf16 = any(each.vouches for each in _likenesses(problem, own, _bf16_results(problem)))
    return Judgement("wrong", LIKE_BF16 if like_bf16 else _flaw(own, closest.scores))
