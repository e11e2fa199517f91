"""GGUF files. The header is read here, since `gguf`'s reader builds an array for every token of a vocabulary."""

import math
import mmap
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch

from ...base.integers import round_up
from ...files.kinds import GGUF
from ...files.stored import Mapped, Region, Rows, StoredTensor
from ...ops.quantize import Quantized
from ...specs.formats import FORMATS
from ...specs.schemes import SCHEMES
from .entries import ScaledWeight, Unreadable, decode_bytes
from .gguf_fork_types import FORK_TYPES

_STRING = 8
_ARRAY = 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_DTYPES |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
FP4_TYPES = {"MXFP4": ("mxfp4", 1), "NVFP4": ("nvfp4", 4)}  # the scheme, and the scales that lead each group


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 0

    def need(self, count: int) -> None:
        if self.position + count > len(self.data):
            raise ValueError("it is truncated, or claims more than the file holds")

    def skip(self, count: int) -> None:
        self.need(count)
        self.position += count

    def number(self, size: int) -> int:
        self.skip(size)
        return int.from_bytes(self.data[self.position - size : self.position], "little")

    def name(self) -> str:
        length = self.number(8)
        self.skip(length)
        if length > 2**16:
            raise ValueError(f"a name claims {length:,} bytes")
        return self.data[self.position - length : self.position].decode(errors="replace")

    def value(self, kind: int) -> int | None:
        """An integer's value; anything else is skipped."""
        if kind in _VALUE_BYTES:
            return self.number(_VALUE_BYTES[kind])
        if kind == _STRING:
            self.skip(self.number(8))
        elif kind == _ARRAY:
            self.skip_array()
        else:
            raise ValueError(f"a value has the unknown type {kind}")
        return None

    def skip_array(self) -> None:
        kind = self.number(4)
        count = self.number(8)
        if kind in _VALUE_BYTES:
            self.skip(count * _VALUE_BYTES[kind])
            return
        self.need(count * 8)  # the least that strings or arrays can take
        for _ in range(count):
            self.value(kind)

    def shape(self) -> tuple[int, ...]:
        axes = self.number(4)
        if not 1 <= axes <= 8:
            raise ValueError(f"a tensor claims {axes} axes")
        return tuple(self.number(8) for _ in range(axes))[::-1]


class _Described(NamedTuple):
    """A tensor, as the header gives it."""

    name: str
    shape: tuple[int, ...]
    type_number: int
    offset: int
    end: int = 0  # where the next one starts


def _placed(tensors: list[_Described], start: int, file_size: int) -> list[_Described]:
    """With their offsets counted from the file's start, and with their ends."""
    offsets = sorted({start + each.offset for each in tensors})
    ends = dict(zip(offsets, [*offsets[1:], file_size], strict=False))
    return [each._replace(offset=start + each.offset, end=ends[start + each.offset]) for each in tensors]


def _read_header(file: Path) -> tuple[list[_Described], dict[str, int | None]]:
    """The tensors, and the metadata's integers."""
    place = "the header"
    tensors = []
    metadata = {}
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(data)
        try:
            cursor.skip(len(GGUF.start))
            version = cursor.number(4)
            if version not in (2, 3):
                raise ValueError(f"its version is {version}, and only little-endian versions 2 and 3 are read")
            tensor_count = cursor.number(8)
            value_count = cursor.number(8)
            cursor.need(24 * tensor_count + 13 * value_count)  # the least that they can take
            for _ in range(value_count):
                place = cursor.name()
                metadata[place] = cursor.value(cursor.number(4))
            for _ in range(tensor_count):
                place = cursor.name()
                tensors.append(_Described(place, cursor.shape(), type_number=cursor.number(4), offset=cursor.number(8)))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Cannot read {file.name} at {place}: {error}. Fetch it again.") from None
    start = round_up(cursor.position, metadata.get("general.alignment") or 32)
    return _placed(tensors, start, file.stat().st_size), metadata


def row_bytes(kind: str, length: int) -> int:
    """The size of `length` values in the GGUF type named `kind`."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    if length % values:
        raise ValueError(f"{kind} takes rows that are a multiple of {values} long, not {length}.")
    return length // values * size


def _fp4_parts(raw: np.ndarray, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    name, leading = FP4_TYPES[kind]
    scheme = SCHEMES[name]
    half = (scheme.block[1] or 0) // 2
    group_bytes = leading * (1 + half)
    groups = raw.reshape(len(raw), raw.shape[1] // group_bytes, group_bytes)
    # Byte j of a block holds its elements j and j + half.
    pairs = decode_bytes(groups[..., leading:], FORMATS["e2m1"]).unflatten(-1, (leading, half, 2))
    return pairs.transpose(-1, -2).flatten(1), decode_bytes(groups[..., :leading], scheme.scale).flatten(1)


def decode_rows(raw: np.ndarray, kind: str) -> torch.Tensor:
    """Packed rows `[n, bytes]` as values `[n, K]`: float32, unless `kind` is a plain dtype."""
    if kind in FP4_TYPES:
        return Quantized(*_fp4_parts(raw, kind), torch.ones(()), SCHEMES[FP4_TYPES[kind][0]]).dequantize()
    if not raw.size:
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        return torch.empty(len(raw), raw.shape[1] // size * values, dtype=_DTYPES.get(kind, torch.float32))
    if kind in _DTYPES:
        return torch.from_numpy(raw).view(_DTYPES[kind])
    try:
        return torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType[kind]))
    except NotImplementedError:
        raise ValueError(f"The gguf package cannot decode {kind}. Try a newer one.") from None


def _undecoded(file: Path, name: str, shape: tuple[int, ...], number: int, offset: int, end: int) -> Unreadable:
    if fork := FORK_TYPES.get(number):
        region = Region(file, offset, math.prod(shape[:-1]), fork.row_bytes(shape[-1]))
        kind = fork.name
        problem = f"{fork.name} is ik_llama.cpp's own type, which the gguf package cannot decode."
    else:  # it fills the room up to the next tensor, but for alignment
        region = Region(file, offset, 1, max(end - offset, 0))
        kind = f"type {number}"
        problem = f"the gguf package has no type {number}. It may be newer, or a fork's own."
    region.check_within(file.stat().st_size, name)
    return Unreadable(name, f"GGUF {kind}", shape, region.size, f"unknown layout: {problem}")


def _entry(file: Path, name: str, shape: tuple[int, ...], number: int, offset: int, end: int) -> StoredTensor:
    try:
        kind = gguf.GGMLQuantizationType(number).name
    except ValueError:
        return _undecoded(file, name, shape, number, offset, end)
    try:
        region = Region(file, offset, math.prod(shape[:-1]), row_bytes(kind, shape[-1]))
    except ValueError as error:
        return Unreadable(name, f"GGUF {kind}", shape, 0, str(error))
    region.check_within(file.stat().st_size, name)
    if kind not in FP4_TYPES or len(shape) < 2:
        return Mapped(name, f"GGUF {kind}", shape, region.size, region, partial(decode_rows, kind=kind))

    def read(rows: Rows, _: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        return _fp4_parts(region.read(rows), kind)

    return ScaledWeight(name, f"GGUF {kind}", shape, region.size, SCHEMES[FP4_TYPES[kind][0]], read, torch.ones(1))


def _with_global_scale(entry: ScaledWeight, scale: StoredTensor) -> StoredTensor:
    values = scale.whole() if isinstance(scale, Mapped) else None
    if values is None or values.numel() not in (1, math.prod(entry.shape[:-2])):
        problem = f"wrong scale shape: {scale.name} is {list(scale.shape)}, not one value or one for each expert."
        return Unreadable(entry.name, entry.layout, entry.shape, entry.stored_bytes, problem)
    return replace(entry, tensor_scales=values.float().flatten())


def _shards(file: Path, count: int) -> list[Path]:
    numbered = re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", file.name)
    if not numbered:
        raise ValueError(
            f"{file.name} is one of {count} shards. Give it back its name, like m-00001-of-{count:05}.gguf."
        )
    files = [file.with_name(f"{numbered[1]}-{number:05}{numbered[2]}") for number in range(1, count + 1)]
    for shard in files:
        if not shard.is_file():
            raise FileNotFoundError(f"The shard {shard.name} is missing. Fetch it into the same folder.")
    return files


def read_gguf(file: Path) -> dict[str, StoredTensor]:
    tensors, metadata = _read_header(file)
    count = min(metadata.get("split.count") or 1, 10**5)
    headers = {shard: _read_header(shard)[0] for shard in _shards(file, count)} if count > 1 else {file: tensors}
    entries = {}
    for shard, described in headers.items():
        for tensor in described:
            if tensor.name in entries:
                raise ValueError(f"{tensor.name} is in {file.name} twice. Convert the model again.")
            entries[tensor.name] = _entry(shard, *tensor)
    for name, entry in list(entries.items()):
        scale_name = f"{name.removesuffix('.weight')}.scale"
        if isinstance(entry, ScaledWeight) and entry.scheme.is_two_level and scale_name in entries:
            entries[name] = _with_global_scale(entry, entries.pop(scale_name))
    return entries
