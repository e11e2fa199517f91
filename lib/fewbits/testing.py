"""For a kernel author's own tests."""

from typing import Any

import torch

from .ops.products.operands import Input
from .specs.accumulators import Accumulator
from .specs.schemes import Scheme
from .tools.checking.calls import Arguments
from .tools.checking.declared import check
from .tools.checking.gemms.judging import Diagnosis
from .tools.checking.gemms.screening import DIFFERENT
from .tools.checking.quantizers.diagnosing import diagnose_quantized
from .tools.checking.quantizers.judging import QuantizerDiagnosis


def _first_mismatch(found: Diagnosis) -> str:
    """A line that counts the outputs unlike the closest kernel's, and gives the first. Empty if there are none."""
    different = (found.mismatches == DIFFERENT).nonzero()
    whole = found.whole
    if not len(different) or whole is None:
        return ""
    matrix, row, column = whole.locate(different[:1]).T
    one = whole.take((matrix, row, column))
    expected = one.rounded(one.run(found.kernel)).item()
    leading = torch.unravel_index(different[0, 0], whole.batch) if whole.batch else ()
    place = [int(each) for each in (*leading, *different[0, 1:])]
    return (
        f"\n{len(different):,} outputs differ from {found.kernel.sums}. "
        f"The first mismatch is d{place} = {one.d.item():.9g}, where that gives {expected:.9g}."
    )


def assert_gemm(
    a: Input,
    b: Input,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    accumulator: str | Accumulator = "fp32",
    **options: Any,
) -> Diagnosis:
    """Fail unless `d` is `a @ b.mT + c` in the arithmetic that is declared. There is no tolerance to choose.

    By default that is FP32 sums, as any tensor core takes them, of the operands as given, rounded to the dtype of `d`.

    Args:
        a: `[..., M, K]`, as the kernel got it, on any device.
        b: `[..., N, K]`. With `offs`, the experts' weights `[G, N, K]`.
        d: The kernel's output.
        c: An addend.
        accumulator: What the kernel is meant to sum in: `"fp32"`, `"fp16"` or `"bf16"`, on any GPU; FP32 sums pass
            under each. A name in `ACCUMULATORS`, or an `Accumulator`, passes that one alone.
        **options: The other arguments of `diagnose`. Pass every scale that the kernel applied: `a_scale`, `b_scale`,
            `a_tensor_scale`, `b_tensor_scale`, `alpha`. A grouped GEMM takes `offs`. `a_format`, `b_format` and
            `d_format` declare formats that are narrower than the tensors' dtypes.

    Returns:
        The `Diagnosis`, which is `consistent` or `plausible`.

    Raises:
        AssertionError: If it is `wrong` or `undecided`, with the verdict and the first mismatch. If other arithmetic
            explains the output, it names the arguments that declare that.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> a, b = torch.randn(2, 32, 512).to(torch.float8_e4m3fn)
        >>> d = fb.scaled_mm(a, b.T, 0.5, 0.25, out_dtype=torch.bfloat16)  # stands in for your kernel
        >>> fb.testing.assert_gemm(a, b, d, a_scale=0.5, b_scale=0.25).status
        'consistent'
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    found = check(Arguments(a, b, d, c, **options), accumulator)
    if not found.passed:
        raise AssertionError(f"{found}{_first_mismatch(found)}")
    return found


def assert_quantized(
    x: torch.Tensor, elements: torch.Tensor, scales: torch.Tensor, scheme: str | Scheme, **options: Any
) -> QuantizerDiagnosis:
    """Fail unless `elements` and `scales` are what a sound quantizer makes of `x`.

    The scales are judged first, the tensor scale too, then the elements under those very scales. Only what another
    order of FP32 operations could give is allowed. `docs/checking-quantizers.md` has the details.

    Args:
        x: The quantizer's input, after any rotation or smoothing, on any device.
        elements: As the kernel stored them: packed or not, as bytes, in their own dtype, or as values.
        scales: As the kernel stored them: plain, padded or swizzled.
        scheme: A name in `SCHEMES`, such as `"nvfp4"`, or a `Scheme`.
        **options: `tensor_scale`, for NVFP4; `rounding`; `swizzled`; `static`, which is True if the kernel was given
            its scales, and `"tensor_scale"` if only that one; and changes to the scheme, as for `quantize`: `block`,
            `scale_rule`, `target` and so on.

    Returns:
        The diagnosis, with its `status` and `verdict`, and what was left `unchecked`.

    Raises:
        AssertionError: With the verdict, its cause if that is a known one, and the first mismatch.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> x = torch.randn(64, 256)
        >>> q = fb.quantize(x, "nvfp4")  # stands in for your kernel
        >>> packed = fb.pack_fp4(fb.encode(q.elements, "e2m1"))
        >>> fb.testing.assert_quantized(x, packed, q.scales, "nvfp4", tensor_scale=q.tensor_scale).status
        'consistent'
    """
    __tracebackhide__ = True
    found = diagnose_quantized(x, elements, scales, scheme, **options)
    if not found.passed:
        raise AssertionError(str(found))
    return found
