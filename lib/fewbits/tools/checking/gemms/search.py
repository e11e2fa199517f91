"""Looking for a kernel that has an output's bits: among the presets, then among every choice that kernels make."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ....backends import choose_backend
from ....backends.reference.steps import Promotion
from ....base.integers import ceil_div, round_up
from ....ops.quantize import Quantized
from ....specs.accumulators import ACCUMULATORS, Accumulator
from ....specs.formats import FP32, Format
from ....specs.kernels import KERNELS, Kernel
from ..stored.elements import BF16, FP16
from ..stored.scales import E8M0, are_powers_of_two
from .problem import EXACT, FIRST, Fit, Problem

if TYPE_CHECKING:
    import pandas as pd

INTERVALS = (16, 32, 64, 128, 256, 512, 1024)
RANKING_PRODUCTS = 2**23  # for each candidate

SPLITS = (2, 3, 4, 5, 6, 7, 8, 12, 16, 32)
MAX_LIBRARY_SPLIT = 32  # the most that a recorded call has
REACH = 4  # sums are tried if they can err within this factor of the output's own error
FEW = 16  # outputs, below which the size of an error says too little to rule sums out


def candidates(
    problem: Problem, accumulators: Iterable[Accumulator], intervals: Iterable[int], **choices: Any
) -> Iterator[Kernel]:
    """Those accumulators and intervals that can take the operands, each with the interval that it really has."""
    tried: list[int | None] = [None, *(interval for interval in intervals if interval < problem.depth)]
    if problem.c is not None:  # one promotion, at the end: the addend comes last
        tried.append(round_up(problem.depth, 64))
    for accumulator in accumulators:
        wanted = [None] if accumulator.uses_blas else tried
        steps = filter(None, (problem.step_of(Kernel(accumulator, each, **choices)) for each in wanted))
        for interval in dict.fromkeys(step.width if isinstance(step, Promotion) else None for step in steps):
            yield Kernel(accumulator, interval, **choices)


def _presets(problem: Problem) -> list[Kernel]:
    return problem.remembered("presets", lambda: list(candidates(problem, ACCUMULATORS.values(), INTERVALS)))


def has_match(problem: Problem) -> bool:
    """Whether a preset has the bits of every output."""
    return any(problem.same(problem.run(kernel)).all() for kernel in _presets(problem))


def ranked(problem: Problem, kernels: Sequence[Kernel] = ()) -> list[tuple[Kernel, Fit]]:
    """Those kernels, or else the presets, best first."""
    fits = problem.fits(kernels or _presets(problem))
    return sorted(fits.items(), key=lambda each: (-each[1].matched, each[1].distance))


def rank(problem: Problem, kernels: Sequence[Kernel] = ()) -> "pd.DataFrame":
    """`ranked` as a table: `accumulator`, `promote_every`, `output`, `matched` and `distance`."""
    import pandas as pd  # slow to import, and a test that only asserts needs no table

    output = problem.output.name
    rows = [(each.accumulator.name, each.promote_every, output, *fit) for each, fit in ranked(problem, kernels)]
    # As objects, so that an interval is an int or None, which `gemm` takes back.
    table = pd.DataFrame(rows, columns=["accumulator", "promote_every", "output", "matched", "distance"], dtype=object)
    return table.astype({"accumulator": str, "output": str, "matched": float, "distance": float})


def wide_side(problem: Problem) -> Format | None:
    """The 16-bit format of one operand, if the other is narrower: a weight-only product."""
    narrow, wide = sorted(problem.formats, key=lambda format: format.bits)
    return wide if narrow.bits <= 8 and wide in (BF16, FP16) else None


def _forms(problem: Problem) -> list[tuple[Format | None, bool]]:
    """The forms in which a kernel may have given these operands to its instruction: `widen` and `folded`."""
    if wide := wide_side(problem):
        return [(wide, False), (wide, True), (None, False)]
    found: list[tuple[Format | None, bool]] = [(None, False)]
    own = problem.fit(EXACT).distance
    allowed = problem.allowed
    for format in allowed.conversions:  # dequantized first, if the output is much closer to that product
        if len(allowed.accumulators) == 1 or problem.fit(replace(EXACT, widen=format, folded=True)).distance < own / 2:
            found.append((format, True))
    return found


def distinct(problem: Problem, kernels: Iterable[Kernel]) -> Iterator[Kernel]:
    """The first of each set of kernels that do the same here, without those that cannot."""
    seen = set()
    for kernel in kernels:
        work = problem.work_of(kernel)
        if work[0] and work not in seen:
            seen.add(work)
            yield kernel


def _packing(problem: Problem) -> list[Kernel]:
    """DeepGEMM's kernel for Blackwell, where it takes the scales and does what no preset does with them."""
    operands = [x for x in (problem.a, problem.b) if isinstance(x, Quantized)]
    lengths = [x.scheme.block[1] for x in operands]
    if len(operands) < 2 or not all(length and length % 32 == 0 for length in lengths):
        return []
    kernel = replace(KERNELS["deepgemm-blackwell"], bias=None if problem.c is None else "last")
    sums = kernel.accumulator
    if sums not in problem.allowed.accumulators or not sums.datapath_for(*problem.formats, E8M0, E8M0):
        return []
    has_powers = all(x.scheme.scale == FP32 and are_powers_of_two(x.scales[x.scales != 0]) for x in operands)
    is_mxfp4 = all(x.scheme.scale == E8M0 and x.scheme.element.bits == 4 for x in operands)
    has_one_level = all((x.tensor_scale == 1).all() for x in operands)
    return [kernel] if has_one_level and (has_powers or is_mxfp4) else []


def presets(problem: Problem, intervals: tuple[int, ...]) -> list[Kernel]:
    """The distinct ones that are allowed, in each form. Only unwidened operands are worth promoting."""
    accumulators = problem.allowed.accumulators
    names = tuple(each.name for each in accumulators)

    def find(widen: Format | None, folded: bool) -> list[Kernel]:
        kernels = candidates(problem, accumulators, () if widen else intervals, widen=widen, folded=folded)
        return list(distinct(problem, kernels))

    lists = (problem.remembered((names, intervals, *each), partial(find, *each)) for each in _forms(problem))
    return [kernel for each in lists for kernel in each] + _packing(problem)


def _within_reach(problem: Problem, kernels: list[Kernel]) -> list[Kernel]:
    """Without the sums that must err far more than the output does, and with none if all err far less."""
    if problem.d.numel() < FEW:
        return kernels
    own = problem.fit(EXACT).distance
    errors = replace(problem, d=problem.rounded(problem.run(EXACT))).fits(kernels)
    if own > REACH * max([BF16.epsilon, *(fit.distance for fit in errors.values() if fit.distance < 1)]):
        return []
    fine = {kernel.accumulator.name for kernel, fit in errors.items() if fit.distance <= REACH * own}
    return [kernel for kernel in kernels if kernel.accumulator.name in fine]


def _splits(depth: int, unsplit: list[Kernel]) -> Iterator[Kernel]:
    """Ways to cut K, cuBLAS's first."""
    yield from unsplit
    libraries = [KERNELS[f"cublas-{gpu}{mode}"] for gpu in ("h100", "ada") for mode in ("", "-fast")]
    libraries = [each for each in libraries if any(each.accumulator == other.accumulator for other in unsplit)]
    for split_k, kernel in itertools.product(range(2, MAX_LIBRARY_SPLIT + 1), libraries):
        if (split_k - 1) * kernel.tile < depth:
            yield replace(kernel, split_k=split_k, bias=None)
    tiles = {round_up(ceil_div(depth, runs), tile): tile for tile in (32, 64, 128) for runs in SPLITS}
    for (length, tile), kernel in itertools.product(sorted(tiles.items(), reverse=True), unsplit):
        if length < depth and kernel.promote_every in (None, 128):
            split_k = ceil_div(depth, length)
            is_even = round_up(ceil_div(depth, split_k), tile) == length
            yield replace(kernel, split_k=split_k, tile=tile if is_even else length)


def _endings(problem: Problem, kernel: Kernel) -> list[Kernel]:
    """Every way to finish the same runs: to add them up, and to apply the scales and the addend."""
    unsplit = Kernel(kernel.accumulator, widen=kernel.widen, folded=kernel.folded, packs_scales=kernel.packs_scales)
    work = problem.remembered(("scales", unsplit), lambda: problem.corner.plan(unsplit))
    is_split = kernel.split_k > 1
    reductions = ["in-order", "pairwise"] if kernel.split_k > 2 else ["in-order"]

    scalings = ["together"]
    if len(work.scales) == 2 and not work.block_scaled:
        scalings += ["a-first", "b-first"]
    if is_split and work.scales:
        scalings.append("each-run")

    biases: list[str | None] = [None if problem.c is None else "last"]
    if problem.c is not None and work.scales:
        biases.append("fused")
    if problem.c is not None and problem.output.bits == 16:
        biases.append("after-rounding")

    found = [
        replace(kernel, reduction=reduction, scaling=scaling, bias=bias)
        for reduction, scaling, bias in itertools.product(reductions, scalings, biases)
    ]
    if is_split:
        narrow = [BF16, FP16] if problem.output == FP16 else [BF16]
        stored = dict.fromkeys([scalings[-1], "together"])  # runs are stored with their scales, or without
        for partials, reduction, scaling in itertools.product(narrow, ("in-place", "in-order"), stored):
            found.append(replace(found[0], partials=partials, reduction=reduction, scaling=scaling))
    return found


def _results(problem: Problem, kernel: Kernel, endings: list[Kernel]) -> torch.Tensor:
    """`[endings, batch, M, N]`, from one pass over K."""

    def compute() -> torch.Tensor:
        work = problem.plan(endings[0])
        add_up = work.adder(choose_backend("auto", problem.d))
        runs = problem.remembered(("runs", kernel), lambda: [work.run(add_up, n) for n in range(kernel.split_k)])
        # Only an addend can meet the output's rounding before the end.
        kernels = endings if problem.c is None else [replace(each, output=problem.output) for each in endings]
        works = (replace(work, kernel=each) for each in kernels)
        return torch.stack([work.folding.result(each.join(lambda n: runs[n].clone())) for each in works])

    return problem.remembered(("endings", kernel, problem.output.name), compute)


def _is_promising(probe: Problem, kernel: Kernel, endings: list[Kernel]) -> bool:
    """Whether one of the endings reproduces the probe's row."""
    misses = (~probe.same(_results(probe, kernel, endings))).flatten(1).sum(1).tolist()
    # BF16 partial sums are worth naming even if the sums beneath them differ in their last bits.
    allowed = [probe.d.numel() // 4 if each.partials is BF16 else 0 for each in endings]
    return any(missed <= most for missed, most in zip(misses, allowed, strict=True))


def search(problem: Problem) -> Iterator[tuple[Kernel, Fit]]:
    """Kernels worth a look on all these outputs: each preset, then other choices that fit one row."""
    plain = problem.fits(presets(problem, INTERVALS))
    yield from plain.items()
    closest = min(plain, key=lambda kernel: plain[kernel].distance)
    if problem.corner.plan(closest).block_scaled:  # the order of block scales changes the runs themselves
        yield from problem.fits([replace(closest, scaling=scaling) for scaling in ("a-first", "b-first")]).items()

    unsplit = _within_reach(problem, [each for each in plain if each.accumulator.method in ("tensor-core", "float64")])
    splits = problem.remembered(tuple(unsplit), lambda: list(distinct(problem, _splits(problem.depth, unsplit))))
    columns = torch.arange(problem.d.shape[-1])
    probe = problem.take((FIRST, FIRST, columns))
    for kernel in splits:
        endings = problem.remembered(("ways", kernel, problem.output.name), partial(_endings, problem, kernel))
        if not _is_promising(probe, kernel, endings):
            continue
        results = _results(problem, kernel, endings)
        same = problem.same(results)
        best = int(same.flatten(1).sum(1).argmax())
        yield endings[best], Fit(same[best].double().mean().item(), problem.distance(results[best]))
        if not same[best].all():  # a row that ruled this kernel out will rule out its like sooner
            matrix, row, _ = (~same[best]).nonzero()[0, :, None]
            probe = problem.take((matrix, row, columns))
