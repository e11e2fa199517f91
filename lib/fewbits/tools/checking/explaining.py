"""Which arithmetic produced a GEMM's output, and whether it is sound."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...ops.products.operands import Input
from ...ops.quantize import Quantized
from ...specs.formats import Format
from ...specs.schemes import Scheme
from .calls import Arguments, Call
from .gemms.judging import Diagnosis, judge
from .gemms.problem import KNOWN, Arithmetic, Problem
from .gemms.wording import NO_SCALES, SQUARE_SCALES
from .originals import with_operands_judged
from .reading import read_call, with_true_output
from .stored.elements import BF16
from .stored.operands import Scale
from .stored.scales import SMALL_TILES, SWIZZLED

if TYPE_CHECKING:
    import pandas as pd


def _remarks(found: Diagnosis, call: Call, whole: Problem) -> Iterator[str]:
    """Sentences on how the call was read."""
    readings = {"a": call.a, "b": call.b}
    for layout in () if found.cause and found.cause.is_fault else (SWIZZLED, SMALL_TILES):
        if sides := [side for side, each in readings.items() if each.layout == layout]:
            yield f"The scales of {' and '.join(sides)} are {layout}."
    yield from (f"The integers of {side} are {each.encoding}." for side, each in readings.items() if each.encoding)
    if whole.output != call.whole.output and found.status != "consistent":
        yield f"The float32 values of d were read as {whole.output.name.upper()}."
    if call.scale_result is not None and whole.scale_result is None and call.scale_result != 1:
        yield "As in torch, scale_result was not applied, since the output is not FP8."
    has_scales = any(isinstance(x, Quantized) for x in call.operands)
    is_unscaled = not has_scales and min(each.bits for each in whole.formats) <= 8
    is_unexplained = found.status == "wrong" and not found.cause and whole.d.isfinite().all()
    if is_unscaled and is_unexplained and found.sample.fit(found.kernel).matched < 0.5:
        yield NO_SCALES
    yield from call.notes


def judge_product(call: Call, whole: Problem) -> Diagnosis:
    """The verdict on `whole`, which is the call's product under some choice of output format and sound arithmetic."""
    found = judge(whole, call.operands)
    doubtful = [side.name for side, each in zip(call.sides, (call.a, call.b), strict=True) if each.is_doubtful]
    if doubtful and found.passed:
        found = replace(found, status="undecided", verdict=SQUARE_SCALES.format(doubtful[0]), cause=None)
    return replace(found, verdict=" ".join([found.verdict, *_remarks(found, call, whole)]))


def describe(given: Arguments) -> Diagnosis:
    """`diagnose`, of arguments that are gathered already."""
    call = read_call(given, guessing=True)
    allowed = Arithmetic(sums=(*KNOWN.sums, BF16)) if given.allow_bf16_partials else KNOWN
    return with_operands_judged(judge_product(call, replace(with_true_output(call), allowed=allowed)), call)


def diagnose(
    a: Input,
    b: Input,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    a_format: str | Format | None = None,
    b_format: str | Format | None = None,
    a_scale: Scale = None,
    b_scale: Scale = None,
    a_tensor_scale: Scale = None,
    b_tensor_scale: Scale = None,
    scale_result: Scale = None,
    allow_bf16_partials: bool = False,
    offs: torch.Tensor | Sequence[int] | None = None,
    b_layout: str | None = None,
    block: int | None = None,
    d_format: str | Format | None = None,
    alpha: Scale = None,
    beta: Scale = None,
    a_original: torch.Tensor | None = None,
    b_original: torch.Tensor | None = None,
    a_scheme: str | Scheme | None = None,
    b_scheme: str | Scheme | None = None,
    quantizing: dict[str, Any] | None = None,
) -> Diagnosis:
    """Describe the arithmetic that gave `d` for `alpha * a @ b.mT + beta * c`, or the fault that did.

    Any known arithmetic counts as sound here, FP16 sums and narrower formats too. In a test, use `testing.assert_gemm`,
    which passes only what was declared. Pass the tensors as the kernel got them, on any device. A large problem is
    sampled; `docs/checking.md` says how, and what is not checked.

    Args:
        a: `[..., M, K]`: a `Quantized`, a tensor in its own dtype, raw bytes, or values held in a wider dtype.
        b: `[..., N, K]`, likewise. With `offs`, the experts' weights `[G, N, K]`.
        d: `[..., M, N]`, the kernel's output, in its own dtype or held in float32.
        c: An addend that broadcasts to `d`. With `offs`, it may be a bias for each expert, `[G, N]`.
        a_format: The format of a's elements, such as `"e2m1"`. Raw bytes need it; for values it is found by trial.
            `"bf16"` or `"fp16"` also says that the kernel may round a to that, scales and all, before it multiplies.
        b_format: Likewise.
        a_scale: Multipliers of a: one number, or one for each row or block. They may be values or bytes; plain,
            padded or swizzled; or E8M0 packed in int32.
        b_scale: Likewise, laid out like b or transposed.
        a_tensor_scale: NVFP4's global multiplier: one number, or one for each group or matrix.
        b_tensor_scale: Likewise.
        scale_result: Multiplies an FP8 output. As in `torch._scaled_mm`, it does nothing to any other.
        allow_bf16_partials: Count partial sums kept in BF16 as sound.
        offs: For a grouped GEMM, the row of a at which each group ends, as in `torch._scaled_grouped_mm`.
        b_layout: `"nk"`, the default, or `"kn"` if b is `[..., K, N]`.
        block: The values to a block scale, if not 128 or 32 (FP32 and E8M0 scales) or 16 (E4M3).
        d_format: The output's format, if `d` is raw bytes, or is held in a wider dtype.
        alpha: Multiplies the product: one number, or one for each matrix of b.
        beta: Multiplies `c`.
        a_original: a before it was quantized, and after any rotation or smoothing. An operand that lies much further
            from it than its format explains is wrong.
        b_original: Likewise.
        a_scheme: The scheme of a's quantizer, such as `"nvfp4"`. With `a_original`, that quantizer is judged too.
        b_scheme: Likewise.
        quantizing: Options of `testing.assert_quantized` for those quantizers, such as `{"scale_rule": "ceil"}`.

    Returns:
        A `Diagnosis`, with the `status`, the `verdict` in words, the `cause`, and the `groups` at fault.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> a = fb.quantize(torch.randn(16, 512), "fp8-row")
        >>> b = fb.quantize(torch.randn(32, 512), "fp8-row")
        >>> d = fb.gemm(a, b, "hopper-wgmma-fp32")
        >>> fb.diagnose(a, b, d).status
        'consistent'
        >>> fb.diagnose(a, b, 1.1 * d).status
        'wrong'
    """
    return describe(Arguments(**locals()))


def explain(
    a: Input,
    b: Input,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    a_format: str | Format | None = None,
    b_format: str | Format | None = None,
    **options: Any,
) -> "pd.DataFrame":
    """Rank kernels by how much of `d` each reproduces exactly.

    Args:
        a: `[..., M, K]`, as for `diagnose`.
        b: `[..., N, K]`, as for `diagnose`.
        d: The kernel's output.
        c: An addend.
        a_format: The format of a's elements, if its dtype does not say.
        b_format: Likewise.
        **options: Any other argument of `diagnose`.

    Returns:
        A row for each kernel, best first. The columns are `accumulator`, `promote_every`, `output`, `matched` (0 to
        1), `distance`, `verdict`, `split_k`, `reduction` and `kernel`, which `run_kernel` takes. The first row's
        verdict, which is also `attrs["verdict"]`, covers ties and, where nothing matches, the cause.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> a, b = torch.randn(2, 16, 512).to(torch.float8_e4m3fn)
        >>> best = fb.explain(a, b, fb.gemm(a, b, "ada-mma-fp32", promote_every=128)).iloc[0]
        >>> best.accumulator, best.promote_every
        ('ada-mma-fp32', 128)
    """
    return diagnose(a, b, d, c, a_format=a_format, b_format=b_format, **options).table()
