"""Number formats, whose limits follow from their bits."""

import math
import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from ..base.checks import is_whole
from ..base.display import Presets, html_table
from ..base.names import look_up


class Grid(NamedTuple):
    """A format as compiled code needs it."""

    smallest_normal: float
    largest_power: float
    epsilon: float
    largest: float


@dataclass(frozen=True, init=False)
class Format:
    """A binary format whose values all fit float32.

    Args:
        name: What tables and messages call it.
        exponent_bits: With none, it is the integers up to 2^mantissa_bits - 1, in two's complement.
        mantissa_bits: With none, it is a scale format like E8M0, with no sign or zero, unless `signed=True`.
        specials: Which codes are not numbers: `ieee` (the top exponent is infinity and NaN), `nan` (the all-ones
            code), `fnuz` (the code of -0 is NaN) or `none`. By default `ieee`, or `none` for integers.
        bias: The exponent's. By default IEEE's, plus one for `fnuz`.
        signed: Whether it has a sign bit. By default it does if it has mantissa bits.

    Examples:
        >>> import fewbits as fb
        >>> fb.Format("e3m4", exponent_bits=3, mantissa_bits=4).largest
        15.5
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    specials: str = "ieee"
    signed: bool | None = None  # None where the bits imply it: see `has_sign`
    unusual_bias: int | None = None

    def __init__(
        self,
        name: str,
        exponent_bits: int,
        mantissa_bits: int,
        specials: str | None = None,
        bias: int | None = None,
        signed: bool | None = None,
        *,
        unusual_bias: int | None = None,  # as `dataclasses.replace` passes it
    ) -> None:
        if specials is None:
            specials = "ieee" if exponent_bits else "none"
        bias = unusual_bias if bias is None else bias
        if specials not in ("ieee", "nan", "fnuz", "none"):
            raise ValueError(f"specials must be 'ieee', 'nan', 'fnuz' or 'none', not {specials!r}.")
        if not all(map(is_whole, (exponent_bits, mantissa_bits, bias or 0))) or signed not in (None, True, False):
            raise TypeError(f"The bits and the bias of {name} must be integers, and signed must be True or False.")
        # What the bits imply is stored as None, so that equal formats are equal, and `replace` derives it anew.
        is_ambiguous = mantissa_bits == 0 and exponent_bits < 8
        vars(self).update(name=name, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits, specials=specials)
        vars(self)["signed"] = signed if is_ambiguous or signed != (mantissa_bits > 0) else None
        vars(self)["unusual_bias"] = None if bias == self.bias else bias
        self._check()
        if is_ambiguous and signed is None:
            warnings.warn(
                f"{name} has no mantissa bits, so it is read as a scale format like E8M0, with no sign and no zero. "
                "Pass signed=True for elements, or signed=False to confirm.",
                stacklevel=2,
            )

    def _check(self) -> None:
        if self.is_integer and (self.has_nan or self.unusual_bias is not None or not self.mantissa_bits):
            raise ValueError(f"{self.name} is an integer grid, which needs mantissa bits and has no specials or bias.")
        if self.specials == "fnuz" and not self.has_sign:
            raise ValueError(f"{self.name} needs a sign, because fnuz keeps its NaN in the code of -0.")
        has_sane_bits = 0 <= self.exponent_bits <= 8 and 0 <= self.mantissa_bits <= 23
        if not (has_sane_bits and -126 - self.powers_only <= self.min_exponent <= self.max_exponent <= 127):
            raise ValueError(
                f"{self.name} must fit float32: at most 8 exponent bits and 23 mantissa bits, and some normal values, "
                "all from 2^-126 to below 2^128."
            )

    @property
    def is_integer(self) -> bool:
        """Whether its values are the whole numbers up to `largest`."""
        return self.exponent_bits == 0

    @property
    def has_sign(self) -> bool:
        """Whether it has negative values."""
        return self.mantissa_bits > 0 if self.signed is None else self.signed

    @property
    def powers_only(self) -> bool:
        """Whether its values are positive powers of two alone, as E8M0's are."""
        return self.mantissa_bits == 0 and not self.has_sign

    @property
    def has_negative_zero(self) -> bool:
        """Whether -0 has a code of its own."""
        return self.has_sign and not self.is_integer and self.specials != "fnuz"

    @property
    def has_infinity(self) -> bool:
        """Whether infinity has a code."""
        return self.specials == "ieee" and self.mantissa_bits > 0

    @property
    def has_nan(self) -> bool:
        """Whether NaN has a code."""
        return self.specials != "none"

    @property
    def bits(self) -> int:
        """The width of a code, with the sign."""
        return self.exponent_bits + self.mantissa_bits + self.has_sign

    @property
    def fraction_bits(self) -> int:
        """After a normal value's leading one. An integer grid is one binade, with the subnormals below it."""
        return self.mantissa_bits - self.is_integer

    @property
    def bias(self) -> int:
        """What is subtracted from the exponent's code."""
        if self.unusual_bias is not None:
            return self.unusual_bias
        if self.is_integer:
            return 1 - self.fraction_bits
        ieee = 2 ** (self.exponent_bits - 1) - 1
        return ieee + 1 if self.specials == "fnuz" else ieee

    @property
    def largest_code(self) -> int:
        """The code of `largest`."""
        reserved = {"ieee": 2**self.mantissa_bits, "nan": 1}.get(self.specials, 0)
        return 2 ** (self.exponent_bits + self.mantissa_bits) - 1 - reserved

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return -self.bias if self.powers_only else 1 - self.bias

    @cached_property
    def max_exponent(self) -> int:
        """The exponent of `largest`."""
        return (self.largest_code >> self.fraction_bits) - self.bias

    @cached_property
    def largest(self) -> float:
        """The largest finite value."""
        return math.ldexp(1 + self.largest_code % 2**self.fraction_bits * self.epsilon, self.max_exponent)

    @property
    def smallest_normal(self) -> float:
        """The smallest value that has full precision."""
        return 2.0**self.min_exponent

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return self.smallest_normal * self.epsilon

    @property
    def epsilon(self) -> float:
        """The spacing of normal values, over the power of two below them."""
        return 2.0**-self.fraction_bits

    @cached_property
    def grid(self) -> Grid:
        """The limits, as compiled code takes them."""
        return Grid(self.smallest_normal, 2.0**self.max_exponent, self.epsilon, self.largest)

    def _repr_html_(self) -> str:
        rows = [(heading, cell) for heading, cell in _columns(self).items() if cell != ""]
        return html_table(f"Format {self.name}", rows)


def _columns(format: Format) -> dict[str, object]:
    if format.has_infinity:
        specials = "infinity and NaN"
    elif format.specials == "fnuz":
        specials = "NaN in place of -0"
    else:
        specials = "NaN" if format.has_nan else "none"
    return {
        "bits": format.bits,
        "exponent": format.exponent_bits,
        "mantissa": format.mantissa_bits,
        "bias": "" if format.is_integer else format.bias,
        "largest": f"{format.largest:g}",
        "smallest normal": "" if format.is_integer else f"{format.smallest_normal:g}",
        "smallest": f"{format.smallest:g}",
        "special values": specials,
    }


_FORMATS = [
    Format("e2m1", 2, 1, "none"),
    Format("e2m3", 2, 3, "none"),
    Format("e3m2", 3, 2, "none"),
    Format("e4m3", 4, 3, "nan"),
    Format("e5m2", 5, 2),
    Format("e8m0", 8, 0, "nan"),
    Format("fp16", 5, 10),
    Format("bf16", 8, 7),
    Format("tf32", 8, 10),
    Format("fp32", 8, 23),
    Format("e4m3fnuz", 4, 3, "fnuz"),
    Format("e5m2fnuz", 5, 2, "fnuz"),
    Format("e3m0", 3, 0, "none", signed=True),
    Format("int4", 0, 3),
    Format("int8", 0, 7),
]
FORMATS = Presets({format.name: format for format in _FORMATS}, "Formats", _columns)
FP32 = FORMATS["fp32"]
# What torch and ml_dtypes call them, without "torch." and "float8_".
_ALIASES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"}
_ALIASES |= {f"{name}fn": name for name in ("e2m1", "e2m3", "e3m2", "e4m3")}
_ALIASES |= {"e2m1fn_x2": "e2m1", "e8m0fnu": "e8m0"}


def get_format(format: str | Format | torch.dtype) -> Format:
    """A format, by its own name, a dtype or a dtype's name: `e4m3`, `torch.float8_e4m3fn`, `e4m3fn`."""
    if isinstance(format, Format):
        return format
    # ml_dtypes' float8_e4m3 has infinities, so it is not ours.
    name = re.sub(r"^(torch\.)?(float[468]_(?!e4m3$))?", "", str(format).strip().lower().replace("-", "_"))
    return FORMATS.get(_ALIASES.get(name, name)) or look_up("format", format, FORMATS)
