"""Block-scaling schemes, as data."""

import math
import numbers
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from ..base.checks import is_whole
from ..base.display import Presets, html_table
from ..base.names import look_up
from .formats import FORMATS, FP32, Format, get_format
from .modes import EDEN_GROUP, ROUNDINGS

Block = tuple[int | None, int | None]  # rows and columns; None is the whole axis


@dataclass(frozen=True)
class ScaleRule:
    """How a block's largest magnitude (its amax) becomes its scale.

    Args:
        name: What tables and messages call it. Rules that differ only in name are equal.
        powers_only: Whether it is for power-of-two scales (E8M0), which by default follow the OCP's rule.
        round_up: Take the smallest scale that does not clip, of either kind.
        top: For scales with a mantissa: the scale of the tensor's largest block. By default the format's largest.
        factors: For scales with a mantissa: the ideal scale is multiplied by each before it is rounded, and the
            one with the least squared error wins.
        round_amax: For powers of two: first round the amax to the elements' precision.
        absolute_error: Choose among `factors` by the least absolute error.
    """

    name: str = field(compare=False)
    powers_only: bool = False
    round_up: bool = False
    top: float | None = None
    factors: tuple[float, ...] = (1.0,)
    round_amax: bool = False
    absolute_error: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", tuple(self.factors))  # plans are cached by scheme, so it must hash
        for name in ("round_amax", "absolute_error"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        if not self.factors or min(self.factors) <= 0 or (self.top is not None and self.top <= 0):
            raise ValueError(f"Scale rule {self.name} needs at least one factor, and positive numbers only.")
        if unused := self._unused_setting():
            warnings.warn(f"Scale rule {self.name} does not use {unused}. Leave it out.", stacklevel=3)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # older pickles hold None for False

    def _unused_setting(self) -> str | None:
        if self.powers_only and self.top is not None:
            return "top, which is for scales with a mantissa"
        if self.powers_only and self.factors != (1.0,):
            return "factors, which is for scales with a mantissa"
        if self.round_amax and not self.powers_only:
            return "round_amax, which is for powers of two"
        if self.absolute_error and len(self.factors) == 1:
            return "absolute_error, which chooses among several factors"
        return None

    def suits(self, scale: Format) -> bool:
        """Whether scales of this format can follow the rule. Every format takes one that only rounds up."""
        if self.round_up and self.top is None and self.factors == (1.0,) and not self.round_amax:
            return True
        return scale != FP32 and self.powers_only == scale.powers_only


def _rule_columns(rule: ScaleRule) -> dict[str, object]:
    if rule.round_up:
        rounding = "up"
    elif rule.powers_only:
        rounding = "down, from the rounded amax" if rule.round_amax else "down"
    else:
        rounding = "to nearest"
    choice = "absolute error" if rule.absolute_error else "squared error"
    return {
        "scales": ", ".join(name for name in ("e8m0", "e4m3", "fp32") if rule.suits(FORMATS[name])),
        "rounds": rounding,
        "factors": ", ".join(f"{factor:g}" for factor in rule.factors),
        "chosen by": choice if len(rule.factors) > 1 else "",
        "top": f"{rule.top:g}" if rule.top else "",
    }


_RULES = [
    ScaleRule("floor", powers_only=True),
    ScaleRule("ceil", powers_only=True, round_up=True),
    ScaleRule("even", powers_only=True, round_amax=True),
    ScaleRule("nearest"),
    ScaleRule("four-over-six", top=256.0, factors=(1.0, 1.5)),
    ScaleRule("headroom", factors=(17 / 16,)),  # outweighs E4M3's largest rounding down
    ScaleRule("four-over-six-absolute", top=256.0, factors=(1.0, 1.5), absolute_error=True),
]
SCALE_RULES = Presets({rule.name: rule for rule in _RULES}, "Scale rules", _rule_columns)


def _is_narrow(format: Format) -> bool:
    return max(-format.min_exponent, format.max_exponent) <= 32


def _checked_block(what: str, block: Any) -> Block:
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    if not is_pair or not all(side is None or (is_whole(side) and side > 0) for side in block):
        raise ValueError(f"{what} must be (rows, columns), each positive or None, like (1, 16); got {block!r}.")
    rows, columns = (None if side is None else int(side) for side in block)
    return rows, columns


def _block_text(block: Block) -> str:
    return "×".join(str(side or "all") for side in block)


@dataclass(frozen=True)
class Scheme:
    """Elements of one format that share a scale of another, in blocks over the last two axes.

    Args:
        name: What tables and messages call it.
        element: The elements' format, or its name.
        scale: The scales' format, which decides the method. FP32 scales map each block's largest magnitude to
            `target`. E8M0 scales stand alone. Any other sits under an FP32 scale for each `outer_block`.
        block: Rows and columns, with None for a whole axis. `(None, None)` is the whole tensor, leading axes included.
        scale_rule: A `ScaleRule` or its name. FP32 scales need none, and `ceil` raises them to powers of two.
        target: For FP32 scales: what a block's largest magnitude is scaled to. By default the largest element.
        outer_block: For a scheme like NVFP4: what shares one FP32 scale. By default the whole tensor.
        min_amax: For FP32 and E8M0 scales: a block's largest magnitude counts as at least this.
    """

    name: str
    element: Format
    scale: Format
    block: Block
    scale_rule: ScaleRule | None = None
    target: float | None = None
    outer_block: Block = (None, None)
    min_amax: float | None = None

    def __post_init__(self) -> None:
        # Names and lists are welcome, from `dataclasses.replace` too.
        for name in ("element", "scale"):
            object.__setattr__(self, name, get_format(getattr(self, name)))
        for name in ("block", "outer_block"):
            object.__setattr__(self, name, _checked_block(name, getattr(self, name)))
        if not isinstance(self.scale_rule, ScaleRule | None):
            object.__setattr__(self, "scale_rule", look_up("scale rule", self.scale_rule, SCALE_RULES))
        if not (self.element.has_sign and _is_narrow(self.element)):
            raise ValueError(
                f"Elements need a sign and the range of at most 6 exponent bits. For {self.element.name}, use cast()."
            )
        self._check_scaling()
        self._check_outer_block()

    def __hash__(self) -> int:
        return hash((self.name, self.block))  # quicker than all the fields, and every call looks up its plan by it

    def _check_scaling(self) -> None:
        rule = self.scale_rule
        if self.scale == FP32:
            if rule and not rule.suits(FP32):
                raise ValueError(f"{self.name} has FP32 scales, which take a target and no scale_rule but ceil.")
        elif rule is None or not rule.suits(self.scale):
            fitting = [name for name, rule in SCALE_RULES.items() if rule.suits(self.scale)]
            raise ValueError(f"The scale_rule of {self.name} must be one of: {', '.join(fitting)}.")
        elif self.target is not None:
            raise ValueError(f"Only FP32 scales take a target. Use a scale_rule for {self.name}.")
        elif self.is_two_level and not (self.scale.mantissa_bits and _is_narrow(self.scale)):
            raise ValueError(
                f"{self.scale.name} scales are not supported: use fp32, e8m0, or a float of at most 6 exponent bits."
            )
        low = self.element.smallest
        high = self.element.largest
        if self.element.is_integer:
            high += 0.5  # clipping then costs no more than rounding does
        if self.target is not None and not (isinstance(self.target, numbers.Real) and low <= self.target <= high):
            raise ValueError(f"target must be a number from {low:g} to {high:g}, not {self.target!r}.")
        if self.min_amax is not None and self.is_two_level:
            raise ValueError(f"min_amax is for FP32 and E8M0 scales, but {self.name} has a tensor scale too.")
        if self.min_amax is not None and not (isinstance(self.min_amax, numbers.Real) and 0 < self.min_amax < 1e38):
            raise ValueError(f"min_amax must be a positive number, like 1e-4, not {self.min_amax!r}.")

    def _check_outer_block(self) -> None:
        if self.outer_block != (None, None) and not self.is_two_level:
            raise ValueError(f"{self.name} has no outer scale. outer_block needs a scheme like nvfp4.")
        for outer, inner in zip(self.outer_block, self.block, strict=True):
            if outer is not None and (inner is None or outer % inner):
                raise ValueError(f"outer_block {self.outer_block} must be a multiple of block {self.block}.")

    @cached_property
    def mT(self) -> "Scheme":
        """The same blocks, seen with the last two axes swapped."""
        return replace(self, block=self.block[::-1], outer_block=self.outer_block[::-1])

    @cached_property
    def is_two_level(self) -> bool:
        """Whether the block scales lie under an FP32 scale, as NVFP4's do."""
        return self.scale != FP32 and not self.scale.powers_only

    @property
    def tries_several_scales(self) -> bool:
        """Whether each block chooses among scales by its error, as in four over six."""
        return self.is_two_level and self.scale_rule is not None and len(self.scale_rule.factors) > 1

    @cached_property
    def blocks_per_outer(self) -> Block:
        """An outer block's sides, counted in blocks."""
        rows, columns = (
            outer // inner if outer and inner else None
            for outer, inner in zip(self.outer_block, self.block, strict=True)
        )
        return rows, columns

    def summary(self) -> str:
        """A few words for a table's cell: the elements, their blocks and the scales."""
        text = f"{self.element.name} {_block_text(self.block)}/{self.scale.name}"
        if self.scale_rule and self.scale_rule.name != "nearest":
            text += f" {self.scale_rule.name}"
        return text

    def describe(self) -> str:
        """Everything about the scheme, in one line."""
        choices = [self.scale_rule.name] if self.scale_rule else []
        if self.scale == FP32:
            choices.append(f"target {self.target or self.element.largest:g}")
        if self.min_amax:
            choices.append(f"amax at least {self.min_amax:g}")
        elements = f"{self.element.name} in {_block_text(self.block)} blocks"
        text = f"{elements}, {self.scale.name} scales ({', '.join(choices)})"
        if self.is_two_level:
            outer = "tensor" if self.outer_block == (None, None) else _block_text(self.outer_block)
            text += f" under an fp32 scale per {outer}"
        return text

    def _repr_html_(self) -> str:
        return html_table(f"Scheme {self.name}", [(self.describe(),)])


def _mx(name: str, element: str, rule: str = "floor") -> Scheme:
    return Scheme(name, FORMATS[element], FORMATS["e8m0"], (1, 32), SCALE_RULES[rule])


def _scheme_columns(scheme: Scheme) -> dict[str, object]:
    return {
        "elements": scheme.element.name,
        "block": _block_text(scheme.block),
        "scales": f"{scheme.scale.name} under fp32" if scheme.is_two_level else scheme.scale.name,
        "rule": scheme.scale_rule.name if scheme.scale_rule else "",
    }


_SCHEMES = [
    Scheme("nvfp4", FORMATS["e2m1"], FORMATS["e4m3"], (1, 16), SCALE_RULES["nearest"]),
    _mx("mxfp4", "e2m1"),
    _mx("mxfp6-e2m3", "e2m3"),
    _mx("mxfp6-e3m2", "e3m2"),
    _mx("mxfp8", "e4m3"),
    Scheme("fp8-block", FORMATS["e4m3"], FP32, (1, 128)),
    Scheme("fp8-row", FORMATS["e4m3"], FP32, (1, None)),
    Scheme("fp8-tensor", FORMATS["e4m3"], FP32, (None, None)),
    # As in "INT v.s. FP", arXiv 2510.25602.
    Scheme("nvint4", FORMATS["int4"], FORMATS["e4m3"], (1, 16), SCALE_RULES["nearest"]),
    _mx("mxint4", "int4", "ceil"),
    _mx("mxint8", "int8", "ceil"),
]
SCHEMES = Presets({scheme.name: scheme for scheme in _SCHEMES}, "Schemes", _scheme_columns)


@lru_cache(maxsize=256)
def _rounding_up(scheme: Scheme) -> Scheme:
    return replace(scheme, scale_rule=SCALE_RULES["ceil"])


def named_schemes() -> dict[str, Scheme]:
    """Every name that `get_scheme` takes: each of `SCHEMES`, and again with `-ceil` unless its scales round up."""
    named = {}
    for name, scheme in SCHEMES.items():
        named[name] = scheme
        if not (scheme.scale_rule and scheme.scale_rule.round_up):
            named[f"{name}-ceil"] = _rounding_up(scheme)
    return named | SCHEMES


def refuse_foreign_name(name: object) -> None:
    """`_` is read as `-`, which would give llm-compressor's `FP8_BLOCK` other blocks than it has there."""
    if str(name).strip().lower() == "fp8_block":
        raise ValueError(
            f"{name!r} is ambiguous. llm-compressor's FP8_BLOCK, with 128×128 weights, is the recipe 'ct-fp8-block'. "
            "The scheme 'fp8-block' has 1×128 blocks."
        )


def get_scheme(scheme: str | Scheme, **changes: Any) -> Scheme:
    """The scheme that a name stands for, wherever a scheme is taken.

    Args:
        scheme: A `Scheme`, or a name in `SCHEMES`. After a name, `-ceil` rounds the scales up.
        **changes: Fields of `Scheme` that replace its own, unless they are None.

    Returns:
        The `Scheme`.

    Examples:
        >>> import fewbits as fb
        >>> fb.get_scheme("mxfp4-ceil", block=(32, 32)).describe()
        'e2m1 in 32×32 blocks, e8m0 scales (ceil)'
    """
    if callable(scheme):
        raise TypeError("Only a linear layer's recipe takes a function. Here, give a scheme's name or a Scheme.")
    if not isinstance(scheme, Scheme):
        refuse_foreign_name(scheme)
        is_preset = isinstance(scheme, str) and scheme in SCHEMES
        scheme = SCHEMES[scheme] if is_preset else look_up("scheme", scheme, named_schemes())
    changes = {name: value for name, value in changes.items() if value is not None}
    return replace(scheme, **changes) if changes else scheme


def check_static_scale(scale: object, scheme: Scheme | None) -> float | None:
    """A recipe's static scale as a float, if `scheme` can take it. None, which measures scales, stays None."""
    if scale is None:
        return None
    if scheme is None:
        raise ValueError("An unquantized operand has no scale. Set its scheme first, or its scale to none.")
    if not (isinstance(scale, float | numbers.Real) and 2.0**-127 <= float(scale) <= FP32.largest):
        raise ValueError(f"A static scale must be a positive number in float32's range, like 0.02, not {scale!r}.")
    scale = float(scale)
    if scheme.scale.powers_only and not (math.frexp(scale)[0] == 0.5 and scale >= scheme.scale.smallest):
        raise ValueError(f"{scheme.name} has {scheme.scale.name} scales, so {scale:g} must be a power of two.")
    return scale


def static_scale_arguments(scale: float | None, scheme: Scheme) -> dict[str, Any]:
    """The keywords that give `quantize` a static scale: the tensor scale if `scheme` has one, else every block's."""
    return {} if scale is None else {"tensor_scale" if scheme.is_two_level else "scales": scale}


def unused_under_static_scale(scale: float | None, scheme: Scheme | None) -> dict[str, str]:
    """The fields of `scheme` that a static scale overrides, each with the reason."""
    if scale is None or scheme is None:
        return {}
    overridden = ["outer_block"] if scheme.is_two_level else ["scale_rule", "target", "min_amax"]
    return dict.fromkeys(overridden, "the scale is static")


_ROUNDING_NAMES = {name: name for name in (*ROUNDINGS, "ms-eden")}


def check_rounding(rounding: str, scheme: Scheme | None) -> str:
    """The rounding's proper name, if `scheme` can take it."""
    rounding = look_up("rounding", rounding, _ROUNDING_NAMES)
    if rounding == "ms-eden" and scheme is not None:
        rows, columns = scheme.block
        if scheme.scale_rule != SCALE_RULES["nearest"] or rows != 1 or not columns or EDEN_GROUP % columns:
            raise ValueError("ms-eden needs nvfp4 with its default scale rule, in 1D blocks whose length divides 128.")
    return rounding
