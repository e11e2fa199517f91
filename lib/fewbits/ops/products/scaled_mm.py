"""`torch._scaled_mm`, with the bits that it gives on a GPU."""

import math
import warnings
from typing import Any

import torch

from ...base.checks import float_tensor
from ...base.integers import ceil_div
from ...base.names import look_up
from ...specs.formats import FP32, get_format
from ...specs.library_calls import LIBRARY_CALLS
from ...specs.schemes import get_scheme
from ..cast import cast
from ..codes import decode_bytes
from ..quantize import Quantized
from ..swizzling import tiled, unswizzled
from .gemm import run_kernel

BLOCK = 128  # the side of a block with an FP32 scale
_OCP = (torch.float8_e4m3fn, torch.float8_e5m2)
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_FP4 = torch.float4_e2m1fn_x2
_INPUTS = {"h100": _OCP, "h200": _OCP, "ada": _OCP, "b200": (*_OCP, _FP4), "mi300": _FNUZ}
_GPUS = {name: name for name in _INPUTS} | {"mi300x": "mi300"}
_WIDE_OUTPUTS = (torch.float32, torch.bfloat16, torch.float16)
_SWIZZLED = {torch.float8_e8m0fnu: ("mx", "mxfp8"), torch.float8_e4m3fn: ("nvfp4", "nvfp4")}  # kind, and a like scheme
_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor | float,
    scale_b: torch.Tensor | float,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    gpu: str = "h100",
    split_k: int = 1,
    reduction: str = "in-order",
    *,
    backend: str = "auto",
) -> torch.Tensor:
    """`torch._scaled_mm` with the bits of a GPU.

    Only tensor scales on an H100 or Ada follow recorded calls. `docs/library.md` says what stands behind the rest. A
    call that torch would reject for its dtypes or its mix of scales is computed, with a warning.

    Args:
        a: FP8 `[M, K]`; FNUZ on an MI300. A B200 also takes packed FP4, `[M, K / 2]`.
        b: `[K, N]`, likewise.
        scale_a: One number, or `[M, 1]`. On Hopper also blocks: `[M, K / 128]` or `[M / 128, K / 128]`. On a B200 also
            padded and swizzled E8M0 (MX) or E4M3 (NVFP4) scales.
        scale_b: The same kind: one number, `[1, N]`, `[K / 128, N]`, `[K / 128, N / 128]`, or swizzled.
        bias: N values.
        scale_result: What an FP8 result is multiplied by, as on CUDA in torch 2.9. Later versions ignored it there,
            and torch's CPU kernel divides by it.
        out_dtype: float32, bfloat16, float16 or FP8, which saturates. The default is `a`'s.
        use_fast_accum: On Hopper and Ada, whether to leave out the promotion every 128 products.
        gpu: `h100`, `h200`, `ada`, `b200` or `mi300`.
        split_k: The runs into which the library splits K. No shape reveals that choice, so you give it.
        reduction: How they are added: `in-order`, or as cuBLAS may on Ada, `pairwise`.
        backend: `auto`, `numba` or `torch`.

    Returns:
        `[M, N]`, in `out_dtype`.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> ones = torch.ones(1, 32768).to(torch.float8_e4m3fn)
        >>> fb.scaled_mm(ones, ones.T, 0.5, 1.0, out_dtype=torch.float32)
        tensor([[16384.]])
        >>> fb.scaled_mm(ones, ones.T, 0.5, 1.0, out_dtype=torch.float32, use_fast_accum=True)
        tensor([[8192.]])
    """
    gpu = look_up("gpu", gpu, _GPUS)
    a = _operand(a, "a")
    b = _operand(b, "b")
    out_dtype = out_dtype or a.dtype
    _check_operands(a, b, out_dtype, gpu)
    bias = None if bias is None else float_tensor(bias, "bias").flatten()
    if bias is not None and len(bias) != b.shape[1]:
        raise ValueError(f"bias must have N = {b.shape[1]} values, not {len(bias)}.")
    scales = float_tensor(scale_a, "scale_a").to(a.device), float_tensor(scale_b, "scale_b").to(a.device)
    kind, left, right = _scaled_operands(a, b.mT, *scales, gpu)

    call = LIBRARY_CALLS[f"{gpu} {'row' if kind == 'mixed' else kind}"]
    reasons = _rejections(a, b, kind, bias, out_dtype, use_fast_accum, gpu)
    for reason in reasons + _rejected_scales(kind, (scale_a, scale_b), (left, right)):
        warnings.warn(f"torch._scaled_mm rejects {reason}, so no GPU gives these bits.", stacklevel=2)
    if use_fast_accum and call.fast is None:
        warnings.warn(f"use_fast_accum does nothing: we model one mode for {kind} scales on {gpu}.", stacklevel=2)
    kernel = call.fast if use_fast_accum and call.fast else call.kernel

    options: dict[str, Any] = {"split_k": split_k, "reduction": reduction, "output": get_format(out_dtype)}
    if scale_result is not None:
        options["scale_result"] = _one_number(scale_result, "scale_result", a.device)
    if kind == "tensor" and bias is None:  # cuBLAS applies the scale by a fused multiply-add with +0
        options["bias"] = "fused"
        bias = torch.zeros(1, device=a.device)
    y = run_kernel(kernel, left, right, bias, backend=backend, **options)
    result = y.to(out_dtype)
    if gpu != "mi300":  # NVIDIA's NaN is all ones but the sign
        bits = _SAME_WIDTH[out_dtype.itemsize]
        result.view(bits).masked_fill_(y.isnan(), torch.iinfo(bits).max)
    return result


def _operand(x: torch.Tensor, what: str) -> torch.Tensor:
    """Packed FP4 stays packed, as torch takes it."""
    is_packed = isinstance(x, torch.Tensor) and x.dtype == torch.float4_e2m1fn_x2
    return x if is_packed else float_tensor(x, what)


def _check_operands(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, gpu: str) -> None:
    inputs = _INPUTS[gpu]
    if a.dtype not in inputs or b.dtype not in inputs:
        able = [name for name, dtypes in _INPUTS.items() if a.dtype in dtypes and b.dtype in dtypes]
        fix = f"Pass gpu={able[0]!r}." if able else "Use gemm."
        raise TypeError(
            f"On {gpu}, scaled_mm takes {' or '.join(map(str, inputs))}, not {a.dtype} and {b.dtype}. {fix}"
        )
    if (a.dtype == _FP4) != (b.dtype == _FP4):
        raise TypeError(f"scaled_mm does not mix FP4 with FP8, but has {a.dtype} and {b.dtype}. Use gemm.")
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != len(b):
        raise ValueError(
            f"scaled_mm takes a as [M, K] and b as [K, N], but they are {list(a.shape)} and {list(b.shape)}."
        )
    outputs = [*_WIDE_OUTPUTS, *(dtype for dtype in inputs if dtype != _FP4)]
    if out_dtype not in outputs:
        raise TypeError(f"out_dtype must be one of {', '.join(map(str, outputs))}, not {out_dtype}.")


def _rejections(
    a: torch.Tensor, b: torch.Tensor, kind: str, bias: torch.Tensor | None, out: torch.dtype, fast: bool, gpu: str
) -> list[str]:
    """What torch's ScaledBlas.cpp refuses in this call. Sizes and strides are left out, as they change no sum."""
    bias_dtypes = [out] if out.itemsize == 2 else [torch.bfloat16, torch.float16]
    row_outputs = [torch.bfloat16] if gpu == "mi300" else _WIDE_OUTPUTS
    rules = {
        "E5M2 times E5M2 on CUDA": a.dtype == b.dtype == torch.float8_e5m2,
        "row scales with an E5M2 b on mi300": kind == "row" and b.dtype == torch.float8_e5m2fnuz,
        "a bias with a float32 output": bias is not None and out == torch.float32,
        f"a bias that is not {' or '.join(map(str, bias_dtypes))} with this output": (
            bias is not None and out != torch.float32 and bias.dtype not in bias_dtypes
        ),
        f"row scales with an output of {out} on {gpu}": (
            kind == "row" and gpu not in ("h100", "h200") and out not in row_outputs
        ),
        "use_fast_accum with FP4": fast and a.dtype == _FP4,
    }
    return [reason for reason, applies in rules.items() if applies]


def _rejected_scales(kind: str, given: tuple[Any, Any], operands: tuple[Quantized, Quantized]) -> list[str]:
    """Likewise, for the scales. Python's numbers stand for float32 tensors."""
    dtypes = {scale.dtype for scale in given if isinstance(scale, torch.Tensor)}
    rules = {
        "a tensor scale beside row scales": kind == "mixed",
        "128×128 scales on both sides": all(x.scheme.block == (BLOCK, BLOCK) for x in operands),
        f"{kind} scales that are not float32": kind in ("tensor", "row", "block") and dtypes - {torch.float32},
    }
    return [reason for reason, applies in rules.items() if applies]


def _one_number(scale: torch.Tensor | float, what: str, device: torch.device) -> torch.Tensor:
    scale = float_tensor(scale, what)
    if scale.numel() != 1:
        raise ValueError(f"{what} must be one number, not {list(scale.shape)}.")
    return scale.to(device, torch.float32).reshape(())


def _scaled_operands(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, gpu: str
) -> tuple[str, Quantized, Quantized]:
    """The kind of scales, then `a[M, K]` and `b[N, K]` under them. Where two kinds fit, torch's first choice wins."""
    is_swizzled = scale_a.dtype == scale_b.dtype and scale_a.dtype in _SWIZZLED and scale_a.dim() > 0
    if is_swizzled and (gpu == "b200" or not _kinds_fitting(scale_a, a)):
        kind, scheme = _SWIZZLED[scale_a.dtype]
        _require_call(gpu, kind)
        return kind, _under_swizzled(a, scale_a, "a", scheme), _under_swizzled(b, scale_b, "b", scheme)
    if a.dtype == _FP4:
        raise ValueError("FP4 takes padded and swizzled block scales, in float8_e4m3fn or float8_e8m0fnu. Or use gemm.")

    turned_b = scale_b.mT if scale_b.dim() == 2 else scale_b  # laid out like b[N, K]
    a_kinds = _kinds_fitting(scale_a, a)
    b_kinds = _kinds_fitting(turned_b, b)
    if not a_kinds:
        raise ValueError(f"scale_a must be {_fitting_shapes(a, turned=False)}; not {list(scale_a.shape)}.")
    if not b_kinds:
        raise ValueError(f"scale_b must be {_fitting_shapes(b, turned=True)}; not {list(scale_b.shape)}.")
    kinds = [kind for kind in a_kinds if kind in b_kinds and f"{gpu} {kind}" in LIBRARY_CALLS]
    if not kinds and a_kinds[0] != "block" and b_kinds[0] != "block":
        kinds = ["mixed"]
    if not kinds:
        _require_call(gpu, "block")
        raise ValueError("scaled_mm takes block scales for both operands or for neither. Use gemm.")
    under = _under_blocks if kinds[0] == "block" else _under_rows
    return kinds[0], under(a, scale_a.float()), under(b, turned_b.float())


def _require_call(gpu: str, kind: str) -> None:
    if f"{gpu} {kind}" not in LIBRARY_CALLS:
        able = [name for name in _INPUTS if f"{name} {kind}" in LIBRARY_CALLS]
        raise ValueError(f"scaled_mm takes {kind} scales on {' and '.join(able)}, not on {gpu}. Or use gemm.")


def _block_shapes(x: torch.Tensor) -> list[tuple[int, int]]:
    """Of the scales of `x[rows, K]`, in 1×128 and in 128×128 blocks."""
    rows, depth = x.shape
    return [(rows, ceil_div(depth, BLOCK)), (ceil_div(rows, BLOCK), ceil_div(depth, BLOCK))]


def _kinds_fitting(scale: torch.Tensor, x: torch.Tensor) -> list[str]:
    fits = {"tensor": scale.numel() == 1, "row": scale.shape == (len(x), 1), "block": scale.shape in _block_shapes(x)}
    return [kind for kind, does in fits.items() if does]


def _fitting_shapes(x: torch.Tensor, turned: bool) -> str:
    shapes = [(len(x), 1), *_block_shapes(x)]
    by_rows, by_lines, by_squares = (list(reversed(shape) if turned else shape) for shape in shapes)
    return f"one number or {by_rows}, or for blocks {by_lines} or {by_squares}"


def _under_rows(x: torch.Tensor, scale: torch.Tensor) -> Quantized:
    scales = scale.reshape(-1, 1).expand(len(x), min(x.shape[1], 1))
    scheme = get_scheme("fp8-row", element=get_format(x.dtype))
    return Quantized(cast(x, FP32, saturate=False), scales, scale.new_ones(()), scheme)


def _under_blocks(x: torch.Tensor, scales: torch.Tensor) -> Quantized:
    block = (1 if len(scales) == len(x) else BLOCK, BLOCK)
    scheme = get_scheme("fp8-block", element=get_format(x.dtype), block=block)
    return Quantized(cast(x, FP32, saturate=False), scales, scales.new_ones(()), scheme)


def _under_swizzled(x: torch.Tensor, scales: torch.Tensor, side: str, like: str) -> Quantized:
    if x.dtype == _FP4:
        elements = decode_bytes(x, get_format(_FP4))
    elif like == "nvfp4":
        raise TypeError(f"E4M3 block scales are NVFP4's, so {side} must be {_FP4}, not {x.dtype}.")
    else:
        elements = cast(x, FP32, saturate=False)
    scheme = get_scheme(like, element=get_format(x.dtype))
    rows, depth = elements.shape
    across = ceil_div(depth, scheme.block[1] or depth)
    if scales.numel() != math.prod(tiled(rows, across)):
        raise ValueError(
            f"scale_{side} has {scales.numel()} values, but padded and swizzled it must have "
            f"{' × '.join(map(str, tiled(rows, across)))}. For plain scales, use gemm."
        )
    codes = unswizzled(scales.view(torch.uint8), rows, across)[:rows, :across]
    return Quantized(elements, decode_bytes(codes, scheme.scale), elements.new_ones(()), scheme)
