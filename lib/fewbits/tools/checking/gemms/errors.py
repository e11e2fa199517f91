"""Whether an output's errors are like those of a sound kernel, where no kernel has its bits.

Errors are in units of each output's size: the root of its square plus the squares of its products. A test's score is
what it measures over its limit. `docs/checking.md` gives the reasons for the limits.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch.nn.functional import avg_pool2d

from ....backends.reference.bounds import power_in
from ....ops.products.operands import Input, values_of
from ....ops.quantize import Quantized
from ....specs.formats import FP32
from ....specs.kernels import Kernel
from ..stored.elements import BF16
from . import wording
from .problem import EXACT, Problem
from .screening import is_at_the_edge
from .search import presets, wide_side

TILE = 4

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
LIKE_BF16 = f"its errors are like those of BF16 partial sums. {wording.IF_BF16_IS_MEANT}"
SHARPER = "Dump at least 8×8 outputs in float32, from operands of mean zero and a K of at most 4,096"

Result = tuple[Kernel, torch.Tensor]  # before the output's rounding


@dataclass(frozen=True)
class Errors:
    """`values` against the exact product, over the outputs that are `used`: a slope, an offset, and the rest."""

    values: torch.Tensor
    exact: torch.Tensor
    size: torch.Tensor
    slack: torch.Tensor  # what rounding the output can account for
    used: torch.Tensor

    def _mean(self, x: torch.Tensor) -> float:
        return x[self.used].mean().item()

    @cached_property
    def count(self) -> int:
        """Of independent outputs: equal ones may share their error."""
        return len(self.values[self.used].unique())

    @cached_property
    def signal(self) -> float:
        return math.sqrt(self._mean((self.exact / self.size) ** 2))

    @cached_property
    def slope(self) -> float:
        return self._mean((self.values - self.exact) * self.exact / self.size**2) / (self.signal**2 or 1)

    @cached_property
    def rest(self) -> torch.Tensor:
        return (self.values - (1 + self.slope) * self.exact) / self.size

    @cached_property
    def offset(self) -> float:
        return self._mean(self.rest)

    @cached_property
    def scatter(self) -> float:
        """With a share of the slope, which few outputs cannot tell from scatter."""
        return math.sqrt(self._mean(self.rest**2) + self.slope**2 / int(self.used.sum()) ** 2)

    @cached_property
    def excess(self) -> torch.Tensor:
        """The error that rounding the output cannot account for."""
        return torch.where(self.used, ((self.values - self.exact).abs() - self.slack).clamp(min=0) / self.size, 0)

    @cached_property
    def typical(self) -> float:
        return self.excess[self.used].median().item()

    @cached_property
    def rms(self) -> float:
        return math.sqrt(self._mean(((self.values - self.exact) / self.size) ** 2))

    @cached_property
    def groups(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """The excess's root mean square over each group of outputs, and how many each holds."""
        height, width = self.used.shape[1:]
        windows = {
            "row": (1, width),
            "column": (height, 1),
            "tile": (min(TILE, height), min(TILE, width)),
            "output": (1, 1),
        }
        stacked = torch.stack([self.excess**2, self.used.double()])
        sums = {"": stacked.sum((1, 2, 3))}
        sums |= {name: avg_pool2d(stacked, each, ceil_mode=True, divisor_override=1) for name, each in windows.items()}
        return {
            name: ((total / count.clamp(min=1)).sqrt(), count.clamp(min=1)) for name, (total, count) in sums.items()
        }


def errors_of(problem: Problem, used: torch.Tensor) -> Errors:
    """Of the problem's own output."""

    def squared_products() -> torch.Tensor:
        return values_of(problem.a).double().square() @ values_of(problem.b).double().square().mT

    output = problem.output
    scale = problem.scale_result or 1
    d = problem.d.double()
    exact = problem.run(EXACT).double() * scale
    addend = 0 if problem.c is None else problem.c.double() * scale
    squares = problem.remembered("squares", squared_products) * scale**2
    size = (exact**2 + squares + addend**2).sqrt().clamp(min=output.smallest)
    rounded_at = power_in(output, d)
    if problem.c is not None:  # the addend may come after a first rounding
        rounded_at += power_in(output, exact - addend)
    return Errors(d, exact, size, rounded_at * output.epsilon / 2, used)


class Judgement(NamedTuple):
    status: str
    reason: str
    voucher: Kernel | None = None  # of an output that is plausible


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
        if sums.datapaths or (sums.output == FP32 and is_first) or len(problem.allowed.accumulators) == 1:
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


def _flaw(problem: Problem, own: Errors, scores: dict[str, float]) -> str:
    if scores["slope"] > 1 and own.scatter < abs(own.slope) / 2:
        return _times_exact(own.slope)
    if scores["offset"] > 1 and own.scatter < 2 * abs(own.offset):
        return f"it is offset by {own.offset:.2g} of an output's size"
    if any(each.vouches for each in _likenesses(problem, own, _bf16_results(problem))):
        return LIKE_BF16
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
    name = wording.resembled(like.kernel, [each.kernel for each in vouching])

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
    sentences += wording.flushing(like.kernel, problem)
    return Judgement("plausible", " ".join(sentences).removesuffix("."), like.kernel)


def compare(problem: Problem) -> Judgement:
    """`plausible`, `undecided` or `wrong`, with the reason as a clause. One kernel must account for every output."""
    special, explained = _special_outputs(problem)
    results = list(_sound_results(problem))
    if BF16 in problem.allowed.sums:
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
    return Judgement("wrong", _flaw(problem, own, closest.scores))
