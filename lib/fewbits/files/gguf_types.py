"""GGUF's types: their sizes, and rows to and from their bytes."""

import ctypes
import shutil
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch

from ..ops.codes import decode_bytes
from ..ops.quantize import Quantized
from ..specs.formats import FORMATS
from ..specs.schemes import SCHEMES

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_DTYPES |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
FP4_TYPES = {"MXFP4": ("mxfp4", 1), "NVFP4": ("nvfp4", 4)}  # the scheme, and the scales that lead each group


class ForkType(NamedTuple):
    """One of ik_llama.cpp's own types, which the `gguf` package lacks. They are named and sized here, not decoded."""

    name: str
    block_values: int
    block_bytes: int
    leading_bytes: int  # of each row, for its own scale

    def row_bytes(self, length: int) -> int:
        return self.leading_bytes + length * self.block_bytes // self.block_values


# From `type_traits` in its ggml.c, at commit 8337e4c.
_TABLE = """
31 Q4_0_4_4 32 18 0,        32 Q4_0_4_8 32 18 0,        33 Q4_0_8_8 32 18 0,        133 Q6_0 32 26 0,
134 IQ1_BN 64 13 2,         135 IQ2_BN 64 16 4,         137 IQ2_K 256 76 0,         138 IQ3_K 256 110 0,
139 IQ4_K 256 144 0,        140 IQ5_K 256 176 0,        141 IQ6_K 256 212 0,        144 IQ4_KS 256 136 4,
145 IQ2_KS 256 70 2,        146 IQ4_KSS 256 128 4,      151 Q8_KV 32 32 8,          152 IQ5_KS 256 168 4,
153 IQ2_KT 256 68 4,        154 IQ3_KT 256 100 4,       155 IQ4_KT 256 128 4,       156 IQ3_KS 256 102 2,
157 IQ2_KL 256 86 2,        158 IQ1_KT 256 56 4,        202 Q4_0_R8 32 18 0,        206 Q5_0_R4 32 22 0,
208 Q8_0_R8 32 34 0,        210 Q2_K_R4 256 84 0,       211 Q3_K_R4 256 110 0,      212 Q4_K_R4 256 144 0,
213 Q5_K_R4 256 176 0,      214 Q6_K_R4 256 210 0,      216 IQ2_XXS_R4 256 66 0,    217 IQ2_XS_R4 256 74 0,
218 IQ3_XXS_R4 256 98 0,    219 IQ1_S_R4 32 6 2,        220 IQ4_NL_R4 32 18 0,      221 IQ3_S_R4 256 110 0,
222 IQ2_S_R4 256 82 0,      223 IQ4_XS_R8 256 136 0,    229 IQ1_M_R4 32 7 2,        230 BF16_R16 1 2 0,
233 Q6_0_R4 32 26 0,        335 IQ2_BN_R4 64 16 4,      337 IQ2_K_R4 256 76 0,      338 IQ3_K_R4 256 110 0,
339 IQ4_K_R4 256 144 0,     340 IQ5_K_R4 256 176 0,     344 IQ4_KS_R4 256 136 4,    352 IQ5_KS_R4 256 168 4,
353 MXFP4_R8 32 17 0,       397 Q8_K_R16 256 258 0,     398 Q8_KV_R8 32 32 4,       399 Q8_K_R8 256 258 0
"""
FORK_TYPES = {
    int(number): ForkType(name, *map(int, sizes)) for number, name, *sizes in map(str.split, _TABLE.split(","))
}
TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


def row_bytes(kind: str, length: int) -> int:
    """The size of `length` values in the GGUF type named `kind`."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    if length % values:
        raise ValueError(f"{kind} takes rows that are a multiple of {values} long, not {length}.")
    return length // values * size


def fp4_parts(raw: np.ndarray, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The elements and the scales in packed rows of one of `FP4_TYPES`."""
    packed = torch.from_numpy(raw)
    name, leading = FP4_TYPES[kind]
    scheme = SCHEMES[name]
    half = (scheme.block[1] or 0) // 2
    group_bytes = leading * (1 + half)
    groups = packed.reshape(len(raw), raw.shape[1] // group_bytes, group_bytes)
    # Byte j of a block holds its elements j and j + half.
    pairs = decode_bytes(groups[..., leading:], FORMATS["e2m1"]).unflatten(-1, (leading, half, 2))
    return pairs.transpose(-1, -2).flatten(1), decode_bytes(groups[..., :leading], scheme.scale).flatten(1)


def decode_rows(raw: np.ndarray, kind: str) -> torch.Tensor:
    """Packed rows `[n, bytes]` as values `[n, K]`: float32, unless `kind` is a plain dtype."""
    if kind in FP4_TYPES:
        return Quantized(*fp4_parts(raw, kind), torch.ones(()), SCHEMES[FP4_TYPES[kind][0]]).dequantize()
    if not raw.size:
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        return torch.empty(len(raw), raw.shape[1] // size * values, dtype=_DTYPES.get(kind, torch.float32))
    if kind in _DTYPES:
        return torch.from_numpy(raw).view(_DTYPES[kind])
    try:
        return torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType[kind]))
    except NotImplementedError:
        raise ValueError(f"The gguf package cannot decode {kind}. Try a newer one.") from None


@cache
def _ggml() -> ctypes.CDLL | None:
    """llama.cpp's own library, from this environment or from beside its programs."""
    tool = shutil.which("llama-quantize")
    prefixes = [Path(sys.prefix)]
    if tool:
        prefixes.append(Path(tool).resolve().parents[1])
    for prefix in prefixes:
        for file in (*prefix.glob("lib/libggml-base.so"), *prefix.glob("lib/libggml-base.dylib")):
            library = ctypes.CDLL(str(file))
            pointer = ctypes.c_void_p
            count = ctypes.c_int64
            library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
            return library
    return None


def encode_rows(x: torch.Tensor, kind: str) -> np.ndarray | None:
    """Pack `[n, K]` by the type's own encoder. None if only llama.cpp has one, and it is not installed."""
    values = np.ascontiguousarray(x.float().numpy())
    number = gguf.GGMLQuantizationType[kind]
    packed = np.zeros((len(values), row_bytes(kind, values.shape[1])), np.uint8)
    try:
        return gguf.quantize(values, number).view(np.uint8)
    except NotImplementedError:
        library = _ggml()
        if library is None:
            return None
    library.ggml_quantize_chunk(int(number), values.ctypes.data, packed.ctypes.data, 0, *values.shape, None)
    return packed
