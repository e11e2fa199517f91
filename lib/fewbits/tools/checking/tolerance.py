"""How far from the exact product a kernel with a given accumulator can be."""

import math
import warnings
from dataclasses import dataclass

import torch

from ...backends.reference.bounds import Bound, power_in
from ...backends.reference.steps import walk
from ...ops.products.gemm import gemm, run_kernel
from ...ops.products.plans import Plan, plan
from ...ops.quantize import Quantized
from ...specs.accumulators import Accumulator, get_accumulator
from ...specs.formats import FP32, Format
from ...specs.kernels import Kernel, get_kernel


@dataclass(frozen=True, eq=False)
class Tolerance:
    """What `tolerance` returns.

    Attributes:
        reference: The exact product, in float32.
        bound: For each output, the furthest that a sound kernel's can lie from `reference`. It is infinite where the
            sum may overflow.
        typical: The root-mean-square error that the kernel does make on these operands.
    """

    reference: torch.Tensor
    bound: torch.Tensor
    typical: float

    def exceeded_by(self, d: torch.Tensor) -> torch.Tensor:
        """Which outputs of `d` lie beyond the bound. Where it is infinite none does, not even NaN."""
        if d.shape != self.reference.shape:
            raise ValueError(f"d is {list(d.shape)}, but the product is {list(self.reference.shape)}.")
        return ~((d.to(self.bound) - self.reference).abs() <= self.bound) & self.bound.isfinite()


def worst_error(work: Plan, exact: torch.Tensor, scale_result: float | None = None) -> torch.Tensor:
    """The furthest that each of a kernel's outputs can lie from `exact`."""
    total = work.evaluate(lambda a, b, start: walk(work.step.bound, work.step.width, a, b, Bound.exactly(start)))
    output = work.kernel.output
    if output.bits <= 8:  # saturating brings no two values further apart
        total = total * exact.new_tensor(1 if scale_result is None else scale_result)
        spacing = power_in(output, total.reach.clamp(max=output.largest)) * output.epsilon
        total = Bound(total.value.clamp(-output.largest, output.largest), total.error + spacing / 2)
    elif output != FP32:
        total = total.rounded(output)
    error = work.folding.result(total.error) + (work.folding.result(total.value) - exact).abs()
    return (error * (1 + 2.0**-10)).nan_to_num(math.inf, math.inf)  # the margin covers our own float64 roundings


def tolerance(
    a: torch.Tensor | Quantized,
    b: torch.Tensor | Quantized,
    accumulator: str | Accumulator | Kernel,
    c: torch.Tensor | None = None,
    promote_every: int | None = None,
    *,
    output: str | Format | None = None,
    a_format: str | Format | None = None,
    b_format: str | Format | None = None,
    rtol: float = 0,
    atol: float = 0,
    scale_result: float | None = None,
) -> Tolerance:
    """The furthest that each output of a sound kernel can lie from the exact product.

    The bound follows the exact partial sums through K, so it holds for a kernel that takes its steps in order. It can
    convict but not acquit: `testing.assert_gemm` is far sharper. It warns if an all-zero output would pass.

    Args:
        a: `[..., M, K]`, as for `gemm`.
        b: `[..., N, K]`.
        accumulator: A name in `ACCUMULATORS`, an `Accumulator`, or a `Kernel`.
        c: An addend.
        promote_every: The products between promotions.
        output: The format that the result is rounded to.
        a_format: The format of a's values, if its dtype does not say.
        b_format: Likewise.
        rtol: Your own test's relative tolerance. It warns if an all-zero output would pass that too.
        atol: Its absolute tolerance.
        scale_result: Multiplies an FP8 output.

    Returns:
        A `Tolerance`.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> a, b = torch.randn(2, 8, 256).to(torch.float8_e4m3fn)
        >>> limits = fb.tolerance(a, b, "hopper-wgmma-fp32")
        >>> bool(limits.exceeded_by(fb.gemm(a, b, "hopper-wgmma-fp32")).any())
        False
    """
    base = accumulator if isinstance(accumulator, Kernel) else Kernel(get_accumulator(accumulator))
    changes = {"promote_every": promote_every, "output": output}
    kernel = get_kernel(base, **{name: value for name, value in changes.items() if value is not None})
    emulated = run_kernel(kernel, a, b, c, (a_format, b_format), scale_result=scale_result)
    exact = gemm(a, b, "exact", c)
    if kernel.output.bits <= 8:
        largest = kernel.output.largest
        exact = (exact * (1 if scale_result is None else scale_result)).clamp(-largest, largest)
    bound = worst_error(plan(kernel, a, b, c, (a_format, b_format)), exact, scale_result)
    for name, limit in (("the bound", bound), (f"rtol={rtol:g}, atol={atol:g}", atol + rtol * exact.abs())):
        if (exact.abs() <= limit).all() and exact.any():
            warnings.warn(f"An all-zero output would pass {name}, so that test cannot fail.", stacklevel=2)
    return Tolerance(exact, bound, (emulated.double() - exact).square().mean().sqrt().item())
