"""Which arithmetic produced a GEMM's output, and whether it is sound."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...ops.products.operands import Input
from ...ops.products.stored_operands import Unswizzled
from ...ops.quantize import Quantized
from ...specs.formats import FP32, Format, get_format
from ...specs.schemes import Scheme
from . import verdicts
from .calls import Call, read_call
from .faults import TRANSPOSED
from .judging import STATUSES as STATUSES, Diagnosis as Diagnosis, judge
from .originals import operand_error, quantizer_verdict
from .outputs import OUTPUTS as OUTPUTS
from .problem import Problem
from .scale_order import in_true_order
from .sides import Scale, Side

if TYPE_CHECKING:
    import pandas as pd


def _worse(first: str, second: str) -> str:
    return max(first, second, key=STATUSES.index)


def _has_doubtful_scales(found: Diagnosis, b: Input) -> bool:
    """Whether the only fault is that b's scales are transposed, and they are square and strided as torch takes them."""
    if not (found.cause and found.cause.name == TRANSPOSED.format("b") and isinstance(b, Quantized)):
        return False
    height, across = b.scales.shape[-2:]
    return height == across and b.scheme.scale == FP32 and b.scales.stride(-2) == 1


def _remarks(found: Diagnosis, call: Call, whole: Problem, operands: tuple[Input, Input]) -> Iterator[str]:
    """Sentences on how the call was read."""
    swizzled = [side for side, x in zip("ab", operands, strict=True) if isinstance(x, Unswizzled)]
    if swizzled and not (found.cause and found.cause.is_fault):
        yield f"The scales of {' and '.join(swizzled)} are swizzled."
    if whole.output != get_format(call.d.dtype) and found.status != "consistent":
        yield f"The float32 values of d were read as {whole.output.name.upper()}."
    if call.scale_result is not None and whole.scale_result is None and call.scale_result != 1:
        yield "As in torch, scale_result was not applied, since the output is not FP8."
    is_unscaled = not any(isinstance(x, Quantized) for x in operands) and min(each.bits for each in whole.formats) <= 8
    is_unexplained = found.status == "wrong" and not found.cause and whole.d.isfinite().all()
    if is_unscaled and is_unexplained and found.sample.fit(found.kernel).matched < 0.5:
        yield verdicts.NO_SCALES
    yield from call.notes


def _with_originals(found: Diagnosis, call: Call, whole: Problem, operands: tuple[Input, Input]) -> Diagnosis:
    """With each operand's distance from its original, and the verdict on its quantizer if a scheme is named."""
    if call.originals is None:
        return found
    errors = []
    quantizers = {}
    for side, x, format, original, scheme in zip(
        "ab", operands, whole.formats, call.originals, call.schemes, strict=True
    ):
        if side in call.original_sides:
            errors.append(operand_error(side, x, format, original))
        if scheme:
            quantizers[side] = quantizer_verdict(side, x, original, scheme, call.quantizing)

    status = found.status
    failures = []
    successes = []
    passed = [each for each in errors if each.passed]
    if len(passed) < len(errors):
        status = "wrong"
        failures.append(verdicts.wrong_operands([each for each in errors if not each.passed]))
    if passed:
        successes.append(verdicts.operand_errors(passed))
    for side, each in quantizers.items():
        status = _worse(status, each.status)
        (successes if each.passed else failures).append(f"The quantizer of {side} is {each}")
    product = f"Of the product alone: {found.verdict}" if failures else found.verdict
    return replace(
        found,
        status=status,
        verdict=" ".join([*failures, product, *successes]),
        operand_errors={each.side: each.error for each in errors},
        quantizers=quantizers,
    )


def diagnose_call(call: Call, allow_bf16_partials: bool = False) -> Diagnosis:
    """`diagnose`, of arguments or a dump that have been read."""
    whole = call.problem()
    a_original = call.originals[0] if call.originals and "a" in call.original_sides else None
    b_original = call.originals[1] if call.originals and "b" in call.original_sides else None
    operands = in_true_order(whole, call.a, call.b, (a_original, b_original))
    if operands[0] is not call.a or operands[1] is not call.b:
        whole = whole.with_operands(*operands)

    found = judge(whole, operands, allow_bf16_partials)
    if _has_doubtful_scales(found, call.b):
        found = replace(found, status="undecided", verdict=verdicts.SQUARE_SCALES, cause=None, groups=())
    found = replace(found, verdict=" ".join([found.verdict, *_remarks(found, call, whole, operands)]))
    return _with_originals(found, call, whole, operands)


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
    """Judge whether `d` is what a sound GPU kernel gives for `alpha * a @ b.mT + beta * c`.

    Pass the tensors as the kernel got them, on any device. A large problem is sampled; `docs/checking.md` says how,
    and what is not checked.

    Args:
        a: `[..., M, K]`: a `Quantized`, a tensor in its own dtype, raw bytes, or values held in a wider dtype.
        b: `[..., N, K]`, likewise. With `offs`, the experts' weights `[G, N, K]`.
        d: `[..., M, N]`, the kernel's output, in its own dtype or held in float32.
        c: An addend that broadcasts to `d`. With `offs`, it may be a bias for each expert, `[G, N]`.
        a_format: The format of a's elements, such as `"e2m1"`. Raw bytes need it; for values it is found by trial.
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
        d_format: The output's format, if `d` is raw bytes.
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
    call = read_call(
        Side("a", a, a_format, a_scale, a_tensor_scale, a_original, a_scheme),
        Side("b", b, b_format, b_scale, b_tensor_scale, b_original, b_scheme),
        d,
        c,
        d_format=d_format,
        b_layout=b_layout,
        block=block,
        offs=offs,
        alpha=alpha,
        beta=beta,
        scale_result=scale_result,
        quantizing=quantizing,
    )
    return diagnose_call(call, allow_bf16_partials)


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
