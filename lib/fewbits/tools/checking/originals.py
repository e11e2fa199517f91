"""Whether an operand is what quantizing its original gives. A right product of the wrong operands is of no use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...ops.cast import cast
from ...ops.products.operands import Input, values_of
from ...ops.quantize import Quantized, fake_quantize
from ...specs.formats import Format
from ...specs.schemes import Scheme
from .calls import Call
from .gemms.judging import STATUSES, Diagnosis
from .gemms.wording import percent
from .quantizers.diagnosing import diagnose_quantized
from .quantizers.judging import QuantizerDiagnosis

MARGIN = 3  # over the error of our own quantizer. Truncation doubles it, and stochastic rounding adds 41%
NEVER_EXPLAINED = 0.5  # an error that leaves little of the original, whatever the format


@dataclass(frozen=True)
class OperandError:
    """The norm of an operand's difference from its original, over the original's. In a stack, the worst matrix's."""

    side: str
    error: float
    explained: float  # what its format accounts for

    @property
    def passed(self) -> bool:
        return self.error <= min(MARGIN * self.explained, NEVER_EXPLAINED)


def relative_error(x: Input, original: torch.Tensor) -> float:
    """Over the original's finite values, in the worst matrix. A NaN in place of one makes it infinite."""
    original = original.float()
    finite = original.isfinite()
    differences = (values_of(x) - original).where(finite, 0).nan_to_num(torch.inf, torch.inf, torch.inf)
    errors = torch.linalg.vector_norm(differences, dim=(-2, -1), dtype=torch.float64)
    sizes = torch.linalg.vector_norm(original.where(finite, 0), dim=(-2, -1), dtype=torch.float64)
    return (errors / sizes).where(errors > 0, 0).max().item()


def operand_error(side: str, x: Input, format: Format, original: torch.Tensor) -> OperandError:
    error = relative_error(x, original)
    # Rounding to nearest errs by about a quarter of the spacing, unless values are clipped or lost.
    usual = max(format.epsilon, torch.finfo(original.dtype).eps) / 4
    if error <= usual:
        return OperandError(side, error, usual)
    finite = original.float().nan_to_num(0, 0, 0)
    ours = fake_quantize(finite, x.scheme) if isinstance(x, Quantized) else cast(finite, format)
    return OperandError(side, error, max(usual, relative_error(ours, finite)))


def _about_sound(errors: Sequence[OperandError]) -> str:
    parts = [f"{each.side} is {percent(each.error)} from {each.side}_original" for each in errors]
    return f"Operand {' and '.join(parts)}, which the format explains."


def _about_wrong(errors: Sequence[OperandError]) -> str:
    parts = [
        f"{each.side} is {percent(each.error)} from {each.side}_original, where its format explains about "
        f"{percent(min(each.explained, 1))}"
        for each in errors
    ]
    return (
        f"The operands are wrong: {'; '.join(parts)}. Originals must be saved after any rotation or smoothing; "
        "if they were, the quantizer or the scales are at fault."
    )


def quantizer_verdict(
    side: str, x: Input, original: torch.Tensor, scheme: Scheme, options: dict[str, Any]
) -> QuantizerDiagnosis:
    """On the quantizer that made `x`. Reading the operand may have repeated its scales for each row."""
    if not isinstance(x, Quantized):
        raise ValueError(f"{side} is said to be {scheme.name}, but has no scales. Give {side}_scale, or no scheme.")
    block = scheme.block
    scales = x.scales
    if block[1] and x.scheme.block == (block[1], block[1]):  # weights take square blocks under the same name
        block = x.scheme.block
    elif block == (None, None) != x.scheme.block and _is_one_for_each_matrix(scales):
        block = (x.shape[-2], None)
        scales = scales[..., :1, :]
    tensor_scale = x.tensor_scale
    if scheme.outer_block == (None, None) and _is_one_for_each_matrix(tensor_scale):
        tensor_scale = tensor_scale[..., :1, :]
    stored: dict[str, Any] = {"tensor_scale": tensor_scale, "block": block, "element": x.scheme.element}
    return diagnose_quantized(original, x.elements, scales, scheme, swizzled=False, **(stored | options))


def _is_one_for_each_matrix(scales: torch.Tensor) -> bool:
    return scales.dim() > 1 and bool((scales == scales[..., :1, :1]).all())


def with_operands_judged(found: Diagnosis, call: Call) -> Diagnosis:
    """With each operand's distance from its original, and the verdict on its quantizer if a scheme is named."""
    if not call.originals:
        return found
    errors = []
    quantizers = {}
    for side, x, format in zip(call.sides, call.operands, call.whole.formats, strict=True):
        original = call.originals.get(side.name)
        if original is not None:
            errors.append(operand_error(side.name, x, format, original))
        if original is not None and side.scheme:
            quantizers[side.name] = quantizer_verdict(side.name, x, original, side.scheme, call.quantizing)

    status = found.status
    failures = []
    successes = []
    passed = [each for each in errors if each.passed]
    if len(passed) < len(errors):
        status = "wrong"
        failures.append(_about_wrong([each for each in errors if not each.passed]))
    if passed:
        successes.append(_about_sound(passed))
    for name, each in quantizers.items():
        status = max(status, each.status, key=STATUSES.index)
        (successes if each.passed else failures).append(f"The quantizer of {name} is {each}")
    product = f"Of the product alone: {found.verdict}" if failures else found.verdict
    return replace(
        found,
        status=status,
        verdict=" ".join([*failures, product, *successes]),
        operand_errors={each.side: each.error for each in errors},
        quantizers=quantizers,
        originals=(call.originals.get("a", call.a.operand), call.originals.get("b", call.b.operand)),
    )
