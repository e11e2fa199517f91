"""What an accumulator sees of a `gemm` operand: elements in a format, and scales to apply around them."""

import warnings
from dataclasses import dataclass
from types import ModuleType

import torch

from ...backends.reference.steps import Factors
from ...base.checks import float_tensor, narrow_to_float32
from ...base.integers import ceil_div
from ...specs.accumulators import ACCUMULATORS, Accumulator, Datapath, require_datapath
from ...specs.formats import FORMATS, FP32, Format, get_format
from ...specs.kernels import Kernel
from ...specs.modes import NEAREST, Rounding
from ..cast import cast
from ..quantize import Quantized
from .batches import Folding

Input = torch.Tensor | Quantized
Formats = tuple[str | Format | None, str | Format | None]  # `gemm`'s a_format and b_format

DTYPE_FORMATS = {
    torch.float8_e4m3fn: FORMATS["e4m3"],
    torch.float8_e5m2: FORMATS["e5m2"],
    torch.float8_e4m3fnuz: FORMATS["e4m3fnuz"],
    torch.float8_e5m2fnuz: FORMATS["e5m2fnuz"],
    torch.float16: FORMATS["fp16"],
    torch.bfloat16: FORMATS["bf16"],
    torch.float32: FORMATS["tf32"],
}

BELOW_TF32 = 2**13 - 1  # the bits of float32 that TF32 drops
_SIGN_AND_MANTISSA = ~0x7F800000  # of float32
_KEEPS_SCALES = ACCUMULATORS["blackwell-tcgen05-fp32"]  # any tensor core reads scales apart from elements


@dataclass(frozen=True)
class RowScales:
    """`values[..., rows, blocks]`, each for `length` elements of a row, or for all of it."""

    values: torch.Tensor
    length: int | None
    format: Format = FP32


@dataclass(frozen=True)
class Operand:
    """`values[..., rows, K]`, the FP32 `scales` applied around the instruction, and the `inner` ones applied by it."""

    values: torch.Tensor
    format: Format
    scales: RowScales | None = None
    inner: RowScales | None = None

    @property
    def scale_length(self) -> int | None:
        return self.scales.length if self.scales else None

    def row_scales(self, folding: Folding) -> list[torch.Tensor]:
        """The scales to apply at the end, as one `[batch, rows, 1]` tensor or none."""
        if self.scales is None or self.scales.length or not self.values.shape[-1]:
            return []
        return [folding.operand(self.scales.values)]

    def factors(self, folding: Folding, interval: int | None, inner_length: int | None) -> Factors:
        """With a scale for each promotion, and an inner one for each `inner_length` values. Absent scales are 1."""
        values = folding.operand(self.values)
        batch, rows, depth = values.shape

        def every(scales: RowScales | None, length: int) -> torch.Tensor:
            if scales is None:
                return values.new_ones(batch, rows, ceil_div(depth, length), dtype=torch.float32)
            starts = torch.arange(0, depth, length, device=values.device)
            return folding.operand(scales.values)[..., starts // (scales.length or max(depth, 1))]

        interval = interval or max(depth, 1)
        scales = every(self.scales if self.scale_length else None, interval)
        if inner_length is None:
            return Factors(values, scales, scales, interval, interval)
        return Factors(values, scales, every(self.inner, inner_length), interval, inner_length)


def elements_of(x: Input, what: str = "An operand") -> torch.Tensor:
    return x.elements if isinstance(x, Quantized) else float_tensor(x, what)


def values_of(x: Input) -> torch.Tensor:
    return x.dequantize() if isinstance(x, Quantized) else x.float()


def read_for_kernel(x: Input, what: str, format: str | Format | None, kernel: Kernel, backend: ModuleType) -> Operand:
    """An operand as the kernel hands it to its instruction."""
    if kernel.widen is None:
        return read_operand(x, what, format, kernel.accumulator, backend)
    if format is not None:
        x = _read_on_grid(x, what, format).values
    if not isinstance(x, Quantized) or kernel.folded:
        values = x.dequantize() if isinstance(x, Quantized) else x
        return Operand(cast(values, kernel.widen, saturate=False), kernel.widen)
    own = read_operand(x, what, None, _KEEPS_SCALES, backend)
    values = x.tiling.rescale(x.elements, x.scales) if own.inner else own.values
    return Operand(cast(values, kernel.widen, saturate=False), kernel.widen, own.scales)


def read_operand(
    x: Input, what: str, format: str | Format | None, accumulator: Accumulator, backend: ModuleType
) -> Operand:
    """`x` as the accumulator reads it. `what` names it in errors, and `format` is the one that the caller gave."""
    if format is not None:
        return _read_on_grid(x, what, format)
    if not isinstance(x, Quantized):
        return _read_tensor(float_tensor(x, what), what, accumulator, backend)
    if accumulator.uses_blas or (x.scheme.scale != FP32 and not accumulator.datapaths):
        return Operand(x.dequantize(), FP32)
    x = x.by_rows()
    scheme = x.scheme
    elements = narrow_to_float32(x.elements)
    # A `Quantized` that was made by hand may have a tensor scale that its scheme lacks.
    if scheme.scale == FP32:
        return Operand(elements, scheme.element, RowScales(x.scales * x.tensor_scale, scheme.block[1]))
    scales = RowScales(x.scales, scheme.block[1], scheme.scale)
    if not scheme.is_two_level and (x.tensor_scale == 1).all():
        return Operand(elements, scheme.element, None, scales)
    outer = x.tensor_scale if x.tensor_scale.dim() else x.tensor_scale.expand(*x.shape[:-1], 1)
    return Operand(elements, scheme.element, RowScales(outer, scheme.outer_block[1]), scales)


def _read_tensor(x: torch.Tensor, what: str, accumulator: Accumulator, backend: ModuleType) -> Operand:
    if accumulator.method == "float64":
        return Operand(x.double(), FP32)
    if x.dtype == torch.float64 or (accumulator.datapaths and x.dtype not in DTYPE_FORMATS):
        raise TypeError(
            f"{accumulator.name} does not take {what} as {x.dtype}. Quantize it, convert it to one of "
            f"{', '.join(map(str, DTYPE_FORMATS))}, or use the accumulator 'exact'."
        )
    if not accumulator.datapaths or (x.dtype == torch.float32 and accumulator.keeps_float32):
        return Operand(x.float(), FP32)
    if x.dtype == torch.float32:
        values = (x.view(torch.int32) & ~BELOW_TF32).view(torch.float32)
    else:
        values = backend.cast(x, FP32, Rounding(NEAREST), False) if x.dtype.itemsize == 1 else x.float()
    return Operand(values, DTYPE_FORMATS[x.dtype])


def _read_on_grid(x: Input, what: str, format: str | Format) -> Operand:
    """A tensor whose values are said to lie on the grid of `format`."""
    format = get_format(format)
    if isinstance(x, Quantized):
        raise ValueError(f"{what} is a Quantized, which knows its format. Leave {what}_format out.")
    x = float_tensor(x, what).double()
    values = cast(x, format, saturate=False)
    if not _keeps_values(values, x):
        raise ValueError(f"{what} holds values that are not on the {format.name} grid. Round it with cast() first.")
    return Operand(values, format)


def is_on_grid(x: torch.Tensor, format: Format) -> bool:
    """Whether `format` holds every value of `x`."""
    return _keeps_values(cast(x, format, saturate=False), x)


def _keeps_values(rounded: torch.Tensor, x: torch.Tensor) -> bool:
    return not ((rounded != x) & ~x.isnan()).any()


def float32_format(accumulator: Accumulator) -> Format:
    """What a tensor core reads a float32 tensor as."""
    return FP32 if accumulator.keeps_float32 else FORMATS["tf32"]


def routed(kernel: Kernel, a: Operand, b: Operand) -> tuple[Operand, Operand, Datapath | None]:
    """The operands and the datapath that takes them. An idealized accumulator has none."""
    accumulator = kernel.accumulator
    if not accumulator.datapaths:
        return a, b, None
    if kernel.packs_scales and (a.scales or a.inner or b.scales or b.inner):
        path = _mxfp8_datapath(accumulator, a.format, b.format)
        packed_a = _with_packed_scales(a, path) if path else None
        packed_b = _with_packed_scales(b, path) if path else None
        if packed_a and packed_b:
            return packed_a, packed_b, path
        warnings.warn(
            "This kernel puts its scales inside Blackwell's MXFP8 instruction, so the real one rejects all but powers "
            "of two, in blocks along K. These are applied as gemm applies them. Quantize both operands with "
            "'fp8-block' and scale_rule='ceil', or with an MX scheme.",
            stacklevel=6,
        )
    a_scale = a.inner.format if a.inner else None
    b_scale = b.inner.format if b.inner else None
    return a, b, require_datapath(accumulator, a.format, b.format, a_scale, b_scale)


def _mxfp8_datapath(accumulator: Accumulator, a: Format, b: Format) -> Datapath | None:
    """The instruction with one E8M0 scale to a step. It takes FP4 too, which would otherwise go to a wider one."""
    fitting = (path for path in accumulator.datapaths if path.scale == FORMATS["e8m0"] and not path.exact_blocks)
    return next((path for path in fitting if a in path.inputs and b in path.inputs), None)


def _with_packed_scales(x: Operand, path: Datapath) -> Operand | None:
    """The operand with its block scales as the E8M0 ones that `path` applies; None if they cannot be.

    Packing keeps only an FP32 scale's exponent bits. So 0 becomes 2^-127, and infinity becomes NaN.
    """
    scales = x.inner or x.scales
    if scales is None or scales.length is None or scales.length % (path.scale_block or 1):
        return None
    if x.inner:
        return x if x.inner.format == path.scale and not x.scales else None
    values = scales.values.float()
    if (values.view(torch.int32) & _SIGN_AND_MANTISSA).any():
        return None
    e8m0 = FORMATS["e8m0"]
    powers = values.clamp(min=e8m0.smallest).masked_fill(values.isinf(), torch.nan)
    return Operand(x.values, x.format, None, RowScales(powers, scales.length, e8m0))
