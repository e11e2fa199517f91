"""One operand of a GEMM as its caller describes it, and each way to read it into what `gemm` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import torch

from ....base.checks import float_tensor
from ....ops.products.operands import Input, is_on_grid
from ....ops.quantize import Quantized
from ....specs.formats import FP32, Format, get_format
from ....specs.schemes import SCHEMES, Scheme, get_scheme
from .elements import BF16, FP16, dtype_format, held_formats, holds_values, on_cpu, values_on_grid
from .scales import (
    E8M0,
    PLAIN,
    TURNED,
    Scales,
    Storage,
    are_powers_of_two,
    for_each_row,
    read_scales,
    read_unknown_scales,
)

Scale = torch.Tensor | float | None


@dataclass(frozen=True)
class Side:
    """What the caller says of one operand: `diagnose`'s arguments, without their `a_` or `b_`. Make it by `of`."""

    name: str
    x: Input  # on the CPU, as `[..., rows, K]`
    format: Format | None  # of its elements
    conversion: Format | None  # to which the kernel may round it, scales and all
    scale: torch.Tensor | None
    tensor_scale: torch.Tensor | None
    original: torch.Tensor | None
    scheme: Scheme | None
    transposed: bool  # it came as `[..., K, rows]`

    @classmethod
    def of(cls, name: str, said: Mapping[str, Any], transposed: bool) -> "Side":
        """From the arguments by name, with tensors brought to the CPU and names looked up."""
        x = said[name]
        scale, tensor_scale, original = (
            None if said[key] is None else on_cpu(said[key], key)
            for key in (f"{name}_scale", f"{name}_tensor_scale", f"{name}_original")
        )
        scheme = None if said[f"{name}_scheme"] is None else get_scheme(said[f"{name}_scheme"])
        format = None if said[f"{name}_format"] is None else get_format(said[f"{name}_format"])
        conversion = format if format in (BF16, FP16) else None
        if scale is None:
            scale, tensor_scale = tensor_scale, None

        if isinstance(x, Quantized):
            if scale is not None:
                raise ValueError(f"{name} is a Quantized, which holds its scales. Leave {name}_scale out.")
            if format and not conversion:
                raise ValueError(f"{name} is a Quantized, which knows its format. Leave {name}_format out.")
            x = replace(x, elements=x.elements.cpu(), scales=x.scales.cpu(), tensor_scale=x.tensor_scale.cpu())
            format = None
        else:
            x = on_cpu(x, name)
            if conversion and x.is_floating_point() and not _can_be(x, conversion, scale is not None):
                format = None
            if format is None and scheme and not (x.is_floating_point() and x.dtype.itemsize == 1):
                format = scheme.element
        if len(x.shape) < 2:
            raise ValueError(
                f"{name} is {list(x.shape)}, but must be a matrix or a stack of them. Write a row as x[None]."
            )

        original = None if original is None else float_tensor(original, f"{name}_original")
        if transposed:
            x = x.mT
            original = original.mT if original is not None and original.dim() > 1 else original
        return cls(name, x, format, conversion, scale, tensor_scale, original, scheme, transposed)

    def narrower_formats(self, guessing: bool) -> list[Format]:
        """Those that its values fit, where none is named. Without `guessing`, only if its dtype takes no scale."""
        if self.format or isinstance(self.x, Quantized):
            return []
        own = dtype_format(self.x) or FP32
        return held_formats(self.x) if guessing or (self.scale is not None and not _takes_scales(own)) else []


class Reading(NamedTuple):
    """One way to read an operand. Its `format` is None if it has scales, and so knows it, or is true float32."""

    operand: Input
    format: Format | None = None
    layout: str = PLAIN  # of its scales
    encoding: str = ""  # of its elements, if not the usual one
    is_doubtful: bool = False  # as for `Scales`


def _takes_scales(format: Format) -> bool:
    return format.exponent_bits <= 6


def _can_be(x: torch.Tensor, format: Format, is_scaled: bool) -> bool:
    """Whether the format can be that of the elements themselves."""
    return holds_values(x) and (_takes_scales(format) or not is_scaled) and is_on_grid(x, format)


def _scheme_for(scale: Format, element: Format) -> Scheme:
    name = "fp8-block" if scale == FP32 else "mxfp8" if scale == E8M0 else "nvfp4"
    return replace(SCHEMES[name], element=element, scale=scale)


def _with_scales(elements: torch.Tensor, format: Format, scales: Scales) -> Quantized:
    scheme = replace(_scheme_for(scales.format, format), block=scales.block)
    return Quantized(elements, scales.values, elements.new_ones(()), scheme)


def _with_tensor_scale(x: Quantized, tensor_scale: torch.Tensor | None, storage: Storage) -> Quantized:
    if tensor_scale is None:
        return x
    is_one = tensor_scale.numel() == 1
    outer = tensor_scale.float().view(()) if is_one else for_each_row(tensor_scale, x.shape, storage)
    if outer is None or not x.scheme.is_two_level:
        raise ValueError(
            f"{storage.what}_tensor_scale must be one number, or one for each group or matrix, "
            "beside E4M3 block scales."
        )
    return _under(x, outer)


def _distinct(readings: list[Scales]) -> list[Scales]:
    """Without repeats; and if some leave only zeros unread, without the others of their block."""
    tidy = {each.block for each in readings if each.is_tidy}
    kept: list[Scales] = []
    for each in readings:
        is_new = not any(torch.equal(each.values.nan_to_num(), other.values.nan_to_num()) for other in kept)
        if is_new and (each.is_tidy or each.block not in tidy):
            kept.append(each)
    return kept


def _possible_scales(scale: torch.Tensor, shape: torch.Size, storage: Storage) -> list[Scales]:
    side = storage.what
    if not _takes_scales(storage.element):
        raise ValueError(f"{side} is {storage.element.name}, which takes no scale. Leave {side}_scale out.")
    readings = _distinct(read_unknown_scales(scale, shape, storage))
    format = readings[0].format
    if format == FP32 or not holds_values(scale) or scale.dtype.itemsize == 1:
        return readings
    if on_grid := [each for each in readings if is_on_grid(each.values.where(each.values != 0, 1), format)]:
        return on_grid
    raise ValueError(f"{side}_scale holds values that are not {format.name}. Save the scales that the kernel read.")


def can_be_swizzled(q: Quantized) -> bool:
    return q.scheme.scale != FP32 and q.scheme.block[0] == 1


def _of_quantized(x: Quantized, name: str) -> list[Reading]:
    """One that was made by hand may hold its scales in tiles."""
    if not (can_be_swizzled(x) and x.scales.numel()):
        return [Reading(x)]
    found = read_scales(x.scales, x.shape, Storage(name, x.scheme.element, scheme=x.scheme), [x.scheme.block])
    found = _distinct([each for each in found if each.layout != TURNED])
    return [Reading(replace(x, scales=each.values), None, each.layout) for each in found]


def read_operand(side: Side, format: Format | None, block: int | None, sizes: Sequence[int] | None) -> list[Reading]:
    """Each way to read the operand as `format`, or else as its dtype says. `sizes` are those of its groups of rows."""
    x = side.x
    if isinstance(x, Quantized):
        return _of_quantized(x, side.name)
    if format is None and side.scale is None and x.dtype in (torch.float32, torch.float64):
        is_float32 = torch.equal(x.float().nan_to_num(), x.nan_to_num())
        return [Reading(x.float() if is_float32 else x)]
    format = format or dtype_format(x)
    if format is None:
        raise ValueError(f"{side.name} is {x.dtype}, which names no format. Set `format`, such as e4m3 or e2m1.")
    if side.scale is None and format == dtype_format(x) and format.bits in (8, 16):
        return [Reading(x, format)]

    encodings = values_on_grid(x, side.name, format)
    if side.scale is None:
        return [Reading(values, format, encoding=encoding) for encoding, values in encodings.items()]
    storage = Storage(side.name, format, block, side.scheme, side.transposed, sizes)
    shape = next(iter(encodings.values())).shape
    readings = []
    for scales, (encoding, values) in product(_possible_scales(side.scale, shape, storage), encodings.items()):
        operand = _with_tensor_scale(_with_scales(values, format, scales), side.tensor_scale, storage)
        readings.append(Reading(operand, None, scales.layout, encoding, scales.is_doubtful))
    return readings


def _under(x: Quantized, factor: torch.Tensor) -> Quantized:
    """With its tensor scale multiplied by one number, or by one for each row."""
    if not factor.dim():
        return replace(x, tensor_scale=x.tensor_scale * factor)
    rows = x.by_rows()
    scheme = replace(rows.scheme, outer_block=(1, x.scheme.outer_block[1]))
    return replace(rows, tensor_scale=rows.tensor_scale * factor, scheme=scheme)


def times(x: Input, format: Format | None, factor: torch.Tensor) -> Input | None:
    """The operand times one number, or one for each row as `[..., rows, 1]`. None if no scale can hold that."""
    if not isinstance(x, Quantized):
        if format is None or not _takes_scales(format):
            return (x * factor).to(x.dtype) if are_powers_of_two(factor.abs()) else None
        one = torch.ones((*x.shape[:-2], 1, 1), dtype=torch.float32)
        x = _with_scales(x.float(), format, Scales(one, FP32, (None, None)))
    if x.scheme.is_two_level:
        return _under(x, factor)
    if x.scheme.scale != FP32 and not are_powers_of_two(factor):
        return None if factor.dim() else _under(x, factor)
    rows = x.by_rows() if factor.dim() else x
    return replace(rows, scales=rows.scales * factor)


def with_like_scales(a: Input, b: Input) -> tuple[Input, Input]:
    """Block scales that are all powers of two, put in one format, however each side stored them.

    Blocks of 128 get FP32 scales, which Hopper's kernels and Blackwell's both take. Shorter ones get E8M0.
    """
    if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
        return a, b
    formats = {a.scheme.scale, b.scheme.scale}
    length = min(a.scheme.block[1] or 0, b.scheme.block[1] or 0)
    if formats not in ({E8M0}, {E8M0, FP32}) or not length:
        return a, b
    if not all(x.scheme.scale == E8M0 or are_powers_of_two(x.scales) for x in (a, b)):
        return a, b

    def converted(x: Quantized) -> Quantized:
        scheme = _scheme_for(FP32 if length >= 128 else E8M0, x.scheme.element)
        return replace(x, scheme=replace(scheme, block=x.scheme.block))

    return converted(a), converted(b)
