"""The check of a quantizer, as a caller sees it."""

from dataclasses import replace
from typing import Any

import torch

from ....backends.reference.tiles import Tiling
from ....base.checks import float_tensor, narrow_to_float32
from ....base.names import look_up
from ....specs.formats import FORMATS, Format, get_format
from ....specs.schemes import SCALE_RULES, Block, ScaleRule, Scheme, get_scheme
from .case import PRECISIONS, Case
from .elements import ROUNDERS
from .scales import LIBRARY_RULES
from .stored import read_elements, read_scales, read_tensor_scale
from .verdicts import QuantizerDiagnosis, judge

MAX_VALUES = 2**27


def _on_cpu(stored: Any, what: str) -> torch.Tensor:
    if not isinstance(stored, torch.Tensor | int | float | list | tuple) and not hasattr(stored, "__array__"):
        raise TypeError(f"{what} must be a tensor, not {type(stored).__name__}.")
    is_plain = isinstance(stored, int | float | list | tuple)
    return torch.as_tensor(stored, dtype=torch.float32 if is_plain else None).detach().cpu()


def _scheme_and_step(scheme: str | Scheme, scale_rule: Any, **changes: Any) -> tuple[Scheme, float | None]:
    """The scheme, and for a library's own rule the significand from which its scale steps up."""
    if isinstance(scale_rule, str):
        rules: dict[str, Any] = {**SCALE_RULES, **LIBRARY_RULES}
        scale_rule = look_up("scale rule", scale_rule, rules)
    if not isinstance(scale_rule, float):
        return get_scheme(scheme, scale_rule=scale_rule, **changes), None
    if not get_scheme(scheme).scale.powers_only:
        raise ValueError(f"The rules {' and '.join(LIBRARY_RULES)} are for E8M0 scales. Leave scale_rule out.")
    return get_scheme(scheme, scale_rule="floor", **changes), scale_rule


def diagnose_quantized(
    x: torch.Tensor,
    elements: torch.Tensor,
    scales: torch.Tensor | float,
    scheme: str | Scheme,
    *,
    tensor_scale: torch.Tensor | float | None = None,
    rounding: str = "nearest",
    swizzled: bool | None = None,
    static: bool = False,
    precision: str | Format | torch.dtype = "fp32",
    min_scale: float | None = None,
    block: Block | None = None,
    scale_rule: str | ScaleRule | None = None,
    target: float | None = None,
    element: str | Format | torch.dtype | None = None,
    outer_block: Block | None = None,
    min_amax: float | None = None,
) -> QuantizerDiagnosis:
    """Judge a quantizer's output: its scales, then its elements under those scales.

    It allows what another order of FP32 operations could give, and nothing else. See `docs/checking-quantizers.md`.

    Args:
        x: The kernel's input, on any device, with at most 2^27 values. Blocks lie over its last two axes.
        elements: The output as stored: values, or codes that may be packed along the last axis. It may be padded.
        scales: The block scales as stored: values or codes, plain, padded or swizzled. They multiply the elements.
        scheme: A name in `SCHEMES`, or a `Scheme`.
        tensor_scale: The multiplier above NVFP4's block scales, or one for each matrix. It is taken as given.
        rounding: How elements should be rounded: `nearest` (ties to even), `stochastic`, `toward-zero`, `ties-away`
            or `ties-toward-zero`.
        swizzled: Whether the scales must be swizzled or plain. By default either passes.
        static: The scales were given to the kernel, so judge only the elements.
        precision: `bf16` or `fp16`, for a kernel that divides in 16 bits.
        min_scale: A floor that the kernel puts under its block scales.
        block: Replaces the scheme's own, as in `quantize`. So do the rest.
        scale_rule: Any that `quantize` takes, or for E8M0 scales `torchao-ceil` or `compressed-tensors`.
        target: The value that a block's largest magnitude is scaled to, under FP32 scales.
        element: The elements' format.
        outer_block: What shares a tensor scale.
        min_amax: A floor that the kernel puts under each block's largest magnitude.

    Returns:
        The status, the verdict in words, the causes, what was not checked, and which scales and elements are wrong.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> x = torch.randn(64, 256)
        >>> q = fb.quantize(x, "nvfp4", rounding="toward-zero")
        >>> diagnose_quantized(x, q.elements, q.scales, "nvfp4", tensor_scale=q.tensor_scale).causes
        ('truncation',)
    """
    changes = {"block": block, "target": target, "element": element, "outer_block": outer_block, "min_amax": min_amax}
    scheme, steps_up_from = _scheme_and_step(scheme, scale_rule, **changes)
    rounding = look_up("rounding", rounding, {name: name for name in ROUNDERS})
    precision = look_up("precision", get_format(precision).name, {name: FORMATS[name] for name in PRECISIONS})
    if min_scale is not None and not 0 < min_scale <= scheme.scale.largest:
        raise ValueError(f"min_scale must be a positive {scheme.scale.name} scale, like 2**-6, not {min_scale!r}.")
    if static and (scale_rule or target or min_amax or min_scale):
        raise ValueError("Static scales follow no rule. Leave out scale_rule, target, min_amax and min_scale.")

    x = float_tensor(x)
    if not x.dim() or not 0 < x.numel() <= MAX_VALUES:
        raise ValueError(f"x is {list(x.shape)}, but must have an axis and from 1 to 2^27 values. Check a part of it.")
    shape = x.shape
    tiling = Tiling.over(shape, scheme.block)
    matrices = narrow_to_float32(x.cpu()).reshape(-1, tiling.height, tiling.length)
    amax = tiling.maxima(matrices)
    if scheme.block == (None, None):
        amax = amax.amax().expand_as(amax)

    stored = read_elements(_on_cpu(elements, "elements"), shape, scheme.element)
    scales = _on_cpu(scales, "scales")
    readings = read_scales(scales, shape, stored.shape[-1], scheme)
    case = Case(
        x=matrices,
        elements=stored[:, : tiling.height, : tiling.length],
        amax=amax,
        scales=next(iter(readings.values())),
        tensor_scale=read_tensor_scale(tensor_scale, shape, scheme),
        scheme=scheme,
        rounding=rounding,
        precision=precision,
        min_scale=float(torch.tensor(min_scale or 0.0)),  # as FP32 holds it
        steps_up_from=steps_up_from,
        static=static,
    )
    cases = {layout: replace(case, scales=reading) for layout, reading in readings.items()}
    is_padded = stored.numel() > x.numel() or scales.numel() > amax.numel()
    return judge(cases, swizzled, stored, shape, is_padded)
