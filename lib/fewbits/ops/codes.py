"""Bit patterns: values to codes and back, and two FP4 codes to a byte."""

import math
from functools import cache

import numpy as np
import torch

from ..backends.reference.rounding import exponent_of, power_of_two
from ..base.checks import check_size, float_tensor, padded
from ..specs.formats import Format, get_format
from .cast import cast


def encode(x: torch.Tensor, format: str | Format | torch.dtype) -> torch.Tensor:
    """The bit pattern of each value. A value that is not on the format's grid is an error: `cast` it first.

    Args:
        x: A tensor of any float dtype, or numbers.
        format: A name in `FORMATS`, a torch dtype, or a `Format`.

    Returns:
        Unsigned codes of the same shape: uint8 for up to 8 bits, and int64 above.

    Examples:
        >>> import fewbits as fb
        >>> fb.encode([0.5, 6.0, -6.0], "e2m1").tolist()
        [1, 7, 15]
    """
    x = float_tensor(x).double()
    format = get_format(format)
    sign_code = 2 ** (format.exponent_bits + format.mantissa_bits)
    has_code = (cast(x, format, saturate=False) == x) | (x.isnan() & format.has_nan)
    if format.is_integer and format.has_sign:  # `cast` is symmetric, but two's complement has one more value
        has_code |= x == -sign_code
    if not has_code.all():
        value = x[~has_code][0].item()
        fix = "Replace it first" if math.isnan(value) else "Round with cast() first"
        raise ValueError(f"{format.name} has no code for {value!r}. {fix}.")

    finite = x.nan_to_num(0, 0, 0).abs()
    exponent = exponent_of(finite).clamp(min=format.min_exponent)
    significand = (finite / power_of_two(exponent - format.mantissa_bits)).long()
    # A normal number's leading one carries into the exponent field.
    codes = ((exponent + format.bias - 1) << format.mantissa_bits) + significand
    negative = x.signbit() if format.has_negative_zero else x < 0
    codes = torch.where(x.isinf(), format.largest_code + 1, codes) + negative * sign_code
    codes = torch.where(x.isnan(), sign_code - (format.specials != "fnuz"), codes)
    codes = x.long() % 2**format.bits if format.is_integer else codes
    return codes.to(torch.uint8) if format.bits <= 8 else codes


def _checked_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    codes = torch.as_tensor(codes)
    if codes.is_floating_point() or codes.is_complex():
        raise TypeError(f"Codes must be integers, not {codes.dtype}. Get them from encode().")
    check_size("codes", codes.shape)
    codes = codes if codes.dtype == torch.uint8 else codes.long()
    if codes.numel() and not 0 <= int(codes.min()) <= int(codes.max()) < 2**bits:
        raise ValueError(
            f"Codes of {bits} bits run from 0 to {2**bits - 1}, but these run from {int(codes.min())} to "
            f"{int(codes.max())}. Read them as unsigned, and unpack packed FP4 with unpack_fp4()."
        )
    return codes


def decode(codes: torch.Tensor, format: str | Format | torch.dtype) -> torch.Tensor:
    """The value of each bit pattern.

    Args:
        codes: Unsigned integers, one code to each.
        format: A name in `FORMATS`, a torch dtype, or a `Format`.

    Returns:
        A float32 tensor of the same shape.

    Examples:
        >>> import fewbits as fb
        >>> fb.decode([1, 7, 15], "e2m1").tolist()
        [0.5, 6.0, -6.0]
    """
    format = get_format(format)
    codes = _checked_codes(codes, format.bits).long()
    sign_code = 2 ** (format.exponent_bits + format.mantissa_bits)
    unsigned = codes % sign_code
    if format.is_integer:
        return (2 * unsigned - codes).float()
    exponent = ((unsigned >> format.mantissa_bits) - format.bias).clamp(min=format.min_exponent)
    significand = unsigned - ((exponent + format.bias - 1) << format.mantissa_bits)
    values = significand * power_of_two(exponent - format.mantissa_bits)
    values = torch.where(unsigned > format.largest_code, math.nan, values)
    if format.specials == "fnuz":
        values = torch.where(codes == sign_code, math.nan, values)
    if format.has_infinity:
        values = torch.where(unsigned == format.largest_code + 1, math.inf, values)
    return torch.where(codes >= sign_code, -values, values).float()


def pack_fp4(codes: torch.Tensor) -> torch.Tensor:
    """Put two 4-bit codes in each byte, the even-numbered one in the low nibble.

    Args:
        codes: `[..., K]`, from `encode`.

    Returns:
        uint8 `[..., ceil(K / 2)]`. An odd K is padded with a zero.

    Examples:
        >>> import fewbits as fb
        >>> hex(fb.pack_fp4(fb.encode([0.5, 6.0], "e2m1")).item())
        '0x71'
    """
    codes = padded(torch.atleast_1d(_checked_codes(codes, 4)).to(torch.uint8), 2)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_fp4(packed: torch.Tensor, length: int | None = None) -> torch.Tensor:
    """The two 4-bit codes in each byte, the low nibble's first.

    Args:
        packed: Bytes `[..., ceil(K / 2)]`, as from `pack_fp4`.
        length: K, to drop the padding of an odd one.

    Returns:
        uint8 `[..., K]`, for `decode`.
    """
    packed = torch.atleast_1d(_checked_codes(packed, 8)).to(torch.uint8)
    nibbles = 2 * packed.shape[-1]
    if length is not None and (length < 0 or length not in (nibbles - 1, nibbles)):
        raise ValueError(f"Rows of {packed.shape[-1]} bytes hold {nibbles} codes or one fewer, not {length}.")
    return torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)[..., :length]


@cache
def _values_of_bytes(format: Format) -> np.ndarray:
    """What each of the 256 bytes holds. A pair of values is one item, which is gathered faster."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    if format.bits == 4:
        return decode(unpack_fp4(codes), format).numpy().view(np.uint64)
    table = np.full(256, np.nan, np.float32)
    table[: 2**format.bits] = decode(codes[: 2**format.bits], format).numpy()
    return table


def decode_bytes(raw: torch.Tensor, format: Format) -> torch.Tensor:
    """Float32 values of bytes of any dtype, which each hold one code, or two of 4 bits as from `pack_fp4`.

    A code that the format lacks gives NaN.
    """
    values = _values_of_bytes(format).take(raw.view(torch.uint8).cpu().numpy())
    return torch.from_numpy(np.ascontiguousarray(values).view(np.float32)).to(raw.device)
