"""Elements as kernels store them: as values in any dtype, or as codes, which may be packed."""

from typing import Any

import torch

from ....base.checks import as_tensor, check_size, padded
from ....ops.cast import cast
from ....ops.codes import decode, decode_bytes, pack_fp4
from ....ops.products.operands import DTYPE_FORMATS, is_on_grid
from ....specs.formats import FORMATS, FP32, Format

BF16 = FORMATS["bf16"]
FP16 = FORMATS["fp16"]
# What a wider dtype may be holding, narrowest first.
_HELD = [FORMATS[name] for name in ("e2m1", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "bf16", "fp16")]
_GLANCE = 256  # values that rule out most formats at once
# compressed-tensors adds half their range to the integers that it packs, which flips these bits of each byte.
_OFFSETS = {4: 0x88, 8: 0x80}


def on_cpu(x: Any, what: str) -> torch.Tensor:
    """Whatever `as_tensor` takes, from any device, and without its gradient."""
    x = as_tensor(x, what)
    check_size(what, x.shape)
    return x.detach().cpu().resolve_neg()


def dtype_format(x: torch.Tensor) -> Format | None:
    """The format that the dtype names. Float32 is TF32, as a tensor core reads it; integers name none."""
    return FORMATS["e2m1"] if x.dtype == torch.float4_e2m1fn_x2 else DTYPE_FORMATS.get(x.dtype)


def holds_values(x: torch.Tensor) -> bool:
    """Whether each item is one value, and no code."""
    return x.is_floating_point() and x.dtype != torch.float4_e2m1fn_x2


def held_formats(x: torch.Tensor) -> list[Format]:
    """The formats narrower than its dtype that have every value of `x`, narrowest first."""
    if not x.is_floating_point() or x.dtype.itemsize == 1:
        return []
    glance = x[(0,) * (x.dim() - 1)][:_GLANCE] if x.numel() and x.dim() else x
    narrower = [format for format in _HELD if format.bits < 8 * x.dtype.itemsize]
    return [format for format in narrower if is_on_grid(glance, format) and is_on_grid(x, format)]


def bytes_of(words: torch.Tensor) -> torch.Tensor:
    """Each word's bytes along the last axis, the lowest first."""
    if words.dtype.itemsize == 1:
        return words.view(torch.uint8)
    flat = words.flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(*words.shape[:-1], -1)


def _unpack_fp6(packed: torch.Tensor) -> torch.Tensor:
    """Four codes from each three bytes, the first in the lowest bits."""
    low, middle, high = padded(packed, 3).int().unflatten(-1, (-1, 3)).unbind(-1)
    words = low | middle << 8 | high << 16
    codes = torch.stack([words >> shift & 63 for shift in (0, 6, 12, 18)], -1)
    return codes.flatten(-2)[..., : packed.shape[-1] * 8 // 6].byte()


def _as_decoded(stored: torch.Tensor, format: Format, length: int | None) -> torch.Tensor:
    """The bytes as `decode_bytes` takes them: two codes of 4 bits to each, or one of any other size."""
    codes = bytes_of(stored)
    if format.bits not in (4, 6) or stored.dtype not in (torch.uint8, torch.int8) or not codes.numel():
        return codes
    has_room = format.bits == 6 if length is None else codes.shape[-1] >= length
    is_packed = not has_room or int(codes.max()) >= 2**format.bits
    if format.bits == 4:
        return codes if is_packed else pack_fp4(codes)
    return _unpack_fp6(codes) if is_packed else codes


def read_elements(
    stored: torch.Tensor, what: str, format: Format, length: int | None = None
) -> dict[str, torch.Tensor]:
    """Each way to read `stored` as float32 values, likeliest first, under words for it. The usual one has none.

    Codes of 4 bits are packed, unless the `length` of a row is known and fits without.
    """
    if holds_values(stored):
        return {"": cast(stored, FP32, saturate=False) if stored.dtype.itemsize == 1 else stored.float()}
    is_words = format.is_integer and format.bits in _OFFSETS and stored.dtype == torch.int32
    if stored.dtype.itemsize * 8 != max(format.bits, 8) and not is_words:
        raise ValueError(
            f"{what} is {stored.dtype}, which cannot hold {format.name} codes. "
            "Pass values as floats, or codes as .view(torch.uint8)."
        )
    if format.bits > 8:
        return {"": decode(stored.long() % 2**format.bits, format)}
    if format.is_integer and stored.dtype == torch.int8 and length is not None and stored.shape[-1] >= length:
        return {"": stored.float()}

    codes = _as_decoded(stored, format, length)
    usual = {"": decode_bytes(codes, format)}
    if not (is_words or (format.is_integer and format.bits == 4)):
        return usual
    offset = {f"offset by {2 ** (format.bits - 1)}": decode_bytes(codes ^ _OFFSETS[format.bits], format)}
    return offset | usual if is_words else usual | offset


def values_on_grid(stored: torch.Tensor, what: str, format: Format) -> dict[str, torch.Tensor]:
    """`read_elements`, for a GEMM, whose values must be the format's."""
    if format.name == "tf32" and holds_values(stored):
        return {"": cast(stored, format, "toward-zero", saturate=False)}
    readings = read_elements(stored, what, format)
    if holds_values(stored) and format != dtype_format(stored) and not is_on_grid(readings[""], format):
        raise ValueError(f"{what} holds values that are not {format.name}. Save it after quantizing, or set `format`.")
    return readings
