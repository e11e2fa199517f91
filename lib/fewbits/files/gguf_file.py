"""GGUF files. The header is read here, since `gguf`'s reader builds an array for every token of a vocabulary."""

import math
import mmap
import re
from pathlib import Path
from typing import NamedTuple

from ..base.integers import round_up
from .gguf_types import FORK_TYPES, TYPE_NAMES, row_bytes
from .kinds import GGUF, kind_of_file
from .stored import Region

_STRING = 8
_ARRAY = 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


class GgufTensor(NamedTuple):
    """A tensor's type, such as "Q5_K", its shape and its place. `problem` says why it cannot be decoded, if so."""

    name: str
    kind: str
    shape: tuple[int, ...]
    region: Region
    problem: str = ""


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


def _tensor(file: Path, name: str, shape: tuple[int, ...], number: int, offset: int, end: int) -> GgufTensor:
    rows = math.prod(shape[:-1])
    if kind := TYPE_NAMES.get(number):
        try:
            return GgufTensor(name, kind, shape, Region(file, offset, rows, row_bytes(kind, shape[-1])))
        except ValueError as error:
            return GgufTensor(name, kind, shape, Region(file, 0, 0, 0), str(error))
    if fork := FORK_TYPES.get(number):
        problem = f"unknown layout: {fork.name} is ik_llama.cpp's own type, which the gguf package cannot decode."
        return GgufTensor(name, fork.name, shape, Region(file, offset, rows, fork.row_bytes(shape[-1])), problem)
    problem = f"unknown layout: the gguf package has no type {number}. It may be newer, or a fork's own."
    # It fills the room up to the next tensor, but for alignment.
    return GgufTensor(name, f"type {number}", shape, Region(file, offset, 1, max(end - offset, 0)), problem)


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


def read_gguf(file: Path) -> dict[str, GgufTensor]:
    """The tensors of a GGUF file, with those of its other shards. Only headers are read."""
    if (kind := kind_of_file(file)) != GGUF:
        raise ValueError(f"{file.name} is not a GGUF file: it is {kind.name}.")
    described, metadata = _read_header(file)
    count = min(metadata.get("split.count") or 1, 10**5)
    headers = {shard: _read_header(shard)[0] for shard in _shards(file, count)} if count > 1 else {file: described}
    tensors = {}
    for shard, described in headers.items():
        for each in described:
            if each.name in tensors:
                raise ValueError(f"{each.name} is in {file.name} twice. Convert the model again.")
            tensors[each.name] = _tensor(shard, *each)
            tensors[each.name].region.check_within(shard.stat().st_size, each.name)
    return tensors
