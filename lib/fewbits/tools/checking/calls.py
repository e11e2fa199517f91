"""One call of a GEMM kernel, read from the tensors as the kernel got them. Arguments and dumps both come this way."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ...base.checks import float_tensor, is_whole
from ...base.names import look_up
from ...ops.products.operands import Input, values_of
from ...ops.products.stored_operands import (
    dtype_format,
    times,
    with_like_scales,
)
from ...ops.quantize import Quantized
from ...specs.formats import Format, get_format
from ...specs.schemes import Scheme, get_scheme
from .groups import GroupedProblem, group_sizes, row_addends
from .outputs import read_output, with_true_output
from .problem import EXACT, Problem, by_rows, map_rows
from .ranking import has_match
from .sides import Scale, Side, checked, format_guesses, format_notes, on_cpu, read_side

TRIAL_PRODUCTS = 2**20  # on which a guess at the operands' formats is tried


@dataclass(frozen=True, eq=False)
class Call:
    """`d = a @ b.mT + c`, on the CPU, with `b` as `[..., N, K]` and any alpha and beta multiplied in.

    A format is None where its operand is a `Quantized`, or float32 that is more than a narrow format's values.
    """

    a: Input
    b: Input
    d: torch.Tensor
    c: torch.Tensor | None = None
    a_format: Format | None = None
    b_format: Format | None = None
    originals: tuple[torch.Tensor, torch.Tensor] | None = None  # before quantizing; one not given is the operand itself
    unused: tuple[str, ...] = ()  # the keys of a dump
    scale_result: torch.Tensor | None = None
    offs: torch.Tensor | None = None
    original_sides: str = ""  # those whose originals were given: "a", "b" or "ab"
    schemes: tuple[Scheme | None, Scheme | None] = (None, None)  # that their quantizers are said to follow
    quantizing: dict[str, Any] = field(default_factory=dict)  # their other choices, for `diagnose_quantized`
    notes: tuple[str, ...] = ()  # sentences on what the reading assumed or left out

    def problem(self) -> Problem:
        a_format = _beyond_dtype(self.a, self.a_format)
        b_format = _beyond_dtype(self.b, self.b_format)
        problem = Problem(self.a, self.b, self.c, self.d, get_format(self.d.dtype), a_format, b_format)
        whole = problem.stacked() if self.offs is None else GroupedProblem.of(problem, self.offs)
        whole.corner.plan(EXACT)  # raises if the operands are at fault, whatever the accumulator
        return with_true_output(whole, None if self.scale_result is None else self.scale_result.float().item())


def _beyond_dtype(x: Input, format: Format | None) -> Format | None:
    """The format, unless the dtype says it: `gemm` then need not check every value."""
    return None if isinstance(x, Quantized) or (format == dtype_format(x) and x.dtype != torch.float32) else format


def is_kn(b_layout: str) -> bool:
    """Whether a layout such as `nk`, `[K, N]` or `gkn` puts K before N."""
    letters = "".join(filter(str.isalpha, str(b_layout))).lower().removeprefix("g")
    return look_up("b_layout", letters, {"nk": False, "kn": True})


def _likeliest(calls: list[Call]) -> Call:
    """The first reading under which a preset has the output's bits; failing that, the first that guesses a format."""
    if len(calls) == 1:
        return calls[0]
    for call in calls:
        whole = call.problem()
        if has_match(whole.take(whole.sample(TRIAL_PRODUCTS))):
            return call
    return next(call for call in calls if call.notes)


def _with_operands(
    blank: Call, sides: tuple[Side, Side], storages: tuple[dict[str, Any], dict[str, Any]]
) -> list[Call]:
    """A call for each guess at the formats that the scales allow."""
    calls = []
    errors = []
    for formats in format_guesses(*sides):
        try:
            (a, a_format), (b, b_format) = map(read_side, sides, formats, storages)
        except ValueError as error:
            errors.append(error)
            continue
        if not all(isinstance(side.x, Quantized) for side in sides):
            a, b = with_like_scales(a, b)
        notes = tuple(format_notes(sides, formats))
        calls.append(replace(blank, a=a, b=b, a_format=a_format, b_format=b_format, notes=notes))
    if not calls:
        raise errors[min(1, len(errors) - 1)]  # a guess, if there was one, got further than the dtype
    return calls


def _with_alpha(call: Call, alpha: Scale) -> Call:
    """With alpha inside an operand's scale: b's, which may take one for each group, or else a's."""
    if alpha is None:
        return call
    factor = on_cpu(alpha, "alpha").float()
    *leading, rows, _ = call.b.shape
    if factor.numel() == 1:
        factor = factor.reshape(())
    elif leading and factor.numel() == np.prod(leading):
        factor = factor.reshape(*leading, 1, 1).expand(*leading, rows, 1)
    else:
        raise ValueError(f"alpha is {list(factor.shape)}, but must be one number, or one for each matrix of b.")
    if (b := times(call.b, call.b_format, factor)) is not None:
        return replace(call, b=b, b_format=None if isinstance(b, Quantized) else call.b_format)
    if not factor.dim() and (a := times(call.a, call.a_format, factor)) is not None:
        return replace(call, a=a, a_format=None if isinstance(a, Quantized) else call.a_format)
    raise ValueError(
        "No scale of these operands can hold it, so alpha must be a power of two. Run the kernel with one."
    )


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


def _original(side: Side, operand: Input, up_to_a_factor: bool) -> torch.Tensor:
    original = side.original
    if original is None:
        return values_of(operand)
    if original.shape != operand.shape:
        raise ValueError(
            f"{side.name}_original is {list(original.shape)}, but the values of {side.name} are {list(operand.shape)}. "
            f"Lay it out like {side.name}."
        )
    if not up_to_a_factor:
        return original
    ours, theirs = (x.double().nan_to_num().norm(dim=(-2, -1), keepdim=True) for x in (values_of(operand), original))
    return original.float() * (ours / theirs).nan_to_num(1, 1).float()


def _with_originals(call: Call, a: Side, b: Side, has_alpha: bool) -> Call:
    given = "".join(side.name for side in (a, b) if side.original is not None)
    notes = [
        f"Without {side.name}_original, the quantizer of {side.name} was not checked."
        for side in (a, b)
        if side.scheme and side.original is None
    ]
    a_scheme, b_scheme = (get_scheme(x.scheme) if x.scheme and x.name in given else None for x in (a, b))
    if has_alpha and (a_scheme or b_scheme):
        raise ValueError(
            "To check a quantizer, give its own tensor scale: a_tensor_scale and b_tensor_scale, not alpha."
        )
    if call.quantizing and not (a.scheme or b.scheme):
        raise ValueError(f"{next(iter(call.quantizing))} describes a quantizer, but no scheme is named. Name one.")
    if has_alpha and given:
        notes.append("Since alpha may hold their tensor scales, the originals were compared up to a factor.")
    originals = (_original(a, call.a, has_alpha), _original(b, call.b, has_alpha)) if given else None
    return replace(
        call, originals=originals, original_sides=given, schemes=(a_scheme, b_scheme), notes=(*call.notes, *notes)
    )


def _without_spare_rows(call: Call) -> Call:
    """A grouped kernel does not write the rows past its last group."""
    height = call.a.shape[0]
    used = height if call.offs is None else int(call.offs[-1])
    if used == height:
        return call
    return replace(
        call,
        a=map_rows(by_rows(call.a), lambda x: x[:used]),
        d=call.d[:used],
        c=None if call.c is None else call.c[:used],
        originals=call.originals and (call.originals[0][:used], call.originals[1]),
        notes=(*call.notes, f"Rows {used} to {height - 1} are in no group, and were not checked."),
    )


def read_call(
    a: Side,
    b: Side,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    d_format: str | Format | None = None,
    b_layout: str | None = None,
    block: int | None = None,
    offs: Any = None,
    alpha: Scale = None,
    beta: Scale = None,
    scale_result: Scale = None,
    quantizing: dict[str, Any] | None = None,
) -> Call:
    """What `diagnose` is told, in one form. Whatever cannot be read is an error that says what to set."""
    if block is not None and not (is_whole(block) and block > 0):
        raise ValueError(f"block must be a positive whole number, like 128, not {block!r}.")
    transposed = b_layout is not None and is_kn(b_layout)
    a = checked(a, transposed=False)
    b = checked(b, transposed)
    d = read_output(on_cpu(d, "d"), d_format)
    c = _addend(c, beta)
    sizes = None
    if offs is not None:
        offs = on_cpu(offs, "offs")
        sizes = group_sizes(offs, a.x.shape, b.x.shape, d.shape)
        c = row_addends(c, sizes, d.shape)
    scale = None if scale_result is None else _one_number(scale_result, "scale_result")

    blank = Call(a.x, b.x, d, c, scale_result=scale, offs=offs, quantizing=quantizing or {})
    storages = ({"block": block, "group_sizes": sizes}, {"block": block, "transposed": transposed})
    call = _likeliest([_with_alpha(each, alpha) for each in _with_operands(blank, (a, b), storages)])
    if block and not any(isinstance(x, Quantized) and x.scheme.block[1] == block for x in (call.a, call.b)):
        call = replace(call, notes=(*call.notes, f"No scales have blocks of {block}, so `block` was not used."))
    return _without_spare_rows(_with_originals(call, a, b, alpha is not None))
