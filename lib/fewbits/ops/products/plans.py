"""A kernel's work: the step that its instruction takes, and around it the runs of K, the scales and the addend."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from types import ModuleType

import torch

from ...backends import choose_backend, reference
from ...backends.reference import amd_steps, steps
from ...backends.reference.blas import full_matmul
from ...backends.reference.bounds import Bound
from ...backends.reference.steps import Factors, Step, Sum, add_rounding_to_odd
from ...base.checks import float_tensor, is_whole, narrow_to_float32
from ...base.integers import ceil_div
from ...specs.accumulators import Accumulator, Datapath
from ...specs.formats import FORMATS, FP32, Format
from ...specs.kernels import Kernel
from ...specs.modes import NEAREST, ROUNDINGS, TOWARD_ZERO
from ..cast import cast
from .batches import Folding, result_shape
from .operands import Formats, Input, Operand, elements_of, read_for_kernel, read_operand, routed

Adder = Callable[[Factors, Factors, torch.Tensor], Sum]  # a start plus the products: as sums, or as their bounds

_FP32_KEEPING = {bits: replace(FP32, mantissa_bits=bits) for bits in range(1, 24)}  # made once: each caches its limits


def execute(
    kernel: Kernel,
    a: Input,
    b: Input,
    c: torch.Tensor | None = None,
    formats: Formats = (None, None),
    backend: str = "auto",
    scale_result: torch.Tensor | float | None = None,
) -> torch.Tensor:
    """The kernel's result: plan the work, let a backend sum it, and round to the output's format."""
    accumulator = kernel.accumulator
    chosen = choose_backend(backend, elements_of(a, "a"))
    if kernel.is_torch_matmul and c is None and not any(formats) and elements_of(b, "b").dim() == 2:
        left = read_operand(a, "a", None, accumulator, chosen)
        right = read_operand(b, "b", None, accumulator, chosen)
        result_shape(left.values, right.values, None)
        return full_matmul(left.values, right.values)  # needs no plan, and copies neither operand
    work = plan(kernel, a, b, c, formats, chosen)
    folded = work.evaluate(work.adder(chosen))
    out = to_output(work.folding.result(folded), kernel.output, scale_result)
    if not accumulator.uses_blas and out.numel() and math.isnan(out.amax()):
        out.view(torch.int32).masked_fill_(out.isnan(), accumulator.nan_bits)
    return out


def plan(
    kernel: Kernel, a: Input, b: Input, c: torch.Tensor | None, formats: Formats, backend: ModuleType = reference
) -> "Plan":
    """How the kernel will multiply these operands, or an error if it cannot."""
    accumulator = kernel.accumulator
    c = None if c is None else float_tensor(c, "c")
    shape = result_shape(elements_of(a, "a"), elements_of(b, "b"), c)
    a_format, b_format = formats
    left = read_for_kernel(a, "a", a_format, kernel, backend)
    right = read_for_kernel(b, "b", b_format, kernel, backend)
    left, right, path = routed(kernel, left, right)

    width = path.width if path else 1
    interval = _promotion_interval(kernel, width, left, right)
    step = step_of(accumulator, path, left, right)
    if interval:
        step = steps.Promotion(interval, step)
    block_scaled = bool(left.scale_length or right.scale_length)
    _check_split(kernel, width, interval if block_scaled else None)

    c_first = not (kernel.bias or interval or kernel.split_k > 1 or left.scales or right.scales)
    if c is not None:
        c = _load_addend(c, accumulator) if c_first else narrow_to_float32(c, "c")
    folding = Folding.of(left.values, right.values, shape)
    inner_length = path.scale_block if path else None
    x = left.factors(folding, interval, inner_length)
    y = right.factors(folding, interval, inner_length)
    scales = [*left.row_scales(folding), *(scale.mT for scale in right.row_scales(folding))]
    return Plan(kernel, step, folding, x, y, scales, c, c_first, block_scaled)


def _promotion_interval(kernel: Kernel, width: int, a: Operand, b: Operand) -> int | None:
    """The products between promotions: what the kernel asks for, or else the length of the FP32 block scales."""
    name = kernel.accumulator.name
    wanted = kernel.accumulator.promote_every if kernel.promote_every is None else kernel.promote_every
    if wanted is not None and not (is_whole(wanted) and wanted > 0):
        raise ValueError(f"promote_every must be a positive integer or None, not {wanted!r}.")
    scale_length = math.gcd(a.scale_length or 0, b.scale_length or 0)
    if scale_length % width:
        raise ValueError(
            f"{name} takes {width} products at a time, but the scales change every {scale_length}. "
            f"Quantize with blocks whose columns are a multiple of {width}."
        )
    interval = int(wanted or scale_length)
    if interval % width:
        raise ValueError(f"promote_every must be a multiple of {width} for {name}, not {interval}.")
    if interval and scale_length % interval:
        raise ValueError(
            f"Block scales are applied at promotions, so promote_every must divide {scale_length}; got {interval}."
        )
    return interval or None


def _check_split(kernel: Kernel, width: int, scaled_interval: int | None) -> None:
    """A run starts at a tile's edge, which must not lie inside an instruction or between two changes of scale."""
    if kernel.split_k > 1 and (kernel.tile % width or kernel.tile % (scaled_interval or 1)):
        raise ValueError(
            f"A split K is cut at tiles of {kernel.tile}, which must be a multiple of {scaled_interval or width} here. "
            "Promote more often, or do not split."
        )


def _load_addend(c: torch.Tensor, accumulator: Accumulator) -> torch.Tensor:
    """`c` as the accumulator's first running sum."""
    if accumulator.method == "float64":
        return c.double()
    loaded = cast(c, accumulator.output, saturate=False)
    if ((loaded != c.double()) & ~loaded.isnan()).any():
        name = accumulator.output.name
        warnings.warn(f"c was rounded to {name}, in which {accumulator.name} holds it. Cast it first.", stacklevel=7)
    return loaded


def step_of(accumulator: Accumulator, path: Datapath | None, a: Operand, b: Operand) -> Step:
    """The step that an accumulator takes on these operands, by the datapath `path` if it is a tensor core."""
    if accumulator.uses_blas:
        return steps.Blas(max(1, a.values.shape[-1]), getattr(torch, accumulator.method))
    if path is None:
        return steps.IeeeAddition(1, accumulator.output)
    if path.kind:
        return _amd_step(path, (a.format, b.format))
    return _nvidia_step(accumulator, path, a, b)


def _amd_step(path: Datapath, formats: tuple[Format, Format]) -> Step:
    if path.kind == "exact":
        return amd_steps.ExactSum(path.products)
    if path.kind == "pairwise":
        return amd_steps.Pairwise(path.products, formats)
    groups = 2 if path.kind == "flooring-halves" else 1
    return amd_steps.Flooring(path.products, path.fraction_bits, _FP32_KEEPING[path.mantissa_bits], formats, groups)


def _nvidia_step(accumulator: Accumulator, path: Datapath, a: Operand, b: Operand) -> Step:
    in_fp32 = accumulator.output == FP32
    result = _FP32_KEEPING[path.mantissa_bits] if in_fp32 else accumulator.output
    usual_mode = TOWARD_ZERO if in_fp32 else NEAREST
    mode = ROUNDINGS[path.rounding] if path.rounding else usual_mode
    zero_exponent = accumulator.zero_exponent if path.zero_exponent is None else path.zero_exponent
    common = path.products, path.fraction_bits, result, mode, zero_exponent
    if path.two_passes:
        return steps.TwoPasses(path.width, steps.Truncating(*common, (FORMATS["fp16"], FORMATS["fp16"])))
    if not (path.scale and path.scale_block):
        return steps.Truncating(*common, (a.format, b.format))
    if any(x.inner and (x.inner.length or 0) % path.scale_block for x in (a, b)):
        raise ValueError(
            f"{accumulator.name} takes a scale with every {path.scale_block} values of K. "
            f"Quantize with blocks whose columns are a multiple of {path.scale_block}."
        )
    return steps.ScaledTruncating(*common, (a.format, b.format), path.scale, bool(path.exact_blocks))


@dataclass(frozen=True)
class Plan:
    """A kernel's work on two operands, folded to `[batch, rows, K]`."""

    kernel: Kernel
    step: Step
    folding: Folding
    a: Factors
    b: Factors
    scales: list[torch.Tensor]  # tensor or row scales: a's, then b's
    c: torch.Tensor | None
    c_first: bool  # it starts the accumulator's sum; otherwise the kernel's `bias` places it
    block_scaled: bool  # promotions apply scales

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.a.values), self.a.values.shape[1], self.b.values.shape[1]

    def adder(self, backend: ModuleType) -> Adder[torch.Tensor]:
        """What sums this plan's products on `backend`."""

        def add_up(a: Factors, b: Factors, start: torch.Tensor) -> torch.Tensor:
            return backend.sum_products(a, b, start, self.step) if start.numel() and a.values.numel() else start.float()

        return add_up

    def evaluate(self, add_up: Adder[Sum]) -> Sum:
        """The result, before it is rounded to the output's format."""
        return self.join(lambda number: self.run(add_up, number))

    def run(self, add_up: Adder[Sum], number: int) -> Sum:
        """The sum of one run of K."""
        a = _share(self.a, self.kernel, number)
        b = _share(self.b, self.kernel, number)
        if self.c is not None and self.c_first:
            return add_up(a, b, self.folding.addend(self.c, self.shape).clone(memory_format=torch.contiguous_format))
        if self.block_scaled and self.kernel.scaling in ("a-first", "b-first"):
            return self._scaled_in_turn(add_up, a, b)
        return add_up(a, b, self._zeros())

    def _zeros(self) -> torch.Tensor:
        return self.a.values.new_zeros(self.shape, dtype=torch.float32)

    def _scaled_in_turn(self, add_up: Adder[Sum], a: Factors, b: Factors) -> Sum:
        """A run whose promotions multiply by one block scale and then by the other, where a backend takes both."""
        total = add_up(a.part(0, 0), b.part(0, 0), self._zeros())  # zero, as the kind of sum that `add_up` makes
        for first in range(0, a.values.shape[-1], self.step.width):
            x = a.part(first, self.step.width)
            y = b.part(first, self.step.width)
            partial = add_up(_without_scales(x), _without_scales(y), self._zeros())
            if self.kernel.scaling == "a-first":
                total = _fused(partial * x.scales, y.scales.mT, total)
            else:
                total = _fused(partial * y.scales.mT, x.scales, total)
        return total

    def _scales_in_order(self) -> list[torch.Tensor]:
        """The tensor or row scales, as the kernel multiplies by them."""
        if len(self.scales) < 2 or self.kernel.scaling == "a-first":
            return list(self.scales)
        of_a, of_b = self.scales
        return [of_b, of_a] if self.kernel.scaling == "b-first" else [of_a * of_b]

    def join(self, run: Callable[[int], Sum]) -> Sum:
        """Add up the runs, which may be overwritten, then apply the scales and the addend."""
        kernel = self.kernel
        c = None if self.c is None or self.c_first else self.folding.addend(self.c, self.shape)
        scales = self._scales_in_order()
        run_scale = scales.pop() if scales and kernel.scaling == "each-run" else None
        fused_scale = scales.pop() if scales and kernel.bias == "fused" and c is not None else None

        def stored(number: int) -> Sum:
            return _rounded(run(number) if run_scale is None else run(number) * run_scale, kernel.partials)

        def add(x: Sum, y: Sum) -> Sum:
            x += y
            return _rounded(x, kernel.partials) if kernel.reduction == "in-place" else x

        group_sums = (reduce(add, map(stored, group)) for group in kernel.groups())
        total = reduce(add, group_sums)
        for scale in scales:
            total *= scale
        if c is None:
            return total
        if fused_scale is not None:
            return _fused(total, fused_scale, c)
        if kernel.bias == "after-rounding":
            total = _rounded(total, kernel.output)
        total += c
        return total


def _share(x: Factors, kernel: Kernel, number: int) -> Factors:
    """The part of K that one run takes."""
    if kernel.split_k == 1:
        return x
    depth = x.values.shape[-1]
    tile = kernel.tile
    if not kernel.interleaved:
        length = ceil_div(depth, tile * kernel.split_k) * tile
        return x.part(number * length, length)
    first = min(number * tile, depth)
    tile_starts = torch.arange(first, depth, kernel.split_k * tile, device=x.values.device)
    positions = (tile_starts[:, None] + torch.arange(tile, device=x.values.device)).flatten()
    positions = positions[positions < depth]
    return x._replace(
        values=x.values.index_select(-1, positions),
        scales=x.scales[..., positions[:: x.scale_length] // x.scale_length],
        inner=x.inner[..., positions[:: x.inner_length] // x.inner_length],
    )


def _without_scales(x: Factors) -> Factors:
    return x._replace(scales=torch.ones_like(x.scales))


def _fused(x: Sum, scale: torch.Tensor, addend: Sum | torch.Tensor) -> Sum:
    """`x * scale + addend`, rounded once."""
    if isinstance(x, Bound):
        return x * scale + addend
    assert isinstance(addend, torch.Tensor)
    return add_rounding_to_odd(x.double() * scale.double(), addend.double()).float()


def to_output(y: torch.Tensor, output: Format, scale_result: torch.Tensor | float | None = None) -> torch.Tensor:
    """`y` rounded to the output's format. As in `torch._scaled_mm`, only an FP8 output is scaled, and saturates."""
    if output.bits > 8:
        return _rounded(y, output)
    return cast(y if scale_result is None else y * scale_result, output)


def _rounded(x: Sum, format: Format) -> Sum:
    if format == FP32:
        return x
    return x.rounded(format) if isinstance(x, Bound) else cast(x, format, saturate=False)
