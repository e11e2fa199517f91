"""One operand of a GEMM, as its caller describes it, and the formats that it may have."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ...base.checks import check_size, float_tensor
from ...ops.products.operands import Input
from ...ops.products.stored_operands import (
    dtype_format,
    held_formats,
    stored_values,
    with_scales,
)
from ...ops.products.stored_scales import Storage
from ...ops.quantize import Quantized
from ...specs.formats import Format, get_format
from ...specs.schemes import Scheme, get_scheme

Scale = torch.Tensor | float | None


@dataclass(frozen=True)
class Side:
    """What the caller says of one operand. These are `diagnose`'s arguments, without their `a_` or `b_`."""

    name: str
    x: Any
    format: str | Format | None = None
    scale: Scale = None
    tensor_scale: Scale = None
    original: torch.Tensor | None = None
    scheme: str | Scheme | None = None


def on_cpu(x: Any, what: str) -> torch.Tensor:
    if isinstance(x, np.ndarray | np.generic):
        x = torch.from_numpy(np.array(x, order="C"))
    elif isinstance(x, int | float | list | tuple):
        x = torch.from_numpy(np.array(x))
    elif not isinstance(x, torch.Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(x).__name__}.")
    check_size(what, x.shape)
    return x.detach().cpu().resolve_neg()


def checked(side: Side, transposed: bool) -> Side:
    """With tensors on the CPU and laid out as `[..., rows, K]`, and names looked up."""
    name = side.name
    x = side.x
    if isinstance(x, Quantized):
        if side.scale is not None or side.tensor_scale is not None:
            raise ValueError(f"{name} is a Quantized, which holds its scales. Leave {name}_scale out.")
        if side.format is not None:
            raise ValueError(f"{name} is a Quantized, which knows its format. Leave {name}_format out.")
        x = replace(x, elements=x.elements.cpu(), scales=x.scales.cpu(), tensor_scale=x.tensor_scale.cpu())
    else:
        x = on_cpu(x, name)
    if len(x.shape) < 2:
        raise ValueError(f"{name} is {list(x.shape)}, but must be a matrix or a stack of them. Write a row as x[None].")

    original = None if side.original is None else float_tensor(side.original, f"{name}_original").cpu()
    if transposed:
        x = x.mT
        original = original.mT if original is not None and original.dim() > 1 else original
    scheme = None if side.scheme is None else get_scheme(side.scheme)
    format = None if side.format is None else get_format(side.format)
    if format is None and scheme and not isinstance(x, Quantized) and not _dtype_is_narrow(x):
        format = scheme.element
    return replace(side, x=x, format=format, original=original, scheme=scheme)


def _dtype_is_narrow(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.dtype.itemsize == 1


def read_side(side: Side, format: Format | None, storage: dict[str, Any]) -> tuple[Input, Format | None]:
    """The operand as `format`, or else as its dtype says; and its format, unless it has scales and so knows it."""
    x = side.x
    if isinstance(x, Quantized):
        return x, None
    scales = [on_cpu(each, f"{side.name}_scale") for each in (side.scale, side.tensor_scale) if each is not None]
    if format is None and not scales and x.dtype in (torch.float32, torch.float64):
        is_float32 = torch.equal(x.float().nan_to_num(), x.nan_to_num())
        return (x.float() if is_float32 else x), None
    format = format or dtype_format(x)
    if format is None:
        raise ValueError(f"{side.name} is {x.dtype}, which names no format. Set `format`, such as e4m3 or e2m1.")
    if not scales and format == dtype_format(x) and format.bits in (8, 16):
        return x, format
    values = stored_values(x, side.name, format)
    if not scales:
        return values, format
    scheme = None if side.scheme is None else get_scheme(side.scheme)
    tensor_scale = scales[1] if len(scales) > 1 else None
    return with_scales(values, scales[0], tensor_scale, Storage(side.name, format, scheme=scheme, **storage)), None


def _named(side: Side) -> Format | None:
    return None if side.format is None else get_format(side.format)


def format_guesses(a: Side, b: Side) -> list[tuple[Format | None, Format | None]]:
    """The formats that the operands may have: first what the caller or the dtype says, then what the values fit."""
    said = (_named(a), _named(b))
    of_a, of_b = ([] if side.format or isinstance(side.x, Quantized) else held_formats(side.x) for side in (a, b))
    narrowest = (of_a[0] if of_a else said[0], of_b[0] if of_b else said[1])
    if not (of_a and of_b):
        others = [(format, said[1]) for format in of_a] + [(said[0], format) for format in of_b]
        return [said, *others]
    shared = [(format, format) for format in of_a if format in of_b]
    small = [pair for pair in shared if pair[0].bits <= 8]
    return list(dict.fromkeys([said, *small, narrowest, *shared]))


def format_notes(sides: tuple[Side, Side], formats: tuple[Format | None, Format | None]) -> Iterator[str]:
    for side, format in zip(sides, formats, strict=True):
        if format is not None and side.format is None:
            dtype = str(side.x.dtype).removeprefix("torch.")
            yield f"The {dtype} values of {side.name} were read as {format.name.upper()}."
