"""One call of a GEMM kernel: as its caller describes it, and in the one form that is judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from ...base.checks import float_tensor, is_whole
from ...base.names import look_up
from ...ops.products.operands import Input, values_of
from ...ops.quantize import Quantized
from ...specs.formats import FP32, Format, get_format
from ...specs.schemes import Scheme
from .gemms.groups import GroupedProblem, group_sizes, row_addends
from .gemms.problem import EXACT, Problem, by_rows, map_rows
from .stored.elements import dtype_format, on_cpu, values_on_grid
from .stored.operands import Reading, Scale, Side, times, with_like_scales

OUTPUTS = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
)


@dataclass(frozen=True, eq=False)
class Arguments:
    """Those of `diagnose`, which describes them. A dump's keys have the same names."""

    a: Input
    b: Input
    d: torch.Tensor
    c: torch.Tensor | None = None
    a_format: str | Format | None = None
    b_format: str | Format | None = None
    a_scale: Scale = None
    b_scale: Scale = None
    a_tensor_scale: Scale = None
    b_tensor_scale: Scale = None
    scale_result: Scale = None
    allow_bf16_partials: bool = False
    offs: torch.Tensor | Sequence[int] | None = None
    b_layout: str | None = None
    block: int | None = None
    d_format: str | Format | None = None
    alpha: Scale = None
    beta: Scale = None
    a_original: torch.Tensor | None = None
    b_original: torch.Tensor | None = None
    a_scheme: str | Scheme | None = None
    b_scheme: str | Scheme | None = None
    quantizing: dict[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Call:
    """`d = a @ b.mT + c`, on the CPU, with `b` as `[..., N, K]` and any alpha and beta multiplied in."""

    sides: tuple[Side, Side]
    a: Reading
    b: Reading
    d: torch.Tensor
    c: torch.Tensor | None
    scale_result: float | None
    offs: torch.Tensor | None
    quantizing: dict[str, Any]  # the choices of the operands' quantizers, for `diagnose_quantized`
    originals: dict[str, torch.Tensor] = field(default_factory=dict)  # by side, as they compare with the operands
    notes: tuple[str, ...] = ()  # sentences on what the reading assumed or left out

    @property
    def operands(self) -> tuple[Input, Input]:
        return self.a.operand, self.b.operand

    @cached_property
    def whole(self) -> Problem:
        """With the output in the format of d's dtype."""
        problem = Problem(*self.operands, self.c, self.d, FP32, _beyond_dtype(self.a), _beyond_dtype(self.b))
        whole = problem.stacked() if self.offs is None else GroupedProblem.of(problem, self.offs)
        whole.corner.plan(EXACT)  # raises if the operands are at fault, whatever the accumulator
        return whole.rounded_to(get_format(self.d.dtype), self.scale_result)


def _beyond_dtype(reading: Reading) -> Format | None:
    """The format, unless the dtype says it: `gemm` then need not check every value."""
    x = reading.operand
    is_known = isinstance(x, Quantized) or (reading.format == dtype_format(x) and x.dtype != torch.float32)
    return None if is_known else reading.format


def is_kn(b_layout: str) -> bool:
    """Whether a layout such as `nk`, `[K, N]` or `gkn` puts K before N."""
    letters = "".join(filter(str.isalpha, str(b_layout))).lower().removeprefix("g")
    return look_up("b_layout", letters, {"nk": False, "kn": True})


def _output(d: torch.Tensor, format: str | Format | None) -> torch.Tensor:
    """`d` in the kernel's own dtype. Raw bytes need a `format`, and values held in a wider dtype may have one."""
    dtypes = {get_format(dtype).name: dtype for dtype in OUTPUTS}
    if format is not None:
        named = get_format(format)
        dtype = look_up("d_format", named.name, dtypes)
        return values_on_grid(d, "d", named)[""].to(dtype)
    if not d.is_floating_point():
        raise TypeError(f"d is {d.dtype}, which names no format. Set `d_format` to one of: {', '.join(dtypes)}.")
    if d.dtype not in OUTPUTS:
        raise TypeError(f"d is {d.dtype}. Pass it as the kernel returned it: float32, bfloat16, float16 or FP8.")
    return d


def _addend(c: torch.Tensor | None, beta: Scale) -> torch.Tensor | None:
    if c is None:
        if beta is not None and on_cpu(beta, "beta").any():
            raise ValueError("beta multiplies c, but there is no c. Give it, or leave beta out.")
        return None
    c = float_tensor(c, "c").cpu()
    if beta is None:
        return c
    factor = _one_number(beta, "beta").float()
    return c.float() * factor if factor else None  # as in BLAS, a c that is not read may hold anything


def _one_number(value: Scale, what: str) -> torch.Tensor:
    number = on_cpu(value, what)
    if number.numel() != 1:
        raise ValueError(f"{what} must be one number, not {list(number.shape)}.")
    return number.reshape(())


def unread_call(given: Arguments) -> Call:
    """With all but the operands in their final form. Whatever cannot be read is an error that says what to set."""
    if given.block is not None and not (is_whole(given.block) and given.block > 0):
        raise ValueError(f"block must be a positive whole number, like 128, not {given.block!r}.")
    a = Side.of("a", vars(given), transposed=False)
    b = Side.of("b", vars(given), transposed=given.b_layout is not None and is_kn(given.b_layout))
    d = _output(on_cpu(given.d, "d"), given.d_format)
    c = _addend(given.c, given.beta)
    offs = None
    if given.offs is not None:
        offs = on_cpu(given.offs, "offs")
        c = row_addends(c, group_sizes(offs, a.x.shape, b.x.shape, d.shape), d.shape)
        offs = offs.long()
    scale = None if given.scale_result is None else _one_number(given.scale_result, "scale_result").float().item()
    return Call((a, b), Reading(a.x), Reading(b.x), d, c, scale, offs, given.quantizing or {})


def _scaled(reading: Reading, factor: torch.Tensor) -> Reading | None:
    x = times(reading.operand, reading.format, factor)
    if x is None:
        return None
    return reading._replace(operand=x, format=None if isinstance(x, Quantized) else reading.format)


def with_readings(call: Call, a: Reading, b: Reading, alpha: Scale) -> Call:
    """With those operands, and alpha inside a scale: b's, which may take one for each group, or else a's."""
    if not all(isinstance(side.x, Quantized) for side in call.sides):
        left, right = with_like_scales(a.operand, b.operand)
        a = a._replace(operand=left)
        b = b._replace(operand=right)
    if alpha is None:
        return replace(call, a=a, b=b)

    factor = on_cpu(alpha, "alpha").float()
    *leading, rows, _ = b.operand.shape
    if factor.numel() == 1:
        factor = factor.reshape(())
    elif leading and factor.numel() == math.prod(leading):
        factor = factor.reshape(*leading, 1, 1).expand(*leading, rows, 1)
    else:
        raise ValueError(f"alpha is {list(factor.shape)}, but must be one number, or one for each matrix of b.")
    if scaled := _scaled(b, factor):
        return replace(call, a=a, b=scaled)
    if not factor.dim() and (scaled := _scaled(a, factor)):
        return replace(call, a=scaled, b=b)
    raise ValueError(
        "No scale of these operands can hold it, so alpha must be a power of two. Run the kernel with one."
    )


def original_of(side: Side, operand: Input, up_to_a_factor: bool) -> torch.Tensor | None:
    """If one was given. With `up_to_a_factor`, each of its matrices gets the size of the operand's."""
    original = side.original
    if original is not None and original.shape != operand.shape:
        raise ValueError(
            f"{side.name}_original is {list(original.shape)}, but the values of {side.name} are {list(operand.shape)}. "
            f"Lay it out like {side.name}."
        )
    if original is None or not up_to_a_factor:
        return original
    ours, theirs = (x.double().nan_to_num().norm(dim=(-2, -1), keepdim=True) for x in (values_of(operand), original))
    return original.float() * (ours / theirs).nan_to_num(1, 1).float()


def with_originals(call: Call, has_alpha: bool) -> Call:
    """With the originals that were given, and notes on what can be judged by them."""
    originals = {}
    notes = []
    for side, operand in zip(call.sides, call.operands, strict=True):
        original = original_of(side, operand, has_alpha)
        if original is not None:
            originals[side.name] = original
        elif side.scheme:
            notes.append(f"Without {side.name}_original, the quantizer of {side.name} was not checked.")
    if has_alpha and any(side.scheme and side.name in originals for side in call.sides):
        raise ValueError(
            "To check a quantizer, give its own tensor scale: a_tensor_scale and b_tensor_scale, not alpha."
        )
    if call.quantizing and not any(side.scheme for side in call.sides):
        raise ValueError(f"{next(iter(call.quantizing))} describes a quantizer, but no scheme is named. Name one.")
    if has_alpha and originals:
        notes.append("Since alpha may hold their tensor scales, the originals were compared up to a factor.")
    return replace(call, originals=originals, notes=(*call.notes, *notes))


def without_spare_rows(call: Call) -> Call:
    """A grouped kernel does not write the rows past its last group."""
    height = call.a.operand.shape[0]
    used = height if call.offs is None else int(call.offs[-1])
    if used == height:
        return call
    return replace(
        call,
        a=call.a._replace(operand=map_rows(by_rows(call.a.operand), lambda x: x[:used])),
        d=call.d[:used],
        c=None if call.c is None else call.c[:used],
        originals={side: x[:used] if side == "a" else x for side, x in call.originals.items()},
        notes=(*call.notes, f"Rows {used} to {height - 1} are in no group, and were not checked."),
    )
