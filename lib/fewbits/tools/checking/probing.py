"""Recovering a black-box kernel's accumulator from designed inputs.

Most probes are one dot product of three terms: a large one, its negative, and a small one. The large pair
cancels, so the result is the small term if the kernel kept it, and zero if it was cut off.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ...base.checks import is_whole
from ...base.integers import round_up
from ...base.names import look_up
from ...ops.cast import cast
from ...ops.products.operands import DTYPE_FORMATS
from ...ops.products.plans import execute
from ...specs.accumulators import ACCUMULATORS, Accumulator, Datapath
from ...specs.formats import FORMATS, FP32, Format
from ...specs.kernels import Kernel

SIDE = 64  # M and N of every call
LARGE = 15  # the large terms' exponent
SPAN = 33  # how far below it the smallest term lies. FP16 holds both, as E4M3 products
MAX_STEP = 256

BlackBox = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Probe = tuple[int, int, int]  # where the small term is, how many bits below the pair, and where the large pair starts
Trial = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # a, b, and what the kernel returned


@dataclass(frozen=True)
class _Bench:
    kernel: BlackBox
    dtype: torch.dtype
    format: Format
    depth: int

    def call(self, a: torch.Tensor, b: torch.Tensor) -> Trial:
        a, b = (cast(x, self.format).to(self.dtype) for x in (a, b))
        d = torch.as_tensor(self.kernel(a.clone(), b.clone()))
        if d.shape != (SIDE, SIDE):
            raise ValueError(f"For a and b of {list(a.shape)}, the kernel must return a @ b.T, not {list(d.shape)}.")
        return a, b, d.detach().cpu().float()

    def survivors(self, probes: Sequence[Probe]) -> list[bool]:
        """Whether each probe's small term comes through. Probe i is row i of both operands."""
        kept = []
        large = min(LARGE, 2 * self.format.max_exponent)  # E4M3FNUZ's range lies one bit lower
        for first in range(0, len(probes), SIDE):
            batch = probes[first : first + SIDE]
            last = max(max(small, pair + 1) for small, _, pair in batch)
            depth = round_up(last + 1, 128)
            a, b = torch.zeros(2, SIDE, depth)
            for row, (small, drop, pair) in enumerate(batch):
                for position, power, sign in ((small, large - drop, 1), (pair, large, 1), (pair + 1, large, -1)):
                    a[row, position] = sign * 2.0 ** (power - power // 2)
                    b[row, position] = 2.0 ** (power // 2)
            results = self.call(a, b)[2].diagonal().tolist()
            kept += [result == 2.0 ** (large - drop) for result, (_, drop, _) in zip(results, batch, strict=False)]
        return kept

    def random_trials(self, source: torch.Generator) -> list[Trial]:
        """Zero-mean, one-signed and widely spread operands, small enough for FP16."""
        normal, spread = torch.randn(2, 2, SIDE, self.depth, generator=source)
        uniform = torch.rand(2, SIDE, self.depth, generator=source) * (4096 / self.depth) ** 0.5
        spread *= 2.0 ** torch.randint(-7, 2, spread.shape, generator=source)
        return [self.call(*pair) for pair in (normal, uniform, spread)]

    def carry_trial(self, products: int, source: torch.Generator) -> Trial:
        """One step whose sum carries far above its terms, so that the result needs every bit that it may keep."""
        a, b = torch.zeros(2, SIDE, round_up(products, 128))
        first = (a.shape[1] - 1) // products * products  # the last step: a later one would cut the result again
        for operand in (a, b):
            operand[:, first:] = 1.625 + torch.rand(operand[:, first:].shape, generator=source) / 4
            operand[:, first] *= 2.0 ** -torch.randint(13, (SIDE,), generator=source)
        return self.call(4 * a, 4 * b)


def _leading(flags: Sequence[bool]) -> int:
    return next((index for index, flag in enumerate(flags) if not flag), len(flags))


def _step_shape(bench: _Bench) -> tuple[int, bool]:
    """Products to an instruction, and whether it takes two passes: which terms does a large pair at 0 wipe out?"""
    positions = range(2, min(MAX_STEP + 1, bench.depth))
    survived = bench.survivors([(position, SPAN, 0) for position in positions])
    lost = [position for position, kept in zip(positions, survived, strict=True) if not kept]
    if lost and 2 not in lost:
        return round_up(lost[-1] + 1, 4), True
    return (lost[-1] + 1 if lost else 2), False  # IEEE additions look like 2 as well


def _interval(bench: _Bench, width: int) -> int | None:
    """A small running sum survives a later large pair only if it was promoted in between."""
    starts = [start for start in range(width, bench.depth - 1, width) if start <= 256 or start % 32 == 0]
    kept = bench.survivors([(0, SPAN, start) for start in starts])
    return next((start for start, survived in zip(starts, kept, strict=True) if survived), None)


def _hypotheses(bench: _Bench, width: int, two_passes: bool, kept_bits: int) -> Iterator[Accumulator]:
    """Accumulators with the measured step: presets first, then every format and rounding of the result."""
    products = width // 2 if two_passes else width
    for preset in ACCUMULATORS.values():
        path = preset.datapath_for(bench.format, bench.format)
        if path is None:
            continue
        # A step that aligns nothing looks to the probes like IEEE additions.
        seen = (path.products, path.two_passes, path.fraction_bits) if path.aligns else (2, False, SPAN)
        if seen == (products, two_passes, kept_bits):
            yield preset
    for preset in ACCUMULATORS.values():
        if not preset.datapaths and (width == 2 or kept_bits == SPAN or preset.method == "float32"):
            yield preset
    if kept_bits == 0 or products > MAX_STEP:
        return
    results = [(FP32, bits) for bits in range(23, 0, -1)] + [(FORMATS["fp16"], 10), (FORMATS["bf16"], 7)]
    for output, bits in results:
        for rounding in ("toward-zero", "nearest"):
            path = Datapath((bench.format,), products, kept_bits, bits, two_passes, "identified by probes", rounding)
            yield Accumulator("identified", output, (path,), zero_exponent=output.min_exponent - 7)


def _intervals(bench: _Bench, base: Accumulator, probed: int | None) -> list[int | None]:
    """A step that never cuts the running sum hides a promotion from the probes, so every interval is possible."""
    path = base.datapath_for(bench.format, bench.format)
    if path and (path.two_passes or not path.aligns):
        return [None, *range(path.width, bench.depth, path.width)]
    return [None] if base.uses_blas else list(dict.fromkeys([probed, None]))


def _reproduces(accumulator: Accumulator, trials: Sequence[Trial]) -> bool:
    """One row rules out most accumulators cheaply. A BLAS may sum it differently from the whole."""
    kernel = Kernel(accumulator)
    counts = [SIDE] if accumulator.uses_blas else [1, SIDE]
    return all(torch.equal(execute(kernel, a[:rows], b), d[:rows]) for rows in counts for a, b, d in trials)


def identify(kernel: BlackBox, format: str = "e4m3", depth: int = 2048, seed: int = 0) -> Accumulator:
    """Find a kernel's accumulator, by calling it on inputs that are designed to show how it sums.

    Args:
        kernel: A function of CPU tensors `a` and `b`, each `[64, K]` in the dtype of `format`. It must return
            `a @ b.T` unscaled, with all the bits that it summed.
        format: The format of the operands.
        depth: The largest K, a multiple of 128. A promotion interval must be below it to be seen.
        seed: Of the random products that confirm the result.

    Returns:
        The first preset that fits, or else a new `Accumulator`, with any interval in `promote_every`. It has
        reproduced fresh random products bit for bit.

    Raises:
        ValueError: If no accumulator does.

    Examples:
        >>> import fewbits as fb
        >>> fb.identify(lambda a, b: fb.gemm(a, b, "ada-mma-fp32"), depth=512).name
        'ada-mma-fp32'
    """
    dtype = look_up("format", format, {each.name: dtype for dtype, each in DTYPE_FORMATS.items()})
    if not (is_whole(depth) and 512 <= depth <= 2**16 and depth % 128 == 0):
        raise ValueError(f"depth must be a multiple of 128 from 512 to 65536, not {depth!r}.")
    bench = _Bench(kernel, dtype, DTYPE_FORMATS[dtype], depth)
    source = torch.Generator().manual_seed(seed)
    # Positions 0, 4 and 5 meet in one pass of every known instruction.
    kept_bits = _leading(bench.survivors([(0, drop, 4) for drop in range(1, SPAN + 1)]))
    width, two_passes = _step_shape(bench)
    interval = _interval(bench, width)

    carries = [bench.carry_trial(width, source)]
    trials = bench.random_trials(source)
    for base in _hypotheses(bench, width, two_passes, kept_bits):
        if not _reproduces(base, carries):
            continue
        for promote_every in _intervals(bench, base, interval):
            name = base.name if promote_every is None else f"{base.name}-every-{promote_every}"
            found = replace(base, name=name, promote_every=promote_every)
            if _reproduces(found, trials) and _reproduces(found, bench.random_trials(source)):
                return found
    raise ValueError(
        f"No accumulator reproduces this kernel. The probes found {width} products to a step, {kept_bits} kept bits "
        f"and a promotion interval of {interval}. Have it return unscaled float32, without splitting K; "
        "if it is simply wrong, explain() may say how."
    )
