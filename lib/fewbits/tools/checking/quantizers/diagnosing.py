"""The check of a quantizer, as a caller sees it."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from ....backends.reference.tiles import Tiling
from ....base.checks import float_tensor, narrow_to_float32
from ....base.integers import round_up
from ....base.names import look_up
from ....specs.formats import FORMATS, Format, get_format
from ....specs.schemes import SCALE_RULES, Block, ScaleRule, Scheme, get_scheme
from ..stored.elements import holds_values, on_cpu, read_elements
from ..stored.scales import MOST_PADDING, PLAIN, SMALL_TILES, SWIZZLED, TURNED, Scales, Storage, read_scales
from .judging import QuantizerDiagnosis, judge
from .rules import LIBRARY_RULES, PRECISIONS, ROUNDERS, Case

MAX_VALUES = 2**27


# The layouts of the scales that each value of `swizzled` allows.
_DEMANDS: dict[Any, tuple[str, ...]] = {
    None: (PLAIN, TURNED, SWIZZLED, SMALL_TILES),
    False: (PLAIN, TURNED),
    True: (SWIZZLED,),
    "8x4": (SMALL_TILES,),
}


def _elements(stored: torch.Tensor, shape: torch.Size, element: Format) -> dict[str, torch.Tensor]:
    """Each reading of the elements of an input of `shape`, as `[matrices, rows, columns]` with any padding."""
    height, length = (1, *shape)[-2:]
    matrices = math.prod(shape[:-2])
    if holds_values(stored) and stored.dtype.itemsize == 1 and get_format(stored.dtype) != element:
        own = get_format(stored.dtype).name
        raise ValueError(f"elements are {own}, but the scheme's are {element.name}. Pass element={own!r}, or bytes.")
    readings = read_elements(torch.atleast_2d(stored), "elements", element, length)
    *leading, rows, columns = next(iter(readings.values())).shape
    if not leading and rows == matrices * height:  # the leading axes were flattened
        leading = [matrices]
        rows = height
    fits = all(least <= size <= round_up(least, MOST_PADDING) for size, least in ((rows, height), (columns, length)))
    if math.prod(leading) != matrices or not fits:
        raise ValueError(
            f"elements are {list(stored.shape)}, which does not fit x, {list(shape)}, as {element.name}. "
            "They must be laid out like x, and may be packed along the last axis or padded along the last two."
        )
    return {encoding: values.reshape(matrices, rows, columns) for encoding, values in readings.items()}


def _scales(stored: torch.Tensor, shape: torch.Size, padded_length: int, scheme: Scheme) -> list[Scales]:
    """Each reading, as `[matrices, down, across]`. A 2D block's scale may be repeated for each of its rows."""
    tiling = Tiling.over(shape, scheme.block)
    matrices = math.prod(shape[:-2])
    storage = Storage("x", scheme.element, scheme=scheme)
    if scheme.block == (None, None):
        found = read_scales(stored.flatten(), (stored.numel(), 1), storage, [(1, None)])
        values = found[0].values.flatten() if found else stored
        if len(values) not in (1, matrices) or (values[1:] != values[0]).any():
            raise ValueError(f"scales are {list(stored.shape)}, but {scheme.name} has one scale for the whole tensor.")
        return [replace(found[0], values=values[0].expand(matrices, 1, 1), block=scheme.block)]

    blocks = list(dict.fromkeys([(1, scheme.block[1]), scheme.block]))
    down, across = tiling.counts
    for length in (tiling.length, padded_length):
        if found := read_scales(stored, (matrices, tiling.height, length), storage, blocks):
            return [replace(each, values=each.values[..., :across]) for each in found if not each.is_doubtful]
    raise ValueError(
        f"scales are {list(stored.shape)}, but x, {list(shape)}, in blocks of {scheme.block} has "
        f"{[*shape[:-2], down, across]} of them: as that shape, padded, or swizzled. Check the scheme and `block`."
    )


def _with_scales(case: Case, scales: Scales) -> Case:
    """With one scale for each block: that of its first row, if each row has one."""
    values = scales.values
    if values.shape == case.amax.shape:
        return replace(case, scales=values, layout=scales.layout)
    down_only = replace(case.tiling, length=values.shape[-1], columns=1)
    first = values[:, :: down_only.rows]
    differs = down_only.spread(first).nan_to_num(-1) != values.nan_to_num(-1)
    uneven = (down_only.maxima(differs.float()) > 0) & case.amax.isfinite()
    return replace(case, scales=first, layout=scales.layout, uneven=uneven if uneven.any() else None)


def _tensor_scale(stored: Any, shape: torch.Size, scheme: Scheme) -> torch.Tensor:
    """The tensor scale that each block lies under."""
    if stored is None and scheme.is_two_level:
        raise ValueError(f"The scales of {scheme.name} lie under a tensor scale. Give tensor_scale too: 1 for none.")
    values = float_tensor(1.0 if stored is None else stored, "tensor_scale").cpu().float()
    if not scheme.is_two_level and not (values == 1).all():
        raise ValueError(f"{scheme.name} has no tensor scale above its own. Give scales alone.")
    matrices = math.prod(shape[:-2])
    counts = Tiling.over(shape, scheme.block).counts
    if values.numel() in (1, matrices):
        return values.reshape(-1, 1, 1).expand(matrices, *counts)
    outer = Tiling.over(counts, scheme.blocks_per_outer)
    if values.numel() != matrices * math.prod(outer.counts):
        raise ValueError(
            f"tensor_scale is {list(values.shape)}. It must be one number, one for each matrix, or one for each "
            f"outer block: {[*shape[:-2], *outer.counts]} with outer_block={scheme.outer_block}."
        )
    return outer.spread(values.reshape(matrices, *outer.counts))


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
    swizzled: bool | str | None = None,
    static: bool | str = False,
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
        tensor_scale: The multiplier above NVFP4's block scales, or one for each matrix. It must follow from x.
        rounding: How elements should be rounded: `nearest` (ties to even), `stochastic`, `toward-zero`, `ties-away`
            or `ties-toward-zero`.
        swizzled: Whether the scales must be swizzled or plain; or `"8x4"` for such tiles. By default any passes.
        static: The scales were given to the kernel, so judge only the elements. With `"tensor_scale"`, only that one
            was, as after calibration.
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
    if swizzled not in _DEMANDS:
        raise ValueError(f"swizzled must be True, False, '8x4' or None, not {swizzled!r}.")
    if static not in (False, True, "tensor_scale"):
        raise ValueError(f"static must be True, False or 'tensor_scale', not {static!r}.")
    are_all_static = bool(static) and static != "tensor_scale"
    if are_all_static and (scale_rule or target or min_amax or min_scale):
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

    encodings = _elements(on_cpu(elements, "elements"), shape, scheme.element)
    stored = next(iter(encodings.values()))
    scales = on_cpu(scales, "scales")
    readings = _scales(scales, shape, stored.shape[-1], scheme)
    case = Case(
        x=matrices,
        elements=stored,
        amax=amax,
        scales=readings[0].values,
        tensor_scale=_tensor_scale(tensor_scale, shape, scheme),
        scheme=scheme,
        rounding=rounding,
        precision=precision,
        min_scale=float(torch.tensor(min_scale or 0.0)),  # as FP32 holds it
        steps_up_from=steps_up_from,
        static=are_all_static,
        static_tensor_scale=bool(static),
    )
    cases = [
        replace(_with_scales(case, each), elements=values[:, : tiling.height, : tiling.length], encoding=encoding)
        for each, (encoding, values) in product(readings, encodings.items())
    ]
    is_padded = stored.numel() > x.numel() or scales.numel() > amax.numel()
    return judge(cases, _DEMANDS[swizzled], stored, shape, is_padded)
