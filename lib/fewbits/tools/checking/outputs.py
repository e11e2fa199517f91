"""The format that a kernel's output was rounded to, which its dtype does not always say."""

from dataclasses import replace

import torch

from ...base.names import look_up
from ...ops.products.stored_operands import held_formats, stored_values
from ...specs.formats import FP32, Format, get_format
from .problem import EXACT, Problem
from .ranking import RANKING_PRODUCTS, has_match

OUTPUTS = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
)
FEWEST_FP8 = 8  # distinct values. Fewer may lie on an FP8 grid because they are constants, not sums


def read_output(d: torch.Tensor, format: str | Format | None) -> torch.Tensor:
    """`d` in the kernel's own dtype. Raw bytes need a `format`, and values held in a wider dtype may have one."""
    dtypes = {get_format(dtype).name: dtype for dtype in OUTPUTS}
    if format is not None:
        named = get_format(format)
        dtype = look_up("d_format", named.name, dtypes)
        return stored_values(d, "d", named).to(dtype)
    if not d.is_floating_point():
        raise TypeError(f"d is {d.dtype}, which names no format. Set `d_format` to one of: {', '.join(dtypes)}.")
    if d.dtype not in OUTPUTS:
        raise TypeError(f"d is {d.dtype}. Pass it as the kernel returned it: float32, bfloat16, float16 or FP8.")
    return d


def _rounded_to(whole: Problem, output: Format, scale_result: float | None) -> Problem:
    """As in `torch._scaled_mm`, only an FP8 output is scaled."""
    return replace(whole, output=output, scale_result=scale_result if output.bits == 8 else None)


def with_true_output(whole: Problem, scale_result: float | None) -> Problem:
    """With a narrower output format, if float32 `d` lies on its grid and no preset has those bits in float32."""
    held = held_formats(whole.d) if whole.output == FP32 and whole.d.any() else []
    if not held:
        return _rounded_to(whole, whole.output, scale_result)
    indices = whole.sample(RANKING_PRODUCTS)
    sample = whole.take(indices)
    if has_match(sample):
        return whole

    is_varied = len(sample.d[sample.d.isfinite()].unique()) >= FEWEST_FP8
    formats = [each for each in held if each.bits == 16] + [each for each in held if each.bits == 8 and is_varied]
    readings = [_rounded_to(whole, each, scale_result) for each in formats]
    return max(readings, key=lambda each: each.take(indices).fit(EXACT).matched, default=whole)
