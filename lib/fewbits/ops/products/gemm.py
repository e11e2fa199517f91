"""Matrix products with a GPU's own rounding. This checks what a caller gives, and `plans.py` does the work."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from ...specs.accumulators import Accumulator, get_accumulator
from ...specs.formats import Format
from ...specs.kernels import Kernel, get_kernel
from ..quantize import Quantized, Rotated
from .operands import BELOW_TF32, Formats, Input, elements_of, float32_format, is_on_grid
from .plans import execute


def gemm(
    a: torch.Tensor | Quantized,
    b: torch.Tensor | Quantized,
    accumulator: str | Accumulator,
    c: torch.Tensor | None = None,
    promote_every: int | None = None,
    *,
    split_k: int = 1,
    a_format: str | Format | None = None,
    b_format: str | Format | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """`a @ b.mT + c`, summed as a GPU's matrix instruction sums it.

    FP32 block scales are applied at promotions, by one fused multiply-add. Tensor and row scales are applied at the
    end, as `sum * (scale_a * scale_b)`; E4M3 and E8M0 block scales, by Blackwell's instruction itself. Overflow gives
    infinity. No gradient flows.

    Args:
        a: `[..., M, K]`: a `Quantized`, or a tensor whose dtype names its format. A tensor core reads float32 as TF32,
            and refuses it where the values all fit a narrower format, which it would sum to other bits.
        b: `[..., N, K]`, likewise. The leading axes of the two broadcast. Both are rotated alike, or neither.
        accumulator: A name in `ACCUMULATORS`, like `hopper-wgmma-fp32` or `exact`, or an `Accumulator`.
        c: An addend that broadcasts to the result. Without FP32 scales, promotion or a split it starts the sum, in the
            accumulator's format. Otherwise it is added last, in FP32.
        promote_every: The products after which the sum restarts from zero and is added to an FP32 total. The default
            is the length of any FP32 block scales, and otherwise never.
        split_k: The number of runs of K, in whole tiles of 128, that are summed apart and then added in order.
        a_format: The format of `a`, for a tensor of values on that grid. FP4 and FP6 have no dtype.
        b_format: The same for `b`.
        backend: `auto`, `numba` or `torch`. All give the same bits.

    Returns:
        A float32 tensor `[..., M, N]`.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> ones = torch.ones(1, 32768).to(torch.float8_e4m3fn)
        >>> fb.gemm(ones, ones, "hopper-wgmma-fp32")  # the sum stalls
        tensor([[16384.]])
        >>> fb.gemm(ones, ones, "hopper-wgmma-fp32", promote_every=128)
        tensor([[32768.]])
    """
    kernel = Kernel(get_accumulator(accumulator), promote_every, split_k)
    return run_kernel(kernel, a, b, c, (a_format, b_format), backend)


def run_kernel(
    kernel: str | Kernel,
    a: Input,
    b: Input,
    c: torch.Tensor | None = None,
    formats: Formats = (None, None),
    backend: str = "auto",
    *,
    scale_result: torch.Tensor | float | None = None,
    **changes: Any,
) -> torch.Tensor:
    """`gemm` as a library's kernel does it, with its order of scales, splits and bias.

    Args:
        kernel: A name in `KERNELS`, like `deepgemm-hopper`, or a `Kernel`.
        a: `[..., M, K]`, as for `gemm`.
        b: `[..., N, K]`.
        c: The bias or addend, which broadcasts to the result.
        formats: `gemm`'s `a_format` and `b_format`.
        backend: `auto`, `numba` or `torch`.
        scale_result: What an FP8 output is multiplied by before it is rounded.
        **changes: Fields of `Kernel` that replace the kernel's own, as `output="bf16"` does.

    Returns:
        A float32 tensor `[..., M, N]`, on the grid of the kernel's output.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> x = fb.quantize(torch.full((1, 256), 0.1), "fp8-block")
        >>> fb.run_kernel("deepgemm-hopper", x, x, output="bf16")
        tensor([[2.5625]])
    """
    kernel = get_kernel(kernel, **changes)
    if scale_result is not None and kernel.output.bits > 8:
        warnings.warn(
            f"scale_result does nothing: only an FP8 output is scaled, and this one is {kernel.output.name}.",
            stacklevel=2,
        )
    _check_rotations(a, b)

    def product_as(formats: Formats) -> torch.Tensor:
        return execute(kernel, a, b, c, formats, backend, scale_result)

    out = product_as(formats)
    if kernel.accumulator.datapaths and not (kernel.widen or any(formats)):
        _check_one_reading(kernel.accumulator, a, b, out, product_as)
    return out


def _check_rotations(a: Input, b: Input) -> None:
    """A rotation along K leaves the product unchanged only if both operands have it."""
    of_a = _rotation_along_k(a)
    of_b = _rotation_along_k(b)
    if of_a != of_b:
        raise ValueError(
            f"a has {of_a or 'no known rotation'} and b has {of_b or 'no known rotation'}, so their product would "
            "mean nothing. Give both the same rotation and sign_seed, or rotate both yourself with hadamard()."
        )


def _rotation_along_k(x: Input) -> Rotated | None:
    rotation = x.rotation if isinstance(x, Quantized) else None
    return rotation if rotation and rotation.axis == -1 else None


def _check_one_reading(
    accumulator: Accumulator, a: Input, b: Input, out: torch.Tensor, product_as: Callable[[Formats], torch.Tensor]
) -> None:
    """`cast` returns float32, whatever its format. Refuse such operands if it matters which format was meant."""
    if not all(isinstance(x, torch.Tensor) and x.dtype == torch.float32 for x in (a, b)):
        return
    usual = float32_format(accumulator).name
    for a_format, b_format in _narrower_formats(accumulator, elements_of(a), elements_of(b)):
        other = out
        with suppress(ValueError):  # the kernel cannot run on that format, so it was not meant
            other = product_as((a_format, b_format))
        if not torch.equal(other.view(torch.int32), out.view(torch.int32)):
            raise ValueError(
                f"{accumulator.name} reads float32 as {usual}, but these values all fit a narrower format, which it "
                f"sums to other bits. Say which you mean: a_format={a_format.name!r} and b_format={b_format.name!r}, "
                f"or {usual!r} for both."
            )


def _narrower_formats(accumulator: Accumulator, a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[Format, Format]]:
    """For each datapath of fewer mantissa bits than float32's own, formats that hold all of `a` and all of `b`."""
    if (a.view(torch.int32) & BELOW_TF32).any():  # the usual case
        return
    usual = float32_format(accumulator)
    for path in reversed(accumulator.datapaths):
        narrower = [each for each in path.inputs if each.mantissa_bits < usual.mantissa_bits and not path.scale]
        a_format, b_format = (next((each for each in narrower if is_on_grid(x, each)), None) for x in (a, b))
        if a_format and b_format:
            yield a_format, b_format
